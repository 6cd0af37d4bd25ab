//! Finds a packet's tuple. What is odd in any way is left alone.

use proxy_common::{Address, Chunk, Interface, Protocol, SocketAddress, Tuple};
use zerocopy::transmute;

use super::{
    skb::{Head, Load, Skb},
    wire::{self, *},
};

const MAX_EXTENSIONS: usize = 8;
const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Content {
    /// TCP, UDP or SCTP, whole or a first fragment.
    Transport,
    LaterFragment,
    /// An ICMP error that quotes one of those.
    Error,
    Redirect,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Fragment {
    Whole,
    First,
    Later,
}

/// What an ICMP error says cannot be reached.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Unreachable {
    /// The packet was only too big, or malformed.
    Nothing,
    Host,
    Port,
}

/// One IP header. Offsets are from the start of the frame.
#[repr(C)]
pub struct Ip {
    pub source: Address,
    pub destination: Address,
    pub start: u32,
    pub payload: u32,
    pub end: u32,
    pub fragment_id: u32,
    pub protocol: u8,
    pub fragment: Fragment,
    /// IPv4's type of service, or IPv6's traffic class.
    pub class: u8,
    /// IPv4's word of time to live, protocol and checksum, as on the wire. IPv6 has only the first.
    pub checked: u32,
}

impl Ip {
    #[inline(always)]
    pub fn hops(&self) -> u8 {
        self.checked.to_ne_bytes()[0]
    }
}

#[repr(C)]
pub struct Packet {
    /// An error travels as a reply to what it quotes, and has that reply's tuple here.
    pub tuple: Tuple,
    pub ip: Ip,
    pub quoted: Ip,
    /// For UDP only `ports` is set, and for SCTP nothing.
    pub tcp: Tcp,
    /// Only for SCTP.
    pub chunk: Chunk,
    /// It is TCP's SYN or SCTP's INIT.
    pub is_opening: bool,
    pub content: Content,
    /// Only for an error.
    pub unreachable: Unreachable,
    pub is_v6: bool,
    /// The frame's addresses are the hooked device's, and not those of one stacked on it.
    pub is_for_us: bool,
    pub is_from_us: bool,
}

impl Packet {
    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.tuple.protocol == TCP.into()
    }

    #[inline(always)]
    pub fn is_udp(&self) -> bool {
        self.tuple.protocol == UDP.into()
    }

    #[inline(always)]
    pub fn is_sctp(&self) -> bool {
        self.tuple.protocol == SCTP.into()
    }

    /// Also the backend's, which has ACK too.
    #[inline(always)]
    pub fn is_syn(&self) -> bool {
        self.content == Content::Transport && self.is_tcp() && self.tcp.flags & SYN != 0
    }

    /// From the middle of a TCP connection or an SCTP association.
    #[inline(always)]
    pub fn is_midstream(&self) -> bool {
        self.content == Content::Transport && !self.is_udp() && !self.is_opening
    }

    /// The port is 0 for an ICMP error or a later fragment.
    #[inline(always)]
    pub fn destination(&self) -> SocketAddress {
        let has_port = self.content == Content::Transport;
        SocketAddress::new(
            self.ip.destination,
            if has_port { self.tuple.destination_port } else { 0 },
        )
    }

    /// The length of its longest IP packet on the wire. 0 if only the kernel knows it.
    #[inline(always)]
    pub fn wire_length(&self, skb: Skb) -> u32 {
        let Ip { start, payload, end, .. } = self.ip;
        let header = if self.is_tcp() { self.tcp.header_len() } else { len::<Udp>() };
        match skb.segment_size() {
            0 => end.wrapping_sub(start),
            _ if self.is_sctp() => 0,
            segment => payload.wrapping_sub(start) + header + segment,
        }
    }

    #[inline(always)]
    pub fn may_open_flow(&self) -> bool {
        self.content == Content::Transport && (self.is_udp() || self.is_opening)
    }
}

