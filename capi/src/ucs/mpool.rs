//! Pools of equal objects.
//!
//! The word before an object links it into the free list, or names its pool while it is out. UCC
//! reads that word, and `data->ops`, with inline code.

use super::*;

const HEADER: usize = size_of::<ucs_mpool_elem_t>();

/// Fills in the defaults: 128 objects a chunk, aligned to 64 bytes, without limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_mpool_params_reset(params: *mut ucs_mpool_params_t) {
    let defaults = ucs_mpool_params_t {
        priv_size: 0,
        elem_size: 0,
        align_offset: 0,
        alignment: 64,
        malloc_safe: 0,
        elems_per_chunk: 128,
        max_chunk_size: 128 << 20,
        max_elems: c_uint::MAX,
        grow_factor: 1.0,
        ops: null(),
        name: c"".as_ptr(),
    };
    // SAFETY: as the caller vouches.
    unsafe { *params = defaults };
}

fn check(params: &ucs_mpool_params_t, ops: &ucs_mpool_ops_t) -> Result<()> {
    let rules = [
        (ops.chunk_alloc.is_some() && ops.chunk_release.is_some(), "a chunk function is NULL"),
        (params.elem_size != 0, "elem_size is 0"),
        (params.align_offset <= params.elem_size, "align_offset is over elem_size"),
        (params.alignment.is_power_of_two(), "alignment is not a power of two"),
        (
            params.elem_size.max(params.alignment).max(params.priv_size) < 1 << 48,
            "a size is absurd",
        ),
        (params.elem_size <= params.max_chunk_size, "elem_size is over max_chunk_size"),
        (
            (1..=params.max_elems).contains(&params.elems_per_chunk),
            "elems_per_chunk is 0, or over max_elems",
        ),
        (params.grow_factor >= 1.0, "grow_factor is under 1"),
    ];
    rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, fault)| Err(invalid(fault)))
}

/// Makes a pool, which allocates nothing yet. Neither `mp` nor `params->ops` may move afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_mpool_init(
    params: *const ucs_mpool_params_t,
    mp: *mut ucs_mpool_t,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    guard("ucs_mpool_init", || unsafe {
        let params = &*params;
        check(params, &*convert::present(params.ops, "ops")?)?;
        let data: *mut ucs_mpool_data_t =
            libc::malloc(size_of::<ucs_mpool_data_t>() + params.priv_size).cast();
        if data.is_null() {
            return Err(UCS_ERR_NO_MEMORY.because("out of memory"));
        }
        *data = ucs_mpool_data_t {
            elem_size: HEADER + params.elem_size,
            alignment: params.alignment,
            align_offset: HEADER + params.align_offset,
            grow_factor: params.grow_factor,
            max_chunk_size: params.max_chunk_size,
            elems_per_chunk: params.elems_per_chunk,
            quota: params.max_elems,
            malloc_safe: params.malloc_safe,
            tail: null_mut(),
            chunks: null_mut(),
            ops: params.ops,
            name: libc::strdup(if params.name.is_null() { c"".as_ptr() } else { params.name }),
        };
        *mp = ucs_mpool_t { freelist: null_mut(), data };
        Ok(UCS_OK)
    })
}

/// The `priv_size` bytes that the pool keeps for its owner.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_mpool_priv(mp: *mut ucs_mpool_t) -> *mut c_void {
    // SAFETY: as the caller vouches.
    unsafe { (*mp).data.add(1).cast() }
}

