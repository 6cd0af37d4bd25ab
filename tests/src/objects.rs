//! Kubernetes objects for the lab. No controller manager runs, so slices are written directly.

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context as _, Result};
use serde_json::{Value, json};

use crate::{Api, Family, Place, traffic};

pub const NAMESPACE: &str = "lab";
pub const SERVICES: &str = "/api/v1/namespaces/lab/services";
pub const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/lab/endpointslices";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
/// What clients dial, over TCP and UDP, unless a Service says otherwise.
pub const PORT: u16 = 80;

pub fn node_path(node: Place) -> String {
    format!("/api/v1/nodes/{node}")
}

pub(crate) fn node(node: Place) -> Value {
    let room = json!({"cpu": "8", "memory": "16Gi", "pods": "110"});
    json!({
        "metadata": {"name": node.name(), "labels": {ZONE_LABEL: format!("zone-of-{node}")}},
        "spec": {"podCIDRs": Family::BOTH.map(|family| node.pod_range(family))},
        "status": {
            "addresses": Family::BOTH.map(|family| json!({"type": "InternalIP", "address": node.address(family)})),
            "conditions": [{"type": "Ready", "status": "True"}],
            "capacity": room,
            "allocatable": room,
        },
    })
}

/// All that the agent needs: Services, slices, its Node, patches to it, Events, ServiceCIDRs and
/// Pods, in that order.
pub fn agent_rules() -> Value {
    json!([
        {"apiGroups": [""], "resources": ["services"], "verbs": ["list", "watch"]},
        {"apiGroups": ["discovery.k8s.io"], "resources": ["endpointslices"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes"], "verbs": ["get", "list", "watch"]},
        {"apiGroups": [""], "resources": ["nodes", "nodes/status"], "verbs": ["patch"]},
        {"apiGroups": [""], "resources": ["events"], "verbs": ["create"]},
        {"apiGroups": ["networking.k8s.io"], "resources": ["servicecidrs"], "verbs": ["list", "watch"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list", "watch"]},
    ])
}

/// One port over both protocols, named `tcp` and `udp`.
pub fn tcp_and_udp(port: u16) -> Value {
    json!([{"name": "tcp", "protocol": "TCP", "port": port}, {"name": "udp", "protocol": "UDP", "port": port}])
}

/// A Service on [`PORT`]. `spec` adds fields or replaces them.
pub fn service(name: &str, spec: Value) -> Value {
    let spec = with(json!({"ports": tcp_and_udp(PORT)}), spec);
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"namespace": NAMESPACE, "name": name}, "spec": spec})
}

pub fn slice(
    service: &str,
    name: &str,
    family: Family,
    ports: Value,
    endpoints: Vec<Value>,
) -> Value {
    json!({
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice",
        "metadata": {"namespace": NAMESPACE, "name": name, "labels": {"kubernetes.io/service-name": service}},
        "addressType": family.api_name(), "ports": ports, "endpoints": endpoints,
    })
}

/// A slice of bare addresses that serve on the lab's usual port, named after its Service.
pub fn slice_of(service: &str, addresses: impl IntoIterator<Item = IpAddr>) -> Value {
    let endpoints = addresses.into_iter().map(|address| json!({"addresses": [address]})).collect();
    slice(service, service, Family::V4, tcp_and_udp(traffic::PORT), endpoints)
}

fn with(mut object: Value, more: Value) -> Value {
    for (key, value) in more.as_object().into_iter().flatten() {
        object[key] = value.clone();
    }
    object
}

/// One of the lab's hosts as an endpoint, with any further fields.
#[derive(Clone)]
pub struct Endpoint(pub Place, pub Value);

impl From<Place> for Endpoint {
    fn from(place: Place) -> Self {
        Self(place, Value::Null)
    }
}

impl Endpoint {
    fn json(&self, family: Family) -> Value {
        let Self(place, more) = self;
        let pod = Place::PODS.contains(place).then(|| json!({"kind": "Pod", "name": place.name()}));
        with(
            json!({"addresses": [place.address(family)], "nodeName": place.node().map(Place::name), "targetRef": pod}),
            more.clone(),
        )
    }
}

/// A Service that exists.
pub struct Service<'a> {
    api: &'a Api,
    pub name: String,
    /// As the API server completed it.
    pub created: Value,
    addresses: Vec<IpAddr>,
    host: u8,
}

