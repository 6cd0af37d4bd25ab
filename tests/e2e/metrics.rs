//! The metrics, and the alerts, dashboard and reference that name them.

use std::{collections::BTreeSet, fs, process::Command};

use anyhow::{Result, ensure};
use lab::{
    CHECKOUT,
    Family::V4,
    Place::*,
    traffic::{self, PATIENCE},
};
use serde_json::json;

use crate::{fixture::*, growth::await_metric};

const PREFIXES: [&str; 4] = ["socklb_", "kubeproxy_", "rest_client_", "process_"];

/// The metrics named in `text`, without a histogram's suffixes.
fn names(text: &str) -> BTreeSet<String> {
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    let metrics = words
        .filter(|word| PREFIXES.iter().any(|prefix| word.starts_with(prefix) && word != prefix));
    metrics
        .map(|name| {
            ["_bucket", "_count", "_sum"]
                .iter()
                .find_map(|it| name.strip_suffix(it))
                .unwrap_or(name)
                .to_owned()
        })
        .collect()
}

fn promtool(arguments: &[&str]) -> Result<()> {
    let output = Command::new("promtool")
        .args(arguments)
        .current_dir(format!("{CHECKOUT}/deploy/monitoring"))
        .output()?;
    ensure!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}

#[test]
fn they_count_what_happens_and_are_all_documented() -> Result<()> {
    in_lab(|lab| {
        let (web, empty) = (service(lab, "web", &[B1])?, service(lab, "empty", &[])?);
        lab.api.service("local", json!({"internalTrafficPolicy": "Local"}), &[B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        assert_eq!(lab[NodeA].get(10249, "/proxyMode")?.expect(200)?.body, "socklb");

        traffic::spread(&lab[A1], web.frontend(V4), 7)?;
        (0..3).for_each(|_| {
            assert!(traffic::ask_tcp(&lab[A1], empty.frontend(V4), PATIENCE).is_err())
        });
        traffic::udp_socket(&lab[A1], empty.frontend(V4), PATIENCE)?
            .send_to(b"?", empty.frontend(V4))?;
        let now = lab[Control].sh("date -u +%Y-%m-%dT%H:%M:%SZ")?;
        let trigger = json!({"metadata": {"annotations": {"endpoints.kubernetes.io/last-change-trigger-time": now.trim()}}, "endpoints": []});
        lab.api.patch(&web.slice_path("main", V4), &trigger)?;
        agent.expect_health(GREEN)?;
        for (series, value) in [
            ("socklb_datapath_decisions_total{outcome=\"translated\"}", 7.0),
            ("socklb_datapath_decisions_total{outcome=\"refused\"}", 4.0),
            ("socklb_interfaces{role=\"pod\",state=\"hooked\"}", 2.0),
            ("socklb_generation", 2.0),
            ("socklb_hook_attached{hook=\"connect6\"}", 1.0),
            // Three dual-stack Services of two ports, and the API server's own.
            ("socklb_table_entries{table=\"frontends\"}", 13.0),
            ("kubeproxy_network_programming_duration_seconds_count{ip_family=\"IPv4\"}", 1.0),
            ("kubeproxy_sync_proxy_rules_duration_seconds_count{ip_family=\"IPv6\"}", 2.0),
            ("kubeproxy_sync_proxy_rules_endpoint_changes_pending", 0.0),
            (
                "kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family=\"IPv4\",traffic_policy=\"internal\"}",
                2.0,
            ),
            ("kubeproxy_proxy_healthz_total{code=\"200\"}", 1.0),
        ] {
            await_metric(&agent, series, |seen| seen == value)?;
        }
        assert!(
            agent.metric("socklb_generation_age_seconds")? < 2.0
                && agent.metric("process_resident_memory_bytes")? > 1e6
        );

        let samples = || {
            anyhow::Ok(
                agent
                    .metrics()?
                    .lines()
                    .filter(|line| !line.starts_with('#'))
                    .map(str::to_owned)
                    .collect::<Vec<_>>(),
            )
        };
        crate::node::await_node(lab, None, false)?;
        let before = samples()?;
        let last =
            (0..30).map(|number| service(lab, &format!("more-{number}"), &[B2])).last().unwrap()?;
        await_backends(lab, &last, &[B2])?;
        assert_eq!(samples()?.len(), before.len(), "labels grow with the cluster");

        let served = names(&before.join("\n"));
        let mut documented = names(&fs::read_to_string(format!("{CHECKOUT}/docs/metrics.md"))?);
        // These need --service-metrics.
        documented.retain(|name| !name.starts_with("socklb_service_"));
        assert_eq!(documented, served);
        Ok(())
    })
}

#[test]
fn the_alerts_pass_their_promtool_tests() -> Result<()> {
    promtool(&["check", "rules", "alerts.yaml"])?;
    promtool(&["test", "rules", "alerts.test.yaml"])
}
