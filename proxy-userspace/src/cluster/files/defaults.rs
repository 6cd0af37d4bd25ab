//! An object as a person wrote it, given the defaults that the API server would give it.

use serde_json::{Value, json};

use crate::cluster::{
    decode::{self, Encoded, Watched},
    facts::{Decoded, Name, Service, Slice},
};

fn fact<T: Watched>(object: &Value, node_name: &str) -> Result<(Name, Decoded<T>), String> {
    // The position would be in our JSON, not in the file.
    let (identity, fact) =
        T::decode(Encoded::Json(&object.to_string()), node_name).map_err(|cause| {
            cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause).to_owned()
        })?;
    Ok((identity.name, fact.into()))
}

pub fn service(mut object: Value) -> Result<(Name, Decoded<Service>), String> {
    let spec = object.get_mut("spec").filter(|spec| spec.is_object()).ok_or("it has no spec")?;
    if spec["clusterIP"].is_null() || spec["clusterIP"] == "" {
        spec["clusterIP"] = spec["clusterIPs"][0].clone();
    }
    let is_usable = |port: &Value| {
        port["port"].as_u64().is_some_and(|it| it > 0)
            && matches!(port["protocol"].as_str(), None | Some("TCP" | "UDP" | "SCTP"))
    };
    let needs_address = spec["type"] != "ExternalName" && spec["clusterIP"] != "None";
    if needs_address
        && !spec["ports"]
            .as_array()
            .is_some_and(|ports| !ports.is_empty() && ports.iter().all(is_usable))
    {
        return Err(
            "it needs ports, each with a number as its port, and TCP, UDP or SCTP as its protocol"
                .into(),
        );
    }
    let lacks_address = needs_address && spec["clusterIP"].is_null();
    let (name, fact) = fact(&object, "")?;
    Ok((
        name,
        if lacks_address {
            Decoded::Broken(
                "it has no spec.clusterIP, and there is no API server to give it one".into(),
            )
        } else {
            fact
        },
    ))
}

pub fn slice(mut object: Value, node_name: &str) -> Result<(Name, Decoded<Slice>), String> {
    // kubectl reads YAML 1.1, where these are booleans.
    let endpoints = object["endpoints"].as_array_mut().into_iter().flatten();
    for condition in endpoints
        .filter_map(|it| it.get_mut("conditions")?.as_object_mut())
        .flat_map(|it| it.values_mut())
    {
        match condition.as_str().map(str::to_ascii_lowercase).as_deref() {
            Some("y" | "yes" | "on") => *condition = true.into(),
            Some("n" | "no" | "off") => *condition = false.into(),
            _ => {}
        }
    }
    let endpoints = object["endpoints"].as_array().into_iter().flatten();
    let written: Vec<_> = endpoints
        .map(|it| it["addresses"][0].as_str().map(str::to_owned))
        .collect::<Option<_>>()
        .ok_or("each endpoint needs a list of addresses")?;
    if object["addressType"].is_null() {
        object["addressType"] =
            json!(if written.first().is_some_and(|it| it.contains(':')) { "IPv6" } else { "IPv4" });
    }
    let family = object["addressType"]
        .as_str()
        .filter(|it| ["IPv4", "IPv6", "FQDN"].contains(it))
        .ok_or("its addressType must be IPv4, IPv6 or FQDN")?;
    let is_wrong = |it: &&String| {
        family != "FQDN"
            && decode::lenient_ip(it).is_none_or(|address| address.is_ipv4() != (family == "IPv4"))
    };
    if let Some(wrong) = written.iter().find(is_wrong) {
        return Err(format!("{wrong:?} is no {family} address"));
    }
    let (name, fact) = fact(&object, node_name)?;
    let is_owned = object["metadata"]["labels"]["kubernetes.io/service-name"].is_string();
    let unowned = || {
        Decoded::Broken("it has no kubernetes.io/service-name label, so no Service uses it".into())
    };
    Ok((name, if is_owned { fact } else { unowned() }))
}
