//! The flow table follows its use, and is mended when it is damaged.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use lab::{Agent, Family::V4, Lab, Place::*, patiently};
use proxy_common::{Direction, FlowBucket, FlowSlot};
use zerocopy::FromZeros as _;

use super::{
    flow_table::FlowTable,
    rig::{Direction::*, *},
    wire::*,
};
use crate::{bpftool::bpftool, fixture::*, growth::await_metric, repairs::repairs};

const ESTABLISHED: &str = "socklb_flows{state=\"established\"}";
const QUIET_MIB: f64 = 8.0;

/// These allocate as they fill. Before Linux 6.4 they report the most that they could take.
const ON_DEMAND: [&str; 9] = [
    "backend_stats",
    "traffic",
    "addresses",
    "interfaces",
    "frontend_addresses",
    "health_ports",
    "subnets",
    "udp_sockets",
    "flow_index",
];

fn map_mib(lab: &Lab) -> Result<f64> {
    let mut maps = lab[NodeA].series("socklb_map_bytes")?;
    if is_before_linux(6, 4) {
        maps.retain(|(labels, _)| {
            !ON_DEMAND.iter().any(|it| *labels == format!("{{map=\"{it}\"}}"))
        });
    }
    Ok(maps.iter().map(|(_, bytes)| bytes).sum::<f64>() / f64::from(1 << 20))
}

/// Fails unless each of the first `count` clients has a flow that answers as `to`.
fn all_are_kept(rig: &Rig, count: u32, to: SocketAddr) -> Result<()> {
    (0..count).try_for_each(|number| {
        let (from, backend) = (client(V4, number), (A2.address(V4), lab::traffic::PORT).into());
        let inner = SocketAddr::new(from.ip(), 1024 + from.port() % (30_000 - 1024));
        // A request would be picked up as a stray, and so only a reply tells.
        ensure!(
            rig.cross(Egress, &Packet::tcp(backend, inner, ACK))?.from == to,
            "flow {number} was lost"
        );
        Ok(())
    })
}

/// The share of other traffic that must be looked up in the index.
fn false_positives(table: &FlowTable) -> Result<f64> {
    const TRIES: u32 = 5000;
    let mut passed = 0;
    for number in 0..TRIES {
        let other = Packet::tcp(client(V4, (1 << 20) + number), client(V4, 0), ACK).tuple();
        let bucket = FlowBucket::of(&other, table.shape);
        passed += u32::from(bucket.is_used(table.filter.get(&bucket.word(), 0)?));
    }
    Ok(f64::from(passed) / f64::from(TRIES))
}

#[test]
fn the_table_grows_under_a_surge_from_two_cpus_and_shrinks_after_it() -> Result<()> {
    in_lab(|lab| {
        let (to, count) =
            (service(lab, "web", &[A2])?.frontend(V4), sized([6000, 250_000, 250_000]));
        let agent = lab.start_agent(NodeA, &["--max-flows=250000"])?;
        await_metric(&agent, "socklb_map_bytes{map=\"flows\"}", |bytes| bytes > 1e6)?;
        let (quiet, small) =
            (map_mib(lab)?, patiently("one table", || FlowTable::of(lab))?.shape.slots);
        ensure!(quiet < QUIET_MIB, "a quiet node has {quiet} MiB of maps");

        Rig::with(lab, |rig| {
            thread_pair(count, |number| rig.establish(client(V4, number), to).map(drop))?;
            all_are_kept(rig, count, to)
        })?;
        await_metric(&agent, ESTABLISHED, |flows| flows == f64::from(count))?;
        let table = patiently("one table", || FlowTable::of(lab))?;
        let (busy, passed) = (map_mib(lab)?, false_positives(&table)?);
        println!(
            "  {quiet:.1} MiB of maps when quiet, and {busy:.1} with {count} flows, beside which the prefilter passes {passed}"
        );
        ensure!(table.shape.slots > small && passed < 0.08);
        drop(table);
        let began = std::time::Instant::now();
        let listed = crate::commands::socklb(lab, "flows", 0)?;
        println!("  `socklb flows` listed them in {} ms", began.elapsed().as_millis());
        assert_eq!(listed.matches(" established ").count(), count as usize);

        Rig::with(lab, |rig| {
            let reset = Numbers { sequence: 8, acknowledged: 0, window: 0, scale: None };
            (100..count).try_for_each(|number| {
                let packet = Packet { numbers: reset, ..Packet::tcp(client(V4, number), to, RST) };
                rig.pass(Ingress, &packet.frame()).map(drop)
            })
        })?;
        lab::eventually("the table to shrink", seconds(120), || {
            let table = FlowTable::of(lab)?;
            ensure!(
                table.shape.slots == small
                    && false_positives(&table)? < 0.01
                    && map_mib(lab)? < QUIET_MIB
            );
            Ok(())
        })?;
        Rig::with(lab, |rig| all_are_kept(rig, 100, to))?;
        assert_eq!(repairs(&agent, "flows")?, 0.0);
        agent.expect_health(GREEN)
    })
}

