//! Outlier detection never makes things worse.

use std::thread;

use anyhow::{Result, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::{self, *},
    objects::{Endpoint, Service},
    patiently,
    steady::steadily,
    throughout,
    traffic::{self, PATIENCE},
};
use serde_json::json;

use super::scene::*;
use crate::fixture::*;

fn has_set(lab: &Lab, service: &Service, backends: &[Place]) -> Result<()> {
    let found = in_kernel(lab, service.frontend(V4), "TCP")?;
    ensure!(found == backends, "the set is {found:?}");
    Ok(())
}

#[test]
fn the_last_backend_is_never_ejected_and_when_all_fail_all_stay_in() -> Result<()> {
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        let (single, pair) = (service(lab, "single", &[B1])?, service(lab, "pair", &[A2, B1])?);
        await_backends(lab, &pair, &[A2, B1])?;
        black_hole(&lab[B1])?;
        dialling(&lab[A1], pair.frontend(V4), |_| {
            await_ejected(lab, "pair", &[B1])?;
            await_state(lab, "single", "failing", &[B1])?;
            has_set(lab, &single, &[B1])?;
            black_hole(&lab[A2])?;
            await_state(lab, "pair", "failing", &[A2, B1])?;
            throughout("the whole set", seconds(1), || has_set(lab, &pair, &[A2, B1]))
        })?;
        let (code, explained) = ask(lab, &["explain", "lab/single"])?;
        assert_has(
            &explained["problems"].to_string(),
            &["10.244.2.11:8080/TCP of lab/single is failing"],
        );
        assert_eq!((code, agent.metric(EJECTED)?, agent.metric(RETURNED)?), (5, 1.0, 1.0));
        agent.expect_health(GREEN)
    })
}

#[test]
fn a_client_that_a_policy_denies_ejects_nothing_for_the_others() -> Result<()> {
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        let web = service(lab, "web", &[A2, B1, B2])?;
        let (denied, to) = (lab.pod("denied", 50, json!({}))?, web.frontend(V4));
        await_backends(lab, &web, &[A2, B1, B2])?;
        // As an ingress policy does, it keeps this node's probes out too.
        let policy = format!("ip saddr {{ {}, {} }} drop", denied.address, NodeA.address(V4));
        let suffer = |places: &[Place]| {
            // The allowed client is the rarer by far.
            steadily(
                interval() * 10,
                || traffic::ask_tcp(&lab[A1], to, PATIENCE),
                |_| {
                    let (_, attempts) = dialling(&denied, to, |_| {
                        places.iter().try_for_each(|&place| afflict(&lab[place], &policy))?;
                        throughout("the whole set", WATCH, || has_set(lab, &web, &[A2, B1, B2]))
                    })?;
                    ensure!(attempts.failed().len() > 3);
                    Ok(())
                },
            )
        };
        afflict(&lab[B1], &policy)?;
        suffer(&[])?;
        assert_eq!(agent.metric(PROBES)?, 0.0);
        // Backends that have served it begin to deny it: one more, and then all.
        suffer(&[B2])?;
        suffer(&[A2])?;
        assert_eq!(agent.metric(EJECTED)?, 0.0);
        Ok(())
    })
}

#[test]
fn lost_packets_and_overload_eject_nothing_and_a_healthy_backend_gets_no_probe() -> Result<()> {
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        let web = lab.api.service("web", json!({"type": "NodePort"}), &[A2, B1, B2])?;
        await_backends(lab, &web, &[A2, B1, B2])?;
        let from_node = format!("ip saddr {} tcp flags syn counter", NodeA.address(V4));
        afflict(&lab[B2], &from_node)?;
        let load = |time| {
            dialling(&lab[A1], web.frontend(V4), |_| {
                dialling(&lab[Outside], web.node_port(NodeA, lab::Family::V6), |_| {
                    thread::sleep(time);
                    Ok(())
                })
            })
        };
        let timed_out = || {
            agent.metric("socklb_backend_attempts_total{outcome=\"timed_out\",protocol=\"TCP\"}")
        };
        load(seconds(1))?;
        assert_eq!(agent.metric(PROBES)?, 0.0);

        let time = seconds(sized([4, 4, 60]).into());
        // Full accept queues, which drop three SYNs in ten.
        [A2, B1].into_iter().try_for_each(|pod| {
            afflict(&lab[pod], "tcp flags syn numgen random mod 10 < 3 drop")
        })?;
        load(time)?;
        let overloaded = timed_out()?;
        assert_has(&lab[B2].sh("nft list table inet fault")?, &["counter packets 0 "]);
        [A2, B1].into_iter().try_for_each(|pod| heal(&lab[pod]))?;

        lab[NodeA].nft("table inet loss {\nchain through {\ntype filter hook postrouting priority 0\noifname != lo tcp dport != 6443 numgen random mod 100 < 5 drop\n}\n}")?;
        load(time)?;
        assert!(overloaded > 5.0 && timed_out()? > overloaded);
        assert_eq!(agent.metric(EJECTED)?, 0.0);
        Ok(())
    })
}

#[test]
fn a_probe_never_reaches_the_servers_accept() -> Result<()> {
    const PORT: u16 = 3306;
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        let db = service(lab, "db", &[A2])?;
        db.set_slices("more", lab::objects::tcp_and_udp(PORT), &[B1])?;
        // Nothing listens there yet.
        dialling(&lab[A1], db.frontend(V4), |_| await_ejected(lab, "db", &[B1]))?;
        let listener = traffic::listen(&lab[B1], PORT)?;
        patiently("its return", || has(&agent.log(), "it answers a probe"))?;
        listener.set_nonblocking(true)?;
        throughout("an empty queue", seconds(1), || {
            ensure!(listener.accept().is_err());
            Ok(())
        })
    })
}

