//! How many flows are held, what gives way, and how the agent reports a shortage.

use std::{collections::HashSet, net::TcpStream, time::Instant};

use anyhow::{Result, ensure};
use lab::{
    Agent,
    Family::V4,
    Lab,
    Place::*,
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::Value;

use super::{
    flow_table::FlowTable,
    rig::{Direction::*, *},
    wire::*,
};
use crate::{fixture::*, growth::await_metric};

const FULL: &str = "socklb_datapath_decisions_total{outcome=\"flows_full\"}";

/// Waits for the programs' own line in the agent's log, which may come once in ten seconds.
fn expect_logged(agent: &Agent, line: &str, since: Instant) -> Result<()> {
    patiently("the programs' log", || has(&agent.log(), line))?;
    let (count, allowed) = (agent.log().matches(line).count(), since.elapsed().as_secs() / 9 + 1);
    ensure!(count as u64 <= allowed, "{line:?} was logged {count} times");
    Ok(())
}

/// In a table that is over half full, a handshake may be evicted, which frees its port.
fn await_room(lab: &Lab, flows: u32) -> Result<()> {
    patiently("the flow table to grow", || {
        let control = FlowTable::control(lab)?;
        let slots = control.tables[control.current as usize].slots;
        ensure!(slots >= 2 * flows, "it has {slots} slots");
        Ok(())
    })
}

#[test]
fn one_remote_backend_takes_20_000_flows_and_then_the_lack_of_ports_is_reported() -> Result<()> {
    in_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        let agent = lab.start_agent(NodeA, &["--max-flows=60000"])?;
        let (mut ports, began) = (HashSet::new(), Instant::now());
        Rig::with(lab, |rig| {
            for number in 0..30_000 {
                if number % 1000 == 0 {
                    await_room(lab, number + 1000)?;
                }
                match rig
                    .cross(Egress, &rig.cross(Ingress, &Packet::tcp(client(V4, number), to, SYN))?)
                {
                    Ok(outer) => assert!(
                        outer.from.ip() == NodeA.address(V4)
                            && outer.from.port() < 30_000
                            && ports.insert(outer.from.port()),
                        "flow {number} left from {}",
                        outer.from
                    ),
                    Err(error) => ensure!(number >= 20_000, "flow {number}: {error}"),
                }
            }
            Ok(())
        })?;
        await_metric(
            &agent,
            "socklb_datapath_decisions_total{outcome=\"ports_exhausted\"}",
            |count| count == (30_000 - ports.len()) as f64,
        )?;
        await_event(lab, "SourcePortsExhausted", "add backends")?;
        let line = "dropped a packet for 10.244.2.11 port 8080: no source port is free";
        expect_logged(&agent, line, began)?;
        agent.expect_health(GREEN)
    })
}

#[test]
fn a_syn_flood_evicts_no_connection_and_a_full_table_is_reported() -> Result<()> {
    in_lab(|lab| {
        let to = lab.api.balanced("web", 1, Value::Null, &[A2, B1])?.node_port(NodeA, V4);
        let agent = lab.start_agent(NodeA, &["--max-flows=200"])?;
        let connect = |_| {
            traffic::connect_tcp(&lab[Outside], to, PATIENCE)
                .and_then(|it| traffic::greeting(&it).map(|_| it))
        };
        let streams: Vec<TcpStream> = (0..50).map(connect).collect::<Result<_, _>>()?;
        // The node's own connections on our masquerade ports are recorded, and take no room from Services.
        Rig::with(lab, |rig| {
            (2000..2400).try_for_each(|port| {
                let (own, far) = ((NodeA.address(V4), port).into(), client(V4, 0));
                [(Egress, own, far, SYN), (Ingress, far, own, SYN | ACK), (Egress, own, far, ACK)]
                    .into_iter()
                    .try_for_each(|(direction, from, to, flags)| {
                        rig.pass(direction, &Packet::tcp(from, to, flags).frame()).map(drop)
                    })
            })
        })?;
        Rig::with(lab, |rig| {
            (0..5000).try_for_each(|number| {
                // Its backend answers, and the forger goes on without having heard that.
                let inner = rig.cross(Ingress, &Packet::tcp(client(V4, number), to, SYN))?;
                rig.pass(Egress, &Packet::tcp(inner.to, inner.from, SYN | ACK).frame())?;
                let mut guess = Packet::tcp(client(V4, number), to, ACK).frame();
                guess[ETHERNET + 28] = 0x55;
                rig.pass(Ingress, &guess).map(drop)
            })
        })?;
        streams.iter().try_for_each(traffic::echo)?;
        traffic::spread(&lab[Outside], to, 20)?;
        assert_eq!(agent.metric(FULL)?, 0.0);

        let began = Instant::now();
        let held = Rig::with(lab, |rig| {
            Ok((0..400)
                .filter(|number| rig.establish(client(V4, 10_000 + number), to).is_ok())
                .count())
        })?;
        assert!((150..=200).contains(&held), "{held}");
        streams.iter().try_for_each(traffic::echo)?;
        await_metric(&agent, FULL, |count| count == (400 - held) as f64)?;
        patiently("a quiet moment", || FlowTable::of(lab)?.is_consistent())?;
        await_metric(&agent, "socklb_limit_used_ratio{table=\"flows\"}", |used| used >= 1.0)?;
        await_event(lab, "FlowTableFull", "--max-flows")?;
        let line = format!("for {} port {}: the flow table is full", to.ip(), to.port());
        expect_logged(&agent, &line, began)?;
        has(&agent.probe("/healthz")?.expect(200)?.body, "the flow table is full")
    })
}
