//! Keeps the cases, and says from them what is ejected.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use foldhash::HashMap;
use proxy_common::{BackendKey, OutlierDetection};

use super::{
    case::{Case, Change, Step},
    dead_node::{Resident, SuspectNode, Witnesses},
    reach::{Reach, Unreached},
    report::{self, OutlierReport, Standing},
    sensors::Sensors,
    siblings,
};
use crate::{
    cluster::facts::{Fingerprint, Name},
    plan::{Interest, Member, Outlier, OutliersByService, Pool, PoolUpdate, ServicePools},
};

/// More backends than this are not judged at once.
pub const MAX_SUSPECTS: usize = 4096;
/// How long a backend that has no case is kept in mind after a report, so that the next costs nothing.
const REMEMBERED: Duration = Duration::from_secs(5);
/// A suspect's pools have arrived by then, if it has any.
const POOLS_DUE: Duration = Duration::from_millis(250);
const ALL_FAIL: &str = "all its siblings fail too";

/// A backend is judged in each of its Services by that one's siblings alone.
type CaseKey = (Name, BackendKey);

#[derive(Clone, Debug)]
pub struct Transition {
    pub change: Change,
    pub report: OutlierReport,
}

pub struct Detector {
    mode: OutlierDetection,
    /// The backends that the programs have reported, and when they last did.
    suspects: HashMap<BackendKey, Duration>,
    services: BTreeMap<Name, ServicePools>,
    cases: BTreeMap<CaseKey, Case>,
    nodes: HashMap<Fingerprint, SuspectNode>,
    /// Ejected with their nodes.
    presumed: BTreeMap<CaseKey, Outlier>,
    reach: Reach,
    transitions: Vec<Transition>,
}

impl Detector {
    pub fn new(mode: OutlierDetection, health_timeout: Duration) -> Self {
        Self {
            mode,
            suspects: HashMap::default(),
            services: BTreeMap::new(),
            cases: BTreeMap::new(),
            nodes: HashMap::default(),
            presumed: BTreeMap::new(),
            reach: Reach::new(health_timeout),
            transitions: Vec::new(),
        }
    }

    /// Takes a report from the programs. Returns whether a trial waits for it.
    pub fn suspect(&mut self, key: BackendKey, now: Duration) -> bool {
        if !self.is_full() || self.suspects.contains_key(&key) {
            self.suspects.insert(key, now);
        }
        self.cases.values().any(|case| case.is_on_trial() && case.member.key == key)
    }

    pub fn is_full(&self) -> bool {
        self.suspects.len() >= MAX_SUSPECTS
    }

    pub fn is_idle(&self) -> bool {
        self.suspects.is_empty()
    }

    pub fn suspects(&self, key: &BackendKey) -> bool {
        self.suspects.contains_key(key)
    }

    /// A backend that has left its Service, or has a new pod, starts clean.
    pub fn set_pools(
        &mut self,
        (name, pools): PoolUpdate,
        now: Duration,
        sensors: &mut impl Sensors,
    ) {
        let is_left = |(service, key): &CaseKey, case: &mut Case| {
            let mut members = pools.iter().flat_map(|it| &it.pools).filter_map(|it| it.member(key));
            *service == name && !members.any(|member| member.pod == case.member.pod)
        };
        for ((_, key), case) in Vec::from_iter(self.cases.extract_if(.., is_left)) {
            // Another Service may still have that very pod.
            if !self.cases.values().any(|other| other.member.key == key) {
                sensors.reset(&key);
            }
            if case.was_ejected() {
                self.note(&name, &case, Change::Returned("its endpoint has gone or changed"), now);
            }
        }
        match pools {
            Some(pools) => self.services.insert(name, pools),
            None => self.services.remove(&name),
        };
    }

    pub fn look(&mut self, now: Duration, sensors: &mut impl Sensors) {
        self.open_cases(now, sensors);
        self.step_cases(now, sensors);
        self.step_nodes(now, sensors);
        self.eject(now, sensors);
        let Self { services, cases, reach, .. } = self;
        let member =
            |key: &BackendKey| pools(services).find_map(|(_, pool)| pool.member(key)).copied();
        reach.step(cases.iter().map(|((name, _), case)| (name, case)), member, now, sensors);

        self.forget_suspects(now, sensors);
    }

