//! What each proxy costs with a real API server: its start, a change, its memory and its idle CPU.

use std::{
    io::{self, Read},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, anyhow, ensure};
use lab::{
    Lab,
    Place::{NodeA, NodeB},
    PodNetwork, Process, objects,
};
use nix::time::ClockId;
use serde_json::json;

use crate::{
    figures::{Figures, Measure},
    fleet::{self, Fleet},
    kernel::{self, State},
    progress,
    scale::Scale,
    stage::{Contender, Stage, Started},
};

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
/// What the proxies ask for.
const LISTS: [&str; 2] = [
    "/api/v1/services?labelSelector=%21service.kubernetes.io%2Fservice-proxy-name",
    "/apis/discovery.k8s.io/v1/endpointslices?labelSelector=%21service.kubernetes.io%2Fheadless",
];
const SERVICE_MAPS: [&str; 11] = [
    "frontends",
    "marks",
    "sets",
    "backends",
    "state",
    "addresses",
    "interfaces",
    "health_ports",
    "subnets",
    "frontend_addresses",
    "nat_settings",
];
const FLOW_MAPS: [&str; 4] = ["flows", "flow_index", "flow_tallies", "fragments"];

/// Returns a stage for each contender that started in time, with its Services in the kernel.
pub fn measure(
    lab: &Lab,
    scale: &Scale,
    fleet: Fleet,
    contenders: &[Contender],
    figures: &mut Figures,
) -> Result<Vec<Stage>> {
    let mut stages = vec![Stage::new(lab, Contender::NoProxy, PodNetwork::Routed, fleet)?];
    let mut spent = [Duration::ZERO; Contender::ALL.len()];
    // The first list warms the API server up.
    bare_list(lab, PROTOBUF)?;
    for round in 0..scale.starts {
        for (measure, encoding) in
            [(Measure::JSON_LIST, "application/json"), (Measure::START, PROTOBUF)]
        {
            figures.add(
                measure,
                fleet,
                Contender::NoProxy,
                bare_list(lab, encoding)?.as_secs_f64(),
            );
        }
        for &contender in &contenders[1..] {
            let spent = &mut spent[contender as usize];
            if *spent > scale.repeat_for || !scale.tries(contender, fleet) {
                continue;
            }
            progress(&format!("{fleet}: starting {contender}, {} of {}", round + 1, scale.starts));
            let stage = Stage::new(lab, contender, PodNetwork::Routed, fleet)?;
            let Some(Started { proxy, took }) = stage.start(scale.start_limit(contender))? else {
                figures.exceeded(
                    Measure::START,
                    fleet,
                    contender,
                    scale.start_limit(contender).as_secs_f64(),
                );
                *spent += scale.time_limit;
                continue;
            };
            figures.add(Measure::START, fleet, contender, took.as_secs_f64());
            *spent += took;
            if round + 1 == scale.starts || *spent > scale.repeat_for {
                running(lab, scale, &stage, &proxy, figures)?;
                // One that is stuck in a change would go on using a CPU.
                let changes = figures.get(&Measure::CHANGE, fleet, contender);
                stages.extend(changes.is_some_and(|it| it.exceeded.is_none()).then_some(stage));
            }
        }
    }
    stages.sort_by_key(|it| it.contender);
    Ok(stages)
}

/// Both lists at once, from the API server's cache, read and thrown away.
fn bare_list(lab: &Lab, encoding: &str) -> Result<Duration> {
    let began = Instant::now();
    let read = |path| {
        anyhow::Ok(io::copy(
            &mut lab.api.stream(&format!("{path}&resourceVersion=0"), encoding)?,
            &mut io::sink(),
        )?)
    };
    thread::scope(|scope| {
        let services = scope.spawn(|| read(LISTS[0]));
        read(LISTS[1]).and(services.join().map_err(|_| anyhow!("a list panicked"))?)
    })?;
    Ok(began.elapsed())
}

fn running(
    lab: &Lab,
    scale: &Scale,
    stage: &Stage,
    proxy: &Process,
    figures: &mut Figures,
) -> Result<()> {
    let Stage { contender, fleet, .. } = *stage;
    progress(&format!("{fleet}: changing an endpoint under {contender}"));
    changes(lab, scale, stage, figures)?;
    let mut add = |measure, value| figures.add(measure, fleet, contender, value);
    if contender == Contender::Socklb {
        progress(&format!("{fleet}: socklb idles, and then lists again"));
        let clock = ClockId::pid_cpu_clock_id(proxy.pid())?;
        let (before, began) = (clock.now()?, Instant::now());
        thread::sleep(scale.idle);
        add(
            Measure::IDLE_CPU,
            100.0 * Duration::from(clock.now()? - before).div_duration_f64(began.elapsed()),
        );

        let maps = stage.host(NodeA).series("socklb_map_bytes")?;
        let mebibytes = |names: &[&str]| {
            let is_named =
                |labels: &str| names.iter().any(|it| labels == format!("{{map=\"{it}\"}}"));
            maps.iter()
                .filter(|(labels, _)| is_named(labels))
                .map(|(_, bytes)| bytes / kernel::MIB)
                .sum::<f64>()
        };
        let (services, flows) = (mebibytes(&SERVICE_MAPS), mebibytes(&FLOW_MAPS));
        add(Measure::SERVICE_TABLES, services);
        add(Measure::FLOW_TABLES, flows);
        add(
            Measure::OTHER_MAPS,
            maps.iter().map(|(_, bytes)| bytes / kernel::MIB).sum::<f64>() - services - flows,
        );
        relist(lab, stage)?;
        let all_maps: f64 = maps.iter().map(|(_, bytes)| bytes / kernel::MIB).sum();
        add(Measure::ALL_MEMORY, proxy.mebibytes("VmRSS")? + all_maps);
        add(Measure::COUNTED_TWICE, kernel::resident_maps(proxy)?);
        add(Measure::HEAP, proxy.mebibytes("RssAnon")?);
    }
    add(Measure::STEADY_MEMORY, proxy.mebibytes("VmRSS")?);
    add(Measure::PEAK_MEMORY, proxy.mebibytes("VmHWM")?);
    Ok(())
}

