//! Direct forwarding: from one device's ingress to the next one's egress, with no netfilter between.
//!
//! The route is looked up for each packet. One that is too big for it, has no hop left or has no
//! route goes to the stack, which fragments it or makes the ICMP error.

use core::mem::offset_of;

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{Forwarding, Interface, Leg};

use super::{
    conntrack::slot::Handle,
    context::{self, PacketContext},
    legs,
    parse::{Content, Fragment},
    skb::{Load as _, Skb},
    wire::Ipv4,
};
use crate::{order, words};

/// For a packet that has been given its translation at ingress. Where it can, this adds the one that
/// egress would make. Returns the leg that then stands for both.
#[inline(always)]
pub fn route(skb: Skb, flow: Handle, leg: Leg, ctx: &PacketContext) -> Leg {
    socklb_route_direct(skb.argument(), flow.argument(), (leg == Leg::Return).into());
    if leg == Leg::Return && words::load(&ctx.is_final) { Leg::Reply } else { leg }
}

const DONT_FRAGMENT: u16 = 0x4000;

/// Whether a packet of `length` bytes can follow the route for `ctx.translated`.
///
/// One that may be fragmented is left to a tunnel however long it is. In the stack, the overlay's own
/// masquerade would give it another port than the rest of its flow.
#[inline(always)]
pub fn find_route(skb: Skb, ctx: &mut PacketContext, length: u32) -> bool {
    skb.route_with_room(ctx.device, &ctx.translated, length, &mut ctx.route);
    if ctx.route.is_too_narrow() && !ctx.packet.is_v6 {
        let flags = skb.load(ctx.packet.ip.start + offset_of!(Ipv4, fragment) as u32);
        skb.route_from(ctx.device, &ctx.translated, &mut ctx.route);
        let out = ctx.cache.interface(ctx.route.device);
        if flags.is_none_or(|it| u16::from_be(it) & DONT_FRAGMENT != 0)
            || out.is_none_or(|it| !it.has(Interface::TUNNEL))
        {
            return false;
        }
    }
    ctx.can_follow_route()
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
    if find_route(skb, ctx, ctx.packet.wire_length(skb)) {
        ctx.redirect = ctx.route.device;
        ctx.is_final = ctx.route.is_resolved()
            && ctx.packet.content == Content::Transport
            && ctx.packet.ip.fragment == Fragment::Whole
            // Egress must see what may be a forged wrapper.
            && ctx.translated.destination_port != Forwarding::DSR_PORT
            && (is_reply != 0 || is_masqueraded_for_route(flow, ctx));
    }
    match (is_reply != 0, words::load(&ctx.is_final)) {
        (true, false) => legs::translate(flow.get(), Leg::Return, ctx),
        (false, true) => legs::translate(flow.get(), Leg::Forward, ctx),
        _ => {}
    }
    0
}
