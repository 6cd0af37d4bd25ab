//! socklb as an edge load balancer: hashing, direct forwarding and direct server return.

mod changes;
mod direct;
mod dsr;
mod fallback;
mod hashing;
mod wrappers;

use std::net::{SocketAddr, TcpStream};

use anyhow::{Result, ensure};
use lab::{
    Agent, Family, Lab,
    Place::{self, *},
    PodNetwork,
    objects::{self, Endpoint, Service},
    patiently,
    traffic::{self, Answer, PATIENCE},
};
use serde_json::{Value, json};

const DIRECT: &str = "--forwarding=direct";
const DSR: &str = "--forwarding=dsr";
/// Where a test's own servers listen.
const OWN_PORT: u16 = 7000;
const NETWORKS: [PodNetwork; 4] =
    [PodNetwork::Routed, PodNetwork::Bridge, PodNetwork::Overlay, PodNetwork::TwoUplinks];

/// In an emulated guest, only the one that differs most from the plain one.
fn networks() -> &'static [PodNetwork] {
    if lab::guest::certificate().is_some() { &NETWORKS[2..3] } else { &NETWORKS }
}

/// A load balancer's Service for a server that the test itself runs in B1.
fn own_service(lab: &Lab) -> Result<Service<'_>> {
    let web = lab.api.balanced("web", 1, Value::Null, &[] as &[Place])?;
    set_own_servers(&web, &[B1.into()]).map(|()| web)
}

fn set_own_servers(service: &Service, servers: &[Endpoint]) -> Result<()> {
    service.set_slices("main", objects::tcp_and_udp(OWN_PORT), servers)
}

fn annotate(service: &Service, name: &str, value: &str) -> Result<()> {
    service.patch(json!({"metadata": {"annotations": {name: value}}}))
}

fn decisions(outcome: &str) -> String {
    format!("socklb_datapath_decisions_total{{outcome=\"{outcome}\"}}")
}

/// The network drops what `node` sends from the Services' addresses, as a cloud's source check does.
fn check_sources(lab: &Lab, node: Place) -> Result<()> {
    lab[Control].nft(&format!("table netdev sources {{\nchain {node} {{\ntype filter hook ingress device {node} priority 0\nip saddr 198.18.0.0/16 drop\nip6 saddr 2001:db8::/40 drop\n}}\n}}"))
}

/// From outside.
fn open(lab: &Lab, to: SocketAddr) -> Result<(TcpStream, Answer)> {
    let stream = traffic::connect_tcp(&lab[Outside], to, PATIENCE)?;
    let answer = traffic::greeting(&stream)?;
    Ok((stream, answer))
}

/// Whose address a backend sees for the outside client, over TCP and UDP alike.
fn is_seen_as(lab: &Lab, to: SocketAddr, expected: Place) -> Result<()> {
    let socket = traffic::udp_socket(&lab[Outside], to, PATIENCE)?;
    for seen in [open(lab, to)?.1.client, traffic::ask_udp(&socket, to)?.client] {
        ensure!(seen.ip() == expected.address(Family::of(to)), "{to}'s backend sees {seen}");
    }
    Ok(())
}

/// Has a datagram of `length` bytes echoed, whole and at the first try.
fn echo_datagram(lab: &Lab, to: SocketAddr, length: usize) -> Result<()> {
    let (mut sent, mut received) = (vec![0; length], vec![0; 1 << 16]);
    fastrand::Rng::with_seed(length as u64).fill(&mut sent);
    let socket = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
    socket.send(&sent)?;
    let length = socket.recv(&mut received)?;
    ensure!(received[..length].ends_with(&sent), "it came back changed");
    Ok(())
}

/// Starts `nodes` with direct server return, and waits until each knows that the others unwrap.
fn start_dsr<'a>(lab: &'a Lab, nodes: &[Place], flags: &[&str]) -> Result<Vec<Agent<'a>>> {
    let start = |&node: &Place| lab.start_agent(node, &[&[DSR], flags].concat());
    let agents = nodes.iter().map(start).collect::<Result<Vec<_>>>()?;
    nodes.iter().try_for_each(|&node| await_unwrapping(lab, node, nodes.len()))?;
    Ok(agents)
}

/// `count` includes the node itself.
fn await_unwrapping(lab: &Lab, node: Place, count: usize) -> Result<()> {
    patiently("the nodes that unwrap", || {
        let dump = lab[node].sh("bpftool map dump pinned /sys/fs/bpf/socklb/current/dsr_nodes")?;
        ensure!(dump.matches("\"key\"").count() == 2 * count, "{node} has {dump}");
        Ok(())
    })
}
