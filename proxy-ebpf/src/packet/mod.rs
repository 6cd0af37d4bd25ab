//! The packet path: TC hooks for whatever reaches an interface untranslated.
//!
//! Translation happens at the edges of the node's stack, so that routing, netfilter and conntrack
//! see one symmetric flow between client and backend:
//!
//! ```text
//! request:  ingress: to the backend -> the stack -> egress: masquerade, if the reply would not return
//! reply:    ingress: undo masquerade -> the stack -> egress: from the frontend
//! ```
//!
//! On request, outside clients' packets bypass the stack instead: see [`direct`] and [`dsr`].

mod action;
mod cache;
mod conntrack;
mod context;
mod direct;
mod dnat;
mod dsr;
mod exchanges;
mod forwarding;
mod fragments;
mod handshake;
mod header;
mod legs;
mod parse;
mod pick;
mod ports;
mod prefilter;
mod refuse;
mod report;
mod rewrite;
mod route;
mod sctp;
mod skb;
mod snat;
mod sockets;
mod stand_in;
mod stray_errors;
mod strays;
mod tails;
mod wire;

use aya_ebpf::{macros::classifier, programs::TcContext};
use proxy_common::{Counter, Direction, Flow, Interface, Leg, Outcome};

use self::{
    action::Action,
    conntrack::{
        handover, index,
        slot::{Handle, backend_of},
    },
    context::PacketContext,
    parse::{Content, Fragment},
    skb::Skb,
    strays::Fate,
};
use crate::{log::Event, words};

#[classifier]
fn socklb_ingress(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let Some(ctx) = begin(skb, Direction::Ingress) else { return Action::Next as i32 };
    handover::pass_on(&context, ctx, Direction::Ingress);
    handle(skb, ctx, Direction::Ingress) as i32
}

#[classifier]
fn socklb_egress(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let Some(ctx) = begin(skb, Direction::Egress) else { return Action::Next as i32 };
    handover::pass_on(&context, ctx, Direction::Egress);
    handle(skb, ctx, Direction::Egress) as i32
}

/// `None` for a packet that is certainly not ours to touch.
#[inline(always)]
fn begin(skb: Skb, direction: Direction) -> Option<&'static mut PacketContext> {
    // A tagged frame is handled on its VLAN's own device.
    if skb.is_tagged() {
        return None;
    }
    let ctx = context::current()?;
    let finished = core::mem::take(&mut ctx.finished);
    if direction == Direction::Egress && finished != 0 && finished == skb.stamp(skb.interface()) {
        return None;
    }
    words::transfer(ctx.cache.interface(skb.interface())?, &mut ctx.interface);
    let is_wanted = match parse::plain(skb, &ctx.interface, &mut ctx.packet) {
        Some(()) => handover::is_possible() || !prefilter::is_unrelated(ctx, direction),
        None => parse::packet(skb, &ctx.interface, &mut ctx.packet).then_some(true)?,
    };
    let is_ingress = direction == Direction::Ingress;
    let is_wanted = is_wanted && (!is_ingress || ctx.packet.is_for_us);
    if if is_ingress { !is_wanted } else { skb.is_from_this_node() } {
        exchanges::see_original(ctx);
    }
    if !is_wanted {
        return None;
    }
    ctx.now = ctx.cache.seconds();
    (ctx.device, ctx.redirect, ctx.route.class) = (skb.interface(), 0, ctx.packet.ip.class);
    if is_ingress {
        (ctx.is_final, ctx.is_unwrapped, ctx.named.port) = (false, false, 0);
    }
    Some(ctx)
}

#[inline(always)]
fn handle(skb: Skb, ctx: &mut PacketContext, direction: Direction) -> Action {
    if dsr::may_be_wrapped(&ctx.packet)
        && let Some(action) = dsr::meet(skb, ctx, direction)
    {
        return action;
    }
    if ctx.packet.content == Content::LaterFragment {
        let is_known = fragments::recall(ctx, direction);
        if direction == Direction::Ingress && ctx.is_unwrapped && (!is_known || ctx.redirect != 0) {
            return leave_alone(ctx);
        }
        return if is_known { finish(skb, ctx, direction) } else { Action::Next };
    }
    ctx.translated = words::copy(&ctx.packet.tuple);
    let action = match direction {
        Direction::Ingress => ingress(skb, ctx),
        Direction::Egress => egress(skb, ctx),
    };
    if action != Action::Next {
        return action;
    }
    if ctx.packet.ip.fragment == Fragment::First && fragments::remember(ctx, direction).is_err() {
        report_loss(ctx, Outcome::Reordered);
    }
    if ctx.translated == ctx.packet.tuple { Action::Next } else { finish(skb, ctx, direction) }
}

/// For a packet that no flow serves. One that came wrapped must get no further.
#[inline(always)]
fn leave_alone(ctx: &PacketContext) -> Action {
    if !ctx.is_unwrapped {
        return Action::Next;
    }
    report::packet(Outcome::Misdelivered);
    action::dropped(Counter::Dropped)
}

#[inline(always)]
fn finish(skb: Skb, ctx: &mut PacketContext, direction: Direction) -> Action {
    let is_ingress = direction == Direction::Ingress;
    if is_ingress && ctx.redirect == PacketContext::WRAP {
        match dsr::send(skb) {
            Some(action) => return action,
            None => ctx.redirect = 0,
        }
    }
    let has_hop = !is_ingress || ctx.redirect == 0 || rewrite::count_hop(skb, &mut ctx.packet);
    if !has_hop || !rewrite::apply(skb, &ctx.packet, &ctx.translated) {
        report_loss(ctx, Outcome::RewriteFailed);
        return action::failed(Event::RewriteFailed, &ctx.packet.destination());
    }
    match ctx.redirect {
        0 => Action::Next,
        device if is_ingress && ctx.packet.content != Content::LaterFragment => {
            ctx.finished = if ctx.is_final { skb.stamp(device) } else { 0 };
            skb.send_by(&ctx.route)
        }
        device => skb.send_through_neighbour(device),
    }
}

