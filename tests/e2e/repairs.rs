//! Damage in the kernel is found, repaired and reported, or turns the node red.
//!
//! These wait for conditions. The chaos run holds each repair to its promised time.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Instant,
};

use anyhow::{Result, ensure};
use lab::{
    Agent,
    Family::V4,
    Lab,
    Place::*,
    objects, patiently, throughout,
    traffic::{self, PATIENCE},
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{
    bpftool::{SOCKET_HOOKS, attached, bpftool},
    faults::*,
    fixture::*,
    node::{await_node, backdate_condition},
};

pub fn repairs(agent: &Agent, kind: &str) -> Result<f64> {
    agent.metric(&format!("socklb_repairs_total{{kind=\"{kind}\"}}"))
}

/// It must hold a rebuild, which takes a guest's emulated verifier several seconds.
fn health_timeout(seconds: u64) -> String {
    let scale = if lab::guest::certificate().is_some() { 5 } else { 1 };
    format!("--health-timeout={}s", scale * seconds)
}

/// Waits for the one repair that `fault` calls for, and for it to be logged and posted.
fn expect_repair(
    lab: &Lab,
    agent: &Agent,
    kind: &str,
    text: &str,
    fault: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let before = repairs(agent, kind)?;
    fault()?;
    let began = Instant::now();
    patiently(text, || {
        ensure!(repairs(agent, kind)? > before, "nothing was repaired");
        Ok(())
    })?;
    println!("  {:>5} ms  {text}", began.elapsed().as_millis());
    assert_has(&agent.log(), &[text]);
    await_event(lab, "DatapathRepaired", text).map(drop)
}

#[test]
fn detached_links_are_attached_and_pinned_again() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let mut agent = lab.start_agent(NodeA, &[])?;
        for hook in ["connect", "sendmsg", "recvmsg", "getpeername"]
            .iter()
            .flat_map(|call| [4, 6].map(|v| format!("{call}{v}")))
            .chain(["sock_release", "sock_ops"].map(String::from))
        {
            expect_repair(lab, &agent, "hooks", &format!("attached again: {hook}"), || {
                detach(lab, &hook)
            })?;
            assert_eq!(attached(lab)?.len(), SOCKET_HOOKS);
        }
        agent.expect_health(GREEN)?;
        agent.kill();
        reaches(lab, &web, &[B1])?;
        assert_eq!(attached(lab)?.len(), SOCKET_HOOKS, "the new links were not pinned");
        Ok(())
    })
}

#[test]
fn at_10_000_services_the_first_sync_stays_green_and_damage_is_repaired() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        drop(lab.start_agent(NodeA, &[])?);
        let crowd = (0..10_000_u16).flat_map(|number| {
            let (name, [high, low]) = (format!("crowd-{number}"), number.to_be_bytes());
            let spec = json!({"clusterIP": Ipv4Addr::new(10, 96, 100 + high, low), "ports": [{"name": "tcp", "port": 80}]});
            let is_free = spec["clusterIP"] != json!(web.frontend(V4).ip());
            let objects = [objects::service(&name, spec), objects::slice_of(&name, (1..=10).map(|host| IpAddr::from([10, 128 + host, high, low])))];
            objects.into_iter().filter(move |_| is_free)
        });
        lab.control_plane()?.store(&crowd.collect::<Vec<_>>())?;

        let mut agent = lab.spawn_agent(NodeA, &["--health-timeout=5s"])?;
        patiently("the health port", || agent.probe("/livez"))?;
        while agent.probe("/readyz")?.code != 200 {
            agent.probe("/livez")?.expect(200)?;
            agent.probe("/healthz")?.expect(200)?;
        }
        assert!(agent.metric("socklb_table_entries{table=\"frontends\"}")? >= 10_000.0);
        assert!(lab.api.get(&objects::node_path(NodeA))?["spec"]["taints"].is_null());

        let to = web.frontend(V4);
        let texts = [
            "was deleted",
            "was pointed at another set",
            "the set of",
            "the backends of",
            "belongs to no Service",
            "the prefilter bit of",
        ];
        for (damage, text) in Damage::ALL.into_iter().zip(texts) {
            expect_repair(lab, &agent, "tables", text, || damage.inflict(lab, to))?;
            reaches(lab, &web, &[B1])?;
        }
        assert!(traffic::ask_tcp(&lab[A1], web.port(V4, 81), PATIENCE / 10).is_err());

        // Stopped, so that it cannot put pins back while they are being removed.
        expect_repair(lab, &agent, "pins", "missing pins", || {
            agent.signal(Signal::SIGSTOP)?;
            lab[NodeA].sh(&format!("rm -r {PIN_DIR}"))?;
            agent.signal(Signal::SIGCONT)
        })?;
        assert_eq!(
            lab.socklb(NodeA)?.arg("cleanup").output()?.status.code(),
            Some(3),
            "the lock was lost"
        );
        agent.kill();
        reaches(lab, &web, &[B1])
    })
}

