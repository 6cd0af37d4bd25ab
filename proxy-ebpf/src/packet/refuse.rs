//! Turns a packet that cannot be served into its refusal: a TCP reset, an SCTP ABORT, or ICMP port unreachable.

use core::mem::offset_of;

use aya_ebpf::bindings::BPF_F_PSEUDO_HDR;
use proxy_common::{Address, Chunk, Counter, Direction, Interface, Protocol, Tuple};
use zerocopy::transmute;

use super::{
    action::Action,
    context::{Budget, PacketContext},
    header::store_ip,
    parse::Packet,
    sctp,
    skb::{Load as _, Skb},
    wire::{self, *},
};
use crate::maps;

/// On each CPU. The source may be forged, and we must not flood whoever has it.
const PER_SECOND: u32 = 200;
const HOPS: u8 = 64;

#[inline(always)]
pub fn answer(skb: Skb, ctx: &mut PacketContext, direction: Direction) -> Action {
    if ctx.refusals.second != ctx.now {
        ctx.refusals = Budget { second: ctx.now, spent: 0 };
    }
    if ctx.refusals.spent >= PER_SECOND
        || (ctx.packet.is_tcp() && ctx.packet.tcp.flags & RST != 0)
        || (ctx.packet.is_sctp() && ctx.packet.chunk.is_end())
        || !is_unicast(&ctx.packet.tuple.source)
        || build(skb, ctx).is_none()
    {
        maps::count(Counter::Dropped);
        return Action::Drop;
    }
    ctx.refusals.spent += 1;
    maps::count(Counter::Refused);
    match direction {
        // The frame came from another node, and not from the client's side.
        Direction::Ingress if ctx.is_unwrapped => skb.send_through_neighbour(ctx.device),
        Direction::Ingress => skb.send_back(),
        Direction::Egress => skb.turn_inwards(),
    }
}

#[inline(always)]
fn is_unicast(address: &Address) -> bool {
    if address.is_v4() {
        (1..224).contains(&address.octets[12])
    } else {
        address.octets[0] != 0xff && *address != Address::ANY_V6
    }
}

#[inline(always)]
fn build(skb: Skb, ctx: &PacketContext) -> Option<()> {
    let packet = &ctx.packet;
    if ctx.interface.has(Interface::ETHERNET) {
        let [destination, source]: [[u16; 3]; 2] = skb.load(0)?;
        skb.store(0, &[source, destination], 0)?;
    }
    match Protocol::from_code(packet.tuple.protocol)? {
        Protocol::Tcp => reset(skb, packet),
        Protocol::Udp => unreachable(skb, packet),
        Protocol::Sctp => abort(skb, packet),
    }
    .then_some(())
}

/// Where the payload of a plain IP header at `start` begins.
#[inline(always)]
fn after_ip(packet: &Packet, start: u32) -> u32 {
    start + if packet.is_v6 { len::<Ipv6>() } else { len::<Ipv4>() }
}

#[inline(never)]
fn reset(skb: Skb, packet: &Packet) -> bool {
    let (reply, at) = (packet.tuple.reversed(), after_ip(packet, packet.ip.start));
    // RFC 9293, 3.10.7.1: it has the sequence number that the sender expects, if that is known.
    let (sequence, acknowledged, flags) = match packet.tcp.flags & ACK {
        0 => (0, u32::from_be(packet.tcp.sequence).wrapping_add(1).to_be(), RST | ACK),
        _ => (packet.tcp.acknowledged, 0, RST),
    };
    let tcp = Tcp {
        ports: wire::ports(&reply),
        sequence,
        acknowledged,
        words: 5 << 4,
        flags,
        window: 0,
        checksum: 0,
        urgent: 0,
    };
    let checksum = at + offset_of!(Tcp, checksum) as u32;
    // In two steps, which is right whether or not the request's checksum was left to the hardware.
    skb.resize(at + len::<Tcp>()).is_some()
        && store_ip(skb, packet.ip.start, &reply, len::<Tcp>(), HOPS) != 0
        && skb.store(at, &tcp, 0).is_some()
        && skb
            .adjust_checksum(
                checksum,
                pseudo_header(&reply, len::<Tcp>()).folded(),
                BPF_F_PSEUDO_HDR,
            )
            .is_some()
        && skb.adjust_checksum(checksum, Sum::of::<5>(transmute!(tcp)).folded(), 0).is_some()
}

