//! What on this node would keep a client's packets from a backend.

use std::fs;

use proxy_common::{BackendKey, Family};

use super::{netfilter, network::Network};

/// The sysctl that lets the node forward this family.
pub fn sysctl(family: Family) -> &'static str {
    match family {
        Family::V4 => "net.ipv4.ip_forward",
        Family::V6 => "net.ipv6.conf.all.forwarding",
    }
}

/// `None` if it cannot be read.
pub fn is_on(family: Family) -> Option<bool> {
    let value = fs::read_to_string(format!("/proc/sys/{}", sysctl(family).replace('.', "/")));
    value.ok().map(|value| value.trim() != "0")
}

/// The firewall rule that stops outside clients of the first of `backends`, if each is stopped by one.
pub fn rule_that_stops(backends: &[BackendKey]) -> Option<String> {
    let (chains, network) = (netfilter::chains().ok()?, Network::read().ok()?);
    let firewall = netfilter::Firewall::new(&chains);
    let stops = |key: &BackendKey| {
        firewall.stops(netfilter::Probe::new(key.socket_addr(), key.protocol, &network))
    };
    backends.iter().map(stops).collect::<Option<Vec<_>>>()?.into_iter().next()
}
