//! Admits Services within the limits, and plans again those that a change touched.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use proxy_common::{Frontend, HealthPort, ServiceOptions};

use super::{
    catalog::{Catalog, Trigger},
    claims::Claims,
    health_ports::HealthPorts,
    mesh::ControlPlane,
    options::Options,
    outliers::{Outliers, OutliersByService},
    pools::{Interest, PoolUpdate, PoolWatch},
    problems::{self, Problem, Problems, Trouble},
    service::{ServicePlan, Stranded},
    size::Size,
    target::Target,
};
use crate::cluster::facts::{Change, Kind, Name, Service};

/// What the kernel should hold.
pub struct Plan {
    pub(super) catalog: Catalog,
    limit: Size,
    /// What each Service has in the tables. For one that outgrew the limit, its last state that fit.
    admitted: foldhash::HashMap<Name, Admitted>,
    /// The Services that do not fit, and what they need.
    pub(super) waiting: BTreeMap<Name, Size>,
    used: Size,
    stranded: Stranded,
    health_ports: HealthPorts,
    options: Options,
    pub(super) outliers: OutliersByService,
    pool_watch: PoolWatch,
    pub(super) claims: Claims,
    pub(super) problems: Problems,
}

#[derive(Default)]
struct Admitted {
    uid: Arc<str>,
    frontends: Box<[Frontend]>,
    size: Size,
    stranded: Stranded,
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
            limit,
            admitted: Default::default(),
            waiting: BTreeMap::new(),
            used: Size::default(),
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

    pub fn apply(&mut self, change: Change) {
        self.catalog.apply(change, &mut self.problems);
    }

