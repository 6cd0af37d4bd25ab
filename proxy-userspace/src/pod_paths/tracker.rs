//! Keeps each pod's record in the kernel true to its network and its annotations.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    io,
    os::fd::AsFd as _,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use proxy_common::Path;
use tracing::{debug, info, warn};

use super::{
    decision::{self, Cause, Coverage, Decision, Facts, PodReport},
    directory::{Directory, PodNames},
    evidence,
    identity::{Cgroups, Netns},
    inbox::{Inbox, Input, PodInterfaces},
    lookout::{Expected, Lookout},
    member::Member,
    notices::Notice,
    roster::{LIMIT, Roster},
    sight::Sight,
};
use crate::{
    cluster::{
        facts::{Name, Update},
        pods::Pod,
    },
    datapath::PodTable,
    host::{netlink::Netlink, network::NetnsId},
};

/// Between looks at what sends no notice.
const POLL: Duration = Duration::from_millis(700);
/// Between readings of the kernel's records.
const AUDIT: Duration = Duration::from_secs(5);
/// Bounds the rounds that a flood of notices causes.
const PAUSE: Duration = Duration::from_millis(5);

pub trait Observer {
    /// Called often, also during a long round.
    fn progress(&self);
    fn pods(&self, pods: Vec<PodReport>);
    /// The pods that need their hooks now, and whose CNI plugins are surely done.
    fn started(&self, pods: BTreeSet<NetnsId>);
    fn names(&self, names: PodNames);
    fn pods_are_withheld(&self, are_withheld: bool);
    fn complaint(&self, name: &Name, pod: &Pod, message: String);
    fn repaired(&self);
    fn trouble(&self, trouble: Option<String>);
}

pub struct Tracker<O> {
    observer: O,
    sight: Sight,
    netlink: Netlink,
    lookout: Lookout,
    roster: Roster,
    table: Option<PodTable>,
    interfaces: Option<PodInterfaces>,
    pods: Directory,
    /// The namespaces whose every notice has been heard, and those that have changed their rules.
    heard: BTreeSet<NetnsId>,
    with_rules: BTreeSet<NetnsId>,
    has_inherited: bool,
    /// Something has happened that may change a decision.
    has_news: bool,
    next_poll: Instant,
    next_audit: Instant,
    reported: Option<(Vec<PodReport>, BTreeSet<NetnsId>)>,
}

impl<O: Observer> Tracker<O> {
    pub fn new(sight: Sight, cgroups: Cgroups, netlink: Netlink, observer: O) -> Self {
        Self {
            observer,
            sight,
            netlink,
            lookout: Lookout::default(),
            roster: Roster::new(cgroups),
            table: None,
            interfaces: None,
            pods: Directory::default(),
            heard: BTreeSet::new(),
            with_rules: BTreeSet::new(),
            has_inherited: false,
            has_news: false,
            next_poll: Instant::now(),
            next_audit: Instant::now(),
            reported: None,
        }
    }

    pub fn run(mut self, inbox: &Inbox) -> Infallible {
        loop {
            self.observer.progress();
            inbox.take().into_iter().for_each(|input| self.take_in(input));
            let notices = self.sight.notices.as_mut().map(|it| it.take()).unwrap_or_default();
            notices.into_iter().for_each(|notice| self.note(notice));
            let failure =
                self.round().err().map(|error| format!("pods may take the wrong path: {error:#}"));
            let full = self.roster.is_full.then(|| {
                format!("only {LIMIT} network namespaces get a path of their own, and the rest take the default")
            });
            self.observer.trouble(failure.or(full));
            thread::sleep(PAUSE);
            self.wait(inbox);
        }
    }

