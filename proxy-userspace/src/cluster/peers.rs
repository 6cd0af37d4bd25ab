//! All of the cluster's Nodes, which only direct server return needs.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    sync::Arc,
};

use kube::Client;
use proxy_common::{Address, Family, NodeId, NodeKey};

use super::{
    decode::Peer,
    facts::{Decoded, Fingerprint, Name, Update},
    watch::{FirstList, Watch, WatchEvent},
};

/// As the programs' tables have them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Peers {
    /// This node, and those that packets may be wrapped for.
    pub unwrapping: HashMap<NodeKey, Address>,
    /// Those that wrapped packets are taken from.
    pub by_address: HashMap<Address, NodeId>,
}

impl Peers {
    /// Backends on further nodes are served without a wrapper.
    const MOST_NODES: usize = 8000;
    /// Of each table.
    pub const CAPACITY: usize = Family::ALL.len() * Self::MOST_NODES;

    fn new(nodes: &BTreeMap<Name, Arc<Peer>>, own_name: &str) -> Self {
        let id = |name: &Name| NodeId::other(Fingerprint::of(name.name()).number());
        let (own, others): (Vec<_>, Vec<_>) =
            nodes.iter().partition(|(name, _)| name.name() == own_name);
        let others = others.into_iter().map(|(name, peer)| (id(name), peer));
        let others = Vec::from_iter(others.take(Self::MOST_NODES - 1));
        // Two names may have one hash, and then their backends cannot be told apart.
        let mut names = HashMap::<_, u32>::new();
        nodes.keys().for_each(|name| *names.entry(id(name)).or_default() += 1);

        let mut peers = Self::default();
        let sources = own.iter().flat_map(|(_, peer)| &peer.addresses);
        let families = Vec::from_iter(sources.map(|&it| Family::of(it)));
        let own = own.into_iter().map(|(_, peer)| (NodeId::HERE, peer));
        let all = Vec::from_iter(others.into_iter().chain(own));
        for &(node, peer) in &all {
            for address in peer.addresses.iter().map(|&it| Address::from(it)) {
                peers.by_address.insert(address, node);
                // Others will soon stop trusting an address that our Node has lost, so it wraps no new flow.
                let has_source = families.contains(&Family::of(address.ip()));
                if node == NodeId::HERE || (has_source && peer.unwraps && names[&node] == 1) {
                    peers.unwrapping.insert(NodeKey::new(node, &address), address);
                }
            }
        }
        for &(node, peer) in all.iter().rev() {
            peer.others.iter().for_each(|&address| peers.trust(address.into(), node));
        }
        peers
    }

    /// As far as there is room.
    pub fn trust(&mut self, address: Address, node: NodeId) {
        if self.by_address.len() < Self::CAPACITY {
            self.by_address.entry(address).or_insert(node);
        }
    }
}

/// Delivers them all whenever one changes in a way that matters. Health does not depend on it.
pub async fn follow(client: &Client, own_name: &str, deliver: impl Fn(Peers)) -> Infallible {
    let mut known = BTreeMap::new();
    let usable = |object| if let Decoded::Usable(peer) = object { Some(peer) } else { None };
    let report = |event: WatchEvent<Peer>| {
        match event {
            WatchEvent::Update(Update::One(name, object)) => match usable(object) {
                peer if peer.as_ref() == known.get(&name) => return,
                Some(peer) => drop(known.insert(name, peer)),
                None => drop(known.remove(&name)),
            },
            WatchEvent::Update(Update::All(objects)) => {
                let nodes = objects.into_iter();
                known = nodes.filter_map(|(name, object)| Some((name, usable(object)?))).collect();
            }
            // Open connections need the nodes that were known.
            WatchEvent::Withheld | WatchEvent::Heard(_) | WatchEvent::Up | WatchEvent::Down(_) => {
                return;
            }
        }
        deliver(Peers::new(&known, own_name));
    };
    Watch::new(client.clone(), own_name, FirstList::Current, report).run().await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_wrapped_in_a_family_that_our_own_node_lacks() {
        let node = |name, addresses: &[&str]| {
            let addresses = addresses.iter().map(|it| it.parse().unwrap()).collect();
            (Name::new("", name), Arc::new(Peer { addresses, others: Vec::new(), unwraps: true }))
        };
        let nodes = [node("own", &["10.0.0.1"]), node("other", &["10.0.0.2", "fd00::2"])];
        let peers = Peers::new(&nodes.into(), "own");
        assert!(peers.unwrapping.values().all(Address::is_v4), "{peers:?}");
        assert_eq!((peers.unwrapping.len(), peers.by_address.len()), (2, 3));
    }

    #[test]
    fn nodes_whose_names_have_one_hash_are_trusted_but_get_no_wrapped_packets() {
        let mut seen = HashMap::new();
        let mut names = (0..).map(|number| format!("node-{number}"));
        let twins =
            names.find_map(|name| Some([seen.insert(Fingerprint::of(&name), name.clone())?, name]));
        let [first, second] = twins.unwrap();
        let all =
            [("own", false), ("dsr", true), ("plain", false), (&*first, true), (&*second, true)];
        let node = |(host, (name, unwraps)): (u8, (&str, bool))| {
            (
                Name::new("", name),
                Arc::new(Peer {
                    addresses: vec![[10, 0, 0, host].into()],
                    others: Vec::new(),
                    unwraps,
                }),
            )
        };
        let peers = Peers::new(&(1..).zip(all).map(node).collect(), "own");
        let mut unwrapping = Vec::from_iter(peers.unwrapping.values().map(|it| it.octets[15]));
        unwrapping.sort();
        assert_eq!((unwrapping, peers.by_address.len()), (vec![1, 2], 5));
    }
}
