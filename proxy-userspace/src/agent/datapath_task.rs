//! The thread that owns the plan and the maps. It hands each change to the [`Reconciler`] at once,
//! runs the [`Verifier`] twice a second, and publishes what both report.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use proxy_common::{Family, Forwarding, Frontend};
use tracing::{debug, error, info, warn};

use super::{
    messages::{Arrival, Message},
    metrics::{Sync, SyncMetrics, VerifierMetrics},
    node_view::NodeView,
    reconciler::{Install, Kernel, Reconciler},
    shared::Shared,
    verifier::Verifier,
};
use crate::{
    cluster::{
        events::{Event, Recorder, Regarding, Severity},
        facts::Change,
    },
    datapath::{Backlog, Datapath, FlowKeeper, WriteError},
    health::{
        tasks::{Pulse, Task, Tasks},
        wanted_ports::Wanted,
    },
    host::network::Network,
    outliers,
    plan::{Plan, Problem, Size},
    pod_paths::{self, Input, PodInterfaces},
    pollable,
    udp_rebind::Notifier,
};

const CHECK_INTERVAL: Duration = Duration::from_millis(500);
/// Keeps a flood of changes from putting off the checks.
const MAX_BATCH: usize = 4096;
/// After a node has left direct server return, the others wrap new flows for it until they hear of that.
const UNWRAPPING_GRACE: Duration = Duration::from_secs(60);

pub struct DatapathTask {
    shared: Arc<Shared>,
    arrivals: Receiver<Arrival>,
    events: Recorder,
    datapath: Datapath,
    reconciler: Reconciler,
    verifier: Verifier,
    node: NodeView,
    metrics: SyncMetrics,
    rebinder: Notifier,
    flow_keepers: Sender<FlowKeeper>,
    interfaces: Sender<()>,
    pods: pod_paths::Outbox,
    outliers: pollable::Sender<outliers::Input>,
    /// As last sent to `pods`.
    pod_interfaces: Option<PodInterfaces>,
    unwraps_until: Option<Instant>,
}

/// The threads that act on what this one has done.
pub struct Followers {
    pub rebinder: Notifier,
    pub flow_keepers: Sender<FlowKeeper>,
    pub interfaces: Sender<()>,
    pub pods: pod_paths::Outbox,
    pub outliers: pollable::Sender<outliers::Input>,
}

impl DatapathTask {
    pub fn new(
        shared: Arc<Shared>,
        datapath: Datapath,
        network: Network,
        arrivals: Receiver<Arrival>,
        events: Recorder,
        Followers { rebinder, flow_keepers, interfaces, pods, outliers }: Followers,
    ) -> Self {
        let Shared { settings, metrics, .. } = &*shared;
        let limit =
            settings.limit.least(datapath.memory_limit().map_or(Size::LIMIT, Size::for_memory));
        if limit != settings.limit {
            info!(
                frontends = limit.frontends,
                backends = limit.backends,
                "the container's memory limit lowers the tables' limits"
            );
        }
        let forwarding = settings.network.modes.forwarding;
        let mut plan = Plan::new(limit)
            .allowing_external_ips(settings.external_ip_ranges.clone())
            .with_forwarding(forwarding);
        let peers = datapath.topology().peers.as_deref().cloned().unwrap_or_default();
        let had_peers = !peers.by_address.is_empty();
        let unwraps_until = (had_peers && forwarding != Forwarding::Dsr).then(|| {
            plan.set_unwraps(true);
            Instant::now() + UNWRAPPING_GRACE
        });
        let mut task = Self {
            reconciler: Reconciler::new(plan),
            verifier: Verifier::new(VerifierMetrics::new(metrics.clone()), events.clone()),
            node: NodeView::new(network, &settings.source, peers),
            metrics: SyncMetrics::new(metrics.clone(), limit),
            shared,
            arrivals,
            events,
            datapath,
            rebinder,
            flow_keepers,
            interfaces,
            pods,
            outliers,
            pod_interfaces: None,
            unwraps_until,
        };
        task.update_topology(Instant::now());
        // The first probe must already see an inherited datapath.
        task.verifier.check_tc_hooks(&task.datapath);
        task.check();
        task.publish_health_ports();
        task.publish_status();
        task
    }

    pub fn run(mut self, pulse: &Pulse) -> ! {
        let mut next_check = Instant::now() + CHECK_INTERVAL;
        loop {
            pulse.beat();
            let patience = next_check.saturating_duration_since(Instant::now());
            match self.arrivals.recv_timeout(patience) {
                Ok(first) => self.take_in(first),
                Err(RecvTimeoutError::Timeout) => {}
                // The cluster thread died. The checks go on until the watchdog acts.
                Err(RecvTimeoutError::Disconnected) => thread::sleep(patience),
            }
            if Instant::now() >= next_check {
                self.check();
                self.sync(Instant::now(), Instant::now());
                next_check = Instant::now() + CHECK_INTERVAL;
            }
            self.publish_status();
        }
    }

