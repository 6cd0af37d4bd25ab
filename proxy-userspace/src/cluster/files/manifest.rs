//! One file's objects, given the defaults that the API server would give them.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash as _, Hasher as _},
};

use serde_json::{Value, json};

use super::{
    fields, lines,
    objects::{self, Head},
    rules,
    syntax::{self, Flaw},
};
use crate::cluster::{
    decode::{self, Encoded, Watched},
    facts::{Decoded, Name, Service, Slice},
    node::Node,
};

/// Of each kind of remark, a file gets no more than this.
const MAX_REMARKS: usize = 100;

/// Something in a file that is ignored, though the file is used.
#[derive(Debug)]
pub struct Remark {
    pub line: u64,
    /// Within the document.
    path: String,
    pub message: String,
    /// Something is not served for it.
    pub is_loss: bool,
}

/// A message about the field at a path within an object.
struct Note {
    path: String,
    message: String,
}

impl<T: Into<String>> From<T> for Note {
    fn from(message: T) -> Self {
        Self { path: String::new(), message: message.into() }
    }
}

/// Where an object is.
struct Place<'a> {
    document: u64,
    path: &'a str,
}

#[derive(Default)]
pub struct Manifest {
    pub services: Vec<(Name, Decoded<Service>)>,
    pub slices: Vec<(Name, Decoded<Slice>)>,
    /// This node's, for its zone and addresses.
    pub node: Option<Node>,
    pub remarks: Vec<Remark>,
}

impl Manifest {
    pub fn is_empty(&self) -> bool {
        self.services.is_empty() && self.slices.is_empty()
    }

    pub fn parse(bytes: &[u8], node_name: &str) -> Result<Self, Flaw> {
        let (text, mut manifest) = (syntax::text(bytes)?, Self::default());
        let documents = syntax::documents(&text)?;
        let added = documents.iter().try_for_each(|it| manifest.add_document(it, node_name));
        let mut flaw = added.err();
        let mut remarks = Vec::from_iter(flaw.iter_mut().chain(&mut manifest.remarks));
        remarks.retain(|it| !it.path.is_empty());
        if !remarks.is_empty() {
            let mut unplaced = HashMap::<_, HashMap<_, _>>::new();
            for Remark { line, path, .. } in remarks {
                unplaced.entry(*line).or_default().insert(&**path, line);
            }
            lines::of_nodes(&text, &documents, |document, path, found| {
                if let Some(line) = unplaced.get_mut(&document).and_then(|it| it.remove(path)) {
                    *line = found;
                }
            });
        }
        flaw.map_or(Ok(manifest), |Remark { line, message, .. }| Err(Flaw { line, message }))
    }

    /// The error, like each remark, still has the document's line.
    fn add_document(
        &mut self,
        document: &syntax::Document<'_>,
        node_name: &str,
    ) -> Result<(), Remark> {
        let head = Head::of(&document.json);
        // The API server's own lists name their items' kind only once.
        let listed = head.kind.strip_suffix("List");
        let mut add = |path: &str, json: &str| {
            let place = Place { document: document.line, path };
            self.add(json, listed, node_name, &place).map_err(|note| place.remark(note, true))
        };
        match if listed.is_some() { (".items", head.items) } else { ("", Some(&*document.json)) } {
            (_, None | Some("null")) => Ok(()),
            (path, Some(list)) if list.starts_with('[') => {
                objects::try_for_each(list, |index, item| add(&format!("{path}.{index}"), item))
            }
            (path, Some(object)) => add(path, object),
        }
    }

    fn remark(&mut self, remark: Remark) {
        // Those that lose something come first, so that the others cannot crowd them out.
        let losses = self.remarks.partition_point(|it| it.is_loss);
        let (count, end) = if remark.is_loss {
            (losses, losses)
        } else {
            (self.remarks.len() - losses, self.remarks.len())
        };
        if count < MAX_REMARKS {
            self.remarks.insert(end, remark);
        }
    }

