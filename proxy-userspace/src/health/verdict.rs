//! The one judgement that every probe, metric and Node update follows. Pure.

use std::time::{Duration, Instant};

use super::observations::{Failure, Modes, Observations, Reach};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Check {
    Tasks,
    Generation,
    Attach,
    Tables,
    Canary,
    Synced,
    Api,
    Node,
    Reach,
}

impl Check {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tasks => "tasks",
            Self::Generation => "generation",
            Self::Attach => "attach",
            Self::Tables => "tables",
            Self::Canary => "canary",
            Self::Synced => "synced",
            Self::Api => "api",
            Self::Node => "node",
            Self::Reach => "reach",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Probe {
    /// Would a restart be worth trying?
    Livez,
    /// Should load balancers send traffic here?
    Healthz,
    /// Is the node known to follow the cluster? A rollout halts on it.
    Readyz,
}

/// Waits up to this long are routine.
const MOMENT: Duration = Duration::from_secs(1);
const EVERY_PROBE: &[Probe] = &[Probe::Livez, Probe::Healthz, Probe::Readyz];
const ALL_BUT_LIVEZ: &[Probe] = &[Probe::Healthz, Probe::Readyz];

#[derive(Clone, Debug)]
pub struct Finding {
    pub check: Check,
    /// Holds no age or count, so that it stays the same while its cause does.
    pub reason: String,
    /// It passes for now, and will fail if its cause lasts.
    pub is_in_doubt: bool,
    /// If not, it passes only because nothing was looked at.
    pub is_checked: bool,
    fails: &'static [Probe],
}

impl Finding {
    pub fn is_ok(&self) -> bool {
        self.fails.is_empty()
    }
}

/// What the Node should be told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Standing {
    Verified,
    /// Not yet synced, or failing for less than the timeout. The Node is left as it is.
    Undecided,
    Failing {
        reason: &'static str,
        message: String,
    },
    /// The datapath is verified, and gets no client through. That can have a cause that all nodes
    /// share, so it brings no taint.
    Unreached {
        reason: &'static str,
        message: String,
    },
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub findings: [Finding; 9],
    pub generation: u64,
    /// The age of the oldest change not yet in the kernel, or of the last confirmation if older.
    pub generation_age: Duration,
    pub committed: Option<Instant>,
    pub warnings: Vec<String>,
    pub modes: Modes,
    reach: Reach,
}

