//! Packets built from scratch, checksums included, to compare with what the programs make of them.

use std::net::{IpAddr, SocketAddr};

use proxy_common::Tuple;

pub const ETHERNET: usize = 14;
pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;
pub const TCP: u8 = 6;
pub const UDP: u8 = 17;
pub const SCTP: u8 = 132;
/// Of node-a's eth0.
pub const MAC: [u8; 6] = [2, 0, 0, 0, 0, 11];

#[derive(Clone, Debug)]
pub struct Packet {
    pub from: SocketAddr,
    pub to: SocketAddr,
    pub protocol: u8,
    pub flags: u8,
    pub numbers: Numbers,
    /// IPv4 options or IPv6 extension headers, in eights of bytes.
    pub extras: usize,
    pub payload: Vec<u8>,
}

/// The rest of a TCP header.
#[derive(Clone, Copy, Debug)]
pub struct Numbers {
    pub sequence: u32,
    pub acknowledged: u32,
    pub window: u16,
    /// The option, which only a SYN has.
    pub scale: Option<u8>,
}

impl Packet {
    /// It has sequence number 7 and acknowledges 8, so any three make a handshake.
    pub fn tcp(from: SocketAddr, to: SocketAddr, flags: u8) -> Self {
        let numbers = Numbers { sequence: 7, acknowledged: 8, window: 256, scale: None };
        Self { from, to, protocol: TCP, flags, numbers, extras: 0, payload: Vec::new() }
    }

    pub fn udp(from: SocketAddr, to: SocketAddr) -> Self {
        Self { protocol: UDP, ..Self::tcp(from, to, 0) }
    }

    /// One chunk of this `kind`, whose flags are in the window.
    pub fn sctp(from: SocketAddr, to: SocketAddr, tag: u32, kind: u8, value: &[u8]) -> Self {
        let numbers = Numbers { sequence: tag, acknowledged: 0, window: 0, scale: None };
        Self { protocol: SCTP, numbers, payload: value.into(), ..Self::tcp(from, to, kind) }
    }

    pub fn between(&self, from: SocketAddr, to: SocketAddr) -> Self {
        Self { from, to, ..self.clone() }
    }

    fn transport(&self) -> Vec<u8> {
        let mut bytes = [self.from.port().to_be_bytes(), self.to.port().to_be_bytes()].concat();
        if self.protocol == SCTP {
            let length = (4 + self.payload.len() as u16).to_be_bytes();
            bytes.extend([self.numbers.sequence.to_be_bytes(), [0; 4]].concat());
            bytes.extend(
                [&[self.flags, self.numbers.window as u8][..], &length, &self.payload].concat(),
            );
            bytes.resize(bytes.len().next_multiple_of(4), 0);
            let crc = crc32c(&bytes);
            bytes[8..12].copy_from_slice(&crc.to_le_bytes());
            return bytes;
        }
        if self.protocol == TCP {
            let Numbers { sequence, acknowledged, window, scale } = self.numbers;
            // The largest segment, padding, and the scale.
            let options = scale.map_or(Vec::new(), |scale| vec![2, 4, 5, 180, 1, 3, 3, scale]);
            bytes.extend([sequence.to_be_bytes(), acknowledged.to_be_bytes()].concat());
            bytes.extend(
                [[(5 + options.len() as u8 / 4) << 4, self.flags], window.to_be_bytes()].concat(),
            );
            bytes.extend([0; 4].into_iter().chain(options));
        } else {
            bytes.extend([(8 + self.payload.len() as u16).to_be_bytes(), [0, 0]].concat());
        }
        bytes.extend(&self.payload);
        let sum = transport_sum(self.from.ip(), self.to.ip(), self.protocol, &bytes);
        let (at, sum) =
            if self.protocol == TCP { (16, sum) } else { (6, if sum == 0 { 0xffff } else { sum }) };
        bytes[at..at + 2].copy_from_slice(&sum.to_be_bytes());
        bytes
    }

    /// As conntrack and the flow table know it.
    pub fn tuple(&self) -> Tuple {
        Tuple {
            source: self.from.ip().into(),
            destination: self.to.ip().into(),
            source_port: self.from.port(),
            destination_port: self.to.port(),
            protocol: self.protocol.into(),
            direction: 0,
        }
    }

    pub fn frame(&self) -> Vec<u8> {
        frame(self.from.ip(), self.to.ip(), self.protocol, self.extras, None, &self.transport())
    }

    /// Cut after every `size` bytes, which is a multiple of 8.
    pub fn fragments(&self, id: u16, size: usize) -> Vec<Vec<u8>> {
        let whole = self.transport();
        let part = |(number, part): (usize, &[u8])| {
            let fragment = Fragment {
                id,
                offset: (number * size) as u16,
                more: (number + 1) * size < whole.len(),
            };
            frame(self.from.ip(), self.to.ip(), self.protocol, self.extras, Some(fragment), part)
        };
        whole.chunks(size).enumerate().map(part).collect()
    }

