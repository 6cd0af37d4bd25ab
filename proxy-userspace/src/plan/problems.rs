//! The objects that are not served in full, each reported once.

use std::collections::HashMap;

use proxy_common::Frontend;

use super::{guard::Refusal, size::Size};
use crate::cluster::facts::{Kind, Name};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Undecodable,
    TooLarge,
    UnservedProtocol,
    AddressConflict,
    AddressRefused,
    InvalidAnnotation,
}

impl Trouble {
    pub const ALL: [Self; 6] = [
        Self::Undecodable,
        Self::TooLarge,
        Self::UnservedProtocol,
        Self::AddressConflict,
        Self::AddressRefused,
        Self::InvalidAnnotation,
    ];

    /// The reason in Events and metrics.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Undecodable => "Undecodable",
            Self::TooLarge => "TooLarge",
            Self::UnservedProtocol => "UnservedProtocol",
            Self::AddressConflict => "AddressConflict",
            Self::AddressRefused => "AddressRefused",
            Self::InvalidAnnotation => "InvalidAnnotation",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Problem {
    pub trouble: Trouble,
    pub kind: Kind,
    pub name: Name,
    pub uid: Box<str>,
    pub message: String,
}

#[derive(Default)]
pub struct Problems {
    open: [HashMap<(Kind, Name), String>; Trouble::ALL.len()],
    new: Vec<Problem>,
}

impl Problems {
    /// Opens the problem if there is a `message`, and closes it otherwise.
    pub fn set(
        &mut self,
        trouble: Trouble,
        kind: Kind,
        name: &Name,
        uid: &str,
        message: Option<String>,
    ) {
        let open = &mut self.open[trouble as usize];
        match message {
            Some(message) if open.insert((kind, name.clone()), message.clone()).is_none() => {
                self.new.push(Problem {
                    trouble,
                    kind,
                    name: name.clone(),
                    uid: uid.into(),
                    message,
                });
            }
            None if !open.is_empty() => drop(open.remove(&(kind, name.clone()))),
            _ => {}
        }
    }

    pub fn names(&self, trouble: Trouble, kind: Kind) -> impl Iterator<Item = &Name> {
        self.open[trouble as usize].keys().filter(move |(k, _)| *k == kind).map(|(_, name)| name)
    }

    pub fn all(&self) -> impl Iterator<Item = (Trouble, Kind, &Name, &str)> {
        let open = Trouble::ALL.into_iter().zip(&self.open);
        open.flat_map(|(trouble, open)| {
            open.iter().map(move |((kind, name), message)| (trouble, *kind, name, &**message))
        })
    }

    pub fn message(&self, trouble: Trouble, kind: Kind, name: &Name) -> Option<&str> {
        self.open[trouble as usize].get(&(kind, name.clone())).map(String::as_str)
    }

    pub fn count(&self, trouble: Trouble) -> usize {
        self.open[trouble as usize].len()
    }

    /// Those opened since the last call that are still open.
    pub fn take_new(&mut self) -> Vec<Problem> {
        let mut new = std::mem::take(&mut self.new);
        new.retain(|it| self.open[it.trouble as usize].contains_key(&(it.kind, it.name.clone())));
        new
    }
}

pub fn undecodable(cause: &str) -> String {
    format!("ignored, because it cannot be decoded: {cause}; correct the object")
}

pub fn too_many_frontends(wanted: usize, limit: Size) -> String {
    format!(
        "keeps only the frontends that it had, because its {wanted} do not fit: one Service may have {}, and all \
         together {}; shrink it, or see --max-frontends and the agent's memory limit",
        Size::SERVICE_LIMIT.frontends,
        limit.frontends
    )
}

pub fn too_many_backends(wanted: usize, room: usize, limit: Size) -> String {
    format!(
        "is served by only some of its endpoints, because there is room for {room} of its {wanted} backends: one \
         Service may have {}, and all together {}; shrink it, or see --max-backends and the agent's memory limit",
        Size::SERVICE_LIMIT.backends,
        limit.backends
    )
}

pub fn unserved(ports: &[u16]) -> Option<String> {
    (!ports.is_empty()).then(|| {
        format!("ports {ports:?} are not served, because socklb balances only TCP, UDP and SCTP")
    })
}

pub fn conflict(frontend: &Frontend, owner: &Name) -> String {
    format!(
        "{frontend} is not served, because it belongs to Service {owner}; give one of them another address or port"
    )
}

pub fn refused((frontend, refusal): (Frontend, Refusal)) -> String {
    format!(
        "{frontend} is not served, because {}; give the Service another address",
        refusal.cause()
    )
}
