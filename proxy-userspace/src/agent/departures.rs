//! The addresses that have left the cluster's Nodes, and that open connections may still be wrapped by.

use std::{
    collections::HashMap,
    mem,
    time::{Duration, Instant},
};

use proxy_common::{Address, NodeId, NodeKey};

use crate::cluster::peers::Peers;

/// Long enough for a node to be drained. The address may then go to another machine.
const GRACE: Duration = Duration::from_secs(300);

pub struct Departures {
    /// As the Nodes last had them.
    listed: Peers,
    departed: HashMap<Address, (NodeId, Instant)>,
    /// In each family, what this node last wrapped from. A network may admit no other of its addresses.
    sources: HashMap<NodeKey, Address>,
}

impl Departures {
    /// What an earlier agent had trusted, and the first list lacks, departs with that list.
    pub fn new(inherited: Peers) -> Self {
        Self { listed: inherited, departed: HashMap::new(), sources: HashMap::new() }
    }

    pub fn follow(&mut self, listed: Peers, now: Instant) {
        let gone =
            self.listed.by_address.iter().filter(|(it, _)| !listed.by_address.contains_key(it));
        self.departed.extend(gone.map(|(&address, &node)| (address, (node, now + GRACE))));
        self.departed.retain(|address, _| !listed.by_address.contains_key(address));
        let is_own =
            |(key, address): &(NodeKey, Address)| *key == NodeKey::new(NodeId::HERE, address);
        self.sources
            .extend(mem::replace(&mut self.listed, listed).unwrapping.into_iter().filter(is_own));
    }

    /// Returns whether any has lapsed.
    pub fn expire(&mut self, now: Instant) -> bool {
        self.departed.extract_if(|_, (_, until)| *until <= now).count() > 0
    }

    /// The listed ones, and those that have not lapsed.
    pub fn peers(&self) -> Peers {
        let mut peers = self.listed.clone();
        for (&address, &(node, _)) in &self.departed {
            peers.trust(address, node);
        }
        for (&key, &address) in &self.sources {
            if peers.by_address.get(&address) == Some(&NodeId::HERE) {
                peers.unwrapping.entry(key).or_insert(address);
            }
        }
        peers
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, net::IpAddr};

    use super::*;

    #[test]
    fn an_address_lapses_after_its_grace_which_no_later_list_prolongs() {
        let address = |host| Address::from(IpAddr::from([10, 0, 0, host]));
        let own = address(1);
        let trusted = BTreeSet::from_iter((1..=100).map(address));
        let inherited = Peers {
            by_address: trusted.iter().map(|&address| (address, NodeId::HERE)).collect(),
            unwrapping: [(NodeKey::new(NodeId::HERE, &own), own)].into(),
        };
        let (mut departures, now) = (Departures::new(inherited), Instant::now());
        for at in [now, now + GRACE / 2] {
            departures.follow(Peers::default(), at);
            assert!(!departures.expire(at));
            let peers = departures.peers();
            assert_eq!(Vec::from_iter(peers.unwrapping.into_values()), [own]);
            assert_eq!(BTreeSet::from_iter(peers.by_address.into_keys()), trusted);
        }
        assert!(departures.expire(now + GRACE));
        assert_eq!(departures.peers(), Peers::default());
    }
}
