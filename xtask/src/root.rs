//! A root file system for a guest or a container, made of this machine's programs.

use std::{
    fs,
    os::unix::fs::{PermissionsExt as _, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};

use crate::{kernel::Build, shell::Run as _, tools};

/// How every guest's init begins.
const INIT: &str = "#!/bin/busybox sh
export PATH=/bin:/applets
busybox mkdir -p /applets /proc /sys /dev /tmp
/bin/busybox --install -s /applets
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo /applets/modprobe >/proc/sys/kernel/modprobe
modprobe -a virtio_pci virtio_net virtio_rng
uname -sr
";

pub struct Root(pub PathBuf);

impl Root {
    pub fn empty(directory: PathBuf) -> Result<Self> {
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory)?;
        Ok(Self(directory))
    }

    pub fn copy(&self, from: &Path, to: &str) -> Result<()> {
        let to = self.0.join(to);
        fs::create_dir_all(to.parent().context("no directory")?)?;
        fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
    }

    pub fn copy_tree(&self, from: &Path, to: &str) -> Result<()> {
        fs::create_dir_all(self.0.join(to))?;
        tools::command("cp")?
            .args(["-rT", "--preserve=timestamps"])
            .args([from, &self.0.join(to)])
            .run()
    }

    /// As `/bin/NAME`, with its libraries in `/lib64`.
    pub fn install(&self, program: &Path, name: &str) -> Result<()> {
        self.copy(program, &format!("bin/{name}"))?;
        // ldd fails for a static program, which needs nothing.
        let needed = String::from_utf8(tools::command("ldd")?.arg(program).output()?.stdout)?;
        for library in needed.split_whitespace().filter(|word| word.starts_with('/')) {
            self.copy(
                library.as_ref(),
                &format!("lib64/{}", library.rsplit('/').next().unwrap_or(library)),
            )?;
        }
        Ok(())
    }

    /// Makes programs that are already somewhere in it `/bin/NAME` too.
    pub fn link_tools(&self, names: &str) -> Result<()> {
        names.split(' ').try_for_each(|name| {
            let has = |place: &&str| self.0.join(place).join(name).symlink_metadata().is_ok();
            let place = ["bin", "sbin", "usr/bin", "usr/sbin", "usr/lib/cni"].into_iter().find(has);
            match place.with_context(|| format!("the guest has no {name}"))? {
                "bin" => Ok(()),
                place => Ok(symlink(format!("/{place}/{name}"), self.0.join("bin").join(name))?),
            }
        })
    }

    pub fn install_tools(&self, names: &str) -> Result<()> {
        names.split(' ').try_for_each(|name| {
            self.install(&tools::find(name).with_context(|| format!("there is no {name}"))?, name)
        })
    }

    /// `script` runs once the usual file systems are mounted.
    pub fn make_bootable(&self, kernel: Build, script: &str) -> Result<()> {
        if kernel.arch.is_native() {
            self.install_tools("busybox")?;
        }
        self.copy_tree(&kernel.modules(), "")?;
        fs::write(self.0.join("init"), [INIT, script].concat())?;
        Ok(fs::set_permissions(self.0.join("init"), fs::Permissions::from_mode(0o755))?)
    }
}
