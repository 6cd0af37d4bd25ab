//! What a Service may and may not take of the node's and the cluster's addresses.

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Result, ensure};
use lab::{
    Api,
    Family::{self, V4, V6},
    Lab,
    Place::{self, *},
    Reply,
    objects::{self, PORT},
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use crate::{fixture::*, growth::await_metric, node::take_port};

fn answers(lab: &Lab, client: Place, to: SocketAddr) -> bool {
    traffic::ask_tcp(&lab[client], to, PATIENCE / 10).is_ok()
}

#[test]
fn two_services_that_claim_one_address_resolve_alike_on_every_node() -> Result<()> {
    in_lab(|lab| {
        // One node hears of them one by one, and the other from a list.
        let _first = lab.start_agent(NodeA, &[])?;
        let older = lab.api.balanced("z-older", 1, Value::Null, &[B1])?;
        std::thread::sleep(seconds(1));
        let younger = lab.api.balanced("a-younger", 1, Value::Null, &[B2])?;
        let _second = lab.start_agent(NodeB, &[])?;
        let event = await_event(lab, "AddressConflict", "belongs to Service lab/z-older")?;
        assert_eq!(event["involvedObject"]["uid"], younger.created["metadata"]["uid"]);

        let expect = |backend| {
            [Outside, A1, NodeB].into_iter().try_for_each(|client| {
                traffic::expect_backends(&lab[client], older.balancer(V4), &[backend])
            })
        };
        expect(B1)?;
        traffic::expect_backends(&lab[Outside], younger.node_port(NodeA, V4), &[B2])?;
        older.delete()?;
        patiently("the younger to take over", || expect(B2))
    })
}

#[test]
fn an_external_address_captures_no_cluster_ip_loopback_or_api_server() -> Result<()> {
    in_lab(|lab| {
        let (victim, api) = (service(lab, "victim", &[B1])?, Api::address());
        let agent = lab.start_agent(NodeA, &[])?;
        for (name, to, cause) in [
            ("cluster-ip", victim.frontend(V4), "is a ClusterIP"),
            ("loopback", (Ipv4Addr::LOCALHOST, 10256).into(), "loopback"),
            ("api", api, "the API server's own"),
        ] {
            let thief = lab.api.balanced(
                name,
                1,
                json!({"externalIPs": null, "ports": objects::tcp_and_udp(to.port())}),
                &[B2],
            )?;
            thief.set_ingress(json!([{"ip": to.ip()}]))?;
            assert_eq!(await_event(lab, "AddressRefused", cause)?["involvedObject"]["name"], name);
        }
        reaches(lab, &victim, &[B1])?;
        agent.expect_health(GREEN)?;
        assert_eq!(
            Reply::fetch(&lab[NodeA], api, "/")?.code,
            400,
            "that is how the API server answers plain HTTP"
        );

        // Another port on the same address is fine, as k3s needs.
        let web = lab.api.balanced("web", 2, json!({"externalIPs": [api.ip()]}), &[B2])?;
        patiently("another port", || {
            traffic::expect_backends(&lab[A1], (api.ip(), PORT).into(), &[B2])
        })?;
        web.delete()
    })
}

#[test]
fn the_allow_list_limits_external_ips_and_nothing_else() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        let _agent = lab.start_agent(NodeA, &["--external-ip-ranges=198.18.1.0/24"])?;
        for client in [Outside, A1] {
            let served = [web.external_ip(V4), web.external_ip(V6), web.balancer(V6)]
                .map(|to| answers(lab, client, to));
            assert_eq!(served, [true, false, true], "{client}");
        }
        await_event(lab, "AddressRefused", "--external-ip-ranges").map(drop)
    })
}

