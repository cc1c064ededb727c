//! Maps from addresses to regions that do not overlap.

use std::{collections::BTreeMap, mem};

use super::*;

/// By first address. The table's `root` points to this.
type Regions = BTreeMap<c_ulong, *mut ucs_pgt_region_t>;

unsafe fn regions(pgtable: *const ucs_pgtable_t) -> *mut Regions {
    // SAFETY: as the caller vouches.
    unsafe { (*pgtable).root.value as *mut Regions }
}

/// The regions that hold an address from `first` to `last`, from the highest down.
unsafe fn overlapping(
    pgtable: *const ucs_pgtable_t,
    first: c_ulong,
    last: c_ulong,
) -> impl Iterator<Item = *mut ucs_pgt_region_t> {
    // SAFETY: as the caller vouches; regions live while they are in the table.
    unsafe {
        let below = (*regions(pgtable)).range(..=last).rev().map(|(_, &region)| region);
        below.take_while(move |&region| (*region).end > first)
    }
}

/// Makes an empty table. rucx has no use for the two callbacks.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_pgtable_init(
    pgtable: *mut ucs_pgtable_t,
    alloc_cb: ucs_pgt_dir_alloc_callback_t,
    release_cb: ucs_pgt_dir_release_callback_t,
) -> ucs_status_t {
    let root = ucs_pgt_entry { value: Box::into_raw(Box::new(Regions::new())) as c_ulong };
    // SAFETY: as the caller vouches; the struct is plain data.
    unsafe { *pgtable = ucs_pgtable { root, ..mem::zeroed() } };
    UCS_OK
}

/// Frees a table. Its regions remain the caller's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_pgtable_cleanup(pgtable: *mut ucs_pgtable_t) {
    // SAFETY: as the caller vouches.
    unsafe { free_boxed(mem::take(&mut (*pgtable).root.value) as *mut Regions) };
}

/// Adds a region, which must not change or move until it is removed. One that overlaps another is
/// `UCS_ERR_ALREADY_EXISTS`, and an empty or misaligned one `UCS_ERR_INVALID_PARAM`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_pgtable_insert(
    pgtable: *mut ucs_pgtable_t,
    region: *mut ucs_pgt_region_t,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe {
        let ucs_pgt_region { start, end } = *region;
        if start >= end || (start | end) % UCS_PGT_ADDR_ALIGN != 0 {
            return UCS_ERR_INVALID_PARAM;
        }
        if overlapping(pgtable, start, end - 1).next().is_some() {
            return UCS_ERR_ALREADY_EXISTS;
        }
        (*regions(pgtable)).insert(start, region);
        (*pgtable).num_regions += 1;
    }
    UCS_OK
}

/// Removes a region, or returns `UCS_ERR_NO_ELEM` if this pointer was not inserted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_pgtable_remove(
    pgtable: *mut ucs_pgtable_t,
    region: *mut ucs_pgt_region_t,
) -> ucs_status_t {
    // SAFETY: as the caller vouches.
    unsafe {
        if ucs_pgtable_lookup(pgtable, (*region).start) != region {
            return UCS_ERR_NO_ELEM;
        }
        (*regions(pgtable)).remove(&(*region).start);
        (*pgtable).num_regions -= 1;
    }
    UCS_OK
}

/// The region that holds `address`, or NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_pgtable_lookup(
    pgtable: *const ucs_pgtable_t,
    address: ucs_pgt_addr_t,
) -> *mut ucs_pgt_region_t {
    // SAFETY: as the caller vouches.
    unsafe { overlapping(pgtable, address, address) }.next().unwrap_or(null_mut())
}

/// Calls `cb`, in rising order, for each region that holds an address from `from` to `to` inclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_pgtable_search_range(
    pgtable: *const ucs_pgtable_t,
    from: ucs_pgt_addr_t,
    to: ucs_pgt_addr_t,
    cb: ucs_pgt_search_callback_t,
    arg: *mut c_void,
) {
    let Some(cb) = cb else { return };
    // SAFETY: as the caller vouches.
    unsafe {
        let found = Vec::from_iter(overlapping(pgtable, from, to));
        found.into_iter().rev().for_each(|region| cb(pgtable, region, arg));
    }
}

/// Empties the table, and then calls `cb` for each region that it held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucs_pgtable_purge(
    pgtable: *mut ucs_pgtable_t,
    cb: ucs_pgt_search_callback_t,
    arg: *mut c_void,
) {
    // SAFETY: as the caller vouches.
    unsafe {
        let all = mem::take(&mut *regions(pgtable));
        (*pgtable).num_regions = 0;
        if let Some(cb) = cb {
            all.into_values().for_each(|region| cb(pgtable, region, arg));
        }
    }
}
