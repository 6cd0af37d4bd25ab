//! What the kernel itself says of a proxy.

use std::{
    collections::BTreeMap,
    fs::{self, DirEntry},
    os::fd::{AsRawFd as _, OwnedFd},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result};
use lab::{Place::NodeA, Process, bpf};
use nix::time::ClockId;

use crate::stage::Stage;

pub const MIB: f64 = (1 << 20) as f64;

pub fn pins(stage: &Stage) -> PathBuf {
    stage.host(NodeA).path("/sys/fs/bpf/socklb")
}

/// The number after `name:` in a file of `/proc`.
fn field(text: &str, name: &str) -> Option<f64> {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'))?;
    value.split_whitespace().next()?.parse().ok()
}

/// How many MiB of a process's resident memory are BPF maps that it has mapped.
pub fn resident_maps(process: &Process) -> Result<f64> {
    let mappings = fs::read_to_string(format!("/proc/{}/smaps", process.pid()))?;
    let sizes = mappings.split("anon_inode:bpf-map").skip(1).filter_map(|it| field(it, "Rss"));
    Ok(sizes.sum::<f64>() / 1024.0)
}

/// What a process holds open.
pub struct Held {
    pub descriptors: usize,
    pub map_mebibytes: f64,
}

pub fn held(process: &Process) -> Result<Held> {
    let files = fs::read_dir(format!("/proc/{}/fdinfo", process.pid()))?.flatten();
    let infos = Vec::from_iter(files.flat_map(|it| fs::read_to_string(it.path())));
    let mut maps =
        Vec::from_iter(infos.iter().filter_map(|it| field(it, "map_id").zip(field(it, "memlock"))));
    maps.sort_by(|a, b| a.0.total_cmp(&b.0));
    maps.dedup_by_key(|(id, _)| *id);
    Ok(Held {
        descriptors: infos.len(),
        map_mebibytes: maps.iter().map(|(_, bytes)| bytes / MIB).sum(),
    })
}

pub fn pinned_objects(stage: &Stage) -> usize {
    fn count(directory: &Path) -> usize {
        let entries = fs::read_dir(directory).into_iter().flatten().flatten();
        entries
            .map(
                |it| if it.file_type().is_ok_and(|it| it.is_dir()) { count(&it.path()) } else { 1 },
            )
            .sum()
    }
    count(&pins(stage))
}

/// The clock of [`State::committed`].
pub fn now() -> Result<Duration> {
    Ok(ClockId::CLOCK_MONOTONIC.now()?.into())
}

/// socklb's `state` map.
pub struct State(OwnedFd);

impl State {
    pub fn open(stage: &Stage) -> Result<Self> {
        bpf::open(&pins(stage).join("current/state")).map(Self)
    }

    /// When the last generation reached the kernel.
    pub fn committed(&self) -> Result<Duration> {
        let [_layout, _generation, committed_ns] = bpf::element::<3>(&self.0, 0)?;
        Ok(Duration::from_nanos(committed_ns))
    }
}

/// One program's work, by the kernel's statistics, whose own reading of the clock is included.
pub struct ProgramTime {
    pub hook: String,
    pub runs: f64,
    pub microseconds: f64,
}

/// Of those of socklb's programs that ran during `work`.
pub fn program_times<T>(
    stage: &Stage,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, Vec<ProgramTime>)> {
    let read = |pin: DirEntry| {
        let program = bpf::open(&pin.path())?;
        let info = fs::read_to_string(format!("/proc/self/fdinfo/{}", program.as_raw_fd()))?;
        let (runs, time) = field(&info, "run_cnt")
            .zip(field(&info, "run_time_ns"))
            .context("the kernel keeps no run times")?;
        Ok((pin.file_name().to_string_lossy().into_owned(), [runs, time / 1e3]))
    };
    let totals = || -> Result<BTreeMap<String, [f64; 2]>> {
        fs::read_dir(pins(stage).join("current/programs"))?.map(|pin| read(pin?)).collect()
    };
    let _statistics = bpf::enable_statistics()?;
    let (before, outcome) = (totals()?, work()?);
    let times = totals()?.into_iter().zip(before.into_values()).map(|((hook, after), before)| {
        ProgramTime { hook, runs: after[0] - before[0], microseconds: after[1] - before[1] }
    });
    Ok((outcome, times.filter(|it| it.runs > 0.0).collect()))
}
