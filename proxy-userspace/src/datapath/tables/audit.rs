//! Compares the kernel's tables with what was written, a part at a time.

use anyhow::{Context as _, Result, bail, ensure};
use foldhash::HashSet;
use proxy_common::Frontend;

use super::{
    kernel::{CANARY_INDEX, Tables},
    slots::{Slot, Slots},
};
use crate::datapath::bpf::batch::{Batch, Batched as _, Cursor};

/// A pass takes this many steps, whatever the tables' size.
const STEPS: usize = 6;
/// More than any bucket holds. The kernel returns only whole buckets.
const SMALLEST_BATCH: usize = 128;
/// Reading one of these again is cheaper than remembering it.
const SHORT_RUN: u32 = 16;

#[derive(Default)]
pub struct Audit {
    cursor: Cursor,
    /// The sets before this one have been read in this pass.
    next_set: usize,
    /// The long runs that have been read in this pass. Any number of sets may share one.
    read: HashSet<(u32, u32)>,
}

impl Audit {
    pub fn whole(slots: &mut Slots, tables: &Tables) -> Result<()> {
        let mut audit = Self::default();
        slots.by_index().iter_mut().flatten().for_each(|slot| slot.seen = false);
        while !audit.advance(slots, tables)? {}
        Ok(())
    }

    pub fn step(&mut self, slots: &mut Slots, tables: &mut Tables) -> Result<()> {
        let count = slots.len() / STEPS + SMALLEST_BATCH;
        tables.frontend_addresses.iter_mut().try_for_each(|it| it.audit_step(count))?;
        self.advance(slots, tables).map(drop)
    }

    /// Returns whether the pass has ended. After damage it stays where it is, and finds it again.
    fn advance(&mut self, slots: &mut Slots, tables: &Tables) -> Result<bool> {
        let count = slots.len() / STEPS + SMALLEST_BATCH;
        let Batch { entries, next } =
            tables.frontends.batch(self.cursor, count).context("cannot read the frontends map")?;
        entries.iter().try_for_each(|(frontend, index)| tick_off(frontend, *index, slots))?;

        let all = slots.by_index();
        let part = all.len().div_ceil(STEPS);
        let end = if next.is_some() { all.len().min(self.next_set + part) } else { all.len() };
        for (index, slot) in (self.next_set..).zip(&all[self.next_set..end]) {
            slot.iter()
                .try_for_each(|slot| check_set(index as u32, slot, tables, &mut self.read))?;
        }
        if next.is_none() {
            tables.node.audit()?;
            if let Some(slot) = all.iter().flatten().find(|slot| !slot.seen) {
                bail!("frontend {} was deleted", slot.frontend);
            }
            all.iter_mut().flatten().for_each(|slot| slot.seen = false);
        }
        match next {
            Some(cursor) => (self.cursor, self.next_set) = (cursor, end),
            None => *self = Self::default(),
        }
        Ok(next.is_none())
    }
}

fn tick_off(frontend: &Frontend, index: u32, slots: &mut Slots) -> Result<()> {
    if let Some(Some(slot)) = slots.by_index().get_mut(index as usize)
        && slot.frontend == *frontend
    {
        slot.seen = true;
    } else if (*frontend, index) != (Frontend::CANARY, CANARY_INDEX) {
        ensure!(slots.index_of(frontend).is_some(), "frontend {frontend} belongs to no Service");
        bail!("frontend {frontend} was pointed at another set");
    }
    Ok(())
}

fn check_set(
    index: u32,
    slot: &Slot,
    tables: &Tables,
    read: &mut HashSet<(u32, u32)>,
) -> Result<()> {
    let Slot { frontend, set, runs: wanted, .. } = slot;
    ensure!(tables.passes_prefilter(frontend), "the prefilter bit of {frontend} was cleared");
    ensure!(tables.sets.holds(index, &[*set]), "the set of {frontend} was altered");
    let runs = set.runs();
    for (at, run) in runs.iter().enumerate() {
        let key = (run.offset, run.count);
        let is_long = run.count > SHORT_RUN;
        if !(runs[..at].contains(run) || (is_long && read.contains(&key))) {
            ensure!(
                tables.backends.holds(run.offset, &wanted[at]),
                "the backends of {frontend} were altered"
            );
            read.extend(is_long.then_some(key));
        }
    }
    Ok(())
}
