//! A KubeProxyConfiguration, as its settings.

use std::{collections::HashMap, fs::File, io::Read as _, path::Path};

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use serde_json::Value;

use super::{
    setting::Given,
    table::{FEATURE_GATES, SETTINGS},
};
use crate::cluster::files::{
    lines,
    syntax::{self, Flaw},
};

const KIND: &str = "KubeProxyConfiguration";
const VERSION: &str = "kubeproxy.config.k8s.io/v1alpha1";
const MAX_BYTES: u64 = 1 << 20;

/// As in kube-proxy, an unknown field only gets a warning.
pub fn read(path: &Path, warnings: &mut Vec<String>) -> Result<Vec<Given>> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| anyhow!("cannot read {name}: {error}; check --config"))?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "{name} is larger than 1 MiB; check --config");
    let flawed = |Flaw { line, message }| anyhow!("{name}:{line}: {message}");
    let text = syntax::text(&bytes).map_err(flawed)?;
    // kubeadm's own file has it among others.
    let documents = syntax::documents(&text).map_err(flawed)?;
    let parsed = documents.iter().filter_map(|it| Some((it, it.value().ok()?)));
    let (document, value) = { parsed }.find(|(_, value)| value["kind"] == KIND).with_context(|| {
        format!("{name} has no `kind: {KIND}`; give kube-proxy's own file, which is the `config.conf` or `config` key of its ConfigMap")
    })?;
    let mut lines = HashMap::new();
    lines::of_nodes(&text, &documents, |start, path, line| {
        if start == document.line {
            lines.entry(path.to_owned()).or_insert(line);
        }
    });
    let mut reader = Reader { name, lines, start: document.line, given: Vec::new(), warnings };
    ensure!(
        value["apiVersion"] == VERSION,
        "{} is {}; socklb reads {VERSION}",
        reader.place("apiVersion"),
        value["apiVersion"]
    );
    reader.section("", &value)?;
    Ok(reader.given)
}

struct Reader<'a> {
    name: String,
    /// By each field's path.
    lines: HashMap<String, u64>,
    /// The document's first line.
    start: u64,
    given: Vec<Given>,
    warnings: &'a mut Vec<String>,
}

impl Reader<'_> {
    fn section(&mut self, prefix: &str, section: &Value) -> Result<()> {
        for (key, value) in section.as_object().into_iter().flatten() {
            let field = format!("{prefix}{key}");
            let (inside, place) = (format!("{field}."), self.place(&field));
            if let Some(setting) = SETTINGS.iter().find(|it| it.field == field && !key.is_empty()) {
                let text = as_flag(value, field == FEATURE_GATES);
                self.given.push(Given { setting, text, place });
            } else if SETTINGS.iter().any(|it| it.field.starts_with(&inside)) {
                match value {
                    Value::Object(_) | Value::Null => self.section(&inside, value)?,
                    _ => {
                        bail!("{place} is {value}; it is a section, so indent its fields below it")
                    }
                }
            } else if !["apiVersion", "kind", "metadata"].contains(&&*field) {
                self.warnings.push(format!("{place} is no setting of kube-proxy's, and is ignored; check its spelling and indentation"));
            }
        }
        Ok(())
    }

    /// `FILE:LINE: FIELD`.
    fn place(&self, field: &str) -> String {
        let line = self.lines.get(&format!(".{field}")).unwrap_or(&self.start);
        format!("{}:{line}: {field}", self.name)
    }
}

/// The value as its flag would have it. What is empty or zero in a map is left out, unless it `keeps_false`.
fn as_flag(value: &Value, keeps_false: bool) -> String {
    let join = |parts: Vec<String>| parts.join(",");
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(items) => join(items.iter().map(|it| as_flag(it, false)).collect()),
        Value::Object(fields) => {
            let pairs = fields.iter().map(|(key, value)| (key, as_flag(value, false)));
            let set = pairs.filter(|(_, value)| {
                !value.is_empty() && (keeps_false || !["0", "false"].contains(&&**value))
            });
            join(set.map(|(key, value)| format!("{key}={value}")).collect())
        }
        other => other.to_string(),
    }
}
