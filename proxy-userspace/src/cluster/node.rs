//! This node's Node object: what we read from it, and our condition and taint on it.

use std::{net::IpAddr, time::SystemTime};

use ipnet::IpNet;
use k8s_openapi::api::core::v1;
use kube::{
    Client, Resource as _,
    api::{GetParams, Patch, PatchParams},
    core::Request,
};
use serde::Deserialize;
use serde_json::{Value, json};

pub use super::decode::{CONDITION, UNWRAPS};
use super::{
    decode::{self, Encoded, Encoding, Identity, Selector, Watched},
    facts::{Kind, Name},
};

const TAINT_EFFECT: &str = "NoSchedule";
const DRAIN_TAINT: &str = "ToBeDeletedByClusterAutoscaler";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    version: String,
    deleting: bool,
    /// Whole, because a patch replaces the list.
    taints: Vec<Value>,
    pub zone: Option<Box<str>>,
    /// At most one of each family, internal before external.
    pub primary_addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
    pub condition: Option<Condition>,
}

/// Our condition on the Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub unavailable: bool,
    pub reason: String,
    pub message: String,
    pub since: SystemTime,
}

impl Node {
    /// kube-proxy's rule for leaving load balancers. A cordon does not count.
    pub fn is_draining(&self) -> bool {
        self.deleting || self.taints.iter().any(|taint| taint["key"] == DRAIN_TAINT)
    }

    pub fn is_unreachable(&self) -> bool {
        self.has_taint("node.kubernetes.io/unreachable")
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| is_ours(taint, key))
    }
}

fn is_ours(taint: &Value, key: &str) -> bool {
    taint["key"] == key && taint["effect"] == TAINT_EFFECT
}

impl Watched for Node {
    const KIND: Kind = Kind::Node;
    const ENCODING: Encoding = Encoding::Json;
    type Api = v1::Node;

    fn selector(node_name: &str) -> Selector {
        Selector::Fields(format!("metadata.name={node_name}"))
    }

    fn decode(object: Encoded<'_>, _: &str) -> Result<(Identity, Option<Self>), String> {
        #[derive(Deserialize)]
        struct Raw {
            metadata: Value,
            #[serde(default)]
            spec: Value,
            #[serde(default)]
            status: Status,
        }
        #[derive(Default, Deserialize)]
        struct Status {
            conditions: Option<Vec<Value>>,
            addresses: Option<Vec<Value>>,
        }

        let Encoded::Json(json) = object else { return Err("JSON was asked for".into()) };
        let Raw { metadata, spec, status } = decode::parse(json)?;
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        let ours = status.conditions.into_iter().flatten().find(|it| it["type"] == CONDITION);
        let addresses = status.addresses.unwrap_or_default();
        let addresses = addresses.iter().filter_map(|it| {
            Some((it["type"].as_str()?, decode::lenient_ip(it["address"].as_str()?)?))
        });
        let node = Self {
            version: text(&metadata["resourceVersion"]),
            deleting: !metadata["deletionTimestamp"].is_null(),
            taints: spec["taints"].as_array().cloned().unwrap_or_default(),
            zone: metadata["labels"]["topology.kubernetes.io/zone"].as_str().map(Into::into),
            primary_addresses: decode::primary_addresses(addresses),
            pod_cidrs: decode::cidrs(&spec["podCIDRs"]),
            condition: ours.map(|condition| Condition {
                unavailable: condition["status"] == "True",
                reason: text(&condition["reason"]),
                message: text(&condition["message"]),
                since: humantime::parse_rfc3339(&text(&condition["lastTransitionTime"]))
                    .unwrap_or(SystemTime::UNIX_EPOCH),
            }),
        };
        let name = Name::new("", &text(&metadata["name"]));
        Ok((Identity { name, version: node.version.clone() }, Some(node)))
    }
}

/// Reads and patches one Node. Each call returns the Node as it then is.
pub struct NodeApi {
    pub client: Client,
    pub name: String,
}

impl NodeApi {
    pub async fn get(&self) -> kube::Result<Node> {
        self.send(requests().get(&self.name, &GetParams::default())).await
    }

    pub async fn set_condition(&self, condition: &Condition) -> kube::Result<Node> {
        let time = |time| humantime::format_rfc3339_seconds(time).to_string();
        self.patch_condition(json!({
            "type": CONDITION,
            "status": if condition.unavailable { "True" } else { "False" },
            "reason": condition.reason,
            "message": condition.message,
            "lastTransitionTime": time(condition.since),
            "lastHeartbeatTime": time(SystemTime::now()),
        }))
        .await
    }

    /// Fails with a conflict if the Node has changed since `node` was read.
    pub async fn set_taint(&self, node: &Node, key: &str, tainted: bool) -> kube::Result<Node> {
        let mut taints: Vec<_> =
            node.taints.iter().filter(|it| !is_ours(it, key)).cloned().collect();
        taints.extend(tainted.then(|| json!({"key": key, "effect": TAINT_EFFECT})));
        let patch =
            json!({"metadata": {"resourceVersion": node.version}, "spec": {"taints": taints}});
        self.send(requests().patch(&self.name, &PatchParams::default(), &Patch::Merge(patch))).await
    }

    /// Takes our condition and taint off the Node, for good.
    pub async fn unmark(&self, taint_key: &str) -> kube::Result<()> {
        let mut conflicts = 0;
        loop {
            let node = self.get().await?;
            if !node.has_taint(taint_key) {
                break;
            }
            match self.set_taint(&node, taint_key, false).await {
                Err(kube::Error::Api(status)) if status.code == 409 && conflicts < 5 => {
                    conflicts += 1
                }
                untainted => break untainted.map(drop)?,
            }
        }
        self.patch_condition(json!({"type": CONDITION, "$patch": "delete"})).await.map(drop)
    }

    /// Conditions merge by type, so the others are untouched.
    async fn patch_condition(&self, condition: Value) -> kube::Result<Node> {
        let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
        let params = PatchParams::default();
        self.send(requests().patch_subresource("status", &self.name, &params, &patch)).await
    }

    async fn send(
        &self,
        request: Result<http::Request<Vec<u8>>, kube::core::request::Error>,
    ) -> kube::Result<Node> {
        let json = self.client.request_text(request.map_err(kube::Error::BuildRequest)?).await?;
        match Node::decode(Encoded::Json(&json), &self.name) {
            Ok((_, node)) => Ok(node.unwrap_or_default()),
            Err(reason) => Err(kube::Error::Service(reason.into())),
        }
    }
}

fn requests() -> Request {
    Request::new(v1::Node::url_path(&(), None))
}
