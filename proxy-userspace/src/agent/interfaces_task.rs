//! The thread that hooks new interfaces, and mends the hooks of the others.

use std::{
    convert::Infallible,
    sync::mpsc::{Receiver, RecvTimeoutError},
    thread,
    time::Duration,
};

use super::messages::{Mailbox, Message};
use crate::{datapath::SharedTcHooks, health::tasks::Pulse};

const INTERVAL: Duration = Duration::from_millis(500);
/// How long new pods' hooks may hold up an install, or the repair of an uplink's.
pub const HOOKING_BUDGET: Duration = Duration::from_millis(50);

/// `changes` tells of new interfaces and pods.
pub fn run(
    hooks: &SharedTcHooks,
    changes: &Receiver<()>,
    datapath: &Mailbox,
    pulse: &Pulse,
) -> Infallible {
    loop {
        pulse.beat();
        let report = hooks.mend(HOOKING_BUDGET);
        // The pause lets an install have the hooks.
        let patience = if report.unfinished { Duration::from_millis(1) } else { INTERVAL };
        datapath.send(Message::Hooked(report.into()));
        // If the datapath thread has died, the watchdog acts.
        if changes.recv_timeout(patience) == Err(RecvTimeoutError::Disconnected) {
            thread::sleep(patience);
        }
        changes.try_iter().for_each(drop);
    }
}
