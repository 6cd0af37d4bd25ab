//! The move from kube-proxy and back, by the steps of docs/install.md.

use std::{
    collections::VecDeque,
    net::{SocketAddr, TcpStream, UdpSocket},
    ops::Range,
    sync::Mutex,
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family, KubeProxyMode, Lab,
    Place::{self, *},
    PodNetwork, Process,
    objects::{Service, node_path},
    patiently,
    traffic::{self, Answer, PATIENCE},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use socket2::Type;

use crate::{fixture::*, node::await_node};

/// Each client, and what it dials.
fn ways(web: &Service) -> Vec<(Place, SocketAddr)> {
    let inside = Family::BOTH
        .into_iter()
        .flat_map(|it| [A1, NodeA].map(|client| (client, web.frontend(it))));
    inside.chain(web.external_frontends().into_iter().map(|to| (Outside, to))).collect()
}

fn open(lab: &Lab, ways: &[(Place, SocketAddr)]) -> Result<Vec<TcpStream>> {
    let open = |&(client, to): &(Place, SocketAddr)| {
        let stream = traffic::connect_tcp(&lab[client], to, PATIENCE);
        stream
            .and_then(|it| traffic::greeting(&it).map(|_| it))
            .with_context(|| format!("{client} to {to}"))
    };
    ways.iter().map(open).collect()
}

fn still_work(streams: &[TcpStream]) -> Result<()> {
    streams.iter().try_for_each(|it| traffic::echo(it).with_context(|| format!("{it:?}")))
}

/// From outside, each with its first answer.
fn open_udp_flows(
    lab: &Lab,
    web: &Service,
    backends: [Place; 2],
) -> Result<Vec<(UdpSocket, Answer)>> {
    let open = |to| {
        let socket = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
        Ok(traffic::ask_connected(&socket, to).map(|answer| (socket, answer))?)
    };
    let flows = web
        .external_frontends()
        .into_iter()
        .cycle()
        .take(24)
        .map(open)
        .collect::<Result<Vec<_>>>()?;
    ensure!(backends.iter().all(|backend| flows.iter().any(|(_, it)| it.place == *backend)));
    Ok(flows)
}

fn keep_backends(lab: &Lab, flows: &[(UdpSocket, Answer)]) -> Result<()> {
    flows.iter().try_for_each(|(socket, first)| {
        let ask = || traffic::ask_connected(socket, socket.peer_addr()?);
        // A CNI that masquerades picks a new port, and loses a reply that is under way as the flow passes to us.
        let is_masked = lab.pods == PodNetwork::Overlay;
        let answer = if is_masked { ask().or_else(|_| ask()) } else { ask() }
            .with_context(|| format!("{first:?}"))?;
        let is_kept = answer == *first || (is_masked && answer.place == first.place);
        ensure!(is_kept, "a UDP flow was {first:?}, and is {answer:?}");
        Ok(())
    })
}

fn start_kube_proxy(lab: &Lab, mode: KubeProxyMode, web: &Service) -> Result<Process> {
    let proxy = lab.start_kube_proxy(NodeA, mode, &["--nodeport-addresses=0.0.0.0/0,::/0"])?;
    patiently("kube-proxy's rules", || {
        let rules = lab[NodeA].sh("nft list ruleset")?;
        Family::BOTH.into_iter().try_for_each(|it| has(&rules, &web.frontend(it).ip().to_string()))
    })?;
    Ok(proxy)
}

/// Its rules stay.
fn stop_kube_proxy(proxy: &mut Process) -> Result<()> {
    proxy.signal(Signal::SIGTERM)?;
    patiently("kube-proxy to end", || proxy.exited()?.context("it runs")).map(drop)
}

fn socklb(lab: &Lab, command: &str) -> Result<String> {
    let (socklb, kubeconfig) = (lab::built(lab::SOCKLB_VARIABLE)?, lab.kubeconfig("socklb"));
    lab[NodeA].sh(&format!(
        "{} {command} --kubeconfig {} --hostname-override node-a",
        socklb.display(),
        kubeconfig.display()
    ))
}

fn there_and_back(pods: PodNetwork, mode: KubeProxyMode) -> Result<()> {
    in_lab_on(pods, |lab| {
        // As CNIs have one. Netfilter goes on translating old connections only while some NAT rule is left.
        lab[NodeA].nft("table inet cni {\nchain out {\ntype nat hook postrouting priority srcnat\noifname internet masquerade\n}\n}")?;
        let web = lab.api.balanced("web", 1, Value::Null, &[A2, B1])?;
        let ways = ways(&web);
        let mut kube_proxy = start_kube_proxy(lab, mode, &web)?;
        let old = patiently("kube-proxy", || open(lab, &ways))?;
        let sockets = ways
            .iter()
            .map(|&(client, to)| Ok((traffic::connect_udp(&lab[client], to, PATIENCE / 6)?, to)));
        let sockets = sockets.collect::<Result<Vec<_>>>()?;
        let follows = |backend| {
            web.set_backends(&[backend])?;
            patiently("traffic to follow", || {
                ways.iter().try_for_each(|&(client, to)| {
                    traffic::expect_backends(&lab[client], to, &[backend])
                })?;
                sockets.iter().try_for_each(|(socket, to)| {
                    ensure!(
                        traffic::ask_connected(socket, *to)?.place == backend,
                        "{socket:?} has not moved"
                    );
                    Ok(())
                })
            })
        };
        follows(B1)?;
        web.set_backends(&[A2, B1])?;

        let flows = patiently("both backends", || open_udp_flows(lab, &web, [A2, B1]))?;

        let round = || open(lab, &ways).and_then(|_| still_work(&old));
        let mut agent = under_traffic(
            "the move",
            || round().and_then(|()| keep_backends(lab, &flows)),
            || {
                has(&socklb(lab, "doctor")?, "kube-proxy has 0.0.0.0:10256")?;
                stop_kube_proxy(&mut kube_proxy)?;
                let agent = lab.start_agent(NodeA, &[])?;
                await_pods(&agent, 2)?;
                ensure!(lab.socklb(NodeA)?.arg("status").output()?.status.success());
                has(&socklb(lab, "doctor")?, "kube-proxy --cleanup")?;
                // It fails for IPVS, which it cannot look at here.
                lab[NodeA].sh("kube-proxy --cleanup || true")?;
                has(&socklb(lab, "doctor")?, "it does not run, and has left nothing")?;
                Ok(agent)
            },
        )?;
        follows(B2)?;

        let inside = open(
            lab,
            &Vec::from_iter(ways.iter().copied().filter(|(client, _)| *client != Outside)),
        )?;
        let _kube_proxy = under_traffic(
            "the way back",
            || round().and(still_work(&inside)),
            || {
                await_node(lab, None, false)?;
                agent.signal(Signal::SIGTERM)?;
                agent.exit_code(seconds(5))?;
                let taints = json!([{"key": "theirs", "effect": "NoSchedule"}, {"key": "socklb/unavailable", "effect": "NoSchedule"}]);
                lab.api.patch(&node_path(NodeA), &json!({"spec": {"taints": taints}}))?;
                let kube_proxy = start_kube_proxy(lab, mode, &web)?;
                let said = socklb(lab, "cleanup")?;
                ensure!(said.contains("Removed") && !said.contains("Could not"), "{said}");
                Ok(kube_proxy)
            },
        )?;
        let node = lab.api.get(&node_path(NodeA))?;
        assert_eq!(node["spec"]["taints"], json!([{"key": "theirs", "effect": "NoSchedule"}]));
        assert_eq!(node["status"]["conditions"].as_array().map(Vec::len), Some(1), "{node}");
        assert_eq!(crate::bpftool::attached(lab)?, [""; 0]);
        follows(A2)
    })
}

#[test]
fn from_iptables_and_back_with_no_failed_connection() -> Result<()> {
    there_and_back(PodNetwork::Overlay, KubeProxyMode::Iptables)
}

#[test]
fn from_nftables_and_back_with_no_failed_connection() -> Result<()> {
    there_and_back(PodNetwork::Routed, KubeProxyMode::Nftables)
}

/// kube-proxy masquerades neither, and only the first is the packet path's to carry on.
#[test]
fn udp_flows_to_the_nodes_own_server_are_taken_over_and_a_pods_are_not() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[NodeA, B1])?;
        let local =
            lab.api.balanced("local", 2, json!({"externalTrafficPolicy": "Local"}), &[A2])?;
        let mut kube_proxy = start_kube_proxy(lab, newest_kube_proxy_mode(), &local)?;
        let flows = patiently("both backends", || open_udp_flows(lab, &web, [NodeA, B1]))?;
        let pods = Family::BOTH.map(|family| {
            let to = local.balancer(family);
            let socket = traffic::udp_socket(&lab[A1], to, PATIENCE)?;
            anyhow::Ok(traffic::ask_udp(&socket, to).map(|_| socket)?)
        });
        stop_kube_proxy(&mut kube_proxy)?;
        let agent = lab.start_agent(NodeA, &[])?;
        await_pods(&agent, 2)?;

        for (socket, first) in &flows {
            let answer = traffic::ask_connected(socket, socket.peer_addr()?)?;
            ensure!(answer.place == first.place, "a UDP flow was {first:?}, and is {answer:?}");
        }
        Family::BOTH.into_iter().zip(pods).try_for_each(|(family, socket)| {
            let backend = SocketAddr::new(A2.address(family), traffic::PORT);
            Ok(traffic::ask_udp(&socket?, backend).map(drop)?)
        })
    })
}

