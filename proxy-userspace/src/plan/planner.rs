//! Plans again the Services that a change has touched.

use std::{collections::HashMap, net::IpAddr};

use ipnet::IpNet;
use proxy_common::{Forwarding, Frontend, HealthPort, ServiceOptions};

use super::{
    admission::Admission,
    catalog::{Catalog, Trigger},
    claims::Claims,
    health_ports::HealthPorts,
    key::service_key,
    mesh::ControlPlane,
    options::Options,
    outliers::{Outliers, OutliersByService},
    pools::{Interest, PoolUpdate, PoolWatch},
    problems::{self, Problem, Problems, Trouble},
    service::{ServicePlan, Stranded},
    size::Size,
    target::Target,
};
use crate::cluster::facts::{Change, Kind, Name};

/// What the kernel should hold.
pub struct Plan {
    pub(super) catalog: Catalog,
    admission: Admission,
    /// Only of the Services that have any.
    stranded_by_service: HashMap<Name, Stranded>,
    stranded: Stranded,
    health_ports: HealthPorts,
    options: Options,
    pub(super) outliers: OutliersByService,
    pool_watch: PoolWatch,
    pub(super) claims: Claims,
    pub(super) problems: Problems,
}

/// What one call of [`Plan::settle`] changed.
#[derive(Default)]
pub struct Settled {
    pub frontends: Vec<Frontend>,
    /// Health ports or Services' options.
    pub small_tables: bool,
    pub new_problems: Vec<Problem>,
    pub triggers: Vec<Trigger>,
    pub pools: Vec<PoolUpdate>,
}

impl Plan {
    pub fn new(limit: Size) -> Self {
        Self {
            catalog: Catalog::default(),
            admission: Admission::new(limit),
            stranded_by_service: HashMap::new(),
            stranded: Stranded::default(),
            health_ports: HealthPorts::default(),
            options: Options::default(),
            outliers: OutliersByService::default(),
            pool_watch: PoolWatch::default(),
            claims: Claims::default(),
            problems: Problems::default(),
        }
    }

    /// Serves only the externalIPs in `ranges`, if there are any.
    pub fn allowing_external_ips(mut self, ranges: Option<Box<[IpNet]>>) -> Self {
        self.catalog.allow_external_ips(ranges);
        self
    }

    pub fn with_forwarding(mut self, forwarding: Forwarding) -> Self {
        self.catalog.forwarding = forwarding;
        self.set_unwraps(forwarding == Forwarding::Dsr);
        self
    }

    /// Whether other nodes' wrapped packets may open flows, which can outlast the mode.
    pub fn set_unwraps(&mut self, unwraps: bool) {
        self.catalog.set_unwraps(unwraps);
    }

    pub fn apply(&mut self, change: Change) {
        self.catalog.apply(change, &mut self.problems);
    }

    /// From now on, [`Self::settle`] returns the pools of these backends, and each change to them.
    pub fn watch_pools(&mut self, interest: Interest) {
        self.pool_watch.set_interest(interest, &self.catalog);
    }

    pub fn set_outliers(&mut self, outliers: OutliersByService) {
        let old = std::mem::replace(&mut self.outliers, outliers);
        for name in old.keys().chain(self.outliers.keys()) {
            if old.get(name) != self.outliers.get(name) {
                self.catalog.touch(name);
            }
        }
    }

    /// How many nodes have endpoints, which stands in for the cluster's size.
    pub fn node_count(&self) -> usize {
        let endpoints = self.catalog.slices().flat_map(|slice| &slice.endpoints);
        foldhash::HashSet::from_iter(endpoints.filter_map(|endpoint| endpoint.node)).len()
    }

    /// Whether Services and slices have both been listed. Until then the plan says nothing.
    pub fn is_complete(&self) -> bool {
        self.catalog.is_complete()
    }

    /// If not all frontends fit, those that an earlier agent left in the kernel come first. Each is
    /// given with its [`Set::service`](proxy_common::Set::service).
    pub fn inherit(&mut self, left_in_kernel: impl FnOnce() -> Vec<(Frontend, u64)>) {
        if self.admission.has_room_for(self.catalog.dirty(), &self.catalog) {
            return;
        }
        let mut by_service = HashMap::<_, Vec<_>>::new();
        left_in_kernel()
            .into_iter()
            .for_each(|(frontend, key)| by_service.entry(key).or_default().push(frontend));
        let had = self
            .catalog
            .services()
            .filter_map(|(name, it)| Some((name, it, by_service.remove(&service_key(name))?)));
        let mut had = Vec::from_iter(had);
        had.sort_by_key(|(name, _, frontends)| (frontends.len(), *name));
        had.into_iter().for_each(|(name, service, frontends)| {
            self.admission.inherit(name, service, frontends)
        });
    }

