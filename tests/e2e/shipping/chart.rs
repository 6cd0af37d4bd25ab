//! The chart, and the manifests that are made from it.
//! `UPDATE_EXPECT=1 cargo xtask test chart` rewrites those.

use std::{fs, process::Command};

use anyhow::{Result, ensure};
use expect_test::expect_file;
use lab::{CHECKOUT, Place::*, patiently};
use serde_json::{Value, json};

use crate::{fixture::*, node::await_node};

fn helm(arguments: &str) -> Result<String> {
    let output =
        Command::new("helm").args(arguments.split_whitespace()).current_dir(CHECKOUT).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?)
}

fn render(flags: &str) -> Result<String> {
    helm(&format!("template socklb deploy/helm/socklb --kube-version=1.34.0 {flags}"))
}

/// The objects of a render.
pub fn objects(flags: &str) -> Result<Vec<Value>> {
    Ok(serde_saphyr::from_str_multiple(&render(&format!("--set=apiServers={{a}} {flags}"))?)?)
}

pub fn of_kind<'a>(objects: &'a [Value], kind: &str) -> &'a Value {
    objects.iter().find(|it| it["kind"] == kind).unwrap_or(&Value::Null)
}

#[test]
fn the_plain_manifests_are_the_charts() -> Result<()> {
    for (file, flags, remark) in [
        ("socklb", "", ""),
        (
            "cleanup",
            "--show-only=templates/cleanup.yaml --set=cleanup.nodes={<NODE>}",
            "# Replace <NODE> with one node's name, or delete its line for all nodes.\n",
        ),
    ] {
        let rendered = render(&format!("--set=apiServers={{<API-SERVER>}} {flags}"))?;
        // Helm's releases differ in blank lines.
        let lines =
            rendered.lines().filter(|it| !it.trim().is_empty() && !it.starts_with("# Source"));
        let head = "# Made from deploy/helm/socklb. Replace <API-SERVER>, and the image's name if you have pushed it.\n";
        expect_file![format!("{CHECKOUT}/deploy/{file}.yaml")]
            .assert_eq(&format!("{head}{remark}{}\n", Vec::from_iter(lines).join("\n")));
    }
    assert_has(
        &helm("show chart deploy/helm/socklb")?,
        &[concat!("appVersion: ", env!("CARGO_PKG_VERSION"))],
    );
    helm("lint --strict deploy/helm/socklb --kube-version=1.34.0 --set=apiServers={a}").map(drop)
}

#[test]
fn missing_and_mistyped_values_are_refused() {
    let refusal = |flags| render(flags).unwrap_err().to_string();
    assert_has(&refusal("--no-hooks"), &["set apiServers to"]);
    assert_has(&refusal("--set=apiServers={a},nodeSelecter.a=b"), &["nodeSelecter"]);
    assert_has(
        &refusal("--set=apiServers={a},extraArgs={--pin-dir=/x}"),
        &["may not have --pin-dir"],
    );
    assert_has(&refusal("--set=apiServers={a} -n net"), &["set namespaceOverride=net"]);
    assert_has(
        &refusal("--set=apiServers={a},updateStrategy.rollingUpdate.maxSurge=1"),
        &["may not have a maxSurge"],
    );
}

