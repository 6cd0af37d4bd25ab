//! The path that each pod gets.

use std::{thread, time::Instant};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Agent,
    Family::V4,
    Place::*,
    objects::Service,
    patiently, throughout,
    traffic::{self, PATIENCE},
};
use serde_json::json;

use super::scene::*;
use crate::{clients::privileges::*, fixture::*};

#[test]
fn a_meshed_and_a_plain_pod_run_side_by_side_and_no_sidecar_is_ever_bypassed() -> Result<()> {
    in_own_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        let expect = |agent: &Agent, value: &str, reason: &str| {
            patiently(reason, || {
                let mode = &agent.probe("/healthz")?.json()?["modes"]["socketLb"];
                has(&mode["reason"].to_string(), reason).and(has(&mode["value"].to_string(), value))
            })
        };
        service(lab, "istiod", &[B1])?;
        let mut agent = lab.start_agent(NodeA, &[])?;
        expect(&agent, "all", "no known mesh")?;
        install_istio(lab)?;
        expect(&agent, "host", "istio-system/istiod")?;

        // However soon it connects, and even if only its rules tell.
        for number in 20..30 {
            let is_annotated = number % 2 == 0;
            let marks =
                if is_annotated { json!({"sidecar.istio.io/status": "{}"}) } else { json!({}) };
            let pod = lab.pod(&format!("early{number}"), number, marks)?;
            if !is_annotated {
                await_reason(lab, &pod, "finding out")?;
                pod.nft(SIDECAR)?;
            }
            (0..3).try_for_each(|_| takes(&pod, to, "packet")).context(pod.name.clone())?;
        }
        let meshed = lab.pod("meshed", 30, json!({"linkerd.io/proxy-version": "edge"}))?;
        let (plain, unhooked) =
            (lab.pod("plain", 31, json!({}))?, on_macvlan(lab, json!({PATH: "packet"}))?);
        await_reason(lab, &unhooked, "no packet hook")?;
        takes(&unhooked, to, "socket")?;
        await_path(&plain, to, "socket")?;
        let all_hold = || {
            [(&meshed, "packet"), (&plain, "socket"), (&unhooked, "socket")]
                .into_iter()
                .try_for_each(|(pod, path)| takes(pod, to, path).context(pod.name.clone()))
        };
        all_hold()?;
        let why = "it is in a mesh (Linkerd)";
        assert_has(&socklb(lab, &["status"])?, &["istio-system/istiod", "lab/meshed", why]);
        assert_has(&socklb(lab, &["explain", "lab/web"])?, &["in its socket", "lab/meshed", why]);
        ensure!(agent.metric("socklb_pods{path=\"packet\"}")? == 1.0);

        // With no agent, and with one that cannot reach the API server.
        agent.kill();
        all_hold()?;
        lab.stop_api_server()?;
        agent = lab.spawn_agent(NodeA, &[])?;
        expect(&agent, "host", "kept until")?;
        patiently("the pods", || has(&socklb(lab, &["status"])?, "it is in a mesh"))?;
        throughout("the paths", seconds(1), all_hold)?;
        lab.start_api_server()?;

        for (flag, path) in [("--socket-lb=all", "socket"), ("--socket-lb=host", "packet")] {
            agent.kill();
            agent = lab.start_agent(NodeA, &[flag])?;
            [&meshed, &plain].into_iter().try_for_each(|pod| takes(pod, to, path))?;
        }
        agent.kill();
        agent = lab.start_agent(NodeA, &[])?;
        lab.api.delete(&format!("{ISTIOD}/istiod"))?;
        expect(&agent, "all", "no known mesh")?;
        all_hold()
    })
}

#[test]
fn a_pod_keeps_its_path_at_every_moment_of_a_restart() -> Result<()> {
    in_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        let agent = lab.start_agent(NodeA, &[])?;
        let pod = lab.pod("pod", 20, json!({PATH: "packet"}))?;
        await_path(&pod, to, "packet").and(await_cookie(lab))?;
        let dial = || has(traffic::path(&traffic::connect_tcp(&pod, to, PATIENCE)?)?, "packet");
        patiently("the record by namespace", dial)?;
        drop(agent);
        thread::scope(|scope| {
            let restart = |_| lab.start_agent(NodeA, &[]).map(drop);
            let restarts = scope.spawn(move || (0..5).try_for_each(restart));
            while !restarts.is_finished() {
                dial()?;
                thread::sleep(seconds(1) / 5000);
            }
            restarts.join().expect("a restart panicked")
        })
    })
}

/// What a pod may do, how it undoes that, and what `status` then says.
const EVIDENCE: [(&str, &str, &str); 9] = [
    ("ip rule add to 192.0.2.1 prohibit", "ip rule del to 192.0.2.1", "routing rules"),
    ("ip tuntap add tun0 mode tun; ip link set tun0 up", "ip link del tun0", "tun0"),
    ("ip route add blackhole 192.0.2.0/24", "ip route del 192.0.2.0/24", "does not leave"),
    (
        "ip route add 192.0.2.0/24 via 192.0.2.1 dev eth0 onlink",
        "ip route del 192.0.2.0/24",
        "gateways",
    ),
    (
        "ip -6 route add unreachable 2001:db8:9::/64",
        "ip -6 route del 2001:db8:9::/64",
        "does not leave",
    ),
    ("ip addr add 192.0.2.1/32 dev lo", "ip addr del 192.0.2.1/32 dev lo", "addresses"),
    ("iptables -t nat -A OUTPUT -p tcp --dport 1 -j REDIRECT", "nft flush ruleset", "netfilter"),
    ("ip route add local default dev lo table 133", "", "a routing table"),
    ("iptables-legacy -t nat -A OUTPUT -p tcp --dport 1 -j REDIRECT", "", "iptables-legacy nat"),
];

