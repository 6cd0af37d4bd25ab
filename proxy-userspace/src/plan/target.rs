//! Where a frontend leads, as the agent holds it.

use std::{
    hash::{BuildHasher as _, Hash, Hasher, RandomState},
    ops::Deref,
    sync::{Arc, LazyLock},
};

use ipnet::IpNet;
use proxy_common::{Backend, NodeId, Policy, Run, Set};
use siphasher::sip128::SipHasher13;
use zerocopy::IntoBytes as _;

static HASHER: LazyLock<SipHasher13> = LazyLock::new(|| {
    let random = RandomState::new();
    SipHasher13::new_with_keys(random.hash_one(0), random.hash_one(1))
});

/// A set of backends, in the order that the programs search. Any number of frontends may share
/// one, so cloning, comparing and hashing it take the same time at any size.
#[derive(Clone, Debug, Default)]
pub struct Backends(Option<Arc<Digested>>);

#[derive(Debug)]
struct Digested {
    /// With 128 bits and a secret key, no two lists will ever share one.
    digest: u128,
    backends: Box<[Backend]>,
}

impl PartialEq for Backends {
    fn eq(&self, other: &Self) -> bool {
        self.digest() == other.digest()
    }
}

impl Eq for Backends {}

impl Backends {
    /// Address ranges in the form of [`Set::sources`].
    pub fn of_ranges(ranges: &[IpNet]) -> Self {
        // Merged first, because the search needs them disjoint.
        let bounds = |range: IpNet| {
            [Backend::new(range.network().into(), 0), Backend::new(range.broadcast().into(), 1)]
        };
        IpNet::aggregate(&ranges.to_vec()).into_iter().flat_map(bounds).collect()
    }

    fn digest(&self) -> Option<u128> {
        self.0.as_ref().map(|list| list.digest)
    }

    /// As the runs of a frontend with no direct server return have them.
    pub fn without_nodes(&self) -> Self {
        match self.has_nodes() {
            true => self.iter().map(|backend| backend.on(NodeId::UNSAID)).collect(),
            false => self.clone(),
        }
    }

    fn has_nodes(&self) -> bool {
        self.first().is_some_and(|backend| backend.node() != NodeId::UNSAID)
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
        let digest = HASHER.hash(backends.as_bytes()).as_u128();
        Self((!backends.is_empty()).then(|| Digested { digest, backends: backends.into() }.into()))
    }
}

impl Deref for Backends {
    type Target = [Backend];

    fn deref(&self) -> &[Backend] {
        self.0.as_ref().map_or(&[], |list| &list.backends)
    }
}

impl Hash for Backends {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest().hash(state);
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
    /// In the order of [`Set::runs`].
    pub fn runs(&self) -> [&Backends; 4] {
        [&self.sources, &self.eligible, &self.outside, &self.serving]
    }

    /// Whether outside clients' packets are wrapped for their backends' nodes.
    pub fn is_dsr(&self) -> bool {
        self.outside.has_nodes()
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

    pub fn read(set: &Set, backends: impl FnMut(Run) -> Option<Backends>) -> Option<Self> {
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
