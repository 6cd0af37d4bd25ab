//! Every key and value of socklb's maps, defined once for the programs and the agent.
//!
//! Deriving `IntoBytes` makes implicit padding a compile error. Ports are in host order and
//! addresses are byte arrays, so that `bpftool map dump` is readable.
#![no_std]

mod address;
mod affinity;
mod association;
mod backend_stats;
mod balance;
mod connection;
mod counter;
pub mod crc32c;
mod flow;
mod flow_table;
mod flow_v1;
mod forwarding;
#[cfg(test)]
mod golden;
mod node;
mod node_id;
mod path;
#[cfg(feature = "aya")]
mod pod;
mod prefilter;
mod socket;
mod tables;
#[cfg(test)]
mod tests;
mod timeouts;
mod trace;
mod traffic;

pub use address::{Address, AddressRange, Family, SocketAddress};
pub use affinity::{Affinity, AffinityKey};
pub use association::Chunk;
pub use backend_stats::{Attempt, BackendKey, BackendStats, Clients, OutlierDetection, PortBit};
pub use balance::{Balance, ClientHash};
pub use connection::{Connection, Phase, Segment, Sender, Side};
pub use counter::Counter;
pub use flow::{Direction, Flow, FlowKey, FragmentKey, FragmentRoute, Leg, Tuple};
pub use flow_table::{
    Chore, FlowControl, FlowPage, FlowSlot, Handover, SlotId, TableShape, Tally, Task,
};
pub use flow_v1::FlowV1;
pub use forwarding::{DsrTrials, Forwarding, NodeKey, TrialKey};
pub use node::{HealthPort, Interface, NatSettings, SubnetKey};
pub use node_id::NodeId;
pub use path::{Path, PodKey, PodRecord, ServiceOptions, Sighting};
pub use prefilter::{FlowBucket, FrontendBit};
pub use socket::{ConnectedUdp, Host, Peer, PeerSlot, Route, Routes};
pub use tables::{Backend, Frontend, LAYOUT_VERSION, Policy, Protocol, Run, Set, State};
pub use timeouts::{Timeout, Timeouts};
pub use trace::{Caller, Decision, Outcome, TraceSubject, Tracer};
pub use traffic::{Failure, Traffic, TrafficKey};
