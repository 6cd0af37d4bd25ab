//! Planted faults, each of which the first line of `status` or `explain` must name.

use anyhow::Result;
use lab::{
    Lab,
    Place::{self, *},
    objects::Endpoint,
    patiently,
};
use nix::sys::signal::Signal;
use serde_json::json;

use super::socklb;
use crate::{faults::*, fixture::*};

fn names(lab: &Lab, arguments: &str, fault: &str) -> Result<()> {
    patiently(fault, || has(socklb(lab, arguments, 5)?.lines().next().unwrap_or_default(), fault))
}

#[test]
fn explain_names_what_is_wrong_with_a_service() -> Result<()> {
    in_lab(|lab| {
        let _agent = lab.start_agent(NodeA, &[])?;
        let misnamed = lab.api.service(
            "misnamed",
            json!({"ports": [{"name": "http", "port": 80}]}),
            &[] as &[Place],
        )?;
        names(lab, "explain lab/misnamed", "have no endpoints")?;
        misnamed.set_slices("main", json!([{"name": "web", "port": 8080}]), &[B1])?;
        names(
            lab,
            "explain lab/misnamed",
            r#"the port name "http" (TCP) matches no port of its EndpointSlices, which have ["web" (TCP)]"#,
        )?;

        let unready = [A2, B1].map(|it| Endpoint(it, json!({"conditions": {"ready": false}})));
        let to = lab.api.service("unready", json!({}), &unready)?.frontend(lab::Family::V6);
        names(lab, &format!("explain {to}"), "none of the endpoints is ready")?;

        lab.api.service("local", json!({"internalTrafficPolicy": "Local"}), &[B1])?;
        names(lab, "explain lab/local", "is Local, and this node has no ready endpoint")?;
        lab.api.balanced("edge", 1, json!({"externalTrafficPolicy": "Local"}), &[B1])?;
        names(lab, "explain lab/edge", "policy for outside clients is Local")?;

        let guarded = lab.api.balanced(
            "guarded",
            2,
            json!({"loadBalancerSourceRanges": ["10.0.0.0/8"]}),
            &[B1],
        )?;
        patiently("the ranges", || {
            has(&socklb(lab, "explain lab/guarded", 0)?, "that the source ranges admit")
        })?;
        let port = guarded.node_port(NodeA, lab::Family::V4).port();
        assert_has(
            &socklb(lab, &format!("explain 127.0.0.1:{port}"), 0)?,
            &["from a pod     never reaches the node"],
        );

        // The agent can neither write nor rebuild, so the kernel falls behind.
        freeze_frontends(lab)?;
        lab[NodeA].sh(&format!("mkdir {PIN_DIR}/socklb-staging"))?;
        service(lab, "unwritten", &[B1])?;
        names(lab, "explain lab/unwritten", "it has no such frontend, and should have 1 backends")
    })
}

#[test]
fn status_names_a_detached_hook_and_a_hung_agent() -> Result<()> {
    in_lab(|lab| {
        let mut agent = lab.start_agent(NodeA, &[])?;
        let held = Held::thread(&agent, "datapath")?;
        names(lab, "status", "the agent is hung: it has not confirmed the tables")?;
        drop(held);
        agent.signal(Signal::SIGSTOP)?;
        names(lab, "status", "the agent is hung: it does not answer")?;
        detach(lab, "connect4")?;
        names(lab, "status", "hook connect4 is detached")?;
        agent.signal(Signal::SIGCONT)?;
        patiently("health", || socklb(lab, "status", 0))?;

        agent.kill();
        unhook(lab, "eth0", "ingress")?;
        names(lab, "status", "hook eth0 ingress is detached")?;
        names(lab, "explain default/kubernetes", "hook eth0 ingress is detached")
    })
}

#[test]
fn status_says_ok_only_for_what_the_agent_has_checked() -> Result<()> {
    in_lab(|lab| {
        let checks = |code| anyhow::Ok(super::squeezed(&socklb(lab, "status", code)?));
        let mut agent = lab.start_agent(NodeA, &["--outlier-detection=off"])?;
        has(&checks(0)?, "--  reach  not checked")?;
        let leaving = json!({"spec": {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}});
        lab.api.patch(&lab::objects::node_path(NodeA), &leaving)?;
        patiently("the drain", || has(&checks(0)?, "FAIL  node"))?;

        agent.kill();
        let _agent = lab.spawn_agent(NodeA, &["--master=https://172.30.0.1:1"])?;
        patiently("an agent with no API", || {
            let said = checks(5)?;
            ["--  tables", "--  node", "FAIL  synced", "WARN  api"]
                .iter()
                .try_for_each(|it| has(&said, it))
        })
    })
}