impl Verdict {
    pub fn new(seen: Observations, now: Instant, timeout: Duration) -> Self {
        let Observations { datapath, watches_down, draining, reach, stuck } = seen;
        let age = |since: Instant| now.saturating_duration_since(since);
        let overdue = |since: Instant| age(since) > timeout;
        let limit = humantime::format_duration(timeout);
        let finding = |check, fails, reason: &str| Finding {
            check,
            fails,
            reason: reason.into(),
            is_in_doubt: false,
            is_checked: true,
        };
        let unchecked =
            |check, reason| Finding { is_checked: false, ..finding(check, &[], reason) };
        let pending = |check, it: &Failure, reason: &str| Finding {
            is_in_doubt: age(it.since) > MOMENT,
            ..finding(check, &[], reason)
        };
        let verified = |check, failure: &Option<Failure>, fine| match failure {
            Some(failure) if overdue(failure.since) => finding(check, EVERY_PROBE, &failure.reason),
            Some(failure) => finding(check, ALL_BUT_LIVEZ, &failure.reason),
            None if datapath.confirmed.is_none() => {
                unchecked(check, "not checked before the first lists")
            }
            None => finding(check, &[], fine),
        };

        let tasks = match &stuck {
            Some(reason) => finding(Check::Tasks, EVERY_PROBE, reason),
            None => finding(Check::Tasks, &[], "all tasks run"),
        };
        let generation = match (&datapath.waiting, datapath.confirmed) {
            (Some(failure), _) if overdue(failure.since) => {
                let reason = format!(
                    "a change has not reached the kernel within {limit}: {}",
                    failure.reason
                );
                finding(Check::Generation, EVERY_PROBE, &reason)
            }
            (_, Some(confirmed)) if overdue(confirmed) => {
                let reason = format!("the kernel has not confirmed the tables within {limit}");
                finding(Check::Generation, EVERY_PROBE, &reason)
            }
            (Some(failure), _) => pending(
                Check::Generation,
                failure,
                &format!("a change is waiting: {}", failure.reason),
            ),
            (None, _) => finding(Check::Generation, &[], "no change is waiting"),
        };
        let attach =
            verified(Check::Attach, &datapath.attach, "every socket hook and uplink is attached");
        let tables = match &datapath.tables {
            None if !datapath.synced => {
                unchecked(Check::Tables, "not audited before the first lists")
            }
            failure => verified(Check::Tables, failure, "the audit finds no damage"),
        };
        let canary =
            verified(Check::Canary, &datapath.canary, "a real connect() follows the tables");
        let synced = match (datapath.synced, datapath.inherited) {
            (true, _) => finding(Check::Synced, &[], "the first lists are in the kernel"),
            (false, true) => {
                let reason = "the first lists are not in the kernel; an inherited datapath serves";
                finding(Check::Synced, &[Probe::Readyz], reason)
            }
            (false, false) => {
                finding(Check::Synced, ALL_BUT_LIVEZ, "the first lists are not in the kernel")
            }
        };
        let api = match watches_down.iter().min_by_key(|it| it.since) {
            Some(failure) if overdue(failure.since) => {
                finding(Check::Api, &[Probe::Readyz], &failure.reason)
            }
            Some(failure) => pending(Check::Api, failure, &failure.reason),
            None => finding(Check::Api, &[], "every watch is up"),
        };
        let node = match draining {
            Some(true) => {
                finding(Check::Node, &[Probe::Healthz], "the Node is being deleted or scaled down")
            }
            Some(false) => finding(Check::Node, &[], "the Node is not being drained"),
            None => unchecked(Check::Node, "not checked, since no Node has been seen"),
        };
        let reaches = match &reach {
            Reach::Unobserved => {
                unchecked(Check::Reach, "not checked, since no traffic is observed")
            }
            Reach::Unrefuted => {
                finding(Check::Reach, &[], "no traffic shows this node to be cut off from backends")
            }
            Reach::Lost { message, .. } => finding(Check::Reach, &[Probe::Healthz], message),
        };

        let oldest = datapath.waiting.iter().map(|it| it.since).chain(datapath.confirmed).min();
        Self {
            findings: [tasks, generation, attach, tables, canary, synced, api, node, reaches],
            reach,
            generation: datapath.generation,
            generation_age: oldest.map(age).unwrap_or_default(),
            committed: datapath.committed,
            warnings: datapath.warnings,
            modes: datapath.modes,
        }
    }

    pub fn failures(&self, probe: Probe) -> impl Iterator<Item = &Finding> {
        self.findings.iter().filter(move |finding| finding.fails.contains(&probe))
    }

    pub fn passes(&self, probe: Probe) -> bool {
        self.failures(probe).next().is_none()
    }

    /// As [`Self::passes`], whether or not the Node is being drained.
    pub fn proxy_passes(&self, probe: Probe) -> bool {
        self.failures(probe).all(|finding| finding.check == Check::Node)
    }

    pub fn finding(&self, check: Check) -> &Finding {
        &self.findings[check as usize]
    }

