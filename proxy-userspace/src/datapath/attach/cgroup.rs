//! The socket path's hooks: links that hold our programs on the node's cgroup.

use std::{io, os::fd::AsFd as _, path::Path};

use anyhow::{Context as _, Result, anyhow};
use aya::programs::{
    self, CgroupAttachMode, CgroupSockAddrAttachType as Addr, CgroupSockAttachType, ProgramError,
    ProgramFd, links::FdLink,
};
use aya_obj::generated::bpf_attach_type;
use tracing::error;

use crate::{
    datapath::bpf::{
        error::errno,
        link::Link,
        pins::{PinDir, Pins},
        program::{self, Hook, Program, ProgramKind, Programs},
        sys::{self, Target},
    },
    host::cgroup::CgroupRoot,
};

const fn sock_addr(name: &'static str, program: &'static str, point: Addr) -> Hook {
    Hook { name, program, kind: ProgramKind::SockAddr(point) }
}

pub const CONNECT4: Hook = sock_addr("connect4", "socklb_connect4", Addr::Connect4);

const SOCK_OPS: Hook =
    Hook { name: "sock_ops", program: "socklb_sockops", kind: ProgramKind::SockOps };

/// Those that follow or undo a translation come first, so that they are in place before one is made.
pub const HOOKS: [Hook; 10] = [
    SOCK_OPS,
    Hook {
        name: "sock_release",
        program: "socklb_release",
        kind: ProgramKind::Sock(CgroupSockAttachType::SockRelease),
    },
    sock_addr("getpeername4", "socklb_getpeer4", Addr::GetPeerName4),
    sock_addr("getpeername6", "socklb_getpeer6", Addr::GetPeerName6),
    sock_addr("recvmsg4", "socklb_recvmsg4", Addr::UDPRecvMsg4),
    sock_addr("recvmsg6", "socklb_recvmsg6", Addr::UDPRecvMsg6),
    sock_addr("sendmsg4", "socklb_sendmsg4", Addr::UDPSendMsg4),
    sock_addr("sendmsg6", "socklb_sendmsg6", Addr::UDPSendMsg6),
    CONNECT4,
    sock_addr("connect6", "socklb_connect6", Addr::Connect6),
];

/// Those that the first release lacked. Any other that a datapath lacks has been taken from it.
const ADDED_LATER: [&str; 1] = [SOCK_OPS.name];

pub fn is_optional(hook: Hook) -> bool {
    ADDED_LATER.contains(&hook.name)
}

#[derive(Debug)]
pub enum HookState {
    Attached,
    /// Attached, after another program that may rewrite the call first.
    Preceded,
    /// It was detached, or ran another program.
    Mended,
    Broken(anyhow::Error),
}

/// What a hook ran before a swap.
pub enum Before {
    Nothing,
    Program {
        id: u32,
        fd: ProgramFd,
    },
    /// It has no pin that we know, and opening it by its id needs CAP_SYS_ADMIN.
    Unknown,
}

pub struct CgroupHooks {
    cgroup: CgroupRoot,
    /// In the order of [`HOOKS`].
    links: [Option<Link>; HOOKS.len()],
}

impl CgroupHooks {
    /// Takes hold of the links that are pinned.
    pub fn adopt(pins: &PinDir, cgroup: CgroupRoot) -> Self {
        Self { cgroup, links: HOOKS.map(|hook| Link::open(&pins.hook(hook.name)).ok()) }
    }

    pub fn any_attached(&self) -> bool {
        self.links.iter().flatten().any(|link| running_program(link).is_some())
    }

    /// The cgroup, if some other program is on its `connect4` hook.
    pub fn shared_cgroup(&self) -> Option<&Path> {
        let programs = attached(&self.cgroup, CONNECT4).ok()?;
        (!programs.is_empty() && !self.any_attached()).then(|| self.cgroup.path())
    }

    /// What each hook should go back to if a swap fails.
    pub fn snapshot(&self, running: Option<&Programs>, pins: &Pins) -> Vec<Before> {
        let before = |(hook, link): (Hook, &Option<Link>)| {
            let found = match (running.and_then(|programs| programs.get(hook)), link) {
                (Some(program), _) => share(program),
                (None, Some(link)) => {
                    link.attachment().ok().and_then(|it| reopen(it.program_id, hook, pins))
                }
                (None, None) => Some(Before::Nothing),
            };
            found.unwrap_or(Before::Unknown)
        };
        HOOKS.into_iter().zip(&self.links).map(before).collect()
    }

    pub fn restore(&mut self, snapshot: Vec<Before>, pins: &PinDir) {
        for ((hook, link), before) in HOOKS.into_iter().zip(&mut self.links).zip(snapshot).rev() {
            let pin = pins.hook(hook.name);
            let restored = match before {
                Before::Program { id, fd } => (link.iter())
                    .filter(|link| running_program(link).is_some_and(|running| running != id))
                    .try_for_each(|link| link.update(&fd))
                    .with_context(|| format!("cannot update {}", pin.display())),
                Before::Nothing => link.take().map_or(Ok(()), |link| link.remove(&pin)),
                Before::Unknown => {
                    Err(anyhow!("its program for {} cannot be opened", pin.display()))
                }
            };
            if let Err(error) = restored {
                error!("cannot go back to the last datapath: {error:#}");
            }
        }
    }