#[test]
fn what_a_running_pod_does_to_its_network_changes_its_path() -> Result<()> {
    in_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        // As root, as shipped, and as the first release's manifests had it.
        let lacks: [&[u32]; 3] = [&[], &[SYS_ADMIN], &[SYS_ADMIN, NET_BROADCAST]];
        for (round, lacking) in (0..).zip(lacks) {
            let (_agent, mut slowest) = (start_without(lab, lacking)?, seconds(0));
            for (number, (change, undo, reason)) in (20 + 10 * round..).zip(EVIDENCE) {
                let is_hidden = undo.starts_with("nft") || undo.starts_with("ip rule");
                if is_hidden && lacking.contains(&NET_BROADCAST) {
                    continue;
                }
                let pod = lab.pod(&format!("pod{number}"), number, json!({}))?;
                await_reason(lab, &pod, "no routing")?;
                pod.sh(change)?;
                let began = Instant::now();
                await_reason(lab, &pod, reason)?;
                slowest = slowest.max(began.elapsed());
                takes(&pod, to, "packet")?;
                if !undo.is_empty() && (lacking.is_empty() || !is_hidden) {
                    pod.sh(undo)?;
                    await_path(&pod, to, "socket").context(undo)?;
                }
            }
            println!("  without capabilities {lacking:?}, the slowest took {slowest:?}");
            // It is meant to take under a second, on a machine that runs nothing else.
            ensure!(slowest < seconds(3));
        }
        Ok(())
    })
}

#[test]
fn annotations_override_the_choice_and_open_connections_survive_it() -> Result<()> {
    in_lab(|lab| {
        let (web, other) = (service(lab, "web", &[A2, B1, B2])?, service(lab, "other", &[B1])?);
        let (to, agent) = (web.frontend(V4), lab.start_agent(NodeA, &[])?);
        let (pod, unhooked) = (lab.pod("pod", 20, json!({}))?, on_macvlan(lab, json!({}))?);
        await_reason(lab, &pod, "no routing")?;

        let mut open = Vec::new();
        for path in ["socket", "packet", "socket", "packet"] {
            annotate(lab, &pod, Some(path))?;
            await_path(&pod, to, path).and(await_cookie(lab))?;
            let stream = traffic::connect_tcp(&pod, to, PATIENCE)?;
            traffic::greeting(&stream)?;
            let (connected, unconnected) = (
                traffic::connect_udp(&pod, to, PATIENCE)?,
                traffic::udp_socket(&pod, to, PATIENCE)?,
            );
            let ask = move || {
                anyhow::Ok([
                    traffic::ask_connected(&connected, to)?,
                    traffic::ask_udp(&unconnected, to)?,
                ])
            };
            open.push((stream, ask()?, ask));
            for (stream, first, ask) in open.iter().cycle().take(40) {
                traffic::echo(stream)?;
                ensure!(ask()? == *first && stream.peer_addr()? == to, "a flow has moved");
            }
        }

        // One that has had no answer yet, as a resolver's may not.
        let unanswered = (0..8)
            .map(|_| traffic::udp_socket(&pod, to, PATIENCE))
            .collect::<Result<Vec<_>, _>>()?;
        unanswered.iter().try_for_each(|socket| socket.send_to(b"?", to).map(drop))?;
        annotate(lab, &pod, None)?;
        await_path(&pod, to, "socket")?;
        for socket in unanswered {
            socket.send_to(b"?", to)?;
            let (first, second) = (traffic::receive(&socket)?, traffic::receive(&socket)?);
            ensure!(first == second && first.1 == to, "{first:?}, and then {second:?}");
        }

        let set = |service: &Service, value| service.patch(annotation(value));
        pod.nft(SIDECAR)?;
        for (on_pod, on_service, expected) in [
            (Some("socket"), None, "socket"),
            (Some("socket"), Some("packet"), "packet"),
            (None, Some("socket"), "socket"),
            (Some("packet"), Some("socket"), "packet"),
            (None, Some("sockets"), "packet"),
        ] {
            annotate(lab, &pod, on_pod).and(set(&web, on_service))?;
            await_reason(lab, &pod, if on_pod.is_some() { "annotation" } else { "netfilter" })?;
            await_path(&pod, to, expected)?;
            takes(&pod, other.frontend(V4), on_pod.unwrap_or("packet"))?;
        }
        annotate(lab, &pod, Some("\u{1b}[31m"))?;
        patiently("an Event on each", || {
            let events = json!(events(lab, "InvalidAnnotation")?).to_string();
            has(&events, "\"kind\":\"Pod\"").and(has(&events, "\"kind\":\"Service\""))
        })?;
        assert_has(&socklb(lab, &["explain", "lab/web"])?, &["write socket or packet"]);

        set(&other, Some("packet"))?;
        await_path(&lab[A1], other.frontend(V4), "packet")?;
        [&*unhooked, &lab[NodeA]]
            .into_iter()
            .try_for_each(|it| takes(it, other.frontend(V4), "socket"))?;
        assert_has(
            &socklb(lab, &["explain", "lab/other"])?,
            &["on its interface", "the Service's socklb/path"],
        );
        agent.expect_health(GREEN)
    })
}
