//! A backend that stops answering TCP gets no new connection, until it answers again.

use std::{
    io::ErrorKind,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family::{V4, V6},
    Place::*,
    Reply, eventually,
    objects::{self, Endpoint},
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::json;

use super::scene::*;
use crate::{
    faults::{Purpose, pin_foreign_program},
    fixture::*,
    growth::await_metric,
};

/// Each with the count that it must raise. Open connections are spared, so that one can be watched.
const FAULTS: [(&str, &str); 3] = [
    ("timedOut", "tcp flags syn drop"),
    ("refused", "tcp flags syn reject with tcp reset"),
    ("unreachable", "tcp flags syn reject with icmpx admin-prohibited"),
];

#[test]
fn a_backend_that_black_holes_refuses_or_is_unreachable_is_ejected_and_returns() -> Result<()> {
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        let web = lab.api.service("web", json!({"type": "NodePort"}), &[A2, B1, B2])?;
        await_backends(lab, &web, &[A2, B1, B2])?;
        let open = patiently("a connection to b1", || {
            let stream = traffic::connect_tcp(&lab[A1], web.frontend(V4), PATIENCE)?;
            ensure!(traffic::greeting(&stream)?.place == B1);
            Ok(stream)
        })?;
        let clients = [(A1, web.frontend(V4)), (Outside, web.node_port(NodeA, V6))];
        for ((count, rule), (client, to)) in
            FAULTS.into_iter().flat_map(|fault| clients.map(|it| (fault, it)))
        {
            let ((ejected, back), attempts) = dialling(&lab[client], to, |_| {
                await_serving(&lab[client], to, &[A2, B1, B2])?;
                afflict(&lab[B1], rule)?;
                let began = Instant::now();
                await_ejected(lab, "web", &[B1])?;
                let ejected = began.elapsed();
                traffic::expect_backends(&lab[client], to, &[A2, B2])?;
                patiently(count, || {
                    let outlier = outliers(lab, "web")?.pop().context("it has returned")?;
                    ensure!(
                        outlier["counts"][count].as_u64() > Some(0)
                            && outlier["counts"]["established"].as_u64() > Some(0),
                        "{outlier}"
                    );
                    Ok(())
                })?;
                traffic::echo(&open)?;
                heal(&lab[B1])?;
                let began = Instant::now();
                await_ejected(lab, "web", &[])?;
                Ok((ejected, began.elapsed()))
            })?;
            let failed = attempts.failed().len();
            println!(
                "  {count} from {client}: ejected in {ejected:.1?}, back in {back:.1?}, {failed} failed"
            );
            // Well before the trial that would bring it back with no probe.
            assert!(
                back < seconds(8) && (client, count, failed > 0) != (Outside, "timedOut", true)
            );
        }
        assert_eq!([agent.metric(EJECTED)?, agent.metric(RETURNED)?], [6.0; 2]);
        Ok(())
    })
}