    pub fn standing(&self) -> Standing {
        // Root causes first, since each of these can make the generation stale too.
        let followed = [
            (Check::Tasks, "TaskStuck"),
            (Check::Attach, "HookNotAttached"),
            (Check::Tables, "TablesDamaged"),
            (Check::Canary, "CanaryFailed"),
            (Check::Generation, "GenerationStale"),
        ];
        let lasting =
            followed.iter().find(|(check, _)| self.finding(*check).fails.contains(&Probe::Livez));
        let message = |check: Check| {
            let cause = &self.finding(check).reason;
            format!("{cause}. See the {} check in socklb's docs/health.md", check.name())
        };
        if let Some(&(check, reason)) = lasting {
            return Standing::Failing { reason, message: message(check) };
        }
        if let Reach::Lost { reason, .. } = self.reach {
            return Standing::Unreached { reason, message: message(Check::Reach) };
        }
        let fine = self.finding(Check::Synced).is_ok() && self.proxy_passes(Probe::Healthz);
        if fine { Standing::Verified } else { Standing::Undecided }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::health::observations::DatapathStatus;

    const TIMEOUT: Duration = Duration::from_secs(30);

    /// Alters a healthy node. `ago` gives a failure of that many seconds.
    type Fault = fn(&mut Observations, &dyn Fn(u64) -> Option<Failure>);

    #[rustfmt::skip]
    const CASES: &[(&str, Fault, [u16; 3], &str)] = &[
        ("quiet for a day", |_, _| {}, [200, 200, 200], "verified"),
        ("a young change", |it, ago| it.datapath.waiting = ago(29), [200, 200, 200], "verified"),
        ("an old change", |it, ago| it.datapath.waiting = ago(31), [503, 503, 503], "GenerationStale"),
        ("unconfirmed", |it, ago| it.datapath.confirmed = ago(31).map(|it| it.since), [503, 503, 503], "GenerationStale"),
        ("just detached", |it, ago| it.datapath.attach = ago(1), [200, 503, 503], "undecided"),
        ("long detached", |it, ago| it.datapath.attach = ago(31), [503, 503, 503], "HookNotAttached"),
        ("just damaged", |it, ago| it.datapath.tables = ago(1), [200, 503, 503], "undecided"),
        ("long damaged", |it, ago| it.datapath.tables = ago(31), [503, 503, 503], "TablesDamaged"),
        ("canary just failed", |it, ago| it.datapath.canary = ago(1), [200, 503, 503], "undecided"),
        ("canary long failed", |it, ago| it.datapath.canary = ago(31), [503, 503, 503], "CanaryFailed"),
        ("first start", |it, _| it.datapath.synced = false, [200, 503, 503], "undecided"),
        ("restart", |it, _| (it.datapath.synced, it.datapath.inherited) = (false, true), [200, 200, 503], "undecided"),
        ("a short outage", |it, ago| it.watches_down.extend(ago(29)), [200, 200, 200], "verified"),
        ("a long outage", |it, ago| it.watches_down.extend(ago(3600)), [200, 200, 503], "verified"),
        ("draining", |it, _| it.draining = Some(true), [200, 503, 200], "verified"),
        ("cut off", |it, _| it.reach = Reach::Lost { reason: "NoRoute", message: "why".into() }, [200, 503, 200], "NoRoute"),
        ("a stuck task", |it, _| it.stuck = Some("stuck".into()), [503, 503, 503], "TaskStuck"),
    ];

    #[test]
    fn each_fault_fails_its_own_probes() {
        let start = Instant::now();
        let now = start + Duration::from_secs(86_400);
        let ago = |seconds| {
            Some(Failure { since: now - Duration::from_secs(seconds), reason: "why".into() })
        };
        for (name, fault, codes, standing) in CASES {
            let datapath = DatapathStatus {
                committed: Some(start),
                confirmed: Some(now),
                synced: true,
                ..Default::default()
            };
            let mut seen = Observations { datapath, ..Default::default() };
            fault(&mut seen, &ago);
            let verdict = Verdict::new(seen, now, TIMEOUT);
            let code = |probe| if verdict.passes(probe) { 200 } else { 503 };
            assert_eq!([Probe::Livez, Probe::Healthz, Probe::Readyz].map(code), *codes, "{name}");
            let told = match verdict.standing() {
                Standing::Verified => "verified",
                Standing::Undecided => "undecided",
                Standing::Failing { reason, .. } | Standing::Unreached { reason, .. } => reason,
            };
            assert_eq!(told, *standing, "{name}");
            assert!(
                verdict.findings.iter().enumerate().all(|(index, it)| it.check as usize == index)
            );
        }
    }
}