/// kube-proxy, the CNI and the node's sockets may each be given a port that one of our flows holds.
#[test]
fn replies_reach_whoever_is_given_one_of_our_ports_during_the_drain() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        let held = Family::BOTH.map(|family| {
            let to = web.balancer(family);
            let closed = traffic::ask_tcp(&lab[Outside], to, PATIENCE)?;
            let socket = traffic::udp_socket(&lab[Outside], to, PATIENCE)?;
            let open = traffic::ask_udp(&socket, to)?;
            anyhow::Ok((
                closed.client,
                open.client,
                SocketAddr::new(B1.address(family), traffic::PORT),
            ))
        });
        drop(agent);
        let mut command = lab.socklb(NodeA)?;
        command.args(["cleanup", "--drain=8s"]);
        let mut cleanup = Process::spawn(command, lab.sandbox.log("cleanup"))?;
        patiently("the drain", || is_unserved(lab, &web))?;

        let dial = |(tcp_source, udp_source, backend)| {
            let stream = traffic::connect_from(&lab[NodeA], tcp_source, backend, Type::STREAM);
            let stream = TcpStream::from(stream.context("TCP")?);
            ensure!(
                traffic::greeting(&stream)?.client == tcp_source,
                "a closed flow kept its port"
            );
            let socket = traffic::connect_from(&lab[NodeA], udp_source, backend, Type::DGRAM)?;
            traffic::ask_connected(&socket.into(), backend).context("UDP")?;
            Ok(stream)
        };
        let streams = held.into_iter().map(|it| dial(it?)).collect::<Result<Vec<_>>>()?;
        ensure!(cleanup.exited()?.is_none(), "the drain ended too soon to show anything");
        assert_eq!(cleanup.exit_code(seconds(30))?, 0);
        still_work(&streams)
    })
}

