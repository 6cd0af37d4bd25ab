//! Headers as they are on the wire, and the arithmetic of their checksums.

use proxy_common::{Address, Segment, Tuple};
use zerocopy::{FromBytes, IntoBytes, transmute};

pub const ETHERNET_LEN: u32 = 14;
pub const ETHER_IPV4: u16 = 0x0800;
pub const ETHER_IPV6: u16 = 0x86dd;

pub const ICMP: u8 = 1;
pub const TCP: u8 = proxy_common::Protocol::Tcp as u8;
pub const UDP: u8 = proxy_common::Protocol::Udp as u8;
pub const SCTP: u8 = proxy_common::Protocol::Sctp as u8;
pub const ICMPV6: u8 = 58;

pub const FIN: u8 = Segment::FIN;
pub const SYN: u8 = Segment::SYN;
pub const RST: u8 = Segment::RST;
pub const ACK: u8 = Segment::ACK;

/// Fields of more than a byte are in network order.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Ipv4 {
    pub version_and_words: u8,
    pub service: u8,
    pub length: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: u32,
    pub destination: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Ipv6 {
    pub version_and_flow: u32,
    pub payload_length: u16,
    pub next: u8,
    pub hops: u8,
    pub source: Address,
    pub destination: Address,
}

/// The first eight bytes of any IPv6 extension header.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Extension {
    pub next: u8,
    pub extra_words: u8,
    /// A fragment's offset and flags, or a routing header's type and segments left.
    pub detail: u16,
    pub fragment_id: u32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Tcp {
    pub ports: u32,
    pub sequence: u32,
    pub acknowledged: u32,
    pub words: u8,
    pub flags: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent: u16,
}

impl Tcp {
    #[inline(always)]
    pub fn header_len(&self) -> u32 {
        u32::from(self.words >> 4) * 4
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Udp {
    pub ports: u32,
    pub length: u16,
    pub checksum: u16,
}

/// The common header, and that of the first chunk.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Sctp {
    pub ports: u32,
    pub tag: u32,
    /// Little-endian.
    pub checksum: u32,
    pub chunk: ChunkHeader,
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct ChunkHeader {
    pub kind: u8,
    pub flags: u8,
    pub length: u16,
}

#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Icmp {
    pub kind: u8,
    pub code: u8,
    pub checksum: u16,
    pub rest: u32,
}

#[inline(always)]
pub const fn len<T>() -> u32 {
    size_of::<T>() as u32
}

#[inline(always)]
pub fn mapped(address: u32) -> Address {
    transmute!([0, 0, 0xffff_u32.to_be(), address])
}

#[inline(always)]
pub fn unmapped(address: &Address) -> u32 {
    let words: [u32; 4] = transmute!(*address);
    words[3]
}

/// The first four bytes of any of our transports' headers.
#[inline(always)]
pub fn ports(tuple: &Tuple) -> u32 {
    transmute!([tuple.source_port.to_be(), tuple.destination_port.to_be()])
}

/// A ones' complement sum.
#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    #[inline(always)]
    pub fn of<const N: usize>(words: [u32; N]) -> Self {
        Self(words.into_iter().map(u64::from).sum())
    }

    /// What replacing `old` by `new` adds.
    #[inline(always)]
    pub fn change<const N: usize>(old: [u32; N], new: [u32; N]) -> Self {
        Self::of(old.map(|word| !word)).plus(Self::of(new))
    }

    /// The IPv4-mapped prefix cancels out, so this serves both families.
    #[inline(always)]
    pub fn address_change(old: &Address, new: &Address) -> Self {
        Self::change::<4>(transmute!(*old), transmute!(*new))
    }

    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        Self(self.0 + other.0)
    }

    #[inline(always)]
    pub fn folded(self) -> u32 {
        let once = (self.0 >> 32) + (self.0 & 0xffff_ffff);
        ((once >> 32) + once) as u32
    }

    /// The value for a checksum field.
    #[inline(always)]
    pub fn checksum(self) -> u16 {
        let sum = self.folded();
        let once = (sum >> 16) + (sum & 0xffff);
        !((once >> 16) + once) as u16
    }
}
