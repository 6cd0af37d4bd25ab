use k8s_openapi::api::discovery;
use proxy_common::Family;
use serde::Deserialize;

use super::{
    encoded::{Encoded, Identity},
    envelope::Encoding,
    metadata::{Metadata, RawPort},
    protobuf::message,
    text::{Text, lenient_ip, text},
    watched::{Selector, Watched},
};
use crate::cluster::facts::{Endpoint, Fingerprint, Hint, Kind, Name, PodNames, Slice, ZoneHints};

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct RawSlice<'a> {
    metadata: Metadata<'a>,
    address_type: Text<'a>,
    ports: Option<Vec<RawPort<'a>>>,
    endpoints: Option<Vec<RawEndpoint<'a>>>,
}
message!(RawSlice<'a> { 1 => metadata, 2 => endpoints, 3 => ports, 4 => address_type });

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct RawEndpoint<'a> {
    addresses: Option<Vec<Text<'a>>>,
    conditions: Option<Conditions>,
    node_name: Option<Text<'a>>,
    hints: Option<Hints<'a>>,
    target_ref: Option<Reference<'a>>,
}
message!(RawEndpoint<'a> {
    1 => addresses, 2 => conditions, 4 => target_ref, 6 => node_name, 8 => hints,
});

#[derive(Default, Deserialize)]
#[serde(bound(deserialize = "'de: 'a"))]
struct Reference<'a> {
    kind: Option<Text<'a>>,
    name: Option<Text<'a>>,
    uid: Option<Text<'a>>,
}
message!(Reference<'a> { 1 => kind, 3 => name, 4 => uid });

#[derive(Clone, Copy, Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
    serving: Option<bool>,
    terminating: Option<bool>,
}
message!(Conditions { 1 => ready, 2 => serving, 3 => terminating });

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Hints<'a> {
    for_nodes: Option<Vec<Named<'a>>>,
    for_zones: Option<Vec<Named<'a>>>,
}
message!(Hints<'a> { 1 => for_zones, 2 => for_nodes });

#[derive(Default, Deserialize)]
struct Named<'a> {
    #[serde(borrow)]
    name: Text<'a>,
}
message!(Named<'a> { 1 => name });

impl Watched for Slice {
    const KIND: Kind = Kind::EndpointSlice;
    const ENCODING: Encoding = Encoding::Protobuf;
    type Api = discovery::v1::EndpointSlice;

    fn selector(_: &str) -> Selector {
        Selector::Labels("!service.kubernetes.io/headless")
    }

    fn decode(object: Encoded<'_>, node_name: &str) -> Result<(Identity, Option<Self>), String> {
        let raw: RawSlice<'_> = object.parse()?;
        let slice = slice(&raw, node_name);
        Ok((raw.metadata.identity(), slice))
    }
}

fn slice(raw: &RawSlice<'_>, node_name: &str) -> Option<Slice> {
    let labels = raw.metadata.labels.as_ref().filter(|labels| labels.headless.is_none())?;
    let owner = text(&labels.service_name).filter(|owner| !owner.is_empty())?;
    let family = Family::ALL.into_iter().find(|family| family.as_str() == raw.address_type.0)?;
    let trigger_time = raw.metadata.annotations.as_ref().and_then(|all| text(&all.trigger_time));
    // Sized at once, because memory that is given back by shrinking is seldom used again.
    let written = raw.endpoints.as_deref().unwrap_or_default();
    let mut endpoints = Vec::with_capacity(written.len());
    let mut pod_names = Vec::with_capacity(written.len());
    for raw in written {
        let is_of_family = |endpoint: &Endpoint| Family::of(endpoint.address) == family;
        let Some(endpoint) = endpoint(raw, node_name).filter(is_of_family) else { continue };
        let pod = raw.target_ref.as_ref().filter(|it| matches!(text(&it.kind), None | Some("Pod")));
        endpoints.push(endpoint);
        pod_names.push(pod.and_then(|pod| text(&pod.name)).unwrap_or_default());
    }
    Some(Slice {
        service: Name::new(&raw.metadata.namespace.0, owner),
        family,
        ports: raw.ports.iter().flatten().filter_map(RawPort::usable).collect(),
        endpoints: endpoints.into(),
        pod_names: PodNames::new(pod_names),
        triggered: trigger_time.and_then(|time| humantime::parse_rfc3339(time).ok()),
    })
}

fn fingerprint(written: &Option<Text<'_>>) -> Option<Fingerprint> {
    text(written).filter(|text| !text.is_empty()).map(Fingerprint::of)
}

fn endpoint(raw: &RawEndpoint<'_>, node_name: &str) -> Option<Endpoint> {
    let conditions = raw.conditions.unwrap_or_default();
    let hints = raw.hints.as_ref();
    let nodes = hints.and_then(|hints| hints.for_nodes.as_deref()).unwrap_or_default();
    let zones = hints.and_then(|hints| hints.for_zones.as_deref()).unwrap_or_default();
    Some(Endpoint {
        address: lenient_ip(&raw.addresses.as_ref()?.first()?.0)?,
        ready: conditions.ready.unwrap_or(true),
        serving: conditions.serving.unwrap_or(true),
        terminating: conditions.terminating.unwrap_or(false),
        local: text(&raw.node_name) == Some(node_name),
        node: fingerprint(&raw.node_name),
        pod: raw.target_ref.as_ref().and_then(|pod| fingerprint(&pod.uid)),
        node_hint: match nodes {
            [] => Hint::Absent,
            nodes if nodes.iter().any(|node| node.name.0 == node_name) => Hint::ForUs,
            _ => Hint::ForOthers,
        },
        zone_hints: (!zones.is_empty()).then(|| {
            ZoneHints(zones.iter().map(|zone| zone.name.0.as_ref().into()).collect()).into()
        }),
    })
}
