use std::net::IpAddr;

use k8s_openapi::api::core::v1;
use proxy_common::Family;
use serde::Deserialize;

use super::{
    encoded::{Encoded, Identity},
    envelope::Encoding,
    metadata::Metadata,
    protobuf::message,
    text::{Text, lenient_ip},
    watched::{Selector, Watched},
};
use crate::cluster::facts::Kind;

/// Ours, on a Node.
pub const CONDITION: &str = "ServiceProxyUnavailable";
/// That condition's reason on a sound node with direct server return. Any other mode or release
/// writes its own over it, so the claim cannot outlast a rollback.
pub const UNWRAPS: &str = "VerifiedDsr";

const MOST_OTHERS: usize = 16;

/// Any Node, as direct server return needs it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Peer {
    /// The primary ones.
    pub addresses: Vec<IpAddr>,
    /// Its further InternalIPs, one of which open connections may have had for the primary.
    pub others: Vec<IpAddr>,
    /// It says that it takes wrapped packets.
    pub unwraps: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct RawNode<'a> {
    metadata: Metadata<'a>,
    status: NodeStatus<'a>,
}
message!(RawNode<'a> { 1 => metadata, 3 => status });

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct NodeStatus<'a> {
    conditions: Vec<Condition<'a>>,
    addresses: Vec<NodeAddress<'a>>,
}
message!(NodeStatus<'a> { 4 => conditions, 5 => addresses });

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct Condition<'a> {
    r#type: Text<'a>,
    reason: Text<'a>,
}
message!(Condition<'a> { 1 => r#type, 5 => reason });

#[derive(Default, Deserialize)]
#[serde(default, bound(deserialize = "'de: 'a"))]
struct NodeAddress<'a> {
    r#type: Text<'a>,
    address: Text<'a>,
}
message!(NodeAddress<'a> { 1 => r#type, 2 => address });

impl Watched for Peer {
    const KIND: Kind = Kind::Node;
    const ENCODING: Encoding = Encoding::Protobuf;
    const WITHOUT_IT: Option<&str> = Some("no packet will be wrapped for direct server return");
    type Api = v1::Node;

    fn selector(_: &str) -> Selector {
        Selector::Labels("")
    }

    fn decode(object: Encoded<'_>, _: &str) -> Result<(Identity, Option<Self>), String> {
        let RawNode { metadata, status } = object.parse()?;
        let all = status.addresses.iter();
        let all = all.filter_map(|it| Some((&*it.r#type.0, lenient_ip(&it.address.0)?)));
        let addresses = primary_addresses(all.clone());
        let others = all.filter(|(kind, it)| *kind == "InternalIP" && !addresses.contains(it));
        let peer = Self {
            others: others.map(|(_, address)| address).take(MOST_OTHERS).collect(),
            addresses,
            unwraps: (status.conditions.iter())
                .any(|it| it.r#type.0 == CONDITION && it.reason.0 == UNWRAPS),
        };
        Ok((metadata.identity(), Some(peer)))
    }
}

/// Of a Node's addresses, each with its type: at most one of each family, internal before external.
pub fn primary_addresses<'a>(all: impl Iterator<Item = (&'a str, IpAddr)> + Clone) -> Vec<IpAddr> {
    let of_type = |wanted| all.clone().filter(move |(kind, _)| *kind == wanted).map(|(_, it)| it);
    let primary = |family| {
        of_type("InternalIP").chain(of_type("ExternalIP")).find(|&it| Family::of(it) == family)
    };
    Family::ALL.into_iter().filter_map(primary).collect()
}
