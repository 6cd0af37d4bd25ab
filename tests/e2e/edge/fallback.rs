//! When direct server return gives way to direct forwarding, and when it must not.

use std::{
    io::{Read as _, Write as _},
    net::{IpAddr, Shutdown},
    thread,
};

use anyhow::Context as _;
use lab::throughout;
use serde_json::Value;
use socket2::{Domain, Type};

use super::*;
use crate::{
    commands::{socklb, trace::traced},
    fixture::*,
    growth::await_metric,
};

const TRIED: &str = "socklb_backend_attempts_total{outcome=\"tried\",protocol=\"TCP\"}";
const FAILS: &str = "direct server return by 172.30.0.12 fails";

/// The outside client's two addresses.
const CLIENTS: [u8; 2] = [100, 101];

fn add_second_client(lab: &Lab) -> Result<()> {
    lab[Outside].ip(&format!("addr add {}/24 dev eth0", Family::V4.underlay(CLIENTS[1])))
}

/// Waits through several SYNs. Returns the address that the backend sees.
fn connect(lab: &Lab, client: u8, to: SocketAddr) -> Result<IpAddr> {
    let socket = lab[Outside].socket(Domain::IPV4, Type::STREAM)?;
    socket.bind(&SocketAddr::new(Family::V4.underlay(client), 0).into())?;
    socket.connect_timeout(&to.into(), 10 * PATIENCE)?;
    socket.set_read_timeout(Some(PATIENCE))?;
    let stream = socket.into();
    let answer = traffic::greeting(&stream)?;
    traffic::echo(&stream)?;
    Ok(answer.client.ip())
}

/// Connects from both addresses, three times each and all at once.
fn connect_all(
    lab: &Lab,
    to: SocketAddr,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<Vec<IpAddr>> {
    thread::scope(|scope| {
        let dial = |client| scope.spawn(move || connect(lab, client, to));
        let clients = Vec::from_iter(CLIENTS.repeat(3).into_iter().map(dial));
        meanwhile()?;
        clients.into_iter().map(|it| it.join().expect("a client panicked")).collect()
    })
}

/// Replaces the host's one rule for what it receives.
fn receive_by(lab: &Lab, host: Place, rule: &str) -> Result<()> {
    lab[host].nft(&format!("table inet loss\ndelete table inet loss\ntable inet loss {{\nset seen {{ type inet_service; flags dynamic; }}\nchain in {{\ntype filter hook input priority 0\n{rule}\n}}\n}}"))
}

#[test]
fn lost_and_late_answers_reset_no_connection_and_suspend_nothing() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let (agents, to) = (start_dsr(lab, &Place::NODES, &[])?, web.balancer(Family::V4));
        let own = Vec::from_iter(CLIENTS.repeat(3).into_iter().map(|it| Family::V4.underlay(it)));
        add_second_client(lab)?;

        receive_by(lab, Outside, "tcp sport 80 tcp dport != @seen add @seen { tcp dport } drop")?;
        assert_eq!(connect_all(lab, to, || Ok(())).context("a lost SYN-ACK")?, own);

        // The backend then has each SYN both ways, and the client hears the wrapped one's answer.
        check_sources(lab, NodeA)?;
        receive_by(lab, Outside, "tcp sport 80 drop")?;
        let late = connect_all(lab, to, || {
            await_metric(&agents[0], &decisions("direct"), |count| count == 6.0)?;
            receive_by(lab, Outside, "")
        });
        assert_eq!(late.context("a late SYN-ACK")?, own);
        await_metric(&agents[0], &decisions("wrapped_answered"), |count| count == 12.0)?;
        lab[Control].nft("delete table netdev sources")?;

        // As with a full queue, that has room again just when the SYNs come unwrapped.
        receive_by(lab, B1, &format!("ip saddr {{ {}, {} }} drop", own[0], own[1]))?;
        assert_eq!(connect_all(lab, to, || Ok(()))?, [NodeA.address(Family::V4); 6]);
        receive_by(lab, B1, "")?;
        assert_has(&socklb(lab, "doctor", 0)?, &["no node's fail"]);
        is_seen_as(lab, to, Outside)
    })
}

#[test]
fn a_fallback_whose_client_is_first_heard_closing_gets_its_whole_answer() -> Result<()> {
    const LENGTH: usize = 20 << 20;
    in_lab(|lab| {
        let web = own_service(lab)?;
        let (_agents, to) = (start_dsr(lab, &Place::NODES, &[])?, web.balancer(Family::V4));
        let listener = traffic::listen(&lab[B1], OWN_PORT)?;
        check_sources(lab, NodeB)?;
        lab[Outside].nft("table inet mute {\nchain out {\ntype filter hook output priority 0\ntcp flags == ack drop\n}\n}")?;
        let mut client = traffic::connect_tcp(&lab[Outside], to, 4 * PATIENCE)?;
        client.shutdown(Shutdown::Write)?;
        let mut server = listener.accept()?.0;
        lab[Outside].nft("delete table inet mute")?;
        // Slow acknowledgements keep much in flight.
        lab[Outside].sh("tc qdisc add dev eth0 root tbf rate 2mbit burst 2000 latency 1s")?;
        let sending = thread::spawn(move || server.write_all(&vec![0; LENGTH]));
        assert_eq!(client.read_to_end(&mut Vec::new())?, LENGTH);
        Ok(sending.join().expect("the server panicked")?)
    })
}

