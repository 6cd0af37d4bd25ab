//! The agent's handle on the datapath.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use proxy_common::{Counter, Forwarding, Frontend, HealthPort, Set, State};
use tracing::warn;

use super::{
    attach::{
        cgroup::{CgroupHooks, HookState},
        tc::{SharedTcHooks, TcHooks},
    },
    bpf::{
        loader,
        map::{MapSpec, Maps},
        pins::{Busy, PinDir},
        program::Hook,
    },
    canary::{self, Canary},
    flows::{keeper::FlowKeeper, limit::FlowLimit, specs::CONTROL},
    holding::{Holding, Owned},
    install::{self, Contents, Installer},
    instance::Instance,
    live::{BACKEND_STATS, COUNTERS, PODS, PORT_FILTER, SIGHTINGS, SUSPECTS, UdpMaps},
    pod_table::PodTable,
    stats_table::StatsTable,
    succession,
    tables::{
        backlog::Backlog,
        trials::DsrFindings,
        writer::{Usage, WriteError},
    },
};
use crate::{
    host::{cgroup::CgroupRoot, memory::Memory, network::Network, topology::Topology},
    plan::{Plan, Size},
};

/// How long an install may spend on pods that have no hooks yet. The checks take on the rest.
const INSTALL_BUDGET: Duration = Duration::from_secs(1);
const UNKNOWN: &str = "the datapath is not known yet";

pub struct Datapath {
    pins: PinDir,
    cgroup_hooks: CgroupHooks,
    tc_hooks: SharedTcHooks,
    topology: Topology,
    flows: FlowLimit,
    memory: Memory,
    /// The id of the `flow_control` map that a keeper has been made for.
    kept_flows: Option<u32>,
    /// The ids of the maps that a [`PodTable`] has been made for.
    kept_pods: Option<[u32; 2]>,
    /// The same for a [`StatsTable`].
    kept_stats: Option<[u32; 4]>,
    canary: Canary,
    holding: Holding,
}

impl Datapath {
    /// Takes over what an earlier agent left. If that serves no Service, installs an empty
    /// datapath, which tries everything that a real one needs.
    pub fn open(
        pins: PinDir,
        cgroup: CgroupRoot,
        network: &Network,
        topology: Topology,
        flows: FlowLimit,
    ) -> Result<Self> {
        loader::lift_limits();
        pins.prove_writable()?;
        let memory = Memory::find(&cgroup);
        let cgroup_hooks = CgroupHooks::adopt(&pins, cgroup);
        let inherited = Instance::inherit(&pins).unwrap_or_else(|error| {
            warn!("the pinned datapath keeps serving unverified until the first lists: {error:#}");
            None
        });
        if let Some(cgroup) = cgroup_hooks.shared_cgroup() {
            match canary::is_tended() {
                Some(true) => return Err(Busy(cgroup.to_owned()).into()),
                Some(false) => bail!(
                    "{} has socklb's hooks from another --pin-dir; use that one, or run `socklb cleanup` on it",
                    cgroup.display()
                ),
                None => {}
            }
        }
        let (serves, holding) = match inherited {
            Some(instance) => {
                (instance.tables.generation() > 0, Holding::Inherited(instance.into()))
            }
            None => (cgroup_hooks.any_attached(), Holding::Unknown),
        };
        let mut datapath = Self {
            tc_hooks: SharedTcHooks::new(
                TcHooks::adopt(&pins, network)?,
                pins.clone(),
                topology.clone(),
            ),
            pins,
            cgroup_hooks,
            topology: topology.clone(),
            flows,
            memory,
            kept_flows: None,
            kept_pods: None,
            kept_stats: None,
            canary: Canary::new(),
            holding,
        };
        datapath.set_topology(topology);
        if let Some(instance) = datapath.holding.instance() {
            datapath.tc_hooks.switch_to(instance.number, None);
        }
        if !serves {
            datapath.replace(&Plan::new(Size::default()), 0)?;
        }
        Ok(datapath)
    }

