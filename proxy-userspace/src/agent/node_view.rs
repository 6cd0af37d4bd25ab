//! What the agent knows of its node, and the topology that follows from it.

use std::{net::IpAddr, sync::Arc, time::Instant};

use ipnet::IpNet;
use tracing::{info, warn};

use super::{
    departures::Departures,
    messages::NodeAddresses,
    settings::{Settings, Source},
};
use crate::{
    cluster::peers::Peers,
    health::observations::Mode,
    host::{
        nat,
        network::Network,
        topology::{Role, Topology},
    },
    plan::Plan,
};

const CUT_OFF: &str = "pods reach no Service, because --socket-lb is host and none has an interface to hook, as with ipvlan or macvlan; set --socket-lb=auto";

pub struct NodeView {
    network: Network,
    /// Why `network` may be out of date.
    listing_error: Option<String>,
    /// `None` until the Node has been seen.
    addresses: Option<NodeAddresses>,
    /// `None` until they have been listed.
    service_ranges: Option<Vec<IpNet>>,
    /// Likewise, and always but for direct server return.
    peers: Option<Arc<Peers>>,
    departures: Departures,
    socket_lb: Option<Mode>,
    pods_are_cut_off: bool,
}

impl NodeView {
    pub fn new(network: Network, source: &Source, inherited: Peers) -> Self {
        Self {
            network,
            listing_error: None,
            addresses: None,
            service_ranges: matches!(source, Source::Files(_)).then(Vec::new),
            peers: None,
            departures: Departures::new(inherited),
            socket_lb: None,
            pods_are_cut_off: false,
        }
    }

    /// Returns whether the topology may have changed.
    pub fn set_network(&mut self, listed: Result<Network, String>) -> bool {
        self.listing_error = listed.map(|network| self.network = network).err();
        self.listing_error.iter().for_each(|cause| warn!("{cause}"));
        self.listing_error.is_none()
    }

    /// Returns whether the topology may have changed.
    pub fn set_addresses(&mut self, addresses: NodeAddresses) -> bool {
        self.addresses.replace(addresses) != self.addresses
    }

    /// Returns whether the topology may have changed.
    pub fn set_service_ranges(&mut self, ranges: Vec<IpNet>) -> bool {
        self.service_ranges.replace(ranges) != self.service_ranges
    }

    /// Returns whether the topology may have changed.
    pub fn set_peers(&mut self, listed: Peers) -> bool {
        self.departures.follow(listed, Instant::now());
        self.update_peers()
    }

    /// Returns whether the topology may have changed.
    pub fn expire_peers(&mut self) -> bool {
        self.departures.expire(Instant::now()) && self.update_peers()
    }

    fn update_peers(&mut self) -> bool {
        self.peers.replace(self.departures.peers().into()) != self.peers
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn assigned(&self) -> impl Iterator<Item = IpAddr> {
        self.network.assigned()
    }

    pub fn topology(&self, settings: &Settings, plan: &Plan) -> Topology {
        let (rules, node) = (&settings.network.nat, self.addresses.as_ref());
        let mut topology = settings.topology(&self.network, node.map(|it| &*it.primary));
        topology.host_sockets_only = settings.socket_lb.host_only(plan, &topology);
        topology.peers = self.peers.clone();
        topology.pod_ranges = rules.pod_ranges(node.map(|it| &*it.pod_cidrs));
        if let Some(ranges) = &self.service_ranges {
            // A lone address may be a ClusterIP that a local DNS cache has taken.
            let own = topology
                .subnets
                .iter()
                .filter(|((_, net), _)| net.prefix_len() < net.max_prefix_len());
            let (guarded, shared) =
                nat::guardable(ranges, &Vec::from_iter(own.map(|(_, it)| it.ip())));
            topology.warnings.extend(shared.iter().map(|range| format!("the ServiceCIDR {range} holds one of this node's networks, so packets for its unused addresses are not stopped; give Services a range of their own")));
            topology.service_ranges = Some(guarded);
        }
        topology
    }

    pub fn socket_lb(&self) -> Option<&Mode> {
        self.socket_lb.as_ref()
    }

    pub fn set_socket_lb(&mut self, mode: Mode) {
        if self.socket_lb() != Some(&mode) {
            info!("--socket-lb is {}: {}", mode.value, mode.reason);
        }
        self.socket_lb = Some(mode);
    }

    /// Pods on ipvlan or macvlan have only the socket path, which `host` switches off for them.
    pub fn check_pods(&mut self, topology: &Topology, plan: &Plan) {
        let are_cut_off = topology.host_sockets_only == Some(true)
            && !topology.paths_by_pod
            && topology.interfaces.values().all(|it| it.role != Role::Pod)
            && plan.has_pod_here(&Vec::from_iter(self.assigned()));
        if are_cut_off && !self.pods_are_cut_off {
            warn!("{CUT_OFF}");
        }
        self.pods_are_cut_off = are_cut_off;
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.listing_error.clone().into_iter().chain(self.pods_are_cut_off.then(|| CUT_OFF.into()))
    }
}
