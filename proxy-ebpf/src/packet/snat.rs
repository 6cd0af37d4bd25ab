//! Source NAT (masquerade) at egress, on addresses that the node's sockets and the CNI also use.
//!
//! The kernel cannot see the ports that we take. So we skip those that a socket has. And a foreign
//! flow, which is one for no Service, is tracked if it leaves on a port in our range: that reserves
//! its port, or if we already hold it, translates the flow to another.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::{Address, Counter, Direction, Flow, FlowKey, Interface, Leg, Outcome};

use super::{
    conntrack::{
        index,
        slot::{self, Handle},
        table::{self, Claim},
    },
    context::PacketContext,
    ports,
    skb::Skb,
};
use crate::{
    log::{self, Event},
    maps::{self, SharedSet},
    order, words,
};

/// Whether one of our flows could be given this packet's tuple: by masquerade, or by DNAT if it is
/// SCTP, or TCP for a pod. Another node's masqueraded connections arrive on such ports.
#[inline(always)]
pub fn is_on_our_port(ctx: &PacketContext) -> bool {
    // Its clients keep their ports, which peers often insist on, and one port dials many peers.
    if ctx.packet.is_sctp() {
        return true;
    }
    let (tuple, is_tcp) = (&ctx.packet.tuple, ctx.packet.is_tcp());
    (ctx.interface.is_masquerade_port(tuple.source_port)
        || ports::is_privileged_clients(tuple.source_port, ctx.packet.is_udp()))
        && ((is_tcp && ctx.interface.has(Interface::POD))
            || tuple.source == ctx.interface.address_like(&tuple.source)
            || (ctx.interface.has(Interface::SUBNETS) && has_address(ctx, &tuple.source)))
}

/// Whether the device that the packet leaves by has `address`.
#[inline(always)]
fn has_address(ctx: &PacketContext, address: &Address) -> bool {
    maps::address_in_subnet(ctx.interface.owner, address).is_some_and(|found| found == address)
}

/// Whether the backend's replies would not come back through this node as things are.
#[inline(never)]
pub fn is_needed(flow: Handle, ctx: &PacketContext) -> bool {
    let flow = flow.get();
    let is_ours = flow.kind == Flow::OUTSIDE || flow.kind == Flow::MASQUERADED;
    if flow.masqueraded != 0 {
        // The address has gone, or the route has moved to another device.
        return is_ours
            && flow.masquerade != ctx.interface.address_like(&flow.backend)
            && !has_address(ctx, &flow.masquerade);
    }
    let leaves_node = is_ours && !ctx.interface.has(Interface::POD);
    leaves_node
        || matches!(flow.kind, Flow::FOREIGN | Flow::MASQUERADED)
        || flow.client == flow.backend
}

/// Gives the flow its source address and port. A foreign one keeps both if it can. The error is why
/// the packet may not go on.
#[inline(always)]
pub fn assign(skb: Skb, flow: Handle, ctx: &mut PacketContext) -> Result<(), Outcome> {
    let is_foreign = flow.get().kind == Flow::FOREIGN;
    let contended = || {
        maps::count(Counter::Dropped);
        Err(Outcome::Contended)
    };
    if !flow.hold() {
        return if is_foreign { Ok(()) } else { contended() };
    }
    // Another CPU may have done it, or ended the flow, while we waited.
    let mut assigned = if is_forwarded(flow, ctx) { Ok(()) } else { contended() };
    if assigned.is_ok() && is_needed(flow, ctx) {
        forget(flow);
        if !is_foreign {
            choose_address(skb, flow, ctx);
        }
        if !search(skb, flow, ctx) {
            assigned = Err(Outcome::PortsExhausted);
        }
    }
    flow.release();
    assigned
}

#[inline(never)]
fn is_forwarded(flow: Handle, ctx: &PacketContext) -> bool {
    flow.get().inner() == ctx.packet.tuple
}

#[inline(never)]
fn forget(flow: Handle) {
    if flow.get().masqueraded != 0 {
        flow.get().masqueraded = 0;
        index::withdraw(&flow.key(FlowKey::Return), flow.id);
    }
}

