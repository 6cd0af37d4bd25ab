//! `cargo xtask test`.

use std::{env, path::Path, sync::mpsc};

use anyhow::Result;

use crate::{
    arch::Arch,
    bench, check, dist,
    kernel::Kernel,
    kubelet,
    lab_build::{self, LabBinaries},
    lint, privilege, release,
    shell::{Run as _, side_by_side, step, yielding},
    systemd,
    tools::{self, Need},
    vm,
};

/// The tests that do not fit in half an hour on two cores. The other ignored ones need the guest.
const SLOW: [&str; 13] = [
    "--ignored",
    "behaviour::",
    "chaos::",
    "churn::",
    "edge::",
    "doctor_names_the_rule",
    "cargo_install",
    "it_runs_as_kubeadms",
    "tables_grow_to_100",
    "the_largest_files",
    "one_image_has_both",
    "a_quiet_watch",
    "a_watch_that_stalls",
];

pub fn run(filters: &[String], full: bool) -> Result<()> {
    privilege::explain()?;
    let everything = filters.is_empty();
    tools::ensure(&[Need::Build, Need::Lab, Need::Tests])?;
    if everything {
        // Now, rather than after the long builds.
        tools::ensure(&Need::ALL)?;
        let kernels = &Kernel::ALL[..if full { Kernel::ALL.len() } else { 2 }];
        kernels.iter().try_for_each(|it| it.native().fetch())?;
    }
    // Asked first, because a rebuild may replace this file.
    let this = env::current_exe()?;
    let arches: &[_] = if full { &Arch::ALL } else { &[Arch::NATIVE] };
    // Before the lints begin, which hold cargo's lock on this profile.
    let (binaries, tests) =
        (lab_build::lab_with(dist::binary(Arch::NATIVE))?, lab_build::end_to_end_tests(filters)?);
    let boot = |kernel: Kernel, names: &[&str]| {
        let names = Vec::from_iter(names.iter().map(ToString::to_string));
        vm::command(&this, kernel.native(), &binaries, &tests, &names)?.run()
    };
    let (built, when_built) = mpsc::channel();
    let build_and_boot = || {
        // Moved in, so that a failure here ends the other side's wait.
        let built = built;
        dist::run(arches).and_then(|()| release::ensure())?;
        // The other side may have failed and gone.
        let _ = built.send(());
        match (everything, full) {
            (false, _) => Ok(()),
            (true, false) => boot(Kernel::Bullseye, &vm::CORE),
            (true, true) => Kernel::ALL.into_iter().try_for_each(|it| boot(it, &[])),
        }
    };
    // The release build ends on one CPU, and a guest has only one, which leaves the other for these.
    let beside = || {
        let when_built = when_built;
        yielding(static_checks)?;
        // If the build has failed, that is the error to show.
        let Ok(()) = when_built.recv() else { return Ok(()) };
        bench::tiny(&binaries)?;
        if full {
            other_guests(&this, &binaries, &tests)
        } else {
            boot(Kernel::Bookworm, &vm::SMOKE)
        }
    };
    side_by_side(build_and_boot, || if everything { beside() } else { Ok(()) })?;
    step("Running the end-to-end tests");
    // Tests mostly wait, so a few can share two cores. Many more would upset their time limits.
    let end_to_end = |arguments: &[String]| {
        privilege::lab_command_with(
            &tests,
            &binaries,
            full.then(|| (lab::FULL_VARIABLE, "1".into())),
        )?
        // An error says where it arose, and its backtrace would push that out of a log's tail.
        .env("RUST_LIB_BACKTRACE", "0")
        .args(["--test-threads=3", "--show-output"])
        .args(arguments)
        .run()
    };
    match (full, everything) {
        (false, _) => end_to_end(filters),
        (true, true) => end_to_end(&[]).and_then(|()| end_to_end(&SLOW.map(String::from))),
        (true, false) => end_to_end(&[filters, &["--include-ignored".into()]].concat()),
    }
}

fn static_checks() -> Result<()> {
    lint::run().and_then(|()| check::unit_tests()).and_then(|()| bench::build_tiny())
}

/// Those with a kubelet, with systemd, and of another architecture.
fn other_guests(this: &Path, binaries: &LabBinaries, tests: &Path) -> Result<()> {
    kubelet::KERNELS.iter().try_for_each(|&it| kubelet::command(it, binaries, tests)?.run())?;
    systemd::command(binaries, tests)?.run()?;
    let mut others = Arch::ALL.into_iter().filter(|arch| !arch.is_native());
    others
        .try_for_each(|it| vm::command(this, Kernel::Bullseye.on(it), binaries, tests, &[])?.run())
}