#[test]
fn a_deleted_frontend_is_noticed_while_its_service_keeps_changing() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        let change = || [B2, B1].into_iter().try_for_each(|pod| web.set_backends(&[pod]));
        under_traffic("the repair", change, || {
            expect_repair(lab, &agent, "tables", "was deleted", || {
                Damage::Deleted.inflict(lab, web.frontend(V4))
            })
        })?;
        await_backends(lab, &web, &[B1])
    })
}

#[test]
fn a_frozen_map_is_rebuilt_while_services_keep_changing() -> Result<()> {
    in_lab(|lab| {
        let agent = lab.start_agent(NodeA, &[])?;
        for round in 0..3 {
            expect_repair(lab, &agent, "unwritable", "cannot write the frontends map", || {
                freeze_frontends(lab)?;
                await_backends(lab, &service(lab, &format!("new-{round}"), &[B1])?, &[B1])
            })?;
            agent.expect_health(GREEN)?;
        }
        Ok(())
    })
}

#[test]
fn when_the_rebuild_fails_too_the_oldest_change_turns_the_node_red() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let log = lab.sandbox.directory.join("termination-log");
        let agent = lab.start_agent(
            NodeA,
            &[&health_timeout(4), "--termination-log", &log.to_string_lossy()],
        )?;
        set_pins_writable(lab, false)?;
        freeze_frontends(lab)?;
        let began = Instant::now();
        let stuck = service(lab, "stuck", &[B2])?;

        // Later changes keep coming, some of which work. None may reset the clock.
        let mut turn = 0;
        patiently("red", || {
            turn += 1;
            let backends = [[A2], [B1]][turn % 2];
            stuck.set_backends(&backends)?;
            web.set_backends(&backends)?;
            await_backends(lab, &web, &backends)?;
            agent.expect_health([503, 503, 503])
        })?;
        assert!(began.elapsed() >= seconds(4), "it went red before the timeout");
        let body = agent.probe("/livez")?.json()?;
        assert!(
            body["generationAgeSeconds"].as_f64() > Some(4.0) && body["healthy"] == false,
            "{body}"
        );
        let causes = ["cannot write the frontends map", "Read-only file system", "--pin-dir"];
        assert_has(&body["checks"]["generation"]["reason"].to_string(), &causes);

        // The old tables still serve, so the taint waits for five minutes.
        assert_has(
            &await_node(lab, Some("GenerationStale"), false)?["message"].to_string(),
            &causes,
        );
        await_event(lab, "ServiceProxyUnavailable", causes[0])?;
        patiently("the termination log", || {
            causes.iter().try_for_each(|it| has(&std::fs::read_to_string(&log)?, it))
        })?;
        backdate_condition(lab, 280)?;
        throughout("no taint", seconds(2), || {
            await_node(lab, Some("GenerationStale"), false).map(drop)
        })?;
        backdate_condition(lab, 301)?;
        await_node(lab, Some("GenerationStale"), true)?;

        set_pins_writable(lab, true)?;
        await_node(lab, None, false)?;
        agent.expect_health(GREEN)?;
        reaches(lab, &stuck, &[[A2], [B1]][turn % 2])?;
        await_event(lab, "ServiceProxyRecovered", "verified")?;
        patiently("an empty termination log", || {
            std::fs::read(&log)?.is_empty().then_some(()).ok_or(anyhow::anyhow!("it is not"))
        })
    })
}

