//! Asks the kernel whether the datapath is what the agent made it, mends hooks and pins on the spot,
//! and remembers what is still wrong.

use std::{collections::BTreeSet, time::Instant};

use tracing::{error, warn};

use super::{
    interfaces_task::HOOKING_BUDGET,
    metrics::{Repair, VerifierMetrics},
    shortages::Shortage,
};
use crate::{
    cluster::events::{Event, Recorder, Regarding, Severity},
    datapath::{Datapath, HookState, TcReport, WriteError, canary},
    health::observations::{DatapathStatus, Failure},
    host::clock,
    plan::Plan,
};

pub struct Verifier {
    metrics: VerifierMetrics,
    events: Recorder,
    started: Instant,
    found: Findings,
    shortages: [Shortage; 3],
}

#[derive(Default)]
struct Findings {
    cgroup_hooks: Option<Failure>,
    /// The cgroup hooks on which another program runs before ours.
    preceded: Vec<&'static str>,
    tc: TcReport,
    /// What keeps outside clients from being served.
    uplinks: Option<Failure>,
    tables: Option<Failure>,
    canary: Option<Failure>,
    pins: Option<String>,
    dsr: Option<String>,
    dsr_unverified: Option<String>,
}

/// What a round of checks has put right, that others must follow up.
pub struct Mended {
    /// While a cgroup hook was away, sockets may have gone untranslated.
    pub cgroup_hooks: bool,
}

impl Verifier {
    pub fn new(metrics: VerifierMetrics, events: Recorder) -> Self {
        Self {
            metrics,
            events,
            started: Instant::now(),
            found: Findings::default(),
            shortages: Shortage::all(),
        }
    }

    pub fn check_all(&mut self, datapath: &mut Datapath, plan: &Plan) -> Mended {
        let mut mended = Mended { cgroup_hooks: false };
        if datapath.state().is_some() {
            mended = self.check_cgroup_hooks(datapath, plan);
            self.check_canary(datapath);
        }
        for shortage in &mut self.shortages {
            if shortage.observe(datapath) {
                raise(&self.events, shortage.reason, shortage.message.into());
            }
        }
        let dsr = datapath.review_dsr(plan);
        let failures = dsr.failure_warning();
        if let Some(message) = failures.clone().filter(|_| failures != self.found.dsr) {
            raise(&self.events, "DirectReturnFails", message);
        }
        (self.found.dsr, self.found.dsr_unverified) = (failures, dsr.unverified_warning());
        self.check_pins(datapath);
        if self.found.tables.is_none() {
            let damage = datapath.audit_step().err().map(|error| format!("{error:#}"));
            self.found.tables = Failure::following(None, damage);
        }
        mended
    }

    /// Whether something is wrong that only a fresh datapath can mend.
    pub fn needs_install(&self) -> bool {
        let Findings { tables, canary, .. } = &self.found;
        tables.is_some() || canary.is_some()
    }

    /// Checks a fresh datapath, and reports what it has mended.
    pub fn check_install(&mut self, datapath: &mut Datapath, write_error: Option<WriteError>) {
        // Growth is no fault.
        let unwritable = write_error.filter(|error| !matches!(error, WriteError::Full));
        let canary = self.found.canary.clone();
        self.check_canary(datapath);
        self.check_tc_hooks(datapath);
        let canary = canary.filter(|_| self.found.canary.is_none());
        for (repair, cause) in [
            (Repair::Unwritable, unwritable.map(|error| error.to_string())),
            (Repair::Tables, self.found.tables.take().map(|failure| failure.reason)),
            (Repair::Canary, canary.map(|failure| failure.reason)),
        ] {
            if let Some(cause) = cause {
                self.repaired(repair, format!("rebuilt the datapath: {cause}"));
            }
        }
    }

    fn check_canary(&mut self, datapath: &mut Datapath) {
        let failure = datapath.confirm().err().map(|error| format!("{error:#}"));
        self.found.canary = Failure::following(self.found.canary.as_ref(), failure);
    }

    fn check_cgroup_hooks(&mut self, datapath: &mut Datapath, plan: &Plan) -> Mended {
        let (mut mended, mut broken) = (Vec::new(), None);
        self.found.preceded.clear();
        for (hook, state) in datapath.mend_cgroup_hooks() {
            self.metrics.hook(hook.name, !matches!(state, HookState::Broken(_)));
            match state {
                HookState::Attached => {}
                HookState::Preceded => self.found.preceded.push(hook.name),
                HookState::Mended => mended.push(hook.name),
                HookState::Broken(error) => broken = broken.or(Some(format!("{error:#}"))),
            }
        }
        if !mended.is_empty() {
            self.repaired(Repair::Hooks, format!("attached again: {}", mended.join(", ")));
        }
        if broken.is_none() && !self.found.preceded.is_empty() {
            broken = datapath.find_shadow(plan).err().map(|error| format!("{error:#}"));
        }
        if let (None, Some(reason)) = (&self.found.cgroup_hooks, &broken) {
            error!("{reason}");
        }
        self.found.cgroup_hooks = Failure::following(self.found.cgroup_hooks.as_ref(), broken);
        Mended { cgroup_hooks: !mended.is_empty() }
    }

