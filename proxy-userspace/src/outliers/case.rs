//! One suspect backend of one Service, from its first unanswered attempts to its return.

use std::time::Duration;

use proxy_common::{Attempt, BackendStats, Clients};

use super::sensors::{ProbeFailure, Round, Sensors, time};
use crate::plan::Member;

/// A report can overtake the answers to a burst of connections.
const SECOND_LOOK: Duration = Duration::from_millis(50);
/// After a probe is answered, the next waits this long, and twice as long each time.
const HOLD_OFF: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(8)];
const PROBE_INTERVAL: Duration = Duration::from_millis(950);
/// How long an ejection lasts at first, and at most.
const EJECTION: [Duration; 2] = [Duration::from_secs(10), Duration::from_secs(300)];
/// With no client's attempt for this long, a case is closed: one that probes contradict, and any.
const STALE: [Duration; 2] = [Duration::from_secs(30), Duration::from_secs(300)];
/// Whom a backend served longer ago than this says nothing of whom it should serve now.
const MEMORY: Duration = Duration::from_secs(70);

fn doubled([first, longest]: [Duration; 2], times: u32) -> Duration {
    longest.min(first * (1 << times.min(8)))
}

#[derive(Clone, Copy, Debug)]
enum State {
    /// It is probed at that time, if clients have made more than `tried` attempts by then.
    Suspect {
        probe_at: Duration,
        tried: u64,
    },
    Probing(Round),
    /// Our probes fail too. It may be ejected once clients have made more than `tried` attempts.
    Down {
        tried: u64,
    },
    Ejected {
        until: Duration,
    },
}

/// What has happened to a backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Failing,
    Ejected,
    /// It is back until one more attempt has been made, since we may be unable to probe it.
    OnTrial,
    EjectedAgain,
    /// It was ejected, and this is why it no longer is.
    Returned(&'static str),
    /// It was never ejected.
    Recovered,
}

pub enum Step {
    Open(Option<Change>),
    Closed(&'static str),
}

#[derive(Clone, Debug)]
pub struct Case {
    pub member: Member,
    /// As last read.
    pub stats: BackendStats,
    /// When the first unanswered attempt was made.
    pub since: Duration,
    /// How its last probe failed.
    pub probe_failure: Option<ProbeFailure>,
    pub can_probe: bool,
    state: State,
    /// Probes that were answered before this have been acted on.
    probes_read: Duration,
    answered_probes: u32,
    /// Since it last returned.
    ejections: u32,
}

impl Case {
    pub fn open(member: Member, can_probe: bool, stats: BackendStats, now: Duration) -> Self {
        Self {
            member,
            stats,
            since: time(stats.waiting_since_ns),
            probe_failure: None,
            can_probe,
            state: State::Suspect { probe_at: now + SECOND_LOOK, tried: 0 },
            probes_read: now,
            answered_probes: 0,
            ejections: 0,
        }
    }

    /// The clients whose failures count. If the backend has been serving, one that it never served
    /// is likelier to be denied by a NetworkPolicy.
    pub fn accusers(&self) -> Clients {
        // With no route, a SYN never gets the source address that would name its client.
        let waiting =
            if self.stats.waiting.is_empty() { Clients(u64::MAX) } else { self.stats.waiting };
        if self.was_serving() { waiting.among(self.stats.served()) } else { waiting }
    }

    pub fn was_serving(&self) -> bool {
        self.stats.answered_ns != 0 && time(self.stats.answered_ns) + MEMORY > self.since
    }

    pub fn is_down(&self) -> bool {
        matches!(self.state, State::Down { .. } | State::Ejected { .. })
    }

    pub fn is_ejected(&self) -> bool {
        matches!(self.state, State::Ejected { .. })
    }

    /// Also while it is on trial.
    pub fn was_ejected(&self) -> bool {
        self.ejections > 0
    }

    pub fn is_on_trial(&self) -> bool {
        self.was_ejected() && !self.is_ejected()
    }

    /// Clients get no answer, and this node's probe did.
    pub fn is_contradicted(&self) -> bool {
        !self.is_down() && self.answered_probes > 0
    }

    pub fn refuses(&self) -> bool {
        match self.probe_failure {
            Some(failure) => failure == ProbeFailure::Refused,
            None => self.stats.failure() == Some(Attempt::Refused),
        }
    }

    pub fn is_confirmed(&self) -> bool {
        self.can_probe || self.stats.failure().is_some()
    }

    fn tried(&self) -> u64 {
        self.stats.count(Attempt::Tried)
    }

    /// `is_needed` keeps the case open for as long as one that is down.
    pub fn step(&mut self, now: Duration, is_needed: bool, sensors: &mut impl Sensors) -> Step {
        let key = self.member.key;
        let Some(stats) =
            sensors.stats(&key).filter(|it| it.strikes > 0 && time(it.answered_ns) < self.since)
        else {
            return Step::Closed("it answers again");
        };
        self.stats = stats;
        let probed = sensors.probed(&key);
        let is_answered = probed.answered >= self.probes_read;
        if is_answered && self.is_down() {
            sensors.acquit(&key);
            return Step::Closed("it answers a probe");
        }
        let stale = STALE[usize::from(is_needed || self.is_down())];
        if !self.is_ejected() && now > self.probes_read.max(time(stats.tried_ns)) + stale {
            sensors.acquit(&key);
            return Step::Closed("no client has tried it for some minutes");
        }
        self.probe_failure = probed.failure_since(self.probes_read).or(self.probe_failure);
        if self.is_down() && self.can_probe {
            sensors.probe(&key, PROBE_INTERVAL);
        }
        Step::Open(self.advance(now, is_answered, sensors))
    }

    fn advance(
        &mut self,
        now: Duration,
        is_answered: bool,
        sensors: &mut impl Sensors,
    ) -> Option<Change> {
        if let State::Suspect { probe_at, tried } = self.state
            && now >= probe_at
            && self.tried() > tried
            && !self.accusers().is_empty()
        {
            (self.state, self.probes_read) = (State::Probing(Round { began: now }), now);
            self.probe_failure = None;
            return self.advance(now, false, sensors);
        }
        match &mut self.state {
            State::Probing(_) if is_answered => {
                let probe_at = now + doubled(HOLD_OFF, self.answered_probes);
                self.state = State::Suspect { probe_at, tried: self.tried() };
                self.answered_probes += 1;
                (self.answered_probes == 1).then_some(Change::Failing)
            }
            State::Probing(round) => {
                let keys = if self.can_probe { &[self.member.key][..] } else { &[] };
                let has_failed = self.probe_failure.is_some_and(|it| it != ProbeFailure::Silent);
                (has_failed || round.advance(keys, now, sensors)).then(|| {
                    self.state = State::Down { tried: 0 };
                    Change::Failing
                })
            }
            State::Ejected { until } if now >= *until => {
                self.state = State::Down { tried: self.tried() };
                self.probes_read = now;
                Some(Change::OnTrial)
            }
            _ => None,
        }
    }

    /// Whether only the comparison with its siblings is missing.
    pub fn may_be_ejected(&self) -> bool {
        matches!(self.state, State::Down { tried } if self.tried() > tried)
    }

    pub fn eject(&mut self, now: Duration) -> Change {
        self.state = State::Ejected { until: now + doubled(EJECTION, self.ejections) };
        self.ejections += 1;
        if self.ejections == 1 { Change::Ejected } else { Change::EjectedAgain }
    }

    /// Puts it back though it is still down.
    pub fn readmit(&mut self) {
        (self.state, self.ejections) = (State::Down { tried: 0 }, 0);
    }
}
