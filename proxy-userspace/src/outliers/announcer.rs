//! Chooses the ejections that become Events. Every node may see the same dead pod, so each takes its
//! turn the more seldom the larger the cluster is, and all give the Event the same name.

use std::{
    collections::HashMap,
    hash::Hasher as _,
    net::IpAddr,
    time::{Duration, SystemTime},
};

use super::report::{OutlierReport, Standing};

/// Each node adds this to the time between a node's turns. So a cluster posts ten Events a second at most.
const PER_NODE: Duration = Duration::from_millis(100);
const SHORTEST: Duration = Duration::from_secs(1);
/// A pod of a Service gets one Event in each of these.
const WINDOW_SECONDS: u64 = 600;

#[derive(Default)]
pub struct Announcer {
    next_turn: Option<Duration>,
    /// The window in which each was last told of.
    told: HashMap<(String, IpAddr), u64>,
}

impl Announcer {
    /// At this node's turn, an ejection to tell of, and the part of its Event's name that all nodes share.
    pub fn pick<'a>(
        &mut self,
        reports: &'a [OutlierReport],
        nodes: impl FnOnce() -> usize,
        now: Duration,
        wall_clock: SystemTime,
    ) -> Option<(&'a OutlierReport, u64)> {
        let since_epoch = wall_clock.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let window = since_epoch.as_secs() / WINDOW_SECONDS;
        self.told.retain(|_, told| *told == window);
        let subject = |report: &OutlierReport| (report.service.clone(), report.backend.ip());
        let untold = reports
            .iter()
            .filter(|it| it.state == Standing::Ejected && !self.told.contains_key(&subject(it)));
        let report = fastrand::choice(Vec::from_iter(untold));
        let turn = self.next_turn.or_else(|| {
            // On average, half of this.
            report.map(|_| {
                now + (2 * PER_NODE * nodes() as u32).max(SHORTEST).mul_f64(fastrand::f64())
            })
        });
        self.next_turn = turn.filter(|&turn| now < turn);
        let report = report.filter(|_| self.next_turn.is_none())?;
        self.told.insert(subject(report), window);
        let mut series = fnv::FnvHasher::default();
        series.write(format!("{} {window}", report.backend.ip()).as_bytes());
        Some((report, series.finish()))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proxy_common::{Backend, BackendKey, BackendStats, Protocol};

    use super::*;
    use crate::cluster::facts::Name;

    #[test]
    fn five_thousand_nodes_post_ten_events_a_second_with_one_name_for_each_pod() {
        fastrand::seed(1);
        let reports = Vec::from_iter((0..20).map(|host| {
            let key = BackendKey::new(
                &Backend::new(IpAddr::from([10, 0, 0, host]).into(), 80),
                Protocol::Tcp,
            );
            OutlierReport::new(
                &Name::new("a", "b"),
                &key,
                Standing::Ejected,
                String::new(),
                &BackendStats::default(),
            )
        }));
        let (mut posts, mut names) = (0, HashSet::new());
        for _ in 0..5000 {
            let mut announcer = Announcer::default();
            for now in (0..50).step_by(10).map(Duration::from_secs) {
                let picked = announcer.pick(&reports, || 5000, now, SystemTime::UNIX_EPOCH + now);
                posts += usize::from(picked.is_some());
                names.extend(picked.map(|(_, series)| series));
            }
        }
        assert!((100..=400).contains(&posts), "{posts} posts in 40 s");
        assert_eq!(names.len(), reports.len());
    }
}