#[test]
fn a_new_pod_on_a_reused_address_starts_clean() -> Result<()> {
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let pod = |uid: &str| {
            Endpoint(B1, json!({"targetRef": {"kind": "Pod", "name": "web", "uid": uid}}))
        };
        let web = lab.api.service("web", json!({}), &[A2.into(), pod("first")])?;
        await_backends(lab, &web, &[A2, B1])?;
        // It stays dead, so that nothing but the change can bring it back.
        afflict(&lab[B1], "tcp flags syn reject with tcp reset")?;
        for changes in [
            vec![vec![A2.into(), pod("second")]],
            vec![vec![A2.into()], vec![A2.into(), pod("second")]],
        ] {
            dialling(&lab[A1], web.frontend(V4), |_| await_ejected(lab, "web", &[B1]))?;
            for endpoints in changes {
                web.set_backends(&endpoints)?;
                lab::eventually("a clean slate", seconds(5), || {
                    ensure!(outliers(lab, "web")?.is_empty());
                    Ok(())
                })?;
            }
            patiently("the whole set", || has_set(lab, &web, &[A2, B1]))?;
            throughout("a clean slate", seconds(1), || {
                ensure!(outliers(lab, "web")?.is_empty());
                Ok(())
            })?;
        }
        Ok(())
    })
}

#[test]
fn ejections_lapse_when_the_agent_is_dead_and_the_next_does_not_renew_them() -> Result<()> {
    in_lab(|lab| {
        let mut agent = start(lab, &[])?;
        let web = lab.api.service("web", json!({"type": "NodePort"}), &[A2, B1])?;
        await_backends(lab, &web, &[A2, B1])?;
        black_hole(&lab[B1])?;
        dialling(&lab[A1], web.frontend(V4), |_| await_ejected(lab, "web", &[B1]))?;
        agent.kill();
        heal(&lab[B1])?;
        has_set(lab, &web, &[A2])?;

        // With no lists, it leaves the tables as they are.
        lab.api.grant("socklb", &json!([]))?;
        let agent = lab.spawn_agent(NodeA, &[])?;
        patiently("the agent", || agent.expect_health([200, 200, 503]))?;
        await_backends(lab, &web, &[A2, B1])?;
        traffic::expect_backends(&lab[Outside], web.node_port(NodeA, V4), &[A2, B1])?;
        throughout("the whole set", seconds(1), || has_set(lab, &web, &[A2, B1]))
    })
}

#[test]
fn a_service_or_the_node_can_opt_out() -> Result<()> {
    in_lab(|lab| {
        let annotate = |service: &Service, value| {
            service.patch(json!({"metadata": {"annotations": {ANNOTATION: value}}}))
        };
        let mut agent = start(lab, &[])?;
        let [web, reported, ignored] =
            ["web", "reported", "ignored"].map(|name| service(lab, name, &[A2, B1]).unwrap());
        annotate(&reported, "report")?;
        annotate(&ignored, "off")?;
        annotate(&web, "never")?;
        await_event(
            lab,
            "InvalidAnnotation",
            "socklb/outlier-detection is ignored; write eject or report or off",
        )?;
        await_backends(lab, &web, &[A2, B1])?;
        afflict(&lab[B1], "tcp flags syn reject with tcp reset")?;
        dialling(&lab[A1], web.frontend(V4), |_| {
            await_ejected(lab, "web", &[B1])?;
            await_state(lab, "reported", "failing", &[B1])?;
            assert!(outliers(lab, "ignored")?.is_empty());
            [&reported, &ignored].into_iter().try_for_each(|it| has_set(lab, it, &[A2, B1]))?;
            annotate(&web, "report")?;
            await_state(lab, "web", "failing", &[B1])?;
            has_set(lab, &web, &[A2, B1])?;
            annotate(&web, "eject")?;

            agent.kill();
            agent = start(lab, &["--outlier-detection=report"])?;
            await_state(lab, "web", "failing", &[B1])?;
            throughout("the whole set", seconds(1), || has_set(lab, &web, &[A2, B1]))?;

            agent.kill();
            let agent = lab.start_agent(NodeA, &["--outlier-detection=off"])?;
            let stats = || {
                lab[NodeA].sh(&format!("bpftool map dump pinned {PIN_DIR}/live/backend_stats_v1"))
            };
            let before = stats()?;
            throughout("nothing being observed", seconds(1), || {
                ensure!(stats()? == before);
                Ok(())
            })?;
            has(&agent.probe("/healthz")?.body, "not checked, since no traffic is observed")
        })
        .map(drop)
    })
}

#[test]
fn a_new_pod_is_not_charged_for_one_that_left_before_it_was_judged() -> Result<()> {
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let web = service(lab, "web", &[A2, B1])?;
        let to = web.frontend(V4);
        await_backends(lab, &web, &[A2, B1])?;
        black_hole(&lab[B1])?;
        thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| traffic::ask_tcp(&lab[A1], to, seconds(3) / 2));
            }
            thread::sleep(seconds(1) / 10);
            web.set_backends(&[A2])
        })?;
        traffic::ask_tcp(&lab[A1], to, PATIENCE)?;
        heal(&lab[B1])?;
        // Its policy keeps other nodes out, so no probe can clear it.
        afflict(&lab[B1], &format!("ip saddr {} drop", NodeA.address(V4)))?;
        let new = Endpoint(B1, json!({"targetRef": {"kind": "Pod", "name": "new", "uid": "new"}}));
        web.set_backends(&[A2.into(), new])?;
        throughout("a clean slate", seconds(2), || {
            ensure!(outliers(lab, "web")?.is_empty());
            Ok(())
        })
    })
}
