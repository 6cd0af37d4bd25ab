//! The tables of direct server return: the cluster's nodes, and those with which it fails.

use std::net::IpAddr;

use anyhow::Result;
use proxy_common::{Address, DsrTrials, NodeId, NodeKey};

use super::{mirror::Mirror, specs, writer::WriteError};
use crate::{
    cluster::peers::Peers,
    datapath::bpf::{
        batch::Batched as _,
        map::{Hash, Maps},
    },
};

pub struct PeerTables {
    unwrapping: Mirror<Hash<NodeKey, Address>>,
    by_address: Mirror<Hash<Address, NodeId>>,
    trials: Option<Hash<Address, DsrTrials>>,
}

impl PeerTables {
    pub fn new(maps: &Maps) -> Result<Self> {
        Ok(Self {
            unwrapping: Mirror::new(maps, &specs::DSR_NODES)?,
            by_address: Mirror::new(maps, &specs::NODE_ADDRESSES)?,
            trials: maps.optional(&specs::DSR_TRIALS)?,
        })
    }

    pub fn written(&self) -> Peers {
        let (unwrapping, by_address) = (&self.unwrapping.written, &self.by_address.written);
        Peers { unwrapping: unwrapping.clone(), by_address: by_address.clone() }
    }

    /// Returns whether open flows may now have to take another way.
    pub fn follow(&mut self, peers: &Peers) -> Result<bool, WriteError> {
        if self.by_address.written != peers.by_address {
            self.by_address.write(peers.by_address.clone())?;
        }
        if self.unwrapping.written == peers.unwrapping {
            return Ok(false);
        }
        self.unwrapping.write(peers.unwrapping.clone()).map(|()| true)
    }

    /// A warning about the nodes whose wrapped connections fail.
    pub fn failures(&self) -> Option<String> {
        let is_in_use = !self.unwrapping.written.is_empty();
        let trials: Vec<_> = self.trials.as_ref().filter(|_| is_in_use)?.entries().ok()?;
        let failing = trials.iter().filter(|(node, trials)| {
            trials.is_failing() && self.unwrapping.written.values().any(|it| it == node)
        });
        let mut nodes = Vec::<IpAddr>::from_iter(failing.take(8).map(|(node, _)| node.ip()));
        nodes.sort();
        let nodes = Vec::from_iter(nodes.iter().map(ToString::to_string));
        (!nodes.is_empty()).then(|| {
            format!(
                "direct server return by {} fails, so clients are served by direct, and backends see this node's address; let nodes send from the Services' addresses, let them reach each other on UDP port {} with their routes' whole MTU, and have NetworkPolicy admit the clients",
                nodes.join(", "),
                proxy_common::Forwarding::DSR_PORT
            )
        })
    }

    pub fn audit(&self) -> Result<()> {
        self.unwrapping.audit().and(self.by_address.audit())
    }
}
