//! The Service tables: written by the agent, read by the programs, and rebuilt at every start.

use core::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::address::{Address, SocketAddress};

/// The version of the structs in this file. The first two fields of [`State`] never move.
pub const LAYOUT_VERSION: u64 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(u8)]
pub enum Protocol {
    Tcp = 6,
    Udp = 17,
    Sctp = 132,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Sctp];

    /// From its number in an IP header, as the maps have it.
    #[inline(always)]
    pub fn from_code(code: u16) -> Option<Self> {
        let is = |protocol: Self| code == protocol as u16;
        if is(Self::Tcp) {
            Some(Self::Tcp)
        } else if is(Self::Udp) {
            Some(Self::Udp)
        } else {
            is(Self::Sctp).then_some(Self::Sctp)
        }
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|protocol| protocol.as_str() == name)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
            Self::Sctp => "SCTP",
        }
    }
}

/// What clients dial. The key of the `frontends` hash, whose value is an index into `sets`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Frontend {
    pub address: Address,
    pub port: u16,
    pub protocol: u16,
    /// 1 for a NodePort, whose `address` only tells the family. 2 more for a [fallback](Self::fallback).
    pub node_port: u32,
}

impl Frontend {
    /// What the agent dials to test its hooks. No datagram can be sent to port 0, so this takes
    /// nothing from applications.
    pub const CANARY: Self =
        Self::new(Address::v4(Ipv4Addr::new(127, 83, 76, 66)), 0, Protocol::Udp);

    const FALLBACK: u32 = 2;

    #[inline(always)]
    pub const fn new(address: Address, port: u16, protocol: Protocol) -> Self {
        Self { address, port, protocol: protocol as u16, node_port: 0 }
    }

    /// The same port on every node address of this one's family.
    #[inline(always)]
    pub fn as_node_port(&self) -> Self {
        Self {
            address: if self.address.is_v4() { Address::ANY_V4 } else { Address::ANY_V6 },
            node_port: 1,
            ..*self
        }
    }

    /// While backends are ejected from this frontend's set, the key of a set that has them all. The
    /// programs turn to it when the agent stops renewing `ejection_lease`.
    #[inline(always)]
    pub fn fallback(&self) -> Self {
        Self { node_port: self.node_port | Self::FALLBACK, ..*self }
    }

    pub fn is_fallback(&self) -> bool {
        self.node_port & Self::FALLBACK != 0
    }

    #[inline(always)]
    pub const fn is_udp(&self) -> bool {
        self.protocol == Protocol::Udp as u16
    }

    #[inline(always)]
    pub fn is(&self, protocol: Protocol) -> bool {
        self.protocol == protocol as u16
    }

    /// What a client puts in its `sockaddr`.
    #[inline(always)]
    pub const fn dialled(&self) -> SocketAddress {
        SocketAddress::new(self.address, self.port)
    }

    pub fn socket_addr(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.port)
    }
}

impl fmt::Display for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_fallback() {
            f.write_str("the fallback of ")?;
        }
        if self.node_port & !Self::FALLBACK != 0 {
            f.write_str("NodePort ")?;
        }
        match Protocol::from_code(self.protocol) {
            Some(protocol) => write!(f, "{}/{}", self.socket_addr(), protocol.as_str()),
            None => write!(f, "{}/{}", self.socket_addr(), self.protocol),
        }
    }
}

impl fmt::Debug for Frontend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// An address and port that serves. An element of the `backends` array.
pub type Backend = SocketAddress;

/// A sorted stretch of `backends`. Always loaded and stored as one 64-bit word, which is what
/// makes a change of backends atomic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C, align(8))]
pub struct Run {
    pub offset: u32,
    pub count: u32,
}

impl Run {
    /// A binary search of this many steps covers the longest run.
    pub const SEARCH_STEPS: u32 = 22;
    pub const MAX_COUNT: u32 = (1 << Self::SEARCH_STEPS) - 1;
}

/// Where a frontend leads. An element of the `sets` array. Each word makes sense by itself, so a
/// reader may see any mix of old and new words.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Set {
    /// Who may connect, as sorted pairs in `backends`: a range's first address with port 0, and
    /// its last with port 1. Empty means everyone. It comes first, so that it is stored first.
    pub sources: Run,
    /// The backends for new connections from this node and its pods.
    pub eligible: Run,
    /// The same for other clients.
    pub outside: Run,
    /// The backends that UDP may stay with, and that a wrapped packet may name. Empty if there is neither.
    pub serving: Run,
    pub policy: Policy,
    /// A hash of the Service's name, and below it one of the port's name and protocol and the family.
    pub service_port: u64,
}

impl Set {
    pub const PORT_BITS: u32 = 24;

    /// The part of a `service_port` that names the Service.
    #[inline(always)]
    pub fn service(service_port: u64) -> u64 {
        service_port >> Self::PORT_BITS
    }

    pub fn runs(&self) -> [Run; 4] {
        [self.sources, self.eligible, self.outside, self.serving]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C, align(8))]
pub struct Policy {
    /// The ClientIP affinity timeout, or 0 for none.
    pub affinity_seconds: u32,
    /// 1 under a Local policy, where an outside client keeps its address.
    pub local: u16,
    /// 1 if some node has a backend, so that a client who gets none here is dropped, not refused.
    pub served_somewhere: u16,
}

/// The one element of the `state` array. Times are nanoseconds of `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct State {
    pub layout_version: u64,
    /// How many batches of changes have reached the kernel. 0 until the first lists have.
    pub generation: u64,
    pub committed_ns: u64,
    /// When a real `connect()` last followed these tables.
    pub confirmed_ns: u64,
    /// 1 once an audit has failed, which the next agent could not find out for itself.
    pub damaged: u64,
}
