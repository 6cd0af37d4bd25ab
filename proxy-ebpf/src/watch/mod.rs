//! Tells whoever watches of each decision and failure: `socklb trace`, `socklb top` and the
//! per-Service metrics. While nobody does, it costs two loads.
#![expect(non_upper_case_globals, reason = "these names are what bpftool shows")]

pub mod choices;
mod trace;
mod traffic;

use aya_ebpf::{
    btf_maps::PerCpuArray,
    helpers::generated::{bpf_get_current_cgroup_id, bpf_get_current_comm},
    macros::btf_map,
};
use proxy_common::Decision;

use self::trace::{Origin, Record};
use crate::select::random_below;

/// Each decision takes a random slot, since a socket hook can be interrupted by another hook.
const PLACES: usize = 64;

/// Carries a record into a global function, which takes only numbers.
#[btf_map]
static watched: PerCpuArray<Record, PLACES> = PerCpuArray::new();

#[inline(always)]
pub fn is_on() -> bool {
    trace::is_on() | traffic::is_on()
}

#[inline(always)]
fn record(place: u64) -> Option<&'static mut Record> {
    // SAFETY: the element is this CPU's.
    watched.get_ptr_mut(place as u32).map(|record| unsafe { &mut *record })
}

/// Call it only if [`is_on`]. `fill` writes in place, which spares the stack.
#[inline(always)]
pub fn report(fill: impl FnOnce(&mut Decision)) {
    let place = random_below(PLACES as u32).into();
    if let Some(record) = record(place) {
        fill(&mut record.decision);
        deliver(place, Origin::Packet as u64);
    }
}

/// The same within a system call, on a socket of that network namespace.
#[inline(always)]
pub fn report_call(netns_cookie: u64, fill: impl FnOnce(&mut Decision)) {
    let place = random_below(PLACES as u32).into();
    if let Some(record) = record(place) {
        fill(&mut record.decision);
        deliver(place, socklb_identify(place, netns_cookie));
    }
}

#[inline(always)]
fn deliver(place: u64, origin: u64) {
    socklb_count(place);
    socklb_trace(place, origin);
}

// These are global functions, so that each is verified once. None calls another, which spares the stack.

/// Fills in the record's caller, and returns its [`Origin`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_identify(place: u64, netns_cookie: u64) -> u64 {
    let Some(Record { caller, .. }) = record(place) else { return Origin::Call as u64 };
    caller.netns_cookie = netns_cookie;
    // SAFETY: the buffer has that length, and the helpers have no other preconditions.
    unsafe {
        caller.cgroup = bpf_get_current_cgroup_id();
        bpf_get_current_comm(caller.command.as_mut_ptr().cast(), caller.command.len() as u32);
    }
    if trace::is_subjects_call(netns_cookie) { Origin::Subject as u64 } else { Origin::Call as u64 }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_count(place: u64) -> u64 {
    if let Some(record) = record(place) {
        choices::note(&record.decision);
        traffic::count(&record.decision);
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_trace(place: u64, origin: u64) -> u64 {
    if let Some(record) = record(place) {
        trace::send(record, origin);
    }
    0
}
