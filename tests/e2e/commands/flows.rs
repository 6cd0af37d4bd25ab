//! `socklb flows`. The test of the flow table's growth has it list 250,000.

use std::{
    collections::BTreeSet,
    net::{SocketAddr, TcpStream},
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family::{V4, V6},
    Host, Lab,
    Place::*,
    patiently, traffic,
};
use proxy_common::PeerSlot;
use regex_lite::Regex;
use serde_json::{Value, json};
use socket2::{Domain, SockRef, Type};

use super::{assert_snapshot, finish, json_lines, socklb, squeezed};
use crate::{
    clients::privileges::{SYS_ADMIN, SYS_PTRACE, without},
    fixture::*,
    outliers::scene::black_hole,
};

fn open(host: &Host, from: &str, to: SocketAddr) -> Result<TcpStream> {
    let stream = traffic::connect_from(host, from.parse()?, to, Type::STREAM)?.into();
    traffic::greeting(&stream)?;
    Ok(stream)
}

/// With no more privileges than the agent's pod has.
fn flows(lab: &Lab, arguments: &str) -> Result<String> {
    let mut command = without(lab.socklb(NodeA)?, &[SYS_ADMIN]);
    command.arg("flows").args(arguments.split_whitespace());
    finish(command, 0)
}

fn client_ports(lab: &Lab, filter: &str) -> Result<Vec<u16>> {
    let port = |row: &Value| Some(row["client"].as_str()?.parse::<SocketAddr>().ok()?.port());
    let rows = json_lines(&flows(lab, &format!("{filter} --json"))?)?;
    let mut ports = Vec::from_iter(rows.iter().filter_map(port));
    ports.sort_unstable();
    Ok(ports)
}

fn sorted(text: &str) -> String {
    BTreeSet::from_iter(text.split_inclusive('\n')).into_iter().collect()
}

#[test]
fn it_lists_both_paths_with_names_filters_them_and_needs_no_agent() -> Result<()> {
    in_lab(|lab| {
        let spec = |host: u8| json!({"clusterIP": format!("10.96.0.{host}"), "clusterIPs": [format!("10.96.0.{host}"), format!("fd00:96::{host}")]});
        let (web, db) =
            (lab.api.balanced("web", 1, spec(10), &[B1])?, lab.api.service("db", spec(11), &[B2])?);
        let mut agent = lab.start_agent(NodeA, &[])?;
        let pod = lab.pod("caller", 50, json!({}))?;
        patiently("the Pod", || flows(lab, "lab/caller"))?;
        // This does not make the first one an accepted socket.
        let listener = pod.socket(Domain::IPV4, Type::STREAM)?;
        listener.bind(&"127.0.0.1:40001".parse::<SocketAddr>()?.into()).and(listener.listen(1))?;
        let _streams = [
            open(&pod, "10.244.1.50:40001", web.frontend(V4))?,
            // Below the ports that the agent's own connections may have.
            open(&lab[NodeA], "[::]:20002", web.frontend(V6))?,
            open(&lab[Outside], "0.0.0.0:40003", web.balancer(V4))?,
            // It dials no Service.
            open(&pod, "0.0.0.0:40009", (B1.address(V4), traffic::PORT).into())?,
        ];
        let _connected =
            traffic::connect_from(&pod, "0.0.0.0:40004".parse()?, db.frontend(V4), Type::DGRAM)?;
        let unconnected = pod.socket(Domain::IPV4, Type::DGRAM)?;
        unconnected.bind(&"0.0.0.0:40005".parse::<SocketAddr>()?.into())?;
        unconnected.send_to(b"?", &db.frontend(V4).into())?;
        black_hole(&lab[B2])?;
        let waiting = pod.socket(Domain::IPV4, Type::STREAM.nonblocking())?;
        waiting.bind(&"0.0.0.0:40006".parse::<SocketAddr>()?.into())?;
        ensure!(waiting.connect(&db.frontend(V4).into()).is_err());

        let varying = Regex::new(r"(172\.30\.0\.11):\d+  \d+s")?;
        let text = squeezed(&flows(lab, "")?);
        let text = varying.replace(&text, "$1:PORT  SECONDS");
        assert_has(&text, &["syn_sent", "10.244.1.50:40001 (lab/caller, e2e", "SECONDS"]);
        if lab::guest::certificate().is_none() {
            assert_snapshot("flows.txt", &sorted(&text));
            assert_snapshot("flows.json", &sorted(&flows(lab, "lab/web --json")?));
            assert_snapshot("flows-by-client.txt", &flows(lab, "--by client")?);
        }
        for (filter, ports) in [
            ("lab/db", &[40004, 40005, 40006][..]),
            ("lab/caller", &[40001, 40004, 40005, 40006]),
            ("lab/b1", &[20002, 40001, 40003]),
            ("172.30.0.100", &[40003]),
            ("[fd00:96::10]:80", &[20002]),
            (":40004", &[40004]),
        ] {
            assert_eq!(client_ports(lab, filter)?, ports, "{filter}");
        }
        assert_has(&socklb(lab, "flows lab/wbe", 5)?, &["there is no Service or pod lab/wbe"]);

        let mut blind = without(lab.socklb(NodeA)?, &[SYS_PTRACE]);
        blind.arg("flows");
        assert_has(
            &finish(blind, 5)?,
            &["172.30.0.100:40003", "the list is not whole: sockets are missing"],
        );

        agent.kill();
        assert_eq!(client_ports(lab, "lab/web")?, [20002, 40001, 40003]);
        has(&flows(lab, "")?, "names are unknown: no agent runs")
    })
}