#[test]
fn the_values_choose_the_nodes() -> Result<()> {
    let pod = |flags| {
        anyhow::Ok(of_kind(&objects(flags)?, "DaemonSet")["spec"]["template"]["spec"].clone())
    };
    let architecture =
        |flags| pod(flags).map(|it| it["nodeSelector"]["kubernetes.io/arch"].clone());
    assert_eq!(architecture("")?, Value::Null);
    assert_eq!(architecture("--set=architecture=")?, Value::Null);
    assert_eq!(architecture("--set=architecture=amd64")?, "amd64");
    assert_eq!(
        architecture(r"--set=architecture=amd64,nodeSelector.kubernetes\.io/arch=arm64")?,
        "arm64"
    );

    let cleanup = objects(
        r"--set=architecture=amd64,nodeSelector.kubernetes\.io/arch=arm64,cleanup.nodes={a}",
    )?;
    assert_has(&of_kind(&cleanup, "PodTemplate").to_string(), &["arm64"]);
    let rolling = objects("--set=updateStrategy.type=RollingUpdate")?;
    assert_has(&of_kind(&rolling, "DaemonSet")["spec"]["updateStrategy"].to_string(), &["10%"]);

    let terms =
        "affinity.nodeAffinity.requiredDuringSchedulingIgnoredDuringExecution.nodeSelectorTerms";
    let pool = |name| json!({"matchExpressions": [{"key": name, "operator": "Exists"}]});
    let flags =
        format!("--set-json={terms}={} --set-json=tolerations=[]", json!([pool("a"), pool("b")]));
    let narrowed = pod(&flags)?;
    let terms = terms.split('.').fold(&narrowed, |it, key| &it[key]);
    for (at, name) in ["\"a\"", "\"b\""].into_iter().enumerate() {
        assert_has(&terms[at].to_string(), &[name, "fargate", "virtual-kubelet"]);
    }
    assert_eq!(
        narrowed["tolerations"],
        json!([{"key": "socklb/unavailable", "operator": "Exists"}])
    );
    Ok(())
}

#[test]
fn an_agent_may_write_only_its_own_nodes_taint_and_condition() -> Result<()> {
    in_own_lab(|lab| {
        let token = lab.administer(
            "kubectl apply --warnings-as-errors -f deploy/socklb.yaml >&2
             kubectl taint node node-a socklb/unavailable:NoSchedule theirs=1:NoSchedule >&2
             kubectl -n kube-system create token socklb --bound-object-kind=Node --bound-object-name=node-a",
        )?;
        let kubeconfig = fs::read_to_string(lab.kubeconfig("socklb"))?;
        fs::write(
            lab.kubeconfig("socklb"),
            kubeconfig.replace("token: socklb", &format!("token: {token}")),
        )?;
        // kubectl reads before it patches.
        let reads = json!([{"apiGroups": [""], "resources": ["nodes/status"], "verbs": ["get"]}]);
        lab.api.grant("system:serviceaccount:kube-system:socklb", &reads)?;
        let refusal = |command: &str| {
            let tried = lab.administer(&format!(
                "kubectl --token={} {command} --dry-run=server",
                token.trim()
            ));
            tried.map_or_else(|error| error.to_string(), |done| format!("it was allowed: {done}"))
        };
        patiently("the policy", || {
            has(
                &refusal("taint node node-b socklb/unavailable:NoSchedule"),
                "only the Node that it runs on",
            )
        })?;
        let status = |patch: &str| format!("patch node node-a --subresource=status -p '{patch}'");
        for (command, cause) in [
            ("taint node node-a theirs-".into(), "only its own taint"),
            ("taint node node-a socklb/unavailable:NoExecute".into(), "only its own taint"),
            ("label node node-a role=trusted".into(), "in a Node's metadata"),
            (
                r#"patch node node-a -p '{"spec":{"unschedulable":true}}'"#.into(),
                "in a Node's spec",
            ),
            (status(r#"{"metadata":{"labels":null}}"#), "in a Node's metadata"),
            (status(r#"{"status":{"addresses":null}}"#), "in a Node's status"),
            (
                status(r#"{"status":{"conditions":[{"type":"Ready","status":"False"}]}}"#),
                "only its own condition",
            ),
            ("delete node node-a".into(), "cannot delete resource"),
            ("create secret generic mine".into(), "cannot create resource"),
        ] {
            assert_has(&refusal(&command), &[cause]);
        }

        let web = service(lab, "web", &[B1])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        reaches(lab, &web, &[B1])?;
        await_node(lab, None, false).map(drop)
    })
}
