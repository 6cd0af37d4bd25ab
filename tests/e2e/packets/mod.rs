//! The packet path beyond the behaviour table: its interfaces, flows and packets.

mod capacity;
pub mod conntrack;
pub mod flow_table;
mod interfaces;
mod object;
mod oracle;
pub mod rig;
mod sizing;
pub mod transfers;
pub mod wire;
