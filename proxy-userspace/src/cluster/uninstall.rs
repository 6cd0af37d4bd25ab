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
use tokio::{sync::Mutex, time::sleep};

use super::{
    daemonset::{DaemonSet, Labels, is_agent},
    node::NodeApi,
};

const POLL: Duration = Duration::from_secs(1);

pub struct Uninstaller {
    client: Client,
    pods: Request,
    template: Value,
    /// The agents' DaemonSets, and when they were listed. `None` if that is not allowed.
    daemonsets: Option<Mutex<(Vec<DaemonSet>, Instant)>>,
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

#[derive(Debug, thiserror::Error)]
#[error("the DaemonSet {0} is meant to serve it; first delete that, or narrow its nodeSelector")]
pub struct Wanted(String);

async fn list_daemonsets(client: &Client) -> Result<Vec<DaemonSet>> {
    let request = Request::new("/apis/apps/v1/daemonsets").list(&ListParams::default())?;
    let list: Value = client.request(request).await.context("cannot list the DaemonSets")?;
    let items = list["items"].as_array().into_iter().flatten();
    Ok(items.filter_map(|it| DaemonSet::read(it).transpose()).collect::<Result<_, _>>()?)
}

impl Uninstaller {
    /// `template` names a PodTemplate in the client's namespace.
    pub async fn new(
        client: Client,
        template: &str,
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
        let daemonsets = match list_daemonsets(&client).await {
            Err(error) if matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 403) => {
                None
            }
            listed => Some(Mutex::new((listed?, Instant::now()))),
        };
        Ok(Self { client, pods, template, daemonsets, taint_key, patience })
    }

    /// False with the account of the first release's chart.
    pub fn sees_daemonsets(&self) -> bool {
        self.daemonsets.is_some()
    }

    /// Fails with [`Wanted`] if a DaemonSet is meant to have an agent there, even if none runs now.
    async fn ensure_unwanted(&self, node: &str) -> Result<()> {
        let Some(daemonsets) = &self.daemonsets else { return Ok(()) };
        let request = Request::new("/api/v1/nodes").get_metadata(node, &GetParams::default())?;
        let found: Value = self.client.request(request).await.context("cannot read the Node")?;
        let labels = Labels::deserialize(&found["metadata"]["labels"]).unwrap_or_default();
        let mut known = daemonsets.lock().await;
        if known.1.elapsed() >= POLL {
            *known = (list_daemonsets(&self.client).await?, Instant::now());
        }
        let wanting = known.0.iter().find(|it| it.selects(node, &labels));
        wanting.map_or(Ok(()), |it| Err(Wanted(it.name.clone()).into()))
    }

    /// Waits until the node has no agent's pod.
    async fn await_release(&self, node: &str) -> Result<()> {
        let (began, params) =
            (Instant::now(), ListParams::default().fields(&format!("spec.nodeName={node}")));
        loop {
            let listed = self.client.request::<Value>(self.pods.list(&params)?).await;
            let listed = listed.context("cannot list its pods")?;
            self.ensure_unwanted(node).await?;
            if !listed["items"].as_array().into_iter().flatten().any(|it| is_agent(&it["spec"])) {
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
        self.ensure_unwanted(name).await?;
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
        if self.sees_daemonsets() {
            self.await_release(node).await?;
        }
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
