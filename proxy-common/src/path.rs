//! Which path a pod's connections take, under `--socket-lb=auto`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[repr(u8)]
pub enum Path {
    Socket = 1,
    Packet = 2,
}

impl Path {
    pub const ALL: [Self; 2] = [Self::Socket, Self::Packet];

    /// In the maps, 0 stands for no choice.
    #[inline(always)]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&path| path as u8 == code)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Socket => "socket",
            Self::Packet => "packet",
        }
    }
}

/// How the hooks know a pod. The key of `pods`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct PodKey {
    /// Its network namespace's cookie, which only a hook can learn for the agent, or else 0.
    pub netns_cookie: u64,
    /// Its cgroup's id, by which even its first connection is known, or else 0.
    pub cgroup: u64,
}

impl PodKey {
    /// Each pod has up to two keys.
    pub const CAPACITY: usize = 4096;
    /// How deep a pod's cgroup may lie. Enough for a cluster that itself runs in a pod.
    pub const CGROUP_LEVELS: i32 = 12;

    #[inline(always)]
    pub fn of_namespace(netns_cookie: u64) -> Self {
        Self { netns_cookie, cgroup: 0 }
    }

    #[inline(always)]
    pub fn of_cgroup(cgroup: u64) -> Self {
        Self { netns_cookie: 0, cgroup }
    }
}

/// What the agent has decided for a pod. All zeros for one that it does not know.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C, align(8))]
pub struct PodRecord {
    /// A [`Path`], or 0 while the agent is finding out.
    pub path: u8,
    /// 1 if no Service's annotation overrides it.
    pub is_binding: u8,
    /// Why. This and the rest are for the next agent, and no program reads them.
    pub cause: u8,
    /// 1 once it has been heard to change its nftables or routing rules.
    pub has_rules: u8,
    pub netns_inode: u32,
}

impl PodRecord {
    /// The path to a Service that asks for `wanted`. `None` leaves it to the node's default.
    #[inline(always)]
    pub fn path_to(&self, wanted: Option<Path>) -> Option<Path> {
        let own = Path::from_code(self.path);
        if self.is_binding != 0 { own } else { wanted.or(own) }
    }
}

/// A hook has met a network namespace that is not in `pods`.
#[derive(Clone, Copy, Debug, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Sighting {
    pub netns_cookie: u64,
    /// The caller's cgroup or an ancestor of it, if that is in `pods`, and otherwise 0.
    pub cgroup: u64,
    /// The caller, in the machine's PID namespace.
    pub process: u64,
}

/// What a Service's annotations ask for. The key of `service_options` is [`crate::Set::service`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct ServiceOptions {
    /// A [`Path`] for the pods that dial it, or 0.
    pub path: u8,
    /// An [`OutlierDetection`](crate::OutlierDetection).
    pub outlier_detection: u8,
    /// A [`Balance`](crate::Balance), or 0.
    pub balance: u8,
    /// 1 if its packets must cross the node's stack, whatever the node's mode.
    pub by_stack: u8,
    pub _pad: [u8; 4],
}
