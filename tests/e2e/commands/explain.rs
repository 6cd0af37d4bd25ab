//! What `socklb explain` takes, what it folds, and what it admits to not having checked.

use std::fs;

use anyhow::{Result, ensure};
use lab::{
    Family::{V4, V6},
    Place::*,
    objects, patiently,
};
use serde_json::{Value, json};

use super::{assert_snapshot, socklb, socklb_json};
use crate::{
    faults::{Held, black_hole_connections},
    fixture::*,
    outliers::scene::{afflict, black_hole},
};

#[test]
fn it_takes_a_bare_address_a_port_or_a_file_and_folds_what_says_the_same() -> Result<()> {
    in_lab(|lab| {
        let mut ports = objects::tcp_and_udp(80);
        (ports[0]["nodePort"], ports[1]["nodePort"]) = (json!(30080), json!(30080));
        let spec = json!({"clusterIP": "10.96.0.10", "clusterIPs": ["10.96.0.10", "fd00:96::10"], "ports": ports});
        lab.api.balanced("web", 1, spec, &[A2, B1])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        assert_snapshot("explain-dual-stack.txt", &socklb(lab, "explain lab/web --probe", 0)?);
        for (topic, count) in [
            ("lab/web", 16),
            ("10.96.0.10", 2),
            ("fd00:96::10", 2),
            (":30080", 4),
            ("172.30.0.11", 2),
        ] {
            let frontends = socklb_json(lab, &format!("explain {topic}"), 0)?["frontends"].take();
            assert_eq!(frontends.as_array().map(Vec::len), Some(count), "{topic}");
        }
        assert_has(&socklb(lab, "explain :31", 5)?, &["port 31 is no Service's frontend"]);

        let file = lab.sandbox.directory.join("services.json");
        let service = objects::service("filed", json!({"clusterIP": "10.96.7.7"}));
        let slice = objects::slice_of("filed", [B2.address(V4)]);
        fs::write(
            &file,
            json!({"apiVersion": "v1", "kind": "List", "items": [service, slice]}).to_string(),
        )?;
        let filed = socklb(lab, &format!("explain 10.96.7.7 --from-file {}", file.display()), 0)?;
        assert_snapshot("explain-from-file.txt", &filed);
        has(
            &socklb(lab, &format!("explain lab/web --from-file {}", file.display()), 5)?,
            "is not served",
        )
    })
}

#[test]
fn it_names_what_keeps_clients_from_backends_that_the_tables_have() -> Result<()> {
    in_lab(|lab| {
        lab.api.balanced("web", 1, Value::Null, &[A2, B1, B2])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        let turns = |fault: &str, cure: &str, said: &str| {
            lab[NodeA].sh(fault)?;
            has(socklb(lab, "explain lab/web", 5)?.lines().next().unwrap_or_default(), said)?;
            lab[NodeA].sh(cure)?;
            has(&socklb(lab, "explain lab/web", 0)?, "Not checked: whether the backends answer")
        };
        let (b1, a2) = (B1.address(V6), A2.address(V4));
        turns(
            &format!("ip route add blackhole {b1}"),
            &format!("ip route del {b1}"),
            &format!("this node has no route to {b1} (lab/b1);"),
        )?;
        turns(
            &format!("ip route del {a2}"),
            &format!("ip route add {a2} dev a2"),
            &format!("no route to {a2} (lab/a2) but its default one"),
        )?;
        for sysctl in [
            "ipv4/ip_forward",
            "ipv6/conf/all/forwarding",
            "ipv4/conf/eth0/forwarding",
            "ipv4/conf/a1/forwarding",
        ] {
            let set = |value| format!("echo {value} >/proc/sys/net/{sysctl}");
            turns(&set(0), &set(1), "forward")?;
        }
        turns(
            "nft 'table inet wall { chain guard { type filter hook forward priority 0; ip daddr 10.244.2.12 drop; }; }'",
            "nft delete table inet wall",
            "rule 1 of inet wall guard stops outside clients on their way to 10.244.2.12",
        )?;

        let route = format!("{} via {}", NodeB.pod_range(V4), NodeB.address(V4));
        lab[NodeA].ip(&format!("route del {route}"))?;
        has(
            &socklb(lab, "explain lab/web", 0)?,
            "Not checked: the route to 10.244.2.11, 10.244.2.12",
        )?;
        has(
            &socklb(lab, "explain lab/web --probe", 5)?,
            "FAIL: this node has no route to 10.244.2.11",
        )?;
        lab[NodeA].ip(&format!("route add {route}"))?;

        afflict(&lab[B1], "tcp dport 8080 reject with tcp reset")?;
        black_hole(&lab[B2])?;
        assert_has(
            &socklb(lab, "explain lab/web --probe", 5)?,
            &[
                "FAIL: this node's probe is refused by 10.244.2.11 (lab/b1), fd00:244:2::b (lab/b1);",
                "FAIL: this node's probe gets no answer from 10.244.2.12 (lab/b2)",
                "8080/TCP does not answer, 8080/UDP neither answers nor refuses",
                "8080/TCP answers, 8080/UDP answers",
                "Not checked: the UDP backends that stayed silent",
            ],
        );
        Ok(())
    })
}

#[test]
fn it_never_says_that_the_kernel_agrees_with_an_api_that_it_has_not_just_asked() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        let agrees = || has(&socklb(lab, "explain lab/web", 0)?, "the kernel agrees with the API");
        agrees()?;
        // At once, before the agent can have noticed.
        black_hole_connections(lab)?;
        web.set_backends(&[B2])?;
        let text = socklb(lab, "explain lab/web", 5)?;
        ensure!(!text.contains("agrees"), "{text}");
        assert_has(&text, &["FAIL: the kernel cannot be checked against the API", "last heard"]);
        patiently("the agent to catch up", agrees)?;

        let _held = Held::thread(&agent, "cluster")?;
        has(&socklb(lab, "status", 0)?, "but may be behind: ")
    })
}
