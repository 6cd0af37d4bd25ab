//! A wrapped flow can expire while its backend is still sending, since this node hears only the
//! client. It then [lingers](proxy_common::Flow::lingers) in its slot, for the client's next packet to find.

use proxy_common::{Direction, Forwarding};

use crate::{
    maps::{self, SharedSet},
    packet::{
        conntrack::{index, slot::backend_of},
        context,
        parse::Content,
    },
};

/// For a packet that has no open flow. Returns whether it now has: TCP gets its own back, whatever has
/// become of the Service. UDP is judged as a new flow, and only has its last backend named in `ctx`.
#[inline(always)]
pub fn revive() -> bool {
    maps::settings().is_some_and(|it| it.forwarding == Forwarding::Dsr as u8)
        && socklb_revive() != 0
}

/// Global, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_revive() -> u64 {
    let Some(ctx) = context::current() else { return 0 };
    if ctx.packet.content != Content::Transport || ctx.packet.is_opening || ctx.is_unwrapped {
        return 0;
    }
    let key = ctx.packet.tuple.key(Direction::Ingress);
    // The hold keeps a new flow from taking the slot meanwhile.
    let Some(flow) = index::owner(&key).filter(|flow| flow.try_hold()) else { return 0 };
    let mut is_revived = false;
    if flow.get().lingers(ctx.now) && flow.has_key(&key) {
        if ctx.packet.is_udp() {
            let set = SharedSet::of_packet(&ctx.packet.tuple);
            if set.is_some_and(|set| set.is_dsr() && set.policy().affinity_seconds == 0) {
                ctx.named = backend_of(flow.get());
            }
        } else if flow.get().state.is_continued_by(u32::from_be(ctx.packet.tcp.sequence)) {
            // Until the packet is tracked.
            (flow.get().state.expires, is_revived) = (ctx.now.wrapping_add(2), true);
        }
    }
    flow.release();
    is_revived.into()
}
