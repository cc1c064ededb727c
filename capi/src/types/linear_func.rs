//! Cost models.

/// The function `c + m * x`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucs_linear_func_t {
    pub c: f64,
    pub m: f64,
}
