//! A node that cannot serve says so, and one that can is left alone.

use std::{
    fs,
    net::{Shutdown, SocketAddr},
    time::Instant,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    KubeProxyMode, Lab,
    Place::{self, *},
    eventually,
    objects::{self, node_path},
    patiently, throughout,
};
use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};

use crate::{faults::set_pins_writable, fixture::*};

const CONDITION: &str = "ServiceProxyUnavailable";
const TAINT: &str = "socklb/unavailable";

fn node(lab: &Lab) -> Result<Value> {
    lab.api.get(&node_path(NodeA))
}

fn find(list: &Value, field: &str, value: &str) -> Option<Value> {
    list.as_array()?.iter().find(|item| item[field] == value).cloned()
}

/// Waits for node-a's condition to be true for `reason`, or else false, and returns it.
pub fn await_node(lab: &Lab, reason: Option<&str>, tainted: bool) -> Result<Value> {
    eventually("the Node", seconds(15), || {
        let node = node(lab)?;
        let condition =
            find(&node["status"]["conditions"], "type", CONDITION).context("no condition")?;
        let (status, reason) = reason.map_or(("False", "Verified"), |reason| ("True", reason));
        ensure!(condition["status"] == status && condition["reason"] == reason, "{condition}");
        let taint = find(&node["spec"]["taints"], "key", TAINT)
            .filter(|taint| taint["effect"] == "NoSchedule");
        ensure!(taint.is_some() == tainted, "the taints are {}", node["spec"]["taints"]);
        Ok(condition)
    })
}

/// Makes it look as if the condition had been set that long ago.
pub fn backdate_condition(lab: &Lab, seconds: u32) -> Result<()> {
    let then = lab[Control]
        .sh(&format!("date -u -d @$(($(date +%s) - {seconds})) +%Y-%m-%dT%H:%M:%SZ"))?;
    let patch =
        json!({"status": {"conditions": [{"type": CONDITION, "lastTransitionTime": then.trim()}]}});
    lab.api.patch_lists(&format!("{}/status", node_path(NodeA)), &patch).map(drop)
}

/// Runs an agent that must fail to start, and returns its log.
pub fn fail_to_start(lab: &Lab, flags: &[&str], code: i32) -> Result<String> {
    let mut agent = lab.spawn_agent(NodeA, flags)?;
    ensure!(agent.exit_code(seconds(8))? == code, "it ended with another code:\n{}", agent.log());
    Ok(agent.log())
}

pub struct TakenPort(pub Socket);

impl Drop for TakenPort {
    /// Closing would not free it while another test's child, forked a moment ago, has a copy.
    fn drop(&mut self) {
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

pub fn take_port(lab: &Lab, address: &str) -> Result<TakenPort> {
    let socket = lab[NodeA].socket(Domain::IPV4, Type::STREAM)?;
    socket.set_reuse_address(true)?;
    socket.bind(&address.parse::<SocketAddr>()?.into())?;
    socket.listen(1)?;
    Ok(TakenPort(socket))
}

/// Creates a pod that much prefers node-a, and says where the real scheduler put it.
fn schedule(lab: &Lab, name: &str) -> Result<Place> {
    let preference = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [NodeA.name()]}]});
    let affinity = json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": preference}]}});
    let pod = json!({"metadata": {"name": name}, "spec": {"affinity": affinity, "containers": [{"name": "idle", "image": "never-pulled"}]}});
    let pods = format!("/api/v1/namespaces/{}/pods", objects::NAMESPACE);
    lab.api.create(&pods, &pod)?;
    patiently("the scheduler", || {
        let chosen = &lab.api.get(&format!("{pods}/{name}"))?["spec"]["nodeName"];
        Place::NODES.into_iter().find(|node| chosen == node.name()).context("it is pending")
    })
}

