//! Reads a pinned datapath, whether or not an agent runs. It takes no lock and changes nothing.

use std::{
    collections::{BTreeMap, HashSet},
    fs, io,
    net::IpAddr,
    path::Path,
};

use anyhow::{Context as _, Result, bail};
use proxy_common::{Counter, Flow, Frontend, Interface, State, Task};
use serde::Serialize;

use super::{
    attach::{
        cgroup,
        tc::{self, Point, Position},
    },
    bpf::{link::Link, pins::Pins, program::Hook},
    flows::{chores::Chores, limit::FlowLimit, release::OldFlows},
    instance::Instance,
    tables::writer::{Capacity, Usage},
};
use crate::{
    host::{network::Network, topology::Role},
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

    /// How many Service flows have not expired, and the limit.
    pub fn flows(&self) -> Result<(u32, FlowLimit)> {
        let (instance, live) = (&self.instance, &self.instance.live);
        let Some(control) = live.flow_control.as_ref().filter(|_| instance.has_chores()) else {
            let Some(mut old) = OldFlows::open(&live.maps)? else { return Ok((0, FlowLimit(0))) };
            let count = old.unconverted()?.iter().filter(|it| it.kind != Flow::FOREIGN).count();
            return Ok((count as u32, old.limit()));
        };
        let chores = Chores::open(&self.pins.programs(instance.number))?;
        let all = chores.sweep(Task::Count, control, 0)? + chores.sweep(Task::Count, control, 1)?;
        Ok((all.established + all.transient, FlowLimit(control.read().limit as u32)))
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
