//! Changes a packet's addresses and ports, and every checksum that covers them.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, BPF_F_RECOMPUTE_CSUM};
use proxy_common::{Address, Tuple};
use zerocopy::transmute;

use super::{
    parse::{Content, Ip, Packet},
    sctp,
    skb::Skb,
    wire::{self, Icmp, Ipv4, Ipv6, Sum, Tcp, Udp},
};

/// Returns false if the packet could not be written, and so may be half changed.
#[inline(always)]
pub fn apply(skb: Skb, packet: &Packet, to: &Tuple) -> bool {
    // Not from `summed`, whose stack is large.
    let has_crc = packet.content == Content::Transport && packet.is_sctp();
    (!has_crc || sctp::set_ports(skb, &packet.ip, wire::ports(to))) && summed(skb, packet, to)
}

/// Lowers the hop limit, as the stack would have. It comes before [`apply`].
#[inline(always)]
pub fn count_hop(skb: Skb, packet: &mut Packet) -> bool {
    let ip = &mut packet.ip;
    if ip.hops() <= 1 {
        return false;
    }
    if packet.is_v6 {
        let at = ip.start + offset_of!(Ipv6, hops) as u32;
        return skb.store(at, &(ip.hops() - 1), BPF_F_RECOMPUTE_CSUM).is_some();
    }
    let [old, checksum]: [u16; 2] = transmute!(ip.checked);
    let new = u16::from_ne_bytes([ip.hops() - 1, ip.protocol]);
    let checksum = Sum::of([!checksum, !old, new].map(u32::from)).checksum();
    ip.checked = transmute!([new, checksum]);
    skb.store(ip.start + offset_of!(Ipv4, ttl) as u32, &ip.checked, 0).is_some()
}

/// All that the Internet checksum covers.
#[inline(never)]
fn summed(skb: Skb, packet: &Packet, to: &Tuple) -> bool {
    match packet.content {
        Content::Transport if !packet.is_sctp() => transport(skb, packet, to),
        Content::Transport | Content::LaterFragment => {
            addresses(skb, packet.is_v6, &packet.ip, [to.source, to.destination], true).map(drop)
        }
        Content::Error | Content::Redirect => error(skb, packet, to),
    }
    .is_some()
}

#[inline(always)]
fn transport(skb: Skb, packet: &Packet, to: &Tuple) -> Option<()> {
    let (ip, new, ports) = (&packet.ip, [to.source, to.destination], wire::ports(to));
    let change = if ip.payload == ip.start + wire::len::<Ipv4>() {
        plain_ipv4(skb, ip, new, ports)?
    } else {
        skb.store(ip.payload, &ports, 0)?;
        addresses(skb, packet.is_v6, ip, new, true)?
    };
    // In UDP, a checksum of 0 means none.
    let (field, zero) = if packet.is_tcp() {
        (offset_of!(Tcp, checksum), 0)
    } else {
        (offset_of!(Udp, checksum), BPF_F_MARK_MANGLED_0)
    };
    let checksum = ip.payload + field as u32;
    skb.adjust_checksum(checksum, change.folded(), BPF_F_PSEUDO_HDR | zero)?;
    skb.adjust_checksum(checksum, Sum::change([packet.tcp.ports], [ports]).folded(), zero)
}

/// With no options, one write covers the header's checksum, the addresses and the ports.
#[inline(always)]
fn plain_ipv4(skb: Skb, ip: &Ip, new: [Address; 2], ports: u32) -> Option<Sum> {
    let (change, [ttl_and_protocol, checksum]): (_, [u16; 2]) =
        (change(ip, &new), transmute!(ip.checked));
    let checksum = Sum::of([u32::from(!checksum)]).plus(change).checksum();
    let words: [u32; 4] = [
        transmute!([ttl_and_protocol, checksum]),
        wire::unmapped(&new[0]),
        wire::unmapped(&new[1]),
        ports,
    ];
    skb.store(ip.start + offset_of!(Ipv4, ttl) as u32, &words, 0).map(|()| change)
}

#[inline(always)]
fn change(ip: &Ip, new: &[Address; 2]) -> Sum {
    Sum::address_change(&ip.source, &new[0]).plus(Sum::address_change(&ip.destination, &new[1]))
}

/// The quoted packet becomes the one that the error's recipient really sent.
#[inline(always)]
fn error(skb: Skb, packet: &Packet, to: &Tuple) -> Option<()> {
    let (quoted, checksum) = (to.reversed(), packet.ip.payload + offset_of!(Icmp, checksum) as u32);
    let inner =
        addresses(skb, packet.is_v6, &packet.quoted, [quoted.source, quoted.destination], false)?;
    let ports = wire::ports(&quoted);
    skb.store(packet.quoted.payload, &ports, 0)?;
    let ports = Sum::change([wire::ports(&packet.tuple.reversed())], [ports]);
    // A quoted IPv4 header's own checksum has already made up for its addresses.
    skb.adjust_checksum(
        checksum,
        if packet.is_v6 { ports.plus(inner) } else { ports }.folded(),
        0,
    )?;

    // As in netfilter, an error about a DNATed packet gets the translated address as its source.
    let source = if to.source == packet.tuple.source { packet.ip.source } else { to.source };
    let outer = addresses(skb, packet.is_v6, &packet.ip, [source, to.destination], true)?;
    if packet.is_v6 {
        skb.adjust_checksum(checksum, outer.folded(), BPF_F_PSEUDO_HDR)
    } else {
        Some(())
    }
}

/// Stores a source and a destination, and returns what that changes in a sum over them.
#[inline(always)]
fn addresses(skb: Skb, is_v6: bool, ip: &Ip, new: [Address; 2], is_outer: bool) -> Option<Sum> {
    let change = change(ip, &new);
    if is_v6 {
        // IPv6 has no header checksum to balance this in the sum that a NIC took of the whole packet.
        skb.store(
            ip.start + offset_of!(Ipv6, source) as u32,
            &new,
            if is_outer { BPF_F_RECOMPUTE_CSUM } else { 0 },
        )?;
    } else {
        skb.store(
            ip.start + offset_of!(Ipv4, source) as u32,
            &[wire::unmapped(&new[0]), wire::unmapped(&new[1])],
            0,
        )?;
        skb.adjust_ip_checksum(ip.start + offset_of!(Ipv4, checksum) as u32, change.folded())?;
    }
    Some(change)
}
