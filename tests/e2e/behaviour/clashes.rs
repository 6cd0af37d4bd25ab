//! A connection whose tuple after DNAT is already another's.

use std::{
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family,
    Place::{self, *},
    objects::tcp_and_udp,
    traffic::{self, connect_from},
};
use serde_json::{Value, json};
use socket2::Type;

use super::{scene::*, strays::is_reset};

super::cases![
    a_direct_connection_to_the_node_survives_one_by_a_service,
    another_nodes_masqueraded_connection_survives_that_nodes_own,
    a_moved_connection_is_reset_though_its_new_node_has_used_its_port,
    a_direct_connection_to_a_pod_does_not_hang_beside_a_local_one,
    a_udp_server_reaches_itself_from_the_port_that_it_serves,
];

/// It ends with a reset, so that its port is free at once. `port` must lie outside the ephemeral
/// range, where an earlier case may have left a socket in TIME_WAIT.
fn open(scene: &Scene, client: Place, port: u16, to: SocketAddr) -> Result<TcpStream> {
    let from = SocketAddr::new(client.address(Family::of(to)), port);
    let socket = connect_from(&scene.lab[client], from, to, Type::STREAM)?;
    socket.set_linger(Some(Duration::ZERO))?;
    let stream = socket.into();
    traffic::greeting(&stream).with_context(|| format!("from {from} to {to}"))?;
    Ok(stream)
}

fn a_direct_connection_to_the_node_survives_one_by_a_service(scene: &Scene) -> Result<()> {
    // The last pair's first port is the one that socklb would choose for its second.
    for (policy, direct_port, port) in
        [("Local", 61_001, 61_001), ("Cluster", 720, 720), ("Cluster", 4074, 61_002)]
    {
        let service = scene.balanced(json!({"externalTrafficPolicy": policy}), &[NodeA])?;
        for family in Family::BOTH {
            let server = SocketAddr::new(NodeA.address(family), traffic::PORT);
            let direct = open(scene, Outside, direct_port, server)?;
            let _second = open(scene, Outside, port, service.balancer(family))?;
            traffic::echo(&direct).with_context(|| format!("from {direct_port} to {server}"))?;
        }
    }
    Ok(())
}

/// An outside client comes in by node-b, and then node-b dials node-a from the same port.
fn another_nodes_masqueraded_connection_survives_that_nodes_own(scene: &Scene) -> Result<()> {
    let service = scene.balanced(Value::Null, &[A1])?;
    Family::BOTH.into_iter().try_for_each(|family| {
        let first = open(scene, Outside, 61_003, service.node_port(NodeB, family))?;
        let _second = open(scene, NodeB, 61_003, service.node_port(NodeA, family))?;
        traffic::echo(&first).with_context(|| format!("over {family:?}"))
    })
}

/// node-b masquerades it to the tuple that node-a has given to node-b's own connection.
fn a_moved_connection_is_reset_though_its_new_node_has_used_its_port(scene: &Scene) -> Result<()> {
    let service = scene.balanced(Value::Null, &[A1])?;
    let pair = |family| {
        let own = open(scene, NodeB, 61_004, service.node_port(NodeA, family))?;
        anyhow::Ok((own, open(scene, Outside, 61_004, service.balancer(family))?))
    };
    let pairs = Family::BOTH.into_iter().map(pair).collect::<Result<Vec<_>>>()?;
    let route = |it| format!("route add {} via {}", service.balancer(it).ip(), NodeB.address(it));
    scene.with_ip(Outside, route, || {
        pairs.iter().try_for_each(|(own, moved)| {
            is_reset(moved)?;
            traffic::echo(own).with_context(|| format!("{own:?}"))
        })
    })
}

fn a_direct_connection_to_a_pod_does_not_hang_beside_a_local_one(scene: &Scene) -> Result<()> {
    let service = scene.balanced(json!({"externalTrafficPolicy": "Local"}), &[A1])?;
    let is_lost = scene.differs("direct connections from that port are not tracked", true, false);
    let check = |family| {
        let pod = SocketAddr::new(A1.address(family), traffic::PORT);
        let direct = open(scene, Outside, 61_005, pod)?;
        let second = open(scene, Outside, 61_005, service.balancer(family))?;
        if is_lost {
            is_reset(&direct)?;
        } else {
            traffic::echo(&direct).with_context(|| format!("{direct:?}"))?;
        }
        traffic::echo(&second).with_context(|| format!("{second:?}"))
    };
    let route = |it| format!("route add {} via {}", A1.address(it), NodeA.address(it));
    scene.with_ip(Outside, route, || Family::BOTH.into_iter().try_for_each(check))
}

/// As SIP and gossip servers do.
fn a_udp_server_reaches_itself_from_the_port_that_it_serves(scene: &Scene) -> Result<()> {
    let service = scene.balanced(Value::Null, &[A1])?;
    service.set_slices("main", tcp_and_udp(7003), &[A1])?;
    scene.settle()?;
    for family in Family::BOTH {
        let (server, to) = (scene.udp_server(A1, family, 7003)?, service.frontend(family));
        server.send_to(b"?", to)?;
        server.send_to(b"!", server.recv_from(&mut [0])?.1)?;
        let source = server.recv_from(&mut [0])?.1;
        ensure!(source == to, "the reply from {to} came from {source}");
    }
    Ok(())
}
