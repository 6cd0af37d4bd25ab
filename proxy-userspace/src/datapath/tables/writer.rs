//! The order of writes that keeps every lookup whole.
//!
//! - A run is written before any set names it, and never changes while it can be reached.
//! - A frontend keeps one set for life, so its hash element is never replaced: a lookup that races
//!   a replacement can miss.
//! - What was unlinked is reused only after a grace period. That includes a deleted hash element,
//!   which the kernel would hand to the next insertion at once.
//! - A set lacks ejected backends only while its fallback is there.

use std::{
    collections::{VecDeque, hash_map::Entry},
    io, mem,
};

use foldhash::{HashMap, HashSet};
use proxy_common::{Backend, Frontend, Run, Set};

use super::{
    arena::Arena,
    backlog::Backlog,
    grace::Ticket,
    slots::{Slot, Slots},
};
use crate::plan::{Backends, Plan, Target};

/// The canary has the first set and the first two backends.
pub const RESERVED: Capacity = Capacity { frontends: 1, backends: 2 };
const SMALLEST: Capacity = Capacity { frontends: 256, backends: 4096 };

/// The tables, as the writer needs them.
pub trait Store {
    fn insert(&mut self, frontend: &Frontend, index: u32) -> io::Result<()>;
    fn remove(&mut self, frontend: &Frontend) -> io::Result<()>;
    fn store_backends(&mut self, offset: u32, backends: &[Backend]);
    /// Each word is stored atomically.
    fn store_set(&mut self, index: u32, set: Set);
    fn ticket(&mut self) -> Ticket;
    fn has_passed(&self, ticket: Ticket) -> bool;
    /// Returns when every ticket has passed.
    fn wait(&mut self) -> io::Result<()>;
}

/// A number of elements of each table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    pub frontends: u32,
    pub backends: u32,
}

impl Capacity {
    /// The kernel memory of tables of this size: `frontends`, `sets` and two more hashes' buckets, and `backends`.
    pub fn bytes(self) -> u64 {
        176 * u64::from(self.frontends) + size_of::<Backend>() as u64 * u64::from(self.backends)
    }

    /// Room for every set to change at once.
    pub fn for_plan(plan: &Plan) -> Self {
        let backends = stored_backends(plan);
        let doubled = |count: usize, reserved: u32| {
            let needed = 2 * count as u32 + reserved;
            needed.next_multiple_of(needed.next_power_of_two().div_ceil(16))
        };
        Self {
            frontends: doubled(plan.entries().count(), RESERVED.frontends).max(SMALLEST.frontends),
            backends: doubled(backends, RESERVED.backends).max(SMALLEST.backends),
        }
    }
}

/// How full the tables are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    pub used: Capacity,
    pub capacity: Capacity,
}

/// The most room that the plan can take. A Service port's frontends share their runs.
pub fn stored_backends(plan: &Plan) -> usize {
    let mut seen = HashSet::default();
    let runs = plan.entries().flat_map(|(_, target)| target.runs());
    runs.filter(|run| !run.is_empty() && seen.insert(run.as_ptr())).map(|run| run.len()).sum()
}

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error("the tables are full")]
    Full,
    #[error("cannot write the {0} map: {1}")]
    Map(&'static str, io::Error),
    #[error("cannot wait for running programs: {0}")]
    Grace(io::Error),
}

/// Equal sets share one run.
struct SharedRun {
    run: Run,
    users: u32,
}

/// What a batch unlinked.
#[derive(Default)]
struct Retired {
    indexes: Vec<u32>,
    runs: Vec<Run>,
}

pub struct Writer {
    pub slots: Slots,
    runs: HashMap<Backends, SharedRun>,
    free_indexes: Arena,
    free_runs: Arena,
    capacity: Capacity,
    used_backends: u32,
    retiring: Retired,
    retired: VecDeque<(Ticket, Retired)>,
    last_deletion: Option<Ticket>,
}

