//! `socklb trace`, with no more privileges than the agent's pod has.

use std::{
    io::{BufRead as _, BufReader},
    net::SocketAddr,
    process::{Child, Stdio},
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family::{self, V4},
    Host, Lab,
    Place::*,
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use super::{assert_snapshot, json_lines, snapshots::populate, socklb, squeezed};
use crate::{
    bpftool::dump,
    clients::privileges::{SYS_ADMIN, without},
    fixture::*,
    outliers::scene::{afflict, black_hole},
    packets::{
        rig::{Direction::Ingress, Rig, client},
        wire::{Packet, SYN},
    },
};

/// Returns once it is tracing.
fn start_trace(lab: &Lab, arguments: &str) -> Result<Child> {
    let mut trace = without(lab.socklb(NodeA)?, &[SYS_ADMIN])
        .arg("trace")
        .args(arguments.split(' '))
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut line = String::new();
    BufReader::new(trace.stderr.as_mut().context("no output")?).read_line(&mut line)?;
    has(&line, "Tracing").map(|()| trace)
}

/// What a trace prints of `traffic`.
pub fn traced(lab: &Lab, arguments: &str, traffic: &dyn Fn() -> Result<()>) -> Result<String> {
    let trace = start_trace(lab, arguments)?;
    traffic()?;
    Ok(String::from_utf8(trace.wait_with_output()?.stdout)?)
}

#[test]
fn it_shows_both_paths_filters_keeps_to_its_rate_and_ends_with_its_command() -> Result<()> {
    in_lab(|lab| {
        let [web, dns] = populate(lab)?;
        let agent = lab.start_agent(NodeA, &[])?;
        await_pods(&agent, 2)?;
        let dial = || {
            traffic::connect_udp(&lab[A1], dns.port(V4, 53), PATIENCE)?;
            traffic::ask_tcp(&lab[A1], web.frontend(V4), PATIENCE)?;
            traffic::ask_tcp(&lab[Outside], web.node_port(NodeA, V4), PATIENCE)?;
            ensure!(traffic::ask_tcp(&lab[A1], web.balancer(V4), PATIENCE / 20).is_err());
            Ok(())
        };
        let text = traced(lab, "lab/web --count 3 --duration 20s", &dial)?;
        assert_has(
            &text,
            &[
                "socket  ",
                "-> 10.244.2.11:8080",
                " on eth0 ",
                "-> 10.244.1.12:8080",
                "left to the packet path",
            ],
        );
        if lab::guest::certificate().is_some() {
            return Ok(());
        }
        assert_snapshot("trace.txt", &squeezed(&text));
        assert_snapshot(
            "trace.json",
            &traced(lab, "172.30.0.100 --count 1 --duration 20s --json", &dial)?,
        );
        assert_has(
            &traced(lab, "10.244.1.11 --count 2 --duration 20s", &|| {
                traffic::ask_tcp(&lab[A1], web.balancer(V4), PATIENCE / 20)
                    .err()
                    .map(drop)
                    .context("it got through")
            })?,
            &["denied: outside the source ranges"],
        );

        let flood = traced(lab, ":53 --rate 10 --duration 2s --json", &|| {
            (0..500).try_for_each(|_| {
                Ok(traffic::connect_udp(&lab[A1], dns.port(V4, 53), PATIENCE).map(drop)?)
            })
        })?;
        let lines = json_lines(&flood)?;
        let missed: u64 = lines.iter().filter_map(|it| it["missed"].as_u64()).sum();
        assert!(
            (10..=30).contains(&lines.iter().filter(|it| it["path"] == "socket").count())
                && missed > 400,
            "{flood}"
        );

        let mut trace = start_trace(lab, ":53")?;
        assert_has(&socklb(lab, "trace", 1)?, &["another `socklb trace` is running"]);
        trace.kill()?;
        trace.wait()?;
        lab::eventually("tracing to switch itself off", seconds(3), || {
            traffic::connect_udp(&lab[A1], dns.port(V4, 53), PATIENCE)?;
            ensure!(
                dump(&lab[NodeA], &format!("pinned {PIN_DIR}/live/tracer_v1"))?[0]["value"]["until_ns"]
                    == 0
            );
            Ok(())
        })
    })
}

#[test]
fn it_finds_a_pod_by_its_address_or_name_and_passes_a_burst_whole() -> Result<()> {
    in_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        let _agent = lab.start_agent(NodeA, &[])?;
        let (pod, other) = (lab.pod("caller", 50, json!({}))?, lab.pod("other", 51, json!({}))?);
        patiently("the Pods", || has(&socklb(lab, "flows pod/lab/other", 0)?, "PATH"))?;
        // The first time, the pod has never connected, and the agent does not know its namespace.
        for filter in ["lab/caller", "10.244.1.50", "pod/lab/caller"] {
            let dial = || [&other, &pod].iter().try_for_each(|it| it.path_to(to).map(drop));
            assert_has(
                &traced(lab, &format!("{filter} --count 1 --duration 60s"), &dial)?,
                &["socket  10.244.1.50 (lab/caller, lab-helper[", "-> 10.244.2.11:8080 (lab/b1)"],
            );
        }
        let to_remote_pod =
            traced(lab, "lab/b1 --count 1 --duration 60s", &|| other.path_to(to).map(drop))?;
        assert_has(&to_remote_pod, &["(lab/other, lab-helper["]);
        assert_has(&socklb(lab, "trace lab/wbe", 5)?, &["there is no Service or pod lab/wbe"]);

        for (rate, burst) in [(100, 30), (5000, sized([300, 5000, 5000]))] {
            let arguments = format!("lab/web --json --rate {rate} --count {burst} --duration 30s");
            let socket = traffic::udp_socket(&lab[A1], to, PATIENCE)?;
            let send = || (0..burst).try_for_each(|_| Ok(socket.connect(to)?));
            let lines = json_lines(&traced(lab, &arguments, &send)?)?;
            let shown = lines.iter().filter(|line| line["outcome"] == "translated").count();
            assert_eq!((shown, lines.len()), (burst as usize, burst as usize));
        }
        Ok(())
    })
}

