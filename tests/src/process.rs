//! A long-running process with a log, which ends when it is dropped.

use std::{
    fs::{self, File},
    os::unix::process::CommandExt as _,
    path::PathBuf,
    process::{Child, Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::{Context as _, Result, bail};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};

/// In place of a pod's CPU request, so that other tests cannot starve an agent, or a guest that has one.
pub(crate) fn favour(command: &mut Command) {
    // SAFETY: this is only a system call.
    unsafe {
        command.pre_exec(|| {
            libc::setpriority(libc::PRIO_PROCESS, 0, -10);
            Ok(())
        })
    };
}

pub struct Process {
    child: Child,
    log: PathBuf,
}

impl Process {
    pub fn spawn(mut command: Command, log: PathBuf) -> Result<Self> {
        let file = File::create(&log)?;
        command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).process_group(0);
        let child = command.spawn().with_context(|| {
            format!("cannot start {:?}; try `cargo xtask setup`", command.get_program())
        })?;
        Ok(Self { child, log })
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(self.pid(), signal)?)
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// A line of its status, such as `VmRSS`.
    pub fn mebibytes(&self, name: &str) -> Result<f64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid()))?;
        let kibibytes = status.split_whitespace().skip_while(|it| *it != format!("{name}:")).nth(1);
        Ok(kibibytes.with_context(|| format!("no {name}"))?.parse::<f64>()? / 1024.0)
    }

    pub fn exited(&mut self) -> Result<Option<ExitStatus>> {
        Ok(self.child.try_wait()?)
    }

    pub fn ensure_running(&mut self) -> Result<()> {
        match self.exited()? {
            Some(status) => bail!("it ended with {status}:\n{}", crate::sandbox::tail(&self.log)),
            None => Ok(()),
        }
    }

    /// The code with which it ends by itself.
    pub fn exit_code(&mut self, limit: Duration) -> Result<i32> {
        let status = crate::eventually("the process to end", limit, || {
            self.exited()?.context("it still runs")
        })?;
        status.code().with_context(|| format!("it ended with {status}"))
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
