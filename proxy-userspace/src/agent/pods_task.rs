//! The thread that gives each pod its path, under `--socket-lb=auto`.

use std::{cell::RefCell, collections::BTreeSet, convert::Infallible, thread, time::Duration};

use anyhow::{Context as _, Result};
use proxy_common::Path;
use tracing::{info, warn};

use super::{
    messages::{Mailbox, Message},
    metrics::{Repair, VerifierMetrics},
    shared::Shared,
    verifier::raise,
};
use crate::{
    cluster::{
        events::{Event, Recorder, Regarding, Severity},
        facts::{Kind, Name},
        pods::Pod,
    },
    health::{observations::Mode, tasks::Pulse},
    host::{cgroup::CgroupRoot, netlink::Netlink, network::NetnsId},
    plan::Trouble,
    pod_paths::{Cgroups, Inbox, Observer, PodNames, PodReport, Sight, Tracker},
};

const RETRY: Duration = Duration::from_secs(1);

pub fn run(
    shared: &Shared,
    inbox: &Inbox,
    datapath: &Mailbox,
    events: &Recorder,
    pulse: &Pulse,
) -> Infallible {
    let sight = Sight::probe();
    let reporter = Reporter {
        shared,
        datapath,
        events,
        pulse,
        sight: sight.to_string(),
        is_blind: sight.blindness.is_some(),
        trouble: RefCell::default(),
    };
    let (cgroups, netlink) = loop {
        match open(shared) {
            Ok(opened) => break opened,
            Err(error) => {
                reporter.trouble(Some(format!("pods may take the wrong path: {error:#}")))
            }
        }
        pulse.beat();
        thread::sleep(RETRY);
    };
    if reporter.is_blind {
        warn!("{sight}")
    } else {
        info!("{sight}")
    }
    reporter.pods_are_withheld(false);
    Tracker::new(sight, cgroups, netlink, reporter).run(inbox)
}

fn open(shared: &Shared) -> Result<(Cgroups, Netlink)> {
    let root = CgroupRoot::open(shared.settings.cgroup_root.as_deref())?;
    let cgroups = Cgroups::new(&root).context("cannot find the agent's own cgroup")?;
    Ok((cgroups, Netlink::open(0).context("cannot open a netlink socket")?))
}

struct Reporter<'a> {
    shared: &'a Shared,
    datapath: &'a Mailbox,
    events: &'a Recorder,
    pulse: &'a Pulse,
    sight: String,
    is_blind: bool,
    trouble: RefCell<Option<String>>,
}

impl Observer for Reporter<'_> {
    fn progress(&self) {
        self.pulse.beat();
    }

    fn pods(&self, pods: Vec<PodReport>) {
        for path in Path::ALL.map(Some).into_iter().chain([None]) {
            let count = pods.iter().filter(|pod| pod.path() == path).count();
            let label = [("path", path.map_or("undecided", Path::as_str))];
            self.shared.metrics.pods.get_or_create(&label).set(count as i64);
        }
        self.shared.pods.store(pods.into());
    }

    fn names(&self, names: PodNames) {
        self.shared.pod_names.store(names.into());
    }

    fn started(&self, pods: BTreeSet<NetnsId>) {
        self.datapath.send(Message::StartedPods(pods));
    }

    fn pods_are_withheld(&self, are_withheld: bool) {
        let (value, reason) = match (self.is_blind, are_withheld) {
            (true, _) => ("none", self.sight.clone()),
            (false, true) => ("evidence", format!("{}; it has no Pods' annotations", self.sight)),
            (false, false) => ("full", self.sight.clone()),
        };
        self.shared.status.post_pod_paths(Mode { value, reason, is_degraded: self.is_blind });
    }

    fn complaint(&self, name: &Name, pod: &Pod, message: String) {
        let reason = Trouble::InvalidAnnotation.as_str();
        warn!(reason, "Pod {name}: {message}");
        let regarding =
            Regarding::Object { kind: Kind::Pod, name: name.clone(), uid: (*pod.uid).into() };
        self.events.record(Event::new(regarding, Severity::Warning, reason, message));
    }

    fn repaired(&self) {
        VerifierMetrics::new(self.shared.metrics.clone()).repaired(Repair::Tables);
        raise(self.events, "DatapathRepaired", "wrote the pods map again: it was altered".into());
    }

    fn trouble(&self, trouble: Option<String>) {
        if self.trouble.replace(trouble.clone()) != trouble {
            trouble.iter().for_each(|trouble| warn!("{trouble}"));
            self.shared.status.post_pod_trouble(trouble);
        }
    }
}
