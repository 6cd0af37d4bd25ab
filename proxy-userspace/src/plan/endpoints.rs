//! Endpoints with their pods' names and their places, for the commands.

use std::{net::IpAddr, sync::Arc};

use foldhash::HashMap;
use proxy_common::{Address, Protocol};
use serde::{Deserialize, Serialize};

use super::{key::service_key, planner::Plan};
use crate::cluster::{
    facts::{Endpoint, Name, Slice},
    lookup::ServiceFacts,
};

/// Bounds the agent's memory for one answer.
const MOST_LISTED: usize = 100_000;
/// CNIs route a node's pods by blocks of at least this many addresses.
const BLOCK_BITS: u32 = 4;
const SAMPLED_IN_A_BLOCK: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Place {
    Local,
    /// With a number that stands for that node.
    Remote(u32),
    /// On no node.
    External,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Located {
    pub address: IpAddr,
    pub pod: Option<String>,
    pub place: Place,
    /// Its Service's [`service_key`].
    pub service: u64,
    /// One on which it should answer.
    pub tcp_port: Option<u16>,
}

/// Which endpoints are wanted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Scope {
    Service(String),
    Pod(String),
    ThisNode,
    /// Enough ready ones to try every route that leads to one.
    Sample,
}

impl Plan {
    pub fn facts(&self, name: &Name) -> ServiceFacts {
        self.catalog.shared_facts(name)
    }

    /// Those that [`Scope::pick`] needs. This is quick, and that may not be.
    pub fn slices_for(&self, scope: &Scope) -> Vec<Arc<Slice>> {
        match scope {
            Scope::Service(name) => {
                Name::parse(name).map(|name| self.facts(&name).slices).unwrap_or_default()
            }
            _ => self.catalog.shared_slices(),
        }
    }
}

impl Scope {
    pub fn pick(&self, slices: &[Arc<Slice>]) -> Vec<Located> {
        let mut sampled = HashMap::default();
        let mut is_wanted = |endpoint: &Endpoint, pod: Option<&String>| match self {
            Self::Service(_) => true,
            Self::Pod(name) => pod == Some(name),
            Self::ThisNode => endpoint.local,
            Self::Sample if !endpoint.ready => false,
            Self::Sample => {
                let block =
                    u128::from_be_bytes(Address::from(endpoint.address).octets) >> BLOCK_BITS;
                let count = sampled.entry((endpoint.node, block)).or_insert(0_u8);
                *count = count.saturating_add(1);
                *count <= SAMPLED_IN_A_BLOCK
            }
        };
        let all = slices.iter().flat_map(|slice| {
            let port = slice.ports.iter().find(|port| port.protocol == Protocol::Tcp);
            let service = service_key(&slice.service);
            slice.named_endpoints().map(move |(endpoint, pod)| (endpoint, pod, port, service))
        });
        let located = all.filter_map(|(endpoint, pod, port, service)| {
            let pod = pod.map(|name| name.to_string());
            is_wanted(endpoint, pod.as_ref()).then(|| Located {
                address: endpoint.address,
                pod,
                service,
                place: match endpoint.node {
                    _ if endpoint.local => Place::Local,
                    Some(node) => Place::Remote(node.number()),
                    None => Place::External,
                },
                tcp_port: port.map(|port| port.number),
            })
        });
        located.take(MOST_LISTED).collect()
    }
}
