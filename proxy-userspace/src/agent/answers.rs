//! The agent's side of [`crate::control`].

use std::{sync::Arc, time::Duration};

use kube::Client;
use serde::Serialize;
use tokio::{
    runtime::Handle,
    sync::oneshot,
    task::spawn_blocking,
    time::{sleep, timeout},
};

use super::{
    messages::{Mailbox, Message},
    settings::Source,
    shared::Shared,
};
use crate::{
    cluster::{facts::Name, lookup},
    control::{AgentReport, CheckReport, ClusterReport, Comparison, Query},
    plan::Plan,
    version::VERSION,
};

/// Less than a command waits.
const API_PATIENCE: Duration = Duration::from_millis(2500);
/// Time enough for a watch to bring a change that was under way.
const CATCH_UP: Duration = Duration::from_millis(300);

#[derive(Clone)]
pub struct Answerer {
    pub shared: Arc<Shared>,
    pub datapath: Mailbox,
    /// With the runtime of the thread that keeps its connections.
    pub api: Option<(Client, Handle)>,
}

impl Answerer {
    pub async fn answer(self, query: Query) -> Vec<u8> {
        match query {
            Query::Report => json(&report(&self.shared)),
            Query::Pods => json(&**self.shared.pod_names.load()),
            Query::Directory => self.tell(Plan::directory, |directory| directory).await,
            Query::Accounts(subject) => {
                self.tell(move |plan| plan.accounts(&subject), |accounts| accounts).await
            }
            Query::Endpoints(scope) => {
                let take = move |plan: &Plan| (plan.slices_for(&scope), scope);
                self.tell(take, |(slices, scope)| scope.pick(&slices)).await
            }
            Query::Compare(name) => {
                let Some(name) = Name::parse(&name) else { return Vec::new() };
                let silence = || Some(Comparison::Unanswered("no answer within 2.5 s".into()));
                json(&timeout(API_PATIENCE, self.compare(name)).await.unwrap_or_else(|_| silence()))
            }
        }
    }

    /// `None` until the lists are complete, since the plan would deny Services that exist.
    async fn take<T: Send + 'static>(
        &self,
        take: impl FnOnce(&Plan) -> T + Send + 'static,
    ) -> Option<T> {
        let (reply, answered) = oneshot::channel();
        let question = |plan: &Plan| drop(reply.send(plan.is_complete().then(|| take(plan))));
        self.datapath.send(Message::Question(Box::new(question)));
        answered.await.ok().flatten()
    }

    /// `finish` and the serialising hold up neither the tables nor the probes.
    async fn tell<T: Send + 'static, A: Serialize>(
        &self,
        take: impl FnOnce(&Plan) -> T + Send + 'static,
        finish: impl FnOnce(T) -> A + Send + 'static,
    ) -> Vec<u8> {
        let taken = self.take(take).await;
        spawn_blocking(|| json(&taken.map(finish))).await.unwrap_or_default()
    }

    async fn compare(&self, name: Name) -> Option<Comparison> {
        let Some((client, runtime)) = &self.api else { return Some(Comparison::NoApi) };
        for pause in [Duration::ZERO, CATCH_UP] {
            sleep(pause).await;
            let (client, shared, asked) = (client.clone(), self.shared.clone(), name.clone());
            let look_up = async move {
                let found = lookup::service(&client, &shared.settings.node_name, &asked);
                // Nothing else would end it, should the server never answer.
                timeout(2 * API_PATIENCE, found).await.ok()
            };
            let current = match runtime.spawn(look_up).await.ok()?? {
                Ok(current) => current,
                Err(error) => return Some(Comparison::Unanswered(error.to_string())),
            };
            let asked = name.clone();
            if self.take(move |plan| plan.facts(&asked)).await? == current {
                return Some(Comparison::Same);
            }
        }
        Some(Comparison::Different)
    }
}

fn json(answer: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(answer).unwrap_or_default()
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
                unchecked: !it.is_checked,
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
