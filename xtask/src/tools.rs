//! The programs that building and testing need.
//!
//! Each is taken from PATH if it is there, and otherwise fetched into `target/tools`. That needs
//! no root and installs no service.

use std::{
    env,
    ffi::OsString,
    fs,
    os::unix::fs::{PermissionsExt as _, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context as _, Result, bail};

use crate::{
    debian::{self, Apt},
    recipe::{self, BPF_LINKER},
    shell::{Run as _, cargo, side_by_side, step, target, workspace},
};

const KUBERNETES: &str = "1.34.3";
const KUBERNETES_PROGRAMS: [&str; 7] = [
    "kube-apiserver",
    "kube-controller-manager",
    "kube-scheduler",
    "kube-proxy",
    "kubelet",
    "kubeadm",
    "kubectl",
];

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Build,
    Lab,
    Tests,
    Guest,
    Amd64Guest,
    Arm64Guest,
}

impl Need {
    /// For the tests and a guest of this machine's architecture.
    pub const ALL: [Self; 5] = [
        Self::Build,
        Self::Lab,
        Self::Tests,
        Self::Guest,
        if cfg!(target_arch = "aarch64") { Self::Arm64Guest } else { Self::Amd64Guest },
    ];
}

/// Programs and the Debian packages that hold them.
const PACKAGES: &[(Need, &str, &str)] = &[
    (Need::Lab, "etcd", "etcd-server"),
    (Need::Lab, "bpftool", "bpftool"),
    (Need::Lab, "ip", "iproute2"),
    (Need::Lab, "openssl", "openssl"),
    (Need::Tests, "nft", "nftables"),
    (Need::Tests, "iptables", "iptables"),
    (Need::Tests, "ethtool", "ethtool"),
    (Need::Tests, "curl", "curl"),
    (Need::Tests, "dig", "bind9-dnsutils"),
    (Need::Tests, "dnsmasq", "dnsmasq-base"),
    (Need::Tests, "nginx", "nginx"),
    (Need::Tests, "bandwidth", "containernetworking-plugins"),
    (Need::Tests, "promtool", "prometheus"),
    (Need::Tests, "skopeo", "skopeo"),
    (Need::Tests, "keepalived", "keepalived"),
    (Need::Tests, "bird", "bird2"),
    (Need::Tests, "firewalld", "firewalld"),
    (Need::Tests, "dbus-daemon", "dbus-daemon"),
    (Need::Amd64Guest, "qemu-system-x86_64", "qemu-system-x86"),
    (Need::Arm64Guest, "qemu-system-aarch64", "qemu-system-arm"),
    (Need::Guest, "busybox", "busybox-static"),
    (Need::Guest, "cpio", "cpio"),
    (Need::Guest, "mkfs.ext4", "e2fsprogs"),
    (Need::Guest, "containerd-shim-runc-v2", "containerd"),
    (Need::Guest, "runc", "runc"),
    (Need::Guest, "apparmor_parser", "apparmor"),
];

pub fn directory() -> PathBuf {
    target().join("tools")
}

/// Where Debian's packages are unpacked.
pub fn unpacked() -> PathBuf {
    directory().join("debian")
}

fn search_path() -> Vec<PathBuf> {
    // Ours hold only what the machine lacks, or has in the wrong version.
    let mut path = vec![directory().join("bin")];
    path.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    path.extend(["/usr/sbin", "/sbin", "/usr/lib/cni"].map(PathBuf::from));
    path.extend(
        ["usr/sbin", "usr/bin", "sbin", "bin", "usr/lib/cni"].map(|bin| unpacked().join(bin)),
    );
    path
}

pub fn find(program: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|directory| directory.join(program)).find(|path| path.is_file())
}

/// What the fetched programs need in order to run from where they are.
pub fn environment() -> Result<Vec<(&'static str, OsString)>> {
    let architecture = format!("{}-linux-gnu", env::consts::ARCH);
    let libraries = ["usr/lib", "lib"].map(|lib| unpacked().join(lib).join(&architecture));
    let mut variables = vec![
        ("PATH", env::join_paths(search_path())?),
        ("LD_LIBRARY_PATH", env::join_paths(&libraries)?),
    ];
    let extensions = libraries[0].join("xtables");
    variables.extend(extensions.exists().then(|| ("XTABLES_LIBDIR", extensions.into())));
    // An unpacked QEMU would look only among the modules of one that is installed.
    let modules = libraries[0].join("qemu");
    variables.extend(modules.exists().then(|| ("QEMU_MODULE_DIR", modules.into())));
    Ok(variables)
}

