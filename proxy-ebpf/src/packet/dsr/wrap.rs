//! Sends a client's packet to its backend's node.

use core::mem::offset_of;

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{ClientHash, Counter, Forwarding, NodeId, Outcome, Tuple};

use super::{
    tail,
    wrapper::{HOPS, Wrapper, overhead},
};
use crate::{
    maps,
    packet::{
        action::{Action, dropped},
        context::{self, PacketContext},
        header::store_ip,
        parse::{Content, Fragment},
        report,
        skb::Skb,
        tails,
        wire::{self, ETHERNET_LEN, UDP, Udp, len},
    },
    words,
};

/// Outer source ports, as in RFC 7510.
const FIRST_PORT: u16 = 49_152;

/// `None` for a packet that is too big even without a wrapper. The stack tells its sender so.
#[inline(always)]
pub fn send(skb: Skb) -> Option<Action> {
    match Action::of_code(socklb_wrap(skb.argument())) {
        Action::Redirect => Some(Action::Redirect),
        Action::Next => None,
        Action::Drop => {
            report::packet(Outcome::NotWrapped);
            Some(dropped(Counter::Dropped))
        }
    }
}

/// Sets `ctx.related` to the outer tuple for `ctx.node`. Its source port spreads flows over paths and
/// CPUs, and keeps a datagram's fragments together.
#[inline(never)]
pub fn address(ctx: &mut PacketContext) -> bool {
    let Some(own) = maps::dsr_address(NodeId::HERE, &ctx.node) else { return false };
    let is_whole = ctx.packet.ip.fragment == Fragment::Whole;
    let port = if is_whole { ctx.packet.tuple.source_port } else { 0 };
    ctx.related = Tuple {
        source: words::copy(own),
        destination: words::copy(&ctx.node),
        source_port: FIRST_PORT | ClientHash::of_flow(&ctx.packet.ip.source, port).0 as u16,
        destination_port: Forwarding::DSR_PORT,
        protocol: UDP.into(),
        direction: 0,
    };
    true
}

/// For `carried` bytes after the wrapper. UDP has no checksum: the client's own covers them.
#[inline(always)]
fn store_outer(skb: Skb, outer: &Tuple, carried: u32, part: u8) -> Option<()> {
    let length = len::<Udp>() + len::<Wrapper>() + carried;
    let udp = Udp { ports: wire::ports(outer), length: (length as u16).to_be(), checksum: 0 };
    let wrapper = wrapper_start(!outer.source.is_v4());
    (store_ip(skb, ETHERNET_LEN, outer, length, HOPS) != 0).then_some(())?;
    skb.store(wrapper - len::<Udp>(), &udp, 0)?;
    skb.store(wrapper + offset_of!(Wrapper, part) as u32, &part, 0)
}

#[inline(always)]
fn wrapper_start(is_v6: bool) -> u32 {
    ETHERNET_LEN + overhead(is_v6) - len::<Wrapper>()
}

/// Makes room for the outer headers, and names the backend.
#[inline(never)]
fn push(skb: Skb, ctx: &PacketContext, shortens: bool) -> bool {
    let (is_v6, port, id) = (ctx.packet.is_v6, ctx.backend.port.to_be(), ctx.tails.last_id);
    let backend = words::copy(&ctx.backend.address);
    let wrapper = Wrapper { magic: Wrapper::MAGIC, port, part: Wrapper::WHOLE, id, backend };
    skb.push_outer(overhead(is_v6), is_v6, shortens).is_some()
        && skb.store(wrapper_start(is_v6), &wrapper, 0).is_some()
}

#[inline(always)]
fn send_whole(skb: Skb, ctx: &mut PacketContext, shortens: bool) -> Option<Action> {
    push(skb, ctx, shortens).then_some(())?;
    store_outer(skb, &ctx.related, ctx.packet.ip.end.wrapping_sub(ETHERNET_LEN), Wrapper::WHOLE)?;
    ctx.finished = skb.stamp(ctx.route.device);
    Some(skb.send_by(&ctx.route))
}

/// A copy goes first, which says that it is the tail. Our egress hook cuts it down to that.
#[inline(always)]
fn send_in_parts(skb: Skb, ctx: &mut PacketContext) -> Option<Action> {
    let head_end = ctx.packet.ip.end.wrapping_sub(tails::LENGTH);
    let frame_end = head_end.wrapping_add(overhead(ctx.packet.is_v6));
    (ctx.packet.ip.end == skb.len() && head_end > ETHERNET_LEN + tail::CARRIER).then_some(())?;
    skb.load_into(head_end, &mut ctx.tails.leaving)?;
    tail::carry_sum(skb, &ctx.packet, tail::sum(&ctx.tails.leaving))?;
    ctx.tails.last_id = ctx.tails.last_id.wrapping_add(1);
    push(skb, ctx, false).then_some(())?;
    let (outer, device) = (words::copy(&ctx.related), ctx.route.device);
    store_outer(skb, &outer, tail::CARRIER, Wrapper::TAIL)?;
    skb.send_copy(device);
    store_outer(skb, &outer, head_end - ETHERNET_LEN, Wrapper::HEAD)?;
    skb.resize(frame_end)?;
    Some(skb.send_through_neighbour(device))
}

#[inline(always)]
fn wrap(skb: Skb, ctx: &mut PacketContext) -> Option<Action> {
    (ctx.interface.can_forward(ctx.device) && address(ctx)).then_some(())?;
    let wrapped = ctx.packet.wire_length(skb) + overhead(ctx.packet.is_v6);
    skb.route_with_room(ctx.device, &ctx.related, wrapped, &mut ctx.route);
    let is_tight = ctx.route.is_too_narrow();
    if is_tight {
        skb.route_with_room(ctx.device, &ctx.related, ctx.packet.wire_length(skb), &mut ctx.route);
    }
    if ctx.route.is_too_narrow() {
        let is_whole = ctx.packet.ip.fragment == Fragment::Whole;
        return (is_whole && ctx.packet.content == Content::Transport).then_some(Action::Next);
    }
    ctx.can_follow_route().then_some(())?;
    // Of a packet that is yet to be cut into segments, the kernel makes smaller ones.
    if is_tight && skb.segment_size() == 0 {
        send_in_parts(skb, ctx)
    } else {
        send_whole(skb, ctx, is_tight)
    }
}

/// Global, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_wrap(skb: *mut __sk_buff) -> u64 {
    let sent = context::current().and_then(|ctx| wrap(Skb::of_argument(skb), ctx));
    sent.unwrap_or(Action::Drop).code()
}
