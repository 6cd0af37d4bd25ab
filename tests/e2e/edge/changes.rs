//! Wrapped flows while Nodes, Services and routes change. The first node sees only their requests.

use std::{
    io::{Read as _, Write as _},
    net::{Shutdown, UdpSocket},
    thread,
};

use anyhow::Context as _;
use serde_json::Value;
use socket2::{SockRef, Type};

use super::*;
use crate::{behaviour::scene::terminating, commands::socklb, fixture::*};

#[test]
fn open_flows_outlive_changes_to_their_service_and_their_nodes() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let (mut agents, to) = (start_dsr(lab, &Place::NODES, &[])?, web.balancer(Family::V4));
        let (stream, socket) =
            (open(lab, to)?.0, traffic::connect_udp(&lab[Outside], to, PATIENCE)?);
        let go_on_as = |seen: Place| {
            traffic::echo(&stream)?;
            let Answer { place, client, .. } = traffic::ask_connected(&socket, to)?;
            ensure!(
                (place, client.ip()) == (B1, seen.address(Family::V4)),
                "{place} sees {client}"
            );
            Ok(())
        };
        let step = |mode| annotate(&web, "socklb/forwarding", mode);
        go_on_as(Outside)?;
        assert!(!socklb(lab, "services", 0)?.contains("from outside"));
        // The remedy for a network that drops the replies must reach a client that keeps its socket.
        step("stack")?;
        patiently("a step down", || go_on_as(NodeA))?;
        step("dsr")?;
        patiently("a step up", || is_seen_as(lab, to, Outside))?;

        let second = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
        traffic::ask_connected(&second, to)?;
        web.patch(json!({"spec": {"externalTrafficPolicy": "Local"}}))?;
        patiently("the Local policy", || {
            let seen = traffic::ask_connected(&second, to)?.client;
            ensure!(seen.ip() == NodeA.address(Family::V4), "it sees {seen}");
            Ok(())
        })?;
        web.patch(json!({"spec": {"externalTrafficPolicy": "Cluster"}}))?;

        let first = Family::V4.underlay(52);
        lab[NodeB].ip(&format!("addr add {first}/24 dev eth0"))?;
        let addresses = [first, NodeB.address(Family::V4), NodeB.address(Family::V6)];
        let addresses = addresses.map(|it| json!({"type": "InternalIP", "address": it}));
        let status = format!("{}/status", objects::node_path(NodeB));
        lab.api.patch(&status, &json!({"status": {"addresses": addresses}}))?;
        patiently("the new address", || {
            let _open = open(lab, to)?;
            has(&socklb(lab, "flows", 0)?, &format!("wrapped for {first}"))
        })?;
        go_on_as(NodeA).context("a new first address")?;

        for node in [NodeB, NodeA] {
            lab.api.delete(&objects::node_path(node))?;
            await_unwrapping(lab, NodeA, 1)?;
            lab::throughout("the flows", seconds(1), || go_on_as(NodeA))
                .with_context(|| format!("without {node}'s Node"))?;
            is_seen_as(lab, to, NodeA)?;
        }
        agents[1].kill();
        agents[1] = lab.start_agent(NodeB, &[DSR])?;
        lab::throughout("the flows", seconds(1), || go_on_as(NodeA)).context("a restart")
    })
}

