//! Mapping memory, and remote keys.

use std::fmt::Write;

use ::ucp::{Allocation, Memory, Rights};
use ucs::os::{Placement, page_size};

use super::*;

/// Makes memory accessible to peers: the caller's own, or with `UCP_MEM_MAP_ALLOCATE` new memory,
/// which local peers reach without this process's help. Given an exported handle, imports it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_map(
    context: ucp_context_h,
    params: *const ucp_mem_map_params_t,
    memh_p: *mut ucp_mem_h,
) -> ucs_status_t {
    // SAFETY: the handle is live, the struct is valid as its mask says, and the caller vouches for
    // the memory that it names: to be accessed, or with `UCP_MEM_MAP_FIXED` to be replaced.
    guard("ucp_mem_map", || unsafe {
        let (context, params, memh_p) =
            (object(context)?, present(params, "params")?, present(memh_p, "memh_p")?);
        if let Some(exported) =
            field!(params, UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER, exported_memh_buffer)
        {
            *memh_p = give(Box::new(Memory::import(
                &context.md,
                prefix_of(exported, "the exported handle")?,
            )?));
            return Ok(UCS_OK);
        }
        let length = required(field!(params, UCP_MEM_MAP_PARAM_FIELD_LENGTH, length), "length")?;
        let address = field!(params, UCP_MEM_MAP_PARAM_FIELD_ADDRESS, address)
            .map_or(0, <*mut c_void>::expose_provenance);
        let flags = field!(params, UCP_MEM_MAP_PARAM_FIELD_FLAGS, flags).unwrap_or(0);
        let kind = field!(params, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE, memory_type)
            .map_or(Ok(None), |memory_type| gpu_kind(memory_type, context))?;
        if flags & UCP_MEM_MAP_LOCK != 0 && flags & UCP_MEM_MAP_NONBLOCK != 0 {
            return Err(invalid("UCP_MEM_MAP_LOCK and UCP_MEM_MAP_NONBLOCK exclude each other"));
        }
        let allocation = match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            (true, true) if kind.is_some() => {
                return Err(invalid("UCP_MEM_MAP_FIXED is for host memory only"));
            }
            (true, true) if address != 0 && address.is_multiple_of(page_size()) => {
                Allocation::New(Placement::replacing(address))
            }
            (_, true) => {
                return Err(invalid(
                    "UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE and an address at the start of a page",
                ));
            }
            (true, false) => {
                kind.map_or(Allocation::New(Placement::near(address)), Allocation::Gpu)
            }
            (false, false) if address == 0 && length > 0 => {
                return Err(invalid("there is neither an address nor UCP_MEM_MAP_ALLOCATE"));
            }
            (false, false) => {
                kind.map(|kind| kind.vendor.require()).transpose()?;
                Allocation::Existing(address)
            }
        };
        let rights =
            field!(params, UCP_MEM_MAP_PARAM_FIELD_PROT, prot).map_or(Rights::BOTH, |prot| {
                Rights {
                    read: prot & UCP_MEM_MAP_PROT_REMOTE_READ != 0,
                    write: prot & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0,
                }
            });
        *memh_p = give(Box::new(Memory::map(&context.md, allocation, length, rights)?));
        Ok(UCS_OK)
    })
}

/// Ends peers' access to mapped memory, and frees it if it was allocated. Accesses that come later
/// fail at their initiators.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_unmap(context: ucp_context_h, memh: ucp_mem_h) -> ucs_status_t {
    let _ = context;
    // SAFETY: the caller gives the handle up.
    guard("ucp_mem_unmap", || unsafe { take(memh) }.map(|_| UCS_OK))
}

/// Describes mapped memory.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_query(memh: ucp_mem_h, attr: *mut ucp_mem_attr_t) -> ucs_status_t {
    // SAFETY: the handle is live, and the caller's struct is valid as its mask says.
    guard("ucp_mem_query", || unsafe {
        let (memory, attr) = (object(memh)?, present(attr, "attr")?);
        answer!(
            attr,
            UCP_MEM_ATTR_FIELD_ADDRESS,
            address = ptr::with_exposed_provenance_mut(memory.address())
        );
        answer!(attr, UCP_MEM_ATTR_FIELD_LENGTH, length = memory.length());
        let found = GPU_TYPES.iter().find(|(_, kind)| Some(*kind) == memory.kind());
        let memory_type = found.map_or(UCS_MEMORY_TYPE_HOST, |(memory_type, _)| *memory_type);
        answer!(attr, UCP_MEM_ATTR_FIELD_MEM_TYPE, mem_type = memory_type);
        Ok(UCS_OK)
    })
}

/// Says how a part of mapped memory will be used. The advice concerns registration with a device,
/// which no transport here has, so it is checked and needs no action.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_advise(
    context: ucp_context_h,
    memh: ucp_mem_h,
    params: *mut ucp_mem_advise_params_t,
) -> ucs_status_t {
    let _ = context;
    // SAFETY: the handle is live, and the caller's struct is valid as its mask says.
    guard("ucp_mem_advise", || unsafe {
        let (memory, params) = (object(memh)?, present(params, "params")?);
        let address =
            required(field!(params, UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS, address), "address")?;
        let length = required(field!(params, UCP_MEM_ADVISE_PARAM_FIELD_LENGTH, length), "length")?;
        required(
            field!(params, UCP_MEM_ADVISE_PARAM_FIELD_ADVICE, advice)
                .filter(|advice| *advice <= UCP_MADV_WILLNEED),
            "known advice",
        )?;
        let end = address
            .addr()
            .checked_sub(memory.address())
            .and_then(|offset| offset.checked_add(length));
        end.filter(|end| *end <= memory.length())
            .map(|_| UCS_OK)
            .ok_or_else(|| invalid("the range does not lie in the mapped memory"))
    })
}

