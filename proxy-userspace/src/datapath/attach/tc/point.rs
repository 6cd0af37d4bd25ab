//! One of an interface's two TC hooks, and what tcx and clsact both say of it.

use std::io;

use aya::programs::{
    self, ProgramError, SchedClassifier, TcAttachType,
    tc::{SchedClassifierLink, TcAttachOptions},
};
use proxy_common::Direction;

use crate::datapath::bpf::{
    error::{errno, tc_errno},
    program::{Hook, ProgramKind},
};

pub const LOOPBACK: u32 = 1;
/// Egress comes first, so that no flow starts whose replies would leave untranslated.
pub const DIRECTIONS: [Direction; 2] = [Direction::Egress, Direction::Ingress];

pub fn hook(direction: Direction) -> Hook {
    let (name, program) = match direction {
        Direction::Ingress => ("ingress", "socklb_ingress"),
        Direction::Egress => ("egress", "socklb_egress"),
    };
    Hook { name, program, kind: ProgramKind::Tc }
}

/// A program that only calls that of [`hook`].
pub fn stand_in(direction: Direction) -> Hook {
    let (name, program) = match direction {
        Direction::Ingress => ("ingress_stand_in", "socklb_for_in"),
        Direction::Egress => ("egress_stand_in", "socklb_for_out"),
    };
    Hook { name, program, kind: ProgramKind::Tc }
}

pub fn programs() -> impl Iterator<Item = Hook> {
    DIRECTIONS.into_iter().flat_map(|direction| [hook(direction), stand_in(direction)])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    /// The interface's.
    pub index: u32,
    pub direction: Direction,
}

impl Point {
    pub fn both(index: u32) -> [Self; 2] {
        DIRECTIONS.map(|direction| Self { index, direction })
    }

    pub fn attach_type(self) -> TcAttachType {
        match self.direction {
            Direction::Ingress => TcAttachType::Ingress,
            Direction::Egress => TcAttachType::Egress,
        }
    }

    /// aya takes interfaces by name. This asks at the last moment, since a CNI may rename one.
    pub fn interface_name(self) -> io::Result<String> {
        let name = match nix::net::if_::if_indextoname(self.index) {
            Err(nix::Error::ENXIO) => Err(nix::Error::ENODEV),
            named => named,
        };
        name?.into_string().map_err(|_| io::Error::other("its name is not UTF-8; rename it"))
    }

    /// The link is taken from the program, which would otherwise detach it when it is dropped.
    pub fn attach(
        self,
        program: &mut programs::Program,
        options: TcAttachOptions,
    ) -> io::Result<SchedClassifierLink> {
        let (program, name) = (classifier(program)?, self.interface_name()?);
        let attached = program.attach_with_options(&name, self.attach_type(), options);
        attached.and_then(|id| program.take_link(id)).map_err(attach_errno)
    }
}

pub fn classifier(program: &mut programs::Program) -> io::Result<&mut SchedClassifier> {
    program.try_into().map_err(attach_errno)
}

pub fn attach_errno(error: ProgramError) -> io::Error {
    match error {
        ProgramError::TcError(error) => tc_errno(error),
        ProgramError::NetlinkError(error) => tc_errno(error.into()),
        other => errno(other),
    }
}

/// How a hook was found, and left.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    First,
    /// It was missing or ran another program.
    Restored,
    /// Another program ran before it, and no longer does.
    Advanced,
    /// Another program runs before it, and has been left there.
    Overtaken,
    /// It cannot pass a filter that is no BPF program, and most likely takes only some packets.
    Preceded,
}

/// Whether the interface has been deleted.
pub fn is_gone(error: &io::Error) -> bool {
    error.raw_os_error() == Some(libc::ENODEV)
}
