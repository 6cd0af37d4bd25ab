//! Facts to frontends and backend sets. Pure: no I/O and no clock.
//!
//! Work follows the change: only the Services that a change touched are planned again.

mod admission;
mod catalog;
mod claims;
pub mod describe;
pub mod endpoints;
#[cfg(test)]
pub mod fixtures;
mod frontends;
mod guard;
mod health_ports;
mod key;
pub mod mesh;
mod options;
mod outliers;
mod planner;
mod pools;
mod problems;
mod select;
mod served;
mod service;
mod shares;
mod size;
mod slice_index;
mod target;
#[cfg(test)]
mod tests;
mod trim;

pub use self::{
    catalog::Trigger,
    key::{node_seed, service_key},
    outliers::{Outlier, OutliersByService},
    planner::Plan,
    pools::{Interest, Member, Pool, PoolUpdate, ServicePools},
    problems::{Problem, Trouble},
    size::Size,
    target::{Backends, Target},
};
