//! The packet, and the kernel's helpers that act on it.

use core::{mem::MaybeUninit, ptr::read_volatile};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_CURRENT_NETNS, BPF_F_INGRESS, BPF_FIB_LKUP_RET_FRAG_NEEDED,
        BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_NOT_FWDED, BPF_FIB_LKUP_RET_SUCCESS,
        BPF_FIB_LOOKUP_OUTPUT, BPF_TCP_CLOSE, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, bpf_fib_lookup,
        bpf_redir_neigh,
    },
    helpers::generated as helpers,
    programs::TcContext,
};
use proxy_common::{Address, Protocol, Tuple};
use zerocopy::{FromBytes, IntoBytes, transmute};

use super::action::Action;
use crate::words;

const PACKET_HOST: u32 = 0;
const VLAN_ID: u32 = 0x0fff;
const FROM_NETWORK_HEADER: u32 = 1;
/// Not one of TCP's states, which start at 1.
const NO_SOCKET: u32 = 0;
/// `bpf_skb_adjust_room`'s mode and flags.
const AFTER_LINK_HEADER: u32 = 1;
const KEEP_SEGMENT_SIZE: u64 = 1;
const OUTER_IPV4: u64 = 1 << 1;
const OUTER_IPV6: u64 = 1 << 2;
const OUTER_UDP: u64 = 1 << 4;
const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;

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

#[repr(C)]
pub struct Route {
    status: u32,
    pub device: u32,
    /// The length of a packet that the next lookup is to find room for, or 0.
    length: u32,
    pub next_hop: Address,
}

impl Route {
    /// A length that every route has room for.
    pub const ANY_ROOM: u32 = 1;

    #[inline(always)]
    pub fn leaves_by(&self, device: u32) -> bool {
        self.leaves() && self.device == device
    }

    #[inline(always)]
    pub fn leaves(&self) -> bool {
        matches!(self.status, BPF_FIB_LKUP_RET_SUCCESS | BPF_FIB_LKUP_RET_NO_NEIGH)
    }

    /// The next hop's link address is known, so a packet will not have to wait for it.
    #[inline(always)]
    pub fn is_resolved(&self) -> bool {
        self.status == BPF_FIB_LKUP_RET_SUCCESS
    }

    #[inline(always)]
    pub fn is_too_narrow(&self) -> bool {
        self.status == BPF_FIB_LKUP_RET_FRAG_NEEDED
    }

    /// The address is the node's own, or has no route. Either way the node's stack answers.
    #[inline(always)]
    pub fn ends_here(&self) -> bool {
        self.status == BPF_FIB_LKUP_RET_NOT_FWDED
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
        redirected(unsafe { helpers::bpf_redirect(self.interface(), 0) })
    }

    #[inline(always)]
    pub fn send_through_neighbour(self, device: u32) -> Action {
        // SAFETY: null asks the kernel to find the next hop.
        redirected(unsafe { helpers::bpf_redirect_neigh(device, core::ptr::null_mut(), 0, 0) })
    }

