//! Finds the sockets that a change has left behind, and moves or aborts them.

use std::{
    collections::{HashMap, HashSet},
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::mpsc::{Receiver, RecvTimeoutError},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use procfs::process::Process;
use proxy_common::{ConnectedUdp, Frontend, Protocol};
use socket2::Socket;
use tracing::warn;

use super::{
    abort::{self, Connected},
    means::Means,
    notifier::Written,
    reconnect::Reconnector,
    search::{self, Search},
};
use crate::plan::Backends;

/// A debounce: it gathers a rollout's changes into one search, and lets a hook that raced them finish.
const GATHER: Duration = Duration::from_millis(20);
/// A socket that was not found may be in the middle of its `connect()`.
const SECOND_LOOK: Duration = Duration::from_millis(200);
const IDLE: Duration = Duration::from_millis(500);

struct Served {
    serving: Backends,
    takes_new: bool,
}

/// The sockets that need moving.
#[derive(Default)]
struct Stale {
    /// By cookie.
    translated: HashMap<u64, ConnectedUdp>,
    /// By inode.
    untranslated: HashMap<u64, Frontend>,
}

impl Stale {
    fn is_empty(&self) -> bool {
        self.translated.is_empty() && self.untranslated.is_empty()
    }
}

/// See [`Reconnector::keep_waiting`].
fn is_waiting(record: &ConnectedUdp) -> bool {
    record.peer.backend.socket_addr() == record.peer.frontend.socket_addr()
}

/// What became of a socket that needed moving.
#[derive(Clone, Copy)]
pub enum Outcome {
    Moved,
    Aborted,
    Unreached,
}

impl Outcome {
    pub const ALL: [Self; 3] = [Self::Moved, Self::Aborted, Self::Unreached];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Moved => "moved",
            Self::Aborted => "aborted",
            Self::Unreached => "unreached",
        }
    }
}

pub struct Observer<'a> {
    /// Called often, also during a long search.
    pub progress: &'a dyn Fn(),
    /// Called with a number of sockets.
    pub count: &'a dyn Fn(Outcome, u64),
}

pub struct Rebinder<'a> {
    observer: Observer<'a>,
    can_borrow: bool,
    frontends: HashMap<Frontend, Served>,
    node_port_addresses: Vec<IpAddr>,
    /// Some backend has stopped serving.
    lost: bool,
    /// Some frontend has begun to take connections.
    gained: bool,
    /// The sockets that the last search did not find, and when it ended.
    missed: Option<(Stale, Instant)>,
    /// Sockets that were given up on, by cookie. Their records stay, for an agent with the privilege.
    unreached: HashMap<u64, SocketAddr>,
}

impl<'a> Rebinder<'a> {
    pub fn new(means: &Means, observer: Observer<'a>) -> Self {
        Self {
            observer,
            can_borrow: means.can_reconnect(),
            frontends: HashMap::new(),
            node_port_addresses: Vec::new(),
            lost: false,
            gained: false,
            missed: None,
            unreached: HashMap::new(),
        }
    }

    pub fn run(mut self, written: &Receiver<Written>) -> Infallible {
        let mut reconnector = None;
        loop {
            (self.observer.progress)();
            let patience = if self.missed.is_some() { SECOND_LOOK / 2 } else { IDLE };
            let first = written.recv_timeout(patience);
            match first {
                Ok(_) => thread::sleep(GATHER),
                // The datapath thread has died, which the watchdog reports.
                Err(RecvTimeoutError::Disconnected) => thread::sleep(IDLE),
                Err(RecvTimeoutError::Timeout) => {}
            }
            for written in first.into_iter().chain(written.try_iter()) {
                reconnector = self.take_in(written).or(reconnector);
            }
            if let Some(Err(cause)) = reconnector.as_mut().map(|it| self.follow(it)) {
                warn!("cannot follow connected UDP sockets; retrying: {cause:#}");
                thread::sleep(IDLE);
            }
        }
    }

