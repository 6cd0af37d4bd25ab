//! Keeps the flow table sound, and as large as its use calls for.
//!
//! Growing, shrinking and repairing are all one step: moving the flows to a fresh table.

use std::{
    os::fd::AsFd as _,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use aya::maps::{MapData, RingBuf};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use proxy_common::{Flow, Handover, Task};
use tracing::{debug, info};

use super::{
    chores::{Census, Chores, MapMissing},
    limit::FlowLimit,
    release::OldFlows,
    specs,
    table::{Control, Places, Table},
};
use crate::{datapath::bpf::map::Maps, host::memory::Memory};

/// A table shrinks once it has been far too large for this long.
const SHRINK_AFTER: Duration = Duration::from_secs(10);
/// A flow that is busy during one pass of a move is taken in the next.
const MOVE_PASSES: usize = 8;
/// What a slot takes once it has a flow, and half as much again, which is left to the Service tables.
const SLOT_BYTES: u64 = 900;

pub struct FlowKeeper {
    places: Places,
    chores: Chores,
    alarm: RingBuf<MapData>,
    limit: FlowLimit,
    memory: Memory,
    /// The current table and its place, once it is one that this keeper has made. An earlier
    /// agent's cannot be opened without CAP_SYS_ADMIN, so its flows are moved too.
    own: Option<(u32, Table)>,
    old_flows: Option<OldFlows>,
    /// When the table was last seen to need its size.
    needed_at: Instant,
}

/// What one [`FlowKeeper::tend`] found.
pub struct FlowReport {
    pub census: Census,
    pub sweep_took: Duration,
    /// It has been mended.
    pub damage: Option<String>,
    /// Why the table has not grown, though it should.
    pub refusal: Option<String>,
    /// The kernel memory of each map.
    pub bytes: Vec<(&'static str, u64)>,
}

impl FlowKeeper {
    /// There must be only one at a time. `programs` is a datapath's directory of them.
    pub(crate) fn open(
        live: &Maps,
        programs: &Path,
        limit: FlowLimit,
        memory: Memory,
    ) -> Result<Self> {
        let places = Places::open(live)?;
        places.control.set_limit(limit);
        Ok(Self {
            old_flows: if places.control.is_converting() { OldFlows::open(live)? } else { None },
            places,
            chores: Chores::open(programs)?,
            alarm: live.require(&specs::ALARM)?,
            limit,
            memory,
            own: None,
            needed_at: Instant::now(),
        })
    }

    pub(crate) fn control(&self) -> &Control {
        &self.places.control
    }

    /// Returns whether the programs have opened so many flows that the table may need to grow.
    pub fn await_alarm(&mut self, patience: Duration) -> bool {
        let timeout = PollTimeout::try_from(patience).unwrap_or(PollTimeout::MAX);
        // However it ends, the ring says whether there was one.
        let _ = poll(&mut [PollFd::new(self.alarm.as_fd(), PollFlags::POLLIN)], timeout);
        std::iter::from_fn(|| self.alarm.next().map(drop)).count() > 0
    }

    /// Frees expired flows, and resizes the table. An audit also looks for damage.
    pub fn tend(&mut self, audits: bool) -> Result<FlowReport> {
        if self.control().is_converting() {
            self.convert()?;
        }
        let mut damage = self.restore()?;
        let staying = self.finish_move()?;
        let (task, began) = (if audits { Task::Audit } else { Task::Collect }, Instant::now());
        let census = match self.chores.sweep(task, self.control(), self.control().current()) {
            Err(error) if error.is::<MapMissing>() => {
                damage = Some(error.to_string());
                self.replace_missing()?
            }
            census => census? + staying,
        };
        let sweep_took = began.elapsed();
        if census.lost > 0 {
            damage = Some(format!("{} flows were missing from its index", census.lost));
        } else if audits && self.own.as_mut().map_or(Ok(false), |(_, it)| it.has_orphan())? {
            damage = Some("flows were erased from it, and their connections are lost".into());
        }
        let (slots, wanted) = (self.slots(), self.wanted_slots(census));
        let room =
            (wanted > slots).then(|| self.memory.ensure_room(SLOT_BYTES * u64::from(wanted)));
        let refusal =
            room.and_then(Result::err).map(|cause| format!("the flow table cannot grow: {cause}"));
        let wanted = if refusal.is_some() { slots } else { wanted };
        if staying.total() == 0 && (wanted != slots || damage.is_some() || self.own.is_none()) {
            self.move_to(wanted, census.total())?;
        } else {
            self.control().set_countdown(self.limit.headroom(slots, census.total()));
        }
        let bytes = self.own.iter().flat_map(|(_, table)| table.bytes()).collect();
        Ok(FlowReport { census, sweep_took, damage, refusal, bytes })
    }

    fn slots(&self) -> u32 {
        self.control().shape(self.control().current()).slots
    }

    fn wanted_slots(&mut self, census: Census) -> u32 {
        let (slots, needed) = (self.slots(), self.limit.slots_for(census.total()));
        // With twice the flows, so that one which hovers at a threshold is not moved to and fro.
        let ample = self.limit.slots_for(2 * census.total());
        if ample >= slots {
            self.needed_at = Instant::now();
        }
        let is_too_large =
            slots > self.limit.most_slots() || self.needed_at.elapsed() > SHRINK_AFTER;
        // A lower limit waits until the established flows fit.
        if is_too_large && census.established <= self.limit.0 { ample } else { needed.max(slots) }
    }

    /// Puts back what `flow_control` should say of our table, and says so if it did not.
    fn restore(&mut self) -> Result<Option<String>> {
        let Some((place, table)) = &self.own else { return Ok(None) };
        let control = &self.places.control;
        let is_published = (control.current(), control.shape(*place)) == (*place, table.shape);
        if is_published && control.knows_strays() {
            return Ok(None);
        }
        control.set_limit(self.limit);
        control.set_knows_strays();
        self.places.publish(*place, table).map(|()| Some("its control map was altered".into()))
    }

    /// Our own maps still have their flows. An earlier agent's are gone.
    fn replace_missing(&mut self) -> Result<Census> {
        let place = self.control().current();
        let table = match self.own.take() {
            Some((_, table)) => table,
            None => Table::create(self.limit.slots_for(0))?,
        };
        self.places.publish(place, &self.own.insert((place, table)).1)?;
        self.chores.sweep(Task::Collect, self.control(), place)
    }

    fn move_to(&mut self, slots: u32, flows: u32) -> Result<()> {
        debug!(slots, flows, "moving the flows to a fresh table");
        let (place, table) = (self.control().current() ^ 1, Table::create(slots)?);
        self.places.publish(place, &table)?;
        self.needed_at = Instant::now();
        // The flows that are moved count as they come.
        self.control().set_countdown(
            self.limit.headroom(slots, flows).saturating_add(flows).min(i32::MAX as u32),
        );
        self.places.settle(place, &self.own.insert((place, table)).1)?;
        self.finish_move().map(drop)
    }

    /// Empties and frees the table that flows are leaving. Returns those that had to stay, for lack
    /// of room. They are served where they are.
    fn finish_move(&mut self) -> Result<Census> {
        let leaving = self.control().current() ^ 1;
        if self.control().shape(leaving).slots == 0 {
            return Ok(Census::default());
        }
        let mut staying = Census::default();
        for _ in 0..MOVE_PASSES {
            staying = match self.chores.sweep(Task::Move, self.control(), leaving) {
                Err(error) if error.is::<MapMissing>() => Census::default(),
                staying => staying?,
            };
            if staying.total() == 0 {
                self.places.vacate(leaving)?;
                break;
            }
        }
        Ok(staying)
    }

    /// Adds flows that began elsewhere, in a table with room for them even past the limit. Returns
    /// how many were new.
    pub(crate) fn import(&mut self, flows: &[Flow]) -> Result<usize> {
        if flows.is_empty() {
            return Ok(0);
        }
        let present = self.count()?;
        self.add(flows, present)
    }

    /// `present` is how many flows the table has.
    fn add(&mut self, flows: &[Flow], present: u32) -> Result<usize> {
        if let Some(slots) = self.growth_for(present + flows.len() as u32) {
            self.move_to(slots, present)?;
        }
        flows.iter().map(|flow| self.chores.import(*flow).map(usize::from)).sum()
    }

    fn count(&mut self) -> Result<u32> {
        ensure!(self.finish_move()?.total() == 0, "the flow table has no room; raise --max-flows");
        Ok(self.chores.sweep(Task::Collect, self.control(), self.control().current())?.total())
    }

    /// The size that the table must grow to for so many flows, if any.
    fn growth_for(&self, flows: u32) -> Option<u32> {
        let needed = self.limit.slots_for(flows).max(FlowLimit(flows).most_slots());
        (needed > self.slots()).then_some(needed)
    }

    /// Adds records of foreign flows. They matter less than ours, so they get half the limit at
    /// most, and no memory that the container lacks.
    pub(crate) fn reserve(&mut self, records: impl Iterator<Item = Flow>) -> Result<()> {
        let records = Vec::from_iter(records.take(self.limit.0 as usize / 2));
        // The first release has records of its own, which ours would hide.
        if records.is_empty() || self.control().is_converting() {
            return Ok(());
        }
        let present = self.count()?;
        if let Some(slots) = self.growth_for(present + records.len() as u32) {
            self.memory.ensure_room(SLOT_BYTES * u64::from(slots)).with_context(|| {
                format!("cannot reserve the ports of {} connections", records.len())
            })?;
        }
        self.add(&records, present).map(drop)
    }

    /// Ends those of kube-proxy's flows that were imported, and leaves any other with their keys.
    pub(crate) fn forget(&self, mut flows: impl Iterator<Item = Flow>) -> Result<()> {
        flows.try_for_each(|flow| self.chores.forget(flow))
    }

    /// By now all hooks have our programs.
    fn convert(&mut self) -> Result<()> {
        self.control().set_handover(Handover::OpenFlows);
        let mut converted = 0;
        // The release's programs may open a few more flows while they serve their own.
        for pass in 0..MOVE_PASSES {
            let Some(old) = &mut self.old_flows else { break };
            let flows = old.unconverted()?;
            let imported = self.import(&flows);
            converted += imported
                .inspect_err(|_| self.old_flows.iter_mut().for_each(OldFlows::start_over))?;
            if flows.is_empty() && pass > 0 {
                break;
            }
        }
        self.control().set_handover(Handover::Nothing);
        self.old_flows = None;
        info!(flows = converted, "converted the previous release's flows");
        Ok(())
    }
}
