//! The agent's threads, and whether each still runs.

use std::{
    convert::Infallible,
    io,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::Duration,
};

use procfs::process::Process;

use crate::host::clock;

const BLOCKED_TIMEOUTS: u32 = 10;

#[derive(Clone, Copy, Debug)]
pub enum Task {
    /// Owns the plan and the maps.
    Datapath,
    /// Talks to the API server.
    Cluster,
    /// Serves HTTP.
    Health,
    /// Follows the interfaces and addresses.
    Network,
    /// Moves connected UDP sockets.
    Sockets,
    /// Sizes and audits the flow table.
    Flows,
    /// Gives each pod its path.
    Pods,
    /// Ejects dead backends.
    Outliers,
    /// Hooks the interfaces.
    Interfaces,
    /// Keeps the per-Service metrics.
    Traffic,
}

impl Task {
    const ALL: [Self; 10] = [
        Self::Datapath,
        Self::Cluster,
        Self::Health,
        Self::Network,
        Self::Sockets,
        Self::Flows,
        Self::Pods,
        Self::Outliers,
        Self::Interfaces,
        Self::Traffic,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Datapath => "datapath",
            Self::Cluster => "cluster",
            Self::Health => "health",
            Self::Network => "network",
            Self::Sockets => "sockets",
            Self::Flows => "flows",
            Self::Pods => "pods",
            Self::Outliers => "outliers",
            Self::Interfaces => "interfaces",
            Self::Traffic => "traffic",
        }
    }
}

/// A task's heartbeat.
#[derive(Default)]
pub struct Pulse {
    /// 0 until the task starts.
    last_ns: AtomicU64,
    /// When it was last seen to wait inside the kernel.
    blocked_ns: AtomicU64,
    thread: OnceLock<i32>,
    panic: OnceLock<String>,
}

impl Pulse {
    pub fn beat(&self) {
        self.last_ns.store(clock::monotonic_ns(), Ordering::Relaxed);
    }

    /// Whether it has been silent for `timeout`. Time that it spends waiting inside the kernel, as
    /// for the lock on all interfaces, counts for less, since no restart would end that wait.
    fn is_overdue(&self, timeout: Duration) -> bool {
        let since =
            |time: &AtomicU64| clock::instant(time.load(Ordering::Relaxed)).map(|at| at.elapsed());
        let silent = since(&self.last_ns).unwrap_or_default();
        let is_blocked = || {
            let task =
                Process::myself().and_then(|it| it.task_from_tid(*self.thread.get().unwrap_or(&0)));
            task.and_then(|task| task.stat()).is_ok_and(|stat| stat.state == 'D')
        };
        if silent > timeout / 2 && is_blocked() {
            self.blocked_ns.store(clock::monotonic_ns(), Ordering::Relaxed);
        }
        silent > timeout * BLOCKED_TIMEOUTS
            || (silent > timeout && since(&self.blocked_ns).is_none_or(|it| it > timeout))
    }

    /// Beats for as long as the future that polls this makes progress.
    pub async fn keep_beating(&self) -> Infallible {
        loop {
            self.beat();
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

#[derive(Default)]
pub struct Tasks([Arc<Pulse>; Task::ALL.len()]);

impl Tasks {
    /// Runs `body` on a thread of its own. It never returns, so only a panic can end it.
    pub fn spawn(
        &self,
        task: Task,
        body: impl FnOnce(&Pulse) -> Infallible + Send + 'static,
    ) -> io::Result<()> {
        let pulse = self.0[task as usize].clone();
        pulse.beat();
        let run = move || {
            pulse.thread.get_or_init(|| nix::unistd::gettid().as_raw());
            let Err(panic) = catch_unwind(AssertUnwindSafe(|| body(&pulse)));
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or_else(|| panic.downcast_ref::<&str>().copied());
            pulse.panic.get_or_init(|| text.unwrap_or("no message").to_owned());
        };
        thread::Builder::new().name(task.name().into()).spawn(run).map(drop)
    }

    /// For work that cannot beat: the kernel's verifier takes seconds on a busy node.
    pub fn loading<T>(&self, task: Task, work: impl FnOnce() -> T) -> T {
        const GRACE: Duration = Duration::from_secs(10);
        let pulse = &self.0[task as usize];
        pulse.last_ns.store(clock::monotonic_ns() + GRACE.as_nanos() as u64, Ordering::Relaxed);
        let done = work();
        pulse.beat();
        done
    }

    /// Names the first task that panicked, or has not beaten for `timeout`.
    pub fn stuck(&self, timeout: Duration) -> Option<String> {
        Task::ALL.iter().zip(&self.0).find_map(|(task, pulse)| {
            if let Some(message) = pulse.panic.get() {
                return Some(format!("the {} task panicked: {message}", task.name()));
            }
            pulse.is_overdue(timeout).then(|| format!("the {} task is stuck", task.name()))
        })
    }
}
