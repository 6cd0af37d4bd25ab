//! The node's network namespaces and pods, as its processes show them. It needs no agent.

use std::{
    collections::{BTreeMap, HashMap},
    fs,
    net::{IpAddr, Ipv6Addr},
    sync::Arc,
};

use crate::{
    datapath::Inspection,
    host::{netns, network::Network, processes},
    pod_paths::{Cgroups, Identity, Netns},
};

/// The node's own network namespace, or a pod's.
#[derive(Clone, Debug)]
pub struct Namespace {
    pub netns: Netns,
    pub is_node: bool,
    /// The oldest process in it, which is the least likely to end while it is read.
    pub process: u32,
    pub identity: Identity,
    pub cookie: Option<u64>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Default)]
pub struct Workloads {
    pub namespaces: Vec<Namespace>,
    /// By the id of each cgroup that has a process. These include the pods on the host's network.
    cgroups: HashMap<u64, Identity>,
    /// Each process's cgroup.
    processes: HashMap<u32, u64>,
}

impl Workloads {
    /// With no `cgroups`, only the node's own namespace is known.
    pub fn scan(cgroups: Option<&Cgroups>, datapath: &Inspection) -> Self {
        let (us, mut found) = (std::process::id(), Self::default());
        let mut owners = BTreeMap::<Netns, (u32, Identity)>::new();
        for process in processes::oldest_first().unwrap_or_default() {
            let Some((cgroups, netns)) = cgroups.zip(Netns::of(process)) else { continue };
            let Some(leaf) = cgroups.leaf(process) else { continue };
            let identify = || cgroups.identify(process, netns).unwrap_or_default();
            let identity = found.cgroups.entry(leaf).or_insert_with(identify);
            found.processes.insert(process, leaf);
            // A process with no UID may only be visiting.
            let owner = owners.entry(netns).or_insert_with(|| (process, identity.clone()));
            if owner.1.uid.is_none() && identity.uid.is_some() {
                *owner = (process, identity.clone());
            }
        }
        if let Some(netns) = Netns::of(us) {
            owners.remove(&netns);
            found.namespaces.push(Namespace {
                netns,
                is_node: true,
                process: us,
                identity: Identity::default(),
                cookie: datapath.host().map(|host| host.netns_cookie),
                addresses: Network::read().iter().flat_map(Network::assigned).collect(),
            });
        }
        let cookies = datapath.netns_cookies();
        found.namespaces.extend(owners.into_iter().map(|(netns, (process, identity))| {
            let own = netns::cookie(format!("/proc/{process}/ns/net").as_ref()).ok();
            let cookie = own.or(cookies.get(&netns.0).copied());
            Namespace {
                netns,
                is_node: false,
                process,
                identity,
                cookie,
                addresses: addresses(process),
            }
        }));
        found
    }

    /// `None` if several have the address, as pods with tunnels of their own may.
    pub fn at(&self, address: IpAddr) -> Option<&Namespace> {
        let mut owners = self.namespaces.iter().filter(|it| it.addresses.contains(&address));
        owners.next().filter(|first| first.is_node || owners.next().is_none())
    }

    /// The namespace of a socket with this cookie, or else of the pod that has this cgroup.
    pub fn of_caller(&self, netns_cookie: u64, cgroup: u64) -> Option<&Namespace> {
        let identity = self.cgroups.get(&cgroup).filter(|it| **it != Identity::default());
        let all = || self.namespaces.iter();
        (all().find(|it| it.cookie == Some(netns_cookie)))
            .or_else(|| all().find(|it| Some(&it.identity) == identity))
    }

    pub fn pod(&self, uid: &str) -> Option<&Identity> {
        self.cgroups.values().find(|it| it.uid.as_deref() == Some(uid))
    }

    pub fn cgroup_of(&self, process: u32) -> Option<u64> {
        self.processes.get(&process).copied()
    }

    pub fn uid_of(&self, cgroup: u64) -> Option<&Arc<str>> {
        self.cgroups.get(&cgroup)?.uid.as_ref()
    }
}

/// Those of the process's namespace that reach beyond its link.
fn addresses(process: u32) -> Vec<IpAddr> {
    let read = |name| fs::read(format!("/proc/{process}/net/{name}")).unwrap_or_default();
    let (trie, list) = (read("fib_trie"), read("if_inet6"));
    let (trie, list) = (String::from_utf8_lossy(&trie), String::from_utf8_lossy(&list));
    // Each leaf's line is followed by one for each of its routes.
    let (mut leaf, mut found) = (None, Vec::new());
    for line in trie.lines().map(str::trim) {
        leaf = line.strip_prefix("|-- ").and_then(|it| it.parse::<IpAddr>().ok()).or(leaf);
        found.extend(leaf.filter(|_| line.starts_with("/32 host LOCAL")));
    }
    let v6 = list.lines().filter_map(|line| u128::from_str_radix(line.get(..32)?, 16).ok());
    found.extend(v6.map(Ipv6Addr::from).filter(|it| !it.is_unicast_link_local()).map(IpAddr::V6));
    found.retain(|address| !address.is_loopback());
    found.sort_unstable();
    found.dedup();
    found
}
