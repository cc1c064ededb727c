//! Diverts a system call in running x86-64 code.
//!
//! The five-byte instruction before the `syscall` becomes a jump. Since that replaces exactly one
//! instruction, no thread can be stopped in the middle of it. The jump leads to a stub that does
//! what the instruction did and goes on to [`entry`], using only `rcx` and `r11`, which a system
//! call destroys anyway.

use std::{
    arch::{asm, naked_asm},
    io, mem, ptr,
};

use rustix::{
    mm::{self, MapFlags, MprotectFlags, ProtFlags},
    thread::{MembarrierCommand, membarrier},
};
use ucs::{Error, Result, Status, os::page_size};

pub type Instruction = [u8; 5];

pub const JUMP: u8 = 0xe9;
const JUMP_TO_ITSELF: [u8; 2] = [0xeb, 0xfe];
const CACHE_LINE: usize = 64;
const CODE: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::EXEC);

/// # Safety
/// `site` holds `instruction`, which does not depend on its address, and then a `syscall`.
pub unsafe fn divert(site: usize, instruction: Instruction) -> Result<()> {
    if site % CACHE_LINE == CACHE_LINE - 1 {
        return Err(Status::UNSUPPORTED.because("an instruction cannot be replaced atomically"));
    }
    let next = site + instruction.len();
    let code = [
        &instruction[..],
        &[0x48, 0xb9], // movabs rcx, next
        &next.to_le_bytes(),
        &[0x49, 0xbb], // movabs r11, entry
        &(entry as *const () as usize).to_le_bytes(),
        &[0x41, 0xff, 0xe3], // jmp r11
    ];
    let [a, b, c, d] = place_stub(&code.concat(), next)?.to_le_bytes();

    let first_page = site & !(page_size() - 1);
    let (pages, length) = (first_page as *mut _, next - first_page);
    // SAFETY: the pages stay executable throughout. A thread that arrives while the jump is
    // incomplete spins on its first two bytes, which change in one store; with its signals
    // blocked, that is never this thread.
    unsafe {
        mm::mprotect(pages, length, CODE | MprotectFlags::WRITE).map_err(refused)?;
        let (mut all, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_BLOCK, &all, &mut before);
        store(site, JUMP_TO_ITSELF);
        store(site + 2, [b, c]);
        store(site + 3, [c, d]);
        store(site, [JUMP, a]);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        mm::mprotect(pages, length, CODE).map_err(refused)
    }
}

fn refused(error: rustix::io::Errno) -> Error {
    Status::UNSUPPORTED.because(format_args!("mprotect: {}", io::Error::from(error)))
}

/// Writes two bytes of code at once, and has every processor drop what it has decoded.
unsafe fn store(address: usize, bytes: [u8; 2]) {
    // SAFETY: the caller has made the address writable.
    unsafe { asm!("mov [{}], {:x}", "mfence", in(reg) address, in(reg) u16::from_le_bytes(bytes)) };
    // Linux before 4.16 refuses, which leaves it to the processors' own snooping.
    _ = membarrier(MembarrierCommand::RegisterPrivateExpeditedSyncCore)
        .and_then(|()| membarrier(MembarrierCommand::PrivateExpeditedSyncCore));
}

/// Maps `code` for ever within a jump's reach of `origin`, and returns the distance.
fn place_stub(code: &[u8], origin: usize) -> Result<i32> {
    const STEP: isize = 8 << 20;
    let hints = (1..i32::MAX as isize / STEP).flat_map(|steps| [-steps * STEP, steps * STEP]);
    for hint in hints.filter_map(|distance| origin.checked_add_signed(distance)) {
        let writable = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: without MAP_FIXED the page is a new one.
        unsafe {
            let page = mm::mmap_anonymous(hint as *mut _, code.len(), writable, MapFlags::PRIVATE);
            let Ok(page) = page else { continue };
            if let Ok(distance) = i32::try_from(page as isize - origin as isize) {
                page.cast::<u8>().copy_from(code.as_ptr(), code.len());
                return mm::mprotect(page, code.len(), CODE).map(|()| distance).map_err(refused);
            }
            _ = mm::munmap(page, code.len());
        }
    }
    Err(Status::NO_MEMORY.because("no page near libc is free"))
}

/// Stands for the `syscall` instruction at `rcx`, and like it preserves the other registers.
/// Any call but ours goes back to that instruction, since `clone` and `vfork` switch stacks.
#[unsafe(naked)]
unsafe extern "C" fn entry() {
    naked_asm!(
        ".irp number, {mmap}, {munmap}, {mremap}, {madvise}, {shmat}, {shmdt}, {brk}",
        "cmp eax, \\number",
        "je 2f",
        ".endr",
        "jmp rcx",
        "2:",
        // The caller may keep data in the 128 bytes below its stack pointer.
        "sub rsp, 128",
        ".irp register, rcx, rbp, r9, r8, r10, rdx, rsi, rdi",
        "push \\register",
        ".endr",
        "mov rbp, rsp",
        "sub rsp, 512",
        "and rsp, -16",
        "fxsave64 [rsp]",
        "mov edi, eax",
        "mov rsi, rbp",
        "call {intercept}",
        "fxrstor64 [rsp]",
        "mov rsp, rbp",
        ".irp register, rdi, rsi, rdx, r10, r8, r9, rbp, rcx",
        "pop \\register",
        ".endr",
        "add rsp, 128",
        "add rcx, 2",
        "jmp rcx",
        mmap = const libc::SYS_mmap,
        munmap = const libc::SYS_munmap,
        mremap = const libc::SYS_mremap,
        madvise = const libc::SYS_madvise,
        shmat = const libc::SYS_shmat,
        shmdt = const libc::SYS_shmdt,
        brk = const libc::SYS_brk,
        intercept = sym super::calls::intercept,
    )
}

/// Makes a system call past the hooks. An error is a small negative number.
///
/// # Safety
/// As for that call.
pub unsafe fn syscall(number: libc::c_long, [a, b, c, d, e, f]: [usize; 6]) -> usize {
    let result;
    // SAFETY: this is the kernel's calling convention.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number as usize => result,
            in("rdi") a, in("rsi") b, in("rdx") c, in("r10") d, in("r8") e, in("r9") f,
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

/// Asks by valgrind's protocol for client requests.
pub fn under_valgrind() -> bool {
    const RUNNING_ON_VALGRIND: [usize; 6] = [0x1001, 0, 0, 0, 0, 0];
    let answer: usize;
    // SAFETY: on a real processor the rotations add up to none.
    unsafe {
        asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") &RUNNING_ON_VALGRIND,
            inout("rdx") 0usize => answer,
        );
    }
    answer != 0
}
