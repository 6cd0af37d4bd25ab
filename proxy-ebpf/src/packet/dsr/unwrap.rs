//! What becomes of a wrapped packet at each hook. This works in every mode, so that open
//! connections outlive a change of it.

use core::mem::offset_of;

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{Backend, Counter, Direction, Flow, Interface, Leg, NodeId, Outcome};

use super::{
    tail,
    wrapper::{HOPS, Wrapper, overhead},
};
use crate::{
    maps,
    packet::{
        action::{Action, dropped},
        conntrack::slot::Handle,
        context::{self, PacketContext},
        parse::{self, Fragment},
        report,
        skb::{Load as _, Skb},
        tails,
        wire::{Sum, Tcp, Udp, len},
    },
    words,
};

/// In place of an [`Action`]: the packet is handled as any other, or has become the client's.
const GOES_ON: u64 = 0;
const UNWRAPPED: u64 = 1;
/// TCP's option for the largest segment, with its length.
const MSS: [u8; 2] = [2, 4];
/// RFC 9293's default.
const LEAST_MSS: u16 = 536;

/// For a packet that [may be wrapped](super::may_be_wrapped). `None` if it goes on.
#[inline(always)]
pub fn meet(skb: Skb, ctx: &mut PacketContext, direction: Direction) -> Option<Action> {
    let code = match direction {
        Direction::Ingress => socklb_unwrap(skb.argument()),
        Direction::Egress => socklb_see_off(skb.argument()),
    };
    match code {
        GOES_ON => None,
        UNWRAPPED if direction == Direction::Ingress => {
            ctx.is_unwrapped = true;
            if parse::packet(skb, &ctx.interface, &mut ctx.packet) && is_restored(skb, ctx) {
                return None;
            }
            lost(Outcome::Misdelivered);
            Some(Action::Drop)
        }
        code => Some(Action::of_code(code)),
    }
}

/// For a packet at egress whose flow has direct server return.
#[inline(always)]
pub fn may_leave(skb: Skb, flow: Handle, leg: Leg) -> bool {
    socklb_may_leave(skb.argument(), flow.argument(), (leg == Leg::Reply).into()) != 0
}

#[inline(always)]
fn wrapper_of(skb: Skb, ctx: &PacketContext) -> Option<Wrapper> {
    let wrapper: Wrapper = skb.load(ctx.packet.ip.payload + len::<Udp>())?;
    (u32::from_ne_bytes(wrapper.magic) == u32::from_ne_bytes(Wrapper::MAGIC)).then_some(wrapper)
}

#[inline(always)]
fn lost(outcome: Outcome) -> u64 {
    report::packet(outcome);
    dropped(Counter::Dropped).code()
}

/// Returns whether the packet is now the client's, and not only a tail that has been kept.
#[inline(always)]
fn open(skb: Skb, ctx: &mut PacketContext, Wrapper { part, id, .. }: Wrapper) -> Option<bool> {
    let (ip, key) = (&ctx.packet.ip, u64::from(ctx.packet.tuple.source_port) << 8 | u64::from(id));
    let outer = ip.payload.wrapping_sub(ip.start) + len::<Udp>() + len::<Wrapper>();
    let (mut end, tail) = (ip.end, ctx.tails.place(key));
    if part == Wrapper::TAIL {
        skb.load_into(ip.end.wrapping_sub(tails::LENGTH), &mut tail.bytes)?;
        (tail.from, tail.key) = (words::copy(&ip.source), key);
        return Some(false);
    }
    // Before the outer headers go: on older kernels, a packet whose transport header has been
    // pulled cannot be resized.
    if part == Wrapper::HEAD {
        (tail.key == key && tail.from == ip.source).then_some(())?;
        tail.key = 0;
        skb.resize(end.wrapping_add(tails::LENGTH))?;
        skb.store(end, &tail.bytes, 0)?;
        end = end.wrapping_add(tails::LENGTH);
    }
    skb.pull_outer(outer)?;
    let sum = if part == Wrapper::HEAD { tail::sum(&tail.bytes) } else { 0 };
    (ctx.tails.joined_end, ctx.tails.joined_sum) = (end.wrapping_sub(outer), sum);
    Some(true)
}

