//! Servers that say who they are, and clients that ask.
//!
//! Every pod and node serves [`PORT`] and [`OTHER_PORT`], in both families. Over TCP it sends one
//! line and then echoes. Over UDP it answers each datagram with that line and then the datagram.

use std::{
    collections::BTreeMap,
    io::{self, Read as _, Write as _},
    net::{Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket},
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use socket2::{Domain, SockRef, Socket, Type};

use crate::{Family, Host, Place, network::Network};

pub const PORT: u16 = 8080;
pub const OTHER_PORT: u16 = 9090;
/// How long to wait for an answer that should come, in an emulated guest too.
pub const PATIENCE: Duration = Duration::from_secs(3);

/// Who answered, and whom they saw.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Answer {
    pub place: Place,
    pub port: u16,
    pub client: SocketAddr,
}

impl Answer {
    fn line(place: Place, port: u16, client: SocketAddr) -> String {
        format!("{place} {port} {}\n", SocketAddr::new(client.ip().to_canonical(), client.port()))
    }

    fn parse(bytes: &[u8]) -> io::Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let mut words = text.split_whitespace();
        let mut parse = || {
            let name = words.next()?;
            let place = Place::ALL.into_iter().find(|place| place.name() == name)?;
            Some(Self {
                place,
                port: words.next()?.parse().ok()?,
                client: words.next()?.parse().ok()?,
            })
        };
        parse().ok_or_else(|| io::Error::other(format!("not an answer: {text:?}")))
    }
}

#[derive(Default)]
pub(crate) struct Servers {
    stopping: Arc<AtomicBool>,
    running: Vec<(Socket, JoinHandle<()>)>,
    connections: Arc<Mutex<Vec<Weak<TcpStream>>>>,
}

impl Servers {
    pub fn start(network: &Network) -> Result<Self> {
        let mut servers = Self::default();
        for place in Place::PODS.into_iter().chain(Place::NODES) {
            for port in [PORT, OTHER_PORT] {
                let listener = network[place].socket(Domain::IPV6, Type::STREAM)?;
                listener.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
                listener.listen(1024)?;
                let connections = servers.connections.clone();
                servers.repeat(listener, move |listener| {
                    let stream = answer_tcp(listener, place, port)?;
                    let mut open = connections.lock().unwrap_or_else(PoisonError::into_inner);
                    open.retain(|it| it.strong_count() > 0);
                    open.push(stream);
                    Ok(())
                })?;
                // Bound to an address, so that a node answers from the one that was dialled.
                for address in
                    Family::BOTH.map(|family| SocketAddr::new(place.address(family), port))
                {
                    let socket =
                        network[place].socket(Domain::for_address(address), Type::DGRAM)?;
                    crate::patiently("an address", || socket.bind(&address.into()))?;
                    let (server, mut buffer) =
                        (UdpSocket::from(socket.try_clone()?), vec![0; 1 << 16]);
                    servers.repeat(socket, move |socket| {
                        // After a shutdown there is no sender, on which `recv_from` can panic.
                        socket.peek_sender()?.as_socket().ok_or(io::ErrorKind::NotConnected)?;
                        let (length, client) = server.recv_from(&mut buffer)?;
                        server
                            .send_to(
                                &[Answer::line(place, port, client).as_bytes(), &buffer[..length]]
                                    .concat(),
                                client,
                            )
                            .map(drop)
                    })?;
                }
            }
        }
        Ok(servers)
    }

    fn repeat(
        &mut self,
        socket: Socket,
        mut serve: impl FnMut(&Socket) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let (theirs, stopping) = (socket.try_clone()?, self.stopping.clone());
        let thread = thread::spawn(move || {
            while !stopping.load(Ordering::SeqCst) {
                // A client that has gone is no reason to stop.
                let _ = serve(&theirs);
            }
        });
        self.running.push((socket, thread));
        Ok(())
    }
}

impl Drop for Servers {
    fn drop(&mut self) {
        self.stopping.store(true, Ordering::SeqCst);
        for (socket, thread) in self.running.drain(..) {
            // Wakes the thread, even where it reports that the socket is not connected.
            let _ = socket.shutdown(Shutdown::Both);
            let _ = thread.join();
        }
        // The thread of one whose client has vanished would keep the lab's namespaces alive.
        let open = self.connections.lock().unwrap_or_else(PoisonError::into_inner);
        for stream in open.iter().filter_map(Weak::upgrade) {
            let _ = SockRef::from(&*stream).set_linger(Some(Duration::ZERO));
            let _ = stream.shutdown(Shutdown::Read);
        }
    }
}

fn answer_tcp(listener: &Socket, place: Place, port: u16) -> io::Result<Weak<TcpStream>> {
    let stream = Arc::new(TcpStream::from(listener.accept()?.0));
    (&*stream).write_all(Answer::line(place, port, stream.peer_addr()?).as_bytes())?;
    stream.set_read_timeout(Some(Duration::from_secs(600)))?;
    let served = Arc::downgrade(&stream);
    thread::spawn(move || io::copy(&mut &*stream, &mut &*stream));
    Ok(served)
}

pub fn connect_tcp(from: &Host, to: SocketAddr, patience: Duration) -> io::Result<TcpStream> {
    let socket = from.socket(Domain::for_address(to), Type::STREAM)?;
    socket.connect_timeout(&to.into(), patience)?;
    socket.set_read_timeout(Some(patience))?;
    Ok(socket.into())
}

