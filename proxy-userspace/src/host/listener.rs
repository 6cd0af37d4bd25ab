//! Listening sockets, and an error that says who is in the way.

use std::{
    io,
    net::{Ipv6Addr, SocketAddr, TcpListener},
};

use procfs::{net::TcpState, process::Process};
use socket2::{Domain, Socket, Type};

use super::{descriptors, processes};

const BACKLOG: i32 = 1024;

#[derive(Debug, thiserror::Error)]
#[error("cannot listen on {address}: {cause}{}; free the port or change {flag}", .holder.as_ref().map(|it| format!(", held by {it}")).unwrap_or_default())]
pub struct CannotListen {
    address: SocketAddr,
    flag: &'static str,
    cause: io::Error,
    holder: Option<String>,
}

impl CannotListen {
    /// `None` if the holder cannot be seen.
    pub fn is_held_by(&self, program: &str) -> Option<bool> {
        self.holder.as_ref().map(|holder| holder.starts_with(program))
    }
}

/// Listens on `address`, which the user set with `flag`.
pub fn listen(address: SocketAddr, flag: &'static str) -> Result<TcpListener, CannotListen> {
    bind_like_go(address).map_err(|cause| {
        let holder = (cause.kind() == io::ErrorKind::AddrInUse).then(|| holder(address)).flatten();
        CannotListen { address, flag, cause, holder }
    })
}

/// A wildcard of either family means both, as it does for kube-proxy.
pub fn bind_like_go(address: SocketAddr) -> io::Result<TcpListener> {
    if address.ip().is_unspecified() {
        match bind(SocketAddr::new(Ipv6Addr::UNSPECIFIED.into(), address.port()), false) {
            Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
            bound => return bound,
        }
    }
    bind(address, false)
}

/// A wildcard means its own family alone.
pub fn bind_one_family(address: SocketAddr) -> io::Result<TcpListener> {
    bind(address, true)
}

fn bind(address: SocketAddr, only_v6: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
    if address.is_ipv6() {
        socket.set_only_v6(only_v6)?;
    }
    socket.set_reuse_address(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    Ok(socket.into())
}

/// The process whose listener is in the way of `address`, if it is in our PID namespace.
fn holder(address: SocketAddr) -> Option<String> {
    let sockets = [procfs::net::tcp(), procfs::net::tcp6()].into_iter().flatten().flatten();
    let inodes: Vec<_> = sockets
        .filter(|socket| socket.state == TcpState::Listen && overlap(socket.local_address, address))
        .map(|socket| socket.inode)
        .collect();
    let holds = |process: Process| {
        descriptors::sockets_of(&process).keys().any(|inode| inodes.contains(inode))
    };
    let mut processes = processes::oldest_first().ok()?.into_iter();
    let pid = processes.find(|&pid| Process::new(pid as i32).is_ok_and(holds))?;
    Some(format!("{} (pid {pid})", processes::command(pid)?))
}

fn overlap(one: SocketAddr, other: SocketAddr) -> bool {
    let [first, second] = [one, other].map(|it| it.ip().to_canonical());
    one.port() == other.port()
        && (first == second || first.is_unspecified() || second.is_unspecified())
}
