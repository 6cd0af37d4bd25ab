//! How connected UDP sockets are moved: how soon, which ones, and with what privilege.

use std::{
    net::{SocketAddr, UdpSocket},
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
    time::Instant,
};

use anyhow::{Result, ensure};
use lab::{
    Family::{V4, V6},
    Lab,
    Place::{self, *},
    objects::Service,
    patiently,
    traffic::{self, PATIENCE, ask_connected, connect_udp},
};

use super::privileges::*;
use crate::{bpftool::dump, faults::Held, fixture::*, growth::await_metric};

fn outcome(name: &str) -> String {
    format!("socklb_udp_sockets_total{{outcome=\"{name}\"}}")
}

/// From a pod and from the node, in both families and IPv4-mapped.
fn sockets(lab: &Lab, service: &Service) -> Result<Vec<(UdpSocket, SocketAddr)>> {
    let frontends =
        [service.frontend(V4), service.frontend(V6), traffic::mapped(service.frontend(V4))];
    let pairs = [A1, NodeA].into_iter().flat_map(|client| frontends.map(|to| (client, to)));
    pairs.map(|(client, to)| Ok((connect_udp(&lab[client], to, PATIENCE)?, to))).collect()
}

fn reach(sockets: &[(UdpSocket, SocketAddr)], backend: Place) -> Result<()> {
    sockets.iter().try_for_each(|(socket, to)| {
        let place = ask_connected(socket, *to)?.place;
        ensure!(place == backend, "{to} led to {place}, not {backend}");
        Ok(())
    })
}

fn records(lab: &Lab) -> Result<usize> {
    Ok(dump(&lab[NodeA], &format!("pinned {PIN_DIR}/live/udp_sockets_v1"))?.len())
}

#[test]
fn the_next_datagram_after_a_move_reaches_a_live_backend_and_no_other_socket_is_touched()
-> Result<()> {
    in_lab(|lab| {
        let (dns, other) = (service(lab, "dns", &[B1])?, service(lab, "other", &[B1])?);
        let agent = lab.start_agent(NodeA, &[])?;
        let count = if lab::guest::certificate().is_some() { 1 } else { 100 };
        let moving: Vec<_> = (0..count)
            .map(|_| sockets(lab, &dns))
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect();
        let mut staying = sockets(lab, &other)?;
        let pod = SocketAddr::new(B1.address(V4), traffic::PORT);
        staying.push((connect_udp(&lab[A1], pod, PATIENCE)?, pod));
        // This one dialled the Service, and then the pod.
        staying.push((connect_udp(&lab[A1], dns.frontend(V4), PATIENCE)?, pod));
        staying[7].0.connect(pod)?;

        // A pending error, from a backend that died before the cluster knew.
        lab[B1].nft("table ip gone {\nchain in {\ntype filter hook input priority 0\nudp dport 8080 reject\n}\n}")?;
        moving[0].0.send(b"?")?;
        lab[B1].nft("delete table ip gone")?;
        dns.set_backends(&[B2])?;
        let began = Instant::now();
        await_metric(&agent, &outcome("moved"), |moved| moved == moving.len() as f64)?;
        println!("  {} sockets moved in {} ms", moving.len(), began.elapsed().as_millis());
        reach(&moving, B2)?;
        reach(&staying, B1)?;

        assert_eq!(records(lab)?, moving.len() + 6);
        drop((moving, staying));
        // They live on in any child that another test has forked, until it execs.
        patiently("no records", || {
            ensure!(records(lab)? == 0);
            Ok(())
        })?;
        assert_eq!(agent.metric(&outcome("aborted"))?, 0.0);
        assert_eq!(agent.probe("/healthz")?.json()?["modes"]["udpFollowing"]["value"], "reconnect");
        Ok(())
    })
}

#[test]
fn sockets_older_than_socklb_and_changes_made_while_it_was_down_are_followed() -> Result<()> {
    in_lab(|lab| {
        let dns = service(lab, "dns", &[B1])?;
        let mut all = sockets(lab, &dns)?;
        let mut agent = lab.start_agent(NodeA, &[])?;
        await_pods(&agent, 2)?;
        await_metric(&agent, &outcome("moved"), |moved| moved == 3.0)?;
        all.extend(sockets(lab, &dns)?);
        reach(&all, B1)?;
        agent.kill();
        dns.set_backends(&[A2])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        patiently("the move", || reach(&all, A2))
    })
}

