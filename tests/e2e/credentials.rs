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
        let misannotated = |name: &str| {
            std::thread::sleep(seconds(3) / 2);
            let mut service = lab::objects::service(name, json!({}));
            service["metadata"]["annotations"] = json!({"socklb/path": "neither"});
            lab.api.create(lab::objects::SERVICES, &service).map(drop)
        };
        let await_events = |name: &str| {
            patiently("an Event", || {
                has(&json!(events(lab, "InvalidAnnotation")?).to_string(), name)
            })
        };
        misannotated("first")?;
        patiently("the mismatch", || {
            has(&agent.log(), "old credentials stay in use: the client key is not")
        })?;
        fs::rename(&next_key, &key)?;
        misannotated("second")?;
        await_events("second")?;

        // Another context is chosen in a kubeconfig that the agent shares.
        fs::write(
            &kubeconfig,
            config.to_string().replace(":6443", ":1").replace("ca.crt", "my.crt"),
        )?;
        misannotated("third")?;
        await_events("third")?;
        has(&agent.log(), "now names another server")
    })
}
