//! What all threads share.

use std::sync::Arc;

use arc_swap::ArcSwap;

use super::settings::Settings;
use crate::{
    health::{metrics::Metrics, status::Status},
    outliers::OutlierReport,
    pod_paths::{PodNames, PodReport},
};

pub struct Shared {
    pub settings: Settings,
    pub status: Arc<Status>,
    pub metrics: Arc<Metrics>,
    pub pods: ArcSwap<Vec<PodReport>>,
    pub pod_names: ArcSwap<PodNames>,
    pub outliers: ArcSwap<Vec<OutlierReport>>,
}
