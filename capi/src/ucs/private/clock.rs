//! The rate of the clock that the tools read with inline code: the processor's counter, or on an
//! x86-64 without a steady one, `gettimeofday`.

use std::sync::LazyLock;

use super::super::*;

/// Whether to read the time-stamp counter. While it is `UCS_TRY`, the tools ask first.
#[unsafe(no_mangle)]
pub static mut ucs_arch_x86_enable_rdtsc: ucs_ternary_auto_value_t = UCS_TRY;

static COUNTER_RATE: LazyLock<Option<f64>> = LazyLock::new(counter_rate);

#[cfg(target_arch = "x86_64")]
fn counter_rate() -> Option<f64> {
    use std::{
        arch::x86_64::_rdtsc,
        fs, thread,
        time::{Duration, Instant},
    };

    // A pair of readings with a preemption between them would skew the rate, so take the closest.
    let both_clocks = || {
        // SAFETY: every x86-64 has the instruction.
        let pair = |_| unsafe { (_rdtsc(), Instant::now(), _rdtsc()) };
        (0..8).map(pair).min_by_key(|(before, _, after)| after.wrapping_sub(*before))
    };
    let cpu = fs::read_to_string("/proc/cpuinfo").ok()?;
    cpu.split_whitespace().find(|&flag| flag == "constant_tsc")?;
    let (first, start, _) = both_clocks()?;
    thread::sleep(Duration::from_millis(10));
    let (last, end, _) = both_clocks()?;
    Some(last.checked_sub(first)? as f64 / (end - start).as_secs_f64())
}

#[cfg(target_arch = "aarch64")]
fn counter_rate() -> Option<f64> {
    let rate: u64;
    // SAFETY: Linux lets programs read this register.
    unsafe { std::arch::asm!("mrs {}, cntfrq_el0", out(reg) rate) };
    Some(rate as f64)
}

/// Chooses the clock.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_x86_init_tsc_freq() {
    let choice = if COUNTER_RATE.is_some() { UCS_YES } else { UCS_NO };
    // SAFETY: every caller stores the same value.
    unsafe { ucs_arch_x86_enable_rdtsc = choice };
}

/// Its ticks in a second.
#[unsafe(no_mangle)]
pub extern "C" fn ucs_get_cpu_clocks_per_sec() -> f64 {
    COUNTER_RATE.unwrap_or(1e6)
}
