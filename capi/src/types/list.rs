//! Lists whose links lie in their items.

/// A link of a circular list, or its head.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_list_link {
    pub prev: *mut ucs_list_link,
    pub next: *mut ucs_list_link,
}
pub type ucs_list_link_t = ucs_list_link;
