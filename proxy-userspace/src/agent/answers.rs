//! The agent's side of [`crate::control`].

use std::sync::Arc;

use tokio::sync::oneshot;

use super::{
    messages::{Mailbox, Message, Question},
    settings::Source,
    shared::Shared,
};
use crate::{
    control::{AgentReport, CheckReport, ClusterReport, Query},
    version::VERSION,
};

pub(super) async fn answer(shared: Arc<Shared>, datapath: Mailbox, query: Query) -> Vec<u8> {
    let (reply, answered) = oneshot::channel();
    let question: Question = match query {
        Query::Report => return serde_json::to_vec(&report(&shared)).unwrap_or_default(),
        // Until the lists are complete, the plan would deny Services that exist.
        Query::Directory => Box::new(|plan| {
            drop(reply.send(serde_json::to_vec(&plan.is_complete().then(|| plan.directory()))))
        }),
        Query::Accounts(subject) => Box::new(move |plan| {
            let accounts = plan.is_complete().then(|| plan.accounts(&subject)).flatten();
            drop(reply.send(serde_json::to_vec(&accounts)))
        }),
    };
    datapath.send(Message::Question(question));
    answered.await.ok().and_then(Result::ok).unwrap_or_default()
}

fn report(Shared { settings, status, pods, outliers, .. }: &Shared) -> AgentReport {
    let verdict = status.verdict();
    let api = if let Source::Api(api) = &settings.source { Some(api) } else { None };
    AgentReport {
        version: VERSION.into(),
        node: settings.node_name.clone(),
        kubeconfig: api.and_then(|api| std::path::absolute(api.kubeconfig.as_ref()?).ok()),
        servers: api.iter().flat_map(|api| &api.servers).map(ToString::to_string).collect(),
        serves_files: api.is_none(),
        health_address: settings.health_address,
        metrics_address: settings.metrics_address,
        cgroup_root: settings.cgroup_root.clone(),
        pin_dir: settings.pin_dir.clone(),
        checks: verdict
            .findings
            .iter()
            .map(|it| CheckReport {
                name: it.check.name().into(),
                ok: it.is_ok(),
                doubtful: it.is_in_doubt,
                reason: it.reason.clone(),
            })
            .collect(),
        modes: serde_json::to_value(&verdict.modes).unwrap_or_default(),
        warnings: verdict.warnings,
        pods: pods.load().to_vec(),
        outliers: outliers.load().to_vec(),
        cluster: status.view().map(|view| ClusterReport {
            digest: view.digest.number(),
            heard_seconds_ago: view.heard.elapsed().as_millis() as f64 / 1000.0,
        }),
    }
}
