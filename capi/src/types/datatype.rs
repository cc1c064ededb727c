//! Layouts of the buffers that are sent and received.

use super::*;

/// A class in the low three bits, and above them an element size or a generic type's identity.
pub type ucp_datatype_t = u64;

/// The classes of datatype.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_dt_type {
    /// Adjacent elements of one size.
    UCP_DATATYPE_CONTIG = 0,
    /// Reserved.
    UCP_DATATYPE_STRIDED = 1,
    /// An array of `ucp_dt_iov_t`.
    UCP_DATATYPE_IOV = 2,
    /// A `ucp_dt_local_sgl_t` or a `ucp_dt_remote_sgl_t`.
    UCP_DATATYPE_SGL = 4,
    /// Packed and unpacked by the user's callbacks.
    UCP_DATATYPE_GENERIC = 7,
    /// The number of bits that hold the class.
    UCP_DATATYPE_SHIFT = 3,
    UCP_DATATYPE_CLASS_MASK = (1 << UCP_DATATYPE_SHIFT) - 1,
}

/// One piece of a scattered buffer.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_dt_iov {
    pub buffer: *mut c_void,
    /// In bytes.
    pub length: usize,
}
pub type ucp_dt_iov_t = ucp_dt_iov;

/// Bits of `ucp_dt_local_sgl_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_dt_local_sgl_field {
    UCP_DT_LOCAL_SGL_FIELD_BUFFERS = 1 << 0,
    UCP_DT_LOCAL_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_LOCAL_SGL_FIELD_MEMHS = 1 << 2,
    UCP_DT_LOCAL_SGL_FIELD_COUNTS = 1 << 3,
    UCP_DT_LOCAL_SGL_FIELD_STRIDES = 1 << 4,
}

/// Local pieces of a scattered transfer, as parallel arrays.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_dt_local_sgl_t {
    /// Bits of `ucp_dt_local_sgl_field`.
    pub field_mask: u64,
    pub buffers: *const *mut c_void,
    /// In bytes.
    pub lengths: *const usize,
    /// The mapping that holds each piece.
    pub memhs: *const ucp_mem_h,
    /// How often each piece repeats.
    pub counts: *const usize,
    /// Bytes from one repeat to the next.
    pub strides: *const usize,
}

/// Bits of `ucp_dt_remote_sgl_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_dt_remote_sgl_field {
    UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS = 1 << 0,
    UCP_DT_REMOTE_SGL_FIELD_LENGTHS = 1 << 1,
    UCP_DT_REMOTE_SGL_FIELD_RKEYS = 1 << 2,
}

/// Remote pieces of a scattered transfer, as parallel arrays.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_dt_remote_sgl_t {
    /// Bits of `ucp_dt_remote_sgl_field`.
    pub field_mask: u64,
    pub remote_addrs: *const u64,
    /// In bytes.
    pub lengths: *const usize,
    pub rkeys: *const ucp_rkey_h,
}

/// The callbacks of a generic datatype.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_generic_dt_ops {
    /// Begins a send and returns its state.
    pub start_pack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *const c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    /// Begins a receive and returns its state.
    pub start_unpack: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            buffer: *mut c_void,
            count: usize,
        ) -> *mut c_void,
    >,
    /// The size of the whole buffer once packed.
    pub packed_size: Option<unsafe extern "C" fn(state: *mut c_void) -> usize>,
    /// Writes packed bytes from `offset` on, and returns how many.
    pub pack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            dest: *mut c_void,
            max_length: usize,
        ) -> usize,
    >,
    /// Takes in the packed bytes that belong at `offset`.
    pub unpack: Option<
        unsafe extern "C" fn(
            state: *mut c_void,
            offset: usize,
            src: *const c_void,
            length: usize,
        ) -> ucs_status_t,
    >,
    /// Releases the state.
    pub finish: Option<unsafe extern "C" fn(state: *mut c_void)>,
}
pub type ucp_generic_dt_ops_t = ucp_generic_dt_ops;

/// Bits of `ucp_datatype_attr_t.field_mask`, each named after the field that it selects.
#[c_enum(u64)]
#[repr(C)]
pub enum ucp_datatype_attr_field {
    UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE = 1 << 0,
    UCP_DATATYPE_ATTR_FIELD_BUFFER = 1 << 1,
    UCP_DATATYPE_ATTR_FIELD_COUNT = 1 << 2,
}

/// Inputs and results of `ucp_dt_query`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_datatype_attr {
    /// Bits of `ucp_datatype_attr_field`, set by the caller.
    pub field_mask: u64,
    /// The result: the size of the data once packed.
    pub packed_size: usize,
    /// The data, needed for iov and generic types.
    pub buffer: *const c_void,
    /// The number of elements; 1 by default.
    pub count: usize,
}
pub type ucp_datatype_attr_t = ucp_datatype_attr;
