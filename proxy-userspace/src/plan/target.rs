//! Where a frontend leads, as the agent holds it.

use std::{
    hash::{Hash, Hasher},
    ops::Deref,
    sync::Arc,
};

use ipnet::IpNet;
use proxy_common::{Backend, Policy, Run, Set};
use zerocopy::IntoBytes as _;

/// A set of backends, in the order that the programs search. Cheap to clone.
#[derive(Clone, Debug, Default, Eq)]
pub struct Backends(Arc<[Backend]>);

impl PartialEq for Backends {
    /// Most comparisons are of two clones, and `Arc` would still read both slices.
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || self.0.as_bytes() == other.0.as_bytes()
    }
}

impl Backends {
    /// Address ranges in the form of [`Set::sources`].
    pub fn of_ranges(ranges: &[IpNet]) -> Self {
        // Merged first, because the search needs them disjoint.
        let bounds = |range: IpNet| {
            [Backend::new(range.network().into(), 0), Backend::new(range.broadcast().into(), 1)]
        };
        IpNet::aggregate(&ranges.to_vec()).into_iter().flat_map(bounds).collect()
    }

    /// `other` if it is equal, so that one copy is kept.
    pub(super) fn or_twin(self, other: &Self) -> Self {
        if self == *other { other.clone() } else { self }
    }
}

impl FromIterator<Backend> for Backends {
    fn from_iter<I: IntoIterator<Item = Backend>>(backends: I) -> Self {
        let mut backends = Vec::from_iter(backends);
        backends.sort_unstable();
        backends.dedup();
        Self(backends.into())
    }
}

impl Deref for Backends {
    type Target = [Backend];

    fn deref(&self) -> &[Backend] {
        &self.0
    }
}

impl Hash for Backends {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write(self.0.as_bytes());
    }
}

/// Where a frontend leads: a [`Set`] with its runs written out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    pub sources: Backends,
    pub eligible: Backends,
    pub outside: Backends,
    pub serving: Backends,
    pub policy: Policy,
    pub service_port: u64,
    /// While backends are ejected, the same with all of them.
    pub fallback: Option<Arc<Target>>,
}

impl Target {
    /// As it is once its ejections have lapsed.
    pub fn unejected(self) -> Self {
        self.fallback.as_deref().cloned().unwrap_or(self)
    }

    /// In the order of [`Set::runs`].
    pub fn runs(&self) -> [&Backends; 4] {
        [&self.sources, &self.eligible, &self.outside, &self.serving]
    }

    pub fn stored_at(&self, [sources, eligible, outside, serving]: [Run; 4]) -> Set {
        Set {
            sources,
            eligible,
            outside,
            serving,
            policy: self.policy,
            service_port: self.service_port,
        }
    }

    pub fn read(set: &Set, backends: impl Fn(Run) -> Option<Backends>) -> Option<Self> {
        let [sources, eligible, outside, serving] = set.runs().map(backends);
        Some(Self {
            sources: sources?,
            eligible: eligible?,
            outside: outside?,
            serving: serving?,
            policy: set.policy,
            service_port: set.service_port,
            fallback: None,
        })
    }
}
