//! Whether this node has routes to the cluster's backends.

use std::collections::BTreeMap;

use anyhow::Result;
use proxy_common::{Backend, BackendKey, Family, Protocol};

use super::findings::{Findings, Level};
use crate::{
    cli::output::{named, some_of},
    host::{probe::ProbeFailure, routes::Route},
    plan::endpoints::{Located, Place},
    survey::reachability::{self, Answer, Dialled},
};

/// Of the pods that only the default route leads to.
const NODES_PROBED: usize = 64;
const PROBED_ON_A_NODE: usize = 3;

pub fn examine(found: &mut Findings, endpoints: Option<&[Located]>) {
    match endpoints {
        None => found.skip("routes", "neither the API nor an agent gives the backends"),
        Some([]) => found.skip("routes", "no Service has a ready backend"),
        Some(endpoints) => {
            if let Err(error) = try_routes(found, endpoints) {
                found.note("routes", Level::Warn, &format!("{error:#}"));
            }
        }
    }
}

fn name_some(endpoints: &[&Located]) -> String {
    some_of(&Vec::from_iter(endpoints.iter().map(|it| named(it.address, &[it.pod.as_deref()]))), 4)
}

fn try_routes(found: &mut Findings, endpoints: &[Located]) -> Result<()> {
    let routes = reachability::routes(endpoints.iter().map(|it| it.address))?;
    let (mut unrouted, mut by_default) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (endpoint, route) in endpoints.iter().zip(routes) {
        match (route, endpoint.place) {
            (Route::Missing, _) => unrouted.push(endpoint),
            // Some clouds route pods themselves, so only a probe tells.
            (Route::Out { is_default: true, .. }, place @ (Place::Local | Place::Remote(_))) => {
                by_default
                    .entry((place, Family::of(endpoint.address) as u8))
                    .or_default()
                    .push(endpoint);
            }
            _ => {}
        }
    }
    let dialled = |it: &Located| {
        let key = BackendKey::new(&Backend::new(it.address.into(), it.tcp_port?), Protocol::Tcp);
        Some(Dialled { key, is_dns: false })
    };
    let nodes = by_default.values().map(|pods| {
        (pods, Vec::from_iter(pods.iter().filter_map(|it| dialled(it)).take(PROBED_ON_A_NODE)))
    });
    let nodes = Vec::from_iter(nodes.filter(|(_, probes)| !probes.is_empty()).take(NODES_PROBED));
    let mut answers =
        reachability::dial(&Vec::from_iter(nodes.iter().flat_map(|(_, it)| it.clone())))?
            .into_iter();
    let is_heard = |answer: &Answer| {
        matches!(answer, Answer::Answered | Answer::Failed(ProbeFailure::Refused))
    };
    let silent = nodes
        .iter()
        .filter(|(_, probes)| answers.by_ref().take(probes.len()).filter(is_heard).count() == 0);
    let silent = Vec::from_iter(silent.flat_map(|(pods, _)| pods.iter().copied()));

    if !unrouted.is_empty() {
        let text = format!(
            "this node has no route to {}; check the CNI's agent, and `ip route`",
            name_some(&unrouted)
        );
        found.note("routes", Level::Warn, &text);
    }
    if !silent.is_empty() {
        let text = format!(
            "this node has no route to {} but its default one, and no pod of that node answers; check the CNI's agent, `ip route`, and that node",
            name_some(&silent)
        );
        found.note("routes", Level::Warn, &text);
    }
    match by_default.len() - nodes.len() {
        _ if !unrouted.is_empty() || !silent.is_empty() => {}
        0 if nodes.is_empty() => found.ok("routes", "this node has one to each node's backends"),
        0 => found.ok("routes", "each node's backends have one of their own, or answer by the default one"),
        rest => found.skip("routes", &format!("{rest} more nodes' pods take the default route, and were not probed. The others have a route, or answer")),
    }
    Ok(())
}