impl Api {
    /// Creates a Service, dual-stack unless `spec` says otherwise, with these backends.
    pub fn service(
        &self,
        name: &str,
        spec: Value,
        backends: &[impl Into<Endpoint> + Clone],
    ) -> Result<Service<'_>> {
        let spec = with(json!({"ipFamilyPolicy": "RequireDualStack"}), spec);
        let created = self.create(SERVICES, &service(name, spec))?;
        let addresses = created["spec"]["clusterIPs"].as_array().context("no ClusterIP")?;
        let addresses =
            addresses.iter().filter_map(|address| address.as_str()?.parse().ok()).collect();
        let service = Service { api: self, name: name.into(), created, addresses, host: 0 };
        service.set_backends(backends).map(|()| service)
    }

    /// Creates a LoadBalancer Service with every kind of frontend. Its external addresses end in `host`.
    pub fn balanced(
        &self,
        name: &str,
        host: u8,
        spec: Value,
        backends: &[impl Into<Endpoint> + Clone],
    ) -> Result<Service<'_>> {
        let spec = with(
            json!({"type": "LoadBalancer", "externalIPs": Family::BOTH.map(|it| it.external(1, host))}),
            spec,
        );
        let service = Service { host, ..self.service(name, spec, backends)? };
        service
            .set_ingress(Family::BOTH.map(|it| json!({"ip": it.external(2, host)})).into())
            .map(|()| service)
    }

    pub fn put_slice(&self, slice: &Value) -> Result<()> {
        let name = slice["metadata"]["name"].as_str().context("a slice needs a name")?;
        self.replace(&format!("{SLICES}/{name}"), slice)
            .or_else(|_| self.create(SLICES, slice))
            .map(drop)
    }
}

impl Service<'_> {
    /// Its ClusterIP on [`PORT`].
    pub fn frontend(&self, family: Family) -> SocketAddr {
        self.port(family, PORT)
    }

    /// # Panics
    /// If it has no ClusterIP of that family.
    pub fn port(&self, family: Family, port: u16) -> SocketAddr {
        let address =
            self.addresses.iter().find(|address| address.is_ipv4() == (family == Family::V4));
        (*address.expect("the Service lacks that family"), port).into()
    }

    /// Its first port's number on every node, or 0.
    pub fn node_port_number(&self) -> u16 {
        self.created["spec"]["ports"][0]["nodePort"].as_u64().unwrap_or(0) as u16
    }

    pub fn node_port(&self, node: Place, family: Family) -> SocketAddr {
        (node.address(family), self.node_port_number()).into()
    }

    pub fn external_ip(&self, family: Family) -> SocketAddr {
        (family.external(1, self.host), PORT).into()
    }

    pub fn balancer(&self, family: Family) -> SocketAddr {
        (family.external(2, self.host), PORT).into()
    }

    /// Its NodePort on node-a, its externalIP and its load balancer's address, in both families.
    pub fn external_frontends(&self) -> Vec<SocketAddr> {
        Family::BOTH
            .map(|it| [self.node_port(Place::NodeA, it), self.external_ip(it), self.balancer(it)])
            .concat()
    }

    pub fn set_ingress(&self, ingress: Value) -> Result<()> {
        self.api
            .patch(
                &format!("{}/status", self.path()),
                &json!({"status": {"loadBalancer": {"ingress": ingress}}}),
            )
            .map(drop)
    }

    pub fn path(&self) -> String {
        format!("{SERVICES}/{}", self.name)
    }

    pub fn slice_path(&self, part: &str, family: Family) -> String {
        format!("{SLICES}/{}", self.slice_name(part, family))
    }

    fn slice_name(&self, part: &str, family: Family) -> String {
        format!("{}-{part}-{}", self.name, family.pick("v4", "v6"))
    }

    /// Writes the slices called `main`.
    pub fn set_backends(&self, backends: &[impl Into<Endpoint> + Clone]) -> Result<()> {
        self.set_slices("main", tcp_and_udp(traffic::PORT), backends)
    }

    /// Writes one slice for each family.
    pub fn set_slices(
        &self,
        part: &str,
        ports: Value,
        backends: &[impl Into<Endpoint> + Clone],
    ) -> Result<()> {
        Family::BOTH.into_iter().try_for_each(|family| {
            let endpoints =
                backends.iter().map(|backend| backend.clone().into().json(family)).collect();
            self.api.put_slice(&slice(
                &self.name,
                &self.slice_name(part, family),
                family,
                ports.clone(),
                endpoints,
            ))
        })
    }

    pub fn patch(&self, patch: Value) -> Result<()> {
        self.api.patch(&self.path(), &patch).map(drop)
    }

    pub fn delete(&self) -> Result<()> {
        self.api.delete(&self.path())
    }
}
