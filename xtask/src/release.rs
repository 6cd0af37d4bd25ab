//! Builds each earlier release from git history, for the upgrade tests.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result};
use lab::build::RELEASES;

use crate::{
    recipe,
    root::Root,
    shell::{Run as _, cargo, step, target, workspace},
};

/// What [`lab::build::RELEASES_VARIABLE`] names.
pub fn directory() -> PathBuf {
    target().join("releases")
}

/// Builds those that are missing. Call it after a release build, whose dependencies it reuses.
pub fn ensure() -> Result<()> {
    let is_missing = |commit: &&str| !directory().join(commit).exists();
    RELEASES.into_iter().filter(is_missing).try_for_each(build)
}

fn build(commit: &str) -> Result<()> {
    step(&format!("Building the release {commit:.7}"));
    let work = Root::empty(directory().join("work"))?;
    let source = work.0.join("source");
    check_out(commit, &source).with_context(|| {
        format!("cannot check out {commit}; the tests need the project's history, so in a shallow clone run `git fetch --unshallow`")
    })?;
    // A copy, since in one directory the two checkouts' own crates would replace each other.
    // It keeps the files' times, by which cargo finds the libraries fresh and those crates stale.
    for built in ["release", "ebpf"] {
        let _held = crate::build::EBPF_DIRECTORY.lock();
        work.copy_tree(&target().join(built), &format!("target/{built}"))?;
    }
    cargo(&["build", "--release", "--locked", "--package=proxy-userspace"])
        // Optimising it would take minutes, and no test times it.
        .arg("--config=profile.release.package.proxy-userspace.opt-level=0")
        .arg("--config=profile.release.package.proxy-userspace.codegen-units=16")
        .current_dir(&source)
        .env("CARGO_TARGET_DIR", work.0.join("target"))
        .env("PATH", recipe::path(&target()))
        .run()?;

    let result = Root::empty(work.0.join("result"))?;
    result.copy(&work.0.join("target/release/socklb"), "socklb")?;
    result.copy_tree(&source.join("deploy/helm/socklb"), "chart")?;
    fs::rename(result.0, directory().join(commit))?;
    Ok(fs::remove_dir_all(work.0)?)
}

fn check_out(commit: &str, to: &Path) -> Result<()> {
    Command::new("git")
        .args(["clone", "--quiet", "--shared", "--no-checkout"])
        .args([workspace(), to])
        .run()?;
    Command::new("git").args(["checkout", "--quiet", "--detach", commit]).current_dir(to).run()
}
