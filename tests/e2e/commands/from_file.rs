//! `socklb run --from-file`, with no API server.

use std::{fs, net::SocketAddr};

use anyhow::Result;
use lab::{
    Family::V4,
    Place::{self, *},
    objects::{SERVICES, SLICES},
    patiently, throughout, traffic,
};

use super::{assert_snapshot, finish, socklb};
use crate::fixture::*;

/// As a person would write it.
fn manifest(backend: Place) -> String {
    format!(
        "kind: Service\napiVersion: v1\nmetadata:\n  name: mine\nspec:\n  clusterIP: 10.96.0.50\n  ports:\n    - port: 80\n---\n\
         kind: EndpointSlice\nmetadata:\n  name: mine\n  labels:\n    kubernetes.io/service-name: mine\nports:\n  - port: 8080\nendpoints:\n  - addresses: [{}]\n",
        backend.address(V4)
    )
}

#[test]
fn a_folder_is_served_and_followed_and_a_broken_edit_keeps_the_last_good_state() -> Result<()> {
    in_lab(|lab| {
        let folder = lab.sandbox.directory.join("manifests");
        fs::create_dir(&folder)?;
        let dumped = [
            ("yaml", lab.api.balanced("yaml", 1, serde_json::Value::Null, &[B1])?),
            ("json", service(lab, "json", &[A2, B2])?),
        ];
        for (format, service) in &dumped {
            let mut kubectl = lab[Control].command("kubectl");
            kubectl
                .arg("--kubeconfig")
                .arg(lab.kubeconfig("admin"))
                .arg("--cache-dir")
                .arg(lab.sandbox.directory.join("kubectl"));
            kubectl.args([
                "get",
                "-o",
                format,
                "node/node-a",
                &format!("service/{}", service.name),
            ]);
            kubectl.args(
                ["v4", "v6"].map(|family| format!("endpointslice/{}-main-{family}", service.name)),
            );
            fs::write(folder.join(format!("dump.{format}")), finish(kubectl, 0)?)?;
        }
        [SERVICES, SLICES].into_iter().try_for_each(|collection| lab.api.delete(collection))?;
        lab.stop_api_server()?;
        let (mine, to) = (folder.join("mine.yml"), SocketAddr::from(([10, 96, 0, 50], 80)));
        fs::write(&mine, format!("\u{feff}{}", manifest(B1).replace('\n', "\r\n")))?;
        fs::write(folder.join(".mine.yml.swp"), [0, 1, 2])?;
        assert_snapshot(
            "services-from-file.txt",
            &socklb(lab, &format!("services --from-file {}", mine.display()), 0)?,
        );

        let run = || {
            let mut command = lab.socklb(NodeA)?;
            command
                .args([
                    "run",
                    "--hostname-override=node-a",
                    "--health-timeout=4s",
                    "--metrics-bind-address=127.0.0.1:9999",
                    "--from-file",
                ])
                .arg(&folder);
            lab.spawn_agent_as(NodeA, command)
        };
        let mut agent = run()?;
        agent.await_ready()?;
        is_exposed(lab, &dumped[0].1, &[B1])?;
        reaches(lab, &dumped[1].1, &[A2, B2])?;
        assert_has(
            &socklb(lab, "doctor", 0)?,
            &["the agent serves files", "agent has 127.0.0.1:9999"],
        );
        let leads_to = |backend| traffic::expect_backends(&lab[A1], to, &[backend]);
        leads_to(B1)?;
        fs::write(&mine, manifest(B2))?;
        patiently("the edit", || leads_to(B2))?;

        fs::write(&mine, manifest(A2).replace("- port: 80\n", "- port: [80\n"))?;
        patiently("the error", || has(&agent.log(), "mine.yml:8: it is not valid YAML"))?;
        patiently("a doubt", || {
            has(&socklb(lab, "status", 0)?, "but may be behind: a file cannot be read")
        })?;
        fs::remove_file(folder.join("dump.json"))?;
        patiently("other files to be followed", || is_unserved(lab, &dumped[1].1))?;
        patiently("/readyz to fail", || agent.expect_health([200, 200, 503]))?;
        throughout("the last good state", seconds(1), || leads_to(B2))?;

        agent.kill();
        agent = run()?;
        assert_eq!(agent.exit_code(seconds(5))?, 1);
        assert_has(&agent.log(), &["mine.yml:8"]);
        leads_to(B2)?;
        fs::write(&mine, manifest(A2))?;
        agent = run()?;
        agent.await_ready()?;
        leads_to(A2)
    })
}

#[test]
fn services_exits_5_and_says_why_when_something_is_not_served() -> Result<()> {
    in_lab(|lab| {
        let (path, whole) = (lab.sandbox.directory.join("mine.yaml"), manifest(B1));
        for (text, code, part) in [
            (whole.clone(), 0, "10.244.2.11:8080"),
            (
                format!("{whole}    novelty: 1\n"),
                0,
                "mine.yaml:19: EndpointSlice mine: \"novelty\"",
            ),
            (whole.replace("11]", "11, 10.0.0.2]"), 5, "mine.yaml:18: EndpointSlice mine: only"),
            (whole.replace("- port: 8080", "- {name: web, port: 8080}"), 5, "matches no port"),
            (
                format!("{whole}    conditions: {{ready: false}}\n"),
                5,
                "none of its endpoints is ready",
            ),
            (
                format!("{whole}    ready: false\n"),
                1,
                "mine.yaml:19: EndpointSlice mine: \"ready\"",
            ),
        ] {
            fs::write(&path, text)?;
            has(&socklb(lab, &format!("services --from-file {}", path.display()), code)?, part)?;
        }
        Ok(())
    })
}

/// With a cap on its memory and its time, so that what is not linear is killed.
#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn the_largest_files_are_read_in_linear_time_and_memory() -> Result<()> {
    in_lab(|lab| {
        let path = lab.sandbox.directory.join("large.json");
        let fill = |item: &str| item.repeat((30 << 20) / item.len());
        let unknown = String::from_iter((0..25_000).map(|n| format!("field{n}: 1\n")));
        let config = "kind: KubeProxyConfiguration\napiVersion: kubeproxy.config.k8s.io/v1alpha1\nmode: none";
        let (list, service) =
            (r#"{"kind": "List", "items": ["#, r#"{"kind": "Service", "spec": ["#);
        for (text, command, code, part) in [
            (
                format!(r#"{{"kind": "Pod", "spec": [{}0]}}"#, fill(r#"{"a":0},"#)),
                "services --from-file",
                0,
                "SERVICE",
            ),
            (
                format!(r#"{list}{}{{}}]}}"#, fill(r#"{"kind":"Pod","spec":{"a":0}},"#)),
                "services --from-file",
                0,
                "SERVICE",
            ),
            (
                format!("{service}{}0]}}", fill(r#"{"a":0},"#)),
                "services --from-file",
                1,
                "more than 500000 values",
            ),
            (format!("{unknown}{config}"), "run --config", 1, "large.json:25003: mode"),
        ] {
            fs::write(&path, text)?;
            let binary = lab::built(lab::SOCKLB_VARIABLE)?;
            let mut capped = lab[NodeA].command("prlimit");
            capped
                .args(["--data=200000000", "--cpu=20"])
                .arg(binary)
                .args(command.split(' '))
                .arg(&path);
            has(&finish(capped, code)?, part)?;
        }
        Ok(())
    })
}
