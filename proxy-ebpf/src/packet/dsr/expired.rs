//! A wrapped flow can expire while its backend is still sending, since this node hears only the
//! client. It then [lingers](proxy_common::Flow::lingers) in its slot, for the client's next packet to find.

use proxy_common::{Direction, Forwarding};

use crate::{
    maps::{self, SharedSet},
    packet::{
        conntrack::{
            index,
            slot::{Handle, backend_of},
        },
        context::{self, PacketContext},
    },
};

const NO_FLOW: u64 = u64::MAX;

/// For a request that has no open flow. TCP gets its own back, whatever has become of the Service.
/// UDP is judged as a new flow, and only has its last backend named in `ctx`.
#[inline(always)]
pub fn revive(ctx: &PacketContext) -> Option<Handle> {
    let is_dsr = maps::settings().is_some_and(|it| it.forwarding == Forwarding::Dsr as u8);
    if !is_dsr || ctx.packet.is_opening || ctx.is_unwrapped {
        return None;
    }
    let id = socklb_revive();
    if id == NO_FLOW { None } else { Handle::of_argument(id) }
}

/// Global, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_revive() -> u64 {
    let Some(ctx) = context::current() else { return NO_FLOW };
    let key = ctx.packet.tuple.key(Direction::Ingress);
    // The hold keeps a new flow from taking the slot meanwhile.
    let Some(flow) = index::owner(&key).filter(|flow| flow.try_hold()) else { return NO_FLOW };
    let mut revived = NO_FLOW;
    if flow.get().lingers(ctx.now) && flow.has_key(&key) {
        if ctx.packet.is_udp() {
            let set = SharedSet::of_packet(&ctx.packet.tuple);
            if set.is_some_and(|set| set.is_dsr() && set.policy().affinity_seconds == 0) {
                ctx.named = backend_of(flow.get());
            }
        } else if flow.get().state.is_continued_by(u32::from_be(ctx.packet.tcp.sequence)) {
            // Until the packet is tracked.
            flow.get().state.expires = ctx.now.wrapping_add(2);
            revived = flow.argument();
        }
    }
    flow.release();
    revived
}
