//! Observes the handshakes of TCP and SCTP flows, for outlier detection and whoever watches.

use proxy_common::{Clients, Flow, Frontend, Phase, Protocol};

use super::{
    conntrack::slot::{Handle, backend_of},
    context::PacketContext,
    report,
    wire::TCP,
};
use crate::{
    maps::SharedSet,
    observe::{self, Event, Subject},
    words,
};

#[inline(always)]
fn client(flow: &Flow) -> Clients {
    let keeps_address = flow.kind == Flow::INSIDE || flow.kind == Flow::OUTSIDE_KEPT;
    if keeps_address { Clients::at(&flow.client) } else { Clients::NODE }
}

/// A flow for no Service has no `service_port`.
#[inline(always)]
fn saw(handle: Handle, event: Event) {
    let flow = handle.get();
    if flow.service_port == 0 {
        return;
    }
    if flow.protocol == TCP && observe::is_on() {
        Subject::tcp(&backend_of(flow)).saw(event, client(flow));
    }
    if let Some(outcome) = event.outcome() {
        report::flow(handle, outcome);
    }
}

/// For a new flow of any protocol. A wrapped one counts only once it has been answered, since a
/// client that gives up, as in a SYN flood, looks from here like a backend that is silent.
#[inline(never)]
pub fn opened(flow: &Flow, ctx: &PacketContext) {
    if flow.service_port != 0 && flow.forwarding != Flow::WRAPPED && !ctx.packet.is_midstream() {
        observe::chosen(&ctx.packet.tuple.frontend(), &ctx.backend, client(flow));
    }
    words::clear_result();
}

/// A flow that was in SYN_SENT has had a segment from its backend.
#[inline(always)]
pub fn replied(flow: Handle) {
    match flow.get().state.phase {
        Phase::SYN_RECEIVED => saw(flow, Event::Answered),
        Phase::CLOSE => saw(flow, Event::Refused),
        _ => {}
    }
}

/// A client has completed a handshake whose answer did not come by here.
#[inline(always)]
pub fn completed(handle: Handle) {
    let flow = handle.get();
    let frontend = Frontend::new(flow.frontend, flow.frontend_port, Protocol::Tcp);
    observe::chosen(&frontend, &backend_of(flow), client(flow));
    saw(handle, Event::Answered);
}

/// For a SYN that has found its flow. If it is sent again for want of an answer, returns the set in
/// which it may try another backend. One lost SYN must not cost a client its affinity, or the
/// backend that every node hashes it to.
#[inline(never)]
pub fn retried(handle: Handle, ctx: &PacketContext) -> Option<SharedSet> {
    let flow = handle.get();
    // Clients wait a second, so a SYN in the same second is a duplicate.
    if flow.state.phase != Phase::SYN_SENT || flow.state.opened == ctx.now {
        return None;
    }
    saw(handle, if flow.has_timed_out == 0 { Event::TimedOut } else { Event::Repeated });
    flow.has_timed_out = 1;
    // Each move abandons an answer that may only be slow.
    if flow.first_try != 0 {
        return None;
    }
    SharedSet::of_packet(&ctx.packet.tuple)
        .filter(|set| set.policy().affinity_seconds == 0 && set.may_eject() && !set.is_hashed())
}
