//! Which endpoints get traffic. These are kube-proxy's rules.

use proxy_common::Backend;

use super::target::Backends;
use crate::cluster::facts::{Endpoint, Hint, TrafficPolicy};

/// An endpoint, at the port that its slice gives for one Service port.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub backend: Backend,
    pub endpoint: &'a Endpoint,
}

/// Keeps one candidate for each backend. A pod's address may be in two slices while it moves, or
/// belong to both a terminating pod and its successor.
pub fn deduplicate(candidates: &mut Vec<Candidate<'_>>) {
    candidates.sort_by_key(|&Candidate { backend, endpoint: e }| {
        (backend, e.terminating, !e.ready, !e.serving, !e.local)
    });
    candidates.dedup_by_key(|candidate| candidate.backend);
}

/// The backends for new connections.
pub fn eligible(
    candidates: &[Candidate<'_>],
    policy: TrafficPolicy,
    zone: Option<&str>,
) -> Backends {
    let in_scope = |endpoint: &Endpoint| policy == TrafficPolicy::Cluster || endpoint.local;
    let ready = |endpoint: &Endpoint| in_scope(endpoint) && endpoint.ready;
    let ready_endpoints = || candidates.iter().map(|c| c.endpoint).filter(|e| ready(e));

    if ready_endpoints().next().is_none() {
        return those(candidates, |e| in_scope(e) && e.serving && e.terminating);
    }
    if policy == TrafficPolicy::Cluster {
        let by_node = |endpoint: &Endpoint| endpoint.node_hint;
        let by_zone = |endpoint: &Endpoint| zone_hint(endpoint, zone);
        for hint in [&by_node as &dyn Fn(&Endpoint) -> Hint, &by_zone] {
            if ready_endpoints().all(|e| hint(e) != Hint::Absent)
                && ready_endpoints().any(|e| hint(e) == Hint::ForUs)
            {
                return those(candidates, |e| e.ready && hint(e) == Hint::ForUs);
            }
        }
    }
    those(candidates, ready)
}

/// [`eligible`] less the ejected. If that leaves none, other nodes' or zones' ready backends serve as
/// far as the policy allows, and failing those, nothing is ejected.
pub fn healthy(
    candidates: &[Candidate<'_>],
    policy: TrafficPolicy,
    zone: Option<&str>,
    is_ejected: impl Fn(&Candidate<'_>) -> bool,
) -> Backends {
    let planned = eligible(candidates, policy, zone);
    let mut others = Vec::from_iter(candidates.iter().copied().filter(|it| !is_ejected(it)));
    let kept = others.iter().map(|it| it.backend).filter(|it| planned.binary_search(it).is_ok());
    let kept = Backends::from_iter(kept);
    others.retain(|it| it.endpoint.ready);
    [kept, eligible(&others, policy, zone)].into_iter().find(|it| !it.is_empty()).unwrap_or(planned)
}

/// The backends that an existing UDP flow may stay with, whatever the policy and hints now say.
pub fn serving(candidates: &[Candidate<'_>], is_left: impl Fn(&Candidate<'_>) -> bool) -> Backends {
    // publishNotReadyAddresses makes endpoints that are ready without serving.
    let serves = |it: &&Candidate<'_>| (it.endpoint.serving || it.endpoint.ready) && !is_left(it);
    candidates.iter().filter(serves).map(|it| it.backend).collect()
}

/// The same backends, each with its node. `candidates` has them all, in order.
pub fn with_nodes(backends: &Backends, candidates: &[Candidate<'_>]) -> Backends {
    let chosen = candidates.iter().filter(|it| backends.binary_search(&it.backend).is_ok());
    chosen.map(|it| it.backend.on(it.endpoint.node_id())).collect()
}

fn zone_hint(endpoint: &Endpoint, zone: Option<&str>) -> Hint {
    match &endpoint.zone_hints {
        None => Hint::Absent,
        Some(hints) if hints.0.iter().any(|hint| Some(&**hint) == zone) => Hint::ForUs,
        _ => Hint::ForOthers,
    }
}

fn those(candidates: &[Candidate<'_>], keep: impl Fn(&Endpoint) -> bool) -> Backends {
    candidates.iter().filter(|c| keep(c.endpoint)).map(|c| c.backend).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::fixtures::endpoint;
    use TrafficPolicy::{Cluster, Local};

    /// Endpoints are written as in [`endpoint`]. This node is in zone `a`.
    #[rustfmt::skip]
    const CASES: &[(&str, TrafficPolicy, &[&str], &[u8])] = &[
        ("ready endpoints win", Cluster, &["1", "2 unready", "3 terminating"], &[1]),
        ("terminating ones are the fallback", Cluster, &["2 unready", "3 terminating"], &[3]),
        ("but only while they serve", Cluster, &["3 terminating stopped"], &[]),
        ("ready counts even without serving", Cluster, &["1 published", "3 terminating"], &[1]),
        ("Local keeps this node's", Local, &["1 local", "2"], &[1]),
        ("Local falls back by itself", Local, &["1 local terminating", "2"], &[1]),
        ("Local never leaves the node", Local, &["2", "3 terminating"], &[]),
        ("Local ignores hints", Local, &["1 local zone=b", "2 local zone=a"], &[1, 2]),
        ("zone hints narrow", Cluster, &["1 zone=a", "2 zone=b"], &[1]),
        ("one endpoint without disables them", Cluster, &["1 zone=a", "2 zone=b", "3"], &[1, 2, 3]),
        ("unless it is not ready", Cluster, &["1 zone=a", "2 zone=b", "3 unready"], &[1]),
        ("none for our zone disables them", Cluster, &["1 zone=b", "2 zone=c"], &[1, 2]),
        ("node hints come first", Cluster, &["1 node=us zone=b", "2 node=other zone=a"], &[1]),
        ("and give way to zones", Cluster, &["1 node=other zone=b", "2 node=other zone=a"], &[2]),
        ("also when one is missing", Cluster, &["1 node=us zone=b", "2 zone=a"], &[2]),
        ("the fallback ignores hints", Cluster, &["1 terminating zone=a", "2 terminating zone=b"], &[1, 2]),
        ("a successor beats a terminating twin", Cluster, &["1 terminating", "1 unready"], &[]),
    ];

    type Hosts = &'static [u8];

    /// With the hosts that are ejected.
    #[rustfmt::skip]
    const EJECTIONS: &[(&str, TrafficPolicy, &[&str], Hosts, Hosts)] = &[
        ("an ejected one is left out", Cluster, &["1", "2", "3"], &[2], &[1, 3]),
        ("the last ones stay", Cluster, &["1", "2"], &[1, 2], &[1, 2]),
        ("the rest of the zone serves", Cluster, &["1 zone=a", "2 zone=a", "3 zone=b"], &[1], &[2]),
        ("then other zones", Cluster, &["1 zone=a", "2 zone=b", "3 zone=c"], &[1], &[2, 3]),
        ("the zone comes after the node", Cluster, &["1 node=us zone=a", "2 node=other zone=a", "3 node=other zone=b"], &[1], &[2]),
        ("an ejection turns no hints on", Cluster, &["1 zone=a", "2 zone=b", "3"], &[3], &[1, 2]),
        ("terminating ones do not step in", Cluster, &["1", "2 terminating"], &[1], &[1]),
        ("but are ejected among themselves", Cluster, &["1 terminating", "2 terminating"], &[1], &[2]),
        ("Local is not widened", Local, &["1 local", "2"], &[1], &[1]),
        ("but keeps its other backends", Local, &["1 local", "2 local", "3"], &[1], &[2]),
    ];

    fn hosts(endpoints: &[&str], choose: impl Fn(&[Candidate<'_>]) -> Backends) -> Vec<u8> {
        let endpoints: Vec<_> = endpoints.iter().map(|text| endpoint(text)).collect();
        let mut candidates: Vec<_> = (endpoints.iter())
            .map(|endpoint| Candidate {
                backend: Backend::new(endpoint.address.into(), 80),
                endpoint,
            })
            .collect();
        deduplicate(&mut candidates);
        choose(&candidates).iter().map(|backend| backend.address.octets[15]).collect()
    }

    #[test]
    fn backends_are_chosen_by_kube_proxys_rules() {
        for &(name, policy, endpoints, expected) in CASES {
            assert_eq!(hosts(endpoints, |it| eligible(it, policy, Some("a"))), expected, "{name}");
        }
    }

    #[test]
    fn ejection_never_leaves_a_client_without_a_backend() {
        for &(name, policy, endpoints, ejected, expected) in EJECTIONS {
            let is_ejected = |it: &Candidate<'_>| ejected.contains(&it.backend.address.octets[15]);
            let chosen = hosts(endpoints, |it| healthy(it, policy, Some("a"), is_ejected));
            assert_eq!(chosen, expected, "{name}");
        }
    }
}
