//! Lets aya's typed maps hold the structs that user space reads or writes.

use zerocopy::{FromBytes, IntoBytes};

use crate::{
    address::{Address, SocketAddress},
    backend_stats::{BackendKey, BackendStats},
    flow::Tuple,
    flow_table::{FlowControl, FlowSlot},
    flow_v1::FlowV1,
    forwarding::{DsrTrials, NodeKey, TrialKey},
    node::{HealthPort, Interface, NatSettings, SubnetKey},
    node_id::NodeId,
    path::{PodKey, PodRecord, ServiceOptions},
    socket::{ConnectedUdp, Host, Peer, PeerSlot, Routes},
    tables::{Frontend, Set, State},
    trace::{TraceSubject, Tracer},
    traffic::{Traffic, TrafficKey},
};

const fn assert_plain<T: FromBytes + IntoBytes>() {}

macro_rules! plain_old_data {
    ($($name:ty),*) => {$(
        const _: () = assert_plain::<$name>();
        // SAFETY: by the line above, it has no padding and any bytes are a valid one.
        unsafe impl aya::Pod for $name {}
    )*};
}

plain_old_data!(Address, Frontend, HealthPort, Interface, Set, SocketAddress, State);
plain_old_data!(ConnectedUdp, Host, NatSettings, Peer, SubnetKey, Tracer);
plain_old_data!(BackendKey, BackendStats, PodKey, PodRecord, ServiceOptions);
plain_old_data!(FlowControl, FlowSlot, FlowV1, Tuple);
plain_old_data!(DsrTrials, NodeId, NodeKey, TrialKey);
plain_old_data!(PeerSlot, Routes, TraceSubject, Traffic, TrafficKey);
