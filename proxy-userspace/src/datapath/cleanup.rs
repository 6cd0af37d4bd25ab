//! Removes all that socklb left in the kernel, whichever release left it, and nothing else.

use std::{
    collections::HashSet,
    fs,
    os::fd::{AsFd as _, AsRawFd as _},
    path::{Path, PathBuf},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context as _, Result};

use super::{
    attach::{cgroup, tc::TcHooks},
    bpf::{
        link::Link,
        object::ObjectId,
        pins::{self, CURRENT, Cleaning, HOOKS, INTERFACES, LIVE, PinDir, STAGING, absent_is_fine},
        sys,
    },
    canary,
    instance::Instance,
    live::UdpMaps,
};
use crate::host::{bpffs, network::Network};

#[derive(Debug, Default)]
pub struct Removed {
    pub hooks: usize,
    pub datapaths: usize,
    /// Connected UDP sockets that are still with the backend that we chose.
    pub stranded_sockets: usize,
    /// The directory stays, because it holds something that is not ours.
    pub left_foreign_files: bool,
}

/// Fails with [`super::Busy`] while an agent runs. `hand_back` runs once no frontend is left, and
/// says how many UDP sockets it could not reach.
pub fn cleanup(
    directory: &Path,
    drain: Duration,
    hand_back: impl FnOnce(UdpMaps) -> Result<usize>,
) -> Result<Removed> {
    let mut removed = Removed::default();
    if !directory
        .try_exists()
        .with_context(|| format!("cannot read {}; run as root", directory.display()))?
    {
        return Ok(removed);
    }
    let (_cleaning, pins) = (Cleaning::begin(directory), PinDir::lock(directory)?);
    // Nothing can be pinned elsewhere, so whatever has one of our names there is another's.
    if !bpffs::holds(directory).with_context(|| format!("cannot read {}", directory.display()))? {
        removed.left_foreign_files = pins::entries(directory).next().is_some();
        return Ok(removed);
    }
    // Tables that cannot be read or written, such as a later release's, must still go.
    if let Ok(Some(mut instance)) = Instance::inherit(&pins)
        && instance.tables.withdraw().is_ok()
    {
        removed.stranded_sockets = instance.live.udp_maps().map_or(Ok(0), hand_back)?;
        sleep(drain);
    }
    removed.datapaths = pins.datapaths().len();
    let ours = our_pins(&pins);
    removed.hooks = remove_hooks(&pins, &ours)?;
    for pin in ours
        .iter()
        .chain([&directory.join(STAGING)])
        .chain(&pins.current().map(|_| directory.join(CURRENT)))
    {
        absent_is_fine(fs::remove_file(pin))
            .with_context(|| format!("cannot remove {}", pin.display()))?;
        // Each stays if it is not empty, or is a mount point.
        let parents = pin.ancestors().skip(1).take_while(|parent| *parent != directory);
        parents.for_each(|parent| drop(fs::remove_dir(parent)));
    }
    for path in our_directories(&pins) {
        absent_is_fine(fs::remove_dir_all(&path))
            .with_context(|| format!("cannot remove {}", path.display()))?;
    }
    let _ = fs::remove_dir(directory);
    removed.left_foreign_files = pins::entries(directory).next().is_some();
    Ok(removed)
}

/// Those that make a translation go before those that undo it. Returns how many there were.
fn remove_hooks(pins: &PinDir, ours: &[PathBuf]) -> Result<usize> {
    let mut count = 0;
    for pin in cgroup::HOOKS.iter().rev().map(|hook| pins.hook(hook.name)) {
        if pin.exists() {
            Link::open(&pin)
                .with_context(|| format!("cannot open {}", pin.display()))?
                .remove(&pin)?;
            count += 1;
        }
    }
    let tc_hooks = TcHooks::adopt(pins, &Network::read()?)?;
    if tc_hooks.are_pinned() {
        return Ok(count + tc_hooks.remove_all(pins)? + remove_links(ours)?);
    }
    count += remove_links(ours)?;
    // Filters do not say which agent's they are. With all our links gone, a datapath that still
    // serves is another's, and so are they.
    if !canary::is_translated() {
        count += tc_hooks.remove_all(pins)?;
    }
    Ok(count)
}

/// Those of the pins that are links, such as a later release's.
fn remove_links(pins: &[PathBuf]) -> Result<usize> {
    let mut links = pins.iter().filter_map(|pin| Some((Link::open(pin).ok()?, pin)));
    links.try_fold(0, |count, (link, pin)| link.remove(pin).map(|()| count + 1))
}

fn our_directories(pins: &PinDir) -> Vec<PathBuf> {
    let datapaths = pins.datapaths().into_iter().map(|number| pins.datapath(number));
    [HOOKS, INTERFACES, LIVE]
        .map(|name| pins.path().join(name))
        .into_iter()
        .chain(datapaths)
        .collect()
}

/// Every pin in our own directories. Elsewhere under the pin directory, which others may share, also
/// the programs that those hold, their maps, and the links that run them.
fn our_pins(pins: &PinDir) -> Vec<PathBuf> {
    let directories = our_directories(pins);
    let (mut ours, others): (Vec<_>, Vec<_>) = (files_under(pins.path()).into_iter())
        .partition(|pin| directories.iter().any(|directory| pin.starts_with(directory)));
    let objects: HashSet<_> = ours.iter().flat_map(|pin| program_and_maps(pin)).flatten().collect();
    let is_ours = |pin: &PathBuf| {
        let program = Link::open(pin).and_then(|link| link.attachment()).ok();
        let object =
            program.map(|it| ObjectId::Program(it.program_id)).or_else(|| ObjectId::pinned_at(pin));
        object.is_some_and(|object| objects.contains(&object))
    };
    ours.extend(others.into_iter().filter(is_ours));
    ours
}

/// `None` unless the pin is a program's.
fn program_and_maps(pin: &Path) -> Option<Vec<ObjectId>> {
    let fd = sys::open_pin(pin).ok()?;
    let program = ObjectId::of(fd.as_raw_fd()).filter(|id| matches!(id, ObjectId::Program(_)))?;
    Some(sys::map_ids(fd.as_fd()).ok()?.into_iter().map(ObjectId::Map).chain([program]).collect())
}

/// Symbolic links are neither listed nor followed.
fn files_under(directory: &Path) -> Vec<PathBuf> {
    let files = |path: PathBuf| match path.symlink_metadata() {
        Ok(found) if found.is_dir() => files_under(&path),
        Ok(found) if found.is_file() => vec![path],
        _ => Vec::new(),
    };
    pins::entries(directory).flat_map(files).collect()
}
