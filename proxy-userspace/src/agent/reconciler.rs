//! Gets the plan into the kernel: in place if it can, and otherwise by installing a fresh datapath.
//!
//! It decides when to write and when to install. What it did is returned, for its caller to report.

use std::time::{Duration, Instant};

use anyhow::Result;
use proxy_common::Frontend;
use tracing::debug;

use crate::{
    cluster::{
        backoff::Backoff,
        facts::{Change, Decoded, Update},
    },
    datapath::{Backlog, WriteError},
    health::observations::Failure,
    plan::{Interest, OutliersByService, Plan, PoolUpdate, Problem, Trigger},
};

/// How long complete lists wait for the Node, whose zone decides their hints. Longer than a retry.
const NODE_PATIENCE: Duration = Duration::from_secs(10);

/// The datapath, as the reconciler needs it.
pub trait Kernel {
    /// Whether the tables are this agent's own, so that they can be written in place.
    fn is_synced(&self) -> bool;
    /// Each frontend that the tables have, with its [`Set::service`](proxy_common::Set::service).
    fn frontends(&self) -> Vec<(Frontend, u64)>;
    /// Leaves in `backlog` what it could not write.
    fn write(&mut self, plan: &Plan, backlog: &mut Backlog) -> Result<(), WriteError>;
    fn install(&mut self, plan: &Plan) -> Result<()>;
}

/// How far the first sync has got.
#[derive(Clone, Copy)]
enum Phase {
    Listing,
    /// Services and slices have been complete since then.
    AwaitingNode(Instant),
    /// The plan has been the whole truth since then.
    Following(Instant),
}

/// What one [`Reconciler::sync`] did.
#[derive(Default)]
pub struct Progress {
    pub new_problems: Vec<Problem>,
    pub triggers: Vec<Trigger>,
    pub pools: Vec<PoolUpdate>,
    /// The UDP frontends that the plan has changed, whether or not they are written yet.
    pub udp_frontends: Vec<Frontend>,
    /// How many frontends were written in place, if all of them were, and when that was done.
    pub generation: Option<(usize, Instant)>,
    /// The node's own tables may have changed in place.
    pub wrote_node: bool,
    pub install: Option<Install>,
    /// The kernel holds every change that has arrived.
    pub is_caught_up: bool,
}

pub enum Install {
    /// With the error that had kept the old tables from being written, if any.
    Done(Option<WriteError>),
    Failed {
        cause: String,
        retry_in: Duration,
    },
}

pub struct Reconciler {
    plan: Plan,
    backlog: Backlog,
    phase: Phase,
    is_node_listed: bool,
    /// Why the backlog could not be written in place.
    write_error: Option<WriteError>,
    /// Why the last install failed, while one is still needed.
    install_error: Option<String>,
    next_install: Instant,
    install_backoff: Backoff,
}

/// By tokio's clock, which a test can pause. Outside a test it is the system's.
fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

impl Reconciler {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            backlog: Backlog::default(),
            phase: Phase::Listing,
            is_node_listed: false,
            write_error: None,
            install_error: None,
            next_install: now(),
            install_backoff: Backoff::default(),
        }
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    pub fn apply(&mut self, change: Change) {
        self.is_node_listed |= matches!(change, Change::Zone(_));
        match &change {
            Change::Services(Update::One(name, _)) => debug!("Service {name} has changed"),
            Change::Slices(Update::One(name, Decoded::Usable(slice))) => {
                debug!("Service {} has changed, in EndpointSlice {name}", slice.service)
            }
            Change::Slices(Update::One(name, _)) => debug!("EndpointSlice {name} has gone"),
            _ => {}
        }
        self.plan.apply(change);
    }

    pub fn watch_pools(&mut self, interest: Interest) {
        self.plan.watch_pools(interest);
    }

    pub fn stop_unwrapping(&mut self) {
        self.plan.set_unwraps(false);
    }

    pub fn set_outliers(&mut self, outliers: OutliersByService) {
        self.plan.set_outliers(outliers);
    }

    /// The node's interfaces or addresses need writing.
    pub fn topology_changed(&mut self, since: Instant) {
        self.backlog.add_node(since);
    }

    /// `arrived` is when the oldest of the changes since the last call did. `is_damaged` asks for a
    /// fresh datapath, however the writes go.
    pub fn sync(
        &mut self,
        kernel: &mut impl Kernel,
        arrived: Instant,
        is_damaged: bool,
    ) -> Progress {
        if !self.advance_phase(kernel) {
            return Progress::default();
        }
        let mut progress = self.settle(arrived);
        if kernel.is_synced() && !self.backlog.is_empty() {
            let frontends = self.backlog.frontends();
            progress.wrote_node = self.backlog.has_node();
            self.write_error = kernel.write(&self.plan, &mut self.backlog).err();
            progress.generation =
                (self.write_error.is_none() && frontends > 0).then(|| (frontends, now()));
        }
        if kernel.is_synced() && self.write_error.is_none() && !is_damaged {
            self.install_error = None;
        } else if now() >= self.next_install {
            progress.install = Some(self.install(kernel));
        }
        progress.is_caught_up = kernel.is_synced() && self.backlog.is_empty();
        progress
    }

    /// Returns whether the first lists are complete, so that the kernel may be changed.
    fn advance_phase(&mut self, kernel: &impl Kernel) -> bool {
        if matches!(self.phase, Phase::Listing) && self.plan.is_complete() {
            self.phase = Phase::AwaitingNode(now());
        }
        if let Phase::AwaitingNode(since) = self.phase
            && (self.is_node_listed || now() - since > NODE_PATIENCE)
        {
            self.phase = Phase::Following(now());
            self.plan.inherit(|| kernel.frontends());
        }
        matches!(self.phase, Phase::Following(_))
    }

    /// Brings the plan up to date, and puts what that changes in the backlog.
    fn settle(&mut self, arrived: Instant) -> Progress {
        let settled = self.plan.settle();
        let udp_frontends = settled.frontends.iter().copied().filter(Frontend::is_udp).collect();
        self.backlog.add(settled.frontends, arrived);
        if settled.small_tables {
            self.backlog.add_node(arrived);
        }
        Progress {
            new_problems: settled.new_problems,
            triggers: settled.triggers,
            pools: settled.pools,
            udp_frontends,
            ..Progress::default()
        }
    }

    fn install(&mut self, kernel: &mut impl Kernel) -> Install {
        if let Err(error) = kernel.install(&self.plan) {
            let (cause, retry_in) = (format!("{error:#}"), self.install_backoff.next_delay());
            (self.install_error, self.next_install) = (Some(cause.clone()), now() + retry_in);
            return Install::Failed { cause, retry_in };
        }
        (self.install_error, self.install_backoff, self.backlog) = Default::default();
        Install::Done(self.write_error.take())
    }

    /// Since when the oldest change that is not in the kernel has waited, and why.
    pub fn waiting(&self, is_synced: bool) -> Option<Failure> {
        let Phase::Following(listed) = self.phase else { return None };
        let since = if is_synced { self.backlog.oldest()? } else { listed };
        let reason = (self.write_error.as_ref())
            .map_or_else(|| "the first lists are not installed".into(), ToString::to_string);
        Some(Failure { since, reason })
    }

    pub fn install_error(&self) -> Option<&str> {
        self.install_error.as_deref()
    }
}
