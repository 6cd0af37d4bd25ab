//! Runs the [`Detector`] on the real kernel and network.

use std::{convert::Infallible, io, os::fd::AsFd as _, time::Duration};

use foldhash::HashMap;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use proxy_common::{Attempt, BackendKey, BackendStats, Family, OutlierDetection, Protocol};

use super::{
    detector::{Detector, MAX_SUSPECTS, Transition},
    probe::Prober,
    reach::Unreached,
    report::OutlierReport,
    sensors::{Probed, Sensors, time},
};
use crate::{
    cluster::facts::Name,
    datapath::StatsTable,
    host::{clock, forwarding},
    plan::{Interest, OutliersByService, PoolUpdate},
    pollable::Receiver,
};

/// Between looks: while there are suspects, and otherwise.
const PAUSE: [Duration; 2] = [Duration::from_millis(100), Duration::from_millis(1000)];
/// A backend that no client has used for this long is forgotten: usually, and in a table that is half full.
const UNUSED: [Duration; 2] = [Duration::from_secs(330), Duration::from_secs(10)];
const SWEEP_INTERVAL: Duration = Duration::from_secs(10);
const SWEEP_STEP: usize = 2048;
const CONTROLS: usize = 64;

pub enum Input {
    Table(Box<StatsTable>),
    Pools(Vec<PoolUpdate>),
}

/// The node's totals.
pub struct Tally<'a> {
    pub attempts: &'a dyn Fn(Protocol, Attempt) -> u64,
    pub probes: u64,
    pub backends_in_use: usize,
}

pub trait Observer {
    fn progress(&self);
    /// Runs work that can take long.
    fn patiently<T>(&self, work: impl FnOnce() -> T) -> T;
    /// `is_first` if there was none before.
    fn interest(&self, interest: Interest, is_first: bool);
    fn outliers(&self, outliers: OutliersByService);
    fn transition(&self, transition: Transition);
    /// `uid` gives a reported Service's.
    fn reports<'a>(&mut self, reports: Vec<OutlierReport>, uid: impl Fn(&Name) -> Option<&'a str>);
    fn unreached(&self, cause: Option<&Unreached>);
    fn tally(&self, tally: Tally<'_>);
    fn trouble(&mut self, trouble: Option<String>);
}

pub struct Monitor<O> {
    detector: Detector,
    node: Node<O>,
    /// As the plan has them.
    sent: (Interest, OutliersByService),
    next_look: Duration,
    next_tally: Duration,
    sweep: Sweep,
}

#[derive(Default)]
struct Sweep {
    next_step: Duration,
    /// The entries of this pass so far, and of the last whole one.
    counted: usize,
    in_use: usize,
}

/// The real [`Sensors`].
struct Node<O> {
    observer: O,
    table: StatsTable,
    prober: Prober,
    now: Duration,
    /// What this look has read.
    read: HashMap<BackendKey, Option<BackendStats>>,
    /// The last since the observer was told.
    error: Option<io::Error>,
}

impl<O: Observer> Monitor<O> {
    pub fn run(
        mode: OutlierDetection,
        health_timeout: Duration,
        inbox: &Receiver<Input>,
        observer: O,
    ) -> Infallible {
        // Nothing else comes before a table does, since no interest has been sent.
        let table = loop {
            observer.progress();
            await_any(&mut [PollFd::new(inbox.as_fd(), PollFlags::POLLIN)], PAUSE[1]);
            if let Some(Input::Table(table)) = inbox.take().pop() {
                break *table;
            }
        };
        let (now, read) = (clock::monotonic(), HashMap::default());
        let mut monitor = Self {
            detector: Detector::new(mode, health_timeout),
            node: Node { observer, table, prober: Prober::default(), now, read, error: None },
            sent: Default::default(),
            next_look: now,
            next_tally: now,
            sweep: Sweep::default(),
        };
        loop {
            monitor.node.observer.progress();
            monitor.wait(inbox);
            if monitor.node.now >= monitor.next_look {
                monitor.look();
            }
        }
    }

    /// Until the next look, or until something has come that the detector is told of.
    fn wait(&mut self, inbox: &Receiver<Input>) {
        let Self { detector, node, .. } = self;
        let own = [inbox.as_fd(), node.table.as_fd()].map(|fd| (fd, PollFlags::POLLIN));
        let sources = node.prober.sockets().chain(own).map(|(fd, flags)| PollFd::new(fd, flags));
        let mut sources = Vec::from_iter(sources);
        await_any(&mut sources, self.next_look.saturating_sub(clock::monotonic()));
        let is_ready = Vec::from_iter(sources.iter().map(|source| source.any() == Some(true)));

        let now = clock::monotonic();
        (node.now, node.read) = (now, HashMap::default());
        let collected = node.prober.collect(&is_ready, now, &mut node.table);
        node.note(collected);
        for input in inbox.take() {
            match input {
                Input::Table(table) => node.table = *table,
                Input::Pools(updates) => {
                    updates.into_iter().for_each(|update| detector.set_pools(update, now, node));
                    self.next_look = self.next_look.min(now + PAUSE[0] / 10);
                }
            }
        }
        let was_idle = detector.is_idle();
        for key in node.table.take_suspects() {
            // Each moment of a trial can cost another connection.
            if detector.suspect(key, now) || was_idle {
                self.next_look = now;
            }
        }
    }

