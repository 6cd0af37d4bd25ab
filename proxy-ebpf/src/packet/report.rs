//! Tells whoever [watches](crate::watch) what has become of the packet in hand.

use proxy_common::{Backend, Flow, Outcome};

use super::{
    conntrack::slot::{Handle, backend_of},
    context::{self, PacketContext},
};
use crate::{
    maps::SharedSet,
    watch::{self, choices},
    words,
};

/// For a packet that has no flow. If the outcome has a backend, that is the context's.
#[inline(always)]
pub fn packet(outcome: Outcome) {
    if watch::is_on() {
        socklb_report_packet(outcome as u64);
    }
}

#[inline(always)]
pub fn flow(flow: Handle, outcome: Outcome) {
    if watch::is_on() {
        socklb_report_flow(flow.argument(), outcome as u64);
    }
}

/// For an ICMP error about a client's packet to `backend`, on either path.
#[inline(always)]
pub fn error(ctx: &PacketContext, backend: &Backend, client: &Backend, outcome: Outcome) {
    let Some(choice) = choices::last(backend, ctx.packet.tuple.protocol) else { return };
    watch::report(|decision| {
        words::transfer(&choice.frontend, &mut decision.frontend);
        (decision.backend, decision.service_port) = (*backend, choice.service_port);
        (decision.client, decision.client_port) = (client.address, client.port);
        (decision.origin, decision.outcome) = (ctx.interface.owner, outcome as u16);
    });
}

// These two are global functions, so that each is verified once.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_report_packet(outcome: u64) -> u64 {
    let Some(ctx) = context::current() else { return 0 };
    let tuple = &ctx.packet.tuple;
    let service_port = SharedSet::of_packet(tuple).map_or(0, SharedSet::service_port);
    watch::report(|decision| {
        (decision.frontend, decision.service_port) = (tuple.frontend(), service_port);
        (decision.client, decision.client_port) = (words::copy(&tuple.source), tuple.source_port);
        (decision.origin, decision.outcome) = (ctx.device, outcome as u16);
        let has_backend = decision.has_backend();
        decision.backend =
            if has_backend { words::copy(&ctx.backend) } else { decision.frontend.dialled() };
    });
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_report_flow(id: u64, outcome: u64) -> u64 {
    let flow = Handle::of_argument(id).map(Handle::get);
    let Some(flow) = flow.filter(|flow| flow.kind != Flow::FOREIGN) else { return 0 };
    watch::report(|decision| {
        (decision.frontend, decision.service_port) = (flow.dialled().frontend(), flow.service_port);
        decision.backend = backend_of(flow);
        (decision.client, decision.client_port) = (words::copy(&flow.client), flow.client_port);
        (decision.origin, decision.outcome) = (flow.arrival, outcome as u16);
    });
    0
}
