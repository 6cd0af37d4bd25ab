//! What an operator installs, and how it takes over from kube-proxy.

mod api_servers;
mod artifacts;
mod chart;
mod drop_in;
mod gitops;
mod hosts;
pub mod manual;
mod monitoring;
mod moving;
