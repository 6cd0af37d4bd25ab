//! Short ways to write facts in tests.

use std::net::Ipv4Addr;

use proxy_common::{Family, Frontend, Protocol};

use crate::cluster::facts::{
    Endpoint, Exposure, Hint, Name, Port, Service, Slice, TrafficPolicy, ZoneHints,
};

/// A ready endpoint at 10.0.0.N, written as N and then words that alter it.
pub fn endpoint(text: &str) -> Endpoint {
    let mut words = text.split(' ');
    let mut e = Endpoint {
        address: Ipv4Addr::new(10, 0, 0, words.next().unwrap().parse().unwrap()).into(),
        ready: true,
        serving: true,
        terminating: false,
        local: false,
        node: None,
        pod: None,
        node_hint: Hint::Absent,
        zone_hints: None,
    };
    for word in words {
        match word {
            "unready" => (e.ready, e.serving) = (false, false),
            "terminating" => (e.ready, e.terminating) = (false, true),
            "stopped" | "published" => e.serving = false,
            "local" => e.local = true,
            "node=us" => e.node_hint = Hint::ForUs,
            "node=other" => e.node_hint = Hint::ForOthers,
            zone => {
                e.zone_hints =
                    Some(ZoneHints([zone.strip_prefix("zone=").unwrap().into()].into()).into())
            }
        }
    }
    e
}

pub fn name(name: &str) -> Name {
    Name::new("test", name)
}

pub fn port(protocol: Protocol, number: u16) -> Port {
    Port { name: "main".into(), protocol, number, node_port: 0 }
}

/// The one frontend of [`service`]`(host)`.
pub fn frontend(host: u8) -> Frontend {
    Frontend::new(proxy_common::Address::v4(Ipv4Addr::new(10, 96, 0, host)), 80, Protocol::Tcp)
}

pub fn service(host: u8) -> Service {
    Service {
        uid: "".into(),
        cluster_ips: [frontend(host).address.ip()].into(),
        ports: [port(Protocol::Tcp, 80)].into(),
        unserved_ports: Box::default(),
        internal_policy: TrafficPolicy::Cluster,
        affinity_seconds: 0,
        path: Default::default(),
        outlier_detection: Default::default(),
        balance: Default::default(),
        forwarding: Default::default(),
        exposure: None,
    }
}

/// One externalIP, of a Service that was created at second `created`.
pub fn exposure(address: impl Into<std::net::IpAddr>, created: u64) -> Exposure {
    Exposure {
        created: Some(std::time::UNIX_EPOCH + std::time::Duration::from_secs(created)),
        policy: TrafficPolicy::Cluster,
        external_ips: [address.into()].into(),
        balancer_ips: Box::default(),
        source_ranges: Box::default(),
        health_port: None,
    }
}

pub fn slice(service: &str, endpoints: impl IntoIterator<Item = Endpoint>) -> Slice {
    Slice {
        service: name(service),
        family: Family::V4,
        ports: [port(Protocol::Tcp, 8080), port(Protocol::Udp, 8080)].into(),
        endpoints: endpoints.into_iter().collect(),
        pod_names: Default::default(),
        triggered: None,
    }
}
