//! The chart in the hands of tools other than `helm install`, and its cleanup beside agents.

use std::fs;

use anyhow::{Result, ensure};
use lab::{Lab, Place::*, Process, patiently};
use serde_json::json;

use super::manual::{play_kubelet, pods};
use crate::fixture::*;

const CHART: &str = "socklb deploy/helm/socklb --set 'apiServers={a}'";

/// The exit code and the output of what the cleanup Job runs.
fn uninstall(lab: &Lab, flag: &str) -> Result<(Option<i32>, String)> {
    let mut command = lab.socklb(NodeA)?;
    command.args(["uninstall", "--timeout=3s", flag, "--kubeconfig"]).arg(lab.kubeconfig("admin"));
    let output = command.output()?;
    Ok((output.status.code(), String::from_utf8(output.stdout)?))
}

#[test]
fn a_render_is_harmless_and_a_cleanup_spares_the_nodes_that_agents_are_meant_to_serve() -> Result<()>
{
    in_own_lab(|lab| {
        lab.administer(
            "kubectl -n kube-system create serviceaccount default
             kubectl label nodes --all kubernetes.io/os=linux
             kubectl config set-context --current --namespace kube-system",
        )?;
        let apply = |flags: &str| {
            lab.administer(&format!("helm template {CHART} {flags} | kubectl apply -f -"))
        };
        let kustomized = lab.administer(
            "mkdir ~/site; cp -r deploy/socklb.yaml ~/site; echo 'resources: [socklb.yaml]' >~/site/kustomization.yaml
             kubectl apply -k ~/site",
        )?;
        for applied in [kustomized, apply("")?, apply("")?] {
            ensure!(applied.contains("daemonset") && !applied.contains("cleanup"), "{applied}");
        }

        // As a tool does that was wrongly thought to honour hooks. No agent's pod exists.
        has(&apply("--set cleanup.withoutRelease=true")?, "job.batch/socklb-cleanup created")?;
        let (code, said) = uninstall(lab, "--pod-template=socklb-cleanup")?;
        assert_eq!(code, Some(0));
        assert_has(&said, &["node-a: kept", "node-b: kept"]);
        let (code, said) = uninstall(lab, "--node=node-a")?;
        assert_eq!(code, Some(1));
        has(&said, "node-a: FAILED: the DaemonSet kube-system/socklb is meant to serve it")?;
        ensure!(pods(lab)?.is_empty());

        // The Job knows nothing of this name.
        apply("--set fullnameOverride=proxy,nodeSelector.socklb/proxy=socklb")?;
        lab.administer(
            "kubectl delete daemonset socklb; kubectl label node node-b socklb/proxy=socklb",
        )?;
        let succeed = || play_kubelet(lab, |_| Some(json!({"phase": "Succeeded"})));
        let (_, said) =
            under_traffic("the cleanup", succeed, || uninstall(lab, "--node=node-a,node-b"))?;
        assert_has(&said, &["node-a: cleaned", "node-b: FAILED: the DaemonSet kube-system/proxy"]);
        Ok(())
    })
}