    /// Brings the plan up to date with the changes applied so far.
    pub fn settle(&mut self) -> Settled {
        if !self.is_complete() {
            return Settled::default();
        }
        let mut frontends = Vec::new();
        for name in self.admission.review(self.catalog.take_dirty(), &self.catalog) {
            self.replan(&name, &mut frontends);
        }
        self.claims.take_contested().iter().for_each(|name| self.judge_claims(name));
        Settled {
            frontends,
            small_tables: self.health_ports.take_changed() | self.options.take_changed(),
            new_problems: self.problems.take_new(),
            triggers: self.catalog.take_triggers(),
            pools: self.pool_watch.take_updates(),
        }
    }

    pub fn target(&self, frontend: &Frontend) -> Option<&Target> {
        self.claims.winner(frontend)
    }

    pub fn targets(&self) -> impl ExactSizeIterator<Item = (&Frontend, &Target)> {
        self.claims.winners()
    }

    pub fn used(&self) -> Size {
        self.admission.used()
    }

    pub fn health_ports(&self) -> HashMap<u32, HealthPort> {
        self.health_ports.by_port()
    }

    /// Leaves in `ports` only the local endpoints that answer.
    pub fn discount_dead_endpoints(&self, ports: &mut HashMap<u32, HealthPort>) {
        self.health_ports.discount(ports);
    }

    /// The targets, and the fallbacks of those that have one: all that the tables hold.
    pub fn entries(&self) -> impl Iterator<Item = (Frontend, &Target)> {
        self.targets().flat_map(|(frontend, target)| {
            let fallback = target.fallback.as_deref().map(|whole| (frontend.fallback(), whole));
            fallback.into_iter().chain([(*frontend, target)])
        })
    }

    pub fn service_options(&self) -> HashMap<u64, ServiceOptions> {
        self.options.by_service()
    }

    /// A service mesh that the cluster has.
    pub fn mesh(&self) -> Option<&ControlPlane> {
        self.catalog.mesh()
    }

    pub fn has_pod_here(&self, own: &[IpAddr]) -> bool {
        self.catalog.has_pod_here(own)
    }

    pub fn stranded(&self) -> Stranded {
        self.stranded
    }

    pub fn problem_count(&self, trouble: Trouble) -> usize {
        self.problems.count(trouble)
    }

    /// A line for each kind of open problem. It names nothing, because the health port is public.
    pub fn problem_summary(&self) -> impl Iterator<Item = String> {
        let counts = Trouble::ALL.into_iter().map(|trouble| (trouble, self.problem_count(trouble)));
        counts.filter(|(_, count)| *count > 0).map(|(trouble, count)| {
            format!(
                "objects not served in full ({}): {count}; the log and Events name them",
                trouble.as_str()
            )
        })
    }

    fn replan(&mut self, name: &Name, changed: &mut Vec<Frontend>) {
        let (part, too_large) = self.admission.part(name, &self.catalog).unzip();
        self.catalog.set_part(name, part);
        let (catalog, service) = (&self.catalog, self.catalog.service(name));
        let outliers = service.and_then(|service| Outliers::of(&self.outliers, name, service));
        let planned =
            service.map(|it| ServicePlan::new(name, it, catalog, outliers)).unwrap_or_default();

        for (trouble, message) in [
            (Trouble::TooLarge, too_large),
            (
                Trouble::UnservedProtocol,
                service.and_then(|it| problems::unserved(&it.unserved_ports)),
            ),
            (Trouble::InvalidAnnotation, service.and_then(|it| it.complaint(catalog.forwarding))),
            (Trouble::AddressRefused, planned.refused.map(problems::refused)),
        ] {
            self.problems.set(
                trouble,
                Kind::Service,
                name,
                service.map_or("", |it| &it.uid),
                message,
            );
        }
        self.pool_watch.replan(name, catalog);
        self.health_ports.replan(name, catalog, outliers);
        self.options.replan(name, service.filter(|_| !planned.targets.is_empty()));
        let was_stranded = if planned.stranded == Stranded::default() {
            self.stranded_by_service.remove(name)
        } else {
            self.stranded_by_service.insert(name.clone(), planned.stranded)
        };
        self.stranded.replace(was_stranded.unwrap_or_default(), planned.stranded);

        let old = self.admission.record(name, planned.targets.keys().copied().collect());
        let dropped = old.iter().filter(|old| !planned.targets.contains_key(old));
        changed.extend(dropped.filter(|&&frontend| self.claims.withdraw(frontend, name)));
        let created = service.and_then(|service| service.exposure.as_ref()?.created);
        for (frontend, target) in planned.targets {
            if self.claims.stake(frontend, name, created, target) {
                changed.push(frontend);
            }
        }
    }

    fn judge_claims(&mut self, name: &Name) {
        let lost = self.admission.frontends_of(name).iter().find_map(|frontend| {
            let owner = self.claims.owner(frontend).filter(|owner| *owner != name)?;
            Some(problems::conflict(frontend, owner))
        });
        let uid = self.catalog.service(name).map_or("", |service| &service.uid);
        self.problems.set(Trouble::AddressConflict, Kind::Service, name, uid, lost);
    }
}