impl Writer {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            slots: Slots::default(),
            runs: HashMap::default(),
            free_indexes: Arena::new(RESERVED.frontends..capacity.frontends),
            free_runs: Arena::new(RESERVED.backends..capacity.backends),
            capacity,
            used_backends: 0,
            retiring: Retired::default(),
            retired: VecDeque::new(),
            last_deletion: None,
        }
    }

    pub fn used(&self) -> Capacity {
        Capacity { frontends: self.slots.len() as u32, backends: self.used_backends }
    }

    /// Writes a whole plan into empty tables.
    pub fn fill(&mut self, store: &mut impl Store, plan: &Plan) -> Result<(), WriteError> {
        self.slots.reserve(plan.targets().len());
        self.runs.reserve(plan.targets().len());
        plan.entries().try_for_each(|(frontend, target)| self.put(store, &frontend, target))
    }

    /// Writes what it can of the backlog and leaves the rest in it. Returns the first error.
    pub fn write(
        &mut self,
        store: &mut impl Store,
        plan: &Plan,
        backlog: &mut Backlog,
    ) -> Result<(), WriteError> {
        self.reclaim(store);
        let changes = mem::take(&mut backlog.frontends);
        let (mut outcome, mut unlinked) = (Ok(()), Vec::new());
        let mut settle = |frontend, since, written: Result<(), WriteError>| {
            if let Err(error) = written {
                backlog.frontends.insert(frontend, since);
                outcome = mem::replace(&mut outcome, Ok(())).and(Err(error));
            }
        };
        for (frontend, since) in changes {
            let Some(target) = plan.target(&frontend) else {
                unlinked.extend([frontend.fallback(), frontend].map(|key| (key, frontend, since)));
                continue;
            };
            let written = (target.fallback.iter())
                .try_for_each(|whole| self.put(store, &frontend.fallback(), whole))
                .and_then(|()| self.put(store, &frontend, target));
            if written.is_ok() && target.fallback.is_none() {
                unlinked.push((frontend.fallback(), frontend, since));
            }
            settle(frontend, since, written);
        }
        // Deletions go last, so that no insertion in this batch has to wait for them.
        for (key, frontend, since) in unlinked {
            settle(frontend, since, self.delete(store, &key));
        }
        self.seal(store);
        outcome
    }

    fn put(
        &mut self,
        store: &mut impl Store,
        frontend: &Frontend,
        target: &Target,
    ) -> Result<(), WriteError> {
        let (mut runs, wanted) = ([Run::default(); 4], target.runs());
        for (acquired, (run, backends)) in runs.iter_mut().zip(wanted).enumerate() {
            *run = self
                .acquire(store, backends)
                .inspect_err(|_| wanted[..acquired].iter().for_each(|it| self.release(it)))?;
        }
        let set = target.stored_at(runs);

        let index = match self.slots.index_of(frontend) {
            Some(index) => {
                store.store_set(index, set);
                index
            }
            None => self
                .insert(store, frontend, set)
                .inspect_err(|_| wanted.iter().for_each(|it| self.release(it)))?,
        };
        let slot = Slot { frontend: *frontend, seen: true, set, runs: wanted.map(Backends::clone) };
        let old = self.slots.put(index, slot);
        old.iter().flat_map(|it| &it.runs).for_each(|it| self.release(it));
        Ok(())
    }

    fn insert(
        &mut self,
        store: &mut impl Store,
        frontend: &Frontend,
        set: Set,
    ) -> Result<u32, WriteError> {
        if self.last_deletion.is_some_and(|ticket| !store.has_passed(ticket)) {
            self.wait(store)?;
        }
        let slot = self.free_indexes.take(1).ok_or(WriteError::Full)?;
        store.store_set(slot.offset, set);
        store.insert(frontend, slot.offset).map_err(|error| {
            self.free_indexes.give_back(slot);
            WriteError::Map("frontends", error)
        })?;
        Ok(slot.offset)
    }

    fn delete(&mut self, store: &mut impl Store, frontend: &Frontend) -> Result<(), WriteError> {
        if let Some(index) = self.slots.index_of(frontend) {
            store.remove(frontend).map_err(|error| WriteError::Map("frontends", error))?;
            self.retiring.indexes.push(index);
            let old = self.slots.remove(frontend);
            old.iter().flat_map(|it| &it.runs).for_each(|it| self.release(it));
        }
        Ok(())
    }

    fn acquire(&mut self, store: &mut impl Store, backends: &Backends) -> Result<Run, WriteError> {
        if backends.is_empty() {
            return Ok(Run::default());
        }
        if let Some(shared) = self.runs.get_mut(backends) {
            shared.users += 1;
            return Ok(shared.run);
        }
        let count = backends.len() as u32;
        let mut run = self.free_runs.take(count);
        // Past half full, waiting would soon be the rule, and larger tables are the answer.
        let roomy = self.used_backends + count <= self.capacity.backends / 2;
        if run.is_none() && roomy && !(self.retired.is_empty() && self.retiring.runs.is_empty()) {
            self.wait(store)?;
            run = self.free_runs.take(count);
        }
        let run = run.ok_or(WriteError::Full)?;
        store.store_backends(run.offset, backends);
        self.runs.insert(backends.clone(), SharedRun { run, users: 1 });
        self.used_backends += count;
        Ok(run)
    }

    fn release(&mut self, backends: &Backends) {
        if backends.is_empty() {
            return;
        }
        if let Entry::Occupied(mut shared) = self.runs.entry(backends.clone()) {
            shared.get_mut().users -= 1;
            if shared.get().users == 0 {
                let run = shared.remove().run;
                self.used_backends -= run.count;
                self.retiring.runs.push(run);
            }
        }
    }

    /// Starts the grace period for what has been unlinked so far.
    fn seal(&mut self, store: &mut impl Store) {
        if self.retiring.runs.is_empty() && self.retiring.indexes.is_empty() {
            return;
        }
        let ticket = store.ticket();
        if !self.retiring.indexes.is_empty() {
            self.last_deletion = Some(ticket);
        }
        self.retired.push_back((ticket, mem::take(&mut self.retiring)));
    }

    fn wait(&mut self, store: &mut impl Store) -> Result<(), WriteError> {
        self.seal(store);
        store.wait().map_err(WriteError::Grace)?;
        self.reclaim(store);
        Ok(())
    }

    fn reclaim(&mut self, store: &impl Store) {
        while let Some((_, retired)) =
            self.retired.pop_front_if(|(ticket, _)| store.has_passed(*ticket))
        {
            retired.runs.into_iter().for_each(|run| self.free_runs.give_back(run));
            for offset in retired.indexes {
                self.free_indexes.give_back(Run { offset, count: 1 });
            }
        }
    }
}
