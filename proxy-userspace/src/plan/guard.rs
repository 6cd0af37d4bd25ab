//! The addresses that a Service may not take as external ones. Whoever may create a Service could
//! otherwise capture traffic for any address (CVE-2020-8554).

use std::{
    collections::hash_map::Entry,
    net::{IpAddr, SocketAddr},
};

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use proxy_common::Frontend;

use super::frontends::FrontendKind;
use crate::cluster::facts::{Name, Service, Slice};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A ClusterIP that something on this node serves, as NodeLocal DNSCache does. It is no fault.
    Assigned,
    Special,
    ClusterIp,
    ApiServer,
    NotAllowed,
    NoneAllowed,
}

impl Refusal {
    pub fn cause(self) -> &'static str {
        match self {
            Self::Assigned => "that address is on one of this node's interfaces",
            Self::Special => "it is a loopback, link-local, multicast or unspecified address",
            Self::ClusterIp => "that address is a ClusterIP",
            Self::ApiServer => "that is the API server's own address and port",
            Self::NotAllowed => "it is outside --external-ip-ranges",
            Self::NoneAllowed => "the feature gate AllowServiceExternalIPs is off",
        }
    }
}

/// Each method that changes which addresses are allowed adds the Services it may concern to `dirty`.
#[derive(Default)]
pub struct Guard {
    /// `None` allows every externalIP.
    pub allowed: Option<Box<[IpNet]>>,
    /// How many Services have each.
    cluster_ips: HashMap<IpAddr, u32>,
    /// As the `kubernetes` Service's slices give them.
    api_endpoints: HashSet<SocketAddr>,
    /// Where this agent has reached the API server, perhaps through a load balancer.
    api_reached: HashSet<SocketAddr>,
    assigned: HashSet<IpAddr>,
    claimants: HashMap<IpAddr, HashSet<Name>>,
}

impl Guard {
    pub fn refusal(&self, kind: FrontendKind, frontend: &Frontend) -> Option<Refusal> {
        let (address, to) = (frontend.address.ip(), frontend.socket_addr());
        let is_allowed = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        match kind {
            FrontendKind::ClusterIp => {
                self.assigned.contains(&address).then_some(Refusal::Assigned)
            }
            FrontendKind::NodePort => None,
            _ if is_special(address) => Some(Refusal::Special),
            _ if self.cluster_ips.contains_key(&address) => Some(Refusal::ClusterIp),
            _ if frontend.is(proxy_common::Protocol::Tcp)
                && (self.api_endpoints.contains(&to) || self.api_reached.contains(&to)) =>
            {
                Some(Refusal::ApiServer)
            }
            FrontendKind::ExternalIp if self.allowed.as_deref().is_some_and(<[_]>::is_empty) => {
                Some(Refusal::NoneAllowed)
            }
            FrontendKind::ExternalIp if !self.allowed.as_deref().is_none_or(is_allowed) => {
                Some(Refusal::NotAllowed)
            }
            FrontendKind::ExternalIp | FrontendKind::Balancer => None,
        }
    }

    pub fn replace_service(
        &mut self,
        name: &Name,
        old: Option<&Service>,
        new: Option<&Service>,
        dirty: &mut HashSet<Name>,
    ) {
        for address in old.into_iter().flat_map(Service::external_addresses) {
            if let Entry::Occupied(mut claimants) = self.claimants.entry(address) {
                claimants.get_mut().remove(name);
                if claimants.get().is_empty() {
                    claimants.remove();
                }
            }
        }
        for address in new.into_iter().flat_map(Service::external_addresses) {
            self.claimants.entry(address).or_default().insert(name.clone());
        }
        for address in new.iter().flat_map(|service| &service.cluster_ips) {
            *self.cluster_ips.entry(*address).or_default() += 1;
            self.reconsider(address, dirty);
        }
        for address in old.iter().flat_map(|service| &service.cluster_ips) {
            if let Entry::Occupied(mut count) = self.cluster_ips.entry(*address) {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
            self.reconsider(address, dirty);
        }
    }

    /// The Service whose endpoints are the API servers.
    pub fn is_api_service(name: &Name) -> bool {
        (name.namespace(), name.name()) == ("default", "kubernetes")
    }

    pub fn api_endpoints_of(slices: &[&Slice]) -> HashSet<SocketAddr> {
        let of_slice = |slice: &&Slice| {
            let ports = slice.ports.iter();
            ports
                .flat_map(|port| slice.endpoints.iter().map(|it| (it.address, port.number).into()))
                .collect::<Vec<_>>()
        };
        slices.iter().flat_map(of_slice).collect()
    }

    pub fn set_api_endpoints(&mut self, endpoints: HashSet<SocketAddr>, dirty: &mut HashSet<Name>) {
        let old = std::mem::replace(&mut self.api_endpoints, endpoints);
        old.symmetric_difference(&self.api_endpoints)
            .for_each(|it| self.reconsider(&it.ip(), dirty));
    }

    pub fn reached_api(&mut self, at: SocketAddr, dirty: &mut HashSet<Name>) {
        let address = at.ip().to_canonical();
        if self.api_reached.insert((address, at.port()).into()) {
            self.reconsider(&address, dirty);
        }
    }

    /// Returns the ClusterIPs that have come or gone.
    pub fn set_assigned(&mut self, assigned: HashSet<IpAddr>) -> Vec<IpAddr> {
        let old = std::mem::replace(&mut self.assigned, assigned);
        old.symmetric_difference(&self.assigned)
            .filter(|it| self.cluster_ips.contains_key(it))
            .copied()
            .collect()
    }

    fn reconsider(&self, address: &IpAddr, dirty: &mut HashSet<Name>) {
        dirty.extend(self.claimants.get(address).into_iter().flatten().cloned());
    }
}

/// Link-local covers the clouds' metadata servers and NodeLocal DNSCache.
fn is_special(address: IpAddr) -> bool {
    let is_link_local = match address {
        IpAddr::V4(v4) => v4.is_link_local() || v4.is_broadcast(),
        IpAddr::V6(v6) => v6.is_unicast_link_local(),
    };
    is_link_local || address.is_loopback() || address.is_unspecified() || address.is_multicast()
}
