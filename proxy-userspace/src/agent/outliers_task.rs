//! The thread that ejects dead backends, and finds out whether this node reaches any.

use std::{
    convert::Infallible,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::SystemTime,
};

use proxy_common::{Attempt, BackendStats, Protocol};
use tracing::{info, warn};

use super::{
    messages::{Mailbox, Message},
    shared::Shared,
};
use crate::{
    cluster::{
        events::{Event, Recorder, Regarding, Severity},
        facts::{Kind, Name},
    },
    health::{
        observations::Reach,
        tasks::{Pulse, Task},
    },
    host::clock,
    outliers::{
        Announcer, Change, Input, Monitor, Observer, OutlierReport, Standing, Tally, Transition,
        Unreached,
    },
    plan::{Interest, OutliersByService},
    pollable::Receiver,
};

pub fn run(
    shared: &Shared,
    inbox: &Receiver<Input>,
    datapath: &Mailbox,
    events: &Recorder,
    pulse: &Pulse,
) -> Infallible {
    let reporter = Reporter {
        shared,
        datapath,
        events,
        pulse,
        announcer: Announcer::default(),
        nodes: Arc::default(),
        trouble: None,
    };
    // A counter that first appears at 1 is no increase to Prometheus.
    for event in ["ejected", "returned"] {
        shared.metrics.ejections.get_or_create(&[("event", event)]).inc_by(0);
    }
    let settings = &shared.settings;
    Monitor::run(settings.outlier_detection, settings.health_timeout, inbox, reporter)
}

struct Reporter<'a> {
    shared: &'a Shared,
    datapath: &'a Mailbox,
    events: &'a Recorder,
    pulse: &'a Pulse,
    announcer: Announcer,
    /// The cluster's size, as of the last time that backends became suspect.
    nodes: Arc<AtomicUsize>,
    trouble: Option<String>,
}

impl Reporter<'_> {
    fn announce<'a>(&mut self, reports: &[OutlierReport], uid: impl Fn(&Name) -> Option<&'a str>) {
        let nodes = || self.nodes.load(Ordering::Relaxed);
        let picked = self.announcer.pick(reports, nodes, clock::monotonic(), SystemTime::now());
        let Some((report, series)) = picked else { return };
        let Some(name) = Name::parse(&report.service) else { return };
        let regarding = Regarding::Object {
            kind: Kind::Service,
            uid: uid(&name).unwrap_or_default().into(),
            name,
        };
        let message =
            format!("on {}, and perhaps on other nodes, {report}", self.shared.settings.node_name);
        let event = Event::new(regarding, Severity::Warning, "BackendEjected", message);
        self.events.record(Event { series: Some(series), ..event });
    }
}

impl Observer for Reporter<'_> {
    fn progress(&self) {
        self.pulse.beat();
    }

    fn patiently<T>(&self, work: impl FnOnce() -> T) -> T {
        self.shared.status.tasks.loading(Task::Outliers, work)
    }

    fn interest(&self, interest: Interest, is_first: bool) {
        self.datapath.send(Message::Interest(interest));
        if is_first {
            let nodes = self.nodes.clone();
            self.datapath.send(Message::Question(Box::new(move |plan| {
                nodes.store(plan.node_count(), Ordering::Relaxed)
            })));
        }
    }

    fn outliers(&self, outliers: OutliersByService) {
        self.datapath.send(Message::Outliers(outliers));
    }

    fn transition(&self, Transition { change, report }: Transition) {
        let count = |event| self.shared.metrics.ejections.get_or_create(&[("event", event)]).inc();
        let OutlierReport { service, backend, protocol, evidence, .. } = &report;
        let backend = format!("backend {backend}/{protocol} of {service}");
        match change {
            Change::Failing => warn!("{backend} is failing: {evidence}"),
            Change::Ejected => {
                count("ejected");
                warn!("ejected {backend}: {evidence}");
            }
            Change::OnTrial => info!("trying {backend} with the next client"),
            Change::EjectedAgain => {
                info!("{backend} stays ejected unless that client gets an answer")
            }
            Change::Returned(why) => {
                count("returned");
                info!("{backend} is no longer ejected: {why}");
            }
            Change::Recovered => info!("{backend} is no longer failing"),
        }
    }

    fn reports<'a>(&mut self, reports: Vec<OutlierReport>, uid: impl Fn(&Name) -> Option<&'a str>) {
        self.announce(&reports, uid);
        let [ejected, failing] = Standing::ALL.map(|state| {
            let count = reports.iter().filter(|report| report.state == state).count();
            self.shared
                .metrics
                .outliers
                .get_or_create(&[("state", state.as_str())])
                .set(count as i64);
            count
        });
        // It names nothing, because the health port is public.
        let summary = (!reports.is_empty()).then(|| {
            format!("backends that do not answer: {ejected} ejected, {failing} failing; `socklb status` names them")
        });
        self.shared
            .status
            .post_outlier_warnings(summary.into_iter().chain(self.trouble.clone()).collect());
        self.shared.outliers.store(reports.into());
    }

    fn unreached(&self, cause: Option<&Unreached>) {
        let lost =
            |cause: &Unreached| Reach::Lost { reason: cause.reason(), message: cause.message() };
        self.shared.status.post_reach(cause.map_or(Reach::Unrefuted, lost));
    }

    fn tally(&self, Tally { attempts, probes, backends_in_use }: Tally<'_>) {
        let metrics = &self.shared.metrics;
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            for attempt in Attempt::ALL {
                let labels = [("outcome", attempt.as_str()), ("protocol", protocol.as_str())];
                let total = attempts(protocol, attempt);
                metrics.attempts.get_or_create(&labels).inner().store(total, Ordering::Relaxed);
            }
        }
        metrics.probes.inner().store(probes, Ordering::Relaxed);
        let table = [("table", "backend_stats")];
        metrics.table_entries.get_or_create(&table).set(backends_in_use as i64);
        metrics.table_capacity.get_or_create(&table).set(BackendStats::CAPACITY as i64);
    }

    fn trouble(&mut self, trouble: Option<String>) {
        trouble.iter().filter(|_| self.trouble.is_none()).for_each(|trouble| warn!("{trouble}"));
        self.trouble = trouble;
    }
}
