//! Runs `socklb_chores`, the program that does in the flow table what needs a slot held.

use std::{ops::Add, path::Path};

use anyhow::{Context as _, Result, ensure};
use aya::programs::{SchedClassifier, TestRun as _, TestRunOptions};
use proxy_common::{Chore, Flow, FlowPage, SlotId, Tally, Task};
use zerocopy::{FromBytes, FromZeros as _, Immutable, IntoBytes};

use super::table::Control;
use crate::datapath::bpf::{
    error::errno,
    program::{Hook, ProgramKind},
};

/// It is pinned with the hooks' programs, and attached nowhere.
pub const CHORES: Hook = Hook { name: "chores", program: "socklb_chores", kind: ProgramKind::Tc };

/// The open flows, by [`Tally`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Census {
    pub established: u32,
    pub transient: u32,
    pub foreign: u32,
    pub lost: u32,
}

impl Census {
    pub fn total(self) -> u32 {
        self.established + self.transient + self.foreign + self.lost
    }

    fn of(tallies: u64) -> Self {
        let [established, transient, foreign, lost] =
            [Tally::Established, Tally::Transient, Tally::Foreign, Tally::Lost]
                .map(|it| it.read(tallies));
        Self { established, transient, foreign, lost }
    }
}

impl Add for Census {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            established: self.established + other.established,
            transient: self.transient + other.transient,
            foreign: self.foreign + other.foreign,
            lost: self.lost + other.lost,
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("one of the flow table's maps was removed")]
pub struct MapMissing;

pub struct Chores(SchedClassifier);

impl Chores {
    /// `programs` is a datapath's directory of them.
    pub fn open(programs: &Path) -> Result<Self> {
        let program = SchedClassifier::from_pin(programs.join(CHORES.name)).map_err(errno);
        program.map(Self).context("cannot open the flow table's program")
    }

    /// The frame as the program leaves it, unless it could not do the task.
    fn exchange<F: Copy + FromBytes + IntoBytes + Immutable>(&self, frame: F) -> Result<Option<F>> {
        let mut answer = frame;
        let options = TestRunOptions {
            data_in: Some(frame.as_bytes()),
            data_out: Some(answer.as_mut_bytes()),
            ..TestRunOptions::new()
        };
        let ran = self
            .0
            .test_run(options)
            .map_err(errno)
            .context("cannot run the flow table's program")?;
        Ok((ran.return_value == Chore::DONE).then_some(answer))
    }

    fn run(&self, chore: Chore) -> Result<Option<Census>> {
        Ok(self.exchange(chore)?.map(|answer| Census::of(answer.tallies)))
    }

    /// Passes on the open flows of the table in `place`, for as long as it is there.
    pub fn list(
        &self,
        control: &Control,
        place: u32,
        visit: &mut impl FnMut(&Flow) -> Result<()>,
    ) -> Result<()> {
        let (shape, mut next) = (control.shape(place), 0);
        while next < shape.slots && control.shape(place) == shape {
            let mut page = FlowPage::new_zeroed();
            (page.chore.task, page.chore.first) = (Task::List as u32, SlotId::new(place, next));
            let page = self.exchange(page)?.ok_or(MapMissing)?;
            page.listed().iter().try_for_each(&mut *visit)?;
            next += page.visited().max(1);
        }
        Ok(())
    }

    /// Visits each slot of the table in `place`, if there is one.
    pub fn sweep(&self, task: Task, control: &Control, place: u32) -> Result<Census> {
        let mut firsts = (0..control.shape(place).slots).step_by(Chore::SLOTS as usize);
        firsts.try_fold(Census::default(), |census, first| {
            let chore = Chore {
                task: task as u32,
                first: SlotId::new(place, first),
                ..Chore::new_zeroed()
            };
            Ok(census + self.run(chore)?.ok_or(MapMissing)?)
        })
    }

    /// Returns false if other flows have its keys.
    pub fn import(&self, flow: Flow) -> Result<bool> {
        let added = self.run(Chore { task: Task::Import as u32, flow, ..Chore::new_zeroed() })?;
        ensure!(added.is_some(), "the flow table has no room; raise --max-flows");
        Ok(added != Some(Census::default()))
    }

    pub fn forget(&self, flow: Flow) -> Result<()> {
        let done = self.run(Chore { task: Task::Forget as u32, flow, ..Chore::new_zeroed() })?;
        done.map(drop).context("cannot end a flow")
    }
}
