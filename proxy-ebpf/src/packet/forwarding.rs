//! Which way a new flow takes to its backend. It keeps that for life, since conntrack must see all
//! of a connection or none of it. For another way, UDP gets another flow.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{Counter, Flow, Forwarding, NodeId, Outcome};

use super::{
    context::{self, PacketContext},
    direct, dsr,
    route::Route,
    skb::Skb,
};
use crate::{maps, words};

/// For a new flow that has its backend.
#[inline(always)]
pub fn choose(skb: Skb, ctx: &PacketContext) {
    if !is_node_by_stack() || ctx.is_unwrapped {
        socklb_choose_way(skb.argument());
    }
}

/// Whether it bypasses the stack, though its node or its Service no longer allows that.
#[inline(never)]
pub fn is_barred(flow: &Flow) -> bool {
    flow.forwarding == Flow::DIRECT && (is_node_by_stack() || is_by_stack(flow.service_port))
}

#[inline(always)]
fn is_node_by_stack() -> bool {
    maps::settings().is_none_or(|it| it.forwarding == Forwarding::Stack as u8)
}

#[inline(always)]
fn is_by_stack(service_port: u64) -> bool {
    maps::options(service_port).is_some_and(|it| it.by_stack != 0)
}

/// What `trace` says of it.
#[inline(always)]
pub fn outcome(ctx: &PacketContext) -> Outcome {
    if ctx.first_try == Flow::TRIED_WRAPPED {
        Outcome::Retried
    } else if ctx.is_unwrapped {
        Outcome::Unwrapped
    } else if ctx.forwarding == Flow::WRAPPED {
        Outcome::Wrapped
    } else if ctx.forwarding == Flow::DIRECT {
        Outcome::Direct
    } else {
        Outcome::Translated
    }
}

#[inline(always)]
pub fn count(ctx: &PacketContext) {
    if ctx.forwarding == Flow::DIRECT {
        maps::count(Counter::Direct);
    } else if ctx.forwarding == Flow::WRAPPED {
        maps::count(Counter::Wrapped);
    } else if ctx.is_unwrapped {
        maps::count(Counter::Unwrapped);
    }
}

/// Global, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_choose_way(skb: *mut __sk_buff) -> u64 {
    let (skb, Some(ctx)) = (Skb::of_argument(skb), context::current()) else { return 0 };
    if ctx.is_unwrapped {
        ctx.kind = Flow::OUTSIDE_KEPT;
    }
    if ctx.place == NodeId::HERE {
        ctx.forwarding = Flow::DSR_END;
        return 0;
    }
    if !matches!(ctx.kind, Flow::OUTSIDE | Flow::MASQUERADED)
        || !ctx.interface.can_forward(ctx.device)
        || is_by_stack(ctx.service_port)
    {
        return 0;
    }
    if dsr::can_wrap(skb, ctx) {
        ctx.forwarding = Flow::WRAPPED;
        return 0;
    }
    let (destination, destination_port) = (words::copy(&ctx.backend.address), ctx.backend.port);
    (ctx.translated.destination, ctx.translated.destination_port) = (destination, destination_port);
    // A datagram that the node must fragment needs the stack, and its reply then does too.
    let length = if ctx.packet.is_udp() { ctx.packet.wire_length(skb) } else { Route::ANY_ROOM };
    if direct::find_route(skb, ctx, length) {
        ctx.forwarding = Flow::DIRECT;
    }
    0
}
