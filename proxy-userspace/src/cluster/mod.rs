//! The API server: watches that turn its objects into compact facts, and the few writes we make.

mod access;
pub mod backoff;
pub mod client;
mod connections;
mod credentials;
mod daemonset;
mod decode;
pub mod digest;
pub mod events;
pub mod facts;
pub mod files;
pub mod lookup;
pub mod node;
pub mod peers;
pub mod pods;
mod response;
mod servers;
pub mod service_cidr;
pub mod uninstall;
pub mod watch;
#[cfg(test)]
mod watch_tests;
