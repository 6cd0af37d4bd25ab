use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use clap::Args;
use proxy_common::Counter;
use serde::Serialize;
use serde_json::Value;

use super::{
    flags::Pins,
    output::{Format, Found, Page, UNCHECKED},
    pods,
};
use crate::{
    control::{self, AgentReport, CheckReport, ClusterReport, Comparison, Query, Unanswered},
    datapath::{HookReading, Inspection, Position},
    host::{clock, forwarding::Off, network::Network, topology::Role},
    outliers::OutlierReport,
    pod_paths::PodReport,
};

/// The agent confirms the tables twice a second, but for while it installs large ones.
const UNCONFIRMED: Duration = Duration::from_secs(5);

/// Say whether this node serves Services, from what the kernel holds
#[derive(Args)]
#[command(after_help = "\
Example:
  kubectl -n kube-system exec socklb-x7k2p -- socklb status

Exit codes: 0 healthy, 1 cannot read the kernel, 2 usage, 5 unhealthy, or the agent is dead or hung")]
pub struct Status {
    #[command(flatten)]
    pins: Pins,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    healthy: bool,
    verdict: String,
    checks: Vec<CheckReport>,
    warnings: Vec<String>,
    modes: Value,
    pods: Vec<PodReport>,
    outliers: Vec<OutlierReport>,
    cluster: Option<ClusterReport>,
    datapath: Option<Reading>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Reading {
    generation: u64,
    committed_seconds_ago: Option<f64>,
    confirmed_seconds_ago: Option<f64>,
    damaged: bool,
    hooks: Vec<HookReading>,
    tables: [Table; 3],
    decisions: BTreeMap<&'static str, u64>,
    #[serde(skip)]
    unforwarded: Vec<String>,
}

#[derive(Serialize)]
struct Table {
    name: &'static str,
    used: u32,
    capacity: u32,
}

impl Status {
    pub fn execute(self) -> Result<Found> {
        let report = control::ask::<AgentReport>(&Query::Report).map(with_api_tried);
        let datapath = self.read()?;
        let check = |name: &str, failure: Option<String>, fine: String| CheckReport {
            name: name.into(),
            ok: failure.is_none(),
            doubtful: false,
            unchecked: false,
            reason: failure.unwrap_or(fine),
        };
        let unconfirmed = datapath
            .as_ref()
            .and_then(|it| it.confirmed_seconds_ago)
            .filter(|&age| age > UNCONFIRMED.as_secs_f64());
        let agent = match &report {
            Err(Unanswered::Absent) if datapath.as_ref().is_some_and(|it| it.generation > 0) => Some("no agent runs, so Services are served as they last were; its log says why it ended".into()),
            Err(cause) => Some(cause.to_string()),
            // A failing canary explains it too, and has a check of its own.
            Ok(report) if report.checks.iter().any(|it| it.name == "canary" && !it.ok) => None,
            Ok(_) => unconfirmed.map(|age| format!("the agent is hung: it has not confirmed the tables for {age:.0} s")),
        };
        let kernel = datapath.as_ref().map_or_else(
            || {
                Some(format!(
                    "there is no datapath in {}; check --pin-dir",
                    self.pins.pin_dir.display()
                ))
            },
            Reading::failure,
        );
        let running = report
            .as_ref()
            .map(|it| format!("socklb {} runs on {}", it.version, it.node))
            .unwrap_or_default();
        let mut checks = vec![
            check("kernel", kernel, "the datapath is hooked and holds the Services".into()),
            check("agent", agent, running),
        ];
        let cluster = report.as_ref().ok().and_then(|it| it.cluster);
        let (agents, warnings, modes, pods, outliers) = report
            .map(|it| (it.checks, it.warnings, it.modes, it.pods, it.outliers))
            .unwrap_or_default();
        checks.extend(agents);
        checks.extend(datapath.iter().map(|it| {
            let off = (!it.unforwarded.is_empty()).then(|| it.unforwarded.join("; and "));
            check("forwarding", off, "it is on wherever pods and outside clients need it".into())
        }));

        // A drain is no fault of the proxy's.
        let failures = Vec::from_iter(
            checks.iter().filter(|it| !it.ok && it.name != "node").map(|it| it.reason.clone()),
        );
        let verdict = if failures.is_empty() {
            let but = if outliers.is_empty() { "" } else { ", but some backends do not answer" };
            checks.iter().find(|it| it.doubtful).map_or(
                format!("this node serves Services, and follows their changes{but}"),
                |warning| {
                    format!("this node serves Services, but may be behind: {}", warning.reason)
                },
            )
        } else {
            failures[..failures.len().min(2)].join("; and ")
        };
        let summary = Summary {
            healthy: failures.is_empty(),
            verdict,
            checks,
            warnings,
            modes,
            pods,
            outliers,
            cluster,
            datapath,
        };
        self.format.show(&summary, Summary::write)?;
        Ok(Found::trouble_if(!summary.healthy))
    }