/// Shares the numbers below `count` between two threads, which go as fast as they can.
fn thread_pair(count: u32, step: impl Fn(u32) -> Result<()> + Sync) -> Result<()> {
    racing(1, |side, _| (side as u32..count).step_by(2).try_for_each(&step)).map(drop)
}

fn expect_repair(
    lab: &Lab,
    agent: &Agent,
    text: &str,
    damage: impl FnOnce(FlowTable) -> Result<()>,
) -> Result<()> {
    let before = repairs(agent, "flows")?;
    damage(patiently("one table", || FlowTable::of(lab))?)?;
    await_metric(agent, "socklb_repairs_total{kind=\"flows\"}", |count| count > before)?;
    patiently("the log", || has(&agent.log(), text))
}

#[test]
fn damage_to_each_flow_map_is_reported_and_mended() -> Result<()> {
    in_lab(|lab| {
        let to = service(lab, "web", &[A2])?.frontend(V4);
        let agent = lab.start_agent(NodeA, &["--max-flows=1000"])?;
        Rig::with(lab, |rig| {
            (0..20).try_for_each(|number| rig.establish(client(V4, number), to).map(drop))
        })?;
        await_metric(&agent, ESTABLISHED, |flows| flows == 20.0)?;
        let last = Packet::tcp(client(V4, 19), to, SYN).tuple();
        let are_kept = |count| Rig::with(lab, |rig| all_are_kept(rig, count, to));

        expect_repair(lab, &agent, "1 flows were missing from its index", |mut table| {
            Ok(table.index.remove(&last.key(Direction::Ingress))?)
        })?;
        FlowTable::of(lab)?.find(&last)?;
        expect_repair(lab, &agent, "were missing from its index", |mut table| {
            (0..table.filter.len()).try_for_each(|word| Ok(table.filter.set(word, 0, 0)?))
        })?;
        patiently("the flows", || are_kept(20))?;
        for (pin, change, text) in [
            ("flow_index_v2", "delete", "maps was removed"),
            ("flow_control_v2", "update", "its control map was altered"),
        ] {
            let map = format!("pinned {PIN_DIR}/live/{pin}");
            expect_repair(lab, &agent, text, |_| match change {
                "delete" => ["0", "1"].iter().try_for_each(|place| {
                    bpftool(&lab[NodeA], &format!("map delete {map} key {place} 0 0 0")).map(drop)
                }),
                _ => bpftool(
                    &lab[NodeA],
                    &format!("map update {map} key 0 0 0 0 value {}", "0 ".repeat(72)),
                )
                .map(drop),
            })?;
            are_kept(20)?;
            let control = FlowTable::control(lab)?;
            ensure!((control.limit, control.knows_strays) == (1000, 1), "{pin} is not whole");
        }
        expect_repair(lab, &agent, "their connections are lost", |mut table| {
            Ok(table.slots.set(table.find(&last)?.0, FlowSlot::new_zeroed(), 0)?)
        })?;
        are_kept(19)?;
        patiently("a quiet moment", || FlowTable::of(lab)?.is_consistent())?;
        await_event(lab, "DatapathRepaired", "rebuilt the flow table")?;
        agent.expect_health(GREEN)
    })
}
