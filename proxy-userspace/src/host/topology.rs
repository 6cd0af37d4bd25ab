//! Which interfaces the packet path hooks, and what it must know of each. Pure.

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr, ops::RangeInclusive, sync::Arc};

use ipnet::IpNet;
use proxy_common::{
    Address, AddressRange, Balance, Family, Forwarding, Interface, OutlierDetection, Timeouts,
};

use super::{
    nat::{self, NatRules},
    network::{Link, NetnsId, Network},
    node_ports::NodePortAddresses,
};
use crate::cluster::peers::Peers;

/// Of interfaces, and of addresses with NodePorts.
pub const LIMIT: usize = 8000;
/// Either side of the usual NodePort range.
const MASQUERADE_RANGES: [RangeInclusive<u16>; 2] = [1024..=29999, 32768..=65535];
/// They carry nothing that another hooked device does not carry too.
const PASSIVE_KINDS: [&str; 5] = ["dummy", "ifb", "ipvlan", "nlmon", "vrf"];
const POD_KINDS: [&str; 3] = ["veth", "netkit", "tun"];
const TUNNEL_KINDS: [&str; 2] = ["vxlan", "geneve"];
const ARPHRD_RAWIP: u16 = 519;
const ARPHRD_IP6GRE: u16 = 823;
const BARE_IP_FRAMINGS: [u16; 8] = [
    libc::ARPHRD_NONE,
    libc::ARPHRD_TUNNEL,
    libc::ARPHRD_TUNNEL6,
    libc::ARPHRD_SIT,
    libc::ARPHRD_IPGRE,
    ARPHRD_IP6GRE,
    libc::ARPHRD_PPP,
    ARPHRD_RAWIP,
];

/// What the operator has asked for.
#[derive(Clone, Debug, Default)]
pub struct NetworkSettings {
    pub interfaces: Names,
    pub node_ports: NodePortAddresses,
    /// No NodePort is on loopback, whatever `node_ports` says.
    pub no_loopback: bool,
    /// In place of the Node's primary address of its family.
    pub primary: Option<IpAddr>,
    pub nat: NatRules,
    pub modes: Modes,
}

/// How backends are picked and reached, for Services that ask for nothing else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Modes {
    pub balance: Balance,
    pub forwarding: Forwarding,
    /// A hash of the node's name, which stands in for its sockets' source address.
    pub node_seed: u32,
}

impl Modes {
    /// A warning about the uplinks on which `--forwarding` has no effect.
    pub fn stack_bound_uplinks(self, network: &Network) -> Option<String> {
        let settings = NetworkSettings { modes: self, ..NetworkSettings::default() };
        Topology::new(network, &settings, None).stack_bound_uplinks()
    }
}

/// `--interfaces`. A name may end in `*`, and one that begins with `!` is never hooked.
#[derive(Clone, Debug, Default)]
pub struct Names(pub Vec<String>);

impl Names {
    fn uplinks(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(String::as_str).filter(|name| !name.starts_with('!'))
    }

    fn choose_uplinks(&self) -> bool {
        self.uplinks().next().is_some()
    }

    fn choose(&self, link: &Link) -> bool {
        self.uplinks().any(|name| is_called(link, name))
    }

    fn exclude(&self, link: &Link) -> bool {
        self.0.iter().filter_map(|name| name.strip_prefix('!')).any(|name| is_called(link, name))
    }
}

fn is_called(link: &Link, name: &str) -> bool {
    name.strip_suffix('*').map_or(name == link.name, |start| link.name.starts_with(start))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    /// It leads out of the node.
    Uplink,
    /// Neither, or not surely an uplink. Like a pod's, it fails no check.
    Other,
    Pod,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Uplink, Self::Other, Self::Pod];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Uplink => "uplink",
            Self::Other => "other",
            Self::Pod => "pod",
        }
    }
}

/// An interface to hook.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HookedInterface {
    pub name: String,
    pub role: Role,
    pub is_up: bool,
    pub peer: Option<NetnsId>,
    pub interface: Interface,
}

