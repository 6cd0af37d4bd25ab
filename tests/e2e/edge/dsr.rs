//! `--forwarding=dsr`.

use std::{io::ErrorKind, net::SocketAddr};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family, Lab,
    Place::{self, *},
    objects::{Endpoint, PORT},
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use super::*;
use crate::{fixture::*, growth::await_metric, packets::transfers::echo_megabytes, routers::Ecmp};

#[test]
fn the_backend_sees_the_client_and_its_own_node_answers() -> Result<()> {
    networks().iter().try_for_each(|&pods| {
        in_lab_on(pods, |lab| {
            let web = lab.api.balanced("web", 1, Value::Null, &[B1, B2])?;
            let _agents = start_dsr(lab, &Place::NODES, &[])?;
            lab.drop_invalid_packets()?;
            check_sources(lab, NodeA)?;
            is_exposed(lab, &web, &[B1, B2])?;
            for family in Family::BOTH {
                for to in [web.balancer(family), web.external_ip(family)] {
                    (0..4).try_for_each(|_| is_seen_as(lab, to, Outside))?;
                }
                let by_node_port = open(lab, web.node_port(NodeA, family))?.1.client;
                assert_ne!(by_node_port.ip(), Outside.address(family));
            }
            Ok(())
        })
        .with_context(|| format!("on {pods:?}"))
    })
}

/// Opens 100 connections through three nodes, to backends on two, and loses the third. Returns how
/// many the third had been masquerading, and how many are then reset.
fn lose_a_node(lab: &Lab) -> Result<[usize; 2]> {
    let addresses = Family::BOTH.map(|family| family.external(2, 1));
    let mut ecmp = Ecmp::start(lab, &[NodeA, NodeB, NodeC], addresses)?;
    // As MetalLB does not, and other speakers do.
    addresses.iter().try_for_each(|it| lab[NodeB].ip(&format!("addr add {it} dev lo")))?;
    let dial = |number: usize| open(lab, SocketAddr::new(addresses[number % 2], PORT));
    let open = (0..100).map(dial).collect::<Result<Vec<_>>>()?;
    let is_masqueraded = |client: SocketAddr| client.ip() == NodeC.address(Family::of(client));
    let masqueraded = open.iter().filter(|(_, answer)| is_masqueraded(answer.client)).count();
    ecmp.withdraw(NodeC)?;
    lab.set_connected(NodeC, false)?;
    let mut reset = 0;
    for (stream, _) in &open {
        match traffic::echo(stream) {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => reset += 1,
            other => other?,
        }
    }
    Ok([masqueraded, reset])
}

#[test]
fn with_flow_hash_connections_survive_the_node_that_they_came_in_by() -> Result<()> {
    in_lab(|lab| {
        lab.add_third_node()?;
        lab.api.balanced("web", 1, Value::Null, &Place::PODS)?;
        let agents = start_dsr(lab, &[NodeA, NodeB, NodeC], &["--balance=flow-hash"])?;
        assert_eq!(lose_a_node(lab)?, [0, 0]);
        await_metric(&agents[2], &decisions("wrapped_answered"), |count| count >= 10.0)
    })
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn under_kube_proxy_all_that_moved_are_reset() -> Result<()> {
    in_lab(|lab| {
        lab.add_third_node()?;
        let web = lab.api.balanced("web", 1, Value::Null, &Place::PODS)?;
        let start = |node| {
            let proxy = lab.start_kube_proxy(node, newest_kube_proxy_mode(), &[])?;
            let to = Family::BOTH.map(|it| web.node_port(node, it));
            patiently("kube-proxy", || to.iter().try_for_each(|&to| open(lab, to).map(drop)))?;
            anyhow::Ok(proxy)
        };
        let _proxies = [start(NodeA)?, start(NodeB)?, start(NodeC)?];
        let [masqueraded, reset] = lose_a_node(lab)?;
        ensure!(masqueraded >= 10 && reset >= masqueraded, "{reset} were reset, of {masqueraded}");
        Ok(())
    })
}

#[test]
fn uploads_and_large_datagrams_arrive_intact_with_offloads_on_and_off() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let agents = start_dsr(lab, &Place::NODES, &[])?;
        // The third has a device complete, for a packet in two parts, what its sender left to it.
        for (clients, nodes) in [("on", "on"), ("off", "off"), ("on", "off")] {
            for (place, devices, state) in
                [(Outside, "eth0", clients), (NodeA, "eth0", nodes), (NodeB, "eth0 b1", nodes)]
            {
                lab[place].sh(&format!("for it in {devices}; do ethtool -K $it rx {state} tx {state} gso {state} >/dev/null; done"))?;
            }
            for family in Family::BOTH {
                let (to, case) =
                    (web.balancer(family), format!("{family:?}, {clients} and {nodes}"));
                let full = family.pick(1472, 1452);
                for length in [full - 73, full - 51, full - 1, full, full + 1, 60_000] {
                    echo_datagram(lab, to, length)
                        .with_context(|| format!("{length} bytes, {case}"))?;
                }
                let (stream, answer) = open(lab, to)?;
                assert_eq!(answer.client, stream.local_addr()?);
                let largest = socket2::SockRef::from(&stream).tcp_mss()?;
                assert_eq!(largest, family.pick(1448 - 52, 1428 - 72), "{case}");
                echo_megabytes(&stream, sized([2, 100, 100]) as u8).context(case.clone())?;

                // A route that is narrower than the backend's own takes whole segments in two parts.
                let narrow = format!("{} dev eth0 mtu 1460", NodeB.address(family));
                lab[NodeA].ip(&format!("route add {narrow}"))?;
                echo_megabytes(&stream, 2).with_context(|| format!("a tight route, {case}"))?;
                lab[NodeA].ip(&format!("route del {narrow}"))?;
            }
        }
        for agent in &agents {
            assert_eq!(agent.metric(&decisions("dropped"))?, 0.0);
        }
        // Past that, the stack tells the client.
        for family in Family::BOTH {
            lab[NodeA]
                .ip(&format!("route add {} dev eth0 mtu lock 1300", NodeB.address(family)))?;
            lab[NodeA].ip(&format!(
                "route add {} via {} mtu lock 1300",
                B1.address(family),
                NodeB.address(family)
            ))?;
            echo_megabytes(&open(lab, web.balancer(family))?.0, 2).context("a narrow route")?;
        }
        Ok(())
    })
}

