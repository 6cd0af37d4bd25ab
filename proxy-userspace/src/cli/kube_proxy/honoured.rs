//! The settings of kube-proxy's that have an effect here.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::PathBuf,
};

use proxy_common::Balance;

use crate::{
    cli::flags::{Cluster, Places},
    host::{kube_proxy::METRICS_PORT, nat::NatRules, node_ports::AddressRule},
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    #[default]
    Iptables,
    Ipvs,
    Nftables,
}

/// What the settings come to.
#[derive(Debug, Default, PartialEq)]
pub struct Honoured {
    pub(super) kubeconfig: Option<PathBuf>,
    pub(super) node_name: Option<String>,
    pub(super) health_address: Option<SocketAddr>,
    pub(super) metrics_address: Option<SocketAddr>,
    pub(super) mode: Mode,
    pub(super) node_ports: Vec<AddressRule>,
    pub(super) no_localhost: bool,
    pub(super) bind_address: Option<IpAddr>,
    pub balance: Option<Balance>,
    pub no_external_ips: bool,
    pub nat: NatRules,
    pub json_logs: bool,
    pub debug_logs: bool,
    /// One for each setting that has no effect here.
    pub warnings: Vec<String>,
}

impl Honoured {
    /// Fills in the flags that were left out.
    pub fn fill(&self, cluster: &mut Cluster, places: &mut Places) {
        let on_ipv6 = self.bind_address.filter(IpAddr::is_ipv6);
        let metrics = on_ipv6.map(|_| (Ipv6Addr::LOCALHOST, METRICS_PORT).into());
        cluster.api.kubeconfig = cluster.api.kubeconfig.take().or(self.kubeconfig.clone());
        cluster.hostname_override = cluster.hostname_override.take().or(self.node_name.clone());
        places.healthz_bind_address = places.healthz_bind_address.or(self.health_address);
        places.metrics_bind_address =
            places.metrics_bind_address.or(self.metrics_address).or(metrics);
    }

    /// As kube-proxy had them in its mode, so that a move opens no new address.
    pub fn node_ports(&self, flag: Vec<AddressRule>) -> Vec<AddressRule> {
        let by_mode = Vec::from_iter((self.mode == Mode::Nftables).then_some(AddressRule::Primary));
        [flag, self.node_ports.clone()].into_iter().find(|it| !it.is_empty()).unwrap_or(by_mode)
    }

    pub fn has_loopback_node_ports(&self, rules: &[AddressRule]) -> bool {
        rules.contains(&AddressRule::Localhost)
            || (self.mode == Mode::Iptables && !self.no_localhost)
    }

    pub fn primary_address(&self) -> Option<IpAddr> {
        self.bind_address.filter(|it| !it.is_unspecified())
    }
}
