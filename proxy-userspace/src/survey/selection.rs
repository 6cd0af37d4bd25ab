//! The filter that `flows`, `top` and `trace` take, and what it stands for on this node.

use std::{
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::Result;
use proxy_common::{Frontend, Set};

use super::{
    names::Names,
    workloads::{Namespace, Workloads},
};
use crate::{
    cluster::facts::Name,
    datapath::Inspection,
    plan::{endpoints::Scope, service_key},
    pod_paths::Netns,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Filter {
    /// A Service's, or else a pod's.
    Name(Name),
    Pod(Name),
    Address(IpAddr),
    End(SocketAddr),
    Port(u16),
}

impl FromStr for Filter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pod = text.strip_prefix("pod/").and_then(Name::parse);
        let filter = match parse_address(text) {
            // That is how a NodePort is printed.
            Some((Some(any), Some(port))) if any.is_unspecified() => Some(Self::Port(port)),
            Some((Some(address), None | Some(0))) => Some(Self::Address(address)),
            Some((Some(address), Some(port))) => Some(Self::End((address, port).into())),
            Some((None, port)) => port.map(Self::Port),
            None => pod.map(Self::Pod).or(Name::parse(text).map(Self::Name)),
        };
        filter.ok_or(
            "give a Service or pod such as default/web, an address, an address and port, or :PORT",
        )
    }
}

/// `ADDRESS`, `ADDRESS:PORT` or `:PORT`, also as the commands print a frontend.
pub fn parse_address(text: &str) -> Option<(Option<IpAddr>, Option<u16>)> {
    let suffixes = ["/TCP", "/UDP", "/SCTP", "/tcp", "/udp", "/sctp"];
    let text = suffixes.iter().find_map(|it| text.strip_suffix(it)).unwrap_or(text);
    if let Ok(end) = text.parse::<SocketAddr>() {
        return Some((Some(end.ip().to_canonical()), Some(end.port())));
    }
    match text.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => Some((Some(address.to_canonical()), None)),
        Err(_) => Some((None, Some(text.strip_prefix(':')?.parse().ok()?))),
    }
}

/// The filter names nothing that exists.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NoSuchName(String);

/// The sockets of one pod, or of the node.
#[derive(Clone, Copy, Debug, Default)]
pub struct Callers {
    pub netns: Option<Netns>,
    pub netns_cookie: Option<u64>,
    /// The pod's, which holds its containers'.
    pub cgroup: Option<u64>,
}

impl Callers {
    fn of(namespace: &Namespace) -> Self {
        let (netns, netns_cookie) = (Some(namespace.netns), namespace.cookie);
        Self { netns, netns_cookie, cgroup: namespace.identity.cgroup }
    }
}

/// Empty parts select everything.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// With its key.
    pub service: Option<(Name, u64)>,
    pub pod: Option<Name>,
    pub addresses: Vec<IpAddr>,
    pub port: Option<u16>,
    pub callers: Option<Callers>,
    /// For a pod whose addresses may be its node's: it is only ever a backend, of these Services.
    backend_of: Option<Vec<u64>>,
    /// One of the addresses has NodePorts.
    has_node_ports: bool,
}

