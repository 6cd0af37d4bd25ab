//! The facts as they stand, and the Services that changes have touched.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::SystemTime};

use foldhash::{HashMap, HashSet};
use ipnet::IpNet;
use proxy_common::{Family, Forwarding, Frontend};

use super::{
    frontends::FrontendKind,
    guard::{Guard, Refusal},
    mesh::ControlPlane,
    problems::{self, Problems, Trouble},
};
use crate::cluster::{
    facts::{Change, Decoded, Kind, Name, Service, Slice, Update},
    lookup::ServiceFacts,
};

/// When the cluster began an endpoint change, for measuring how long it took to arrive.
#[derive(Clone, Copy, Debug)]
pub struct Trigger {
    pub family: Family,
    pub time: SystemTime,
}

/// What is served of a Service that does not fit.
pub struct Part {
    pub service: Service,
    /// `None` if they are whole.
    pub slices: Option<Vec<Slice>>,
}

#[derive(Default)]
pub struct Catalog {
    services: HashMap<Name, Arc<Service>>,
    slices: HashMap<Name, Arc<Slice>>,
    /// Each Service's slices, sorted so that the order of events decides no tie.
    owned: HashMap<Name, Vec<Name>>,
    parts: HashMap<Name, Part>,
    zone: Option<Box<str>>,
    pub forwarding: Forwarding,
    /// Whether wrapped packets may open flows here.
    unwraps: bool,
    guard: Guard,
    meshes: BTreeMap<Name, ControlPlane>,
    services_listed: bool,
    slices_listed: bool,
    dirty: HashSet<Name>,
    triggers: Vec<Trigger>,
}

impl Catalog {
    pub fn allow_external_ips(&mut self, ranges: Option<Box<[IpNet]>>) {
        self.guard.allowed = ranges;
    }

    pub fn unwraps(&self) -> bool {
        self.unwraps
    }

    pub fn set_unwraps(&mut self, unwraps: bool) {
        self.unwraps = unwraps;
        let exposed = self.services.iter().filter(|(_, it)| it.exposure.is_some());
        self.dirty.extend(exposed.map(|(name, _)| name.clone()));
    }

    pub fn apply(&mut self, change: Change, problems: &mut Problems) {
        match change {
            Change::Services(update) => {
                self.services_listed |= matches!(update, Update::All(_));
                for (name, service) in unpack(update, Kind::Service, &self.services, problems) {
                    self.put_service(name, service);
                }
            }
            Change::Slices(update) => {
                let listed = matches!(update, Update::All(_));
                for (name, slice) in unpack(update, Kind::EndpointSlice, &self.slices, problems) {
                    let mut versions = self.slices.get(&name).into_iter().chain(&slice);
                    let api_service = versions
                        .find(|it| Guard::is_api_service(&it.service))
                        .map(|it| it.service.clone());
                    self.put_slice(name, slice);
                    if let Some(service) = api_service {
                        let endpoints = Guard::api_endpoints_of(&self.whole_slices(&service));
                        self.guard.set_api_endpoints(endpoints, &mut self.dirty);
                    }
                }
                self.slices_listed |= listed;
            }
            Change::Zone(zone) if zone != self.zone => {
                self.zone = zone;
                self.dirty.extend(self.services.keys().cloned());
            }
            Change::Zone(_) => {}
            Change::Assigned(addresses) => {
                for address in self.guard.set_assigned(addresses) {
                    self.dirty.extend(
                        self.services
                            .iter()
                            .filter(|(_, it)| it.cluster_ips.contains(&address))
                            .map(|(name, _)| name.clone()),
                    );
                }
            }
            Change::ApiServer(address) => self.guard.reached_api(address, &mut self.dirty),
        }
    }

    fn put_service(&mut self, name: Name, service: Option<Arc<Service>>) {
        if self.services.get(&name) == service.as_ref() {
            return;
        }
        self.dirty.insert(name.clone());
        self.guard.replace_service(
            &name,
            self.services.get(&name).map(Arc::as_ref),
            service.as_deref(),
            &mut self.dirty,
        );
        match ControlPlane::of_service(&name).filter(|_| service.is_some()) {
            Some(mesh) => self.meshes.insert(name.clone(), mesh),
            None => self.meshes.remove(&name),
        };
        match service {
            Some(service) => self.services.insert(name, service),
            None => self.services.remove(&name),
        };
    }

