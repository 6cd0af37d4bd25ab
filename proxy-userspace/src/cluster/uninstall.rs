//! Runs `socklb cleanup` on nodes, through a pod on each.

use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail, ensure};
use kube::{
    Client,
    api::{DeleteParams, GetParams, ListParams, PostParams},
    core::Request,
};
use serde::Deserialize as _;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{
    daemonset::{DaemonSet, Labels},
    node::NodeApi,
};

const POLL: Duration = Duration::from_secs(1);

pub struct Uninstaller {
    client: Client,
    pods: Request,
    template: Value,
    /// The name of the agents' DaemonSet, in the client's namespace.
    daemonset: String,
    taint_key: String,
    patience: Duration,
}

pub enum Outcome {
    Cleaned,
    /// Its pod did not run, but no agent ever marked it either.
    Unmarked(anyhow::Error),
}

#[derive(Debug, thiserror::Error)]
#[error("its pod did not run: {0}")]
struct NeverRan(String);

impl Uninstaller {
    /// `template` names a PodTemplate in the client's namespace.
    pub async fn new(
        client: Client,
        template: &str,
        daemonset: String,
        taint_key: String,
        patience: Duration,
    ) -> Result<Self> {
        let namespace = format!("/api/v1/namespaces/{}", client.default_namespace());
        let request = Request::new(format!("{namespace}/podtemplates"))
            .get(template, &GetParams::default())?;
        let mut found: Value = client.request(request).await.with_context(|| {
            format!("cannot read the PodTemplate {template}; this command is for the chart's cleanup Job")
        })?;
        let (pods, template) =
            (Request::new(format!("{namespace}/pods")), found["template"].take());
        Ok(Self { client, pods, template, daemonset, taint_key, patience })
    }

    async fn daemonset(&self) -> Result<Option<DaemonSet>> {
        let path =
            format!("/apis/apps/v1/namespaces/{}/daemonsets", self.client.default_namespace());
        let request = Request::new(path).get(&self.daemonset, &GetParams::default())?;
        match self.client.request::<Value>(request).await {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            found => Ok(DaemonSet::read(&found.with_context(|| {
                format!(
                    "cannot read the DaemonSet {}; use the cleanup Job of this release's chart",
                    self.daemonset
                )
            })?)?),
        }
    }

    pub async fn is_removed(&self) -> Result<bool> {
        Ok(self.daemonset().await?.is_none())
    }

    /// Fails if the DaemonSet is meant to have an agent there, even if none runs at this moment.
    async fn ensure_unwanted(&self, node: &str) -> Result<()> {
        let Some(agents) = self.daemonset().await? else { return Ok(()) };
        let request = Request::new("/api/v1/nodes").get_metadata(node, &GetParams::default())?;
        let found: Value = self.client.request(request).await.context("cannot read the Node")?;
        let labels = Labels::deserialize(&found["metadata"]["labels"]).unwrap_or_default();
        ensure!(
            !agents.selects(node, &labels),
            "the DaemonSet {} is meant to serve it; first delete that, or narrow its nodeSelector",
            self.daemonset
        );
        Ok(())
    }

    /// Waits until the node is not wanted and has no agent's pod.
    async fn await_release(&self, node: &str) -> Result<()> {
        let (began, params) =
            (Instant::now(), ListParams::default().fields(&format!("spec.nodeName={node}")));
        let is_agent = |pod: &Value| {
            let owner = &pod["metadata"]["ownerReferences"][0];
            owner["kind"] == "DaemonSet" && owner["name"] == *self.daemonset
        };
        loop {
            let listed = self.client.request::<Value>(self.pods.list_metadata(&params)?).await;
            let listed = listed.context("cannot list its pods")?;
            self.ensure_unwanted(node).await?;
            if !listed["items"].as_array().into_iter().flatten().any(is_agent) {
                return Ok(());
            }
            ensure!(began.elapsed() < self.patience, "its agent's pod has not gone");
            sleep(POLL).await;
        }
    }

    /// Those that the template's `nodeSelector` matches.
    pub async fn nodes(&self) -> Result<Vec<String>> {
        let labels = self.template["spec"]["nodeSelector"].as_object().into_iter().flatten();
        let labels =
            labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap_or_default()));
        let params = ListParams::default().labels(&Vec::from_iter(labels).join(","));
        let request = Request::new("/api/v1/nodes").list_metadata(&params)?;
        let list: Value = self.client.request(request).await.context("cannot list the nodes")?;
        let nodes = list["items"].as_array().into_iter().flatten();
        Ok(nodes.filter_map(|it| Some(it["metadata"]["name"].as_str()?.to_owned())).collect())
    }

    /// A node that could not be cleaned keeps its condition, as a sign that hooks are left there.
    pub async fn clean(&self, name: &str) -> Result<Outcome> {
        let api = NodeApi { client: self.client.clone(), name: name.into() };
        let node = api.get().await.context("cannot read the Node")?;
        let ran = if node.is_unreachable() {
            Err(NeverRan("the node is unreachable".into()).into())
        } else {
            self.run_pod(name).await
        };
        let is_marked = node.condition.is_some() || node.has_taint(&self.taint_key);
        match ran {
            Ok(()) => api.unmark(&self.taint_key).await.context("cannot update the Node")?,
            Err(cause) if cause.is::<NeverRan>() && !is_marked => {
                return Ok(Outcome::Unmarked(cause));
            }
            Err(cause) => return Err(cause),
        }
        Ok(Outcome::Cleaned)
    }

    async fn run_pod(&self, node: &str) -> Result<()> {
        self.await_release(node).await?;
        let mut pod = self.template.clone();
        pod["metadata"]["generateName"] = json!("socklb-cleanup-node-");
        pod["spec"]["nodeName"] = json!(node);
        let request = self.pods.create(&PostParams::default(), pod.to_string().into())?;
        let pod: Value = self.client.request(request).await.context("cannot make its pod")?;
        let name = pod["metadata"]["name"].as_str().unwrap_or_default();
        let ended = self.await_pod(name, node).await;
        let deleted =
            self.client.request_text(self.pods.delete(name, &DeleteParams::default())?).await;
        ended.and(deleted.map(drop).with_context(|| format!("cannot delete the pod {name}")))
    }

    async fn await_pod(&self, name: &str, node: &str) -> Result<()> {
        let (began, mut status) = (Instant::now(), Value::Null);
        while began.elapsed() < self.patience && status["phase"] != "Failed" {
            sleep(POLL).await;
            // One failed request is no reason to give up on the node.
            if let Ok(mut pod) =
                self.client.request::<Value>(self.pods.get(name, &GetParams::default())?).await
            {
                status = pod["status"].take();
            }
            if status["phase"] == "Succeeded" {
                return Ok(());
            }
            // Its image may take long to pull, and the node may be wanted again meanwhile.
            if status["phase"] == "Pending" {
                self.ensure_unwanted(node).await?;
            }
        }
        let state = &status["containerStatuses"][0]["state"];
        if let Some(started) = state.get("terminated").or(state.get("running")) {
            bail!(
                "its pod failed: {}",
                started["message"].as_str().unwrap_or("it did not finish").trim()
            );
        }
        let said = state["waiting"]["message"].as_str().or(status["message"].as_str());
        Err(NeverRan(said.unwrap_or("no kubelet took it").into()).into())
    }
}
