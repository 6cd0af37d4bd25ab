//! socklb's agent. Data moves one way, `cluster -> plan -> datapath -> kernel`, and what the kernel
//! reports back becomes `health`. `agent` runs them on their threads.
#![warn(clippy::unwrap_used)]

mod agent;
pub mod cli;
mod cluster;
mod control;
mod datapath;
mod escape;
mod health;
mod host;
mod outliers;
mod plan;
mod pod_paths;
mod pollable;
mod survey;
mod udp_rebind;
mod version;