/// The usual packet, read in place: whole TCP or UDP in an Ethernet frame, with no IP options.
/// [`packet`] gives the same for it, and judges all others.
#[inline(always)]
pub fn plain(skb: Skb, interface: &Interface, packet: &mut Packet) -> Option<()> {
    require(interface.has(Interface::ETHERNET))?;
    let head = skb.head();
    ethernet(head, skb, interface, packet)?;
    match skb.ether_type() {
        ETHER_IPV4 => {
            ipv4(head.load(ETHERNET_LEN)?, skb, &mut packet.ip)?;
            plain_payload(head, skb, packet, false, ETHERNET_LEN + len::<Ipv4>())
        }
        ETHER_IPV6 => {
            ipv6(head.load(ETHERNET_LEN)?, skb, &mut packet.ip)?;
            plain_payload(head, skb, packet, true, ETHERNET_LEN + len::<Ipv6>())
        }
        _ => None,
    }
}

#[inline(always)]
fn plain_payload(
    head: Head,
    skb: Skb,
    packet: &mut Packet,
    is_v6: bool,
    payload: u32,
) -> Option<()> {
    let ip = &packet.ip;
    require(ip.payload == payload && ip.fragment == Fragment::Whole && ip.end <= skb.len())?;
    packet.is_v6 = is_v6;
    transport(head, packet, payload)
}

#[inline(never)]
pub fn packet(skb: Skb, interface: &Interface, packet: &mut Packet) -> bool {
    try_packet(skb, interface, packet).is_some()
}

#[inline(always)]
fn try_packet(skb: Skb, interface: &Interface, packet: &mut Packet) -> Option<()> {
    packet.is_v6 = match skb.ether_type() {
        ETHER_IPV4 => false,
        ETHER_IPV6 => true,
        _ => return None,
    };
    link(skb, interface, packet)?;
    require(ip(skb, packet.is_v6, &mut packet.ip) && packet.ip.end <= skb.len())?;

    let protocol = Protocol::from_code(packet.ip.protocol.into());
    packet.is_opening = false;
    if packet.ip.fragment == Fragment::Later {
        packet.content = Content::LaterFragment;
        return protocol.map(drop);
    }
    match protocol {
        Some(_) => require(has_tuple(skb, packet)),
        None => error(skb, packet),
    }
}

/// This and [`has_quoted_tuple`] are not inlined, to keep their copies off the stack under [`ip`].
#[inline(never)]
fn has_tuple(skb: Skb, packet: &mut Packet) -> bool {
    match packet.ip.protocol {
        SCTP => sctp(skb, packet),
        _ => transport(skb, packet, packet.ip.payload),
    }
    .is_some()
}

#[inline(always)]
fn sctp(skb: Skb, packet: &mut Packet) -> Option<()> {
    let Ip { payload, end, .. } = packet.ip;
    let Sctp { ports, tag, chunk: ChunkHeader { kind, flags, .. }, .. } = skb.load(payload)?;
    require(payload + len::<Sctp>() <= end)?;
    let announced = skb.load(payload + len::<Sctp>()).unwrap_or(0);
    (packet.chunk, packet.content) = (Chunk { tag, announced, kind, flags }, Content::Transport);
    packet.is_opening = kind == Chunk::INIT && tag == 0;
    packet.tuple = tuple(packet.ip.source, packet.ip.destination, ports, SCTP)?;
    Some(())
}

#[inline(always)]
fn transport(bytes: impl Load, packet: &mut Packet, payload: u32) -> Option<()> {
    let Ip { source, destination, end, protocol, .. } = packet.ip;
    match protocol {
        TCP => {
            packet.tcp = bytes.load(payload)?;
            let length = packet.tcp.header_len();
            require(length >= len::<Tcp>() && payload + length <= end)?;
            packet.is_opening = packet.tcp.flags & (SYN | ACK | RST | FIN) == SYN;
        }
        UDP => {
            (packet.tcp.ports, packet.is_opening) = (bytes.load::<Udp>(payload)?.ports, false);
            require(payload + len::<Udp>() <= end)?;
        }
        _ => return None,
    }
    packet.content = Content::Transport;
    packet.tuple = tuple(source, destination, packet.tcp.ports, protocol)?;
    Some(())
}

