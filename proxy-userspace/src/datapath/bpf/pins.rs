//! The pin directory, which keeps the datapath alive without the agent.
//!
//! ```text
//! hooks/connect4 ...        links on the cgroup
//! interfaces/2-ingress ...  links on interfaces, by index, where the kernel has tcx
//! live/affinity_v1 ...      maps that outlast a datapath, with their layout's version
//! datapath-7/frontends ...  one datapath's tables, and its programs/
//! current -> datapath-7
//! ```
//!
//! Whatever is in those directories is socklb's, whichever release put it there.

use std::{
    fs::{self, DirBuilder, File, TryLockError},
    io,
    ops::Deref,
    os::unix::fs::{DirBuilderExt as _, MetadataExt as _, symlink},
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use anyhow::{Context as _, Result};

use super::{map::Map, object::Pinnable};

const DATAPATH: &str = "datapath-";
pub const CURRENT: &str = "current";
pub const HOOKS: &str = "hooks";
pub const INTERFACES: &str = "interfaces";
pub const LIVE: &str = "live";
/// A new pin is made here and renamed, so that its place is never empty.
pub const STAGING: &str = "socklb-staging";
const REMEDY: &str = "mount a BPF file system there read-write, or set --pin-dir";

#[derive(Debug, thiserror::Error)]
#[error("another socklb agent is using {}; stop it first", .0.display())]
pub struct Busy(pub PathBuf);

/// A pin directory, to read.
#[derive(Clone)]
pub struct Pins {
    path: PathBuf,
}

impl Pins {
    pub fn at(path: &Path) -> Self {
        Self { path: path.to_owned() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn hook(&self, name: &str) -> PathBuf {
        self.path.join(HOOKS).join(name)
    }

    pub fn datapath(&self, number: u64) -> PathBuf {
        self.path.join(format!("{DATAPATH}{number}"))
    }

    pub fn programs(&self, number: u64) -> PathBuf {
        self.datapath(number).join("programs")
    }

    pub fn live(&self) -> PathBuf {
        self.path.join(LIVE)
    }

    pub fn datapaths(&self) -> Vec<u64> {
        entries(&self.path).filter_map(|entry| number_of(entry.file_name()?.as_ref())).collect()
    }

    pub fn current(&self) -> Option<u64> {
        number_of(&fs::read_link(self.path.join(CURRENT)).ok()?)
    }
}

/// A pin directory that this process alone may change.
#[derive(Clone)]
pub struct PinDir {
    pins: Pins,
    lock: Arc<File>,
    /// Held by the thread that uses [`STAGING`].
    staging: Arc<Mutex<()>>,
}

impl Deref for PinDir {
    type Target = Pins;

    fn deref(&self) -> &Pins {
        &self.pins
    }
}

/// A lock on the directory above the pins, by which an agent tells a cleanup from another agent.
pub struct Cleaning(#[expect(dead_code, reason = "it holds the lock")] Option<File>);

impl Cleaning {
    fn open(pin_dir: &Path) -> Option<File> {
        File::open(pin_dir.parent()?).ok()
    }

    pub fn begin(pin_dir: &Path) -> Self {
        Self(Self::open(pin_dir).filter(|above| above.lock().is_ok()))
    }

    pub fn is_under_way(pin_dir: &Path) -> bool {
        Self::open(pin_dir)
            .is_some_and(|it| matches!(it.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

impl PinDir {
    /// Makes the directory if it is missing. The error is [`Busy`] if an agent has it.
    pub fn lock(path: &Path) -> Result<Self> {
        make_dir(path)?;
        let lock = File::open(path)
            .with_context(|| format!("cannot open {}; run as root", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok(Self { pins: Pins::at(path), lock: lock.into(), staging: Arc::default() }),
            Err(TryLockError::WouldBlock) => Err(Busy(path.to_owned()).into()),
            Err(TryLockError::Error(error)) => {
                Err(error).with_context(|| format!("cannot lock {}", path.display()))
            }
        }
    }

    /// Takes the lock again if the directory was removed under us, and says whether it was.
    pub fn keep_lock(&mut self) -> Result<bool> {
        let identity = |it: io::Result<fs::Metadata>| it.ok().map(|it| (it.dev(), it.ino()));
        let replaced = identity(fs::metadata(&self.path)) != identity(self.lock.metadata());
        if replaced {
            self.lock = Self::lock(&self.path)?.lock;
        }
        Ok(replaced)
    }

    /// Pins something and unpins it. Mount flags can say read-write where writes still fail.
    pub fn prove_writable(&self) -> Result<()> {
        let mut object = Map::scratch()?;
        self.stage(|path| object.pin(path), |staged| fs::remove_file(staged))
            .map_err(|error| failure("pin anything in", &self.path, &error))
    }

    fn stage(
        &self,
        make: impl FnOnce(&Path) -> io::Result<()>,
        finish: impl FnOnce(&Path) -> io::Result<()>,
    ) -> io::Result<()> {
        let (path, _held) = (self.path.join(STAGING), self.staging.lock());
        absent_is_fine(fs::remove_file(&path))?;
        make(&path).and_then(|()| finish(&path))
    }

    /// Makes `path` name `object`, and says whether it did not before.
    pub fn ensure(&self, object: &mut impl Pinnable, path: &Path) -> Result<bool> {
        if object.identity().is_pinned_at(path) {
            return Ok(false);
        }
        make_dir(path.parent().unwrap_or(&self.path))?;
        self.stage(|staging| object.pin(staging), |staged| fs::rename(staged, path))
            .map_err(|error| failure("pin", path, &error))?;
        Ok(true)
    }

    /// The same for many, and says how many were not pinned.
    pub fn ensure_all<'a, T: Pinnable + 'a>(
        &self,
        objects: impl Iterator<Item = (PathBuf, &'a mut T)>,
    ) -> Result<usize> {
        objects.map(|(path, object)| self.ensure(object, &path).map(usize::from)).sum()
    }

    pub fn set_current(&self, number: u64) -> Result<()> {
        let current = self.path.join(CURRENT);
        self.stage(
            |staging| symlink(format!("{DATAPATH}{number}"), staging),
            |staged| fs::rename(staged, &current),
        )
        .map_err(|error| failure("link", &current, &error))
    }

    pub fn remove_datapath(&self, number: u64) -> Result<()> {
        let path = self.datapath(number);
        absent_is_fine(fs::remove_dir_all(&path)).map_err(|error| failure("remove", &path, &error))
    }

    pub fn keep_only(&self, number: u64) -> Result<()> {
        self.datapaths()
            .into_iter()
            .filter(|&other| other != number)
            .try_for_each(|other| self.remove_datapath(other))
    }
}

/// What is in `directory`, if it can be listed.
pub fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

fn number_of(name: &Path) -> Option<u64> {
    name.to_str()?.strip_prefix(DATAPATH)?.parse().ok()
}

pub fn make_dir(path: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)
        .map_err(|error| failure("make", path, &error))
}

pub fn failure(verb: &str, path: &Path, error: &io::Error) -> anyhow::Error {
    anyhow::anyhow!("cannot {verb} {}: {error}; {REMEDY}", path.display())
}

pub fn absent_is_fine(removed: io::Result<()>) -> io::Result<()> {
    match removed {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
