//! The plan and the writer against model tables, which check every write as a reader would.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    net::IpAddr,
    time::Instant,
};

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};
use proxy_common::{Backend, BackendKey, Frontend, Protocol, Run, Set};

use super::{
    backlog::Backlog,
    grace::Ticket,
    writer::{Capacity, Store, WriteError, Writer, stored_backends},
};
use crate::{
    cluster::facts::{
        Change, Decoded, Exposure, Name, Port, Service, Slice, TrafficPolicy, Update,
    },
    plan::{Outlier, OutliersByService, Plan, Size, Target, Trouble, fixtures},
};

/// Something that a program which is still running may be looking at.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Held {
    Element,
    Set(u32),
    Run(Run),
}

#[derive(Default)]
struct Model {
    frontends: HashMap<Frontend, u32>,
    sets: Vec<Set>,
    backends: Vec<Option<Backend>>,
    /// Unlinked, with the first ticket whose passing frees it.
    held: Vec<(Held, u64)>,
    issued: u64,
    passed: u64,
    /// What the batch in progress is meant to leave.
    wanted: BTreeMap<Frontend, Target>,
    /// One bit for each coming system call: whether it fails.
    failures: u32,
}

impl Model {
    fn new(capacity: Capacity) -> Self {
        let sets = vec![Set::default(); capacity.frontends as usize];
        Self { sets, backends: vec![None; capacity.backends as usize], ..Self::default() }
    }

    fn system_call(&mut self) -> io::Result<()> {
        let fails = self.failures & 1 == 1;
        self.failures >>= 1;
        if fails { Err(io::Error::other("injected")) } else { Ok(()) }
    }

    fn target(&self, set: Set) -> Target {
        let read = |run: Run| {
            let stored = &self.backends[run.offset as usize..][..run.count as usize];
            assert!(stored.is_sorted(), "a run is not sorted");
            Some(stored.iter().map(|backend| backend.expect("a run was not written")).collect())
        };
        Target::read(&set, read).unwrap()
    }

    fn contents(&self) -> BTreeMap<Frontend, Target> {
        self.frontends
            .iter()
            .map(|(key, &index)| (*key, self.target(self.sets[index as usize])))
            .collect()
    }

    /// For a frontend whose set is being written.
    fn assert_can_lapse(&self, frontend: &Frontend) {
        let fallback = frontend.fallback();
        let is_due = !frontend.is_fallback() && self.wanted.contains_key(&fallback);
        assert!(
            !is_due || self.frontends.contains_key(&fallback),
            "{frontend} has no fallback yet"
        );
    }

    fn unlink(&mut self, index: u32) {
        let set = self.sets[index as usize];
        self.held.extend(set.runs().map(|run| (Held::Run(run), self.issued + 1)));
    }

    fn reachable(&self) -> Vec<Held> {
        let linked = self.frontends.values().map(|&index| self.sets[index as usize]);
        let unlinked =
            self.held.iter().filter(|(_, ticket)| *ticket > self.passed).map(|(held, _)| *held);
        linked.flat_map(|set| set.runs().map(Held::Run)).chain(unlinked).collect()
    }
}

impl Store for Model {
    fn insert(&mut self, frontend: &Frontend, index: u32) -> io::Result<()> {
        self.system_call()?;
        assert!(
            !self.reachable().contains(&Held::Element),
            "an element was recycled under a reader"
        );
        assert!(!self.frontends.values().any(|&used| used == index), "two frontends share a set");
        assert_eq!(self.target(self.sets[index as usize]), self.wanted[frontend]);
        self.assert_can_lapse(frontend);
        assert_eq!(self.frontends.insert(*frontend, index), None, "an element was replaced");
        Ok(())
    }

    fn remove(&mut self, frontend: &Frontend) -> io::Result<()> {
        self.system_call()?;
        assert!(!self.wanted.contains_key(frontend), "a live frontend went missing");
        let owner = self.wanted.keys().find(|owner| owner.fallback() == *frontend);
        let set = owner.map(|owner| self.target(self.sets[self.frontends[owner] as usize]));
        assert_eq!(set.as_ref(), owner.map(|it| &self.wanted[it]), "{frontend} went too soon");
        let index = self.frontends.remove(frontend).unwrap();
        self.unlink(index);
        self.held.extend([Held::Element, Held::Set(index)].map(|held| (held, self.issued + 1)));
        Ok(())
    }

    fn store_backends(&mut self, offset: u32, backends: &[Backend]) {
        let end = offset + backends.len() as u32;
        for held in self.reachable() {
            let overlaps = matches!(held, Held::Run(run) if run.offset < end && offset < run.offset + run.count);
            assert!(!overlaps, "{held:?} was overwritten under a reader");
        }
        self.backends.splice(offset as usize..end as usize, backends.iter().copied().map(Some));
    }

