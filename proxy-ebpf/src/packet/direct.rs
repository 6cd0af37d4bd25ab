//! Direct forwarding: from one device's ingress to the next one's egress, with no netfilter between.
//!
//! The route is looked up for each packet. One that is too big for it, has no hop left or has no
//! route goes to the stack, which fragments it or makes the ICMP error.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::Leg;

use super::{
    conntrack::slot::Handle,
    context::{self, PacketContext},
    forwarding, legs,
    parse::{Content, Fragment},
    skb::Skb,
};
use crate::{order, words};

/// For a packet that has been given its translation at ingress. Where it can, this adds the one that
/// egress would make. Returns the leg that then stands for both.
#[inline(always)]
pub fn route(skb: Skb, flow: Handle, leg: Leg, ctx: &PacketContext) -> Leg {
    socklb_route_direct(skb.argument(), flow.argument(), (leg == Leg::Return).into());
    if leg == Leg::Return && words::load(&ctx.is_final) { Leg::Reply } else { leg }
}

/// Whether the flow has its masquerade address, and that suits the route's device.
#[inline(always)]
fn is_masqueraded_for_route(flow: Handle, ctx: &mut PacketContext) -> bool {
    let masqueraded = words::load(&flow.get().masqueraded);
    let flow = order::after(&*flow.get(), masqueraded.into());
    let out = ctx.cache.interface(ctx.route.device);
    masqueraded != 0 && out.is_some_and(|out| out.address_like(&flow.backend) == flow.masquerade)
}

/// Global, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_route_direct(skb: *mut __sk_buff, id: u64, is_reply: u64) -> u64 {
    let (Some(flow), Some(ctx)) = (Handle::of_argument(id), context::current()) else { return 0 };
    if ctx.packet.ip.hops() <= 1
        || ctx.packet.content == Content::Redirect
        || !ctx.interface.can_forward(ctx.device)
    {
        return 0;
    }
    // A reply is routed from the frontend, so that it leaves by the uplink that has that address.
    if is_reply != 0 {
        legs::translate(flow.get(), Leg::Reply, ctx);
    }
    let skb = Skb::of_argument(skb);
    skb.route_with_room(ctx.device, &ctx.translated, ctx.packet.wire_length(skb), &mut ctx.route);
    if forwarding::can_follow_route(ctx) {
        ctx.redirect = ctx.route.device;
        ctx.is_final = ctx.route.is_resolved()
            && ctx.packet.content == Content::Transport
            && ctx.packet.ip.fragment == Fragment::Whole
            && (is_reply != 0 || is_masqueraded_for_route(flow, ctx));
    }
    match (is_reply != 0, words::load(&ctx.is_final)) {
        (true, false) => legs::translate(flow.get(), Leg::Return, ctx),
        (false, true) => legs::translate(flow.get(), Leg::Forward, ctx),
        _ => {}
    }
    0
}
