//! Whether `--forwarding` has its effect on this node.

use proxy_common::{Counter, Forwarding, NodeId};

use super::findings::{Findings, Level};
use crate::{datapath::Inspection, host::network::Network};

const DIRECT: &str = "direct forwarding";
const DSR: &str = "direct server return";

pub fn examine(found: &mut Findings, datapath: &Inspection) {
    let modes = datapath.modes();
    if modes.forwarding == Forwarding::Stack {
        return;
    }
    match Network::read() {
        Ok(network) => found.warn(
            DIRECT,
            modes.stack_bound_uplinks(&network),
            "every uplink allows it, so forward rules apply only to this node's own backends",
        ),
        Err(_) => found.skip(DIRECT, "the interfaces cannot be listed"),
    }
    if modes.forwarding == Forwarding::Dsr {
        direct_server_return(found, datapath);
    }
}

fn direct_server_return(found: &mut Findings, datapath: &Inspection) {
    let nodes = datapath.peers().unwrapping;
    let has = |is_own| nodes.keys().any(|key| (key.node == NodeId::HERE) == is_own);
    let seen = datapath.dsr_findings();
    if let Some(failures) = seen.failure_warning() {
        found.note(DSR, Level::Warn, &failures);
    } else if !has(true) {
        found.note(DSR, Level::Warn, "this node has no address to wrap from; give its Node an InternalIP, and let the agent list and watch nodes");
    } else if !has(false) {
        found.note(DSR, Level::Warn, "no other node takes wrapped packets, so their backends are served by direct; run them with --forwarding=dsr too");
    } else if let Some(unverified) = seen.unverified_warning() {
        found.note(DSR, Level::Warn, &unverified);
    } else if datapath.counter(Counter::WrappedAnswered) == 0 {
        found.skip(DSR, "no TCP client has yet completed a wrapped handshake by this node");
    } else {
        found.ok(DSR, "clients have heard other nodes' replies, and no node's fail");
    }
}
