//! Shows each packet to its flow's state machine, which is [`Connection`].

use proxy_common::{Connection, Flow, Phase, Segment, Side, Timeouts};

use super::slot::Handle;
use crate::{
    maps,
    packet::{
        context::{self, PacketContext},
        skb::Skb,
        wire::{self, FIN, SYN, Tcp},
    },
};

const END_OF_OPTIONS: u8 = 0;
const PADDING: u8 = 1;
const WINDOW_SCALE: u8 = 3;
/// No stack puts more before its window scale.
const MAX_OPTIONS: u32 = 12;

/// Returns whether the packet is the backend's reply to a SYN, or on a wrapped flow the client's
/// acknowledgement of that.
#[inline(always)]
pub fn track(skb: Skb, flow: Handle, from: Side, ctx: &mut PacketContext) -> bool {
    let Some(settings) = maps::settings() else { return false };
    let state = &mut flow.get().state;
    if ctx.packet.is_udp() {
        match flow.get().forwarding {
            Flow::WRAPPED => state.track_udp_one_way(ctx.now, &settings.timeouts),
            _ => state.track_udp(from, ctx.now, &settings.timeouts),
        }
        return false;
    }
    if ctx.packet.is_sctp() {
        return socklb_track_sctp(flow.argument(), (from == Side::Client).into()) != 0;
    }
    read_segment(skb, ctx);
    if flow.get().forwarding == Flow::WRAPPED {
        return socklb_track_one_way(flow.argument()) != 0;
    }
    if !state.is_routine(&ctx.segment) {
        return socklb_track(flow.argument(), (from == Side::Client).into()) != 0;
    }
    state.track_data(from, &ctx.segment, ctx.now, &settings.timeouts);
    false
}

#[inline(always)]
fn read_segment(skb: Skb, ctx: &mut PacketContext) {
    let (tcp, ip) = (&ctx.packet.tcp, &ctx.packet.ip);
    let (sequence, header) = (u32::from_be(tcp.sequence), tcp.header_len());
    let length = ip.end.wrapping_sub(ip.payload).wrapping_sub(header);
    let control = u32::from(tcp.flags & SYN) / u32::from(SYN) + u32::from(tcp.flags & FIN);
    ctx.segment = Segment {
        sequence,
        end: sequence.wrapping_add(length).wrapping_add(control),
        acknowledged: u32::from_be(tcp.acknowledged),
        window: u16::from_be(tcp.window),
        flags: tcp.flags,
        scale: 0,
    };
    if tcp.flags & SYN != 0 {
        let length = header.wrapping_sub(wire::len::<Tcp>());
        ctx.options_len = skb.load_some(ip.payload + wire::len::<Tcp>(), length, &mut ctx.options);
        socklb_read_scale();
    }
}

// These are global functions, so that each is verified once.

/// Sets the segment's scale from its options.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_read_scale() -> u64 {
    let Some(ctx) = context::current() else { return 0 };
    // In the map, the position is unknown to the verifier, which can then merge the paths.
    ctx.option_at = 0;
    for _ in 0..MAX_OPTIONS {
        let at = crate::words::load(&ctx.option_at);
        let byte = |offset: u32| ctx.options[(at + offset) as usize % ctx.options.len()];
        if at + 3 > ctx.options_len || byte(0) == END_OF_OPTIONS {
            return 0;
        }
        if byte(0) == WINDOW_SCALE {
            ctx.segment.scale = byte(2);
            return 0;
        }
        ctx.option_at = at + if byte(0) == PADDING { 1 } else { u32::from(byte(1)) };
    }
    ctx.segment.scale = Segment::MAX_SCALE;
    0
}

/// Both sides' packets may change the phase, and at the same time. Returns 1 for a reply to a SYN.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_track(id: u64, is_client: u64) -> u64 {
    under_lock(
        id,
        is_client,
        #[inline(always)]
        |state, from, ctx, timeouts| state.track_tcp(from, &ctx.segment, ctx.now, timeouts),
    )
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_track_sctp(id: u64, is_client: u64) -> u64 {
    under_lock(
        id,
        is_client,
        #[inline(always)]
        |state, from, ctx, timeouts| state.track_sctp(from, &ctx.packet.chunk, ctx.now, timeouts),
    )
}

/// Only the client's packets write such a flow, so it needs no lock.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_track_one_way(id: u64) -> u64 {
    let (Some(flow), Some(ctx), Some(settings)) =
        (Handle::of_argument(id), context::current(), maps::settings())
    else {
        return 0;
    };
    flow.get().state.track_tcp_one_way(&ctx.segment, ctx.now, &settings.timeouts).into()
}

#[inline(always)]
fn under_lock(
    id: u64,
    is_client: u64,
    step: impl FnOnce(&mut Connection, Side, &PacketContext, &Timeouts),
) -> u64 {
    let from = if is_client != 0 { Side::Client } else { Side::Backend };
    let (Some(flow), Some(ctx), Some(settings)) =
        (Handle::of_argument(id), context::current(), maps::settings())
    else {
        return 0;
    };
    let was_waiting = flow.get().state.phase == Phase::SYN_SENT;
    flow.locked(
        #[inline(always)]
        || step(&mut flow.get().state, from, ctx, &settings.timeouts),
    );
    (was_waiting && from == Side::Backend).into()
}
