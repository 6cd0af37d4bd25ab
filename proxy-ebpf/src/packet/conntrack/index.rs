//! Finding a flow by one of its keys: each table's hash, and the prefilter in front of it.
//!
//! Only the holder of a slot enters or withdraws its keys. Whoever finds one checks that the slot
//! still has it.
#![expect(non_upper_case_globals, reason = "these names are what bpftool shows")]

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    btf_maps::{Array, ArrayOfMaps, HashMap},
    macros::btf_map,
};
use proxy_common::{Direction, FlowBucket, Leg, SlotId, Tuple};

use super::slot::{self, ANY_SIZE, Handle};
use crate::{maps::ON_DEMAND, order, words};

const EEXIST: i32 = 17;

#[btf_map]
static flow_index: ArrayOfMaps<HashMap<Tuple, u32, 1, ON_DEMAND>, 2> = ArrayOfMaps::new();
#[btf_map]
static flow_filter: ArrayOfMaps<Array<u64, 1, ANY_SIZE>, 2> = ArrayOfMaps::new();

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Entry {
    Made,
    /// Another flow has the key.
    Taken,
    /// The kernel has no memory for it.
    Failed,
}

#[inline(always)]
pub fn exists(table: u32) -> bool {
    flow_index.get(table).is_some() && flow_filter.get(table).is_some()
}

#[inline(always)]
fn bucket(table: u32, tuple: &Tuple) -> Option<(FlowBucket, *mut u64)> {
    let bucket = FlowBucket::of(tuple, slot::shape(table)?);
    Some((bucket, flow_filter.get_value_ptr_mut(table, &bucket.word())?))
}

#[inline(always)]
fn passes_filter(table: u32, tuple: &Tuple) -> bool {
    // SAFETY: the pointer is to the array's element.
    bucket(table, tuple)
        .is_some_and(|(bucket, word)| bucket.is_used(unsafe { word.read_volatile() }))
}

/// False only for a tuple that no flow has, as a request or a reply, at ingress or egress.
#[inline(always)]
pub fn may_have(tuple: &Tuple) -> bool {
    passes_filter(0, tuple) || passes_filter(1, tuple)
}

#[inline(never)]
fn count_key(table: u32, key: &Tuple, change: i64) {
    if let Some((bucket, word)) = bucket(table, key) {
        // SAFETY: the pointer is to the array's element.
        unsafe { words::add_wide(word, change.wrapping_mul(bucket.one().cast_signed())) };
    }
}

/// The prefilter counts a key before it is inserted and until after it is removed, so it has no
/// false negative.
#[inline(never)]
pub fn enter(key: &Tuple, flow: SlotId) -> Entry {
    let Some(index) = flow_index.get(flow.table()) else { return Entry::Failed };
    count_key(flow.table(), key, 1);
    let Err(error) = index.insert(key, flow.index(), BPF_NOEXIST.into()) else {
        return Entry::Made;
    };
    count_key(flow.table(), key, -1);
    if error == -EEXIST { Entry::Taken } else { Entry::Failed }
}

/// Does nothing if the key is another flow's.
#[inline(always)]
pub fn withdraw(key: &Tuple, flow: SlotId) {
    if let Some(index) = flow_index.get(flow.table())
        // SAFETY: only this flow's holder removes an element that names it.
        && unsafe { index.get(key) }.is_some_and(|&slot| slot == flow.index())
        && index.remove(key).is_ok()
    {
        count_key(flow.table(), key, -1);
    }
}

/// The slot that has `key` in one table, whether or not its flow has expired.
#[inline(never)]
pub fn owner_in(table: u32, key: &Tuple) -> Option<Handle> {
    if !passes_filter(table, key) {
        return None;
    }
    // SAFETY: the element may be recycled under us, and so the slot that it names is checked.
    let index = unsafe { flow_index.get_value_ptr_mut(table, key)?.read_volatile() };
    Handle::at(SlotId::new(table, index)).filter(|slot| !slot.has_moved())
}

/// The table that flows are leaving comes first: a flow is in the other before it is gone from that.
#[inline(always)]
pub fn owner(key: &Tuple) -> Option<Handle> {
    let current = slot::current_table();
    if slot::shape(current ^ 1).is_some() {
        let leaving = owner_in(current ^ 1, key);
        if leaving.is_some() {
            return leaving;
        }
        order::fence();
    }
    owner_in(current, key)
}

#[inline(never)]
pub fn find(tuple: &Tuple, direction: Direction, now: u32) -> Option<(Handle, Leg)> {
    let flow = owner(&tuple.key(direction)).filter(|flow| flow.get().is_open(now))?;
    Some((flow, flow.get().leg(tuple, direction)?))
}
