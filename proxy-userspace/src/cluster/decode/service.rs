use std::net::IpAddr;

use k8s_openapi::api::core::v1;
use proxy_common::Family;
use serde::Deserialize;

use super::{
    encoded::{Encoded, Identity},
    envelope::Encoding,
    metadata::{Metadata, RawPort},
    protobuf::message,
    text::{Text, lenient_ip, lenient_range, text},
    watched::{Selector, Watched},
};
use crate::cluster::facts::{Annotation, Exposure, Kind, Service, TrafficPolicy};

const DEFAULT_AFFINITY_SECONDS: u32 = 10_800;

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct RawService<'a> {
    metadata: Metadata<'a>,
    spec: ServiceSpec<'a>,
    status: Option<ServiceStatus<'a>>,
}
message!(RawService<'a> { 1 => metadata, 2 => spec, 3 => status });

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct ServiceStatus<'a> {
    load_balancer: Option<Balancer<'a>>,
}
message!(ServiceStatus<'a> { 1 => load_balancer });

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Balancer<'a> {
    ingress: Option<Vec<Ingress<'a>>>,
}
message!(Balancer<'a> { 1 => ingress });

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Ingress<'a> {
    ip: Option<Text<'a>>,
    ip_mode: Option<Text<'a>>,
}
message!(Ingress<'a> { 1 => ip, 3 => ip_mode });

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct ServiceSpec<'a> {
    r#type: Option<Text<'a>>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<Text<'a>>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<Text<'a>>>,
    ports: Option<Vec<RawPort<'a>>>,
    internal_traffic_policy: Option<Text<'a>>,
    session_affinity: Option<Text<'a>>,
    session_affinity_config: Option<AffinityConfig>,
    external_traffic_policy: Option<Text<'a>>,
    #[serde(rename = "externalIPs")]
    external_ips: Option<Vec<Text<'a>>>,
    load_balancer_source_ranges: Option<Vec<Text<'a>>>,
    health_check_node_port: Option<u16>,
}
message!(ServiceSpec<'a> {
    1 => ports, 3 => cluster_ip, 4 => r#type, 5 => external_ips, 7 => session_affinity,
    9 => load_balancer_source_ranges, 11 => external_traffic_policy, 12 => health_check_node_port,
    14 => session_affinity_config, 18 => cluster_ips, 22 => internal_traffic_policy,
});

#[derive(Default, Deserialize)]
struct AffinityConfig {
    #[serde(rename = "clientIP")]
    client_ip: Option<ClientIpConfig>,
}
message!(AffinityConfig { 1 => client_ip });

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ClientIpConfig {
    timeout_seconds: Option<u32>,
}
message!(ClientIpConfig { 1 => timeout_seconds });

impl Watched for Service {
    const KIND: Kind = Kind::Service;
    const ENCODING: Encoding = Encoding::Protobuf;
    type Api = v1::Service;

    /// Headless Services are dropped here instead: servers before 1.31 refuse that field selector.
    fn selector(_: &str) -> Selector {
        Selector::Labels("!service.kubernetes.io/service-proxy-name")
    }

    fn decode(object: Encoded<'_>, _: &str) -> Result<(Identity, Option<Self>), String> {
        let raw: RawService<'_> = object.parse()?;
        let RawService { metadata, spec, .. } = &raw;
        let ignored = metadata.labels.as_ref().is_some_and(|labels| labels.proxy_name.is_some())
            || text(&spec.r#type) == Some("ExternalName")
            || matches!(text(&spec.cluster_ip), None | Some("" | "None"));
        let service = if ignored { None } else { Some(service(&raw)?) };
        Ok((raw.metadata.identity(), service))
    }
}

fn service(raw: &RawService<'_>) -> Result<Service, String> {
    let RawService { metadata, spec, .. } = raw;
    let mut cluster_ips: Vec<IpAddr> = Vec::new();
    for written in spec.cluster_ip.iter().chain(spec.cluster_ips.iter().flatten()) {
        let address = lenient_ip(&written.0)
            .filter(|address| !address.is_loopback() && !address.is_unspecified())
            .ok_or_else(|| format!("{:?} cannot be a ClusterIP", written.0))?;
        if cluster_ips.iter().all(|&known| Family::of(known) != Family::of(address)) {
            cluster_ips.push(address);
        }
    }
    let ports = spec.ports.as_deref().unwrap_or_default();
    let timeout = || spec.session_affinity_config.as_ref()?.client_ip.as_ref()?.timeout_seconds;
    let annotations = metadata.annotations.as_ref();
    Ok(Service {
        uid: metadata.uid.0.as_ref().into(),
        ports: ports.iter().filter_map(RawPort::usable).collect(),
        unserved_ports: ports
            .iter()
            .filter_map(|port| port.port.filter(|_| port.protocol().is_none()))
            .collect(),
        internal_policy: policy(&spec.internal_traffic_policy),
        path: Annotation::parse(annotations.and_then(|all| text(&all.path))),
        outlier_detection: Annotation::parse(
            annotations.and_then(|all| text(&all.outlier_detection)),
        ),
        balance: Annotation::parse(annotations.and_then(|all| text(&all.balance))),
        forwarding: Annotation::parse(annotations.and_then(|all| text(&all.forwarding))),
        exposure: exposure(raw, &cluster_ips).map(Box::new),
        affinity_seconds: match text(&spec.session_affinity) {
            Some("ClientIP") => timeout().unwrap_or(DEFAULT_AFFINITY_SECONDS),
            _ => 0,
        },
        cluster_ips: cluster_ips.into(),
    })
}

fn policy(written: &Option<Text<'_>>) -> TrafficPolicy {
    if text(written) == Some("Local") { TrafficPolicy::Local } else { TrafficPolicy::Cluster }
}

/// Addresses and ranges that cannot be parsed are skipped, as in kube-proxy, and so are addresses of a
/// family that the Service lacks.
fn exposure(
    RawService { metadata, spec, status }: &RawService<'_>,
    cluster_ips: &[IpAddr],
) -> Option<Exposure> {
    let usable = |written: &str| {
        lenient_ip(written).filter(|it| cluster_ips.iter().any(|own| own.is_ipv4() == it.is_ipv4()))
    };
    let is_balanced = text(&spec.r#type) == Some("LoadBalancer");
    let external_ips: Box<[_]> =
        spec.external_ips.iter().flatten().filter_map(|it| usable(&it.0)).collect();
    if !is_balanced && text(&spec.r#type) != Some("NodePort") && external_ips.is_empty() {
        return None;
    }
    let ingress =
        status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    let policy = policy(&spec.external_traffic_policy);
    Some(Exposure {
        created: metadata.creation_timestamp.and_then(|time| time.0),
        policy,
        external_ips,
        balancer_ips: (ingress.into_iter().flatten())
            .filter(|it| is_balanced && matches!(text(&it.ip_mode), None | Some("VIP")))
            .filter_map(|it| usable(text(&it.ip)?))
            .collect(),
        source_ranges: (spec.load_balancer_source_ranges.iter().flatten())
            .filter_map(|it| lenient_range(&it.0))
            .collect(),
        health_port: (spec.health_check_node_port)
            .filter(|&port| port != 0 && is_balanced && policy == TrafficPolicy::Local),
    })
}
