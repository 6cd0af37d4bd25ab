//! How long node-a remembers an outside client's connection. The time left is read from the proxy's
//! own table, so that nothing waits for it.

use std::{
    io::Write as _,
    net::{Shutdown, SocketAddr, TcpStream},
    ops::RangeInclusive,
    thread,
};

use anyhow::{Result, ensure};
use lab::{
    Family,
    Place::*,
    objects::{Service, tcp_and_udp},
    traffic::{self, PATIENCE, connect_from},
};
use serde_json::Value;
use socket2::{Domain, SockRef, Socket, Type};

use super::scene::*;
use crate::{
    fixture::seconds,
    packets::{
        conntrack,
        flow_table::FlowTable,
        wire::{ETHERNET, Packet, RST},
    },
};

super::cases![
    the_configured_timeouts_apply,
    a_vanished_client_is_forgotten_once_the_backend_writes_or_closes,
    a_reset_outside_the_window_ends_nothing,
    the_ports_of_a_dead_backends_clients_reach_its_replacement,
];

/// Both proxies get these. Each is unlike its default.
pub const FLAGS: [&str; 4] = [
    "--conntrack-udp-timeout=55s",
    "--conntrack-udp-timeout-stream=170s",
    "--conntrack-tcp-timeout-established=7h",
    "--conntrack-tcp-timeout-close-wait=20m",
];
const ESTABLISHED: u32 = 7 * 3600;
/// Nothing else listens there.
const OWN_PORT: u16 = 7001;

/// Waits until the flow that began with `first` has a little under `seconds` left.
fn expect_lifetime(scene: &Scene, first: &Packet, seconds: u32) -> Result<()> {
    let expected: RangeInclusive<u32> = seconds - 15..=seconds;
    scene.soon(|| {
        let left = match scene.proxy {
            Proxy::Kube(_) => {
                scene.lab[NodeA].enter().and_then(|_inside| conntrack::lifetime(&first.tuple()))?
            }
            _ => FlowTable::of(scene.lab)?.lifetime(&first.tuple())?,
        };
        ensure!(
            expected.contains(&left),
            "{} to {} has {left} s left, not {seconds}",
            first.from,
            first.to
        );
        Ok(())
    })
}

/// A Service whose backend is b1, where the case itself accepts the connections.
pub fn own_service<'a>(scene: &Scene<'a>) -> Result<(Service<'a>, std::net::TcpListener)> {
    let service = scene.balanced(Value::Null, &[B1])?;
    service.set_slices("main", tcp_and_udp(OWN_PORT), &[B1])?;
    scene.settle()?;
    // The last case's listener lives on in any child that another test has forked, until it execs.
    Ok((service, scene.soon(|| Ok(traffic::listen(&scene.lab[B1], OWN_PORT)?))?))
}

fn connect(scene: &Scene, to: SocketAddr) -> Result<(TcpStream, Packet)> {
    // From a port that can be bound again, whatever other connections have it.
    let from = SocketAddr::new(Outside.address(Family::of(to)), 0);
    let stream = TcpStream::from(connect_from(&scene.lab[Outside], from, to, Type::STREAM)?);
    let first = Packet::tcp(stream.local_addr()?, to, 0);
    Ok((stream, first))
}

fn the_configured_timeouts_apply(scene: &Scene) -> Result<()> {
    let (service, listener) = own_service(scene)?;
    let (echoing, mut flows) = (scene.balanced(Value::Null, &[B1])?, Vec::new());
    for family in Family::BOTH {
        let to = echoing.balancer(family);
        let socket = traffic::connect_udp(&scene.lab[Outside], to, PATIENCE)?;
        traffic::ask_connected(&socket, to)?;
        let first = Packet::udp(socket.local_addr()?, to);
        expect_lifetime(scene, &first, 55)?;
        flows.push((socket, first));

        let ((stream, first), _served) =
            (connect(scene, service.balancer(family))?, listener.accept()?);
        expect_lifetime(scene, &first, ESTABLISHED)?;
        stream.shutdown(Shutdown::Write)?;
        expect_lifetime(scene, &first, 20 * 60)?;
    }
    // From this age on, a flow is a stream.
    thread::sleep(seconds(3));
    flows.iter().try_for_each(|(socket, first)| {
        traffic::ask_connected(socket, first.to)?;
        expect_lifetime(scene, first, 170)
    })
}

fn a_vanished_client_is_forgotten_once_the_backend_writes_or_closes(scene: &Scene) -> Result<()> {
    let (service, listener) = own_service(scene)?;
    let open =
        |family| anyhow::Ok((connect(scene, service.balancer(family))?, listener.accept()?.0));
    Family::BOTH.into_iter().try_for_each(|family| {
        let (((_written, to_write), mut writer), ((_closed, to_close), closer)) =
            (open(family)?, open(family)?);
        scene.with_chain(Outside, "filter hook input priority 0", "tcp sport 80 drop", || {
            writer.write_all(b"?")?;
            drop(closer);
            expect_lifetime(scene, &to_write, 300)?;
            expect_lifetime(scene, &to_close, 30)
        })
    })
}

fn a_reset_outside_the_window_ends_nothing(scene: &Scene) -> Result<()> {
    let service = scene.balanced(Value::Null, &[B1])?;
    Family::BOTH.into_iter().try_for_each(|family| {
        let (stream, first) = connect(scene, service.balancer(family))?;
        traffic::greeting(&stream)?;
        expect_lifetime(scene, &first, ESTABLISHED)?;
        let forger = {
            let _inside = scene.lab[Outside].enter()?;
            Socket::new(Domain::for_address(first.to), Type::RAW, Some(libc::IPPROTO_RAW.into()))?
        };
        // The connection's own sequence numbers are random, and so far from this one's.
        let reset = Packet { flags: RST, ..first.clone() }.frame();
        forger.send_to(&reset[ETHERNET..], &SocketAddr::new(first.to.ip(), 0).into())?;
        expect_lifetime(scene, &first, ESTABLISHED)?;
        Ok(traffic::echo(&stream)?)
    })
}

fn the_ports_of_a_dead_backends_clients_reach_its_replacement(scene: &Scene) -> Result<()> {
    let service = scene.balanced(Value::Null, &[B1])?;
    let open = Family::BOTH
        .map(|it| connect(scene, service.balancer(it)))
        .into_iter()
        .collect::<Result<Vec<_>>>()?;
    open.iter().try_for_each(|(stream, _)| traffic::greeting(stream).map(drop))?;
    let silence = format!("tcp dport {} drop", traffic::PORT);
    scene.with_chain(B1, "filter hook input priority 0", &silence, || {
        scene.set_backends(&service, &[B2])?;
        for (stream, first) in open {
            // Its FIN is repeated, and that leaves the flow 30 s.
            stream.shutdown(Shutdown::Write)?;
            expect_lifetime(scene, &first, 30)?;
            // In place of the minutes in which the client would give up, and the flow expire.
            SockRef::from(&stream).set_linger(Some(seconds(0)))?;
            drop(stream);
            let again = connect_from(&scene.lab[Outside], first.from, first.to, Type::STREAM)?;
            ensure!(traffic::greeting(&again.into())?.place == B2);
        }
        Ok(())
    })
}