#[test]
fn a_network_that_drops_the_replies_is_reported_and_worked_around() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let (agents, to) = (start_dsr(lab, &Place::NODES, &[])?, web.balancer(Family::V4));
        assert_has(&socklb(lab, "doctor", 0)?, &["no TCP client has yet completed a wrapped"]);
        let socket = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
        traffic::ask_connected(&socket, to)?;
        let unverified = "only a TCP handshake can show";
        assert_has(&socklb(lab, "doctor", 0)?, &[unverified]);
        patiently("a warning", || has(&socklb(lab, "status", 0)?, unverified))?;
        let trace = traced(lab, "--count 1 --duration 20s", &|| open(lab, to).map(drop))?;
        assert_has(&trace, &["wrapped for the backend's node"]);
        let _open = open(lab, to)?;
        assert_has(&socklb(lab, "flows", 0)?, &["\ndsr ", "established  wrapped for 172.30.0.12"]);
        let json = socklb(lab, "flows --json", 0)?;
        assert_has(&json, &[r#""forwarding":"dsr""#, r#""wrappedFor":"172.30.0.12""#]);
        assert_has(&socklb(lab, "explain lab/web", 0)?, &["gets it wrapped and answers itself"]);
        assert_has(&socklb(lab, "doctor", 0)?, &["clients have heard other nodes' replies"]);
        // That shows nothing of another node, or of its other family.
        let other = web.balancer(Family::V6);
        traffic::ask_connected(&traffic::connect_udp(&lab[Outside], other, PATIENCE)?, other)?;
        let unheard = format!("UDP is wrapped for {}, and only", NodeB.address(Family::V6));
        assert_has(&socklb(lab, "doctor", 0)?, &[&unheard]);

        // To node-a, a client that never completes its handshake must not look like a dead backend.
        let tried = || agents[0].metric(TRIED);
        let before =
            await_metric(&agents[0], TRIED, |count| count == 2.0).and_then(|()| tried())?;
        lab[Outside].nft("table inet deaf {\nchain in {\ntype filter hook input priority 0\ntcp sport 80 drop\n}\n}")?;
        assert!(traffic::connect_tcp(&lab[Outside], to, PATIENCE / 20).is_err());
        lab[Outside].nft("delete table inet deaf")?;
        throughout("the attempts", seconds(2), || {
            ensure!(tried()? == before, "it was counted");
            Ok(())
        })?;

        check_sources(lab, NodeB)?;
        // Each waits for a later SYN, and none fails.
        let trace = traced(lab, "--count 2 --duration 60s", &|| {
            for _ in 0..3 {
                assert_eq!(connect(lab, CLIENTS[0], to)?, NodeA.address(Family::V4));
            }
            Ok(())
        })?;
        assert_has(&trace, &["the SYN was sent again unwrapped"]);
        await_event(lab, "DirectReturnFails", FAILS)?;
        for (command, code) in [("status", 0), ("doctor", 0), ("explain lab/web", 5)] {
            assert_has(&socklb(lab, command, code)?, &[FAILS]);
        }
        // One client may only be denied by a policy, so it takes another to suspend the address.
        let wrapped = agents[0].metric(&decisions("wrapped"))?;
        add_second_client(lab)?;
        connect(lab, CLIENTS[1], to)?;
        traffic::ask_connected(&socket, to)?;
        is_seen_as(lab, to, NodeA)?;
        await_metric(&agents[0], &decisions("wrapped_unanswered"), |count| count == 4.0)?;
        assert_eq!(agents[0].metric(&decisions("wrapped"))?, wrapped + 1.0);

        // The cause may be one Service's policy, so no other address is suspended with it.
        lab[Control].nft("delete table netdev sources")?;
        is_seen_as(lab, web.external_ip(Family::V4), Outside)?;
        assert_has(&socklb(lab, "doctor", 0)?, &[&format!("{FAILS} for {},", to.ip())]);
        if sized([0, 0, 1]) == 1 {
            patiently("the next trial", || is_seen_as(lab, to, Outside))?;
        }
        annotate(&web, "socklb/forwarding", "direct")?;
        patiently("the annotation", || is_seen_as(lab, other, NodeA))?;
        patiently("the warning's end", || {
            ensure!(!socklb(lab, "doctor", 0)?.contains(FAILS), "it is still there");
            Ok(())
        })
    })
}

#[test]
fn nodes_may_talk_by_a_closed_interface_and_a_narrow_link_between_them_is_reported() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let to = web.balancer(Family::V4);
        lab[NodeB].ip("link add public type veth peer name far\naddr add 192.0.2.1/24 dev public\nlink set public up")?;
        let _agents = [
            lab.start_agent(NodeA, &[DSR])?,
            lab.start_agent(NodeB, &[DSR, "--interfaces=public"])?,
        ];
        Place::NODES.into_iter().try_for_each(|node| await_unwrapping(lab, node, 2))?;
        is_seen_as(lab, to, Outside)?;

        lab.add_third_node()?;
        let [node, router] = [NodeB, NodeC].map(|it| it.address(Family::V4));
        lab[NodeC].ip(&format!("route add {node} dev eth0 mtu lock 1300"))?;
        lab[NodeA].ip(&format!("route add {node} via {router}"))?;
        traffic::connect_udp(&lab[Outside], to, PATIENCE)?.send(&[0; 1400])?;
        await_event(lab, "DirectReturnFails", FAILS)?;
        is_seen_as(lab, to, NodeA)
    })
}
