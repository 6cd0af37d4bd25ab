//! The fast path for traffic that is not for a Service.

use proxy_common::{Direction, Frontend, Interface, NatSettings};

use super::{conntrack::index, context::PacketContext, dsr, snat, strays};
use crate::maps;

/// Whether an unfragmented packet surely has no flow and needs none. Most packets pay only this,
/// so it reads nothing but arrays.
#[inline(always)]
pub fn is_unrelated(ctx: &PacketContext, direction: Direction) -> bool {
    let tuple = &ctx.packet.tuple;
    if index::may_have(tuple) || dsr::may_be_wrapped(&ctx.packet) {
        return false;
    }
    let (to, opens) = (tuple.frontend(), ctx.packet.may_open_flow());
    let is_pods = ctx.interface.has(Interface::POD);
    match direction {
        Direction::Ingress if opens => !may_be_dialled(&to) && !strays::may_need_replies(ctx),
        // What `strays::is_stray` looks for.
        Direction::Ingress => is_pods || !maps::may_be_frontend(&to),
        // What `strays::judge_leaving` and `snat::record_foreign` look for.
        Direction::Egress => {
            let may_be_cluster_ip = |it: &NatSettings| it.may_be_cluster_ip(&tuple.destination);
            if !is_pods && maps::settings().is_some_and(may_be_cluster_ip) {
                return false;
            }
            let from = tuple.reversed().frontend();
            !(opens
                && (maps::may_be_frontend(&to)
                    || snat::is_on_our_port(ctx)
                    || may_be_dialled(&from)))
        }
    }
}

#[inline(always)]
fn may_be_dialled(frontend: &Frontend) -> bool {
    maps::may_be_frontend(frontend) || maps::may_be_frontend(&frontend.as_node_port())
}
