//! Whatever could be written against a release is still there: subcommands, flags, routes, JSON
//! fields, metrics, chart values, and the Service tables' pins and fields.

use std::{
    collections::BTreeSet,
    fs,
    process::{Command, Stdio},
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Agent,
    Family::V4,
    Lab,
    Place::*,
    build::Build,
    objects::{Endpoint, Service},
    patiently,
    traffic::{self, PATIENCE},
};
use regex_lite::Regex;
use serde_json::{Value, json};

use crate::{
    bpftool::{dump, table},
    fixture::*,
};

/// One line for each name that a user can rely on.
type Surface = BTreeSet<String>;

/// `samples` are in the release's surface, which shows that it was read properly.
fn expect_kept(released: &Surface, current: &Surface, samples: &[&str]) -> Result<()> {
    for sample in samples {
        ensure!(released.contains(*sample), "{sample:?} is not among {released:#?}");
    }
    let lost = Vec::from_iter(released.difference(current));
    ensure!(lost.is_empty(), "the release had these: {lost:#?}");
    Ok(())
}

/// Each field's path, with its type unless it is null.
fn add_fields(surface: &mut Surface, path: &str, value: &Value) {
    surface.insert(path.into());
    let kind = match value {
        Value::Null => return,
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(items) => {
            items.iter().for_each(|item| add_fields(surface, &format!("{path}[]"), item));
            "array"
        }
        Value::Object(fields) => {
            fields.iter().for_each(|(name, it)| add_fields(surface, &format!("{path}.{name}"), it));
            "object"
        }
    };
    surface.insert(format!("{path}: {kind}"));
}