pub fn command(program: &str) -> Result<Command> {
    let mut command = Command::new(program);
    command.envs(environment()?);
    Ok(command)
}

pub fn ensure(needs: &[Need]) -> Result<()> {
    fs::create_dir_all(directory().join("bin"))?;
    let missing = PACKAGES
        .iter()
        .filter(|(need, program, _)| needs.contains(need) && find(program).is_none());
    let missing: Vec<_> = missing.copied().collect();
    // The first compiles, and the second mostly waits for the network.
    side_by_side(
        || if needs.contains(&Need::Build) { bpf_linker() } else { Ok(()) },
        || {
            if needs.contains(&Need::Build) {
                rust_source()?;
            }
            if needs.contains(&Need::Lab) {
                kubernetes()?;
                from_conda("coredns", "https://coredns.io")?;
            }
            if needs.contains(&Need::Tests) {
                helm()?;
                from_conda("actionlint", "https://github.com/rhysd/actionlint")?;
            }
            debian_packages(&missing)
        },
    )
}

fn rust_source() -> Result<()> {
    let sysroot = recipe::sysroot(workspace()).context("cannot run `rustc --print=sysroot`")?;
    let source = sysroot.join("lib/rustlib/src");
    if source.join("rust/library/core").exists() {
        return Ok(());
    }
    step("Installing rust-src, to build `core` for BPF");
    if Command::new("rustup").args(["component", "add", "rust-src"]).run().is_ok() {
        return Ok(());
    }
    let version = Command::new("rustc").arg("--version").read()?;
    let package = format!("rust-src={}", version.split(' ').nth(1).context("no rustc version")?);
    let prefix = conda("rust-src", &["--no-deps", &package])
        .context("install it with `rustup component add rust-src`")?;
    Command::new("cp").arg("-rLT").arg(prefix.join("lib/rustlib/src")).arg(source).run()
}

fn bpf_linker() -> Result<()> {
    if says("bpf-linker", "--version", BPF_LINKER) {
        return Ok(());
    }
    step(&format!("Building bpf-linker {BPF_LINKER}"));
    // LLVM does its work, so optimising it gains nothing.
    cargo(&[
        "install",
        "--config=profile.release.opt-level=0",
        "--config=profile.release.debug=false",
        "--locked",
        "--force",
        &format!("bpf-linker@{BPF_LINKER}"),
        "--root",
    ])
    .arg(directory())
    .run()
}

fn says(program: &str, argument: &str, text: &str) -> bool {
    let output = find(program).and_then(|path| Command::new(path).arg(argument).output().ok());
    output.is_some_and(|output| String::from_utf8_lossy(&output.stdout).contains(text))
}

fn kubernetes() -> Result<()> {
    // The behaviour table records how this release of kube-proxy differs from later ones.
    if KUBERNETES_PROGRAMS.iter().all(|program| find(program).is_some())
        && says("kube-proxy", "--version", "v1.34.")
    {
        return Ok(());
    }
    step(&format!("Fetching Kubernetes {KUBERNETES}"));
    let packages =
        ["server", "node", "client"].map(|part| format!("kubernetes-{part}={KUBERNETES}"));
    let prefix =
        conda("kubernetes", &packages.each_ref().map(String::as_str)).with_context(|| {
            format!(
                "put {} of Kubernetes {KUBERNETES} on PATH (they are in the server tarball at \
             https://kubernetes.io/releases/download/), or install micromamba to have them fetched",
                KUBERNETES_PROGRAMS.join(", ")
            )
        })?;
    KUBERNETES_PROGRAMS
        .iter()
        .try_for_each(|program| link(program, &prefix.join("bin").join(program)))
}

fn helm() -> Result<()> {
    if find("helm").is_some() {
        return Ok(());
    }
    step("Fetching Helm");
    let prefix = conda("helm", &["kubernetes-helm>=3.14,<5"])
        .context("put helm on PATH (https://helm.sh/docs/intro/install/), or install micromamba")?;
    link("helm", &prefix.join("bin/helm"))
}