    fn store_set(&mut self, index: u32, set: Set) {
        assert!(!self.reachable().contains(&Held::Set(index)), "a set was reused under a reader");
        if let Some((frontend, _)) = self.frontends.iter().find(|(_, used)| **used == index) {
            assert_eq!(self.target(set), self.wanted[frontend], "{frontend} got a set not its own");
            self.assert_can_lapse(frontend);
            self.unlink(index);
        }
        self.sets[index as usize] = set;
    }

    fn ticket(&mut self) -> Ticket {
        self.issued += 1;
        Ticket(self.issued)
    }

    fn has_passed(&self, ticket: Ticket) -> bool {
        self.passed >= ticket.0
    }

    fn wait(&mut self) -> io::Result<()> {
        self.system_call().map(|()| self.passed = self.issued)
    }
}

#[derive(Clone, Debug)]
enum Step {
    Change(Change),
    Eject(OutliersByService),
    Write { failures: u32 },
    ReadersFinish,
}

fn names() -> impl Strategy<Value = Name> {
    select(&["a", "b", "c", "d"]).prop_map(fixtures::name)
}

fn services() -> impl Strategy<Value = Service> {
    let port = (select(&[Protocol::Tcp, Protocol::Udp]), 80..82_u16, 0..3_u16).prop_map(
        |(protocol, number, node_port)| Port { node_port, ..fixtures::port(protocol, number) },
    );
    let policy = || select(&[TrafficPolicy::Cluster, TrafficPolicy::Local]);
    // Some of these addresses are ClusterIPs, and Services compete for the rest.
    let exposure = (3..7_u8, 5..7_u8, 0..3_u64, policy(), vec(8..10_u8, 0..2)).prop_map(
        |(external, balancer, created, policy, bits)| Exposure {
            policy,
            balancer_ips: [[10, 96, 0, balancer].into()].into(),
            source_ranges: bits
                .iter()
                .map(|bits| format!("10.0.0.0/{bits}").parse().unwrap())
                .collect(),
            ..fixtures::exposure([10, 96, 0, external], created)
        },
    );
    (1..5_u8, vec(port, 0..3), policy(), 0..2_u32, option::of(exposure)).prop_map(
        |(host, ports, internal_policy, affinity_seconds, exposure)| Service {
            ports: ports.into(),
            internal_policy,
            affinity_seconds,
            exposure: exposure.map(Box::new),
            ..fixtures::service(host)
        },
    )
}

fn slices() -> impl Strategy<Value = Slice> {
    let words =
        select(&["", " local", " unready", " terminating", " zone=a", " zone=b", " node=us"]);
    let endpoint =
        (1..9_u8, words).prop_map(|(host, words)| fixtures::endpoint(&format!("{host}{words}")));
    (names(), vec(endpoint, 0..6))
        .prop_map(|(owner, endpoints)| fixtures::slice(owner.name(), endpoints))
}

fn updates<T: Clone + std::fmt::Debug, S: Strategy<Value = T>>(
    facts: fn() -> S,
) -> impl Strategy<Value = Update<T>> {
    let decoded = || {
        prop_oneof![
            6 => facts().prop_map(|fact| Some(fact).into()),
            2 => Just(Decoded::Absent),
            1 => Just(Decoded::Broken("bad".into())),
        ]
    };
    let list = proptest::collection::btree_map(names(), decoded(), 0..4);
    prop_oneof![
        6 => (names(), decoded()).prop_map(|(name, decoded)| Update::One(name, decoded)),
        1 => list.prop_map(|objects| Update::All(objects.into_iter().collect())),
    ]
}

fn ejections() -> impl Strategy<Value = OutliersByService> {
    let ejected = vec((names(), 1..9_u8, select(&[Protocol::Tcp, Protocol::Udp])), 0..30);
    ejected.prop_map(|ejected| {
        let mut all = OutliersByService::default();
        for (service, host, protocol) in ejected {
            let backend = Backend::new(IpAddr::from([10, 0, 0, host]).into(), 8080);
            let outlier =
                Outlier { pod: None, is_ejected: true, refuses: false, is_confirmed: true };
            all.entry(service).or_default().0.insert(BackendKey::new(&backend, protocol), outlier);
        }
        all
    })
}

