//! When to look for new pods, and among which processes. Listing them all is dear, so it is done
//! often only while a pod is known to be coming.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::host::{network::NetnsId, processes};

/// How long since a pod was announced, and the time between looks until then. The first pace finds a
/// sandbox before its containers connect.
const PACES: [(Duration, Duration); 2] = [
    (Duration::from_secs(10), Duration::from_millis(25)),
    (Duration::from_secs(300), Duration::from_millis(500)),
];
const SOON: Duration = Duration::from_millis(100);
const IDLE: Duration = Duration::from_secs(3);
/// Between looks at old processes too, which seldom change their namespaces.
const THOROUGH: Duration = Duration::from_secs(60);
/// A runtime forks first and enters the pod later, so a process is looked at for this long.
const YOUTH: Duration = Duration::from_millis(1200);

/// A pod that has been announced, and has no process yet.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Expected {
    Pod(Arc<str>),
    Interface(NetnsId),
}

#[derive(Default)]
pub struct Lookout {
    expected: BTreeMap<Expected, Instant>,
    is_hurried: bool,
    looked: Option<Instant>,
    looked_at_all: Option<Instant>,
    newest: Option<u32>,
    /// When each process was first listed. `None` for one that is no longer young.
    listed: HashMap<u32, Option<Instant>>,
}

impl Lookout {
    pub fn expect(&mut self, pod: Expected) {
        self.expected.insert(pod, Instant::now());
    }

    pub fn forget(&mut self, pod: &Expected) {
        self.expected.remove(pod);
    }

    /// Some pod may have come or gone unannounced.
    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// The time until the next look is due.
    pub fn patience(&self) -> Duration {
        let announced = self.expected.values().max().map_or(Duration::MAX, Instant::elapsed);
        let pace = PACES.into_iter().find(|(age, _)| announced < *age).map_or(IDLE, |(_, it)| it);
        let pace = if self.is_hurried { pace.min(SOON) } else { pace };
        self.looked.map_or(Duration::ZERO, |looked| pace.saturating_sub(looked.elapsed()))
    }

    pub fn is_time_for_all(&self) -> bool {
        self.looked_at_all.is_none_or(|looked| looked.elapsed() > THOROUGH)
    }

    /// The processes that began lately, or with `all` every one, oldest first.
    pub fn look(&mut self, all: bool) -> io::Result<Vec<u32>> {
        let (now, [.., (longest, _)]) = (Instant::now(), PACES);
        (self.looked, self.is_hurried) = (Some(now), false);
        self.expected.retain(|_, since| now - *since < longest);
        let newest = processes::newest();
        if all || newest.is_none() || newest != self.newest {
            let since = |pid| (pid, *self.listed.get(&pid).unwrap_or(&Some(now)));
            self.listed = processes::all()?.into_iter().map(since).collect();
            self.newest = newest;
        }
        if all {
            self.looked_at_all = Some(now);
        }
        let mut found = Vec::new();
        for (&pid, since) in self.listed.iter_mut().filter(|(_, since)| all || since.is_some()) {
            since.take_if(|since| now - *since > YOUTH);
            found.push(pid);
        }
        if all {
            processes::sort_oldest_first(&mut found);
        } else {
            // These looks are frequent, and ids seldom wrap among the young.
            found.sort_unstable();
        }
        Ok(found)
    }
}
