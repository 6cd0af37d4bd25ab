//! What this node's clients have seen of each backend, for outlier detection. Times are nanoseconds
//! of `CLOCK_MONOTONIC`.
//!
//! CPUs update an entry with no lock. A race can lose a client's bit or a strike, which only puts
//! a verdict off.

use core::{fmt, net::SocketAddr};

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::{
    address::Address,
    tables::{Backend, Frontend, Protocol},
};

/// In the order of caution, so that the greater of the node's and a Service's applies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum OutlierDetection {
    #[default]
    Eject,
    Report,
    Off,
}

impl OutlierDetection {
    pub const ALL: [Self; 3] = [Self::Eject, Self::Report, Self::Off];

    pub fn as_str(self) -> &'static str {
        ["eject", "report", "off"][self as usize]
    }
}

/// The key of `backend_stats`, and an element of the ring buffer `suspects`.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct BackendKey {
    pub address: Address,
    pub port: u16,
    pub protocol: u16,
    _pad: u32,
}

impl BackendKey {
    #[inline(always)]
    pub fn new(backend: &Backend, protocol: Protocol) -> Self {
        Self { address: backend.address, port: backend.port, protocol: protocol as u16, _pad: 0 }
    }

    /// For one of `frontend`'s backends.
    #[inline(always)]
    pub fn behind(frontend: &Frontend, backend: &Backend) -> Self {
        Self { address: backend.address, port: backend.port, protocol: frontend.protocol, _pad: 0 }
    }

    #[inline(always)]
    pub fn protocol(&self) -> Protocol {
        Protocol::from_code(self.protocol).unwrap_or(Protocol::Tcp)
    }

    pub fn socket_addr(&self) -> SocketAddr {
        SocketAddr::new(self.address.ip(), self.port)
    }
}

impl fmt::Display for BackendKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.socket_addr(), self.protocol().as_str())
    }
}

impl fmt::Debug for BackendKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A step of a TCP handshake, or of a UDP exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Attempt {
    Tried,
    /// A connection was established, or a datagram came back.
    Answered,
    Refused,
    Unreachable,
    /// The client sent its SYN again, or gave up.
    TimedOut,
}

impl Attempt {
    pub const ALL: [Self; 5] =
        [Self::Tried, Self::Answered, Self::Refused, Self::Unreachable, Self::TimedOut];

    /// The node's total is at this index of `counters`, after each [`Counter`](crate::Counter).
    #[inline(always)]
    pub fn counter(self, protocol: Protocol) -> u32 {
        self as u32 + if protocol == Protocol::Udp { 40 } else { 32 }
    }

    pub fn as_str(self) -> &'static str {
        ["tried", "established", "refused", "unreachable", "timed_out"][self as usize]
    }
}

/// A set of clients, as a Bloom filter with one hash function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(transparent)]
pub struct Clients(pub u64);

impl Clients {
    pub const NONE: Self = Self(0);
    /// Whoever a backend takes for this node: the node itself, and the clients that it masquerades.
    pub const NODE: Self = Self(1 << 63);

    /// Neighbouring addresses, as a node's pods have, get different bits.
    #[inline(always)]
    pub fn at(address: &Address) -> Self {
        let [.., last]: [u32; 4] = transmute!(*address);
        Self(1 << (u32::from_be(last) % 63))
    }