    /// From now on, [`Self::settle`] returns the pools of these backends, and each change to them.
    pub fn watch_pools(&mut self, interest: Interest) {
        self.pool_watch
            .set_interest(interest, &self.catalog, |name| !self.waiting.contains_key(name));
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

    /// If not all Services fit, starts each from what an earlier agent left in the kernel, so that
    /// one that does not fit keeps its old state across a restart too.
    pub fn inherit(&mut self, left_in_kernel: impl Fn(&Frontend) -> Option<Target>) {
        let mut demands: Vec<_> = self.catalog.dirty().map(|name| self.demand(name)).collect();
        if demands.iter().fold(Size::default(), |sum, (size, _)| sum + *size).within(self.limit) {
            return;
        }
        demands.sort();
        for (_, name) in demands {
            let Some(service) = self.catalog.service(&name) else { continue };
            let old = ServicePlan::inherited(&name, service, &self.catalog, &left_in_kernel);
            if (self.used + old.size).within(self.limit) {
                self.admit(&name, old, &mut Vec::new());
            }
        }
    }

    /// Brings the plan up to date with the changes applied so far.
    pub fn settle(&mut self) -> Settled {
        if !self.is_complete() {
            return Settled::default();
        }
        let mut frontends = Vec::new();
        let before = self.used;
        let mut demands: Vec<_> =
            self.catalog.take_dirty().iter().map(|name| self.demand(name)).collect();
        // Smallest growth first: Services that shrink make room, and one huge one cannot crowd out many.
        demands.sort_by_cached_key(|(size, name)| (size.beyond(self.size_of(name)), name.clone()));
        for (size, name) in demands {
            self.replan(&name, size, &mut frontends);
        }
        if !before.within(self.used) {
            for (name, size) in self.waiting.clone() {
                if self.fits(&name, size) {
                    self.replan(&name, size, &mut frontends);
                }
            }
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
        self.used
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

    fn demand(&self, name: &Name) -> (Size, Name) {
        let size = |service| Size::of(service, &self.catalog.slices_of(name));
        (self.catalog.service(name).map(size).unwrap_or_default(), name.clone())
    }

    fn size_of(&self, name: &Name) -> Size {
        self.admitted.get(name).map(|admitted| admitted.size).unwrap_or_default()
    }

    fn fits(&self, name: &Name, size: Size) -> bool {
        (self.used - self.size_of(name) + size).within(self.limit)
    }

    fn replan(&mut self, name: &Name, size: Size, changed: &mut Vec<Frontend>) {
        let fits = self.fits(name, size);
        let service = self.catalog.service(name);
        let uid = service.map_or("", |service| &service.uid);
        let too_large = (!fits).then(|| problems::too_large(size, self.limit));
        let unserved = service.and_then(|service| problems::unserved(&service.unserved_ports));
        self.problems.set(Trouble::TooLarge, Kind::Service, name, uid, too_large);
        self.problems.set(Trouble::UnservedProtocol, Kind::Service, name, uid, unserved);
        let complaint = service.and_then(Service::complaint);
        self.problems.set(Trouble::InvalidAnnotation, Kind::Service, name, uid, complaint);

        self.pool_watch.replan(name, &self.catalog, fits);
        if !fits {
            self.waiting.insert(name.clone(), size);
            // It gives up the addresses that it no longer has, since another Service may get them.
            let ours = self.admitted.get(name).filter(|old| *old.uid == *uid);
            let kept = service.filter(|_| ours.is_some()).map(|service| {
                ServicePlan::inherited(name, service, &self.catalog, |frontend| {
                    self.claims.of(frontend, name).cloned()
                })
            });
            // A load balancer may send only where the old state has a backend.
            let serves = kept
                .iter()
                .flat_map(|it| it.targets.values())
                .any(|it| it.policy.local != 0 && !it.outside.is_empty());
            self.health_ports.replan(name, service, || {
                if serves { self.catalog.slices_of(name) } else { Vec::new() }
            });
            self.health_ports.count_dead(name, &self.catalog, None);
            return self.admit(name, kept.unwrap_or_default(), changed);
        }
        self.waiting.remove(name);
        self.health_ports.replan(name, service, || self.catalog.slices_of(name));
        let outliers = service.and_then(|service| Outliers::of(&self.outliers, name, service));
        self.health_ports.count_dead(name, &self.catalog, outliers);
        let planned = service.map(|it| ServicePlan::new(name, it, &self.catalog, size, outliers));
        self.admit(name, planned.unwrap_or_default(), changed);
    }

    fn admit(&mut self, name: &Name, planned: ServicePlan, changed: &mut Vec<Frontend>) {
        let old = self.admitted.remove(name).unwrap_or_default();
        self.used = self.used - old.size + planned.size;
        self.stranded.replace(old.stranded, planned.stranded);
        let service = self.catalog.service(name);
        let uid = service.map_or("", |service| &service.uid);
        let created = service.and_then(|service| service.exposure.as_ref()?.created);
        self.problems.set(
            Trouble::AddressRefused,
            Kind::Service,
            name,
            uid,
            planned.refused.map(problems::refused),
        );

        let dropped = old.frontends.iter().filter(|old| !planned.targets.contains_key(old));
        changed.extend(dropped.filter(|&&frontend| self.claims.withdraw(frontend, name)));
        let frontends: Box<[_]> = planned.targets.keys().copied().collect();
        for (frontend, target) in planned.targets {
            if self.claims.stake(frontend, name, created, target) {
                changed.push(frontend);
            }
        }
        self.options.replan(name, service.filter(|_| !frontends.is_empty()));
        if !frontends.is_empty() || planned.size != Size::default() {
            let admitted = Admitted {
                uid: service.map(|it| it.uid.clone()).unwrap_or_default(),
                frontends,
                size: planned.size,
                stranded: planned.stranded,
            };
            self.admitted.insert(name.clone(), admitted);
        }
    }

    fn judge_claims(&mut self, name: &Name) {
        let admitted = self.admitted.get(name);
        let lost = admitted.iter().flat_map(|it| &it.frontends).find_map(|frontend| {
            let owner = self.claims.owner(frontend).filter(|owner| *owner != name)?;
            Some(problems::conflict(frontend, owner))
        });
        let uid = admitted.map_or("", |it| &it.uid);
        self.problems.set(Trouble::AddressConflict, Kind::Service, name, uid, lost);
    }
}
