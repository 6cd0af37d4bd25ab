//! What socklb keeps of the cluster's objects: only what decides where traffic goes.

use std::{
    fmt,
    hash::BuildHasher as _,
    iter,
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
    sync::Arc,
    time::SystemTime,
};

use foldhash::{HashSet, quality::FixedState};
use ipnet::IpNet;
use proxy_common::{Balance, Family, Forwarding, NodeId, OutlierDetection, Path, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Kind {
    Service,
    EndpointSlice,
    Node,
    ServiceCidr,
    Pod,
}

impl Kind {
    /// Those that health depends on.
    pub const REQUIRED: [Self; 3] = [Self::Service, Self::EndpointSlice, Self::Node];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Service => "Service",
            Self::EndpointSlice => "EndpointSlice",
            Self::Node => "Node",
            Self::ServiceCidr => "ServiceCIDR",
            Self::Pod => "Pod",
        }
    }
}

/// An object's `namespace/name`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name(Arc<str>);

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("{namespace}/{name}").into())
    }

    /// From `namespace/name`.
    pub fn parse(text: &str) -> Option<Self> {
        text.split_once('/')
            .filter(|(namespace, name)| !namespace.is_empty() && !name.is_empty())
            .map(|(namespace, name)| Self::new(namespace, name))
    }

    pub fn namespace(&self) -> &str {
        self.0.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrafficPolicy {
    Cluster,
    Local,
}

/// What one of our annotations says.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Annotation<T> {
    #[default]
    Absent,
    Says(T),
    /// Treated as absent, and reported.
    NotUnderstood,
}

impl<T> Annotation<T> {
    pub fn value(self) -> Option<T> {
        if let Self::Says(value) = self { Some(value) } else { None }
    }
}

/// The value of one of our annotations.
pub trait Annotated: Copy + PartialEq + 'static {
    const NAME: &str;
    const VALUES: &[Self];

    fn word(self) -> &'static str;
}

impl Annotated for Path {
    const NAME: &str = "socklb/path";
    const VALUES: &[Self] = &Self::ALL;

    fn word(self) -> &'static str {
        self.as_str()
    }
}

impl Annotated for OutlierDetection {
    const NAME: &str = "socklb/outlier-detection";
    const VALUES: &[Self] = &Self::ALL;

    fn word(self) -> &'static str {
        self.as_str()
    }
}

impl Annotated for Balance {
    const NAME: &str = "socklb/balance";
    const VALUES: &[Self] = &Self::ALL;

    fn word(self) -> &'static str {
        self.as_str()
    }
}

impl Annotated for Forwarding {
    const NAME: &str = "socklb/forwarding";
    const VALUES: &[Self] = &Self::ALL;

    fn word(self) -> &'static str {
        self.as_str()
    }
}

impl<T: Annotated> Annotation<T> {
    pub fn parse(written: Option<&str>) -> Self {
        let known = |text| T::VALUES.iter().copied().find(|value| value.word() == text);
        written.map_or(Self::Absent, |text| known(text).map_or(Self::NotUnderstood, Self::Says))
    }

    pub fn complaint(self) -> Option<String> {
        (self == Self::NotUnderstood).then(|| {
            let words = Vec::from_iter(T::VALUES.iter().map(|value| value.word()));
            format!("its annotation {} is ignored; write {}", T::NAME, words.join(" or "))
        })
    }
}

/// A hash that stands for a name or a UID which is only ever compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Fingerprint(NonZeroU32);

impl Fingerprint {
    pub fn of(text: &str) -> Self {
        let hash = FixedState::default().hash_one(text) as u32;
        Self(NonZeroU32::new(hash).unwrap_or(NonZeroU32::MIN))
    }

    pub fn number(self) -> u32 {
        self.0.get()
    }
}

/// A port of a Service or of a slice. The two are matched by name and protocol.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Port {
    pub name: Box<str>,
    pub protocol: Protocol,
    pub number: u16,
    /// 0 for none, as in every slice.
    pub node_port: u16,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    /// `kubectl describe` shows only the Events that carry it.
    pub uid: Arc<str>,
    /// At most one of each family.
    pub cluster_ips: Box<[IpAddr]>,
    pub ports: Box<[Port]>,
    /// Ports of a protocol that socklb cannot balance.
    pub unserved_ports: Box<[u16]>,
    pub internal_policy: TrafficPolicy,
    /// The ClientIP affinity timeout, or 0 for none.
    pub affinity_seconds: u32,
    /// For the pods that dial it.
    pub path: Annotation<Path>,
    pub outlier_detection: Annotation<OutlierDetection>,
    pub balance: Annotation<Balance>,
    pub forwarding: Annotation<Forwarding>,
    /// `None` if it has only its ClusterIPs.
    pub exposure: Option<Box<Exposure>>,
}