#[test]
fn a_fatal_start_keeps_new_pods_away_until_the_repair() -> Result<()> {
    in_lab(|lab| {
        let _scheduler = lab.start_scheduler()?;
        let theirs = json!([{"key": "theirs", "value": "kept", "effect": "PreferNoSchedule"}]);
        Place::NODES.into_iter().try_for_each(|node| {
            lab.api.patch(&node_path(node), &json!({"spec": {"taints": theirs}})).map(drop)
        })?;
        assert_eq!(schedule(lab, "before")?, NodeA);

        set_pins_writable(lab, false)?;
        let log = lab.sandbox.directory.join("termination-log");
        let causes = [PIN_DIR, "Read-only file system", "read-write, or set --pin-dir"];
        assert_has(
            &fail_to_start(lab, &["--termination-log", &log.to_string_lossy()], 1)?,
            &causes,
        );
        assert_has(&fs::read_to_string(&log)?, &causes);
        assert_has(&await_node(lab, Some("StartFailed"), true)?["message"].to_string(), &causes);
        await_event(lab, CONDITION, causes[1])?;

        // A crash loop changes nothing more.
        let version = node(lab)?["metadata"]["resourceVersion"].clone();
        fail_to_start(lab, &[], 1)?;
        assert_eq!(
            (&node(lab)?["metadata"]["resourceVersion"], events(lab, CONDITION)?.len()),
            (&version, 1)
        );
        assert_eq!(schedule(lab, "during")?, NodeB);

        set_pins_writable(lab, true)?;
        let _agent = lab.start_agent(NodeA, &["--termination-log", &log.to_string_lossy()])?;
        await_node(lab, None, false)?;
        await_event(lab, "ServiceProxyRecovered", "verified")?;
        patiently("an empty termination log", || {
            fs::read(&log)?.is_empty().then_some(()).context("it is not")
        })?;
        assert_eq!(schedule(lab, "after")?, NodeA);
        let node = node(lab)?;
        assert_eq!(node["spec"]["taints"], theirs);
        assert_eq!(find(&node["status"]["conditions"], "type", "Ready").unwrap()["status"], "True");
        Ok(())
    })
}

#[test]
fn prerequisites_are_tested_by_doing_them() -> Result<()> {
    in_lab(|lab| {
        // Each of these mounts says rw.
        lab[NodeA].sh("mount -t tmpfs none /mnt")?;
        for (directory, cause) in [
            ("/sys/fs/socklb", "cannot make /sys/fs/socklb"),
            ("/mnt/socklb", "cannot pin anything in /mnt/socklb"),
        ] {
            assert_has(&fail_to_start(lab, &["--pin-dir", directory], 1)?, &[cause, "--pin-dir"]);
            assert_has(
                &await_node(lab, Some("StartFailed"), true)?["message"].to_string(),
                &[cause],
            );
        }

        lab[NodeA].sh("mount -o remount,bind,ro /sys; mount -o remount,bind,ro /sys/fs/cgroup")?;
        let web = service(lab, "web", &[B1])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        reaches(lab, &web, &[B1])?;
        await_node(lab, None, false).map(drop)
    })
}

#[test]
fn a_taken_port_ends_the_agent_at_once_and_names_its_holder() -> Result<()> {
    in_lab(|lab| {
        for (address, flag) in [
            ("0.0.0.0:10256", "--healthz-bind-address"),
            ("127.0.0.1:10249", "--metrics-bind-address"),
        ] {
            let _taken = take_port(lab, address)?;
            let holder = format!("(pid {})", std::process::id());
            assert_has(&fail_to_start(lab, &["--taint-node=false"], 1)?, &[address, flag, &holder]);
            await_node(lab, Some("CannotListen"), false)?;
        }
        let _taken = take_port(lab, "0.0.0.0:10256")?;
        fail_to_start(lab, &["--taint-key=example.com/broken"], 1)?;
        assert_eq!(
            node(lab)?["spec"]["taints"],
            json!([{"key": "example.com/broken", "effect": "NoSchedule"}])
        );

        lab.stop_api_server()?;
        let began = Instant::now();
        fail_to_start(lab, &[], 1)?;
        println!("  with no API server it ended in {} ms", began.elapsed().as_millis());
        Ok(())
    })
}

#[test]
fn a_crash_loop_above_a_serving_datapath_taints_only_after_five_minutes() -> Result<()> {
    in_lab(|lab| {
        drop(lab.start_agent(NodeA, &[])?);
        set_pins_writable(lab, false)?;
        fail_to_start(lab, &[], 1)?;
        await_node(lab, Some("StartFailed"), false)?;
        backdate_condition(lab, 301)?;
        fail_to_start(lab, &[], 1)?;
        await_node(lab, Some("StartFailed"), true).map(drop)
    })
}

