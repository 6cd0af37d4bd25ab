//! The frontend for which each backend was last chosen. An ICMP error names only the backend.

use aya_ebpf::{btf_maps::Array, macros::btf_map};
use proxy_common::{Backend, Decision, Frontend, Outcome};
use zerocopy::transmute;

use crate::{clock, words};

const SLOTS: usize = 1024;
/// Longer than it takes to give up on a neighbour. A later error may be for a client of no Service.
const LIFETIME_NS: u64 = 4 * clock::NANOSECONDS;

#[repr(C)]
pub struct Choice {
    pub frontend: Frontend,
    backend: Backend,
    pub service_port: u64,
    chosen_ns: u64,
    /// When it was last found to be unreachable, or to refuse.
    failed_ns: u64,
}

/// A direct-mapped cache. A race can only give one error to the wrong Service.
#[btf_map]
static choices: Array<Choice, SLOTS> = Array::new();

#[inline(always)]
fn slot(backend: &Backend, protocol: u16) -> Option<&'static mut Choice> {
    let [.., last]: [u32; 4] = transmute!(backend.address);
    let mixed = (last ^ u32::from(backend.port ^ protocol)).wrapping_mul(0x9e37_79b9);
    // SAFETY: an array's element is always valid.
    choices.get_ptr_mut(mixed >> (u32::BITS - SLOTS.ilog2())).map(|choice| unsafe { &mut *choice })
}

#[inline(always)]
pub(super) fn note(decision: &Decision) {
    let Some(choice) = slot(&decision.backend, decision.frontend.protocol) else { return };
    if decision.is_translation() {
        words::transfer(&decision.frontend, &mut choice.frontend);
        words::transfer(&decision.backend, &mut choice.backend);
        (choice.service_port, choice.chosen_ns) = (decision.service_port, clock::nanoseconds());
    } else if decision.outcome == Outcome::Unreachable as u16
        || decision.outcome == Outcome::BackendRefused as u16
    {
        choice.failed_ns = clock::nanoseconds();
    }
}

#[inline(always)]
pub fn last(backend: &Backend, protocol: u16) -> Option<&'static Choice> {
    let choice = slot(backend, protocol)?;
    let is_recent = clock::nanoseconds() < choice.chosen_ns.wrapping_add(LIFETIME_NS);
    (is_recent
        && words::are_equal(&choice.backend, backend)
        && choice.frontend.protocol == protocol)
        .then_some(choice)
}

impl Choice {
    #[inline(always)]
    pub fn has_just_failed(&self) -> bool {
        clock::nanoseconds() < self.failed_ns.wrapping_add(clock::NANOSECONDS)
    }
}
