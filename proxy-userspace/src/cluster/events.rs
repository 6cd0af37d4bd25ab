//! Kubernetes Events.

use std::time::{Duration, SystemTime};

use k8s_openapi::api::core::v1;
use kube::{Client, Resource as _, api::PostParams, core::Request};
use serde_json::json;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};
use tracing::warn;

use super::{
    backoff::Backoff,
    facts::{Kind, Name},
};

/// For each of the two queues. Later Events are dropped; all are in the log.
const QUEUE: usize = 256;
/// Spares the API server when one cause troubles every node.
const PAUSE: Duration = Duration::from_millis(200);
const DEADLINE: Duration = Duration::from_secs(10);
const MAX_MESSAGE_BYTES: usize = 1024;

#[derive(Clone, Debug)]
pub enum Regarding {
    ThisNode,
    Object { kind: Kind, name: Name, uid: Box<str> },
}

#[derive(Clone, Copy, Debug)]
pub enum Severity {
    Normal,
    Warning,
}

#[derive(Clone, Debug)]
pub struct Event {
    pub regarding: Regarding,
    pub severity: Severity,
    pub reason: &'static str,
    pub message: String,
    pub time: SystemTime,
    /// Of the Events about one object that have the same, from whichever nodes, only the first is kept.
    pub series: Option<u64>,
}

impl Event {
    pub fn new(
        regarding: Regarding,
        severity: Severity,
        reason: &'static str,
        message: String,
    ) -> Self {
        Self { regarding, severity, reason, message, time: SystemTime::now(), series: None }
    }
}

/// Queues Events without ever blocking. The Node's have their own queue, which goes first, so that
/// many bad Services cannot crowd them out.
#[derive(Clone)]
pub struct Recorder {
    node: mpsc::Sender<Event>,
    objects: mpsc::Sender<Event>,
}

pub struct Outbox {
    node: mpsc::Receiver<Event>,
    objects: mpsc::Receiver<Event>,
}

pub fn queue() -> (Recorder, Outbox) {
    let (node, objects) = (mpsc::channel(QUEUE), mpsc::channel(QUEUE));
    (Recorder { node: node.0, objects: objects.0 }, Outbox { node: node.1, objects: objects.1 })
}

impl Recorder {
    pub fn record(&self, event: Event) {
        let queue =
            if matches!(event.regarding, Regarding::ThisNode) { &self.node } else { &self.objects };
        let _ = queue.try_send(event);
    }
}

impl Outbox {
    async fn next(&mut self) -> Option<Event> {
        tokio::select! {
            biased;
            Some(event) = self.node.recv() => Some(event),
            Some(event) = self.objects.recv() => Some(event),
            else => None,
        }
    }

    /// Posts Events until every [`Recorder`] is gone and the queue is empty.
    pub async fn deliver(mut self, client: Client, node_name: &str) {
        let mut warned = false;
        while let Some(event) = self.next().await {
            let mut backoff = Backoff::default();
            loop {
                match timeout(DEADLINE, post(&client, node_name, &event)).await {
                    Ok(Ok(())) => break,
                    // Asking again would get the same answer.
                    Ok(Err(kube::Error::Api(status)))
                        if status.code < 500 && status.code != 429 =>
                    {
                        if status.code != 409 && !std::mem::replace(&mut warned, true) {
                            warn!(
                                cause = status.message,
                                "cannot post Events; grant `create` on events to see them in the cluster"
                            );
                        }
                        break;
                    }
                    _ => sleep(backoff.next_delay()).await,
                }
            }
            sleep(PAUSE).await;
        }
    }
}

async fn post(client: &Client, node_name: &str, event: &Event) -> kube::Result<()> {
    let (namespace, name, object) = match &event.regarding {
        // The name stands in for the UID, as in the kubelet's Events.
        Regarding::ThisNode => (
            "default",
            node_name,
            json!({"apiVersion": "v1", "kind": "Node", "name": node_name, "uid": node_name}),
        ),
        Regarding::Object { kind, name, uid } => {
            let version = if *kind == Kind::EndpointSlice { "discovery.k8s.io/v1" } else { "v1" };
            let (namespace, name) = (name.namespace(), name.name());
            let object = json!({"apiVersion": version, "kind": kind.as_str(), "namespace": namespace, "name": name, "uid": uid});
            (namespace, name, object)
        }
    };
    // The same name on every try, so that a retry cannot post twice.
    let nanos = event.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos();
    let suffix = event.series.map_or(nanos, u128::from);
    let stem = name[..name.floor_char_boundary(200)].trim_end_matches(['.', '-']);
    let time = humantime::format_rfc3339_seconds(event.time).to_string();
    let body = json!({
        "metadata": {"name": format!("{stem}.{suffix:x}")},
        "involvedObject": object,
        "type": match event.severity { Severity::Normal => "Normal", Severity::Warning => "Warning" },
        "reason": event.reason,
        "message": event.message[..event.message.floor_char_boundary(MAX_MESSAGE_BYTES)],
        "source": {"component": "socklb", "host": node_name},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    });
    let request = Request::new(v1::Event::url_path(&(), Some(namespace)))
        .create(&PostParams::default(), body.to_string().into_bytes())
        .map_err(kube::Error::BuildRequest)?;
    client.request_text(request).await.map(drop)
}
