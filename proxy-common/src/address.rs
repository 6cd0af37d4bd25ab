//! Addresses, in one form for both IP families.

use core::{
    cmp::Ordering,
    fmt,
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::node_id::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::V4 => "IPv4",
            Self::V6 => "IPv6",
        }
    }
}

/// An address of either family. IPv4 is held in its IPv4-mapped form, so an IPv4-mapped socket
/// needs no special case.
#[derive(Clone, Copy, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C, align(8))]
pub struct Address {
    pub octets: [u8; 16],
}

impl Address {
    pub const ANY_V4: Self = Self::v4(Ipv4Addr::UNSPECIFIED);
    pub const ANY_V6: Self = Self { octets: [0; 16] };
    pub const LOOPBACK_V4: Self = Self::v4(Ipv4Addr::LOCALHOST);
    pub const LOOPBACK_V6: Self = Self { octets: Ipv6Addr::LOCALHOST.octets() };

    #[inline(always)]
    pub const fn v4(address: Ipv4Addr) -> Self {
        Self { octets: address.to_ipv6_mapped().octets() }
    }

    #[inline(always)]
    pub fn is_v4(&self) -> bool {
        let [high, low] = self.rank();
        high == 0 && low >> 32 == 0xffff
    }

    /// Whether it is in 127.0.0.0/8.
    #[inline(always)]
    pub fn is_loopback_v4(&self) -> bool {
        let [high, low] = self.rank();
        high == 0 && low >> 24 == 0x00ff_ff7f
    }

    pub fn ip(&self) -> IpAddr {
        Ipv6Addr::from(self.octets).to_canonical()
    }

    /// The address as two numbers that order as its bytes do. Programs have no `memcmp`.
    #[inline(always)]
    fn rank(&self) -> [u64; 2] {
        let [high, low] = self.words();
        [u64::from_be(high), u64::from_be(low)]
    }

    #[inline(always)]
    fn words(&self) -> [u64; 2] {
        transmute!(*self)
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(v4) => Self::v4(v4),
            IpAddr::V6(v6) => Self { octets: v6.octets() },
        }
    }
}

impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let (ours, theirs) = (self.words(), other.words());
        (ours[0] ^ theirs[0]) | (ours[1] ^ theirs[1]) == 0
    }
}

impl Hash for Address {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(&self.octets);
    }
}

impl Ord for Address {
    #[inline(always)]
    fn cmp(&self, other: &Self) -> Ordering {
        let (ours, theirs) = (self.rank(), other.rank());
        (ours[0], ours[1]).cmp(&(theirs[0], theirs[1]))
    }
}

impl PartialOrd for Address {
    #[inline(always)]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.ip(), f)
    }
}

/// Both ends are in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct AddressRange {
    pub first: Address,
    pub last: Address,
}

impl AddressRange {
    pub const ALL: Self = Self { first: Address::ANY_V6, last: Address { octets: [0xff; 16] } };
    pub const EMPTY: Self = Self { first: Self::ALL.last, last: Self::ALL.first };

    #[inline(always)]
    pub fn contains(&self, address: &Address) -> bool {
        self.first <= *address && *address <= self.last
    }
}

/// An address and port. Comparisons and hashes ignore its [node](Self::node).
#[derive(Clone, Copy, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SocketAddress {
    pub address: Address,
    pub port: u16,
    _pad16: u16,
    /// [`Self::node`]. People read the field with bpftool, so it keeps its first name.
    _pad32: u32,
}

impl SocketAddress {
    #[inline(always)]
    pub const fn new(address: Address, port: u16) -> Self {
        Self { address, port, _pad16: 0, _pad32: 0 }
    }

    #[inline(always)]
    pub const fn on(self, node: NodeId) -> Self {
        Self { _pad32: node.0, ..self }
    }

    /// Only a backend in a run has one.
    #[inline(always)]
    pub const fn node(&self) -> NodeId {
        NodeId(self._pad32)
    }

    pub fn socket_addr(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.port)
    }
}

impl PartialEq for SocketAddress {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address && self.port == other.port
    }
}

impl Hash for SocketAddress {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.address, self.port).hash(state);
    }
}

/// The order of a run. The agent sorts by it and the programs search by it.
impl Ord for SocketAddress {
    #[inline(always)]
    fn cmp(&self, other: &Self) -> Ordering {
        self.address.cmp(&other.address).then(self.port.cmp(&other.port))
    }
}

impl PartialOrd for SocketAddress {
    #[inline(always)]
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Debug for SocketAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.socket_addr(), f)
    }
}
