//! The tables of direct server return: the cluster's nodes, and what has been seen of them.

use std::cell::LazyCell;

use anyhow::Result;
use foldhash::HashSet;
use proxy_common::{Address, NodeId, NodeKey};

use super::{
    mirror::Mirror,
    specs,
    trials::{DsrFindings, Trials},
    writer::WriteError,
};
use crate::{
    cluster::peers::Peers,
    datapath::bpf::map::{Hash, Maps},
    host::clock,
    plan::Plan,
};

pub struct PeerTables {
    unwrapping: Mirror<Hash<NodeKey, Address>>,
    by_address: Mirror<Hash<Address, NodeId>>,
    pub trials: Trials,
}

impl PeerTables {
    pub fn new(maps: &Maps) -> Result<Self> {
        Ok(Self {
            unwrapping: Mirror::new(maps, &specs::DSR_NODES)?,
            by_address: Mirror::new(maps, &specs::NODE_ADDRESSES)?,
            trials: Trials::new(maps)?,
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

    pub fn findings(&self) -> DsrFindings {
        let unwrapping = LazyCell::new(|| HashSet::from_iter(self.unwrapping.written.values()));
        self.trials.findings(|node| unwrapping.contains(node), clock::monotonic_seconds())
    }

    /// Forgets the trials of nodes that have gone, and of addresses that are no longer wrapped for.
    pub fn prune_trials(&mut self, plan: &Plan) {
        let wrapped = LazyCell::new(|| {
            let wrapped = plan.targets().filter(|(_, target)| target.is_dsr());
            HashSet::from_iter(wrapped.map(|(frontend, _)| frontend.address))
        });
        self.trials.retain(|key| {
            self.by_address.written.contains_key(&key.node)
                && (key.is_whole_node() || wrapped.contains(&key.frontend))
        });
    }

    pub fn audit(&self) -> Result<()> {
        self.unwrapping.audit().and(self.by_address.audit())
    }
}
