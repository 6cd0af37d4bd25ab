//! A flow's slot, and the hold that a program takes on it to change which keys it has.
#![expect(non_upper_case_globals, reason = "these names are what bpftool shows")]

use aya_ebpf::{
    bindings::BPF_F_INNER_MAP,
    btf_maps::{Array, ArrayOfMaps},
    macros::btf_map,
};
use proxy_common::{Backend, Flow, FlowControl, FlowKey, FlowSlot, SlotId, TableShape, Tuple};

use crate::{clock, maps::MMAPABLE, order, words};

/// An array in a map of maps may then have any size.
pub const ANY_SIZE: usize = BPF_F_INNER_MAP as usize;
/// Together some 0.5 ms. A hold lasts a few microseconds.
const TRIES: u32 = 64;
const LOOKS: u32 = 256;

/// A [`FlowSlot`]. The agent makes the inner maps with no BTF, and Linux 5.15 to 6.1 refuse such a map
/// where the one that was declared has a struct for its value.
type SlotWords = [u64; size_of::<FlowSlot>() / size_of::<u64>()];

#[btf_map]
pub static flow_control: Array<FlowControl, 1, MMAPABLE> = Array::new();
#[btf_map]
pub static flows: ArrayOfMaps<Array<SlotWords, 1, ANY_SIZE>, 2> = ArrayOfMaps::new();

#[inline(always)]
pub fn control() -> Option<&'static FlowControl> {
    flow_control.get(0)
}

#[inline(always)]
pub fn knows_strays() -> bool {
    control().is_some_and(|control| words::load(&control.knows_strays) != 0)
}

/// The table that takes new flows.
#[inline(always)]
pub fn current_table() -> u32 {
    control().map_or(0, |control| words::load(&control.current) as u32 % 2)
}

#[inline(always)]
pub fn shape(table: u32) -> Option<TableShape> {
    Some(words::copy(&control()?.tables[table as usize % 2])).filter(|shape| shape.slots != 0)
}

#[derive(Clone, Copy)]
pub struct Handle {
    pub id: SlotId,
    slot: *mut FlowSlot,
}

impl Handle {
    #[inline(always)]
    pub fn at(id: SlotId) -> Option<Self> {
        flows.get_value_ptr_mut(id.table(), &id.index()).map(|slot| Self { id, slot: slot.cast() })
    }

    /// A global function takes only numbers.
    #[inline(always)]
    pub fn argument(self) -> u64 {
        self.id.0.into()
    }

    #[inline(always)]
    pub fn of_argument(id: u64) -> Option<Self> {
        Self::at(SlotId(id as u32))
    }

    /// Other CPUs use the flow too, so the reference is for one short step.
    #[inline(always)]
    pub fn get(self) -> &'static mut Flow {
        // SAFETY: an array's element is always valid, and any bytes are a valid `Flow`.
        unsafe { &mut (*self.slot).flow }
    }

    /// Not inlined, to keep its temporaries off the callers' stacks.
    #[inline(never)]
    pub fn key(self, key: FlowKey) -> Tuple {
        self.get().key(key)
    }

    #[inline(never)]
    pub fn has_key(self, key: &Tuple) -> bool {
        self.get().has_key(key)
    }

    #[inline(always)]
    fn hold_state(self) -> u64 {
        // SAFETY: an array's element is always valid.
        unsafe { (&raw const (*self.slot).hold).read_volatile() }
    }

    #[inline(always)]
    pub fn has_moved(self) -> bool {
        self.hold_state() == FlowSlot::MOVED
    }

    /// Runs `step`, which may call nothing, apart from all other such steps on this flow.
    #[inline(always)]
    pub fn locked<T>(self, step: impl FnOnce() -> T) -> Option<T> {
        order::locked(self.id.0, step)
    }

    #[inline(always)]
    fn set_hold(self, state: u64) {
        // SAFETY: an array's element is always valid.
        unsafe { (&raw mut (*self.slot).hold).write_volatile(state) }
    }

    /// The slot may have another flow by now, so look again at whatever led to it.
    #[inline(always)]
    pub fn try_hold(self) -> bool {
        let take = || {
            let is_free = self.hold_state() == FlowSlot::RELEASED;
            if is_free {
                self.set_hold(FlowSlot::HELD);
            }
            is_free
        };
        self.locked(take) == Some(true)
    }

    /// The same, but waits for another CPU to let go.
    #[inline(always)]
    pub fn hold(self) -> bool {
        socklb_hold(self.argument()) != 0
    }

    /// The lock orders our writes before the next holder's reads.
    #[inline(always)]
    pub fn release(self) {
        self.locked(|| self.set_hold(FlowSlot::RELEASED));
    }

    /// In place of a release, for good.
    #[inline(always)]
    pub fn mark_moved(self) {
        self.locked(|| self.set_hold(FlowSlot::MOVED));
    }
}

// These two are global functions, so that the verifier walks each loop once and not their product.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_hold(id: u64) -> u64 {
    let Some(slot) = Handle::of_argument(id) else { return 0 };
    for _ in 0..TRIES {
        if slot.try_hold() {
            return 1;
        }
        if socklb_await(id) == FlowSlot::MOVED {
            break;
        }
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_await(id: u64) -> u64 {
    let Some(slot) = Handle::of_argument(id) else { return FlowSlot::MOVED };
    for _ in 0..LOOKS {
        if slot.hold_state() != FlowSlot::HELD {
            break;
        }
        // Only to pass some time.
        clock::nanoseconds();
    }
    slot.hold_state()
}

#[inline(always)]
pub fn backend_of(flow: &Flow) -> Backend {
    Backend::new(words::copy(&flow.backend), flow.backend_port)
}
