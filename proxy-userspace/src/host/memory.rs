//! The memory limit of the agent's container, which maps count against too.

use std::{fs, path::PathBuf};

use anyhow::{Result, ensure};

use super::cgroup::CgroupRoot;

/// What a cgroup version calls the limit, the use, and the two kinds of page cache in `memory.stat`.
type Names = [&'static str; 4];
const V2: Names = ["memory.max", "memory.current", "active_file", "inactive_file"];
const V1: Names =
    ["memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file", "total_inactive_file"];
/// For the binary's own pages, and what the agent allocates meanwhile.
const RESERVE: u64 = 8 << 20;
/// Version 1 writes "none" as a number.
const UNLIMITED: u64 = 1 << 60;

#[derive(Clone)]
pub struct Memory {
    cgroup: PathBuf,
    names: Names,
}

impl Memory {
    pub fn find(root: &CgroupRoot) -> Self {
        let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        match cgroups.lines().find_map(|line| line.split_once(":memory:")) {
            Some((_, path)) => {
                Self { cgroup: format!("/sys/fs/cgroup/memory{path}").into(), names: V1 }
            }
            None => Self { cgroup: root.own().unwrap_or_default(), names: V2 },
        }
    }

    fn read(&self, file: &str) -> Option<String> {
        fs::read_to_string(self.cgroup.join(file)).ok()
    }

    /// In bytes.
    pub fn limit(&self) -> Option<u64> {
        self.read(self.names[0])?.trim().parse().ok().filter(|&limit| limit < UNLIMITED)
    }

    /// What cannot be reclaimed.
    fn used(&self) -> Option<u64> {
        let (all, stat) =
            (self.read(self.names[1])?.trim().parse::<u64>().ok()?, self.read("memory.stat")?);
        let cached = stat
            .lines()
            .filter_map(|line| line.split_once(' '))
            .filter(|(name, _)| self.names[2..].contains(name));
        Some(all.saturating_sub(cached.filter_map(|(_, bytes)| bytes.parse::<u64>().ok()).sum()))
    }

    /// Fails if taking `bytes` more would get the agent killed.
    pub fn ensure_room(&self, bytes: u64) -> Result<()> {
        let Some((limit, used)) = self.limit().and_then(|limit| Some((limit, self.used()?))) else {
            return Ok(());
        };
        ensure!(
            used + bytes + RESERVE <= limit,
            "that needs {} MiB more than the container's memory limit of {} MiB leaves; raise the limit",
            (used + bytes + RESERVE - limit).div_ceil(1 << 20),
            limit >> 20
        );
        Ok(())
    }
}
