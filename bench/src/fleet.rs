//! The Services in the cluster, as large as the controllers would write them.

use std::{
    fmt,
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::{Result, ensure};
use lab::{
    Family::V4,
    Lab, Place,
    objects::{self, NAMESPACE},
};
use serde_json::{Value, json};

/// Where every backend listens.
pub const BACKEND_PORT: u16 = 7000;
/// One pod has all these addresses. The fleet takes the lower half, and changes move to the upper.
pub const BACKEND_RANGE: &str = "10.128.0.0/12";
/// The first Service has a second port with one backend, so that one connection shows a change.
pub const PROBE: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(cluster_ip(0)), 81);
pub const PROBE_SLICE: &str = "service-0-probe";
/// The outside client has all these addresses.
pub const CLIENT_RANGE: &str = "100.64.0.0/16";
const SLICE_SIZE: u32 = 100;
const WHEN: &str = "2026-01-01T00:00:00Z";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fleet {
    pub services: u32,
    /// Of each Service.
    pub backends: u32,
}

impl fmt::Display for Fleet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} × {}", self.services, self.backends)
    }
}

/// A NodePort Service beside the fleet, with one pod behind it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Exposed {
    pub pod: Place,
    pub node_port: u16,
    pub cluster_ip: Ipv4Addr,
}

impl Exposed {
    pub const LOCAL: Self =
        Self { pod: Place::A2, node_port: 30_001, cluster_ip: Ipv4Addr::new(10, 96, 0, 21) };
    pub const REMOTE: Self =
        Self { pod: Place::B1, node_port: 30_002, cluster_ip: Ipv4Addr::new(10, 96, 0, 22) };

    pub fn external_ip(self) -> SocketAddr {
        (V4.external(1, self.cluster_ip.octets()[3]), objects::PORT).into()
    }

    fn objects(self) -> [Value; 3] {
        let mut ports = objects::tcp_and_udp(objects::PORT);
        ports
            .as_array_mut()
            .into_iter()
            .flatten()
            .for_each(|it| it["nodePort"] = self.node_port.into());
        let (name, node) = (self.pod.name(), self.pod.node().map(Place::name));
        let spec = json!({"type": "NodePort", "clusterIP": self.cluster_ip, "ports": ports, "externalIPs": [self.external_ip().ip()]});
        let endpoint = json!({"addresses": [self.pod.address(V4)], "nodeName": node});
        [
            stored(objects::service(name, spec)),
            stored(objects::slice(
                name,
                name,
                V4,
                objects::tcp_and_udp(BACKEND_PORT),
                vec![endpoint],
            )),
            allocation(name, self.cluster_ip),
        ]
    }
}

const fn cluster_ip(service: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 96, 1, 0).to_bits() + service)
}

pub fn backend(number: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 128, 0, 1).to_bits() + number)
}

pub fn any_client() -> SocketAddr {
    (Ipv4Addr::new(100, 64, fastrand::u8(..), fastrand::u8(1..255)), 0).into()
}

pub fn probe_backend(turn: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 135, 255, 1 + (turn % 250) as u8)
}

pub fn probe_slice(turn: usize) -> Value {
    slice("service-0", PROBE_SLICE, "probe", [probe_backend(turn)])
}

impl Fleet {
    pub fn of_tens(services: u32) -> Self {
        Self { services, backends: 10 }
    }

    pub fn frontend(service: u32) -> SocketAddr {
        (cluster_ip(service), objects::PORT).into()
    }

    /// With the probe's and the two exposed Services'.
    pub fn slices(self) -> usize {
        (self.services * self.backends.div_ceil(SLICE_SIZE)) as usize + 3
    }

    /// Returns once the API server's caches have it all.
    pub fn store(self, lab: &Lab) -> Result<()> {
        let plane = lab.control_plane()?;
        for exposed in [Exposed::LOCAL, Exposed::REMOTE] {
            plane.store(&exposed.objects())?;
        }
        for first in (0..self.services).step_by(100) {
            let services = first..self.services.min(first + 100);
            plane.store(&Vec::from_iter(services.flat_map(|number| self.objects(number))))?;
        }
        plane.store(&[stored(probe_slice(0))])?;
        let last = format!("service-{}", self.services - 1);
        for (collection, name) in [(objects::SERVICES, &*last), (objects::SLICES, PROBE_SLICE)] {
            lab::patiently("the API server's cache", || {
                let cached =
                    format!("{collection}?resourceVersion=0&fieldSelector=metadata.name={name}");
                ensure!(lab.api.get(&cached)?["items"][0].is_object(), "it lacks {name}");
                Ok(())
            })?;
        }
        Ok(())
    }

