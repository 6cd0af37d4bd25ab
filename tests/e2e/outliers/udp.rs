//! UDP has no handshake, so only silence from a server that should answer counts.

use std::{net::UdpSocket, thread, time::Instant};

use anyhow::{Result, ensure};
use lab::{
    Family::{V4, V6},
    Place::*,
    dns, objects, patiently,
    steady::steadily,
    traffic::{self, PATIENCE},
};
use serde_json::json;

use super::scene::*;
use crate::fixture::*;

#[test]
fn a_dead_dns_pod_is_avoided_and_flows_and_sockets_leave_it() -> Result<()> {
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        let (_kept, mut doomed) = (lab.start_coredns(A2)?, lab.start_coredns(B1)?);
        let service = lab.dns_service(&[B1])?;
        for (family, is_killed) in [(V4, false), (V6, true)] {
            let (inside, outside) =
                (service.port(family, dns::PORT), service.node_port(NodeA, family));
            service.set_slices("main", service.created["spec"]["ports"].clone(), &[B1])?;
            let await_set = |backends: &[_]| {
                patiently("the set", || {
                    ensure!(in_kernel(lab, service.port(V4, dns::PORT), "UDP")? == backends);
                    Ok(())
                })
            };
            await_set(&[B1])?;
            patiently("DNS", || dns::look_up(&lab[A1], inside))?;
            let held = [dns::connect(&lab[A1], inside)?, dns::connect(&lab[Outside], outside)?];
            held.iter().try_for_each(dns::ask)?;
            service.set_slices(
                "main",
                json!([{"name": "dns", "protocol": "UDP", "port": dns::PORT}]),
                &[A2, B1],
            )?;
            await_set(&[A2, B1])?;

            let (took, _) = steadily(
                interval(),
                || dns::look_up(&lab[A1], inside),
                |_| {
                    if is_killed {
                        doomed.kill()
                    } else {
                        black_hole(&lab[B1])?
                    }
                    let began = Instant::now();
                    await_ejected(lab, "dns", &[B1]).map(|_| began.elapsed())
                },
            )?;
            println!("  ejected after {took:.1?}");
            (0..20).try_for_each(|_| dns::look_up(&lab[A1], inside))?;
            held.iter().try_for_each(|socket| {
                lab::eventually("a move", seconds(5), || dns::ask(socket))
            })?;
            if is_killed {
                doomed = lab.start_coredns(B1)?
            } else {
                heal(&lab[B1])?
            }
            await_ejected(lab, "dns", &[])?;
        }
        assert_eq!(agent.log().matches("no longer ejected: it answers a probe").count(), 2);
        Ok(())
    })
}

#[test]
fn another_udp_server_is_ejected_once_it_ignores_several_sockets_and_gets_no_probe() -> Result<()> {
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        let echo = service(lab, "echo", &[A2, B1])?;
        await_backends(lab, &echo, &[A2, B1])?;
        let to = echo.frontend(V4);
        let ask = || traffic::ask_udp(&traffic::udp_socket(&lab[A1], to, PATIENCE)?, to);
        (0..40).try_for_each(|_| ask().map(drop))?;
        black_hole(&lab[B1])?;
        let (found, _) = steadily(interval(), ask, |_| await_ejected(lab, "echo", &[B1]))?;
        assert_eq!((&found[0]["protocol"], found.len()), (&json!("UDP"), 1));
        (0..20).try_for_each(|_| ask().map(drop))?;
        assert_eq!(agent.metric(PROBES)?, 0.0);
        Ok(())
    })
}

