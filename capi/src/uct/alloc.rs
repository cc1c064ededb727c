//! Allocating memory.

use ::ucp::Allocation;
use ucs::os::{Placement, page_size};

use super::*;

/// The size of a transparent huge page where ordinary ones have 4 KiB, and of the reserved ones
/// that are asked for.
const HUGE_PAGE: usize = 2 << 20;

/// The word for each `uct_alloc_method_t`, and NULL.
#[unsafe(no_mangle)]
pub static mut uct_alloc_method_names: [*const c_char; 6] = [
    c"thp".as_ptr(),
    c"md".as_ptr(),
    c"heap".as_ptr(),
    c"mmap".as_ptr(),
    c"huge".as_ptr(),
    ptr::null(),
];

/// Writes the fields before `sys_device`, where the struct of a client built for UCX 1.13 ends.
///
/// # Safety
/// `place` has room for those.
unsafe fn store(granted: uct_allocated_memory, place: *mut uct_allocated_memory) -> Status {
    let size = std::mem::offset_of!(uct_allocated_memory, sys_device);
    // SAFETY: as the caller vouches.
    unsafe { place.cast::<u8>().copy_from_nonoverlapping((&raw const granted).cast(), size) };
    UCS_OK
}

#[derive(Clone, Copy)]
struct Wish {
    length: usize,
    flags: c_uint,
    address: *mut c_void,
}

impl Wish {
    fn is_fixed(self) -> bool {
        self.flags & UCT_MD_MEM_FLAG_FIXED != 0
    }

    fn check(self) -> Result<Self> {
        if self.length == 0 {
            return Err(invalid("the length is 0"));
        }
        if self.length > ::uct::MAX_MESSAGE {
            return Err(Status::NO_MEMORY.because(format_args!("the length is {}", self.length)));
        }
        let is_aligned = self.address.addr().is_multiple_of(page_size());
        if self.is_fixed() && (self.address.is_null() || !is_aligned) {
            return Err(invalid("UCT_MD_MEM_FLAG_FIXED needs the address of a page"));
        }
        Ok(self)
    }

    fn granted(self, address: *mut c_void, method: uct_alloc_method_t) -> uct_allocated_memory {
        uct_allocated_memory {
            address,
            length: self.length,
            method,
            mem_type: UCS_MEMORY_TYPE_HOST,
            md: ptr::null_mut(),
            memh: ptr::null_mut(),
            sys_device: UCS_SYS_DEVICE_ID_UNKNOWN,
        }
    }

    fn rounded(self, unit: usize) -> Self {
        Self { length: self.length.next_multiple_of(unit), ..self }
    }

    /// # Safety
    /// `handle` is live, and a fixed address may be mapped over.
    unsafe fn grant_by_domain(self, handle: uct_md_h) -> Result<uct_allocated_memory> {
        let (wish, address) = (self.rounded(page_size()), self.address.addr());
        // SAFETY: as the caller vouches.
        let (md, memory) = unsafe {
            let place = if self.is_fixed() {
                Placement::replacing(address)
            } else {
                Placement::near(address)
            };
            let md = object(handle)?;
            (md, memory::map(md, Allocation::New(place), wish.length, self.flags)?)
        };
        if !md.registers() && !memory.is_shared() {
            return Err(Status::NO_MEMORY.because("no more memory can be shared"));
        }
        let address = ptr::with_exposed_provenance_mut(memory.address());
        let memh = give::<ucp_mem>(memory).cast();
        Ok(uct_allocated_memory { md: handle, memh, ..wish.granted(address, UCT_ALLOC_METHOD_MD) })
    }

    /// # Safety
    /// A fixed address may be mapped over.
    unsafe fn grant_by_system(self, method: uct_alloc_method_t) -> Option<uct_allocated_memory> {
        let wish = match method {
            UCT_ALLOC_METHOD_HEAP => self,
            UCT_ALLOC_METHOD_MMAP => self.rounded(page_size()),
            // Huge pages are not for what would fill less than half of them.
            _ => Some(self.rounded(HUGE_PAGE)).filter(|wish| wish.length < 2 * self.length)?,
        };
        let mut address = self.address;
        // SAFETY: as the caller vouches; the advice is for memory that was just allocated.
        unsafe {
            if let UCT_ALLOC_METHOD_HEAP | UCT_ALLOC_METHOD_THP = method {
                let alignment = if method == UCT_ALLOC_METHOD_THP { HUGE_PAGE } else { 64 };
                if self.is_fixed()
                    || libc::posix_memalign(&mut address, alignment, wish.length) != 0
                {
                    return None;
                }
                if method == UCT_ALLOC_METHOD_THP
                    && libc::madvise(address, wish.length, libc::MADV_HUGEPAGE) != 0
                {
                    libc::free(address);
                    return None;
                }
            } else {
                let mut flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
                flags |= if self.is_fixed() { libc::MAP_FIXED } else { 0 };
                if method == UCT_ALLOC_METHOD_HUGE {
                    flags |= libc::MAP_HUGETLB | libc::MAP_HUGE_2MB;
                }
                let rights = libc::PROT_READ | libc::PROT_WRITE;
                address = libc::mmap(address, wish.length, rights, flags, -1, 0);
            }
        }
        (address != libc::MAP_FAILED).then(|| wish.granted(address, method))
    }
}

