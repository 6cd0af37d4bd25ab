//! A program that the agent runs on the flow table. Unlike the agent, it can hold a slot.
//!
//! A packet can interrupt it on older kernels, so it leaves the packets' scratch space alone.

use core::mem::offset_of;

use aya_ebpf::{macros::classifier, programs::TcContext};
use proxy_common::{Chore, Flow, FlowKey, FlowPage, SlotId, Tally, Task};

use super::{
    index::{self, Entry},
    slot::{self, Handle},
    table,
};
use crate::{
    clock,
    packet::skb::{Load as _, Skb},
    words,
};

#[classifier]
fn socklb_chores(context: TcContext) -> i32 {
    let skb = Skb::new(&context);
    let tallies = run(skb);
    let stored = tallies.and_then(|it| skb.store(offset_of!(Chore, tallies) as u32, &it, 0));
    if stored.is_some() { Chore::DONE as i32 } else { -1 }
}

#[inline(always)]
fn run(skb: Skb) -> Option<u64> {
    let [task, first]: [u32; 2] = skb.load(offset_of!(Chore, task) as u32)?;
    let now = clock::seconds();
    if task == Task::Import as u32 {
        return import(skb, now);
    }
    if task == Task::Forget as u32 {
        return forget(skb).then_some(0);
    }
    let table = SlotId(first).table();
    slot::flows.get(table).filter(|_| index::exists(table))?;
    if task == Task::List as u32 {
        return Some(list(skb, first, now));
    }
    let mut tallies = 0_u64;
    for offset in 0..Chore::SLOTS {
        let tally = socklb_visit(first.wrapping_add(offset).into(), task.into(), now.into());
        tallies = tallies.wrapping_add(tally);
    }
    Some(tallies)
}

/// Fills a [`FlowPage`].
#[inline(always)]
fn list(skb: Skb, first: u32, now: u32) -> u64 {
    let mut next = first;
    for listed in 0..FlowPage::FLOWS as u32 {
        let found = socklb_next_open(next.into(), now.into());
        let flow = Handle::of_argument(found).filter(|flow| is_listed(*flow, now));
        let offset = offset_of!(FlowPage, flows) as u32 + listed * size_of::<Flow>() as u32;
        if flow.is_none_or(|flow| skb.store(offset, flow.get(), 0).is_none()) {
            return FlowPage::answer((found as u32).wrapping_sub(first), listed);
        }
        next = (found as u32).wrapping_add(1);
    }
    FlowPage::answer(next.wrapping_sub(first), FlowPage::FLOWS as u32)
}

#[inline(always)]
fn is_listed(flow: Handle, now: u32) -> bool {
    flow.get().is_open(now) && !flow.has_moved()
}

#[inline(always)]
fn import(skb: Skb, now: u32) -> Option<u64> {
    let slot = table::allocate(now)?;
    let entry = match skb.load_into(offset_of!(Chore, flow) as u32, slot.get()) {
        Some(()) => socklb_enter_all(slot.argument()),
        None => Entry::Failed as u64,
    };
    slot.release();
    let made = if entry == Entry::Made as u64 { Tally::Established.one() } else { 0 };
    (entry != Entry::Failed as u64).then_some(made)
}

/// Returns whether the frame could be read. Not inlined, to keep its flow off the other tasks' stacks.
#[inline(never)]
fn forget(skb: Skb) -> bool {
    let Some(ended) = skb.load::<Flow>(offset_of!(Chore, flow) as u32) else { return false };
    let key = ended.key(FlowKey::Request);
    if let Some(flow) = index::owner(&key)
        && flow.has_key(&key)
        && flow.get().kind == Flow::NETFILTERS
    {
        flow.retire(words::load(&flow.get().state.expires));
    }
    true
}

#[inline(never)]
fn is_found(flow: Handle) -> bool {
    for key in FlowKey::ALL {
        if flow.get().is_entered_by(key)
            && index::owner_in(flow.id.table(), &flow.key(key)).is_none_or(|it| it.id != flow.id)
        {
            return false;
        }
    }
    true
}

/// A flow that is being opened or ended lacks keys too, but is held meanwhile.
#[inline(always)]
fn is_lost(flow: Handle, now: u32) -> bool {
    if is_found(flow) || !flow.try_hold() {
        return false;
    }
    let is_lost = flow.get().is_open(now) && !is_found(flow);
    flow.release();
    is_lost
}

/// Returns whether nothing is left of the flow in its table.
#[inline(always)]
fn leave(flow: Handle, now: u32) -> bool {
    if !flow.try_hold() {
        return false;
    }
    let mut entry = Entry::Taken as u64;
    if flow.get().is_open(now) {
        entry = Entry::Failed as u64;
        if let Some(copy) = table::allocate(now) {
            words::transfer(flow.get(), copy.get());
            entry = socklb_enter_all(copy.argument());
            copy.release();
        }
    }
    // If its keys are taken, a newer flow has replaced it.
    let has_left = entry != Entry::Failed as u64;
    if has_left {
        flow.mark_moved()
    } else {
        flow.release()
    }
    has_left
}

// These are global functions, so that each is verified once.

/// The first slot from `first` on that has an open flow, or else the one at which the search ends.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_next_open(first: u64, now: u64) -> u64 {
    for id in (0..u64::from(Chore::SLOTS)).map(|offset| first.wrapping_add(offset)) {
        if socklb_is_listed(id, now) != 0 {
            return id;
        }
    }
    first.wrapping_add(Chore::SLOTS.into())
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_is_listed(id: u64, now: u64) -> u64 {
    Handle::of_argument(id).is_some_and(|flow| is_listed(flow, now as u32)).into()
}

/// Returns the slot's [`Tally::one`], or 0.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_visit(id: u64, task: u64, now: u64) -> u64 {
    let is_used = |flow: &Handle| flow.get().protocol != 0 && !flow.has_moved();
    let (Some(flow), now) = (Handle::of_argument(id).filter(is_used), now as u32) else { return 0 };
    if task == Task::Move as u64 && leave(flow, now) {
        return 0;
    }
    let expires = words::load(&flow.get().state.expires);
    if expires <= now {
        if task != Task::Count as u64 && !flow.get().lingers(now) {
            flow.retire(expires);
        }
        return 0;
    }
    let tally = match flow.get() {
        _ if task == Task::Audit as u64 && is_lost(flow, now) => Tally::Lost,
        flow if flow.kind == Flow::FOREIGN => Tally::Foreign,
        flow if flow.state.is_established() => Tally::Established,
        _ => Tally::Transient,
    };
    tally.one()
}

/// Enters the keys of a flow that this program holds, or else empties it. Returns an [`Entry`].
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_enter_all(id: u64) -> u64 {
    let Some(flow) = Handle::of_argument(id) else { return Entry::Failed as u64 };
    for key in FlowKey::ALL {
        if flow.get().is_entered_by(key) {
            let entry = index::enter(&flow.key(key), flow.id);
            if entry != Entry::Made {
                flow.empty();
                return entry as u64;
            }
        }
    }
    Entry::Made as u64
}
