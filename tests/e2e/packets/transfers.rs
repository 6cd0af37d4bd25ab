//! Real connections through the packet path, under conditions that tend to break it.

use std::{
    io::{ErrorKind, Read as _, Write as _},
    net::{SocketAddr, TcpStream, UdpSocket},
    thread,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family,
    Place::{self, *},
    objects::{self, SERVICES},
    patiently,
    traffic::{self, PATIENCE, ask_connected, connect_from},
};
use serde_json::{Value, json};
use socket2::Type;

use super::flow_table::FlowTable;
use crate::{fixture::*, growth::await_metric};

/// Sends that many megabytes, and reads them back.
pub fn echo_megabytes(mut stream: &TcpStream, count: u8) -> Result<()> {
    let mut noise = vec![0; 1 << 20];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    let megabyte = |number: u8| [&noise[number.into()..], &noise[..number.into()]].concat();
    stream.set_read_timeout(Some(seconds(20)))?;
    stream.set_write_timeout(Some(seconds(20)))?;
    thread::scope(|scope| {
        let mut sender = stream;
        scope.spawn(move || (0..count).try_for_each(|number| sender.write_all(&megabyte(number))));
        let mut received = vec![0; noise.len()];
        (0..count).try_for_each(|number| {
            stream.read_exact(&mut received)?;
            ensure!(received == megabyte(number), "megabyte {number} came back changed");
            Ok(())
        })
    })
}

/// Node-b has no proxy, and is the router of both client and backend. Each direction narrows
/// twice, so errors come from node-a itself and from beyond it, about packets on either side.
pub fn cross_a_smaller_mtu(flags: &[&str]) -> Result<()> {
    let megabytes = if lab::guest::certificate().is_some() { 2 } else { 100 };
    ["on", "off"].into_iter().try_for_each(|offloads| {
        in_lab(|lab| {
            let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
            let _agent = lab.start_agent(NodeA, flags)?;
            for (place, devices) in [(NodeA, "eth0"), (NodeB, "eth0 b1 b2"), (B1, "eth0"), (B2, "eth0")] {
                lab[place].sh(&format!("for it in {devices}; do ethtool -K $it rx {offloads} tx {offloads} gso {offloads} >/dev/null; done"))?;
            }
            for family in Family::BOTH {
                for pod in [B1, B2] {
                    let (address, metric) = (pod.address(family), family.pick(0, 1024));
                    lab[NodeA].ip(&format!("route add {address} via {} mtu lock 1400", NodeB.address(family)))?;
                    lab[NodeB].ip(&format!("route replace {address} dev {pod} metric {metric} mtu lock 1300"))?;
                }
                let stream = traffic::connect_tcp(&lab[B2], web.node_port(NodeA, family), PATIENCE)?;
                traffic::greeting(&stream)?;
                echo_megabytes(&stream, megabytes).with_context(|| format!("{family:?}, offloads {offloads}"))?;
                assert_has(&lab[B2].sh(&format!("ip route get {}", NodeA.address(family)))?, &["mtu 1300"]);
                assert_has(&lab[B1].sh(&format!("ip route get {}", NodeA.address(family)))?, &["mtu 1300"]);
                traffic::ask_udp(&traffic::udp_socket(&lab[B2], web.node_port(NodeA, family), PATIENCE)?, web.node_port(NodeA, family))?;
            }
            Ok(())
        })
    })
}

#[test]
fn a_hundred_megabytes_cross_a_smaller_mtu_with_offloads_on_and_off() -> Result<()> {
    cross_a_smaller_mtu(&[])
}

/// A sender that leaves its checksum to the hardware hands us half of one, and a device without
/// offloads completes whatever we make of it.
#[test]
fn refusals_arrive_with_offloads_on_and_off() -> Result<()> {
    in_lab(|lab| {
        let empty = lab.api.balanced("empty", 1, Value::Null, &[] as &[Place])?;
        let agent = lab.start_agent(NodeA, &[])?;
        await_pods(&agent, 2)?;
        for (clients, node) in [("on", "on"), ("on", "off"), ("off", "off"), ("off", "on")] {
            for (place, devices, state) in
                [(Outside, "eth0", clients), (A1, "eth0", clients), (NodeA, "eth0 a1", node)]
            {
                lab[place].sh(&format!(
                    "for it in {devices}; do ethtool -K $it rx {state} tx {state} >/dev/null; done"
                ))?;
            }
            // The first is refused at ingress, and the others at egress.
            let ways = Family::BOTH.map(|it| {
                [(Outside, empty.balancer(it)), (A1, empty.port(it, 9)), (NodeA, empty.port(it, 9))]
            });
            for (client, to) in ways.concat() {
                let socket = traffic::connect_udp(&lab[client], to, PATIENCE)?;
                let tries =
                    [traffic::ask_tcp(&lab[client], to, PATIENCE), ask_connected(&socket, to)];
                ensure!(
                    tries.iter().all(|it| it
                        .as_ref()
                        .is_err_and(|it| it.kind() == ErrorKind::ConnectionRefused)),
                    "{client} to {to}, with its offloads {clients} and the node's {node}: {tries:?}"
                );
            }
        }
        Ok(())
    })
}