    /// Tries again if it meets an install, which moves the hooks one by one.
    fn read(&self) -> Result<Option<Reading>> {
        let read = || {
            Inspection::open(&self.pins.pin_dir)?
                .map(|it| anyhow::Ok((Reading::of(&it)?, it.is_current())))
                .transpose()
        };
        if let Some((reading, true)) = read()?.filter(|(it, _)| it.failure().is_none()) {
            return Ok(Some(reading));
        }
        std::thread::sleep(Duration::from_millis(100));
        Ok(read()?.map(|(reading, _)| reading))
    }
}

impl Reading {
    fn of(datapath: &Inspection) -> Result<Self> {
        let (usage, (flows, flow_limit), hooks) =
            (datapath.usage()?, datapath.flows()?, datapath.hooks()?);
        let (state, age) = (datapath.state(), |ns| {
            clock::instant(ns).map(|at| at.elapsed().as_millis() as f64 / 1000.0)
        });
        Ok(Self {
            generation: state.generation,
            committed_seconds_ago: age(state.committed_ns),
            confirmed_seconds_ago: age(state.confirmed_ns),
            damaged: state.damaged != 0,
            hooks,
            tables: [
                Table {
                    name: "frontends",
                    used: usage.used.frontends,
                    capacity: usage.capacity.frontends,
                },
                Table {
                    name: "backends",
                    used: usage.used.backends,
                    capacity: usage.capacity.backends,
                },
                Table {
                    name: "flows",
                    used: flows.established + flows.transient,
                    capacity: flow_limit.0,
                },
            ],
            decisions: Counter::ALL
                .into_iter()
                .map(|it| (it.as_str(), datapath.counter(it)))
                .collect(),
            unforwarded: unforwarded(datapath)?,
        })
    }

    fn failure(&self) -> Option<String> {
        let is_vital = |hook: &&HookReading| hook.role.is_none_or(|role| role == Role::Uplink);
        let broken = Vec::from_iter(
            self.hooks
                .iter()
                .filter(is_vital)
                .filter(|it| it.state != Position::Attached)
                .map(|it| format!("hook {} is {}", it.name, word(it.state).to_lowercase())),
        );
        (!broken.is_empty())
            .then(|| broken.join(", "))
            .or(self.damaged.then(|| "the tables are damaged".into()))
            .or((self.generation == 0).then(|| "the datapath holds no Services yet".into()))
    }
}

/// A watch can be dead for some seconds before the agent knows, so the API server is asked now.
fn with_api_tried(mut report: AgentReport) -> AgentReport {
    let api = report.checks.iter_mut().find(|it| it.name == "api" && it.ok && !it.doubtful);
    if let Some(api) = api {
        (api.doubtful, api.reason) =
            match control::ask_plan(&Query::Compare("default/kubernetes".into())) {
                Ok(Comparison::NoApi) => {
                    (false, "the agent serves files, and can read them all".into())
                }
                Ok(Comparison::Unanswered(cause)) => {
                    (true, format!("the API server cannot be reached: {cause}"))
                }
                Ok(Comparison::Different) => {
                    (true, "the API server has changes that the agent has not heard of".into())
                }
                Ok(Comparison::Same) | Err(_) => return report,
            };
    }
    report
}

fn unforwarded(datapath: &Inspection) -> Result<Vec<String>> {
    let network = Network::read()?;
    let off = Off::find(&network);
    // Most nodes of one family do not forward the other, and need not read all their backends.
    let frontends = if off.is_empty() { Default::default() } else { datapath.service_ports()? };
    if !off.iter().any(|off| off.concerns(frontends.keys())) {
        return Ok(Vec::new());
    }
    let served = datapath.served()?;
    Ok(off
        .iter()
        .filter(|off| off.stops_clients(&served, &network))
        .map(ToString::to_string)
        .collect())
}

fn word(position: Position) -> &'static str {
    match position {
        Position::Attached => "attached",
        Position::Shadowed => "SHADOWED",
        Position::Detached => "DETACHED",
    }
}

