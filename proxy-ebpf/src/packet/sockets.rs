//! The node's own sockets, as a packet would find them.

use core::ptr::read_volatile;

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_TCP_CLOSE, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT},
    helpers::generated as helpers,
};
use proxy_common::{Protocol, Tuple};
use zerocopy::transmute;

use super::{skb::Skb, wire};

/// Not one of TCP's states, which start at 1.
const NO_SOCKET: u32 = 0;

impl Skb {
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
        let (ports, is_tcp) = (wire::ports(tuple), tuple.protocol == Protocol::Tcp as u16);
        // Laid out as each member of `bpf_sock_tuple`.
        let (mut v4, mut v6) =
            ([s[3], d[3], ports], [s[0], s[1], s[2], s[3], d[0], d[1], d[2], d[3], ports]);
        let find = |query: *mut u32, size: u32| {
            let (skb, here) = (self.argument().cast(), BPF_F_CURRENT_NETNS as u64);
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
