//! What the tests of outlier detection share.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Agent, Family, Host, Lab,
    Place::{self, NodeA},
    objects, patiently,
    steady::{Attempts, steadily},
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use crate::fixture::sized;

pub const ANNOTATION: &str = "socklb/outlier-detection";
pub const EJECTED: &str = "socklb_ejections_total{event=\"ejected\"}";
pub const RETURNED: &str = "socklb_ejections_total{event=\"returned\"}";
pub const PROBES: &str = "socklb_backend_probes_total";
/// Long enough for an ejection, were there to be one.
pub const WATCH: Duration = Duration::from_secs(3);

pub fn interval() -> Duration {
    Duration::from_millis(sized([100, 25, 25]).into())
}

/// An agent on node-a whose detector has started.
pub fn start<'a>(lab: &'a Lab, flags: &[&str]) -> Result<Agent<'a>> {
    let agent = lab.start_agent(NodeA, flags)?;
    patiently("the detector", || agent.metric(EJECTED)).map(|_| agent)
}

/// Applies nftables rules to all that comes into `host`, until [`heal`].
pub fn afflict(host: &Host, rules: &str) -> Result<()> {
    host.nft(&format!(
        "table inet fault {{\nchain in {{\ntype filter hook input priority 0\n{rules}\n}}\n}}"
    ))
}

/// Leaves neighbour discovery alone, so that no ICMP error gives it away.
pub fn black_hole(host: &Host) -> Result<()> {
    afflict(host, "meta l4proto { tcp, udp } drop")
}

pub fn heal(host: &Host) -> Result<()> {
    host.nft("delete table inet fault")
}

/// Runs `work` under steady TCP connections.
pub fn dialling<T>(
    from: &Host,
    to: SocketAddr,
    work: impl FnOnce(&Attempts) -> Result<T>,
) -> Result<(T, Attempts)> {
    steadily(interval(), || traffic::ask_tcp(from, to, PATIENCE), work)
}

/// The exit code and JSON of a command on node-a.
pub fn ask(lab: &Lab, arguments: &[&str]) -> Result<(i32, Value)> {
    let output = lab.socklb(NodeA)?.args(arguments).arg("--json").output()?;
    Ok((output.status.code().context("it was killed")?, serde_json::from_slice(&output.stdout)?))
}

/// What `status` says of the Service's backends that do not answer.
pub fn outliers(lab: &Lab, service: &str) -> Result<Vec<Value>> {
    let (_, status) = ask(lab, &["status"])?;
    let all = status["outliers"].as_array().context("no list of outliers")?;
    Ok(all
        .iter()
        .filter(|it| it["service"].as_str().is_some_and(|it| it.ends_with(&format!("/{service}"))))
        .cloned()
        .collect())
}

/// Waits until exactly `places` have that state in the Service, and returns what is said of them.
pub fn await_state(lab: &Lab, service: &str, state: &str, places: &[Place]) -> Result<Vec<Value>> {
    patiently(&format!("{places:?} to be {state} in {service}"), || {
        let mut found = outliers(lab, service)?;
        found.retain(|it| it["state"] == state);
        let is_at = |it: &Value, place: Place| {
            let backend = it["backend"].as_str().and_then(|it| it.parse::<SocketAddr>().ok());
            backend.is_some_and(|it| it.ip() == place.address(Family::of(it)))
        };
        let has = |&place: &Place| found.iter().any(|it| is_at(it, place));
        let is_expected = |it: &Value| places.iter().any(|&place| is_at(it, place));
        ensure!(places.iter().all(has) && found.iter().all(is_expected), "these are: {found:?}");
        Ok(found)
    })
}

pub fn await_ejected(lab: &Lab, service: &str, places: &[Place]) -> Result<Vec<Value>> {
    await_state(lab, service, "ejected", places)
}

/// The addresses in the kernel's set for an IPv4 frontend's TCP or UDP.
pub fn in_kernel(lab: &Lab, frontend: SocketAddr, protocol: &str) -> Result<Vec<Place>> {
    let (_, explained) = ask(lab, &["explain", &frontend.to_string()])?;
    let mut stories = explained["frontends"].as_array().into_iter().flatten();
    let story = stories
        .find(|it| it["frontend"] == format!("{frontend}/{protocol}"))
        .context("no such frontend")?;
    let backends = story["kernel"]["backends"].to_string();
    Ok(Place::ALL
        .into_iter()
        .filter(|it| backends.contains(&format!("\"{}:", it.address(Family::V4))))
        .collect())
}

/// A Service of another tenant's, in the namespace `default`, at this port of its backends. Use `in_own_lab`.
pub fn foreign_service(lab: &Lab, name: &str, port: u16, backends: &[Place]) -> Result<SocketAddr> {
    let endpoint = |it: &Place| json!({"addresses": [it.address(Family::V4)], "nodeName": it.node().map(Place::name)});
    let mut service = objects::service(name, Value::Null);
    let mut slice = objects::slice(
        name,
        name,
        Family::V4,
        objects::tcp_and_udp(port),
        backends.iter().map(endpoint).collect(),
    );
    for object in [&mut service, &mut slice] {
        object["metadata"]["namespace"] = "default".into();
    }
    lab.api.create(&objects::SLICES.replace("/lab/", "/default/"), &slice)?;
    let created = lab.api.create(&objects::SERVICES.replace("/lab/", "/default/"), &service)?;
    Ok(SocketAddr::new(
        created["spec"]["clusterIP"].as_str().context("no ClusterIP")?.parse()?,
        objects::PORT,
    ))
}

pub fn await_serving(from: &Host, to: SocketAddr, backends: &[Place]) -> Result<()> {
    patiently("the backends", || traffic::expect_backends(from, to, backends))
}
