//! Programs that we hold open, by the hook that each is for.

use std::{
    io,
    os::fd::AsFd as _,
    path::{Path, PathBuf},
};

use aya::programs::{
    self, CgroupSock, CgroupSockAddr, CgroupSockAddrAttachType, CgroupSockAttachType, ProgramFd,
    SchedClassifier, SockOps,
};

use super::{
    error::errno,
    object::{Identity, ObjectId, Pinnable},
    sys,
};

#[derive(Clone, Copy, Debug)]
pub enum ProgramKind {
    SockAddr(CgroupSockAddrAttachType),
    Sock(CgroupSockAttachType),
    SockOps,
    Tc,
}

/// A place where one of our programs runs.
#[derive(Clone, Copy, Debug)]
pub struct Hook {
    /// Also the name of its program's pin.
    pub name: &'static str,
    /// The kernel keeps 15 characters of a program's name.
    pub program: &'static str,
    pub kind: ProgramKind,
}

pub struct Program {
    pub handle: programs::Program,
    identity: Identity,
    pub id: u32,
}

impl Program {
    pub fn open(pin: &Path, kind: ProgramKind) -> io::Result<Self> {
        let handle = match kind {
            ProgramKind::SockAddr(point) => {
                CgroupSockAddr::from_pin(pin, point).map(programs::Program::CgroupSockAddr)
            }
            ProgramKind::Sock(point) => {
                CgroupSock::from_pin(pin, point).map(programs::Program::CgroupSock)
            }
            ProgramKind::SockOps => SockOps::from_pin(pin).map(programs::Program::SockOps),
            ProgramKind::Tc => {
                SchedClassifier::from_pin(pin).map(programs::Program::SchedClassifier)
            }
        };
        let handle = handle.map_err(errno)?;
        let id = handle.info().map_err(errno)?.id();
        Ok(Self { handle, identity: Identity::new(ObjectId::Program(id)), id })
    }

    pub fn fd(&self) -> io::Result<&ProgramFd> {
        self.handle.fd().map_err(errno)
    }

    pub fn map_ids(&self) -> io::Result<Vec<u32>> {
        sys::map_ids(self.fd()?.as_fd())
    }
}

impl Pinnable for Program {
    fn identity(&mut self) -> &mut Identity {
        &mut self.identity
    }

    fn pin(&mut self, path: &Path) -> io::Result<()> {
        self.handle.pin(path).map_err(errno)
    }
}

/// One datapath's programs. That of an earlier release may lack any of them.
pub struct Programs {
    directory: PathBuf,
    held: Vec<(&'static str, Program)>,
}

impl Programs {
    /// Those that are pinned in `directory`.
    pub fn open(directory: PathBuf, hooks: impl Iterator<Item = Hook>) -> Self {
        let open = |hook: Hook| {
            Some((hook.name, Program::open(&directory.join(hook.name), hook.kind).ok()?))
        };
        Self { held: hooks.filter_map(open).collect(), directory }
    }

    pub fn get(&self, hook: Hook) -> Option<&Program> {
        self.held.iter().find(|(name, _)| *name == hook.name).map(|(_, program)| program)
    }

    pub fn get_mut(&mut self, hook: Hook) -> Option<&mut Program> {
        self.held.iter_mut().find(|(name, _)| *name == hook.name).map(|(_, program)| program)
    }

    pub fn use_map(&self, id: u32) -> bool {
        self.held.iter().any(|(_, program)| program.map_ids().is_ok_and(|ids| ids.contains(&id)))
    }

    /// Each program, with where its pin belongs.
    pub fn pins(&mut self) -> impl Iterator<Item = (PathBuf, &mut Program)> {
        self.held.iter_mut().map(|(name, program)| (self.directory.join(name), program))
    }
}

/// Any loaded program. This needs CAP_SYS_ADMIN.
pub fn find_by_id(id: u32) -> Option<programs::ProgramInfo> {
    programs::loaded_programs().flatten().find(|program| program.id() == id)
}
