//! Taking over kube-proxy's open connections, once, when a node first serves Services.

use anyhow::{Context as _, Result};
use proxy_common::{Address, Frontend, Interface, Protocol};
use tracing::info;

use super::{
    flows::{
        keeper::FlowKeeper,
        kube_proxy::{self, Ends},
    },
    tables::kernel::Tables,
};
use crate::host::{clock, conntrack, routes, topology::Topology};

/// Adds a flow for each conntrack entry that was made for one of our frontends, and has none yet.
/// A UDP flow is ours from that moment, and keeps its source only if its backend's interface has a
/// hook, so `hook_pods` comes first.
pub fn adopt_connections(
    keeper: &mut FlowKeeper,
    tables: &Tables,
    topology: &Topology,
    hook_pods: impl FnOnce(),
) -> Result<()> {
    let service_port = |frontend: &Frontend| {
        let has_node_ports = tables.node.addresses.written.contains_key(&frontend.address);
        let node_port = || tables.set(&frontend.as_node_port()).filter(|_| has_node_ports);
        Some(tables.set(frontend).or_else(node_port)?.service_port)
    };
    // The node's own packets cross no ingress hook.
    let is_own = |address: &Address| {
        address.is_loopback_v4()
            || tables.node.addresses.written.contains_key(address)
            || topology.subnets.values().any(|own| own == address)
    };
    let (entries, now) =
        (conntrack::translated().context("cannot read conntrack")?, clock::monotonic_seconds());
    let others = entries.iter().filter(|entry| !is_own(&entry.original.source));
    let leads_to_pods = |device| {
        let mut hooked = topology.interfaces.values().map(|it| &it.interface);
        hooked.any(|it| it.owner == device && it.has(Interface::POD))
    };
    let pods = routes::behind(leads_to_pods).context("cannot list the node's routes")?;
    let flows = others.filter_map(|entry| {
        let client = entry.original.source.ip();
        let ends = Ends {
            service_port: service_port(&entry.original.frontend())?,
            is_local_pods: pods.iter().any(|network| network.contains(&client)),
        };
        Some(kube_proxy::flows(entry, ends, &topology.node, now))
    });
    let flows = Vec::from_iter(flows.flatten());
    if flows.iter().any(|flow| flow.protocol == Protocol::Udp as u8) {
        hook_pods();
    }
    let flows = keeper.import(&flows)?;
    if flows > 0 {
        info!(flows, "took over connections that kube-proxy had opened");
    }
    Ok(())
}

/// A connection may close after conntrack was read and before its flow was there to see it. That
/// flow would stay established for a day, and keep the port's next connection from being balanced.
pub fn forget_ended(keeper: &FlowKeeper) -> Result<()> {
    let entries = conntrack::translated().context("cannot read conntrack")?;
    keeper.forget(entries.iter().filter_map(kube_proxy::ended))
}
