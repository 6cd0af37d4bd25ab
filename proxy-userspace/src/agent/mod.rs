//! `socklb run`: starts the threads and ties them together.
//!
//! Each thread has a file called `*_task`, and the main one is the [`watchdog`].
//! docs/architecture.md has a picture of them.

mod answers;
mod cluster_task;
mod datapath_task;
mod departures;
mod exit;
mod failed_start;
mod files_task;
mod firewall_task;
mod flows_task;
mod health_task;
mod interfaces_task;
mod messages;
mod metrics;
mod network_task;
mod node_reporter;
mod node_view;
mod outliers_task;
mod pods_task;
mod reconciler;
#[cfg(test)]
mod reconciler_tests;
mod runtime;
mod settings;
mod shared;
mod shortages;
mod socket_lb;
mod sockets_task;
mod termination_log;
mod traffic_task;
mod verifier;
mod watchdog;

use std::{
    convert::Infallible,
    path::Path,
    process,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result};
use proxy_common::OutlierDetection;
use tokio::sync::oneshot;
use tracing::{info, warn};

use self::{
    answers::Answerer,
    datapath_task::{DatapathTask, Followers},
    messages::{Mailbox, Message, Recipients},
    runtime::{new_runtime, run_beating},
    shared::Shared,
};
pub use self::{
    exit::Exit,
    settings::{Settings, Source, TaintPolicy},
    socket_lb::SocketLb,
    termination_log::TerminationLog,
};
use crate::{
    cluster::{client::Exchange, events, facts::Change, files::Files, watch::FirstList},
    datapath::{Busy, Cleaning, Datapath, PinDir, canary},
    health::{
        metrics::Metrics,
        status::Status,
        tasks::{Pulse, Task},
    },
    host::{
        cgroup::CgroupRoot,
        listener::listen,
        network::{Network, Watcher},
    },
    pod_paths::Input,
    pollable,
    udp_rebind::Notifier,
};

/// A [`Source`] that has been tried.
enum Feed {
    Api(kube::Client),
    Files(Files),
}

/// Ends only by ending the process. The datapath stays as it is.
pub fn run(settings: Settings) -> Result<Infallible> {
    info!(version = env!("CARGO_PKG_VERSION"), node = settings.node_name, "starting");
    let status = Arc::new(Status::new(settings.health_timeout));
    let metrics = Arc::new(Metrics::new());
    let shared = Arc::new(Shared {
        settings,
        status,
        metrics,
        pods: Default::default(),
        pod_names: Default::default(),
        outliers: Default::default(),
    });
    let theirs = shared.clone();
    // Start-up runs under the watchdog too.
    let datapath_task = move |pulse: &Pulse| match start(&theirs, pulse) {
        Ok(task) => task.run(pulse),
        Err(error) => process::exit(failed_start::report(&theirs, &error, pulse) as i32),
    };
    shared.status.tasks.spawn(Task::Datapath, datapath_task).context("cannot start a thread")?;
    watchdog::run(&shared)
}

/// Waits for a cleanup, however long it drains.
fn lock_pins(directory: &Path, pulse: &Pulse) -> Result<PinDir> {
    let mut is_told = false;
    loop {
        if !Cleaning::is_under_way(directory) {
            match PinDir::lock(directory) {
                Err(error) if error.is::<Busy>() && Cleaning::is_under_way(directory) => {}
                locked => return locked,
            }
        }
        if !std::mem::replace(&mut is_told, true) {
            warn!(
                "`socklb cleanup` is removing this node's datapath; the agent starts once that has ended"
            );
        }
        pulse.beat();
        thread::sleep(Duration::from_millis(100));
    }
}

