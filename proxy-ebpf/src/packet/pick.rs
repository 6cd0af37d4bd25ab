//! Which backend a new flow gets.

use proxy_common::{Backend, Balance, Flow, Interface, NodeId, Run};

use super::context::PacketContext;
use crate::{
    maps::{self, SharedSet},
    select::{self, Client},
    words,
};

/// Whether the client is one of this node's pods.
#[inline(always)]
pub fn is_inside(ctx: &PacketContext) -> bool {
    ctx.interface.flags & (Interface::POD | Interface::NOT_LOCAL) == Interface::POD
        && maps::settings().is_some_and(|it| it.is_pod(&ctx.packet.tuple.source))
}

#[inline(never)]
pub fn eligible(set: SharedSet, ctx: &PacketContext) -> Run {
    if is_inside(ctx) { set.eligible() } else { set.outside() }
}

/// Sets `ctx.backend` and `ctx.place`. Returns whether there is one.
#[inline(never)]
pub fn backend(set: SharedSet, ctx: &mut PacketContext) -> bool {
    let is_dsr = set.is_dsr();
    let is_found = (ctx.named.port != 0 && as_named(set, ctx))
        || (!ctx.is_unwrapped && anew(set, ctx, is_dsr));
    // `serving` has nodes in any Service that others may still wrap for.
    if !is_dsr && !ctx.is_unwrapped {
        ctx.place = NodeId::UNSAID;
    }
    is_found
}

#[inline(always)]
fn take(backend: Option<&Backend>, ctx: &mut PacketContext) -> bool {
    let Some(backend) = backend else { return false };
    (ctx.backend, ctx.place) = (words::copy(backend).on(NodeId::UNSAID), backend.node());
    true
}

/// Only this node's choice for a new connection has to be eligible.
#[inline(always)]
fn as_named(set: SharedSet, ctx: &mut PacketContext) -> bool {
    let is_new = ctx.packet.is_opening && !ctx.is_unwrapped;
    let found = select::find(if is_new { set.outside() } else { set.serving() }, &ctx.named);
    take(found.filter(|it| !ctx.is_unwrapped || it.node() == NodeId::HERE), ctx)
}

#[inline(always)]
fn anew(set: SharedSet, ctx: &mut PacketContext, is_dsr: bool) -> bool {
    // Another backend's answer says nothing of the last one's way.
    if ctx.first_try == Flow::TRIED_WRAPPED {
        ctx.first_try = 0;
    }
    ctx.began = 0;
    let eligible = eligible(set, ctx);
    if ctx.avoided.port != 0 && eligible.count > 1 {
        return take(select::other_than(eligible, &ctx.avoided), ctx);
    }
    // A wrapped flow may have to be opened again, and must then find the same backend.
    let least = if is_dsr { Balance::FlowHash } else { Balance::Random };
    let mut balance = set.balance().max(least as u8);
    // Under affinity, each node would otherwise keep the hash of whichever port it saw first.
    if balance == Balance::FlowHash as u8 && set.policy().affinity_seconds != 0 {
        balance = Balance::SourceHash as u8;
    }
    let client = || Client::Address(ctx.packet.tuple.source, ctx.packet.tuple.source_port);
    take(select::choose(set, eligible, balance, client), ctx)
}