#[test]
fn it_finds_sockets_that_share_a_cache_slot_and_leaves_out_what_has_closed() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        let first = open(&lab[A1], "0.0.0.0:40001", web.frontend(V4))?;
        let slot = |cookie| cookie % PeerSlot::COUNT as u64;
        let taken = slot(SockRef::from(&first).cookie()?);
        let mut sockets =
            (0..5000).flat_map(|_| lab[A1].sockets(Domain::IPV4, Type::STREAM, 200).unwrap());
        let second =
            sockets.find(|it| it.cookie().is_ok_and(|it| slot(it) == taken)).context("no clash")?;
        second.bind(&"0.0.0.0:40002".parse::<SocketAddr>()?.into())?;
        second.connect(&web.frontend(V4).into())?;
        assert_eq!(client_ports(lab, "lab/web")?, [40001, 40002]);

        drop((first, second, open(&lab[Outside], "0.0.0.0:40003", web.balancer(V4))?));
        // Two pods on node-b's network share its address.
        let on_host = |name: &str| {
            let pod = lab::objects::Endpoint(
                NodeB,
                json!({"targetRef": {"kind": "Pod", "name": format!("{name}-0")}}),
            );
            lab.api.service(name, json!({}), &[pod])
        };
        let (ingress, _exporter) = (on_host("ingress")?, on_host("exporter")?);
        patiently("the pods", || flows(lab, "lab/exporter-0"))?;
        let _open = open(&lab[A1], "0.0.0.0:40004", ingress.frontend(V4))?;
        assert_eq!(
            [client_ports(lab, "lab/ingress-0")?, client_ports(lab, "lab/exporter-0")?],
            [vec![40004], vec![]]
        );
        patiently("all to close", || {
            ensure!(client_ports(lab, "lab/web")?.is_empty());
            has(&squeezed(&flows(lab, "--by client")?), "172.30.0.100  0  1  ")?;
            has(&flows(lab, "--all")?, " time_wait ")
        })?;

        // As under `head`, nobody reads the output.
        let (_, unread) = std::io::pipe()?;
        ensure!(lab.socklb(NodeA)?.arg("flows").stdout(unread).status()?.success());
        Ok(())
    })
}
