//! The plan in words, for the commands that ask the agent.

use std::{
    cell::LazyCell,
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use proxy_common::{Family, Frontend, Protocol};
use serde::{Deserialize, Serialize};

use super::{
    frontends::{FrontendKind, cluster_ports, frontends},
    guard::Refusal,
    key::{service_key, service_port},
    outliers::Outliers,
    planner::Plan,
    problems::Trouble,
    select::{self, Candidate},
    slice_index::SliceIndex,
    target::{Backends, Target},
};
use crate::cluster::facts::{Kind, Name, Port, Service, Slice, TrafficPolicy};

/// The agent makes accounts on the thread that writes the tables.
pub const MOST_ACCOUNTED: usize = 200_000;

/// Where a frontend leads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Leads {
    /// For the node and its pods.
    pub backends: Arc<[SocketAddr]>,
    pub outside_backends: Arc<[SocketAddr]>,
    /// Empty means everyone.
    pub source_ranges: Arc<[String]>,
    pub affinity_seconds: u32,
    /// Whether some node has a backend.
    pub served_somewhere: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub direct_server_return: bool,
}

/// Writes each list out once, however many frontends have it.
#[derive(Default)]
pub struct Describer {
    addresses: HashMap<Backends, Arc<[SocketAddr]>>,
    ranges: HashMap<Backends, Arc<[String]>>,
}

impl Describer {
    /// Runs that differ only in naming their backends' nodes share one list.
    fn addresses(&mut self, run: &Backends) -> Arc<[SocketAddr]> {
        if let Some(known) = self.addresses.get(run) {
            return known.clone();
        }
        let written = || run.iter().map(|it| it.socket_addr()).collect();
        let list = self.addresses.entry(run.without_nodes()).or_insert_with(written).clone();
        self.addresses.entry(run.clone()).or_insert(list).clone()
    }

