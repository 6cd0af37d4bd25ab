//! Cuts a Service that does not fit down to a part of itself. What is left is planned as any other
//! Service is, so it goes on following its endpoints.

use std::{hash::BuildHasher, net::IpAddr};

use foldhash::HashSet;
use proxy_common::{Family, Frontend};

use super::{frontends::cluster_ports, slice_index::SliceIndex};
use crate::cluster::facts::{Endpoint, Port, Service, Slice};

/// The Service with only the ports and addresses that `had` has too.
pub fn to_frontends(service: &Service, had: &[Frontend]) -> Service {
    let ports = HashSet::from_iter(had.iter().map(|it| (it.port, it.protocol, it.node_port != 0)));
    let addresses = HashSet::from_iter(had.iter().map(|it| it.address.ip()));
    let known = |all: &[IpAddr]| all.iter().copied().filter(|it| addresses.contains(it)).collect();
    let port = |port: &Port| {
        let had =
            |number, is_node_port| ports.contains(&(number, port.protocol as u16, is_node_port));
        let node_port = if had(port.node_port, true) { port.node_port } else { 0 };
        had(port.number, false).then(|| Port { node_port, ..port.clone() })
    };
    let mut kept = Service {
        cluster_ips: known(&service.cluster_ips),
        ports: service.ports.iter().filter_map(port).collect(),
        ..service.clone()
    };
    if let Some(exposure) = &mut kept.exposure {
        (exposure.external_ips, exposure.balancer_ips) =
            (known(&exposure.external_ips), known(&exposure.balancer_ips));
    }
    kept
}

/// The slices with only as many endpoints as make `room` backends, though with one for each port.
/// `order` differs between nodes, so that together they still use all.
pub fn to_backends(
    service: &mut Service,
    slices: &[&Slice],
    room: usize,
    order: &impl BuildHasher,
) -> Vec<Slice> {
    let mut room = room.saturating_sub(2 * keep_ranges(service, room / 4));
    let (index, mut ports_of) = (SliceIndex::new(slices), vec![Vec::new(); slices.len()]);
    for (number, (address, port)) in cluster_ports(service).enumerate() {
        index.serving(address, port).for_each(|(place, _)| ports_of[place].push(number));
    }
    let mut all = Vec::from_iter(
        (slices.iter().enumerate())
            .flat_map(|(place, it)| it.endpoints.iter().map(move |it| (place, it))),
    );
    all.sort_by_cached_key(|(_, it)| {
        (!it.ready, !it.serving, !it.local, order.hash_one(it.address))
    });

    let mut kept: Vec<Vec<Endpoint>> = vec![Vec::new(); slices.len()];
    let (mut seen, mut covered) = (HashSet::default(), HashSet::default());
    all.retain(|&(place, endpoint)| {
        let is_needed =
            seen.insert(place) && ports_of[place].iter().any(|port| !covered.contains(port));
        if is_needed {
            covered.extend(ports_of[place].iter().copied());
            room = room.saturating_sub(ports_of[place].len());
            kept[place].push(endpoint.clone());
        }
        !is_needed
    });
    for (place, endpoint) in all {
        if let Some(left) = room.checked_sub(ports_of[place].len()) {
            room = left;
            kept[place].push(endpoint.clone());
        }
    }
    let slice = |(slice, endpoints): (&&Slice, Vec<_>)| Slice {
        service: slice.service.clone(),
        ports: slice.ports.clone(),
        endpoints: endpoints.into(),
        pod_names: Default::default(),
        ..**slice
    };
    slices.iter().zip(kept).map(slice).collect()
}

/// Returns how many source ranges are left. Each family keeps one, since with none it would be open to all.
fn keep_ranges(service: &mut Service, most: usize) -> usize {
    let Some(exposure) = &mut service.exposure else { return 0 };
    if exposure.source_ranges.len() > most {
        let of_family = |family| {
            exposure.source_ranges.iter().filter(move |it| Family::of(it.addr()) == family)
        };
        exposure.source_ranges = Family::ALL
            .into_iter()
            .flat_map(|it| of_family(it).take(most.max(2) / 2))
            .copied()
            .collect();
    }
    exposure.source_ranges.len()
}
