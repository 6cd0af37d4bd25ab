//! Outlier detection: ejects the backends that this node cannot reach, and says when it reaches none.
//!
//! The programs report a backend that has stopped answering. The [`Detector`] opens a case on it,
//! probes it, and compares it with its siblings. It does no I/O but through [`sensors::Sensors`].

mod announcer;
mod case;
mod dead_node;
mod detector;
mod monitor;
mod probe;
mod reach;
mod report;
mod sensors;
mod siblings;
#[cfg(test)]
mod simulation;

pub use self::{
    announcer::Announcer,
    case::Change,
    detector::Transition,
    monitor::{Input, Monitor, Observer, Tally},
    reach::Unreached,
    report::{OutlierReport, Standing},
};