    /// Only at a start and after an install. Otherwise the interfaces' thread sends its reports.
    pub fn check_tc_hooks(&mut self, datapath: &Datapath) {
        self.take_tc_report(datapath.tc_hooks().mend(HOOKING_BUDGET), datapath);
    }

    pub fn take_tc_report(&mut self, mut report: TcReport, datapath: &Datapath) {
        if !report.repairs.is_empty() {
            self.repaired(Repair::Hooks, report.repairs.join("; "));
        }
        report.failure = report.failure.or_else(|| datapath.topology().failure.clone());
        report.warnings.extend(datapath.topology().warnings.iter().cloned());
        for warning in report.warnings.iter().filter(|it| !self.found.tc.warnings.contains(it)) {
            warn!("{warning}");
        }
        if let (None, Some(reason)) = (&self.found.tc.failure, &report.failure) {
            error!("{reason}");
        }
        self.found.uplinks =
            Failure::following(self.found.uplinks.as_ref(), report.failure.clone());
        self.metrics.tc_hooks(&report);
        self.found.tc = report;
    }

    /// Whether any waits for its hooks, or was refused them.
    pub fn has_unhooked_pods(&self) -> bool {
        self.found.tc.unhooked.iter().any(|&count| count > 0)
    }

    pub fn refused_interfaces(&self) -> &BTreeSet<u32> {
        &self.found.tc.refused
    }

    fn check_pins(&mut self, datapath: &mut Datapath) {
        let restored = datapath.restore_pins();
        self.metrics.pinned(restored.is_ok());
        match restored {
            Ok(restored) => {
                self.found.pins = None;
                if restored > 0 {
                    self.repaired(Repair::Pins, format!("restored {restored} missing pins"));
                }
            }
            // Only a warning: we hold the last reference, so a restart would end the datapath.
            Err(cause) if self.found.pins.is_none() => {
                let message = format!("the datapath would not outlive the agent: {cause:#}");
                raise(&self.events, "PinsLost", message.clone());
                self.found.pins = Some(message);
            }
            Err(_) => {}
        }
    }

    fn repaired(&self, repair: Repair, message: String) {
        self.metrics.repaired(repair);
        raise(&self.events, "DatapathRepaired", message);
    }

    /// `waiting` and `install_error` are the reconciler's.
    pub fn status(
        &self,
        datapath: &Datapath,
        waiting: Option<Failure>,
        install_error: Option<&str>,
    ) -> DatapathStatus {
        let (found, state, synced) = (&self.found, datapath.state(), datapath.is_synced());
        let unmended = |failure: Failure| match install_error {
            Some(cause) => Failure {
                reason: format!("{}, and a rebuild failed: {cause}", failure.reason),
                ..failure
            },
            None => failure,
        };
        let serves = match state {
            Some(state) => state.generation > 0 && found.canary.is_none(),
            None => canary::a_datapath_serves(),
        };
        let preceded = (!found.preceded.is_empty())
            .then(|| format!("another program runs before ours on {}", found.preceded.join(", ")));
        DatapathStatus {
            generation: state.map_or(0, |state| state.generation),
            committed: state.and_then(|state| clock::instant(state.committed_ns)),
            // How long an earlier agent was dead says nothing about this one.
            confirmed: state.map(|state| {
                clock::instant(state.confirmed_ns).unwrap_or(self.started).max(self.started)
            }),
            waiting: waiting.map(unmended),
            attach: found.cgroup_hooks.clone().or_else(|| found.uplinks.clone().map(unmended)),
            tables: found.tables.clone().map(unmended),
            canary: found.canary.clone().map(unmended),
            synced,
            inherited: !synced && serves,
            warnings: (found.pins.iter().chain(&found.dsr).chain(&found.tc.warnings).cloned())
                .chain(preceded)
                .chain(found.dsr_unverified.clone())
                .chain(
                    self.shortages.iter().filter(|it| it.is_active()).map(|it| it.message.into()),
                )
                .collect(),
            ..DatapathStatus::default()
        }
    }
}

/// Logs a warning, and posts it as an Event on the Node.
pub fn raise(events: &Recorder, reason: &'static str, message: String) {
    warn!(reason, "{message}");
    events.record(Event::new(Regarding::ThisNode, Severity::Warning, reason, message));
}