/// Adds a chunk of objects to the free list, if the quota and the allocator allow.
#[cold]
unsafe fn grow(mp: *mut ucs_mpool_t) -> Option<()> {
    // SAFETY: the objects lie within the `size` bytes that the allocator reports.
    unsafe {
        let (data, ops) = ((*mp).data, &*(*(*mp).data).ops);
        let ucs_mpool_data_t { elem_size, alignment, align_offset, quota, .. } = *data;
        let stride = elem_size.next_multiple_of(alignment);
        let overhead = size_of::<ucs_mpool_chunk_t>() + alignment;
        let most = ((*data).max_chunk_size.saturating_sub(overhead) / stride).max(1);
        let wanted = most.min((*data).elems_per_chunk.min(quota) as usize);
        let (mut size, mut memory) = (overhead + wanted * stride, null_mut());
        if quota == 0 || ops.chunk_alloc?(mp, &mut size, &mut memory) != UCS_OK {
            return None;
        }

        let chunk = memory.cast::<ucs_mpool_chunk_t>();
        let after = chunk.add(1).cast::<c_void>();
        let elems =
            after.map_addr(|at| (at + align_offset).next_multiple_of(alignment) - align_offset);
        let count =
            (size.saturating_sub(elems.addr() - memory.addr()) / stride).min(quota as usize);
        chunk.write_unaligned(ucs_mpool_chunk_t {
            next: (*data).chunks,
            elems,
            num_elems: count as c_uint,
        });
        (*data).chunks = chunk;
        if quota != c_uint::MAX {
            (*data).quota -= count as c_uint;
        }
        (*data).elems_per_chunk =
            (f64::from((*data).elems_per_chunk) * (*data).grow_factor) as c_uint;
        for index in (0..count).rev() {
            let element = elems.byte_add(index * stride);
            if let Some(init) = ops.obj_init {
                init(mp, element.byte_add(HEADER), memory);
            }
            push(mp, element.cast());
        }
    }
    Some(())
}

// An element is only as aligned as the client asks.
unsafe fn push(mp: *mut ucs_mpool_t, element: *mut ucs_mpool_elem_t) {
    // SAFETY: as the caller vouches.
    unsafe {
        element.write_unaligned(ucs_mpool_elem_t { next: (*mp).freelist });
        (*mp).freelist = element;
    }
}

unsafe fn pop(mp: *mut ucs_mpool_t) -> Option<*mut c_void> {
    // SAFETY: as the caller vouches.
    unsafe {
        let element = ptr::NonNull::new((*mp).freelist)?;
        (*mp).freelist = element.read_unaligned().next;
        element.write_unaligned(ucs_mpool_elem_t { mpool: mp });
        Some(element.add(1).as_ptr().cast())
    }
}

/// An object, or NULL if the pool cannot grow. A pool is not safe between threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_mpool_get(mp: *mut ucs_mpool_t) -> *mut c_void {
    // SAFETY: as the caller vouches.
    unsafe { pop(mp).or_else(|| grow(mp).and_then(|()| pop(mp))).unwrap_or(null_mut()) }
}

/// Returns an object to its pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_mpool_put(obj: *mut c_void) {
    // SAFETY: as the caller vouches.
    unsafe {
        let element = obj.cast::<ucs_mpool_elem_t>().sub(1);
        push(element.read_unaligned().mpool, element);
    }
}

/// Runs `obj_cleanup` on the objects in the pool, and frees all chunks. With `leak_check` it warns
/// of objects that are still out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_mpool_cleanup(mp: *mut ucs_mpool_t, leak_check: c_int) {
    // SAFETY: as the caller vouches.
    guard("ucs_mpool_cleanup", || unsafe {
        let (data, ops) = ((*mp).data, &*(*(*mp).data).ops);
        let mut out = 0_i64;
        while let Some(object) = pop(mp) {
            ops.obj_cleanup.inspect(|cleanup| cleanup(mp, object));
            out -= 1;
        }
        while let Some(chunk) = ptr::NonNull::new((*data).chunks) {
            let ucs_mpool_chunk_t { next, num_elems, .. } = chunk.read_unaligned();
            (*data).chunks = next;
            out += i64::from(num_elems);
            ops.chunk_release.inspect(|release| release(mp, chunk.as_ptr().cast()));
        }
        if leak_check != 0 && out != 0 {
            ucs::warn!("{out} objects were not returned to the pool '{}'", text((*data).name));
        }
        libc::free((*data).name.cast());
        libc::free(data.cast());
        Ok(())
    })
}

/// A `chunk_alloc` that calls `malloc`, and leaves huge pages to the kernel.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_mpool_hugetlb_malloc(
    mp: *mut ucs_mpool_t,
    size_p: *mut usize,
    chunk_p: *mut *mut c_void,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe {
        *chunk_p = libc::malloc(*size_p);
        if (*chunk_p).is_null() { UCS_ERR_NO_MEMORY } else { UCS_OK }
    }
}

/// The `chunk_release` to go with it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_mpool_hugetlb_free(mp: *mut ucs_mpool_t, chunk: *mut c_void) {
    // SAFETY: as the caller vouches.
    unsafe { libc::free(chunk) }
}
