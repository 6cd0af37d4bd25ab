//! The probes that are under way, and what came of the last ones.

use std::{io, os::fd::BorrowedFd, time::Duration};

use foldhash::HashMap;
use nix::poll::PollFlags;
use proxy_common::BackendKey;

use super::sensors::{ProbeFailure, Probed};
use crate::{
    datapath::StatsTable,
    host::probe::{DNS_QUERY, Probe},
};

/// It ends before its SYN would be sent again.
const DEADLINE: Duration = Duration::from_millis(900);
const MAX_UNDER_WAY: usize = 512;
const KEPT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Prober {
    /// Each with when it was sent.
    under_way: Vec<(Probe, Duration)>,
    results: HashMap<BackendKey, Probed>,
    pub sent: u64,
}

impl Prober {
    pub fn probed(&self, key: &BackendKey) -> Probed {
        self.results.get(key).copied().unwrap_or_default()
    }

    /// An error is this node's own, such as a lack of descriptors, and says nothing of the backend.
    pub fn send(
        &mut self,
        key: &BackendKey,
        now: Duration,
        table: &mut StatsTable,
    ) -> io::Result<()> {
        if self.under_way.len() >= MAX_UNDER_WAY {
            return Ok(());
        }
        let probe = Probe::open(key)?;
        table.set_probe_port(probe.port, true)?;
        match probe.start(DNS_QUERY) {
            Ok(()) => self.under_way.push((probe, now)),
            Err(error) => {
                table.set_probe_port(probe.port, false)?;
                let failure = ProbeFailure::of_start(error)?;
                self.results.entry(*key).or_default().failed = Some((now, failure));
            }
        }
        self.results.entry(*key).or_default().sent = now;
        self.sent += 1;
        Ok(())
    }

    /// Each socket under way, and what ends its wait.
    pub fn sockets(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.under_way.iter().map(|(probe, _)| probe.awaited())
    }

    /// `is_ready` is in the order of [`Self::sockets`].
    pub fn collect(
        &mut self,
        is_ready: &[bool],
        now: Duration,
        table: &mut StatsTable,
    ) -> io::Result<()> {
        let mut ended = Vec::new();
        for (at, (probe, sent)) in std::mem::take(&mut self.under_way).into_iter().enumerate() {
            let result = self.results.entry(probe.key).or_default();
            match is_ready.get(at).is_some_and(|&it| it).then(|| probe.outcome()) {
                Some(Ok(())) => result.answered = now,
                Some(Err(failure)) => result.failed = Some((now, failure)),
                None if now > sent + DEADLINE => result.failed = Some((now, ProbeFailure::Silent)),
                None => {
                    self.under_way.push((probe, sent));
                    continue;
                }
            }
            ended.push(probe.port);
        }
        self.results.retain(|_, result| now < result.sent + KEPT);
        ended.into_iter().try_for_each(|port| table.set_probe_port(port, false))
    }
}
