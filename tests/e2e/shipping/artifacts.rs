//! The tarball, the image and `cargo install`.

use std::{fs, path::Path, process::Command};

use anyhow::{Result, ensure};
use lab::{CHECKOUT, Lab, Place::*};
use serde_json::Value;

use crate::fixture::*;

const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
const SKOPEO: &str = "HOME=$PWD skopeo --insecure-policy --tmpdir .";

/// From a directory outside the checkout.
fn balances_a_service(lab: &Lab, binary: &Path) -> Result<()> {
    let web = service(lab, "web", &[A2, B1])?;
    let mut command = lab[NodeA].command(binary);
    command.args(lab.agent_command(NodeA, &[])?.get_args()).env_clear();
    let mut agent = lab.spawn_agent_as(NodeA, command)?;
    agent.await_ready()?;
    reaches(lab, &web, &[A2, B1])
}

fn shell(lab: &Lab, script: &str) -> Result<String> {
    let (here, dist) = (lab.sandbox.directory.display(), lab::built(lab::DIST_VARIABLE)?);
    lab[Control].sh(&format!(
        "cd '{here}'; dist='{}'; ours=$(ls $dist/*-{ARCHITECTURE}.oci.tar)\n{script}",
        dist.display()
    ))
}

#[test]
fn the_tarballs_binary_is_static_and_balances_a_service() -> Result<()> {
    in_lab(|lab| {
        let checked = shell(lab, "cd $dist; sha256sum --check --strict SHA256SUMS")?;
        assert_has(&checked, &[".tar.gz: OK", ".oci.tar: OK"]);
        // An empty root has no library to load.
        let version = shell(
            lab,
            "mkdir bare; tar xf ${ours%.oci.tar}.tar.gz -C bare --strip-components=1; chroot bare /socklb --version",
        )?;
        assert_has(&version, &[concat!("socklb ", env!("CARGO_PKG_VERSION"))]);
        balances_a_service(lab, &lab.sandbox.directory.join("bare/socklb"))
    })
}

#[test]
fn skopeo_copies_the_image_which_holds_only_the_binary_and_licences() -> Result<()> {
    in_lab(|lab| {
        let files = shell(lab, &format!(
            "{SKOPEO} copy --quiet oci-archive:$ours dir:copy
             tar tf copy/$(ls -S copy | head -n 1) | grep -v -e LICENSE- -e '^usr/share' | sed 's,/$,,'"
        ))?;
        assert_eq!(files, "usr\nusr/bin\nusr/bin/socklb\n");
        let config = shell(lab, &format!("{SKOPEO} inspect --config docker-archive:$ours"))?;
        assert_eq!(serde_json::from_str::<Value>(&config)?["config"]["Entrypoint"][0], "socklb");
        Ok(())
    })
}

#[test]
#[ignore = "only `cargo xtask test --full` builds both"]
fn one_image_has_both_architectures_each_with_its_tarballs_binary() -> Result<()> {
    in_lab(|lab| {
        let version = env!("CARGO_PKG_VERSION");
        for (arch, elf_machine) in [("amd64", 62), ("arm64", 183)] {
            shell(lab, &format!(
                "{SKOPEO} --override-arch {arch} copy --quiet oci-archive:$dist/socklb-{version}.oci.tar dir:{arch}
                 tar xf {arch}/$(ls -S {arch} | head -n 1) -C {arch}
                 tar xOf $dist/*-{arch}.tar.gz --wildcards '*/socklb' | cmp - {arch}/usr/bin/socklb"
            ))?;
            assert_eq!(
                fs::read(lab.sandbox.directory.join(arch).join("usr/bin/socklb"))?[18],
                elf_machine
            );
        }
        Ok(())
    })
}

#[test]
fn actionlint_passes_the_workflow() -> Result<()> {
    let output =
        Command::new("actionlint").arg(format!("{CHECKOUT}/.github/workflows/ci.yaml")).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    Ok(())
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn cargo_install_says_what_is_missing_and_then_makes_a_binary_that_works() -> Result<()> {
    let directory = std::env::temp_dir().join(format!("socklb-install-{}", std::process::id()));
    fs::create_dir(&directory)?;
    let url = format!("file://{}", fs::canonicalize(CHECKOUT)?.display());
    let install = |path: &std::ffi::OsStr| {
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args([
            "install",
            "--locked",
            "--root=.",
            "--target-dir=target",
            "--git",
            &url,
            "proxy-userspace",
        ]);
        cargo.current_dir(&directory).env("PATH", path).output()
    };
    let path = std::env::var_os("PATH").unwrap_or_default();
    // One that is not the right one, ahead of any that is.
    std::os::unix::fs::symlink("/bin/false", directory.join("bpf-linker"))?;
    let broken =
        std::env::join_paths([directory.clone()].into_iter().chain(std::env::split_paths(&path)))?;
    let tested = (|| {
        let refused = String::from_utf8(install(&broken)?.stderr)?;
        has(&refused, "bpf-linker 0.10.3 is missing; run `cargo +1.95.0 install")?;
        let installed = install(&path)?;
        ensure!(installed.status.success(), "{}", String::from_utf8_lossy(&installed.stderr));
        fs::remove_dir_all(directory.join("target"))?;
        in_lab(|lab| balances_a_service(lab, &directory.join("bin/socklb")))
    })();
    fs::remove_dir_all(&directory)?;
    tested
}
