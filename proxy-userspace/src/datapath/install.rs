//! The one way to install: build a datapath beside the running one, fill and audit it, and move
//! each cgroup hook. Start, upgrade, growth and repair all use it.

use anyhow::Result;
use tracing::warn;

use super::{
    attach::{
        cgroup::{self, CgroupHooks, HookState},
        tc,
    },
    bpf::{
        link::Link,
        pins::{self, HOOKS, INTERFACES, PinDir},
    },
    canary::Canary,
    flows::limit::FlowLimit,
    holding::{Holding, Owned},
    instance::{Instance, Loaded, Needs},
    live,
    tables::{keeper::Keeper, writer::Capacity},
};
use crate::{
    host::{memory::Memory, topology::Topology},
    plan::Plan,
};

/// What parsing and verifying the programs takes, for a moment.
const LOADING_BYTES: u64 = 20 << 20;

/// What a new datapath is to hold.
pub struct Contents<'a> {
    pub plan: &'a Plan,
    pub topology: &'a Topology,
    pub flows: FlowLimit,
    pub memory: &'a Memory,
    pub generation: u64,
}

pub struct Installer<'a> {
    pub pins: &'a PinDir,
    pub hooks: &'a mut CgroupHooks,
    pub canary: &'a mut Canary,
}

impl Installer<'_> {
    /// On failure, `running` goes on serving.
    pub fn install(&mut self, contents: &Contents<'_>, running: &mut Holding) -> Result<Owned> {
        let previous = self.pins.current();
        let number = self.pins.datapaths().into_iter().max().unwrap_or(0) + 1;
        // An agent that was killed while it filled one has left it, perhaps for lack of memory.
        let is_abandoned =
            |&other: &u64| previous.map_or(!self.hooks.any_attached(), |it| other > it);
        for abandoned in self.pins.datapaths().into_iter().filter(is_abandoned) {
            self.pins.remove_datapath(abandoned)?;
        }
        let installed = self
            .build(contents, number, running.instance())
            .and_then(|mut fresh| self.move_hooks(&mut fresh.instance, running).map(|()| fresh));
        if installed.is_err() {
            // If these fail too, the check of the pins and the next install put them right.
            let _ = previous.map(|previous| self.pins.set_current(previous));
            let _ = self.pins.remove_datapath(number);
        }
        installed
    }

    fn build(
        &self,
        &Contents { plan, topology, flows, memory, generation }: &Contents<'_>,
        number: u64,
        running: Option<&Instance>,
    ) -> Result<Owned> {
        let capacity = Capacity::for_plan(plan);
        memory.ensure_room(capacity.bytes() + LOADING_BYTES)?;
        let affinity = plan.targets().any(|(_, target)| target.policy.affinity_seconds != 0);
        let needs = Needs { capacity, flows, peers: topology.peer_capacity(), affinity };
        let Loaded { mut instance, grace, log } =
            Instance::load(self.pins, number, needs, running)?;
        let mut keeper = Keeper::fill(&mut instance.tables, grace, plan, topology, generation)?;
        if let Some(running) = running {
            instance.tables.node.peers.trials.take_over(&running.tables.node.peers.trials);
        }
        keeper.has_affinity = instance.live.maps.get(&live::AFFINITY).is_some();
        Ok(Owned { instance, keeper, log })
    }

    /// A kill at any point leaves each hook on a complete datapath, old or new.
    fn move_hooks(&mut self, fresh: &mut Instance, running: &mut Holding) -> Result<()> {
        // An inherited datapath takes no changes. If it fails the canary too, going back to it
        // would only freeze the Services.
        let may_go_back = match running {
            Holding::Inherited(old) if old.tables.generation() > 0 => self.switch_to(old).is_ok(),
            _ => true,
        };
        fresh.restore_pins(self.pins)?;
        self.pins.set_current(fresh.number)?;
        let snapshot = self.hooks.snapshot(running.instance().map(|old| &old.programs), self.pins);
        match self.switch_to(fresh) {
            Err(error) if may_go_back => {
                self.hooks.restore(snapshot, self.pins);
                Err(error)
            }
            _ => Ok(()),
        }
    }

    /// Points every cgroup hook at `instance`, and sees a real `connect()` follow it.
    fn switch_to(&mut self, instance: &mut Instance) -> Result<()> {
        for (_, state) in self.hooks.mend(&mut instance.programs, self.pins) {
            if let HookState::Broken(error) = state {
                return Err(error);
            }
        }
        self.hooks.restore_pins(self.pins)?;
        self.canary.test(&mut instance.tables, &mut instance.live)
    }
}

/// Removes what the datapath `number` has replaced: earlier ones, and whatever only another release
/// knows. A hook of that release would go on running its program, on maps that nobody keeps.
pub fn remove_leftovers(pins: &PinDir, number: u64) -> Result<()> {
    let is_known = |pin: &std::path::Path| {
        cgroup::HOOKS.iter().any(|hook| pin.ends_with(hook.name)) || tc::is_tcx_pin(pin)
    };
    let links =
        [HOOKS, INTERFACES].into_iter().flat_map(|name| pins::entries(&pins.path().join(name)));
    for pin in links.filter(|pin| !is_known(pin)) {
        if let Ok(link) = Link::open(&pin) {
            warn!(pin = %pin.display(), "removing a hook that only another release knows");
            link.remove(&pin)?;
        }
    }
    pins.keep_only(number)?;
    live::drop_unknown(pins)
}
