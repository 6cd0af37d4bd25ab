//! Which flows are wrapped, and whether that works.
//!
//! No reply comes by this node, so all it hears is the client: an ACK, or the SYN again. A repeated
//! SYN goes to the same backend unwrapped. If that is answered the backend is sound, and its node
//! gets a strike.

use aya_ebpf::bindings::{BPF_ANY, BPF_NOEXIST};
use proxy_common::{
    Address, ClientHash, Counter, DsrTrials, Flow, Forwarding, Interface, NodeId, Phase, Tuple,
};

use super::wrap;
use crate::{
    maps::{self, SharedSet},
    order,
    packet::{
        conntrack::slot::{Handle, backend_of},
        context::{self, PacketContext},
        handshake,
        parse::Unreachable,
        skb::Skb,
    },
    select, words,
};

#[inline(always)]
fn trials(node: &Address) -> Option<&'static mut DsrTrials> {
    // SAFETY: the memory stays valid even if the entry is removed, and any bytes are valid.
    maps::dsr_trials.get_ptr_mut(node).map(|trials| unsafe { &mut *trials })
}

/// Whether a new flow is to be wrapped. Sets `ctx.node` if so.
#[inline(always)]
pub fn can_wrap(skb: Skb, ctx: &mut PacketContext) -> bool {
    if ctx.place == NodeId::UNSAID || ctx.first_try != 0 {
        return false;
    }
    let Some(node) = maps::dsr_address(ctx.place, &ctx.backend.address) else { return false };
    ctx.node = words::copy(node);
    // A connection that is already open can go on in no other way.
    if let Some(trials) = trials(&ctx.node).filter(|it| it.is_suspended())
        && ctx.packet.may_open_flow()
    {
        if ctx.packet.is_udp() || ctx.now.wrapping_sub(trials.tried) < DsrTrials::INTERVAL {
            return false;
        }
        trials.tried = ctx.now;
    }
    wrap::address(ctx) && {
        skb.route_from(ctx.device, &ctx.related, &mut ctx.route);
        ctx.can_follow_route()
    }
}

/// Whether a SYN or a datagram may follow its wrapped flow. If not, `ctx` may name the next one's backend.
#[inline(always)]
pub fn keeps(flow: Handle, generation: u32) -> bool {
    socklb_keeps_wrapped(flow.argument(), generation.into()) != 0
}

#[inline(always)]
pub fn was_answered(flow: Handle) {
    socklb_was_answered(flow.argument());
}

/// For any flow that has just been tracked.
#[inline(always)]
pub fn judge_retry(flow: Handle) {
    if flow.get().first_try == Flow::TRIED_WRAPPED && flow.get().state.is_established() {
        socklb_strike(flow.argument());
    }
}

/// For an ICMP error that is about no flow's packet.
#[inline(always)]
pub fn see_error(ctx: &PacketContext) {
    // A host that cannot be reached says nothing of the mode.
    if ctx.packet.tuple.source_port == Forwarding::DSR_PORT
        && ctx.packet.unreachable != Unreachable::Host
    {
        socklb_see_wrapper_error();
    }
}

/// The node that its backend's packets would be wrapped for now.
#[inline(always)]
fn node_of(flow: &Flow, dialled: &Tuple) -> Option<&'static Address> {
    let found = select::find(SharedSet::of_packet(dialled)?.serving(), &backend_of(flow))?;
    maps::dsr_address(found.node(), &flow.backend)
}

// These are global functions, so that each is verified once.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_was_answered(id: u64) -> u64 {
    let Some(flow) = Handle::of_argument(id) else { return 0 };
    maps::count(Counter::WrappedAnswered);
    if trials(&flow.get().masquerade).is_some() {
        let _ = maps::dsr_trials.remove(flow.get().masquerade);
    }
    handshake::completed(flow);
    0
}

/// A wrapper was too big for a link between the nodes, or was refused. No handshake shows the first.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_see_wrapper_error() -> u64 {
    let Some(ctx) = context::current() else { return 0 };
    let (node, own) = (&ctx.packet.tuple.source, &ctx.packet.tuple.destination);
    if ctx.packet.is_udp()
        && !ctx.interface.has(Interface::POD)
        && maps::node_at(own) == Some(NodeId::HERE)
        && maps::node_at(node).is_some()
    {
        let _ = maps::dsr_trials.insert(node, DsrTrials::refuted(ctx.now), BPF_ANY.into());
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_keeps_wrapped(id: u64, generation: u64) -> u64 {
    let (Some(flow), Some(ctx)) = (Handle::of_argument(id), context::current()) else { return 0 };
    let (flow, generation) = (flow.get(), generation as u32);
    if flow.state.phase.is_closed() {
        return 0;
    }
    // Clients wait a second, so a SYN in the same second is a duplicate.
    if flow.state.phase == Phase::SYN_SENT && flow.state.opened != ctx.now {
        ctx.first_try = Flow::TRIED_WRAPPED;
    } else if !trials(&flow.masquerade).is_some_and(|it| it.is_suspended())
        && (flow.generation == generation
            || node_of(flow, order::after(&ctx.packet.tuple, generation))
                .is_some_and(|node| *node == flow.masquerade))
    {
        flow.generation = generation;
        return 1;
    }
    ctx.named = backend_of(flow);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_strike(id: u64) -> u64 {
    let (Some(flow), Some(ctx)) = (Handle::of_argument(id), context::current()) else { return 0 };
    flow.get().first_try = 0;
    maps::count(Counter::WrappedUnanswered);
    ctx.related = flow.get().dialled();
    let Some(node) = node_of(flow.get(), &ctx.related) else { return 0 };
    // It fails if the entry is there.
    let _ = maps::dsr_trials.insert(node, DsrTrials::default(), BPF_NOEXIST.into());
    if let Some(trials) = trials(node) {
        trials.strike(ClientHash::of_source(&flow.get().client).0 as u32, ctx.now);
    }
    0
}
