//! Carries on the connections that kube-proxy has left in conntrack. Pure.

use proxy_common::{Connection, Flow, Interface, Phase, Protocol};

use crate::host::conntrack::Entry;

/// What the node knows of an entry's two ends.
#[derive(Clone, Copy)]
pub struct Ends {
    pub service_port: u64,
    pub is_local_pods: bool,
    /// One of our flows could be given the tuple with which it leaves.
    pub may_clash: bool,
}

/// The flows that stand for `entry`, which is open.
pub fn flows(entry: &Entry, ends: Ends, node: &Interface, now: u32) -> Vec<Flow> {
    let Entry { original, reply, .. } = entry;
    let mut state = state(entry, now);
    let is_masqueraded = reply.destination != original.source;
    if original.protocol != Protocol::Udp as u16 {
        // Netfilter cannot be made to let go of it. We only leave it alone, and its masquerade port.
        let passed = Flow::untranslated(original, Flow::NETFILTERS, state);
        let port = (is_masqueraded || ends.may_clash).then(|| reservation(entry, now));
        return [passed].into_iter().chain(port).collect();
    }
    // Its socket is about to send to the backend directly, and a flow would take the replies.
    if ends.is_local_pods && !is_masqueraded {
        return Vec::new();
    }
    (state.phase, state.backend.has_sent) = (Phase::ESTABLISHED, entry.is_answered.into());
    let kind = if is_masqueraded { Flow::OUTSIDE } else { Flow::OUTSIDE_KEPT };
    // The backend sees the source that it has seen. The node's stack sees another port, since the
    // old entry would take replies to the client's own.
    vec![Flow {
        backend: reply.source,
        backend_port: reply.source_port,
        inner_port: node.counterpart(original.source_port),
        masquerade: reply.destination,
        masquerade_port: reply.destination_port,
        masqueraded: 1,
        service_port: ends.service_port,
        ..Flow::untranslated(original, kind, state)
    }]
}

/// The flow that stood for `entry`, which has closed.
pub fn ended(entry: &Entry) -> Flow {
    Flow::untranslated(&entry.original, Flow::NETFILTERS, Connection::new(entry.phase, 0, 0))
}

/// A foreign flow that changes nothing, and keeps ours off the tuple with which `entry` leaves.
pub fn reservation(entry: &Entry, now: u32) -> Flow {
    let leaving = entry.leaving();
    let flow = Flow::untranslated(&leaving, Flow::FOREIGN, state(entry, now));
    Flow { masquerade_port: leaving.source_port, masqueraded: 1, ..flow }
}

fn state(entry: &Entry, now: u32) -> Connection {
    let mut state = Connection::new(entry.phase, now, entry.seconds_left);
    state.is_assured = entry.is_assured.into();
    state
}
