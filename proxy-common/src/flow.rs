//! The packet path's connection tracking: flows, the keys that find them, and fragments.

use zerocopy::{FromBytes, Immutable, IntoBytes, transmute};

use crate::{
    address::Address,
    connection::{Connection, Phase},
    tables::Frontend,
};

/// Which of an interface's two TC hooks a packet is at.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u16)]
pub enum Direction {
    Ingress = 1,
    Egress = 2,
}

/// A packet's addresses, ports and protocol. With a `direction`, the key of `flow_index`.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u16,
    /// A [`Direction`] in a key, and otherwise 0.
    pub direction: u16,
}

impl Tuple {
    #[inline(always)]
    pub fn reversed(&self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            ..*self
        }
    }

    /// The key that finds this packet's flow. At egress a request and its reply share one, which
    /// has the lower end first.
    #[inline(always)]
    pub fn key(&self, direction: Direction) -> Self {
        let is_backwards =
            (self.source_port, self.source) > (self.destination_port, self.destination);
        let ends =
            if direction == Direction::Egress && is_backwards { self.reversed() } else { *self };
        Self { direction: direction as u16, ..ends }
    }

    /// The frontend that its destination would be.
    #[inline(always)]
    pub fn frontend(&self) -> Frontend {
        let Self { destination: address, destination_port: port, protocol, .. } = *self;
        Frontend { address, port, protocol, node_port: 0 }
    }
}

impl PartialEq for Tuple {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let (a, b): ([u64; 5], [u64; 5]) = (transmute!(*self), transmute!(*other));
        (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) | (a[4] ^ b[4]) == 0
    }
}

/// Which of its flow's four hook crossings a packet is making.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    /// In from the client.
    Request,
    /// Out to the backend.
    Forward,
    /// In from the backend, to the masquerade address.
    Return,
    /// Out to the client.
    Reply,
}

/// A flow's entries in `flow_index`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FlowKey {
    /// For [`Leg::Request`].
    Request,
    /// For [`Leg::Forward`] and [`Leg::Reply`].
    Inner,
    /// For [`Leg::Return`]. Only a masqueraded flow has it.
    Return,
}

impl FlowKey {
    /// A request finds its flow only once the other keys are there.
    pub const ALL: [Self; 3] = [Self::Inner, Self::Return, Self::Request];
}

/// A conntrack entry: one connection through the packet path, before DNAT, after it, and after SNAT.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Flow {
    pub client: Address,
    pub frontend: Address,
    pub backend: Address,
    /// For a [wrapped](Self::WRAPPED) flow, the backend's node.
    pub masquerade: Address,
    /// Its frontend's [`Set::service_port`](crate::Set::service_port), or 0 if that is not known.
    pub service_port: u64,
    pub client_port: u16,
    pub frontend_port: u16,
    pub backend_port: u16,
    /// The client's port as the node's stack sees it.
    pub inner_port: u16,
    pub masquerade_port: u16,
    /// 0 in a free slot.
    pub protocol: u8,
    /// [`Self::OUTSIDE`] or one of the five after it.
    pub kind: u8,
    /// 1 once `masquerade` and its port are settled.
    pub masqueraded: u8,
    /// How its packets reach the backend: [`Self::BY_STACK`] or one of the three after it.
    pub forwarding: u8,
    /// 1 once its SYN has been sent again.
    pub has_timed_out: u8,
    /// 0, or if its SYN first went another way, [`Self::TRIED_OTHER`] or [`Self::TRIED_WRAPPED`].
    pub first_try: u8,
    /// For UDP, the generation in which the backend was last known to serve.
    pub generation: u32,
    /// The device that the client's first packet came in by.
    pub arrival: u32,
    pub state: Connection,
}

impl Flow {
    /// An outside client, masqueraded if its backend is not on this node.
    pub const OUTSIDE: u8 = 1;
    /// An outside client under a Local policy, whose address and port are kept.
    pub const OUTSIDE_KEPT: u8 = 2;
    /// One of this node's pods.
    pub const INSIDE: u8 = 3;
    /// Not for a Service. It is recorded so that its replies cannot be taken for ours.
    pub const FOREIGN: u8 = 4;
    /// Any client under `masqueradeAll`, masqueraded wherever its backend is.
    pub const MASQUERADED: u8 = 5;
    /// A connection of kube-proxy's, which netfilter goes on translating. It is recorded so that it
    /// is not taken for a stray.
    pub const NETFILTERS: u8 = 6;

    pub const BY_STACK: u8 = 0;
    /// From one device to the next, in both directions.
    pub const DIRECT: u8 = 1;
    /// To the backend's node, which answers the client. No reply comes by here.
    pub const WRAPPED: u8 = 2;
    /// Through the stack to a backend on this node. Its requests may also come wrapped.
    pub const DSR_END: u8 = 3;

