//! The per-CPU scratch space that a packet's steps share.

use core::{cell::UnsafeCell, marker::PhantomPinned};

use aya_ebpf::{btf_maps::PerCpuArray, macros::btf_map};
use proxy_common::{Address, Backend, Interface, NodeId, Segment, Tuple};

use super::{cache::Cache, parse::Packet, route::Route, tails::Tails};

/// All that is known about the packet in hand. It is in a map to spare the stack and the verifier.
#[repr(C)]
pub struct PacketContext {
    pub interface: Interface,
    pub packet: Packet,
    /// What the packet's tuple is to become.
    pub translated: Tuple,
    /// Room for a tuple that one step needs: its answer's, its wrapper's, or the one that was dialled.
    pub related: Tuple,
    /// The device whose hook it is at.
    pub device: u32,
    /// In seconds.
    pub now: u32,
    /// The device that the packet should leave by instead, 0 for none, or [`Self::WRAP`].
    pub redirect: u32,
    /// The [`Skb::stamp`](super::skb::Skb::stamp) of a packet that has just been redirected with
    /// nothing left to do at egress, or 0.
    pub finished: u64,
    /// Whether `redirect` is the device of `route`, and the packet will be such a one.
    pub is_final: bool,
    /// It has come from another node in a wrapper, and must not be forwarded again.
    pub is_unwrapped: bool,
    /// The backend that its wrapper names or that its last flow had, or one with port 0.
    pub named: Backend,
    /// When its last flow began the handshake that it goes on with, or 0.
    pub began: u32,
    /// The node to wrap it for.
    pub node: Address,
    /// For a new flow: its backend, its set's `service_port`, and its [`Flow::kind`](proxy_common::Flow::kind).
    pub backend: Backend,
    pub service_port: u64,
    pub kind: u8,
    /// Also its `forwarding` and `first_try`, and where its backend is.
    pub forwarding: u8,
    pub first_try: u8,
    pub place: NodeId,
    /// The backend that has not answered this SYN, or one with port 0.
    pub avoided: Backend,
    /// Where the last route that was looked up leads.
    pub route: Route,
    pub segment: Segment,
    /// A SYN's options, how many bytes they have, and how many of those have been read.
    pub options: [u8; 64],
    pub options_len: u32,
    pub option_at: u32,
    pub refusals: Budget,
    pub cache: Cache,
    pub tails: Tails,
    /// Global functions write to it through [`current`] while their callers hold a reference. With
    /// this field, the compiler does not take a reference for the only way to it.
    _aliased: UnsafeCell<PhantomPinned>,
}

impl PacketContext {
    pub const WRAP: u32 = u32::MAX;

    /// Whether the route that was last looked up leaves by a device that we can send to.
    #[inline(always)]
    pub fn can_follow_route(&mut self) -> bool {
        let device = self.route.device;
        self.route.leaves() && self.cache.interface(device).is_some_and(|it| it.can_forward(device))
    }
}

#[btf_map]
#[expect(non_upper_case_globals, reason = "this name is what bpftool shows")]
static scratch: PerCpuArray<PacketContext, 1> = PerCpuArray::new();

#[inline(always)]
pub fn current() -> Option<&'static mut PacketContext> {
    // SAFETY: the element is this CPU's, and TC programs do not interrupt each other. The agent
    // refuses a kernel on which they may.
    unsafe { scratch.get_ptr_mut(0)?.as_mut() }
}

/// A rate limit: how much of this second's allowance is spent.
#[repr(C)]
pub struct Budget {
    pub second: u32,
    pub spent: u32,
}
