//! Observes datagrams and ICMP errors for outlier detection, for the clients of both paths: no socket
//! hook sees what a connected UDP socket sends, or which error ended a handshake.
//!
//! Each packet is seen once, where it enters the node, and with the backend's and the client's own addresses.

use proxy_common::{Backend, Clients, Outcome, PortBit, Protocol, Tuple};

use super::{
    context::{self, PacketContext},
    parse::{Content, Unreachable},
    report,
};
use crate::{
    observe::{self, Event, Subject},
    watch,
};

/// For a packet that is left as it is, or is about to leave.
#[inline(always)]
pub fn see_original(ctx: &PacketContext) {
    if may_matter(ctx, &ctx.packet.tuple) {
        socklb_see_exchange(0);
    }
}

#[inline(always)]
pub fn see_translated(ctx: &PacketContext) {
    if may_matter(ctx, &ctx.translated) {
        socklb_see_exchange(1);
    }
}

#[inline(always)]
fn may_matter(ctx: &PacketContext, tuple: &Tuple) -> bool {
    match ctx.packet.content {
        Content::Transport => {
            ctx.packet.is_udp()
                && observe::is_set(PortBit::of_backend(tuple.destination_port))
                    | observe::is_set(PortBit::of_backend(tuple.source_port))
        }
        content => content == Content::Error,
    }
}

/// Global, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_see_exchange(is_translated: u64) -> u64 {
    let Some(ctx) = context::current() else { return 0 };
    let tuple = if is_translated != 0 { &ctx.translated } else { &ctx.packet.tuple };
    let (source_port, destination_port) = (tuple.source_port, tuple.destination_port);
    if observe::is_set(PortBit::of_probe(source_port))
        | observe::is_set(PortBit::of_probe(destination_port))
    {
        return 0;
    }
    let Some(protocol) = Protocol::from_code(tuple.protocol) else { return 0 };
    let is_datagram = ctx.packet.content == Content::Transport;
    let backend = &Backend::new(tuple.source, source_port);
    let is_refusal = ctx.packet.unreachable == Unreachable::Port;
    if !is_datagram && (is_refusal || ctx.packet.unreachable == Unreachable::Host) && watch::is_on()
    {
        let outcome = if is_refusal { Outcome::BackendRefused } else { Outcome::Unreachable };
        report::error(ctx, backend, &Backend::new(tuple.destination, destination_port), outcome);
    }
    if !observe::is_on() {
        return 0;
    }
    if is_datagram && observe::is_set(PortBit::of_backend(destination_port)) {
        let client = Clients::at(&tuple.source);
        let backend = &Backend::new(tuple.destination, destination_port);
        Subject { backend, protocol, client_port: source_port }.saw(Event::Tried, client);
    }
    let event = match ctx.packet.unreachable {
        _ if is_datagram && observe::is_set(PortBit::of_backend(source_port)) => Event::Answered,
        Unreachable::Port if !is_datagram => Event::Refused,
        Unreachable::Host if !is_datagram => Event::Unreachable,
        _ => return 0,
    };
    let client = Clients::at(&tuple.destination);
    Subject { backend, protocol, client_port: 0 }.saw(event, client);
    0
}