    pub fn leads(&mut self, target: &Target) -> Leads {
        let range = |[first, last]: &[proxy_common::Backend; 2]| {
            let host_bits = u128::from_be_bytes(first.address.octets)
                ^ u128::from_be_bytes(last.address.octets);
            format!(
                "{}/{}",
                first.address.ip(),
                host_bits.leading_zeros().saturating_sub(if first.address.is_v4() {
                    96
                } else {
                    0
                })
            )
        };
        let ranges = || target.sources.as_chunks().0.iter().map(range).collect();
        Leads {
            backends: self.addresses(&target.eligible),
            outside_backends: self.addresses(&target.outside),
            source_ranges: self.ranges.entry(target.sources.clone()).or_insert_with(ranges).clone(),
            affinity_seconds: target.policy.affinity_seconds,
            served_somewhere: target.policy.served_somewhere != 0,
            direct_server_return: target.is_dsr(),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Directory {
    /// By [`service_key`].
    pub names: BTreeMap<u64, String>,
    pub skipped: Vec<Skipped>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Skipped {
    pub name: String,
    pub kind: String,
    pub reason: String,
    pub message: String,
}

/// One frontend as the cluster has it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Account {
    pub service: String,
    pub port_name: String,
    pub kind: String,
    pub frontend: String,
    /// What the kernel should hold. `None` if this Service does not get the frontend.
    pub planned: Option<Leads>,
    pub endpoints: Vec<EndpointAccount>,
    pub notes: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct EndpointAccount {
    pub address: SocketAddr,
    /// The rule that leaves it out for the node and its pods.
    pub left_out: Option<Rule>,
    pub left_out_for_outside: Option<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Rule {
    NotReady,
    Terminating,
    Policy,
    Hints,
    Ejected,
}

impl Rule {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NotReady => "not ready",
            Self::Terminating => "terminating",
            Self::Policy => "not on this node, and the traffic policy is Local",
            Self::Hints => "its topology hints are for another node or zone",
            Self::Ejected => "ejected",
        }
    }

    /// Derived from what was chosen, so that it cannot disagree with that.
    fn against(
        candidate: &Candidate<'_>,
        chosen: &Backends,
        policy: TrafficPolicy,
        is_ejected: bool,
    ) -> Option<Self> {
        let endpoint = candidate.endpoint;
        let is_usable = endpoint.ready || (endpoint.serving && endpoint.terminating);
        chosen.binary_search(&candidate.backend).err().map(|_| match policy {
            TrafficPolicy::Local if is_usable && !endpoint.local => Self::Policy,
            _ if is_ejected => Self::Ejected,
            _ if endpoint.ready => Self::Hints,
            _ if endpoint.terminating => Self::Terminating,
            _ => Self::NotReady,
        })
    }
}

/// What a command was asked about.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Subject {
    Service(String),
    /// With whether that is one of this node's NodePort addresses.
    Address(SocketAddr, bool),
    /// The same on any port.
    Host(IpAddr, bool),
    Port(u16),
}

impl Subject {
    pub fn is_dialled_at(&self, frontend: &Frontend) -> bool {
        let has = |address: IpAddr, is_node: bool| match frontend.node_port {
            0 => frontend.address.ip() == address,
            _ => is_node && frontend.address.is_v4() == address.is_ipv4(),
        };
        match *self {
            Self::Service(_) => true,
            Self::Address(to, is_node) => has(to.ip(), is_node) && frontend.port == to.port(),
            Self::Host(address, is_node) => has(address, is_node),
            Self::Port(port) => frontend.port == port,
        }
    }
}

impl Plan {
    /// The Services that have these [`service_key`]s.
    pub fn names(&self, is_wanted: impl Fn(u64) -> bool) -> Vec<(u64, Name)> {
        let keyed = self.catalog.services().map(|(name, _)| (service_key(name), name));
        keyed.filter(|(key, _)| is_wanted(*key)).map(|(key, name)| (key, name.clone())).collect()
    }

    pub fn directory(&self) -> Directory {
        let skip = |kind: Kind, name: &Name, reason: &str, message: String| Skipped {
            name: name.to_string(),
            kind: kind.as_str().into(),
            reason: reason.into(),
            message,
        };
        let mut skipped: Vec<_> = self
            .problems
            .all()
            .map(|(trouble, kind, name, message)| {
                skip(kind, name, trouble.as_str(), message.into())
            })
            .collect();
        for (name, service) in self.catalog.services() {
            let is_assigned = |address: &&IpAddr| {
                self.catalog
                    .refusal(
                        FrontendKind::ClusterIp,
                        &Frontend::new((**address).into(), 0, Protocol::Tcp),
                    )
                    .is_some()
            };
            let left = |address| {
                skip(
                    Kind::Service,
                    name,
                    "DeliveredLocally",
                    format!("{address} is left alone, because {}", Refusal::Assigned.cause()),
                )
            };
            skipped.extend(service.cluster_ips.iter().filter(is_assigned).map(left));
        }
        skipped.sort();
        Directory {
            names: self
                .catalog
                .services()
                .map(|(name, _)| (service_key(name), name.to_string()))
                .collect(),
            skipped,
        }
    }

    /// `None` if they would name more than [`MOST_ACCOUNTED`] endpoints and source ranges.
    pub fn accounts(&self, subject: &Subject) -> Option<Vec<Account>> {
        let is_named = |name: &Name| !matches!(subject, Subject::Service(wanted) if name.to_string() != *wanted);
        let (mut accounts, mut room) = (Vec::new(), MOST_ACCOUNTED);
        for (name, service) in self.catalog.services().filter(|(name, _)| is_named(name)) {
            let slices = LazyCell::new(|| self.catalog.slices_of(name));
            let index = LazyCell::new(|| SliceIndex::new(&slices));
            for (address, port) in cluster_ports(service) {
                for (kind, frontend) in
                    frontends(service, address, port).filter(|(_, it)| subject.is_dialled_at(it))
                {
                    let account = self.account(name, service, &index, port, kind, &frontend);
                    let ranges = account.planned.as_ref().map_or(0, |it| it.source_ranges.len());
                    room = room.checked_sub(10 + account.endpoints.len() + ranges)?;
                    accounts.push(account);
                }
            }
        }
        accounts.sort_by(|a, b| a.service.cmp(&b.service));
        Some(accounts)
    }

    /// Why a port has no backend on any node, by its [`Set::service_port`](proxy_common::Set::service_port).
    pub fn empty_sets(&self) -> HashMap<u64, String> {
        /// Each reason reads all of a Service's slices.
        const EXPLAINED_PORTS: usize = 16;
        let mut reasons = HashMap::new();
        for (name, service) in self.catalog.services() {
            let slices = self.catalog.slices_of(name);
            let index = SliceIndex::new(&slices);
            let empty = cluster_ports(service).filter_map(|(address, port)| {
                let candidates = index.candidates(address, port);
                let is_empty =
                    select::eligible(&candidates, TrafficPolicy::Cluster, None).is_empty();
                is_empty.then_some((Family::of(address), port, candidates.len()))
            });
            for (number, (family, port, endpoints)) in empty.enumerate() {
                let reason = match endpoints {
                    0 if number < EXPLAINED_PORTS => lack(&slices, family, port),
                    0 => "no EndpointSlice has an endpoint for this port".into(),
                    _ => "none of its endpoints is ready".into(),
                };
                reasons.insert(service_port(name, family, port), reason);
            }
        }
        reasons
    }

    fn account(
        &self,
        name: &Name,
        service: &Service,
        index: &SliceIndex<'_>,
        port: &Port,
        kind: FrontendKind,
        frontend: &Frontend,
    ) -> Account {
        let (slices, address) = (index.slices, frontend.address.ip());
        let candidates = index.candidates(address, port);
        let policies = match (kind, &service.exposure) {
            (FrontendKind::ClusterIp, _) | (_, None) => [service.internal_policy; 2],
            (_, Some(exposure)) => [TrafficPolicy::Cluster, exposure.policy],
        };
        let outliers = Outliers::of(&self.outliers, name, service);
        let is_ejected =
            |it: &Candidate<'_>| outliers.is_some_and(|all| all.ejects(it, port.protocol));
        let chosen = policies
            .map(|policy| select::healthy(&candidates, policy, self.catalog.zone(), is_ejected));
        let endpoint = |it: &Candidate<'_>| {
            let [left_out, left_out_for_outside] =
                [0, 1].map(|side| Rule::against(it, &chosen[side], policies[side], is_ejected(it)));
            EndpointAccount { address: it.backend.socket_addr(), left_out, left_out_for_outside }
        };
        let rival = self.claims.owner(frontend).filter(|owner| *owner != name);
        let mut notes = Vec::from_iter(
            self.catalog
                .refusal(kind, frontend)
                .map(|it| format!("it is not served, because {}", it.cause())),
        );
        notes.extend(rival.map(|owner| format!("it belongs to Service {owner}")));
        notes.extend(
            self.problems
                .message(Trouble::TooLarge, Kind::Service, name)
                .map(|it| format!("the Service {it}")),
        );
        notes.extend(candidates.is_empty().then(|| lack(slices, Family::of(address), port)));
        Account {
            service: name.to_string(),
            port_name: port.name.to_string(),
            kind: kind.as_str().into(),
            frontend: frontend.to_string(),
            planned: self
                .claims
                .winner(frontend)
                .filter(|_| rival.is_none())
                .map(|it| Describer::default().leads(it)),
            endpoints: candidates.iter().map(endpoint).collect(),
            notes,
        }
    }
}

/// Why a port has no endpoint at all.
fn lack(slices: &[&Slice], family: Family, port: &Port) -> String {
    let label = |it: &Port| format!("{:?} ({})", it.name, it.protocol.as_str());
    let slices = Vec::from_iter(slices.iter().filter(|it| it.family == family));
    let mut theirs = Vec::from_iter(
        slices.iter().filter(|it| !it.endpoints.is_empty()).flat_map(|it| &it.ports).map(label),
    );
    theirs.sort();
    theirs.dedup();
    theirs.truncate(20);
    if slices.is_empty() {
        format!(
            "the Service has no {} EndpointSlice; check its selector, or the slices' kubernetes.io/service-name label",
            family.as_str()
        )
    } else if slices.iter().all(|it| it.endpoints.is_empty()) {
        "its EndpointSlices have no endpoints; check that the Service's selector matches running pods".into()
    } else {
        format!(
            "the port name {} matches no port of its EndpointSlices, which have [{}]; give both the same name and protocol",
            label(port),
            theirs.join(", ")
        )
    }
}
