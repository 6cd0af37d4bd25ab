//! Updates are atomic: a million connections through constant change, growth and `kill -9`.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::SeqCst},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, bail, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::*,
    objects::{self, SERVICES},
};
use serde_json::{Value, json};
use socket2::{Domain, SockRef, Type};

use crate::{fixture::*, growth::await_metric};

/// The least work for one run. Each round kills the agent twice.
#[derive(Clone, Copy)]
struct Quota {
    connects: u64,
    changes: u64,
    rounds: u64,
}

const LIMIT: Duration = Duration::from_secs(900);

/// Services below this number always exist. The rest are deleted and created again.
const LASTING: u8 = 8;
const SERVICE_COUNT: u8 = 12;
const BACKEND_PORT: u16 = 7000;

#[derive(Default)]
struct Progress {
    connects: AtomicU64,
    changes: AtomicU64,
    recreations: AtomicU64,
    /// Kills that left two datapaths pinned.
    mid_swap: AtomicU64,
    /// Each Service's incarnation, which goes up just before it is deleted.
    lives: [AtomicU32; SERVICE_COUNT as usize],
    stop: AtomicBool,
}

fn frontend(service: u8) -> SocketAddr {
    ([10, 96, 50, service + 1], objects::PORT).into()
}

/// A backend's address tells whose it is: 10.(128 + Service).(incarnation).(anything).
fn write_backends(lab: &Lab, service: u8, life: u32, random: &mut fastrand::Rng) -> Result<()> {
    let count = random.usize(1..=30);
    let addresses =
        (0..count).map(|_| IpAddr::from([10, 128 + service, life as u8, random.u8(1..250)]));
    let mut slice = objects::slice_of(&format!("churn-{service}"), addresses);
    slice["ports"] = objects::tcp_and_udp(BACKEND_PORT);
    lab.api.put_slice(&slice)
}

/// Every third is hashed, and so each of its connections reads the whole set.
fn create(lab: &Lab, service: u8) -> Result<()> {
    let spec = json!({"clusterIP": frontend(service).ip()});
    let mut object = objects::service(&format!("churn-{service}"), spec);
    if service.is_multiple_of(3) {
        object["metadata"]["annotations"] = json!({"socklb/balance": "source-hash"});
    }
    lab.api.create(SERVICES, &object).map(drop)
}

fn change_for_ever(lab: &Lab, progress: &Progress) -> Result<()> {
    let mut random = fastrand::Rng::with_seed(1);
    while !progress.stop.load(SeqCst) {
        let service = random.u8(..SERVICE_COUNT);
        let life = &progress.lives[usize::from(service)];
        if service >= LASTING && random.u8(..10) == 0 {
            let next = life.fetch_add(1, SeqCst) + 1;
            lab.api.delete(&format!("{SERVICES}/churn-{service}"))?;
            write_backends(lab, service, next, &mut random)?;
            create(lab, service)?;
            progress.recreations.fetch_add(1, SeqCst);
        } else {
            write_backends(lab, service, life.load(SeqCst), &mut random)?;
            progress.changes.fetch_add(1, SeqCst);
        }
    }
    Ok(())
}

/// Accepts its own connections, and so learns from the kernel which backend each one reached.
fn connect_for_ever(lab: &Lab, listener: &TcpListener, progress: &Progress) -> Result<()> {
    // When each Service was first seen in its current life. Its slices and the Service itself come
    // by separate watches, so it counts as live only once both have had time to arrive.
    let mut seen: [Option<(u32, u64)>; SERVICE_COUNT as usize] = Default::default();
    let mut random = fastrand::Rng::with_seed(2);
    while !progress.stop.load(SeqCst) {
        for socket in lab[A1].sockets(Domain::IPV4, Type::STREAM, 250)? {
            let service = random.u8(..SERVICE_COUNT);
            let seen = &mut seen[usize::from(service)];
            socket.set_write_timeout(Some(seconds(10)))?;
            let connected = socket.connect(&frontend(service).into());
            let life = progress.lives[usize::from(service)].load(SeqCst);
            if let Err(error) = connected {
                let settled =
                    |(then, changes)| then == life && progress.changes.load(SeqCst) > changes + 100;
                ensure!(
                    service >= LASTING && !seen.is_some_and(settled),
                    "live Service {service} failed: {error}"
                );
                *seen = None;
                continue;
            }
            let (accepted, _) = listener.accept().context("a connection went astray")?;
            let IpAddr::V4(backend) = accepted.local_addr()?.ip() else { bail!("not IPv4") };
            let [_, owner, its_life, _] = backend.octets();
            ensure!(owner == 128 + service, "Service {service} led to {backend}");
            if its_life == life as u8 && seen.is_none_or(|(then, _)| then != life) {
                *seen = Some((life, progress.changes.load(SeqCst)));
            }
            // A reset leaves no TIME_WAIT behind.
            SockRef::from(&accepted).set_linger(Some(Duration::ZERO))?;
            progress.connects.fetch_add(1, SeqCst);
        }
    }
    Ok(())
}