#[test]
fn a_flow_is_neither_kept_past_its_end_nor_lost_while_its_backend_sends() -> Result<()> {
    in_lab(|lab| {
        let web = own_service(lab)?;
        lab[NodeA].sh("cd /proc/sys/net/netfilter; for it in tcp_timeout_time_wait udp_timeout; do echo 2 >nf_conntrack_$it; done")?;
        let (_agents, to) = (start_dsr(lab, &Place::NODES, &[])?, web.balancer(Family::V4));
        let (old, new) =
            (traffic::listen(&lab[B1], OWN_PORT)?, traffic::listen(&lab[A1], OWN_PORT)?);
        let server: UdpSocket = traffic::udp_socket(&lab[B1], to, PATIENCE)?;
        SockRef::from(&server).bind(&SocketAddr::new(B1.address(Family::V4), OWN_PORT).into())?;

        let from = SocketAddr::new(Outside.address(Family::V4), 20_000);
        let reset = traffic::connect_from(&lab[Outside], from, to, Type::STREAM)?;
        SockRef::from(&old.accept()?.0).set_linger(Some(seconds(0)))?;
        assert!((&reset).read(&mut [0]).is_err());
        drop(reset);
        let mut half_closed = traffic::connect_tcp(&lab[Outside], to, PATIENCE)?;
        let mut answering = old.accept()?.0;
        half_closed.shutdown(Shutdown::Write)?;
        let listening = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
        listening.send(b"?")?;
        server.recv(&mut [0])?;

        // On another node, since node-b's own flows would override a wrong choice among its pods.
        set_own_servers(&web, &[terminating(B1), A1.into()])?;
        patiently("the rollout, and the expiry of two flows", || {
            ensure!(!socklb(lab, "services", 0)?.contains(&B1.address(Family::V4).to_string()));
            ensure!(socklb(lab, "flows", 0)?.matches("wrapped for").count() == 1);
            Ok(())
        })?;
        // Past the next sweep of the flow table.
        thread::sleep(seconds(3));
        let _again = traffic::connect_from(&lab[Outside], from, to, Type::STREAM)?;
        new.accept().context("a port that is used again keeps its terminating backend")?;
        listening.send(b"?")?;
        server.recv(&mut [0]).context("a quiet UDP client has lost its backend")?;
        // As under kube-proxy, an open connection outlives its endpoint.
        set_own_servers(&web, &[A1.into()])?;
        patiently("the removal", || {
            ensure!(!socklb(lab, "explain lab/web", 0)?.contains("terminating"));
            Ok(())
        })?;
        let sending = thread::spawn(move || answering.write_all(&vec![0; 1 << 20]));
        assert_eq!(half_closed.read_to_end(&mut Vec::new())?, 1 << 20);
        Ok(sending.join().expect("the server panicked")?)
    })
}

#[test]
fn a_port_that_is_used_again_is_hashed_again() -> Result<()> {
    in_lab(|lab| {
        let web = own_service(lab)?;
        let (_agents, to) = (start_dsr(lab, &Place::NODES, &[])?, web.balancer(Family::V4));
        let (old, new) =
            (traffic::listen(&lab[B1], OWN_PORT)?, traffic::listen(&lab[A1], OWN_PORT)?);
        let dial = |port| {
            let from = SocketAddr::new(Outside.address(Family::V4), port);
            traffic::connect_from(&lab[Outside], from, to, Type::STREAM)
        };
        let ports = 20_000..20_020;
        for port in ports.clone() {
            let reset = dial(port)?;
            SockRef::from(&old.accept()?.0).set_linger(Some(seconds(0)))?;
            assert!((&reset).read(&mut [0]).is_err());
        }
        set_own_servers(&web, &[B1.into(), A1.into()])?;
        let added = A1.address(Family::V4).to_string();
        patiently("the new backend", || has(&socklb(lab, "services", 0)?, &added))?;
        let _again = ports.map(dial).collect::<Result<Vec<_>, _>>()?;
        new.accept().map(drop).context("each has kept its last connection's backend")
    })
}

#[test]
fn connections_with_affinity_survive_a_move_to_another_node() -> Result<()> {
    in_lab(|lab| {
        let spec = json!({"sessionAffinity": "ClientIP"});
        let add = |it| lab.api.balanced(&format!("web{it}"), it, spec.clone(), &Place::PODS);
        let services = (1..=6).map(add).collect::<Result<Vec<_>>>()?;
        let _agents = start_dsr(lab, &Place::NODES, &[])?;
        let dial = |service: &Service| Ok(open(lab, service.balancer(Family::V4))?.0);
        let streams = services.iter().cycle().take(24).map(dial).collect::<Result<Vec<_>>>()?;
        lab[Outside]
            .ip(&format!("route replace 198.18.0.0/16 via {}", NodeB.address(Family::V4)))?;
        // So node-b first sees another port than node-a did.
        streams.iter().rev().try_for_each(traffic::echo)?;
        assert_has(&socklb(lab, "explain lab/web1", 0)?, &["by a hash of its address, keeping"]);
        Ok(())
    })
}
