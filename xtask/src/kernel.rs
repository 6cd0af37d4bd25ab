//! The Debian kernels that guests boot.

use std::{fmt, fs, path::PathBuf};

use anyhow::{Context as _, Result};
use clap::ValueEnum;

use crate::{
    arch::Arch,
    debian::{self, Apt},
    shell::{Run as _, step},
    tools,
};

/// What a guest may need, of all the modules.
const MODULES: &str = "net lib crypto drivers/net drivers/virtio drivers/char fs/overlayfs fs/nfs* fs/lockd $(ls -d fs/fscache fs/netfs 2>/dev/null)";

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kernel {
    #[value(name = "5.10")]
    Bullseye,
    #[value(name = "6.1")]
    Bookworm,
    #[value(name = "6.12")]
    Trixie,
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

impl Kernel {
    pub const ALL: [Self; 3] = [Self::Bullseye, Self::Bookworm, Self::Trixie];

    pub fn on(self, arch: Arch) -> Build {
        Build { kernel: self, arch }
    }

    pub fn native(self) -> Build {
        self.on(Arch::NATIVE)
    }
}

/// One architecture's.
#[derive(Clone, Copy)]
pub struct Build {
    pub kernel: Kernel,
    pub arch: Arch,
}

impl fmt::Display for Build {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Linux {} for {}", self.kernel, self.arch)
    }
}

impl Build {
    fn directory(self) -> PathBuf {
        tools::directory().join(format!("linux-{}-{}", self.kernel, self.arch))
    }

    pub fn image(self) -> PathBuf {
        self.directory().join("vmlinuz")
    }

    /// It holds `lib/modules`, ready for busybox's modprobe.
    pub fn modules(self) -> PathBuf {
        self.directory().join("root")
    }

    /// The newest in its release, since Debian drops the older ones.
    pub fn fetch(self) -> Result<()> {
        let stamp = self.directory().join("modules");
        if fs::read_to_string(&stamp).is_ok_and(|kept| kept == MODULES) {
            return Ok(());
        }
        step(&format!("Fetching Debian's {self}"));
        let _ = fs::remove_dir_all(self.directory());
        let (suite, arch) = (format!("{:?}", self.kernel).to_lowercase(), self.arch.to_string());
        let apt = Apt::of_release(&self.directory().join("apt"), &suite, &arch)?;
        let package = apt.first_dependency(&format!("linux-image-cloud-{arch}"))?;
        let release = package.strip_prefix("linux-image-").context("Debian names no kernel")?;
        debian::unpack(&apt.fetch_alone(&package)?, &self.directory().join("package"))?;
        let script = format!(
            "to=root/lib/modules/{release}/kernel; mkdir -p $to
             from=$(find package -type d -path '*/modules/{release}/kernel')
             (cd $from; rm -rf drivers/net/ethernet; tar c {MODULES}) | tar xC $to
             find $to -name '*.xz' -exec busybox unxz {{}} +
             busybox depmod -b root {release}
             mv package/boot/vmlinuz-* vmlinuz; rm -r package apt"
        );
        tools::command("sh")?.args(["-ec", &script]).current_dir(self.directory()).run()?;
        Ok(fs::write(stamp, MODULES)?)
    }
}
