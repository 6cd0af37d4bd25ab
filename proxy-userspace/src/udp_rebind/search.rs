//! Other processes' connected UDP sockets.

use std::{collections::HashSet, fs, net::SocketAddr, path::PathBuf};

use procfs::{net::UdpState, process::Process};
use proxy_common::ConnectedUdp;
use socket2::Socket;

use crate::host::descriptors::{borrow, sockets_of};

/// The peer of each connected socket in the process's network namespace, by inode.
pub fn connected_beside(process: &Process) -> impl Iterator<Item = (u64, SocketAddr)> + use<> {
    let sockets = [process.udp(), process.udp6()].into_iter().flatten().flatten();
    sockets.filter(|it| it.state == UdpState::Established).map(|socket| {
        (
            socket.inode,
            SocketAddr::new(
                socket.remote_address.ip().to_canonical(),
                socket.remote_address.port(),
            ),
        )
    })
}

/// What to look for.
#[derive(Default)]
pub struct Search {
    /// Sockets in any namespace that are connected to one of these.
    pub peers: HashSet<SocketAddr>,
    /// Sockets that are already known.
    pub inodes: HashSet<u64>,
    /// The processes to try first.
    pub likely: HashSet<i32>,
}

impl Search {
    pub fn for_records<'a>(records: impl Iterator<Item = &'a ConnectedUdp>) -> Self {
        let (peers, likely) =
            records.map(|it| (it.peer.backend.socket_addr(), it.process as i32)).unzip();
        Self { peers, likely, inodes: HashSet::new() }
    }

    /// Lends each socket to `visit`, with its inode, until that says there are no more to find.
    pub fn run(mut self, progress: impl Fn(), mut visit: impl FnMut(u64, Socket) -> bool) {
        let everyone = || procfs::process::all_processes().into_iter().flatten().flatten();
        let likely = self.likely.iter().filter_map(|&pid| Process::new(pid).ok());
        let mut namespaces = HashSet::<PathBuf>::new();
        // A socket may be held from outside its namespace, as an ambient mesh's proxy does, and so
        // by a process that the first pass has left behind.
        for process in likely.chain(everyone()).chain(everyone()) {
            progress();
            if !self.peers.is_empty()
                && fs::read_link(format!("/proc/{}/ns/net", process.pid))
                    .is_ok_and(|it| namespaces.insert(it))
            {
                self.inodes.extend(
                    connected_beside(&process)
                        .filter(|(_, peer)| self.peers.contains(peer))
                        .map(|(inode, _)| inode),
                );
            }
            if self.inodes.is_empty() {
                continue;
            }
            for (inode, fd) in sockets_of(&process) {
                if self.inodes.contains(&inode)
                    && let Ok(socket) = borrow(process.pid, fd, inode)
                {
                    self.inodes.remove(&inode);
                    if visit(inode, socket) {
                        return;
                    }
                }
            }
        }
    }
}
