//! Whether the fault is this node's own, when backends stop answering.

use std::{collections::BTreeSet, time::Duration};

use proxy_common::{Attempt, BackendKey, Family};

use super::{
    case::Case,
    sensors::{ProbeFailure, Round, Sensors, time},
};
use crate::{cluster::facts::Name, host::forwarding, plan::Member};

const INTERVAL: Duration = Duration::from_secs(1);
/// How many backends are tried against the firewall, and how many that no client accuses are probed.
const SAMPLE: usize = 8;

/// Why this node's clients reach no backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unreached {
    ForwardingOff(Family),
    Rule(String),
    NoRoute,
    NoAnswer,
}

impl Unreached {
    /// For the Node's condition.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::ForwardingOff(_) => "ForwardingOff",
            Self::Rule(_) => "BlockedByFirewall",
            Self::NoRoute => "NoRouteToBackends",
            Self::NoAnswer => "BackendsUnreachable",
        }
    }

    pub fn message(&self) -> String {
        let cause = match self {
            Self::ForwardingOff(family) => format!("{} is 0; set it to 1", forwarding::sysctl(*family)),
            Self::Rule(rule) => format!("{rule} drops or rejects their traffic; accept it there"),
            Self::NoRoute => "this node has no route to them; check the CNI's agent and `ip route`".into(),
            Self::NoAnswer => "this node's probes get no answer either; check the CNI's agent, its tunnels and routes, and the uplink".into(),
        };
        format!(
            "the backends of several Services have stopped answering, and none answers: {cause}"
        )
    }
}

pub struct Reach {
    /// How long nothing may answer.
    patience: Duration,
    answers: u64,
    /// When that last grew.
    answered: Duration,
    /// Since when several Services have stopped, and no client has had an answer.
    quiet_since: Option<Duration>,
    /// Backends that no client has tried since. If one answers a probe, the network is there.
    pub controls: Vec<BackendKey>,
    round: Option<Round>,
    /// For each family. Some pod networks never need it.
    has_forwarded: [bool; 2],
    next_verdict: Duration,
    pub verdict: Option<Unreached>,
}

impl Reach {
    pub fn new(health_timeout: Duration) -> Self {
        Self {
            patience: health_timeout / 3,
            answers: 0,
            answered: Duration::ZERO,
            quiet_since: None,
            controls: Vec::new(),
            round: None,
            has_forwarded: [false; 2],
            next_verdict: Duration::ZERO,
            verdict: None,
        }
    }

    /// `member` finds a control in its pool.
    pub fn step<'a>(
        &mut self,
        cases: impl Iterator<Item = (&'a Name, &'a Case)>,
        member: impl Fn(&BackendKey) -> Option<Member>,
        now: Duration,
        sensors: &mut impl Sensors,
    ) {
        for family in Family::ALL {
            let seen = &mut self.has_forwarded[family as usize];
            *seen = *seen || sensors.is_forwarding(family) == Some(true);
        }
        let answers = sensors.answers();
        if std::mem::replace(&mut self.answers, answers) != answers {
            self.answered = now;
            return self.clear();
        }
        // An endpoint outside the cluster is lost to every node at once.
        let stopped = Vec::from_iter(cases.filter(|(_, case)| {
            case.member.node.is_some()
                && case.can_probe
                && case.stats.count(Attempt::Answered) > 0
                && time(case.stats.tried_ns) > self.answered
                && (case.is_down() || case.is_contradicted())
        }));
        if !are_several(stopped.iter().map(|(name, _)| name)) {
            return self.clear();
        }
        let quiet_since = *self.quiet_since.get_or_insert(now);
        if now < quiet_since + self.patience / 2 {
            return;
        }
        if self.round.is_none() {
            // Their pools arrive before the round begins.
            self.controls = sensors.sound_backends();
            self.round = Some(Round { began: quiet_since + self.patience });
        }
        if now >= quiet_since + self.patience {
            let is_remote_pod =
                |key: &BackendKey| member(key).is_some_and(|it| it.node.is_some() && !it.is_local);
            self.controls.retain(is_remote_pod);
            self.controls.truncate(SAMPLE);
            self.conclude(&stopped, quiet_since, now, sensors);
        }
    }

    fn clear(&mut self) {
        (self.quiet_since, self.round, self.verdict) = (None, None, None);
        self.controls.clear();
    }

    fn conclude(
        &mut self,
        stopped: &[(&Name, &Case)],
        quiet_since: Duration,
        now: Duration,
        sensors: &mut impl Sensors,
    ) {
        let is_over =
            self.round.as_mut().is_some_and(|it| it.advance(&self.controls, now, sensors));
        if !is_over || now < self.next_verdict {
            return;
        }
        self.next_verdict = now + INTERVAL;
        // One dead neighbour must not count, nor what one tenant does to its own pods.
        let spans_nodes = are_several(stopped.iter().map(|(_, case)| case.member.node));
        let is_broad = spans_nodes && are_several(stopped.iter().map(|(name, _)| name.namespace()));
        let cases = || stopped.iter().map(|(_, case)| case);

        let families =
            BTreeSet::from_iter(cases().map(|it| Family::of(it.member.key.address.ip()) as usize));
        let off = families
            .into_iter()
            .filter(|&it| is_broad || self.has_forwarded[it])
            .map(|it| Family::ALL[it])
            .find(|&family| sensors.is_forwarding(family) == Some(false));
        if off.is_some() || !spans_nodes {
            self.verdict = off.map(Unreached::ForwardingOff);
            return;
        }
        let mut nodes = BTreeSet::new();
        let sample = cases().filter(|it| nodes.insert(it.member.node)).map(|it| it.member.key);
        // A NetworkPolicy becomes such a rule, for some pods alone.
        let sample = Vec::from_iter(sample.take(SAMPLE).chain(self.controls.iter().copied()));
        if is_broad && let Some(rule) = sensors.rule_that_stops(&sample) {
            self.verdict = Some(Unreached::Rule(rule));
            return;
        }
        let answers = |key| {
            let probed = sensors.probed(key);
            probed.answered >= quiet_since
                || probed.failure_since(quiet_since) == Some(ProbeFailure::Refused)
        };
        if self.controls.iter().any(answers) {
            return self.clear();
        }
        let unrouted = cases().filter(|it| it.probe_failure == Some(ProbeFailure::NoRoute)).count();
        let probes_agree = cases().all(|case| case.is_down() && !case.refuses());
        self.verdict = (probes_agree && (is_broad || unrouted == stopped.len())).then_some(
            if 2 * unrouted >= stopped.len() { Unreached::NoRoute } else { Unreached::NoAnswer },
        );
    }
}

fn are_several<T: PartialEq>(mut all: impl Iterator<Item = T>) -> bool {
    all.next().is_some_and(|first| all.any(|other| other != first))
}