/// Finds where IP starts, and whose frame this is.
#[inline(always)]
fn link(skb: Skb, interface: &Interface, packet: &mut Packet) -> Option<()> {
    if interface.has(Interface::ETHERNET) {
        return ethernet(skb, skb, interface, packet);
    }
    (packet.is_for_us, packet.is_from_us) = (true, true);
    // Some tunnels leave their outer headers in front: IPIP, GRE, FoU or IPv6, with or without Ethernet.
    let wanted = skb.network_header_start()?;
    for start in [0, 20, 24, 28, 32, 34, 38, 40, 42, 46, 54] {
        if skb.load(start) == Some(wanted) {
            packet.ip.start = start;
            return Some(());
        }
    }
    None
}

#[inline(always)]
fn ethernet(bytes: impl Load, skb: Skb, interface: &Interface, packet: &mut Packet) -> Option<()> {
    let [destination, source]: [[u16; 3]; 2] = bytes.load(0)?;
    let ours: [u16; 3] = transmute!(interface.mac);
    let is_ours = |mac: [u16; 3]| (mac[0] ^ ours[0]) | (mac[1] ^ ours[1]) | (mac[2] ^ ours[2]) == 0;
    packet.is_for_us = is_ours(destination) | skb.is_addressed_to_device();
    packet.is_from_us = is_ours(source);
    packet.ip.start = ETHERNET_LEN;
    Some(())
}

/// Reads the header at `ip.start`.
#[inline(never)]
fn ip(skb: Skb, is_v6: bool, ip: &mut Ip) -> bool {
    if is_v6 {
        skb.load(ip.start).and_then(|it| ipv6(it, skb, ip)).and_then(|()| extensions(skb, ip))
    } else {
        skb.load(ip.start).and_then(|it| ipv4(it, skb, ip))
    }
    .is_some()
}

#[inline(always)]
fn ipv4(header: Ipv4, skb: Skb, ip: &mut Ip) -> Option<()> {
    const MORE: u16 = 0x2000;
    const OFFSET: u16 = 0x1fff;
    require((0x45..=0x4f).contains(&header.version_and_words))?;
    (ip.source, ip.destination) = (wire::mapped(header.source), wire::mapped(header.destination));
    ip.payload = ip.start + u32::from(header.version_and_words & 0xf) * 4;
    ip.end = end(skb, ip.start, u16::from_be(header.length));
    (ip.protocol, ip.fragment_id) = (header.protocol, header.id.into());
    let [first, _, checked, _, _]: [u32; 5] = transmute!(header);
    (ip.class, ip.checked) = (first.to_ne_bytes()[1], checked);
    let fragment = u16::from_be(header.fragment);
    ip.fragment = fragment_kind(fragment & OFFSET, fragment & MORE);
    Some(())
}

#[inline(always)]
fn ipv6(header: Ipv6, skb: Skb, ip: &mut Ip) -> Option<()> {
    // A mapped address would pass for an IPv4 frontend or client.
    require(
        u32::from_be(header.version_and_flow) >> 28 == 6
            && !header.source.is_v4()
            && !header.destination.is_v4(),
    )?;
    (ip.source, ip.destination) = (header.source, header.destination);
    ip.payload = ip.start + len::<Ipv6>();
    ip.end = end(skb, ip.payload, u16::from_be(header.payload_length));
    (ip.protocol, ip.fragment) = (header.next, Fragment::Whole);
    ip.class = (u32::from_be(header.version_and_flow) >> 20) as u8;
    ip.checked = u32::from_ne_bytes([header.hops, 0, 0, 0]);
    Some(())
}