    /// Applies `first` and whatever waits behind it as one batch.
    fn take_in(&mut self, first: Arrival) {
        let (oldest, began) = (first.at, Instant::now());
        // What `--socket-lb=auto` goes by.
        let mesh = |plan: &Plan| (plan.is_complete(), plan.mesh().cloned());
        let mesh_before = mesh(self.reconciler.plan());
        let (mut node_changed, mut pods_started, mut questions) = (false, false, Vec::new());
        for arrival in [first].into_iter().chain(self.arrivals.try_iter().take(MAX_BATCH)) {
            match arrival.message {
                Message::Cluster(change) => {
                    self.metrics.arrived(&change);
                    self.reconciler.apply(change);
                }
                Message::NodeAddresses(addresses) => {
                    node_changed |= self.node.set_addresses(addresses);
                }
                Message::ServiceRanges(ranges) => {
                    node_changed |= self.node.set_service_ranges(ranges)
                }
                Message::Peers(peers) => node_changed |= self.node.set_peers(peers),
                Message::Network(listed) => node_changed |= self.node.set_network(listed),
                Message::StartedPods(pods) => {
                    self.datapath.tc_hooks().set_started_pods(pods);
                    pods_started = true;
                }
                Message::Hooked(report) => self.verifier.take_tc_report(*report, &self.datapath),
                Message::Interest(interest) => self.reconciler.watch_pools(interest),
                Message::Outliers(outliers) => self.reconciler.set_outliers(outliers),
                Message::Question(question) => questions.push(question),
            }
        }
        node_changed |= mesh_before != mesh(self.reconciler.plan());
        if node_changed {
            self.update_topology(oldest);
            self.send_pod_interfaces();
        }
        self.sync(oldest, began);
        if node_changed {
            self.publish_health_ports();
        }
        if node_changed || (pods_started && self.verifier.has_unhooked_pods()) {
            // If that thread is gone, health says so.
            let _ = self.interfaces.send(());
        }
        questions.into_iter().for_each(|question| question(self.reconciler.plan()));
    }

    fn update_topology(&mut self, since: Instant) {
        self.reconciler.apply(Change::Assigned(self.node.assigned().collect()));
        self.reconciler.topology_changed(since);
        let (settings, plan) = (&self.shared.settings, self.reconciler.plan());
        self.datapath.set_topology(self.node.topology(settings, plan));
        self.node.set_socket_lb(settings.socket_lb.mode(plan, self.datapath.topology()));
    }

    fn check(&mut self) {
        self.datapath.forward_log();
        self.datapath.renew_ejections();
        if self.unwraps_until.take_if(|until| *until < Instant::now()).is_some() {
            self.reconciler.stop_unwrapping();
        }
        if self.node.expire_peers() {
            self.update_topology(Instant::now());
        }
        let plan = self.reconciler.plan();
        if self.verifier.check_all(&mut self.datapath, plan).cgroup_hooks {
            self.rebinder.sockets_were_missed();
        }
        self.node.check_pods(self.datapath.topology(), plan);
        self.metrics.sample(&self.datapath, plan);
        self.hand_over_flows();
        self.hand_over_pods();
        self.hand_over_stats();
        self.send_pod_interfaces();
    }

    fn hand_over_stats(&mut self) {
        match self.datapath.take_stats_table() {
            Ok(None) => {}
            Ok(Some(table)) => self.outliers.send(outliers::Input::Table(table.into())),
            Err(error) => {
                let warning = format!("dead backends are not ejected: {error:#}");
                self.shared.status.post_outlier_warnings(vec![warning]);
            }
        }
    }

    fn hand_over_pods(&mut self) {
        match self.datapath.take_pod_table() {
            Ok(table) => table.into_iter().for_each(|it| self.pods.send(Input::Table(it.into()))),
            Err(error) => self
                .shared
                .status
                .post_pod_trouble(Some(format!("pods may take the wrong path: {error:#}"))),
        }
    }

    fn send_pod_interfaces(&mut self) {
        let (topology, refused) = (self.datapath.topology(), self.verifier.refused_interfaces());
        let (network, are_listed) = (self.node.network(), self.reconciler.plan().is_complete());
        let interfaces = pod_paths::pod_interfaces(network, topology, refused, are_listed);
        if self.pod_interfaces.as_ref() != Some(&interfaces) {
            self.pod_interfaces = Some(interfaces.clone());
            self.pods.send(Input::Interfaces(interfaces));
        }
    }

