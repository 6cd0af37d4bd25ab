//! The architectures that socklb is built for, and what builds for another than this machine's.

use std::{env::consts::ARCH, fmt, fs, path::PathBuf, process::Command};

use anyhow::{Context as _, Result};
use clap::ValueEnum;

use crate::{
    debian::{self, Apt},
    recipe,
    shell::{Run as _, cargo, step, target, workspace},
    tools,
};

/// As Debian, Kubernetes and OCI name them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["amd64", "arm64"][*self as usize])
    }
}

impl Arch {
    pub const ALL: [Self; 2] = [Self::Amd64, Self::Arm64];
    pub const NATIVE: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    /// As Rust, GCC and QEMU name it.
    pub fn machine(self) -> &'static str {
        ["x86_64", "aarch64"][self as usize]
    }

    pub fn is_native(self) -> bool {
        self.machine() == ARCH
    }

    fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    /// Where cargo puts its profiles' directories.
    pub fn output(self) -> PathBuf {
        if self.is_native() { target() } else { target().join(self.triple()) }
    }

    /// `arguments` begin with the subcommand. For another architecture, it fetches what that needs.
    pub fn cargo(self, arguments: &[&str]) -> Result<Command> {
        let mut command = cargo(&arguments[..1]);
        if !self.is_native() {
            let (triple, compiler) = (self.triple(), self.c_compiler()?);
            let name = triple.replace('-', "_");
            command.args(["--target", &triple]);
            command.env(format!("CARGO_TARGET_{}_LINKER", name.to_uppercase()), &compiler);
            command.env(format!("CC_{name}"), &compiler).env(format!("AR_{name}"), "ar");
            if !self.add_standard_library()? {
                command.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
            }
        }
        command.args(&arguments[1..]);
        Ok(command)
    }

    /// Returns false where rustup cannot download it.
    fn add_standard_library(self) -> Result<bool> {
        let library = recipe::sysroot(workspace())?.join("lib/rustlib").join(self.triple());
        let mut add = Command::new("rustup");
        Ok(library.exists()
            || add.args(["target", "add", &self.triple()]).current_dir(workspace()).run().is_ok())
    }

    fn c_compiler(self) -> Result<PathBuf> {
        let name = format!("{}-linux-gnu-gcc", self.machine());
        if let Some(found) = tools::find(&name) {
            return Ok(found);
        }
        step(&format!("Fetching a C compiler for {self}"));
        let place = tools::directory().join(format!("gcc-{self}"));
        let packages = [
            format!("gcc-{}-linux-gnu", self.machine().replace('_', "-")),
            format!("libc6-dev-{self}-cross"),
        ];
        let archives = Apt::of_this_machine(&place.join("apt"))
            .and_then(|apt| apt.fetch(&packages.each_ref().map(String::as_str)))
            .with_context(|| {
                format!("install {name} and its static C library, or leave {self} out with --arch")
            })?;
        archives.iter().try_for_each(|archive| debian::unpack(archive, &place))?;
        // Its programs and its linker scripts expect to be installed.
        let script = format!(
            "#!/bin/sh\nLD_LIBRARY_PATH='{0}/usr/lib/{ARCH}-linux-gnu' exec '{0}/usr/bin/{name}' --sysroot='{0}' \"$@\"\n",
            place.display()
        );
        let wrapper = tools::directory().join("bin").join(name);
        fs::write(&wrapper, script)?;
        Command::new("chmod").arg("+x").arg(&wrapper).run().map(|()| wrapper)
    }
}