    /// To another backend.
    pub const TRIED_OTHER: u8 = 1;
    /// Wrapped, to the same one.
    pub const TRIED_WRAPPED: u8 = 2;

    /// A flow that leaves `packet` as it is, until its backend and ports are chosen.
    #[inline(always)]
    pub fn untranslated(packet: &Tuple, kind: u8, state: Connection) -> Self {
        Self {
            client: packet.source,
            frontend: packet.destination,
            backend: packet.destination,
            masquerade: packet.source,
            service_port: 0,
            client_port: packet.source_port,
            frontend_port: packet.destination_port,
            backend_port: packet.destination_port,
            inner_port: packet.source_port,
            masquerade_port: 0,
            protocol: packet.protocol as u8,
            kind,
            masqueraded: 0,
            forwarding: Self::BY_STACK,
            has_timed_out: 0,
            first_try: 0,
            generation: 0,
            arrival: 0,
            state,
        }
    }

    #[inline(always)]
    pub fn is_open(&self, now: u32) -> bool {
        self.protocol != 0 && self.state.expires > now
    }

    /// Whether an expired flow is left in its slot until that is needed. A wrapped one's backend may
    /// still be sending, and the client's next packet must then find it again.
    #[inline(always)]
    pub fn lingers(&self, now: u32) -> bool {
        const SECONDS: u32 = 3600;
        self.forwarding == Self::WRAPPED
            && self.state.phase != Phase::CLOSE
            && now.wrapping_sub(self.state.expires) < SECONDS
    }

    /// Whether a new flow may have its slot. A foreign flow that kept its port works without one.
    #[inline(always)]
    pub fn is_evictable(&self) -> bool {
        !self.state.is_established()
            || (self.kind == Self::FOREIGN && self.masquerade_port == self.inner_port)
    }

    /// The request as the client sent it.
    #[inline(always)]
    pub fn dialled(&self) -> Tuple {
        Tuple {
            destination: self.frontend,
            source_port: self.client_port,
            destination_port: self.frontend_port,
            ..self.inner()
        }
    }

    /// The request after DNAT, as the node's stack sees it.
    #[inline(always)]
    pub fn inner(&self) -> Tuple {
        Tuple {
            source: self.client,
            destination: self.backend,
            source_port: self.inner_port,
            destination_port: self.backend_port,
            protocol: self.protocol.into(),
            direction: 0,
        }
    }

    /// The request after SNAT, as a remote backend sees it.
    #[inline(always)]
    pub fn outer(&self) -> Tuple {
        Tuple { source: self.masquerade, source_port: self.masquerade_port, ..self.inner() }
    }

    #[inline(always)]
    pub fn key(&self, key: FlowKey) -> Tuple {
        match key {
            FlowKey::Request => self.dialled().key(Direction::Ingress),
            FlowKey::Inner => self.inner().key(Direction::Egress),
            FlowKey::Return => self.outer().reversed().key(Direction::Ingress),
        }
    }

    /// Whether the index should have this key of the flow's.
    #[inline(always)]
    pub fn is_entered_by(&self, key: FlowKey) -> bool {
        match key {
            FlowKey::Request => self.kind != Self::FOREIGN,
            FlowKey::Inner => true,
            FlowKey::Return => self.masqueraded != 0,
        }
    }

    #[inline(always)]
    pub fn has_key(&self, key: &Tuple) -> bool {
        let is_ingress = key.direction == Direction::Ingress as u16;
        let direction = if is_ingress { Direction::Ingress } else { Direction::Egress };
        self.leg(&Tuple { direction: 0, ..*key }, direction).is_some()
    }

    /// `None` if the packet is not this flow's, as when the index names a slot that was reused.
    #[inline(always)]
    pub fn leg(&self, packet: &Tuple, direction: Direction) -> Option<Leg> {
        match direction {
            Direction::Ingress if self.dialled() == *packet => Some(Leg::Request),
            Direction::Ingress if self.outer().reversed() == *packet => Some(Leg::Return),
            Direction::Egress if self.inner() == *packet => Some(Leg::Forward),
            Direction::Egress if self.inner().reversed() == *packet => Some(Leg::Reply),
            _ => None,
        }
    }
}

/// A fragmented datagram. Only its first fragment has ports.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FragmentKey {
    pub source: Address,
    pub destination: Address,
    pub id: u32,
    pub protocol: u16,
    pub direction: u16,
}

/// What was done to a datagram's first fragment.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct FragmentRoute {
    pub source: Address,
    pub destination: Address,
    pub expires: u32,
    /// The device that it was sent out of instead, or 0.
    pub redirect: u32,
}
