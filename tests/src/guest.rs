//! A QEMU guest on a lab's bridge. A lab inside it runs its nodes on the guest's kernel, and has the
//! outer lab's control plane, because kube-apiserver is too slow under emulation.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};

use crate::{Host, Lab, Place, network::BRIDGE, patiently, process};

/// Set only in a guest, to the outer API server's certificate.
pub const CERTIFICATE_VARIABLE: &str = "SOCKLB_GUEST_CERTIFICATE";
/// The guest's network card. No real machine has this name, so none can lose its card to the lab.
pub const UPLINK: &str = "socklb-uplink";

/// Names where QEMU's package was unpacked, if it is not installed.
pub const UNPACKED_VARIABLE: &str = "SOCKLB_UNPACKED";
/// Names a directory with `kernel`, and a `root` for a node with a kubelet.
pub const NODE_VARIABLE: &str = "SOCKLB_GUEST_NODE";

/// QEMU, with the console on its output. `machine` is an architecture, as QEMU names it. The guest
/// takes the addresses of the hosts that it `replaces`.
pub fn qemu(
    lab: &Lab,
    machine: &str,
    replaces: &[Place],
    kernel: &Path,
    arguments: &str,
) -> Result<Command> {
    let control = &lab[Place::Control];
    let unplugged = String::from_iter(replaces.iter().map(|host| format!("link del {host}\n")));
    control
        .ip(&format!("{unplugged}tuntap add guest mode tap\nlink set guest master {BRIDGE} up"))?;
    let mut qemu = control.command(format!("qemu-system-{machine}"));
    process::favour(&mut qemu);
    let console = if machine == "aarch64" {
        qemu.args(["-M", "virt", "-cpu", "cortex-a72"]);
        "ttyAMA0"
    } else {
        "ttyS0"
    };
    qemu
        // One CPU, because with two Linux 5.10 hits soft lockups.
        .args("-accel tcg -smp 1 -m 2G -nodefaults -display none -serial stdio -no-reboot".split(' '))
        .args(["-device", "virtio-rng-pci", "-netdev", "tap,id=lab,ifname=guest,script=no,downscript=no"])
        .args(["-device", "virtio-net-pci,netdev=lab,romfile=", "-append"])
        .arg(format!("console={console} quiet loglevel=3 panic=-1 mitigations=off LD_LIBRARY_PATH=/lib64 {arguments}"))
        .arg("-kernel")
        .arg(kernel);
    for firmware in ["usr/share/qemu", "usr/share/seabios"] {
        qemu.arg("-L").arg(crate::built(UNPACKED_VARIABLE)?.join(firmware));
    }
    Ok(qemu)
}

pub fn certificate() -> Option<PathBuf> {
    env::var_os(CERTIFICATE_VARIABLE).map(PathBuf::from)
}

/// In a guest, joins the lab's bridge to the outer one.
pub(crate) fn plug_uplink(control: &Host) -> Result<()> {
    if certificate().is_none() {
        return Ok(());
    }
    // It comes back from the previous lab only once the kernel has taken that apart.
    patiently("the guest's network card", || {
        let moved = Command::new("ip")
            .args(["link", "set", UPLINK, "netns", &control.pid().to_string()])
            .output()?;
        ensure!(moved.status.success(), "{}", String::from_utf8_lossy(&moved.stderr));
        Ok(())
    })?;
    control.ip(&format!("link set {UPLINK} master {BRIDGE} up"))
}