#[test]
fn a_move_never_undoes_the_applications_own_connect() -> Result<()> {
    in_lab(|lab| {
        let dns = service(lab, "dns", &[B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        let (to, pod) = (dns.frontend(V4), SocketAddr::new(A2.address(V4), traffic::PORT));
        let sockets =
            (0..50).map(|_| connect_udp(&lab[A1], to, PATIENCE)).collect::<Result<Vec<_>, _>>()?;
        // The agent looks for sockets after each change, and the race is with that search.
        let (changes, turns) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let change = || dns.set_backends(&[[B2, B1][changes.fetch_add(1, Relaxed) % 2]]);
        let redial = || {
            let socket = &sockets[turns.fetch_add(1, Relaxed) % sockets.len()];
            socket.connect(pod)?;
            for _ in 0..10 {
                ensure!(socket.peer_addr()? == pod && ask_connected(socket, pod)?.place == A2);
            }
            Ok(socket.connect(to)?)
        };
        under_traffic("the changes", change, || {
            under_traffic("the moves", redial, || {
                await_metric(&agent, &outcome("moved"), |moved| moved > 1000.0)
            })
        })
    })
}

#[test]
fn a_socket_that_cannot_be_moved_gets_an_error() -> Result<()> {
    in_lab(|lab| {
        let (dns, ipvs) = (service(lab, "dns", &[B1])?, service(lab, "ipvs", &[B1])?);
        lab[NodeA].ip(&format!(
            "link add kube-ipvs0 type veth\naddr add {} dev kube-ipvs0",
            ipvs.frontend(V4).ip()
        ))?;
        let wrong_source = connect_udp(&lab[NodeA], ipvs.frontend(V4), PATIENCE)?;
        let agent = lab.start_agent(NodeA, &[])?;
        let no_route = connect_udp(&lab[A1], dns.frontend(V4), PATIENCE)?;
        lab[A1].ip(&format!("route add unreachable {}", B2.address(V4)))?;
        dns.set_backends(&[B2])?;
        await_metric(&agent, &outcome("aborted"), |aborted| aborted == 2.0)?;
        for socket in [wrong_source, no_route] {
            assert_eq!(
                traffic::receive(&socket).unwrap_err().raw_os_error(),
                Some(libc::ECONNABORTED)
            );
        }
        Ok(())
    })
}

#[test]
fn a_pod_with_no_packet_path_outlasts_an_empty_service() -> Result<()> {
    in_lab(|lab| {
        let dns = service(lab, "dns", &[B1])?;
        let agent = lab.start_agent(NodeA, &["--interfaces=!*"])?;
        let all = sockets(lab, &dns)?;
        for (backends, moves) in [(&[][..], 6.0), (&[B2], 12.0)] {
            dns.set_backends(backends)?;
            await_metric(&agent, &outcome("moved"), |moved| moved == moves)?;
        }
        reach(&all, B2)
    })
}

#[test]
fn following_reads_nothing_while_no_socket_is_affected_and_holds_up_no_update() -> Result<()> {
    in_lab(|lab| {
        let (dns, other) = (service(lab, "dns", &[B1])?, service(lab, "other", &[B1])?);
        let first = service(lab, "first", &[B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        let _unaffected = sockets(lab, &other)?;
        let io = format!(
            "/proc/{}/task/{}/io",
            agent.pid(),
            crate::faults::thread_id(&agent, "sockets")?
        );
        let reads = || {
            anyhow::Ok(
                std::fs::read_to_string(&io)?
                    .lines()
                    .find(|it| it.starts_with("syscr"))
                    .map(str::to_owned),
            )
        };
        // Once it has moved a socket, the search that follows a start is over.
        let _affected = connect_udp(&lab[A1], first.frontend(V4), PATIENCE)?;
        first.set_backends(&[B2])?;
        await_metric(&agent, &outcome("moved"), |moved| moved == 1.0)?;
        let before = reads()?;
        dns.set_backends(&[B2])?;
        await_backends(lab, &dns, &[B2])?;
        lab::throughout("no search", seconds(1), || {
            ensure!(before.is_some() && reads()? == before);
            Ok(())
        })?;

        let _held = Held::thread(&agent, "sockets")?;
        other.set_backends(&[A2])?;
        await_backends(lab, &other, &[A2])
    })
}

#[test]
fn without_the_privilege_a_socket_gets_an_error_and_health_says_so() -> Result<()> {
    in_lab(|lab| {
        // As the container runtime names a pod's namespace.
        lab[NodeA].sh(&format!(
            "mkdir -p /run; mount -t tmpfs none /run; ip netns attach a1 {}",
            lab[A1].pid()
        ))?;
        let dns = service(lab, "dns", &[B1])?;
        let agent = start_without(lab, &[SYS_PTRACE])?;
        let (doomed, pod) = (sockets(lab, &dns)?, SocketAddr::new(B1.address(V4), traffic::PORT));
        let direct = [(connect_udp(&lab[A1], pod, PATIENCE)?, pod)];
        dns.set_backends(&[B2])?;
        await_metric(&agent, &outcome("aborted"), |aborted| aborted == 6.0)?;
        for (socket, to) in &doomed {
            assert_eq!(
                traffic::receive(socket).unwrap_err().raw_os_error(),
                Some(libc::ECONNABORTED),
                "{to}"
            );
            socket.connect(to)?;
        }
        reach(&doomed, B2)?;
        reach(&direct, B1)?;
        let health = agent.probe("/healthz")?.expect(200)?.json()?;
        assert_eq!(health["modes"]["udpFollowing"]["value"], "abort");
        assert_has(&health["warnings"].to_string(), &["ECONNABORTED", "CAP_SYS_PTRACE"]);

        drop(agent);
        let health = start_without(lab, &READ_ANY_DIRECTORY)?.probe("/healthz")?.body;
        assert_has(&health, &["ECONNABORTED", "other users' sockets"]);
        let agent = start_without(lab, &[SYS_PTRACE, SYS_ADMIN])?;
        dns.set_backends(&[B1])?;
        await_metric(&agent, &outcome("unreached"), |unreached| unreached == 3.0)?;
        patiently("the mode", || {
            has(&agent.probe("/healthz")?.body, "\"udpFollowing\":{\"value\":\"none\"")
        })?;

        // Given the privilege, it catches up with the pod's sockets.
        drop(agent);
        let _agent = lab.start_agent(NodeA, &[])?;
        patiently("the move", || reach(&doomed[..3], B1))
    })
}
