//! Outlier detection and the `reach` check, with faults that Kubernetes does not notice.

mod ejection;
mod nodes;
mod reach;
mod restraint;
pub mod scene;
mod udp;
