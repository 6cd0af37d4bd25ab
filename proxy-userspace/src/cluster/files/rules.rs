//! What the API server would have refused. The decoder trusts it to, and would pass over a typing
//! error in silence: a Service whose only source range is misspelt would be open to all.

use serde_json::Value;

use crate::cluster::decode::{lenient_ip, lenient_range};

const POLICIES: &[&str] = &["Cluster", "Local"];

pub fn other_kind(kind: &str) -> Result<(), String> {
    let letters = kind.trim_matches(|it: char| !it.is_ascii_alphabetic());
    match ["Service", "EndpointSlice", "List", "ServiceList", "EndpointSliceList"]
        .into_iter()
        .find(|it| it.eq_ignore_ascii_case(letters))
    {
        Some(meant) if meant != kind => Err(format!("{kind:?} is no kind; write {meant}")),
        _ if !kind.is_ascii() => Err(format!("{kind:?} is no kind; write it in ASCII letters")),
        _ => Ok(()),
    }
}

/// For an object that is not read.
pub fn other_version(kind: &str, version: &str) -> Result<(), String> {
    let meant = match kind {
        "List" | "ServiceList" | "EndpointSliceList" => {
            return Err("this list is inside another; move its items up".into());
        }
        "Service" if version.starts_with("core/") => "v1",
        "EndpointSlice" => "discovery.k8s.io/v1",
        _ => return Ok(()),
    };
    Err(format!("{version:?} is no apiVersion of {kind}; write {meant}"))
}

pub fn service(object: &Value) -> Result<(), String> {
    let spec = &object["spec"];
    names(object)?;
    one_of(spec, "type", &["ClusterIP", "NodePort", "LoadBalancer", "ExternalName"])?;
    one_of(spec, "internalTrafficPolicy", POLICIES)?;
    one_of(spec, "externalTrafficPolicy", POLICIES)?;
    one_of(spec, "sessionAffinity", &["None", "ClientIP"])?;
    each(spec, "externalIPs", "an IP address", |it| lenient_ip(it).is_some())?;
    each(spec, "loadBalancerSourceRanges", "a range such as 10.0.0.0/8", |text| {
        lenient_range(text).is_some()
    })
}

pub fn slice(object: &Value) -> Result<(), String> {
    names(object)?;
    let mut ports = object["ports"].as_array().into_iter().flatten();
    ports.try_for_each(|port| one_of(port, "protocol", &["TCP", "UDP", "SCTP"]))
}

fn names(object: &Value) -> Result<(), String> {
    let is_allowed = |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || b"-.".contains(&it);
    ["name", "namespace"].into_iter().try_for_each(|field| {
        match object["metadata"][field].as_str() {
            Some(name) if (1..=253).contains(&name.len()) && name.bytes().all(is_allowed) => Ok(()),
            _ => Err(format!(
                "its {field} must be up to 253 lower-case letters, digits, '-' and '.'"
            )),
        }
    })
}

fn one_of(object: &Value, field: &str, allowed: &[&str]) -> Result<(), String> {
    match object[field].as_str() {
        Some(written) if !written.is_empty() && !allowed.contains(&written) => {
            Err(format!("its {field} is {written:?}, and must be one of {}", allowed.join(", ")))
        }
        _ => Ok(()),
    }
}

fn each(
    object: &Value,
    field: &str,
    wanted: &str,
    is_right: fn(&str) -> bool,
) -> Result<(), String> {
    let mut written = object[field].as_array().into_iter().flatten();
    let wrong = written.find(|it| !it.as_str().is_some_and(is_right));
    wrong.map_or(Ok(()), |wrong| Err(format!("{wrong} in {field} must be {wanted}")))
}
