//! What the other threads tell the tracker's.

use std::collections::{BTreeMap, BTreeSet};

use proxy_common::{Interface, Path};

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
    /// That of a pod which is not decided on. `None` while the first lists may yet show a mesh.
    pub(super) default_path: Option<Path>,
}

/// `refused` are the interfaces that could not be hooked. One that is about to be counts as hooked,
/// since its pod's SYN is then only late.
pub fn pod_interfaces(
    network: &Network,
    topology: &Topology,
    refused: &BTreeSet<u32>,
    services_are_listed: bool,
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
    let default_path = match topology.host_sockets_only {
        Some(true) => Some(Path::Packet),
        _ => services_are_listed.then_some(Path::Socket),
    };
    PodInterfaces { coverage, default_path }
}