    /// One that has left every Service is acquitted, or the next pod at its address would be charged.
    fn forget_suspects(&mut self, now: Duration, sensors: &mut impl Sensors) {
        let open = BTreeSet::from_iter(self.cases.keys().map(|(_, key)| key));
        let members = pools(&self.services).flat_map(|(_, pool)| &pool.members);
        let pooled = BTreeSet::from_iter(members.map(|it| it.key).filter(|key| self.suspects(key)));
        self.suspects.retain(|key, reported| {
            if now > *reported + POOLS_DUE && !pooled.contains(key) {
                sensors.acquit(key);
                return false;
            }
            now < *reported + REMEMBERED || open.contains(key)
        });
    }

    fn open_cases(&mut self, now: Duration, sensors: &mut impl Sensors) {
        for (name, pool) in pools(&self.services) {
            for member in pool.members.iter().filter(|it| self.suspects.contains_key(&it.key)) {
                let key = (name.clone(), member.key);
                if let Some(case) = self.cases.get_mut(&key) {
                    case.member = *member;
                } else if let Some(mut stats) = sensors.stats(&member.key) {
                    // Another Service may have this backend on port 53.
                    stats.is_dns = pool.is_dns.into();
                    if stats.is_suspect(member.key.protocol(), now.as_nanos() as u64) {
                        self.cases
                            .insert(key, Case::open(*member, pool.can_probe(member), stats, now));
                    }
                }
            }
        }
    }

    fn step_cases(&mut self, now: Duration, sensors: &mut impl Sensors) {
        let is_needed = self.reach.verdict.is_some();
        for ((name, key), mut case) in std::mem::take(&mut self.cases) {
            let step = case.step(now, is_needed, sensors);
            let change = match step {
                Step::Open(change) => change,
                Step::Closed(why) if case.was_ejected() => Some(Change::Returned(why)),
                Step::Closed(_) => is_reported(&case).then_some(Change::Recovered),
            };
            change.into_iter().for_each(|change| self.note(&name, &case, change, now));
            if matches!(step, Step::Open(_)) {
                self.cases.insert((name, key), case);
            }
        }
    }

    fn step_nodes(&mut self, now: Duration, sensors: &mut impl Sensors) {
        let mut witnesses = HashMap::<_, Witnesses<'_>>::default();
        for ((name, _), case) in self.cases.iter().filter(|(_, case)| Witnesses::counts(case)) {
            case.member
                .node
                .into_iter()
                .for_each(|node| witnesses.entry(node).or_default().add(name, case));
        }
        witnesses.retain(|_, witnesses| witnesses.are_several());
        self.nodes.retain(|node, _| witnesses.contains_key(node));
        let mut members = HashMap::<_, Vec<Resident>>::default();
        for (_, pool) in pools(&self.services) {
            for member in &pool.members {
                if let Some(node) = member.node.filter(|node| witnesses.contains_key(node)) {
                    let resident = Resident { key: member.key, can_probe: pool.can_probe(member) };
                    members.entry(node).or_default().push(resident);
                }
            }
        }
        for (node, witnesses) in &witnesses {
            let suspect = self.nodes.entry(*node).or_insert_with(|| SuspectNode::open(now));
            suspect.step(witnesses, members.get(node).map_or(&[], Vec::as_slice), now, sensors);
        }
    }

    fn eject(&mut self, now: Duration, sensors: &mut impl Sensors) {
        let (services, mut presumed) = (std::mem::take(&mut self.services), BTreeMap::new());
        for (name, service) in &services {
            for pool in &service.pools {
                let on_dead_node = |it: &&Member| {
                    it.node
                        .and_then(|node| self.nodes.get(&node))
                        .is_some_and(|node| node.is_dead_for(name))
                };
                let doomed = Vec::from_iter(pool.members.iter().filter(on_dead_node).copied());
                if self.eject_from(name, service, pool, &doomed, now, sensors) {
                    let is_judged =
                        |key: &CaseKey| self.cases.get(key).is_some_and(Case::was_ejected);
                    let doomed = doomed.into_iter().map(|it| {
                        let is_confirmed = pool.can_probe(&it);
                        let outlier =
                            Outlier { pod: it.pod, is_ejected: true, refuses: false, is_confirmed };
                        ((name.clone(), it.key), outlier)
                    });
                    presumed.extend(doomed.filter(|(key, _)| !is_judged(key)));
                }
            }
        }
        self.services = services;
        let old = std::mem::replace(&mut self.presumed, presumed);
        let ended = Change::Returned("its node is no longer taken for dead");
        for (these, others, change) in
            [(&self.presumed, &old, Change::Ejected), (&old, &self.presumed, ended)]
        {
            let changed = these.keys().filter(|key| !others.contains_key(key));
            self.transitions.extend(
                changed.map(|key| Transition { change, report: presumed_report(key, sensors) }),
            );
        }
    }

