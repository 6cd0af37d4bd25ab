//! What the other threads tell the tracker's.

use std::collections::{BTreeMap, BTreeSet};

use proxy_common::Interface;

use super::decision::Coverage;
use crate::{
    cluster::{facts::Update, pods::Pod},
    datapath::PodTable,
    host::{
        network::{NetnsId, Network},
        topology::{Role, Topology},
    },
    pollable,
};

pub type Outbox = pollable::Sender<Input>;
pub type Inbox = pollable::Receiver<Input>;

pub enum Input {
    Table(Box<PodTable>),
    Interfaces(PodInterfaces),
    Pods(Update<Pod>),
    /// No Pods will come.
    NoPods,
}

/// The node's side of its pods' interfaces.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodInterfaces {
    pub(super) coverage: BTreeMap<NetnsId, Coverage>,
    /// A pod that is not decided on takes the packet path.
    pub(super) defaults_to_packets: bool,
}

/// `refused` are the interfaces that could not be hooked. One that is about to be counts as hooked,
/// since its pod's SYN is then only late.
pub fn pod_interfaces(
    network: &Network,
    topology: &Topology,
    refused: &BTreeSet<u32>,
) -> PodInterfaces {
    let mut coverage = BTreeMap::new();
    for (index, peer) in network.links.iter().filter_map(|(index, link)| Some((index, link.peer?)))
    {
        let hooked = topology.interfaces.get(index).filter(|hooked| {
            hooked.role != Role::Uplink
                && !hooked.interface.has(Interface::CLOSED)
                && !refused.contains(index)
        });
        let known = coverage.entry(peer).or_insert(Coverage::Unhooked);
        if let Some(hooked) = hooked {
            let is_masqueraded =
                topology.masquerade_all || hooked.interface.has(Interface::NOT_LOCAL);
            *known = if is_masqueraded { Coverage::Masqueraded } else { Coverage::Hooked };
        }
    }
    PodInterfaces { coverage, defaults_to_packets: topology.host_sockets_only == Some(true) }
}
