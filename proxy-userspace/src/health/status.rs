//! Where the other threads post what they observe. Reading never waits for them, so health can
//! still say that one is stuck.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use arc_swap::{ArcSwap, ArcSwapOption};

use super::{
    observations::{DatapathStatus, Failure, Mode, Observations, Reach},
    tasks::Tasks,
    verdict::Verdict,
    wanted_ports::ServicePorts,
};
use crate::cluster::{digest::Digest, facts::Kind};

/// What the agent knows of the cluster.
#[derive(Clone, Copy)]
pub struct View {
    pub digest: Digest,
    pub heard: Instant,
}

pub struct Status {
    pub timeout: Duration,
    pub tasks: Tasks,
    pub service_ports: ServicePorts,
    datapath: ArcSwap<DatapathStatus>,
    watches: [ArcSwapOption<Failure>; Kind::REQUIRED.len()],
    views: [ArcSwapOption<View>; Kind::REQUIRED.len()],
    draining: ArcSwapOption<bool>,
    udp_following: ArcSwapOption<Mode>,
    pod_paths: ArcSwapOption<Mode>,
    pod_trouble: ArcSwapOption<String>,
    flow_trouble: ArcSwapOption<String>,
    traffic_trouble: ArcSwapOption<String>,
    firewall: ArcSwap<Vec<String>>,
    outlier_warnings: ArcSwap<Vec<String>>,
    reach: ArcSwap<Reach>,
}

fn unopened(kind: Kind) -> Failure {
    Failure { since: Instant::now(), reason: format!("no watch of {}s is open yet", kind.as_str()) }
}

impl Status {
    pub fn new(timeout: Duration) -> Self {
        Self {
            timeout,
            tasks: Tasks::default(),
            service_ports: ServicePorts::default(),
            datapath: ArcSwap::default(),
            watches: Kind::REQUIRED.map(|kind| ArcSwapOption::from_pointee(unopened(kind))),
            views: Default::default(),
            draining: ArcSwapOption::empty(),
            udp_following: ArcSwapOption::empty(),
            pod_paths: ArcSwapOption::empty(),
            pod_trouble: ArcSwapOption::empty(),
            flow_trouble: ArcSwapOption::empty(),
            traffic_trouble: ArcSwapOption::empty(),
            firewall: ArcSwap::default(),
            outlier_warnings: ArcSwap::default(),
            reach: ArcSwap::default(),
        }
    }

    pub fn post_datapath(&self, status: DatapathStatus) {
        self.datapath.store(Arc::new(status));
    }

    /// `None` means that the watch is up.
    pub fn post_watch(&self, kind: Kind, trouble: Option<String>) {
        let watch = &self.watches[kind as usize];
        watch.store(Failure::following(watch.load().as_deref(), trouble).map(Arc::new));
    }

    /// The first watch cannot open before its list, so a slow start is not held against it.
    pub fn post_listed(&self, kind: Kind) {
        let (watch, fresh) = (&self.watches[kind as usize], unopened(kind));
        if watch.load().as_ref().is_some_and(|it| it.reason == fresh.reason) {
            watch.store(Some(Arc::new(fresh)));
        }
    }

    pub fn post_heard(&self, kind: Kind, digest: Digest) {
        self.views[kind as usize].store(Some(Arc::new(View { digest, heard: Instant::now() })));
    }

    /// Of Services and slices, once both are listed. It is as old as the quieter of their watches.
    pub fn view(&self) -> Option<View> {
        let of = |kind: Kind| self.views[kind as usize].load().as_deref().copied();
        let (services, slices) = (of(Kind::Service)?, of(Kind::EndpointSlice)?);
        Some(View {
            digest: services.digest + slices.digest,
            heard: services.heard.min(slices.heard),
        })
    }

    pub fn post_draining(&self, draining: bool) {
        self.draining.store(Some(Arc::new(draining)));
    }

    pub fn post_udp_following(&self, mode: Mode) {
        self.udp_following.store(Some(Arc::new(mode)));
    }

    pub fn post_pod_paths(&self, mode: Mode) {
        self.pod_paths.store(Some(Arc::new(mode)));
    }

    pub fn post_pod_trouble(&self, trouble: Option<String>) {
        self.pod_trouble.store(trouble.map(Arc::new));
    }

    pub fn post_flow_trouble(&self, trouble: Option<String>) {
        self.flow_trouble.store(trouble.map(Arc::new));
    }

    pub fn post_traffic_trouble(&self, trouble: Option<String>) {
        self.traffic_trouble.store(trouble.map(Arc::new));
    }

    pub fn post_firewall(&self, warnings: Vec<String>) {
        self.firewall.store(Arc::new(warnings));
    }

    pub fn post_outlier_warnings(&self, warnings: Vec<String>) {
        self.outlier_warnings.store(Arc::new(warnings));
    }

    pub fn post_reach(&self, reach: Reach) {
        self.reach.store(Arc::new(reach));
    }

    pub fn verdict(&self) -> Verdict {
        let mut datapath = DatapathStatus::clone(&self.datapath.load());
        datapath.warnings.extend(self.service_ports.warning());
        datapath.warnings.extend(self.flow_trouble.load().as_deref().cloned());
        datapath.warnings.extend(self.traffic_trouble.load().as_deref().cloned());
        datapath.warnings.extend(self.firewall.load().iter().cloned());
        datapath.warnings.extend(self.outlier_warnings.load().iter().cloned());
        datapath.modes.udp_following = self.udp_following.load().as_deref().cloned();
        datapath.modes.pod_paths = self.pod_paths.load().as_deref().cloned();
        let modes = datapath.modes.udp_following.iter().chain(&datapath.modes.pod_paths);
        datapath.warnings.extend(modes.filter(|it| it.is_degraded).map(|it| it.reason.clone()));
        datapath.warnings.extend(self.pod_trouble.load().as_deref().cloned());
        let observations = Observations {
            datapath,
            watches_down: self
                .watches
                .iter()
                .filter_map(|it| it.load().as_deref().cloned())
                .collect(),
            draining: self.draining.load().as_deref().copied(),
            reach: Reach::clone(&self.reach.load()),
            stuck: self.tasks.stuck(self.timeout),
        };
        Verdict::new(observations, Instant::now(), self.timeout)
    }
}
