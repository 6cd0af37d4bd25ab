//! The detector and the programs' bookkeeping on a simulated clock, for what takes too long to meet for real.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use proxy_common::{
    Attempt, Backend, BackendKey, BackendStats, Clients, Family, OutlierDetection, Protocol,
};

use super::{
    case::Change,
    detector::Detector,
    sensors::{Probed, Sensors},
};
use crate::{
    cluster::facts::Name,
    plan::{Member, Pool, ServicePools},
};

const TICK: Duration = Duration::from_millis(100);
const CLIENT: Clients = Clients(1);

fn key(host: usize) -> BackendKey {
    BackendKey::new(&Backend::new(IpAddr::from([10, 0, 0, host as u8]).into(), 80), Protocol::Tcp)
}

/// One client of a Service with three backends.
struct World {
    now: Duration,
    random: fastrand::Rng,
    /// For each backend, the share of handshakes that are lost.
    loss: [f64; 3],
    stats: BTreeMap<BackendKey, BackendStats>,
    probes: BTreeMap<BackendKey, Probed>,
    /// When each waiting SYN is sent again, and to whom.
    retries: Vec<(Duration, usize)>,
}

impl World {
    fn is_answered(&mut self, key: &BackendKey) -> bool {
        self.random.f64() >= self.loss[usize::from(key.address.octets[15])]
    }

    /// Returns whether the programs would report the backend.
    fn send_syn(&mut self, host: usize, is_first: bool) -> bool {
        let (is_answered, now_ns) = (self.is_answered(&key(host)), self.now.as_nanos() as u64);
        let stats = self.stats.entry(key(host)).or_default();
        stats.strike(now_ns);
        if is_first {
            stats.counts[Attempt::Tried as usize] += 1;
            (stats.tried_ns, stats.waiting) = (now_ns, CLIENT);
        }
        if is_answered {
            stats.answer(CLIENT, now_ns);
        } else if is_first {
            self.retries.push((self.now + Duration::from_secs(1), host));
        }
        stats.is_suspect(Protocol::Tcp, now_ns)
    }

    /// Returns each change with its time, in whole seconds.
    fn run(loss: [f64; 3], per_second: f64, seconds: u32) -> Vec<(u64, Change)> {
        let (start, name) = (Duration::from_secs(1000), Name::new("test", "web"));
        let (stats, probes, retries) = Default::default();
        let mut world =
            Self { now: start, random: fastrand::Rng::with_seed(1), loss, stats, probes, retries };
        let mut detector = Detector::new(OutlierDetection::Eject, Duration::from_secs(30));
        let member = |host| Member {
            key: key(host),
            pod: None,
            node: None,
            is_local: false,
            is_standby: false,
        };
        let pools = vec![Pool {
            is_dns: false,
            has_affinity: false,
            members: (0..3).map(member).collect(),
        }];
        let service = ServicePools { uid: "".into(), mode: OutlierDetection::Eject, pools };
        detector.set_pools((name.clone(), Some(service)), start, &mut world);

        let mut changes = Vec::new();
        for _ in 0..seconds * 10 {
            world.now += TICK;
            let (now, outliers) = (world.now, detector.outliers());
            let is_in = |&host: &usize| {
                !outliers
                    .get(&name)
                    .and_then(|it| it.0.get(&key(host)))
                    .is_some_and(|it| it.is_ejected)
            };
            let set = Vec::from_iter((0..3).filter(is_in));
            let mut syns = Vec::from_iter(
                world.retries.extract_if(.., |(at, _)| *at <= now).map(|(_, host)| (host, false)),
            );
            for _ in 0..(per_second / 10.0 + world.random.f64()) as usize {
                syns.push((set[world.random.usize(..set.len())], true));
            }
            for (host, is_first) in syns {
                if world.send_syn(host, is_first) {
                    detector.suspect(key(host), now);
                }
            }
            detector.look(now, &mut world);
            changes.extend(
                detector.take_transitions().iter().map(|it| ((now - start).as_secs(), it.change)),
            );
        }
        changes
    }
}

impl Sensors for World {
    fn stats(&mut self, key: &BackendKey) -> Option<BackendStats> {
        self.stats.get(key).copied()
    }

    fn acquit(&mut self, key: &BackendKey) {
        self.stats.entry(*key).and_modify(BackendStats::clear_strikes);
    }

    fn reset(&mut self, key: &BackendKey) {
        self.stats.remove(key);
    }

    fn answers(&mut self) -> u64 {
        self.stats.values().map(|stats| stats.answered_ns).max().unwrap_or(0)
    }

    fn sound_backends(&mut self) -> Vec<BackendKey> {
        Vec::new()
    }

    fn probe(&mut self, key: &BackendKey, interval: Duration) {
        let mut probed = self.probed(key);
        if self.now >= probed.sent + interval {
            probed.sent = self.now;
            probed.answered = if self.is_answered(key) { self.now } else { probed.answered };
            self.probes.insert(*key, probed);
        }
    }

    fn probed(&self, key: &BackendKey) -> Probed {
        self.probes.get(key).copied().unwrap_or_default()
    }

    fn is_forwarding(&mut self, _: Family) -> Option<bool> {
        Some(true)
    }

    fn rule_that_stops(&mut self, _: &[BackendKey]) -> Option<String> {
        None
    }
}

fn times(changes: &[(u64, Change)], wanted: Change) -> Vec<u64> {
    changes.iter().filter(|(_, change)| *change == wanted).map(|(second, _)| *second).collect()
}

#[test]
fn five_percent_loss_each_way_ejects_nothing_in_hours_at_any_rate() {
    for per_second in [0.3, 3.0, 30.0] {
        let changes = World::run([0.0975; 3], per_second, 4 * 3600);
        assert_eq!(times(&changes, Change::Ejected), [0; 0], "at {per_second} a second");
    }
}

#[test]
fn an_overloaded_backend_is_seldom_ejected_and_never_for_long() {
    for per_second in [3.0, 30.0] {
        let changes = World::run([0.5, 0.3, 0.3], per_second, 3600);
        let returns = changes.iter().filter(|(_, change)| matches!(change, Change::Returned(_)));
        let ejections = times(&changes, Change::Ejected);
        let out: u64 = returns.zip(&ejections).map(|((back, _), ejected)| back - ejected).sum();
        assert!(out < 36, "{} ejections took {out} s of an hour", ejections.len());
    }
}

#[test]
fn a_backend_that_stays_dead_is_tried_less_and_less_often() {
    let changes = World::run([1.0, 0.0, 0.0], 30.0, 1000);
    assert_eq!(times(&changes, Change::Ejected), [1]);
    let trials = times(&changes, Change::OnTrial);
    let pauses = Vec::from_iter(trials.windows(2).map(|pair| (pair[1] - pair[0]) / 10));
    assert_eq!((trials[0], pauses), (11, vec![2, 4, 8, 16, 30, 30]));
}
