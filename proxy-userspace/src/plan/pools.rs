//! What outlier detection needs to know of the Services whose backends it suspects.

use std::{net::IpAddr, sync::Arc};

use foldhash::HashSet;
use proxy_common::{BackendKey, BackendStats, OutlierDetection, Protocol};

use super::{catalog::Catalog, frontends::cluster_ports, select, slice_index::SliceIndex};
use crate::cluster::facts::{Endpoint, Fingerprint, Name, TrafficPolicy};

/// A backend that new connections may go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Member {
    pub key: BackendKey,
    pub pod: Option<Fingerprint>,
    pub node: Option<Fingerprint>,
    pub is_local: bool,
    /// Topology hints keep this node's clients from it.
    pub is_standby: bool,
}

/// The backends of one Service port, in one family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pool {
    pub is_dns: bool,
    pub has_affinity: bool,
    /// Sorted by their keys.
    pub members: Box<[Member]>,
}

impl Pool {
    /// Only TCP and DNS have a request that is known to be harmless.
    pub fn can_probe(&self, member: &Member) -> bool {
        self.is_dns || member.key.protocol() == Protocol::Tcp
    }

    pub fn member(&self, key: &BackendKey) -> Option<&Member> {
        self.members.binary_search_by_key(key, |member| member.key).ok().map(|at| &self.members[at])
    }
}

/// Those of a Service's pools that have a watched backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePools {
    pub uid: Arc<str>,
    /// By its annotation. Never `Off`.
    pub mode: OutlierDetection,
    pub pools: Vec<Pool>,
}

/// The backends whose pools are wanted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Interest {
    pub addresses: HashSet<IpAddr>,
    pub nodes: HashSet<Fingerprint>,
}

impl Interest {
    fn covers(&self, endpoint: &Endpoint) -> bool {
        self.addresses.contains(&endpoint.address)
            || endpoint.node.is_some_and(|node| self.nodes.contains(&node))
    }

    fn is_empty(&self) -> bool {
        self.addresses.is_empty() && self.nodes.is_empty()
    }
}

/// A Service's pools as they are now. `None` once it has no watched backend.
pub type PoolUpdate = (Name, Option<ServicePools>);

#[derive(Default)]
pub struct PoolWatch {
    interest: Interest,
    /// The Services whose last update had pools.
    known: HashSet<Name>,
    updates: Vec<PoolUpdate>,
}

impl PoolWatch {
    /// Only a new interest costs a pass over all endpoints, so no index of them takes memory.
    pub fn set_interest(&mut self, interest: Interest, catalog: &Catalog) {
        let added = Interest {
            addresses: &interest.addresses - &self.interest.addresses,
            nodes: &interest.nodes - &self.interest.nodes,
        };
        let mut names = self.known.clone();
        if !added.is_empty() {
            let slices =
                catalog.slices().filter(|it| it.endpoints.iter().any(|it| added.covers(it)));
            names.extend(slices.map(|slice| slice.service.clone()));
        }
        self.interest = interest;
        names.iter().for_each(|name| self.replan(name, catalog));
    }

    pub fn replan(&mut self, name: &Name, catalog: &Catalog) {
        if self.interest.is_empty() && self.known.is_empty() {
            return;
        }
        let pools = self.pools(name, catalog);
        if pools.is_some() {
            self.known.insert(name.clone());
        } else if !self.known.remove(name) {
            return;
        }
        self.updates.push((name.clone(), pools));
    }

    pub fn take_updates(&mut self) -> Vec<PoolUpdate> {
        std::mem::take(&mut self.updates)
    }

    fn pools(&self, name: &Name, catalog: &Catalog) -> Option<ServicePools> {
        let (service, slices) = (catalog.service(name)?, catalog.slices_of(name));
        let mode = service.outlier_detection.value().unwrap_or_default();
        let mut endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        if mode == OutlierDetection::Off || !endpoints.any(|it| self.interest.covers(it)) {
            return None;
        }
        let index = SliceIndex::new(&slices);
        let observed = cluster_ports(service).filter(|(_, port)| port.protocol != Protocol::Sctp);
        let pools = observed.filter_map(|(address, port)| {
            let mut candidates = index.candidates(address, port);
            let [cluster, local] = [TrafficPolicy::Cluster, TrafficPolicy::Local]
                .map(|policy| select::eligible(&candidates, policy, catalog.zone()));
            let is_in = |run: &[_], backend| run.binary_search(&backend).is_ok();
            candidates.retain(|it| {
                it.endpoint.ready || is_in(&cluster, it.backend) || is_in(&local, it.backend)
            });
            candidates.iter().any(|it| self.interest.covers(it.endpoint)).then(|| Pool {
                is_dns: port.protocol == Protocol::Udp && port.number == BackendStats::DNS_PORT,
                has_affinity: service.affinity_seconds != 0,
                members: Box::from_iter(candidates.iter().map(|it| Member {
                    key: BackendKey::new(&it.backend, port.protocol),
                    pod: it.endpoint.pod,
                    node: it.endpoint.node,
                    is_local: it.endpoint.local,
                    is_standby: it.endpoint.ready && !is_in(&cluster, it.backend),
                })),
            })
        });
        Some(ServicePools { uid: service.uid.clone(), mode, pools: pools.collect() })
    }
}
