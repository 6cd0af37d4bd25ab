//! `cargo xtask build` and `build-ebpf`.

use std::{path::PathBuf, sync::Mutex};

use anyhow::Result;

use crate::{
    recipe,
    shell::{Run as _, cargo, step, target, workspace},
    tools::{self, Need},
};

pub fn ebpf() -> Result<PathBuf> {
    tools::ensure(&[Need::Build])?;
    step("Building the eBPF programs");
    recipe::cargo("build", workspace(), &target()).run()?;
    Ok(recipe::object(&target()))
}

pub fn socklb() -> Result<PathBuf> {
    // The agent's build script would do this too, but shows no progress.
    ebpf()?;
    step("Building socklb");
    cargo(&["build", "--release", "--package=proxy-userspace"]).run()?;
    Ok(target().join("release/socklb"))
}

/// Held to write to the programs' build directory beside a release build, and to copy it.
pub static EBPF_DIRECTORY: Mutex<()> = Mutex::new(());
