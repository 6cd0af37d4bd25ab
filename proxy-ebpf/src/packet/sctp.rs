//! SCTP's checksum. It covers the ports and no address, and the kernel has no helper for it.

use core::mem::offset_of;

use aya_ebpf::bindings::BPF_F_RECOMPUTE_CSUM;
use proxy_common::crc32c;
use zerocopy::transmute;

use super::{
    parse::{Fragment, Ip},
    skb::{Load as _, Skb},
    wire::{ChunkHeader, Sctp, len},
};

const CHECKSUM: u32 = offset_of!(Sctp, checksum) as u32;
const FIRST_CHUNK: u32 = offset_of!(Sctp, chunk) as u32;
/// No stack puts more before a chunk that needs fragments.
const MAX_CHUNKS: u32 = 4;

/// Whether the packet at `start` has its checksum left to a device, which wants a zero there.
///
/// A true checksum can be zero too. The kernel ignores this adjustment only if the device does the work.
#[inline(always)]
pub fn is_offloaded(skb: Skb, start: u32) -> Option<bool> {
    let field = start + CHECKSUM;
    if skb.load::<u32>(field)? != 0 {
        return Some(false);
    }
    skb.adjust_checksum(field, 1, 0)?;
    let is_untouched = skb.load::<u32>(field)? == 0;
    skb.store(field, &0_u32, 0).map(|()| is_untouched)
}

/// A first fragment does not tell it, so the chunk that runs past its end is taken for the last.
#[inline(always)]
fn length(skb: Skb, ip: &Ip) -> Option<u32> {
    if ip.fragment == Fragment::Whole {
        return Some(ip.end.wrapping_sub(ip.payload));
    }
    let mut length = FIRST_CHUNK;
    for _ in 0..MAX_CHUNKS {
        let chunk: ChunkHeader = skb.load(ip.payload + length)?;
        length += (u32::from(u16::from_be(chunk.length)) + 3) & !3;
        if ip.payload + length + len::<ChunkHeader>() > ip.end {
            return Some(length);
        }
    }
    None
}

/// Returns whether it could.
#[inline(never)]
pub fn set_ports(skb: Skb, ip: &Ip, ports: u32) -> bool {
    let set = || {
        let old: Sctp = skb.load(ip.payload)?;
        if old.ports == ports {
            return Some(());
        }
        let mut checksum = old.checksum;
        if !is_offloaded(skb, ip.payload)? {
            checksum ^=
                socklb_crc_change((old.ports ^ ports).into(), length(skb, ip)?.into()) as u32;
        }
        skb.store(ip.payload, &[ports, old.tag, checksum], BPF_F_RECOMPUTE_CSUM)
    };
    set().is_some()
}

/// For a packet that is only this, with a zero in its place.
#[inline(always)]
pub fn checksum(packet: Sctp) -> u32 {
    crc32c::of::<4>(transmute!(packet), multiply)
}

#[inline(always)]
fn multiply(this: u32, that: u32) -> u32 {
    socklb_crc_multiply(this.into(), that.into()) as u32
}

// These two are global functions, so that each is verified once.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_crc_change(flipped: u64, length: u64) -> u64 {
    crc32c::change(flipped as u32, length as u16, multiply).into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_crc_multiply(this: u64, that: u64) -> u64 {
    crc32c::multiply(this as u32, that as u32).into()
}
