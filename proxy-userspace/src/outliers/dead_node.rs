//! Takes another node for dead once several of its pods are, so that clients need not try each.

use std::{collections::BTreeSet, time::Duration};

use proxy_common::BackendKey;

use super::{
    case::Case,
    sensors::{ProbeFailure, Round, Sensors, time},
};
use crate::cluster::facts::Name;

/// Lets the pools of its other backends arrive.
const GATHERING: Duration = Duration::from_millis(50);
/// How many of its other pods are probed.
const SAMPLE: usize = 8;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// By then Kubernetes has dropped a dead node's pods. Each that is left is judged by itself, which
/// brings back those that we may not probe.
const LONGEST: Duration = Duration::from_secs(120);

/// A backend on a suspect node.
#[derive(Clone, Copy)]
pub struct Resident {
    pub key: BackendKey,
    pub can_probe: bool,
}

/// The ejected backends of one node.
#[derive(Default)]
pub struct Witnesses<'a>(Vec<(&'a Name, &'a Case)>);

impl<'a> Witnesses<'a> {
    /// A pod that refuses shows that its node lives.
    pub fn counts(case: &Case) -> bool {
        case.was_ejected() && case.is_confirmed() && !case.refuses() && !case.member.is_local
    }

    pub fn add(&mut self, service: &'a Name, case: &'a Case) {
        self.0.push((service, case));
    }

    pub fn are_several(&self) -> bool {
        self.0.windows(2).any(|pair| pair[0].1.member.key.address != pair[1].1.member.key.address)
    }

    /// The namespace that they all have, if so.
    fn namespace(&self) -> Option<&'a str> {
        let (first, _) = self.0.first()?;
        self.0
            .iter()
            .all(|(name, _)| name.namespace() == first.namespace())
            .then(|| first.namespace())
    }
}

pub struct SuspectNode {
    opened: Duration,
    /// The last sign of life from any of its pods.
    answered: Duration,
    round: Option<Round>,
    is_dead: bool,
    /// A tenant can make its own pods fail and name any node for them, so what one namespace shows
    /// holds for that one alone.
    only_for: Option<Box<str>>,
}

impl SuspectNode {
    pub fn open(now: Duration) -> Self {
        Self { opened: now, answered: Duration::ZERO, round: None, is_dead: false, only_for: None }
    }

    pub fn is_dead_for(&self, service: &Name) -> bool {
        self.is_dead && self.only_for.as_deref().is_none_or(|it| it == service.namespace())
    }

    /// `members` are all of its backends.
    pub fn step(
        &mut self,
        witnesses: &Witnesses<'_>,
        members: &[Resident],
        now: Duration,
        sensors: &mut impl Sensors,
    ) {
        self.only_for = witnesses.namespace().map(Into::into);
        let since = witnesses.0.iter().map(|(_, case)| case.since).max().unwrap_or_default();
        if self.answered <= since {
            let signs = members.iter().map(|member| last_sign(&member.key, sensors));
            self.answered = signs.fold(self.answered, Duration::max);
        }
        if self.answered > since || now > self.opened + LONGEST {
            (self.is_dead, self.round) = (false, None);
            return;
        }
        let mut pods = BTreeSet::from_iter(witnesses.0.iter().map(|(_, it)| it.member.key.address));
        let others = members.iter().filter(|it| it.can_probe && pods.insert(it.key.address));
        let others = Vec::from_iter(others.map(|it| it.key));
        if self.is_dead {
            // The witnesses may stay dead when their node returns.
            let samples = others.len().div_ceil(SAMPLE).max(1);
            let sample = others.chunks(SAMPLE).nth(now.as_secs() as usize % samples);
            sample.into_iter().flatten().for_each(|key| sensors.probe(key, PROBE_INTERVAL));
        } else if now >= self.opened + GATHERING {
            let sample = &others[..others.len().min(SAMPLE)];
            self.is_dead =
                self.round.get_or_insert(Round { began: now }).advance(sample, now, sensors);
        }
    }
}

fn last_sign(key: &BackendKey, sensors: &mut impl Sensors) -> Duration {
    let probed = sensors.probed(key);
    let refused = probed.failed.filter(|(_, failure)| *failure == ProbeFailure::Refused);
    let answered = sensors.stats(key).map(|stats| time(stats.answered_ns));
    probed.answered.max(answered.max(refused.map(|(at, _)| at)).unwrap_or_default())
}
