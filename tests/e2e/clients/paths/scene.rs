//! What the tests of pods' paths share.

use std::net::SocketAddr;

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family::V4,
    Host, Lab,
    Place::*,
    objects::{self},
    patiently,
    pod::{PODS, Pod},
};
use serde_json::{Value, json};

use crate::{cni, fixture::*};

pub const PATH: &str = "socklb/path";
pub const SIDECAR: &str = "table ip mesh {\nchain out {\ntype nat hook output priority 0\ntcp dport 1 redirect to :15001\n}\n}";
pub const ISTIOD: &str = "/api/v1/namespaces/istio-system/services";

pub fn socklb(lab: &Lab, arguments: &[&str]) -> Result<String> {
    Ok(String::from_utf8(lab.socklb(NodeA)?.args(arguments).output()?.stdout)?)
}

/// Waits until `status` has `reason` for the pod, which is before the pod has connected.
pub fn await_reason(lab: &Lab, pod: &Pod, reason: &str) -> Result<()> {
    patiently(reason, || {
        let status: Value = serde_json::from_str(&socklb(lab, &["status", "--json"])?)?;
        let is_it = |it: &&Value| it["name"] == format!("lab/{}", pod.name);
        let found = status["pods"].as_array().into_iter().flatten().find(is_it);
        has(&found.with_context(|| status["pods"].to_string())?["reason"].to_string(), reason)
    })
}

pub fn takes(pod: &Host, to: SocketAddr, path: &str) -> Result<()> {
    has(&pod.path_to(to)?, path)
}

pub fn await_path(pod: &Host, to: SocketAddr, path: &str) -> Result<()> {
    patiently(&format!("the {path} path"), || takes(pod, to, path))
}

pub fn annotation(value: Option<&str>) -> Value {
    json!({"metadata": {"annotations": {PATH: value}}})
}

pub fn annotate(lab: &Lab, pod: &Pod, value: Option<&str>) -> Result<()> {
    lab.api.patch(&format!("{PODS}/{}", pod.name), &annotation(value)).map(drop)
}

/// A pod whose only interface is a macvlan. It reaches node-b's pods by that node.
pub fn on_macvlan(lab: &Lab, annotations: Value) -> Result<Pod> {
    let pod = lab.unplugged_pod("macvlan", 0, annotations)?;
    cni::add_macvlan(lab, &pod, "eth0", 60)?;
    pod.ip(&format!("route add default via {}", NodeB.address(V4))).map(|()| pod)
}

pub fn install_istio(lab: &Lab) -> Result<()> {
    lab.api.create("/api/v1/namespaces", &json!({"metadata": {"name": "istio-system"}}))?;
    lab.api.create(
        ISTIOD,
        &json!({"metadata": {"name": "istiod"}, "spec": {"ports": [{"port": 15012}]}}),
    )?;
    Ok(())
}

pub fn withhold_pods(lab: &Lab) -> Result<()> {
    lab.api.grant("socklb", &json!(objects::agent_rules().as_array().unwrap()[..6]))
}

pub fn records(lab: &Lab) -> Result<usize> {
    let dump = lab[NodeA].sh(&format!("bpftool -j map dump pinned {PIN_DIR}/live/pods_v1"))?;
    Ok(serde_json::from_str::<Vec<Value>>(&dump)?.len())
}

pub fn await_cookie(lab: &Lab) -> Result<()> {
    patiently("the namespace's cookie", || {
        ensure!(lab.known_namespaces()? == 1);
        Ok(())
    })
}
