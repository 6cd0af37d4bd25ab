//! The first release's flows, which an upgrade converts.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    address::Address,
    connection::{Connection, Phase, Segment},
    flow::Flow,
    tables::Protocol,
};

/// An element of `flows_v1`. The fields that [`Flow`] has too mean the same.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FlowV1 {
    pub lock: u32,
    pub held: u32,
    pub client: Address,
    pub frontend: Address,
    pub backend: Address,
    pub masquerade: Address,
    pub client_port: u16,
    pub frontend_port: u16,
    pub backend_port: u16,
    pub inner_port: u16,
    pub masquerade_port: u16,
    pub protocol: u8,
    pub kind: u8,
    pub masqueraded: u8,
    /// The FIN and RST that each side has sent, and [`Self::ANSWERED`].
    pub client_state: u8,
    pub backend_state: u8,
    pub _pad: u8,
    pub expires: u32,
    /// For UDP, the generation. For TCP, the end of the backend's SYN.
    pub proof: u32,
    pub arrival: u32,
    pub _reserved: u32,
}

impl FlowV1 {
    /// The backend has replied, or the client has shown that it heard the reply.
    pub const ANSWERED: u8 = 0x80;

    fn phase(&self) -> Phase {
        let (client, backend) = (self.client_state, self.backend_state);
        match () {
            () if self.protocol != Protocol::Tcp as u8 => Phase::ESTABLISHED,
            () if (client | backend) & Segment::RST != 0 => Phase::CLOSE,
            () if client & backend & Segment::FIN != 0 => Phase::TIME_WAIT,
            () if backend & Self::ANSWERED == 0 => Phase::SYN_SENT,
            () if client & Self::ANSWERED == 0 => Phase::SYN_RECEIVED,
            () if (client | backend) & Segment::FIN != 0 => Phase::CLOSE_WAIT,
            () => Phase::ESTABLISHED,
        }
    }

    pub fn converted(&self, now: u32) -> Flow {
        let mut state = Connection::new(self.phase(), now, self.expires.saturating_sub(now));
        state.is_assured = (self.client_state & Self::ANSWERED != 0).into();
        // Later in a connection, the backend's sequence number is learnt from its next segment.
        if self.protocol != Protocol::Tcp as u8 || state.phase == Phase::SYN_RECEIVED {
            state.backend.has_sent = (self.backend_state & Self::ANSWERED != 0).into();
            state.backend.sent = self.proof;
        }
        Flow {
            client: self.client,
            frontend: self.frontend,
            backend: self.backend,
            masquerade: self.masquerade,
            service_port: 0,
            client_port: self.client_port,
            frontend_port: self.frontend_port,
            backend_port: self.backend_port,
            inner_port: self.inner_port,
            masquerade_port: self.masquerade_port,
            protocol: self.protocol,
            kind: self.kind,
            masqueraded: self.masqueraded,
            forwarding: 0,
            has_timed_out: 0,
            first_try: 0,
            generation: self.proof,
            arrival: self.arrival,
            state,
        }
    }
}
