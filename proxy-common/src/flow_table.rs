//! The flow table's shape, and the chores that the agent has a program do on it.
//!
//! There are places for two tables, so that flows can move to one of another size while packets
//! arrive. docs/packet-path.md gives the steps.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::flow::Flow;

/// An element of a table's `flows` array.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FlowSlot {
    /// One of the `FlowSlot` constants.
    pub hold: u64,
    pub flow: Flow,
}

impl FlowSlot {
    pub const RELEASED: u64 = 0;
    /// A program is changing which keys it has.
    pub const HELD: u64 = 1;
    /// Its flow is in the other table.
    pub const MOVED: u64 = 2;
}

/// Which slot of which table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(transparent)]
pub struct SlotId(pub u32);

impl SlotId {
    #[inline(always)]
    pub fn new(table: u32, index: u32) -> Self {
        Self(table << 31 | index)
    }

    #[inline(always)]
    pub fn table(self) -> u32 {
        self.0 >> 31
    }

    #[inline(always)]
    pub fn index(self) -> u32 {
        self.0 & (u32::MAX >> 1)
    }
}

/// Always loaded and stored as one 64-bit word.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C, align(8))]
pub struct TableShape {
    /// 0 where there is no table.
    pub slots: u32,
    /// Of its prefilter's hash.
    pub seed: u32,
}

impl TableShape {
    /// A flow has up to three.
    pub fn keys(self) -> u32 {
        3 * self.slots
    }

    /// The size of its `flow_filter`: 32 counters for each slot, so that under a tenth are in use.
    #[inline(always)]
    pub fn filter_words(self) -> u32 {
        4 * self.slots
    }
}

/// The one element of `flow_control`. Each word makes sense by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FlowControl {
    pub tables: [TableShape; 2],
    /// The table that takes new flows.
    pub current: u64,
    /// 1 once kube-proxy's connections are known, so that any other with no flow is a stray.
    pub knows_strays: u64,
    /// A [`Handover`].
    pub handover: u64,
    /// `--max-flows`. No program reads it.
    pub limit: u64,
    /// Every packet reads the words above, so the next one has a cache line of its own.
    pub _pad: [u64; 2],
    /// Each new flow takes one off. At 0 the agent is woken, to see whether the table must grow.
    pub countdown: i32,
    pub _pad32: u32,
}

/// What the first release's programs still do, while their flows are converted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Handover {
    Nothing,
    /// Our programs pass them every packet, so that all hooks can change over at one instant.
    Everything,
    /// They get the packets of those of their flows that are not converted yet.
    OpenFlows,
}

/// What `socklb_chores` is to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Task {
    /// Changes nothing.
    Count,
    /// Also empties the slots of expired flows.
    Collect,
    /// Also looks each flow up by its keys.
    Audit,
    /// Moves the flows to the current table, and counts those that had to stay.
    Move,
    /// Adds [`Chore::flow`], and counts it if its keys were free.
    Import,
    /// Changes nothing, and copies open flows into a [`FlowPage`].
    List,
    /// Ends the flow of kube-proxy's that was dialled as [`Chore::flow`] was, if there is one.
    Forget,
}

/// What a slot was found to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tally {
    Established,
    /// Opening, closing, or a short UDP exchange.
    Transient,
    Foreign,
    /// An open flow that a packet would not find.
    Lost,
}

impl Tally {
    /// What it adds to [`Chore::tallies`].
    #[inline(always)]
    pub fn one(self) -> u64 {
        1 << (16 * self as u32)
    }

    pub fn read(self, tallies: u64) -> u32 {
        u32::from((tallies / self.one()) as u16)
    }
}

/// The frame that `socklb_chores` is run on. It is attached nowhere.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Chore {
    /// The kernel runs no program on a frame without one.
    pub _ethernet_header: [u8; 16],
    /// A [`Task`].
    pub task: u32,
    /// The first of [`Self::SLOTS`] slots to visit.
    pub first: SlotId,
    /// The answer: a sum of [`Tally::one`].
    pub tallies: u64,
    pub flow: Flow,
}

impl Chore {
    /// Few enough to keep a CPU from packets for under a millisecond.
    pub const SLOTS: u32 = 256;
    /// What the program returns, unless a map of the table is missing or an import finds no room.
    pub const DONE: u32 = 0;
}

/// The frame for [`Task::List`]. Only with CAP_SYS_ADMIN could a command open the table's own maps.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FlowPage {
    pub chore: Chore,
    pub flows: [Flow; Self::FLOWS],
}

impl FlowPage {
    /// Linux 5.10 runs a program only on a frame that fits a page.
    pub const FLOWS: usize = 20;

    /// What the program leaves in [`Chore::tallies`].
    #[inline(always)]
    pub fn answer(visited: u32, listed: u32) -> u64 {
        u64::from(visited) << 32 | u64::from(listed)
    }

    /// How many slots the program has visited.
    pub fn visited(&self) -> u32 {
        (self.chore.tallies >> 32) as u32
    }

    pub fn listed(&self) -> &[Flow] {
        self.flows.get(..self.chore.tallies as u32 as usize).unwrap_or_default()
    }
}
