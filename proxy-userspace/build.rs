//! Builds the eBPF programs from source, for the library to embed.

use std::{
    env,
    error::Error,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use object::{
    build::elf::{Builder, SectionData},
    elf::SHT_STRTAB,
};

#[path = "../proxy-ebpf/recipe.rs"]
mod recipe;

fn main() -> Result<(), String> {
    let variable = |name| env::var(name).map_err(|error| format!("{name}: {error}"));
    let workspace = PathBuf::from(variable("CARGO_MANIFEST_DIR")?).join("..");
    // Shared by all profiles, so that the programs are built once.
    let out_dir = PathBuf::from(variable("OUT_DIR")?);
    let mut target =
        out_dir.ancestors().nth(4).ok_or("OUT_DIR is not inside a target directory")?;
    // Under `--target`, there is one more directory.
    if target.ends_with(variable("TARGET")?) {
        target = target.parent().unwrap_or(target);
    }

    let status = recipe::cargo("build", &workspace, target)
        .status()
        .map_err(|error| format!("cannot run cargo: {error}"))?;
    if !status.success() {
        return Err(format!("cannot build the eBPF programs: {}", missing(&workspace, target)));
    }
    for input in ["proxy-ebpf", "proxy-common", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace.join(input).display());
    }
    println!(
        "cargo::rustc-env=SOCKLB_COMMIT={}",
        commit(&workspace).as_deref().unwrap_or("unknown")
    );
    let embedded = out_dir.join("programs.o");
    copy_without_dwarf(&recipe::object(target), &embedded)
        .map_err(|error| format!("cannot write {}: {error}", embedded.display()))?;
    println!("cargo::rustc-env=SOCKLB_PROGRAMS={}", embedded.display());
    Ok(())
}

/// DWARF is most of the object, and has served once the BTF is made.
fn copy_without_dwarf(from: &Path, to: &Path) -> Result<(), Box<dyn Error>> {
    let (whole, mut stripped) = (fs::read(from)?, Vec::new());
    let mut elf = Builder::read(&whole[..])?;
    for section in &mut elf.sections {
        let name = section.name.strip_prefix(b".rel").unwrap_or(&section.name);
        section.delete = name.starts_with(b".debug_");
    }
    // LLVM keeps the sections' names among the symbols', which the builder cannot.
    let names = elf.sections.add();
    (names.name, names.sh_type, names.data) =
        (".shstrtab".into(), SHT_STRTAB, SectionData::SectionString);
    elf.delete_orphans();
    elf.write(&mut stripped)?;
    Ok(fs::write(to, stripped)?)
}

/// Which prerequisite is not there, for whoever builds without `cargo xtask`.
fn missing(workspace: &Path, target: &Path) -> String {
    let version = |program: &str| {
        let output =
            Command::new(program).arg("--version").env("PATH", recipe::path(target)).output();
        output.map(|it| String::from_utf8_lossy(&it.stdout).trim().to_owned()).unwrap_or_default()
    };
    let (rust, linker) = (env!("CARGO_PKG_RUST_VERSION"), recipe::BPF_LINKER);
    let source =
        recipe::sysroot(workspace).unwrap_or_default().join("lib/rustlib/src/rust/library");
    let mut missing = Vec::new();
    if !version("rustc").contains(&format!(" {rust}.")) {
        missing.push(format!("they need Rust {rust}; use `cargo +{rust}.0`"));
    }
    if !source.exists() {
        missing.push(format!("rust-src is missing; run `rustup +{rust}.0 component add rust-src`"));
    }
    if !version("bpf-linker").contains(linker) {
        missing.push(format!("bpf-linker {linker} is missing; run `cargo +{rust}.0 install --locked bpf-linker@{linker}`"));
    }
    if missing.is_empty() { "see the errors above".into() } else { missing.join(", and ") }
}

fn commit(workspace: &Path) -> Option<String> {
    let git = |arguments: &[&str]| {
        let output = Command::new("git").current_dir(workspace).args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    // It grows whenever HEAD moves.
    let log = workspace.join(git(&["rev-parse", "--git-path", "logs/HEAD"])?);
    if log.exists() {
        println!("cargo::rerun-if-changed={}", log.display());
    }
    git(&["rev-parse", "--short=12", "HEAD"])
}
