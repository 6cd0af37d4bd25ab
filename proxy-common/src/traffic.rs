//! Connections and failures for each Service and backend. They are counted only while someone holds
//! `traffic_lease`, so they cost nothing otherwise.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{backend_stats::BackendKey, trace::Outcome};

/// The key of `traffic`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct TrafficKey {
    pub service_port: u64,
    /// Zeros for the clients that got none.
    pub backend: BackendKey,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Refused,
    Unreachable,
    TimedOut,
    NoBackend,
    /// By source ranges.
    Denied,
    /// By socklb, for a reason that `socklb trace` gives.
    Dropped,
}

impl Failure {
    pub const ALL: [Self; 6] = [
        Self::Refused,
        Self::Unreachable,
        Self::TimedOut,
        Self::NoBackend,
        Self::Denied,
        Self::Dropped,
    ];

    pub const fn of(outcome: Outcome) -> Option<Self> {
        use Outcome::*;
        match outcome {
            BackendRefused => Some(Self::Refused),
            Unreachable => Some(Self::Unreachable),
            TimedOut | Abandoned => Some(Self::TimedOut),
            Refused | NoBackend => Some(Self::NoBackend),
            OutsideSourceRanges => Some(Self::Denied),
            FlowsFull | PortsExhausted | RewriteFailed | Contended | Reordered | Bypassed => {
                Some(Self::Dropped)
            }
            NotWrapped | Misdelivered | Forged => Some(Self::Dropped),
            Direct | Wrapped | Unwrapped | Retried => None,
            Translated | Deferred | NotOpen | UnknownPort | UnknownAddress | Answered => None,
        }
    }

    pub fn as_str(self) -> &'static str {
        ["refused", "unreachable", "timed_out", "no_backend", "denied", "dropped"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Traffic {
    /// The clients that were given this backend.
    pub connections: u64,
    /// One for each [`Failure`].
    pub failures: [u64; Failure::ALL.len()],
    /// The handshakes that it has accepted.
    pub answered: u64,
    /// In nanoseconds of `CLOCK_MONOTONIC`. By it a reader knows an entry that has started again.
    pub made_ns: u64,
    pub used_ns: u64,
}

impl Traffic {
    pub const CAPACITY: usize = 16_384;
    /// The index in `counters` of what `traffic` had no room for.
    pub const OVERFLOW: u32 = 31;
}
