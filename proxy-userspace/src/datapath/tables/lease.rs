//! The lease that keeps ejections in force, so that none outlives the agent that would end it.

use std::time::Duration;

use crate::{datapath::bpf::mapped::MappedArray, host::clock};

/// The agent renews it twice a second.
const TERM: Duration = Duration::from_secs(3);

pub struct Lease {
    until_ns: MappedArray<u64>,
    /// How many fallbacks this agent has in the tables.
    fallbacks: usize,
}

impl Lease {
    pub fn new(until_ns: MappedArray<u64>) -> Self {
        Self { until_ns, fallbacks: 0 }
    }

    pub fn add_fallback(&mut self) {
        self.fallbacks += 1;
        self.renew();
    }

    pub fn remove_fallback(&mut self) {
        self.fallbacks = self.fallbacks.saturating_sub(1);
    }

    /// With no fallback left it is cleared, which spares the programs a look at the clock.
    pub fn renew(&mut self) {
        let until_ns = clock::monotonic_ns() + TERM.as_nanos() as u64;
        self.until_ns.store(0, &[if self.fallbacks > 0 { until_ns } else { 0 }]);
    }

    pub fn has_lapsed(&self) -> bool {
        self.until_ns.get(0).is_some_and(|until| until != 0 && until < clock::monotonic_ns())
    }
}
