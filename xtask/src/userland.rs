//! Debian's programs with all that they need, for a guest that cannot run this machine's.

use std::{fs, path::PathBuf};

use anyhow::Result;

use crate::{
    arch::Arch,
    debian::{self, Apt},
    shell::step,
    tools,
};

/// What no guest reads.
const UNUSED: [&str; 5] = ["doc", "man", "locale", "info", "zoneinfo"];

/// A root file system with these packages unpacked in it. None of their scripts has run.
pub fn fetch(name: &str, arch: Arch, packages: &[&str]) -> Result<PathBuf> {
    let place = tools::directory().join(format!("{name}-{arch}"));
    let (root, stamp) = (place.join("root"), place.join("packages"));
    if fs::read_to_string(&stamp).is_ok_and(|kept| kept == packages.join(" ")) {
        return Ok(root);
    }
    step(&format!("Fetching {} for {arch}", packages.join(", ")));
    let _ = fs::remove_dir_all(&place);
    for archive in
        Apt::of_release(&place.join("apt"), "bookworm", &arch.to_string())?.fetch(packages)?
    {
        debian::unpack(&archive, &root)?;
    }
    for unused in UNUSED {
        let _ = fs::remove_dir_all(root.join("usr/share").join(unused));
    }
    fs::remove_dir_all(place.join("apt"))?;
    Ok(fs::write(stamp, packages.join(" ")).map(|()| root)?)
}