/// From the completion script, which unlike the help has the hidden flags too.
fn command_line(build: Build) -> Result<Surface> {
    let script = Command::new(build.binary()?).args(["completions", "bash"]).output()?.stdout;
    let label = Regex::new(r"^ *(socklb\w*|-[\w-]+)\)$")?;
    let words = Regex::new(r#"(opts=|compgen -W )"([^"$]*)""#)?;
    let (mut surface, mut command, mut flag) = (Surface::new(), String::new(), String::new());
    for line in String::from_utf8(script)?.lines() {
        if let Some(found) = label.captures(line) {
            match &found[1] {
                name if name.starts_with('-') => flag = format!("{name}="),
                name => {
                    (command, flag) = (name.replace("__subcmd", "").replace("__", " "), "".into())
                }
            }
        } else if let Some(found) = words.captures(line) {
            let is_name = |word: &&str| !word.starts_with(['<', '[']);
            surface.extend(
                found[2].split(' ').filter(is_name).map(|it| format!("{command} {flag}{it}")),
            );
        }
    }
    Ok(surface)
}

#[test]
fn every_subcommand_flag_and_choice_is_still_there() -> Result<()> {
    let samples = ["socklb cleanup", "socklb trace --rate", "socklb run --socket-lb=host"];
    Build::releases().try_for_each(|release| {
        expect_kept(&command_line(release)?, &command_line(Build::Current)?, &samples)
    })
}

/// The values that the schema allows, and those that a template reads.
fn chart_values(build: Build) -> Result<Surface> {
    let (chart, mut surface) = (build.chart()?, Surface::new());
    let schema = serde_json::from_slice(&fs::read(chart.join("values.schema.json"))?)?;
    add_allowed(&mut surface, "allows ", &schema);
    let reference = Regex::new(r"\.Values(\.\w+)+")?;
    for template in fs::read_dir(chart.join("templates"))? {
        let text = fs::read_to_string(template?.path())?;
        surface.extend(reference.find_iter(&text).map(|it| format!("reads {}", it.as_str())));
    }
    Ok(surface)
}

fn add_allowed(surface: &mut Surface, path: &str, schema: &Value) {
    let kinds = schema["type"].as_array().cloned().unwrap_or_else(|| vec![schema["type"].clone()]);
    surface.extend(kinds.iter().filter_map(|kind| Some(format!("{path}: {}", kind.as_str()?))));
    for (name, inner) in schema["properties"].as_object().into_iter().flatten() {
        add_allowed(surface, &format!("{path}.{name}"), inner);
    }
}

#[test]
fn every_chart_value_is_still_taken_and_read() -> Result<()> {
    let samples = ["allows .rollout.maxUnavailable: string", "reads .Values.cleanup.drain"];
    Build::releases().try_for_each(|release| {
        expect_kept(&chart_values(release)?, &chart_values(Build::Current)?, &samples)?;
        let mut helm = Command::new("helm");
        helm.args(["template", "--kube-version=1.34.0", "--set=apiServers={a}", "--values"]);
        let output =
            helm.args([release.chart()?.join("values.yaml"), Build::Current.chart()?]).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    })
}

/// Each metric's type, and its labels with those of their values that the manual lists.
fn add_metrics(surface: &mut Surface, agent: &Agent) -> Result<()> {
    const OPEN_ENDED: [&str; 5] = ["code", "host", "map", "method", "verb"];
    let label = Regex::new(r#"(\w+)="([^"]*)""#)?;
    for line in agent.metrics()?.lines() {
        surface.extend(line.strip_prefix("# TYPE ").map(|it| format!("metric {it}")));
        let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) else {
            continue;
        };
        surface.extend(label.captures_iter(labels).map(|found| {
            let value = if OPEN_ENDED.contains(&&found[1]) { "*" } else { &found[2] };
            format!("metric {name} {}={value}", &found[1])
        }));
    }
    Ok(())
}

fn add_commands(surface: &mut Surface, lab: &Lab, build: Build, web: &Service) -> Result<()> {
    let explain = format!("explain {}", web.balancer(V4));
    for arguments in
        ["status", "services", "explain lab/web", "explain lab/thief", &explain, "doctor"]
    {
        let mut command = lab.socklb_of(build, NodeA)?;
        let output = command.args(arguments.split(' ')).arg("--json").output()?;
        surface.insert(format!("{arguments} ends with {}", output.status));
        add_fields(surface, arguments, &serde_json::from_slice(&output.stdout).context("no JSON")?);
    }
    // A line for each path.
    for (client, to) in [(A1, web.frontend(V4)), (Outside, web.balancer(V4))] {
        let mut trace = lab.socklb_of(build, NodeA)?;
        trace.args(["trace", "lab/web", "--json", "--count=1", "--duration=40s"]);
        let dial = || Ok(traffic::ask_tcp(&lab[client], to, PATIENCE).map(drop)?);
        let paced = || dial().inspect(|()| std::thread::sleep(seconds(1) / 20));
        let output =
            under_traffic("a trace", paced, || Ok(trace.stderr(Stdio::null()).output()?))?;
        add_fields(surface, &format!("trace {client}"), &serde_json::from_slice(&output.stdout)?);
    }
    Ok(())
}

/// What a node shows while it runs `build`. It is left with no datapath.
fn running(lab: &Lab, build: Build, web: &Service) -> Result<Surface> {
    let (mut surface, node) = (Surface::new(), &lab[NodeA]);
    let agent = lab.start_agent_of(build, NodeA, &[])?;
    await_pods(&agent, 2)?;
    patiently("the watches", || has(&agent.probe("/readyz")?.body, "every watch is up"))?;
    // A change brings out the metrics of a partial sync.
    let unready = Endpoint(B2, json!({"conditions": {"ready": false}}));
    for backends in [&[A2.into()][..], &[A2.into(), B1.into(), unready]] {
        web.set_backends(backends)?;
        await_backends(lab, web, &[A2, B1][..backends.len().min(2)])?;
    }

    let health_check = web.created["spec"]["healthCheckNodePort"].as_u64().context("no port")?;
    for route in ["/healthz", "/livez", "/readyz"] {
        add_fields(&mut surface, route, &agent.probe(route)?.expect(200)?.json()?);
    }
    add_fields(&mut surface, "healthCheckNodePort", &node.get(health_check as u16, "/")?.json()?);
    surface.insert(format!("/proxyMode {}", node.get(10249, "/proxyMode")?.body));
    add_commands(&mut surface, lab, build, web)?;
    add_metrics(&mut surface, &agent)?;
    for name in ["frontends", "sets", "backends", "state"] {
        add_fields(&mut surface, &format!("pin {name}"), &dump(node, &table(name))?[0]);
    }
    drop(agent);
    ensure!(lab.socklb_of(build, NodeA)?.arg("cleanup").output()?.status.success());
    Ok(surface)
}

#[test]
fn every_json_field_metric_and_table_field_is_still_there() -> Result<()> {
    let samples = [
        "/healthz.checks.canary.ok: boolean",
        "healthCheckNodePort.localEndpoints: number",
        "metric socklb_repairs_total kind=hooks",
        "metric kubeproxy_sync_proxy_rules_duration_seconds histogram",
        "pin sets.value.eligible.count: number",
        "trace outside.path: string",
    ];
    Build::releases().try_for_each(|release| {
        in_lab(|lab| {
            let spec = json!({
                "externalTrafficPolicy": "Local",
                "loadBalancerSourceRanges": ["172.30.0.0/24"],
            });
            let web = lab.api.balanced("web", 1, spec, &[A2])?;
            lab.api.service("sticky", json!({"sessionAffinity": "ClientIP"}), &[B1])?;
            // It is reported as a problem.
            lab.api.service("thief", json!({"externalIPs": ["10.96.0.1"]}), &[B1])?;
            let released = running(lab, release, &web)?;
            expect_kept(&released, &running(lab, Build::Current, &web)?, &samples)
        })
    })
}