fn start(shared: &Arc<Shared>, pulse: &Pulse) -> Result<DatapathTask> {
    let Shared { settings, status, metrics, .. } = &**shared;
    // Report the likeliest root cause first: another agent, then a taken port, then the pin directory.
    let pins = match lock_pins(&settings.pin_dir, pulse) {
        Err(error) if error.is::<Busy>() => return Err(error),
        pins => pins,
    };
    let health_listener = listen(settings.health_address, "--healthz-bind-address")?;
    let metrics_listener = listen(settings.metrics_address, "--metrics-bind-address")?;
    let (health_runtime, cluster_runtime) = (new_runtime()?, new_runtime()?);
    let (mailbox, arrivals) = Mailbox::open();
    let theirs = mailbox.clone();
    let counted = metrics.clone();
    let observe = move |exchange: Exchange<'_>| {
        counted.api_request(&exchange);
        if let Some(address) = exchange.peer {
            theirs.send(Message::Cluster(Change::ApiServer(address)));
        }
    };
    let feed = match &settings.source {
        Source::Api(api) => Feed::Api(cluster_runtime.block_on(api.client(observe))?),
        Source::Files(path) => Feed::Files(Files::open(path, &settings.node_name)?),
    };
    let api = match &feed {
        Feed::Api(client) => Some((client.clone(), cluster_runtime.handle().clone())),
        Feed::Files(_) => None,
    };
    let (recorder, outbox) = events::queue();
    let (started, has_started) = oneshot::channel();
    let (theirs, events) = (shared.clone(), recorder.clone());
    let (pods, pods_inbox) = pollable::channel().context("cannot make an eventfd")?;
    if matches!(feed, Feed::Files(_)) {
        pods.send(Input::NoPods);
    }
    let recipients = Recipients { datapath: mailbox.clone(), pods: pods.clone() };
    // A cache that lags must not undo what a datapath already serves.
    let inherits =
        pins.as_ref().is_ok_and(|it| it.current().is_some()) || canary::a_datapath_serves();
    let first_list = if inherits { FirstList::Current } else { FirstList::Cached };
    status.tasks.spawn(Task::Cluster, move |pulse| match feed {
        Feed::Api(client) => run_beating(
            &cluster_runtime,
            pulse,
            cluster_task::run(&theirs, client, recipients, events, outbox, first_list, has_started),
        ),
        Feed::Files(files) => files_task::run(&theirs, files, &recipients.datapath, pulse),
    })?;
    let cgroup = CgroupRoot::open(settings.cgroup_root.as_deref())?;
    info!(cgroup = %cgroup.path().display(), pins = %settings.pin_dir.display(), "opening the datapath");
    let (watcher, network) = (Watcher::open()?, Network::read()?);
    let topology = settings.topology(&network, None);
    let datapath = status.tasks.loading(Task::Datapath, || {
        Datapath::open(pins?, cgroup, &network, topology, settings.flows)
    })?;

    let ((flow_keepers, keepers), theirs, events) =
        (mpsc::channel(), shared.clone(), recorder.clone());
    status
        .tasks
        .spawn(Task::Flows, move |pulse| flows_task::run(&theirs, &events, &keepers, pulse))?;
    let (rebinder, written) = Notifier::open();
    let theirs = shared.clone();
    status.tasks.spawn(Task::Sockets, move |pulse| sockets_task::run(&theirs, pulse, &written))?;
    let (outliers, outliers_inbox) = pollable::channel().context("cannot make an eventfd")?;
    let ((interfaces, changes), hooks) = (mpsc::channel(), datapath.tc_hooks().clone());
    let task = DatapathTask::new(
        shared.clone(),
        datapath,
        network.clone(),
        arrivals,
        recorder.clone(),
        Followers { rebinder, flow_keepers, interfaces, pods, outliers },
    );
    let theirs = mailbox.clone();
    status.tasks.spawn(Task::Interfaces, move |pulse| {
        interfaces_task::run(&hooks, &changes, &theirs, pulse)
    })?;
    if settings.socket_lb == SocketLb::Auto {
        let (theirs, datapath, events) = (shared.clone(), mailbox.clone(), recorder.clone());
        status.tasks.spawn(Task::Pods, move |pulse| {
            pods_task::run(&theirs, &pods_inbox, &datapath, &events, pulse)
        })?;
    }
    if settings.outlier_detection != OutlierDetection::Off {
        let (theirs, datapath, events) = (shared.clone(), mailbox.clone(), recorder.clone());
        status.tasks.spawn(Task::Outliers, move |pulse| {
            outliers_task::run(&theirs, &outliers_inbox, &datapath, &events, pulse)
        })?;
    }
    if settings.service_metrics != 0 {
        let (theirs, datapath) = (shared.clone(), mailbox.clone());
        status
            .tasks
            .spawn(Task::Traffic, move |pulse| traffic_task::run(&theirs, &datapath, pulse))?;
    }
    let theirs = mailbox.clone();
    status
        .tasks
        .spawn(Task::Network, move |pulse| network_task::run(watcher, network, &theirs, pulse))?;

    let (theirs, their_mailbox) = (status.clone(), mailbox.clone());
    thread::Builder::new()
        .name("firewall".into())
        .spawn(move || firewall_task::run(&theirs, &their_mailbox))?;

    let serving = {
        let _entered = health_runtime.enter();
        let answerer = Answerer { shared: shared.clone(), datapath: mailbox, api };
        health_task::serve(answerer, health_listener, metrics_listener, recorder)?
    };
    status.tasks.spawn(Task::Health, move |pulse| run_beating(&health_runtime, pulse, serving))?;
    let _ = started.send(());
    Ok(task)
}
