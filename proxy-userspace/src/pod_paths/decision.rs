//! The path that a pod gets, and why. Pure.

use std::fmt;

use proxy_common::{Path, PodRecord};
use serde::{Deserialize, Serialize};

use crate::cluster::pods::Pod;

/// The numbers are kept in the kernel, for the next agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Cause {
    Plain = 1,
    NoInterface = 2,
    AsksForSocket = 3,
    AsksForPacket = 4,
    Masquerade = 5,
    Mesh = 6,
    Interface = 7,
    Routes = 8,
    Rules = 9,
    Unseen = 10,
}

impl Cause {
    const ALL: [Self; 10] = [
        Self::Plain,
        Self::NoInterface,
        Self::AsksForSocket,
        Self::AsksForPacket,
        Self::Masquerade,
        Self::Mesh,
        Self::Interface,
        Self::Routes,
        Self::Rules,
        Self::Unseen,
    ];

    pub fn path(self) -> Path {
        match self {
            Self::Plain | Self::NoInterface | Self::AsksForSocket => Path::Socket,
            _ => Path::Packet,
        }
    }

    /// Whether it holds against a Service's annotation. Of two annotations, `packet` wins.
    fn is_binding(self) -> bool {
        matches!(self, Self::NoInterface | Self::AsksForPacket | Self::Masquerade)
    }

    fn is_from_metadata(self) -> bool {
        matches!(self, Self::AsksForSocket | Self::AsksForPacket | Self::Mesh)
    }

    fn as_str(self) -> &'static str {
        match self {
            Self::Plain => "it has no routing or interception of its own",
            Self::NoInterface => "no packet hook covers it",
            Self::AsksForSocket | Self::AsksForPacket => "its socklb/path annotation says so",
            Self::Masquerade => "it must be masqueraded",
            Self::Mesh => "it is in a mesh",
            Self::Interface => "it has more than one interface",
            Self::Routes => "it has routes of its own",
            Self::Rules => "it has netfilter or routing rules of its own",
            Self::Unseen => {
                "the cluster has or had a mesh, and neither its annotations nor its nftables can be seen"
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Decision {
    pub cause: Cause,
    /// What was seen. It may hold the pod's own text.
    detail: Option<String>,
}

impl From<Cause> for Decision {
    fn from(cause: Cause) -> Self {
        Self { cause, detail: None }
    }
}

impl Decision {
    pub fn new(cause: Cause, detail: impl Into<String>) -> Self {
        Self { cause, detail: Some(detail.into()) }
    }

    /// What an earlier agent had decided.
    pub fn inherited(record: &PodRecord) -> Option<Self> {
        Cause::ALL.into_iter().find(|&cause| cause as u8 == record.cause).map(Self::from)
    }

    pub fn record(&self) -> PodRecord {
        PodRecord {
            path: self.cause.path() as u8,
            is_binding: self.cause.is_binding().into(),
            cause: self.cause as u8,
            ..PodRecord::default()
        }
    }
}

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.cause.as_str())?;
        self.detail.iter().try_for_each(|detail| write!(f, " ({detail})"))
    }
}

/// Whether a packet hook sees what the pod sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Hooked,
    /// Hooked, and to be masqueraded, which only the packet path does.
    Masqueraded,
    Unhooked,
    /// It has no network yet, or the node's side of its interface is not listed yet.
    Unknown,
}

#[derive(Clone, Copy)]
pub enum Metadata<'a> {
    Known(&'a Pod),
    /// The API server should have it, and has not sent it.
    Awaited,
    Unavailable,
}

#[derive(Clone, Copy)]
pub struct Facts<'a> {
    pub coverage: Coverage,
    pub metadata: Metadata<'a>,
    /// What its network shows of routing or interception.
    pub evidence: Option<&'a Decision>,
    /// The node's, which is the packet path where there is a mesh. `None` until that is known.
    pub default_path: Option<Path>,
    /// It may be about to get a sidecar's rules.
    pub may_be_starting: bool,
    /// It may have had them from before the agent could hear of that.
    pub may_hide_rules: bool,
}

/// `None` leaves the pod to the node's default. What cannot be known now stays as it was `earlier`.
pub fn decide(facts: Facts<'_>, earlier: Option<&Decision>) -> Option<Decision> {
    let keep = |is_kept: fn(Cause) -> bool| earlier.filter(|it| is_kept(it.cause)).cloned();
    match facts.coverage {
        Coverage::Unhooked => return Some(Cause::NoInterface.into()),
        Coverage::Unknown => return earlier.cloned(),
        Coverage::Hooked | Coverage::Masqueraded => {}
    }
    let told = match facts.metadata {
        Metadata::Known(pod) => told_by(pod),
        Metadata::Awaited | Metadata::Unavailable => keep(Cause::is_from_metadata),
    };
    let (asked, meshed) = match told {
        Some(told) if told.cause == Cause::Mesh => (None, Some(told)),
        told => (told, None),
    };
    let masqueraded = (facts.coverage == Coverage::Masqueraded).then(|| Cause::Masquerade.into());
    // Both are kept through later doubts, so neither is found on a guess at the default.
    let was = keep(|cause| matches!(cause, Cause::Plain | Cause::Unseen));
    let plain = match (facts.default_path, facts.metadata) {
        (None, _) | (_, Metadata::Awaited) => was,
        (Some(default), Metadata::Unavailable) if facts.may_hide_rules => {
            was.or(Some(if default == Path::Packet { Cause::Unseen } else { Cause::Plain }.into()))
        }
        (Some(Path::Packet), _) if facts.may_be_starting => keep(|cause| cause == Cause::Plain),
        _ => Some(Cause::Plain.into()),
    };
    asked.or(masqueraded).or(meshed).or(facts.evidence.cloned()).or(plain)
}