#[test]
fn an_ejection_is_told_in_the_log_the_metrics_the_commands_and_one_event() -> Result<()> {
    in_lab(|lab| {
        let (agent, other) = (start(lab, &[])?, lab.start_agent(NodeB, &[])?);
        let web = service(lab, "web", &[A2, B1])?;
        await_backends(lab, &web, &[A2, B1])?;
        let to = web.frontend(V4);
        await_serving(&lab[B2], to, &[A2, B1])?;
        assert_eq!(ask(lab, &["explain", "lab/web"])?.0, 0);
        afflict(&lab[B1], "tcp flags syn reject with tcp reset")?;
        dialling(&lab[A1], to, |_| {
            dialling(&lab[B2], to, |_| {
                await_metric(&other, EJECTED, |count| count == 1.0)?;
                await_ejected(lab, "web", &[B1])
            })
        })?;

        let backend = "backend 10.244.2.11:8080/TCP of lab/web";
        for (command, code, text) in [
            ("explain lab/web", 5, format!("FAIL: {backend} is ejected: the last ")),
            ("explain lab/web", 5, "were refused; this node's probes are refused".into()),
            ("status", 0, "but some backends do not answer".into()),
            ("doctor", 0, format!("{backend} is ejected")),
        ] {
            let output = lab.socklb(NodeA)?.args(command.split(' ')).output()?;
            assert_has(&String::from_utf8(output.stdout)?, &[&text]);
            assert_eq!(output.status.code(), Some(code), "{command}");
        }
        assert_has(&agent.log(), &[&format!("ejected {backend}: ")]);
        // By now it may be on trial, for a moment.
        patiently("a warning", || {
            has(&agent.probe("/healthz")?.expect(200)?.body, "1 ejected, 0 failing")?;
            anyhow::ensure!(agent.metric("socklb_outliers{state=\"ejected\"}")? == 1.0);
            Ok(())
        })?;
        let total = |outcome| {
            agent.metric(&format!(
                "socklb_backend_attempts_total{{outcome=\"{outcome}\",protocol=\"TCP\"}}"
            ))
        };
        patiently("the totals", || {
            let [tried, established, refused] =
                [total("tried")?, total("established")?, total("refused")?];
            ensure!(
                refused >= 3.0 && tried == established + refused,
                "{tried}, {established}, {refused}"
            );
            Ok(())
        })?;

        let event = await_event(lab, "BackendEjected", backend)?;
        assert_eq!(event["involvedObject"]["uid"], web.created["metadata"]["uid"]);
        // Each node's post has the same name, unless a new window has just begun.
        patiently("the second node's post", || {
            let refused = |node: lab::Place| {
                anyhow::Ok(
                    lab[node]
                        .series("rest_client_requests_total{code=\"409\"")?
                        .iter()
                        .any(|(it, _)| it.contains("POST")),
                )
            };
            let events = events(lab, "BackendEjected")?;
            let is_late = |it: &serde_json::Value| {
                it["firstTimestamp"].as_str().is_some_and(|it| &it[15..18] == "0:0")
            };
            ensure!(if events.len() == 1 {
                refused(NodeA)? || refused(NodeB)?
            } else {
                events.iter().any(is_late)
            });
            Ok(())
        })?;
        heal(&lab[B1])?;
        patiently("the return", || {
            has(&agent.log(), &format!("{backend} is no longer ejected: it answers a probe"))
        })?;
        await_ejected(lab, "web", &[])?;
        assert_eq!(ask(lab, &["explain", "lab/web"])?.0, 0);
        Ok(())
    })
}

#[test]
fn a_retransmitted_syn_goes_to_another_backend_even_with_no_agent() -> Result<()> {
    in_lab(|lab| {
        let specs = [
            json!({"type": "NodePort"}),
            json!({"type": "NodePort", "sessionAffinity": "ClientIP"}),
        ];
        let (web, opted_out) = (
            lab.api.service("web", specs[0].clone(), &[A2, B1])?,
            lab.api.service("kept", specs[0].clone(), &[A2, B1])?,
        );
        opted_out.patch(json!({"metadata": {"annotations": {ANNOTATION: "report"}}}))?;
        let sticky = lab.api.service("sticky", specs[1].clone(), &[B1])?;
        let mut agent = start(lab, &[])?;
        await_serving(&lab[Outside], sticky.node_port(NodeA, V4), &[B1])?;
        sticky.set_backends(&[A2, B1])?;
        patiently("the change", || {
            ensure!(in_kernel(lab, sticky.frontend(V4), "TCP")? == [A2, B1]);
            Ok(())
        })?;
        agent.kill();
        black_hole(&lab[B1])?;

        let outside = &lab[Outside];
        let frontends = [
            web.node_port(NodeA, V4),
            web.node_port(NodeA, V6),
            opted_out.node_port(NodeA, V4),
            sticky.node_port(NodeA, V4),
        ];
        let failed = thread::scope(|scope| {
            let dial = |to| {
                Vec::from_iter(
                    (0..24).map(|_| scope.spawn(move || traffic::ask_tcp(outside, to, seconds(5)))),
                )
            };
            frontends.map(dial).map(|all| {
                all.into_iter().map(|it| it.join().unwrap()).filter(Result::is_err).count()
            })
        });
        assert!(matches!(failed, [0, 0, 1..24, 24]), "{failed:?}");
        Ok(())
    })
}

