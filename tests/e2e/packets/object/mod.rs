//! The TC programs alone: loaded from their object and attached nowhere, with no agent and no cluster.

mod dead_code;
mod flows;
mod hashing;
mod races;
mod rewriting;
mod sctp;
mod succession;

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd as _, OwnedFd},
    thread,
};

use anyhow::{Context as _, Result, ensure};
use aya::{
    Ebpf, EbpfLoader, Pod, VerifierLogLevel,
    maps::{Array, ArrayOfMaps, HashMap, MapData, PerCpuArray},
    programs::SchedClassifier,
};
use lab::{
    Family,
    Place::{self, NodeA},
    bpf, traffic,
};
use nix::sched::{CloneFlags, unshare};
use proxy_common::{
    Address, Backend, Counter, FlowControl, FlowSlot, Frontend, FrontendBit, Interface,
    NatSettings, Policy, Protocol, Run, Set, State, TableShape, Tuple,
};
use zerocopy::FromZeros as _;

use super::{flow_table::FlowTable, rig::Rig, wire::MAC};

/// It stands for node-a's eth0.
const LOOPBACK: u32 = 1;
/// The verifier is most of an install, during which no change is written.
const VERIFIER_BUDGET: u32 = 30_000;
const TABLE_SIZE: u32 = 64;
const FLOW_SLOTS: u32 = 1 << 16;

pub struct Object {
    ebpf: Ebpf,
    pub flows: FlowTable,
    /// How many elements of `sets` are in use, and of `backends`.
    used: u32,
}

/// Runs `test` in a network namespace of its own, whose sockets and routes the programs see.
pub fn on_object(test: impl FnOnce(&mut Object, &Rig) -> Result<()> + Send) -> Result<()> {
    let run = || {
        unshare(CloneFlags::CLONE_NEWNET).context("these tests need root")?;
        let mut object = Object::load()?;
        let mut verify = |name| {
            let (program, steps) = object.load_program(name)?;
            // Those of Linux 6.1 and 6.12 merge far fewer paths, and take three times the steps of 7.3.
            let budget =
                VERIFIER_BUDGET * if crate::fixture::is_before_linux(7, 0) { 4 } else { 1 };
            ensure!(steps < budget, "{name} takes the verifier {steps} instructions");
            anyhow::Ok(program)
        };
        let rig = Rig::new(verify("socklb_ingress")?, verify("socklb_egress")?, LOOPBACK);
        test(&mut object, &rig)
    };
    thread::scope(|scope| scope.spawn(run).join().expect("the test panicked"))
}

/// A frontend that is none of the node's addresses.
pub fn service_address(family: Family, port: u16) -> SocketAddr {
    (family.external(2, 1), port).into()
}

/// Gives the programs an empty flow table, as the agent would.
fn furnish(ebpf: &mut Ebpf, slots: u32) -> Result<FlowTable> {
    const HASH: u32 = 1;
    const ARRAY: u32 = 2;
    const ON_DEMAND: u32 = 1;
    const ANY_SIZE: u32 = 1 << 12;
    let shape = TableShape { slots, seed: 1 };
    let maps = [
        bpf::create(ARRAY, [4, size_of::<FlowSlot>()], slots, ANY_SIZE)?,
        bpf::create(HASH, [size_of::<Tuple>(), 4], shape.keys(), ON_DEMAND)?,
        bpf::create(ARRAY, [4, 8], shape.filter_words(), ANY_SIZE)?,
    ];
    for (name, map) in ["flows", "flow_index", "flow_filter"].into_iter().zip(&maps) {
        let mut holder: ArrayOfMaps<_, MapData> = ebpf.map_mut(name).context(name)?.try_into()?;
        holder.set(0, &MapData::from_fd(map.try_clone()?)?, 0)?;
    }
    let tables = [shape, TableShape::default()];
    let control = FlowControl { tables, countdown: i32::MAX, ..FlowControl::default() };
    Array::try_from(ebpf.map_mut("flow_control").context("flow_control")?)?.set(0, control, 0)?;
    FlowTable::new(shape, maps)
}

impl Object {
    fn shrink_flow_table(&mut self, slots: u32) -> Result<()> {
        furnish(&mut self.ebpf, slots).map(|flows| self.flows = flows)
    }

    /// From now on, TCP for a frontend that has no flow is ours to answer.
    pub fn know_strays(&mut self) -> Result<()> {
        let mut control = self.array::<FlowControl>("flow_control")?;
        Ok(control.set(0, FlowControl { knows_strays: 1, ..control.get(&0, 0)? }, 0)?)
    }

