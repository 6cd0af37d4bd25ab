//! The chart's alerts and dashboard, on a real Prometheus that scrapes an agent.

use std::fs;

use anyhow::{Context as _, Result, ensure};
use lab::{CHECKOUT, Place::*, Process, eventually};
use regex_lite::Regex;
use serde_json::{Value, json};

use super::chart::{objects, of_kind};
use crate::fixture::*;

const PROMETHEUS_PORT: u16 = 9090;
/// It is kube-state-metrics'.
const FOREIGN: &str = "kube_node_info";

/// The `expr` of each entry in the `inner` list of each of `lists`.
fn queries(lists: &Value, inner: &str) -> Vec<String> {
    let entries = lists.as_array().into_iter().flatten().filter_map(|it| it[inner].as_array());
    entries.flatten().filter_map(|it| Some(it["expr"].as_str()?.to_owned())).collect()
}

#[test]
fn every_query_of_the_dashboard_and_the_alerts_finds_its_series() -> Result<()> {
    let chart = objects(
        "--set=podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true",
    )?;
    let data = |key: &str| chart.iter().find_map(|it| it["data"][key].as_str()).context("no data");
    let file = |name| fs::read_to_string(format!("{CHECKOUT}/deploy/monitoring/{name}"));
    let (rules, dashboard) = (&of_kind(&chart, "PrometheusRule")["spec"], data("socklb.json")?);
    assert_eq!(*rules, serde_saphyr::from_str::<Value>(&file("alerts.yaml")?)?);
    assert_eq!(dashboard, file("dashboard.json")?);

    // What the Prometheus Operator would make of the PodMonitor.
    let endpoint = &of_kind(&chart, "PodMonitor")["spec"]["podMetricsEndpoints"][0];
    let port =
        &of_kind(&chart, "DaemonSet")["spec"]["template"]["spec"]["containers"][0]["ports"][0];
    assert_eq!(endpoint["port"], port["name"]);
    let relabelings = endpoint["relabelings"].to_string().replace("Label", "_label");
    let scrape = json!({
        "job_name": "kube-system/socklb",
        "static_configs": [{
            "targets": [format!("{}:{}", NodeA.address(lab::Family::V4), port["containerPort"])],
            "labels": {"__meta_kubernetes_pod_node_name": "node-a"},
        }],
        "relabel_configs": serde_json::from_str::<Value>(&relabelings)?,
    });
    let every = json!({"scrape_interval": "1s", "evaluation_interval": "1s"});
    let config = json!({"global": every, "rule_files": ["rules.yaml"], "scrape_configs": [scrape]});

    let panels = queries(&serde_json::from_str::<Value>(dashboard)?["panels"], "targets");
    let alerts = queries(&rules["groups"], "rules");
    assert!(panels.len() >= 10 && alerts.len() >= 10);
    let panels =
        panels.iter().map(|it| it.replace("$__rate_interval", "1m").replace("$node", ".*"));
    // An alert's own result is empty while all is well, and a panel's may end in `or vector(0)`.
    let selector = Regex::new(
        r"\b(up|node:[\w:]+|(socklb|kubeproxy|rest_client|process|kube)_\w+)(\{[^}]*\})?",
    )?;
    let mut wanted = Vec::from_iter(panels);
    let selectors = alerts.iter().chain(&wanted).flat_map(|it| selector.find_iter(it));
    let selectors = Vec::from_iter(selectors.map(|it| it.as_str().to_owned()));
    wanted.extend(selectors.into_iter().filter(|it| !it.starts_with(FOREIGN)));

    in_lab(|lab| {
        let path = |name: &str| lab.sandbox.directory.join(name);
        fs::write(path("config.yaml"), data("config.yaml")?)?;
        fs::write(path("rules.yaml"), rules.to_string())?;
        fs::write(path("prometheus.yaml"), config.to_string())?;
        let _agent =
            lab.start_agent(NodeA, &["--config", &path("config.yaml").to_string_lossy()])?;
        let mut prometheus = lab[Outside].command("prometheus");
        prometheus.current_dir(&lab.sandbox.directory).args([
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=samples",
            &format!("--web.listen-address=127.0.0.1:{PROMETHEUS_PORT}"),
        ]);
        let _prometheus = Process::spawn(prometheus, lab.sandbox.log("prometheus"))?;
        wanted.iter().try_for_each(|query| {
            let encoded = String::from_iter(query.bytes().map(|byte| format!("%{byte:02x}")));
            eventually(query, seconds(30), || {
                let reply =
                    lab[Outside].get(PROMETHEUS_PORT, &format!("/api/v1/query?query={encoded}"))?;
                ensure!(reply.json()?["data"]["result"][0].is_object(), "{}", reply.body);
                Ok(())
            })
        })
    })
}
