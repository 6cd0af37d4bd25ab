//! `socklb top`, and the per-Service metrics that have the same counts.

use std::{fs::File, io::Read as _, process::Stdio};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::*,
    patiently,
    traffic::{self, PATIENCE},
};
use regex_lite::Regex;
use serde_json::{Value, json};

use super::{assert_snapshot, socklb, squeezed};
use crate::{
    bpftool::dump,
    fixture::*,
    growth::await_metric,
    outliers::scene::{afflict, black_hole, heal},
};

fn lease(lab: &Lab) -> Result<Value> {
    Ok(dump(&lab[NodeA], &format!("pinned {PIN_DIR}/live/traffic_lease_v1"))?[0]["value"].take())
}

/// One sample that has all of `traffic`, and its exit code.
fn sample(
    lab: &Lab,
    arguments: &str,
    traffic: &dyn Fn() -> Result<()>,
) -> Result<(String, Option<i32>)> {
    let (before, mut top) = (lease(lab)?, lab.socklb(NodeA)?);
    let interval = format!("--interval={}s", sized([10, 2, 2]));
    let top = top
        .args(["top", &interval])
        .args(arguments.split_whitespace())
        .stdout(Stdio::piped())
        .spawn()?;
    patiently("counting to begin", || {
        (lease(lab)? != before).then_some(()).ok_or(anyhow::anyhow!("not yet"))
    })?;
    traffic()?;
    let output = top.wait_with_output()?;
    Ok((String::from_utf8(output.stdout)?, output.status.code()))
}

#[test]
fn it_counts_each_services_connections_and_failures_and_shows_the_worst_first() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2])?;
        // These share their backend, and must not share its counts.
        let (broken, twin) = (service(lab, "broken", &[B1])?, service(lab, "twin", &[B1])?);
        let empty = service(lab, "empty", &[])?;
        let mut agent = lab.start_agent(NodeA, &["--outlier-detection=off"])?;
        afflict(&lab[B1], "tcp dport 8080 reject with tcp reset")?;
        let dial = || {
            for (from, to, count) in [
                (A1, web.frontend(V4), 12),
                (Outside, web.balancer(V4), 8),
                (A1, broken.frontend(V4), 6),
                (A1, twin.frontend(V4), 2),
                (A1, empty.frontend(V4), 4),
            ] {
                (0..count).for_each(|_| drop(traffic::ask_tcp(&lab[from], to, PATIENCE)));
            }
            Ok(())
        };
        assert_eq!(lease(lab)?, 0, "nothing is counted while nobody looks");
        let (text, code) = sample(lab, "--json", &dial)?;
        let json: Value = serde_json::from_str(&text)?;
        let count = |rate: &Value| {
            (rate.as_f64().unwrap() * json["seconds"].as_f64().unwrap()).round() as u32
        };
        let counts = json["services"].as_array().unwrap().iter().map(|it| {
            let failures = &it["failuresPerSecond"];
            let counts =
                [&it["connectionsPerSecond"], &failures["refused"], &failures["no_backend"]];
            (it["service"].as_str().unwrap(), counts.map(count))
        });
        let expected = [
            ("lab/broken", [6, 6, 0]),
            ("lab/empty", [0, 0, 4]),
            ("lab/twin", [2, 2, 0]),
            ("lab/web", [20, 0, 0]),
        ];
        assert_eq!((Vec::from_iter(counts), code), (expected.into(), Some(5)));
        if lab::guest::certificate().is_some() {
            return Ok(());
        }

        let rates = Regex::new(r"( )[1-9]\d*(\.\d+)?([ ,\n])")?;
        let steady = |text: &str| squeezed(&rates.replace_all(text, "${1}N$3"));
        assert_snapshot("top.txt", &steady(&sample(lab, "", &dial)?.0));
        assert_snapshot("top-one.txt", &steady(&sample(lab, "lab/broken", &dial)?.0));
        let (by_backend, code) = sample(lab, "10.244.1.12 --json", &dial)?;
        let by_backend =
            Regex::new(r#""frontend": ".*""#)?.replace(&by_backend, r#""frontend": "FRONTEND""#);
        assert_snapshot("top.json", &steady(&by_backend));
        assert_eq!(code, Some(0));
        black_hole(&lab[A2])?;
        let (node_port, impatience) = (web.node_port(NodeA, V4), PATIENCE / 100);
        let give_up = || {
            (0..5).try_for_each(|_| {
                traffic::ask_tcp(&lab[Outside], node_port, impatience)
                    .err()
                    .map(drop)
                    .context("it got through")
            })
        };
        assert_has(&sample(lab, &node_port.to_string(), &give_up)?.0, &["lab/web", " timed out"]);
        heal(&lab[A2])?;
        assert_has(&socklb(lab, "top lab/wbe", 5)?, &["there is no Service or pod lab/wbe"]);

        let terminal = nix::pty::openpty(None, None)?;
        let mut top =
            lab.socklb(NodeA)?.args(["top", "--interval=100ms"]).stdout(terminal.slave).spawn()?;
        let mut screens = [0; 400];
        File::from(terminal.master).read_exact(&mut screens)?;
        top.kill().and_then(|()| top.wait())?;
        ensure!(String::from_utf8_lossy(&screens).matches("\x1b[H\x1b[JSERVICE").count() >= 2);

        agent.kill();
        let (text, _) = sample(lab, "lab/web", &dial)?;
        assert_has(&text, &["lab/web", "10.244.1.12:8080/TCP", "100% ####", "no agent runs"]);
        Ok(())
    })
}

#[test]
fn per_service_metrics_are_off_by_default_and_keep_to_their_bound() -> Result<()> {
    in_lab(|lab| {
        let first = lab.api.service("first", json!({}), &[B1])?;
        let (second, empty) = (service(lab, "second", &[B1])?, service(lab, "empty", &[])?);
        let mut agent = lab.start_agent(NodeA, &[])?;
        traffic::spread(&lab[A1], first.frontend(V4), 1)?;
        ensure!(!agent.metrics()?.contains("service_name") && lease(lab)? == 0);

        agent.kill();
        let agent = lab.start_agent(NodeA, &["--service-metrics=1"])?;
        patiently("counting to begin", || {
            (lease(lab)? != 0).then_some(()).ok_or(anyhow::anyhow!("not yet"))
        })?;
        let labels =
            |namespace, name| format!(r#"service_namespace="{namespace}",service_name="{name}""#);
        let connections = |labels: &str| format!("socklb_service_connections_total{{{labels}}}");
        traffic::spread(&lab[A1], first.frontend(V4), 7)?;
        await_metric(&agent, &connections(&labels("lab", "first")), |count| count == 7.0)?;
        traffic::spread(&lab[A1], second.frontend(V4), 3)?;
        ensure!(traffic::ask_tcp(&lab[A1], empty.frontend(V4), PATIENCE).is_err());
        await_metric(&agent, &connections(&labels("", "")), |count| count == 3.0)?;
        let failures =
            format!(r#"socklb_service_failures_total{{{},kind="no_backend"}}"#, labels("", ""));
        await_metric(&agent, &failures, |count| count == 1.0)?;
        assert_eq!(agent.metrics()?.matches("service_name=").count(), 2 * 7);
        agent.expect_health(GREEN)
    })
}
