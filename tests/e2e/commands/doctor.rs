//! `socklb doctor` finds each thing that gets in the way, and leaves nothing behind.

use anyhow::{Result, ensure};
use lab::{Family, KubeProxyMode, Lab, Place::*, objects};
use serde_json::{Value, json};

use super::{assert_snapshot, finish, socklb};
use crate::{bpftool::bpftool, clients::privileges::*, faults::*, fixture::*, node::take_port};

fn flags(lab: &Lab) -> String {
    format!("doctor --hostname-override node-a --kubeconfig {}", lab.kubeconfig("socklb").display())
}

/// Each of `expected` is a check, its level, and part of its detail or remedy.
fn finds(lab: &Lab, code: i32, expected: &[(&str, &str, &str)]) -> Result<()> {
    let found: Value =
        serde_json::from_str(&socklb(lab, &format!("{} --json", flags(lab)), code)?)?;
    let findings = found["findings"].as_array().unwrap();
    let is_trouble = |it: &Value| it["level"] == "warn" || it["level"] == "fail";
    assert!(findings.iter().all(|it| is_trouble(it) != it["remedy"].is_null()), "{found}");
    expected.iter().try_for_each(|(check, level, text)| {
        let finding = findings.iter().find(|it| it["check"] == *check).unwrap_or(&Value::Null);
        ensure!(
            finding["level"] == *level && finding.to_string().contains(text),
            "{check}: {finding}"
        );
        Ok(())
    })
}

#[test]
fn it_is_safe_beside_kube_proxy_and_finds_what_that_leaves() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let state = || {
            lab[NodeA].sh("ls -R /sys/fs/bpf; bpftool cgroup tree /sys/fs/cgroup; tc qdisc; cat /proc/net/ip_tables_names; nft list tables")
        };
        let kube_proxy = lab.start_kube_proxy(NodeA, KubeProxyMode::Nftables, &[])?;
        await_backends(lab, &web, &[B1])?;
        let before = state()?;
        assert_snapshot("doctor.txt", &socklb(lab, &flags(lab), 0)?);
        assert_eq!(state()?, before);
        reaches(lab, &web, &[B1])?;

        drop(kube_proxy);
        finds(
            lab,
            0,
            &[("kube-proxy", "warn", "kube-proxy --cleanup"), ("health port", "ok", "free")],
        )?;
        // With no flags, it uses the agent's credentials.
        let _agent = lab.start_agent(NodeA, &[])?;
        assert_has(
            &socklb(lab, "doctor", 0)?,
            &["a socklb agent has", "ok    API server", "ok    other balancers"],
        );
        Ok(())
    })
}

#[test]
fn it_finds_forwarding_off_and_missing_routes_in_either_family() -> Result<()> {
    in_lab(|lab| {
        service(lab, "inner", &[B1])?;
        lab[NodeA].sysctl(&[("ipv6/conf/all/forwarding", "0")])?;
        lab[NodeA].ip(&format!("route add unreachable {}", B1.address(Family::V6)))?;
        let off = "net.ipv6.conf.all.forwarding is 0";
        finds(
            lab,
            5,
            &[
                ("forwarding", "fail", off),
                ("routes", "warn", "no route to fd00:244:2::b (lab/b1)"),
            ],
        )?;

        // As in a cloud that routes pods itself.
        lab.api.balanced("edge", 1, Value::Null, &[B2])?;
        lab[NodeA].ip(&format!(
            "route del {}\nroute del {}\nroute replace default via {}",
            B1.address(Family::V6),
            NodeB.pod_range(Family::V4),
            NodeB.address(Family::V4)
        ))?;
        lab[NodeA].sysctl(&[("ipv6/conf/all/forwarding", "1")])?;
        lab[NodeA]
            .nft("table ip wall { chain guard { type filter hook forward priority 0; drop; }; }")?;
        finds(
            lab,
            0,
            &[
                ("forwarding", "warn", "rule 1 of ip wall guard"),
                ("routes", "ok", "answer by the default one"),
            ],
        )
    })
}

#[test]
fn it_says_ok_only_for_what_it_has_checked() -> Result<()> {
    in_lab(|lab| {
        let mut confined = without(lab.socklb(NodeA)?, &[SYS_ADMIN, SYS_PTRACE]);
        confined.args(["doctor", "--cgroup-root=/tmp"]);
        lab[NodeA].nft("table inet wall { chain guard { ip daddr 10.96.0.10 drop; }; }")?;
        assert_has(
            &finish(confined, 5)?,
            &[
                "FAIL: socklb cannot serve here; see cgroup",
                "--    packet hooks",
                "--    routes",
                "--    firewall",
                "WARN  UDP sockets",
            ],
        );

        // The agent has the metrics port, and another process the one that is asked about.
        let agent = lab.start_agent(NodeA, &[])?;
        let _taken = take_port(lab, "0.0.0.0:10999")?;
        let held = Held::thread(&agent, "health")?;
        assert_has(&socklb(lab, "doctor", 5)?, &["WARN  agent", "the agent is hung"]);
        drop(held);
        assert_has(
            &socklb(lab, "doctor --healthz-bind-address 0.0.0.0:10999", 5)?,
            &["FAIL  health port", "ok    metrics port", "ok    agent"],
        );
        Ok(())
    })
}

