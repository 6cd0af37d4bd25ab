//! Has aya put the built-in programs and their maps into the kernel.

use std::{io, path::PathBuf, sync::Mutex, thread};

use anyhow::{Result, anyhow};
use aya::{
    Ebpf, EbpfError, EbpfLoader, VerifierLogLevel,
    programs::{Program, ProgramError},
};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};

use super::features;
use crate::host::preemption;

static PROGRAMS: &[u8] = aya::include_bytes_aligned!(env!("SOCKLB_PROGRAMS"));

/// Before Linux 5.11, maps count against RLIMIT_MEMLOCK. If it stays too low, making one says so.
/// Each hooked interface takes two descriptors.
pub fn lift_limits() {
    for limit in [Resource::RLIMIT_MEMLOCK, Resource::RLIMIT_NOFILE] {
        let _ = setrlimit(limit, RLIM_INFINITY, RLIM_INFINITY)
            .or_else(|_| getrlimit(limit).and_then(|(_, hard)| setrlimit(limit, hard, hard)));
    }
}

pub struct Loader {
    /// In place of the sizes that the maps were declared with.
    pub sizes: Vec<(&'static str, u32)>,
    /// These maps are taken from their pins, or else made and pinned.
    pub pins: Vec<(&'static str, PathBuf)>,
    /// Whether the programs are to know the first release's flows.
    pub converts_flows: bool,
}

impl Loader {
    /// Makes the maps, and gets every program past the verifier.
    pub fn load(&self) -> Result<Ebpf> {
        preemption::ensure_none()?;
        let loaded = self.make_maps().and_then(|mut ebpf| verify_all(&mut ebpf).map(|()| ebpf));
        loaded.map_err(features::explain)
    }

    fn make_maps(&self) -> Result<Ebpf> {
        let mut loader = EbpfLoader::new();
        // A new loader has parsed all the kernel's BTF, which these programs never use.
        loader.btf(None);
        return_freed_memory();
        // Only the verifier's verdict and statistics: its full log would take longer than the load.
        loader.verifier_log_level(VerifierLogLevel::STATS);
        let converts_flows = u32::from(self.converts_flows);
        loader.override_global("CONVERTS_FLOWS", &converts_flows, true);
        let is_weakly_ordered = u32::from(cfg!(not(target_arch = "x86_64")));
        loader.override_global("IS_WEAKLY_ORDERED", &is_weakly_ordered, true);
        for (name, size) in &self.sizes {
            loader.map_max_entries(name, *size);
        }
        for (name, path) in &self.pins {
            loader.map_pin_path(name, path);
        }
        loader.load(PROGRAMS).map_err(|error| match error {
            EbpfError::MapError(error) => anyhow!(
                "cannot make the maps: {:#}; check the memory limit, and before Linux 5.11 RLIMIT_MEMLOCK",
                anyhow!(error)
            ),
            other => anyhow!("cannot load the programs: {:#}; socklb needs Linux 5.10 or later, and CAP_BPF", anyhow!(other)),
        })
    }
}

/// glibc keeps freed memory for later, and what a load leaves is more than a small agent ever needs.
pub fn return_freed_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// The verifier is most of a start, so two threads share the work, slowest programs first.
fn verify_all(ebpf: &mut Ebpf) -> Result<()> {
    let mut programs = Vec::from_iter(ebpf.programs_mut());
    programs.sort_by_key(|(name, program)| (matches!(program, Program::SchedClassifier(_)), *name));
    let queue = Mutex::new(programs);
    let work = || {
        std::iter::from_fn(|| queue.lock().ok()?.pop())
            .try_for_each(|(name, program)| verify(program).map_err(|error| refusal(name, error)))
    };
    thread::scope(|scope| {
        let helper = thread::Builder::new().name("loader".into()).spawn_scoped(scope, work);
        work()?;
        // If it could not be started, this thread has done it all.
        helper.map_or(Ok(()), |helper| helper.join().map_err(|_| anyhow!("the loader panicked"))?)
    })
}

fn verify(program: &mut Program) -> Result<(), ProgramError> {
    loop {
        let loaded = match program {
            Program::CgroupSockAddr(program) => program.load(),
            Program::CgroupSock(program) => program.load(),
            Program::SockOps(program) => program.load(),
            Program::SchedClassifier(program) => program.load(),
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        match loaded {
            // A signal has interrupted the verifier.
            Err(ProgramError::LoadError { io_error, .. })
                if io_error.kind() == io::ErrorKind::WouldBlock => {}
            loaded => return loaded,
        }
    }
}

fn refusal(name: &str, error: ProgramError) -> anyhow::Error {
    let cause = match error {
        ProgramError::LoadError { io_error, verifier_log } => {
            let log = verifier_log.to_string();
            format!("{io_error}: {}", Vec::from_iter(log.lines().take(3)).join(" / "))
        }
        other => other.to_string(),
    };
    anyhow!(
        "the kernel refuses program {name}: {cause}; socklb needs Linux 5.10 or later with cgroup \
         BPF, and CAP_BPF, CAP_PERFMON and CAP_NET_ADMIN"
    )
}
