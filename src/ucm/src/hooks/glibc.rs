//! Finds the places where glibc makes the system calls.

use std::{
    ffi::{CStr, c_long},
    mem,
    ops::Range,
    ptr, slice,
};

use ucs::{Result, Status};

use super::patch::{self, Instruction};

const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// `mov r9, [rsp + 8]`, by which `syscall` fetches the last argument.
const LOAD_LAST_ARGUMENT: Instruction = [0x4c, 0x8b, 0x4c, 0x24, 0x08];
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
const RTLD_DL_SYMENT: i32 = 1;

/// `mov eax, number`.
const fn load(number: c_long) -> Instruction {
    [0xb8, number as u8, 0, 0, 0]
}

/// Code that stays mapped, and the instruction that precedes its system call.
pub struct Function {
    name: &'static CStr,
    code: Range<usize>,
    before_call: Instruction,
}

pub fn functions() -> Result<Vec<Function>> {
    let wrappers = [
        (c"mmap", load(libc::SYS_mmap)),
        (c"munmap", load(libc::SYS_munmap)),
        (c"mremap", load(libc::SYS_mremap)),
        (c"madvise", load(libc::SYS_madvise)),
        (c"shmat", load(libc::SYS_shmat)),
        (c"shmdt", load(libc::SYS_shmdt)),
        (c"brk", load(libc::SYS_brk)),
        (c"syscall", LOAD_LAST_ARGUMENT),
    ];
    let mut all = Vec::new();
    for (name, before_call) in wrappers {
        all.push(Function { name, code: symbol(name)?.0, before_call });
    }
    // `dlclose` unmaps a library's variables through a private copy of the wrapper.
    let (anchor, base) = symbol(c"__tls_get_addr")?;
    let code = segment(base, anchor.start);
    all.push(Function { name: c"the loader's munmap", code, before_call: load(libc::SYS_munmap) });
    Ok(all)
}

/// The extent of a function of glibc's, even an interposed one, and the base of its file.
fn symbol(name: &CStr) -> Result<(Range<usize>, usize)> {
    // SAFETY: `Dl_info` is plain data, and the loader's symbol table stays mapped.
    let found = unsafe {
        let glibc = libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let address = libc::dlsym(glibc, name.as_ptr());
        let (mut info, mut entry) = (mem::zeroed(), ptr::null_mut());
        libc::dladdr1(address, &mut info, &mut entry, RTLD_DL_SYMENT);
        let size = entry.cast::<libc::Elf64_Sym>().as_ref().map(|entry| entry.st_size as usize);
        size.map(|size| (address as usize..address as usize + size, info.dli_fbase as usize))
    };
    found.ok_or_else(|| Status::UNSUPPORTED.because(format_args!("libc has no {name:?}")))
}

/// The segment around `address` of the shared object at `base`.
fn segment(base: usize, address: usize) -> Range<usize> {
    // SAFETY: a shared object's first page holds its headers.
    let headers = unsafe {
        let file = &*(base as *const libc::Elf64_Ehdr);
        let first = (base + file.e_phoff as usize) as *const libc::Elf64_Phdr;
        slice::from_raw_parts(first, file.e_phnum.into())
    };
    let loaded = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
    loaded
        .map(|header| {
            base + header.p_vaddr as usize..base + (header.p_vaddr + header.p_filesz) as usize
        })
        .find(|segment| segment.contains(&address))
        .unwrap_or(address..address)
}

impl Function {
    /// The first bytes, which another library's patch would change.
    pub fn start(&self) -> u64 {
        // SAFETY: the code is mapped, and more follows it.
        u64::from_le_bytes(unsafe { (self.code.start as *const [u8; 8]).read_volatile() })
    }

    /// Hooks the system calls that are not hooked yet. One caller at a time.
    pub fn hook(&self) -> Result<()> {
        // SAFETY: the code is mapped, and changes only after it has been copied.
        let code = unsafe { slice::from_raw_parts(self.code.start as *const u8, self.code.len()) };
        let code = code.to_vec();
        let body = code.strip_prefix(&ENDBR64).unwrap_or(&code);
        // A jump, or a `movabs` for one, leads to another library's hook. The self-test judges it.
        let mut hooked =
            matches!(body, [0xe9, ..] | [0xff, 0x25, ..] | [0x48 | 0x49, 0xb8..=0xbf, ..]);
        for (offset, bytes) in code.windows(7).enumerate().filter(|(_, b)| b.ends_with(&SYSCALL)) {
            if bytes.starts_with(&self.before_call) {
                // SAFETY: these seven bytes are that instruction and a `syscall`.
                unsafe { patch::divert(self.code.start + offset, self.before_call)? };
            }
            hooked |= bytes.starts_with(&self.before_call) || bytes[0] == patch::JUMP;
        }
        hooked.then_some(()).ok_or_else(|| {
            let name = self.name.to_string_lossy();
            Status::UNSUPPORTED.because(format_args!("the code of {name} has an unknown form"))
        })
    }
}
