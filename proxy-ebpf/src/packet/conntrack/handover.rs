//! While the first release's flows are converted, its programs serve those that we lack.
#![expect(non_upper_case_globals, reason = "these names are what bpftool shows")]

use aya_ebpf::{
    Global,
    btf_maps::{Array, HashMap, ProgramArray},
    macros::btf_map,
    programs::TcContext,
};
use proxy_common::{Direction, FlowV1, Handover, Tuple};

use super::{index, slot};
use crate::{maps::ON_DEMAND, packet::context::PacketContext, words};

/// The agent sets it. While it is 0, the verifier removes all that is here.
#[unsafe(no_mangle)]
static CONVERTS_FLOWS: Global<u32> = Global::new(0);

#[btf_map]
static old_flows: Array<FlowV1, 1> = Array::new();
#[btf_map]
static old_flow_index: HashMap<Tuple, u32, 1, ON_DEMAND> = HashMap::new();
/// By [`Direction`].
#[btf_map]
static old_programs: ProgramArray<3> = ProgramArray::new();

#[inline(always)]
pub fn is_possible() -> bool {
    CONVERTS_FLOWS.load() != 0
}

#[inline(always)]
fn stage() -> u64 {
    slot::control().map_or(Handover::Nothing as u64, |control| words::load(&control.handover))
}

/// Whether one of the release's open flows has `key`.
#[inline(always)]
pub fn has_key(key: &Tuple, now: u32) -> bool {
    is_possible()
        && stage() != Handover::Nothing as u64
        // SAFETY: a recycled element only makes us pass a packet to programs that look again.
        && unsafe { old_flow_index.get(key) }
            .and_then(|&slot| old_flows.get(slot))
            .is_some_and(|flow| flow.expires > now)
}

#[inline(never)]
fn is_unconverted(ctx: &PacketContext, direction: Direction) -> bool {
    let key = ctx.packet.tuple.key(direction);
    index::owner(&key).is_none() && has_key(&key, ctx.now)
}

/// Returns only if the packet is ours to handle.
#[inline(always)]
pub fn pass_on(context: &TcContext, ctx: &PacketContext, direction: Direction) {
    let opens = direction == Direction::Ingress && ctx.packet.is_opening;
    if is_possible()
        && (stage() == Handover::Everything as u64 || (!opens && is_unconverted(ctx, direction)))
    {
        // SAFETY: nothing is held.
        unsafe { old_programs.tail_call(context, direction as u32) };
    }
}
