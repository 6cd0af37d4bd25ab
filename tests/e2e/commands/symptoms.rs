//! Planted faults, each named by the first command that docs/health.md gives for its symptom.

use std::fs;

use anyhow::{Context as _, Result, ensure};
use lab::{
    CHECKOUT,
    Family::V4,
    Lab,
    Place::*,
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use crate::{
    fixture::*,
    outliers::scene::{afflict, black_hole, dialling, heal},
    packets::rig::{Rig, client},
};

/// Waits until the manual's command for `symptom` prints a line that has all of `words`.
fn is_named(lab: &Lab, symptom: &str, service: &str, words: &[&str]) -> Result<()> {
    let manual = fs::read_to_string(format!("{CHECKOUT}/docs/health.md"))?;
    let row = manual
        .lines()
        .find(|it| it.starts_with(&format!("| {symptom}")))
        .context("no such symptom")?;
    let command =
        row.split("`socklb ").nth(1).and_then(|it| it.split('`').next()).context("no command")?;
    let command = command.replace("NAMESPACE/NAME", service);
    patiently(&format!("`socklb {command}` to name the fault"), || {
        let text = String::from_utf8(lab.socklb(NodeA)?.args(command.split(' ')).output()?.stdout)?;
        ensure!(text.lines().any(|line| words.iter().all(|word| line.contains(word))), "{text}");
        println!("$ socklb {command}\n{text}");
        Ok(())
    })
}

#[test]
fn a_backend_that_is_silent_or_refuses_and_an_uneven_spread_are_found() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[A2, B1, B2])?.frontend(V4);
        let sticky =
            lab.api.service("sticky", json!({"sessionAffinity": "ClientIP"}), &[A2, B1, B2])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        let words = ["lab/sticky", "uneven", "100%", "ClientIP affinity"];
        dialling(&lab[A1], sticky.frontend(V4), |_| {
            is_named(lab, "One pod gets most", "lab/sticky", &words)
        })?;

        let symptom = "Some of a Service's connections fail";
        black_hole(&lab[B1])?;
        dialling(&lab[A1], web, |_| {
            is_named(lab, symptom, "lab/web", &["(lab/b1)", "ejected", "no answer"])
        })?;
        heal(&lab[B1])?;
        afflict(&lab[B2], "tcp dport 8080 reject with tcp reset")?;
        dialling(&lab[A1], web, |_| {
            is_named(lab, symptom, "lab/web", &["(lab/b2)", "ejected", "refused"])
        })
        .map(drop)
    })
}

#[test]
fn a_missing_route_forwarding_a_greedy_client_and_a_lost_api_are_found() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2, B1, B2])?;
        let local = lab.api.balanced("local", 2, Value::Null, &[A2])?.balancer(V4);
        let _agent = lab.start_agent(NodeA, &["--max-flows=1000"])?;

        let route = format!("{} via {}", NodeB.pod_range(V4), NodeB.address(V4));
        lab[NodeA].ip(&format!("route del {route}"))?;
        is_named(
            lab,
            "Connections to one node's pods",
            "",
            &["WARN", "no route to 10.244.2.1", "(lab/b"],
        )?;
        lab[NodeA].ip(&format!("route add {route}"))?;

        lab[NodeA].sysctl(&[("ipv4/ip_forward", "0")])?;
        ensure!(traffic::ask_tcp(&lab[Outside], web.node_port(NodeA, V4), PATIENCE / 10).is_err());
        is_named(lab, "NodePorts time out", "", &["FAIL", "net.ipv4.ip_forward is 0"])?;
        has(&super::socklb(lab, "status", 5)?, "UNHEALTHY: net.ipv4.ip_forward is 0")?;
        lab[NodeA].sysctl(&[("ipv4/ip_forward", "1")])?;

        Rig::with(lab, |rig| {
            let greedy = (1..=800).map(|port| (client(V4, 7).ip(), port).into());
            let others = (10..60).map(|number| client(V4, number));
            greedy.chain(others).try_for_each(|from| rig.establish(from, local).map(drop))
        })?;
        is_named(
            lab,
            "New connections from outside fail",
            "",
            &["WARN: 100.64.0.7 has 800 of the 1000 flows"],
        )?;

        lab[NodeA].nft("table inet cut { chain in { type filter hook input priority 0; tcp sport 6443 drop; }; }")?;
        is_named(
            lab,
            "One node serves other endpoints",
            "",
            &["this node", "may be behind", "API server"],
        )
    })
}
