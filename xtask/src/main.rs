//! `cargo xtask`: builds, tests and demonstrates socklb, and fetches whatever that needs.

mod arch;
mod bench;
mod build;
mod check;
mod debian;
mod demo;
mod dist;
mod image;
mod jobs;
mod kernel;
mod kubelet;
mod lab_build;
mod lint;
mod privilege;
#[path = "../../proxy-ebpf/recipe.rs"]
mod recipe;
mod release;
mod root;
mod shell;
mod systemd;
mod test;
mod tools;
mod userland;
mod vm;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use self::{arch::Arch, kernel::Kernel, tools::Need};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Builds, tests and demonstrates socklb")]
enum Task {
    /// Fetch every missing tool into target/tools. The other tasks do this for what they use
    Setup,
    /// Build the eBPF programs
    BuildEbpf,
    /// Build target/release/socklb
    Build,
    /// Make static binaries in tarballs, an OCI image and their checksums, in target/dist
    Dist {
        #[arg(long, value_delimiter = ',', default_values_t = Arch::ALL)]
        arch: Vec<Arch>,
    },
    /// Show socklb at work in a private two-node cluster
    Demo {
        /// Then stay inside the cluster's first node, with kubectl
        #[arg(long)]
        shell: bool,
    },
    /// Run the lints, the unit tests and the packet tests, with no cluster
    Check,
    /// Run the lints, the unit tests, the end-to-end tests and the guest's
    Test {
        /// Run only the end-to-end tests whose names hold one of these
        filters: Vec<String>,
        /// Also run the slow tests, and all of `vm`, `kubelet` and `systemd`
        #[arg(long)]
        full: bool,
    },
    /// Measure socklb beside kube-proxy and no proxy, in about twenty minutes
    Bench(bench::Options),
    /// Run rustfmt and clippy on all code, and check the programs' stacks and the imports
    Lint,
    /// Run the kernel-facing tests on Debian's kernels under QEMU
    Vm {
        /// Run these tests instead
        filters: Vec<String>,
        #[arg(long, value_delimiter = ',', default_values_t = Kernel::ALL)]
        kernel: Vec<Kernel>,
        /// Another than this machine's runs only the behaviour and packet tests
        #[arg(long, default_value_t = Arch::NATIVE)]
        arch: Arch,
    },
    /// Install, upgrade and uninstall the shipped image in a guest with a real kubelet
    Kubelet {
        #[arg(long, value_delimiter = ',', default_values_t = kubelet::KERNELS)]
        kernel: Vec<Kernel>,
    },
    /// Run the shipped unit in a guest with real systemd
    Systemd,
    /// The part of a task that needs root
    #[command(hide = true, subcommand)]
    InLab(InLab),
}

#[derive(Subcommand)]
enum InLab {
    Demo {
        #[arg(long)]
        shell: bool,
    },
    Vm(vm::Boot),
}

fn main() -> ExitCode {
    let Err(error) = run(Task::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Setup => tools::ensure(&Need::ALL)
            .and_then(|()| Kernel::ALL.into_iter().try_for_each(|it| it.native().fetch())),
        Task::BuildEbpf => build::ebpf().map(|object| println!("{}", object.display())),
        Task::Build => build::socklb().map(|binary| println!("{}", binary.display())),
        Task::Demo { shell } => demo::start(shell),
        Task::Check => check::run(),
        Task::Test { filters, full } => test::run(&filters, full),
        Task::Bench(options) => bench::run(options),
        Task::Lint => lint::run(),
        Task::Dist { arch } => dist::run(&arch),
        Task::Vm { filters, kernel, arch } => vm::start(&kernel, arch, &filters),
        Task::Systemd => systemd::start(),
        Task::Kubelet { kernel } => kubelet::start(&kernel),
        Task::InLab(InLab::Demo { shell }) => demo::narrate(shell),
        Task::InLab(InLab::Vm(boot)) => boot.run(),
    }
}