    /// Gives the frontend that was added last the Local policy.
    pub fn keep_clients(&mut self) -> Result<()> {
        let (last, mut sets) = (self.used - 1, self.array::<Set>("sets")?);
        let mut set = sets.get(&last, 0)?;
        set.policy.local = 1;
        Ok(sets.set(last, set, 0)?)
    }

    fn count(&self, counter: Counter) -> Result<u64> {
        let counters: PerCpuArray<_, u64> =
            self.ebpf.map("counters").context("counters")?.try_into()?;
        Ok(counters.get(&(counter as u32), 0)?.iter().sum())
    }

    fn load() -> Result<Self> {
        let mut loader = EbpfLoader::new();
        loader.btf(None).verifier_log_level(VerifierLogLevel::STATS);
        for table in ["frontends", "sets", "addresses", "interfaces"] {
            loader.map_max_entries(table, TABLE_SIZE);
        }
        loader.map_max_entries("backends", TABLE_SIZE + hashing::LONGEST_RUN);
        let mut ebpf = loader.load_file(lab::built(lab::PROGRAMS_VARIABLE)?)?;
        let mut object = Self { flows: furnish(&mut ebpf, FLOW_SLOTS)?, ebpf, used: 0 };
        object.array("state")?.set(0, State { generation: 1, ..State::new_zeroed() }, 0)?;
        object.array("nat_settings")?.set(0, NatSettings::default(), 0)?;

        let [ipv4, ipv6] = Family::BOTH.map(|family| Address::from(NodeA.address(family)));
        let uplink = Interface {
            ipv4,
            ipv6,
            owner: LOOPBACK,
            flags: Interface::ETHERNET,
            first_port: 1024,
            port_count: 30_000 - 1024,
            mac: MAC,
            ..Interface::new_zeroed()
        };
        object.insert("interfaces", LOOPBACK, uplink)?;
        [ipv4, ipv6].into_iter().try_for_each(|own| object.insert("addresses", own, 1_u32))?;
        Ok(object)
    }

    /// Also returns how many steps the verifier took, or 0 on a kernel that does not say.
    fn load_program(&mut self, name: &'static str) -> Result<(OwnedFd, u32)> {
        let program: &mut SchedClassifier =
            self.ebpf.program_mut(name).context(name)?.try_into()?;
        program.load()?;
        let steps = program.info()?.verified_instruction_count().unwrap_or(0);
        Ok((program.fd()?.as_fd().try_clone_to_owned()?, steps))
    }

    /// Makes `at` a frontend, or on one of the node's addresses a NodePort.
    pub fn serve(
        &mut self,
        at: SocketAddr,
        protocol: Protocol,
        backend: Option<Place>,
    ) -> Result<()> {
        let family = Family::of(at);
        let mut frontend = Frontend::new(at.ip().into(), at.port(), protocol);
        if at.ip() == NodeA.address(family) {
            frontend = frontend.as_node_port();
        }
        let (index, address) = (self.used, backend.map(|place| place.address(family)));
        self.used += 1;
        let run = Run { offset: index, count: address.iter().len() as u32 };
        let policy = Policy { served_somewhere: run.count as u16, ..Policy::default() };
        let set = Set { eligible: run, outside: run, serving: run, policy, ..Set::default() };
        self.array("sets")?.set(index, set, 0)?;
        let store = |address: IpAddr| {
            let backend = Backend::new(address.into(), traffic::PORT);
            anyhow::Ok(self.array("backends")?.set(index, backend, 0)?)
        };
        address.map(store).transpose()?;

        let (bit, mut filter) = (FrontendBit::of(&frontend), self.array::<u64>("frontend_filter")?);
        filter.set(bit.word(), filter.get(&bit.word(), 0)? | bit.mask(), 0)?;
        self.insert("frontends", frontend, index)
    }

    /// Over TCP and UDP.
    fn serve_all(
        &mut self,
        frontends: impl IntoIterator<Item = SocketAddr>,
        backend: Option<Place>,
    ) -> Result<()> {
        frontends.into_iter().try_for_each(|at| {
            [Protocol::Tcp, Protocol::Udp]
                .into_iter()
                .try_for_each(|it| self.serve(at, it, backend))
        })
    }

    fn array<V: Pod>(&mut self, name: &'static str) -> Result<Array<&mut MapData, V>> {
        Ok(self.ebpf.map_mut(name).context(name)?.try_into()?)
    }

    fn insert<K: Pod, V: Pod>(&mut self, name: &'static str, key: K, value: V) -> Result<()> {
        Ok(HashMap::try_from(self.ebpf.map_mut(name).context(name)?)?.insert(key, value, 0)?)
    }
}