#[test]
fn a_release_keeps_its_hook_and_its_place_and_may_be_a_subchart() -> Result<()> {
    in_own_lab(|lab| {
        let agents = || {
            lab.administer("kubectl get daemonsets -A -o jsonpath='{range .items[*]}{.metadata.namespace}/{.metadata.name} {end}'")
        };
        let hooks = || lab.administer("helm get hooks socklb -n net");
        // The first release's chart, which ignores the namespace.
        lab.administer(&format!(
            "git archive {} deploy/helm | tar -x -C ~; (cd; helm install {CHART} -n net --create-namespace)
             helm upgrade {CHART} -n net --reuse-values",
            lab::build::RELEASES[0]
        ))?;
        has(&hooks()?, "--pod-template")?;
        lab.administer(&format!(
            "helm upgrade {CHART} -n net --reset-values --set cleanup.enabled=false"
        ))?;
        assert_eq!(agents()?.trim(), "kube-system/socklb");
        ensure!(!hooks()?.contains("kind: Job"));
        let going_back = format!(
            "helm template {CHART} -n kube-system -s templates/cleanup.yaml --set 'cleanup.enabled=false,cleanup.nodes={{node-a}}'"
        );
        has(&lab.administer(&going_back)?, "--node=node-a")?;
        lab.administer(&format!(
            "helm uninstall socklb -n net
             helm install {CHART} -n net --set namespaceOverride=net
             helm upgrade {CHART} -n net --reset-values --set cleanup.enabled=false"
        ))?;
        assert_eq!(agents()?.trim(), "net/socklb");
        lab.administer("helm uninstall socklb -n net")?;

        let home = &lab.sandbox.directory;
        let values = json!({"global": {"site": "a"}, "socklb": {
            "enabled": true,
            "apiServers": ["a"],
            "namespaceOverride": "net",
            "fullnameOverride": "proxy",
            "nameOverride": "balancer",
            "commonLabels": {"team": "network"},
            "image": {"digest": format!("sha256:{}", "0".repeat(64))},
            "priorityClassName": "system-cluster-critical",
            "seccompProfile": {"type": "Unconfined"},
            "updateStrategy": {"type": "OnDelete"},
            "extraEnv": [{"name": "SITE", "value": "a"}],
            "extraVolumes": [{"name": "more", "emptyDir": {}}],
            "extraVolumeMounts": [{"name": "more", "mountPath": "/more"}],
        }});
        let dependency = json!({"name": "socklb", "version": "*", "condition": "socklb.enabled"});
        let chart = json!({"apiVersion": "v2", "name": "site", "version": "1.0.0", "dependencies": [dependency]});
        fs::create_dir_all(home.join("site/charts"))?;
        fs::write(home.join("site/Chart.yaml"), chart.to_string())?;
        fs::write(home.join("site/values.yaml"), values.to_string())?;
        lab.administer("cp -r deploy/helm/socklb ~/site/charts; helm install site ~/site -n net")?;
        assert_eq!(agents()?.trim(), "net/proxy");
        let agents = lab.api.get("/apis/apps/v1/namespaces/net/daemonsets/proxy")?;
        let pod = &agents["spec"]["template"];
        assert_eq!(agents["spec"]["updateStrategy"]["type"], "OnDelete");
        assert_eq!(
            pod["metadata"]["labels"],
            json!({"app.kubernetes.io/name": "balancer", "team": "network"})
        );
        assert_eq!(pod["spec"]["priorityClassName"], "system-cluster-critical");
        let container = &pod["spec"]["containers"][0];
        assert_eq!(container["securityContext"]["seccompProfile"]["type"], "Unconfined");
        assert_has(&container.to_string(), &["@sha256:0000", "SITE", "/more"]);
        assert_has(
            &lab.administer(
                "helm get hooks site -n net; kubectl get validatingadmissionpolicy proxy -o yaml",
            )?,
            &["--pod-template=proxy-cleanup", "system:serviceaccount:net:proxy"],
        );
        Ok(())
    })
}

#[test]
fn an_agent_that_starts_during_a_cleanup_waits_for_it_and_then_serves() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        drop(lab.start_agent(NodeA, &[])?);
        let mut command = lab.socklb(NodeA)?;
        command.args(["cleanup", "--drain=3s"]);
        let mut cleanup = Process::spawn(command, lab.sandbox.log("cleanup"))?;
        patiently("the drain", || is_unserved(lab, &web))?;
        let agent = lab.start_agent(NodeA, &[])?;
        assert_eq!(cleanup.exit_code(seconds(5))?, 0);
        has(&agent.log(), "`socklb cleanup` is removing this node's datapath")?;
        reaches(lab, &web, &[B1])
    })
}