fn steps() -> impl Strategy<Value = Step> {
    let zone = option::of(select(&["a", "b"]).prop_map(Box::from));
    prop_oneof![
        4 => updates(services).prop_map(|update| Step::Change(Change::Services(update))),
        6 => updates(slices).prop_map(|update| Step::Change(Change::Slices(update))),
        1 => zone.prop_map(|zone| Step::Change(Change::Zone(zone))),
        2 => ejections().prop_map(Step::Eject),
        4 => Just(Step::Write { failures: 0 }),
        2 => any::<u32>().prop_map(|failures| Step::Write { failures }),
        1 => Just(Step::ReadersFinish),
    ]
}

/// The cluster as it stands, kept without the plan's help.
#[derive(Default)]
struct Cluster {
    services: BTreeMap<Name, Decoded<Service>>,
    slices: BTreeMap<Name, Decoded<Slice>>,
    zone: Option<Box<str>>,
    outliers: OutliersByService,
}

impl Cluster {
    fn apply(&mut self, change: Change) {
        fn update<T>(objects: &mut BTreeMap<Name, Decoded<T>>, update: Update<T>) {
            match update {
                Update::One(name, decoded) => drop(objects.insert(name, decoded)),
                Update::All(all) => *objects = all.into_iter().collect(),
            }
        }
        match change {
            Change::Services(change) => update(&mut self.services, change),
            Change::Slices(change) => update(&mut self.slices, change),
            Change::Zone(zone) => self.zone = zone,
            Change::ApiServer(_) | Change::Assigned(_) => unreachable!(),
        }
    }

    fn fresh_plan(self) -> Plan {
        let mut plan = Plan::new(Size::LIMIT);
        plan.apply(Change::Zone(self.zone));
        plan.apply(Change::Services(Update::All(self.services.into_iter().collect())));
        plan.apply(Change::Slices(Update::All(self.slices.into_iter().collect())));
        plan.set_outliers(self.outliers);
        plan.settle();
        plan
    }
}

fn targets(plan: &Plan) -> BTreeMap<Frontend, Target> {
    plan.entries().map(|(key, target)| (key, Target { fallback: None, ..target.clone() })).collect()
}

struct Agent {
    plan: Plan,
    backlog: Backlog,
    writer: Writer,
    model: Model,
}

impl Agent {
    fn write(&mut self, failures: u32) {
        self.backlog.add(self.plan.settle().frontends, Instant::now());
        (self.model.wanted, self.model.failures) = (targets(&self.plan), failures);
        if let Err(WriteError::Full) =
            self.writer.write(&mut self.model, &self.plan, &mut self.backlog)
        {
            // Far tighter than real tables, so that space is reused all the time.
            let backends = stored_backends(&self.plan);
            let frontends = self.plan.entries().count() as u32 + 3;
            let capacity = Capacity { frontends, backends: 2 * backends as u32 + 8 };
            (self.writer, self.model) = (Writer::new(capacity), Model::new(capacity));
            self.model.wanted = targets(&self.plan);
            self.writer.fill(&mut self.model, &self.plan).unwrap();
            self.backlog = Backlog::default();
        }
    }
}

proptest! {
    #![proptest_config(Config { cases: 500, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn tables_end_up_as_a_fresh_plan_and_every_write_is_safe_for_readers(steps in vec(steps(), 0..150)) {
        let capacity = Capacity { frontends: 4, backends: 12 };
        let mut cluster = Cluster::default();
        let mut agent = Agent {
            plan: Cluster::default().fresh_plan(),
            backlog: Backlog::default(),
            writer: Writer::new(capacity),
            model: Model::new(capacity),
        };
        for step in steps {
            match step {
                Step::Change(change) => {
                    cluster.apply(change.clone());
                    agent.plan.apply(change);
                }
                Step::Eject(outliers) => {
                    cluster.outliers = outliers.clone();
                    agent.plan.set_outliers(outliers);
                }
                Step::Write { failures } => agent.write(failures),
                Step::ReadersFinish => agent.model.passed = agent.model.issued,
            }
        }
        agent.write(0);

        let fresh = cluster.fresh_plan();
        prop_assert!(agent.backlog.is_empty());
        prop_assert_eq!(agent.model.contents(), targets(&fresh));
        prop_assert_eq!(agent.plan.used(), fresh.used());
        prop_assert_eq!(agent.plan.stranded(), fresh.stranded());
        prop_assert_eq!(Trouble::ALL.map(|it| agent.plan.problem_count(it)), Trouble::ALL.map(|it| fresh.problem_count(it)));
        let mut anew = Writer::new(Capacity::for_plan(&fresh));
        let mut model = Model { wanted: targets(&fresh), ..Model::new(Capacity::for_plan(&fresh)) };
        anew.fill(&mut model, &fresh).unwrap();
        prop_assert_eq!(agent.writer.used(), anew.used(), "runs leaked");
    }
}
