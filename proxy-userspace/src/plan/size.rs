//! How much of the tables a Service takes.

use super::{
    frontends::{self, cluster_ports},
    slice_index::SliceIndex,
};
use crate::cluster::facts::{Service, Slice};

/// An amount of table. An endpoint counts as a backend once for each Service port that it has,
/// ready or not, so a Service's size is known without planning it. A source range counts as two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub backends: usize,
    pub frontends: usize,
}

impl Size {
    pub const LIMIT: Self = Self { frontends: 250_000, backends: 4_000_000 };

    /// For one Service. The largest real ones have some 10,000 endpoints and a few ports.
    pub const SERVICE_LIMIT: Self = Self { frontends: 1 << 17, backends: 1 << 20 };
    /// The bytes that one of each takes, in the agent and in the kernel's old and new tables at a growth.
    pub const BYTES: Self = Self { frontends: 2048, backends: 200 };

    /// The limits that a container with so much memory can keep to.
    pub fn for_memory(bytes: u64) -> Self {
        /// The agent with no Services, at its peak.
        const FIXED: u64 = 56 << 20;
        let half = (bytes.saturating_sub(FIXED).max(4 << 20) / 2) as usize;
        Self { frontends: half / Self::BYTES.frontends, backends: half / Self::BYTES.backends }
    }

    /// The lower of each.
    pub fn least(self, other: Self) -> Self {
        Self {
            frontends: self.frontends.min(other.frontends),
            backends: self.backends.min(other.backends),
        }
    }

    pub(super) fn of(service: &Service, slices: &[&Slice]) -> Self {
        let (index, ranges) = (
            SliceIndex::new(slices),
            service.exposure.as_ref().map_or(0, |it| it.source_ranges.len()),
        );
        let serving =
            cluster_ports(service).flat_map(|(address, port)| index.serving(address, port));
        let endpoints: usize = serving.map(|(place, _)| slices[place].endpoints.len()).sum();
        Self { frontends: frontends::count(service), backends: 2 * ranges + endpoints }
    }
}

const _: () = assert!(Size::LIMIT.backends <= proxy_common::Run::MAX_COUNT as usize);
