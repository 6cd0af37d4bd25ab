//! The thread that sizes and audits the flow table. Both can take long, so the writer does neither.

use std::{
    convert::Infallible,
    sync::mpsc::{Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use tracing::warn;

use super::{
    metrics::{FlowMetrics, Repair, VerifierMetrics},
    shared::Shared,
    verifier::raise,
};
use crate::{
    cluster::events::Recorder,
    datapath::FlowKeeper,
    health::tasks::{Pulse, Task},
};

const AUDIT_INTERVAL: Duration = Duration::from_secs(2);
/// A large table is audited less often, so that this takes one part in so many of a CPU.
const AUDIT_SHARE: u32 = 100;
const LONGEST_INTERVAL: Duration = Duration::from_secs(20);
const BEAT: Duration = Duration::from_millis(500);

pub fn run(
    shared: &Shared,
    events: &Recorder,
    keepers: &Receiver<FlowKeeper>,
    pulse: &Pulse,
) -> Infallible {
    let metrics = FlowMetrics::new(shared.metrics.clone(), shared.settings.flows);
    let repairs = VerifierMetrics::new(shared.metrics.clone());
    let mut keeper = loop {
        pulse.beat();
        match keepers.recv_timeout(BEAT) {
            Ok(keeper) => break keeper,
            Err(RecvTimeoutError::Timeout) => {}
            // The datapath thread died, and the watchdog will act.
            Err(RecvTimeoutError::Disconnected) => thread::sleep(BEAT),
        }
    };
    let (mut next_audit, mut trouble) = (Instant::now(), None);
    loop {
        pulse.beat();
        keeper = keepers.try_iter().last().unwrap_or(keeper);
        let is_alarmed =
            keeper.await_alarm(next_audit.saturating_duration_since(Instant::now()).min(BEAT));
        let began = Instant::now();
        // An audit would hold up growth.
        let audits = !is_alarmed && began >= next_audit;
        if !is_alarmed && !audits {
            continue;
        }
        let report = shared.status.tasks.loading(Task::Flows, || keeper.tend(audits));
        if audits {
            let took = report.as_ref().map_or(Duration::ZERO, |report| report.sweep_took);
            next_audit = began + (took * AUDIT_SHARE).clamp(AUDIT_INTERVAL, LONGEST_INTERVAL);
        }
        let was_troubled = trouble.is_some();
        trouble = match &report {
            Ok(report) => report.refusal.clone(),
            Err(error) => Some(format!("the flow table cannot grow or be checked: {error:#}")),
        };
        shared.status.post_flow_trouble(trouble.clone());
        trouble.iter().filter(|_| !was_troubled).for_each(|it| warn!("{it}"));
        let Ok(report) = report else { continue };
        metrics.sample(&report);
        if let Some(damage) = report.damage {
            repairs.repaired(Repair::Flows);
            raise(events, "DatapathRepaired", format!("rebuilt the flow table: {damage}"));
        }
    }
}
