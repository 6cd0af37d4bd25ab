//! Which wrapped packets a node takes. They are built here from scratch, which also pins their format.

use std::{
    net::{IpAddr, SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::{Result, ensure};
use lab::{
    Family,
    Place::{self, *},
    PodNetwork,
    objects::{self, Endpoint},
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};
use socket2::SockRef;

use super::{decisions, open, start_dsr};
use crate::{
    commands::trace::traced,
    fixture::*,
    growth::await_metric,
    packets::wire::{ETHERNET, Packet},
};

const SILENCE: Duration = Duration::from_millis(200);

fn wrapped(packet: &Packet, backend: IpAddr) -> Vec<u8> {
    let backend = proxy_common::Address::from(backend).octets;
    let port = traffic::PORT.to_be_bytes();
    [&b"slb1"[..], &port, &[0, 0], &backend, &packet.frame()[ETHERNET..]].concat()
}

#[test]
fn only_a_nodes_wrapper_for_an_admitted_client_and_a_local_backend_is_served() -> Result<()> {
    // Its masquerade gives a pod's packets the node's address.
    in_lab_on(PodNetwork::Overlay, |lab| {
        let ranges = ["172.30.0.100/32", "fd00:30::64/128"];
        let spec = json!({"loadBalancerSourceRanges": ranges});
        let web = lab.api.balanced("web", 1, spec, &[A2, B1])?;
        let agents = start_dsr(lab, &Place::NODES, &[])?;
        agents.iter().try_for_each(|agent| await_pods(agent, 2))?;
        for family in Family::BOTH {
            let (to, node) = (web.balancer(family), SocketAddr::new(NodeB.address(family), 7483));
            let is_served = |sender: Place, client: Place, to: SocketAddr, backend: Place| {
                let listener: UdpSocket = traffic::udp_socket(&lab[client], to, PATIENCE)?;
                SockRef::from(&listener)
                    .bind(&SocketAddr::new(client.address(family), 0).into())?;
                let packet = Packet::udp(listener.local_addr()?, to);
                let socket = traffic::udp_socket(&lab[sender], node, PATIENCE)?;
                match family {
                    Family::V4 => socket.set_ttl(255)?,
                    Family::V6 => SockRef::from(&socket).set_unicast_hops_v6(255)?,
                }
                socket.send_to(&wrapped(&packet, backend.address(family)), node)?;
                let is_sound =
                    (sender, client, to, backend) == (NodeA, Outside, web.balancer(family), B1);
                listener.set_read_timeout(Some(if is_sound { PATIENCE } else { SILENCE }))?;
                anyhow::Ok(traffic::receive(&listener).is_ok())
            };
            ensure!(is_served(NodeA, Outside, to, B1)?, "a sound one is not served");
            let direct = SocketAddr::new(B1.address(family), traffic::PORT);
            for (what, sender, client, to, backend) in [
                ("from outside", Outside, Outside, to, B1),
                ("from a masqueraded pod", A1, Outside, to, B1),
                ("from the node's own pod", B2, Outside, to, B1),
                ("for a client outside the ranges", NodeA, NodeA, to, B1),
                ("for another node's backend", NodeA, Outside, to, A2),
                ("for a pod that is no backend", NodeA, Outside, to, B2),
                ("for a NodePort", NodeA, Outside, web.node_port(NodeB, family), B1),
                ("for no Service", NodeA, Outside, direct, B1),
            ] {
                ensure!(!is_served(sender, client, to, backend)?, "one {what} is served");
            }
        }
        // A Service's endpoint may be anything, and its flow is masqueraded too.
        let relay = lab.api.balanced("relay", 2, Value::Null, &[] as &[Place])?;
        relay.set_slices(
            "main",
            objects::tcp_and_udp(7483),
            &[Endpoint(NodeB, json!({"nodeName": null}))],
        )?;
        let (to, sound) = (relay.balancer(Family::V4), web.balancer(Family::V4));
        let socket = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
        patiently("the relay", || {
            socket.send(b"?")?;
            ensure!(agents[0].metric(&decisions("direct"))? > 0.0, "it has no flow");
            Ok(())
        })?;
        socket.take_error()?;
        socket.send(&wrapped(&Packet::udp(socket.local_addr()?, sound), B1.address(Family::V4)))?;

        await_metric(&agents[0], &decisions("dropped"), |count| count == 3.0)?;
        await_metric(&agents[1], &decisions("dropped"), |count| count == 14.0)?;
        assert_eq!(agents[1].metric(&decisions("wrapped"))?, 0.0);
        assert_eq!(agents[1].metric(&decisions("unwrapped"))?, 2.0);
        Ok(())
    })
}

#[test]
fn a_trace_shows_which_wrappers_are_taken() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2])?;
        let _agents = start_dsr(lab, &Place::NODES, &[])?;
        let (to, at) = (web.balancer(Family::V4), |place: Place| place.address(Family::V4));
        lab[Outside].ip(&format!("route replace {} via {}", to.ip(), at(NodeB)))?;
        let trace = traced(lab, "--count 2 --duration 20s", &|| {
            let node = SocketAddr::new(at(NodeA), 7483);
            let packet = Packet::udp(SocketAddr::new(at(Outside), 5000), to);
            let socket = traffic::udp_socket(&lab[Outside], node, PATIENCE)?;
            socket.send_to(&wrapped(&packet, at(A2)), node)?;
            open(lab, to).map(drop)
        })?;
        assert_has(&trace, &["not by a node of the cluster", "unwrapped, and answered from"]);
        Ok(())
    })
}
