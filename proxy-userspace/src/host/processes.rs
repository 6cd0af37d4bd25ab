//! The node's processes, as `/proc` shows them.

use std::{fs, io, os::unix::fs::MetadataExt as _, process};

use anyhow::{Result, ensure};
use procfs::process::Process;

/// The inode that the kernel gives the machine's own PID namespace.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
const SAMPLE: usize = 16;
pub const SYS_PTRACE: u64 = 1 << 19;

/// Whether we have any of these capabilities.
pub fn may(capabilities: u64) -> bool {
    Process::myself().and_then(|us| us.status()).is_ok_and(|it| it.capeff & capabilities != 0)
}

/// Whether we number processes as the programs do.
pub fn are_the_machines() -> bool {
    fs::metadata("/proc/self/ns/pid").is_ok_and(|it| it.ino() == FIRST_PID_NAMESPACE)
}

pub fn command(pid: u32) -> Option<String> {
    let name = fs::read(format!("/proc/{pid}/comm")).ok()?;
    Some(String::from_utf8_lossy(name.strip_suffix(b"\n")?).into())
}

/// In ascending order.
pub fn all() -> io::Result<Vec<u32>> {
    let entries = fs::read_dir("/proc")?.flatten();
    Ok(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect())
}

pub fn oldest_first() -> io::Result<Vec<u32>> {
    let mut all = all()?;
    sort_oldest_first(&mut all);
    Ok(all)
}

/// So a parent comes before the children that inherit its sockets, and a pod's sandbox before its
/// visitors. Ids wrap, and do not tell that.
pub fn sort_oldest_first(pids: &mut [u32]) {
    let began = |pid: u32| Process::new(pid as i32)?.stat().map(|it| it.starttime);
    pids.sort_by_cached_key(|&pid| (began(pid).unwrap_or(u64::MAX), pid));
}

/// The last id that was given to a process or a thread.
pub fn newest() -> Option<u32> {
    fs::read_to_string("/proc/loadavg").ok()?.split_whitespace().last()?.parse().ok()
}

/// Some of the newest processes, to try a privilege on: those of other cgroups, if there are any.
/// Fails if the agent sees only its own container's.
pub fn others() -> Result<Vec<u32>> {
    let cgroup = |pid: u32| fs::read(format!("/proc/{pid}/cgroup")).ok();
    let (ours, all) = (cgroup(process::id()), oldest_first()?);
    let newest = all.into_iter().rev().filter(|&pid| pid != process::id());
    let is_elsewhere = |pid: &u32| cgroup(*pid).is_some_and(|it| Some(it) != ours);
    let elsewhere = Vec::from_iter(newest.clone().filter(is_elsewhere).take(SAMPLE));
    if !elsewhere.is_empty() {
        return Ok(elsewhere);
    }
    // Where cgroup v2 is mounted only for the hooks, all processes are in its root.
    ensure!(are_the_machines(), "the agent is not in the host's PID namespace");
    Ok(newest.take(SAMPLE).collect())
}
