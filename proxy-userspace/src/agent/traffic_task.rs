//! The thread that keeps the per-Service metrics, under `--service-metrics`.

use std::{
    convert::Infallible,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use proxy_common::{Failure, Set, Traffic};
use tracing::warn;

use super::{
    messages::{Mailbox, Message},
    shared::Shared,
};
use crate::{
    cluster::facts::Name,
    datapath::{TrafficMeter, TrafficSample},
    health::{
        metrics::{Metrics, OwnedLabel},
        tasks::Pulse,
        verdict::Check,
    },
};

const INTERVAL: Duration = Duration::from_secs(1);
/// A Service with no traffic for this long leaves its series to another.
const IDLE: Duration = Duration::from_secs(900);

pub fn run(shared: &Shared, datapath: &Mailbox, pulse: &Pulse) -> Infallible {
    let mut series = Series::new(&shared.metrics, shared.settings.service_metrics);
    let (mut meter, mut trouble) = (TrafficMeter::default(), None);
    let names = |keys: HashSet<u64>| {
        let (reply, answer) = mpsc::channel();
        datapath.send(Message::Question(Box::new(move |plan| {
            drop(reply.send(plan.names(|key| keys.contains(&key))))
        })));
        answer.recv_timeout(INTERVAL / 2).unwrap_or_default()
    };
    loop {
        pulse.beat();
        let sample = meter.read(&shared.settings.pin_dir, INTERVAL);
        let now_troubled = match &sample {
            // An earlier release's datapath has no such map.
            Err(_) if !shared.status.verdict().finding(Check::Synced).is_ok() => None,
            Err(error) => Some(format!("per-Service metrics stand still: {error:#}")),
            Ok(sample) => (sample.uncounted != 0).then(|| {
                format!(
                    "per-Service metrics are too low: over {} backends are in use",
                    Traffic::CAPACITY
                )
            }),
        };
        now_troubled.iter().filter(|_| trouble.is_none()).for_each(|it| warn!("{it}"));
        trouble = now_troubled;
        shared.status.post_traffic_trouble(trouble.clone());
        series.add(&sample.unwrap_or_default(), Instant::now(), names);
        thread::sleep(INTERVAL);
    }
}

struct Series<'a> {
    metrics: &'a Metrics,
    limit: usize,
    /// The Services that have their own, by their keys, with when they last had traffic.
    own: HashMap<u64, (Name, Instant)>,
}

/// `None` stands for all Services that have no series of their own.
fn labels(service: Option<&Name>) -> ([OwnedLabel; 2], [[OwnedLabel; 3]; Failure::ALL.len()]) {
    let (namespace, name) = service.map(|it| (it.namespace(), it.name())).unwrap_or_default();
    // prometheus-client escapes nothing, and a name from a file can be any text.
    let plain = |text: &str| text.replace(|c: char| matches!(c, '"' | '\\') || c.is_control(), "_");
    let both = [("service_namespace", plain(namespace)), ("service_name", plain(name))];
    let of = |kind: Failure| [both[0].clone(), both[1].clone(), ("kind", kind.as_str().into())];
    (both.clone(), Failure::ALL.map(of))
}

impl<'a> Series<'a> {
    fn new(metrics: &'a Metrics, limit: usize) -> Self {
        let series = Self { metrics, limit, own: HashMap::default() };
        series.count(None, &Traffic::default());
        series
    }

    fn add(
        &mut self,
        sample: &TrafficSample,
        now: Instant,
        names: impl FnOnce(HashSet<u64>) -> Vec<(u64, Name)>,
    ) {
        for (_, (name, _)) in self.own.extract_if(|_, (_, used)| *used + IDLE < now) {
            let (connections, failures) = labels(Some(&name));
            self.metrics.service_connections.remove(&connections);
            for kind in &failures {
                self.metrics.service_failures.remove(kind);
            }
        }
        let counts = sample.counts.iter().map(|(key, it)| (Set::service(key.service_port), it));
        let new = counts.clone().map(|(key, _)| key).filter(|key| !self.own.contains_key(key));
        let (new, room) = (HashSet::from_iter(new), self.limit - self.own.len());
        if room != 0 && !new.is_empty() {
            self.own
                .extend(names(new).into_iter().take(room).map(|(key, name)| (key, (name, now))));
        }
        for (key, traffic) in counts {
            self.own.entry(key).and_modify(|(_, used)| *used = now);
            self.count(self.own.get(&key).map(|(name, _)| name), traffic);
        }
    }

    fn count(&self, service: Option<&Name>, traffic: &Traffic) {
        let (connections, failures) = labels(service);
        self.metrics.service_connections.get_or_create(&connections).inc_by(traffic.connections);
        for (kind, count) in failures.iter().zip(traffic.failures) {
            self.metrics.service_failures.get_or_create(kind).inc_by(count);
        }
    }
}

#[cfg(test)]
mod tests {
    use proxy_common::{BackendKey, TrafficKey};
    use zerocopy::FromZeros as _;

    use super::*;

    #[test]
    fn services_past_the_limit_share_one_series_until_an_idle_one_gives_way() {
        let (metrics, began) = (Metrics::new(), Instant::now());
        let mut series = Series::new(&metrics, 1);
        let name = |key: u64| Name::new("ns", &format!("\"{key}"));
        let mut dial = |service: u64, at| {
            let service_port = service << Set::PORT_BITS;
            let key = TrafficKey { service_port, backend: BackendKey::new_zeroed() };
            let counts = vec![(key, Traffic { connections: 1, ..Traffic::default() })];
            let names = |keys: HashSet<_>| keys.into_iter().map(|key| (key, name(key))).collect();
            series.add(&TrafficSample { counts, uncounted: 0 }, at, names);
            [Some(name(1)), Some(name(2)), None].map(|service| {
                metrics.service_connections.get(&labels(service.as_ref()).0).map(|it| it.get())
            })
        };
        assert_eq!(dial(1, began), [Some(1), None, Some(0)]);
        assert_eq!(dial(2, began + IDLE / 2), [Some(1), None, Some(1)]);
        assert_eq!(dial(2, began + 2 * IDLE), [None, Some(1), Some(1)]);
        assert_eq!(labels(Some(&name(1))).0[1].1, "_1");
    }
}
