//! What the operator has asked of the agent.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use ipnet::IpNet;
use proxy_common::OutlierDetection;

use super::{socket_lb::SocketLb, termination_log::TerminationLog};
use crate::{
    cluster::client::ApiAccess,
    datapath::FlowLimit,
    host::{
        kube_proxy::ProxyPorts,
        network::Network,
        topology::{NetworkSettings, Topology},
    },
    plan::Size,
};

/// Where Services come from.
#[derive(Clone, Debug)]
pub enum Source {
    Api(ApiAccess),
    Files(PathBuf),
}

#[derive(Clone, Debug)]
pub struct TaintPolicy {
    pub enabled: bool,
    pub key: String,
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub source: Source,
    pub node_name: String,
    pub health_address: SocketAddr,
    pub metrics_address: SocketAddr,
    pub cgroup_root: Option<PathBuf>,
    pub pin_dir: PathBuf,
    pub health_timeout: Duration,
    pub limit: Size,
    pub flows: FlowLimit,
    pub socket_lb: SocketLb,
    pub outlier_detection: OutlierDetection,
    /// How many Services may have series of their own.
    pub service_metrics: usize,
    pub network: NetworkSettings,
    /// `None` allows every externalIP.
    pub external_ip_ranges: Option<Box<[IpNet]>>,
    pub taint: TaintPolicy,
    pub termination_log: TerminationLog,
}

impl Settings {
    pub(super) fn proxy_ports(&self) -> ProxyPorts {
        ProxyPorts { health: self.health_address, metrics: self.metrics_address }
    }

    /// With all that the flags decide, since even the first is written to tables that may be serving.
    pub(super) fn topology(&self, network: &Network, primary: Option<&[IpAddr]>) -> Topology {
        Topology {
            paths_by_pod: self.socket_lb == SocketLb::Auto,
            outlier_detection: self.outlier_detection,
            ..Topology::new(network, &self.network, primary)
        }
    }
}
