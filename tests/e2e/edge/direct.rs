//! `--forwarding=direct`. The behaviour table runs in this mode too.

use std::{io::ErrorKind, time::Duration};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family, Lab,
    Place::*,
    PodNetwork, patiently,
    traffic::{self, PATIENCE},
};
use serde_json::Value;
use socket2::{Domain, SockRef, Type};

use super::{DIRECT, annotate, decisions, echo_datagram, networks, open};
use crate::{
    commands::{socklb, trace::traced},
    fixture::*,
    growth::await_metric,
    packets::transfers::cross_a_smaller_mtu,
};

const SILENCE: Duration = Duration::from_millis(300);

/// Node-a drops, ahead of conntrack, whatever it is given for a backend or from one.
fn close_stack(lab: &Lab) -> Result<()> {
    lab[NodeA].nft("table inet closed {\nchain in {\ntype filter hook prerouting priority -500\nmeta l4proto { tcp, udp } th dport 8080 drop\nmeta l4proto { tcp, udp } th sport 8080 drop\n}\n}")
}

#[test]
fn only_remote_backends_of_services_that_allow_it_bypass_netfilter() -> Result<()> {
    networks().iter().try_for_each(|&pods| {
        in_lab_on(pods, |lab| {
            let remote = lab.api.balanced("remote", 1, Value::Null, &[B1, B2])?;
            let local = lab.api.balanced("local", 2, Value::Null, &[A2])?;
            let _agent = lab.start_agent(NodeA, &[DIRECT])?;
            let is_stopped = |to| {
                let tried = traffic::ask_tcp(&lab[Outside], to, SILENCE);
                ensure!(
                    tried.as_ref().is_err_and(|it| it.kind() == ErrorKind::TimedOut),
                    "{tried:?}"
                );
                Ok(())
            };
            is_exposed(lab, &local, &[A2])?;
            for to in Family::BOTH.map(|family| remote.balancer(family)) {
                // Across the overlay's smaller MTU, IPv6 must first tell the client.
                patiently("a large datagram", || echo_datagram(lab, to, 20_000))?;
            }
            close_stack(lab)?;
            is_exposed(lab, &remote, &[B1, B2])?;
            for to in remote.external_frontends() {
                echo_datagram(lab, to, 1000)?;
                if pods != PodNetwork::Overlay || to.is_ipv4() {
                    let socket = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
                    let first = traffic::ask_connected(&socket, to)?;
                    socket.send(&[0; 20_000])?;
                    assert_eq!(traffic::receive(&socket).context("fragments")?.0, first);
                }
            }
            is_stopped(local.balancer(Family::V4))?;

            let (stream, _) = open(lab, remote.balancer(Family::V6))?;
            let to = remote.balancer(Family::V4);
            let socket = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
            let first = traffic::ask_connected(&socket, to)?.place;
            annotate(&remote, "socklb/forwarding", "stack")?;
            patiently("the annotation", || is_stopped(remote.balancer(Family::V6)))?;
            socket.set_read_timeout(Some(SILENCE))?;
            ensure!(traffic::ask_connected(&socket, to).is_err(), "a UDP flow keeps its way");
            lab[NodeA].nft("delete table inet closed")?;
            socket.set_read_timeout(Some(PATIENCE))?;
            assert_eq!(traffic::ask_connected(&socket, to)?.place, first);
            Ok(traffic::echo(&stream)?)
        })
        .with_context(|| format!("on {pods:?}"))
    })
}

#[test]
fn a_hundred_megabytes_cross_a_smaller_mtu() -> Result<()> {
    cross_a_smaller_mtu(&[DIRECT])
}