/// Serves `port` in both families, with nobody to accept but the caller.
pub fn listen(host: &Host, port: u16) -> io::Result<TcpListener> {
    let listener = host.socket(Domain::IPV6, Type::STREAM)?;
    listener.set_reuse_address(true)?;
    listener.bind(&SocketAddr::from((Ipv6Addr::UNSPECIFIED, port)).into())?;
    listener.listen(1024)?;
    listener.set_read_timeout(Some(PATIENCE))?;
    Ok(listener.into())
}

/// A connection from a chosen address or port, which others may share.
pub fn connect_from(
    host: &Host,
    from: SocketAddr,
    to: SocketAddr,
    kind: Type,
) -> io::Result<Socket> {
    let socket = host.socket(Domain::for_address(to), kind)?;
    socket.set_reuse_address(true)?;
    socket.bind(&from.into())?;
    // A socket that was just closed lives on in any child that another test has forked, until it execs.
    let began = Instant::now();
    while let Err(error) = socket.connect_timeout(&to.into(), PATIENCE) {
        if error.kind() != io::ErrorKind::AddrNotAvailable || began.elapsed() > PATIENCE {
            return Err(error);
        }
        thread::yield_now();
    }
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

/// Reads the server's first line, and nothing past it.
pub fn greeting(mut stream: &TcpStream) -> io::Result<Answer> {
    let mut line = [0; 128];
    let length = stream.read(&mut line)?;
    Answer::parse(&line[..length])
}

/// `socket` or `packet`: only the packet path gives a connection another port. It reads the greeting.
pub fn path(stream: &TcpStream) -> io::Result<&'static str> {
    Ok(if greeting(stream)?.client == stream.local_addr()? { "socket" } else { "packet" })
}

/// Proves that a connection whose greeting was read still works.
pub fn echo(mut stream: &TcpStream) -> io::Result<()> {
    stream.write_all(b"?")?;
    stream.read_exact(&mut [0])
}

pub fn ask_tcp(from: &Host, to: SocketAddr, patience: Duration) -> io::Result<Answer> {
    greeting(&connect_tcp(from, to, patience)?)
}

/// A socket that can send to addresses like `to`.
pub fn udp_socket(from: &Host, to: SocketAddr, patience: Duration) -> io::Result<UdpSocket> {
    let socket = from.socket(Domain::for_address(to), Type::DGRAM)?;
    socket.set_read_timeout(Some(patience))?;
    Ok(socket.into())
}

pub fn connect_udp(from: &Host, to: SocketAddr, patience: Duration) -> io::Result<UdpSocket> {
    let socket = udp_socket(from, to, patience)?;
    socket.connect(to).map(|()| socket)
}

/// An IPv4 address as an IPv6 socket names it.
pub fn mapped(address: SocketAddr) -> SocketAddr {
    match address {
        SocketAddr::V4(v4) => (v4.ip().to_ipv6_mapped(), v4.port()).into(),
        SocketAddr::V6(_) => address,
    }
}

/// The next answer, and the address that it seems to come from.
pub fn receive(socket: &UdpSocket) -> io::Result<(Answer, SocketAddr)> {
    let mut line = [0; 128];
    let (length, source) = socket.recv_from(&mut line)?;
    Ok((Answer::parse(&line[..length])?, source))
}

/// One exchange with `sendto`. Fails unless the answer seems to come from `to`.
pub fn ask_udp(socket: &UdpSocket, to: SocketAddr) -> io::Result<Answer> {
    socket.send_to(b"?", to)?;
    from_address(receive(socket)?, to)
}

/// One exchange on a socket that is connected to `to`.
pub fn ask_connected(socket: &UdpSocket, to: SocketAddr) -> io::Result<Answer> {
    socket.send(b"?")?;
    from_address(receive(socket)?, to)
}

fn from_address((answer, source): (Answer, SocketAddr), to: SocketAddr) -> io::Result<Answer> {
    if source == to {
        Ok(answer)
    } else {
        Err(io::Error::other(format!("{to} answered as {source}")))
    }
}

/// Where `count` TCP connections went. Fails if any does.
pub fn spread(from: &Host, to: SocketAddr, count: usize) -> io::Result<BTreeMap<Place, usize>> {
    let mut spread = BTreeMap::new();
    for _ in 0..count {
        *spread.entry(ask_tcp(from, to, PATIENCE)?.place).or_default() += 1;
    }
    Ok(spread)
}

/// Emulation is slow, so a guest stops soon after it has seen every backend that it expects.
pub fn is_enough(tried: usize) -> bool {
    tried >= 2 && crate::guest::certificate().is_some()
}

/// Fails unless new connections go to exactly `backends`.
pub fn expect_backends(from: &Host, to: SocketAddr, backends: &[Place]) -> Result<()> {
    // A frontend that is not there yet stays silent, so the first try is a short one.
    ask_tcp(from, to, PATIENCE / 6)?;
    let mut seen = BTreeMap::<_, usize>::new();
    for tried in 0..25 * backends.len() {
        if is_enough(tried) && seen.keys().eq(backends) {
            break;
        }
        *seen.entry(ask_tcp(from, to, PATIENCE)?.place).or_default() += 1;
    }
    anyhow::ensure!(
        seen.keys().eq(backends),
        "connections to {to} went to {seen:?}, not {backends:?}"
    );
    Ok(())
}
