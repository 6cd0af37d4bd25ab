//! The ranges that ClusterIPs come from, which Kubernetes publishes since 1.33.

use std::{collections::BTreeMap, convert::Infallible};

use ipnet::IpNet;
use k8s_openapi::api::networking::v1;
use kube::Client;
use serde_json::Value;

use super::{
    decode::{self, Encoded, Encoding, Identity, Selector, Watched},
    facts::{Decoded, Kind, Name, Update},
    watch::{FirstList, Watch, WatchEvent},
};

/// More than these are not guarded.
const LIMIT: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
struct ServiceCidr(Vec<IpNet>);

impl Watched for ServiceCidr {
    const KIND: Kind = Kind::ServiceCidr;
    const ENCODING: Encoding = Encoding::Json;
    const WITHOUT_IT: Option<&str> =
        Some("packets for unused ClusterIPs and ports will leave by the default route");
    type Api = v1::ServiceCIDR;

    fn selector(_: &str) -> Selector {
        Selector::Labels("")
    }

    fn decode(object: Encoded<'_>, _: &str) -> Result<(Identity, Option<Self>), String> {
        let Encoded::Json(json) = object else { return Err("JSON was asked for".into()) };
        let object: Value = decode::parse(json)?;
        let field = |name| object["metadata"][name].as_str().unwrap_or_default();
        let identity = Identity {
            name: Name::new("", field("name")),
            version: field("resourceVersion").into(),
        };
        Ok((identity, Some(Self(decode::cidrs(&object["spec"]["cidrs"])))))
    }
}

/// Delivers all ranges whenever one changes. Health does not depend on it.
pub async fn follow(client: &Client, deliver: impl Fn(Vec<IpNet>)) -> Infallible {
    let mut known = BTreeMap::new();
    let report = |event| {
        let objects: Vec<(Name, Decoded<ServiceCidr>)> = match event {
            WatchEvent::Update(Update::One(name, object)) => vec![(name, object)],
            WatchEvent::Update(Update::All(objects)) => {
                known.clear();
                objects
            }
            WatchEvent::Withheld => {
                known.clear();
                Vec::new()
            }
            WatchEvent::Heard(_) | WatchEvent::Up | WatchEvent::Down(_) => return,
        };
        for (name, object) in objects {
            match object {
                Decoded::Usable(object) => known.insert(name, object),
                _ => known.remove(&name),
            };
        }
        deliver(known.values().flat_map(|it| it.0.iter().map(IpNet::trunc)).take(LIMIT).collect());
    };
    Watch::new(client.clone(), "", FirstList::Current, report).run().await
}
