//! `cargo xtask systemd`: the shipped unit, on a guest with real systemd.
//!
//! This makes the guest's files. `tests/e2e/systemd` boots it.

use std::{path::Path, process::Command};

use anyhow::Result;

use crate::{
    arch::Arch,
    kernel::Kernel,
    lab_build::{self, LabBinaries},
    privilege,
    root::Root,
    shell::{Run as _, step, workspace},
    tools::{self, Need},
    userland,
};

pub fn start() -> Result<()> {
    privilege::explain()?;
    tools::ensure(&Need::ALL)?;
    command(&lab_build::lab()?, &lab_build::end_to_end_tests(&[])?)?.run()
}

pub fn command(binaries: &LabBinaries, tests: &Path) -> Result<Command> {
    let kernel = Kernel::Bullseye.native();
    kernel.fetch()?;
    let programs = userland::fetch("systemd", Arch::NATIVE, &["systemd"])?;
    step(&format!("Running the shipped unit under systemd, on {kernel}"));
    let node = Root::empty(tools::directory().join("systemd-node"))?;
    node.copy(&kernel.image(), "kernel")?;
    let root = Root::empty(node.0.join("root"))?;
    root.copy_tree(&programs, "")?;
    root.make_bootable(kernel, "exec busybox sh /node.sh\n")?;
    root.copy(&binaries.socklb, "usr/local/bin/socklb")?;
    root.copy(&binaries.helper, "bin/lab-helper")?;
    root.copy(&workspace().join("deploy/socklb.service"), "etc/systemd/system/socklb.service")?;
    let node = (lab::guest::NODE_VARIABLE, node.0.into());
    let mut test = privilege::lab_command_with(tests, binaries, [node])?;
    test.args(["--ignored", "--nocapture", "systemd::"]);
    Ok(test)
}
