//! Services and slices from a file or folder, in place of the API server.

mod compact;
mod defaults;
mod fields;
pub mod lines;
mod manifest;
mod objects;
mod rules;
pub mod syntax;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read as _},
    os::{fd::AsRawFd as _, unix::fs::MetadataExt as _},
    path::{Path, PathBuf},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail, ensure};

use self::manifest::Manifest;
use super::{
    facts::{Change, Update},
    node::Node,
};

const MAX_BYTES: u64 = 32 << 20;
const MAX_FILES: usize = 10_000;
/// How long a start waits for a file that is being written.
const PATIENCE: Duration = Duration::from_secs(2);
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Differs whenever the contents may.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp([i64; 4]);

#[derive(Default)]
struct Tracked {
    /// At the last poll, and at the last read. `None` while it is absent.
    seen: Option<Stamp>,
    read: Option<Stamp>,
    good: Manifest,
    error: Option<String>,
}

pub struct Files {
    root: PathBuf,
    node_name: String,
    tracked: BTreeMap<PathBuf, Tracked>,
    /// Why the root cannot be listed.
    error: Option<String>,
}

impl Files {
    /// Fails if any file does, since there is no good state to keep yet.
    pub fn open(root: &Path, node_name: &str) -> Result<Self> {
        let mut files = Self {
            root: root.to_owned(),
            node_name: node_name.into(),
            tracked: BTreeMap::new(),
            error: None,
        };
        let began = Instant::now();
        files.look();
        for (path, tracked) in &mut files.tracked {
            while is_being_written(path) {
                ensure!(
                    began.elapsed() < PATIENCE,
                    "{} is open for writing; try again once it is complete",
                    path.display()
                );
                thread::sleep(PATIENCE / 40);
            }
            tracked.read_from(path, path == root, node_name);
        }
        if let Some(error) = files.errors().first() {
            bail!("{error}");
        }
        Ok(files)
    }

    /// Returns whether anything has changed.
    pub fn poll(&mut self) -> bool {
        let mut changed = false;
        for path in self.look() {
            let Some(tracked) = self.tracked.get_mut(&path) else { continue };
            if tracked.seen.is_none() {
                changed |= self.tracked.remove(&path).is_some();
            } else if tracked.seen != tracked.read && !is_being_written(&path) {
                tracked.read_from(&path, path == self.root, &self.node_name);
                changed |= tracked.error.is_none();
            }
        }
        changed
    }

    /// Returns the files that look as they did last time.
    fn look(&mut self) -> Vec<PathBuf> {
        let listed = list(&self.root);
        self.error = listed.as_ref().err().map(|error| {
            format!("cannot read {}: {error}; check --from-file", self.root.display())
        });
        let Ok(listed) = listed else { return Vec::new() };
        for path in listed.keys() {
            self.tracked.entry(path.clone()).or_default();
        }
        let is_still = |(path, it): (&PathBuf, &mut Tracked)| {
            (std::mem::replace(&mut it.seen, listed.get(path).copied()) == it.seen)
                .then(|| path.clone())
        };
        self.tracked.iter_mut().filter_map(is_still).collect()
    }

    pub fn errors(&self) -> Vec<String> {
        self.error.iter().chain(self.tracked.values().flat_map(|it| &it.error)).cloned().collect()
    }

    /// What is ignored in the files, and whether something is not served for it.
    pub fn remarks(&self) -> impl Iterator<Item = (String, bool)> {
        self.tracked.iter().flat_map(|(path, tracked)| {
            let remarks = tracked.good.remarks.iter();
            remarks
                .map(|it| (format!("{}:{}: {}", path.display(), it.line, it.message), it.is_loss))
        })
    }

    pub fn node(&self) -> Option<&Node> {
        self.tracked.values().rev().find_map(|it| it.good.node.as_ref())
    }

