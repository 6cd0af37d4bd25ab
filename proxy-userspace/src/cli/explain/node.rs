//! What on this node keeps a frontend's clients from their backends, whatever its tables say.

use std::{cell::LazyCell, collections::BTreeSet, net::SocketAddr};

use anyhow::Result;
use proxy_common::{Address, Backend, BackendKey, Forwarding};

use super::story::Story;
use crate::{
    cli::output::some_of,
    control::{self, AgentReport, Comparison, Query},
    datapath::{HookReading, Inspection, Position},
    host::{
        forwarding::{self, Off},
        netfilter::conflicts::Served,
        network::Network,
        topology::Role,
    },
    plan::endpoints::Located,
};

/// Each costs two requests to the API server.
const MOST_COMPARED: usize = 8;

pub fn hooks(datapath: &Inspection, pods_need_hooks: bool) -> Result<Option<String>> {
    let is_vital = |it: &HookReading| match it.role {
        None | Some(Role::Uplink) => true,
        Some(Role::Pod) => pods_need_hooks,
        Some(Role::Other) => false,
    };
    let broken =
        datapath.hooks()?.into_iter().filter(|it| it.state != Position::Attached && is_vital(it));
    let broken =
        Vec::from_iter(broken.map(|it| format!("hook {} is detached or shadowed", it.name)));
    Ok((!broken.is_empty())
        .then(|| format!("{}, so some clients are not translated", some_of(&broken, 4))))
}

/// What only the agent can find out, such as another program that takes the calls first.
pub fn failing_checks(report: &AgentReport) -> impl Iterator<Item = String> {
    let failing = report.checks.iter().filter(|check| !check.ok);
    let of_traffic = failing.filter(|check| ["attach", "canary", "reach"].contains(&&*check.name));
    of_traffic.map(|check| check.reason.clone())
}

/// Forwarding, and for the frontends that outside clients dial, the firewall and the flow table.
pub fn obstacles(
    stories: &[Story],
    datapath: &Inspection,
    local_endpoints: impl FnOnce() -> Vec<Located>,
) -> Result<Vec<String>> {
    let is_external = |story: &&Story| match &story.api {
        Some(account) => account.kind != "ClusterIP",
        None => story.held.as_ref().is_some_and(|held| held.frontend.node_port != 0),
    };
    let exposed =
        stories.iter().filter(is_external).flat_map(|story| &story.held).flat_map(|held| {
            let backend = |it: &SocketAddr| Backend::new(it.ip().into(), it.port());
            held.leads
                .outside_backends
                .iter()
                .map(move |it| BackendKey::behind(&held.frontend, &backend(it)))
        });
    let exposed = Vec::from_iter(BTreeSet::from_iter(exposed));
    let held = || stories.iter().flat_map(|story| &story.held);
    let frontends = held().map(|it| it.frontend);
    let served =
        Served::new(frontends, exposed.iter().map(|key| (key.socket_addr(), key.protocol)));
    let network = Network::read()?;
    let off = Off::find(&network).into_iter().filter(|off| off.stops_clients(&served, &network));
    let mut problems = Vec::from_iter(off.map(|off| off.to_string()));
    if exposed.is_empty() {
        return Ok(problems);
    }
    let modes = Vec::from_iter(held().map(|it| it.forwarding));
    let is_own = |address: &Address| held().any(|it| it.frontend.address == *address);
    let failures = datapath.dsr_findings().concerning(is_own).failure_warning();
    problems.extend(failures.filter(|_| modes.contains(&Forwarding::Dsr)));
    let local = LazyCell::new(local_endpoints);
    let uses_stack = modes.contains(&Forwarding::Stack)
        || datapath.modes().stack_bound_uplinks(&network).is_some();
    let is_filtered = |backend: &BackendKey| {
        uses_stack || local.iter().any(|it| it.address == backend.address.ip())
    };
    let stopped = forwarding::stopped(&Vec::from_iter(exposed.into_iter().filter(is_filtered)));
    problems.extend(stopped.iter().take(1).map(|(backend, rule)| {
        format!("{rule} stops outside clients on their way to {backend}; accept them there, unless that is meant")
    }));
    let (flows, limit) = datapath.flows()?;
    problems.extend((limit.0 != 0 && flows.established >= limit.0).then(|| {
        "the flow table is full, so new clients on the packet path may be dropped; see `socklb flows --by client`".into()
    }));
    Ok(problems)
}

/// What has come of comparing the agent's Services with the API server's.
pub enum Agreement {
    Api,
    /// Only so many were compared.
    Partial(usize),
    Files,
    /// It differs, or cannot be asked.
    Doubted(String),
}

pub fn compare(services: &[String], report: &AgentReport) -> Agreement {
    let heard = report.cluster.map(|it| format!(", which was {:.0} s ago", it.heard_seconds_ago));
    let cannot = |cause| {
        let heard = heard.clone().unwrap_or_default();
        format!(
            "the kernel cannot be checked against the API: {cause}; it is compared only with what the agent last heard{heard}"
        )
    };
    for service in services.iter().take(MOST_COMPARED) {
        return Agreement::Doubted(match control::ask_plan(&Query::Compare(service.clone())) {
            Ok(Comparison::Same) => continue,
            Ok(Comparison::NoApi) => {
                match report.checks.iter().find(|it| it.name == "api" && (!it.ok || it.doubtful)) {
                    Some(check) => check.reason.clone(),
                    None => return Agreement::Files,
                }
            }
            Ok(Comparison::Different) => format!(
                "the API has another version of {service} than the agent, so the kernel is behind; `socklb status` says whether a watch is down"
            ),
            Ok(Comparison::Unanswered(cause)) => {
                cannot(format!("the API server cannot be reached ({cause})"))
            }
            Err(cause) => cannot(cause),
        });
    }
    if services.len() > MOST_COMPARED { Agreement::Partial(MOST_COMPARED) } else { Agreement::Api }
}
