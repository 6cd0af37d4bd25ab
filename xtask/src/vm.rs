//! `cargo xtask vm`: the end-to-end tests on other kernels.
//!
//! The guest runs the test binary and its labs' nodes from an initramfs. An outer lab provides the
//! API server, over a tap device on its bridge.

use std::{
    env,
    io::{BufRead as _, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use clap::Args;
use lab::{
    Lab, Place,
    build::{Build, RELEASES, RELEASES_VARIABLE},
    guest,
};

use crate::{
    arch::Arch,
    dist,
    kernel::{self, Kernel},
    lab_build::{self, LabBinaries},
    privilege, release,
    root::Root,
    shell::{Run as _, step},
    tools::{self, Need},
    userland,
};

/// The test that compares a guest's verifier with this machine's.
const DEAD_CODE: &str = "dead_code";
/// What `cargo xtask test` has time for: every program at work, and hooks without tcx.
pub const CORE: [&str; 5] = [
    DEAD_CODE,
    "routed::socklb_passes_the_table",
    "without_tcx",
    "each_crossing",
    "uploads_and_large_datagrams",
];
/// For 6.1, which lies between that kernel and most machines' own: that its verifier takes every program whole.
pub const SMOKE: [&str; 1] = [DEAD_CODE];
/// The other tests that depend most on the kernel. Emulation is too slow for all of them.
const MORE: [&str; 43] = [
    "an_upgrade_keeps",
    "outside_connections_survive_restarts_and_table_growth",
    "a_kernel_nfs_mount",
    "guest::",
    "the_bandwidth_plugin",
    "a_low_conntrack_limit",
    "edge::",
    "routed::socklb_passes_it_with_direct",
    "packets::oracle::",
    "outliers::ejection::",
    "outliers::udp::another",
    "ejections_lapse",
    "a_gvisor_pod",
    "annotations_override",
    "shipping::moving::",
    "a_rule_on_the_source_address",
    "tftp_needs",
    "takes_20_000_flows",
    "behaviour::failover::",
    "behaviour::settings::socklb",
    "packets::object::",
    "packets::sizing::",
    "refusals_arrive",
    "a_syn_flood",
    "upgrades::takeover::",
    "upgrades::later::",
    "repairs::",
    "a_device_with_no_ethernet",
    "a_vlan_on_a_bond",
    "programs_that_end_the_chain",
    "removed_and_shadowed",
    "malformed_packets",
    "a_hundred_megabytes",
    "the_next_datagram",
    "without_the_privilege",
    "an_unconnected_socket_remembers",
    "two_sockets_that_want_one_cache_slot",
    "traffic_and_live_state_outlast_the_agent",
    "cleanup_removes",
    "sctp::sockets::",
    "commands::trace::",
    "commands::flows::it_lists",
    "commands::top::it_counts",
];
/// For another architecture, whose guest has no kube-proxy and no earlier release.
const FOREIGN: [&str; 7] = [
    "routed::socklb_passes_the_table",
    "packets::object::",
    "packets::oracle::",
    "packets::transfers::",
    "served_by_socklb",
    "outside_connections_survive_restarts_and_table_growth",
    "commands::flows::it_lists",
];
const TOOLS: &str = "ip tc nft ethtool ptp macvlan static bandwidth bpftool";
/// Those that have them, and busybox.
const PACKAGES: [&str; 6] =
    ["busybox-static", "iproute2", "nftables", "ethtool", "containernetworking-plugins", "bpftool"];
/// Tests that cannot run in a guest, or not on every kernel.
const SKIPPED: [(&str, &[Kernel], &str); 3] = [
    ("from_nftables", &[Kernel::Bullseye], "kube-proxy refuses that mode on this kernel"),
    ("at_10_000_services", &Kernel::ALL, "it writes to etcd, which is outside the guest"),
    ("without_tcx", &[Kernel::Trixie], "this kernel has tcx"),
];
const SILENCE_ALLOWED: Duration = Duration::from_secs(600);
const VERDICT: &str = "the guest's tests ended with code ";

pub fn start(kernels: &[Kernel], arch: Arch, filters: &[String]) -> Result<()> {
    privilege::explain()?;
    tools::ensure(&Need::ALL)?;
    let this = env::current_exe()?;
    let arches = Vec::from_iter(Arch::ALL.into_iter().filter(|it| it.is_native() || *it == arch));
    let (binaries, tests) =
        (lab_build::lab_beside(&arches)?, lab_build::end_to_end_tests(filters)?);
    release::ensure()?;
    kernels.iter().try_for_each(|it| command(&this, it.on(arch), &binaries, &tests, filters)?.run())
}

/// `this` is xtask itself, which boots the guest as root. `tests` are this machine's.
pub fn command(
    this: &Path,
    build: kernel::Build,
    binaries: &LabBinaries,
    tests: &Path,
    filters: &[String],
) -> Result<Command> {
    let kernel::Build { kernel, arch } = build;
    tools::ensure(&[if arch == Arch::Arm64 { Need::Arm64Guest } else { Need::Amd64Guest }])?;
    build.fetch()?;
    let usual = if arch.is_native() { [&CORE[..], &MORE].concat() } else { FOREIGN.into() };
    let filters = if filters.is_empty() {
        usual.into_iter().map(String::from).collect()
    } else {
        filters.to_vec()
    };
    if chosen(tests, &filters)?.contains("gvisor") {
        tools::fetch_gvisor()?;
    }
    let mut boot = privilege::lab_command(this, binaries)?;
    boot.args(["in-lab", "vm", &kernel.to_string()]).arg(tests).args(filters);
    if !arch.is_native() {
        boot.args(["--arch", &arch.to_string(), "--foreign"]).args([
            userland::fetch("tools", arch, &PACKAGES)?,
            lab_build::tests(arch)?,
            lab_build::helper(arch)?,
        ]);
    }
    step(&format!("Running the tests on {build} under QEMU"));
    Ok(boot)
}

/// The tests whose names match, one a line.
fn chosen(tests: &Path, filters: &[String]) -> Result<String> {
    Command::new(tests).args(["--list", "--format=terse"]).args(filters).read()
}

#[derive(Args)]
pub struct Boot {
    kernel: Kernel,
    tests: PathBuf,
    filters: Vec<String>,
    #[arg(long, default_value_t = Arch::NATIVE)]
    arch: Arch,
    /// For another architecture: its root, its tests and its helper
    #[arg(long, num_args = 3)]
    foreign: Vec<PathBuf>,
}

impl Boot {
    pub fn run(self) -> Result<()> {
        let (lab, kernel) = (Lab::start()?, self.kernel.on(self.arch));
        let mut qemu = guest::qemu(
            &lab,
            self.arch.machine(),
            &[Place::NodeA, Place::NodeB, Place::Outside],
            &kernel.image(),
            "",
        )?;
        qemu.arg("-initrd").arg(self.initramfs(&lab)?).stdin(Stdio::null()).stdout(Stdio::piped());
        let mut qemu = qemu.spawn().context("cannot start QEMU")?;
        let (console, (sender, lines)) =
            (qemu.stdout.take().context("no console")?, mpsc::channel());
        thread::spawn(move || {
            BufReader::new(console)
                .split(b'\n')
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });

        let (mut code, mut result, mut skipped) = (None, None, self.left_out()?);
        while let Ok(line) = lines.recv_timeout(SILENCE_ALLOWED) {
            let line = String::from_utf8_lossy(&line).trim_end().to_owned();
            code = code.or(line.strip_prefix(VERDICT).map(str::to_owned));
            result = result.or(line.strip_prefix("test result: ").map(str::to_owned));
            skipped.extend(line.split_once("  SKIPPED ").map(|(_, case)| case.to_owned()));
            println!("{line}");
        }
        qemu.kill().and_then(|()| qemu.wait())?;
        let counts = result.iter().flat_map(|it| it.split("; ").take(2));
        println!("{kernel}: {}; {} skipped", Vec::from_iter(counts).join("; "), skipped.len());
        skipped.iter().for_each(|what| println!("  {what}"));
        ensure!(
            code.context("the guest ended before its tests did")? == "0",
            "tests failed on {kernel}"
        );
        Ok(())
    }

    fn skipped(&self) -> impl Iterator<Item = (&'static str, &'static str)> {
        SKIPPED
            .into_iter()
            .filter(|(_, on, _)| on.contains(&self.kernel))
            .map(|(name, _, why)| (name, why))
    }

    /// The chosen tests that will not run, each with its reason.
    fn left_out(&self) -> Result<Vec<String>> {
        let chosen = chosen(&self.tests, &self.filters)?;
        let reason = |test: &str| {
            let (_, why) = self.skipped().find(|(name, _)| test.contains(name))?;
            Some(format!("{}: {why}", test.trim_end_matches(": test")))
        };
        Ok(chosen.lines().filter_map(reason).collect())
    }

    fn initramfs(&self, lab: &Lab) -> Result<PathBuf> {
        let root = Root::empty(lab.sandbox.directory.join("guest"))?;
        match &self.foreign[..] {
            [userland, tests, helper] => {
                root.copy_tree(userland, "")?;
                root.link_tools(TOOLS)?;
                let programs =
                    [(tests, "e2e"), (helper, "lab-helper"), (&dist::binary(self.arch), "socklb")];
                programs.iter().try_for_each(|(it, name)| root.copy(it, &format!("bin/{name}")))?;
            }
            _ => self.install_native(&root)?,
        }
        root.make_bootable(self.kernel.on(self.arch), &self.init_script())?;
        root.copy(&lab::built(lab::PROGRAMS_VARIABLE)?, "programs.o")?;
        if chosen(&self.tests, &self.filters)?.contains(DEAD_CODE) {
            let mut here = Command::new(&self.tests);
            here.args(["--ignored", DEAD_CODE])
                .env(lab::KEPT_LINES_VARIABLE, root.0.join("lines"))
                .read()?;
        }
        root.copy(&lab.certificate, "apiserver.crt")?;
        tools::command("sh")?
            .args(["-c", "find . | cpio --quiet -o -H newc >../initramfs"])
            .current_dir(&root.0)
            .run()?;
        Ok(lab.sandbox.directory.join("initramfs"))
    }

    fn install_native(&self, root: &Root) -> Result<()> {
        root.install(&self.tests, "e2e")?;
        root.install(&lab::built(lab::SOCKLB_VARIABLE)?, "socklb")?;
        root.install(&lab::built(lab::HELPER_VARIABLE)?, "lab-helper")?;
        for commit in RELEASES {
            root.install(&Build::Release(commit).binary()?, &format!("releases/{commit}/socklb"))?;
        }
        root.install_tools(TOOLS)?;
        root.install_tools("keepalived bird kube-proxy dnsmasq curl")?;
        root.install_tools("iptables iptables-save iptables-restore")?;
        root.install_tools("ip6tables ip6tables-save ip6tables-restore")?;
        if chosen(&self.tests, &self.filters)?.contains("gvisor") {
            root.install(&tools::gvisor(), "runsc")?;
        }
        // Where Debian's iptables looks for its extensions.
        let xtables = format!("usr/lib/{}-linux-gnu/xtables", self.arch.machine());
        let extensions = env::var_os("XTABLES_LIBDIR").unwrap_or(format!("/{xtables}").into());
        root.copy_tree(extensions.as_ref(), &xtables)
    }

    fn init_script(&self) -> String {
        let quoted = |text: &str| format!("'{}'", text.replace('\'', r"'\''"));
        let filters =
            self.filters.iter().map(|filter| quoted(filter)).collect::<Vec<_>>().join(" ");
        let skips = String::from_iter(self.skipped().map(|(name, _)| format!("--skip {name} ")));
        let case = quoted(&env::var("SOCKLB_CASE").unwrap_or_default());
        let (uplink, certificate) = (guest::UPLINK, guest::CERTIFICATE_VARIABLE);
        let (socklb, helper) = (lab::SOCKLB_VARIABLE, lab::HELPER_VARIABLE);
        let (programs, lines) = (lab::PROGRAMS_VARIABLE, lab::KEPT_LINES_VARIABLE);
        // busybox's shell prefers its own `ip` to the one on PATH, so `sh` is wrapped.
        format!(
            r#"printf '#!/bin/busybox sh\nexec busybox sh "$1" "ip() {{ /bin/ip \\"\\$@\\"; }}; tc() {{ /bin/tc \\"\\$@\\"; }}; $2"\n' >/bin/sh
chmod +x /bin/sh
mkdir -p /etc
echo nobody:x:65534:65534::/:/bin/false >/etc/passwd
ulimit -l unlimited
modprobe -a veth br_netfilter nf_conntrack tun
/bin/ip link set eth0 name {uplink}
{certificate}=/apiserver.crt {socklb}=/bin/socklb {helper}=/bin/lab-helper SOCKLB_CASE={case} \
    {programs}=/programs.o {lines}=/lines {RELEASES_VARIABLE}=/bin/releases \
    e2e --test-threads=1 --nocapture --include-ignored --color=never {skips}{filters}
echo "{VERDICT}$?"
poweroff -f
"#
        )
    }
}
