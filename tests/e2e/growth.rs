//! Tables start small, grow by themselves, and stop at a stated limit.

use std::{
    net::{IpAddr, Ipv4Addr},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Result, ensure};
use lab::{
    Agent,
    Family::V4,
    Place::*,
    objects, patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use crate::fixture::*;

pub fn await_metric(agent: &Agent, series: &str, holds: impl Fn(f64) -> bool) -> Result<()> {
    patiently(series, || {
        let value = agent.metric(series)?;
        ensure!(holds(value), "it is {value}");
        Ok(())
    })
}

/// A Service with 100 ports and 20 endpoints, whose 2,000 backends are all its own.
fn large_service(number: u16) -> [Value; 2] {
    let name = format!("large-{number}");
    let [high, low] = number.to_be_bytes();
    let ports = |base: u16| -> Value {
        (1..=100).map(|n| json!({"name": format!("p{n}"), "port": base + n})).collect()
    };
    let mut slice =
        objects::slice_of(&name, (1..=20).map(|host| IpAddr::from([10, 128 + high, low, host])));
    slice["ports"] = ports(8000);
    [
        objects::service(
            &name,
            json!({"clusterIP": Ipv4Addr::new(10, 96, 100 + high, low), "ports": ports(0)}),
        ),
        slice,
    ]
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn tables_grow_to_100_000_frontends_and_2_000_000_backends_under_traffic() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[A2, B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        await_metric(&agent, "socklb_map_bytes{map=\"backends\"}", |bytes| bytes < 200_000.0)?;
        // One pod answers for all those backends.
        lab[A2].ip("route add local 10.128.0.0/14 dev lo")?;
        lab[NodeA].ip(&format!("route add 10.128.0.0/14 via {}", A2.address(V4)))?;

        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            let client = scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    traffic::ask_tcp(&lab[A1], web.frontend(V4), PATIENCE)?;
                    agent.expect_health(GREEN)?;
                }
                anyhow::Ok(())
            });
            let grown = (0..1000)
                .try_for_each(|number| lab.control_plane()?.store(&large_service(number)))
                .and_then(|()| {
                    await_metric(&agent, "socklb_table_entries{table=\"frontends\"}", |entries| {
                        entries > 100_000.0
                    })?;
                    await_metric(&agent, "socklb_table_entries{table=\"backends\"}", |entries| {
                        entries > 2_000_000.0
                    })
                });
            done.store(true, Ordering::Relaxed);
            client.join().unwrap().and(grown)
        })?;

        // Port 80 leads to 8080, where the pod listens.
        for last in [[10, 96, 100, 0], [10, 96, 103, 231]] {
            assert_eq!(traffic::ask_tcp(&lab[A1], (last, 80).into(), PATIENCE)?.place, A2);
        }
        // A tenth of these share their prefilter bit with a frontend that stays, and must leave it.
        let before = agent.metric("socklb_table_entries{table=\"frontends\"}")?;
        (1..=10).try_for_each(|it| lab.api.delete(&format!("{}/large-{it}", objects::SERVICES)))?;
        await_metric(&agent, "socklb_table_entries{table=\"frontends\"}", |entries| {
            entries <= before - 1000.0
        })?;
        lab::throughout("the audit", seconds(4), || {
            ensure!(crate::repairs::repairs(&agent, "tables")? == 0.0, "it found damage");
            agent.expect_health(GREEN)
        })?;
        assert_eq!(agent.metric("socklb_skipped_objects{reason=\"TooLarge\"}")?, 0.0);
        Ok(())
    })
}

#[test]
fn a_service_past_the_limit_drops_endpoints_that_go_and_the_others_carry_on() -> Result<()> {
    in_lab(|lab| {
        const FLAGS: &[&str] = &["--max-backends=100", "--health-timeout=2s"];
        let (big, other) = (service(lab, "big", &[B1])?, service(lab, "other", &[B1])?);
        let mut agent = lab.start_agent(NodeA, FLAGS)?;
        // One pod answers for all of these.
        lab[A2].ip("route add local 10.245.0.0/24 dev lo")?;
        lab[NodeA].ip(&format!("route add 10.245.0.0/24 via {}", A2.address(V4)))?;
        lab.api.put_slice(&objects::slice_of(
            "big",
            (1..=100).map(|host| IpAddr::from([10, 245, 0, host])),
        ))?;
        let event = await_event(lab, "TooLarge", "--max-backends")?;
        assert_eq!(event["involvedObject"]["uid"], big.created["metadata"]["uid"]);
        big.set_backends(&[A2])?;

        for (restart, backend) in [(false, A2), (true, B2)] {
            if restart {
                agent.kill();
                agent = lab.start_agent(NodeA, FLAGS)?;
            }
            other.set_backends(&[backend])?;
            await_backends(lab, &other, &[backend])?;
            lab::throughout("health", seconds(3), || {
                traffic::expect_backends(&lab[A1], big.frontend(V4), &[A2])
                    .and(agent.expect_health(GREEN))
            })?;
            assert_has(&agent.log(), &["Service lab/big: is served by only some of its endpoints"]);
            assert_eq!(agent.metric("socklb_skipped_objects{reason=\"TooLarge\"}")?, 1.0);
            assert!(lab.api.get(&objects::node_path(NodeA))?["spec"]["taints"].is_null());
        }
        big.set_backends(&[B2])?;
        lab.api.delete(&format!("{}/big", objects::SLICES))?;
        await_backends(lab, &big, &[B2])?;
        await_metric(&agent, "socklb_skipped_objects{reason=\"TooLarge\"}", |count| count == 0.0)
    })
}
