//! An outlier in words, for the log, Events and the commands.

use std::{fmt, net::SocketAddr, time::Duration};

use proxy_common::{Attempt, BackendKey, BackendStats, Protocol};
use serde::{Deserialize, Serialize};

use super::{case::Case, sensors::ProbeFailure};
use crate::cluster::facts::Name;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Standing {
    /// It gets no new connection.
    Ejected,
    /// It does not answer, and still gets connections.
    Failing,
}

impl Standing {
    pub const ALL: [Self; 2] = [Self::Ejected, Self::Failing];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Ejected => "ejected",
            Self::Failing => "failing",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OutlierReport {
    pub service: String,
    pub backend: SocketAddr,
    pub protocol: String,
    pub state: Standing,
    pub evidence: String,
    pub counts: Counts,
}

/// This node's connections to a backend since it came into use. For UDP, datagrams and their answers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Counts {
    pub tried: u64,
    pub established: u64,
    pub refused: u64,
    pub unreachable: u64,
    pub timed_out: u64,
}

impl OutlierReport {
    pub fn new(
        service: &Name,
        key: &BackendKey,
        state: Standing,
        evidence: String,
        stats: &BackendStats,
    ) -> Self {
        let [tried, established, refused, unreachable, timed_out] = stats.counts;
        Self {
            service: service.to_string(),
            backend: key.socket_addr(),
            protocol: key.protocol().as_str().into(),
            state,
            evidence,
            counts: Counts { tried, established, refused, unreachable, timed_out },
        }
    }

    pub fn protocol(&self) -> Option<Protocol> {
        Protocol::from_name(&self.protocol)
    }
}

impl fmt::Display for OutlierReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { service, backend, protocol, state, evidence, .. } = self;
        write!(f, "backend {backend}/{protocol} of {service} is {}: {evidence}", state.as_str())
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tried, established, refused, unreachable, timed_out } = self;
        write!(
            f,
            "{tried} tried, {established} answered, {refused} refused, {unreachable} unreachable, {timed_out} timed out"
        )
    }
}

pub const DEAD_NODE: &str = "other pods of its node have stopped answering, and none there answers";

pub fn evidence(case: &Case, now: Duration) -> String {
    let sent = if case.member.key.protocol() == Protocol::Tcp { "SYNs" } else { "datagrams" };
    let fate = match case.stats.failure() {
        Some(Attempt::Refused) => "were refused",
        Some(_) => "found it unreachable",
        None => "got no answer",
    };
    let probe = match case.probe_failure {
        _ if case.is_contradicted() => {
            "this node's probe gets through, so look for a NetworkPolicy or a forward rule"
        }
        _ if !case.can_probe => "it cannot be probed",
        Some(ProbeFailure::Refused) => "this node's probes are refused",
        Some(ProbeFailure::Unreachable) => "this node's probes find it unreachable",
        Some(ProbeFailure::NoRoute) => "this node has no route to it",
        Some(ProbeFailure::Silent) | None => "this node's probes get no answer",
    };
    let seconds = now.saturating_sub(case.since).as_secs_f64();
    format!("the last {} {sent}, over {seconds:.1} s, {fate}; {probe}", case.stats.strikes)
}
