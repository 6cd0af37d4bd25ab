//! The plan for one Service.

use std::collections::BTreeMap;

use proxy_common::{Family, Forwarding, Frontend, Policy, Protocol};

use super::{
    catalog::Catalog,
    frontends::{FrontendKind, cluster_ports, frontends},
    guard::Refusal,
    key::service_port,
    outliers::Outliers,
    select::{self, Candidate},
    slice_index::SliceIndex,
    target::{Backends, Target},
};
use crate::cluster::facts::{Exposure, Name, Service, TrafficPolicy};

/// For each family, the Service ports whose Local policy leaves them no backend here.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stranded {
    pub internal: [u32; 2],
    pub external: [u32; 2],
}

impl Stranded {
    pub(super) fn replace(&mut self, old: Self, new: Self) {
        for family in Family::ALL.map(|family| family as usize) {
            self.internal[family] =
                self.internal[family] - old.internal[family] + new.internal[family];
            self.external[family] =
                self.external[family] - old.external[family] + new.external[family];
        }
    }
}

#[derive(Default)]
pub struct ServicePlan {
    pub targets: BTreeMap<Frontend, Target>,
    pub stranded: Stranded,
    /// The first frontend that it may not have.
    pub refused: Option<(Frontend, Refusal)>,
}

impl ServicePlan {
    pub fn new(
        name: &Name,
        service: &Service,
        catalog: &Catalog,
        outliers: Option<&Outliers>,
    ) -> Self {
        let mut plan = Self::without(None, name, service, catalog);
        let reduced = outliers.map(|_| Self::without(outliers, name, service, catalog));
        for (frontend, reduced) in reduced.into_iter().flat_map(|it| it.targets) {
            if let Some(whole) = plan.targets.get_mut(&frontend).filter(|it| **it != reduced) {
                *whole = Target { fallback: Some(whole.clone().into()), ..reduced };
            }
        }
        plan
    }

    fn without(
        outliers: Option<&Outliers>,
        name: &Name,
        service: &Service,
        catalog: &Catalog,
    ) -> Self {
        let (mut plan, slices) = (Self::default(), catalog.slices_of(name));
        let index = SliceIndex::new(&slices);
        let ranges =
            service.exposure.as_ref().map(|it| Family::ALL.map(|family| sources(it, family)));
        for (address, port) in cluster_ports(service) {
            let (family, candidates) = (Family::of(address), index.candidates(address, port));
            let is_ejected =
                |it: &Candidate<'_>| outliers.is_some_and(|all| all.ejects(it, port.protocol));
            let choose = |policy| match outliers {
                Some(_) => select::healthy(&candidates, policy, catalog.zone(), is_ejected),
                None => select::eligible(&candidates, policy, catalog.zone()),
            };
            let cluster = choose(TrafficPolicy::Cluster);
            let under = |policy, stranded: &mut [u32; 2]| {
                if policy == TrafficPolicy::Cluster {
                    return cluster.clone();
                }
                let local = choose(policy).or_twin(&cluster);
                stranded[family as usize] += u32::from(local.is_empty());
                local
            };
            let eligible = under(service.internal_policy, &mut plan.stranded.internal);
            let policy = service.exposure.as_ref().map_or(TrafficPolicy::Cluster, |it| it.policy);
            let outside = under(policy, &mut plan.stranded.external).or_twin(&eligible);
            // Where an ejected backend has to stay in, its UDP flows stay too.
            let is_left = |it: &Candidate<'_>| {
                is_ejected(it)
                    && outliers.is_some_and(|all| all.confirmed(it, port.protocol).is_some())
                    && [&cluster, &eligible, &outside]
                        .iter()
                        .all(|run| run.binary_search(&it.backend).is_err())
            };
            let serving = match port.protocol {
                Protocol::Tcp | Protocol::Sctp => Backends::default(),
                Protocol::Udp => select::serving(&candidates, is_left).or_twin(&cluster),
            };
            let internal = Target {
                sources: Backends::default(),
                outside: eligible.clone(),
                eligible: eligible.clone(),
                serving,
                policy: Policy {
                    affinity_seconds: service.affinity_seconds,
                    local: 0,
                    served_somewhere: (!cluster.is_empty()).into(),
                },
                service_port: service_port(name, family, port),
                fallback: None,
            };
            let external = Target {
                eligible: cluster.clone(),
                outside: outside.clone(),
                policy: Policy {
                    local: (policy == TrafficPolicy::Local).into(),
                    ..internal.policy
                },
                ..internal.clone()
            };
            let may_come_wrapped = catalog.unwraps()
                && policy == TrafficPolicy::Cluster
                && port.protocol != Protocol::Sctp
                && service.external_addresses().next().is_some();
            let mut addressed = external.clone();
            if may_come_wrapped {
                let serving = select::serving(&candidates, is_left);
                addressed.serving = select::with_nodes(&serving, &candidates);
                if service.forwarding_under(catalog.forwarding) == Forwarding::Dsr {
                    addressed.outside = select::with_nodes(&external.outside, &candidates)
                        .or_twin(&addressed.serving);
                }
            }
            for (kind, frontend) in frontends(service, address, port) {
                let target = match (kind, &ranges) {
                    (FrontendKind::ClusterIp, _) => internal.clone(),
                    (FrontendKind::NodePort, _) => external.clone(),
                    (FrontendKind::Balancer, Some(ranges)) => {
                        Target { sources: ranges[family as usize].clone(), ..addressed.clone() }
                    }
                    _ => addressed.clone(),
                };
                plan.offer(kind, frontend, target, catalog);
            }
        }
        plan
    }

    fn offer(&mut self, kind: FrontendKind, frontend: Frontend, target: Target, catalog: &Catalog) {
        match catalog.refusal(kind, &frontend) {
            Some(Refusal::Assigned) => {}
            Some(refusal) => self.refused = self.refused.or(Some((frontend, refusal))),
            None => drop(self.targets.insert(frontend, target)),
        }
    }
}

/// A family with no range of its own is open to all.
fn sources(exposure: &Exposure, family: Family) -> Backends {
    let ranges: Vec<_> = exposure
        .source_ranges
        .iter()
        .filter(|range| Family::of(range.addr()) == family)
        .copied()
        .collect();
    Backends::of_ranges(if ranges.iter().any(|range| range.prefix_len() == 0) {
        &[]
    } else {
        &ranges
    })
}
