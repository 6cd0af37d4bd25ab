//! Which of a Service's slices serve each of its ports. A search for each port would take the
//! product of two sizes that one tenant chooses.

use std::net::IpAddr;

use proxy_common::{Backend, Family, Protocol};

use super::select::{self, Candidate};
use crate::cluster::facts::{Port, Slice};

type PortKey<'a> = (bool, Protocol, &'a str);

pub struct SliceIndex<'a> {
    pub slices: &'a [&'a Slice],
    /// Sorted. Each has the slice's place in `slices`, and its own number for the port.
    ports: Vec<(PortKey<'a>, usize, u16)>,
}

fn key(family: Family, port: &Port) -> PortKey<'_> {
    (family == Family::V6, port.protocol, &port.name)
}

impl<'a> SliceIndex<'a> {
    pub fn new(slices: &'a [&'a Slice]) -> Self {
        let mut ports = Vec::new();
        for (place, slice) in slices.iter().enumerate().filter(|(_, it)| !it.endpoints.is_empty()) {
            ports.extend(
                slice.ports.iter().map(|port| (key(slice.family, port), place, port.number)),
            );
        }
        // Of a slice's ports with one name, the first counts.
        ports.sort_by_key(|&(key, place, _)| (key, place));
        ports.dedup_by_key(|&mut (key, place, _)| (key, place));
        Self { slices, ports }
    }

    /// The places of the slices that serve `port` in the family of `address`, each with its number for it.
    pub fn serving(&self, address: IpAddr, port: &Port) -> impl Iterator<Item = (usize, u16)> {
        let wanted = key(Family::of(address), port);
        let from = &self.ports[self.ports.partition_point(|(key, ..)| *key < wanted)..];
        from[..from.partition_point(|(key, ..)| *key == wanted)]
            .iter()
            .map(|&(_, place, number)| (place, number))
    }

    pub fn candidates(&self, address: IpAddr, port: &Port) -> Vec<Candidate<'a>> {
        let mut candidates = Vec::new();
        for (place, number) in self.serving(address, port) {
            candidates.extend(self.slices[place].endpoints.iter().map(|endpoint| Candidate {
                backend: Backend::new(endpoint.address.into(), number),
                endpoint,
            }));
        }
        select::deduplicate(&mut candidates);
        candidates
    }
}
