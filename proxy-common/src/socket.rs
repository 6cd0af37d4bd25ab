//! The socket path's reverse NAT state: what each socket dialled, and where it really went.
//!
//! It is carried from one datapath to the next, so it names addresses and never table indexes.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    address::Address,
    tables::{Backend, Frontend},
};

/// What a connected socket dialled, and where it really went. Kept in a [`PeerSlot`], or else in the
/// socket's own storage.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Peer {
    pub frontend: Frontend,
    pub backend: Backend,
}

/// An element of `peer_cache`, a direct-mapped cache of TCP sockets' peers, indexed by socket cookie.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PeerSlot {
    /// Of the last socket that owned the slot. The kernel never reuses a cookie.
    pub cookie: u64,
    /// A try-lock: how many sockets own the slot or are trying to. 0 when it is free.
    pub claims: u32,
    pub _pad: u32,
    pub peer: Peer,
}

impl PeerSlot {
    pub const COUNT: usize = 16_384;
}

/// A connected UDP socket that was translated, kept under its cookie because storage cannot be listed.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct ConnectedUdp {
    pub peer: Peer,
    /// Who connected it, in the machine's PID namespace. It is where the agent looks first.
    pub process: u64,
}

impl ConnectedUdp {
    pub const CAPACITY: usize = 131_072;
}

/// The frontends that an unconnected UDP socket has sent to. Kept in the socket's own storage.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Routes {
    /// Counts sends, to order the routes by use.
    pub clock: u64,
    /// The last search's results: the index that a route for the address has or would take, and that
    /// of the latest route with it as backend. They are in memory so that the verifier does not track them.
    pub place: u32,
    pub leading: u32,
    pub routes: [Route; Routes::CAPACITY],
}

impl Routes {
    /// One more frontend takes the place of the one used longest ago.
    pub const CAPACITY: usize = 64;
}

#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Route {
    pub frontend_address: Address,
    pub backend_address: Address,
    pub frontend_port: u16,
    pub backend_port: u16,
    /// 1 once the socket has sent to the backend directly, so that replies keep their source.
    pub superseded: u32,
    /// The socket's clock at the last send.
    pub sent: u64,
}

/// The one element of the `host` array. Before Linux 5.14 only a hook can learn a namespace's cookie.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Host {
    /// The agent's socket that will dial the canary next. Any pod could dial it too.
    pub socket_cookie: u64,
    /// That socket's network namespace.
    pub netns_cookie: u64,
    /// The agent, in the machine's PID namespace.
    pub process: u64,
}
