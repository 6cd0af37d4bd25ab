//! What has been seen of direct server return by each node, and whether it is suspended.

use aya_ebpf::bindings::BPF_NOEXIST;
use proxy_common::{Address, DsrTrials, Forwarding, Interface, NodeId, TrialKey};

use crate::{
    maps,
    packet::{
        context::{self, PacketContext},
        parse::Unreachable,
    },
    words,
};

#[inline(always)]
fn key(node: &Address, frontend: &Address) -> TrialKey {
    TrialKey { node: words::copy(node), frontend: words::copy(frontend) }
}

#[inline(always)]
fn find(key: &TrialKey) -> Option<&'static mut DsrTrials> {
    // SAFETY: the memory stays valid even if the entry is removed, and any bytes are valid.
    maps::dsr_trials.get_ptr_mut(key).map(|trials| unsafe { &mut *trials })
}

#[inline(always)]
fn find_or_add(key: &TrialKey) -> Option<&'static mut DsrTrials> {
    let found = find(key);
    if found.is_some() {
        return found;
    }
    // It also fails if another CPU has just made the entry.
    let _ = maps::dsr_trials.insert(key, DsrTrials::default(), BPF_NOEXIST.into());
    find(key)
}

// These four are not inlined, to keep the keys off their callers' stacks.

#[inline(never)]
pub fn of_node(node: &Address) -> Option<&'static mut DsrTrials> {
    find_or_add(&TrialKey { node: words::copy(node), frontend: Address::ANY_V6 })
}

/// Only an address that has strikes has an entry.
#[inline(never)]
pub fn of_address(node: &Address, frontend: &Address) -> Option<&'static mut DsrTrials> {
    find(&key(node, frontend))
}

#[inline(never)]
pub fn add_address(node: &Address, frontend: &Address) -> Option<&'static mut DsrTrials> {
    find_or_add(&key(node, frontend))
}

#[inline(never)]
fn remove_address(node: &Address, frontend: &Address) -> bool {
    maps::dsr_trials.remove(key(node, frontend)).is_ok()
}

/// Whether the packet may open or go on with a flow that is wrapped for `ctx.node`.
#[inline(always)]
pub fn allow() -> bool {
    socklb_allow_wrapping() != 0
}

/// A client of `frontend` has heard `node`.
#[inline(always)]
pub fn pass(node: &Address, frontend: &Address) {
    if let Some(trials) = of_node(node) {
        trials.hear();
    }
    if of_address(node, frontend).is_some() {
        remove_address(node, frontend);
    }
}

/// For an ICMP error that is about no flow's packet.
#[inline(always)]
pub fn see_error(ctx: &PacketContext) {
    // A host that cannot be reached says nothing of the mode.
    if ctx.packet.tuple.source_port == Forwarding::DSR_PORT
        && ctx.packet.unreachable != Unreachable::Host
    {
        socklb_see_wrapper_error();
    }
}

// These are global functions, so that each is verified once.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_allow_wrapping() -> u64 {
    let Some(ctx) = context::current() else { return 0 };
    let Some(node) = of_node(&ctx.node) else { return 1 };
    let own = of_address(&ctx.node, &ctx.packet.tuple.destination);
    let suspended = if node.is_suspended() { Some(&mut *node) } else { own };
    if let Some(trials) = suspended.filter(|it| it.is_suspended()) {
        if ctx.packet.is_udp() || ctx.now.wrapping_sub(trials.tried) < DsrTrials::INTERVAL {
            return 0;
        }
        trials.tried = ctx.now;
    }
    if ctx.packet.is_udp() && node.datagram != ctx.now {
        node.datagram = ctx.now;
    }
    1
}

/// A wrapper was too big for a link between the nodes, or was refused. No handshake shows the first.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_see_wrapper_error() -> u64 {
    let Some(ctx) = context::current() else { return 0 };
    let (node, own) = (&ctx.packet.tuple.source, &ctx.packet.tuple.destination);
    if ctx.packet.is_udp()
        && !ctx.interface.has(Interface::POD)
        && maps::node_at(own) == Some(NodeId::HERE)
        && maps::node_at(node).is_some()
        && let Some(trials) = of_node(node)
    {
        trials.refute(ctx.now);
    }
    0
}
