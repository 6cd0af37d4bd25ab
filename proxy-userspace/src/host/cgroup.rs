//! The cgroup that the socket hooks attach to.

use std::{
    fs::{self, File},
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::MetadataExt as _,
    },
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result, ensure};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, fstatfs};

/// Where systemd mounts cgroup v2, alone or beside v1.
const USUAL_MOUNTS: [&str; 2] = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"];
const REMEDY: &str = "mount the node's /sys/fs/cgroup at the same path, or name its cgroup v2 root with --cgroup-root";

pub struct CgroupRoot {
    path: PathBuf,
    directory: File,
    id: u64,
}

impl CgroupRoot {
    /// The cgroup at `chosen`, or else the node's root.
    pub fn open(chosen: Option<&Path>) -> Result<Self> {
        let root = match chosen {
            Some(path) => Self::at(path)?,
            None => Self::detect()?,
        };
        // Outside a container, to name the agent's own cgroup is a choice.
        ensure!(
            !root.is_our_own() || (chosen.is_some() && !is_in_container()),
            "{} is the agent's own container, so hooks there would cover no other pod; {REMEDY}",
            root.path.display()
        );
        // Otherwise the canary could verify nothing, and hooks would leave a cgroup that works.
        ensure!(
            find_us(&root.path).is_some(),
            "the agent does not run under {}, so it could not verify hooks there; {REMEDY}",
            root.path.display()
        );
        Ok(root)
    }

    fn at(path: &Path) -> Result<Self> {
        let directory = File::open(path).map_err(|error| {
            anyhow::anyhow!("cannot open {}: {error}; {REMEDY}", path.display())
        })?;
        ensure!(
            fstatfs(&directory)?.filesystem_type() == CGROUP2_SUPER_MAGIC,
            "{} is not a cgroup v2 directory; {REMEDY}",
            path.display()
        );
        Ok(Self { path: path.to_owned(), id: directory.metadata()?.ino(), directory })
    }

    fn detect() -> Result<Self> {
        let mounts = procfs::mounts().context("cannot read /proc/mounts")?;
        let others = mounts
            .iter()
            .filter(|mount| mount.fs_vfstype == "cgroup2")
            .map(|mount| &*mount.fs_file);
        (USUAL_MOUNTS.into_iter().chain(others))
            .find_map(|path| Self::at(Path::new(path)).ok())
            .with_context(|| format!("no cgroup v2 file system is mounted; {REMEDY}"))
    }

    /// Only the machine's true root lacks `cgroup.type`, and a nested node's holds no process.
    fn is_our_own(&self) -> bool {
        self.path.join("cgroup.type").exists() && holds_us(&self.path)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The directory that the paths in `/proc/PID/cgroup` start from, which is the root of our own
    /// cgroup namespace. It may lie above this root.
    pub fn namespace_root(&self) -> Option<PathBuf> {
        let cgroups = fs::read_to_string("/proc/self/cgroup").ok()?;
        let ours = cgroups.lines().find_map(|line| line.strip_prefix("0::"))?;
        let depth = ours.split('/').filter(|part| !part.is_empty()).count();
        Some(find_us(&self.path)?.ancestors().nth(depth)?.to_owned())
    }

    /// The agent's own cgroup.
    pub fn own(&self) -> Option<PathBuf> {
        find_us(&self.path)
    }

    pub fn id(&self) -> u64 {
        self.id
    }
}

impl AsFd for CgroupRoot {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

/// In a pod, or at the root of a cgroup namespace.
fn is_in_container() -> bool {
    let cgroups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    std::env::var_os("KUBERNETES_SERVICE_HOST").is_some() || cgroups.lines().any(|it| it == "0::/")
}

fn holds_us(cgroup: &Path) -> bool {
    members(cgroup).contains(&std::process::id())
}

pub fn members(cgroup: &Path) -> Vec<u32> {
    let listed = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap_or_default();
    listed.lines().filter_map(|pid| pid.parse().ok()).collect()
}

/// Searches, because `/proc/self/cgroup` is relative to a cgroup namespace that may not be the mount's.
fn find_us(cgroup: &Path) -> Option<PathBuf> {
    if holds_us(cgroup) {
        return Some(cgroup.to_owned());
    }
    let entries = fs::read_dir(cgroup).into_iter().flatten().flatten();
    let mut children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    children.find_map(|child| find_us(&child.path()))
}