#[test]
fn outside_connections_survive_restarts_and_table_growth() -> Result<()> {
    in_lab(|lab| {
        const CAPACITY: &str = "socklb_table_capacity{table=\"frontends\"}";
        let web = lab.api.balanced("web", 1, Value::Null, &[A2, B1, B2])?;
        let mut agent = lab.start_agent(NodeA, &[])?;
        let mut open = Vec::new();
        for to in web.external_frontends() {
            let (stream, socket) = (
                traffic::connect_tcp(&lab[Outside], to, PATIENCE)?,
                traffic::udp_socket(&lab[Outside], to, PATIENCE)?,
            );
            traffic::greeting(&stream)?;
            open.push((to, stream, traffic::ask_udp(&socket, to)?, socket));
        }
        let all_is_kept = || {
            open.iter().try_for_each(|(to, stream, answer, socket)| {
                traffic::echo(stream)?;
                ensure!(traffic::ask_udp(socket, *to)? == *answer, "the flow to {to} moved");
                Ok(())
            })
        };
        agent.kill();
        all_is_kept()?;
        is_exposed(lab, &web, &[A2, B1, B2])?;
        agent = lab.spawn_agent(NodeA, &["--max-flows=1000"])?;
        while !agent.probe("/readyz").is_ok_and(|reply| reply.code == 200) {
            agent.ensure_running().and_then(|()| all_is_kept())?;
        }
        patiently("the new size", || {
            all_is_kept()?;
            ensure!(FlowTable::of(lab)?.shape.slots == 1250, "it has the old one");
            Ok(())
        })?;

        let before = agent.metric(CAPACITY)?;
        let ports: Value = (1..=before as u16)
            .map(|port| json!({"name": format!("p{port}"), "port": port}))
            .collect();
        lab.api.create(SERVICES, &objects::service("wide", json!({"ports": ports})))?;
        await_metric(&agent, CAPACITY, |capacity| all_is_kept().is_ok() && capacity > before)?;
        all_is_kept()?;
        assert!(events(lab, "DatapathRepaired")?.is_empty());
        Ok(())
    })
}

#[test]
fn masquerade_shares_its_ports_with_the_nodes_sockets_and_the_cni() -> Result<()> {
    in_lab(|lab| {
        lab[NodeA].sysctl(&[("ipv4/ip_local_port_range", "1024 65535")])?;
        lab.drop_invalid_packets()?;
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        for family in Family::BOTH {
            let (frontend, backend) =
                (web.node_port(NodeA, family), SocketAddr::new(B1.address(family), traffic::PORT));
            let connect = |client: Place, port: u16, to| {
                let stream = TcpStream::from(connect_from(
                    &lab[client],
                    (client.address(family), port).into(),
                    to,
                    Type::STREAM,
                )?);
                anyhow::Ok((traffic::greeting(&stream)?.client, stream))
            };
            // The node's own socket, and then a masqueraded pod, get a port that we hold.
            let (ours, others) = (connect(Outside, 0, frontend)?, connect(Outside, 0, frontend)?);
            let own = connect(NodeA, ours.0.port(), backend)?;
            let ip = family.pick("ip", "ip6");
            lab[NodeA].nft(&format!("table {ip} cni {{\nchain out {{\ntype nat hook postrouting priority srcnat\niifname a1 meta l4proto tcp snat to {}\n}}\n}}", others.0))?;
            let pods = connect(A1, 0, backend)?;
            [&ours, &others, &own, &pods]
                .iter()
                .try_for_each(|(_, stream)| traffic::echo(stream))?;

            // We take no port that the node's sockets have, even ones that have not spoken yet.
            let udp = |client: Place, to| {
                connect_from(&lab[client], (client.address(family), 0).into(), to, Type::DGRAM)
                    .map(UdpSocket::from)
            };
            let count = if lab::guest::certificate().is_some() { 50 } else { 1000 };
            let silent = (0..count)
                .map(|_| traffic::connect_udp(&lab[NodeA], backend, PATIENCE))
                .collect::<Result<Vec<_>, _>>()?;
            let taken = silent.iter().map(UdpSocket::local_addr).collect::<Result<Vec<_>, _>>()?;
            for _ in 0..count {
                let seen = ask_connected(&udp(Outside, frontend)?, frontend)?.client;
                assert!(!taken.contains(&seen), "{seen} was taken");
            }
            for (socket, address) in silent.iter().zip(taken) {
                assert_eq!(ask_connected(socket, backend)?.client, address);
            }
        }
        Ok(())
    })
}

#[test]
fn the_node_sends_no_redirect_that_names_a_backend() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        lab[Outside].nft("table inet seen {\nchain in {\ntype filter hook input priority 0\nicmp type redirect counter\nicmpv6 type nd-redirect counter\n}\n}")?;
        let silent =
            || anyhow::Ok(lab[Outside].sh("nft list ruleset")?.matches("packets 0 ").count());
        is_exposed(lab, &web, &[B1])?;
        assert_eq!(silent()?, 2);
        // Redirects about other traffic are not ours to stop.
        patiently("redirects", || {
            for to in Family::BOTH.map(|it| SocketAddr::new(it.external(9, 9), 9)) {
                traffic::udp_socket(&lab[Outside], to, PATIENCE)?.send_to(b"?", to)?;
            }
            ensure!(silent()? < 2, "none came");
            Ok(())
        })
    })
}