    fn put_slice(&mut self, name: Name, slice: Option<Arc<Slice>>) {
        if self.slices.get(&name) == slice.as_ref() {
            return;
        }
        let old = self.slices.remove(&name);
        if let Some(old) = &old {
            if let Some(siblings) = self.owned.get_mut(&old.service) {
                siblings.retain(|sibling| *sibling != name);
                if siblings.is_empty() {
                    self.owned.remove(&old.service);
                }
            }
            self.dirty.insert(old.service.clone());
        }
        let Some(slice) = slice else { return };
        // What the first list holds happened before we started, and says nothing of our speed.
        if self.slices_listed && slice.triggered != old.and_then(|old| old.triggered) {
            self.triggers
                .extend(slice.triggered.map(|time| Trigger { family: slice.family, time }));
        }
        let siblings =
            self.owned.entry(slice.service.clone()).or_insert_with(|| Vec::with_capacity(1));
        siblings.insert(siblings.partition_point(|sibling| *sibling < name), name.clone());
        self.dirty.insert(slice.service.clone());
        self.slices.insert(name, slice);
    }

    pub fn is_complete(&self) -> bool {
        self.services_listed && self.slices_listed
    }

    pub fn set_part(&mut self, name: &Name, part: Option<Part>) {
        match part {
            Some(part) => self.parts.insert(name.clone(), part),
            None => self.parts.remove(name),
        };
    }

    /// As it is served, which may be in part.
    pub fn service(&self, name: &Name) -> Option<&Service> {
        self.parts.get(name).map(|part| &part.service).or(self.whole_service(name))
    }

    pub fn whole_service(&self, name: &Name) -> Option<&Service> {
        self.services.get(name).map(Arc::as_ref)
    }

    pub fn services(&self) -> impl Iterator<Item = (&Name, &Service)> {
        self.services
            .iter()
            .map(|(name, whole)| (name, self.parts.get(name).map_or(&**whole, |it| &it.service)))
    }

    pub fn slices(&self) -> impl Iterator<Item = &Slice> {
        self.slices.values().map(Arc::as_ref)
    }

    /// As they are served, which may be in part.
    pub fn slices_of(&self, service: &Name) -> Vec<&Slice> {
        let part = self.parts.get(service).and_then(|part| part.slices.as_ref());
        part.map_or_else(|| self.whole_slices(service), |slices| slices.iter().collect())
    }

    pub fn whole_slices(&self, service: &Name) -> Vec<&Slice> {
        self.owned
            .get(service)
            .into_iter()
            .flatten()
            .filter_map(|name| self.slices.get(name).map(Arc::as_ref))
            .collect()
    }

    /// Whole, for another thread to work on.
    pub fn shared_facts(&self, name: &Name) -> ServiceFacts {
        let owned = self.owned.get(name).into_iter().flatten();
        ServiceFacts {
            service: self.services.get(name).cloned(),
            slices: owned.filter_map(|name| self.slices.get(name).cloned()).collect(),
        }
    }

    pub fn shared_slices(&self) -> Vec<Arc<Slice>> {
        self.slices.values().cloned().collect()
    }

    pub fn refusal(&self, kind: FrontendKind, frontend: &Frontend) -> Option<Refusal> {
        self.guard.refusal(kind, frontend)
    }

    pub fn mesh(&self) -> Option<&ControlPlane> {
        self.meshes.values().next()
    }

    /// Whether some endpoint on this node has none of the node's own addresses.
    pub fn has_pod_here(&self, own: &[IpAddr]) -> bool {
        self.slices
            .values()
            .flat_map(|it| &it.endpoints)
            .any(|it| it.local && !own.contains(&it.address))
    }

    pub fn zone(&self) -> Option<&str> {
        self.zone.as_deref()
    }

    pub fn dirty(&self) -> impl Iterator<Item = &Name> {
        self.dirty.iter()
    }

    /// Has the Service planned again.
    pub fn touch(&mut self, name: &Name) {
        self.dirty.insert(name.clone());
    }

    pub fn take_dirty(&mut self) -> HashSet<Name> {
        std::mem::take(&mut self.dirty)
    }

    pub fn take_triggers(&mut self) -> Vec<Trigger> {
        std::mem::take(&mut self.triggers)
    }
}

/// An update as one fact or absence for each name, with the deletions that a list implies.
fn unpack<T>(
    update: Update<T>,
    kind: Kind,
    known: &HashMap<Name, Arc<T>>,
    problems: &mut Problems,
) -> Vec<(Name, Option<Arc<T>>)> {
    let objects = match update {
        Update::One(name, decoded) => vec![(name, decoded)],
        Update::All(mut objects) => {
            let listed: HashSet<&Name> = objects.iter().map(|(name, _)| name).collect();
            let gone: Vec<_> = (known.keys().chain(problems.names(Trouble::Undecodable, kind)))
                .filter(|name| !listed.contains(name))
                .map(|name| (name.clone(), Decoded::Absent))
                .collect();
            objects.extend(gone);
            objects
        }
    };
    let fact = |(name, decoded)| {
        let (fact, message) = match decoded {
            Decoded::Usable(fact) => (Some(fact), None),
            Decoded::Absent => (None, None),
            Decoded::Broken(cause) => (None, Some(problems::undecodable(&cause))),
        };
        problems.set(Trouble::Undecodable, kind, &name, "", message);
        (name, fact)
    };
    objects.into_iter().map(fact).collect()
}