/// Kills the agent at even steps of the work, and makes the tables grow half way.
fn harass<'a>(
    lab: &'a Lab,
    mut agent: lab::Agent<'a>,
    progress: &Progress,
    quota: Quota,
) -> Result<()> {
    let (start, mut random) = (Instant::now(), fastrand::Rng::with_seed(3));
    for step in 1..=quota.rounds {
        while progress.connects.load(SeqCst) < quota.connects * step / quota.rounds
            || progress.changes.load(SeqCst) < quota.changes * step / quota.rounds
        {
            ensure!(
                !progress.stop.load(SeqCst) && start.elapsed() < LIMIT,
                "stopped at step {step}"
            );
            thread::sleep(Duration::from_millis(20));
        }
        if step == quota.rounds / 2 {
            const CAPACITY: &str = "socklb_table_capacity{table=\"frontends\"}";
            let before = agent.metric(CAPACITY)?;
            let ports: Value = (1..=before as u16)
                .map(|port| json!({"name": format!("p{port}"), "port": port}))
                .collect();
            lab.api.create(
                SERVICES,
                &objects::service("wide", json!({"clusterIP": "10.96.51.1", "ports": ports})),
            )?;
            await_metric(&agent, CAPACITY, |capacity| capacity > before)?;
        }
        agent.kill();
        // One more kill, in the middle of a start: the moment after it begins to pin and move hooks.
        let pins = || {
            let entries =
                std::fs::read_dir(lab[NodeA].path(PIN_DIR)).into_iter().flatten().flatten();
            entries
                .filter(|entry| entry.file_name().to_string_lossy().starts_with("datapath-"))
                .count()
        };
        let (before, began) = (pins(), Instant::now());
        let doomed = lab.spawn_agent(NodeA, &[])?;
        while pins() <= before && began.elapsed() < seconds(10) {
            thread::sleep(Duration::from_micros(100));
        }
        thread::sleep(Duration::from_micros(random.u64(..1500)));
        drop(doomed);
        progress.mid_swap.fetch_add((pins() > before).into(), SeqCst);
        agent = lab.start_agent(NodeA, &[])?;
    }
    // Changes count only if they reached the kernel, each as a generation of its own.
    let start = Instant::now();
    while agent.metric("socklb_generation")? < quota.changes as f64 {
        ensure!(!progress.stop.load(SeqCst) && start.elapsed() < LIMIT, "too few generations");
        thread::sleep(Duration::from_millis(100));
    }
    Ok(())
}

#[test]
fn connects_survive_churn_growth_and_kills() -> Result<()> {
    churn(Quota { connects: 100_000, changes: 1000, rounds: 8 })
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn a_million_connects_survive_them() -> Result<()> {
    churn(Quota { connects: 1_000_000, changes: 10_000, rounds: 20 })
}

fn churn(quota: Quota) -> Result<()> {
    in_lab(|lab| {
        // One pod answers for every backend, and what is not translated fails at once.
        lab[A2].ip("route add local 10.128.0.0/12 dev lo")?;
        lab[NodeA].ip(&format!("route add 10.128.0.0/12 via {}", A2.address(V4)))?;
        lab[A1].ip("route add unreachable 10.96.0.0/16")?;
        let listener = lab[A2].socket(Domain::IPV4, Type::STREAM)?;
        listener.bind(&SocketAddr::from((Ipv4Addr::UNSPECIFIED, BACKEND_PORT)).into())?;
        listener.listen(128)?;
        listener.set_read_timeout(Some(seconds(10)))?;
        let listener = TcpListener::from(listener);
        for service in 0..SERVICE_COUNT {
            write_backends(lab, service, 0, &mut fastrand::Rng::with_seed(0))?;
            create(lab, service)?;
        }
        let agent = lab.start_agent(NodeA, &[])?;

        let progress = Progress::default();
        let ending = |outcome: Result<()>| {
            progress.stop.store(true, SeqCst);
            outcome
        };
        thread::scope(|scope| {
            let client = scope.spawn(|| ending(connect_for_ever(lab, &listener, &progress)));
            let changer = scope.spawn(|| ending(change_for_ever(lab, &progress)));
            let harassed = ending(harass(lab, agent, &progress, quota));
            client.join().unwrap().and(changer.join().unwrap()).and(harassed)
        })?;

        let Progress { connects, changes, recreations, mid_swap, .. } = &progress;
        assert!(mid_swap.load(SeqCst) > 0, "no kill came in the middle of a swap");
        println!(
            "{connects:?} connects, {changes:?} backend changes, {recreations:?} deletions and creations, {} kills ({mid_swap:?} in mid-swap)",
            2 * quota.rounds
        );
        assert!(
            connects.load(SeqCst) >= quota.connects
                && changes.load(SeqCst) >= quota.changes
                && recreations.load(SeqCst) > quota.changes / 100
        );
        Ok(())
    })
}
