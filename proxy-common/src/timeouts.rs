//! How long flows are kept.

use core::ops::{Index, IndexMut};

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// conntrack's timeouts. The first eight are those of each [`Phase`](crate::Phase).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Timeout {
    SynSent,
    SynReceived,
    Established,
    FinWait,
    CloseWait,
    LastAck,
    TimeWait,
    Close,
    Retransmitting,
    Unacknowledged,
    Udp,
    UdpStream,
    SctpEstablished,
    /// Also while an association opens.
    SctpClosed,
}

impl Timeout {
    /// Each with its sysctl in `net.netfilter`, and the kernel's default.
    pub const ALL: [(Self, &str, u32); 14] = [
        (Self::SynSent, "nf_conntrack_tcp_timeout_syn_sent", 120),
        (Self::SynReceived, "nf_conntrack_tcp_timeout_syn_recv", 60),
        (Self::Established, "nf_conntrack_tcp_timeout_established", 5 * 24 * 3600),
        (Self::FinWait, "nf_conntrack_tcp_timeout_fin_wait", 120),
        (Self::CloseWait, "nf_conntrack_tcp_timeout_close_wait", 60),
        (Self::LastAck, "nf_conntrack_tcp_timeout_last_ack", 30),
        (Self::TimeWait, "nf_conntrack_tcp_timeout_time_wait", 120),
        (Self::Close, "nf_conntrack_tcp_timeout_close", 10),
        (Self::Retransmitting, "nf_conntrack_tcp_timeout_max_retrans", 300),
        (Self::Unacknowledged, "nf_conntrack_tcp_timeout_unacknowledged", 300),
        (Self::Udp, "nf_conntrack_udp_timeout", 30),
        (Self::UdpStream, "nf_conntrack_udp_timeout_stream", 120),
        (Self::SctpEstablished, "nf_conntrack_sctp_timeout_established", 210),
        (Self::SctpClosed, "nf_conntrack_sctp_timeout_closed", 10),
    ];
}

/// In seconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Timeouts(pub [u32; Timeout::ALL.len()]);

impl Default for Timeouts {
    fn default() -> Self {
        Self(Timeout::ALL.map(|(_, _, seconds)| seconds))
    }
}

impl Index<Timeout> for Timeouts {
    type Output = u32;

    #[inline(always)]
    fn index(&self, timeout: Timeout) -> &u32 {
        &self.0[timeout as usize]
    }
}

impl IndexMut<Timeout> for Timeouts {
    fn index_mut(&mut self, timeout: Timeout) -> &mut u32 {
        &mut self.0[timeout as usize]
    }
}