    fn wait(&self, inbox: &Inbox) {
        let stale = self.roster.members.values().filter(|member| member.is_stale);
        let next = stale.map(|member| member.next_inspection).fold(self.next_poll, Instant::min);
        let mut patience = next.saturating_duration_since(Instant::now());
        if self.is_ready() {
            patience = patience.min(self.lookout.patience());
        }
        let sources = [inbox.as_fd()]
            .into_iter()
            .chain(self.table.iter().filter(|_| self.is_ready()).map(PodTable::as_fd))
            .chain(self.sight.notices.iter().flat_map(|notices| notices.descriptors()));
        let mut sources = Vec::from_iter(sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)));
        // An interrupted wait only makes the next round early.
        let _ = poll(&mut sources, PollTimeout::from(patience.as_millis() as u16 + 1));
    }

    fn is_ready(&self) -> bool {
        self.table.is_some() && self.interfaces.is_some()
    }

    fn take_in(&mut self, input: Input) {
        self.has_news = true;
        self.lookout.hurry();
        match input {
            Input::Table(table) => self.table = Some(*table),
            Input::Interfaces(interfaces) => {
                let is_new = |id: &&NetnsId| {
                    self.interfaces.as_ref().is_some_and(|old| !old.coverage.contains_key(id))
                };
                let new = interfaces.coverage.keys().filter(is_new);
                new.for_each(|&id| self.lookout.expect(Expected::Interface(id)));
                self.interfaces = Some(interfaces);
                self.mark(|member| member.id.is_none());
            }
            Input::Pods(update) => {
                let is_list = matches!(update, Update::All(_));
                for (name, pod) in self.pods.apply(update) {
                    if let Some(message) = pod.path.complaint() {
                        self.observer.complaint(&name, &pod, message);
                    }
                    if !is_list {
                        self.lookout.expect(Expected::Pod(pod.uid_on_node.clone()));
                    }
                }
                self.observer.names(self.pods.names());
                self.observer.pods_are_withheld(false);
            }
            Input::NoPods => {
                self.pods.withhold();
                self.observer.pods_are_withheld(true);
            }
        }
    }

    fn mark(&mut self, is_stale: impl Fn(&Member) -> bool) {
        self.roster.members.values_mut().for_each(|member| member.is_stale |= is_stale(member));
    }

    fn note(&mut self, notice: Notice) {
        match notice {
            Notice::Changed(id) => self.mark(|member| member.id == Some(id)),
            Notice::Rules(id) => {
                self.mark(|member| member.id == Some(id));
                self.has_news |= self.with_rules.insert(id);
            }
            Notice::New(id) => {
                self.mark(|member| member.id.is_none());
                self.heard.insert(id);
            }
            Notice::Gone(id) => {
                self.heard.remove(&id);
                self.with_rules.remove(&id);
                self.lookout.forget(&Expected::Interface(id));
            }
            Notice::LostChanges => self.mark(|_| true),
            Notice::LostRules => {
                self.mark(|_| true);
                if !std::mem::take(&mut self.heard).is_empty() && !self.sight.may_enter {
                    warn!(
                        "some notices of pods' rules were lost, so a sidecar may be bypassed; `socklb status` shows the pods' paths, and socklb/path sets one"
                    );
                }
            }
        }
    }

    fn round(&mut self) -> Result<()> {
        let polls = is_due(&mut self.next_poll, POLL);
        if !self.is_ready() {
            return Ok(());
        }
        if self.lookout.patience().is_zero() {
            self.find_pods().context("cannot list the node's processes")?;
        }
        if let Some(table) = self.table.as_ref().filter(|_| !self.has_inherited) {
            self.roster.inherit(table.records());
            self.has_inherited = true;
        }
        self.take_sightings();
        self.inspect(polls);
        if !self.has_news {
            return Ok(());
        }
        self.decide();
        if let Some(table) = &mut self.table {
            if is_due(&mut self.next_audit, AUDIT) && table.audit()? {
                self.observer.repaired();
            }
            table.write(self.roster.records())?;
        }
        self.report();
        self.has_news = false;
        Ok(())
    }

    fn take_sightings(&mut self) {
        let Some(table) = &mut self.table else { return };
        let sightings = table.sightings();
        let pids_are_ours = !sightings.is_empty() && table.shares_our_pids();
        for sighting in sightings {
            let callers = pids_are_ours.then(|| self.meet(sighting.process as u32)).flatten();
            if callers.is_none() && sighting.cgroup == 0 {
                self.lookout.hurry();
            }
            self.roster.learn(&sighting, callers);
        }
    }

    fn meet(&mut self, process: u32) -> Option<Netns> {
        let mut is_hooked = |process| {
            let id = NetnsId::of_process(&mut self.netlink, process).ok().flatten();
            let coverage =
                id.zip(self.interfaces.as_ref()).and_then(|(id, it)| it.coverage.get(&id));
            coverage.is_some_and(|&coverage| coverage != Coverage::Unhooked)
        };
        self.roster.meet(process, &mut is_hooked)
    }

    fn find_pods(&mut self) -> io::Result<()> {
        let deserted = self.roster.take_deserted();
        let all = !deserted.is_empty() || self.lookout.is_time_for_all();
        self.roster.is_full &= !all;
        for process in self.lookout.look(all)? {
            self.meet(process);
        }
        deserted.into_iter().for_each(|(netns, member)| self.roster.restore(netns, member));
        self.has_news = true;
        Ok(())
    }

    fn inspect(&mut self, polls: bool) {
        let polls_legacy = polls && evidence::may_have_legacy_iptables();
        for member in self.roster.members.values_mut() {
            // No notice comes from a namespace that has no id.
            member.is_stale |= polls && (self.sight.notices.is_none() || !member.has_network);
            if member.is_stale && Instant::now() >= member.next_inspection {
                self.observer.progress();
                // Most likely the pod has just ended. If not, it is tried again.
                if let Err(error) = member.inspect(&mut self.netlink, self.sight.may_enter) {
                    debug!(process = member.process, "cannot inspect a pod's network: {error}");
                }
                self.has_news = true;
            } else if polls_legacy && member.id.is_some() && member.evidence.is_none() {
                member.evidence = evidence::legacy_iptables(member.process);
                self.has_news |= member.evidence.is_some();
            }
        }
    }

    fn decide(&mut self) {
        let Some(interfaces) = &self.interfaces else { return };
        for member in self.roster.members.values_mut().filter(|member| member.is_inspected) {
            let (id, uid) = (member.id, member.identity.uid.clone());
            let arrived = id.map(Expected::Interface).into_iter().chain(uid.map(Expected::Pod));
            arrived.for_each(|pod| self.lookout.forget(&pod));
            // With no way to see that rules have gone, they count for the pod's life.
            member.has_rules |= id.is_some_and(|id| self.with_rules.contains(&id));
            let is_shut_out = !self.sight.may_enter;
            let heard_of = (member.has_rules && is_shut_out).then(|| Decision::from(Cause::Rules));
            let facts = Facts {
                coverage: member.coverage(interfaces),
                metadata: self.pods.metadata(member),
                evidence: member.evidence.as_ref().or(heard_of.as_ref()),
                default_path: interfaces.default_path,
                may_be_starting: member.cookie.is_none(),
                may_hide_rules: is_shut_out && !id.is_some_and(|id| self.heard.contains(&id)),
            };
            let decided = decision::decide(facts, member.decision.as_ref());
            let path = |decision: &Option<Decision>| decision.as_ref().map(|it| it.cause.path());
            if let Some(new) = &decided
                && path(&member.decision).unwrap_or(Path::Socket) != new.cause.path()
            {
                info!(
                    pod = self.pods.name(member),
                    "takes the {} path: {new}",
                    new.cause.path().as_str()
                );
            }
            member.decision = decided;
        }
    }

    fn report(&mut self) {
        let members = self.roster.members.values();
        let report =
            |member: &Member| PodReport::new(self.pods.name(member), member.decision.as_ref());
        let mut reports = Vec::from_iter(members.clone().filter(|it| it.has_network).map(report));
        reports.sort_by(|this, that| this.name.cmp(&that.name));
        let has_started = |member: &&Member| {
            let needs_hooks =
                member.decision.as_ref().is_none_or(|it| it.cause.path() == Path::Packet);
            member.cookie.is_some() || (needs_hooks && member.identity.uid.is_some())
        };
        let started =
            BTreeSet::from_iter(members.filter(has_started).filter_map(|member| member.id));
        let (old_reports, old_started) = self.reported.take().unzip();
        if old_reports.as_ref() != Some(&reports) {
            self.observer.pods(reports.clone());
        }
        if old_started.unwrap_or_default() != started {
            self.observer.started(started.clone());
        }
        self.reported = Some((reports, started));
    }
}

/// Whether `next` has come, in which case it moves on by `period`.
fn is_due(next: &mut Instant, period: Duration) -> bool {
    let is_due = Instant::now() >= *next;
    if is_due {
        *next = Instant::now() + period;
    }
    is_due
}
