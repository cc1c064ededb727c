//! Maps from addresses to regions.

use super::*;

/// An address.
pub type ucs_pgt_addr_t = c_ulong;

/// Both ends of a region are multiples of this.
pub const UCS_PGT_ADDR_ALIGN: c_ulong = 16;

/// The addresses from `start` up to, and without, `end`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_pgt_region {
    pub start: ucs_pgt_addr_t,
    pub end: ucs_pgt_addr_t,
}
pub type ucs_pgt_region_t = ucs_pgt_region;

/// The library's.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_pgt_entry {
    pub value: ucs_pgt_addr_t,
}
pub type ucs_pgt_entry_t = ucs_pgt_entry;

/// A node of UCX's tree.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_pgt_dir {
    pub entries: [ucs_pgt_entry; 16],
    pub count: c_uint,
}
pub type ucs_pgt_dir_t = ucs_pgt_dir;

/// Allocates a node.
pub type ucs_pgt_dir_alloc_callback_t =
    Option<unsafe extern "C" fn(pgtable: *const ucs_pgtable) -> *mut ucs_pgt_dir>;
/// Frees one.
pub type ucs_pgt_dir_release_callback_t =
    Option<unsafe extern "C" fn(pgtable: *const ucs_pgtable, pgdir: *mut ucs_pgt_dir)>;
/// Receives a region that was found.
pub type ucs_pgt_search_callback_t = Option<
    unsafe extern "C" fn(
        pgtable: *const ucs_pgtable,
        region: *mut ucs_pgt_region,
        arg: *mut c_void,
    ),
>;

/// A table. Only `num_regions` is for reading.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_pgtable {
    pub root: ucs_pgt_entry,
    pub base: ucs_pgt_addr_t,
    pub mask: ucs_pgt_addr_t,
    pub shift: c_uint,
    pub num_regions: c_uint,
    pub pgd_alloc_cb: Option<unsafe extern "C" fn(pgtable: *const ucs_pgtable) -> *mut ucs_pgt_dir>,
    pub pgd_release_cb:
        Option<unsafe extern "C" fn(pgtable: *const ucs_pgtable, pgdir: *mut ucs_pgt_dir)>,
}
pub type ucs_pgtable_t = ucs_pgtable;