/// Some end between the agent's reading of conntrack and the moment that its hooks see them.
#[test]
fn the_ports_of_connections_that_end_during_the_move_can_be_used_again() -> Result<()> {
    const PORTS: Range<u16> = 10_000..30_000;
    const OPEN_AT_ONCE: usize = 20;
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let mut kube_proxy = start_kube_proxy(lab, newest_kube_proxy_mode(), &web)?;
        let to = web.balancer(Family::V4);
        let dial = |port| {
            let from = SocketAddr::new(Outside.address(Family::V4), port);
            let socket = traffic::connect_from(&lab[Outside], from, to, Type::STREAM)
                .with_context(|| format!("from port {port}"))?;
            // A reset leaves no TIME_WAIT to keep the port.
            socket.set_linger(Some(Duration::ZERO))?;
            let stream = TcpStream::from(socket);
            anyhow::Ok(traffic::greeting(&stream).map(|_| stream)?)
        };
        patiently("kube-proxy", || traffic::ask_tcp(&lab[Outside], to, PATIENCE))?;
        stop_kube_proxy(&mut kube_proxy)?;

        let churn = Mutex::new((PORTS, VecDeque::new()));
        let round = || {
            let (unused, open) = &mut *churn.lock().unwrap();
            open.push_front(dial(unused.next().context("the ports have run out")?)?);
            open.truncate(OPEN_AT_ONCE);
            thread::sleep(Duration::from_micros(500));
            Ok(())
        };
        let _agent = under_traffic("the move", round, || lab.start_agent(NodeA, &[]))?;
        let (unused, _) = churn.into_inner().unwrap();
        lab[NodeA].sh("kube-proxy --cleanup || true")?;
        (PORTS.start..unused.start).try_for_each(|port| dial(port).map(drop))
    })
}

