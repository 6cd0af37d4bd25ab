//! What the health and metrics ports answer. kube-proxy's fields come first and keep their meaning.

use std::time::SystemTime;

use http::StatusCode;
use serde::{Serialize, Serializer};

use super::{
    http::{Reply, reply},
    metrics::Metrics,
    observations::Modes,
    status::Status,
    verdict::{Check, Finding, Probe, Verdict},
};
use crate::host::kube_proxy::OUR_MODE;

const TEXT: &str = "text/plain; charset=utf-8";
const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub fn health(path: &str, status: &Status, metrics: &Metrics) -> Reply {
    let probe = match path {
        "/livez" => Probe::Livez,
        "/healthz" => Probe::Healthz,
        "/readyz" => Probe::Readyz,
        _ => return reply(StatusCode::NOT_FOUND, TEXT, "try /healthz, /livez or /readyz\n"),
    };
    let verdict = status.verdict();
    let code = if verdict.passes(probe) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
    metrics.probed(probe, code);
    reply(
        code,
        "application/json",
        serde_json::to_vec(&Body::new(&verdict, probe)).unwrap_or_default(),
    )
}

pub fn metrics(path: &str, status: &Status, metrics: &Metrics) -> Reply {
    match path {
        "/metrics" => {
            reply(StatusCode::OK, OPEN_METRICS, metrics.render(&status.verdict(), status.view()))
        }
        "/proxyMode" => reply(StatusCode::OK, TEXT, OUR_MODE),
        // kube-proxy always says ok here. Whoever probes it means liveness.
        "/healthz" if status.verdict().passes(Probe::Livez) => reply(StatusCode::OK, TEXT, "ok"),
        "/healthz" => {
            reply(StatusCode::SERVICE_UNAVAILABLE, TEXT, "see /livez on the health port\n")
        }
        _ => reply(StatusCode::NOT_FOUND, TEXT, "try /metrics or /proxyMode\n"),
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Body<'a> {
    last_updated: String,
    current_time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    node_eligible: Option<bool>,
    healthy: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<Families>,
    generation: u64,
    generation_age_seconds: f64,
    #[serde(serialize_with = "by_name")]
    checks: &'a [Finding],
    warnings: &'a [String],
    modes: &'a Modes,
}

/// One set of tables serves both families, so these are always alike.
#[derive(Serialize)]
struct Families {
    #[serde(rename = "IPv4")]
    v4: FamilyStatus,
    #[serde(rename = "IPv6")]
    v6: FamilyStatus,
}

#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
struct FamilyStatus {
    last_updated: String,
    healthy: bool,
}

impl<'a> Body<'a> {
    fn new(verdict: &'a Verdict, probe: Probe) -> Self {
        let now = SystemTime::now();
        let written = |time: SystemTime| {
            humantime::format_rfc3339_nanos(time.max(SystemTime::UNIX_EPOCH)).to_string()
        };
        let committed =
            verdict.committed.filter(|_| verdict.generation > 0).map(|at| now - at.elapsed());
        let healthy = verdict.proxy_passes(probe);
        let family = committed.map(|at| FamilyStatus { last_updated: written(at), healthy });
        Self {
            last_updated: written(if verdict.passes(probe) {
                now
            } else {
                committed.unwrap_or(SystemTime::UNIX_EPOCH)
            }),
            current_time: written(now),
            node_eligible: (probe == Probe::Healthz).then(|| verdict.finding(Check::Node).is_ok()),
            healthy,
            status: family.map(|family| Families { v4: family.clone(), v6: family }),
            generation: verdict.generation,
            generation_age_seconds: verdict.generation_age.as_millis() as f64 / 1000.0,
            checks: &verdict.findings,
            warnings: &verdict.warnings,
            modes: &verdict.modes,
        }
    }
}

fn by_name<S: Serializer>(findings: &[Finding], serializer: S) -> Result<S::Ok, S::Error> {
    #[derive(Serialize)]
    struct Entry<'a> {
        ok: bool,
        reason: &'a str,
    }
    serializer.collect_map(
        findings.iter().map(|it| (it.check.name(), Entry { ok: it.is_ok(), reason: &it.reason })),
    )
}
