//! What the programs have seen of direct server return.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use aya_obj::generated::BPF_NOEXIST;
use proxy_common::{Address, DsrTrials, Forwarding, TrialKey};

use super::specs;
use crate::datapath::bpf::{
    batch::Batched as _,
    map::{Hash, Maps},
};

/// In seconds, how long a node's UDP is taken to be wrapped after its last datagram.
const DATAGRAM_MEMORY: u32 = 120;
/// A warning names no more nodes or addresses.
const MOST_NAMED: usize = 8;

/// `None` in a datapath that has no such table.
pub struct Trials(Option<Hash<TrialKey, DsrTrials>>);

#[derive(Debug, Default)]
pub struct DsrFindings {
    failing: Vec<TrialKey>,
    /// The nodes that UDP is wrapped for, and that no client is known to have heard.
    unverified: Vec<Address>,
}

impl Trials {
    pub fn new(maps: &Maps) -> Result<Self> {
        maps.optional(&specs::DSR_TRIALS).map(Self)
    }

    fn entries(&self) -> Vec<(TrialKey, DsrTrials)> {
        self.0.as_ref().and_then(|map| map.entries().ok()).unwrap_or_default()
    }

    /// What does not fit is found out again.
    pub fn take_over(&mut self, old: &Self) {
        let Some(map) = &mut self.0 else { return };
        for (key, trials) in old.entries() {
            let _ = map.insert(key, trials, BPF_NOEXIST.into());
        }
    }

    /// No handshake would ever clear the entry of a node or an address that has gone.
    pub fn retain(&mut self, mut is_wanted: impl FnMut(&TrialKey) -> bool) {
        let gone = self.entries().into_iter().filter(|(key, _)| !is_wanted(key));
        let Some(map) = &mut self.0 else { return };
        gone.for_each(|(key, _)| drop(map.remove(&key)));
    }

    /// Of the nodes that `unwraps`. `now` is in seconds of `CLOCK_MONOTONIC`.
    pub fn findings(&self, unwraps: impl Fn(&Address) -> bool, now: u32) -> DsrFindings {
        let mut findings = DsrFindings::default();
        for (key, trials) in self.entries().into_iter().filter(|(key, _)| unwraps(&key.node)) {
            let has_udp = trials.datagram != 0 && now < trials.datagram + DATAGRAM_MEMORY;
            if trials.is_failing() {
                findings.failing.push(key);
            } else if has_udp && trials.is_heard == 0 {
                findings.unverified.push(key.node);
            }
        }
        findings
    }
}

fn named(addresses: impl Iterator<Item = Address>) -> String {
    let addresses = BTreeSet::<IpAddr>::from_iter(addresses.map(|it| it.ip()));
    let mut names = Vec::from_iter(addresses.iter().take(MOST_NAMED).map(ToString::to_string));
    names.extend((addresses.len() > MOST_NAMED).then(|| "and others".into()));
    names.join(", ")
}

impl DsrFindings {
    /// Leaves out the failures of other addresses.
    pub fn concerning(mut self, is_frontend: impl Fn(&Address) -> bool) -> Self {
        self.failing.retain(|key| key.is_whole_node() || is_frontend(&key.frontend));
        self
    }

    pub fn failure_warning(&self) -> Option<String> {
        let addresses = match self.failing.iter().any(TrialKey::is_whole_node) {
            true => String::new(),
            false => format!(" for {}", named(self.failing.iter().map(|key| key.frontend))),
        };
        (!self.failing.is_empty()).then(|| {
            format!(
                "direct server return by {} fails{addresses}, so clients are served by direct, and backends see this node's address; let nodes send from the Services' addresses, let them reach each other on UDP port {} with their routes' whole MTU, and have NetworkPolicy admit the clients",
                named(self.failing.iter().map(|key| key.node)),
                Forwarding::DSR_PORT
            )
        })
    }

    pub fn unverified_warning(&self) -> Option<String> {
        (!self.unverified.is_empty()).then(|| {
            format!(
                "UDP is wrapped for {}, and only a TCP handshake can show that replies from there reach clients; from outside and by this node, dial a TCP Service that has a backend there",
                named(self.unverified.iter().copied())
            )
        })
    }
}
