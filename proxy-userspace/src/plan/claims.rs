//! Which Service owns a frontend.
//!
//! Two can claim one: anyone may name an external address, and a ClusterIP or NodePort may be
//! reused while we still hold its last owner. The older wins, and then the first by name. The order
//! of events plays no part, so every node agrees.

use std::{collections::hash_map::Entry, time::SystemTime};

use foldhash::{HashMap, HashSet};
use proxy_common::Frontend;

use super::target::Target;
use crate::cluster::facts::Name;

struct Claim {
    created: Option<SystemTime>,
    service: Name,
    target: Target,
}

#[derive(Default)]
pub struct Claims {
    /// Each list is sorted, winner first, and never empty.
    by_frontend: HashMap<Frontend, Vec<Claim>>,
    /// The Services that may have begun or ceased to lose a frontend.
    contested: HashSet<Name>,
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
        self.change(frontend, service, |claims| {
            claims.retain(|claim| claim.service != *service);
            let rank = claims.partition_point(|it| (it.created, &it.service) < (created, service));
            claims.insert(rank, Claim { created, service: service.clone(), target });
        })
    }

    /// Returns whether the frontend now leads somewhere else.
    pub fn withdraw(&mut self, frontend: Frontend, service: &Name) -> bool {
        self.change(frontend, service, |claims| claims.retain(|claim| claim.service != *service))
    }

    fn change(
        &mut self,
        frontend: Frontend,
        service: &Name,
        edit: impl FnOnce(&mut Vec<Claim>),
    ) -> bool {
        let mut entry = match self.by_frontend.entry(frontend) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry(Vec::with_capacity(1)),
        };
        let claims = entry.get_mut();
        let (before, had_rivals) =
            (claims.first().map(|it| (it.service.clone(), it.target.clone())), claims.len() > 1);
        let (owner, before) = before.unzip();
        edit(claims);
        if had_rivals || claims.len() > 1 {
            self.contested.insert(service.clone());
            // Only a new owner changes anything for the others.
            if claims.first().map(|claim| &claim.service) != owner.as_ref() {
                self.contested.extend(claims.iter().map(|claim| claim.service.clone()));
            }
        }
        let changed = claims.first().map(|claim| &claim.target) != before.as_ref();
        if claims.is_empty() {
            entry.remove();
        }
        changed
    }

    pub fn take_contested(&mut self) -> HashSet<Name> {
        std::mem::take(&mut self.contested)
    }

    pub fn of(&self, frontend: &Frontend, service: &Name) -> Option<&Target> {
        let claims = self.by_frontend.get(frontend)?;
        claims.iter().find(|claim| claim.service == *service).map(|claim| &claim.target)
    }

    pub fn owner(&self, frontend: &Frontend) -> Option<&Name> {
        self.by_frontend.get(frontend).map(|claims| &claims[0].service)
    }

    pub fn winner(&self, frontend: &Frontend) -> Option<&Target> {
        self.by_frontend.get(frontend).map(|claims| &claims[0].target)
    }

    pub fn winners(&self) -> impl ExactSizeIterator<Item = (&Frontend, &Target)> {
        self.by_frontend.iter().map(|(frontend, claims)| (frontend, &claims[0].target))
    }
}
