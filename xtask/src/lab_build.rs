//! What the lab runs: the agent, its helper and the end-to-end tests.

use std::{path::PathBuf, process::Command};

use anyhow::{Context as _, Result, ensure};
use serde_json::Value;

use crate::{
    arch::Arch,
    dist,
    shell::{Run as _, step},
};

pub struct LabBinaries {
    pub socklb: PathBuf,
    pub helper: PathBuf,
}

/// A lab runs the binary that is shipped.
pub fn lab() -> Result<LabBinaries> {
    lab_beside(&[Arch::NATIVE])
}

/// The same, with the artifacts of all these architectures made too.
pub fn lab_beside(arches: &[Arch]) -> Result<LabBinaries> {
    dist::run(arches)?;
    lab_with(dist::binary(Arch::NATIVE))
}

pub fn lab_with(socklb: PathBuf) -> Result<LabBinaries> {
    Ok(LabBinaries { socklb, helper: helper(Arch::NATIVE)? })
}

/// With xtask, so that libraries have the features that they were built with for it.
fn build(arch: Arch, what: &str) -> Result<Command> {
    let mut command = arch.cargo(&["build", "--package=lab", what])?;
    command.args(arch.is_native().then_some("--package=xtask"));
    Ok(command)
}

pub fn helper(arch: Arch) -> Result<PathBuf> {
    step(&format!("Building the lab for {arch}"));
    build(arch, "--bin=lab-helper")?.run().map(|()| arch.output().join("debug/lab-helper"))
}

pub fn tests(arch: Arch) -> Result<PathBuf> {
    let messages =
        build(arch, "--test=e2e")?.arg("--message-format=json-render-diagnostics").read()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let built = messages
        .find(|message| message["target"]["name"] == "e2e")
        .context("cargo built no tests")?;
    Ok(built["executable"].as_str().context("cargo named no test binary")?.into())
}

/// Fails if a filter matches no test, which would otherwise pass.
pub fn end_to_end_tests(filters: &[String]) -> Result<PathBuf> {
    let tests = tests(Arch::NATIVE)?;
    let names = Command::new(&tests).args(["--list", "--format=terse"]).read()?;
    for filter in filters {
        ensure!(names.contains(filter), "no end-to-end test has {filter:?} in its name");
    }
    Ok(tests)
}