    fn objects(self, number: u32) -> Vec<Value> {
        let (name, address) = (format!("service-{number}"), cluster_ip(number));
        let port = |name, port| json!({"name": name, "port": port, "targetPort": BACKEND_PORT});
        let mut ports = vec![port("http", objects::PORT)];
        ports.extend((number == 0).then(|| port("probe", PROBE.port())));
        let spec = json!({"clusterIP": address, "ports": ports, "selector": {"app": name}});
        let mut service = stored(objects::service(&name, spec));
        service["metadata"]["labels"] = json!({"app": name});
        service["metadata"]["managedFields"] = managed_by(
            "helm",
            "v1",
            json!({
                "f:metadata": {"f:labels": {".": {}, "f:app": {}}},
                "f:spec": {"f:internalTrafficPolicy": {}, "f:selector": {}, "f:sessionAffinity": {}, "f:type": {},
                    "f:ports": {".": {}, "k:{\"port\":80,\"protocol\":\"TCP\"}":
                        {".": {}, "f:name": {}, "f:port": {}, "f:protocol": {}, "f:targetPort": {}}}},
            }),
        );

        let backends =
            Vec::from_iter((0..self.backends).map(|it| backend(number * self.backends + it)));
        let slices = backends.chunks(SLICE_SIZE as usize).enumerate().map(|(part, backends)| {
            stored(slice(&name, &format!("{name}-{part}"), "http", backends.iter().copied()))
        });
        slices.chain([service, allocation(&name, address)]).collect()
    }
}

pub fn slice(
    service: &str,
    name: &str,
    port: &str,
    backends: impl IntoIterator<Item = Ipv4Addr>,
) -> Value {
    let endpoint = |address: Ipv4Addr| {
        let pod = format!("{service}-5d8f7c9b64-{:05x}", address.to_bits() & 0xf_ffff);
        json!({
            "addresses": [address],
            "conditions": {"ready": true, "serving": true, "terminating": false},
            "nodeName": Place::NodeA.name(),
            "zone": "zone-of-node-a",
            "targetRef": {"kind": "Pod", "namespace": NAMESPACE, "name": pod, "uid": uid()},
        })
    };
    let ports = json!([{"name": port, "protocol": "TCP", "port": BACKEND_PORT}]);
    let mut slice =
        objects::slice(service, name, V4, ports, backends.into_iter().map(endpoint).collect());
    let metadata = &mut slice["metadata"];
    metadata["labels"]["app"] = service.into();
    metadata["labels"]["endpointslice.kubernetes.io/managed-by"] =
        "endpointslice-controller.k8s.io".into();
    metadata["annotations"] = json!({"endpoints.kubernetes.io/last-change-trigger-time": WHEN});
    metadata["ownerReferences"] = json!([{
        "apiVersion": "v1", "kind": "Service", "name": service, "uid": uid(),
        "controller": true, "blockOwnerDeletion": true,
    }]);
    metadata["managedFields"] = managed_by(
        "kube-controller-manager",
        "discovery.k8s.io/v1",
        json!({
            "f:addressType": {}, "f:endpoints": {}, "f:ports": {},
            "f:metadata": {
                "f:annotations": {".": {}, "f:endpoints.kubernetes.io/last-change-trigger-time": {}},
                "f:labels": {".": {}, "f:app": {}, "f:endpointslice.kubernetes.io/managed-by": {}, "f:kubernetes.io/service-name": {}},
                "f:ownerReferences": {".": {}, format!("k:{{\"uid\":\"{}\"}}", uid()): {}},
            },
        }),
    );
    slice
}

fn managed_by(manager: &str, version: &str, fields: Value) -> Value {
    json!([{
        "manager": manager, "operation": "Update", "apiVersion": version, "time": WHEN,
        "fieldsType": "FieldsV1", "fieldsV1": fields,
    }])
}

/// Without one, the API server would spend minutes on making it.
fn allocation(service: &str, address: Ipv4Addr) -> Value {
    let mut allocation = stored(json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "IPAddress",
        "metadata": {"name": address, "labels": {
            "ipaddress.kubernetes.io/ip-family": "IPv4",
            "ipaddress.kubernetes.io/managed-by": "ipallocator.k8s.io",
        }},
        "spec": {"parentRef": {"resource": "services", "namespace": NAMESPACE, "name": service}},
    }));
    // It removes an old one whose Service it has not seen yet.
    allocation["metadata"]["creationTimestamp"] = "2200-01-01T00:00:00Z".into();
    allocation
}

/// With what the API server adds to a new object.
fn stored(mut object: Value) -> Value {
    object["metadata"]["uid"] = uid().into();
    object["metadata"]["creationTimestamp"] = WHEN.into();
    object
}

fn uid() -> String {
    format!("{:08x}-0000-4000-8000-{:012x}", fastrand::u32(..), fastrand::u64(..1 << 48))
}