impl HookedInterface {
    /// Whether a CNI may have made it for a pod, as also a veth on a bridge that leads out.
    pub fn may_be_pods(&self, index: u32) -> bool {
        self.role == Role::Pod || (self.peer.is_some() && self.interface.owner != index)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    /// By index.
    pub interfaces: BTreeMap<u32, HookedInterface>,
    /// The node's own source addresses.
    pub node: Interface,
    /// `None` while they are not known.
    pub node_port_addresses: Option<Vec<IpAddr>>,
    /// The families in which every address has NodePorts.
    pub unrestricted: Vec<Family>,
    /// Whether the socket hooks leave pods to the packet path. `None` keeps what is in the kernel.
    pub host_sockets_only: Option<bool>,
    /// Whether that is only the default, for pods that the agent has not decided on.
    pub paths_by_pod: bool,
    pub outlier_detection: OutlierDetection,
    /// By device and subnet, the address to masquerade to.
    pub subnets: BTreeMap<(u32, IpNet), Address>,
    /// Where ClusterIPs come from, and the sources that count as pods. `None` keeps what is in the kernel.
    pub service_ranges: Option<Vec<IpNet>>,
    pub pod_ranges: Option<[AddressRange; 2]>,
    pub masquerade_all: bool,
    pub modes: Modes,
    /// `None` keeps what is in the kernel.
    pub peers: Option<Arc<Peers>>,
    pub timeouts: Timeouts,
    /// No outside client can be served.
    pub failure: Option<String>,
    pub warnings: Vec<String>,
}

impl Topology {
    pub fn new(network: &Network, settings: &NetworkSettings, primary: Option<&[IpAddr]>) -> Self {
        let mut warnings = Vec::new();
        let overridden = |&it: &IpAddr| Some(Family::of(it)) == settings.primary.map(Family::of);
        let primary = primary.map(|known| {
            Vec::from_iter(
                known.iter().copied().filter(|it| !overridden(it)).chain(settings.primary),
            )
        });
        let primary = primary.as_deref();

        let fallback = |family| {
            let mut known = network
                .sources
                .iter()
                .chain(primary.unwrap_or_default())
                .copied()
                .chain(network.assigned());
            known.find(|&address| Family::of(address) == family)
        };
        let ports = masquerade_ports(&network.ephemeral_ports);
        let node = Interface {
            ipv4: fallback(Family::V4).map_or(Address::ANY_V4, Address::from),
            ipv6: fallback(Family::V6).map_or(Address::ANY_V6, Address::from),
            owner: Interface::NODE,
            flags: 0,
            first_port: *ports.start(),
            port_count: ports.len() as u16,
            mac: [0; 6],
            _pad: [0; 6],
        };

        let (mut interfaces, mut subnets) = (Vec::new(), BTreeMap::new());
        for (&index, link) in &network.links {
            let Some((role, owner_index, owner)) =
                classify(index, link, network, &settings.interfaces)
            else {
                continue;
            };
            let framing = match link.framing {
                libc::ARPHRD_ETHER => Interface::ETHERNET,
                bare if BARE_IP_FRAMINGS.contains(&bare) => 0,
                other => {
                    let warning = || {
                        format!(
                            "{} has link type {other}, which the packet path cannot read, so clients behind it reach no Service",
                            link.name
                        )
                    };
                    warnings.extend((!link.addresses.is_empty()).then(warning));
                    continue;
                }
            };
            let own = if role == Role::Pod { Vec::new() } else { nat::subnets(routable(owner)) };
            let several = if nat::are_several(&own) { Interface::SUBNETS } else { 0 };
            subnets.extend(own.into_iter().map(|(net, address)| ((owner_index, net), address)));
            let interface = Interface {
                ipv4: source_on(owner, Family::V4, network).unwrap_or(node.ipv4),
                ipv6: source_on(owner, Family::V6, network).unwrap_or(node.ipv6),
                owner: owner_index,
                flags: framing
                    | several
                    | if TUNNEL_KINDS.contains(&&*link.kind) { Interface::TUNNEL } else { 0 }
                    | match role {
                        Role::Pod if !settings.nat.is_local(owner) => {
                            Interface::POD | Interface::NOT_LOCAL
                        }
                        Role::Pod => Interface::POD,
                        Role::Other
                            if settings.interfaces.choose_uplinks()
                                && !settings.interfaces.choose(owner) =>
                        {
                            Interface::MINOR | Interface::CLOSED
                        }
                        Role::Other => Interface::MINOR,
                        Role::Uplink => 0,
                    },
                mac: owner.mac,
                ..node
            };
            interfaces.push((
                index,
                HookedInterface {
                    name: link.name.clone(),
                    role,
                    is_up: link.is_up,
                    peer: link.peer,
                    interface,
                },
            ));
        }
        interfaces.sort_by_key(|(_, hooked)| hooked.role);
        let mut node_port_addresses = settings.node_ports.choose(network.assigned(), primary);
        if settings.no_loopback {
            node_port_addresses.iter_mut().for_each(|all| all.retain(|it| !it.is_loopback()));
        }
        if interfaces.len().max(node_port_addresses.as_ref().map_or(0, Vec::len)) > LIMIT {
            warnings.push(format!("only the first {LIMIT} interfaces and addresses are served; narrow them with --interfaces and --nodeport-addresses"));
            interfaces.truncate(LIMIT);
            node_port_addresses.iter_mut().for_each(|addresses| addresses.truncate(LIMIT));
        }
        if node_port_addresses.as_ref().is_some_and(Vec::is_empty) {
            warnings.push(
                "no address of this node matches --nodeport-addresses, so it has no NodePorts"
                    .into(),
            );
        }
        let has_uplink = interfaces
            .iter()
            .any(|(_, hooked)| !hooked.interface.has(Interface::POD | Interface::CLOSED));
        let mut topology = Self {
            interfaces: interfaces.into_iter().collect(),
            node,
            node_port_addresses,
            unrestricted: Family::ALL
                .into_iter()
                .filter(|&family| settings.node_ports.is_unrestricted(family))
                .collect(),
            host_sockets_only: None,
            paths_by_pod: false,
            outlier_detection: OutlierDetection::default(),
            subnets: subnets.into_iter().take(2 * LIMIT).collect(),
            service_ranges: None,
            pod_ranges: settings.nat.pod_ranges(None),
            masquerade_all: settings.nat.masquerade_all,
            modes: settings.modes,
            peers: None,
            timeouts: settings.nat.conntrack.over(network.timeouts),
            failure: (!has_uplink && settings.interfaces.choose_uplinks()).then(|| {
                "--interfaces names no interface that can be hooked; compare it with `ip link`"
                    .into()
            }),
            warnings,
        };
        topology.warnings.extend(topology.stack_bound_uplinks());
        topology
    }

