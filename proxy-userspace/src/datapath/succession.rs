//! Taking over the connections that are open when a node first serves Services.

use anyhow::{Context as _, Result};
use ipnet::IpNet;
use proxy_common::{Address, Frontend, Interface, Protocol};
use tracing::info;

use super::{
    flows::{
        keeper::FlowKeeper,
        kube_proxy::{self, Ends},
    },
    tables::kernel::Tables,
};
use crate::host::{
    clock,
    conntrack::{self, Entry},
    routes,
    topology::Topology,
};

/// Adds a flow for each conntrack entry that was made for one of our frontends, and has none yet.
/// A UDP flow is ours from that moment, and keeps its source only if its backend's interface has a
/// hook, so `hook_pods` comes first. Any other entry on one of our ports has that port reserved.
pub fn adopt_connections(
    keeper: &mut FlowKeeper,
    tables: &Tables,
    topology: &Topology,
    hook_pods: impl FnOnce(),
) -> Result<()> {
    let node = Node::read(tables, topology)?;
    let matters = |entry: &Entry| node.may_clash(entry) || node.ends(entry).is_some();
    let entries = conntrack::entries(|entry| !entry.phase.is_closed() && matters(entry))
        .context("cannot read conntrack")?;
    let now = clock::monotonic_seconds();
    let flows = entries
        .iter()
        .filter_map(|entry| Some(kube_proxy::flows(entry, node.ends(entry)?, &topology.node, now)));
    let flows = Vec::from_iter(flows.flatten());
    if flows.iter().any(|flow| flow.protocol == Protocol::Udp as u8) {
        hook_pods();
    }
    let flows = keeper.import(&flows)?;
    if flows > 0 {
        info!(flows, "took over connections that kube-proxy had opened");
    }
    let others = entries.iter().filter(|entry| node.ends(entry).is_none());
    keeper.reserve(others.map(|entry| kube_proxy::reservation(entry, now)))
}

/// A connection may close after conntrack was read and before its flow was there to see it. That
/// flow would stay established for a day, and keep the port's next connection from being balanced.
pub fn forget_ended(keeper: &FlowKeeper) -> Result<()> {
    let entries = conntrack::entries(|entry| entry.has_destination_nat && entry.phase.is_closed())
        .context("cannot read conntrack")?;
    keeper.forget(entries.iter().map(kube_proxy::ended))
}

/// What is needed to tell whose a conntrack entry is.
struct Node<'a> {
    tables: &'a Tables,
    topology: &'a Topology,
    pods: Vec<IpNet>,
}

impl<'a> Node<'a> {
    fn read(tables: &'a Tables, topology: &'a Topology) -> Result<Self> {
        let leads_to_pods = |device| {
            let mut hooked = topology.interfaces.values().map(|it| &it.interface);
            hooked.any(|it| it.owner == device && it.has(Interface::POD))
        };
        let pods = routes::behind(leads_to_pods).context("cannot list the node's routes")?;
        Ok(Self { tables, topology, pods })
    }

    /// `None` unless kube-proxy made it for a frontend, and its packets cross an ingress hook. The
    /// node's own do not.
    fn ends(&self, entry: &Entry) -> Option<Ends> {
        let client = &entry.original.source;
        if !entry.has_destination_nat || self.is_own(client) {
            return None;
        }
        Some(Ends {
            service_port: self.service_port(&entry.original.frontend())?,
            is_local_pods: self.is_pods(client),
            may_clash: self.may_clash(entry),
        })
    }

    /// Whether the programs would have recorded it as a foreign flow, had they seen it open.
    fn may_clash(&self, entry: &Entry) -> bool {
        let leaving = entry.leaving();
        if leaving.protocol == Protocol::Sctp as u16 {
            return true;
        }
        let is_our_port = self.topology.node.is_masquerade_port(leaving.source_port)
            || leaving.source_port < Interface::FIRST_UNPRIVILEGED_PORT;
        let is_from_node = || {
            (leaving.source != entry.original.source || self.is_own(&leaving.source))
                && !self.is_own(&leaving.destination)
        };
        let is_tcp = leaving.protocol == Protocol::Tcp as u16;
        is_our_port && (is_from_node() || (is_tcp && self.is_pods(&leaving.destination)))
    }

    fn service_port(&self, frontend: &Frontend) -> Option<u64> {
        let has_node_ports = self.tables.node.addresses.written.contains_key(&frontend.address);
        let node_port = || self.tables.set(&frontend.as_node_port()).filter(|_| has_node_ports);
        Some(self.tables.set(frontend).or_else(node_port)?.service_port)
    }

    fn is_own(&self, address: &Address) -> bool {
        address.is_loopback_v4()
            || self.tables.node.addresses.written.contains_key(address)
            || self.topology.subnets.values().any(|own| own == address)
    }

    fn is_pods(&self, address: &Address) -> bool {
        self.pods.iter().any(|network| network.contains(&address.ip()))
    }
}
