//! A flow's state and lifetime, with conntrack's states and timeouts.
//!
//! It decides only how long a flow is kept. No packet is held back for its sequence numbers.

use zerocopy::{FromBytes, FromZeros as _, Immutable, IntoBytes};

use crate::timeouts::{Timeout, Timeouts};

/// How far a sequence number may be from what was seen: by one segment, of which we saw only the
/// first fragment, or none because two CPUs raced.
const SLACK: u32 = 1 << 16;
/// A segment that is repeated this often, with nothing in between, has lost its peer.
const REPEATS: u8 = 3;
/// An answered UDP flow that is still in use at this age, in seconds, is a stream.
const STREAM_AGE: u32 = 2;

/// A TCP connection's state, as one in the middle sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(transparent)]
pub struct Phase(pub u8);

impl Phase {
    pub const SYN_SENT: Self = Self(Timeout::SynSent as u8);
    pub const SYN_RECEIVED: Self = Self(Timeout::SynReceived as u8);
    /// A UDP flow has no other.
    pub const ESTABLISHED: Self = Self(Timeout::Established as u8);
    pub const FIN_WAIT: Self = Self(Timeout::FinWait as u8);
    pub const CLOSE_WAIT: Self = Self(Timeout::CloseWait as u8);
    pub const LAST_ACK: Self = Self(Timeout::LastAck as u8);
    pub const TIME_WAIT: Self = Self(Timeout::TimeWait as u8);
    pub const CLOSE: Self = Self(Timeout::Close as u8);

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        self == Self::TIME_WAIT || self == Self::CLOSE
    }

    /// Whether the applications may stay silent for long.
    #[inline(always)]
    pub fn is_lasting(self) -> bool {
        self == Self::ESTABLISHED || self == Self::CLOSE_WAIT
    }

    #[inline(always)]
    fn lifetime(self, timeouts: &Timeouts) -> u32 {
        timeouts.0[usize::from(self.0 % 8)]
    }

    /// FINs are counted whoever sends them, so one that is repeated for want of an answer leads to
    /// LAST_ACK and its short timeout.
    #[inline(always)]
    fn after(self, is_fin: bool, from: Side) -> Self {
        match (self, is_fin) {
            (Self::SYN_RECEIVED | Self::ESTABLISHED, true) => Self::FIN_WAIT,
            (Self::FIN_WAIT | Self::CLOSE_WAIT, true) => Self::LAST_ACK,
            (Self::SYN_RECEIVED, false) if from == Side::Client => Self::ESTABLISHED,
            (Self::FIN_WAIT, false) => Self::CLOSE_WAIT,
            (Self::LAST_ACK, false) => Self::TIME_WAIT,
            _ => self,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Client,
    Backend,
}

/// What tracking needs of a TCP header, in host order.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Segment {
    pub sequence: u32,
    /// The sequence number after it. SYN and FIN take one each.
    pub end: u32,
    pub acknowledged: u32,
    pub window: u16,
    pub flags: u8,
    /// Of a SYN, the window scale that it offers.
    pub scale: u8,
}

impl Segment {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;
    pub const MAX_SCALE: u8 = 14;

    #[inline(always)]
    pub fn control(&self) -> u8 {
        self.flags & (Self::FIN | Self::SYN | Self::RST | Self::ACK)
    }
}

/// What one side has sent. Only its own packets write it, but for `repeats`.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Sender {
    /// The highest [`Segment::end`].
    pub sent: u32,
    pub acknowledged: u32,
    /// The right edge of the window that it offers.
    pub limit: u32,
    /// A digest of its last segment, to know a repeat by. Of a SYN, its end, or in a one-way flow its start.
    pub last: u32,
    /// How far the scale of its windows is below the highest. So 0 trusts most, while unknown.
    pub scale_gap: u8,
    pub repeats: u8,
    pub has_sent: u8,
    pub has_acknowledged: u8,
}

#[inline(always)]
fn is_after(this: u32, that: u32) -> bool {
    this.wrapping_sub(that) as i32 > 0
}

#[inline(always)]
fn is_near(this: u32, that: u32) -> bool {
    this.wrapping_sub(that).wrapping_add(SLACK) < 2 * SLACK
}