/// Allocates host memory by the first of `methods` that works. `sys_device` is left as it is.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_mem_alloc(
    length: usize,
    methods: *const uct_alloc_method_t,
    num_methods: c_uint,
    params: *const uct_mem_alloc_params_t,
    mem: *mut uct_allocated_memory_t,
) -> ucs_status_t {
    // SAFETY: the caller passes its methods, parameters with live domains, and a place.
    guard("uct_mem_alloc", || unsafe {
        let (params, mem) = (present(params, "params")?, present(mem, "mem")?);
        let flags = field!(params, UCT_MEM_ALLOC_PARAM_FIELD_FLAGS, flags).unwrap_or(0);
        let address = field!(params, UCT_MEM_ALLOC_PARAM_FIELD_ADDRESS, address);
        let wish = Wish { length, flags, address: address.unwrap_or_default() }.check()?;
        if let Some(other @ 1..) = field!(params, UCT_MEM_ALLOC_PARAM_FIELD_MEM_TYPE, mem_type) {
            return Err(unsupported(format_args!("memory type {other} is not host memory")));
        }
        let domains = field!(params, UCT_MEM_ALLOC_PARAM_FIELD_MDS, mds);
        let domains =
            domains.map_or(Ok(&[][..]), |mds| array(mds.mds, mds.count as usize, "mds"))?;
        if num_methods == 0 {
            return Err(invalid("there is no method to try"));
        }
        for &method in array(methods, num_methods as usize, "methods")? {
            at_most(method as usize, UCT_ALLOC_METHOD_HUGE as usize, "a method")?;
            let granted = match method {
                UCT_ALLOC_METHOD_MD => domains.iter().find_map(|md| wish.grant_by_domain(*md).ok()),
                _ => wish.grant_by_system(method),
            };
            if let Some(granted) = granted {
                return Ok(store(granted, mem));
            }
        }
        ucs::diag!("uct_mem_alloc: none of the methods gives {length} bytes");
        Ok(UCS_ERR_NO_MEMORY)
    })
}

/// Frees what `uct_mem_alloc` gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_mem_free(mem: *const uct_allocated_memory_t) -> ucs_status_t {
    // SAFETY: the caller gives up an allocation, which is freed as it was made.
    guard("uct_mem_free", || unsafe {
        let mem = present(mem, "mem")?;
        match (*mem).method {
            UCT_ALLOC_METHOD_MD => drop(take((*mem).memh.cast::<ucp_mem>())?),
            UCT_ALLOC_METHOD_HEAP | UCT_ALLOC_METHOD_THP => libc::free((*mem).address),
            UCT_ALLOC_METHOD_MMAP | UCT_ALLOC_METHOD_HUGE => {
                libc::munmap((*mem).address, (*mem).length);
            }
            other => return Err(invalid(format_args!("there is no method {other}"))),
        }
        Ok(UCS_OK)
    })
}

/// Allocates whole pages from the interface's memory domain, with the rights in `flags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_iface_mem_alloc(
    iface: uct_iface_h,
    length: usize,
    flags: c_uint,
    name: *const c_char,
    mem: *mut uct_allocated_memory_t,
) -> ucs_status_t {
    _ = name;
    // SAFETY: the caller passes a live interface, whose domain is open, and a place.
    guard("uct_iface_mem_alloc", || unsafe {
        let (iface, mem) = (object(iface)?, present(mem, "mem")?);
        let wish = Wish { length, flags, address: ptr::null_mut() }.check()?;
        Ok(store(wish.grant_by_domain(iface.md)?, mem))
    })
}

/// Frees what `uct_iface_mem_alloc` gave.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uct_iface_mem_free(mem: *const uct_allocated_memory_t) {
    // SAFETY: the caller gives the allocation up.
    unsafe { uct_mem_free(mem) };
}
