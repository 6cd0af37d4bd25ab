//! Which pod a process belongs to, by its namespace and its cgroup.

use std::{
    fs,
    os::unix::fs::MetadataExt as _,
    path::{Component, Path, PathBuf},
    sync::Arc,
};

use crate::host::cgroup::{self, CgroupRoot};

/// A network namespace's inode. The kernel reuses it as soon as the namespace has gone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Netns(pub u32);

impl Netns {
    /// `None` once the process has ended.
    pub fn of(process: u32) -> Option<Self> {
        Some(Self(fs::metadata(format!("/proc/{process}/ns/net")).ok()?.ino() as u32))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Identity {
    pub uid: Option<Arc<str>>,
    /// The id of a cgroup that holds this pod and nothing else. A host with cgroup v1 may have none.
    pub cgroup: Option<u64>,
}

pub struct Cgroups {
    /// Where the hooks are.
    root: PathBuf,
    namespace_root: PathBuf,
}

impl Cgroups {
    pub fn new(root: &CgroupRoot) -> Option<Self> {
        Some(Self { root: root.path().to_owned(), namespace_root: root.namespace_root()? })
    }

    /// `None` for a process that our hooks do not cover, such as one of another node in kind.
    pub fn identify(&self, process: u32, netns: Netns) -> Option<Identity> {
        let (own, listed) = self.read(process)?;
        let below_root = own.strip_prefix(&self.root).ok()?;
        // The outermost, since a pod may run a kubelet of its own.
        let pods =
            below_root.ancestors().filter_map(|it| Some((it, uid_in(it.file_name()?.to_str()?)?)));
        if let Some((cgroup, uid)) = pods.last() {
            return Some(Identity { uid: Some(uid), cgroup: id(&self.root.join(cgroup)) });
        }
        let in_v1 = listed.lines().filter(|it| !it.starts_with("0::")).flat_map(|it| it.split('/'));
        let uid = in_v1.filter_map(uid_in).next();
        let is_alone =
            || cgroup::members(&own).into_iter().filter_map(Netns::of).all(|other| other == netns);
        let is_own = uid.is_none() && own != self.root && is_alone();
        Some(Identity { uid, cgroup: id(&own).filter(|_| is_own) })
    }

    /// The id of the process's own cgroup, if our hooks cover that.
    pub fn leaf(&self, process: u32) -> Option<u64> {
        self.read(process).and_then(|(own, _)| id(&own).filter(|_| own.starts_with(&self.root)))
    }

    /// Its cgroup of version 2, and the list of all.
    fn read(&self, process: u32) -> Option<(PathBuf, String)> {
        let listed = fs::read(format!("/proc/{process}/cgroup")).ok()?;
        let listed = String::from_utf8_lossy(&listed).into_owned();
        let own = listed.lines().find_map(|it| it.strip_prefix("0::"))?;
        Some((resolve(&self.namespace_root, own), listed))
    }
}

fn id(cgroup: &Path) -> Option<u64> {
    Some(fs::metadata(cgroup).ok()?.ino())
}

/// `path` may lead upwards from the root of our cgroup namespace.
fn resolve(namespace_root: &Path, path: &str) -> PathBuf {
    let mut resolved = namespace_root.to_owned();
    for part in Path::new(path).components() {
        match part {
            Component::ParentDir => drop(resolved.pop()),
            Component::Normal(name) => resolved.push(name),
            _ => {}
        }
    }
    resolved
}

/// The kubelet calls a pod's cgroup `podUID`, or `kubepods-QOS-podUID.slice` with underscores.
fn uid_in(name: &str) -> Option<Arc<str>> {
    let (_, uid) = name.split(".slice").next()?.rsplit_once("pod")?;
    let is_uid = matches!(uid.len(), 32 | 36)
        && uid.bytes().all(|byte| byte.is_ascii_hexdigit() || b"-_".contains(&byte));
    is_uid.then(|| uid.replace('_', "-").into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_is_found_under_both_cgroup_drivers() {
        let uid = "0f7a6c1e-52b1-4c3d-9e8f-0123456789ab";
        let systemd = format!("kubepods-burstable-pod{}.slice", uid.replace('-', "_"));
        for name in [format!("pod{uid}"), format!("{systemd}:cri-containerd:12ab"), systemd] {
            assert_eq!(uid_in(&name).as_deref(), Some(uid), "{name}");
        }
        let of_static_pod = uid.replace('-', "");
        assert_eq!(uid_in(&format!("pod{of_static_pod}")).as_deref(), Some(&*of_static_pod));
        assert_eq!(
            ["kubepods.slice", "kubepods", "podman-12ab.scope"].map(uid_in),
            [None, None, None]
        );
    }
}