fn told_by(pod: &Pod) -> Option<Decision> {
    match pod.path.value() {
        Some(Path::Socket) => Some(Cause::AsksForSocket.into()),
        Some(Path::Packet) => Some(Cause::AsksForPacket.into()),
        None => pod.mesh.map(|mesh| Decision::new(Cause::Mesh, mesh)),
    }
}

/// One pod, for the commands.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PodReport {
    /// `namespace/name`, or else its UID or one of its processes.
    pub name: String,
    /// `socket` or `packet`. `None` while the node's default applies.
    pub path: Option<String>,
    pub reason: String,
    /// No Service's annotation changes its path.
    pub binding: bool,
    /// It is on the socket path for want of any reason against it.
    pub plain: bool,
}

impl PodReport {
    pub(super) fn new(name: String, decision: Option<&Decision>) -> Self {
        let cause = decision.map(|decision| decision.cause);
        Self {
            name,
            path: cause.map(|cause| cause.path().as_str().into()),
            reason: decision.map_or("the agent is still finding out".into(), ToString::to_string),
            binding: cause.is_some_and(Cause::is_binding),
            plain: cause == Some(Cause::Plain),
        }
    }

    pub fn path(&self) -> Option<Path> {
        Path::ALL.into_iter().find(|path| self.path.as_deref() == Some(path.as_str()))
    }
}

#[cfg(test)]
mod tests {
    use super::{Cause::*, Coverage::*, *};
    use crate::cluster::facts::Annotation;

    type Case = (&'static str, Coverage, &'static str, Option<Cause>, Option<Cause>);

    /// A name, the coverage, words for the other facts, the earlier cause and the right one.
    #[rustfmt::skip]
    const CASES: &[Case] = &[
        ("a plain pod keeps its sockets", Hooked, "", None, Some(Plain)),
        ("also with no metadata to go by", Hooked, "unavailable", None, Some(Plain)),
        ("unless a sidecar's rules could be hidden", Hooked, "unavailable hidden", None, Some(Unseen)),
        ("which a Pod rules out", Hooked, "hidden", Some(Unseen), Some(Plain)),
        ("a sidecar outlives its control plane", Hooked, "meshless unavailable hidden", Some(Unseen), Some(Unseen)),
        ("and a restart", Hooked, "unlisted awaited hidden", Some(Unseen), Some(Unseen)),
        ("a lost permission undoes nothing", Hooked, "unavailable", Some(Mesh), Some(Mesh)),
        ("evidence moves it", Hooked, "routes", Some(Plain), Some(Routes)),
        ("and moves it back", Hooked, "", Some(Routes), Some(Plain)),
        ("so does a mesh's annotation", Hooked, "mesh", None, Some(Mesh)),
        ("ours overrides both", Hooked, "mesh routes socket", None, Some(AsksForSocket)),
        ("and masquerade", Masqueraded, "socket", None, Some(AsksForSocket)),
        ("which is binding in a mesh too", Masqueraded, "mesh", None, Some(Masquerade)),
        ("nothing moves a pod with no hook", Unhooked, "mesh routes packet", None, Some(NoInterface)),
        ("a new interface is waited for", Unknown, "mesh", None, None),
        ("so is a Pod", Hooked, "awaited", None, None),
        ("but evidence need not wait", Hooked, "awaited routes", None, Some(Routes)),
        ("an annotation outlasts an outage", Hooked, "awaited routes", Some(AsksForSocket), Some(AsksForSocket)),
        ("and so does plainness", Hooked, "awaited", Some(Plain), Some(Plain)),
        ("a sidecar's rules are waited for", Hooked, "starting", None, None),
        ("where there is a mesh", Hooked, "meshless unavailable starting hidden", None, Some(Plain)),
        ("which only the Services tell", Hooked, "unlisted unavailable hidden", None, None),
        ("though evidence counts before them", Hooked, "unlisted routes", None, Some(Routes)),
    ];

    #[test]
    fn each_pod_gets_the_path_that_it_needs() {
        for &(name, coverage, words, earlier, expected) in CASES {
            let has = |word: &str| words.split(' ').any(|it| it == word);
            let pod = Pod {
                path: Annotation::parse(["socket", "packet"].into_iter().find(|it| has(it))),
                mesh: has("mesh").then_some("Istio"),
                ..Pod::default()
            };
            let metadata = match (has("awaited"), has("unavailable")) {
                (true, _) => Metadata::Awaited,
                (_, true) => Metadata::Unavailable,
                _ => Metadata::Known(&pod),
            };
            let evidence = has("routes").then(|| Routes.into());
            let facts = Facts {
                coverage,
                metadata,
                evidence: evidence.as_ref(),
                default_path: (!has("unlisted")).then_some(if has("meshless") {
                    Path::Socket
                } else {
                    Path::Packet
                }),
                may_be_starting: has("starting"),
                may_hide_rules: has("hidden"),
            };
            let decided = decide(facts, earlier.map(Decision::from).as_ref());
            assert_eq!(decided.map(|it| it.cause), expected, "{name}");
        }
    }
}
