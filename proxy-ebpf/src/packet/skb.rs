//! The packet, and the kernel's helpers that read, change and send it.

use core::{mem::MaybeUninit, ptr::read_volatile};

use aya_ebpf::{
    bindings::{__sk_buff, BPF_F_INGRESS},
    helpers::generated as helpers,
    programs::TcContext,
};
use zerocopy::{FromBytes, IntoBytes};

use super::action::Action;
use crate::words;

const PACKET_HOST: u32 = 0;
const VLAN_ID: u32 = 0x0fff;
const FROM_NETWORK_HEADER: u32 = 1;
/// `bpf_skb_adjust_room`'s mode and flags.
const AFTER_LINK_HEADER: u32 = 1;
const KEEP_SEGMENT_SIZE: u64 = 1;
const OUTER_IPV4: u64 = 1 << 1;
const OUTER_IPV6: u64 = 1 << 2;
const OUTER_UDP: u64 = 1 << 4;

/// Where headers are read from.
pub trait Load: Copy {
    /// `None` past the end.
    fn load<T: FromBytes>(self, offset: u32) -> Option<T>;
}

/// The part of a frame that can be read with no call. Offsets must be constants.
#[derive(Clone, Copy)]
pub struct Head {
    start: usize,
    end: usize,
}

impl Load for Head {
    #[inline(always)]
    fn load<T: FromBytes>(self, offset: u32) -> Option<T> {
        let at = self.start + offset as usize;
        if at + size_of::<T>() > self.end {
            return None;
        }
        // SAFETY: the bytes are inside the frame. Where a machine needs aligned reads, the kernel
        // aligns the IP header and the verifier checks each.
        Some(unsafe {
            if align_of::<T>() < 4 {
                words::read::<T, u16>(at as _)
            } else {
                words::read::<T, u32>(at as _)
            }
        })
    }
}

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

macro_rules! field {
    ($skb:expr, $name:ident) => {
        // SAFETY: the kernel passed a valid context.
        unsafe { read_volatile(&raw const (*$skb.0).$name) }
    };
}

impl Load for Skb {
    #[inline(always)]
    fn load<T: FromBytes>(self, offset: u32) -> Option<T> {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper fills the value or fails, and any bytes are a valid `T`.
        unsafe {
            let status = helpers::bpf_skb_load_bytes(
                self.0.cast(),
                offset,
                value.as_mut_ptr().cast(),
                size_of::<T>() as u32,
            );
            (status == 0).then(|| value.assume_init())
        }
    }
}

