//! kube-proxy's files and flags, as the real programs write and list them.

use std::{fs, net::Ipv4Addr};

use anyhow::Result;
use lab::{
    Api, CHECKOUT,
    Family::V4,
    Lab,
    Place::*,
    eventually, patiently,
    traffic::{self, PATIENCE},
};
use regex_lite::Regex;
use serde_json::Value;

use crate::fixture::*;

const SECRETS: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

pub fn add_kube_proxy_by_kubeadm(lab: &Lab) -> Result<()> {
    let cluster =
        "--kubeconfig $KUBECONFIG --kubernetes-version 1.34.3 --pod-network-cidr 10.244.0.0/16";
    let address = Api::address().ip();
    lab.administer(&format!(
        "kubeadm init phase addon kube-proxy {cluster} --apiserver-advertise-address {address}"
    ))
    .map(drop)
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn it_runs_as_kubeadms_daemon_set_would_and_follows_a_rotating_token() -> Result<()> {
    in_own_lab(|lab| {
        add_kube_proxy_by_kubeadm(lab)?;
        lab.administer("kubectl -n kube-system create secret generic first")?;
        let node = &lab[NodeA];
        node.sh(&format!("mount -t tmpfs none /var/lib; mount -t tmpfs none /run; mkdir -p /var/lib/kube-proxy {SECRETS}"))?;
        // /var/run may be a link, which would lead out of the node.
        let secret = |name: &str| node.path(&format!("{}/{name}", &SECRETS["/var".len()..]));
        let token = |flags| {
            lab.administer(&format!("kubectl -n kube-system create token kube-proxy {flags}"))
        };
        fs::write(
            secret("token"),
            token("--bound-object-kind=Secret --bound-object-name=first")?.trim(),
        )?;
        fs::copy(&lab.certificate, secret("ca.crt"))?;
        for (name, text) in
            lab.api.get("/api/v1/namespaces/kube-system/configmaps/kube-proxy")?["data"]
                .as_object()
                .unwrap()
        {
            fs::write(node.path(&format!("/var/lib/kube-proxy/{name}")), text.as_str().unwrap())?;
        }

        let web = service(lab, "web", &[B1])?;
        let mut command = lab.socklb(NodeA)?;
        command.args([
            "run",
            "--config=/var/lib/kube-proxy/config.conf",
            "--hostname-override=node-a",
        ]);
        let mut agent = lab.spawn_agent_as(NodeA, command)?;
        agent.await_ready()?;
        reaches(lab, &web, &[B1])?;
        assert!(!agent.log().contains("config.conf"), "{}", agent.log());

        fs::write(secret("token"), token("")?.trim())?;
        lab.api.delete("/api/v1/namespaces/kube-system/secrets/first")?;
        // An open watch would outlast its token.
        lab.stop_api_server()?;
        lab.start_api_server()?;
        web.set_backends(&[B2])?;
        eventually("the new token to be read", seconds(80), || reaches(lab, &web, &[B2]))
    })
}

#[test]
fn every_flag_and_default_of_the_real_kube_proxy_is_taken() -> Result<()> {
    in_lab(|lab| {
        let file = lab.sandbox.directory.join("defaults.yaml").display().to_string();
        let help =
            lab[NodeA].sh(&format!("kube-proxy --write-config-to {file}; kube-proxy --help"))?;
        let manual = fs::read_to_string(format!("{CHECKOUT}/docs/configuration.md"))?;
        let flag = Regex::new(r#"(?m)^ +(?:-., )?(--[a-z-]+) .*?(?:\(default "?([^")]*)"?\))?$"#)?;
        let mut flags = vec![format!("--config={file}")];
        for found in
            flag.captures_iter(&help).filter(|it| !["--help", "--version"].contains(&&it[1]))
        {
            assert_has(&manual, &[&format!("`{}", &found[1])]);
            flags.extend(found.get(2).map(|default| format!("{}={}", &found[1], default.as_str())));
        }
        assert!(flags.len() > 20, "{flags:?}");
        let agent = lab.start_agent(NodeA, &Vec::from_iter(flags.iter().map(String::as_str)))?;
        let warned =
            Vec::from_iter(agent.log().lines().filter(|it| it.contains("WARN")).map(str::to_owned));
        assert!(warned.iter().all(|it| it.contains("-id-file")), "{warned:#?}");
        Ok(())
    })
}

#[test]
fn the_file_sets_ports_logs_and_node_port_addresses_and_a_bad_one_is_fatal() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2])?;
        let (file, node) = (lab.sandbox.directory.join("config.conf"), &lab[NodeA]);
        let write = |rest: &str| {
            fs::write(
                &file,
                format!(
                    "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n{rest}"
                ),
            )
        };
        let config = format!("--config={}", file.display());
        write("iptables:\n  syncPeriod: 30\n")?;
        assert_has(
            &crate::node::fail_to_start(lab, &[&config], 1)?,
            &["config.conf:4: iptables.syncPeriod"],
        );

        let other = V4.underlay(51);
        node.ip(&format!("addr add {other}/24 dev eth0"))?;
        write(&format!(
            "mode: nftables\nbindAddress: {other}\nhealthzBindAddress: 0.0.0.0:1\nmetricsBindAddress: 127.0.0.1:2\n\
             logging: {{format: json}}\nnftables: {{masqueradeBit: 3}}\n"
        ))?;
        let agent = lab.start_agent(NodeA, &[&config, "--healthz-bind-address=0.0.0.0"])?;
        node.get(2, "/metrics")?.expect(200)?;
        let first: Value = serde_json::from_str(agent.log().lines().next().unwrap())?;
        assert_has(&first["message"].to_string(), &["config.conf:8: nftables.masqueradeBit"]);
        let port = web.node_port_number();
        patiently("the primary address", || {
            traffic::expect_backends(&lab[Outside], (other, port).into(), &[A2])
        })?;
        assert!(traffic::ask_tcp(&lab[Outside], web.node_port(NodeA, V4), PATIENCE).is_err());

        drop(agent);
        write("iptables: {localhostNodePorts: false}\n")?;
        let _agent = lab.start_agent(NodeA, &[&config])?;
        traffic::expect_backends(node, web.node_port(NodeA, V4), &[A2])?;
        assert!(traffic::ask_tcp(node, (Ipv4Addr::LOCALHOST, port).into(), PATIENCE).is_err());
        Ok(())
    })
}

#[test]
fn prepare_mounts_bpffs_once_and_only_warns_of_what_it_cannot_set() -> Result<()> {
    in_lab(|lab| {
        let prepare = |flags: &str| {
            let socklb = lab::built(lab::SOCKLB_VARIABLE)?;
            // The table's size is the whole machine's.
            lab[NodeA].sh(&format!(
                "{} prepare --conntrack-max-per-core=0 {flags} 2>&1",
                socklb.display()
            ))
        };
        lab[NodeA].sh("umount /sys/fs/bpf")?;
        assert_has(&prepare("")?, &["mounted /sys/fs/bpf"]);
        assert_eq!(
            lab[NodeA].sh("cat /proc/sys/net/netfilter/nf_conntrack_tcp_timeout_close_wait")?,
            "3600\n"
        );
        drop(lab.start_agent(NodeA, &[])?);

        lab[NodeA].sh("mount --bind -o ro /proc/sys /proc/sys")?;
        assert_has(
            &prepare("--conntrack-udp-timeout=77s")?,
            &["WARN cannot set net.netfilter.nf_conntrack_udp_timeout to 77"],
        );
        assert!(lab[NodeA].path(&format!("{PIN_DIR}/hooks")).exists());
        Ok(())
    })
}