    /// The same with no second look at the routes. The kernel's neighbour code still sends it, and so
    /// notices a link address that has gone stale.
    #[inline(always)]
    pub fn send_by(self, route: &Route) -> Action {
        let (words, is_v4): ([u32; 4], _) = (transmute!(route.next_hop), route.next_hop.is_v4());
        // Laid out as `bpf_redir_neigh`.
        let mut hop = match is_v4 {
            true => [AF_INET.into(), words[3], 0, 0, 0],
            false => [AF_INET6.into(), words[0], words[1], words[2], words[3]],
        };
        let size = size_of::<bpf_redir_neigh>() as i32;
        // SAFETY: the parameters have that size.
        redirected(unsafe {
            helpers::bpf_redirect_neigh(route.device, hop.as_mut_ptr().cast(), size, 0)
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
        redirected(unsafe { helpers::bpf_redirect(self.interface(), BPF_F_INGRESS.into()) })
    }

    /// The route for a packet that has come in by `device`.
    #[inline(always)]
    pub fn route_from(self, device: u32, tuple: &Tuple, route: &mut Route) {
        // With no length, the kernel would judge the packet's own.
        self.route_with_room(device, tuple, Route::ANY_ROOM, route);
    }

    /// The same for an IP packet of `length` bytes, which the route may be too narrow for.
    #[inline(always)]
    pub fn route_with_room(self, device: u32, tuple: &Tuple, length: u32, route: &mut Route) {
        route.length = length.min(u16::MAX.into());
        self.look_up(device, 0, tuple, route);
    }

    /// The route to the packet's destination that leaves by `device`.
    #[inline(always)]
    pub fn route_by(self, device: u32, tuple: &Tuple, route: &mut Route) {
        route.length = 0;
        self.look_up(device, BPF_FIB_LOOKUP_OUTPUT, tuple, route);
    }

    #[inline(never)]
    fn look_up(self, device: u32, flags: u32, tuple: &Tuple, route: &mut Route) {
        let (source, destination): ([u32; 4], [u32; 4]) =
            (transmute!(tuple.source), transmute!(tuple.destination));
        let is_v4 = tuple.source.is_v4();
        // SAFETY: the struct is all integers, and the helper takes it with its size.
        unsafe {
            let mut room = MaybeUninit::<[u64; size_of::<bpf_fib_lookup>() / 8]>::uninit();
            // `zeroed` would become a call of `memset`, which goes byte by byte.
            for word in 0..size_of::<bpf_fib_lookup>() / 8 {
                room.as_mut_ptr().cast::<u64>().add(word).write_volatile(0);
            }
            let query = &mut *room.as_mut_ptr().cast::<bpf_fib_lookup>();
            (query.ifindex, query.__bindgen_anon_1.tot_len) = (device, route.length as u16);
            (query.l4_protocol, query.sport, query.dport) =
                (tuple.protocol as u8, tuple.source_port.to_be(), tuple.destination_port.to_be());
            if is_v4 {
                query.family = AF_INET;
                (query.__bindgen_anon_3.ipv4_src, query.__bindgen_anon_4.ipv4_dst) =
                    (source[3], destination[3]);
            } else {
                query.family = AF_INET6;
                (query.__bindgen_anon_3.ipv6_src, query.__bindgen_anon_4.ipv6_dst) =
                    (source, destination);
            }
            let size = size_of::<bpf_fib_lookup>() as i32;
            route.status = helpers::bpf_fib_lookup(self.0.cast(), query, size, flags) as u32;
            route.device = query.ifindex;
            // The kernel has put the gateway there, if there is one.
            route.next_hop = match query.family {
                AF_INET => super::wire::mapped(query.__bindgen_anon_4.ipv4_dst),
                _ => transmute!(query.__bindgen_anon_4.ipv6_dst),
            };
        }
    }

    /// Whether one of the node's sockets would get a packet that arrived with `tuple`.
    #[inline(always)]
    pub fn has_socket(self, tuple: &Tuple) -> bool {
        self.socket_state(tuple) != NO_SOCKET
    }

    /// Whether that socket is a connection, which a SYN could not replace.
    #[inline(always)]
    pub fn has_connection(self, tuple: &Tuple) -> bool {
        !matches!(self.socket_state(tuple), NO_SOCKET | BPF_TCP_LISTEN | BPF_TCP_TIME_WAIT)
    }

    #[inline(never)]
    fn socket_state(self, tuple: &Tuple) -> u32 {
        // No helper finds an SCTP socket.
        if tuple.protocol == Protocol::Sctp as u16 {
            return NO_SOCKET;
        }
        let (s, d): ([u32; 4], [u32; 4]) =
            (transmute!(tuple.source), transmute!(tuple.destination));
        let (ports, is_tcp) = (super::wire::ports(tuple), tuple.protocol == Protocol::Tcp as u16);
        // Laid out as each member of `bpf_sock_tuple`.
        let (mut v4, mut v6) =
            ([s[3], d[3], ports], [s[0], s[1], s[2], s[3], d[0], d[1], d[2], d[3], ports]);
        let find = |query: *mut u32, size: u32| {
            let (skb, here) = (self.0.cast(), BPF_F_CURRENT_NETNS as u64);
            // SAFETY: the query has that size, and a socket that was found is released.
            unsafe {
                let socket = if is_tcp {
                    helpers::bpf_skc_lookup_tcp(skb, query.cast(), size, here, 0)
                } else {
                    helpers::bpf_sk_lookup_udp(skb, query.cast(), size, here, 0)
                };
                if socket.is_null() {
                    return NO_SOCKET;
                }
                // The verifier lets one instruction read only one kind of socket.
                let state =
                    if is_tcp { read_volatile(&raw const (*socket).state) } else { BPF_TCP_CLOSE };
                helpers::bpf_sk_release(socket.cast());
                state
            }
        };
        if tuple.source.is_v4() { find(v4.as_mut_ptr(), 12) } else { find(v6.as_mut_ptr(), 36) }
    }
}

#[inline(always)]
fn done(status: i64) -> Option<()> {
    (status == 0).then_some(())
}

#[inline(always)]
fn redirected(action: i64) -> Action {
    if action == Action::Redirect as i64 { Action::Redirect } else { Action::Drop }
}