#[test]
fn it_reads_every_kind_of_firewall() -> Result<()> {
    in_lab(|lab| {
        let table = |body: &str| format!("nft 'table inet wall {{ chain guard {{ {body}; }}; }}'");
        for (rules, check, chain) in [
            (table("type filter hook forward priority 0; policy drop"), "forwarding", "inet wall guard"),
            (table("tcp dport 30080 drop"), "firewall", "inet wall guard"),
            (table("udp dport 20000-40000 drop"), "firewall", "inet wall guard"),
            (table("tcp dport { 22, 29000-31000 } drop"), "firewall", "inet wall guard"),
            (table("tcp dport { 22, 443, 8000-9000, 40000 } drop; tcp sport 30080 drop; tcp dport 80 drop"), "", ""),
            ("iptables -P FORWARD DROP".into(), "forwarding", "ip filter FORWARD"),
            ("iptables -t mangle -A PREROUTING -p tcp -m multiport --dports 22,30080 -j DROP".into(), "firewall", "ip mangle PREROUTING"),
            ("iptables -N KUBE-SERVICES".into(), "kube-proxy", "KUBE-SERVICES"),
            ("iptables -N KUBE-FIREWALL; iptables-legacy -A INPUT -p tcp --dport 22 -j ACCEPT".into(), "", ""),
            ("iptables-legacy -P FORWARD DROP".into(), "forwarding", "iptables-legacy filter FORWARD"),
            ("ip6tables-legacy -N mine; ip6tables-legacy -A mine -p udp --dport 30000:32767 -j DROP".into(), "firewall", "ip6tables-legacy filter mine"),
        ] {
            lab[NodeA].sh(&format!("export XTABLES_LOCKFILE={}/lock; {rules}", lab.sandbox.directory.display()))?;
            let expected = ["forwarding", "firewall", "kube-proxy"].map(|it| if it == check { (it, "warn", chain) } else { (it, "ok", "") });
            finds(lab, 0, &expected).map_err(|error| error.context(rules.clone()))?;
            lab[NodeA].sh(&format!("export XTABLES_LOCKFILE={}/lock; nft flush ruleset; iptables-legacy -P FORWARD ACCEPT", lab.sandbox.directory.display()))?;
        }
        Ok(())
    })
}

#[test]
fn it_finds_what_would_stop_or_trouble_the_agent() -> Result<()> {
    in_own_lab(|lab| {
        lab.api.create("/api/v1/namespaces", &json!({"metadata": {"name": "linkerd"}}))?;
        let mesh =
            json!({"metadata": {"name": "linkerd-dst"}, "spec": {"ports": [{"port": 8086}]}});
        lab.api.create("/api/v1/namespaces/linkerd/services", &mesh)?;
        lab.api.service(
            "diameter",
            json!({"ports": [{"port": 3868, "protocol": "SCTP"}]}),
            &[B1],
        )?;
        lab[NodeA].sysctl(&[("ipv4/ip_local_port_range", "1024 65535")])?;
        lab.api.grant("socklb", &json!(objects::agent_rules().as_array().unwrap()[..3]))?;
        pin_foreign_program(lab, "/sys/fs/bpf/theirs", Purpose::CONNECT4, &returning(1))?;
        let theirs = "/sys/fs/cgroup connect4 pinned /sys/fs/bpf/theirs";
        bpftool(&lab[NodeA], &format!("cgroup attach {theirs} multi"))?;
        finds(
            lab,
            0,
            &[
                ("mesh", "warn", "Linkerd"),
                ("SCTP", "warn", "lab/diameter"),
                ("ephemeral ports", "warn", "ip_local_reserved_ports"),
                ("API writes", "warn", "patch nodes/status"),
                ("other balancers", "warn", "program "),
            ],
        )?;

        lab[NodeA].sysctl(&[("ipv4/ip_local_reserved_ports", "30000-32767")])?;
        lab[NodeA]
            .sh(&format!("bpftool cgroup detach {theirs}; bpftool cgroup attach {theirs}"))?;
        lab.api.grant(
            "socklb",
            &json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["list"]}]),
        )?;
        set_pins_writable(lab, false)?;
        let _taken = take_port(lab, "0.0.0.0:10256")?;
        finds(
            lab,
            5,
            &[
                ("ephemeral ports", "ok", ""),
                ("socket hooks", "fail", "cannot attach connect4"),
                ("API server", "fail", "cannot watch"),
                ("pins", "fail", "Read-only file system"),
                ("health port", "fail", "--healthz-bind-address"),
            ],
        )?;

        let mut powerless = lab[NodeA].command("setpriv");
        powerless.arg("--bounding-set=-all").arg(lab::built(lab::SOCKLB_VARIABLE)?).arg("doctor");
        assert_has(
            &finish(powerless, 5)?,
            &["it lacks NET_ADMIN, PERFMON, BPF", "FAIL  kernel", "set --kubeconfig"],
        );
        Ok(())
    })
}

#[test]
#[ignore = "sets a limit of the whole machine, so only `cargo xtask vm` runs it"]
fn it_finds_a_low_conntrack_limit_and_tries_the_hooks_that_the_agent_uses() -> Result<()> {
    ensure!(lab::guest::certificate().is_some(), "this is not a guest");
    std::fs::write("/proc/sys/net/netfilter/nf_conntrack_max", "65536")?;
    in_lab(|lab| {
        let _agent = lab.start_agent(NodeA, &[])?;
        let kind = if crate::faults::uses_tcx(lab) { "tcx" } else { "clsact" };
        finds(lab, 0, &[("conntrack", "warn", "is 65536"), ("packet hooks", "ok", kind)])
    })
}
