//! Direct server return. The node that a request comes in by picks the backend, and wraps the packet
//! unchanged for that backend's node. That one unwraps and translates it, and answers the client.
//!
//! ```text
//! IP, from node to node | UDP | Wrapper | the client's packet
//! ```

mod tail;
mod trials;
mod unwrap;
mod wrap;

use proxy_common::{Address, Forwarding};
use zerocopy::{FromBytes, IntoBytes};

pub use self::{
    tail::Tails,
    trials::{can_wrap, judge_retry, keeps, see_error, was_answered},
    unwrap::{may_leave, meet},
    wrap::{pass_error_on, send},
};
use super::{
    parse::{Content, Packet},
    wire::{Ipv4, Ipv6, Udp, len},
};

/// No packet that has been forwarded has this hop limit, so it shows at egress that we made it.
const HOPS: u8 = u8::MAX;

/// Nodes of different releases exchange it. Another format needs another `MAGIC`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
struct Wrapper {
    magic: [u8; 4],
    /// The backend's, in network order. A later fragment needs none.
    port: u16,
    /// Which part of the client's packet follows.
    part: u8,
    /// The same in a head and its tail.
    id: u8,
    backend: Address,
}

impl Wrapper {
    const MAGIC: [u8; 4] = *b"slb1";

    const WHOLE: u8 = 0;
    const HEAD: u8 = 1;
    const TAIL: u8 = 2;
}

/// How many bytes wrapping adds.
#[inline(always)]
const fn overhead(is_v6: bool) -> u32 {
    len::<Udp>() + len::<Wrapper>() + if is_v6 { len::<Ipv6>() } else { len::<Ipv4>() }
}

#[inline(always)]
pub fn may_be_wrapped(packet: &Packet) -> bool {
    packet.tuple.destination_port == Forwarding::DSR_PORT
        && packet.is_udp()
        && packet.content == Content::Transport
}
