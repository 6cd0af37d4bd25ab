//! Takes another node for dead once several of its pods are, so that clients need not try each.

use std::{collections::BTreeSet, time::Duration};

use proxy_common::{BackendKey, Protocol};

use super::{
    case::Case,
    sensors::{ProbeFailure, Round, Sensors, time},
};
use crate::{cluster::facts::Name, plan::Member};

/// Lets the pools of its other backends arrive.
const GATHERING: Duration = Duration::from_millis(50);
/// How many of its other pods are probed.
const SAMPLE: usize = 8;

/// The ejected backends of one node.
#[derive(Default)]
pub struct Witnesses<'a>(Vec<(&'a Name, &'a Case)>);

impl<'a> Witnesses<'a> {
    /// A pod that refuses shows that its node lives.
    pub fn counts(case: &Case) -> bool {
        case.was_ejected() && !case.refuses() && !case.member.is_local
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
        members: &[Member],
        now: Duration,
        sensors: &mut impl Sensors,
    ) {
        self.only_for = witnesses.namespace().map(Into::into);
        let since = witnesses.0.iter().map(|(_, case)| case.since).max().unwrap_or_default();
        if self.answered <= since {
            let signs = members.iter().map(|member| last_sign(&member.key, sensors));
            self.answered = signs.fold(self.answered, Duration::max);
        }
        if self.answered > since {
            (self.is_dead, self.round) = (false, None);
        } else if !self.is_dead && now >= self.opened + GATHERING {
            let mut pods =
                BTreeSet::from_iter(witnesses.0.iter().map(|(_, it)| it.member.key.address));
            let others = members
                .iter()
                .map(|member| member.key)
                .filter(|key| key.protocol() == Protocol::Tcp && pods.insert(key.address));
            let others = Vec::from_iter(others.take(SAMPLE));
            self.is_dead =
                self.round.get_or_insert(Round { began: now }).advance(&others, now, sensors);
        }
    }
}

fn last_sign(key: &BackendKey, sensors: &mut impl Sensors) -> Duration {
    let probed = sensors.probed(key);
    let refused = probed.failed.filter(|(_, failure)| *failure == ProbeFailure::Refused);
    let answered = sensors.stats(key).map(|stats| time(stats.answered_ns));
    probed.answered.max(answered.max(refused.map(|(at, _)| at)).unwrap_or_default())
}