#[test]
fn the_mode_is_rolled_out_and_back_under_traffic() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let nowhere = [Endpoint(B2, json!({"nodeName": null}))];
        let foreign = lab.api.balanced("foreign", 2, Value::Null, &nowhere)?;
        let frontends = Family::BOTH.map(|family| web.balancer(family));
        let mut agents = [lab.start_agent(NodeA, &[])?, lab.start_agent(NodeB, &[])?];
        let (to, mut streams) = (frontends[0], Vec::new());
        let socket = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
        // What node-a wraps for includes itself, and stays as it was once it has left the mode.
        for (node, flags, unwrapping, seen) in [
            (NodeA, &[DSR][..], 1, NodeA),
            (NodeB, &[DSR], 2, Outside),
            (NodeB, &[], 1, NodeA),
            (NodeB, &[DSR], 2, Outside),
            (NodeA, &[], 2, NodeA),
        ] {
            let round = || {
                streams.iter().try_for_each(traffic::echo)?;
                traffic::ask_connected(&socket, to)?;
                // Sooner than a SYN is sent again.
                let patience = if sized([0, 1, 1]) == 0 { PATIENCE } else { PATIENCE / 4 };
                frontends
                    .iter()
                    .try_for_each(|&to| traffic::ask_tcp(&lab[Outside], to, patience).map(drop))?;
                std::thread::sleep(PATIENCE / 300);
                Ok(())
            };
            under_traffic(&format!("{node} with {flags:?}"), round, || {
                let agent = &mut agents[usize::from(node == NodeB)];
                agent.kill();
                *agent = lab.start_agent(node, flags)?;
                await_unwrapping(lab, NodeA, unwrapping)
            })?;
            for family in Family::BOTH {
                is_seen_as(lab, web.balancer(family), seen)?;
                is_seen_as(lab, foreign.balancer(family), NodeA)?;
                streams.push(open(lab, web.balancer(family))?.0);
            }
        }
        Ok(streams.iter().try_for_each(traffic::echo)?)
    })
}

#[test]
fn a_backend_learns_the_paths_mtu_by_whichever_node_the_error_comes() -> Result<()> {
    in_lab(|lab| {
        lab.add_third_node()?;
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let _agents = start_dsr(lab, &Place::NODES, &[])?;
        for family in Family::BOTH {
            let (to, client) = (web.balancer(family), Outside.address(family));
            // Node-c is a router on the way back, and knows the address by node-a.
            lab[NodeB].ip(&format!("route add {client} via {}", NodeC.address(family)))?;
            lab[NodeC].ip(&format!("route add {} via {}", to.ip(), NodeA.address(family)))?;
            for (entry, mtu) in [(NodeA, 1350), (NodeB, 1300)] {
                lab[NodeC].ip(&format!("route replace {client} dev eth0 mtu lock {mtu}"))?;
                lab[Outside].ip(&format!(
                    "route replace {} via {}",
                    to.ip(),
                    entry.address(family)
                ))?;
                echo_megabytes(&open(lab, to)?.0, 1).with_context(|| format!("{to} by {entry}"))?;
                assert_has(
                    &lab[B1].sh(&format!("ip route get {client}"))?,
                    &[&format!("mtu {mtu}")],
                );
            }
        }
        Ok(())
    })
}
