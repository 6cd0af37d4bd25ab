//! The machine that the agent runs on.

pub mod bpffs;
pub mod cgroup;
pub mod clock;
pub mod conntrack;
pub mod conntrack_limits;
pub mod descriptors;
pub mod forwarding;
pub mod kube_proxy;
pub mod listener;
pub mod memory;
pub mod nat;
pub mod netfilter;
pub mod netlink;
pub mod netns;
pub mod network;
pub mod nfs;
pub mod node_ports;
pub mod preemption;
pub mod probe;
pub mod processes;
pub mod routes;
pub mod topology;
