//! Destination NAT: which packets start a flow, with which backend, and which may go on with theirs.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{
    Backend, Counter, Direction, Flow, FlowKey, Interface, Leg, Outcome, Phase, Tuple,
};

use super::{
    action::{Action, dropped, failed},
    conntrack::{
        index,
        slot::{Handle, backend_of},
        table::{self, Claim},
    },
    context::{self, PacketContext},
    dsr, forwarding, handshake,
    pick::{self, eligible, is_inside},
    ports, refuse, report,
    skb::Skb,
    strays,
    wire::{ACK, FIN, RST, SYN},
};
use crate::{
    log::Event,
    maps::{self, SharedSet},
    order, select, words,
};

/// In seconds, how long a removed UDP backend is still heard.
const LAST_ANSWERS: u32 = 2;

/// A tuple clash: this packet is for a backend directly, with the tuple that one of our flows has
/// after DNAT.
#[inline(never)]
fn clashes(ctx: &PacketContext) -> bool {
    index::find(&ctx.packet.tuple, Direction::Egress, ctx.now).is_some_and(|(other, leg)| {
        !matches!(other.get().kind, Flow::FOREIGN | Flow::NETFILTERS)
            && (leg == Leg::Forward || ctx.packet.is_opening)
    })
}

/// Whether a packet that is in the middle of a connection is judged as a first one would be. One that
/// clashes needs a flow of its own, or the backend's reset would go to the other flow's client.
#[inline(always)]
fn is_picked_up(skb: Skb, ctx: &mut PacketContext) -> bool {
    ctx.is_unwrapped
        || strays::is_stray(skb, ctx)
        || (!ctx.interface.has(Interface::POD) && !cannot_open(ctx) && clashes(ctx))
}

/// Whether a request may follow its flow, which is ended if not. TCP and SCTP do whatever becomes of
/// the Service, but for a SYN or INIT on a flow that is opening or closing. UDP does while its backend serves.
#[inline(always)]
pub fn keeps(flow: Handle, ctx: &mut PacketContext) -> bool {
    let (generation, expires) = (maps::generation(), words::load(&flow.get().state.expires));
    let is_settled = if ctx.packet.is_udp() {
        flow.get().generation == generation
    } else {
        flow.get().state.is_established()
    };
    let is_kept = match (flow.get().forwarding, ctx.packet.may_open_flow()) {
        (_, false) => dsr::keeps_midstream(flow),
        (way, true) if ctx.is_unwrapped && way != Flow::DSR_END => false,
        (Flow::WRAPPED, true) => dsr::keeps(flow, generation),
        (Flow::DIRECT, true)
            if !is_settled && ctx.packet.is_udp() && forwarding::is_barred(flow.get()) =>
        {
            ctx.named = backend_of(flow.get());
            false
        }
        (_, true) => {
            is_settled
                || (!moves_on(flow, ctx)
                    && revalidate(flow.get(), &ctx.packet.tuple, ctx, generation))
        }
    };
    if !is_kept {
        flow.retire(expires);
    }
    is_kept
}

/// Whether the packet is a SYN that gets another backend, because its first has not answered.
#[inline(always)]
fn moves_on(flow: Handle, ctx: &mut PacketContext) -> bool {
    let moves = handshake::retried(flow, ctx).is_some_and(|set| eligible(set, ctx).count > 1);
    if moves {
        ctx.avoided = backend_of(flow.get());
        ctx.first_try = Flow::TRIED_OTHER;
    }
    moves
}

/// Whether a reply is UDP from a backend that has left its Service. It must not renew its flow, or a
/// client that only listens would hear that backend for ever. The flow is left a moment, for
/// answers that are on their way.
#[inline(never)]
pub fn winds_down(flow: &mut Flow, ctx: &mut PacketContext) -> bool {
    let generation = maps::generation();
    if !ctx.packet.is_udp() || flow.kind == Flow::FOREIGN || flow.generation == generation {
        return false;
    }
    ctx.related = flow.dialled();
    let has_left = !revalidate(flow, &ctx.related, ctx, generation);
    if has_left {
        flow.state.expires = flow.state.expires.min(ctx.now.wrapping_add(LAST_ANSWERS));
    }
    has_left
}

