//! One Service of an extreme shape harms no other.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use lab::{Agent, Lab, Place::*, objects};
use serde_json::{Value, json};

use crate::{fixture::*, growth::await_metric};

const FRONTENDS: &str = "socklb_table_entries{table=\"frontends\"}";

fn addresses(first: u32, count: u32) -> impl Iterator<Item = IpAddr> {
    (0..count).map(move |n| Ipv4Addr::from_bits(first + 2 * n).into())
}

pub fn ports(count: u16) -> Value {
    (1..=count).map(|n| json!({"name": format!("p{n}"), "port": n})).collect()
}

/// Slices of 1,000 endpoints or fewer, for the Service `huge`.
pub fn slices(port_count: u16, endpoints: u32) -> Vec<Value> {
    let slice = |from: u32| {
        let mut slice = objects::slice_of(
            "huge",
            addresses(0x0a80_0000 + 2 * from, 1000.min(endpoints - from)),
        );
        (slice["metadata"]["name"], slice["ports"]) =
            (json!(format!("huge-{from}")), ports(port_count));
        slice
    };
    (0..endpoints).step_by(1000).map(slice).collect()
}

fn store(lab: &Lab, mut spec: Value, status: Value, slices: &[Value]) -> Result<()> {
    spec["clusterIP"] = "10.96.100.1".into();
    let mut service = objects::service("huge", spec);
    service["status"] = status;
    slices
        .iter()
        .chain([&service])
        .try_for_each(|it| lab.control_plane()?.store(std::slice::from_ref(it)))
}

/// Changes one of the huge Service's slices, and then another Service. Returns that one's longest wait.
fn another_service_follows(lab: &Lab, agent: &Agent, mut slice: Value) -> Result<Duration> {
    let (other, mut longest) = (service(lab, "other", &[B1])?, Duration::ZERO);
    await_backends(lab, &other, &[B1])?;
    for (round, backend) in [B2, A2, B1].into_iter().enumerate() {
        slice["endpoints"][0]["addresses"][0] = format!("10.127.0.{}", round + 1).into();
        lab.control_plane()?.store(std::slice::from_ref(&slice))?;
        other.set_backends(&[backend])?;
        let began = Instant::now();
        await_backends(lab, &other, &[backend])?;
        longest = longest.max(began.elapsed());
        agent.expect_health(GREEN)?;
    }
    println!(
        "  the other Service waited up to {longest:.2?}, and the agent's peak is {:.0} MiB",
        agent.mebibytes("VmHWM")?
    );
    Ok(longest)
}

#[test]
fn many_addresses_ports_and_endpoints_do_not_hold_up_other_services() -> Result<()> {
    in_own_lab(|lab| {
        let agent = lab.start_agent(NodeA, &[])?;
        let (external, slices) =
            (Vec::from_iter(addresses(0xc612_0000, 1000)), slices(100, 10_000));
        store(lab, json!({"ports": ports(100), "externalIPs": external}), json!({}), &slices)?;
        await_metric(&agent, FRONTENDS, |count| count > 100_000.0)?;
        await_metric(&agent, "socklb_table_entries{table=\"backends\"}", |count| count >= 1e6)?;
        // Loose enough for a busy machine, and far below the cost of hashing each frontend's set.
        ensure!(another_service_follows(lab, &agent, slices[0].clone())? < seconds(15));
        Ok(())
    })
}

#[test]
fn source_ranges_are_stored_once_for_all_ports() -> Result<()> {
    in_own_lab(|lab| {
        let agent = lab.start_agent(NodeA, &[])?;
        let ranges = Vec::from_iter(addresses(0x6440_0000, 20_000).map(|it| format!("{it}/32")));
        let spec = json!({"type": "LoadBalancer", "ports": ports(2000), "loadBalancerSourceRanges": ranges});
        let slices = slices(2000, 1);
        store(lab, spec, json!({"loadBalancer": {"ingress": [{"ip": "198.18.0.1"}]}}), &slices)?;
        await_metric(&agent, FRONTENDS, |count| count > 4000.0)?;
        another_service_follows(lab, &agent, slices[0].clone())?;
        let stored = agent.metric("socklb_table_entries{table=\"backends\"}")?;
        ensure!((40_000.0..50_000.0).contains(&stored), "{stored} backends are stored");
        ensure!(agent.mebibytes("VmHWM")? < 150.0);
        Ok(())
    })
}

#[test]
fn the_service_that_would_fill_the_backends_is_the_one_cut_down() -> Result<()> {
    in_own_lab(|lab| {
        let agent = lab.start_agent(NodeA, &[])?;
        let slices = slices(4000, 1000);
        store(lab, json!({"ports": ports(4000)}), json!({}), &slices)?;
        assert_eq!(
            await_event(lab, "TooLarge", "one Service may have 1048576")?["involvedObject"]["name"],
            "huge"
        );
        another_service_follows(lab, &agent, slices[0].clone())?;
        assert_eq!(agent.metric("socklb_skipped_objects{reason=\"TooLarge\"}")?, 1.0);
        Ok(())
    })
}
