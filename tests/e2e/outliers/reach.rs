//! The `reach` check: a node that gets no client through says so, and no other does.

use std::{net::SocketAddr, time::Instant};

use anyhow::{Result, ensure};
use lab::{
    Agent,
    Family::V4,
    Host, Lab,
    Place::*,
    patiently,
    steady::steadily,
    throughout,
    traffic::{self, OTHER_PORT, PATIENCE},
};
use serde_json::json;

use super::scene::*;
use crate::{fixture::*, node::await_node};

const FLAGS: &[&str] = &["--health-timeout=4s"];
const CUT_OFF: [u16; 3] = [200, 503, 200];

/// Runs `work` while `from` dials each of `frontends`.
fn dialling_all<T>(
    from: &Host,
    frontends: &[SocketAddr],
    work: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let dial =
        || traffic::ask_tcp(from, frontends[fastrand::usize(..frontends.len())], PATIENCE / 3);
    steadily(interval() / 2, dial, |_| work()).map(|(worked, _)| worked)
}

fn stays_green(agent: &Agent) -> Result<()> {
    throughout("green", seconds(4), || agent.expect_health(GREEN))
}

/// A fault of node-a's, as the commands that make and mend it, and what the agent should say.
type Fault<'a> = (&'a str, &'a str, &'a str, &'a str);

fn suffer(
    lab: &Lab,
    agent: &Agent,
    from: &Host,
    frontends: &[SocketAddr],
    fault: Fault,
) -> Result<()> {
    let (inflict, mend, reason, cause) = fault;
    frontends.iter().try_for_each(|&to| await_serving(from, to, &[A2, B1]))?;
    let took = dialling_all(from, frontends, || {
        lab[NodeA].sh(inflict)?;
        let began = Instant::now();
        patiently(reason, || agent.expect_health(CUT_OFF)).map(|()| began.elapsed())
    })?;
    assert_has(&await_node(lab, Some(reason), false)?["message"].to_string(), &[cause]);
    assert_eq!(ask(lab, &["status"])?.0, 5);
    // A load balancer has now taken its clients away.
    throughout("red", seconds(1), || agent.expect_health(CUT_OFF))?;
    lab[NodeA].sh(mend)?;
    let began = Instant::now();
    patiently("green", || agent.expect_health(GREEN))?;
    println!("  {reason}: red after {took:.1?}, green after {:.1?}", began.elapsed());
    await_node(lab, None, false).map(drop)
}

#[test]
fn a_node_that_cannot_forward_names_the_cause_and_recovers_with_no_client() -> Result<()> {
    in_lab(|lab| {
        let agent = start(lab, FLAGS)?;
        let (web, api) = (
            lab.api.balanced("web", 1, json!({}), &[A2, B1])?,
            lab.api.balanced("api", 2, json!({}), &[A2, B1])?,
        );
        api.set_slices("main", lab::objects::tcp_and_udp(OTHER_PORT), &[A2, B1])?;
        let frontends = [web.balancer(V4), api.node_port(NodeA, V4)];
        let unroute = "ip route add unreachable 10.244.1.12 metric 0 table 9; ip route add unreachable 10.244.2.0/24 table 9; ip rule add lookup 9";
        for fault in [
            (
                "echo 0 > /proc/sys/net/ipv4/ip_forward",
                "echo 1 > /proc/sys/net/ipv4/ip_forward",
                "ForwardingOff",
                "net.ipv4.ip_forward is 0",
            ),
            (unroute, "ip rule del lookup 9", "NoRouteToBackends", "no route"),
        ] {
            suffer(lab, &agent, &lab[Outside], &frontends, fault)?;
        }
        Ok(())
    })
}

#[test]
fn a_dead_pod_network_trips_it_and_a_dead_service_node_or_tenant_does_not() -> Result<()> {
    in_own_lab(|lab| {
        let agent = start(lab, FLAGS)?;
        let (web, twin, remote) = (
            service(lab, "web", &[A2, B1])?,
            service(lab, "twin", &[A2, B1])?,
            service(lab, "remote", &[B2])?,
        );
        let (theirs, their_remote) = (
            foreign_service(lab, "theirs", OTHER_PORT, &[A2, B1])?,
            foreign_service(lab, "far", OTHER_PORT, &[B2])?,
        );
        let lose = "nft 'table netdev lost { chain a2 { type filter hook egress device a2 priority 0; drop; }; chain eth0 { type filter hook egress device eth0 priority 0; ip daddr 10.244.0.0/16 drop; }; }'";
        let fault = (
            lose,
            "nft delete table netdev lost",
            "BackendsUnreachable",
            "probes get no answer either",
        );
        suffer(lab, &agent, &lab[A1], &[web.frontend(V4), theirs], fault)?;
        let wall = |rule: &str| {
            format!(
                "nft 'table inet wall {{ chain through {{ type filter hook forward priority 0; ct state established accept; {rule}; }}; }}'"
            )
        };
        let fault =
            (&*wall("reject"), "nft delete table inet wall", "BlockedByFirewall", "rule 2 of ");
        suffer(lab, &agent, &lab[A1], &[web.frontend(V4), theirs], fault)?;

        // One tenant's Services on both nodes, with no other traffic to show that the node works.
        await_serving(&lab[A1], web.frontend(V4), &[A2, B1])?;
        lab[NodeA].sh(&wall(&format!(
            "ip daddr {{ {}, {} }} drop",
            A2.address(V4),
            B1.address(V4)
        )))?;
        dialling_all(&lab[A1], &[web.frontend(V4), twin.frontend(V4)], || {
            await_state(lab, "twin", "failing", &[A2, B1])?;
            stays_green(&agent)
        })?;
        lab[NodeA].sh("nft delete table inet wall")?;
        await_state(lab, "twin", "failing", &[])?;

        // One Service.
        await_serving(&lab[A1], theirs, &[A2, B1])?;
        [A2, B1].into_iter().try_for_each(|pod| afflict(&lab[pod], "tcp dport 9090 drop"))?;
        dialling_all(&lab[A1], &[theirs], || stays_green(&agent))?;
        [A2, B1].into_iter().try_for_each(|pod| heal(&lab[pod]))?;
        await_state(lab, "theirs", "failing", &[])?;

        // A neighbour that has all the backends of both tenants' Services.
        let frontends = [remote.frontend(V4), their_remote];
        frontends.into_iter().try_for_each(|to| await_serving(&lab[A1], to, &[B2]))?;
        lab.set_connected(NodeB, false)?;
        dialling_all(&lab[A1], &frontends, || {
            await_state(lab, "far", "failing", &[B2])?;
            stays_green(&agent)
        })?;
        ensure!(agent.log().matches("health: reach").count() == 2);
        has(&agent.log(), "WARN health: reach")?;
        Ok(())
    })
}