#[test]
fn a_backend_that_the_node_may_not_probe_is_tried_again_by_time_with_backoff() -> Result<()> {
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        let web = service(lab, "web", &[A2, B1, B2])?;
        await_backends(lab, &web, &[A2, B1, B2])?;
        let policy = format!("ip saddr {} drop", NodeA.address(V4));
        let (_, attempts) = dialling(&lab[A1], web.frontend(V4), |_| {
            black_hole(&lab[B1])?;
            black_hole(&lab[B2])?;
            await_ejected(lab, "web", &[B1, B2])?;
            // Until its clients have given up, whose SYNs would show that it is back.
            thread::sleep(PATIENCE + seconds(1));
            lab[B1].nft(&format!("flush chain inet fault in\nadd rule inet fault in {policy}"))?;
            let began = Instant::now();
            await_ejected(lab, "web", &[B2])?;
            ensure!(began.elapsed() > seconds(2), "no probe could have brought it back");
            patiently("b2's trial", || {
                has(&agent.log(), "10.244.2.12:8080/TCP of lab/web stays ejected")
            })?;
            await_serving(&lab[A1], web.frontend(V4), &[A2, B1])?;
            lab::throughout("the longer ejection", seconds(sized([1, 1, 12]).into()), || {
                ensure!(agent.log().matches("trying backend 10.244.2.12").count() == 1);
                Ok(())
            })
        })?;
        let failed = attempts.failed();
        let first = failed.iter().map(|it| it.began).min().context("none failed")?;
        let in_trial = failed.iter().filter(|it| it.began > first + seconds(8)).count();
        assert!((1..=5).contains(&in_trial), "the trial cost {in_trial} connections");
        Ok(())
    })
}

#[test]
fn other_zones_serve_but_a_local_policy_is_not_widened_and_its_health_port_tells() -> Result<()> {
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let hinted = |place, node| {
            Endpoint(place, json!({"hints": {"forZones": [{"name": format!("zone-of-{node}")}]}}))
        };
        let zoned = lab.api.service("zoned", json!({}), &[hinted(A2, NodeA), hinted(B1, NodeB)])?;
        let local = lab.api.balanced(
            "local",
            1,
            json!({"externalTrafficPolicy": "Local"}),
            &[] as &[lab::Place],
        )?;
        local.set_slices("main", objects::tcp_and_udp(traffic::OTHER_PORT), &[A1, A2, B1])?;
        let port = local.created["spec"]["healthCheckNodePort"].as_u64().context("no port")? as u16;
        let await_count = |count: u64, code| {
            patiently("the health port", || {
                let reply =
                    Reply::fetch(&lab[Outside], SocketAddr::new(NodeA.address(V4), port), "/")?
                        .expect(code)?;
                ensure!(reply.json()?["localEndpoints"] == count, "{}", reply.body);
                Ok(())
            })
        };
        await_backends(lab, &zoned, &[A2])?;
        await_serving(&lab[Outside], local.balancer(V4), &[A1, A2])?;
        await_count(2, 200)?;

        black_hole(&lab[A2])?;
        dialling(&lab[A1], zoned.frontend(V4), |_| await_ejected(lab, "zoned", &[A2]))?;
        traffic::expect_backends(&lab[A1], zoned.frontend(V4), &[B1])?;
        dialling(&lab[Outside], local.balancer(V4), |_| {
            await_count(1, 200)?;
            afflict(&lab[A1], "tcp dport 9090 drop")?;
            await_count(0, 503)?;
            // Even if b1 is known to answer.
            let _ = traffic::spread(&lab[NodeA], local.frontend(V4), 1);
            let outcome = traffic::ask_tcp(&lab[Outside], local.balancer(V4), PATIENCE / 2);
            ensure!(
                outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::TimedOut),
                "{outcome:?}"
            );
            Ok(())
        })?;
        heal(&lab[A1])?;
        heal(&lab[A2])?;
        await_count(2, 200)?;
        await_backends(lab, &zoned, &[A2])
    })
}

