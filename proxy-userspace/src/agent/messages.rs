//! What the other threads tell the datapath thread.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    sync::mpsc::{self, Receiver, Sender},
    time::Instant,
};

use ipnet::IpNet;

use crate::{
    cluster::{facts::Change, node::Node, peers::Peers},
    datapath::TcReport,
    host::network::{NetnsId, Network},
    plan::{Interest, OutliersByService, Plan},
    pod_paths,
};

pub enum Message {
    Cluster(Change),
    NodeAddresses(NodeAddresses),
    /// Where ClusterIPs come from. Empty if the cluster does not say.
    ServiceRanges(Vec<IpNet>),
    Peers(Peers),
    /// The node's interfaces, or why they cannot be listed.
    Network(Result<Network, String>),
    /// The pods whose interfaces may be hooked at once.
    StartedPods(BTreeSet<NetnsId>),
    /// The backends that outlier detection wants the pools of.
    Interest(Interest),
    Outliers(OutliersByService),
    /// What a round of the interfaces' thread has found.
    Hooked(Box<TcReport>),
    Question(Question),
}

/// What the Node says.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct NodeAddresses {
    /// Those that `--nodeport-addresses=primary` means.
    pub primary: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
}

impl NodeAddresses {
    pub fn of(node: &Node) -> Self {
        Self { primary: node.primary_addresses.clone(), pod_cidrs: node.pod_cidrs.clone() }
    }
}

/// A command's query, to be answered from the plan.
pub type Question = Box<dyn FnOnce(&Plan) + Send>;

pub struct Arrival {
    pub message: Message,
    pub at: Instant,
}

/// Where the cluster's thread sends what it learns.
pub struct Recipients {
    pub datapath: Mailbox,
    pub pods: pod_paths::Outbox,
}

#[derive(Clone)]
pub struct Mailbox(Sender<Arrival>);

impl Mailbox {
    pub fn open() -> (Self, Receiver<Arrival>) {
        let (sender, arrivals) = mpsc::channel();
        (Self(sender), arrivals)
    }

    pub fn send(&self, message: Message) {
        // If the datapath thread is gone, health says so.
        let _ = self.0.send(Arrival { message, at: Instant::now() });
    }
}
