//! What `socklb trace` and the programs tell each other.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    address::Address,
    tables::{Backend, Frontend},
};

/// The one element of the `tracer` array. The command renews it several times a second, so tracing
/// ends by itself when the command does.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Tracer {
    /// In nanoseconds of `CLOCK_MONOTONIC`, or 0 while tracing is off.
    pub until_ns: u64,
    /// Only decisions with this frontend, backend or client, unless it is all zeros.
    pub address: Address,
    /// Only those for this [`crate::Set::service`], unless it is 0. The address then applies only to
    /// packets that are for no Service.
    pub service: u64,
    /// Likewise with this port.
    pub port: u32,
    /// How many more may be logged before the next renewal.
    pub budget: u32,
    /// How many were not, since the last.
    pub missed: u64,
}

impl Tracer {
    /// Room for nearly a second of the highest `--rate`.
    pub const RING_BYTES: u32 = 1 << 20;
}

/// The one element of `trace_subject`: what else counts as the [`Tracer`]'s address. Zeros match nothing.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct TraceSubject {
    pub other_address: Address,
    /// A pod's sockets have no address yet when they are translated, so they are known by these.
    pub netns_cookie: u64,
    pub cgroup: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u16)]
pub enum Outcome {
    Translated,
    /// There is no backend, and the client is told.
    Refused,
    /// There is no backend, and the client is not told.
    NoBackend,
    OutsideSourceRanges,
    /// The socket hook leaves it to the packet path.
    Deferred,
    BackendRefused,
    /// An ICMP error came for it.
    Unreachable,
    /// Its SYN is sent again.
    TimedOut,
    /// Its client gave up before that.
    Abandoned,
    FlowsFull,
    PortsExhausted,
    RewriteFailed,
    /// Another CPU held its flow for too long, or ended it.
    Contended,
    /// One of its later fragments came before the first.
    Reordered,
    /// It was leaving for a ClusterIP, and no hook had balanced it.
    Bypassed,
    /// A segment of a connection that this node does not have.
    NotOpen,
    /// For a port that its ClusterIP does not have.
    UnknownPort,
    /// For a ClusterIP that no Service has.
    UnknownAddress,
    /// The backend has accepted it. This is counted, and not traced.
    Answered,
    /// This and the next three stand for `Translated`, on other ways than the stack.
    Direct,
    Wrapped,
    Unwrapped,
    /// Its SYN was wrapped in vain, and is now sent again without that.
    Retried,
    /// It has no route to its backend's node, or is too big for that.
    NotWrapped,
    /// It came wrapped, and is for no backend on this node.
    Misdelivered,
    /// It is wrapped, but not by one of the cluster's nodes.
    Forged,
}

impl Outcome {
    pub const ALL: [Self; 26] = [
        Self::Translated,
        Self::Refused,
        Self::NoBackend,
        Self::OutsideSourceRanges,
        Self::Deferred,
        Self::BackendRefused,
        Self::Unreachable,
        Self::TimedOut,
        Self::Abandoned,
        Self::FlowsFull,
        Self::PortsExhausted,
        Self::RewriteFailed,
        Self::Contended,
        Self::Reordered,
        Self::Bypassed,
        Self::NotOpen,
        Self::UnknownPort,
        Self::UnknownAddress,
        Self::Answered,
        Self::Direct,
        Self::Wrapped,
        Self::Unwrapped,
        Self::Retried,
        Self::NotWrapped,
        Self::Misdelivered,
        Self::Forged,
    ];
}

/// An element of the ring buffer `traces`. A socket hook's is followed by its [`Caller`].
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Decision {
    pub frontend: Frontend,
    pub backend: Backend,
    /// Zeros for a socket that has no address yet.
    pub client: Address,
    pub service_port: u64,
    /// With no `client`, the process. Otherwise the interface, or 0 for a translated socket.
    pub origin: u32,
    pub client_port: u16,
    pub outcome: u16,
}

impl Decision {
    /// Whether a new connection has been given its backend.
    #[inline(always)]
    pub fn is_translation(&self) -> bool {
        self.outcome == Outcome::Translated as u16
            || (Outcome::Direct as u16..=Outcome::Retried as u16).contains(&self.outcome)
    }

    /// Whether `backend` means anything.
    #[inline(always)]
    pub fn has_backend(&self) -> bool {
        self.outcome == Outcome::Translated as u16
            || (Outcome::Answered as u16..=Outcome::Retried as u16).contains(&self.outcome)
            || (Outcome::BackendRefused as u16..=Outcome::Reordered as u16).contains(&self.outcome)
    }
}

/// Who made a system call.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Caller {
    /// The socket's.
    pub netns_cookie: u64,
    pub cgroup: u64,
    /// The thread's name, with zeros after it.
    pub command: [u8; 16],
}