impl Sender {
    /// Clearing all of it would be a call of `memset`, which a program may not make under a lock.
    #[inline(always)]
    fn forget(&mut self) {
        (self.scale_gap, self.has_sent, self.has_acknowledged) = (0, 0, 0);
    }

    #[inline(always)]
    fn synchronise(&mut self, segment: &Segment) {
        *self = Self {
            sent: segment.end,
            acknowledged: segment.acknowledged,
            limit: segment.acknowledged.wrapping_add(segment.window.into()),
            last: segment.end,
            scale_gap: Segment::MAX_SCALE.saturating_sub(segment.scale),
            repeats: 0,
            has_sent: 1,
            has_acknowledged: (segment.flags & Segment::ACK != 0).into(),
        };
    }

    #[inline(always)]
    fn record(&mut self, segment: &Segment) {
        let scale = Segment::MAX_SCALE.saturating_sub(self.scale_gap);
        let limit = segment.acknowledged.wrapping_add(u32::from(segment.window) << scale);
        if self.has_sent == 0 || is_after(segment.end, self.sent) {
            self.sent = segment.end;
        }
        if self.has_acknowledged == 0 || is_after(segment.acknowledged, self.acknowledged) {
            self.acknowledged = segment.acknowledged;
        }
        if self.has_acknowledged == 0 || is_after(limit, self.limit) {
            self.limit = limit;
        }
        let digest = segment.end ^ segment.acknowledged.rotate_left(16) ^ limit.rotate_left(8);
        self.repeats = if digest == self.last { self.repeats.saturating_add(1) } else { 0 };
        (self.last, self.has_sent, self.has_acknowledged) = (digest, 1, 1);
    }

    /// Whether `segment` is in this side's window.
    #[inline(always)]
    fn expects(&self, segment: &Segment) -> bool {
        self.has_acknowledged == 0
            || !(is_after(segment.sequence, self.limit)
                || is_after(self.acknowledged.wrapping_sub(SLACK), segment.end))
    }

    #[inline(always)]
    fn awaits(&self, peer: &Self) -> bool {
        self.has_sent & peer.has_acknowledged != 0 && is_after(self.sent, peer.acknowledged)
    }
}

#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Connection {
    /// In seconds of `CLOCK_MONOTONIC`.
    pub expires: u32,
    pub opened: u32,
    pub client: Sender,
    pub backend: Sender,
    pub phase: Phase,
    /// conntrack's ASSURED: each side has shown that it hears the other.
    pub is_assured: u8,
    pub _pad: [u8; 6],
}

impl Connection {
    /// With nothing known of its sequence numbers.
    #[inline(always)]
    pub fn new(phase: Phase, now: u32, lifetime: u32) -> Self {
        Self { expires: now.wrapping_add(lifetime), opened: now, phase, ..Self::new_zeroed() }
    }

    #[inline(always)]
    pub fn is_established(&self) -> bool {
        self.is_assured != 0 && self.phase.is_lasting()
    }

    #[inline(always)]
    pub fn track_udp(&mut self, from: Side, now: u32, timeouts: &Timeouts) {
        if self.backend.has_sent != 0 && now.wrapping_sub(self.opened) >= STREAM_AGE {
            self.is_assured = 1;
        }
        if from == Side::Backend {
            self.backend.has_sent = 1;
        }
        let timeout = if self.is_assured != 0 { Timeout::UdpStream } else { Timeout::Udp };
        self.expires = now.wrapping_add(timeouts[timeout]);
    }

    /// For a flow whose replies take another way. It counts as answered.
    #[inline(always)]
    pub fn track_udp_one_way(&mut self, now: u32, timeouts: &Timeouts) {
        let is_stream = now.wrapping_sub(self.opened) >= STREAM_AGE;
        let timeout = if is_stream { Timeout::UdpStream } else { Timeout::Udp };
        self.expires = now.wrapping_add(timeouts[timeout]);
    }

