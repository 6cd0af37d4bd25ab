//! A whole node dies.

use std::{thread, time::Instant};

use anyhow::{Result, ensure};
use lab::{
    Family::V4,
    Place::*,
    objects,
    outage::Outage,
    patiently, throughout,
    traffic::{self, OTHER_PORT, PORT},
};

use super::scene::*;
use crate::fixture::*;

#[test]
fn what_two_of_its_pods_show_spares_clients_the_others_but_one_tenant_speaks_only_for_itself()
-> Result<()> {
    in_own_lab(|lab| {
        let agent = start(lab, &[])?;
        let (busy, idle) = (service(lab, "busy", &[A2, B1, B2])?, service(lab, "idle", &[])?);
        idle.set_slices("main", objects::tcp_and_udp(OTHER_PORT), &[NodeB, A2, B1])?;
        let lonely = service(lab, "lonely", &[NodeB])?;
        let (used, unused) = (
            foreign_service(lab, "used", OTHER_PORT, &[A2, B2])?,
            foreign_service(lab, "unused", PORT, &[NodeB, A2])?,
        );
        await_backends(lab, &busy, &[A2, B1, B2])?;
        await_serving(&lab[A1], used, &[A2, B2])?;
        let has = |frontend, protocol, backends: &[_]| {
            ensure!(in_kernel(lab, frontend, protocol)? == backends);
            Ok(())
        };

        dialling(&lab[A1], busy.frontend(V4), |_| {
            // Two dead pods are not a dead node while a third answers a probe.
            [B1, B2].into_iter().try_for_each(|pod| black_hole(&lab[pod]))?;
            await_ejected(lab, "busy", &[B1, B2])?;
            throughout("the node's other backends", seconds(2), || {
                has(idle.frontend(V4), "TCP", &[NodeB, A2, B1])
            })?;
            [B1, B2].into_iter().try_for_each(|pod| heal(&lab[pod]))?;
            await_ejected(lab, "busy", &[])?;

            lab.set_connected(NodeB, false)?;
            let began = Instant::now();
            await_ejected(lab, "idle", &[NodeB, B1])?;
            println!("  an unused Service left the dead node after {:.1?}", began.elapsed());
            traffic::expect_backends(&lab[A1], idle.frontend(V4), &[A2])?;
            has(idle.frontend(V4), "UDP", &[A2])?;
            has(lonely.frontend(V4), "TCP", &[NodeB])?;
            has(unused, "TCP", &[NodeB, A2])?;
            dialling(&lab[A1], used, |_| await_ejected(lab, "unused", &[NodeB]))?;
            has(unused, "TCP", &[A2])?;
            agent.expect_health(GREEN)
        })?;
        lab.set_connected(NodeB, true)?;
        patiently("every return", || {
            ensure!(agent.metric(RETURNED)? == agent.metric(EJECTED)?);
            Ok(())
        })?;
        await_backends(lab, &idle, &[NodeB, A2, B1])
    })
}

#[test]
fn outside_clients_lose_no_connection_and_pods_only_their_first() -> Result<()> {
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let mut cut = Instant::now();
        let suffered = Outage::stage(lab)?.suffer(|| {
            cut = Instant::now();
            thread::sleep(seconds(7));
            Ok(())
        })?;
        for (client, attempts) in Outage::CLIENTS.into_iter().zip(&suffered) {
            let failed = attempts.failed();
            let last = failed.iter().map(|it| it.began.saturating_duration_since(cut)).max();
            println!(
                "  {client}: {} of {} failed, the last begun after {last:.1?}",
                failed.len(),
                attempts.all().len()
            );
            assert!(last < Some(seconds(5)) && failed.is_empty() == client.contains("outside"));
        }
        Ok(())
    })
}

#[test]
fn a_backend_that_went_with_its_node_returns_while_the_witnesses_stay_dead() -> Result<()> {
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let (web, other) =
            (service(lab, "web", &[A2, B1, B2])?, service(lab, "other", &[A2, NodeB])?);
        await_backends(lab, &web, &[A2, B1, B2])?;
        await_serving(&lab[A1], other.frontend(V4), &[NodeB, A2])?;
        dialling(&lab[A1], web.frontend(V4), |_| {
            [NodeB, B1, B2].into_iter().try_for_each(|it| black_hole(&lab[it]))?;
            await_ejected(lab, "other", &[NodeB])?;
            heal(&lab[NodeB])?;
            await_ejected(lab, "other", &[])
        })
        .map(drop)
    })
}