#[test]
fn nodeport_addresses_choose_where_node_ports_and_health_ports_are() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, json!({"externalTrafficPolicy": "Local"}), &[A2])?;
        let health_port = web.created["spec"]["healthCheckNodePort"].as_u64().unwrap() as u16;
        lab[NodeA].ip(&format!("addr add {} dev eth0", V4.external(3, 1)))?;
        let addresses =
            [NodeA.address(V4), V4.external(3, 1), NodeA.address(V6), Ipv4Addr::LOCALHOST.into()];
        for (flag, expected) in [
            ("198.18.0.0/16", [false, true, true, false]),
            ("primary", [true, false, true, false]),
            ("localhost,fd00::/8", [false, false, true, true]),
        ] {
            let _agent = lab.start_agent(NodeA, &["--nodeport-addresses", flag])?;
            let client =
                |address: std::net::IpAddr| if address.is_loopback() { NodeA } else { Outside };
            assert_eq!(
                addresses.map(|it| answers(lab, client(it), (it, web.node_port_number()).into())),
                expected,
                "{flag}"
            );
            assert_eq!(
                addresses.map(|it| answers(lab, NodeA, (it, web.node_port_number()).into())),
                expected,
                "{flag}"
            );
            patiently("the health ports", || {
                let open = addresses.map(|address| {
                    Reply::fetch(&lab[client(address)], (address, health_port).into(), "/").is_ok()
                });
                ensure!(open == expected, "{flag}: {open:?}");
                Ok(())
            })?;
        }
        Ok(())
    })
}

#[test]
fn a_health_port_is_reported_while_taken_and_reopened_with_no_api_server() -> Result<()> {
    in_lab(|lab| {
        const FLAGS: &[&str] = &["--nodeport-addresses=primary"];
        let taken = take_port(lab, "0.0.0.0:31000")?;
        let web = lab.api.balanced(
            "web",
            1,
            json!({"externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}),
            &[A2],
        )?;
        let answered = || {
            Family::BOTH.into_iter().try_for_each(|family| {
                has(
                    &Reply::fetch(&lab[Outside], (NodeA.address(family), 31000).into(), "/")?
                        .expect(200)?
                        .body,
                    "\"localEndpoints\": 1",
                )
            })
        };
        let mut agent = lab.start_agent(NodeA, FLAGS)?;
        let event = await_event(lab, "FailedToStartServiceHealthcheck", ":31000")?;
        assert_eq!(event["involvedObject"]["uid"], web.created["metadata"]["uid"]);
        assert_has(&agent.probe("/healthz")?.expect(200)?.body, &["healthCheckNodePort"]);
        drop(taken);
        patiently("the port", answered)?;
        await_metric(&agent, "socklb_warnings", |count| count == 0.0)?;

        agent.kill();
        lab.stop_api_server()?;
        let _agent = lab.spawn_agent(NodeA, FLAGS)?;
        patiently("the port", answered)?;
        is_exposed(lab, &web, &[A2])
    })
}

#[test]
fn a_pod_with_no_hooks_cannot_pass_source_ranges_as_its_node() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced(
            "web",
            1,
            json!({"loadBalancerSourceRanges": ["172.30.0.0/24"]}),
            &[B1],
        )?;
        // Node-b has the load balancer's address, and node-a masquerades its pods.
        lab[NodeA].ip(&format!("route add {} via {}", web.balancer(V4).ip(), NodeB.address(V4)))?;
        lab[NodeA].nft("table ip cni {\nchain out {\ntype nat hook postrouting priority srcnat\niifname a1 masquerade\n}\n}")?;
        let _holder = lab.start_agent(NodeB, &[])?;
        assert!(answers(lab, A1, web.balancer(V4)), "with no proxy it does pass");
        let _agent = lab.start_agent(NodeA, &["--interfaces=!a1"])?;
        assert_eq!([A1, NodeA].map(|client| answers(lab, client, web.balancer(V4))), [false, true]);
        Ok(())
    })
}

#[test]
fn a_feature_gate_that_is_off_in_the_file_turns_external_ips_off() -> Result<()> {
    in_lab(|lab| {
        let config = lab.sandbox.directory.join("config.yaml");
        let head = "kind: KubeProxyConfiguration\napiVersion: kubeproxy.config.k8s.io/v1alpha1";
        std::fs::write(
            &config,
            format!("{head}\nfeatureGates: {{AllowServiceExternalIPs: false}}"),
        )?;
        let web = lab.api.balanced("web", 1, serde_json::Value::Null, &[B1])?;
        let flags = [&*format!("--config={}", config.display()), "--feature-gates=Other=false"];
        let agent = lab.start_agent(NodeA, &flags)?;
        await_event(lab, "AddressRefused", "AllowServiceExternalIPs is off")?;
        traffic::expect_backends(&lab[A1], web.balancer(V4), &[B1])?;
        assert!(traffic::ask_tcp(&lab[A1], web.external_ip(V4), PATIENCE).is_err());
        has(&agent.log(), "--feature-gates is \"Other=false\": only AllowServiceExternalIPs")
    })
}
