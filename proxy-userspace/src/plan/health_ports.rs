//! The healthCheckNodePorts, on which load balancers ask whether this node has a backend.

use std::collections::{BTreeMap, HashMap, HashSet};

use proxy_common::{Family, HealthPort};

use super::{
    catalog::Catalog,
    frontends::cluster_ports,
    outliers::{Outlier, Outliers},
    slice_index::SliceIndex,
};
use crate::cluster::facts::{Name, Service, Slice};

#[derive(Default)]
pub struct HealthPorts {
    by_service: BTreeMap<Name, (u16, HealthPort)>,
    /// For each family, how many of a port's local endpoints do not answer. It is not kept in the
    /// kernel, so that it ends with the agent.
    dead: HashMap<Name, [i32; 2]>,
    changed: bool,
}

impl HealthPorts {
    pub fn replan(&mut self, name: &Name, catalog: &Catalog, outliers: Option<&Outliers>) {
        let planned = catalog.service(name).and_then(|service| {
            Some((
                service.exposure.as_ref()?.health_port?,
                answer(name, service, &catalog.slices_of(name)),
            ))
        });
        let old = match planned {
            Some(planned) => self.by_service.insert(name.clone(), planned),
            None => self.by_service.remove(name),
        };
        self.changed |= old != planned;
        self.count_dead(name, catalog, outliers);
    }

    fn count_dead(&mut self, name: &Name, catalog: &Catalog, outliers: Option<&Outliers>) {
        let service = catalog.service(name).filter(|_| self.by_service.contains_key(name));
        let dead = service.zip(outliers).map(|(service, outliers)| {
            Family::ALL
                .map(|family| dead_endpoints(service, &catalog.slices_of(name), family, outliers))
        });
        let old = match dead {
            Some(dead) => self.dead.insert(name.clone(), dead),
            None => self.dead.remove(name),
        };
        self.changed |= old != dead;
    }

    /// Takes the dead endpoints off the counts that the kernel has.
    pub fn discount(&self, ports: &mut HashMap<u32, HealthPort>) {
        for (name, dead) in &self.dead {
            let port =
                self.by_service.get(name).and_then(|(port, _)| ports.get_mut(&(*port).into()));
            let counts =
                port.into_iter().flat_map(|port| port.local_endpoints.iter_mut().zip(dead));
            counts
                .filter(|(count, _)| **count > 0)
                .for_each(|(count, dead)| *count = (*count - dead).max(0));
        }
    }

    pub fn take_changed(&mut self) -> bool {
        std::mem::take(&mut self.changed)
    }

    pub fn by_port(&self) -> HashMap<u32, HealthPort> {
        self.by_service.values().map(|&(port, answer)| (port.into(), answer)).collect()
    }
}

fn answer(name: &Name, service: &Service, slices: &[&Slice]) -> HealthPort {
    let count = |family| {
        if !service.cluster_ips.iter().any(|&address| Family::of(address) == family) {
            return HealthPort::NOT_IN_FAMILY;
        }
        let endpoints = slices
            .iter()
            .filter(|it| it.family == family && !it.ports.is_empty())
            .flat_map(|it| &it.endpoints);
        let addresses: HashSet<_> =
            endpoints.filter(|it| it.local && it.ready).map(|it| it.address).collect();
        addresses.len() as i32
    };
    // A load balancer must not send to a Service that has been left no frontend for it.
    let is_exposed = !service.ports.is_empty() && !service.cluster_ips.is_empty();
    let count = |family| if is_exposed { count(family) } else { 0 };
    HealthPort::new(&name.to_string(), &service.uid, Family::ALL.map(count))
}

/// A pod that only has one of its ports closed still counts, or the others would lose their traffic.
fn dead_endpoints(
    service: &Service,
    slices: &[&Slice],
    family: Family,
    outliers: &Outliers,
) -> i32 {
    let (mut silent, mut refusing, mut open) = (HashSet::new(), HashSet::new(), HashSet::new());
    let index = SliceIndex::new(slices);
    for (address, port) in cluster_ports(service).filter(|(it, _)| Family::of(*it) == family) {
        let candidates = index.candidates(address, port);
        for candidate in candidates.iter().filter(|it| it.endpoint.local && it.endpoint.ready) {
            let pods = match outliers.confirmed(candidate, port.protocol) {
                Some(Outlier { refuses: true, .. }) => &mut refusing,
                Some(_) => &mut silent,
                None => &mut open,
            };
            pods.insert(candidate.endpoint.address);
        }
    }
    silent.extend(refusing.difference(&open));
    silent.len() as i32
}
