//! ICMP errors that no flow accounts for, which matter only to direct server return.

use aya_ebpf::bindings::__sk_buff;
use proxy_common::NodeId;

use super::{
    context::{self, PacketContext},
    dsr,
    parse::Content,
    pick,
    skb::Skb,
};
use crate::{maps::SharedSet, words};

/// A router sends its error by any node, so that is to be wrapped for the one that its connection
/// hashes to. Otherwise the backend would never learn the path's MTU.
#[inline(always)]
pub fn see(skb: Skb, ctx: &PacketContext) {
    dsr::see_error(ctx);
    socklb_pass_error_on(skb.argument());
}

/// Global, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_pass_error_on(skb: *mut __sk_buff) -> u64 {
    let Some(ctx) = context::current() else { return 0 };
    if ctx.packet.content == Content::Error
        && !ctx.is_unwrapped
        && ctx.interface.can_forward(ctx.device)
        && let Some(set) = SharedSet::of_packet(&ctx.packet.tuple).filter(|set| set.is_dsr())
        && pick::backend(set, ctx)
        && ctx.place != NodeId::HERE
        && dsr::can_wrap(Skb::of_argument(skb), ctx)
    {
        ctx.translated.destination = words::copy(&ctx.backend.address);
        ctx.redirect = PacketContext::WRAP;
    }
    0
}
