//! The kernel's state as an operator sees it with bpftool, and ways to damage it.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use lab::{Family::V4, Host, Lab, Place::*};
use serde_json::{Value, json};

use crate::fixture::*;

pub fn bpftool(node: &Host, arguments: &str) -> Result<Value> {
    let output = node.sh(&format!("bpftool --json {arguments}"))?;
    Ok(serde_json::from_str(&output).unwrap_or_default())
}

pub fn table(name: &str) -> String {
    format!("pinned {PIN_DIR}/current/{name}")
}

/// The entries as bpftool prints them for a person.
pub fn dump(node: &Host, map: &str) -> Result<Vec<Value>> {
    Ok(serde_json::from_str(&node.sh(&format!("bpftool map dump {map}"))?)?)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().fold("hex".to_owned(), |text, byte| format!("{text} {byte:02x}"))
}

pub fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

/// How many hooks an agent has on its cgroup.
pub const SOCKET_HOOKS: usize = 10;

/// The names of the programs on node-a's cgroup.
pub fn attached(lab: &Lab) -> Result<Vec<String>> {
    // Without this word, bpftool asks an old kernel for more than it knows.
    let scope = if lab::guest::certificate().is_some() { "effective" } else { "" };
    let programs = bpftool(&lab[NodeA], &format!("cgroup show /sys/fs/cgroup {scope}"))?;
    Ok(programs
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|program| Some(program["name"].as_str()?.to_owned()))
        .collect())
}

#[test]
fn dumps_show_named_fields_and_recognisable_addresses() -> Result<()> {
    in_lab(|lab| {
        let service = lab.api.service("web", json!({"sessionAffinity": "ClientIP"}), &[B1])?;
        let (_agent, node) = (lab.start_agent(NodeA, &[])?, &lab[NodeA]);
        reaches(lab, &service, &[B1])?;
        let is = |entry: &Value, address: SocketAddr| {
            entry["address"]["octets"] == json!(octets(address.ip()))
                && entry["port"] == address.port()
        };
        let at = |index: &Value| index.as_u64().unwrap() as usize;
        let backend = SocketAddr::new(B1.address(V4), lab::traffic::PORT);

        let frontends = dump(node, &table("frontends"))?;
        let frontend = frontends
            .iter()
            .find(|it| is(&it["key"], service.frontend(V4)) && it["key"]["protocol"] == 6);
        let set = &dump(node, &table("sets"))?[at(&frontend.unwrap()["value"])]["value"];
        assert_eq!(
            (&set["eligible"]["count"], &set["policy"]["affinity_seconds"]),
            (&json!(1), &json!(10800))
        );
        assert!(is(
            &dump(node, &table("backends"))?[at(&set["eligible"]["offset"])]["value"],
            backend
        ));
        let state = &dump(node, &table("state"))?[0]["value"];
        assert_eq!((&state["layout_version"], &state["generation"]), (&json!(1), &json!(1)));
        let affinity = dump(node, &format!("pinned {PIN_DIR}/live/affinity_v1"))?;
        assert!(
            affinity.iter().any(|entry| is(&entry["value"]["backend"], backend)),
            "{affinity:?}"
        );
        Ok(())
    })
}
