//! What the programs count.

/// An index into the per-CPU `counters` array.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Counter {
    /// A connection or datagram was given a backend.
    Translated,
    /// The client was told that there is no backend.
    Refused,
    /// The client had no backend or no right to one, and was not told.
    Dropped,
    /// There was no memory to remember a translation.
    Forgotten,
    /// A new flow found every slot taken by an established one.
    FlowsFull,
    /// A new flow found no free source port towards its backend.
    PortsExhausted,
    /// A connection or datagram was about to leave for a frontend, and no hook had balanced it.
    Bypassed,
    /// A datagram was lost because one of its later fragments came before the first.
    Reordered,
    /// A backend was chosen that outlier detection has no room to observe.
    Unobserved,
    /// A new flow bypasses the node's stack, in both directions.
    Direct,
    /// A new flow is wrapped for its backend's node.
    Wrapped,
    /// A client has completed the handshake of such a flow, so it hears that node.
    WrappedAnswered,
    /// A handshake failed wrapped, and then succeeded unwrapped.
    WrappedUnanswered,
    /// A new flow has come wrapped from another node.
    Unwrapped,
}

impl Counter {
    pub const ALL: [Self; 14] = [
        Self::Translated,
        Self::Refused,
        Self::Dropped,
        Self::Forgotten,
        Self::FlowsFull,
        Self::PortsExhausted,
        Self::Bypassed,
        Self::Reordered,
        Self::Unobserved,
        Self::Direct,
        Self::Wrapped,
        Self::WrappedAnswered,
        Self::WrappedUnanswered,
        Self::Unwrapped,
    ];
    /// The array's size. Each [`Attempt`](crate::Attempt) has places in its second half.
    pub const SLOTS: usize = 64;

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Translated => "translated",
            Self::Refused => "refused",
            Self::Dropped => "dropped",
            Self::Forgotten => "forgotten",
            Self::FlowsFull => "flows_full",
            Self::PortsExhausted => "ports_exhausted",
            Self::Bypassed => "bypassed",
            Self::Reordered => "reordered",
            Self::Unobserved => "unobserved",
            Self::Direct => "direct",
            Self::Wrapped => "wrapped",
            Self::WrappedAnswered => "wrapped_answered",
            Self::WrappedUnanswered => "wrapped_unanswered",
            Self::Unwrapped => "unwrapped",
        }
    }
}
