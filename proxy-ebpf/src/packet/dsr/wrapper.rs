//! The format of a wrapped packet.

use proxy_common::{Address, Forwarding};
use zerocopy::{FromBytes, IntoBytes};

use crate::packet::{
    parse::{Content, Packet},
    wire::{Ipv4, Ipv6, Udp, len},
};

/// No packet that has been forwarded has this hop limit, so it shows at egress that we made it.
pub const HOPS: u8 = u8::MAX;

/// Nodes of different releases exchange it. Another format needs another `MAGIC`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Wrapper {
    pub magic: [u8; 4],
    /// The backend's, in network order. A later fragment needs none.
    pub port: u16,
    /// Which part of the client's packet follows.
    pub part: u8,
    /// The same in a head and its tail.
    pub id: u8,
    pub backend: Address,
}

impl Wrapper {
    pub const MAGIC: [u8; 4] = *b"slb1";

    pub const WHOLE: u8 = 0;
    pub const HEAD: u8 = 1;
    pub const TAIL: u8 = 2;
}

/// How many bytes wrapping adds.
#[inline(always)]
pub const fn overhead(is_v6: bool) -> u32 {
    len::<Udp>() + len::<Wrapper>() + if is_v6 { len::<Ipv6>() } else { len::<Ipv4>() }
}

#[inline(always)]
pub fn may_be_wrapped(packet: &Packet) -> bool {
    packet.tuple.destination_port == Forwarding::DSR_PORT
        && packet.is_udp()
        && packet.content == Content::Transport
}
