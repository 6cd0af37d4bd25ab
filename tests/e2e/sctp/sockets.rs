//! Real sockets. They load a module, so these run only in a guest.

use std::{
    fs,
    io::{self, ErrorKind, Read as _, Write as _},
    net::{IpAddr, SocketAddr},
    thread,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family, Lab,
    Place::{self, *},
    patiently,
    traffic::PATIENCE,
};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::{TARGET_PORT, service};
use crate::{commands::socklb, fixture::*};

/// It is bound to one address, and so single-homed.
fn socket(lab: &Lab, place: Place, family: Family, port: u16) -> Result<Socket> {
    let (_entered, address) = (lab[place].enter()?, SocketAddr::new(place.address(family), port));
    let socket =
        Socket::new(Domain::for_address(address), Type::STREAM, Some(libc::IPPROTO_SCTP.into()))?;
    socket.set_read_timeout(Some(5 * PATIENCE))?;
    socket.bind(&address.into())?;
    Ok(socket)
}

fn dial(lab: &Lab, from: Place, to: SocketAddr) -> Result<io::Result<Socket>> {
    let socket = socket(lab, from, Family::of(to), 0)?;
    Ok(socket.connect_timeout(&to.into(), PATIENCE).map(|()| socket))
}

/// Sends a message of several packets each way.
fn converse(client: &Socket, server: &Socket) -> Result<()> {
    let message = Vec::from_iter((0..20_000_u32).map(|at| (at * 7) as u8));
    for (mut sender, mut receiver) in [(client, server), (server, client)] {
        let mut received = vec![0; message.len()];
        thread::scope(|scope| {
            scope.spawn(|| sender.write_all(&message));
            receiver.read_exact(&mut received)
        })?;
        ensure!(received == message);
    }
    Ok(())
}

struct Scene<'a> {
    lab: &'a Lab,
    family: Family,
    listeners: [(Place, Socket); 2],
}

impl Scene<'_> {
    /// Both ends, and the client's address as the backend sees it.
    fn associate(
        &self,
        from: Place,
        to: SocketAddr,
        backend: Place,
    ) -> Result<([Socket; 2], IpAddr)> {
        let client = dial(self.lab, from, to)?.with_context(|| format!("{from} to {to}"))?;
        let (_, listener) =
            self.listeners.iter().find(|(it, _)| *it == backend).context("no server")?;
        let (server, seen) = listener.accept()?;
        ensure!(client.peer_addr()?.as_socket() == Some(to));
        converse(&client, &server).with_context(|| format!("{from} to {to}"))?;
        Ok(([client, server], seen.as_socket().context("no address")?.ip()))
    }

    fn sees(&self, from: Place, to: SocketAddr, backend: Place, seen: Place) -> Result<()> {
        let (_, address) = self.associate(from, to, backend)?;
        ensure!(address == seen.address(self.family), "{from} to {to} came as {address}");
        Ok(())
    }
}

fn set_offloads(lab: &Lab, ends: &str, node: &str) -> Result<()> {
    let all = [Outside, A1, A2, B1].map(|place| (place, "eth0", ends));
    all.into_iter().chain([(NodeA, "eth0 a1 a2", node)]).try_for_each(|(place, devices, state)| {
        lab[place]
            .sh(&format!(
                "for it in {devices}; do ethtool -K $it rx {state} tx {state} >/dev/null; done"
            ))
            .map(drop)
    })
}

fn serves(is_socklb: bool) -> Result<()> {
    ensure!(lab::guest::certificate().is_some(), "this is not a guest");
    in_lab(|lab| {
        let local = || json!({"externalTrafficPolicy": "Local"});
        let (remote, here) = (service(lab, 1, json!({}), &[B1])?, service(lab, 2, local(), &[A2])?);
        let (elsewhere, empty) =
            (service(lab, 3, local(), &[B1])?, service(lab, 4, json!({}), &[])?);
        let (_agent, _kube_proxy);
        if is_socklb {
            _agent = lab.start_agent(NodeA, &[])?;
            await_pods(&_agent, 2)?;
            has(&socklb(lab, "explain lab/sctp-1 --probe", 0)?, "3868/SCTP is not probed")?;
            has(&socklb(lab, "doctor", 0)?, "WARN  SCTP")?;
            ensure!(
                !fs::read_to_string("/proc/modules")?.lines().any(|it| it.starts_with("sctp "))
            );
        } else {
            _kube_proxy = lab.start_kube_proxy(NodeA, newest_kube_proxy_mode(), &[])?;
        }
        for family in Family::BOTH {
            let listen = |place| {
                let listener = socket(lab, place, family, TARGET_PORT)?;
                anyhow::Ok(listener.listen(8).map(|()| (place, listener))?)
            };
            let scene = Scene { lab, family, listeners: [listen(B1)?, listen(A2)?] };
            patiently("the proxy", || scene.associate(A1, remote.frontend(family), B1))?;
            for (ends, node) in [("on", "on"), ("on", "off"), ("off", "on"), ("off", "off")] {
                set_offloads(lab, ends, node)?;
                scene.sees(A1, remote.frontend(family), B1, A1)?;
                scene.sees(Outside, remote.node_port(NodeA, family), B1, NodeA)?;
                scene.sees(Outside, remote.balancer(family), B1, NodeA)?;
                scene.sees(Outside, here.node_port(NodeA, family), A2, Outside)?;
                scene.sees(Outside, here.balancer(family), A2, Outside)?;
                scene.associate(A2, here.frontend(family), A2)?;
                if is_socklb {
                    for (from, to) in [
                        (A1, empty.frontend(family)),
                        (Outside, empty.balancer(family)),
                        (NodeA, remote.frontend(family)),
                    ] {
                        let failure = dial(lab, from, to)?.err().map(|error| error.kind());
                        ensure!(
                            failure == Some(ErrorKind::ConnectionRefused),
                            "{from} to {to}: {failure:?}"
                        );
                    }
                }
            }
            let dropped =
                dial(lab, Outside, elsewhere.balancer(family))?.err().map(|error| error.kind());
            ensure!(dropped == Some(ErrorKind::TimedOut), "{dropped:?}");
            if !is_socklb {
                scene.associate(NodeA, remote.frontend(family), B1)?;
            }

            // What the client has already made too large then comes in fragments.
            let ([client, server], _) = scene.associate(Outside, remote.balancer(family), B1)?;
            let route =
                format!("{} via {} mtu lock 1300", B1.address(family), NodeB.address(family));
            lab[NodeA].ip(&format!("route add {route}"))?;
            converse(&client, &server).context("over a smaller MTU")?;
            lab[NodeA].ip(&format!("route del {route}"))?;
            if is_socklb {
                has(&socklb(lab, "flows lab/sctp-1", 0)?, "80/SCTP")?;
            }
            if family == Family::V6 {
                remote.delete()?;
                patiently("the Service to go", || {
                    dial(lab, A1, remote.frontend(family))?.err().context("it serves")
                })?;
                converse(&client, &server).context("after its Service has gone")?;
            }
        }
        Ok(())
    })
}

/// It comes first, so that the module is not loaded yet.
#[test]
#[ignore = "needs the sctp module, so only `cargo xtask vm` runs it"]
fn associations_are_served_by_socklb_which_never_loads_the_module() -> Result<()> {
    serves(true)
}

#[test]
#[ignore = "needs the sctp module, so only `cargo xtask vm` runs it"]
fn associations_are_served_in_the_same_way_by_kube_proxy() -> Result<()> {
    serves(false)
}