/// Netfilter or another node chose their source ports, so none of this node's sockets holds one.
#[test]
fn connections_that_are_older_than_the_agent_keep_their_ports() -> Result<()> {
    const OUR_PORTS: Range<u16> = 1024..30_000;
    const PODS_PORT: u16 = 5000;
    const OTHER_NODES_PORT: u16 = 6000;
    const FREE_PORT: u16 = 7000;
    in_lab(|lab| {
        let remote = lab.api.balanced("remote", 1, Value::Null, &[B1])?;
        let local = lab.api.balanced("local", 2, Value::Null, &[A2])?;
        let mut kube_proxy = start_kube_proxy(lab, newest_kube_proxy_mode(), &local)?;
        let [v4, v6] = Family::BOTH.map(|family| A1.address(family));
        lab[NodeA].nft(&format!(
            "table inet cni {{\nchain out {{\ntype nat hook postrouting priority srcnat\nip saddr {v4} masquerade\nip6 saddr {v6} masquerade\n}}\n}}"
        ))?;
        let dial = |client: Place, port, to| {
            let from = SocketAddr::new(client.address(Family::of(to)), port);
            let stream = traffic::connect_from(&lab[client], from, to, Type::STREAM)?.into();
            anyhow::Ok((traffic::greeting(&stream)?.client.port(), stream))
        };
        // Each old connection, with the client and frontend of a new one that could get its tuple.
        let mut old = Vec::new();
        for family in Family::BOTH {
            let pod = |place: Place| SocketAddr::new(place.address(family), traffic::PORT);
            let pods = dial(A1, PODS_PORT, pod(B1))?;
            let nodes_own = patiently("kube-proxy to draw one of our ports", || {
                let (port, stream) = dial(NodeA, 0, remote.frontend(family))?;
                ensure!(OUR_PORTS.contains(&port) && port != FREE_PORT);
                Ok((port, stream))
            })?;
            old.extend([
                (nodes_own, Outside, remote.balancer(family)),
                (pods, Outside, remote.balancer(family)),
                (dial(NodeB, OTHER_NODES_PORT, pod(A2))?, NodeB, local.node_port(NodeA, family)),
            ]);
        }
        stop_kube_proxy(&mut kube_proxy)?;
        let agent = lab.start_agent(NodeA, &[])?;
        await_pods(&agent, 2)?;

        let asking_for = |port| port - OUR_PORTS.start + OUR_PORTS.len() as u16;
        let (given, _) = dial(Outside, asking_for(FREE_PORT), remote.balancer(Family::V4))?;
        assert_eq!(given, FREE_PORT, "the new connections would not try the old ones' ports");
        let broken = old.iter().filter_map(|((port, stream), client, to)| {
            let new = dial(*client, asking_for(*port), *to);
            let error = new.and_then(|_| Ok(traffic::echo(stream)?)).err()?;
            Some(format!("{stream:?}: {error}"))
        });
        assert_eq!(Vec::from_iter(broken), [""; 0]);
        Ok(())
    })
}
