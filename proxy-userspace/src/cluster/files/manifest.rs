//! One file's objects, and what there is to say about them.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash as _, Hasher as _},
};

use serde_json::{Value, json};

use super::{
    defaults, fields, lines,
    objects::{self, Head},
    rules,
    syntax::{self, Flaw},
};
use crate::cluster::{
    decode::{Encoded, Watched as _},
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
            (_, None) if matches!(listed, Some("" | "Service" | "EndpointSlice")) => {
                let place = Place { document: document.line, path: "" };
                Err(place.remark("this list has no `items`; check their spelling".into(), true))
            }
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
            rules::other_version(&kind, &version)?;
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
                .and_then(|()| defaults::service(object))
                .map(|it| self.services.push(it)),
            "EndpointSlice" => rules::slice(&object)
                .and_then(|()| defaults::slice(object, node_name))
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
