//! Says everywhere it can why the agent could not start.

use std::time::Duration;

use anyhow::Context as _;
use tokio::time::timeout;
use tracing::{error, warn};

use super::{
    exit::Exit, node_reporter::NodeReporter, runtime::new_runtime, settings::Source, shared::Shared,
};
use crate::{
    cluster::{events, node::NodeApi},
    datapath::Busy,
    health::{tasks::Pulse, verdict::Standing},
    host::listener::CannotListen,
};

/// An unreachable API server must not hold up the exit.
const DEADLINE: Duration = Duration::from_secs(3);

pub(super) fn report(shared: &Shared, cause: &anyhow::Error, pulse: &Pulse) -> Exit {
    let message = format!("socklb cannot start: {cause:#}");
    error!("{message}");
    if cause.is::<Busy>() || shared.settings.proxy_ports().socklb_runs() {
        error!("another socklb agent serves this node, which is left as it is");
        return Exit::AnotherAgentRuns;
    }
    shared.settings.termination_log.write(&message);
    let reason = if cause.is::<CannotListen>() { "CannotListen" } else { "StartFailed" };
    tell_node(shared, &Standing::Failing { reason, message }, pulse);
    Exit::Failed
}

/// With a connection of its own, so that it needs no other thread.
pub(super) fn tell_node(
    Shared { settings, metrics, .. }: &Shared,
    standing: &Standing,
    pulse: &Pulse,
) {
    let Source::Api(access) = &settings.source else { return };
    let tell = async {
        let metrics = metrics.clone();
        let client = access.client(move |exchange| metrics.api_request(&exchange)).await?;
        let (recorder, outbox) = events::queue();
        let api = NodeApi { client: client.clone(), name: settings.node_name.clone() };
        let reported = NodeReporter::new(api, recorder, settings).report(standing).await;
        outbox.deliver(client, &settings.node_name).await;
        Ok(reported.map(drop)?)
    };
    let told = new_runtime().and_then(|runtime| {
        runtime.block_on(async {
            tokio::select! {
                told = timeout(DEADLINE, tell) => told.context("the API server does not answer")?,
                never = pulse.keep_beating() => match never {},
            }
        })
    });
    if let Err(cause) = told {
        warn!("cannot put the failure on the Node: {cause:#}");
    }
}
