//! Which nodes the agents' DaemonSets are meant to serve.

use k8s_openapi::api::core::v1::{NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use serde::Deserialize;
use serde_json::Value;

pub type Labels = std::collections::BTreeMap<String, String>;

/// Agents are known by their container, since every name can be overridden.
pub fn is_agent(pod_spec: &Value) -> bool {
    let mut containers = pod_spec["containers"].as_array().into_iter().flatten();
    containers.any(|it| it["name"] == "socklb" && it["args"][0] == "run")
}

pub struct DaemonSet {
    /// With its namespace.
    pub name: String,
    pod: PodSpec,
}

impl DaemonSet {
    /// `None` if it is no agents', or is being deleted.
    pub fn read(object: &Value) -> serde_json::Result<Option<Self>> {
        let (metadata, pod) = (&object["metadata"], &object["spec"]["template"]["spec"]);
        if !is_agent(pod) || !metadata["deletionTimestamp"].is_null() {
            return Ok(None);
        }
        let name = ["namespace", "name"].map(|key| metadata[key].as_str().unwrap_or_default());
        Ok(Some(Self { name: name.join("/"), pod: PodSpec::deserialize(pod)? }))
    }

    /// Taints do not count, since they come and go.
    pub fn selects(&self, node: &str, labels: &Labels) -> bool {
        let affinity = self.pod.affinity.as_ref().and_then(|it| it.node_affinity.as_ref());
        let required =
            affinity.and_then(|it| it.required_during_scheduling_ignored_during_execution.as_ref());
        let matches = |term: &NodeSelectorTerm| {
            let by_label =
                |it: &NodeSelectorRequirement| meets(it, labels.get(&it.key).map(String::as_str));
            term.match_expressions.iter().flatten().all(by_label)
                && term.match_fields.iter().flatten().all(|it| meets(it, Some(node)))
        };
        self.pod.node_selector.iter().flatten().all(|(key, value)| labels.get(key) == Some(value))
            && required.is_none_or(|it| it.node_selector_terms.iter().any(matches))
    }
}

fn meets(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let is_listed = requirement.values.iter().flatten().any(|it| Some(it.as_str()) == value);
    match &*requirement.operator {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "DoesNotExist" => value.is_none(),
        // For `Gt` and `Lt`, this errs towards leaving the node alone.
        _ => value.is_some(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_node_must_have_the_selectors_labels_and_meet_one_term() {
        let terms = json!([
            {"matchExpressions": [{"key": "pool", "operator": "In", "values": ["a"]}, {"key": "old", "operator": "DoesNotExist"}]},
            {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["first"]}]},
        ]);
        let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
        let spec = json!({"containers": [{"name": "socklb", "args": ["run"]}], "nodeSelector": {"os": "linux"}, "affinity": affinity});
        let agents =
            DaemonSet::read(&json!({"spec": {"template": {"spec": spec}}})).unwrap().unwrap();
        let selects =
            |node, labels: Value| agents.selects(node, &Labels::deserialize(labels).unwrap());
        assert!(
            selects("first", json!({"os": "linux", "pool": "a"}))
                && selects("second", json!({"os": "linux"}))
        );
        assert!(!selects("first", json!({"os": "linux", "pool": "a", "old": ""})));
        assert!(
            !selects("first", json!({"os": "linux"})) && !selects("second", json!({"pool": "a"}))
        );
    }
}
