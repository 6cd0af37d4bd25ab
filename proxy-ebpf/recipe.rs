//! How the programs are compiled on stable Rust. Shared by xtask and the agent's build script.

use std::{
    env,
    ffi::OsString,
    io,
    path::{Path, PathBuf},
    process::Command,
};

const TRIPLE: &str = "bpfel-unknown-none";
/// It must use the same LLVM as the compiler in rust-toolchain.toml.
pub const BPF_LINKER: &str = "0.10.3";

/// Where bpf-linker is looked for.
pub fn path(target: &Path) -> OsString {
    let mut path = target.join("tools/bin").into_os_string();
    path.push(":");
    path.push(env::var_os("PATH").unwrap_or_default());
    path
}

/// Of the compiler that builds the programs.
pub fn sysroot(workspace: &Path) -> io::Result<PathBuf> {
    let answer = Command::new("rustc").arg("--print=sysroot").current_dir(workspace).output()?;
    if !answer.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&answer.stderr)));
    }
    Ok(String::from_utf8_lossy(&answer.stdout).trim().into())
}

/// bpf-linker takes the first LLVM that it finds, and only rustup's wrapper points at the compiler's.
fn libraries(workspace: &Path) -> OsString {
    let own = sysroot(workspace).ok().map(|it| it.join("lib").into_os_string());
    // An empty entry would stand for the working directory.
    let inherited = env::var_os("LD_LIBRARY_PATH").filter(|it| !it.is_empty());
    Vec::from_iter(own.into_iter().chain(inherited)).join(":".as_ref())
}

/// `cargo build` or `cargo clippy` for the programs. One object serves every architecture.
pub fn cargo(subcommand: &str, workspace: &Path, target: &Path) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(workspace)
        .args([subcommand, "--package=proxy-ebpf", "--features=bpf", "--profile=ebpf"])
        .args(["--target", TRIPLE, "-Zbuild-std=core", "--target-dir"])
        // A directory of its own: the outer cargo holds the lock on `target`.
        .arg(target.join("ebpf"))
        .env("PATH", path(target))
        .env("LD_LIBRARY_PATH", libraries(workspace))
        // There is no prebuilt `core` for BPF, and building it is an unstable feature.
        .env("RUSTC_BOOTSTRAP", "1")
        // aya wants an architecture, for registers' layouts that no program of ours reads.
        .env("CARGO_ENCODED_RUSTFLAGS", "--cfg=bpf_target_arch=\"x86_64\"\x1f-Clink-arg=--btf")
        // Set only for a build script, so they would make its builds and xtask's undo each other.
        .env_remove("HOST")
        .env_remove("RUSTC")
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo
}

pub fn object(target: &Path) -> PathBuf {
    target.join("ebpf").join(TRIPLE).join("ebpf/proxy-ebpf")
}