    /// The same for TCP. Returns whether `segment` completes the handshake. The flow is never assured,
    /// since a client can forge all of that without hearing the backend.
    #[inline(always)]
    pub fn track_tcp_one_way(&mut self, segment: &Segment, now: u32, timeouts: &Timeouts) -> bool {
        let (is_first, client) = (self.client.has_sent == 0, &mut self.client);
        let is_next = is_first || is_near(segment.sequence, client.sent);
        if segment.flags & Segment::RST != 0 {
            if is_first || segment.sequence == client.sent {
                (self.phase, self.expires) =
                    (Phase::CLOSE, now.wrapping_add(timeouts[Timeout::Close]));
            }
            return false;
        }
        let is_syn = segment.flags & Segment::SYN != 0;
        if is_syn && !is_first {
            return false;
        }
        if is_syn {
            client.last = segment.sequence;
        }
        if is_first || !is_next || is_after(segment.end, client.sent) {
            (client.sent, client.has_sent) = (segment.end, 1);
        }
        let completes = self.phase == Phase::SYN_SENT && !is_syn && is_next;
        self.backend.has_sent |= u8::from(completes);
        // Whether the backend has closed too is never seen, so the client's FIN is the end.
        if segment.flags & Segment::FIN != 0 && is_next {
            self.phase = Phase::TIME_WAIT;
        } else if completes || self.phase == Phase::CLOSE {
            self.phase = Phase::ESTABLISHED;
        }
        let is_picked_up = self.phase == Phase::ESTABLISHED && self.backend.has_sent == 0;
        let lifetime = match is_picked_up {
            true => timeouts[Timeout::Unacknowledged],
            false => self.phase.lifetime(timeouts),
        };
        self.expires = now.wrapping_add(lifetime);
        completes
    }

    /// Whether a SYN with this `sequence` is the one that opened a one-way flow.
    #[inline(always)]
    pub fn was_opened_by(&self, sequence: u32) -> bool {
        self.client.last == sequence
    }

    /// Whether a client's segment with this `sequence` is of this connection, and not of a later one.
    #[inline(always)]
    pub fn is_continued_by(&self, sequence: u32) -> bool {
        is_near(sequence, self.client.sent)
    }

    /// Whether a client that has `acknowledged` this answers the SYN-ACK that came by here.
    #[inline(always)]
    pub fn is_own_handshake(&self, acknowledged: u32) -> bool {
        let Sender { sent, last, has_sent, .. } = self.backend;
        // With Fast Open, data may have followed it.
        has_sent != 0 && (acknowledged == sent || (sent != last && is_near(acknowledged, sent)))
    }

    /// Whether `segment` leaves the phase as it is, so that no lock is needed.
    #[inline(always)]
    pub fn is_routine(&self, segment: &Segment) -> bool {
        self.phase == Phase::ESTABLISHED && segment.control() == Segment::ACK
    }

    #[inline(always)]
    pub fn track_tcp(&mut self, from: Side, segment: &Segment, now: u32, timeouts: &Timeouts) {
        const SYN_ACK: u8 = Segment::SYN | Segment::ACK;
        const FIN_ACK: u8 = Segment::FIN | Segment::ACK;
        let lifetime = match (segment.control(), from) {
            (Segment::ACK | FIN_ACK, _) => return self.track_data(from, segment, now, timeouts),
            (Segment::SYN, Side::Client) => self.open(segment, timeouts),
            (SYN_ACK, Side::Backend) => self.accept(segment, timeouts),
            (control, _) if control & !Segment::ACK == Segment::RST => {
                self.reset(from, segment, timeouts)
            }
            _ => None,
        };
        if let Some(lifetime) = lifetime {
            self.expires = now.wrapping_add(lifetime);
        }
    }

    #[inline(always)]
    pub(crate) fn sides(&mut self, from: Side) -> (&mut Sender, &mut Sender) {
        match from {
            Side::Client => (&mut self.client, &mut self.backend),
            Side::Backend => (&mut self.backend, &mut self.client),
        }
    }