/// Allocates memory of the size in `mem_spec`, such as `"4M"`, prints how peers would reach it, and
/// frees it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_mem_print_info(
    mem_spec: *const c_char,
    context: ucp_context_h,
    stream: *mut libc::FILE,
) {
    // SAFETY: the caller passes a C string, a live handle and an open stream.
    guard("ucp_mem_print_info", || unsafe {
        let spec = required(string(mem_spec), "size")?;
        let (size, kind) = spec.split_once(',').unwrap_or((&spec, "host"));
        let kind = kind.trim().to_ascii_lowercase();
        let names = ["host", "cuda", "cuda-managed", "rocm", "rocm-managed"];
        let memory_type = names.iter().position(|name| *name == kind).ok_or_else(|| {
            Status::UNSUPPORTED.because(format_args!("'{kind}' is none of {}", names.join(", ")))
        })?;
        let on_gpu = gpu_kind(memory_type as ucs_memory_type_t, object(context)?)?;
        let length = ucs::config::parse_size(size)?;
        let memory = Memory::map(
            &object(context)?.md,
            on_gpu.map_or(Allocation::New(Placement::ANYWHERE), Allocation::Gpu),
            length,
            Rights::BOTH,
        )?;
        let (reach, key) = (
            if memory.is_shared() && on_gpu.is_some() {
                "opened by local peers (IPC)"
            } else if memory.is_shared() {
                "mapped by local peers (posix)"
            } else {
                "reached by messages"
            },
            memory.pack()?,
        );
        print(stream, |text| {
            writeln!(
                text,
                "#\n# UCP memory allocation\n#\n#  {length} bytes of {kind} memory, {reach}\n#  packed key: {} bytes\n#",
                key.len()
            )
        })
    });
}

/// Packs a memory handle, as a remote key or for import with `ucp_mem_map`; the bytes serve both.
/// They are freed with `ucp_memh_buffer_release`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_pack(
    memh: ucp_mem_h,
    params: *const ucp_memh_pack_params_t,
    buffer_p: *mut *mut c_void,
    buffer_size_p: *mut usize,
) -> ucs_status_t {
    let _ = params;
    // SAFETY: the handle is live, and the caller passes places for the results.
    guard("ucp_memh_pack", || unsafe {
        give_bytes(&object(memh)?.pack_for_any_peer()?, buffer_p, buffer_size_p)
    })
}

/// Frees bytes from `ucp_memh_pack`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_memh_buffer_release(
    buffer: *mut c_void,
    params: *const ucp_memh_buffer_release_params_t,
) {
    let _ = params;
    // SAFETY: the caller gives the bytes up.
    unsafe { release_bytes(buffer) };
}

/// Makes a remote key from its packed bytes, for use with `ep`. Memory that a local peer allocated
/// is mapped here, without that peer having to call progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_ep_rkey_unpack(
    ep: ucp_ep_h,
    rkey_buffer: *const c_void,
    rkey_p: *mut ucp_rkey_h,
) -> ucs_status_t {
    // SAFETY: the handle is live, and the caller passes a packed key and a place for the result.
    guard("ucp_ep_rkey_unpack", || unsafe {
        let (ep, rkey_p) = (object(ep)?, present(rkey_p, "rkey_p")?);
        *rkey_p = give(Box::new(ep.unpack_key(prefix_of(rkey_buffer, "the packed key")?)?));
        Ok(UCS_OK)
    })
}

/// Gives a pointer through which this process can load and store at the peer's address `raddr`,
/// for as long as the key lives. `UCS_ERR_UNREACHABLE` if the memory is not mapped here.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_ptr(
    rkey: ucp_rkey_h,
    raddr: u64,
    addr_p: *mut *mut c_void,
) -> ucs_status_t {
    // SAFETY: the handle is live, and `addr_p` a place for the result.
    guard("ucp_rkey_ptr", || unsafe {
        let addr_p = present(addr_p, "addr_p")?;
        Ok(object(rkey)?
            .pointer(raddr)
            .map(|address| *addr_p = address.cast())
            .err()
            .unwrap_or(UCS_OK))
    })
}

/// Orders two remote keys, as `memcmp` would. Equal keys can stand in for each other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_compare(
    worker: ucp_worker_h,
    rkey1: ucp_rkey_h,
    rkey2: ucp_rkey_h,
    params: *const ucp_rkey_compare_params_t,
    result: *mut c_int,
) -> ucs_status_t {
    let _ = worker;
    // SAFETY: the handles are live, and the caller passes its struct and a place for the result.
    guard("ucp_rkey_compare", || unsafe {
        if (*present(params, "params")?).field_mask != 0 {
            return Err(invalid("the parameters have no fields, so their mask must be 0"));
        }
        *present(result, "result")? = object(rkey1)?.compare(object(rkey2)?) as c_int;
        Ok(UCS_OK)
    })
}

/// Frees a remote key. Operations that use it go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucp_rkey_destroy(rkey: ucp_rkey_h) {
    // SAFETY: the caller gives the handle up.
    guard("ucp_rkey_destroy", || unsafe { take(rkey) }.map(drop));
}