    /// Makes each hook run its program, as far as it can. Hooks that the datapath never had are left out.
    pub fn mend(&mut self, programs: &mut Programs, pins: &PinDir) -> Vec<(Hook, HookState)> {
        let mend = |(hook, link): (Hook, &mut Option<Link>)| {
            let state = match programs.get_mut(hook) {
                Some(program) => place(program, hook, link, &self.cgroup, pins).map_err(|error| {
                    let root = self.cgroup.path().display();
                    anyhow!("cannot attach {} to {root}, where `bpftool cgroup show` lists what is in the way: {error}", hook.name)
                }),
                None if link.is_none() && is_optional(hook) => return None,
                None => link.as_ref().and_then(running_program).map(|_| HookState::Attached).with_context(|| {
                    format!("{} is detached and its program has no pin, so it waits for the first lists", hook.name)
                }),
            };
            Some((hook, state.unwrap_or_else(HookState::Broken)))
        };
        HOOKS.into_iter().zip(&mut self.links).filter_map(mend).collect()
    }

    /// Pins the links that are not pinned, and says how many that was.
    pub fn restore_pins(&mut self, pins: &PinDir) -> Result<usize> {
        let links = HOOKS.iter().zip(&mut self.links);
        pins.ensure_all(
            links.filter_map(|(hook, link)| Some((pins.hook(hook.name), link.as_mut()?))),
        )
    }
}

/// `None` once the link is detached.
pub fn running_program(link: &Link) -> Option<u32> {
    link.attachment().ok().and_then(|it| it.target.map(|_| it.program_id))
}

fn share(program: &Program) -> Option<Before> {
    Some(Before::Program { id: program.id, fd: program.fd().ok()?.try_clone().ok()? })
}

/// Finds a hook's program even if its datapath is in another release's layout.
fn reopen(id: u32, hook: Hook, pins: &Pins) -> Option<Before> {
    let paths = pins.datapaths().into_iter().map(|number| pins.programs(number).join(hook.name));
    match paths.flat_map(|path| Program::open(&path, hook.kind)).find(|pinned| pinned.id == id) {
        Some(program) => share(&program),
        None => Some(Before::Program { id, fd: program::find_by_id(id)?.fd().ok()? }),
    }
}

fn place(
    program: &mut Program,
    hook: Hook,
    link: &mut Option<Link>,
    cgroup: &CgroupRoot,
    pins: &PinDir,
) -> io::Result<HookState> {
    if let Some(link) = link
        && let Ok(attachment) = link.attachment()
        && attachment.target == Some(cgroup.id())
    {
        if attachment.program_id != program.id {
            return link.update(program.fd()?).map(|()| HookState::Mended);
        }
        match attached(cgroup, hook)?.iter().position(|&id| id == program.id) {
            Some(0) => return Ok(HookState::Attached),
            // That one only watches, so its place does not matter.
            Some(_) if hook.name == SOCK_OPS.name => return Ok(HookState::Attached),
            Some(_) => return Ok(HookState::Preceded),
            None => {}
        }
    }
    let mut fresh = attach(&mut program.handle, cgroup)?;
    // Pinned before the old one goes, which may serve on the cgroup of an earlier --cgroup-root.
    // If that fails, the check of the pins says so.
    let _ = pins.ensure(&mut fresh, &pins.hook(hook.name));
    link.replace(fresh).map_or(Ok(()), |old| old.detach()).map(|()| HookState::Mended)
}

pub fn attach(program: &mut programs::Program, cgroup: &CgroupRoot) -> io::Result<Link> {
    // Links coexist whatever the mode, and the kernel refuses any other for them.
    let (cgroup, mode) = (cgroup.as_fd(), CgroupAttachMode::Single);
    // Taken from the program, which would otherwise detach it when it is dropped.
    let link = match program {
        programs::Program::CgroupSockAddr(program) => {
            program.attach(cgroup, mode).and_then(|id| program.take_link(id)).map(FdLink::try_from)
        }
        programs::Program::CgroupSock(program) => {
            program.attach(cgroup, mode).and_then(|id| program.take_link(id)).map(FdLink::try_from)
        }
        programs::Program::SockOps(program) => {
            program.attach(cgroup, mode).and_then(|id| program.take_link(id)).map(FdLink::try_from)
        }
        _ => Err(ProgramError::UnexpectedProgramType),
    };
    Link::from_cgroup(link.map_err(errno)?.map_err(errno)?)
}

/// The ids of all programs on the hook, in the order in which they run.
pub fn attached(cgroup: &CgroupRoot, hook: Hook) -> io::Result<Vec<u32>> {
    let point = match hook.kind {
        ProgramKind::SockAddr(point) => point.into(),
        ProgramKind::Sock(point) => point.into(),
        ProgramKind::SockOps => bpf_attach_type::BPF_CGROUP_SOCK_OPS,
        ProgramKind::Tc => return Err(io::ErrorKind::InvalidInput.into()),
    };
    sys::attached_programs(Target::Cgroup(cgroup.as_fd()), point)
}
