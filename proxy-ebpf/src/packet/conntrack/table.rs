//! Opening and ending flows.
//!
//! Both directions share one slot, so they cannot expire apart. No agent is needed to free one: a
//! new flow probes random slots and reclaims one. As with conntrack's early drop, it never takes an
//! established flow's, so a SYN flood evicts none.

use aya_ebpf::{btf_maps::RingBuf, macros::btf_map};
use proxy_common::{Connection, Flow, FlowKey, Phase, SlotId, Timeout};

use super::{
    handover,
    index::{self, Entry},
    slot::{self, Handle},
};
use crate::{maps, packet::context::PacketContext, select::random_below, words};

/// With the table four fifths established, all of these miss less than once in a million million times.
const PROBES: u32 = 128;
/// After this many, a flow that is not established is evicted: next to never in a half-empty table.
const PATIENT_PROBES: u32 = 32;
const NO_SLOT: u64 = u64::MAX;
/// In seconds, how long Linux may keep a socket in TIME_WAIT: 60, by a timer that can be an eighth late.
const SOCKET_TIME_WAIT: u32 = 68;

/// Wakes the agent. Its size is a whole page on every architecture.
#[btf_map]
#[expect(non_upper_case_globals, reason = "this name is what bpftool shows")]
static flow_alarm: RingBuf<u64, { 64 << 10 }> = RingBuf::new();

/// Which flows must give up a key that a new one wants. Expired and reset ones always do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    /// And those that the backend can no longer have in TIME_WAIT.
    Patient,
    /// And all in TIME_WAIT.
    Urgent,
}

impl Handle {
    /// Makes a slot that this program holds a flow that leaves the packet as it is.
    #[inline(never)]
    pub fn start(self, ctx: &PacketContext, kind: u8) {
        let phase = if ctx.packet.is_opening { Phase::SYN_SENT } else { Phase::ESTABLISHED };
        // Until the packet is tracked.
        let state = Connection::new(phase, ctx.now, 2);
        *self.get() = Flow::untranslated(&ctx.packet.tuple, kind, state);
        self.get().arrival = ctx.interface.owner;
        words::clear_result();
    }

    /// Ends a flow that this program holds, and keeps the slot.
    #[inline(always)]
    pub fn empty(self) {
        socklb_empty(self.argument());
    }

    /// Ends the flow, unless a packet has renewed it since it was seen to have this `expires`.
    #[inline(always)]
    pub fn retire(self, expires: u32) {
        if self.hold() {
            if self.get().state.expires == expires {
                self.empty();
            }
            self.release();
        }
    }

    /// Enters one of the keys of a flow that this program holds. Fails if another flow keeps it.
    #[inline(always)]
    pub fn claim(self, key: FlowKey, claim: Claim, now: u32) -> bool {
        socklb_claim(self.argument(), key as u64, claim as u64, now.into()) != 0
    }
}

/// An empty slot, held. `None` if established flows have them all.
#[inline(always)]
pub fn allocate(now: u32) -> Option<Handle> {
    let id = socklb_allocate(now.into());
    if id == NO_SLOT { None } else { Handle::of_argument(id) }
}

#[inline(always)]
fn count_down() {
    let Some(control) = slot::flow_control.get_ptr_mut(0) else { return };
    // SAFETY: the pointer is to the array's element. A race can only wake the agent twice.
    unsafe {
        let countdown = &raw mut (*control).countdown;
        words::add(countdown.cast(), -1);
        if countdown.read_volatile() <= 0 {
            countdown.write_volatile(i32::MAX);
            let _ = flow_alarm.output(0, 0);
        }
    }
}

#[inline(never)]
fn gives_way(owner: &Flow, expires: u32, is_urgent: bool, now: u32) -> bool {
    let has_waited = || {
        let timeout = maps::settings().map_or(0, |it| it.timeouts[Timeout::TimeWait]);
        expires.wrapping_sub(now) + SOCKET_TIME_WAIT < timeout
    };
    expires <= now
        || owner.state.phase == Phase::CLOSE
        || (owner.state.phase == Phase::TIME_WAIT && (is_urgent || has_waited()))
}

// These are global functions, so that each is verified once.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_allocate(now: u64) -> u64 {
    count_down();
    for probe in 0..PROBES {
        let id = socklb_take(probe.into(), now);
        if id != NO_SLOT {
            return id;
        }
    }
    NO_SLOT
}

/// Tries one slot, at random.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_take(probe: u64, now: u64) -> u64 {
    let table = slot::current_table();
    let Some(shape) = slot::shape(table) else { return NO_SLOT };
    let Some(slot) = Handle::at(SlotId::new(table, random_below(shape.slots))) else {
        return NO_SLOT;
    };
    let may_evict = probe >= PATIENT_PROBES.into();
    let is_spare = || !slot.get().is_open(now as u32) || (may_evict && slot.get().is_evictable());
    if !is_spare() || !slot.try_hold() {
        return NO_SLOT;
    }
    if !is_spare() {
        slot.release();
        return NO_SLOT;
    }
    if slot.get().protocol != 0 {
        slot.empty();
    }
    slot.argument()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_empty(id: u64) -> u64 {
    let Some(flow) = Handle::of_argument(id).filter(|flow| flow.get().protocol != 0) else {
        return 0;
    };
    // The request's key goes first, so that no packet follows a flow that is partly gone.
    for key in FlowKey::ALL.into_iter().rev() {
        if key != FlowKey::Return || flow.get().masquerade_port != 0 {
            index::withdraw(&flow.key(key), flow.id);
        }
    }
    (flow.get().protocol, flow.get().state.expires) = (0, 0);
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_claim(id: u64, which: u64, claim: u64, now: u64) -> u64 {
    let Some(flow) = Handle::of_argument(id) else { return 0 };
    let which = match which {
        request if request == FlowKey::Request as u64 => FlowKey::Request,
        inner if inner == FlowKey::Inner as u64 => FlowKey::Inner,
        _ => FlowKey::Return,
    };
    let (key, now) = (flow.key(which), now as u32);
    if let Some(owner) = index::owner(&key) {
        let expires = words::load(&owner.get().state.expires);
        if !gives_way(owner.get(), expires, claim == Claim::Urgent as u64, now) {
            return 0;
        }
        if owner.has_key(&key) {
            owner.retire(expires);
        }
    } else if which != FlowKey::Request && handover::has_key(&key, now) {
        return 0;
    }
    (index::enter(&key, flow.id) == Entry::Made).into()
}
