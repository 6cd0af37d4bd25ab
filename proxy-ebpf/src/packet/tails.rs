//! Room for the ends of packets that travel between nodes in two parts.

use proxy_common::Address;

/// As much as the longest wrapper takes.
pub const LENGTH: u32 = 72;
const KEPT: usize = 64;

pub type Bytes = [u32; LENGTH as usize / 4];

#[repr(C)]
pub struct Tail {
    pub from: Address,
    /// Its wrapper's source port and id, or 0 once it has been used.
    pub key: u64,
    pub bytes: Bytes,
}

#[repr(C)]
pub struct Tails {
    arrived: [Tail; KEPT],
    /// Room for one that is being sent.
    pub leaving: Bytes,
    pub last_id: u8,
    /// Of the packet that was last unwrapped: its tail's sum or 0, and where it should end.
    pub joined_sum: u16,
    pub joined_end: u32,
}

impl Tails {
    #[inline(always)]
    pub fn place(&mut self, key: u64) -> &mut Tail {
        // The source port is already a hash, and each sender's ids count up.
        &mut self.arrived[(key >> 8).wrapping_add(key) as usize % KEPT]
    }
}
