//! `cargo xtask lint`.

mod imports;
mod stack;

use std::process::Command;

use anyhow::Result;

use crate::{
    build, recipe,
    shell::{Run as _, cargo, step, target, workspace},
};

/// Clippy runs the compiler's type check too.
pub fn run() -> Result<()> {
    let programs = build::ebpf()?;
    step("Measuring the programs' stacks, as Linux 5.10 counts them");
    stack::check(&programs)?;
    step("Checking the direction of imports");
    imports::check(workspace())?;
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !cargo(&[subcommand, "--version"]).output()?.status.success() {
            Command::new("rustup").args(["component", "add", component]).run()?;
        }
    }
    step("Running rustfmt and clippy");
    cargo(&["fmt", "--all", "--check"]).run()?;
    cargo(&["clippy", "--workspace", "--all-targets", "--locked", "--", "--deny=warnings"])
        .run()?;
    let _held = build::EBPF_DIRECTORY.lock();
    recipe::cargo("clippy", workspace(), &target()).args(["--", "--deny=warnings"]).run()
}
