//! Which flows are wrapped, and when a handshake goes unwrapped instead.
//!
//! No reply comes by the first node, so all it hears is the client: an ACK, or the SYN again. A SYN
//! that keeps coming goes to the same backend unwrapped, which then has two half-open connections.
//! The client's ACK shows whose answer it has heard. If that is the second's, the backend is sound
//! and the wrapped way gets a strike. If it is the first's, the flow is wrapped again.

use proxy_common::{Address, ClientHash, Counter, Flow, NodeId, Phase, Run};

use super::{trials, wrap};
use crate::{
    maps::{self, SharedSet},
    order,
    packet::{
        conntrack::slot::{Handle, backend_of},
        context::{self, PacketContext},
        handshake,
        skb::Skb,
        wire::{ACK, FIN, RST, SYN},
    },
    select, words,
};

/// Whether a new flow is to be wrapped. Sets `ctx.node` if so.
#[inline(always)]
pub fn can_wrap(skb: Skb, ctx: &mut PacketContext) -> bool {
    if ctx.place == NodeId::UNSAID || ctx.first_try != 0 {
        return false;
    }
    let Some(node) = maps::dsr_address(ctx.place, &ctx.backend.address) else { return false };
    ctx.node = words::copy(node);
    // A connection that is already open can go on in no other way.
    (!ctx.packet.may_open_flow() || trials::allow()) && wrap::address(ctx) && {
        skb.route_from(ctx.device, &ctx.related, &mut ctx.route);
        ctx.can_follow_route()
    }
}

/// Whether a SYN or a datagram may follow its wrapped flow. If not, `ctx` may name the next one's backend.
#[inline(always)]
pub fn keeps(flow: Handle, generation: u32) -> bool {
    socklb_keeps_wrapped(flow.argument(), generation.into()) != 0
}

/// The same for any other request, of any flow.
#[inline(always)]
pub fn keeps_midstream(flow: Handle) -> bool {
    flow.get().first_try != Flow::TRIED_WRAPPED || socklb_keeps_unwrapped(flow.argument()) != 0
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

/// The node that the flow would be wrapped for now, if its backend is in `run`.
#[inline(always)]
fn node_of(flow: &Flow, run: Run) -> Option<&'static Address> {
    maps::dsr_address(select::find(run, &backend_of(flow))?.node(), &flow.backend)
}

/// Whether a new flow with its backend would be wrapped for the same node.
#[inline(always)]
fn is_current(flow: &mut Flow, ctx: &PacketContext, generation: u32) -> bool {
    if flow.generation == generation {
        return true;
    }
    let set = SharedSet::of_packet(order::after(&ctx.packet.tuple, generation));
    let Some(set) = set.filter(|set| set.is_dsr()) else { return false };
    let run = if ctx.packet.is_udp() { set.serving() } else { set.outside() };
    let is_current = node_of(flow, run).is_some_and(|node| *node == flow.masquerade);
    if is_current {
        flow.generation = generation;
    }
    is_current
}

/// For a SYN that has been sent again. One loss is everyday, and must not hide the client's address.
#[inline(always)]
fn gives_up(flow: &mut Flow) -> bool {
    let gives_up = flow.has_timed_out != 0
        || trials::of_address(&flow.masquerade, &flow.frontend).is_some_and(|it| it.strikes != 0)
        || trials::of_node(&flow.masquerade).is_some_and(|it| it.strikes != 0);
    flow.has_timed_out = 1;
    gives_up
}

// These are global functions, so that each is verified once.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_keeps_wrapped(id: u64, generation: u64) -> u64 {
    let (Some(flow), Some(ctx)) = (Handle::of_argument(id), context::current()) else { return 0 };
    let flow = flow.get();
    if flow.state.phase.is_closed() {
        return 0;
    }
    let is_kept = if ctx.packet.is_udp() {
        ctx.node = words::copy(&flow.masquerade);
        trials::allow()
    } else if !flow.state.was_opened_by(u32::from_be(ctx.packet.tcp.sequence)) {
        // The backend has ended the last connection, which this node could not see.
        return 0;
    } else if flow.state.phase != Phase::SYN_SENT || flow.state.opened == ctx.now {
        // It is a duplicate, since clients wait a second.
        return 1;
    } else if gives_up(flow) {
        (ctx.first_try, ctx.began) = (Flow::TRIED_WRAPPED, flow.state.opened);
        false
    } else {
        true
    };
    if is_kept && is_current(flow, ctx, generation as u32) {
        return 1;
    }
    ctx.named = backend_of(flow);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_keeps_unwrapped(id: u64) -> u64 {
    let (Some(flow), Some(ctx)) = (Handle::of_argument(id), context::current()) else { return 1 };
    let (flow, tcp) = (flow.get(), &ctx.packet.tcp);
    if tcp.flags & (SYN | ACK | RST) != ACK {
        return 1;
    }
    if flow.state.is_own_handshake(u32::from_be(tcp.acknowledged)) {
        // It closes without ever being established, which is what ends the others' trials.
        if tcp.flags & FIN != 0 {
            flow.first_try = 0;
        }
        return 1;
    }
    (ctx.named, ctx.began) = (backend_of(flow), flow.state.opened);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_was_answered(id: u64) -> u64 {
    let Some(flow) = Handle::of_argument(id) else { return 0 };
    maps::count(Counter::WrappedAnswered);
    trials::pass(&flow.get().masquerade, &flow.get().frontend);
    handshake::completed(flow);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_strike(id: u64) -> u64 {
    let (Some(flow), Some(ctx)) = (Handle::of_argument(id), context::current()) else { return 0 };
    let flow = flow.get();
    flow.first_try = 0;
    // If it was not answered at once this way either, the backend is as likely at fault.
    if flow.has_timed_out != 0 {
        return 0;
    }
    maps::count(Counter::WrappedUnanswered);
    ctx.related = flow.dialled();
    if let Some(set) = SharedSet::of_packet(&ctx.related)
        && let Some(node) = node_of(flow, set.outside())
        && let Some(trials) = trials::add_address(node, &flow.frontend)
    {
        trials.strike(ClientHash::of_source(&flow.client).0 as u32, flow.state.opened, ctx.now);
    }
    0
}
