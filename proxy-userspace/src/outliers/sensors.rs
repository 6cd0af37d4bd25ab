//! What the detector can find out and do. Each time is a reading of `CLOCK_MONOTONIC`.

use std::time::Duration;

use proxy_common::{BackendKey, BackendStats, Family};

pub use crate::host::probe::ProbeFailure;

/// What has come of a backend's recent probes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Probed {
    pub sent: Duration,
    pub answered: Duration,
    pub failed: Option<(Duration, ProbeFailure)>,
}

impl Probed {
    pub fn failure_since(&self, since: Duration) -> Option<ProbeFailure> {
        self.failed.filter(|&(at, _)| at >= since).map(|(_, failure)| failure)
    }
}

pub trait Sensors {
    /// `None` for a backend that is not in use.
    fn stats(&mut self, key: &BackendKey) -> Option<BackendStats>;
    /// Forgets its unanswered attempts.
    fn acquit(&mut self, key: &BackendKey);
    /// Forgets all about it, because its pod has gone.
    fn reset(&mut self, key: &BackendKey);
    /// How many answers clients have had from any backend.
    fn answers(&mut self) -> u64;
    /// Some TCP backends that are in use, and answered their last client.
    fn sound_backends(&mut self) -> Vec<BackendKey>;

    /// Sends a probe, unless one was sent less than `interval` ago or too many are under way.
    fn probe(&mut self, key: &BackendKey, interval: Duration);
    fn probed(&self, key: &BackendKey) -> Probed;

    fn is_forwarding(&mut self, family: Family) -> Option<bool>;
    /// A firewall rule, if there is one in the way of each of `backends`.
    fn rule_that_stops(&mut self, backends: &[BackendKey]) -> Option<String>;
}

pub fn time(ns: u64) -> Duration {
    Duration::from_nanos(ns)
}

/// A few probes in quick succession, so that one lost packet decides nothing.
#[derive(Clone, Copy, Debug)]
pub struct Round {
    pub began: Duration,
}

impl Round {
    const INTERVAL: Duration = Duration::from_millis(90);
    const LENGTH: Duration = Duration::from_millis(450);

    /// Probes each of `keys`, and returns whether all have had their time to answer.
    pub fn advance(
        &mut self,
        keys: &[BackendKey],
        now: Duration,
        sensors: &mut impl Sensors,
    ) -> bool {
        if now >= self.began + Self::LENGTH {
            return true;
        }
        keys.iter().for_each(|key| sensors.probe(key, Self::INTERVAL));
        // A probe that could not be sent has not failed.
        if keys.iter().any(|key| sensors.probed(key).sent + Self::INTERVAL < self.began) {
            self.began = now;
        }
        false
    }
}
