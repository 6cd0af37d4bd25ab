//! The frontends that a Service has.

use std::net::IpAddr;

use proxy_common::{Family, Frontend};

use crate::cluster::facts::{Port, Service};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
    ExternalIp,
    Balancer,
}

impl FrontendKind {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::ClusterIp => "ClusterIP",
            Self::NodePort => "NodePort",
            Self::ExternalIp => "externalIP",
            Self::Balancer => "load balancer",
        }
    }
}

/// A port's frontends in one family. Balancer addresses come last, so that their source ranges
/// hold for an address that is an externalIP too.
pub(super) fn frontends(
    service: &Service,
    cluster_ip: IpAddr,
    port: &Port,
) -> impl Iterator<Item = (FrontendKind, Frontend)> {
    let at = move |address: IpAddr, number| Frontend::new(address.into(), number, port.protocol);
    let exposed = service.exposure.iter().flat_map(move |exposure| {
        let node_port = (port.node_port != 0)
            .then(|| (FrontendKind::NodePort, at(cluster_ip, port.node_port).as_node_port()));
        let addresses = (exposure
            .external_ips
            .iter()
            .map(|address| (FrontendKind::ExternalIp, *address)))
        .chain(exposure.balancer_ips.iter().map(|address| (FrontendKind::Balancer, *address)))
        .filter(move |(_, address)| Family::of(*address) == Family::of(cluster_ip));
        node_port
            .into_iter()
            .chain(addresses.map(move |(kind, address)| (kind, at(address, port.number))))
    });
    [(FrontendKind::ClusterIp, at(cluster_ip, port.number))].into_iter().chain(exposed)
}

pub(super) fn cluster_ports(service: &Service) -> impl Iterator<Item = (IpAddr, &Port)> {
    service
        .cluster_ips
        .iter()
        .flat_map(|&address| service.ports.iter().map(move |port| (address, port)))
}

/// How many [`frontends`] all its ports have, without listing them.
pub(super) fn count(service: &Service) -> usize {
    let node_ports =
        service.ports.iter().filter(|it| it.node_port != 0 && service.exposure.is_some()).count();
    let in_family = |&cluster_ip: &IpAddr| {
        let external =
            service.external_addresses().filter(|&it| Family::of(it) == Family::of(cluster_ip));
        service.ports.len() * (1 + external.count()) + node_ports
    };
    service.cluster_ips.iter().map(in_family).sum()
}