/// Sees `check` fail /healthz first, and /livez only later.
fn expect_failure(agent: &Agent, check: &str, cause: &str) -> Result<()> {
    patiently("/healthz to fail", || agent.expect_health([200, 503, 503]))?;
    patiently("/livez to fail", || agent.expect_health([503, 503, 503]))?;
    let finding = &agent.probe("/healthz")?.json()?["checks"][check];
    assert_eq!(finding["ok"], false);
    assert_has(&finding["reason"].to_string(), &[cause]);
    Ok(())
}

#[test]
fn a_hook_that_cannot_be_attached_again_taints_the_node_as_soon_as_it_counts_as_failed()
-> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &[&health_timeout(3)])?;
        // A program attached without `multi` shuts out all others.
        let foreign = "/sys/fs/cgroup connect4 pinned /sys/fs/bpf/foreign";
        pin_foreign_program(lab, "/sys/fs/bpf/foreign", Purpose::CONNECT4, &returning(1))?;
        agent.signal(Signal::SIGSTOP)?;
        detach(lab, "connect4")?;
        bpftool(&lab[NodeA], &format!("cgroup attach {foreign}"))?;
        agent.signal(Signal::SIGCONT)?;

        expect_failure(&agent, "attach", "cannot attach connect4")?;
        assert_eq!(agent.metric("socklb_hook_attached{hook=\"connect4\"}")?, 0.0);
        await_node(lab, Some("HookNotAttached"), true)?;
        bpftool(&lab[NodeA], &format!("cgroup detach {foreign}"))?;
        await_node(lab, None, false)?;
        reaches(lab, &web, &[B1])
    })
}

#[test]
fn the_canary_sees_what_attach_state_cannot_and_a_failed_swap_is_undone() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &[&health_timeout(3)])?;
        let foreign = "/sys/fs/cgroup connect6 pinned /sys/fs/bpf/foreign";
        pin_foreign_program(lab, "/sys/fs/bpf/foreign", Purpose::CONNECT6, &returning(0))?;
        bpftool(&lab[NodeA], &format!("cgroup attach {foreign} multi"))?;

        expect_failure(&agent, "canary", "an IPv6 connect()")?;
        await_node(lab, Some("CanaryFailed"), false)?;
        // Each rebuild failed its canary, so the hooks are back on tables that still take changes.
        assert!(agent.metric("socklb_installs_total{result=\"failed\"}")? > 0.0);
        web.set_backends(&[B2])?;
        patiently("the change", || traffic::expect_backends(&lab[A1], web.frontend(V4), &[B2]))?;
        assert_eq!(repairs(&agent, "hooks")?, 0.0);

        // The restart that /livez brings must not freeze the Services that still work.
        drop(agent);
        web.set_backends(&[A2])?;
        let agent = lab.spawn_agent(NodeA, &[&health_timeout(3)])?;
        patiently("the change", || traffic::expect_backends(&lab[A1], web.frontend(V4), &[A2]))?;
        agent.probe("/healthz")?.expect(503)?;

        bpftool(&lab[NodeA], &format!("cgroup detach {foreign}"))?;
        await_node(lab, None, false)?;
        agent.expect_health(GREEN)
    })
}

