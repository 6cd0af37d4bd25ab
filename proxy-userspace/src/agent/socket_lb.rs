//! `--socket-lb`: whose sockets the socket hooks translate.

use clap::ValueEnum;
use proxy_common::Interface;

use crate::{health::observations::Mode, host::topology::Topology, plan::Plan};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SocketLb {
    /// The node's, and those of each pod that has no routing or interception of its own
    Auto,
    /// The node's and its pods'
    All,
    /// The node's alone. Pods take the packet path, so that a sidecar sees the Service's address
    Host,
}

/// Why the node's pods must be masqueraded, which only the packet path does.
fn masquerade(topology: &Topology) -> Option<&'static str> {
    if topology.masquerade_all {
        return Some("masqueradeAll is set");
    }
    let has_stranger =
        topology.interfaces.values().any(|it| it.interface.has(Interface::NOT_LOCAL));
    has_stranger.then_some("detectLocalMode leaves out a pod's interface")
}

impl SocketLb {
    /// Whether pods are left alone, or under `auto` those that are not known yet. `None` while
    /// that depends on Services that are not listed yet.
    pub fn host_only(self, plan: &Plan, topology: &Topology) -> Option<bool> {
        match self {
            Self::Auto if masquerade(topology).is_some() => Some(true),
            Self::Auto => plan.is_complete().then(|| plan.mesh().is_some()),
            Self::All | Self::Host => Some(self == Self::Host),
        }
    }

    /// `topology` is what the datapath has.
    pub fn mode(self, plan: &Plan, topology: &Topology) -> Mode {
        let reason = match (self, masquerade(topology), plan.mesh()) {
            (Self::All, Some(cause), _) => {
                format!("set by --socket-lb, so pods' sockets are not masqueraded, though {cause}")
            }
            (Self::All | Self::Host, ..) => "set by --socket-lb".into(),
            (Self::Auto, Some(cause), _) => {
                format!("{cause}, and only the packet path masquerades")
            }
            (Self::Auto, ..) if !plan.is_complete() => "kept until the Services are listed".into(),
            (Self::Auto, _, Some(mesh)) => {
                format!("chosen for each pod, and a new one takes the packet path until it is known, because {mesh}")
            }
            (Self::Auto, ..) => "chosen for each pod, and a new one takes the socket path until it is known, because no known mesh has a control plane here".into(),
        };
        let value = if topology.host_sockets_only == Some(true) { "host" } else { "all" };
        Mode { value, reason, is_degraded: false }
    }
}