/// A restarted API server has no history, so every watcher must list again.
fn relist(lab: &Lab, stage: &Stage) -> Result<()> {
    let before = stage.changes_received()?;
    // A watcher that has seen the very last write could resume.
    lab.api.patch(
        &objects::node_path(NodeB),
        &json!({"metadata": {"labels": {"restarted": "true"}}}),
    )?;
    lab.stop_api_server()?;
    lab.start_api_server()?;
    lab::eventually("a relist", Duration::from_secs(180), || {
        let now = stage.changes_received()?;
        ensure!((0..2).all(|kind| now[kind] - before[kind] >= stage.fleet.services.into()));
        stage.host(NodeA).probe("/readyz")?.expect(200)
    })
    .map(drop)
}

/// One event of a protobuf watch, with its length in front.
pub fn read_frame(watch: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut length = [0; 4];
    watch.read_exact(&mut length)?;
    let mut frame = length.to_vec();
    frame.resize(4 + u32::from_be_bytes(length) as usize, 0);
    watch.read_exact(&mut frame[4..]).map(|()| frame)
}

fn changes(lab: &Lab, scale: &Scale, stage: &Stage, figures: &mut Figures) -> Result<()> {
    let Stage { contender, fleet, .. } = *stage;
    let path = format!("{}/{}", objects::SLICES, fleet::PROBE_SLICE);
    let list = lab.api.get(&format!("{}?limit=1", objects::SLICES))?;
    let version = list["metadata"]["resourceVersion"].as_str().context("a list has no version")?;
    let mut watch =
        lab.api.stream(&format!("{}&watch=1&resourceVersion={version}", LISTS[1]), PROTOBUF)?;
    // Dialling would take from socklb the CPU that it needs, so its own commit is read back instead.
    let state = (contender == Contender::Socklb).then(|| State::open(stage)).transpose()?;
    let began = Instant::now();
    for turn in (1..=scale.changes).take_while(|_| began.elapsed() < scale.repeat_for) {
        let mut probe = stage.probe()?;
        thread::sleep(Duration::from_millis(20));
        let (slice, wanted) = (fleet::probe_slice(turn).to_string(), fleet::probe_backend(turn));
        let (written, seen, reached) = thread::scope(|scope| {
            let writer = scope.spawn(|| {
                let written = kernel::now()?;
                // The answer is not decoded, to leave the CPUs to the others.
                let headers = [("Content-Type", "application/json"), ("Accept", PROTOBUF)];
                let answer = lab.api.request("PUT", &path, &headers, slice.as_bytes())?;
                ensure!(answer.status().is_success(), "the write failed with {}", answer.status());
                io::copy(&mut answer.into_body().into_reader(), &mut io::sink())?;
                Ok(written)
            });
            read_frame(&mut watch)?;
            let (seen, since) = (kernel::now()?, Instant::now());
            thread::sleep(Duration::from_millis(if state.is_some() { 10 } else { 0 }));
            let reached = match (probe.wait(since, scale.time_limit, |it| it == wanted)?, &state) {
                (Some(_), Some(state)) => Some(state.committed()?),
                (answered, _) => answered.map(|at| seen + (at - since)),
            };
            anyhow::Ok((writer.join().map_err(|_| anyhow!("a write panicked"))??, seen, reached))
        })?;
        let milliseconds = |time: Duration| time.as_secs_f64() * 1e3;
        let Some(reached) = reached else {
            figures.exceeded(Measure::CHANGE, fleet, contender, milliseconds(scale.time_limit));
            break;
        };
        figures.add(Measure::CHANGE, fleet, contender, milliseconds(reached - written));
        if contender == Contender::Socklb {
            figures.add(
                Measure::CHANGE_LAG,
                fleet,
                contender,
                milliseconds(reached) - milliseconds(seen),
            );
            figures.add(Measure::CHANGE, fleet, Contender::NoProxy, milliseconds(seen - written));
        }
    }
    lab.api.replace(&path, &fleet::probe_slice(0))?;
    // A peer that is killed in the middle of a write would leave its child at work.
    if stage
        .probe()?
        .wait(Instant::now(), scale.time_limit, |it| it == fleet::probe_backend(0))?
        .is_none()
    {
        figures.exceeded(Measure::CHANGE, fleet, contender, scale.time_limit.as_secs_f64() * 1e3);
    }
    Ok(())
}