    fn hand_over_flows(&mut self) {
        match self.datapath.take_flow_keeper() {
            // If that thread is gone, health says so.
            Ok(keeper) => {
                keeper.into_iter().for_each(|keeper| drop(self.flow_keepers.send(keeper)))
            }
            Err(error) => self
                .shared
                .status
                .post_flow_trouble(Some(format!("the flow table cannot grow: {error:#}"))),
        }
    }

    /// Runs the reconciler, and tells everyone what it did.
    fn sync(&mut self, arrived: Instant, began: Instant) {
        let needs_install = self.verifier.needs_install() || self.datapath.holds_converted_flows();
        let mut kernel = Supervised(&mut self.datapath, &self.shared.status.tasks);
        let progress = self.reconciler.sync(&mut kernel, arrived, needs_install);
        progress.new_problems.into_iter().for_each(|problem| self.report_problem(problem));
        self.metrics.triggered(progress.triggers);
        if !progress.pools.is_empty() {
            self.outliers.send(outliers::Input::Pools(progress.pools));
        }
        self.rebinder.changed(progress.udp_frontends);
        if progress.wrote_node {
            self.publish_health_ports();
            self.rebinder.send_addresses(&self.datapath);
        }
        if let Some((frontends, done)) = progress.generation {
            self.metrics.synced(Sync::Partial, done - began);
            debug!(frontends, "wrote a generation");
        }
        if let Some(install) = progress.install {
            self.report_install(install, began.elapsed());
        }
        if progress.is_caught_up {
            self.metrics.caught_up();
            self.rebinder.send_changes(self.reconciler.plan(), &self.datapath);
        }
    }

    fn report_install(&mut self, install: Install, took: Duration) {
        self.metrics.installed(matches!(install, Install::Done(_)));
        let write_error = match install {
            Install::Done(write_error) => write_error,
            Install::Failed { cause, retry_in } => {
                let retry_ms = retry_in.as_millis() as u64;
                return error!(retry_ms, "cannot install a new datapath: {cause}");
            }
        };
        let (used, took_ms) = (self.reconciler.plan().used(), took.as_millis() as u64);
        info!(
            frontends = used.frontends,
            backends = used.backends,
            took_ms,
            "installed a datapath"
        );
        self.metrics.synced(Sync::Full, took);
        self.rebinder.sockets_were_missed();
        self.verifier.check_install(&mut self.datapath, write_error);
        self.hand_over_flows();
        self.hand_over_pods();
        self.hand_over_stats();
        // Whoever sees the node ready must not find the last tables' sizes in the metrics.
        self.metrics.sample(&self.datapath, self.reconciler.plan());
        self.publish_health_ports();
    }

    fn report_problem(&self, Problem { trouble, kind, name, uid, message }: Problem) {
        warn!(reason = trouble.as_str(), "{} {name}: {message}", kind.as_str());
        let regarding = Regarding::Object { kind, name, uid };
        self.events.record(Event::new(regarding, Severity::Warning, trouble.as_str(), message));
    }

    fn publish_health_ports(&self) {
        let unrestricted = &self.datapath.topology().unrestricted;
        let mut addresses = self.datapath.node_port_addresses();
        addresses.retain(|&address| !unrestricted.contains(&Family::of(address)));
        addresses.extend(unrestricted.iter().map(|family| match family {
            Family::V4 => IpAddr::from(Ipv4Addr::UNSPECIFIED),
            Family::V6 => Ipv6Addr::UNSPECIFIED.into(),
        }));
        let mut ports = self.datapath.health_ports();
        self.reconciler.plan().discount_dead_endpoints(&mut ports);
        self.shared.status.service_ports.post(Wanted { ports, addresses });
    }

    fn publish_status(&self) {
        let waiting = self.reconciler.waiting(self.datapath.is_synced());
        let mut status =
            self.verifier.status(&self.datapath, waiting, self.reconciler.install_error());
        status
            .warnings
            .extend(self.node.warnings().chain(self.reconciler.plan().problem_summary()));
        status.modes.socket_lb = self.node.socket_lb().cloned();
        status.modes.show(self.shared.settings.network.modes);
        self.shared.status.post_datapath(status);
    }
}

/// The datapath, with the watchdog told of each install, during which this thread cannot beat.
struct Supervised<'a>(&'a mut Datapath, &'a Tasks);

impl Kernel for Supervised<'_> {
    fn is_synced(&self) -> bool {
        self.0.is_synced()
    }

    fn frontends(&self) -> Vec<(Frontend, u64)> {
        self.0.frontends()
    }

    fn write(&mut self, plan: &Plan, backlog: &mut Backlog) -> Result<(), WriteError> {
        self.0.write(plan, backlog)
    }

    fn install(&mut self, plan: &Plan) -> Result<()> {
        self.1.loading(Task::Datapath, || self.0.install(plan))
    }
}