    /// Returns the reconnector that came with it, if any.
    fn take_in(
        &mut self,
        Written { changes, afresh, node_port_addresses }: Written,
    ) -> Option<Reconnector> {
        if afresh.is_some() {
            (self.frontends, self.lost, self.gained) = (HashMap::new(), true, true);
        }
        if let Some(addresses) = node_port_addresses {
            self.node_port_addresses = addresses;
        }
        let mut compared = HashSet::new();
        for (frontend, target) in changes {
            let old = self.frontends.remove(&frontend);
            let new =
                target.map(|it| Served { takes_new: !it.eligible.is_empty(), serving: it.serving });
            let (before, after) = (
                old.as_ref().map(|it| it.serving.clone()),
                new.as_ref().map(|it| it.serving.clone()),
            );
            let (before, after) = (before.unwrap_or_default(), after.unwrap_or_default());
            // Any number of frontends may share the two lists.
            if !self.lost && compared.insert((before.clone(), after.clone())) {
                self.lost = before.iter().any(|backend| after.binary_search(backend).is_err());
            }
            self.gained |= new.as_ref().is_some_and(|new| new.takes_new)
                && !old.is_some_and(|old| old.takes_new);
            self.frontends.extend(new.map(|new| (frontend, new)));
        }
        afresh
    }

    fn served(&self, dialled: &Frontend) -> Option<&Served> {
        let address = dialled.address.ip();
        let is_node = |ours: &IpAddr| {
            *ours == address || (ours.is_loopback() && dialled.address.is_loopback_v4())
        };
        self.frontends.get(dialled).or_else(|| {
            self.frontends
                .get(&dialled.as_node_port())
                .filter(|_| self.node_port_addresses.iter().any(is_node))
        })
    }

    fn is_stale(&self, record: &ConnectedUdp) -> bool {
        match self.served(&record.peer.frontend) {
            Some(served) if served.serving.binary_search(&record.peer.backend).is_ok() => false,
            served if is_waiting(record) => served.is_some_and(|it| it.takes_new),
            _ => true,
        }
    }

    /// A move keeps the source address. One that came from `kube-ipvs0` would get no replies.
    fn has_usable_source(&self, socket: &Socket, frontend: &Frontend) -> bool {
        let source =
            socket.local_addr().ok().and_then(|it| Some(it.as_socket()?.ip().to_canonical()));
        source
            .is_none_or(|it| it != frontend.address.ip() || self.node_port_addresses.contains(&it))
    }

    fn follow(&mut self, reconnector: &mut Reconnector) -> Result<()> {
        let mut looked_before =
            self.missed.take_if(|(_, at)| at.elapsed() >= SECOND_LOOK).map(|(missed, _)| missed);
        let mut stale = Stale::default();
        let reads_records = self.lost || self.gained || looked_before.is_some();
        if reads_records {
            stale.translated = reconnector.records()?;
            self.unreached.retain(|cookie, backend| {
                stale
                    .translated
                    .get(cookie)
                    .is_some_and(|it| it.peer.backend.socket_addr() == *backend)
            });
            stale
                .translated
                .retain(|cookie, it| !self.unreached.contains_key(cookie) && self.is_stale(it));
        }
        if self.gained || looked_before.is_some() {
            let dialled =
                |peer: SocketAddr| Frontend::new(peer.ip().into(), peer.port(), Protocol::Udp);
            let sockets = search::connected_beside(&Process::myself()?)
                .map(|(inode, peer)| (inode, dialled(peer)));
            // A frontend may be its own backend, and then the socket is where it should be.
            let is_due = |it: &Frontend| {
                self.served(it).is_some_and(|served| {
                    served.takes_new
                        && !served
                            .serving
                            .iter()
                            .any(|backend| backend.socket_addr() == it.socket_addr())
                })
            };
            stale.untranslated = sockets.filter(|(_, frontend)| is_due(frontend)).collect();
        }
        (self.lost, self.gained) = (false, false);
        if self.can_borrow && !stale.is_empty() {
            self.reconnect(reconnector, &mut stale);
        }
        // Give up only on a socket that is missed twice with the same dead backend. One that has
        // changed backends meanwhile is being moved, and starts again.
        let earlier =
            looked_before.iter_mut().chain(self.missed.as_mut().map(|(missed, _)| missed));
        for missed in earlier.filter(|_| reads_records) {
            missed.translated.retain(|cookie, then| {
                stale
                    .translated
                    .get(cookie)
                    .is_some_and(|now| now.peer.backend == then.peer.backend)
            });
        }
        if let Some(missed) = looked_before {
            let translated = stale
                .translated
                .extract_if(|cookie, _| missed.translated.contains_key(cookie))
                .collect();
            let untranslated = stale
                .untranslated
                .extract_if(|inode, _| missed.untranslated.contains_key(inode))
                .collect();
            let unreached = self.give_up(reconnector, &Stale { translated, untranslated })?;
            self.unreached.extend(unreached);
        }
        if !stale.is_empty() && self.missed.is_none() {
            self.missed = Some((stale, Instant::now()));
        }
        Ok(())
    }

