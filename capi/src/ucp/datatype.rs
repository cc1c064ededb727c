//! Generic datatypes.

use ::ucp::{Generic, GenericOps};

use super::*;

/// Makes a datatype whose buffers are packed and unpacked by the caller's functions. They run
/// inside calls to the worker, and must not call it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_create_generic(
    ops: *const ucp_generic_dt_ops_t,
    context: *mut c_void,
    datatype_p: *mut ucp_datatype_t,
) -> ucs_status_t {
    // SAFETY: the caller passes its functions, and a place for the result.
    guard("ucp_dt_create_generic", || unsafe {
        let (ops, datatype_p) = (&*present(ops, "ops")?, present(datatype_p, "datatype_p")?);
        let ops = GenericOps {
            start_pack: required(ops.start_pack, "start_pack")?,
            start_unpack: required(ops.start_unpack, "start_unpack")?,
            packed_size: required(ops.packed_size, "packed_size")?,
            pack: required(ops.pack, "pack")?,
            unpack: required(ops.unpack, "unpack")?,
            finish: required(ops.finish, "finish")?,
        };
        const { assert!(align_of::<Generic>() as u64 > UCP_DATATYPE_CLASS_MASK) };
        *datatype_p = Box::into_raw(Box::new(Generic { ops, context })).expose_provenance() as u64
            | UCP_DATATYPE_GENERIC;
        Ok(UCS_OK)
    })
}

/// Frees a datatype. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_destroy(datatype: ucp_datatype_t) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC {
        guard("ucp_dt_destroy", || {
            // SAFETY: the caller gives the datatype up.
            generic(datatype).map(|generic| drop(unsafe { Box::from_raw(generic) }))
        });
    }
}

/// Gives the packed size of `count` elements, by default one. Only a contiguous type can do
/// without their `buffer`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_dt_query(
    datatype: ucp_datatype_t,
    attr: *mut ucp_datatype_attr_t,
) -> ucs_status_t {
    // SAFETY: the caller's struct is valid as its mask says.
    guard("ucp_dt_query", || unsafe {
        let attr = present(attr, "attr")?;
        let packed_size = || {
            let address = match datatype & UCP_DATATYPE_CLASS_MASK {
                UCP_DATATYPE_CONTIG => ptr::dangling(),
                _ => required(field!(attr, UCP_DATATYPE_ATTR_FIELD_BUFFER, buffer), "buffer")?,
            };
            host_buffer(
                address,
                field!(attr, UCP_DATATYPE_ATTR_FIELD_COUNT, count).unwrap_or(1),
                datatype,
                Direction::Out,
            )
            .map(|buffer| buffer.length())
        };
        answer!(attr, UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE, packed_size = packed_size()?);
        Ok(UCS_OK)
    })
}
