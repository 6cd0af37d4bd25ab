//! Counts connections and failures for each Service and backend.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    btf_maps::{Array, HashMap},
    macros::btf_map,
};
use proxy_common::{BackendKey, Decision, Failure, Outcome, Traffic, TrafficKey};
use zerocopy::transmute;

use crate::{
    clock,
    maps::{self, ON_DEMAND},
    words,
};

/// When counting ends, in nanoseconds of `CLOCK_MONOTONIC`. 0 while it is off.
#[btf_map]
static traffic_lease: Array<u64, 1> = Array::new();
#[btf_map]
static traffic: HashMap<TrafficKey, Traffic, { Traffic::CAPACITY }, ON_DEMAND> = HashMap::new();
/// A new entry's value, for which the stack has no room.
#[btf_map]
static blank_traffic: Array<Traffic, 1> = Array::new();

/// Fields of [`Traffic`] go by their words.
const UNCOUNTED: u8 = 0xf;
const ANSWERED: u8 = 1 + Failure::ALL.len() as u8;
/// The field for each [`Outcome`], in four bits. A `match` would become a table in a map of its own.
const FIELDS: u128 = {
    let (mut fields, mut code) = (0, 0);
    while code < Outcome::ALL.len() {
        let field = match (Outcome::ALL[code], Failure::of(Outcome::ALL[code])) {
            (Outcome::Translated | Outcome::Direct | Outcome::Wrapped | Outcome::Unwrapped, _) => 0,
            (Outcome::Answered, _) => ANSWERED,
            (_, Some(failure)) => 1 + failure as u8,
            (_, None) => UNCOUNTED,
        };
        fields |= (field as u128) << (4 * code);
        code += 1;
    }
    fields
};

#[inline(always)]
pub fn is_on() -> bool {
    traffic_lease.get(0).is_some_and(|until_ns| *until_ns != 0)
}

#[inline(always)]
fn field(outcome: u16) -> usize {
    let half = if outcome < 16 { FIELDS as u64 } else { (FIELDS >> 64) as u64 };
    (half >> (4 * (outcome % 16))) as usize % 16
}

#[inline(always)]
fn entry(key: &TrafficKey, now_ns: u64) -> Option<*mut Traffic> {
    let known = traffic.get_ptr_mut(key);
    if known.is_some() {
        return known;
    }
    // It also fails if another CPU has just made the entry.
    let is_ours = traffic.insert(key, blank_traffic.get(0)?, BPF_NOEXIST.into()).is_ok();
    let made = traffic.get_ptr_mut(key)?;
    if is_ours {
        // SAFETY: the memory stays valid even if a reader deletes the entry.
        unsafe { (*made).made_ns = now_ns };
    }
    Some(made)
}

#[inline(always)]
pub fn count(decision: &Decision) {
    let Some(until_ns) = traffic_lease.get_ptr_mut(0).filter(|_| is_on()) else { return };
    let (now_ns, field) = (clock::nanoseconds(), field(decision.outcome));
    // SAFETY: the pointer is to the array's element. Readers renew long before the end.
    unsafe {
        if now_ns > *until_ns {
            *until_ns = 0;
            return;
        }
    }
    if field > ANSWERED.into() || decision.service_port == 0 {
        return;
    }
    let backend = BackendKey::behind(&decision.frontend, &decision.backend);
    // A mask, since clearing it would be a call of `memset`.
    let mask = if decision.has_backend() { u64::MAX } else { 0 };
    let [high, low, rest]: [u64; 3] = transmute!(backend);
    let key: TrafficKey = transmute!([decision.service_port, high & mask, low & mask, rest & mask]);
    let Some(counts) = entry(&key, now_ns) else { return maps::count_at(Traffic::OVERFLOW) };
    // SAFETY: the counts are the first words of the map's value.
    unsafe {
        words::add_wide(counts.cast::<u64>().add(field), 1);
        (*counts).used_ns = now_ns;
    }
}
