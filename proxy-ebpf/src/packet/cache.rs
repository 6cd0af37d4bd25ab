//! A per-CPU cache of the interface table and the clock, valid for one jiffy (10 ms at most). The
//! kernel inlines a read of jiffies, while those two lookups would be most of a packet's cost.

use aya_ebpf::helpers::generated::bpf_jiffies64;
use proxy_common::Interface;

use crate::{clock, maps};

const PLACES: usize = 32;

#[repr(C)]
pub struct Cache {
    interfaces: [Known; PLACES],
    clock_tick: u64,
    seconds: u64,
}

#[repr(C)]
struct Known {
    tick: u32,
    index: u32,
    interface: Interface,
}

#[inline(always)]
fn tick() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_jiffies64() }
}

impl Cache {
    #[inline(always)]
    pub fn interface(&mut self, index: u32) -> Option<&Interface> {
        let (known, tick) = (&mut self.interfaces[index as usize % PLACES], tick() as u32);
        if (known.tick ^ tick) | (known.index ^ index) != 0 {
            known.index = Interface::NODE;
            maps::read_interface(index, &mut known.interface).then_some(())?;
            (known.tick, known.index) = (tick, index);
        }
        Some(&known.interface)
    }

    /// Of `CLOCK_MONOTONIC`.
    #[inline(always)]
    pub fn seconds(&mut self) -> u32 {
        let tick = tick();
        if self.clock_tick != tick {
            (self.clock_tick, self.seconds) = (tick, clock::seconds().into());
        }
        self.seconds as u32
    }
}
