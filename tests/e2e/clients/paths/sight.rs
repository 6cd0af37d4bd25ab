//! What the agent can tell of pods with fewer permissions and privileges.

use std::os::unix::process::CommandExt as _;

use anyhow::{Context as _, Result};
use lab::{
    Family::V4,
    Place::*,
    objects::{self},
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use super::scene::*;
use crate::{clients::privileges::*, faults::Held, fixture::*, growth::await_metric};

#[test]
fn without_permission_to_watch_pods_it_warns_once_and_goes_by_evidence() -> Result<()> {
    in_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        withhold_pods(lab)?;
        let agent = lab.start_agent(NodeA, &[])?;
        let pod = lab.pod("pod", 20, json!({PATH: "packet"}))?;
        patiently("the mode", || has(&agent.probe("/healthz")?.body, "no Pods' annotations"))?;
        await_metric(&agent, "socklb_pods{path=\"socket\"}", |pods| pods == 3.0)?;
        takes(&pod, to, "socket")?;
        pod.nft(SIDECAR)?;
        await_path(&pod, to, "packet")?;
        let log = agent.log();
        assert_eq!(log.lines().filter(|it| it.contains("WARN") && it.contains("Pods")).count(), 1);
        agent.expect_health(GREEN)?;
        lab.api.grant("socklb", &objects::agent_rules())?;
        await_reason(lab, &pod, "annotation")?;

        drop(agent);
        let blind = start_without(lab, &[SYS_PTRACE])?;
        patiently("a warning", || {
            has(&blind.probe("/healthz")?.json()?["warnings"].to_string(), "all pods take one path")
        })
    })
}

/// As on a host with cgroup v1, where the hooks' hierarchy has no cgroup for a pod.
#[test]
fn a_pod_with_no_cgroup_of_its_own_is_known_by_its_process() -> Result<()> {
    in_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        let pod = lab.pod("pod", 20, json!({}))?;
        let shared = lab[NodeA].path("/sys/fs/cgroup/system/cgroup.procs");
        std::fs::write(&shared, pod.pid().to_string())?;
        pod.nft(SIDECAR)?;
        let agent = lab.start_agent(NodeA, &[])?;
        await_metric(&agent, "socklb_pods{path=\"packet\"}", |pods| pods == 1.0)?;
        // The shell dials, and stays for the agent to find.
        let script = format!(
            "echo 0 >{}; for _ in $(seq 100); do : <>/dev/udp/{}/{}; sleep 0.5; done",
            shared.display(),
            to.ip(),
            to.port()
        );
        let dial = || {
            let mut shell = pod.command("bash");
            shell.args(["-c", &script]).process_group(0);
            lab::Process::spawn(shell, lab.sandbox.log("dial"))
        };
        let dialler = dial()?;
        await_cookie(lab)?;
        // A new process would be in the pod's cgroup. The test's own goes by the namespace alone.
        let takes_packets =
            || has(traffic::path(&traffic::connect_tcp(&pod, to, PATIENCE)?)?, "packet");
        takes_packets()?;
        takes(&lab[A1], to, "socket")?;

        // As if the record were of an earlier namespace with the same inode.
        drop((agent, dialler));
        let map = format!("pinned {PIN_DIR}/live/pods_v1");
        let dump: Vec<Value> =
            serde_json::from_str(&lab[NodeA].sh(&format!("bpftool -j map dump {map}"))?)?;
        let record =
            dump.iter().find(|it| it["formatted"]["value"]["path"] == 2).context("no record")?;
        let [key, value] = ["key", "value"]
            .map(|part| record[part].to_string().replace(['[', ']', '"', ','], " "));
        let dead = "0xff ".repeat(8) + &"0 ".repeat(8);
        lab[NodeA].sh(&format!(
            "bpftool map delete {map} key {key}; bpftool map update {map} key {dead} value {value}"
        ))?;
        let (_agent, _dialler) = (lab.start_agent(NodeA, &[])?, dial()?);
        patiently("the true cookie", takes_packets)
    })
}

/// With the shipped privileges the agent cannot list a pod's nftables, and must hear of them.
#[test]
fn a_sidecars_nftables_are_neither_missed_nor_forgotten() -> Result<()> {
    in_own_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        let older = lab.pod("older", 20, json!({}))?;
        older.nft(SIDECAR)?;
        install_istio(lab)?;
        // It meets the pods before it may list the Services, which alone tell of the mesh.
        lab.api.grant("socklb", &json!(objects::agent_rules().as_array().unwrap()[1..6]))?;
        let command = without(lab.agent_command(NodeA, &[])?, &[SYS_ADMIN]);
        let mut agent = lab.spawn_agent_as(NodeA, command)?;
        patiently("the mode", || has(&agent.probe("/healthz")?.body, "no Pods' annotations"))?;
        await_metric(&agent, "socklb_pods{path=\"undecided\"}", |pods| pods == 3.0)?;
        withhold_pods(lab).and(agent.await_ready())?;
        let (noisy, meshed) = (lab.pod("noisy", 21, json!({}))?, lab.pod("meshed", 22, json!({}))?);
        [&noisy, &meshed].into_iter().try_for_each(|pod| await_path(pod, to, "socket"))?;
        (0..5).try_for_each(|_| takes(&older, to, "packet"))?;

        // Far more notices than a socket holds.
        let held = Held::thread(&agent, "pods")?;
        let elements = Vec::from_iter((0..5000).map(|port| port.to_string())).join(",");
        let flood = format!(
            "add table ip t\nadd set ip t s {{type inet_service;}}\nflush set ip t s\nadd element ip t s {{{elements}}}"
        );
        (0..20).try_for_each(|_| noisy.nft(&flood))?;
        meshed.nft(SIDECAR)?;
        drop(held);
        await_path(&meshed, to, "packet")?;

        agent.kill();
        lab.api.grant("socklb", &objects::agent_rules())?;
        let _agent = start_without(lab, &[SYS_ADMIN])?;
        annotate(lab, &meshed, Some("socket")).and(await_path(&meshed, to, "socket"))?;
        annotate(lab, &meshed, None).and(await_reason(lab, &meshed, "netfilter"))?;
        takes(&meshed, to, "packet")
    })
}