impl Skb {
    #[inline(always)]
    pub fn new(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    /// The one pointer that a global function may take.
    #[inline(always)]
    pub fn argument(self) -> *mut __sk_buff {
        self.0
    }

    #[inline(always)]
    pub fn of_argument(skb: *mut __sk_buff) -> Self {
        Self(skb)
    }

    /// Tells this packet, at the egress of `device`, from any other that this CPU could have next.
    #[inline(always)]
    pub fn stamp(self, device: u32) -> u64 {
        u64::from(self.len()) << 32 | u64::from(device)
    }

    /// The payload of each packet that it will be cut into, or 0 if it is one.
    #[inline(always)]
    pub fn segment_size(self) -> u32 {
        field!(self, gso_size)
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        field!(self, len)
    }

    #[inline(always)]
    pub fn interface(self) -> u32 {
        field!(self, ifindex)
    }

    /// At egress, whether it was made here and not forwarded.
    #[inline(always)]
    pub fn is_from_this_node(self) -> bool {
        field!(self, ingress_ifindex) == 0
    }

    #[inline(always)]
    pub fn ether_type(self) -> u16 {
        u16::from_be(field!(self, protocol) as u16)
    }

    /// A tag that carries only a priority does not count.
    #[inline(always)]
    pub fn is_tagged(self) -> bool {
        field!(self, vlan_present) != 0 && field!(self, vlan_tci) & VLAN_ID != 0
    }

    #[inline(always)]
    pub fn is_addressed_to_device(self) -> bool {
        field!(self, pkt_type) == PACKET_HOST
    }

    /// Valid until the packet is changed.
    #[inline(always)]
    pub fn head(self) -> Head {
        Head { start: field!(self, data) as usize, end: field!(self, data_end) as usize }
    }

    /// The start of the network header, wherever that is.
    #[inline(always)]
    pub fn network_header_start(self) -> Option<u64> {
        let mut value = 0_u64;
        // SAFETY: the helper writes eight bytes.
        let status = unsafe {
            helpers::bpf_skb_load_bytes_relative(
                self.0.cast(),
                0,
                (&raw mut value).cast(),
                8,
                FROM_NETWORK_HEADER,
            )
        };
        (status == 0).then_some(value)
    }

    /// Like [`Load::load`], for a value that is too large for the stack.
    #[inline(always)]
    pub fn load_into<T: FromBytes>(self, offset: u32, value: &mut T) -> Option<()> {
        let value: *mut T = value;
        // SAFETY: the helper fills the value, and any bytes are a valid one.
        done(unsafe {
            helpers::bpf_skb_load_bytes(self.0.cast(), offset, value.cast(), size_of::<T>() as u32)
        })
    }

    /// Reads `length` bytes, if they fit. Returns how many it has read.
    #[inline(always)]
    pub fn load_some(self, offset: u32, length: u32, bytes: &mut [u8; 64]) -> u32 {
        // So that the verifier sees a length from 1 to 64.
        let bounded = (words::load(&length.wrapping_sub(1)) % 64) + 1;
        // SAFETY: the buffer has that many bytes.
        let status = unsafe {
            helpers::bpf_skb_load_bytes(self.0.cast(), offset, bytes.as_mut_ptr().cast(), bounded)
        };
        if status == 0 && bounded == length { length } else { 0 }
    }

    #[inline(always)]
    pub fn store<T: IntoBytes>(self, offset: u32, value: &T, flags: u32) -> Option<()> {
        let value: *const T = value;
        // SAFETY: the helper reads the value, which has no padding.
        done(unsafe {
            helpers::bpf_skb_store_bytes(
                self.0,
                offset,
                value.cast(),
                size_of::<T>() as u32,
                flags.into(),
            )
        })
    }

    #[inline(always)]
    pub fn resize(self, len: u32) -> Option<()> {
        // SAFETY: we hold no pointer into the packet.
        done(unsafe { helpers::bpf_skb_change_tail(self.0, len, 0) })
    }

    /// Makes room for outer IP and UDP headers. If `shortens`, each segment gives up as much.
    #[inline(always)]
    pub fn push_outer(self, bytes: u32, is_v6: bool, shortens: bool) -> Option<()> {
        // The kernel must know of the tunnel to cut segments, but then refuses to resize the packet.
        let tunnel = match self.segment_size() {
            0 => 0,
            _ => OUTER_UDP | if is_v6 { OUTER_IPV6 } else { OUTER_IPV4 },
        };
        let flags = tunnel | if shortens { 0 } else { KEEP_SEGMENT_SIZE };
        // SAFETY: we hold no pointer into the packet.
        done(unsafe {
            helpers::bpf_skb_adjust_room(self.0, bytes as i32, AFTER_LINK_HEADER, flags)
        })
    }

    #[inline(always)]
    pub fn pull_outer(self, bytes: u32) -> Option<()> {
        let change = (bytes as i32).wrapping_neg();
        // SAFETY: we hold no pointer into the packet.
        done(unsafe {
            helpers::bpf_skb_adjust_room(self.0, change, AFTER_LINK_HEADER, KEEP_SEGMENT_SIZE)
        })
    }

    /// Adds `change` to what an IPv4 header's checksum covers.
    #[inline(always)]
    pub fn adjust_ip_checksum(self, offset: u32, change: u32) -> Option<()> {
        // SAFETY: the helper checks the offset.
        done(unsafe { helpers::bpf_l3_csum_replace(self.0, offset, 0, change.into(), 0) })
    }

    /// The same for a transport checksum, which may be offloaded.
    #[inline(always)]
    pub fn adjust_checksum(self, offset: u32, change: u32, flags: u32) -> Option<()> {
        // SAFETY: the helper checks the offset.
        done(unsafe {
            helpers::bpf_l4_csum_replace(self.0, offset, 0, change.into(), flags.into())
        })
    }

    /// Sends the frame, as it is, out of the device that it came in by.
    #[inline(always)]
    pub fn send_back(self) -> Action {
        // SAFETY: the helper has no preconditions.
        Action::of_redirect(unsafe { helpers::bpf_redirect(self.interface(), 0) })
    }

    #[inline(always)]
    pub fn send_through_neighbour(self, device: u32) -> Action {
        // SAFETY: null asks the kernel to find the next hop.
        Action::of_redirect(unsafe {
            helpers::bpf_redirect_neigh(device, core::ptr::null_mut(), 0, 0)
        })
    }

    /// Runs the egress hooks of `device` on a copy, at once. Ours overwrites the packet's context.
    #[inline(always)]
    pub fn send_copy(self, device: u32) {
        // SAFETY: we hold no pointer into the packet.
        unsafe { helpers::bpf_clone_redirect(self.0, device, 0) };
    }

    /// Sends a frame that was leaving by a device into the node, as if it had come in by that.
    #[inline(always)]
    pub fn turn_inwards(self) -> Action {
        // SAFETY: the helper has no preconditions.
        Action::of_redirect(unsafe {
            helpers::bpf_redirect(self.interface(), BPF_F_INGRESS.into())
        })
    }
}

#[inline(always)]
fn done(status: i64) -> Option<()> {
    (status == 0).then_some(())
}