/// Whether the flow's backend is still one of its Service's.
#[inline(never)]
fn revalidate(flow: &mut Flow, dialled: &Tuple, ctx: &PacketContext, generation: u32) -> bool {
    let is_udp = ctx.packet.is_udp();
    // A SYN goes on only with the handshake that it began, or while a FIN is still to be answered.
    if !is_udp && (flow.state.phase.is_closed() || flow.state.phase == Phase::ESTABLISHED) {
        return false;
    }
    let Some(set) = SharedSet::of_packet(order::after(dialled, generation)) else {
        // A flow that keeps its destination never had a Service.
        return flow.frontend == flow.backend && flow.frontend_port == flow.backend_port;
    };
    let backends = if is_udp { set.serving() } else { eligible(set, ctx) };
    let is_there = select::contains(backends, &backend_of(flow));
    // One that has to change its way does so at its next request.
    if is_there && !forwarding::is_barred(flow) {
        flow.generation = generation;
    }
    is_there
}

/// Opens a flow, or else says what becomes of the packet.
#[inline(always)]
pub fn new_flow(skb: Skb, ctx: &mut PacketContext) -> Result<Handle, Action> {
    // Read first: a flow that raced a change is then checked again.
    let generation = maps::generation();
    match choose(skb, ctx, generation) {
        Some(Outcome::Translated) => {}
        Some(Outcome::Refused | Outcome::NotOpen) => {
            return Err(refuse::answer(skb, ctx, Direction::Ingress));
        }
        Some(_) => return Err(dropped(Counter::Dropped)),
        None => return Err(Action::Next),
    }
    let Some(flow) = table::allocate(ctx.now) else {
        report::packet(Outcome::FlowsFull);
        return Err(failed(Event::FlowsFull, &ctx.packet.destination()));
    };
    flow.start(ctx, ctx.kind);
    (flow.get().backend, flow.get().backend_port) =
        (words::copy(&ctx.backend.address), ctx.backend.port);
    (flow.get().service_port, flow.get().generation) = (ctx.service_port, generation);
    (flow.get().first_try, flow.get().forwarding) = (ctx.first_try, ctx.forwarding);
    if ctx.began != 0 {
        (flow.get().state.opened, flow.get().state.phase) = (ctx.began, Phase::SYN_SENT);
    }
    if ctx.forwarding == Flow::WRAPPED {
        flow.get().masquerade = words::copy(&ctx.node);
    }
    let has_port = claim_port(skb, flow, ctx);
    let is_open = has_port && flow.claim(FlowKey::Request, Claim::Urgent, ctx.now);
    if !is_open {
        flow.empty();
    }
    flow.release();
    if is_open {
        maps::count(Counter::Translated);
        forwarding::count(ctx);
        handshake::opened(flow.get(), ctx);
        return Ok(flow);
    }
    // Another CPU has opened the flow for a packet of the same socket, so this one follows that.
    if let Some((winner, Leg::Request)) =
        index::find(&ctx.packet.tuple, Direction::Ingress, ctx.now)
    {
        return Ok(winner);
    }
    report::packet(if has_port { Outcome::Contended } else { Outcome::PortsExhausted });
    Err(if has_port {
        dropped(Counter::Dropped)
    } else {
        failed(Event::PortsExhausted, &ctx.packet.destination())
    })
}

/// Source port allocation, for the tuple after DNAT.
#[inline(always)]
fn claim_port(skb: Skb, flow: Handle, ctx: &PacketContext) -> bool {
    let client_port = ctx.packet.tuple.source_port;
    // The client's direct connections from its ephemeral ports are not tracked. With the same port,
    // we would take over one that is open, so TCP gets another unless it must keep its own.
    if ctx.packet.is_tcp() && ctx.kind != Flow::OUTSIDE_KEPT {
        flow.get().inner_port = ports::first_choice(&ctx.interface, client_port);
    }
    for attempt in 0..ports::TRIES {
        if socklb_is_usable(skb.argument(), flow.argument()) != 0
            && flow.claim(FlowKey::Inner, ports::claim_at(attempt), ctx.now)
        {
            return true;
        }
        flow.get().inner_port = ports::draw(ctx.packet.tuple.source_port);
    }
    false
}