#[test]
fn one_way_udp_is_never_ejected_for_silence() -> Result<()> {
    const STATSD: u16 = 8125;
    in_lab(|lab| {
        let agent = start(lab, &[])?;
        // b1 never answers, and b2 greets its first sender, while a2 answers everything.
        let sink = |place: lab::Place| {
            let address = (place.address(V4), STATSD).into();
            let socket = traffic::udp_socket(&lab[place], address, PATIENCE)?;
            socket2::SockRef::from(&socket).bind(&address.into())?;
            anyhow::Ok(socket)
        };
        let (_silent, greeter): (UdpSocket, _) = (sink(B1)?, sink(B2)?);
        let statsd = service(lab, "statsd", &[A2])?;
        statsd.set_slices("sinks", objects::tcp_and_udp(STATSD), &[B1, B2])?;
        let to = statsd.frontend(V4);
        patiently("the set", || {
            ensure!(in_kernel(lab, to, "UDP")? == [A2, B1, B2]);
            Ok(())
        })?;
        let stream = || {
            let socket = traffic::connect_udp(&lab[A1], to, PATIENCE)?;
            (0..4).try_for_each(|_| socket.send(b"hits:1|c").map(drop))
        };
        // The greeting follows the very first datagram, as on a busy machine.
        greeter.set_read_timeout(Some(PATIENCE / 30))?;
        let _greeted = patiently("b2's first sender", || {
            let socket = traffic::connect_udp(&lab[A1], to, PATIENCE)?;
            socket.send(b"hits:1|c")?;
            greeter.send_to(b"hello", greeter.recv_from(&mut [0; 16])?.1).map(|_| socket)
        })?;
        steadily(interval(), stream, |_| {
            thread::sleep(WATCH);
            Ok(())
        })?;
        assert!(
            agent.metric(
                "socklb_backend_attempts_total{outcome=\"established\",protocol=\"UDP\"}"
            )? > 0.0
        );
        assert_eq!((outliers(lab, "statsd")?, agent.metric(EJECTED)?), (Vec::new(), 0.0));
        Ok(())
    })
}

#[test]
fn a_dead_dns_pod_is_avoided_for_the_node_and_for_outside_clients() -> Result<()> {
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let _servers = (lab.start_coredns(B1)?, lab.start_coredns(B2)?);
        let service = lab.dns_service(&[B1, B2])?;
        let inside = service.port(V4, dns::PORT);
        patiently("the set", || {
            ensure!(in_kernel(lab, inside, "UDP")? == [B1, B2]);
            Ok(())
        })?;
        for (from, to) in [(Outside, service.node_port(NodeA, V4)), (NodeA, inside)] {
            let look_up = || dns::look_up(&lab[from], to);
            (0..20).try_for_each(|_| look_up())?;
            black_hole(&lab[B1])?;
            steadily(interval(), look_up, |_| await_ejected(lab, "dns", &[B1]))?;
            heal(&lab[B1])?;
            await_ejected(lab, "dns", &[])?;
        }
        Ok(())
    })
}

#[test]
fn datagrams_that_a_server_ignores_cost_it_neither_its_sessions_nor_its_load_balancer() -> Result<()>
{
    in_lab(|lab| {
        let _agent = start(lab, &[])?;
        let game =
            lab.api.balanced("game", 1, json!({"externalTrafficPolicy": "Local"}), &[A2, B1])?;
        let to = game.frontend(V4);
        await_serving(&lab[A1], to, &[A2, B1])?;
        let session = |place| {
            patiently("a session", || {
                let socket = traffic::connect_udp(&lab[A1], to, PATIENCE)?;
                ensure!(traffic::ask_connected(&socket, to)?.place == place);
                Ok(socket)
            })
        };
        let (quiet, busy) = (session(A2)?, session(B1)?);
        steadily(
            interval(),
            || traffic::ask_connected(&quiet, to),
            |_| {
                thread::sleep(seconds(1));
                Ok(())
            },
        )?;
        afflict(&lab[A2], "udp length 108 drop")?;
        let chatter = || {
            traffic::udp_socket(&lab[A1], to, PATIENCE)?.send_to(&[0; 100], to)?;
            traffic::ask_connected(&busy, to)
        };
        steadily(interval(), chatter, |_| await_ejected(lab, "game", &[A2]))?;
        thread::sleep(seconds(1));
        let port = game.created["spec"]["healthCheckNodePort"].as_u64().unwrap_or(0) as u16;
        let health = lab::Reply::fetch(&lab[Outside], (NodeA.address(V4), port).into(), "/")?;
        assert_eq!(health.json()?["localEndpoints"], 1);
        assert_eq!(traffic::ask_connected(&quiet, to)?.place, A2);
        Ok(())
    })
}