/// For a program that has its package's name.
fn from_conda(program: &str, home: &str) -> Result<()> {
    if find(program).is_some() {
        return Ok(());
    }
    step(&format!("Fetching {program}"));
    let prefix = conda(program, &[program])
        .with_context(|| format!("put {program} on PATH ({home}), or install micromamba"))?;
    link(program, &prefix.join("bin").join(program))
}

fn conda(name: &str, packages: &[&str]) -> Result<PathBuf> {
    let Some(program) = ["micromamba", "mamba", "conda"].into_iter().find_map(find) else {
        bail!("there is no micromamba, mamba or conda");
    };
    let prefix = directory().join(name);
    let mut create = Command::new(program);
    create
        .args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix);
    create.args(packages).stdout(std::io::stderr()).run().map(|()| prefix)
}

fn debian_packages(missing: &[(Need, &str, &str)]) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    let (programs, packages): (Vec<_>, Vec<_>) =
        missing.iter().map(|(_, program, package)| (*program, *package)).unzip();
    step(&format!("Fetching {}", packages.join(", ")));
    let remedy = || format!("install {} with your package manager", programs.join(", "));
    for archive in Apt::of_this_machine(&directory().join("apt"))
        .and_then(|apt| apt.fetch(&packages))
        .with_context(remedy)?
    {
        debian::unpack(&archive, &unpacked())?;
    }
    // What the package's install script would have chosen.
    if programs.contains(&"iptables") {
        for name in ["iptables", "ip6tables"]
            .iter()
            .flat_map(|family| ["", "-save", "-restore"].map(|it| format!("{family}{it}")))
        {
            link(&name, &unpacked().join("usr/sbin/xtables-nft-multi"))?;
        }
    }
    match programs.iter().find(|program| find(program).is_none()) {
        Some(program) => bail!("the packages hold no {program}; {}", remedy()),
        None => Ok(()),
    }
}

pub fn gvisor() -> PathBuf {
    find("runsc").unwrap_or(directory().join("gvisor/usr/bin/runsc"))
}

/// From Debian 13, since 12 has none. It is a static program.
pub fn fetch_gvisor() -> Result<()> {
    if gvisor().exists() {
        return Ok(());
    }
    step("Fetching gVisor");
    let place = directory().join("gvisor");
    let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
    debian::unpack(
        &Apt::of_release(&place.join("apt"), "trixie", architecture.trim())?
            .fetch_alone("runsc")?,
        &place,
    )
}

/// A folder with Debian 13's `nft`, for the benchmark. Debian 12's is slower on large rule sets.
pub fn newer_nft() -> Result<PathBuf> {
    let place = directory().join("nft");
    let (root, script) = (place.join("root"), place.join("bin/nft"));
    if !script.exists() {
        step("Fetching Debian 13's nftables");
        let architecture = Command::new("dpkg").arg("--print-architecture").read()?;
        let apt = Apt::of_release(&place.join("apt"), "trixie", architecture.trim())?;
        apt.fetch(&["nftables"])?.iter().try_for_each(|it| debian::unpack(it, &root))?;
        // It needs that release's C library, and so its loader too.
        let libraries = root.join(format!("usr/lib/{}-linux-gnu", env::consts::ARCH));
        let (libraries, root) = (libraries.display(), root.display());
        fs::create_dir_all(place.join("bin"))?;
        fs::write(
            &script,
            format!(
                "#!/bin/sh\nexec '{libraries}'/ld-linux* --library-path '{libraries}' '{root}/usr/sbin/nft' \"$@\"\n"
            ),
        )?;
        fs::set_permissions(&script, fs::Permissions::from_mode(0o755))?;
    }
    Ok(place.join("bin"))
}

/// The lab's PATH, with `first` ahead of it.
pub fn path_after(first: PathBuf) -> Result<OsString> {
    Ok(env::join_paths([first].into_iter().chain(search_path()))?)
}

fn link(name: &str, to: &Path) -> Result<()> {
    let link = directory().join("bin").join(name);
    let _ = fs::remove_file(&link);
    Ok(symlink(to, link)?)
}
