//! A packet that fits its route, but not with a wrapper, travels in two parts.
//!
//! Its last bytes go first, in a small packet, and the other node keeps them until the rest arrives.
//! Both have the same addresses and ports, and so stay in order and on one CPU. Fragments would
//! not do, since no hook can join them, and an ICMP error may never reach the client.

use core::mem::offset_of;

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};

use super::wrapper::overhead;
use crate::packet::{
    parse::{Content, Fragment, Packet},
    skb::Skb,
    tails::{Bytes, LENGTH},
    wire::{Sum, Tcp, Udp},
};

const _: () = assert!(LENGTH >= overhead(true));
/// What a tail's packet has after its wrapper. The tail comes last, out of the way of a checksum
/// that the device may still write into the client's headers.
pub const CARRIER: u32 = 128 + LENGTH;

/// Not inlined, to keep its words off the callers' stacks.
#[inline(never)]
pub fn sum(bytes: &Bytes) -> u16 {
    !bytes.iter().fold(Sum::default(), |sum, &word| sum.plus(Sum::of([word]))).checksum()
}

/// If the checksum was left to the device, that will sum only the head, so `sum` is added to what it
/// starts from. The second step undoes the first, and the kernel skips it for such a packet.
#[inline(always)]
pub fn carry_sum(skb: Skb, packet: &Packet, sum: u16) -> Option<()> {
    if packet.content != Content::Transport || packet.ip.fragment != Fragment::Whole {
        return Some(());
    }
    let (field, zero) = match packet.is_tcp() {
        true => (offset_of!(Tcp, checksum), 0),
        false => (offset_of!(Udp, checksum), BPF_F_MARK_MANGLED_0),
    };
    let is_aligned = packet.ip.end.wrapping_sub(packet.ip.payload).is_multiple_of(2);
    let sum = if is_aligned { sum } else { sum.swap_bytes() };
    let field = packet.ip.payload + field as u32;
    skb.adjust_checksum(field, sum.into(), BPF_F_PSEUDO_HDR | zero)?;
    skb.adjust_checksum(field, (!sum).into(), zero)
}