/// Whether the tuple after DNAT is neither its own reply's nor that of a connection to the node.
/// Global, so that it is verified once and not for each try.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_is_usable(skb: *mut __sk_buff, id: u64) -> u64 {
    let (Some(flow), Some(ctx)) = (Handle::of_argument(id), context::current()) else { return 0 };
    let (skb, flow) = (Skb::of_argument(skb), flow.get());
    let is_own_reply = flow.inner_port == flow.backend_port && flow.client == flow.backend;
    // An ACK for a frontend may find its own connection again. One that has clashed has none.
    let is_new = ctx.packet.is_opening || (ctx.packet.is_tcp() && flow.service_port == 0);
    let is_taken = is_own_reply || (is_new && skb.has_connection(&flow.inner()));
    (!is_taken).into()
}

/// Sets what `ctx` has for a new flow. `None` for a packet that needs no flow.
#[inline(always)]
fn choose(skb: Skb, ctx: &mut PacketContext, generation: u32) -> Option<Outcome> {
    ctx.forwarding = Flow::BY_STACK;
    if ctx.packet.is_midstream() && !is_picked_up(skb, ctx) {
        return None;
    }
    let tuple = &ctx.packet.tuple;
    ctx.backend = Backend::new(words::copy(&tuple.destination), tuple.destination_port);
    let Some(set) = SharedSet::of_packet(order::after(&ctx.packet.tuple, generation)) else {
        // It may get a flow that keeps its destination, and after a clash has another port.
        (ctx.kind, ctx.service_port) = (Flow::OUTSIDE_KEPT, 0);
        let needs_flow = !ctx.is_unwrapped && (clashes(ctx) || strays::needs_replies(ctx));
        return needs_flow.then_some(Outcome::Translated);
    };
    if ctx.interface.has(Interface::CLOSED) && !ctx.is_unwrapped {
        return None;
    }
    (ctx.kind, ctx.service_port) = (kind(set, ctx), set.service_port());
    let outcome = if !select::admits(set.sources(), &ctx.packet.tuple.source) {
        Outcome::OutsideSourceRanges
    } else if pick::backend(set, ctx) {
        forwarding::choose(skb, ctx);
        // A connection that came in by another node may end with its first packet here.
        let may_be_open = ctx.forwarding == Flow::WRAPPED;
        if cannot_open(ctx) && !may_be_open { Outcome::NotOpen } else { Outcome::Translated }
    } else if cannot_open(ctx) {
        Outcome::NotOpen
    } else if ctx.is_unwrapped {
        Outcome::Misdelivered
    } else if set.policy().served_somewhere != 0 {
        Outcome::NoBackend
    } else {
        Outcome::Refused
    };
    report::packet(if outcome == Outcome::Translated { forwarding::outcome(ctx) } else { outcome });
    Some(outcome)
}

/// As in conntrack, a plain ACK is picked up, and its backend resets it if it is a stranger.
#[inline(always)]
fn cannot_open(ctx: &PacketContext) -> bool {
    let is_plain_ack = ctx.packet.is_tcp() && ctx.packet.tcp.flags & (SYN | ACK | RST | FIN) == ACK;
    ctx.packet.is_midstream() && !is_plain_ack
}

#[inline(never)]
fn kind(set: SharedSet, ctx: &PacketContext) -> u8 {
    let masquerades_all = maps::settings().is_some_and(|it| it.masquerade_all != 0);
    // A datagram whose flow had to change its way keeps its backend, which may be another node's.
    let stays = ctx.named.port != 0 && ctx.packet.is_udp();
    match (is_inside(ctx), set.policy().local != 0 && !stays) {
        (_, false) if masquerades_all => Flow::MASQUERADED,
        (true, _) => Flow::INSIDE,
        (false, false) => Flow::OUTSIDE,
        (false, true) => Flow::OUTSIDE_KEPT,
    }
}
