//! One probe from this node: half a TCP handshake, or a datagram.

use std::{
    io::{self, Read as _},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd as _, BorrowedFd},
    time::Duration,
};

use nix::poll::PollFlags;
use proxy_common::{BackendKey, Protocol};
use socket2::{Domain, Socket, Type};

use super::routes;

/// A bare header with the opcode STATUS. A server refuses that itself, where it might forward any query.
pub const DNS_QUERY: &[u8] = b"sl\x10\0\0\0\0\0\0\0\0\0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeFailure {
    Silent,
    Refused,
    /// By an ICMP error.
    Unreachable,
    /// This node could not even send it.
    NoRoute,
}

impl ProbeFailure {
    /// Gives back an error that is this node's own, and says nothing of the backend.
    pub fn of_start(error: io::Error) -> io::Result<Self> {
        match error.raw_os_error() {
            _ if routes::is_lack_of_route(&error) => Ok(Self::NoRoute),
            Some(libc::ECONNREFUSED) => Ok(Self::Refused),
            Some(libc::EPERM) => Ok(Self::Unreachable),
            _ => Err(error),
        }
    }
}

pub struct Probe {
    pub key: BackendKey,
    /// Its source port.
    pub port: u16,
    socket: Socket,
}

impl Probe {
    pub fn open(key: &BackendKey) -> io::Result<Self> {
        let (to, is_tcp) = (key.socket_addr(), key.protocol() == Protocol::Tcp);
        let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(to), kind.nonblocking(), None)?;
        if is_tcp {
            // The last ACK is held back and a reset sent instead, so the server's `accept` sees nothing.
            socket.set_tcp_quickack(false)?;
            socket.set_linger(Some(Duration::ZERO))?;
        }
        let any: IpAddr =
            if to.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        socket.bind(&SocketAddr::new(any, 0).into())?;
        let port = socket.local_addr()?.as_socket().map_or(0, |local| local.port());
        Ok(Self { key: *key, port, socket })
    }

    /// `datagram` is what UDP sends.
    pub fn start(&self, datagram: &[u8]) -> io::Result<()> {
        match self.socket.connect(&self.key.socket_addr().into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            Ok(()) if self.key.protocol() == Protocol::Udp => self.socket.send(datagram).map(drop),
            other => other,
        }
    }

    /// Its socket, and what makes that ready.
    pub fn awaited(&self) -> (BorrowedFd<'_>, PollFlags) {
        let is_tcp = self.key.protocol() == Protocol::Tcp;
        (self.socket.as_fd(), if is_tcp { PollFlags::POLLOUT } else { PollFlags::POLLIN })
    }

    /// Once it is ready.
    pub fn outcome(&self) -> Result<(), ProbeFailure> {
        let error = match self.key.protocol() {
            Protocol::Tcp | Protocol::Sctp => self.socket.take_error().unwrap_or_else(Some),
            Protocol::Udp => (&self.socket).read(&mut [0]).err(),
        };
        match error.map(|error| error.kind()) {
            None | Some(io::ErrorKind::ConnectionReset) => Ok(()),
            Some(io::ErrorKind::ConnectionRefused) => Err(ProbeFailure::Refused),
            Some(_) => Err(ProbeFailure::Unreachable),
        }
    }
}
