//! The kernel's route for a packet, and sending it that way.

use core::mem::MaybeUninit;

use aya_ebpf::{
    bindings::{
        BPF_FIB_LKUP_RET_FRAG_NEEDED, BPF_FIB_LKUP_RET_NO_NEIGH, BPF_FIB_LKUP_RET_NOT_FWDED,
        BPF_FIB_LKUP_RET_SUCCESS, BPF_FIB_LOOKUP_OUTPUT, bpf_fib_lookup, bpf_redir_neigh,
    },
    helpers::generated as helpers,
};
use proxy_common::{Address, Tuple};
use zerocopy::transmute;

use super::{action::Action, skb::Skb, wire};

const AF_INET: u8 = 2;
const AF_INET6: u8 = 10;
const ECN: u8 = 0b11;

#[repr(C)]
pub struct Route {
    status: u32,
    pub device: u32,
    /// The length of a packet that the next lookup is to find room for, or 0.
    length: u32,
    /// The packet's traffic class, which routing rules may match.
    pub class: u8,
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

impl Skb {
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
        let (is_v4, class) = (tuple.source.is_v4(), route.class & !ECN);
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
                (query.family, query.__bindgen_anon_2.tos) = (AF_INET, class);
                (query.__bindgen_anon_3.ipv4_src, query.__bindgen_anon_4.ipv4_dst) =
                    (source[3], destination[3]);
            } else {
                (query.family, query.__bindgen_anon_2.flowinfo) =
                    (AF_INET6, (u32::from(class) << 20).to_be());
                (query.__bindgen_anon_3.ipv6_src, query.__bindgen_anon_4.ipv6_dst) =
                    (source, destination);
            }
            let size = size_of::<bpf_fib_lookup>() as i32;
            route.status =
                helpers::bpf_fib_lookup(self.argument().cast(), query, size, flags) as u32;
            route.device = query.ifindex;
            // The kernel has put the gateway there, if there is one.
            route.next_hop = match query.family {
                AF_INET => wire::mapped(query.__bindgen_anon_4.ipv4_dst),
                _ => transmute!(query.__bindgen_anon_4.ipv6_dst),
            };
        }
    }

    /// Sends it with no second look at the routes. The kernel's neighbour code still has it, and so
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
        Action::of_redirect(unsafe {
            helpers::bpf_redirect_neigh(route.device, hop.as_mut_ptr().cast(), size, 0)
        })
    }
}
