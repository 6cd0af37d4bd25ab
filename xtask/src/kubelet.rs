//! `cargo xtask kubelet`: the shipped image and manifests, on a guest with a real kubelet.
//!
//! This makes the guest's files. `tests/e2e/kubelet` boots it.

use std::{fs, path::Path, process::Command};

use anyhow::{Context as _, Result};
use serde_json::json;

use crate::{
    arch::Arch,
    dist, image,
    kernel::Kernel,
    lab_build::{self, LabBinaries},
    privilege,
    root::Root,
    shell::{Run as _, step},
    tools::{self, Need},
};

pub const KERNELS: [Kernel; 2] = [Kernel::Bullseye, Kernel::Trixie];
const PROGRAMS: &str =
    "kubelet containerd containerd-shim-runc-v2 ctr runc bridge host-local loopback bpftool";

pub fn start(kernels: &[Kernel]) -> Result<()> {
    privilege::explain()?;
    tools::ensure(&Need::ALL)?;
    let (binaries, tests) = (lab_build::lab()?, lab_build::end_to_end_tests(&[])?);
    kernels.iter().try_for_each(|&kernel| command(kernel, &binaries, &tests)?.run())
}

pub fn command(kernel: Kernel, binaries: &LabBinaries, tests: &Path) -> Result<Command> {
    kernel.native().fetch()?;
    step(&format!("Running the shipped image under a kubelet, on Linux {kernel}"));
    let node = Root::empty(tools::directory().join(format!("kubelet-node-{kernel}")))?;
    node.copy(&kernel.native().image(), "kernel")?;

    let pod = Root::empty(node.0.join("pod"))?;
    pod.install_tools("busybox")?;
    pod.install(&binaries.helper, "lab-helper")?;
    let root = Root::empty(node.0.join("root"))?;
    // It is the sandbox's image too.
    let run =
        json!({"Entrypoint": ["/bin/busybox", "sleep", "1d"], "Env": ["LD_LIBRARY_PATH=/lib64"]});
    image::write(&[(Arch::NATIVE, pod.0)], "localhost/pod", "1", &run, &root.0.join("pod.tar"))?;
    root.copy(&dist::image_archive(Arch::NATIVE), "socklb.tar")?;

    root.make_bootable(kernel.native(), "exec busybox sh /node.sh\n")?;
    for name in PROGRAMS.split(' ') {
        // iproute2 has a `bridge` too.
        let plugin =
            tools::find("host-local").context("there are no CNI plugins")?.with_file_name(name);
        if plugin.exists() { root.install(&plugin, name) } else { root.install_tools(name) }?;
    }
    if kernel != Kernel::Bullseye {
        add_apparmor(&root)?;
    }
    let node = (lab::guest::NODE_VARIABLE, node.0.into());
    let mut test = privilege::lab_command_with(tests, binaries, [node])?;
    test.args(["--ignored", "--nocapture", "kubelet::"]);
    Ok(test)
}

/// containerd confines its containers where it finds the parser.
fn add_apparmor(root: &Root) -> Result<()> {
    root.install_tools("apparmor_parser")?;
    fs::create_dir(root.0.join("sbin"))?;
    fs::rename(root.0.join("bin/apparmor_parser"), root.0.join("sbin/apparmor_parser"))?;
    // Without this file the parser prints a warning, which containerd takes for its version.
    fs::create_dir_all(root.0.join("etc/apparmor"))?;
    fs::write(root.0.join("etc/apparmor/parser.conf"), "")?;
    let places = [tools::unpacked().join("etc/apparmor.d"), "/etc/apparmor.d".into()];
    let profiles = places.iter().find(|it| it.join("tunables/global").exists());
    let profiles = profiles.context("AppArmor's profiles are missing; install apparmor")?;
    ["abi", "abstractions", "tunables"].iter().try_for_each(|part| {
        root.copy_tree(&profiles.join(part), &format!("etc/apparmor.d/{part}"))
    })
}