impl Service {
    /// Its mode on a node that has this one. It may only step down, since the others bypass the
    /// node's firewall.
    pub fn forwarding_under(&self, node: Forwarding) -> Forwarding {
        self.forwarding.value().map_or(node, |wanted| wanted.min(node))
    }

    /// What is wrong with its annotations, on a node that has this mode.
    pub fn complaint(&self, node: Forwarding) -> Option<String> {
        let step_up = self.forwarding.value().filter(|&wanted| wanted > node).map(|wanted| {
            format!(
                "its annotation {} asks for {}, and gets the node's {}; remove it, or raise --forwarding",
                Forwarding::NAME,
                wanted.as_str(),
                node.as_str()
            )
        });
        let complaints = [
            self.path.complaint(),
            self.outlier_detection.complaint(),
            self.balance.complaint(),
            self.forwarding.complaint(),
            step_up,
        ];
        complaints.into_iter().flatten().reduce(|first, next| format!("{first}. Also, {next}"))
    }

    /// Its externalIPs and load balancer addresses.
    pub fn external_addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.exposure.iter().flat_map(|it| it.external_ips.iter().chain(&it.balancer_ips)).copied()
    }
}

/// How a Service is offered outside the cluster.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exposure {
    /// The older of two Services gets an address that both claim.
    pub created: Option<SystemTime>,
    pub policy: TrafficPolicy,
    pub external_ips: Box<[IpAddr]>,
    pub balancer_ips: Box<[IpAddr]>,
    /// Who may use `balancer_ips`.
    pub source_ranges: Box<[IpNet]>,
    pub health_port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Slice {
    pub service: Name,
    pub family: Family,
    pub ports: Box<[Port]>,
    pub endpoints: Box<[Endpoint]>,
    pub pod_names: PodNames,
    /// When the pod or Service changed that led to this version of the slice.
    pub triggered: Option<SystemTime>,
}

impl Slice {
    /// Each endpoint with its pod. That is in the slice's namespace, whatever the slice claims.
    pub fn named_endpoints(&self) -> impl Iterator<Item = (&Endpoint, Option<Name>)> {
        let names = self.pod_names.0.split('/').chain(iter::repeat(""));
        let pod =
            |name: &str| (!name.is_empty()).then(|| Name::new(self.service.namespace(), name));
        self.endpoints.iter().zip(names.map(pod))
    }
}

/// The name of each endpoint's pod, or an empty one. Only commands read them, so they share one string.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodNames(Box<str>);

impl PodNames {
    const LONGEST: usize = 253;

    pub fn new(mut names: Vec<&str>) -> Self {
        let is_unfit = |name: &&mut &str| name.len() > Self::LONGEST || name.contains('/');
        names.iter_mut().filter(is_unfit).for_each(|name| *name = "");
        names.truncate(names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1));
        Self(names.join("/").into())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
    pub local: bool,
    /// Of its node's name.
    pub node: Option<Fingerprint>,
    /// Of its pod's UID, which tells a new pod from the last one at that address.
    pub pod: Option<Fingerprint>,
    pub node_hint: Hint,
    /// Kept by name, because this node's zone can change.
    pub zone_hints: Option<Box<ZoneHints>>,
}

impl Endpoint {
    pub fn node_id(&self) -> NodeId {
        match self.node {
            _ if self.local => NodeId::HERE,
            Some(node) => NodeId::other(node.number()),
            None => NodeId::NOWHERE,
        }
    }
}

/// Never empty. Most endpoints have none, and pay only for a thin pointer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ZoneHints(pub Box<[Box<str>]>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hint {
    Absent,
    ForUs,
    ForOthers,
}

/// What became of one object.
#[derive(Clone, Debug)]
pub enum Decoded<T> {
    /// Shared, so that a relist can reuse the facts that it finds unchanged.
    Usable(Arc<T>),
    /// Deleted, or not for a Service proxy.
    Absent,
    /// Treated as absent, and reported.
    Broken(String),
}

impl<T> From<Option<T>> for Decoded<T> {
    fn from(fact: Option<T>) -> Self {
        fact.map_or(Self::Absent, |fact| Self::Usable(fact.into()))
    }
}

#[derive(Clone, Debug)]
pub enum Update<T> {
    One(Name, Decoded<T>),
    /// A complete list. Whatever it lacks is gone.
    All(Vec<(Name, Decoded<T>)>),
}

#[derive(Clone, Debug)]
pub enum Change {
    Services(Update<Service>),
    Slices(Update<Slice>),
    Zone(Option<Box<str>>),
    /// The agent has reached the API server at this address.
    ApiServer(SocketAddr),
    /// The addresses on this node's interfaces.
    Assigned(HashSet<IpAddr>),
}
