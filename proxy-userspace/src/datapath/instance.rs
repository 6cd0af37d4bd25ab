//! One set of programs with its maps: loaded afresh, or inherited from an earlier agent.

use anyhow::{Context as _, Result, ensure};
use aya::{Ebpf, maps};
use aya_log::EbpfLogger;
use proxy_common::Handover;

use super::{
    attach::{cgroup, tc},
    bpf::{
        error::errno,
        loader::{self, Loader},
        map::{Map, MapSpec, Maps},
        pins::{self, PinDir, Pins},
        program::{Hook, Programs},
    },
    flows::{chores::CHORES, limit::FlowLimit, release, specs as flow_specs, table::Places},
    live::{self, Live},
    tables::{grace::Grace, kernel::Tables, specs, writer::Capacity},
};
use crate::host::topology;

const BROKEN: &str = "this build is broken";

/// Passes what the programs log on to the agent's log.
pub type ProgramLog = EbpfLogger<&'static dyn log::Log>;

pub struct Instance {
    pub number: u64,
    pub tables: Tables,
    table_maps: Maps,
    pub live: Live,
    pub programs: Programs,
}

/// An instance with empty tables, and what only the agent that loaded it can have.
pub struct Loaded {
    pub instance: Instance,
    pub grace: Grace,
    pub log: ProgramLog,
}

/// What the maps must have room for.
pub struct Needs {
    pub capacity: Capacity,
    pub flows: FlowLimit,
    /// Elements of each table of nodes.
    pub peers: u32,
    pub affinity: bool,
}

fn hooks() -> impl Iterator<Item = Hook> {
    cgroup::HOOKS.into_iter().chain(tc::programs()).chain([CHORES])
}

impl Instance {
    /// Pins the programs, and any live map that did not exist. The tables are not pinned yet.
    pub fn load(
        pins: &PinDir,
        number: u64,
        Needs { capacity, flows, peers, affinity }: Needs,
        running: Option<&Self>,
    ) -> Result<Loaded> {
        live::drop_unusable(pins)?;
        let release = running
            .filter(|it| it.live.maps.get(&flow_specs::OLD_FLOWS).is_some() && !it.has_chores());
        let converts_flows = release::has_flows(&pins.live(), release.is_some());
        if !converts_flows {
            live::drop_converted(pins)?;
        }
        let affinity = affinity || live::AFFINITY.open(&pins.live()).is_some();
        let mut sizes = vec![
            (specs::FRONTENDS.name, capacity.frontends),
            (specs::FRONTEND_ADDRESSES.name, capacity.frontends),
            (specs::SERVICE_OPTIONS.name, capacity.frontends),
            (specs::SETS.name, capacity.frontends),
            (specs::BACKENDS.name, capacity.backends),
            (specs::ADDRESSES.name, topology::LIMIT as u32),
            (specs::INTERFACES.name, topology::LIMIT as u32 + 1),
            (specs::SUBNETS.name, 3 * topology::LIMIT as u32),
            (specs::DSR_NODES.name, peers),
            (specs::NODE_ADDRESSES.name, peers),
            // One for each node, and as many for addresses that fail.
            (specs::DSR_TRIALS.name, 2 * peers),
            (specs::HEALTH_PORTS.name, capacity.frontends.clamp(4096, u16::MAX.into())),
        ];
        sizes.extend((!affinity).then_some((live::AFFINITY.name, 1)));
        let shared =
            live::ALL.into_iter().filter(|spec| affinity || spec.pin != live::AFFINITY.pin);
        let shared = shared.chain(flow_specs::OLD.into_iter().filter(|_| converts_flows));
        let shared = shared.map(|spec| (spec.name, pins.live().join(spec.pin))).collect();
        let loaded =
            Self::unpack(Loader { sizes, pins: shared, converts_flows }.load()?, pins, number);
        loader::return_freed_memory();
        let loaded = loaded?;

        let mut places = Places::open(&loaded.instance.live.maps)?;
        places.furnish(flows)?;
        match release {
            _ if !converts_flows => places.control.set_handover(Handover::Nothing),
            Some(release) => {
                let program =
                    |direction| Some((direction, release.programs.get(tc::hook(direction))?));
                let programs = tc::DIRECTIONS.into_iter().filter_map(program);
                release::begin_handover(&loaded.instance.live.maps, &places.control, programs)?;
            }
            None => {}
        }
        Ok(loaded)
    }

