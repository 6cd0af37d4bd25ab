//! Ends a process that stays stuck, so that it is restarted even where nothing probes it, and
//! keeps systemd and the termination log up to date.
//!
//! This thread never logs, because a blocked log is one of the ways to get stuck.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use sd_notify::NotifyState;
use tracing::{error, info, warn};

use super::{
    exit::{Exit, exit_after},
    failed_start::tell_node,
    shared::Shared,
};
use crate::health::{
    tasks::Pulse,
    verdict::{Check, Probe, Verdict},
};

const TICK: Duration = Duration::from_millis(500);

pub(super) fn run(shared: &Arc<Shared>) -> ! {
    let announcer = announcer(shared.clone());
    let mut told = None;
    let mut ready = false;
    // Counted in our own ticks, so that a process that was paused as a whole is not blamed.
    let mut stuck_for = Duration::ZERO;
    loop {
        thread::sleep(TICK);
        let verdict = shared.status.verdict();
        let tasks = verdict.finding(Check::Tasks);
        stuck_for = if tasks.is_ok() { Duration::ZERO } else { stuck_for + TICK };
        // The stuck task may be the one that reports, and a probe may end us before the timeout.
        if stuck_for == TICK * 2 {
            let (standing, shared) = (verdict.standing(), shared.clone());
            let _ = thread::Builder::new()
                .spawn(move || tell_node(&shared, &standing, &Pulse::default()));
        }
        if stuck_for > shared.status.timeout {
            let (message, shared) =
                (format!("socklb ends itself: {}", tasks.reason), shared.clone());
            exit_after(Exit::Stuck as i32, move || {
                shared.settings.termination_log.write(&message);
                error!("{message}");
            });
        }

        let summary = Summary::of(&verdict);
        let mut states = Vec::new();
        states.extend(verdict.passes(Probe::Livez).then_some(NotifyState::Watchdog));
        if !ready && verdict.proxy_passes(Probe::Healthz) {
            ready = true;
            states.push(NotifyState::Ready);
        }
        let summary_line = summary.text.replace('\n', " ");
        if told.as_ref() != Some(&summary) && announcer.try_send(summary.clone()).is_ok() {
            states.push(NotifyState::Status(&summary_line));
            told = Some(summary);
        }
        if !states.is_empty() {
            // Without systemd this does nothing, and with it a failure ends in its own watchdog.
            let _ = sd_notify::notify(&states);
        }
    }
}

#[derive(Clone, PartialEq)]
struct Summary {
    alive: bool,
    ready: bool,
    /// A check fails for another cause than a start or a drain.
    is_troubled: bool,
    text: String,
}

impl Summary {
    fn of(verdict: &Verdict) -> Self {
        let failing = verdict.findings.iter().filter(|finding| !finding.is_ok());
        let failing: Vec<_> =
            failing.map(|it| format!("{}: {}", it.check.name(), it.reason)).collect();
        let text =
            if failing.is_empty() { "every check passes".into() } else { failing.join("; ") };
        let is_troubled = verdict
            .findings
            .iter()
            .any(|it| !it.is_ok() && ![Check::Synced, Check::Node].contains(&it.check));
        Self {
            is_troubled,
            alive: verdict.passes(Probe::Livez),
            ready: verdict.passes(Probe::Readyz),
            text,
        }
    }
}

/// A thread that writes down each change of health, and may block doing so.
fn announcer(shared: Arc<Shared>) -> mpsc::SyncSender<Summary> {
    let (sender, summaries) = mpsc::sync_channel::<Summary>(4);
    let announce = move || {
        for Summary { alive, ready, is_troubled, text } in summaries {
            if ready || !alive {
                shared.settings.termination_log.write(if ready { "" } else { &text });
            }
            match (alive, is_troubled) {
                (false, _) => error!("health: {text}"),
                (true, true) => warn!("health: {text}"),
                (true, false) => info!("health: {text}"),
            }
        }
    };
    if let Err(cause) = thread::Builder::new().name("announcer".into()).spawn(announce) {
        exit_after(Exit::Failed as i32, move || error!("cannot start a thread: {cause}"));
    }
    sender
}