    /// Leaves in `stale` those that could not be moved.
    fn reconnect(&self, reconnector: &mut Reconnector, stale: &mut Stale) {
        let search = Search {
            inodes: stale.untranslated.keys().copied().collect(),
            ..Search::for_records(stale.translated.values())
        };
        search.run(self.observer.progress, |inode, socket| {
            let cookie = socket.cookie().unwrap_or(0);
            // One that has no record dialled the pod directly.
            let frontend = stale
                .translated
                .get(&cookie)
                .map(|it| &it.peer.frontend)
                .or(stale.untranslated.get(&inode));
            if let Some(frontend) =
                frontend.copied().filter(|it| self.has_usable_source(&socket, it))
                && let Ok(moved) = reconnector.reconnect(&socket, &frontend)
            {
                (self.observer.count)(Outcome::Moved, moved.into());
                if let Some(record) = stale.translated.remove(&cookie)
                    && moved
                    && !self.served(&frontend).is_some_and(|it| it.takes_new)
                {
                    reconnector.keep_waiting(cookie, record);
                }
                stale.untranslated.remove(&inode);
            }
            stale.is_empty()
        });
    }

    /// Aborts the sockets that could not be moved, so that their programs see an error. Returns
    /// those that could not be aborted either, and whose records stay.
    fn give_up(
        &self,
        reconnector: &mut Reconnector,
        stale: &Stale,
    ) -> Result<Vec<(u64, SocketAddr)>> {
        if stale.is_empty() {
            return Ok(Vec::new());
        }
        let is_doomed = |it: &Connected| {
            stale.translated.get(&it.cookie).is_some_and(|record| {
                !is_waiting(record) && record.peer.backend.socket_addr() == it.peer
            }) || stale
                .untranslated
                .get(&it.inode)
                .is_some_and(|frontend| frontend.socket_addr() == it.peer)
        };
        let aborted = abort::abort(self.observer.progress, is_doomed);
        let (cookies, inodes): (HashSet<_>, HashSet<_>) =
            aborted.iter().map(|it| (it.cookie, it.inode)).unzip();
        let mut unreached =
            stale.untranslated.keys().filter(|it| !inodes.contains(it)).count() as u64;
        let mut kept = Vec::new();
        for (&cookie, record) in &stale.translated {
            if cookies.contains(&cookie) || is_waiting(record) {
                reconnector.forget(cookie, record)?;
            } else if self.can_borrow {
                unreached += u64::from(reconnector.forget(cookie, record)?);
            } else {
                unreached += 1;
                kept.push((cookie, record.peer.backend.socket_addr()));
            }
        }
        (self.observer.count)(Outcome::Aborted, aborted.len() as u64);
        (self.observer.count)(Outcome::Unreached, unreached);
        if !aborted.is_empty() || unreached > 0 {
            warn!(
                aborted = aborted.len(),
                unreached,
                "some connected UDP sockets could not be moved from a backend that has gone"
            );
        }
        Ok(kept)
    }
}