    fn look(&mut self) {
        let Self { detector, node, sent, .. } = self;
        let now = node.now;
        detector.look(now, node);
        let (interest, outliers) = (detector.interest(), detector.outliers());
        if outliers != sent.1 {
            node.observer.outliers(outliers.clone());
        }
        if interest != sent.0 {
            node.observer.interest(interest.clone(), sent.0 == Interest::default());
        }
        *sent = (interest, outliers);
        let transitions = detector.take_transitions();
        let is_due = !transitions.is_empty() || now >= self.next_tally;
        transitions.into_iter().for_each(|it| node.observer.transition(it));
        node.observer.unreached(detector.unreached());
        self.next_look = now + PAUSE[usize::from(detector.is_idle())];
        if is_due {
            self.next_tally = now + PAUSE[1] / 2;
            self.sweep();
            self.publish();
        }
    }

    fn publish(&mut self) {
        let Self { detector, node, .. } = self;
        let reports = detector.reports(node.now, node);
        node.observer.reports(reports, |service| detector.uid(service));
        node.observer.tally(Tally {
            attempts: &|protocol, attempt| node.table.total(protocol, attempt),
            probes: node.prober.sent,
            backends_in_use: self.sweep.in_use,
        });
        let failure =
            node.error.take().map(|error| format!("dead backends may not be ejected: {error}"));
        let limit = if detector.is_full() {
            Some(format!(
                "over {MAX_SUSPECTS} backends do not answer, and the rest are not ejected"
            ))
        } else {
            (self.sweep.in_use >= BackendStats::CAPACITY).then(|| {
                format!(
                    "over {} backends are in use, and the rest are not observed",
                    BackendStats::CAPACITY
                )
            })
        };
        node.observer.trouble(failure.or(limit));
    }

    /// Frees some of the entries of backends that are no longer in use.
    fn sweep(&mut self) {
        let Self { detector, node, sweep, .. } = self;
        if node.now < sweep.next_step {
            return;
        }
        let unused = UNUSED[usize::from(sweep.in_use > BackendStats::CAPACITY / 2)];
        let swept = node.table.walk(SWEEP_STEP).and_then(|(entries, is_last)| {
            for (key, stats) in entries {
                let used = time(stats.tried_ns.max(stats.answered_ns));
                if used + unused < node.now && !detector.suspects(&key) {
                    node.table.remove(&key)?;
                } else {
                    sweep.counted += 1;
                }
            }
            if is_last {
                *sweep = Sweep {
                    next_step: node.now + SWEEP_INTERVAL,
                    counted: 0,
                    in_use: sweep.counted,
                };
            }
            Ok(())
        });
        node.note(swept);
    }
}

/// An interrupted wait only makes the next round early.
fn await_any(sources: &mut [PollFd<'_>], patience: Duration) {
    let _ = poll(sources, PollTimeout::from(patience.as_millis() as u16 + 1));
}

impl<O> Node<O> {
    fn note(&mut self, outcome: io::Result<()>) {
        self.error = outcome.err().or(self.error.take());
    }

    fn edit(&mut self, key: &BackendKey, edit: impl FnOnce(&mut BackendStats)) {
        self.read.remove(key);
        let edited = self.table.edit(key, edit);
        self.note(edited);
    }
}

impl<O: Observer> Sensors for Node<O> {
    fn stats(&mut self, key: &BackendKey) -> Option<BackendStats> {
        *self.read.entry(*key).or_insert_with(|| self.table.get(key))
    }

    fn acquit(&mut self, key: &BackendKey) {
        self.edit(key, BackendStats::clear_strikes);
    }

    /// The entry stays, since a connected UDP socket would not make a new one.
    fn reset(&mut self, key: &BackendKey) {
        let tried_ns = self.now.as_nanos() as u64;
        self.edit(key, |stats| {
            *stats = BackendStats { tried_ns, is_dns: stats.is_dns, ..Default::default() }
        });
    }

    fn answers(&mut self) -> u64 {
        let total = |protocol| self.table.total(protocol, Attempt::Answered);
        total(Protocol::Tcp).wrapping_add(total(Protocol::Udp))
    }

    fn sound_backends(&mut self) -> Vec<BackendKey> {
        let is_sound = |(key, stats): &(BackendKey, BackendStats)| {
            key.protocol() == Protocol::Tcp && stats.answered_ns != 0 && stats.strikes == 0
        };
        let some = self.table.first(SWEEP_STEP).unwrap_or_default();
        some.into_iter().filter(is_sound).map(|(key, _)| key).take(CONTROLS).collect()
    }

    fn probe(&mut self, key: &BackendKey, interval: Duration) {
        if self.now >= self.prober.probed(key).sent + interval {
            let sent = self.prober.send(key, self.now, &mut self.table);
            self.note(sent);
        }
    }

    fn probed(&self, key: &BackendKey) -> Probed {
        self.prober.probed(key)
    }

    fn is_forwarding(&mut self, family: Family) -> Option<bool> {
        forwarding::is_on(family)
    }

    fn rule_that_stops(&mut self, backends: &[BackendKey]) -> Option<String> {
        self.observer.patiently(|| forwarding::rule_that_stops(backends))
    }
}
