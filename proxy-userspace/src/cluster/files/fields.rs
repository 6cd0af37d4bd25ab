//! The fields that Services and slices have. The decoder passes over any other, so a misspelt
//! `loadBalancerSourceRanges` would leave its Service open.

use serde_json::Value;

/// One kind of map within an object.
pub struct Section {
    /// Its keys from the object down, without list indices.
    path: &'static str,
    read: &'static [&'static str],
    unread: &'static [&'static str],
}

const fn section(
    path: &'static str,
    read: &'static [&'static str],
    unread: &'static [&'static str],
) -> Section {
    Section { path, read, unread }
}

#[rustfmt::skip]
const METADATA: Section = section(
    ".metadata",
    &["name", "generateName", "namespace", "labels", "annotations", "creationTimestamp"],
    &["uid", "resourceVersion", "generation", "selfLink", "deletionTimestamp", "deletionGracePeriodSeconds", "ownerReferences", "finalizers", "managedFields"],
);

#[rustfmt::skip]
pub const SERVICE: &[Section] = &[
    section("", &["apiVersion", "kind", "metadata", "spec", "status"], &[]),
    METADATA,
    section(
        ".spec",
        &["type", "clusterIP", "clusterIPs", "ports", "internalTrafficPolicy", "externalTrafficPolicy", "sessionAffinity", "sessionAffinityConfig", "externalIPs", "loadBalancerSourceRanges", "healthCheckNodePort"],
        &["selector", "loadBalancerIP", "loadBalancerClass", "externalName", "publishNotReadyAddresses", "ipFamilies", "ipFamilyPolicy", "allocateLoadBalancerNodePorts", "trafficDistribution"],
    ),
    section(".spec.ports", &["name", "protocol", "port", "nodePort"], &["targetPort", "appProtocol"]),
    section(".spec.sessionAffinityConfig", &["clientIP"], &[]),
    section(".spec.sessionAffinityConfig.clientIP", &["timeoutSeconds"], &[]),
    section(".status", &["loadBalancer"], &["conditions"]),
    section(".status.loadBalancer", &["ingress"], &[]),
    section(".status.loadBalancer.ingress", &["ip", "ipMode"], &["hostname", "ports"]),
];

#[rustfmt::skip]
pub const SLICE: &[Section] = &[
    section("", &["apiVersion", "kind", "metadata", "addressType", "ports", "endpoints"], &[]),
    METADATA,
    section(".ports", &["name", "protocol", "port"], &["appProtocol"]),
    section(".endpoints", &["addresses", "conditions", "nodeName", "hints", "targetRef"], &["hostname", "zone", "deprecatedTopology"]),
    section(".endpoints.conditions", &["ready", "serving", "terminating"], &[]),
    section(".endpoints.targetRef", &[], &["apiVersion", "kind", "namespace", "name", "uid", "resourceVersion", "fieldPath"]),
    section(".endpoints.hints", &["forZones", "forNodes"], &[]),
    section(".endpoints.hints.forZones", &["name"], &[]),
    section(".endpoints.hints.forNodes", &["name"], &[]),
];

/// A field that its section does not have.
pub struct Stranger {
    /// From the object down, with list indices.
    pub path: String,
    pub message: String,
    /// It was meant for one that we read. Any other may be a newer Kubernetes'.
    pub is_mistake: bool,
}

pub fn strangers(object: &Value, sections: &[Section]) -> Vec<Stranger> {
    let mut found = Vec::new();
    search(object, &sections[0], "", sections, &mut found);
    found
}

fn search(
    value: &Value,
    section: &Section,
    path: &str,
    sections: &[Section],
    found: &mut Vec<Stranger>,
) {
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        search(item, section, &format!("{path}.{index}"), sections, found);
    }
    for (key, inner) in value.as_object().into_iter().flatten() {
        let is_below = |it: &&Section| it.path.rsplit_once('.') == Some((section.path, key));
        if let Some(below) = sections.iter().find(is_below) {
            search(inner, below, &format!("{path}.{key}"), sections, found);
        } else if !section.read.contains(&&**key) && !section.unread.contains(&&**key) {
            let remedy = remedy(key, section, sections);
            let shown = String::from_iter(key.chars().take(60));
            found.push(Stranger {
                path: format!("{path}.{key}"),
                message: match &remedy {
                    Some(remedy) => format!("{shown:?} is no field here; {remedy}"),
                    None => format!("{shown:?} is no field that socklb knows, and is ignored"),
                },
                is_mistake: remedy.is_some(),
            });
        }
    }
}

fn remedy(key: &str, section: &Section, sections: &[Section]) -> Option<String> {
    let key = key.replace(['_', '-'], "").to_lowercase();
    let fields = sections.iter().flat_map(|home| home.read.iter().map(move |field| (home, *field)));
    let candidates = fields.filter_map(|(home, field)| {
        let is_elsewhere = home.path != section.path;
        // Anything may have a name.
        let slips = slips(&key, field).filter(|_| !(is_elsewhere && field == "name"))?;
        Some((slips, is_elsewhere, home.path, field))
    });
    candidates.min().map(|(_, is_elsewhere, home, field)| match home.get(1..) {
        _ if !is_elsewhere => format!("write {field}"),
        Some(home) => format!("{field} belongs under {home}"),
        None => format!("{field} belongs at the top of the object"),
    })
}

/// The edits that turn a lower-case `key` into `field`, if they are few for its length.
fn slips(key: &str, field: &str) -> Option<usize> {
    let (field, most) = (field.to_lowercase(), (field.len() / 4).min(2));
    if key.len() >= 10 && field.len() > key.len() && field.ends_with(key) {
        return Some(most);
    }
    let edits = || strsim::osa_distance(key, &field);
    (key.len().abs_diff(field.len()) <= most).then(edits).filter(|&it| it <= most)
}