    fn add(
        &mut self,
        json: &str,
        listed: Option<&str>,
        node_name: &str,
        place: &Place<'_>,
    ) -> Result<(), Note> {
        let Head { kind, api_version: version, .. } = Head::of(json);
        let kind = if kind.is_empty() { listed.unwrap_or_default().to_owned() } else { kind };
        if kind.is_empty() {
            // kustomization.yaml, Chart.yaml and values files sit beside manifests.
            let object = syntax::tree(json)?;
            let signs = ["/metadata/name", "/items", "/spec", "/endpoints"];
            if object.is_object()
                && version != "v1"
                && signs.iter().all(|it| object.pointer(it).is_none())
            {
                return Ok(());
            }
            return Err("this is no Kubernetes object, since it has no kind; the file may have been cut short".into());
        }
        // Knative has a Service too.
        let group = version.split_once('/').map_or("", |(group, _)| group);
        let is_read = matches!(
            (&*kind, group),
            ("Service" | "Node" | "Endpoints", "") | ("EndpointSlice", "" | "discovery.k8s.io")
        );
        if !is_read {
            return Ok(rules::other_kind(&kind)?);
        }
        let mut object = syntax::tree(json)?;
        let strangers = match &*kind {
            "Service" => fields::strangers(&object, fields::SERVICE),
            "EndpointSlice" => fields::strangers(&object, fields::SLICE),
            _ => Vec::new(),
        };
        let generated = || {
            let mut suffix = DefaultHasher::new();
            object.to_string().hash(&mut suffix);
            Some(format!(
                "{}{:08x}",
                object["metadata"]["generateName"].as_str()?,
                suffix.finish() as u32
            ))
        };
        let name = object["metadata"]["name"].as_str().map(str::to_owned).or_else(generated);
        let about = |Note { path, message }| {
            let name = String::from_iter(name.iter().flat_map(|it| it.chars()).take(253));
            Note { path, message: format!("{kind} {name}: {message}") }
        };
        for fields::Stranger { path, message, is_mistake } in strangers {
            if is_mistake {
                return Err(about(Note { path, message }));
            }
            self.remark(place.remark(about(Note { path, message }), false));
        }
        losses(&kind, &object)
            .into_iter()
            .for_each(|it| self.remark(place.remark(about(it), true)));
        let name = name.clone().ok_or_else(|| {
            format!("this {kind} needs a metadata.name, in quotes if it is a number")
        })?;
        object["metadata"]["name"] = json!(name);
        if object["metadata"]["namespace"].is_null() || object["metadata"]["namespace"] == "" {
            object["metadata"]["namespace"] = json!("default");
        }
        let added = match &*kind {
            "Service" => rules::service(&object)
                .and_then(|()| service(object))
                .map(|it| self.services.push(it)),
            "EndpointSlice" => rules::slice(&object)
                .and_then(|()| slice(object, node_name))
                .map(|it| self.slices.push(it)),
            "Node" if name == node_name => {
                Node::decode(Encoded::Json(&object.to_string()), node_name)
                    .map(|(_, node)| self.node = node)
            }
            _ => Ok(()),
        };
        added.map_err(|cause| about(cause.into()))
    }
}

impl Place<'_> {
    fn remark(&self, Note { path, message }: Note, is_loss: bool) -> Remark {
        Remark { line: self.document, path: format!("{}{path}", self.path), message, is_loss }
    }
}

/// What the API server would take, and is not served from a file.
fn losses(kind: &str, object: &Value) -> Vec<Note> {
    let each = |pointer: &str, is_lost: fn(&Value) -> bool, field: &str, message: &str| {
        let items = object.pointer(pointer).and_then(Value::as_array).into_iter().flatten();
        let note = |(index, _)| Note {
            path: format!("{}.{index}{field}", pointer.replace('/', ".")),
            message: message.into(),
        };
        items.enumerate().filter(|(_, it)| is_lost(it)).map(note).collect()
    };
    match kind {
        "Endpoints" => vec!["an Endpoints object is ignored; write it as an EndpointSlice".into()],
        "EndpointSlice" => each(
            "/endpoints",
            |it| it["addresses"].get(1).is_some(),
            ".addresses",
            "only an endpoint's first address is served, as by kube-proxy; write an endpoint for each",
        ),
        "Service" if object["spec"]["type"] == "NodePort" => each(
            "/spec/ports",
            |it| it["nodePort"].is_null(),
            "",
            "a port has no nodePort, and there is no API server to give it one",
        ),
        _ => Vec::new(),
    }
}

fn fact<T: Watched>(object: &Value, node_name: &str) -> Result<(Name, Decoded<T>), String> {
    // The position would be in our JSON, not in the file.
    let (identity, fact) =
        T::decode(Encoded::Json(&object.to_string()), node_name).map_err(|cause| {
            cause.rsplit_once(" at line ").map_or(&*cause, |(cause, _)| cause).to_owned()
        })?;
    Ok((identity.name, fact.into()))
}

fn service(mut object: Value) -> Result<(Name, Decoded<Service>), String> {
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

fn slice(mut object: Value, node_name: &str) -> Result<(Name, Decoded<Slice>), String> {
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