/// Linux would ignore an ICMP error, and wait. RFC 9260, 8.4, gives the tag.
#[inline(never)]
fn abort(skb: Skb, packet: &Packet) -> bool {
    let (reply, at) = (packet.tuple.reversed(), after_ip(packet, packet.ip.start));
    let (tag, flags) = if packet.is_opening {
        (packet.chunk.announced, 0)
    } else {
        (packet.chunk.tag, Chunk::REFLECTED)
    };
    let chunk =
        ChunkHeader { kind: Chunk::ABORT, flags, length: (len::<ChunkHeader>() as u16).to_be() };
    let mut header = Sctp { ports: wire::ports(&reply), tag, checksum: 0, chunk };
    let Some(is_offloaded) = sctp::is_offloaded(skb, packet.ip.payload) else { return false };
    if !is_offloaded {
        header.checksum = sctp::checksum(header);
    }
    skb.resize(at + len::<Sctp>()).is_some()
        && store_ip(skb, packet.ip.start, &reply, len::<Sctp>(), HOPS) != 0
        && skb.store(at, &header, 0).is_some()
}

#[inline(never)]
fn unreachable(skb: Skb, packet: &Packet) -> bool {
    let (protocol, kind, code) = if packet.is_v6 { (ICMPV6, 1, 4) } else { (ICMP, 3, 3) };
    let reply = Tuple { protocol: protocol.into(), ..packet.tuple.reversed() };
    let at = after_ip(packet, packet.ip.start);
    let (quoted, udp_at) = (at + len::<Icmp>(), after_ip(packet, at + len::<Icmp>()));
    let length = udp_at + len::<Udp>() - at;
    let Some(udp) =
        skb.load::<Udp>(packet.ip.payload).filter(|_| skb.resize(at + length).is_some())
    else {
        return false;
    };

    let quoted_sum = store_ip(skb, quoted, &packet.tuple, u16::from_be(udp.length).into(), HOPS);
    let mut icmp = Icmp { kind, code, checksum: 0, rest: 0 };
    let sum = Sum::of([quoted_sum])
        .plus(Sum::of::<2>(transmute!(udp)))
        .plus(Sum::of::<2>(transmute!(icmp)));
    icmp.checksum =
        if packet.is_v6 { sum.plus(pseudo_header(&reply, length)) } else { sum }.checksum();
    quoted_sum != 0
        && store_ip(skb, packet.ip.start, &reply, length, HOPS) != 0
        && skb.store(at, &icmp, 0).is_some()
        && skb.store(udp_at, &udp, 0).is_some()
        && (!packet.is_v6 || disarm_offload(skb, at, pseudo_header(&reply, length)))
}

/// If the datagram's checksum was left to the hardware, that will still sum the ICMPv6 message at
/// `at`, and write the result in its unused field. With the pseudo-header's sum there, it writes
/// zero. The second step undoes the first, and the kernel skips it for such a packet.
#[inline(always)]
fn disarm_offload(skb: Skb, at: u32, pseudo_header: Sum) -> bool {
    let (field, sum) = (at + offset_of!(Udp, checksum) as u32, pseudo_header.folded());
    skb.adjust_checksum(field, sum, BPF_F_PSEUDO_HDR).is_some()
        && skb.adjust_checksum(field, !sum, 0).is_some()
}

/// The IPv4-mapped prefix adds 0xffff, which is nothing in ones' complement.
#[inline(always)]
fn pseudo_header(tuple: &Tuple, length: u32) -> Sum {
    Sum::of::<8>(transmute!([tuple.source, tuple.destination]))
        .plus(Sum::of([u32::from(tuple.protocol).to_be(), length.to_be()]))
}
