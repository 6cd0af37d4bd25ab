//! The pods that run on this node, and the keys by which the hooks know them.

use std::{
    collections::{BTreeMap, HashMap},
    time::Instant,
};

use proxy_common::{PodKey, PodRecord, Sighting};

use super::{
    decision::{Cause, Decision},
    identity::{Cgroups, Identity, Netns},
    member::Member,
};

pub const LIMIT: usize = PodKey::CAPACITY / 2;

pub struct Roster {
    cgroups: Cgroups,
    node: Option<Netns>,
    pub members: BTreeMap<Netns, Member>,
    /// A pod was left out, since the last look at all processes.
    pub is_full: bool,
}

impl Roster {
    pub fn new(cgroups: Cgroups) -> Self {
        let node = Netns::of(std::process::id());
        Self { cgroups, node, members: BTreeMap::new(), is_full: false }
    }

    /// Takes on the pod that `process` is in, if that is new.
    pub fn meet(&mut self, process: u32, is_hooked: &mut impl FnMut(u32) -> bool) -> Option<Netns> {
        let netns = Netns::of(process).filter(|&netns| Some(netns) != self.node)?;
        // The inode may have passed to a new pod already.
        let is_deserted = |it: &Member| it.process != process && it.has_left(netns);
        let old = self.members.extract_if(netns..=netns, |_, it| is_deserted(it)).next();
        let met = self.admit(process, netns, is_hooked);
        old.into_iter().for_each(|(netns, old)| self.restore(netns, old));
        met
    }

    fn admit(
        &mut self,
        process: u32,
        netns: Netns,
        is_hooked: &mut impl FnMut(u32) -> bool,
    ) -> Option<Netns> {
        let known = self.members.get(&netns).map(|member| member.identity.uid.is_some());
        if known == Some(true) {
            return Some(netns);
        }
        let identity = self.cgroups.identify(process, netns)?;
        // The process that it was first known by may have been a CNI plugin's, on a visit.
        if known.is_some() && identity.uid.is_none() {
            return Some(netns);
        }
        // A pod may make namespaces of its own. They go by its cgroup, and so take its path.
        let is_same_pod =
            |member: &Member| identity.uid.is_some() && member.identity.uid == identity.uid;
        if let Some((&other, member)) = self.members.iter().find(|(_, member)| is_same_pod(member))
        {
            let is_unhooked =
                member.decision.as_ref().is_none_or(|it| it.cause == Cause::NoInterface);
            let is_better = is_unhooked && is_hooked(process) && !is_hooked(member.process);
            // A pod whose sandbox is made again keeps its UID.
            if !is_better && !member.has_left(other) {
                return None;
            }
            self.members.remove(&other);
        }
        if known.is_none() && self.members.len() >= LIMIT {
            self.is_full = true;
            return None;
        }
        self.members.insert(netns, Member::new(process, identity));
        Some(netns)
    }

    /// Removes the members whose processes have left them. Others may still be there.
    pub fn take_deserted(&mut self) -> Vec<(Netns, Member)> {
        self.members.extract_if(.., |&netns, member| member.has_left(netns)).collect()
    }

    /// Gives a member back what it had, if it has been met again and is surely the same pod.
    pub fn restore(&mut self, netns: Netns, old: Member) {
        let is_same =
            |new: &&mut Member| new.identity == old.identity && old.identity != Identity::default();
        if let Some(new) = self.members.get_mut(&netns).filter(is_same) {
            (new.cookie, new.decision, new.has_rules) = (old.cookie, old.decision, old.has_rules);
        }
    }

    /// Takes over what an earlier agent knew.
    pub fn inherit(&mut self, records: &HashMap<PodKey, PodRecord>) {
        for (key, record) in records {
            let Some(member) = self.members.get_mut(&Netns(record.netns_inode)) else { continue };
            let by_cgroup = member.identity.cgroup.map(|id| records.get(&PodKey::of_cgroup(id)));
            // Otherwise the inode has passed to another pod.
            if by_cgroup.is_none_or(|it| it.is_some_and(|it| it.netns_inode == record.netns_inode))
            {
                member.cookie = member.cookie.or(Some(key.netns_cookie).filter(|&it| it != 0));
                member.decision = Decision::inherited(record);
                member.has_rules = record.has_rules != 0;
            }
        }
    }

    /// Gives a namespace's cookie to its pod. `callers` is the namespace of the process that dialled.
    ///
    /// The first caller is believed. An ambient mesh's proxy also dials from other pods' namespaces,
    /// but only after those pods have.
    pub fn learn(&mut self, sighting: &Sighting, callers: Option<Netns>) {
        if self.members.values().any(|member| member.cookie == Some(sighting.netns_cookie)) {
            return;
        }
        let is_its = |(netns, member): &(&Netns, &mut Member)| {
            callers.map_or(member.identity.cgroup == Some(sighting.cgroup), |it| it == **netns)
        };
        if let Some((_, member)) = self.members.iter_mut().find(is_its)
            && (member.cookie.is_none() || (callers.is_some() && !member.is_cookie_sure))
        {
            (member.cookie, member.is_cookie_sure) =
                (Some(sighting.netns_cookie), callers.is_some());
            (member.is_stale, member.next_inspection) = (true, Instant::now());
        }
    }

    /// What the hooks should have.
    pub fn records(&self) -> HashMap<PodKey, PodRecord> {
        let (mut records, mut shared) = (HashMap::new(), Vec::new());
        for (netns, member) in &self.members {
            let decided = member.decision.as_ref().map(Decision::record).unwrap_or_default();
            let record =
                PodRecord { has_rules: member.has_rules.into(), netns_inode: netns.0, ..decided };
            records.extend(member.cookie.map(|cookie| (PodKey::of_namespace(cookie), record)));
            let by_cgroup = member.identity.cgroup.map(PodKey::of_cgroup);
            shared.extend(by_cgroup.filter(|&key| records.insert(key, record).is_some()));
        }
        records.retain(|key, _| !shared.contains(key));
        records
    }
}
