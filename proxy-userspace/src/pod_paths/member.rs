//! One pod that runs on this node, and what has been seen of its network.

use std::{
    io,
    time::{Duration, Instant},
};

use super::{
    decision::{Coverage, Decision},
    evidence,
    identity::{Identity, Netns},
    inbox::PodInterfaces,
};
use crate::host::{clock, netlink::Netlink, network::NetnsId};

/// How long the node's side of a new veth may take to be listed. After that it leads elsewhere.
const LISTING: Duration = Duration::from_secs(2);
const RETRY: Duration = Duration::from_millis(500);
/// A pod that keeps changing its network gets at most one part in so many of a CPU.
const SHARE: u32 = 50;
/// Some runtimes start a pod's first process before its network, of which no notice may come. For
/// this long, it is then inspected at that pace.
const SETUP: Duration = Duration::from_secs(10);
const SETUP_PACE: Duration = Duration::from_millis(25);

pub struct Member {
    /// Any process in its network namespace.
    pub process: u32,
    pub identity: Identity,
    met: Instant,
    pub cookie: Option<u64>,
    /// One of its processes has shown the cookie. An inherited one may be that of an earlier
    /// namespace with the same inode.
    pub is_cookie_sure: bool,
    pub id: Option<NetnsId>,
    /// When it was first seen with a veth that leads out of it.
    paired: Option<Instant>,
    pub has_network: bool,
    pub evidence: Option<Decision>,
    /// It has been heard to change its nftables or routing rules.
    pub has_rules: bool,
    /// Its network may have changed since it was inspected.
    pub is_stale: bool,
    pub is_inspected: bool,
    pub next_inspection: Instant,
    pub decision: Option<Decision>,
}

impl Member {
    pub fn new(process: u32, identity: Identity) -> Self {
        Self {
            process,
            identity,
            met: Instant::now(),
            cookie: None,
            is_cookie_sure: false,
            id: None,
            paired: None,
            has_network: false,
            evidence: None,
            has_rules: false,
            is_stale: true,
            is_inspected: false,
            next_inspection: Instant::now(),
            decision: None,
        }
    }

    /// Whether the process that it is known by has ended, or moved elsewhere.
    pub fn has_left(&self, netns: Netns) -> bool {
        Netns::of(self.process) != Some(netns)
    }

    pub fn coverage(&self, interfaces: &PodInterfaces) -> Coverage {
        let is_new = self.paired.is_some_and(|since| since.elapsed() < LISTING);
        let unlisted =
            if is_new || !self.has_network { Coverage::Unknown } else { Coverage::Unhooked };
        self.id.and_then(|id| interfaces.coverage.get(&id).copied()).unwrap_or(unlisted)
    }

    /// `may_enter` is whether its rules can be listed. If this fails, what was seen before stands.
    pub fn inspect(&mut self, netlink: &mut Netlink, may_enter: bool) -> io::Result<()> {
        let (began, used, process) = (Instant::now(), clock::thread_time(), self.process);
        self.next_inspection = began + RETRY;
        // In this order, since a veth gets its id before it gets routes.
        self.has_network = evidence::has_routes(process);
        if self.id.is_none() {
            self.id = NetnsId::of_process(netlink, process)?;
        }
        let mut spent = Duration::ZERO;
        // With no id it has no veth to the node, and nothing else about it matters.
        if let Some(id) = self.id {
            let links = id.links(netlink)?;
            let is_paired = links.iter().any(|link| link.peer.is_some());
            self.has_network |= is_paired;
            self.paired = self.paired.or(Some(began)).filter(|_| is_paired);
            let mut found = evidence::interfaces(&links)
                .or_else(|| evidence::routes(process))
                .or_else(|| evidence::legacy_iptables(process));
            if found.is_none() && may_enter {
                (found, spent) = evidence::rules(process)?;
            }
            self.evidence = found;
        }
        self.is_inspected = true;
        self.is_stale = !self.has_network && self.met.elapsed() < SETUP;
        let rest = (spent + clock::thread_time() - used) * SHARE;
        self.next_inspection = began + if self.is_stale { rest.max(SETUP_PACE) } else { rest };
        Ok(())
    }
}
