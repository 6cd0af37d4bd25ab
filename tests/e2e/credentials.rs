//! Client certificates, and their files being replaced.

use std::fs;

use anyhow::{Result, ensure};
use lab::{Api, Place::*, objects, patiently};
use serde_json::json;

use crate::fixture::*;

#[test]
fn a_replaced_authority_and_client_certificate_are_taken_up_and_version_1_works() -> Result<()> {
    in_own_lab(|lab| {
        let [kubeconfig, authority, certificate, key, next_key] =
            ["config", "ca.crt", "my.crt", "my.key", "next.key"]
                .map(|it| lab.sandbox.directory.join(it));
        let config = json!({
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": format!("https://{}", Api::address()), "certificate-authority": "ca.crt"}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "me"}}],
            "users": [{"name": "me", "user": {"client-certificate": "my.crt", "client-key": "my.key"}}],
        });
        fs::write(&kubeconfig, config.to_string())?;
        lab.api.grant("old", &objects::agent_rules())?;
        lab.certify("old", &certificate, &key)?;
        let described =
            lab[Control].sh(&format!("openssl x509 -text -in {}", certificate.display()))?;
        // From 3.2 on, OpenSSL makes version 3.
        ensure!(
            described.contains("Version: 1")
                || !lab[Control].sh("openssl version")?.contains(" 3.0.")
        );
        lab.certify("stranger", &authority, &next_key)?;

        let web = service(lab, "web", &[B1])?;
        let mut command = lab.socklb(NodeA)?;
        command.args(["run", "--hostname-override", NodeA.name(), "--kubeconfig"]).arg(&kubeconfig);
        let mut agent = lab.spawn_agent_as(NodeA, command)?;
        patiently("distrust", || has(&agent.log(), "UnknownIssuer"))?;
        fs::copy(lab.api_certificate(), &authority)?;
        agent.await_ready()?;
        reaches(lab, &web, &[B1])?;

        // The old identity is no longer accepted. Each of these Services gets an Event.
        lab.api.grant("old", &json!([]))?;
        lab.certify("socklb", &certificate, &next_key)?;
        let sctp = |port: u16| {
            let spec = json!({"ports": [{"name": "sctp", "port": port, "protocol": "SCTP"}]});
            std::thread::sleep(seconds(3) / 2);
            lab.api.service(&format!("sctp-{port}"), spec, &[B1]).map(drop)
        };
        sctp(3868)?;
        patiently("the mismatch", || {
            has(&agent.log(), "old credentials stay in use: the client key is not")
        })?;
        fs::rename(&next_key, &key)?;
        sctp(3869)?;
        await_event(lab, "UnservedProtocol", "3869")?;

        // Another context is chosen in a kubeconfig that the agent shares.
        fs::write(
            &kubeconfig,
            config.to_string().replace(":6443", ":1").replace("ca.crt", "my.crt"),
        )?;
        sctp(3870)?;
        await_event(lab, "UnservedProtocol", "3870")?;
        has(&agent.log(), "now names another server")
    })
}