    /// "Packet too big", from `router`. It quotes no transport checksum, which nobody checks.
    pub fn too_big(&self, router: IpAddr) -> Vec<u8> {
        let (protocol, kind) = if router.is_ipv4() { (1, [3, 4]) } else { (58, [2, 0]) };
        let whole = self.frame();
        let quoted = &whole[ETHERNET..whole.len() - self.transport().len() + 6];
        let mut icmp = [&kind[..], &[0, 0, 0, 0, 5, 0], quoted].concat();
        let sum = if router.is_ipv4() {
            checksum(&icmp)
        } else {
            transport_sum(router, self.from.ip(), protocol, &icmp)
        };
        icmp[2..4].copy_from_slice(&sum.to_be_bytes());
        frame(router, self.from.ip(), protocol, 0, None, &icmp)
    }
}

#[derive(Clone, Copy)]
struct Fragment {
    id: u16,
    offset: u16,
    more: bool,
}

pub fn crc32c(bytes: &[u8]) -> u32 {
    let step = |crc: u32, _| crc >> 1 ^ if crc & 1 == 0 { 0 } else { 0x82f6_3b78 };
    !bytes.iter().fold(u32::MAX, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), step))
}

fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}

pub fn checksum(bytes: &[u8]) -> u16 {
    let mut sum: u32 =
        bytes.chunks(2).map(|it| u32::from(it[0]) << 8 | u32::from(*it.get(1).unwrap_or(&0))).sum();
    while sum > 0xffff {
        sum = (sum >> 16) + (sum & 0xffff);
    }
    !(sum as u16)
}

pub fn transport_sum(from: IpAddr, to: IpAddr, protocol: u8, bytes: &[u8]) -> u16 {
    checksum(
        &[
            &octets(from)[..],
            &octets(to),
            &[0, protocol],
            &(bytes.len() as u16).to_be_bytes(),
            bytes,
        ]
        .concat(),
    )
}

fn frame(
    from: IpAddr,
    to: IpAddr,
    protocol: u8,
    extras: usize,
    fragment: Option<Fragment>,
    payload: &[u8],
) -> Vec<u8> {
    let addresses = [octets(from), octets(to)].concat();
    let Fragment { id, offset, more } =
        fragment.unwrap_or(Fragment { id: 0, offset: 0, more: false });
    if from.is_ipv4() {
        let length = 20 + 8 * extras;
        let words = [
            0x4000 | (length as u16 / 4) << 8,
            (length + payload.len()) as u16,
            id,
            u16::from(more) << 13 | (offset / 8),
            64 << 8 | u16::from(protocol),
            0,
        ];
        let mut header =
            [words.map(u16::to_be_bytes).concat(), addresses, vec![1; 8 * extras]].concat();
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        return [&MAC[..], &MAC, &[8, 0], &header, payload].concat();
    }
    let (mut next, mut rest) = (protocol, payload.to_vec());
    if fragment.is_some() {
        rest.splice(
            ..0,
            [[next, 0], (offset | u16::from(more)).to_be_bytes(), [0, 0], id.to_be_bytes()]
                .concat(),
        );
        next = 44;
    }
    for number in (0..extras).rev() {
        rest.splice(..0, [next, 0, 0, 0, 0, 0, 0, 0]);
        next = [0, 60, 43][number.min(2)];
    }
    [
        &MAC[..],
        &MAC,
        &[0x86, 0xdd, 0x60, 0, 0, 0],
        &(rest.len() as u16).to_be_bytes(),
        &[next, 64],
        &addresses,
        &rest,
    ]
    .concat()
}

/// What a receiver would make of a frame.
pub struct Seen<'a> {
    pub from: IpAddr,
    pub to: IpAddr,
    pub protocol: u8,
    pub transport: &'a [u8],
}

impl<'a> Seen<'a> {
    pub fn of(frame: &'a [u8]) -> Option<Self> {
        let ip = frame.get(ETHERNET..)?;
        if frame[12] == 8 {
            let address =
                |at: usize| Some(IpAddr::from(<[u8; 4]>::try_from(ip.get(at..at + 4)?).ok()?));
            return Some(Self {
                from: address(12)?,
                to: address(16)?,
                protocol: ip[9],
                transport: ip.get(usize::from(ip[0] & 15) * 4..)?,
            });
        }
        let address =
            |at: usize| Some(IpAddr::from(<[u8; 16]>::try_from(ip.get(at..at + 16)?).ok()?));
        let (mut protocol, mut transport) = (*ip.get(6)?, ip.get(40..)?);
        while [0, 43, 44, 60].contains(&protocol) {
            let length = if protocol == 44 { 8 } else { 8 + 8 * usize::from(*transport.get(1)?) };
            (protocol, transport) = (*transport.first()?, transport.get(length..)?);
        }
        Some(Self { from: address(8)?, to: address(24)?, protocol, transport })
    }

    /// Its source and destination, with their ports.
    pub fn ends(&self) -> Option<(SocketAddr, SocketAddr)> {
        let port =
            |at: usize| Some(u16::from_be_bytes(self.transport.get(at..at + 2)?.try_into().ok()?));
        Some(((self.from, port(0)?).into(), (self.to, port(2)?).into()))
    }
}
