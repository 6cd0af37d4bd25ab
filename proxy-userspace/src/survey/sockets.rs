//! The open sockets that the socket path has translated.
//!
//! The kernel cannot list what the hooks keep with each socket. So `/proc` gives the sockets, and
//! each client's descriptor is borrowed for an instant to look that up.

use std::{
    collections::{HashMap, HashSet},
    io::ErrorKind,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
};

use anyhow::Result;
use procfs::{
    net::{TcpState, UdpState},
    process::Process,
};
use proxy_common::Peer;

use super::workloads::Namespace;
use crate::{
    datapath::SocketTable,
    host::{descriptors, processes},
};

pub struct OpenSocket<'a> {
    pub namespace: &'a Namespace,
    pub process: u32,
    pub command: &'a str,
    pub local: SocketAddr,
    pub peer: Peer,
    pub state: &'static str,
}

struct Candidate<'a> {
    namespace: &'a Namespace,
    local: SocketAddr,
    /// `None` for UDP that is not connected.
    remote: Option<SocketAddr>,
    state: &'static str,
}

fn canonical(end: SocketAddr) -> SocketAddr {
    SocketAddr::new(end.ip().to_canonical(), end.port())
}

/// `None` for a socket that has no peer.
fn tcp_state(state: &TcpState) -> Option<&'static str> {
    Some(match state {
        TcpState::Established => "established",
        TcpState::SynSent => "syn_sent",
        TcpState::FinWait1 | TcpState::FinWait2 | TcpState::Closing => "fin_wait",
        TcpState::CloseWait => "close_wait",
        TcpState::LastAck => "last_ack",
        _ => return None,
    })
}

/// By their inodes. Those that were accepted are no clients, and are left alone.
fn candidates(namespace: &Namespace) -> Vec<(u64, Candidate<'_>)> {
    let Ok(process) = Process::new(namespace.process as i32) else { return Vec::new() };
    let tcp = Vec::from_iter([process.tcp(), process.tcp6()].into_iter().flatten().flatten());
    let listeners = tcp.iter().filter(|it| it.state == TcpState::Listen);
    let listened = HashSet::<_>::from_iter(listeners.map(|it| canonical(it.local_address)));
    let is_accepted = |local: SocketAddr| {
        let addresses = [local.ip(), Ipv4Addr::UNSPECIFIED.into(), Ipv6Addr::UNSPECIFIED.into()];
        addresses.iter().any(|&address| listened.contains(&(address, local.port()).into()))
    };
    let tcp = tcp.iter().filter(|it| !is_accepted(canonical(it.local_address))).filter_map(|it| {
        let (local, remote) = (canonical(it.local_address), Some(canonical(it.remote_address)));
        Some((it.inode, Candidate { namespace, local, remote, state: tcp_state(&it.state)? }))
    });
    let udp = [process.udp(), process.udp6()].into_iter().flatten().flatten().map(|it| {
        let remote = (it.state == UdpState::Established).then(|| canonical(it.remote_address));
        let state = if remote.is_some() { "connected" } else { "unconnected" };
        (it.inode, Candidate { namespace, local: canonical(it.local_address), remote, state })
    });
    tcp.chain(udp).collect()
}

/// Passes on each translated socket of these namespaces. Returns how many could not be looked at.
pub fn list(
    namespaces: &[Namespace],
    table: &SocketTable,
    mut visit: impl FnMut(OpenSocket<'_>) -> Result<()>,
) -> Result<usize> {
    let mut wanted = HashMap::<_, _>::from_iter(namespaces.iter().flat_map(candidates));
    let mut refused = 0;
    // A socket may be held from outside its namespace, as an ambient mesh's proxy does.
    for pid in processes::oldest_first()? {
        let Ok(process) = Process::new(pid as i32) else { continue };
        let mut held = Vec::from_iter(descriptors::sockets_of(&process));
        held.retain(|(inode, _)| wanted.contains_key(inode));
        held.sort_unstable();
        let command = held.first().and_then(|_| processes::command(pid)).unwrap_or_default();
        for (inode, fd) in held {
            let socket = match descriptors::borrow(process.pid, fd, inode) {
                Ok(socket) => Some(socket),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => None,
                // It has been closed, at least by this process.
                Err(_) => continue,
            };
            refused += usize::from(socket.is_none());
            let Some((it, socket)) = wanted.remove(&inode).zip(socket) else { continue };
            let peers = match it.remote {
                // A UDP socket's record outlasts a disconnect.
                Some(remote) => Vec::from_iter(
                    table.peer(&socket).filter(|it| it.backend.socket_addr() == remote),
                ),
                None => table.routes(&socket),
            };
            // Whoever reads the output may take long, and must not keep the socket open.
            drop(socket);
            for peer in peers {
                let Candidate { namespace, local, state, .. } = it;
                visit(OpenSocket {
                    namespace,
                    process: pid,
                    command: &command,
                    local,
                    peer,
                    state,
                })?;
            }
        }
    }
    Ok(refused)
}
