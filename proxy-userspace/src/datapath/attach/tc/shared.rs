//! The interfaces' hooks, for two threads. Each look at one takes the kernel's lock on all interfaces,
//! which others can hold for seconds. So only an install does that on the thread that writes the tables.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use anyhow::Result;
use arc_swap::ArcSwap;

use super::{
    hooks::{TcHooks, TcReport},
    point::programs,
};
use crate::{
    datapath::bpf::{pins::PinDir, program::Programs},
    host::{network::NetnsId, topology::Topology},
};

#[derive(Clone)]
pub struct SharedTcHooks(Arc<State>);

struct State {
    pins: PinDir,
    topology: ArcSwap<Topology>,
    started: ArcSwap<BTreeSet<NetnsId>>,
    /// With the programs that they should run, once a datapath is known.
    hooks: Mutex<(TcHooks, Option<Programs>)>,
}

impl SharedTcHooks {
    pub fn new(hooks: TcHooks, pins: PinDir, topology: Topology) -> Self {
        let (topology, hooks) = (ArcSwap::from_pointee(topology), Mutex::new((hooks, None)));
        Self(State { pins, topology, started: ArcSwap::default(), hooks }.into())
    }

    fn lock(&self) -> MutexGuard<'_, (TcHooks, Option<Programs>)> {
        self.0.hooks.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set_topology(&self, topology: Topology) {
        self.0.topology.store(topology.into());
    }

    /// These pods' CNI plugins are done, so their interfaces need not wait to be hooked.
    pub fn set_started_pods(&self, pods: BTreeSet<NetnsId>) {
        self.0.started.store(pods.into());
    }

    /// Hooks the pods that were there before the agent, without their time to settle.
    pub fn hook_older_pods(&self, budget: Duration) {
        let mut locked = self.lock();
        if locked.0.hurry_older() {
            self.mend_locked(&mut locked, budget);
        }
    }

    /// Has the hooks run the programs of datapath `number` from now on. With a `budget`, moves them
    /// at once, so that no other round takes that for a repair.
    pub fn switch_to(&self, number: u64, budget: Option<Duration>) {
        let mut locked = self.lock();
        locked.1 = Some(Programs::open(self.0.pins.programs(number), programs()));
        budget.into_iter().for_each(|budget| drop(self.mend_locked(&mut locked, budget)));
    }

    /// Asks the kernel about each hook, and puts back those that are not ours. `budget` is for pods
    /// that have no hooks yet.
    pub fn mend(&self, budget: Duration) -> TcReport {
        self.mend_locked(&mut self.lock(), budget)
    }

    fn mend_locked(
        &self,
        (hooks, programs): &mut (TcHooks, Option<Programs>),
        budget: Duration,
    ) -> TcReport {
        let State { pins, topology, started, .. } = &*self.0;
        let Some(programs) = programs else { return TcReport::default() };
        hooks.started = BTreeSet::clone(&started.load());
        hooks.mend(&topology.load_full(), programs, pins, budget)
    }

    /// Leaves it to the next check if the other thread has the hooks for more than a moment.
    pub fn restore_pins(&self) -> Result<usize> {
        for _ in 0..3 {
            if let Ok(mut locked) = self.0.hooks.try_lock() {
                return locked.0.restore_pins(&self.0.pins);
            }
            thread::sleep(Duration::from_micros(300));
        }
        Ok(0)
    }
}
