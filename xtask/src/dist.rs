//! `cargo xtask dist`: for each architecture a static binary in a tarball and an image, one image
//! for all of them, and the checksums.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context as _, Result};
use serde_json::json;

use crate::{
    arch::Arch,
    build, image,
    root::Root,
    shell::{Run as _, step, target, workspace},
};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const LICENCES: [&str; 3] = ["LICENSE-MIT", "LICENSE-APACHE", "proxy-ebpf/LICENSE-GPL2"];

pub fn directory() -> PathBuf {
    target().join("dist")
}

/// The image's files. The Containerfile copies this machine's.
fn files(arch: Arch) -> PathBuf {
    directory().join(if arch.is_native() { "rootfs".into() } else { format!("rootfs-{arch}") })
}

pub fn binary(arch: Arch) -> PathBuf {
    files(arch).join("usr/bin/socklb")
}

fn name(arch: Arch) -> String {
    format!("socklb-{VERSION}-linux-{arch}")
}

pub fn image_archive(arch: Arch) -> PathBuf {
    directory().join(format!("{}.oci.tar", name(arch)))
}

pub fn run(arches: &[Arch]) -> Result<()> {
    build::ebpf()?;
    let binaries = arches.iter().map(|&arch| compile(arch)).collect::<Result<Vec<_>>>()?;
    let (dist, mut made) = (Root::empty(directory())?.0, Vec::new());
    for (&arch, binary) in arches.iter().zip(&binaries) {
        made.push(pack(arch, binary)?);
        made.push(write_image(&[arch], image_archive(arch))?);
    }
    made.push(write_image(arches, dist.join(format!("socklb-{VERSION}.oci.tar")))?);

    let mut sums = String::new();
    for file in made {
        let name = file.strip_prefix(&dist)?.display();
        sums += &format!("{}  {name}\n", image::sha256(&fs::read(&file)?));
        println!("{}", file.display());
    }
    Ok(fs::write(dist.join("SHA256SUMS"), sums)?)
}

fn compile(arch: Arch) -> Result<PathBuf> {
    step(&format!("Building a static socklb for {arch}"));
    // Only the last link needs the feature, so every library is shared with `cargo xtask build`.
    arch.cargo(&[
        "rustc",
        "--release",
        "--locked",
        "--package=proxy-userspace",
        "--bin=socklb",
        "--",
    ])?
    .arg("-Ctarget-feature=+crt-static")
    .run()
    .context("a static link needs the C library's archive, from libc6-dev or glibc-static")?;
    Ok(arch.output().join("release/socklb"))
}

/// Lays out the image's files, and returns the tarball.
fn pack(arch: Arch, binary: &Path) -> Result<PathBuf> {
    let (dist, name) = (directory(), name(arch));
    let (files, tarball) = (Root::empty(files(arch))?, Root::empty(dist.join("tarball"))?);
    for (root, program, documents) in
        [(&files, "usr/bin", "usr/share/doc/socklb"), (&tarball, &name, &name)]
    {
        root.copy(binary, &format!("{program}/socklb"))?;
        for licence in LICENCES {
            root.copy(
                &workspace().join(licence),
                &format!("{documents}/{}", licence.trim_start_matches("proxy-ebpf/")),
            )?;
        }
    }
    tarball.copy(&workspace().join("deploy/socklb.service"), &format!("{name}/socklb.service"))?;
    image::pack(&tarball.0, &dist.join(format!("{name}.tar")))?;
    image::compress(&dist.join(format!("{name}.tar")))?;
    fs::remove_dir_all(tarball.0)?;
    Ok(dist.join(format!("{name}.tar.gz")))
}

fn write_image(arches: &[Arch], archive: PathBuf) -> Result<PathBuf> {
    let roots = Vec::from_iter(arches.iter().map(|&arch| (arch, files(arch))));
    let run = json!({"Entrypoint": ["socklb"], "Env": ["PATH=/usr/bin"]});
    image::write(&roots, "localhost/socklb", VERSION, &run, &archive).map(|()| archive)
}
