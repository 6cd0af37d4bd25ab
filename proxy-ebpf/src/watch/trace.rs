//! Sends what passes its filter to `socklb trace`, through a ring buffer.

use aya_ebpf::{
    btf_maps::{Array, ArrayOfMaps, RingBuf},
    helpers::generated::{bpf_get_current_ancestor_cgroup_id, bpf_ringbuf_output},
    macros::btf_map,
};
use proxy_common::{Address, Caller, Decision, Outcome, PodKey, Set, TraceSubject, Tracer};

use crate::clock;

#[btf_map]
static tracer: Array<Tracer, 1> = Array::new();
#[btf_map]
static trace_subject: Array<TraceSubject, 1> = Array::new();
/// The command brings its own ring buffer, so a node pays for it only then.
#[btf_map]
static traces: ArrayOfMaps<RingBuf<(), { Tracer::RING_BYTES as usize }>, 1> = ArrayOfMaps::new();

#[repr(C)]
pub struct Record {
    pub decision: Decision,
    pub caller: Caller,
}

#[repr(u64)]
pub enum Origin {
    Packet,
    Call,
    /// A call by the pod that is being traced.
    Subject,
}

#[inline(always)]
pub fn is_on() -> bool {
    tracer.get(0).is_some_and(|it| it.until_ns != 0)
}

#[inline(always)]
pub fn is_subjects_call(netns_cookie: u64) -> bool {
    let Some(subject) = trace_subject.get(0) else { return false };
    if subject.netns_cookie == netns_cookie {
        return true;
    }
    if subject.cgroup == 0 {
        return false;
    }
    for level in 1..=PodKey::CGROUP_LEVELS {
        // SAFETY: the helper has no preconditions.
        if unsafe { bpf_get_current_ancestor_cgroup_id(level) } == subject.cgroup {
            return true;
        }
    }
    false
}

#[inline(always)]
fn is_wanted(filter: &Tracer, decision: &Decision) -> bool {
    if filter.service != 0 && decision.service_port != 0 {
        return filter.service == Set::service(decision.service_port);
    }
    let Some(TraceSubject { other_address, .. }) = trace_subject.get(0) else { return false };
    let is_end = |address: &Address, port: u16| {
        (filter.port == 0 || filter.port == port.into())
            && (filter.address == Address::ANY_V6
                || filter.address == *address
                || (other_address == address && *other_address != Address::ANY_V6))
    };
    is_end(&decision.frontend.address, decision.frontend.port)
        || is_end(&decision.backend.address, decision.backend.port)
        || is_end(&decision.client, decision.client_port)
}

#[inline(always)]
pub fn send(record: &mut Record, origin: u64) {
    // SAFETY: an array's element is always valid. A race can only miscount the budget.
    let Some(filter) = tracer.get_ptr_mut(0).map(|it| unsafe { &mut *it }) else { return };
    if filter.until_ns == 0 || record.decision.outcome == Outcome::Answered as u16 {
        return;
    }
    if clock::nanoseconds() > filter.until_ns {
        filter.until_ns = 0;
        return;
    }
    if origin != Origin::Subject as u64 && !is_wanted(filter, &record.decision) {
        return;
    }
    if filter.budget == 0 {
        filter.missed = filter.missed.wrapping_add(1);
        return;
    }
    filter.budget = filter.budget.saturating_sub(1);
    let length =
        if origin == Origin::Packet as u64 { size_of::<Decision>() } else { size_of::<Record>() };
    let Some(ring) = traces.get(0) else { return };
    let ring = core::ptr::from_ref(ring).cast_mut().cast();
    // SAFETY: the record is at least that long.
    if unsafe { bpf_ringbuf_output(ring, (&raw mut *record).cast(), length as u64, 0) } != 0 {
        filter.missed = filter.missed.wrapping_add(1);
    }
}
