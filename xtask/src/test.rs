//! `cargo xtask test`.

use std::env;

use anyhow::Result;

use crate::{
    arch::Arch,
    bench, check,
    kernel::Kernel,
    kubelet, lab_build, lint, privilege, release,
    shell::{Run as _, side_by_side, step, yielding},
    systemd,
    tools::{self, Need},
    vm,
};

/// The tests that do not fit in half an hour on two cores. The other ignored ones need the guest.
const SLOW: [&str; 10] = [
    "--ignored",
    "behaviour::",
    "churn::",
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
    let kernels: &[_] = if full { &Kernel::ALL } else { &[Kernel::Bullseye] };
    tools::ensure(&[Need::Build, Need::Lab, Need::Tests])?;
    if everything {
        // Now, rather than after the long builds.
        tools::ensure(&Need::ALL)?;
        kernels.iter().chain([&Kernel::Bookworm]).try_for_each(|it| it.native().fetch())?;
    }
    // Asked first, because a rebuild may replace this file.
    let this = env::current_exe()?;
    let arches: &[_] = if full { &Arch::ALL } else { &[Arch::NATIVE] };
    let (binaries, tests) = (lab_build::lab_beside(arches)?, lab_build::end_to_end_tests(filters)?);
    release::ensure()?;
    if everything {
        let core = vm::CORE.map(String::from);
        let (nodes, chosen) =
            if full { (&kubelet::KERNELS[..], &[][..]) } else { (kernels, &core[..]) };
        // A guest has one CPU, which leaves the rest for the others.
        side_by_side(
            || {
                nodes.iter().try_for_each(|&it| kubelet::command(it, &binaries, &tests)?.run())?;
                if full {
                    systemd::command(&binaries, &tests)?.run()?;
                    for other in Arch::ALL.into_iter().filter(|arch| !arch.is_native()) {
                        vm::command(&this, Kernel::Bullseye.on(other), &binaries, &tests, &[])?
                            .run()?;
                    }
                }
                yielding().and_then(|()| lint::run()).and_then(|()| check::unit_tests())
            },
            || {
                kernels.iter().try_for_each(|&it| {
                    vm::command(&this, it.native(), &binaries, &tests, chosen)?.run()
                })?;
                vm::command(
                    &this,
                    Kernel::Bookworm.native(),
                    &binaries,
                    &tests,
                    &vm::SMOKE.map(String::from),
                )?
                .run()
            },
        )?;
        bench::tiny(&binaries)?;
    }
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