#[test]
fn another_sock_ops_program_keeps_its_callbacks_and_cannot_blind_ours() -> Result<()> {
    const PIN: &str = "/sys/fs/bpf/neighbour";
    const RETRANSMISSIONS: u64 = 2;
    let step = |code: u64, registers: u64, offset: i16, value: u64| {
        code | registers << 8 | u64::from(offset as u16) << 16 | value << 32
    };
    let (load, store, set, jump_unless, call, exit) = (0x61, 0x62, 0xb7, 0x55, 0x85, 0x95);
    // At a connect it overwrites the socket's callback flags. Once established, it marks the socket if its flag is still set.
    let neighbour = [
        step(load, 0x12, 0, 0),
        step(jump_unless, 0x02, 3, 3),
        step(set, 0x02, 0, RETRANSMISSIONS),
        step(call, 0, 0, 59),
        step(0x05, 0, 11, 0),
        step(jump_unless, 0x02, 10, 4),
        step(load, 0x12, 84, 0),
        step(0x57, 0x02, 0, RETRANSMISSIONS),
        step(jump_unless, 0x02, 7, RETRANSMISSIONS),
        step(store, 0x0a, -4, 7),
        step(set, 0x02, 0, libc::SOL_SOCKET as u64),
        step(set, 0x03, 0, libc::SO_MARK as u64),
        step(0xbf, 0xa4, 0, 0),
        step(0x07, 0x04, 0, u64::from(-4_i32 as u32)),
        step(set, 0x05, 0, 4),
        step(call, 0, 0, 49),
        step(set, 0x00, 0, 1),
        step(exit, 0, 0, 0),
    ];
    for is_first in [true, false] {
        in_lab(|lab| {
            pin_foreign_program(lab, PIN, Purpose::SOCK_OPS, &neighbour)?;
            let attach = || {
                lab[NodeA].sh(&format!(
                    "bpftool cgroup attach /sys/fs/cgroup sock_ops pinned {PIN} multi"
                ))
            };
            let web = service(lab, "web", &[A2, B1])?;
            is_first.then(attach).transpose()?;
            let agent = start(lab, &[])?;
            (!is_first).then(attach).transpose()?;
            await_backends(lab, &web, &[A2, B1])?;
            let stream = traffic::connect_tcp(&lab[A1], web.frontend(V4), PATIENCE)?;
            assert_eq!(socket2::SockRef::from(&stream).mark()?, 7);

            black_hole(&lab[B1])?;
            let impatient = || {
                traffic::ask_tcp(
                    &lab[A1],
                    web.frontend(V4),
                    Duration::from_millis(sized([900, 300, 300]).into()),
                )
            };
            lab::steady::steadily(interval(), impatient, |_| await_ejected(lab, "web", &[B1]))?;
            eventually("a clean bill", seconds(5), || {
                let health = agent.probe("/healthz")?.expect(200)?.body;
                ensure!(!health.contains("another program"), "{health}");
                Ok(())
            })
        })?;
    }
    Ok(())
}

#[test]
fn a_client_with_affinity_leaves_a_dead_backend_for_one_that_serves_others() -> Result<()> {
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let web = lab.api.service("web", json!({"sessionAffinity": "ClientIP"}), &[B2])?;
        let to = web.frontend(V4);
        await_serving(&lab[A2], to, &[B2])?;
        web.set_backends(&[B1, B2])?;
        patiently("the set", || {
            ensure!(in_kernel(lab, to, "TCP")? == [B1, B2]);
            Ok(())
        })?;
        let bound_to_b1 = (50..70).find_map(|host| {
            let pod = lab.pod(&format!("client-{host}"), host, json!({})).ok()?;
            traffic::expect_backends(&pod, to, &[B1]).ok().map(|()| pod)
        });
        let client = bound_to_b1.context("no client got b1")?;
        dialling(&lab[A2], to, |_| {
            black_hole(&lab[B1])?;
            dialling(&client, to, |_| await_ejected(lab, "web", &[B1]))
        })?;
        traffic::expect_backends(&client, to, &[B2])
    })
}

#[test]
fn a_handshake_that_is_only_slow_is_moved_once() -> Result<()> {
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let web = lab.api.service("web", json!({"type": "NodePort"}), &[B1, B2])?;
        let to = web.node_port(NodeA, V4);
        await_serving(&lab[Outside], to, &[B1, B2])?;
        [B1, B2]
            .into_iter()
            .try_for_each(|pod| afflict(&lab[pod], "tcp flags syn counter drop"))?;
        ensure!(traffic::connect_tcp(&lab[Outside], to, Duration::from_millis(7500)).is_err());
        let syns = [B1, B2].map(|pod| lab[pod].sh("nft list table inet fault").unwrap_or_default());
        let has_one = |listing: &&String| listing.contains("packets 1 ");
        ensure!(syns.iter().filter(has_one).count() == 1, "{syns:?}");
        Ok(())
    })
}