impl Summary {
    fn write(&self, page: &mut Page) {
        page.line(format!(
            "{}: {}",
            if self.healthy { "HEALTHY" } else { "UNHEALTHY" },
            self.verdict
        ));
        page.section("Checks");
        let checks = self.checks.iter().map(|check| {
            let level = match (check.ok, check.doubtful) {
                (false, _) => "FAIL",
                (true, true) => "WARN",
                (true, false) if check.unchecked => UNCHECKED,
                (true, false) => "ok",
            };
            [level, &check.name, &check.reason].map(String::from)
        });
        page.table(
            2,
            checks.chain(self.warnings.iter().map(|it| ["WARN", "", it].map(String::from))),
        );
        if let Some(modes) = self.modes.as_object() {
            page.section("Modes");
            let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            page.table(
                2,
                modes
                    .iter()
                    .map(|(name, it)| [name.clone(), text(&it["value"]), text(&it["reason"])]),
            );
        }
        if !self.outliers.is_empty() {
            page.section("Backends that do not answer");
            page.table(
                2,
                self.outliers.iter().map(|it| {
                    [
                        it.state.as_str().into(),
                        it.service.clone(),
                        format!("{}/{}", it.backend, it.protocol),
                        it.evidence.clone(),
                    ]
                }),
            );
        }
        pods::write(page, &self.pods);
        let ago = |age: Option<f64>| {
            age.map_or("never".into(), |age| {
                format!("{} ago", humantime::format_duration(Duration::from_secs(age as u64)))
            })
        };
        if let Some(ClusterReport { digest, heard_seconds_ago }) = self.cluster {
            let heard = ago(Some(heard_seconds_ago));
            page.section(format!(
                "Cluster digest {digest}: the API server was last heard from {heard}"
            ));
        }
        let Some(datapath) = &self.datapath else { return };
        page.section(format!(
            "Generation {}: written {}, confirmed {}",
            datapath.generation,
            ago(datapath.committed_seconds_ago),
            ago(datapath.confirmed_seconds_ago)
        ));

        page.section("Hooks");
        let (pods, shown): (Vec<_>, Vec<_>) = datapath
            .hooks
            .iter()
            .partition(|it| it.role == Some(Role::Pod) && it.state == Position::Attached);
        let rows = shown.iter().map(|hook| {
            [word(hook.state), hook.role.map_or("socket", Role::as_str), &hook.name]
                .map(String::from)
        });
        page.table(
            2,
            rows.chain([[
                "attached".into(),
                "pod".into(),
                format!("{} hooks on pods' interfaces", pods.len()),
            ]]),
        );
        page.section("Tables");
        page.table(
            2,
            datapath
                .tables
                .iter()
                .map(|it| [it.name.into(), format!("{} of {}", it.used, it.capacity)]),
        );
        page.section("Decisions since the first install");
        page.table(
            2,
            datapath.decisions.iter().map(|(name, count)| [name.to_string(), count.to_string()]),
        );
    }
}