    /// False for the first release's, whose flow table needs no keeper.
    pub fn has_chores(&self) -> bool {
        self.programs.get(CHORES).is_some()
    }

    /// Takes what is needed of `ebpf`, which holds a copy of every program's code, and drops it.
    fn unpack(mut ebpf: Ebpf, pins: &PinDir, number: u64) -> Result<Loaded> {
        let directory = pins.programs(number);
        pins::make_dir(&directory)?;
        // aya cannot take a program out of its object, but it can open one that is pinned.
        for hook in hooks() {
            let (program, path) =
                (ebpf.program_mut(hook.program).context(BROKEN)?, directory.join(hook.name));
            program.pin(&path).map_err(|error| pins::failure("pin", &path, &errno(error)))?;
        }
        let take = |spec: &&'static MapSpec| Ok((*spec, take_map(&mut ebpf, spec.name)?));
        let tables =
            Maps::new(pins.datapath(number), specs::ALL.iter().map(take).collect::<Result<_>>()?);
        let instance = Self::open(pins, number, tables)?;
        // Only an earlier release's datapath may lack something.
        ensure!(
            hooks().all(|hook| instance.programs.get(hook).is_some())
                && (live::ALL.iter().filter(|spec| spec.pin != live::AFFINITY.pin))
                    .all(|spec| instance.live.maps.get(spec).is_some()),
            "cannot open what was just pinned in {}; check that nothing else changes it",
            pins.path().display()
        );
        let mut principals: maps::ProgramArray<maps::MapData> =
            instance.table_maps.require(&specs::PRINCIPALS)?;
        for direction in tc::DIRECTIONS {
            principals.set(
                direction as u32,
                instance.programs.get(tc::hook(direction)).context(BROKEN)?.fd()?,
                0,
            )?;
        }
        let grace = Grace::start(&take_map(&mut ebpf, "grace")?)?;
        Ok(Loaded {
            instance,
            grace,
            log: EbpfLogger::init(&mut ebpf).context("cannot read the programs' log")?,
        })
    }

    /// The datapath that `current` names, if there is one, with whichever maps and programs it has.
    pub fn inherit(pins: &Pins) -> Result<Option<Self>> {
        let open =
            |number| Self::open(pins, number, Maps::open(pins.datapath(number), &specs::ALL));
        pins.current().map(open).transpose()
    }

    fn open(pins: &Pins, number: u64, table_maps: Maps) -> Result<Self> {
        Ok(Self {
            number,
            tables: Tables::new(&table_maps)?,
            table_maps,
            live: Live::open(pins)?,
            programs: Programs::open(pins.programs(number), hooks()),
        })
    }

    /// Pins whatever is not pinned, and says how much that was.
    pub fn restore_pins(&mut self, pins: &PinDir) -> Result<usize> {
        let maps = self.table_maps.pins().chain(self.live.maps.pins());
        Ok(pins.ensure_all(maps)? + pins.ensure_all(self.programs.pins())?)
    }

    pub fn map_bytes(&self) -> Vec<(&'static str, u64)> {
        self.table_maps.bytes().chain(self.live.maps.bytes()).collect()
    }
}

fn take_map(ebpf: &mut Ebpf, name: &str) -> Result<Map> {
    match ebpf.take_map(name) {
        Some(
            maps::Map::Array(data)
            | maps::Map::HashMap(data)
            | maps::Map::ArrayOfMaps(data)
            | maps::Map::LpmTrie(data)
            | maps::Map::ProgramArray(data),
        ) => Ok(Map::new(data)?),
        _ => Err(anyhow::anyhow!("the programs have no {name} map; {BROKEN}")),
    }
}