    fn stack_bound_uplinks(&self) -> Option<String> {
        let unfit = self.interfaces.iter().filter(|(index, it)| {
            it.role == Role::Uplink && it.is_up && !it.interface.can_forward(**index)
        });
        let names = Vec::from_iter(unfit.map(|(_, it)| &*it.name).take(4));
        (self.modes.forwarding != Forwarding::Stack && !names.is_empty()).then(|| {
            format!(
                "flows that use {} cross the node's stack whatever --forwarding says, as on any bridge's port or device with no Ethernet header; keep the firewall's forward rules for them",
                names.join(", ")
            )
        })
    }

    /// How many elements the tables of nodes need.
    pub fn peer_capacity(&self) -> u32 {
        let is_needed = self.modes.forwarding == Forwarding::Dsr
            || self.peers.as_ref().is_some_and(|peers| !peers.by_address.is_empty());
        if is_needed { Peers::CAPACITY as u32 } else { 1 }
    }
}

/// A link's role if it is to be hooked, and the device that has its addresses.
///
/// A bridge's ports are hooked and the bridge is not, because pods on one bridge answer each other
/// without passing it. A bond is hooked and its members are not.
fn classify<'a>(
    index: u32,
    link: &'a Link,
    network: &'a Network,
    names: &Names,
) -> Option<(Role, u32, &'a Link)> {
    let (owner_index, owner) =
        match link.master.and_then(|index| Some((index, network.links.get(&index)?))) {
            Some((index, bridge)) if bridge.kind == "bridge" => (index, bridge),
            Some((_, master)) if master.kind != "vrf" => return None,
            _ => (index, link),
        };
    if link.framing == libc::ARPHRD_LOOPBACK
        || link.kind == "bridge"
        || names.exclude(link)
        || names.exclude(owner)
    {
        return None;
    }
    // A pod's end has at most a gateway's lone address. The node's own veth, as in kind, has a subnet.
    let leads_out = owner.addresses.iter().any(|it| network.sources.contains(&it.addr()))
        || routable(link).any(|it| it.prefix_len() < it.max_prefix_len());
    let is_like_pod = POD_KINDS.contains(&&*link.kind) && link.framing == libc::ARPHRD_ETHER;
    let role = if names.choose(link) {
        Role::Uplink
    } else if PASSIVE_KINDS.contains(&&*link.kind) {
        return None;
    } else if is_like_pod && !leads_out {
        Role::Pod
    } else if (is_like_pod && owner_index != index)
        || (names.choose_uplinks() && !names.choose(owner))
    {
        Role::Other
    } else {
        Role::Uplink
    };
    Some((role, owner_index, owner))
}

/// dhcpcd puts an address from 169.254.0.0/16 on every interface, pods' included.
fn routable(link: &Link) -> impl Iterator<Item = &IpNet> {
    link.addresses.iter().filter(|it| !matches!(it, IpNet::V4(v4) if v4.addr().is_link_local()))
}

/// Its default route's source, or else an address with a subnet, since a lone one may be a VIP that moves.
fn source_on(link: &Link, family: Family, network: &Network) -> Option<Address> {
    let addresses = routable(link).filter(|it| Family::of(it.addr()) == family);
    let best = addresses.min_by_key(|candidate| {
        (
            candidate.prefix_len() == candidate.max_prefix_len(),
            Reverse(network.sources.contains(&candidate.addr())),
        )
    });
    best.map(|it| it.addr().into())
}

/// The range that the node's own sockets use least.
fn masquerade_ports(ephemeral: &RangeInclusive<u16>) -> RangeInclusive<u16> {
    let shared = |range: &RangeInclusive<u16>| {
        (*range.start().max(ephemeral.start())..=*range.end().min(ephemeral.end())).len()
    };
    let [low, high] = MASQUERADE_RANGES;
    if shared(&high) < shared(&low) { high } else { low }
}

#[cfg(test)]
#[path = "topology_tests.rs"]
mod tests;
