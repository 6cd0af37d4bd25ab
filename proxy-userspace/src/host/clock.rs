//! `CLOCK_MONOTONIC`, which programs and all agents share, and which a wall-clock step leaves alone.

use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

pub fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from)
}

pub fn monotonic_ns() -> u64 {
    monotonic().as_nanos() as u64
}

/// A time from a map. `None` for 0, which means never, and for a time that has not come yet.
pub fn instant(ns: u64) -> Option<Instant> {
    let age = monotonic_ns().checked_sub(ns).filter(|_| ns != 0)?;
    Instant::now().checked_sub(Duration::from_nanos(age))
}

pub fn monotonic_seconds() -> u32 {
    (monotonic_ns() / 1_000_000_000) as u32
}

/// The CPU time that this thread has used.
pub fn thread_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}
