use proxy_common::Protocol;
use serde_json::{Value, json};

use super::*;
use crate::cluster::facts::{Decoded, Name, Port, Service, Slice, TrafficPolicy};

fn decoded<T: Watched>(value: Value) -> Decoded<T> {
    object(Encoded::Json(&value.to_string()), "here").unwrap().1
}

fn usable<T: Watched + std::fmt::Debug>(value: Value) -> T {
    match decoded(value) {
        Decoded::Usable(fact) => std::sync::Arc::into_inner(fact).unwrap(),
        other => panic!("not usable: {other:?}"),
    }
}

fn service_with(spec: Value) -> Value {
    json!({"metadata": {"namespace": "shop", "name": "web"}, "spec": spec})
}

fn slice_with(address_type: &str, ports: Value, endpoints: Value) -> Value {
    json!({
        "metadata": {"namespace": "shop", "name": "web-1", "labels": {"kubernetes.io/service-name": "web"}},
        "addressType": address_type, "ports": ports, "endpoints": endpoints,
    })
}

#[test]
fn addresses_are_parsed_as_leniently_as_kubernetes_does() {
    assert_eq!(lenient_ip("010.000.001.020"), "10.0.1.20".parse().ok());
    assert_eq!(lenient_ip("::ffff:10.0.0.1"), "10.0.0.1".parse().ok());
    for bad in ["", "1.2.3", "1.2.3.4.5", "1.2.3.256", "+1.2.3.4", "1..3.4", "fd00::1%eth0"] {
        assert_eq!(lenient_ip(bad), None, "{bad}");
    }
}

#[test]
fn services_without_a_cluster_ip_of_their_own_are_ignored() {
    for spec in [
        json!({}),
        json!({"clusterIP": ""}),
        json!({"clusterIP": "None"}),
        json!({"clusterIP": "10.96.0.9", "type": "ExternalName"}),
    ] {
        assert!(
            matches!(decoded::<Service>(service_with(spec.clone())), Decoded::Absent),
            "{spec}"
        );
    }
}

#[test]
fn a_service_gets_the_api_servers_defaults() {
    let service: Service = usable(service_with(json!({
        "clusterIP": "10.96.0.9",
        "sessionAffinity": "ClientIP",
        "ports": [{"port": 80}, {"port": 81, "protocol": "QUIC"}],
    })));
    assert_eq!(
        *service.ports,
        [Port { name: "".into(), protocol: Protocol::Tcp, number: 80, node_port: 0 }]
    );
    assert_eq!(*service.unserved_ports, [81]);
    assert_eq!(service.affinity_seconds, 10_800);
    assert_eq!(service.internal_policy, TrafficPolicy::Cluster);
}

#[test]
fn a_bad_service_keeps_its_name_and_says_what_is_wrong() {
    for (spec, expected) in [
        (json!({"clusterIP": "10.96.0.9", "ports": [{"port": 70000}]}), "70000"),
        (json!({"clusterIP": "127.0.0.1"}), "cannot be a ClusterIP"),
        (json!({"clusterIP": "ten"}), "cannot be a ClusterIP"),
    ] {
        let (identity, service) =
            object::<Service>(Encoded::Json(&service_with(spec).to_string()), "here").unwrap();
        assert_eq!(identity.name, Name::new("shop", "web"));
        assert!(matches!(&service, Decoded::Broken(why) if why.contains(expected)), "{service:?}");
    }
}

#[test]
fn missing_conditions_mean_ready_and_serving() {
    let endpoints = json!([
        {"addresses": ["10.0.0.1", "10.0.0.9"], "nodeName": "here"},
        {"addresses": ["10.0.0.2"], "conditions": {"ready": false}},
    ]);
    let slice: Slice = usable(slice_with("IPv4", Value::Null, endpoints));
    let seen: Vec<_> = (slice.endpoints.iter())
        .map(|e| (e.address.to_string(), e.ready, e.serving, e.terminating, e.local))
        .collect();
    let expected = [("10.0.0.1", true, true, false, true), ("10.0.0.2", false, true, false, false)];
    assert_eq!(seen, expected.map(|(a, r, s, t, l)| (a.to_owned(), r, s, t, l)));
}

#[test]
fn unusable_ports_and_endpoints_are_skipped_one_by_one() {
    let ports = json!([{"name": "a"}, {"name": "b", "port": 0}, {"name": "c", "port": 80}]);
    let endpoints = json!([
        {"addresses": []}, {"addresses": ["nonsense"]}, {"addresses": ["10.0.0.1"]},
        {"addresses": ["::ffff:10.0.0.1"]}, {"addresses": ["fd00::1"]},
    ]);
    let slice: Slice = usable(slice_with("IPv6", ports, endpoints));
    assert_eq!(slice.ports.iter().map(|port| &*port.name).collect::<Vec<_>>(), ["c"]);
    assert_eq!(
        slice.endpoints.iter().map(|e| e.address.to_string()).collect::<Vec<_>>(),
        ["fd00::1"]
    );
}

#[test]
fn slices_of_names_or_of_no_service_are_ignored() {
    let mut unowned = slice_with("IPv4", Value::Null, Value::Null);
    unowned["metadata"]["labels"]["kubernetes.io/service-name"] = json!("");
    for slice in [unowned, slice_with("FQDN", Value::Null, Value::Null)] {
        assert!(matches!(decoded::<Slice>(slice.clone()), Decoded::Absent), "{slice}");
    }
}

#[test]
fn only_usable_balancer_addresses_and_ranges_are_kept() {
    let mut object = service_with(json!({
        "type": "LoadBalancer", "clusterIP": "10.96.0.9", "externalIPs": ["nonsense", "192.0.2.1"],
        "loadBalancerSourceRanges": [" 10.1.2.3/8 ", "10.0.0.0/33", "::ffff:192.0.2.0/120", "fd00::/8"],
        "healthCheckNodePort": 30000,
    }));
    object["status"] = json!({"loadBalancer": {"ingress": [
        {"hostname": "example.com"}, {"ip": "192.0.2.2", "ipMode": "Proxy"}, {"ip": "192.0.2.3"},
    ]}});
    let service: Service = usable(object);
    assert_eq!(
        format!("{:?}", Vec::from_iter(service.external_addresses())),
        "[192.0.2.1, 192.0.2.3]"
    );
    let exposure = service.exposure.unwrap();
    assert_eq!(format!("{:?}", exposure.source_ranges), "[10.0.0.0/8, 192.0.2.0/24, fd00::/8]");
    assert_eq!(exposure.health_port, None, "it counts only under the Local policy");
}
