//! What the commands find out on the node, beyond the tables: who is who, which sockets are open,
//! and whether backends can be reached.

pub mod names;
pub mod reachability;
pub mod selection;
pub mod sockets;
pub mod workloads;