#[test]
fn hops_are_counted_and_neighbours_and_routes_are_followed() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let _agent = lab.start_agent(NodeA, &[DIRECT])?;
        lab.add_third_node()?;
        for family in Family::BOTH {
            let to = web.balancer(family);
            // Node-a and node-b each take one.
            let connect = |hops| {
                let socket = lab[Outside].socket(Domain::for_address(to), Type::STREAM)?;
                match family {
                    Family::V4 => socket.set_ttl_v4(hops)?,
                    Family::V6 => socket.set_unicast_hops_v6(hops)?,
                }
                socket.connect_timeout(&to.into(), PATIENCE)
            };
            let expired = Err(ErrorKind::HostUnreachable);
            assert_eq!(
                [1, 2, 3].map(|it| connect(it).map_err(|it| it.kind())),
                [expired, expired, Ok(())]
            );

            let ((stream, _), node) = (open(lab, to)?, &lab[NodeA]);
            let socket = traffic::connect_udp(&lab[Outside], to, PATIENCE)?;
            let first = traffic::ask_connected(&socket, to)?;
            let all_goes_on = || {
                traffic::echo(&stream)?;
                ensure!(traffic::ask_connected(&socket, to)? == first, "the flow has moved");
                Ok(())
            };
            node.sh("ip neigh flush all")?;
            all_goes_on().context("with no neighbour")?;

            // A redirect to the link address in the table would never find it to be wrong.
            let (table, next) = (family.pick("ipv4", "ipv6"), NodeB.address(family));
            node.sysctl(&[
                (&format!("{table}/neigh/eth0/delay_first_probe_time"), "0"),
                (&format!("{table}/neigh/eth0/retrans_time_ms"), "50"),
            ])?;
            node.ip(&format!("neigh replace {next} lladdr 02:00:00:00:09:09 dev eth0 nud stale"))?;
            patiently("a stale neighbour", || traffic::echo(&stream))?;

            let (pod, third) = (B1.address(family), NodeC.address(family));
            lab[NodeC].nft("table inet seen {\nchain on {\ntype filter hook forward priority 0\ntcp dport 8080 counter\n}\n}")?;
            node.ip(&format!("route add {pod} via {third}"))?;
            all_goes_on().context("by another route")?;
            let seen = lab[NodeC].sh("nft list ruleset; nft flush ruleset")?;
            ensure!(!seen.contains("packets 0 "), "the new route is not taken");

            node.ip(&format!("route replace unreachable {pod}"))?;
            assert_eq!(
                connect(64).map_err(|it| it.kind()).err().map(|it| it == ErrorKind::TimedOut),
                Some(false)
            );
            node.ip(&format!("route del unreachable {pod}"))?;
            all_goes_on().context("once the route is back")?;

            node.sh(&format!(
                "ip {} rule add tos 0x10 to {pod} prohibit",
                family.pick("-4", "-6")
            ))?;
            all_goes_on().context("beside a rule for another class")?;
            match family {
                Family::V4 => SockRef::from(&socket).set_tos_v4(0x10)?,
                Family::V6 => SockRef::from(&socket).set_tclass_v6(0x10)?,
            }
            ensure!(traffic::ask_connected(&socket, to).is_err(), "a rule on the class is ignored");
        }
        Ok(())
    })
}

#[test]
fn the_commands_show_it_and_open_connections_outlive_the_mode() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let to = web.balancer(Family::V4);
        let mut agent = lab.start_agent(NodeA, &[])?;
        lab.drop_invalid_packets()?;
        annotate(&web, "socklb/forwarding", "direct")?;
        await_event(lab, "InvalidAnnotation", "asks for direct, and gets the node's stack")?;
        let (by_stack, _) = open(lab, to)?;
        assert_eq!(agent.metric(&decisions("direct"))?, 0.0);

        agent.kill();
        agent = lab.start_agent(NodeA, &[DIRECT])?;
        let (direct, _) = open(lab, to)?;
        await_metric(&agent, &decisions("direct"), |count| count == 1.0)?;
        let flows = socklb(lab, "flows lab/web", 0)?;
        assert_has(&flows, &["\npacket ", "\ndirect "]);
        assert_has(&socklb(lab, "explain lab/web", 0)?, &["bypasses this one's firewall"]);
        assert_has(&socklb(lab, "doctor", 0)?, &["every uplink allows it"]);
        let trace = traced(lab, "--count 1 --duration 20s", &|| open(lab, to).map(drop))?;
        assert_has(&trace, &["forwarded past the node's stack"]);
        lab[NodeA].ip("tuntap add wg0 mode tun\naddr add 192.0.2.1/24 dev wg0\nlink set wg0 up")?;
        patiently("a warning", || has(&agent.log(), "flows that use wg0 cross the node's stack"))?;
        assert_has(&socklb(lab, "doctor", 0)?, &["flows that use wg0"]);

        agent.kill();
        let _agent = lab.start_agent(NodeA, &[])?;
        [by_stack, direct].iter().try_for_each(|stream| Ok(traffic::echo(stream)?))
    })
}
