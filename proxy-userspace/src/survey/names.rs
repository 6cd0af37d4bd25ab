//! Names for what the kernel knows only by numbers. The agent has those of Services and pods.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    time::{Duration, Instant},
};

use serde::de::DeserializeOwned;

use super::workloads::{Namespace, Workloads};
use crate::{
    control::{self, AgentReport, Query, Unanswered},
    datapath::Inspection,
    host::cgroup::CgroupRoot,
    plan::{
        describe::Directory,
        endpoints::{Located, Scope},
    },
    pod_paths::{Cgroups, PodNames},
};

/// What lacks a name is looked for again, but no more often than this.
const RETRY: Duration = Duration::from_secs(2);
/// An address passes from pod to pod, so no name is believed for longer.
const LIFETIME: Duration = Duration::from_secs(20);

/// An agent that is hung is not asked again for a while, since each question would wait.
#[derive(Default)]
pub struct Agent(Cell<Option<Instant>>);

impl Agent {
    pub fn ask<T: DeserializeOwned>(&self, query: &Query) -> Result<T, String> {
        if self.0.get().is_some_and(|hung| hung.elapsed() < LIFETIME) {
            return Err(Unanswered::Hung.to_string());
        }
        control::ask_plan(query).inspect_err(|cause| {
            self.0.set((*cause == Unanswered::Hung.to_string()).then(Instant::now))
        })
    }

    pub fn endpoints(&self, scope: Scope) -> Vec<Located> {
        self.ask(&Query::Endpoints(scope)).unwrap_or_default()
    }

    fn pods_by_address(&self, scope: Scope) -> HashMap<IpAddr, String> {
        self.endpoints(scope).into_iter().filter_map(|it| Some((it.address, it.pod?))).collect()
    }
}

struct Cached<T>(T, Instant);

impl<T> Cached<T> {
    fn new(value: T) -> Self {
        Self(value, Instant::now())
    }

    fn find<F>(&mut self, find: impl Fn(&T) -> Option<F>, load: impl FnOnce() -> T) -> Option<F> {
        let found = find(&self.0);
        if self.1.elapsed() < if found.is_some() { LIFETIME } else { RETRY } {
            return found;
        }
        *self = Self::new(load());
        find(&self.0)
    }
}

/// What runs on this node.
pub struct Local {
    pub workloads: Workloads,
    pub pods: PodNames,
    /// For when the agent does not watch Pods.
    endpoints: HashMap<IpAddr, String>,
}

impl Local {
    fn read(agent: &Agent, cgroups: Option<&Cgroups>, datapath: &Inspection) -> Self {
        Self {
            workloads: Workloads::scan(cgroups, datapath),
            pods: agent.ask(&Query::Pods).unwrap_or_default(),
            endpoints: agent.pods_by_address(Scope::ThisNode),
        }
    }

    /// The pod that has `namespace`. On the host's network, the one that has `cgroup`.
    pub fn pod(&self, namespace: &Namespace, cgroup: Option<u64>) -> Option<String> {
        if namespace.is_node {
            return self.pods.get(self.workloads.uid_of(cgroup?)?).cloned();
        }
        let by_uid = namespace.identity.uid.as_ref().and_then(|uid| self.pods.get(uid));
        by_uid.or_else(|| namespace.addresses.iter().find_map(|it| self.endpoints.get(it))).cloned()
    }

    fn pod_at(&self, address: IpAddr) -> Option<String> {
        match self.workloads.at(address) {
            Some(namespace) => self.pod(namespace, None),
            None => self.endpoints.get(&address).cloned(),
        }
    }
}

/// Who made a system call.
#[derive(Default)]
pub struct CallerName {
    pub pod: Option<String>,
    /// Empty for the node itself.
    pub addresses: Vec<IpAddr>,
}

pub struct Names<'a> {
    pub agent: Agent,
    datapath: &'a Inspection,
    cgroups: Option<Cgroups>,
    services: Cached<Result<BTreeMap<u64, String>, String>>,
    /// By the Service's key.
    backends: HashMap<u64, Cached<HashMap<IpAddr, String>>>,
    local: Cached<Local>,
}

fn services(agent: &Agent) -> Result<BTreeMap<u64, String>, String> {
    agent.ask::<Directory>(&Query::Directory).map(|directory| directory.names)
}

impl<'a> Names<'a> {
    pub fn load(datapath: &'a Inspection) -> Self {
        let agent = Agent::default();
        let root = agent.ask::<AgentReport>(&Query::Report).ok().and_then(|it| it.cgroup_root);
        let root = CgroupRoot::open(root.as_deref().filter(|path| path.exists()));
        let cgroups = root.ok().as_ref().and_then(Cgroups::new);
        Self {
            services: Cached::new(services(&agent)),
            backends: HashMap::new(),
            local: Cached::new(Local::read(&agent, cgroups.as_ref(), datapath)),
            agent,
            datapath,
            cgroups,
        }
    }

    /// Why the agent gives no names, if it does not.
    pub fn lack(&self) -> Option<&str> {
        self.services.0.as_ref().err().map(String::as_str)
    }

    pub fn sees_pods(&self) -> bool {
        self.cgroups.is_some()
    }

    pub fn local(&self) -> &Local {
        &self.local.0
    }

    /// `key` is its [`service_key`](crate::plan::service_key).
    pub fn service(&mut self, key: u64) -> Option<String> {
        let find = |all: &Result<BTreeMap<_, _>, _>| all.as_ref().ok()?.get(&key).cloned();
        (key != 0).then(|| self.services.find(find, || services(&self.agent)))?
    }

    /// The pod behind one of that Service's backends.
    pub fn backend(&mut self, key: u64, address: IpAddr) -> Option<String> {
        let named = self.service(key).and_then(|service| {
            let load = || self.agent.pods_by_address(Scope::Service(service.clone()));
            let pods = self.backends.entry(key).or_insert_with(|| Cached::new(load()));
            pods.find(|pods| pods.get(&address).cloned(), load)
        });
        named.or_else(|| self.local().pod_at(address))
    }

    /// One of this node's pods. A slice can claim any address, so other nodes' are not named.
    pub fn client(&mut self, address: IpAddr) -> Option<String> {
        self.locally(|local| local.pod_at(address))
    }

    pub fn caller(&mut self, netns_cookie: u64, cgroup: u64) -> CallerName {
        let find = |local: &Local| {
            let namespace = local.workloads.of_caller(netns_cookie, cgroup)?;
            let addresses =
                if namespace.is_node { Vec::new() } else { namespace.addresses.clone() };
            Some(CallerName { pod: local.pod(namespace, Some(cgroup)), addresses })
        };
        self.locally(find).unwrap_or_default()
    }

    fn locally<F>(&mut self, find: impl Fn(&Local) -> Option<F>) -> Option<F> {
        self.local.find(find, || Local::read(&self.agent, self.cgroups.as_ref(), self.datapath))
    }
}
