//! The kinds of traffic. Each runs for a given time, with both ends on the caller's CPU.

use std::{
    io::{self, Read as _, Write as _},
    net::{SocketAddr, TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow, ensure};
use lab::{Host, traffic::PATIENCE};
use socket2::{Domain, Socket, Type};

use crate::{figures::Summary, fleet, stage::clients};

const BATCH: u8 = 32;
const CHUNK: usize = 128 << 10;
const SMALL: [u8; 64] = [0; 64];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Load {
    /// Microseconds in `connect()`, which over veth holds the whole handshake.
    Connect,
    /// Connections opened, accepted and reset, a second.
    Connections,
    /// The same from many addresses of the outside client, each closed in order by the server first.
    OrderlyConnections,
    /// Round trips of 64 bytes on one connection, a second.
    Requests,
    /// Gigabits a second on one connection.
    Throughput,
    /// Datagrams of 64 bytes sent and received, a second.
    Datagrams,
}

/// The two ends.
pub struct Path<'a> {
    pub client: &'a Host,
    /// What to dial next.
    pub dialled: &'a dyn Fn() -> SocketAddr,
    pub server: &'a Host,
    pub listener: &'a Socket,
}

pub struct Run {
    pub value: f64,
    /// Connections, round trips, writes or datagrams.
    pub operations: usize,
}

impl Load {
    pub fn run(self, path: &Path, time: Duration) -> Result<Run> {
        match self {
            Self::Connect | Self::Connections | Self::OrderlyConnections => {
                connections(path, time, self)
            }
            Self::Requests => on_a_connection(path, echo, |mut stream| {
                let mut reply = SMALL;
                repeat(time, || {
                    stream.write_all(&SMALL).and_then(|()| stream.read_exact(&mut reply))
                })
            }),
            Self::Throughput => on_a_connection(path, discard, |mut stream| {
                let chunk = vec![0; CHUNK];
                let writes = repeat(time, || stream.write_all(&chunk))?;
                Ok(Run { value: writes.value * (8 * CHUNK) as f64 / 1e9, ..writes })
            }),
            Self::Datagrams => datagrams(path, time),
        }
    }
}

/// Steps a second, after a quarter as long to warm up.
fn repeat(time: Duration, mut step: impl FnMut() -> io::Result<()>) -> Result<Run> {
    let mut run = |time| {
        let (began, mut steps) = (Instant::now(), 0);
        while steps == 0 || began.elapsed() < time {
            step()?;
            steps += 1;
        }
        anyhow::Ok((steps, began.elapsed()))
    };
    let ((warming, _), (steps, took)) = (run(time / 4)?, run(time)?);
    Ok(Run { value: steps as f64 / took.as_secs_f64(), operations: warming + steps })
}

/// Another process makes the sockets, since they must be in the client's cgroup. That is not timed.
fn connections(path: &Path, time: Duration, load: Load) -> Result<Run> {
    let (mut calls, mut busy) = (Vec::new(), Duration::ZERO);
    while busy < time {
        let (sockets, is_orderly) =
            (clients(path.client, BATCH)?, load == Load::OrderlyConnections);
        for socket in sockets.iter().filter(|_| is_orderly) {
            socket.set_linger(None)?;
            socket.set_read_timeout(Some(PATIENCE))?;
            socket.bind(&fleet::any_client().into())?;
        }
        let batch_began = Instant::now();
        for mut socket in sockets {
            let (to, began) = ((path.dialled)().into(), Instant::now());
            socket.connect(&to)?;
            calls.push(began.elapsed().as_secs_f64() * 1e6);
            let server = path.listener.accept()?;
            if is_orderly {
                drop(server);
                ensure!(socket.read(&mut [0])? == 0, "the server sent something");
            }
            drop(socket);
        }
        busy += batch_began.elapsed();
    }
    let value = match load {
        Load::Connect => Summary::of(&calls).map_or(f64::NAN, |it| it.median),
        _ => calls.len() as f64 / busy.as_secs_f64(),
    };
    Ok(Run { value, operations: calls.len() })
}

fn on_a_connection(
    path: &Path,
    serve: fn(&TcpStream) -> io::Result<()>,
    work: impl FnOnce(&TcpStream) -> Result<Run>,
) -> Result<Run> {
    let client = clients(path.client, 1)?.remove(0);
    client.connect(&(path.dialled)().into())?;
    let (server, _) = path.listener.accept()?;
    for end in [&client, &server] {
        end.set_tcp_nodelay(true)?;
        end.set_read_timeout(Some(PATIENCE))?;
    }
    // It ends at the client's reset. If it ends sooner, the client fails.
    let server = thread::spawn(move || drop(serve(&server.into())));
    let run = work(&client.into());
    server.join().map_err(|_| anyhow!("a server panicked")).and(run)
}

fn echo(mut stream: &TcpStream) -> io::Result<()> {
    let mut request = SMALL;
    loop {
        stream.read_exact(&mut request)?;
        stream.write_all(&request)?;
    }
}

fn discard(mut stream: &TcpStream) -> io::Result<()> {
    let mut chunk = vec![0; CHUNK];
    while stream.read(&mut chunk)? > 0 {}
    Ok(())
}

fn datagrams(path: &Path, time: Duration) -> Result<Run> {
    let socket = |host: &Host| {
        let socket = host.socket(Domain::IPV4, Type::DGRAM)?;
        socket.set_read_timeout(Some(PATIENCE)).map(|()| socket)
    };
    let (client, server) = (UdpSocket::from(socket(path.client)?), socket(path.server)?);
    server.bind(&path.listener.local_addr()?)?;
    let (server, mut buffer) = (UdpSocket::from(server), SMALL);
    client.connect((path.dialled)())?;
    // One answer, so that every proxy holds the flow as established.
    client.send(&SMALL)?;
    server.send_to(&SMALL, server.recv_from(&mut buffer)?.1)?;
    client.recv(&mut buffer)?;
    let batches = repeat(time, || {
        (0..BATCH).try_for_each(|_| client.send(&SMALL).map(drop))?;
        (0..BATCH).try_for_each(|_| server.recv(&mut buffer).map(drop))
    })?;
    Ok(Run {
        value: batches.value * f64::from(BATCH),
        operations: batches.operations * usize::from(BATCH),
    })
}
