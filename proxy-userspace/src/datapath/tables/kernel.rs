//! The Service tables in the kernel.

use std::{
    collections::{BTreeMap, HashMap},
    io,
};

use anyhow::{Context as _, Result, ensure};
use aya::Pod;
use aya_obj::generated::BPF_NOEXIST;
use proxy_common::{Backend, Frontend, LAYOUT_VERSION, Run, Set, State};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    frontend_addresses::FrontendAddresses, lease::Lease, node::NodeTables, prefilter::Prefilter,
    specs, writer::Capacity,
};
use crate::{
    datapath::bpf::{
        batch::Batched as _,
        error::{errno, optional},
        map::{Hash, MapSpec, Maps},
        mapped::MappedArray,
    },
    host::clock,
    plan::{Backends, Target},
};

/// The layouts that this release reads: every one that was released, and 0, which new tables have
/// until their first commit.
const READABLE_LAYOUTS: [u64; 2] = [0, LAYOUT_VERSION];
const _: () = assert!(LAYOUT_VERSION == 1, "layout 1 was released, and must stay readable");

pub const CANARY_INDEX: u32 = 0;

pub struct Tables {
    pub frontends: Hash<Frontend, u32>,
    /// `None` in a datapath whose programs look every address up.
    prefilter: Option<Prefilter>,
    pub(super) frontend_addresses: Option<FrontendAddresses>,
    pub sets: MappedArray<Set>,
    pub backends: MappedArray<Backend>,
    pub node: NodeTables,
    /// `None` in a datapath whose programs know no ejections.
    lease: Option<Lease>,
    state: MappedArray<State>,
    /// What `state` should hold. Writing from here keeps a foreign write from being carried on.
    written: State,
}

impl Tables {
    /// It needs `state`, `frontends`, `sets` and `backends`, which every release has.
    pub fn new(maps: &Maps) -> Result<Self> {
        let state = mapped::<State>(maps, &specs::STATE)?;
        let written = state.get(0).unwrap_or_default();
        ensure!(
            READABLE_LAYOUTS.contains(&written.layout_version),
            "its layout is version {}, and this release knows {LAYOUT_VERSION}",
            written.layout_version
        );
        let prefilter = maps
            .get(&specs::FRONTEND_FILTER)
            .map(|_| Prefilter::new(mapped(maps, &specs::FRONTEND_FILTER)?));
        let lease = maps.get(&specs::EJECTION_LEASE).map(|_| mapped(maps, &specs::EJECTION_LEASE));
        Ok(Self {
            lease: lease.transpose()?.map(Lease::new),
            frontends: maps.require(&specs::FRONTENDS)?,
            prefilter: prefilter.transpose()?,
            frontend_addresses: maps
                .optional(&specs::FRONTEND_ADDRESSES)?
                .map(FrontendAddresses::new),
            sets: mapped(maps, &specs::SETS)?,
            backends: mapped(maps, &specs::BACKENDS)?,
            node: NodeTables::new(maps)?,
            state,
            written,
        })
    }

    pub fn capacity(&self) -> Capacity {
        Capacity { frontends: self.sets.len(), backends: self.backends.len() }
    }

    pub fn add_canary(&mut self) -> io::Result<()> {
        self.insert(&Frontend::CANARY, CANARY_INDEX)
    }

    /// Fails if the frontend is there, since replacing a hash element could make a lookup miss.
    pub(super) fn insert(&mut self, frontend: &Frontend, index: u32) -> io::Result<()> {
        self.frontend_addresses.iter_mut().try_for_each(|it| it.add(frontend))?;
        if let Err(error) = self.frontends.insert(frontend, index, BPF_NOEXIST.into()) {
            self.frontend_addresses.iter_mut().for_each(|it| it.remove(frontend));
            return Err(errno(error));
        }
        self.prefilter.iter_mut().for_each(|prefilter| prefilter.add(frontend));
        self.lease.iter_mut().filter(|_| frontend.is_fallback()).for_each(Lease::add_fallback);
        Ok(())
    }

