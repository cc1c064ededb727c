//! Diverts a system call in running x86-64 code.
//!
//! The five-byte instruction before the `syscall` becomes a jump. Since that replaces exactly one
//! instruction, no thread can be stopped in the middle of it. The jump leads to a stub that does
//! what the instruction did and goes on to [`entry`], using only `rcx` and `r11`, which a system
//! call destroys anyway.
//!
//! Stores into running code are not atomic across a cache line, where RHEL 9's `mmap` needs one.
//! So the jump goes into a copy of the page, which `mremap` then puts in its place. A thread that
//! arrives meanwhile waits in a page fault.

use std::{
    arch::{asm, naked_asm},
    mem, slice,
};

use rustix::mm::{self, MprotectFlags, MremapFlags};
use ucs::{
    Error, Result, Status,
    os::{Mapping, Placement, page_size},
};

pub type Instruction = [u8; 5];

pub const JUMP: u8 = 0xe9;

/// # Safety
/// `site` holds `instruction`, which does not depend on its address, and then a `syscall`.
pub unsafe fn divert(site: usize, instruction: Instruction) -> Result<()> {
    let next = site + instruction.len();
    let stub = [
        &instruction[..],
        &[0x48, 0xb9], // movabs rcx, next
        &next.to_le_bytes(),
        &[0x49, 0xbb], // movabs r11, entry
        &(entry as *const () as usize).to_le_bytes(),
        &[0x41, 0xff, 0xe3], // jmp r11
    ];
    let [a, b, c, d] = place_stub(&stub.concat(), next)?.to_le_bytes();

    let start = site & !(page_size() - 1);
    let length = next.next_multiple_of(page_size()) - start;
    // SAFETY: these pages hold the site.
    let mut code = unsafe { slice::from_raw_parts(start as *const u8, length) }.to_vec();
    code[site - start..next - start].copy_from_slice(&[JUMP, a, b, c, d]);
    let copy = executable(&code, Placement::ANYWHERE)?;
    let (from, to) = (copy.base().as_ptr().cast(), start as *mut _);
    // SAFETY: the copy does all that the original does.
    unsafe { mm::mremap_fixed(from, length, length, MremapFlags::MAYMOVE, to) }
        .map_err(|error| Error::os("mremap", error))?;
    mem::forget(copy);
    Ok(())
}

fn executable(code: &[u8], placement: Placement) -> Result<Mapping> {
    let mapping = Mapping::private(code.len(), placement)?;
    let base = mapping.base().as_ptr();
    // SAFETY: the mapping is new, and as long as `code`.
    unsafe {
        base.copy_from(code.as_ptr(), code.len());
        mm::mprotect(base.cast(), code.len(), MprotectFlags::READ | MprotectFlags::EXEC)
    }
    .map_err(|error| Error::os("mprotect", error))?;
    Ok(mapping)
}

/// Maps `code` for ever within a jump's reach of `origin`, and returns the distance.
fn place_stub(code: &[u8], origin: usize) -> Result<i32> {
    const STEP: isize = 8 << 20;
    let hints = (1..i32::MAX as isize / STEP).flat_map(|steps| [-steps * STEP, steps * STEP]);
    for hint in hints.filter_map(|distance| origin.checked_add_signed(distance)) {
        let stub = executable(code, Placement::near(hint))?;
        if let Ok(distance) = i32::try_from(stub.base().as_ptr() as isize - origin as isize) {
            mem::forget(stub);
            return Ok(distance);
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
