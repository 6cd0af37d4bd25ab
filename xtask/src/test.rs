//! `cargo xtask test`.

use std::{env, path::PathBuf, process::Command};

use anyhow::Result;

use crate::{
    arch::Arch,
    bench, check, dist,
    jobs::{self, Finished, Job},
    kernel::{self, Kernel},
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
    tools::ensure(if everything { &Need::ALL } else { &[Need::Build, Need::Lab, Need::Tests] })?;
    if everything {
        // Now, rather than after the long builds.
        let kernels = &Kernel::ALL[..if full { Kernel::ALL.len() } else { 2 }];
        kernels.iter().try_for_each(|it| it.native().fetch())?;
    }
    // All before the lints begin, which hold cargo's lock on this profile.
    let suite = Suite {
        // Asked first, because a rebuild may replace this file.
        this: env::current_exe()?,
        binaries: lab_build::lab_with(dist::binary(Arch::NATIVE))?,
        tests: lab_build::end_to_end_tests(filters)?,
        full,
    };
    let arches: &[_] = if full { &Arch::ALL } else { &[Arch::NATIVE] };
    let build = || dist::run(arches).and_then(|()| release::ensure());
    if !everything {
        build()?;
        step("Running the end-to-end tests");
        return suite.end_to_end()?.args(filters).args(full.then_some("--include-ignored")).run();
    }
    // The release build ends on one CPU, which leaves the other for these.
    side_by_side(build, || yielding(static_checks))?;
    jobs::conclude(&if full { suite.run_all() } else { suite.run_core() })
}

fn static_checks() -> Result<()> {
    lint::run().and_then(|()| check::unit_tests()).and_then(|()| bench::build_tiny())
}

/// What has been built for the tests that need root.
struct Suite {
    /// xtask itself, which boots the guests.
    this: PathBuf,
    binaries: LabBinaries,
    tests: PathBuf,
    full: bool,
}

impl Suite {
    fn run_core(&self) -> Vec<Finished> {
        jobs::share(vec![
            self.native("end-to-end", &[]),
            self.guest(Kernel::Bullseye.native(), &vm::CORE),
            self.guest(Kernel::Bookworm.native(), &vm::SMOKE),
            self.benchmark(),
        ])
    }

    fn run_all(&self) -> Vec<Finished> {
        let (binaries, tests) = (&self.binaries, &self.tests);
        let foreign = Arch::ALL.into_iter().filter(|it| !it.is_native());
        let kernels = Kernel::ALL.map(Kernel::native).into_iter();
        let guests = kernels.chain(foreign.map(|it| Kernel::Bullseye.on(it)));
        let mut jobs = Vec::from_iter(guests.map(|it| self.guest(it, &[])));
        jobs.extend([self.native("slow", &SLOW), self.native("end-to-end", &[])]);
        jobs.extend(kubelet::KERNELS.map(|kernel| {
            let command = move || Ok(vec![kubelet::command(kernel, binaries, tests)?]);
            Job::new(format!("kubelet-{kernel}"), command)
        }));
        jobs.push(Job::new("systemd", || Ok(vec![systemd::command(binaries, tests)?])));
        jobs.push(self.benchmark());
        jobs::share(jobs)
    }

    fn guest(&self, build: kernel::Build, filters: &[&str]) -> Job<'_> {
        let filters = Vec::from_iter(filters.iter().map(ToString::to_string));
        Job::new(format!("linux-{}-{}", build.kernel, build.arch), move || {
            Ok(vec![vm::command(&self.this, build, &self.binaries, &self.tests, &filters)?])
        })
    }

    fn native(&self, name: &str, arguments: &'static [&str]) -> Job<'_> {
        Job::new(name, move || {
            let mut command = self.end_to_end()?;
            command.args(arguments);
            Ok(vec![command])
        })
    }

    fn benchmark(&self) -> Job<'_> {
        Job::new("benchmark", || bench::tiny(&self.binaries))
    }

    fn end_to_end(&self) -> Result<Command> {
        let size = self.full.then(|| (lab::FULL_VARIABLE, "1".into()));
        let mut command = privilege::lab_command_with(&self.tests, &self.binaries, size)?;
        // An error says where it arose, and its backtrace would push that out of a log's tail.
        command.env("RUST_LIB_BACKTRACE", "0");
        // Tests mostly wait, so a few can share two cores. Many more would upset their time limits.
        command.args(["--test-threads=3", "--show-output"]);
        Ok(command)
    }
}