    /// Only a connection's first SYN renews it, so that retries cannot keep a dead flow.
    #[inline(always)]
    fn open(&mut self, segment: &Segment, timeouts: &Timeouts) -> Option<u32> {
        if self.phase.is_closed() {
            (self.phase, self.is_assured) = (Phase::SYN_SENT, 0);
            self.client.forget();
            self.backend.forget();
        }
        if self.phase != Phase::SYN_SENT {
            self.client.last = segment.end;
            return None;
        }
        let is_first = self.client.has_sent == 0;
        self.client.synchronise(segment);
        is_first.then_some(timeouts[Timeout::SynSent])
    }

    #[inline(always)]
    fn accept(&mut self, segment: &Segment, timeouts: &Timeouts) -> Option<u32> {
        let client = &mut self.client;
        if self.phase == Phase::SYN_SENT || self.phase == Phase::SYN_RECEIVED {
            if client.has_sent != 0 && !is_near(segment.acknowledged, client.sent) {
                return None;
            }
        } else if segment.acknowledged == client.last {
            // Both ends had forgotten the connection, and a new one has its tuple.
            client.forget();
            (client.sent, client.has_sent) = (client.last, 1);
        } else {
            return None;
        }
        self.backend.synchronise(segment);
        self.phase = Phase::SYN_RECEIVED;
        Some(timeouts[Timeout::SynReceived])
    }

    /// As in RFC 5961, only a reset with the very next sequence number ends a connection. One
    /// elsewhere in the window leaves some minutes for the challenge that its receiver sends.
    #[inline(always)]
    fn reset(&mut self, from: Side, segment: &Segment, timeouts: &Timeouts) -> Option<u32> {
        let is_refusal = from == Side::Backend && self.backend.has_sent | self.is_assured == 0;
        let (sender, peer) = self.sides(from);
        let is_stale = peer.has_acknowledged != 0 && is_after(peer.acknowledged, segment.sequence);
        if is_stale || !peer.expects(segment) {
            return None;
        }
        let is_exact = (peer.has_acknowledged != 0 && segment.sequence == peer.acknowledged)
            || (sender.has_sent != 0 && segment.sequence == sender.sent);
        // A flow that was taken over, and idle since, has no number to judge by.
        let is_unknown = sender.has_sent | peer.has_sent == 0;
        if is_exact || is_unknown || is_refusal || self.phase != Phase::ESTABLISHED {
            self.phase = Phase::CLOSE;
            return Some(if is_refusal { 0 } else { timeouts[Timeout::Close] });
        }
        Some(timeouts[Timeout::Unacknowledged])
    }

    /// For a segment with ACK, and neither SYN nor RST.
    #[inline(always)]
    pub fn track_data(&mut self, from: Side, segment: &Segment, now: u32, timeouts: &Timeouts) {
        // A flow that was taken over is assured before its backend is seen to send.
        let (phase, was_answered) = (self.phase, self.backend.has_sent | self.is_assured != 0);
        let (sender, peer) = self.sides(from);
        // So a forged handshake would have to guess the backend's sequence number.
        let is_heard = peer.has_sent == 0
            || is_near(segment.acknowledged, peer.sent)
            || (phase != Phase::SYN_RECEIVED && is_after(peer.sent, segment.acknowledged));
        if phase == Phase::SYN_SENT || !is_heard || !peer.expects(segment) {
            // Should we have lost track of the window, a flow in use must still not expire.
            if self.is_established() {
                self.expires =
                    self.expires.max(now.wrapping_add(timeouts[Timeout::Unacknowledged]));
            }
            return;
        }
        sender.record(segment);
        if peer.repeats != 0 {
            peer.repeats = 0;
        }
        let is_stalled = sender.repeats >= REPEATS || segment.window == 0;
        let is_unacknowledged = !was_answered || sender.awaits(peer) || peer.awaits(sender);

        let next = phase.after(segment.flags & Segment::FIN != 0, from);
        if next != phase {
            self.phase = next;
        }
        if was_answered && next == Phase::ESTABLISHED {
            self.is_assured = 1;
        }
        let mut lifetime = next.lifetime(timeouts);
        if is_stalled {
            lifetime = lifetime.min(timeouts[Timeout::Retransmitting]);
        } else if is_unacknowledged {
            lifetime = lifetime.min(timeouts[Timeout::Unacknowledged]);
        }
        self.expires = now.wrapping_add(lifetime);
    }
}
