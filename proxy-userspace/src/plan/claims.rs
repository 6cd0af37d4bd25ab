//! Which Service owns a frontend.
//!
//! Two can claim one: anyone may name an external address, and a ClusterIP or NodePort may be
//! reused while we still hold its last owner. The older wins, and then the first by name. The order
//! of events plays no part, so every node agrees.

use std::{collections::BTreeMap, time::SystemTime};

use foldhash::{HashMap, HashSet};
use proxy_common::Frontend;

use super::target::Target;
use crate::cluster::facts::Name;

struct Claim {
    created: Option<SystemTime>,
    service: Name,
    target: Target,
}

/// The claims that lose one frontend.
#[derive(Default)]
struct Losers {
    ranked: BTreeMap<(Option<SystemTime>, Name), Target>,
    created: HashMap<Name, Option<SystemTime>>,
}

impl Losers {
    fn insert(&mut self, Claim { created, service, target }: Claim) {
        self.created.insert(service.clone(), created);
        self.ranked.insert((created, service), target);
    }

    fn remove(&mut self, service: &Name) {
        if let Some(created) = self.created.remove(service) {
            self.ranked.remove(&(created, service.clone()));
        }
    }

    fn pop_first(&mut self) -> Option<Claim> {
        let ((created, service), target) = self.ranked.pop_first()?;
        self.created.remove(&service);
        Some(Claim { created, service, target })
    }
}

#[derive(Default)]
pub struct Claims {
    winners: HashMap<Frontend, Box<Claim>>,
    /// None is empty.
    losers: HashMap<Frontend, Losers>,
    /// The Services that may have begun or ceased to lose a frontend.
    contested: HashSet<Name>,
    /// The frontends whose losers now lose to another.
    overturned: HashSet<Frontend>,
}

impl Claims {
    /// Returns whether the frontend now leads somewhere else.
    pub fn stake(
        &mut self,
        frontend: Frontend,
        service: &Name,
        created: Option<SystemTime>,
        target: Target,
    ) -> bool {
        self.replace(frontend, service, Some(Claim { created, service: service.clone(), target }))
    }

    /// Returns whether the frontend now leads somewhere else.
    pub fn withdraw(&mut self, frontend: Frontend, service: &Name) -> bool {
        self.replace(frontend, service, None)
    }

    fn replace(&mut self, frontend: Frontend, service: &Name, mut claim: Option<Claim>) -> bool {
        let old = self.winners.remove(&frontend);
        let (owner, before) =
            old.as_ref().map(|it| (it.service.clone(), it.target.clone())).unzip();
        if owner.as_ref().is_some_and(|it| it != service) || self.losers.contains_key(&frontend) {
            let mut all = self.losers.remove(&frontend).unwrap_or_default();
            old.into_iter().for_each(|it| all.insert(*it));
            all.remove(service);
            claim.into_iter().for_each(|it| all.insert(it));
            claim = all.pop_first();
            self.losers.extend((!all.ranked.is_empty()).then_some((frontend, all)));
            self.contested.insert(service.clone());
            if let Some(winner) = claim.as_ref().filter(|it| Some(&it.service) != owner.as_ref()) {
                self.contested.insert(winner.service.clone());
                self.overturned.insert(frontend);
            }
        }
        let changed = claim.as_ref().map(|it| &it.target) != before.as_ref();
        self.winners.extend(claim.map(|it| (frontend, it.into())));
        changed
    }

    pub fn take_contested(&mut self) -> HashSet<Name> {
        let overturned = std::mem::take(&mut self.overturned);
        let losers = overturned.iter().filter_map(|frontend| self.losers.get(frontend));
        self.contested.extend(losers.flat_map(|it| it.created.keys().cloned()));
        std::mem::take(&mut self.contested)
    }

    pub fn owner(&self, frontend: &Frontend) -> Option<&Name> {
        self.winners.get(frontend).map(|claim| &claim.service)
    }

    pub fn winner(&self, frontend: &Frontend) -> Option<&Target> {
        self.winners.get(frontend).map(|claim| &claim.target)
    }

    pub fn winners(&self) -> impl ExactSizeIterator<Item = (&Frontend, &Target)> {
        self.winners.iter().map(|(frontend, claim)| (frontend, &claim.target))
    }
}