#[test]
fn damage_that_cannot_be_repaired_fails_the_tables_check() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &[&health_timeout(3)])?;
        set_pins_writable(lab, false)?;
        // bpftool cannot open a pin on a read-only mount, so it gets a mount of its own.
        lab[NodeA].sh(&format!(
            "unshare -m sh -ec 'mount -o remount,bind,rw /sys/fs/bpf; bpftool map update {} key {} value 1 0 0 0'",
            crate::bpftool::table("frontends"),
            crate::bpftool::hex(&[7; 24])
        ))?;
        expect_failure(&agent, "tables", "belongs to no Service, and a rebuild failed")?;
        await_node(lab, Some("TablesDamaged"), false)?;
        reaches(lab, &web, &[B1])?;

        // A new agent cannot audit what it inherits, but it is told.
        drop(agent);
        set_pins_writable(lab, true)?;
        lab.api.grant("socklb", &json!([]))?;
        let agent = lab.spawn_agent(NodeA, &[])?;
        assert_has(
            &patiently("/healthz", || agent.probe("/healthz"))?.expect(503)?.body,
            &["found these tables damaged"],
        );
        lab.api.grant("socklb", &objects::agent_rules())?;
        await_node(lab, None, false).map(drop)
    })
}

#[test]
fn the_agent_writes_no_netfilter_rule_and_a_flush_changes_nothing() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &["--health-timeout=2s"])?;
        assert_eq!(lab[NodeA].sh("nft list ruleset")?, "");
        lab[NodeA].sh("nft add table inet firewall; nft flush ruleset")?;
        throughout("traffic and health", seconds(3), || {
            reaches(lab, &web, &[B1]).and(agent.expect_health(GREEN))
        })?;
        assert!(events(lab, "DatapathRepaired")?.is_empty());
        Ok(())
    })
}

#[test]
fn a_program_that_takes_services_before_ours_is_reported() -> Result<()> {
    in_lab(|lab| {
        lab.api.service("web", json!({"ipFamilyPolicy": "SingleStack"}), &[B1])?;
        let attach = |name: &str, code: &[u64]| {
            pin_foreign_program(lab, &format!("/sys/fs/bpf/{name}"), Purpose::CONNECT4, code)?;
            bpftool(
                &lab[NodeA],
                &format!("cgroup attach /sys/fs/cgroup connect4 pinned /sys/fs/bpf/{name} multi"),
            )
        };
        // Like another balancer: if user_port is 80, it sets user_ip4.
        let (port, pod) =
            (u64::from(80_u16.to_be()), u64::from(u32::from_ne_bytes([10, 244, 1, 12])));
        let balancer = [0x0018_1261, 0x0002_0255 | port << 32, 0x02b7 | pod << 32, 0x0004_2163];
        attach("bystander", &returning(1))?;
        attach("balancer", &[&balancer[..], &returning(1)].concat())?;

        let agent = lab.spawn_agent(NodeA, &[&health_timeout(3)])?;
        patiently("the report", || {
            agent
                .probe("/healthz")?
                .body
                .contains("shadowed")
                .then_some(())
                .ok_or(anyhow::anyhow!("none"))
        })?;
        expect_failure(&agent, "attach", "shadowed")?;
        bpftool(&lab[NodeA], "cgroup detach /sys/fs/cgroup connect4 pinned /sys/fs/bpf/balancer")?;
        patiently("green", || agent.expect_health(GREEN))?;
        assert_has(
            &agent.probe("/healthz")?.json()?["warnings"].to_string(),
            &["before ours on connect4"],
        );
        Ok(())
    })
}

#[test]
fn pins_that_cannot_be_restored_warn_without_causing_a_restart() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &["--health-timeout=2s"])?;
        agent.signal(Signal::SIGSTOP)?;
        lab[NodeA].sh(&format!("rm -r {PIN_DIR}/hooks; mount -o remount,bind,ro /sys/fs/bpf"))?;
        agent.signal(Signal::SIGCONT)?;
        await_event(lab, "PinsLost", "would not outlive the agent")?;
        throughout("health", seconds(3), || {
            reaches(lab, &web, &[B1]).and(agent.expect_health(GREEN))
        })?;
        assert_eq!(agent.metric("socklb_pinned")?, 0.0);
        expect_repair(lab, &agent, "pins", "missing pins", || set_pins_writable(lab, true))?;
        assert_eq!(agent.metric("socklb_pinned")?, 1.0);
        Ok(())
    })
}
