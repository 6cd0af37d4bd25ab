//! Probes from this node: half a TCP handshake, or a DNS query.

use std::{
    io::{self, Read as _},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::{AsFd as _, BorrowedFd},
    time::Duration,
};

use foldhash::HashMap;
use nix::poll::PollFlags;
use proxy_common::{BackendKey, Protocol};
use socket2::{Domain, Socket, Type};

use super::sensors::{ProbeFailure, Probed};
use crate::datapath::StatsTable;

/// It ends before its SYN would be sent again.
const DEADLINE: Duration = Duration::from_millis(900);
const MAX_UNDER_WAY: usize = 512;
const KEPT: Duration = Duration::from_secs(30);
/// A bare header with the opcode STATUS. A server refuses that itself, where it might forward any query.
const DNS_QUERY: &[u8] = b"sl\x10\0\0\0\0\0\0\0\0\0";

struct Probe {
    key: BackendKey,
    socket: Socket,
    port: u16,
    sent: Duration,
}

#[derive(Default)]
pub struct Prober {
    under_way: Vec<Probe>,
    results: HashMap<BackendKey, Probed>,
    pub sent: u64,
}

impl Prober {
    pub fn probed(&self, key: &BackendKey) -> Probed {
        self.results.get(key).copied().unwrap_or_default()
    }

    /// An error is this node's own, such as a lack of descriptors, and says nothing of the backend.
    pub fn send(
        &mut self,
        key: &BackendKey,
        now: Duration,
        table: &mut StatsTable,
    ) -> io::Result<()> {
        if self.under_way.len() >= MAX_UNDER_WAY {
            return Ok(());
        }
        let probe = Probe::open(key, now)?;
        table.set_probe_port(probe.port, true)?;
        match probe.start() {
            Ok(()) => self.under_way.push(probe),
            Err(error) => {
                table.set_probe_port(probe.port, false)?;
                let failure = match error.raw_os_error() {
                    // The last two are from routes of type `blackhole` and `prohibit`.
                    Some(libc::ENETUNREACH | libc::EHOSTUNREACH | libc::EINVAL | libc::EACCES) => {
                        ProbeFailure::NoRoute
                    }
                    Some(libc::ECONNREFUSED) => ProbeFailure::Refused,
                    Some(libc::EPERM) => ProbeFailure::Unreachable,
                    _ => return Err(error),
                };
                self.results.entry(*key).or_default().failed = Some((now, failure));
            }
        }
        self.results.entry(*key).or_default().sent = now;
        self.sent += 1;
        Ok(())
    }

    /// Each socket under way, and what ends its wait.
    pub fn sockets(&self) -> impl Iterator<Item = (BorrowedFd<'_>, PollFlags)> {
        self.under_way.iter().map(|probe| {
            let is_tcp = probe.key.protocol() == Protocol::Tcp;
            (probe.socket.as_fd(), if is_tcp { PollFlags::POLLOUT } else { PollFlags::POLLIN })
        })
    }

    /// `is_ready` is in the order of [`Self::sockets`].
    pub fn collect(
        &mut self,
        is_ready: &[bool],
        now: Duration,
        table: &mut StatsTable,
    ) -> io::Result<()> {
        let mut ended = Vec::new();
        for (at, probe) in std::mem::take(&mut self.under_way).into_iter().enumerate() {
            let result = self.results.entry(probe.key).or_default();
            match is_ready.get(at).is_some_and(|&it| it).then(|| probe.outcome()) {
                Some(Ok(())) => result.answered = now,
                Some(Err(failure)) => result.failed = Some((now, failure)),
                None if now > probe.sent + DEADLINE => {
                    result.failed = Some((now, ProbeFailure::Silent))
                }
                None => {
                    self.under_way.push(probe);
                    continue;
                }
            }
            ended.push(probe.port);
        }
        self.results.retain(|_, result| now < result.sent + KEPT);
        ended.into_iter().try_for_each(|port| table.set_probe_port(port, false))
    }
}

impl Probe {
    fn open(key: &BackendKey, now: Duration) -> io::Result<Self> {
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
        Ok(Self { key: *key, socket, port, sent: now })
    }

    fn start(&self) -> io::Result<()> {
        match self.socket.connect(&self.key.socket_addr().into()) {
            Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(()),
            Ok(()) if self.key.protocol() == Protocol::Udp => self.socket.send(DNS_QUERY).map(drop),
            other => other,
        }
    }

    /// Of a socket that is ready.
    fn outcome(&self) -> Result<(), ProbeFailure> {
        let error = match self.key.protocol() {
            Protocol::Tcp => self.socket.take_error().unwrap_or_else(Some),
            Protocol::Udp => (&self.socket).read(&mut [0]).err(),
        };
        match error.map(|error| error.kind()) {
            None | Some(io::ErrorKind::ConnectionReset) => Ok(()),
            Some(io::ErrorKind::ConnectionRefused) => Err(ProbeFailure::Refused),
            Some(_) => Err(ProbeFailure::Unreachable),
        }
    }
}