#[test]
fn a_node_that_registers_with_the_taint_keeps_it_until_it_is_verified() -> Result<()> {
    in_lab(|lab| {
        lab.api.patch(
            &node_path(NodeA),
            &json!({"spec": {"taints": [{"key": TAINT, "effect": "NoSchedule"}]}}),
        )?;
        let mut rules = objects::agent_rules();
        rules.as_array_mut().unwrap().remove(0);
        lab.api.grant("socklb", &rules)?;
        let _agent = lab.spawn_agent(NodeA, &[])?;
        throughout("the taint", seconds(2), || {
            find(&node(lab)?["spec"]["taints"], "key", TAINT).map(drop).context("it is gone")
        })?;
        lab.api.grant("socklb", &objects::agent_rules())?;
        await_node(lab, None, false).map(drop)
    })
}

#[test]
fn a_second_agent_exits_without_touching_the_node_or_the_first() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        await_node(lab, None, false)?;
        let state = || {
            anyhow::Ok((
                node(lab)?,
                crate::bpftool::bpftool(&lab[NodeA], "cgroup show /sys/fs/cgroup")?,
            ))
        };
        let before = state()?;
        let ports = ["--healthz-bind-address=127.0.0.1:1", "--metrics-bind-address=127.0.0.1:2"];
        let elsewhere = "--pin-dir=/sys/fs/bpf/other";
        for flags in [
            &[][..],
            &ports,
            &[elsewhere],
            &["--pin-dir=/sys/nowhere"],
            &[ports[0], ports[1], elsewhere],
        ] {
            assert_has(&fail_to_start(lab, flags, 3)?, &["another socklb agent"]);
            assert_eq!(state()?, before, "{flags:?}");
        }
        agent.expect_health(GREEN)?;
        assert!(events(lab, "DatapathRepaired")?.is_empty() && events(lab, CONDITION)?.is_empty());
        assert_eq!(lab[NodeA].sh("ls /sys/fs/bpf/other")?, "");

        // With no agent, those hooks are a mistake that the Node must hear of.
        drop(agent);
        assert_has(
            &fail_to_start(lab, &[elsewhere], 1)?,
            &["from another --pin-dir", "socklb cleanup"],
        );
        await_node(lab, Some("StartFailed"), false)?;
        reaches(lab, &web, &[B1])
    })
}

#[test]
fn a_node_that_kube_proxy_serves_is_never_tainted() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let kube_proxy = lab.start_kube_proxy(NodeA, KubeProxyMode::Nftables, &[])?;
        await_backends(lab, &web, &[B1])?;
        assert_has(&fail_to_start(lab, &[], 1)?, &["held by kube-proxy"]);
        backdate_condition(lab, 600)?;
        fail_to_start(lab, &[], 1)?;
        await_node(lab, Some("CannotListen"), false)?;

        // On ports that we do not know, it is found by its process.
        drop(kube_proxy);
        let flags = ["--healthz-bind-address=127.0.0.1:1", "--metrics-bind-address=127.0.0.1:2"];
        let kube_proxy = lab.start_kube_proxy(NodeA, KubeProxyMode::Nftables, &flags)?;
        set_pins_writable(lab, false)?;
        fail_to_start(lab, &[], 1)?;
        await_node(lab, Some("StartFailed"), false)?;

        // Another node's does not count.
        drop(kube_proxy);
        let _other = lab.start_kube_proxy(NodeB, KubeProxyMode::Nftables, &[])?;
        fail_to_start(lab, &[], 1)?;
        await_node(lab, Some("StartFailed"), true)?;

        // Bringing it back lifts the taint.
        let _back = lab.start_kube_proxy(NodeA, KubeProxyMode::Nftables, &flags)?;
        fail_to_start(lab, &[], 1)?;
        await_node(lab, Some("StartFailed"), false).map(drop)
    })
}

#[test]
fn without_permission_to_patch_nodes_it_warns_once_and_carries_on() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        lab.api.grant("socklb", &json!(objects::agent_rules().as_array().unwrap()[..3]))?;
        let agent = lab.start_agent(NodeA, &["--health-timeout=2s"])?;
        throughout("traffic and health", seconds(4), || {
            reaches(lab, &web, &[B1]).and(agent.expect_health(GREEN))
        })?;
        let refused =
            "rest_client_requests_total{code=\"403\",host=\"172.30.0.1:6443\",method=\"PATCH\"}";
        crate::growth::await_metric(&agent, refused, |count| count >= 2.0)?;
        assert_eq!(agent.log().matches("cannot update the Node").count(), 1, "{}", agent.log());
        Ok(())
    })
}
