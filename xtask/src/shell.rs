//! Running other programs, and where things are.

use std::{
    env,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};

use anyhow::{Context as _, Result, ensure};

pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is inside the workspace")
}

/// Cargo's target directory, wherever it was configured to be. This program is `debug/xtask` in it.
pub fn target() -> PathBuf {
    let this = env::current_exe().expect("cannot find xtask's own path");
    this.ancestors().nth(2).expect("xtask is inside a target directory").to_owned()
}

pub fn step(what: &str) {
    eprintln!("==> {what}");
}

pub fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace()).args(arguments);
    // These describe xtask, and would make cargo rebuild the crates whose build scripts read them.
    for (name, _) in env::vars_os() {
        if name.to_str().is_some_and(|name| {
            name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")
        }) {
            cargo.env_remove(name);
        }
    }
    cargo
}

/// Waits for both. `other` has a thread of its own.
pub fn side_by_side(
    one: impl FnOnce() -> Result<()>,
    other: impl FnOnce() -> Result<()> + Send,
) -> Result<()> {
    thread::scope(|scope| {
        let other = scope.spawn(other);
        one().and(other.join().expect("a task panicked"))
    })
}

/// Gives `work`, and what it starts, only the CPU time that nothing else wants.
pub fn yielding(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    // On a thread of its own, since only root could raise the priority again.
    let lowered = || {
        let thread = nix::unistd::gettid().to_string();
        Command::new("renice").args(["-n", "19", "-p", &thread]).read().and_then(|_| work())
    };
    side_by_side(|| Ok(()), lowered)
}

pub trait Run {
    /// Runs it with our own output. It must succeed.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output. It must succeed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status =
            self.status().with_context(|| format!("cannot run {:?}", self.get_program()))?;
        ensure!(status.success(), "{} failed with {status}", describe(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run {:?}", self.get_program()))?;
        ensure!(output.status.success(), "{} failed with {}", describe(self), output.status);
        Ok(String::from_utf8(output.stdout)?)
    }
}

fn describe(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args()).take(4);
    format!("`{}`", words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" "))
}