#[inline(always)]
fn extensions(skb: Skb, ip: &mut Ip) -> Option<()> {
    for _ in 0..=MAX_EXTENSIONS {
        let kind = ip.protocol;
        if ip.fragment == Fragment::Later
            || !matches!(kind, HOP_BY_HOP | ROUTING | FRAGMENT | DESTINATION_OPTIONS)
        {
            return Some(());
        }
        let extension: Extension = skb.load(ip.payload)?;
        let detail = u16::from_be(extension.detail);
        // With segments left, the destination is only the next stop.
        require(kind != ROUTING || detail & 0xff == 0)?;
        if kind == FRAGMENT {
            (ip.fragment, ip.fragment_id) =
                (fragment_kind(detail >> 3, detail & 1), extension.fragment_id);
        } else {
            ip.payload += u32::from(extension.extra_words) * 8;
        }
        (ip.protocol, ip.payload) = (extension.next, ip.payload + len::<Extension>());
    }
    None
}

/// A length of 0 marks a segmentation offload packet of over 64 KiB.
#[inline(always)]
fn end(skb: Skb, start: u32, length: u16) -> u32 {
    if length == 0 && skb.len() > u16::MAX.into() { skb.len() } else { start + u32::from(length) }
}

#[inline(always)]
fn fragment_kind(offset: u16, more: u16) -> Fragment {
    match (offset, more) {
        (0, 0) => Fragment::Whole,
        (0, _) => Fragment::First,
        _ => Fragment::Later,
    }
}

#[inline(always)]
fn error(skb: Skb, packet: &mut Packet) -> Option<()> {
    require(
        packet.ip.protocol == if packet.is_v6 { ICMPV6 } else { ICMP }
            && packet.ip.fragment == Fragment::Whole,
    )?;
    packet.quoted.start = packet.ip.payload + len::<Icmp>();
    let Icmp { kind, code, .. } = skb.load(packet.ip.payload)?;
    packet.unreachable = match (packet.is_v6, kind, code) {
        (false, 3, 3) | (true, 1, 4) => Unreachable::Port,
        (false, 3, 4) => Unreachable::Nothing,
        (false, 3, _) | (true, 1, _) | (false, 11, 0) | (true, 3, 0) => Unreachable::Host,
        _ => Unreachable::Nothing,
    };
    packet.content = match (packet.is_v6, kind) {
        (false, 3 | 11 | 12) | (true, 1..=4) => Content::Error,
        (false, 5) => Content::Redirect,
        (true, 137) => {
            packet.quoted.start = redirected_header(skb, packet.quoted.start)?;
            Content::Redirect
        }
        _ => return None,
    };
    require(ip(skb, packet.is_v6, &mut packet.quoted))?;
    require(has_quoted_tuple(skb, packet))
}

#[inline(never)]
fn has_quoted_tuple(skb: Skb, packet: &mut Packet) -> bool {
    quoted_tuple(skb, packet).is_some()
}

#[inline(always)]
fn quoted_tuple(skb: Skb, packet: &mut Packet) -> Option<()> {
    let Ip { source, destination, payload, protocol, fragment, .. } = packet.quoted;
    require(Protocol::from_code(protocol.into()).is_some() && fragment != Fragment::Later)?;
    require(payload + 4 <= packet.ip.end && source == packet.ip.destination)?;
    packet.tuple = tuple(source, destination, skb.load(payload)?, protocol)?.reversed();
    Some(())
}

/// An IPv6 redirect has two addresses, perhaps a link address, and then the packet in an option.
#[inline(always)]
fn redirected_header(skb: Skb, body: u32) -> Option<u32> {
    const REDIRECTED_HEADER: u8 = 4;
    let first = body + 2 * len::<Address>();
    let [kind, words]: [u8; 2] = skb.load(first)?;
    Some(first + 8 + if kind == REDIRECTED_HEADER { 0 } else { u32::from(words) * 8 })
}

#[inline(always)]
fn tuple(source: Address, destination: Address, ports: u32, protocol: u8) -> Option<Tuple> {
    let ports: [u16; 2] = transmute!(ports);
    let [source_port, destination_port] = [u16::from_be(ports[0]), u16::from_be(ports[1])];
    // A UDP sender that wants no reply may have port 0. A destination may not.
    require(destination_port != 0)?;
    Some(Tuple {
        source,
        destination,
        source_port,
        destination_port,
        protocol: protocol.into(),
        direction: 0,
    })
}

#[inline(always)]
fn require(condition: bool) -> Option<()> {
    condition.then_some(())
}
