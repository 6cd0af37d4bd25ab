//! What a packet does to its flow's state, and what its tuple becomes.

use proxy_common::{Flow, Leg, Side};

use super::{
    conntrack::{slot::Handle, state},
    context::PacketContext,
    dsr, handshake,
    parse::Content,
    skb::Skb,
};
use crate::{order, words};

/// A Service's flow is tracked on the client's side, and a foreign one on the network's. ICMP
/// errors follow a flow, and leave its state alone.
#[inline(never)]
pub fn track(skb: Skb, flow: Handle, leg: Leg, ctx: &mut PacketContext) {
    let is_on_clients_side = matches!(leg, Leg::Request | Leg::Reply);
    if ctx.packet.content == Content::Transport
        && is_on_clients_side != (flow.get().kind == Flow::FOREIGN)
    {
        let from =
            if matches!(leg, Leg::Request | Leg::Forward) { Side::Client } else { Side::Backend };
        if state::track(skb, flow, from, ctx) {
            match flow.get().forwarding {
                Flow::WRAPPED => dsr::was_answered(flow),
                _ => handshake::replied(flow),
            }
        }
    }
    words::clear_result();
}

/// Not inlined, to keep the tuples' copies off the entry points' stacks.
#[inline(never)]
pub fn translate(flow: &Flow, leg: Leg, ctx: &mut PacketContext) {
    match leg {
        Leg::Request => ctx.translated = flow.inner(),
        Leg::Forward => match words::load(&flow.masqueraded) {
            0 => {}
            masqueraded => ctx.translated = order::after(flow, masqueraded.into()).outer(),
        },
        Leg::Return => ctx.translated = flow.inner().reversed(),
        Leg::Reply => ctx.translated = flow.dialled().reversed(),
    }
    words::clear_result();
}
