//! An SCTP association's state and lifetime, in the [`Phase`]s that TCP has.
//!
//! A packet counts only if it has its receiver's verification tag, so a forged one ends no flow. In
//! each [`Sender`], `sent` is the tag that it last announced, and `last` the one in use.

use crate::{
    connection::{Connection, Phase, Sender, Side},
    timeouts::{Timeout, Timeouts},
};

/// What tracking needs of a packet and its first chunk. Tags are as on the wire.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Chunk {
    pub tag: u32,
    /// In an INIT or its acknowledgement, the tag that its sender wants to get.
    pub announced: u32,
    pub kind: u8,
    pub flags: u8,
}

impl Chunk {
    pub const INIT: u8 = 1;
    pub const INIT_ACK: u8 = 2;
    pub const ABORT: u8 = 6;
    pub const SHUTDOWN_ACK: u8 = 8;
    pub const ERROR: u8 = 9;
    pub const SHUTDOWN_COMPLETE: u8 = 14;
    /// The flag of an end that has the tag of the packet which it answers.
    pub const REFLECTED: u8 = 1;

    #[inline(always)]
    pub fn is_end(&self) -> bool {
        self.kind == Self::ABORT || self.kind == Self::SHUTDOWN_COMPLETE
    }
}

impl Sender {
    /// Of a flow that was taken over, no tag is known.
    #[inline(always)]
    fn has_tag(&self, tag: u32, or_announced: bool) -> bool {
        self.has_sent == 0 || tag == self.last || (or_announced && tag == self.sent)
    }
}

impl Connection {
    #[inline(always)]
    pub fn track_sctp(&mut self, from: Side, chunk: &Chunk, now: u32, timeouts: &Timeouts) {
        let (phase, is_clients) = (self.phase, from == Side::Client);
        let (sender, peer) = self.sides(from);
        let is_reflected = chunk.is_end() && chunk.flags & Chunk::REFLECTED != 0;
        // Anyone may announce a tag, so one that is not in use yet ends nothing.
        let is_genuine = if is_reflected {
            sender.has_tag(chunk.tag, false)
        } else {
            peer.has_tag(chunk.tag, !chunk.is_end())
        };
        if chunk.kind != Chunk::INIT && !is_genuine {
            return;
        }
        let is_open = phase == Phase::ESTABLISHED || phase == Phase::LAST_ACK;
        let next = if chunk.kind == Chunk::INIT || chunk.kind == Chunk::INIT_ACK {
            // Beside an open association it may be a restart, which counts only once it is answered.
            let is_first = sender.has_sent == 0;
            sender.sent = chunk.announced;
            if is_open {
                return;
            }
            (sender.last, sender.has_sent) = (chunk.announced, 1);
            if chunk.kind == Chunk::INIT_ACK {
                Phase::SYN_RECEIVED
            } else if is_first || phase == Phase::CLOSE {
                Phase::SYN_SENT
            } else {
                // Retries must not keep a dead flow.
                return;
            }
        } else if chunk.is_end() {
            Phase::CLOSE
        } else if is_open && chunk.kind == Chunk::SHUTDOWN_ACK {
            Phase::LAST_ACK
        } else if is_open
            || (phase == Phase::SYN_RECEIVED && !is_clients && chunk.kind != Chunk::ERROR)
        {
            // After a restart it is the new one.
            peer.last = chunk.tag;
            Phase::ESTABLISHED
        } else {
            return;
        };
        let is_established = next == Phase::ESTABLISHED;
        (self.phase, self.is_assured) = (next, is_established.into());
        let lifetime = if is_established {
            timeouts[Timeout::SctpEstablished]
        } else {
            timeouts[Timeout::SctpClosed]
        };
        self.expires = now.wrapping_add(lifetime);
    }
}

#[cfg(test)]
mod tests {
    use super::{Side::*, *};

    const DATA: u8 = 0;
    const COOKIE_ECHO: u8 = 10;
    const COOKIE_ACK: u8 = 11;

    /// Each step is a sender, a chunk's kind, flags, tag and announced tag, and the phase and lifetime after it.
    fn play(state: &mut Connection, steps: &[(Side, u8, u8, u32, u32, Phase, u32)]) {
        for (number, &(from, kind, flags, tag, announced, phase, left)) in steps.iter().enumerate()
        {
            state.track_sctp(from, &Chunk { tag, announced, kind, flags }, 0, &Timeouts::default());
            assert_eq!((state.phase, state.expires), (phase, left), "step {number}");
        }
    }

    fn established() -> Connection {
        let mut state = Connection::new(Phase::SYN_SENT, 0, 2);
        play(
            &mut state,
            &[
                (Client, Chunk::INIT, 0, 0, 11, Phase::SYN_SENT, 10),
                (Backend, Chunk::INIT_ACK, 0, 99, 22, Phase::SYN_SENT, 10),
                (Backend, Chunk::INIT_ACK, 0, 11, 22, Phase::SYN_RECEIVED, 10),
                (Client, COOKIE_ECHO, 0, 22, 0, Phase::SYN_RECEIVED, 10),
                (Backend, COOKIE_ACK, 0, 11, 0, Phase::ESTABLISHED, 210),
            ],
        );
        state
    }

    #[test]
    fn only_a_packet_with_the_right_tag_ends_an_association() {
        play(
            &mut established(),
            &[
                (Client, Chunk::ABORT, 0, 99, 0, Phase::ESTABLISHED, 210),
                (Client, Chunk::INIT, 0, 0, 33, Phase::ESTABLISHED, 210),
                (Client, Chunk::ABORT, Chunk::REFLECTED, 33, 0, Phase::ESTABLISHED, 210),
                (Backend, DATA, 0, 11, 0, Phase::ESTABLISHED, 210),
                (Backend, Chunk::ABORT, Chunk::REFLECTED, 22, 0, Phase::CLOSE, 10),
            ],
        );
    }

    #[test]
    fn an_association_that_restarts_goes_on_with_its_new_tags() {
        play(
            &mut established(),
            &[
                (Client, Chunk::INIT, 0, 0, 33, Phase::ESTABLISHED, 210),
                (Backend, Chunk::INIT_ACK, 0, 33, 44, Phase::ESTABLISHED, 210),
                (Client, COOKIE_ECHO, 0, 44, 0, Phase::ESTABLISHED, 210),
                (Backend, COOKIE_ACK, 0, 33, 0, Phase::ESTABLISHED, 210),
                (Client, Chunk::ABORT, 0, 22, 0, Phase::ESTABLISHED, 210),
                (Backend, Chunk::SHUTDOWN_ACK, 0, 33, 0, Phase::LAST_ACK, 10),
                (Client, Chunk::SHUTDOWN_COMPLETE, 0, 44, 0, Phase::CLOSE, 10),
            ],
        );
    }
}