    pub(super) fn remove(&mut self, frontend: &Frontend) -> io::Result<()> {
        optional(self.frontends.remove(frontend))?;
        self.prefilter.iter_mut().for_each(|prefilter| prefilter.remove(frontend));
        self.lease.iter_mut().filter(|_| frontend.is_fallback()).for_each(Lease::remove_fallback);
        self.frontend_addresses.iter_mut().for_each(|it| it.remove(frontend));
        Ok(())
    }

    pub(super) fn renew_lease(&mut self) {
        self.lease.iter_mut().for_each(Lease::renew);
    }

    /// Whether the programs would look `frontend` up at all.
    pub(super) fn passes_prefilter(&self, frontend: &Frontend) -> bool {
        self.prefilter.as_ref().is_none_or(|prefilter| prefilter.has(frontend))
    }

    /// Takes every frontend away, so that only open TCP connections are still translated.
    pub fn withdraw(&mut self) -> io::Result<()> {
        // An agent that finds these tables must not take them for ones that serve.
        self.commit(0);
        self.node.forget_service_ranges().map_err(io::Error::other)?;
        let frontends: Vec<_> = self.frontends.entries()?;
        frontends.iter().try_for_each(|(frontend, _)| self.remove(frontend))
    }

    /// Read back from the kernel.
    pub fn state(&self) -> State {
        self.state.get(0).unwrap_or_default()
    }

    pub fn generation(&self) -> u64 {
        self.written.generation
    }

    pub fn commit(&mut self, generation: u64) {
        let (layout_version, committed_ns) = (LAYOUT_VERSION, clock::monotonic_ns());
        self.write_state(State { layout_version, generation, committed_ns, ..self.written });
    }

    pub fn mark_confirmed(&mut self) {
        self.write_state(State { confirmed_ns: clock::monotonic_ns(), ..self.written });
    }

    pub fn mark_damaged(&mut self) {
        self.write_state(State { damaged: 1, ..self.written });
    }

    fn write_state(&mut self, state: State) {
        self.written = state;
        self.state.store(0, &[state]);
    }

    pub fn set(&self, frontend: &Frontend) -> Option<Set> {
        self.passes_prefilter(frontend).then_some(())?;
        self.sets.get(self.frontends.get(frontend, 0).ok()?)
    }

    /// Every Service's frontend, with its set as the plan has it.
    pub fn sets(&self) -> Result<Vec<(Frontend, Set)>> {
        let frontends: Vec<_> =
            self.frontends.entries().context("cannot read the frontends map")?;
        let services =
            frontends.into_iter().filter(|(it, _)| *it != Frontend::CANARY && !it.is_fallback());
        Ok(services.filter_map(|(frontend, _)| Some((frontend, self.set(&frontend)?))).collect())
    }

    /// What a program would find for each frontend.
    pub fn targets(&self) -> Result<BTreeMap<Frontend, Target>> {
        let mut runs = HashMap::new();
        let mut target = |set: Set| {
            Target::read(&set, |run| {
                runs.entry((run.offset, run.count)).or_insert_with(|| self.run(run)).clone()
            })
        };
        let has_lapsed = self.lease.as_ref().is_some_and(Lease::has_lapsed);
        let read = |(frontend, set): (Frontend, Set)| {
            let whole = if has_lapsed { self.set(&frontend.fallback()) } else { None };
            Some((frontend, target(whole.unwrap_or(set))?))
        };
        Ok(self.sets()?.into_iter().filter_map(read).collect())
    }

    fn run(&self, Run { offset, count }: Run) -> Option<Backends> {
        (0..count).map(|position| self.backends.get(offset.checked_add(position)?)).collect()
    }
}

fn mapped<T: FromBytes + IntoBytes + Immutable + Pod>(
    maps: &Maps,
    spec: &MapSpec,
) -> Result<MappedArray<T>> {
    MappedArray::new(&maps.require(spec)?)
        .with_context(|| format!("cannot use the {} map", spec.label()))
}