/// The last outcome of one failing TCP connection, which makes `lines` lines under `filter`.
fn failure(lab: &Lab, filter: &str, from: &Host, to: SocketAddr, lines: usize) -> Result<Value> {
    let arguments = format!("{filter} --json --count {lines} --duration 20s");
    let dial =
        || traffic::ask_tcp(from, to, PATIENCE / 2).err().map(drop).context("it got through");
    json_lines(&traced(lab, &arguments, &dial)?)?.pop().context("it showed nothing")
}

#[test]
fn it_gives_the_reason_for_each_failure_and_drop_on_both_paths() -> Result<()> {
    in_lab(|lab| {
        let exposed =
            |name, backend| lab.api.service(name, json!({"type": "NodePort"}), &[backend]);
        let (refusing, silent, lost) =
            (exposed("refusing", B1)?, exposed("silent", B2)?, exposed("lost", A2)?);
        let sound = exposed("sound", A1)?.node_port(NodeA, V4);
        // It does not depend on outlier detection.
        let agent = lab.start_agent(NodeA, &["--outlier-detection=off", "--max-flows=100"])?;
        await_pods(&agent, 2)?;
        afflict(&lab[B1], "tcp dport 8080 reject with tcp reset\nudp dport 8080 reject")?;
        black_hole(&lab[B2])?;
        for family in Family::BOTH {
            lab[NodeA]
                .ip(&format!("route del {0}\nroute add unreachable {0}", A2.address(family)))?;
        }
        for (service, family, outcome) in [
            (&refusing, V4, "failed: the backend refused"),
            (&silent, Family::V6, "failed: no answer, so the SYN was sent again"),
            (&lost, V4, "failed: the backend is unreachable"),
        ] {
            let name = format!("lab/{}", service.name);
            for (from, to) in
                [(A1, service.frontend(family)), (Outside, service.node_port(NodeA, family))]
            {
                let line = failure(lab, &name, &lab[from], to, 2)?;
                let client = line["client"].as_str().unwrap_or_default();
                ensure!(line["outcome"] == outcome && line["service"] == name, "{from}: {line}");
                ensure!(client.contains(&from.address(family).to_string()), "{from}: {line}");
                ensure!(
                    line["frontend"] == format!("{to}/TCP") && line["backendPod"].is_string(),
                    "{line}"
                );
            }
        }
        let send = || {
            let to = refusing.frontend(V4);
            Ok(traffic::udp_socket(&lab[A1], to, PATIENCE)?.send_to(b"?", to).map(drop)?)
        };
        assert_has(
            &traced(lab, "lab/refusing --count 2 --duration 20s", &send)?,
            &["/UDP", "the backend refused"],
        );

        let wrong_port = failure(lab, "lab/silent", &lab[A1], silent.port(V4, 81), 1)?;
        assert_eq!(wrong_port["outcome"], "refused: the Service has no such port");
        let unused = failure(lab, "10.96.200.200", &lab[A1], "10.96.200.200:80".parse()?, 1)?;
        assert_eq!(unused["outcome"], "dropped: no Service has this address");

        let flood = || {
            Rig::with(lab, |rig| {
                (1..300).for_each(|number| drop(rig.establish(client(V4, number), sound)));
                Ok(rig.run(Ingress, &Packet::tcp(client(V4, 0), sound, SYN).frame()).map(drop)?)
            })
        };
        let dropped = traced(lab, &format!("{} --count 2 --duration 60s", client(V4, 0)), &flood)?;
        has(&dropped, "-> 10.244.1.11:8080 (lab/a1)  dropped: the flow table is full")
    })
}
