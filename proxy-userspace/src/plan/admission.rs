//! Decides how much of each Service goes into the tables.
//!
//! A frontend that is taken away is an outage, so those go to whoever came first. Backends are
//! [shared out](super::shares).

use std::{collections::BTreeMap, sync::Arc};

use foldhash::{HashMap, fast::RandomState};
use proxy_common::Frontend;

use super::{
    catalog::{Catalog, Part},
    frontends, problems,
    shares::{Level, Shares},
    size::Size,
    trim,
};
use crate::cluster::facts::{Name, Service};

pub struct Admission {
    limit: Size,
    grants: HashMap<Name, Grant>,
    frontends: usize,
    shares: Shares,
    level: Level,
    /// The Services whose frontends do not all fit: how many they have, and what is left of them.
    waiting: BTreeMap<Name, (usize, Service)>,
    order: RandomState,
}

#[derive(Default)]
struct Grant {
    uid: Arc<str>,
    /// The frontends that it may have, and the backends that those ask for.
    size: Size,
    /// The frontends that it has in the plan.
    frontends: Box<[Frontend]>,
}

impl Admission {
    pub fn new(limit: Size) -> Self {
        Self {
            limit,
            grants: HashMap::default(),
            frontends: 0,
            shares: Shares::default(),
            level: Level::HIGHEST,
            waiting: BTreeMap::new(),
            order: RandomState::default(),
        }
    }

    /// Whether all frontends of the `names` fit, with no other Service.
    pub fn has_room_for<'a>(
        &self,
        names: impl Iterator<Item = &'a Name>,
        catalog: &Catalog,
    ) -> bool {
        let counts = Vec::from_iter(
            names.filter_map(|name| catalog.whole_service(name)).map(frontends::count),
        );
        counts.iter().sum::<usize>() <= self.limit.frontends
            && counts.iter().all(|&it| it <= Size::SERVICE_LIMIT.frontends)
    }

    /// Takes `frontends` for what the Service had, if they fit.
    pub fn inherit(&mut self, name: &Name, service: &Service, frontends: Vec<Frontend>) {
        let size = Size {
            frontends: frontends::count(&trim::to_frontends(service, &frontends)),
            backends: 0,
        };
        if self.fits(name, size.frontends) {
            self.frontends += size.frontends;
            self.grants.insert(
                name.clone(),
                Grant { uid: service.uid.clone(), size, frontends: frontends.into() },
            );
        }
    }

    /// Takes in changes to the `dirty` Services. Returns them, and the others whose part has changed.
    pub fn review(
        &mut self,
        dirty: impl IntoIterator<Item = Name>,
        catalog: &Catalog,
    ) -> Vec<Name> {
        let (mut names, before) = (Vec::from_iter(dirty), self.frontends);
        // Smallest growth first: Services that shrink make room, and one huge one cannot crowd out many.
        names.sort_by_cached_key(|name| {
            let wanted = catalog.whole_service(name).map_or(0, frontends::count);
            (wanted.saturating_sub(self.granted(name).frontends), name.clone())
        });
        names.iter().for_each(|name| self.grant(name, catalog));
        if self.frontends < before {
            for (name, wanted) in
                Vec::from_iter(self.waiting.iter().map(|(name, it)| (name.clone(), it.0)))
            {
                if self.fits(&name, wanted) {
                    self.grant(&name, catalog);
                    names.push(name);
                }
            }
        }
        let level = self.shares.level(self.limit.backends);
        let old = std::mem::replace(&mut self.level, level);
        if old != level {
            let moved = self
                .grants
                .iter()
                .filter(|(_, it)| old.cut(it.size.backends) != level.cut(it.size.backends));
            names.extend(moved.map(|(name, _)| name.clone()));
            names.sort();
            names.dedup();
        }
        names
    }

    fn granted(&self, name: &Name) -> Size {
        self.grants.get(name).map(|grant| grant.size).unwrap_or_default()
    }

    fn fits(&self, name: &Name, frontends: usize) -> bool {
        frontends <= Size::SERVICE_LIMIT.frontends
            && self.frontends - self.granted(name).frontends + frontends <= self.limit.frontends
    }

    fn grant(&mut self, name: &Name, catalog: &Catalog) {
        let whole = catalog.whole_service(name);
        self.waiting.remove(name);
        if let Some(service) = whole.filter(|it| !self.fits(name, frontends::count(it))) {
            let had = self
                .grants
                .get(name)
                .filter(|old| old.uid == service.uid)
                .map(|old| &*old.frontends);
            let mut kept = trim::to_frontends(service, had.unwrap_or_default());
            if !self.fits(name, frontends::count(&kept)) {
                kept = trim::to_frontends(service, &[]);
            }
            self.waiting.insert(name.clone(), (frontends::count(service), kept));
        }
        let service = self.waiting.get(name).map(|(_, kept)| kept).or(whole);
        let size = service.map(|it| Size::of(it, &catalog.whole_slices(name))).unwrap_or_default();
        let grant = self.grants.entry(name.clone()).or_default();
        self.frontends = self.frontends - grant.size.frontends + size.frontends;
        self.shares.replace(grant.size.backends, size.backends);
        (grant.size, grant.uid) = (size, whole.map(|it| it.uid.clone()).unwrap_or_default());
    }

    /// What is served of a Service that does not fit, and why.
    pub fn part(&self, name: &Name, catalog: &Catalog) -> Option<(Part, String)> {
        let (waiting, wanted) = (self.waiting.get(name), self.granted(name).backends);
        let room = self.level.cut(wanted);
        let too_many = waiting.map(|&(wanted, _)| problems::too_many_frontends(wanted, self.limit));
        let why =
            too_many.or(room.map(|room| problems::too_many_backends(wanted, room, self.limit)))?;
        let mut service = waiting.map(|(_, kept)| kept).or(catalog.whole_service(name))?.clone();
        let slices = room.map(|room| {
            trim::to_backends(&mut service, &catalog.whole_slices(name), room, &self.order)
        });
        Some((Part { service, slices }, why))
    }

    /// Notes the frontends that a Service now has in the plan, and returns those that it had.
    pub fn record(&mut self, name: &Name, frontends: Box<[Frontend]>) -> Box<[Frontend]> {
        let Some(grant) = self.grants.get_mut(name) else { return Box::default() };
        let old = std::mem::replace(&mut grant.frontends, frontends);
        if grant.size == Size::default() {
            self.grants.remove(name);
        }
        old
    }

    pub fn frontends_of(&self, name: &Name) -> &[Frontend] {
        self.grants.get(name).map_or(&[], |grant| &grant.frontends)
    }

    /// Services that are cut down count as taking all that they may.
    pub fn used(&self) -> Size {
        Size { frontends: self.frontends, backends: self.shares.total().min(self.limit.backends) }
    }
}
