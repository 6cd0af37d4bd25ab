//! Packets for a Service that no flow accounts for. Passed on, they would follow the default route,
//! and their senders would wait in vain.

use proxy_common::{Counter, Interface, Outcome, SubnetKey};

use super::{conntrack::slot, context::PacketContext, parse::Content, skb::Skb};
use crate::{
    maps::{self, SharedSet},
    select, words,
};

/// Whether a packet that has come in with no flow, and opens none, is for us to answer, as when a load
/// balancer's address has moved here under open connections.
///
/// On one of the node's own addresses it may belong to a socket or to the CNI's masquerade, and
/// otherwise the node resets it. A pod's may be older than the frontend, and lead to its real owner.
/// With direct server return it may go on living on another node, wherever the address is.
#[inline(always)]
pub fn is_stray(skb: Skb, ctx: &mut PacketContext) -> bool {
    if !slot::knows_strays() || ctx.interface.has(Interface::POD) {
        return false;
    }
    let Some(set) = exact_set(ctx) else { return false };
    if set.is_dsr() {
        return !skb.has_connection(&ctx.packet.tuple);
    }
    skb.route_from(ctx.interface.owner, &ctx.packet.tuple, &mut ctx.route);
    !ctx.route.ends_here()
}

#[inline(never)]
fn exact_set(ctx: &PacketContext) -> Option<SharedSet> {
    SharedSet::of(&ctx.packet.tuple.frontend())
}

/// Whether UDP that has come in is from a machine whose address lies in a ServiceCIDR. Without a
/// flow, the replies to it would be taken for strays.
#[inline(always)]
pub fn may_need_replies(ctx: &PacketContext) -> bool {
    ctx.packet.is_udp()
        && !ctx.interface.has(Interface::POD)
        && maps::settings().is_some_and(|it| it.may_be_cluster_ip(&ctx.packet.tuple.source))
}

#[inline(never)]
pub fn needs_replies(ctx: &PacketContext) -> bool {
    may_need_replies(ctx)
        && maps::address_in_subnet(SubnetKey::SERVICES, &ctx.packet.tuple.source).is_some()
}

#[derive(Clone, Copy)]
#[repr(u16)]
pub enum Fate {
    Passed,
    /// It has been counted.
    Dropped(Outcome),
    Refused(Outcome),
}

#[inline(always)]
fn dropped(outcome: Outcome) -> Fate {
    maps::count(if outcome == Outcome::Bypassed { Counter::Bypassed } else { Counter::Dropped });
    Fate::Dropped(outcome)
}

// These two are asked where they are needed. On Linux 5.10 and 6.1, an answer that is kept across
// `exact_set` is lost, and the packet is passed.

#[inline(always)]
fn leaves_node(ctx: &PacketContext) -> bool {
    words::load(&ctx.interface.flags) & Interface::POD == 0
}

#[inline(never)]
fn leaves_for_cluster_ip(ctx: &PacketContext) -> bool {
    let to = &ctx.packet.tuple.destination;
    leaves_node(ctx)
        && maps::settings().is_some_and(|it| it.may_be_cluster_ip(to))
        && maps::address_in_subnet(SubnetKey::SERVICES, to).is_some()
}

/// For a packet at egress that nothing has translated. `was_kube_proxys` if netfilter should have.
#[inline(never)]
pub fn judge_leaving(ctx: &PacketContext, was_kube_proxys: bool) -> Fate {
    let (packet, to) = (&ctx.packet, &ctx.packet.tuple.destination);
    if packet.content != Content::Transport || !packet.is_from_us {
        return Fate::Passed;
    }
    if was_kube_proxys {
        return Fate::Refused(Outcome::NotOpen);
    }
    let Some(set) = exact_set(ctx).filter(|_| packet.may_open_flow()) else {
        return match leaves_for_cluster_ip(ctx) {
            true if maps::has_frontends(to) => {
                let is_new = packet.may_open_flow();
                Fate::Refused(if is_new { Outcome::UnknownPort } else { Outcome::NotOpen })
            }
            // Other TCP may be a reply to a machine that has this address.
            true if packet.may_open_flow() => dropped(Outcome::UnknownAddress),
            _ => Fate::Passed,
        };
    };
    let is_own_backend = select::contains(set.eligible(), &packet.destination());
    if is_own_backend {
        return Fate::Passed;
    }
    // No hook has applied the source ranges, and once masqueraded it would pass for the node's.
    if set.sources().count != 0 {
        return dropped(Outcome::OutsideSourceRanges);
    }
    match set.eligible().count {
        _ if !leaves_node(ctx) => Fate::Passed,
        0 if set.policy().served_somewhere == 0 => Fate::Refused(Outcome::Refused),
        0 => dropped(Outcome::NoBackend),
        _ if leaves_for_cluster_ip(ctx) => dropped(Outcome::Bypassed),
        // The load balancer itself may serve it.
        _ => {
            maps::count(Counter::Bypassed);
            Fate::Passed
        }
    }
}
