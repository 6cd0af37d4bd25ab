//! What the operator has asked of the agent.

use std::{net::SocketAddr, path::PathBuf, time::Duration};

use ipnet::IpNet;
use proxy_common::OutlierDetection;

use super::{socket_lb::SocketLb, termination_log::TerminationLog};
use crate::{
    cluster::client::ApiAccess,
    datapath::FlowLimit,
    host::{kube_proxy::ProxyPorts, topology::NetworkSettings},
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
}
