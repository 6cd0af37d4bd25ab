//! This node's Pods, as the API server has them.

use std::{collections::HashMap, sync::Arc};

use super::{decision::Metadata, member::Member};
use crate::cluster::{
    facts::{Decoded, Name, Update},
    pods::Pod,
};

/// By [`Pod::uid_on_node`].
pub type PodNames = HashMap<Arc<str>, String>;

#[derive(Default)]
pub struct Directory {
    /// By [`Pod::uid_on_node`].
    pods: HashMap<Arc<str>, (Name, Arc<Pod>)>,
    is_withheld: bool,
}

impl Directory {
    /// Returns the Pods that are new or have changed.
    pub fn apply(&mut self, update: Update<Pod>) -> Vec<(Name, Arc<Pod>)> {
        let (old, listed): (HashMap<_, _>, _) = match update {
            Update::One(name, pod) => {
                (self.pods.extract_if(|_, (it, _)| *it == name).collect(), vec![(name, pod)])
            }
            Update::All(listed) => (std::mem::take(&mut self.pods), listed),
        };
        self.is_withheld = false;
        let mut changed = Vec::new();
        for (name, pod) in listed {
            let Decoded::Usable(pod) = pod else { continue };
            let (uid, entry) = (pod.uid_on_node.clone(), (name, pod));
            // Any Pod may claim to be a static pod's mirror. The first to do so is believed.
            if self.pods.get(&uid).or(old.get(&uid)).is_some_and(|(first, _)| *first != entry.0) {
                continue;
            }
            changed.extend((old.get(&uid) != Some(&entry)).then(|| entry.clone()));
            self.pods.insert(uid, entry);
        }
        changed
    }

    /// Those that are known stay, since the permission may be back soon.
    pub fn withhold(&mut self) {
        self.is_withheld = true;
    }

    pub fn metadata(&self, member: &Member) -> Metadata<'_> {
        match member.identity.uid.as_ref().map(|uid| self.pods.get(uid)) {
            Some(Some((_, pod))) => Metadata::Known(pod),
            Some(None) if !self.is_withheld => Metadata::Awaited,
            _ => Metadata::Unavailable,
        }
    }

    pub fn names(&self) -> PodNames {
        self.pods.iter().map(|(uid, (name, _))| (uid.clone(), name.to_string())).collect()
    }

    pub fn name(&self, member: &Member) -> String {
        match member.identity.uid.as_ref().map(|uid| (uid, self.pods.get(uid))) {
            Some((_, Some((name, _)))) => name.to_string(),
            Some((uid, None)) => format!("UID {uid}"),
            None => format!("process {}", member.process),
        }
    }
}
