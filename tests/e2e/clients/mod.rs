//! Clients that a socket-level balancer tends to break, beyond the behaviour table.

mod paths;
mod pods;
pub mod privileges;
mod programs;
mod runtimes;
mod udp;
