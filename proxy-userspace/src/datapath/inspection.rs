//! Reads a pinned datapath, whether or not an agent runs. It takes no lock and changes nothing.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs, io,
    net::IpAddr,
    path::Path,
};

use anyhow::{Context as _, Result, bail, ensure};
use proxy_common::{
    Balance, Counter, Flow, Frontend, Host, Interface, PodKey, PodRecord, ServiceOptions, State,
    Task,
};
use serde::Serialize;

use super::{
    attach::{
        cgroup,
        tc::{self, Point, Position},
    },
    bpf::{
        batch::Batched as _,
        link::Link,
        map::{Array, Hash},
        pins::Pins,
        program::Hook,
    },
    flows::{
        chores::{Census, Chores},
        limit::FlowLimit,
        release::OldFlows,
        table::Control,
    },
    instance::Instance,
    live::{HOST, PODS, TRAFFIC},
    socket_table::SocketTable,
    tables::trials::DsrFindings,
    tables::writer::{Capacity, Usage},
};
use crate::{
    cluster::peers::Peers,
    host::{
        netfilter::conflicts::Served,
        network::Network,
        topology::{Modes, Role},
    },
    plan::Target,
};

#[derive(Serialize)]
pub struct HookReading {
    pub name: String,
    /// `None` for a socket hook.
    pub role: Option<Role>,
    pub state: Position,
}

pub struct Inspection {
    pins: Pins,
    pub(super) instance: Instance,
}