    /// The whole state. Of two objects with one name the later counts, as with `kubectl apply`.
    pub fn changes(&self) -> [Change; 3] {
        let manifests = || self.tracked.values().map(|it| &it.good);
        let services: BTreeMap<_, _> =
            manifests().flat_map(|it| it.services.iter().cloned()).collect();
        let slices: BTreeMap<_, _> = manifests().flat_map(|it| it.slices.iter().cloned()).collect();
        [
            Change::Zone(self.node().and_then(|it| it.zone.clone())),
            Change::Services(Update::All(services.into_iter().collect())),
            Change::Slices(Update::All(slices.into_iter().collect())),
        ]
    }
}

impl Tracked {
    fn read_from(&mut self, path: &Path, is_alone: bool, node_name: &str) {
        self.read = self.seen;
        let parse = |bytes: Vec<u8>| {
            // An editor or a shell's `>` empties a file before it writes.
            if bytes.is_empty() && (is_alone || !self.good.is_empty()) {
                return Err(format!(
                    "{}:1: it is empty; if it should have no Services, leave a comment in it",
                    path.display()
                ));
            }
            Manifest::parse(&bytes, node_name)
                .map_err(|error| format!("{}:{}: {}", path.display(), error.line, error.message))
        };
        match read(path)
            .map_err(|error| format!("cannot read {}: {error}", path.display()))
            .and_then(parse)
        {
            Ok(manifest) => (self.good, self.error) = (manifest, None),
            Err(error) => self.error = Some(error),
        }
    }
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let (file, mut bytes) = (File::open(path)?, Vec::new());
    if file.metadata()?.len() > MAX_BYTES
        || file.take(MAX_BYTES + 1).read_to_end(&mut bytes)? as u64 > MAX_BYTES
    {
        return Err(io::Error::other(format!(
            "it is larger than {} MiB; split it into the files of a folder",
            MAX_BYTES >> 20
        )));
    }
    Ok(bytes)
}

/// Hidden names are editors' scratch files, and a ConfigMap's own machinery.
fn list(root: &Path) -> io::Result<BTreeMap<PathBuf, Stamp>> {
    let stamp = |it: fs::Metadata| {
        it.is_file()
            .then(|| Stamp([it.ino() as i64, it.size() as i64, it.ctime(), it.ctime_nsec()]))
    };
    let metadata = fs::metadata(root)?;
    if !metadata.is_dir() {
        return Ok([(
            root.to_owned(),
            stamp(metadata)
                .ok_or_else(|| io::Error::other("it is neither a plain file nor a folder"))?,
        )]
        .into());
    }
    let is_manifest = |path: &PathBuf| {
        !path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."))
            && path
                .extension()
                .is_some_and(|it| EXTENSIONS.iter().any(|known| it.eq_ignore_ascii_case(known)))
    };
    let paths = fs::read_dir(root)?
        .map(|entry| entry.map(|it| it.path()))
        .collect::<io::Result<Vec<_>>>()?;
    let paths: Vec<_> = paths.into_iter().filter(is_manifest).collect();
    if paths.len() > MAX_FILES {
        return Err(io::Error::other(format!("it has more than {MAX_FILES} manifests")));
    }
    Ok(paths
        .into_iter()
        .filter_map(|path| Some((path.clone(), stamp(fs::metadata(path).ok()?)?)))
        .collect())
}

/// Half a YAML file is often valid YAML. The kernel refuses a read lease while anyone has the file
/// open for writing.
fn is_being_written(path: &Path) -> bool {
    const SET_SIGNAL: i32 = 10;
    let Ok(file) = File::open(path) else { return false };
    // SAFETY: these take no pointers. The lease ends with the descriptor, and should a writer break
    // it first, the signal is one that is ignored.
    let refused = unsafe {
        libc::fcntl(file.as_raw_fd(), SET_SIGNAL, libc::SIGURG) == 0
            && libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_RDLCK) != 0
    };
    // NFS refuses every lease alike.
    let is_local = || {
        nix::sys::statfs::fstatfs(&file)
            .is_ok_and(|it| it.filesystem_type() != nix::sys::statfs::NFS_SUPER_MAGIC)
    };
    refused && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock && is_local()
}
