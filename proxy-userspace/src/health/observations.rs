//! What the agent's threads observe, and the verdict is made from.

use std::time::Instant;

use proxy_common::{Balance, Forwarding};
use serde::Serialize;

use crate::host::topology;

/// Something that is wrong now.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub since: Instant,
    pub reason: String,
}

impl Failure {
    /// What is wrong now, if anything. A failure that goes on keeps its start, whatever its reason.
    pub fn following(previous: Option<&Self>, reason: Option<String>) -> Option<Self> {
        reason
            .map(|reason| Self { since: previous.map_or_else(Instant::now, |it| it.since), reason })
    }
}

/// A way of working that the agent has chosen, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Mode {
    pub value: &'static str,
    pub reason: String,
    /// The reason is a warning too.
    #[serde(skip)]
    pub is_degraded: bool,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Modes {
    pub socket_lb: Option<Mode>,
    pub udp_following: Option<Mode>,
    /// Only under `--socket-lb=auto`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_paths: Option<Mode>,
    /// These two only where they are not the default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub balance: Option<Mode>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forwarding: Option<Mode>,
}

impl Modes {
    pub fn show(&mut self, topology::Modes { balance, forwarding, .. }: topology::Modes) {
        let mode = |value, reason: &str| Mode { value, reason: reason.into(), is_degraded: false };
        self.balance = (balance != Balance::Random)
            .then(|| mode(balance.as_str(), "for each Service that has no socklb/balance"));
        self.forwarding = (forwarding != Forwarding::Stack).then(|| {
            mode(
                forwarding.as_str(),
                "outside clients of other nodes' backends bypass netfilter here",
            )
        });
    }
}

/// What the datapath thread last read back from the kernel.
#[derive(Clone, Debug, Default)]
pub struct DatapathStatus {
    pub generation: u64,
    pub committed: Option<Instant>,
    /// When a real `connect()` last followed the tables, or this agent began to try. `None` while
    /// the tables are unknown to it.
    pub confirmed: Option<Instant>,
    /// The oldest change that is not in the kernel, and why.
    pub waiting: Option<Failure>,
    pub attach: Option<Failure>,
    pub tables: Option<Failure>,
    pub canary: Option<Failure>,
    /// This agent has put its first lists into the kernel.
    pub synced: bool,
    /// An earlier agent's datapath serves meanwhile.
    pub inherited: bool,
    /// Troubles that fail no check, because a restart would not help or would do harm.
    pub warnings: Vec<String>,
    pub modes: Modes,
}

/// Whether this node's clients get through to backends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Reach {
    #[default]
    Unobserved,
    Unrefuted,
    /// `reason` is for the Node's condition.
    Lost {
        reason: &'static str,
        message: String,
    },
}

#[derive(Clone, Debug, Default)]
pub struct Observations {
    pub datapath: DatapathStatus,
    pub watches_down: Vec<Failure>,
    /// `None` until the Node has been seen.
    pub draining: Option<bool>,
    pub reach: Reach,
    pub stuck: Option<String>,
}
