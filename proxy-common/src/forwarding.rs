//! How outside clients' packets get to a backend on another node.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{address::Address, node_id::NodeId};

/// Each bypasses more of the node than the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Forwarding {
    #[default]
    Stack,
    Direct,
    /// Direct server return.
    Dsr,
}

impl Forwarding {
    pub const ALL: [Self; 3] = [Self::Stack, Self::Direct, Self::Dsr];
    /// Wrapped packets are UDP for this port of a node's address.
    pub const DSR_PORT: u16 = 7483;

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Stack => "stack",
            Self::Direct => "direct",
            Self::Dsr => "dsr",
        }
    }
}

/// The key of `dsr_nodes`, which has the address of this node and of each other that unwraps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct NodeKey {
    pub node: NodeId,
    pub is_v4: u32,
}

impl NodeKey {
    /// A packet is wrapped in its own family, since Linux 5.10 cannot unwrap it into another.
    #[inline(always)]
    pub fn new(node: NodeId, like: &Address) -> Self {
        Self { node, is_v4: like.is_v4().into() }
    }
}

/// The key of `dsr_trials`. Each address is judged apart, since a network may let a node send from
/// some and not others, and so that one Service's NetworkPolicy cannot suspend another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct TrialKey {
    pub node: Address,
    /// [`Address::ANY_V6`] for what holds of the whole node.
    pub frontend: Address,
}

impl TrialKey {
    pub fn is_whole_node(&self) -> bool {
        self.frontend == Address::ANY_V6
    }
}

/// What has been seen of direct server return. Times are seconds of `CLOCK_MONOTONIC`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct DsrTrials {
    /// The handshakes in a row that failed wrapped, and then succeeded with the same backend unwrapped.
    pub strikes: u32,
    /// When the last strike or the last trial since was.
    pub tried: u32,
    /// A hash of the last strike's client.
    pub client: u32,
    /// 1 once the strikes are not all one client's, which a NetworkPolicy may deny.
    pub is_general: u32,
    /// Of a whole node: 1 once a client has heard it.
    pub is_heard: u32,
    /// Of a whole node: when a datagram was last wrapped for it, or 0.
    pub datagram: u32,
}

impl DsrTrials {
    /// Fewer may be chance losses.
    const MOST_STRIKES: u32 = 3;
    /// While it is suspended, one connection in this many seconds tries it again.
    pub const INTERVAL: u32 = 30;

    /// For a node that the network says wrapped packets cannot reach.
    #[inline(always)]
    pub fn refute(&mut self, now: u32) {
        (self.strikes, self.tried, self.is_general) = (Self::MOST_STRIKES, now, 1);
    }

    /// A handshake counts only if it `began` after the last one had failed. Otherwise a backend that
    /// drops SYNs for a moment would bring many strikes at once.
    #[inline(always)]
    pub fn strike(&mut self, client: u32, began: u32, now: u32) {
        self.is_general |= u32::from(self.strikes != 0 && self.client != client);
        if began >= self.tried {
            (self.strikes, self.client, self.tried) = (self.strikes.saturating_add(1), client, now);
        }
    }

    #[inline(always)]
    pub fn hear(&mut self) {
        // Most handshakes then write nothing that CPUs share.
        if self.is_heard == 0 || self.strikes != 0 {
            (self.is_heard, self.strikes, self.is_general) = (1, 0, 0);
        }
    }

    #[inline(always)]
    pub fn is_failing(&self) -> bool {
        self.strikes >= Self::MOST_STRIKES
    }

    #[inline(always)]
    pub fn is_suspended(&self) -> bool {
        self.is_failing() && self.is_general != 0
    }
}
