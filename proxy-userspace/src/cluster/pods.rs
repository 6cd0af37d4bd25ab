//! This node's Pods: only their metadata, for the annotations that decide their paths.

use std::{collections::HashMap, sync::Arc};

use k8s_openapi::api::core::v1;
use proxy_common::Path;
use serde::Deserialize;

use super::{
    decode::{self, Encoded, Encoding, Identity, Selector, Watched},
    facts::{Annotated as _, Annotation, Kind, Name},
};

/// The annotations and labels that a mesh puts on a pod whose connections it intercepts, each with
/// the value that it must have, if any.
const MESH_MARKS: [(&str, Option<&str>, &str); 8] = [
    ("sidecar.istio.io/status", None, "Istio"),
    ("ambient.istio.io/redirection", Some("enabled"), "Istio"),
    ("istio.io/dataplane-mode", Some("ambient"), "Istio"),
    ("linkerd.io/proxy-version", None, "Linkerd"),
    ("kuma.io/sidecar-injected", Some("true"), "Kuma"),
    ("consul.hashicorp.com/connect-inject-status", Some("injected"), "Consul"),
    ("osm-proxy-uuid", None, "Open Service Mesh"),
    ("appmesh.k8s.aws/sidecarInjectorWebhook", Some("enabled"), "AWS App Mesh"),
];
/// A static pod's cgroup is named after this, and not after its Pod's UID.
const MIRROR: &str = "kubernetes.io/config.mirror";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    pub uid: Arc<str>,
    /// What the kubelet has in its cgroup's name.
    pub uid_on_node: Arc<str>,
    pub path: Annotation<Path>,
    pub mesh: Option<&'static str>,
}

impl Watched for Pod {
    const KIND: Kind = Kind::Pod;
    const ENCODING: Encoding = Encoding::Json;
    const WITHOUT_IT: Option<&str> =
        Some("their annotations are ignored, and each pod's path follows from its network alone");
    const METADATA_ONLY: bool = true;
    const MAY_LAG: bool = true;
    type Api = v1::Pod;

    fn selector(node_name: &str) -> Selector {
        Selector::Fields(format!("spec.nodeName={node_name}"))
    }

    fn decode(object: Encoded<'_>, _: &str) -> Result<(Identity, Option<Self>), String> {
        #[derive(Deserialize)]
        struct Raw {
            metadata: Metadata,
        }
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Metadata {
            namespace: String,
            name: String,
            uid: String,
            resource_version: String,
            labels: HashMap<String, String>,
            annotations: HashMap<String, String>,
        }

        let Encoded::Json(json) = object else { return Err("JSON was asked for".into()) };
        let Raw { metadata } = decode::parse(json)?;
        let annotation = |key: &str| metadata.annotations.get(key).map(String::as_str);
        let has_mark = |&(key, wanted, _): &(&str, Option<&str>, _)| {
            let written = annotation(key).or(metadata.labels.get(key).map(String::as_str));
            written.is_some() && (wanted.is_none() || written == wanted)
        };
        let pod = Self {
            uid: metadata.uid.as_str().into(),
            uid_on_node: annotation(MIRROR).filter(is_hash).unwrap_or(&metadata.uid).into(),
            path: Annotation::parse(annotation(Path::NAME)),
            mesh: MESH_MARKS.into_iter().find(has_mark).map(|(.., mesh)| mesh),
        };
        let name = Name::new(&metadata.namespace, &metadata.name);
        Ok((Identity { name, version: metadata.resource_version }, Some(pod)))
    }
}

/// Unlike a UID, so that no Pod can pose as an ordinary other one.
fn is_hash(text: &&str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use kube::client::Body;

    use super::*;
    use crate::cluster::watch::{FirstList, Watch};

    #[tokio::test]
    async fn only_the_metadata_of_this_nodes_pods_is_asked_for() {
        let (sender, requests) = std::sync::mpsc::channel();
        let server = tower::service_fn(move |request: http::Request<Body>| {
            sender.send(format!("{} {:?}", request.uri(), request.headers()["accept"])).unwrap();
            let list = br#"{"metadata": {"resourceVersion": "1"}, "items": []}"#.to_vec();
            std::future::ready(http::Response::builder().body(Body::from(list)))
        });
        let client = kube::Client::new(server, "ns");
        // The watch gets a list for an answer, and fails.
        let _ = Watch::<Pod, _>::new(client, "here", FirstList::Current, drop).try_once().await;
        let requests = Vec::from_iter(requests.try_iter());
        assert_eq!(requests.len(), 2);
        for request in requests {
            assert!(request.contains("fieldSelector=spec.nodeName%3Dhere"), "{request}");
            assert!(request.contains("as=PartialObjectMetadata"), "{request}");
        }
    }
}