/// For a packet that has been given its translation.
#[inline(always)]
fn report_loss(ctx: &mut PacketContext, outcome: Outcome) {
    ctx.backend.address = words::copy(&ctx.translated.destination);
    ctx.backend.port = ctx.translated.destination_port;
    report::packet(outcome);
}

#[inline(always)]
fn ingress(skb: Skb, ctx: &mut PacketContext) -> Action {
    let is_transport = ctx.packet.content == Content::Transport;
    (ctx.avoided.port, ctx.first_try, ctx.began) = (0, 0, 0);
    let mut known = index::find(&ctx.packet.tuple, Direction::Ingress, ctx.now);
    if known.is_none() && dsr::revive() {
        known = index::find(&ctx.packet.tuple, Direction::Ingress, ctx.now);
    }
    let found = match known {
        Some((flow, leg)) if leg == Leg::Return || !is_transport || dnat::keeps(flow, ctx) => {
            Ok((flow, leg))
        }
        _ if !is_transport => {
            stray_errors::see(skb, ctx);
            Err(Action::Next)
        }
        _ => dnat::new_flow(skb, ctx).map(|flow| (flow, Leg::Request)),
    };
    let (flow, mut leg) = match found {
        Ok((flow, _)) if ctx.is_unwrapped && flow.get().forwarding != Flow::DSR_END => {
            return leave_alone(ctx);
        }
        Ok(found) => found,
        Err(Action::Next) if ctx.redirect == PacketContext::WRAP => return Action::Next,
        Err(Action::Next) => {
            exchanges::see_translated(ctx);
            return leave_alone(ctx);
        }
        Err(action) => return action,
    };
    legs::translate(flow.get(), leg, ctx);
    if flow.get().forwarding == Flow::WRAPPED {
        // It is not observed: the backend would seem never to answer.
        ctx.backend = backend_of(flow.get());
        (ctx.node, ctx.redirect) = (words::copy(&flow.get().masquerade), PacketContext::WRAP);
    } else {
        exchanges::see_translated(ctx);
    }
    if flow.get().forwarding == Flow::DIRECT {
        leg = direct::route(skb, flow, leg, ctx);
    }
    if leg != Leg::Reply || !dnat::winds_down(flow.get(), ctx) {
        legs::track(skb, flow, leg, ctx);
    }
    dsr::judge_retry(flow);
    Action::Next
}

#[inline(always)]
fn egress(skb: Skb, ctx: &mut PacketContext) -> Action {
    let (flow, leg) = match index::find(&ctx.packet.tuple, Direction::Egress, ctx.now) {
        Some((flow, leg)) if leg == Leg::Reply || flow.get().kind != Flow::NETFILTERS => {
            (flow, leg)
        }
        found => match strays::judge_leaving(ctx, found.is_some()) {
            fate @ (Fate::Refused(outcome) | Fate::Dropped(outcome)) => {
                report::packet(outcome);
                // No hook will ever balance the node's own SCTP, so its client must not wait.
                let is_told = matches!(fate, Fate::Refused(_))
                    || (ctx.packet.is_sctp() && skb.is_from_this_node());
                return if is_told {
                    refuse::answer(skb, ctx, Direction::Egress)
                } else {
                    Action::Drop
                };
            }
            Fate::Passed => match snat::record_foreign(ctx) {
                Some(flow) => (flow, Leg::Forward),
                None => return Action::Next,
            },
        },
    };
    let is_foreign = flow.get().kind == Flow::FOREIGN;
    if ctx.packet.content == Content::Redirect {
        // An ICMP redirect would teach the sender a route that passes us by.
        return if is_foreign { Action::Next } else { Action::Drop };
    }
    if flow.get().forwarding >= Flow::WRAPPED && !dsr::may_leave(skb, flow, leg) {
        return Action::Drop;
    }
    let is_forward = leg == Leg::Forward && ctx.packet.content == Content::Transport;
    if is_forward
        && snat::is_needed(flow, ctx)
        && let Err(failure) = snat::assign(skb, flow, ctx)
    {
        report::flow(flow, failure);
        return Action::Drop;
    }
    legs::translate(flow.get(), leg, ctx);
    if leg != Leg::Reply || !dnat::winds_down(flow.get(), ctx) {
        legs::track(skb, flow, leg, ctx);
    }
    if leg == Leg::Reply && !is_foreign {
        steer_reply(skb, flow, ctx);
    }
    Action::Next
}

/// Policy routing chose the reply's uplink by the backend's address, before reverse DNAT. If with
/// the frontend's address it routes to the device that the request came in by, it is redirected there.
#[inline(always)]
fn steer_reply(skb: Skb, flow: Handle, ctx: &mut PacketContext) {
    let arrival = flow.get().arrival;
    if arrival != ctx.interface.owner
        && ctx.interface.flags & (Interface::ETHERNET | Interface::POD) == Interface::ETHERNET
        && arrival != 0
    {
        // With no length given, the packet must fit that device as it is.
        skb.route_with_room(arrival, &ctx.translated, 0, &mut ctx.route);
        if ctx.route.leaves_by(arrival) {
            ctx.redirect = arrival;
        }
    }
}