    /// Returns whether anything may be ejected from the pool. `doomed` are its members on dead nodes.
    fn eject_from(
        &mut self,
        name: &Name,
        service: &ServicePools,
        pool: &Pool,
        doomed: &[Member],
        now: Duration,
        sensors: &mut impl Sensors,
    ) -> bool {
        let key = |member: &Member| (name.clone(), member.key);
        let down = pool.members.iter().filter(|it| {
            self.suspects.contains_key(&it.key)
                && self.cases.get(&key(it)).is_some_and(Case::is_down)
        });
        let down = Vec::from_iter(down.copied());
        let dead = BTreeSet::from_iter(down.iter().chain(doomed).map(|member| member.key));
        let objection = if self.mode.max(service.mode) != OutlierDetection::Eject {
            Some("its Service has opted out")
        } else {
            (dead.len() == pool.members.len()).then_some(ALL_FAIL)
        };
        for key in down.iter().map(key) {
            let Some(case) = self.cases.get_mut(&key) else { continue };
            let change = match objection {
                Some(why) if case.was_ejected() => {
                    case.readmit();
                    Change::Returned(why)
                }
                None if case.may_be_ejected()
                    && !self.presumed.contains_key(&key)
                    && siblings::is_outlier(case, pool, |it| dead.contains(it), now, sensors) =>
                {
                    case.eject(now)
                }
                _ => continue,
            };
            let report = case_report(name, case, now);
            self.transitions.push(Transition { change, report });
        }
        objection.is_none()
    }

    fn note(&mut self, name: &Name, case: &Case, change: Change, now: Duration) {
        self.transitions.push(Transition { change, report: case_report(name, case, now) });
    }

    pub fn take_transitions(&mut self) -> Vec<Transition> {
        std::mem::take(&mut self.transitions)
    }

    /// The backends whose pools [`Self::set_pools`] should be given.
    pub fn interest(&self) -> Interest {
        let keys = self.suspects.keys().chain(&self.reach.controls);
        Interest {
            addresses: keys.map(|key| key.address.ip()).collect(),
            nodes: self.nodes.keys().copied().collect(),
        }
    }

    /// For the plan.
    pub fn outliers(&self) -> OutliersByService {
        let down = self.cases.iter().filter(|(_, case)| case.is_down()).map(|(key, case)| {
            (
                key,
                Outlier {
                    pod: case.member.pod,
                    is_ejected: case.is_ejected(),
                    refuses: case.refuses(),
                    is_confirmed: case.is_confirmed(),
                },
            )
        });
        let presumed = self.presumed.iter().map(|(key, outlier)| (key, *outlier));
        let mut outliers = OutliersByService::default();
        for ((name, key), outlier) in
            down.chain(presumed).filter(|_| self.mode == OutlierDetection::Eject)
        {
            outliers.entry(name.clone()).or_default().0.insert(*key, outlier);
        }
        outliers
    }

    pub fn reports(&self, now: Duration, sensors: &mut impl Sensors) -> Vec<OutlierReport> {
        let cases = self
            .cases
            .iter()
            .filter(|(key, case)| is_reported(case) && !self.presumed.contains_key(key));
        let cases = cases.map(|((name, _), case)| case_report(name, case, now));
        cases.chain(self.presumed.keys().map(|key| presumed_report(key, sensors))).collect()
    }

    pub fn unreached(&self) -> Option<&Unreached> {
        self.reach.verdict.as_ref()
    }

    pub fn uid(&self, service: &Name) -> Option<&str> {
        self.services.get(service).map(|service| &*service.uid)
    }
}

fn pools(services: &BTreeMap<Name, ServicePools>) -> impl Iterator<Item = (&Name, &Pool)> {
    services.iter().flat_map(|(name, service)| service.pools.iter().map(move |pool| (name, pool)))
}

/// One that has not been probed may have failed only a client that a policy denies.
fn is_reported(case: &Case) -> bool {
    case.is_down() || case.is_contradicted()
}

fn case_report(service: &Name, case: &Case, now: Duration) -> OutlierReport {
    let state = if case.is_ejected() { Standing::Ejected } else { Standing::Failing };
    OutlierReport::new(service, &case.member.key, state, report::evidence(case, now), &case.stats)
}

fn presumed_report((service, key): &CaseKey, sensors: &mut impl Sensors) -> OutlierReport {
    let stats = sensors.stats(key).unwrap_or_default();
    OutlierReport::new(service, key, Standing::Ejected, report::DEAD_NODE.into(), &stats)
}