    /// Takes effect at the next write or install, or at once in tables that take no other changes.
    pub fn set_topology(&mut self, mut topology: Topology) {
        topology.node_port_addresses.get_or_insert_with(|| self.node_port_addresses());
        topology.host_sockets_only = (topology.host_sockets_only)
            .or_else(|| Some(self.holding.instance()?.tables.node.host_sockets_only()));
        if let Some(instance) = self.holding.instance() {
            topology.service_ranges.get_or_insert_with(|| instance.tables.node.service_ranges());
            topology.peers.get_or_insert_with(|| instance.tables.node.peers.written().into());
            topology.pod_ranges = topology.pod_ranges.or(instance.tables.node.pod_ranges());
        }
        self.tc_hooks.set_topology(topology.clone());
        self.topology = topology;
        if !self.is_synced()
            && let Some(instance) = self.holding.instance_mut()
            && let Err(error) = instance.tables.node.follow(&self.topology)
        {
            warn!("new interfaces and addresses wait for the first lists: {error}");
        }
    }

    /// The container's, in bytes.
    pub fn memory_limit(&self) -> Option<u64> {
        self.memory.limit()
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    /// Installs fresh tables that hold `plan`. On failure the running ones go on serving.
    pub fn install(&mut self, plan: &Plan) -> Result<()> {
        self.replace(plan, self.generation() + 1)
    }

    fn replace(&mut self, plan: &Plan, generation: u64) -> Result<()> {
        // Live state is found by its pins, so one that was just removed must be back first.
        self.restore_pins()?;
        let contents = Contents {
            plan,
            topology: &self.topology,
            flows: self.flows,
            memory: &self.memory,
            generation,
        };
        let mut installer =
            Installer { pins: &self.pins, hooks: &mut self.cgroup_hooks, canary: &mut self.canary };
        let owned = installer.install(&contents, &mut self.holding)?;
        let number = owned.instance.number;
        self.holding = Holding::Owned(owned.into());
        // No canary covers these, so they move last. The next check reports what fails.
        if generation > 0 && !self.knows_strays() {
            self.succeed_kube_proxy(number);
        } else {
            self.tc_hooks.switch_to(number, Some(INSTALL_BUDGET));
        }
        if let Err(error) = install::remove_leftovers(&self.pins, number) {
            warn!("{error:#}");
        }
        Ok(())
    }

    fn knows_strays(&self) -> bool {
        let control = self.holding.instance().and_then(|it| it.live.flow_control.as_ref());
        control.is_some_and(|control| control.knows_strays())
    }

    /// Moves the TC hooks. Its rules may go on opening connections until then, so conntrack is read
    /// on both sides of that.
    fn succeed_kube_proxy(&mut self, number: u64) {
        let mut keeper = self.open_flow_keeper();
        let mut adopt = |this: &Self| {
            let tables = &this.holding.instance().context(UNKNOWN)?.tables;
            let keeper = keeper.as_mut().map_err(|error| anyhow!("{error:#}"))?;
            let hook_pods = || this.tc_hooks.hook_older_pods(INSTALL_BUDGET);
            succession::adopt_connections(keeper, tables, &this.topology, hook_pods)
        };
        let before = adopt(self);
        self.tc_hooks.switch_to(number, Some(INSTALL_BUDGET));
        if let Err(error) = before.and(adopt(self)) {
            warn!("connections that are older than the agent may be reset: {error:#}");
        }
        if let Ok(keeper) = &keeper
            && let Err(error) = succession::forget_ended(keeper)
        {
            warn!("a client that uses a port again may be refused once: {error:#}");
        }
        let control = self.holding.instance().and_then(|it| it.live.flow_control.as_ref());
        control.inspect(|control| control.set_knows_strays());
    }

    fn open_flow_keeper(&self) -> Result<FlowKeeper> {
        let instance = self.holding.instance().context(UNKNOWN)?;
        FlowKeeper::open(
            &instance.live.maps,
            &self.pins.programs(instance.number),
            self.flows,
            self.memory.clone(),
        )
    }

    /// A keeper for the flow table, once: when it serves Services and all hooks have its programs.
    pub fn take_flow_keeper(&mut self) -> Result<Option<FlowKeeper>> {
        let instance = self.holding.instance().filter(|it| it.has_chores() && self.knows_strays());
        let table = instance.and_then(|it| it.live.maps.get(&CONTROL)).map(|map| map.id);
        if table.is_none() || table == self.kept_flows {
            return Ok(None);
        }
        let keeper = self.open_flow_keeper()?;
        self.kept_flows = table;
        Ok(Some(keeper))
    }

    /// The pods' table, once. The first release's datapath has none.
    pub fn take_pod_table(&mut self) -> Result<Option<PodTable>> {
        open_once(&self.holding, [&PODS, &SIGHTINGS], &mut self.kept_pods, PodTable::open)
    }

    /// The same for the backends' statistics.
    pub fn take_stats_table(&mut self) -> Result<Option<StatsTable>> {
        let specs = [&BACKEND_STATS, &SUSPECTS, &PORT_FILTER, &COUNTERS];
        open_once(&self.holding, specs, &mut self.kept_stats, StatsTable::open)
    }

    /// Keeps the ejections in force for a few more seconds, if they are this agent's.
    pub fn renew_ejections(&mut self) {
        if let Holding::Owned(owned) = &mut self.holding {
            owned.keeper.renew_ejections(&mut owned.instance.tables);
        }
    }

    /// Whether only a fresh datapath would free the previous release's flow table.
    pub fn holds_converted_flows(&self) -> bool {
        self.holding.instance().is_some_and(|it| it.has_chores() && it.live.has_converted())
    }

    /// Whether [`Self::write`] can be used: the tables are ours, and filled from a real plan.
    pub fn is_synced(&self) -> bool {
        matches!(self.holding, Holding::Owned(_)) && self.generation() > 0
    }

    fn generation(&self) -> u64 {
        self.holding.instance().map_or(0, |instance| instance.tables.generation())
    }

    /// Writes the backlog as one generation. What fails stays in it, and the rest goes on.
    pub fn write(&mut self, plan: &Plan, backlog: &mut Backlog) -> Result<(), WriteError> {
        let Holding::Owned(owned) = &mut self.holding else { return Err(WriteError::Full) };
        owned.keeper.write(&mut owned.instance.tables, plan, &self.topology, backlog)
    }

    /// Compares the next part of the tables with what was written. The error is the damage found.
    pub fn audit_step(&mut self) -> Result<()> {
        match &mut self.holding {
            Holding::Owned(owned) => owned.keeper.audit_step(&mut owned.instance.tables),
            Holding::Inherited(instance) if instance.tables.state().damaged != 0 => {
                bail!("an earlier agent found these tables damaged")
            }
            Holding::Inherited(_) | Holding::Unknown => Ok(()),
        }
    }

    /// Moves what the programs have logged into the agent's log.
    pub fn forward_log(&mut self) {
        if let Holding::Owned(owned) = &mut self.holding {
            owned.log.flush();
        }
    }

    /// Fails if a program ahead of ours takes real Services for itself, which the canary would not
    /// show. Only UDP can be dialled without sending anything.
    pub fn find_shadow(&self, plan: &Plan) -> Result<()> {
        let Some(instance) = self.holding.instance().filter(|_| self.is_synced()) else {
            return Ok(());
        };
        let served = |frontend: &Frontend| {
            frontend.node_port == 0
                && (instance.tables.set(frontend))
                    .is_some_and(|it| it.sources.count == 0 && it.eligible.count != 0)
        };
        let Some(frontend) = plan.targets().map(|(it, _)| *it).find(|it| it.is_udp() && served(it))
        else {
            return Ok(());
        };
        let any: IpAddr = if frontend.address.is_v4() {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        let Ok(socket) = UdpSocket::bind((any, 0)) else { return Ok(()) };
        // Even with no route to the backend, the hook has run.
        let _ = socket.connect(frontend.socket_addr());
        ensure!(
            instance
                .live
                .peer(&socket)
                .is_some_and(|peer| peer.frontend == frontend && peer.backend.port != 0),
            "our connect hook is shadowed: another program takes Services first; find it with `bpftool cgroup show` and remove it"
        );
        Ok(())
    }

    /// Asks the kernel about each hook, and puts back those that are not ours.
    pub fn mend_cgroup_hooks(&mut self) -> Vec<(Hook, HookState)> {
        let Some(instance) = self.holding.instance_mut() else { return Vec::new() };
        self.cgroup_hooks.mend(&mut instance.programs, &self.pins)
    }

    pub fn tc_hooks(&self) -> &SharedTcHooks {
        &self.tc_hooks
    }

    /// Puts back the pins that are gone or name something else, and says how many there were.
    pub fn restore_pins(&mut self) -> Result<usize> {
        let relocked = self.pins.keep_lock()?;
        let Some(instance) = self.holding.instance_mut() else { return Ok(0) };
        let restored = instance.restore_pins(&self.pins)?
            + self.cgroup_hooks.restore_pins(&self.pins)?
            + self.tc_hooks.restore_pins()?;
        let is_current = self.pins.current() == Some(instance.number);
        if !is_current {
            self.pins.set_current(instance.number)?;
        }
        Ok(restored + usize::from(relocked) + usize::from(!is_current))
    }

    /// Changes the canary's set and sees a real `connect()` follow it.
    pub fn confirm(&mut self) -> Result<()> {
        let instance = self.holding.instance_mut().context(UNKNOWN)?;
        self.canary.test(&mut instance.tables, &mut instance.live)
    }

    /// The `state` map, as the kernel holds it.
    pub fn state(&self) -> Option<State> {
        self.holding.instance().map(|instance| instance.tables.state())
    }

    /// Those in the kernel, each with its [`Set::service`].
    pub fn frontends(&self) -> Vec<(Frontend, u64)> {
        let sets = self.holding.instance().and_then(|instance| instance.tables.sets().ok());
        sets.into_iter()
            .flatten()
            .map(|(frontend, set)| (frontend, Set::service(set.service_port)))
            .collect()
    }

    pub fn node_port_addresses(&self) -> Vec<IpAddr> {
        let Some(instance) = self.holding.instance() else { return Vec::new() };
        instance.tables.node.addresses.written.keys().map(|address| address.ip()).collect()
    }

    pub fn health_ports(&self) -> HashMap<u32, HealthPort> {
        let Some(instance) = self.holding.instance() else { return HashMap::new() };
        instance.tables.node.health_ports.written.clone()
    }

    pub fn udp_maps(&self) -> Result<UdpMaps> {
        self.holding.instance().context(UNKNOWN)?.live.udp_maps()
    }

    pub fn usage(&self) -> Option<Usage> {
        let Holding::Owned(owned) = &self.holding else { return None };
        let Owned { instance, keeper, .. } = &**owned;
        Some(Usage { used: keeper.used(), capacity: instance.tables.capacity() })
    }

    /// The kernel memory of each map, in bytes.
    pub fn map_bytes(&self) -> Vec<(&'static str, u64)> {
        self.holding.instance().map(Instance::map_bytes).unwrap_or_default()
    }

    /// Also forgets what no longer matters.
    pub fn review_dsr(&mut self, plan: &Plan) -> DsrFindings {
        let (is_dsr, is_synced) =
            (self.topology.modes.forwarding == Forwarding::Dsr, self.is_synced());
        let Some(instance) = self.holding.instance_mut().filter(|_| is_dsr) else {
            return DsrFindings::default();
        };
        if is_synced {
            instance.tables.node.peers.prune_trials(plan);
        }
        instance.tables.node.peers.findings()
    }

    pub fn counter(&self, counter: Counter) -> Option<u64> {
        self.holding.instance()?.live.counter(counter)
    }
}

/// Opens the live maps in `specs`, unless one is missing or they are still those in `kept`.
fn open_once<T, const N: usize>(
    holding: &Holding,
    specs: [&MapSpec; N],
    kept: &mut Option<[u32; N]>,
    open: impl FnOnce(&Maps) -> Result<T>,
) -> Result<Option<T>> {
    let Some(Instance { live, .. }) = holding.instance() else { return Ok(None) };
    let ids = specs.map(|spec| live.maps.get(spec).map_or(0, |map| map.id));
    if ids.contains(&0) || *kept == Some(ids) {
        return Ok(None);
    }
    let opened = open(&live.maps)?;
    *kept = Some(ids);
    Ok(Some(opened))
}
