//! What on this node would keep a client's packets from a backend.

use std::{fmt, fs, net::IpAddr};

use proxy_common::{BackendKey, Family, Frontend};

use super::{
    netfilter::{self, conflicts::Served},
    network::{Link, Network},
};

/// The sysctl that lets the node forward this family.
pub fn sysctl(family: Family) -> &'static str {
    match family {
        Family::V4 => "net.ipv4.ip_forward",
        Family::V6 => "net.ipv6.conf.all.forwarding",
    }
}

/// `None` if it cannot be read.
pub fn is_on(family: Family) -> Option<bool> {
    read(&sysctl(family).replace('.', "/"))
}

fn read(path: &str) -> Option<bool> {
    fs::read_to_string(format!("/proc/sys/{path}")).ok().map(|value| value.trim() != "0")
}

fn is_uplink(link: &Link, network: &Network) -> bool {
    link.addresses.iter().any(|it| network.sources.contains(&it.addr()))
}

fn pods_interfaces(network: &Network) -> impl Iterator<Item = &Link> {
    network
        .links
        .values()
        .filter(|link| link.is_up && link.peer.is_some() && !is_uplink(link, network))
}

/// The node does not forward a family.
pub struct Off {
    pub family: Family,
    sysctl: String,
}

impl Off {
    pub fn find(network: &Network) -> Vec<Self> {
        let pods = pods_interfaces(network)
            .map(|link| link.master.and_then(|it| network.links.get(&it)).unwrap_or(link));
        let links = network.links.values().filter(|link| is_uplink(link, network)).chain(pods);
        // Only IPv4 goes by the interface that a packet came in by.
        let mut own = links.map(|link| format!("net/ipv4/conf/{}/forwarding", link.name));
        let own = own.find(|path| read(path) == Some(false));
        let off = |family| {
            let all = (is_on(family) == Some(false)).then(|| sysctl(family).into());
            Some(Self { family, sysctl: all.or(own.clone().filter(|_| family == Family::V4))? })
        };
        // A single-stack node has no clients in the other family, whatever the Services have.
        let is_routable = |address: &IpAddr| match address {
            IpAddr::V4(it) => !it.is_loopback() && !it.is_link_local(),
            IpAddr::V6(it) => !it.is_loopback() && !it.is_unicast_link_local(),
        };
        let is_used = |family: &Family| {
            network.assigned().filter(is_routable).any(|it| Family::of(it) == *family)
        };
        Family::ALL.into_iter().filter(is_used).filter_map(off).collect()
    }

    /// Whether pods or outside clients are sent to backends that they cannot reach.
    pub fn stops_clients(&self, served: &Served, network: &Network) -> bool {
        let is_beyond = |backend| !network.assigned().any(|own| own == backend);
        let mut exposed = served.exposed.iter().map(|(backend, _)| backend.ip());
        exposed.any(|backend| Family::of(backend) == self.family && is_beyond(backend))
            || (pods_interfaces(network).next().is_some() && self.concerns(served.frontends.iter()))
    }

    pub fn concerns<'a>(&self, mut frontends: impl Iterator<Item = &'a Frontend>) -> bool {
        frontends.any(|it| Family::of(it.address.ip()) == self.family)
    }
}

impl fmt::Display for Off {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (sysctl, family) = (&self.sysctl, self.family.as_str());
        write!(
            f,
            "{sysctl} is 0, so pods and outside clients do not reach their backends over {family}; set it to 1"
        )
    }
}

/// Those of `backends` whose outside clients a firewall rule stops, each with that rule.
pub fn stopped(backends: &[BackendKey]) -> Vec<(BackendKey, String)> {
    let (Ok(chains), Ok(network)) = (netfilter::chains(), Network::read()) else {
        return Vec::new();
    };
    let firewall = netfilter::Firewall::new(&chains);
    let stops = |key: &BackendKey| {
        Some((
            *key,
            firewall.stops(netfilter::Probe::new(key.socket_addr(), key.protocol, &network))?,
        ))
    };
    backends.iter().filter_map(stops).collect()
}

/// The firewall rule that stops outside clients of the first of `backends`, if each is stopped by one.
pub fn rule_that_stops(backends: &[BackendKey]) -> Option<String> {
    let stopped = Some(stopped(backends)).filter(|stopped| stopped.len() == backends.len())?;
    stopped.into_iter().next().map(|(_, rule)| rule)
}
