//! Decides, for each pod, whether the socket hooks translate its sockets or leave them to the
//! packet path.
//!
//! The socket path rewrites an address before the pod's own routes and rules see it, so a pod that
//! has any belongs on the packet path. Pods are found among the node's processes, before they
//! connect. The hooks first know one by its cgroup, and then report its network namespace's cookie.

mod decision;
mod directory;
mod evidence;
mod identity;
mod inbox;
mod lookout;
mod member;
mod notices;
mod roster;
mod sight;
mod tracker;

pub use self::{
    decision::PodReport,
    directory::PodNames,
    identity::{Cgroups, Identity, Netns},
    inbox::{Inbox, Input, Outbox, PodInterfaces, pod_interfaces},
    sight::Sight,
    tracker::{Observer, Tracker},
};