    #[inline(always)]
    pub fn with(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline(always)]
    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    #[inline(always)]
    pub fn among(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn is_one(self) -> bool {
        self.0.is_power_of_two()
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct BackendStats {
    /// One for each [`Attempt`].
    pub counts: [u64; Attempt::ALL.len()],
    pub tried_ns: u64,
    pub answered_ns: u64,
    /// When the first of `strikes` was sent.
    pub waiting_since_ns: u64,
    /// When the agent was last told of it.
    pub reported_ns: u64,
    /// The clients whose last attempt has had no answer.
    pub waiting: Clients,
    /// Those that it has answered in the last two periods in which it was used.
    pub served: [Clients; 2],
    /// Those that it answered in the second of `answered_ns`, and in the one before.
    pub recent: [Clients; 2],
    /// The SYNs or datagrams that have been sent to it since its last answer.
    pub strikes: u32,
    /// For UDP, a Bloom filter of the source ports of those.
    pub ports: u32,
    /// [`Attempt::Refused`] or [`Attempt::Unreachable`] if one of them has failed so, and otherwise 0.
    pub failure: u32,
    /// 1 if it is a DNS server, which answers every datagram.
    pub is_dns: u32,
}

impl BackendStats {
    /// How many backends can be observed at once.
    pub const CAPACITY: usize = 32_768;
    pub const DNS_PORT: u16 = 53;
    const STRIKES: u32 = 3;
    /// Longer than a round trip, so that a burst of new connections is not taken for silence.
    const SILENCE_NS: u64 = 500_000_000;
    /// A period is some 34 s.
    const PERIOD_BITS: u32 = 35;
    const SECOND_BITS: u32 = 30;

    #[inline(always)]
    pub fn count(&self, attempt: Attempt) -> u64 {
        self.counts[attempt as usize]
    }

    pub fn failure(&self) -> Option<Attempt> {
        Attempt::ALL.get(self.failure as usize).copied().filter(|&it| it != Attempt::Tried)
    }

    pub fn served(&self) -> Clients {
        self.served[0].with(self.served[1])
    }

    /// The clients that it has answered in the last second or two.
    pub fn active(&self, now_ns: u64) -> Clients {
        match self.seconds_since_answer(now_ns) {
            0 => self.recent[0].with(self.recent[1]),
            1 => self.recent[0],
            _ => Clients::NONE,
        }
    }

    #[inline(always)]
    fn seconds_since_answer(&self, now_ns: u64) -> u64 {
        (now_ns >> Self::SECOND_BITS).saturating_sub(self.answered_ns >> Self::SECOND_BITS)
    }

    /// A SYN or a datagram is on its way.
    #[inline(always)]
    pub fn strike(&mut self, now_ns: u64) {
        if self.strikes == 0 {
            self.waiting_since_ns = now_ns;
        }
        self.strikes = self.strikes.saturating_add(1);
    }

    /// A SYN is sent again. Another client's answer may have cleared its sender from `waiting`, and
    /// strikes with nobody waiting count as every client's.
    #[inline(always)]
    pub fn strike_again(&mut self, client: Clients, now_ns: u64) {
        if self.waiting.is_empty() {
            self.waiting = client;
        }
        self.strike(now_ns);
    }

    #[inline(always)]
    pub fn answer(&mut self, client: Clients, now_ns: u64) {
        // A client that waits in vain while another is answered is denied by a policy.
        if self.has_long_strikes(now_ns) {
            self.served =
                [self.served[0].without(self.waiting), self.served[1].without(self.waiting)];
        }
        if (now_ns ^ self.answered_ns) >> Self::PERIOD_BITS != 0 {
            self.waiting = self.waiting.among(self.served[0]);
            self.served = [Clients::NONE, self.served[0]];
        }
        match self.seconds_since_answer(now_ns) {
            0 => {}
            1 => self.recent = [Clients::NONE, self.recent[0]],
            _ => self.recent = [Clients::NONE; 2],
        }
        (self.served[0], self.recent[0]) =
            (self.served[0].with(client), self.recent[0].with(client));
        self.waiting = self.waiting.without(client);
        self.answered_ns = now_ns;
        self.clear_strikes();
    }

    #[inline(always)]
    pub fn clear_strikes(&mut self) {
        (self.strikes, self.ports, self.failure) = (0, 0, 0);
    }

    #[inline(always)]
    fn has_long_strikes(&self, now_ns: u64) -> bool {
        self.strikes >= Self::STRIKES
            && (self.failure != 0 || now_ns > self.waiting_since_ns.wrapping_add(Self::SILENCE_NS))
    }

    /// Whether it has stopped answering, as far as its own entry shows.
    #[inline(always)]
    pub fn is_suspect(&self, protocol: Protocol, now_ns: u64) -> bool {
        self.has_long_strikes(now_ns)
            && (protocol == Protocol::Tcp || self.is_dns != 0 || self.owes_answers())
    }

    /// Whether a UDP server's silence means anything: it used to answer at least every other
    /// datagram, and now ignores three sockets. One that only greets each sender does not count.
    #[inline(always)]
    pub fn owes_answers(&self) -> bool {
        let asked = self.count(Attempt::Tried).saturating_sub(self.strikes.into());
        let without_lowest = |bits: u32| bits & bits.wrapping_sub(1);
        // A greeting may come before its sender's second datagram, so one answer shows nothing.
        self.count(Attempt::Answered) > (asked / 2).max(1)
            && without_lowest(without_lowest(self.ports)) != 0
    }
}

/// A bit of the array `port_filter`, which spares most datagrams a lookup in `backend_stats`.
#[derive(Clone, Copy)]
pub struct PortBit(u32);

impl PortBit {
    pub const WORDS: usize = 2 * (1 << u16::BITS) / u64::BITS as usize;

    /// Set for good by the programs, once a UDP backend with this port has been used.
    #[inline(always)]
    pub fn of_backend(port: u16) -> Self {
        Self(port.into())
    }

    /// Set by the agent while it probes from this port, which must not pass for a client's traffic.
    #[inline(always)]
    pub fn of_probe(port: u16) -> Self {
        Self(1 << u16::BITS | u32::from(port))
    }

    #[inline(always)]
    pub fn word(self) -> u32 {
        self.0 / u64::BITS
    }

    #[inline(always)]
    pub fn mask(self) -> u64 {
        1 << (self.0 % u64::BITS)
    }
}