impl Inspection {
    /// `None` if nothing is pinned there.
    pub fn open(directory: &Path) -> Result<Option<Self>> {
        match fs::read_dir(directory) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            Err(error) => bail!("cannot read {}: {error}; run as root", directory.display()),
            Ok(_) => {}
        }
        let pins = Pins::at(directory);
        // An install may remove the datapath while it is being opened.
        let instance = Instance::inherit(&pins).or_else(|_| Instance::inherit(&pins));
        let instance = instance.context("cannot read the datapath; use the agent's release of socklb, on a BPF file system that is mounted read-write")?;
        Ok(instance.map(|instance| Self { pins, instance }))
    }

    pub fn require(directory: &Path) -> Result<Self> {
        Self::open(directory)?.with_context(|| {
            format!(
                "there is no datapath in {}; start the agent, or set --pin-dir",
                directory.display()
            )
        })
    }

    /// Whether no other datapath has taken its place since it was opened.
    pub fn is_current(&self) -> bool {
        self.pins.current() == Some(self.instance.number)
    }

    pub fn state(&self) -> State {
        self.instance.tables.state()
    }

    pub fn host_sockets_only(&self) -> bool {
        self.instance.tables.node.host_sockets_only()
    }

    pub fn paths_by_pod(&self) -> bool {
        self.instance.tables.node.paths_by_pod()
    }

    /// What the annotation of the Service with this [`Set::service`] asks for.
    ///
    /// [`Set::service`]: proxy_common::Set::service
    pub fn wanted_path(&self, service: u64) -> Option<proxy_common::Path> {
        let options = self.instance.tables.node.service_options.written.get(&service)?;
        proxy_common::Path::from_code(options.path)
    }

    pub fn modes(&self) -> Modes {
        self.instance.tables.node.modes()
    }

    /// By [`Set::service`](proxy_common::Set::service).
    pub fn service_options(&self) -> &HashMap<u64, ServiceOptions> {
        &self.instance.tables.node.service_options.written
    }

    /// That of a [`Set::service`](proxy_common::Set::service).
    pub fn balance(&self, service: u64) -> Balance {
        let own =
            self.service_options().get(&service).and_then(|it| Balance::from_code(it.balance));
        own.unwrap_or(self.modes().balance)
    }

    pub fn peers(&self) -> Peers {
        self.instance.tables.node.peers.written()
    }

    pub fn dsr_findings(&self) -> DsrFindings {
        self.instance.tables.node.peers.findings()
    }

    pub fn has_node_ports(&self, address: IpAddr) -> bool {
        let address = if address.is_loopback() && address.is_ipv4() {
            proxy_common::Address::LOOPBACK_V4
        } else {
            address.into()
        };
        self.instance.tables.node.addresses.written.contains_key(&address)
    }

    pub fn targets(&self) -> Result<BTreeMap<Frontend, Target>> {
        self.instance.tables.targets()
    }

    pub fn usage(&self) -> Result<Usage> {
        let tables = &self.instance.tables;
        let sets = tables.sets()?;
        let runs: HashSet<_> = sets
            .iter()
            .flat_map(|(_, set)| set.runs())
            .map(|run| (run.offset, run.count))
            .collect();
        let backends = runs.iter().fold(0, |sum: u32, (_, count)| sum.saturating_add(*count));
        Ok(Usage {
            used: Capacity { frontends: sets.len() as u32, backends },
            capacity: tables.capacity(),
        })
    }

    /// `None` for the first release's datapath.
    fn flow_table(&self) -> Result<Option<(Chores, &Control)>> {
        let control =
            self.instance.live.flow_control.as_ref().filter(|_| self.instance.has_chores());
        let chores = || Chores::open(&self.pins.programs(self.instance.number));
        control.map(|control| Ok((chores()?, control))).transpose()
    }

    /// The flows that have not expired, and the limit.
    pub fn flows(&self) -> Result<(Census, FlowLimit)> {
        let Some((chores, control)) = self.flow_table()? else {
            let Some(mut old) = OldFlows::open(&self.instance.live.maps)? else {
                return Ok((Census::default(), FlowLimit(0)));
            };
            let count = old.unconverted()?.iter().filter(|it| it.kind != Flow::FOREIGN).count();
            return Ok((Census { transient: count as u32, ..Census::default() }, old.limit()));
        };
        let all = chores.sweep(Task::Count, control, 0)? + chores.sweep(Task::Count, control, 1)?;
        Ok((all, FlowLimit(control.read().limit as u32)))
    }

    /// Passes on each of them. Returns false if they moved to another table meanwhile, so that some
    /// may have been missed or passed twice.
    pub fn list_flows(&self, mut visit: impl FnMut(&Flow) -> Result<()>) -> Result<bool> {
        let Some((chores, control)) = self.flow_table()? else {
            let old = OldFlows::open(&self.instance.live.maps)?.map(|mut old| old.unconverted());
            return old.transpose()?.iter().flatten().try_for_each(visit).map(|()| true);
        };
        let (tables, current) = (control.read().tables, control.current());
        for place in [1 - current, current] {
            chores.list(control, place, &mut visit)?;
        }
        Ok(control.read().tables == tables && tables[1 - current as usize].slots == 0)
    }

    pub fn sockets(&self) -> Result<SocketTable> {
        SocketTable::open(&self.instance.live.maps)
    }

    /// Each frontend's [`Set::service_port`].
    ///
    /// [`Set::service_port`]: proxy_common::Set::service_port
    pub fn service_ports(&self) -> Result<HashMap<Frontend, u64>> {
        let sets = self.instance.tables.sets()?;
        Ok(sets.into_iter().map(|(frontend, set)| (frontend, set.service_port)).collect())
    }

    pub fn is_in_service_range(&self, address: IpAddr) -> bool {
        self.instance.tables.node.service_ranges().iter().any(|range| range.contains(&address))
    }

    /// Without the cluster's ServiceCIDRs, only NodePorts are known to be for outside clients.
    pub fn served(&self) -> Result<Served> {
        let (targets, ranges) = (self.targets()?, self.instance.tables.node.service_ranges());
        let exposed = targets.iter().filter_map(|(frontend, target)| {
            let is_cluster_ip = ranges.iter().any(|range| range.contains(&frontend.address.ip()));
            let is_external = frontend.node_port != 0 || !(ranges.is_empty() || is_cluster_ip);
            let backend = target.outside.first().filter(|_| is_external)?;
            Some((backend.socket_addr(), frontend.protocol))
        });
        Ok(Served::new(targets.keys().copied(), exposed))
    }

    /// Of the node's network namespace and its agent.
    pub fn host(&self) -> Option<Host> {
        self.instance.live.maps.optional::<Array<Host>>(&HOST).ok()??.get(&0, 0).ok()
    }

    /// The cookies of those pods' network namespaces that the agent has told apart, by their inodes.
    pub fn netns_cookies(&self) -> HashMap<u32, u64> {
        let pods = self.instance.live.maps.optional::<Hash<PodKey, PodRecord>>(&PODS);
        let records: Vec<_> =
            pods.ok().flatten().and_then(|it| it.entries().ok()).unwrap_or_default();
        let known = records.into_iter().filter(|(key, _)| key.netns_cookie != 0);
        known.map(|(key, record)| (record.netns_inode, key.netns_cookie)).collect()
    }

    /// Fails unless its programs report to `command`.
    pub fn require_watching(&self, command: &str) -> Result<()> {
        let Instance { live, programs, .. } = &self.instance;
        ensure!(
            live.maps.get(&TRAFFIC).is_some_and(|map| programs.use_map(map.id)),
            "the datapath is another release's, and does not report to this one; use that release's `socklb {command}`, or wait until the agent is ready"
        );
        Ok(())
    }

    pub fn counter(&self, counter: Counter) -> u64 {
        self.instance.live.counter(counter).unwrap_or(0)
    }

    /// The socket hooks, and then those of each interface that is up.
    pub fn hooks(&self) -> Result<Vec<HookReading>> {
        let programs = &self.instance.programs;
        let socket = |hook: Hook| {
            let (link, program) = (Link::open(&self.pins.hook(hook.name)).ok(), programs.get(hook));
            if link.is_none() && program.is_none() && cgroup::is_optional(hook) {
                return None;
            }
            let running = link.as_ref().and_then(cgroup::running_program);
            let is_attached = running.is_some_and(|id| program.is_none_or(|ours| ours.id == id));
            let state = if is_attached { Position::Attached } else { Position::Detached };
            Some(HookReading { name: hook.name.into(), role: None, state })
        };
        let mut hooks: Vec<_> = cgroup::HOOKS.into_iter().filter_map(socket).collect();
        for (index, link) in Network::read()?.links.into_iter().filter(|(_, link)| link.is_up) {
            let Some(interface) = self.instance.tables.node.interfaces.written.get(&index) else {
                continue;
            };
            let role = match interface.flags & (Interface::POD | Interface::MINOR) {
                0 => Role::Uplink,
                Interface::MINOR => Role::Other,
                _ => Role::Pod,
            };
            for point in Point::both(index) {
                let hook = tc::hook(point.direction);
                let Some(program) = programs.get(hook) else { continue };
                let Ok(state) = tc::position(point, program.id) else { continue };
                hooks.push(HookReading {
                    name: format!("{} {}", link.name, hook.name),
                    role: Some(role),
                    state,
                });
            }
        }
        Ok(hooks)
    }
}