/// For the client's packet, once that has been parsed.
#[inline(never)]
fn is_restored(skb: Skb, ctx: &PacketContext) -> bool {
    // A device that has merged several wrapped packets leaves more than the first one's length.
    ctx.packet.ip.end == ctx.tails.joined_end
        && (ctx.tails.joined_sum == 0
            || tail::carry_sum(skb, &ctx.packet, !ctx.tails.joined_sum).is_some())
}

// These are global functions, so that each is verified once.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_unwrap(skb: *mut __sk_buff) -> u64 {
    let (skb, Some(ctx)) = (Skb::of_argument(skb), context::current()) else { return GOES_ON };
    let is_ours = maps::node_at(&ctx.packet.ip.destination) == Some(NodeId::HERE);
    let Some(wrapper) = wrapper_of(skb, ctx).filter(|_| is_ours) else { return GOES_ON };
    if ctx.interface.has(Interface::POD)
        || ctx.packet.ip.fragment != Fragment::Whole
        || maps::node_at(&ctx.packet.ip.source).is_none()
    {
        return lost(Outcome::Forged);
    }
    ctx.named = Backend::new(wrapper.backend, u16::from_be(wrapper.port));
    match open(skb, ctx, wrapper) {
        Some(true) => UNWRAPPED,
        Some(false) => Action::Drop.code(),
        None => lost(Outcome::Misdelivered),
    }
}

/// Once masqueraded, a wrapper of a pod's or a client's making would pass for this node's.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_see_off(skb: *mut __sk_buff) -> u64 {
    let (skb, Some(ctx)) = (Skb::of_argument(skb), context::current()) else { return GOES_ON };
    let wrapper = wrapper_of(skb, ctx).filter(|_| !ctx.interface.has(Interface::POD));
    let (Some(wrapper), ip) = (wrapper, &ctx.packet.ip) else { return GOES_ON };
    if ip.hops() != HOPS {
        let is_in_transit = maps::node_at(&ip.source).is_some_and(|node| node != NodeId::HERE);
        return if is_in_transit { GOES_ON } else { lost(Outcome::Forged) };
    }
    if wrapper.part != Wrapper::TAIL || skb.len() == ip.end {
        return Action::Next.code();
    }
    let bytes = &mut ctx.tails.leaving;
    let is_cut = skb.load_into(skb.len().wrapping_sub(tails::LENGTH), bytes).is_some()
        && skb.resize(ip.end).is_some()
        && skb.store(ip.end.wrapping_sub(tails::LENGTH), bytes, 0).is_some();
    if is_cut { skb.send_through_neighbour(ctx.device).code() } else { lost(Outcome::NotWrapped) }
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_may_leave(skb: *mut __sk_buff, id: u64, is_reply: u64) -> u64 {
    let (Some(flow), Some(ctx)) = (Handle::of_argument(id), context::current()) else { return 1 };
    // It was left to the stack for an ICMP error, and has been fragmented instead.
    if flow.get().forwarding == Flow::WRAPPED && is_reply == 0 {
        report::flow(flow, Outcome::NotWrapped);
        maps::count(Counter::Dropped);
        return 0;
    }
    if ctx.packet.is_syn() && is_reply != 0 {
        clamp_segments(Skb::of_argument(skb), ctx);
    }
    1
}

/// Has the client leave room for a wrapper, so that its segments travel whole. Every common stack
/// puts that option first in its SYN.
#[inline(always)]
fn clamp_segments(skb: Skb, ctx: &PacketContext) {
    let (tcp, room) = (ctx.packet.ip.payload, overhead(ctx.packet.is_v6) as u16);
    let Some([kind, old]) = skb.load::<[u16; 2]>(tcp + len::<Tcp>()) else { return };
    if ctx.packet.tcp.header_len() == len::<Tcp>()
        || kind != u16::from_ne_bytes(MSS)
        || u16::from_be(old) < LEAST_MSS + room
    {
        return;
    }
    let new = (u16::from_be(old) - room).to_be();
    if skb.store(tcp + len::<Tcp>() + len::<u16>(), &new, 0).is_some() {
        let change = Sum::change([old.into()], [new.into()]).folded();
        let _ = skb.adjust_checksum(tcp + offset_of!(Tcp, checksum) as u32, change, 0);
    }
}