/// As in netfilter: the device's address in the next hop's subnet, and otherwise its first.
#[inline(never)]
fn choose_address(skb: Skb, flow: Handle, ctx: &mut PacketContext) {
    let (device, backend) = (ctx.interface.owner, &ctx.packet.tuple.destination);
    flow.get().masquerade = ctx.interface.address_like(backend);
    if !ctx.interface.has(Interface::SUBNETS) {
        return;
    }
    skb.route_by(device, &ctx.packet.tuple, &mut ctx.route);
    let is_routed = ctx.route.leaves_by(device) && ctx.route.next_hop.is_v4() == backend.is_v4();
    let next_hop = if is_routed { &ctx.route.next_hop } else { backend };
    if let Some(address) = maps::address_in_subnet(device, next_hop) {
        flow.get().masquerade = words::copy(address);
    }
}

#[inline(always)]
fn search(skb: Skb, flow: Handle, ctx: &PacketContext) -> bool {
    let is_foreign = flow.get().kind == Flow::FOREIGN;
    let own = flow.get().client_port;
    flow.get().masquerade_port =
        if is_foreign { own } else { ports::first_choice(&ctx.interface, own) };
    if is_foreign && flow.claim(FlowKey::Return, Claim::Urgent, ctx.now) {
        publish(flow);
        return true;
    }
    for attempt in 0..ports::TRIES {
        if socklb_is_unused(skb.argument(), flow.argument()) != 0
            && flow.claim(FlowKey::Return, ports::claim_at(attempt), ctx.now)
        {
            publish(flow);
            return true;
        }
        flow.get().masquerade_port = ports::draw(flow.get().client_port);
    }
    flow.get().masquerade_port = 0;
    log::report(Event::PortsExhausted, &ctx.packet.destination());
    false
}

/// A CPU that sees the flag uses the address and port with no hold.
#[inline(always)]
fn publish(flow: Handle) {
    order::fence();
    flow.get().masqueraded = 1;
}

/// Whether nothing else on this node would take the replies to the flow's masquerade port.
/// Global, so that it is verified once and not for each try.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_is_unused(skb: *mut __sk_buff, id: u64) -> u64 {
    let Some(flow) = Handle::of_argument(id) else { return 0 };
    let reply = flow.get().outer().reversed();
    // A node's address may be a load balancer's too, and a reply to that would be a request.
    (SharedSet::of(&reply.frontend()).is_none() && !Skb::of_argument(skb).has_socket(&reply)).into()
}

/// Tracks a flow that is not for a Service, if its replies could be taken for ours.
#[inline(always)]
pub fn record_foreign(ctx: &mut PacketContext) -> Option<Handle> {
    if !ctx.packet.may_open_flow() || !ctx.packet.is_from_us || !has_served() || !needs_record(ctx)
    {
        return None;
    }
    // With no room it leaves unrecorded, since other traffic must not be dropped for our sake.
    let flow = table::allocate(ctx.now)?;
    flow.start(ctx, Flow::FOREIGN);
    let recorded = flow.claim(FlowKey::Inner, Claim::Urgent, ctx.now);
    if !recorded {
        flow.empty();
    }
    flow.release();
    if recorded {
        return Some(flow);
    }
    // Another CPU has recorded it, and may give it another port.
    let found = index::find(&ctx.packet.tuple, Direction::Egress, ctx.now);
    found.filter(|(_, leg)| *leg == Leg::Forward).map(|(flow, _)| flow)
}

/// Before the first Services, a record could take the port of a flow that we are about to take over
/// from kube-proxy. A cleanup's drain has no Services either, but its flows still hold their ports.
#[inline(always)]
fn has_served() -> bool {
    maps::generation() != 0 || slot::knows_strays()
}

/// Whether the packet has one of our masquerade ports, or its replies would look like requests to
/// a frontend.
#[inline(never)]
fn needs_record(ctx: &mut PacketContext) -> bool {
    note_reply(ctx);
    match index::find(&ctx.related, Direction::Ingress, ctx.now) {
        // It is a reply of our own, which was steered to this device.
        Some((flow, Leg::Request)) if flow.get().kind != Flow::FOREIGN => false,
        // The ports of the node's UDP servers are recorded only once they clash.
        Some((_, Leg::Return)) => true,
        _ => is_on_our_port(ctx) || SharedSet::of_packet(&ctx.related).is_some(),
    }
}

/// Not inlined, to keep its copy off a deep chain's stack.
#[inline(never)]
fn note_reply(ctx: &mut PacketContext) {
    ctx.related = ctx.packet.tuple.reversed();
}
