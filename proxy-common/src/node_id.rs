//! Where a backend is, for direct server return.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The node that a backend is on. It means nothing to other nodes.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, FromBytes, Immutable, IntoBytes,
)]
#[repr(transparent)]
pub struct NodeId(pub u32);

impl NodeId {
    /// In every run but those of a frontend with direct server return.
    pub const UNSAID: Self = Self(0);
    pub const HERE: Self = Self(1);
    pub const NOWHERE: Self = Self(2);

    /// For another node, from a hash of its name.
    pub fn other(hash: u32) -> Self {
        Self(hash.max(Self::NOWHERE.0 + 1))
    }
}