impl Selection {
    pub fn new(
        filter: Option<Filter>,
        datapath: &Inspection,
        names: &mut Names<'_>,
    ) -> Result<Self> {
        let has_node_ports = match filter {
            Some(Filter::Address(address)) => datapath.has_node_ports(address),
            Some(Filter::End(end)) => datapath.has_node_ports(end.ip()),
            _ => false,
        };
        let all = Self { has_node_ports, ..Self::default() };
        let missing = |kinds: &str, name: &Name, names: &Names<'_>| {
            NoSuchName(match names.lack() {
                Some(cause) => format!(
                    "this node serves no {kinds} {name}, and pods' names are unknown, since {cause}; give an address"
                ),
                None => format!(
                    "there is no {kinds} {name} that this node knows; `socklb services` lists the Services, and other nodes' pods are known only as their endpoints"
                ),
            })
        };
        Ok(match filter {
            None => all,
            Some(Filter::Port(port)) => Self { port: Some(port).filter(|&it| it != 0), ..all },
            Some(Filter::End(end)) => {
                Self { addresses: vec![end.ip()], port: Some(end.port()), ..all }
            }
            Some(Filter::Address(address)) => {
                let callers = names.local().workloads.at(address).map(Callers::of);
                Self { addresses: vec![address], callers, ..all }
            }
            Some(Filter::Pod(name)) => {
                Self::of_pod(&name, names).ok_or_else(|| missing("pod", &name, names))?
            }
            Some(Filter::Name(name)) => {
                let key = service_key(&name);
                let is_served =
                    datapath.service_ports()?.values().any(|it| Set::service(*it) == key);
                if is_served || names.service(key).is_some() {
                    return Ok(Self { service: Some((name, key)), ..all });
                }
                Self::of_pod(&name, names).ok_or_else(|| missing("Service or pod", &name, names))?
            }
        })
    }

    fn of_pod(name: &Name, names: &Names<'_>) -> Option<Self> {
        let (local, wanted) = (names.local(), name.to_string());
        let workloads: &Workloads = &local.workloads;
        let is_its = |it: &&Namespace| local.pod(it, None).as_ref() == Some(&wanted);
        // A pod may have made further namespaces, which its first process is not in.
        let namespace = workloads.namespaces.iter().filter(is_its).min_by_key(|it| it.process);
        let uid = local.pods.iter().find(|(_, name)| **name == wanted).map(|(uid, _)| uid);
        let on_host = uid.and_then(|uid| workloads.pod(uid));
        let on_host = on_host.map(|it| Callers { cgroup: it.cgroup, ..Callers::default() });
        let endpoints = names.agent.endpoints(Scope::Pod(wanted.clone()));
        let mut addresses = Vec::from_iter(endpoints.iter().map(|it| it.address));
        let backend_of =
            namespace.is_none().then(|| endpoints.iter().map(|it| it.service).collect());
        addresses.extend(namespace.iter().flat_map(|it| &it.addresses));
        addresses.sort_unstable();
        addresses.dedup();
        let callers = namespace.map(Callers::of).or(on_host);
        (callers.is_some() || !addresses.is_empty()).then(|| Self {
            pod: Some(name.clone()),
            addresses,
            callers,
            backend_of,
            ..Self::default()
        })
    }

    fn has_end(&self, end: SocketAddr) -> bool {
        let is_any = self.addresses.is_empty() && self.pod.is_none();
        (is_any || self.addresses.contains(&end.ip()))
            && self.port.is_none_or(|it| it == end.port())
    }

    pub fn has_frontend(&self, frontend: &Frontend) -> bool {
        let is_of_family = |own: &&IpAddr| own.is_ipv4() == frontend.address.is_v4();
        let own = self.addresses.iter().find(is_of_family).filter(|_| self.has_node_ports);
        let address =
            own.filter(|_| frontend.node_port != 0).copied().unwrap_or(frontend.address.ip());
        self.backend_of.is_none() && self.has_end((address, frontend.port).into())
    }

    /// `service` is a key.
    pub fn has_backend(&self, service: u64, backend: SocketAddr) -> bool {
        self.has_end(backend) && self.backend_of.as_ref().is_none_or(|its| its.contains(&service))
    }

    /// Whether it has a connection of that Service.
    pub fn has(&self, service: u64, [client, frontend, backend]: [SocketAddr; 3]) -> bool {
        match self.service {
            Some((_, key)) => key == service,
            None if self.has_backend(service, backend) => true,
            None => self.backend_of.is_none() && (self.has_end(client) || self.has_end(frontend)),
        }
    }

    /// Whether its addresses alone would select too much.
    pub fn may_share_addresses(&self) -> bool {
        self.backend_of.is_some()
    }

    /// Whether it has all connections of this namespace, or of this pod.
    pub fn has_client(&self, netns: Netns, pod: Option<&str>) -> bool {
        self.callers.is_some_and(|callers| callers.netns == Some(netns))
            || self.pod.as_ref().is_some_and(|name| Some(&*name.to_string()) == pod)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_filter_may_be_written_as_the_commands_print_it() {
        let end = |text: &str| Filter::End(text.parse().unwrap());
        let address = |text: &str| Filter::Address(text.parse().unwrap());
        for (text, filter) in [
            ("10.0.0.1:80/TCP", end("10.0.0.1:80")),
            ("[::ffff:10.0.0.1]:80", end("10.0.0.1:80")),
            ("[fd00::1]", address("fd00::1")),
            ("::1", address("::1")),
            (":53", Filter::Port(53)),
            ("pod/a/b", Filter::Pod(Name::new("a", "b"))),
            ("pod/a", Filter::Name(Name::new("pod", "a"))),
            ("a/tcp", Filter::Name(Name::new("a", "tcp"))),
        ] {
            assert_eq!(text.parse(), Ok(filter), "{text}");
        }
        assert!(["web", ":70000", "", "a/"].iter().all(|text| text.parse::<Filter>().is_err()));
    }
}
