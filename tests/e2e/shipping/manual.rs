//! The commands of docs/install.md, and the cleanup Job's failures, with real controllers. The
//! pods are only objects, since no kubelet runs.

use std::fs;

use anyhow::{Context as _, Result, ensure};
use lab::{
    Api, CHECKOUT, Lab,
    Place::{self, *},
    patiently, throughout,
};
use serde_json::{Value, json};

use crate::fixture::*;

const PODS: &str = "/api/v1/namespaces/kube-system/pods";

/// Runs the manual's block of commands that holds `part`, for node-a.
pub fn follow(lab: &Lab, part: &str) -> Result<String> {
    let manual = fs::read_to_string(format!("{CHECKOUT}/docs/install.md"))?;
    let block = |part: &str| {
        let mut blocks = manual.split("```sh").skip(1).filter_map(|it| it.split("```").next());
        blocks.find(|it| it.contains(part)).with_context(|| format!("the manual has no {part}"))
    };
    lab.administer(&format!(
        "ln -sfn $PWD/deploy ~/deploy; cd\n{}\nNODE=node-a REGISTRY=localhost TAG=bad API_SERVER=https://{}\n{}",
        block("render()")?,
        Api::address(),
        block(part)?
    ))
}

pub fn pods(lab: &Lab) -> Result<Vec<Value>> {
    Ok(lab.api.get(PODS)?["items"].as_array().cloned().unwrap_or_default())
}

/// Lets deleted pods go, and gives each new one a status.
pub fn play_kubelet(lab: &Lab, status: impl Fn(&Value) -> Option<Value>) -> Result<()> {
    for pod in pods(lab)? {
        let path = format!("{PODS}/{}", pod["metadata"]["name"].as_str().unwrap_or_default());
        // It may have gone meanwhile.
        if !pod["metadata"]["deletionTimestamp"].is_null() {
            let _ = lab.api.delete(&format!("{path}?gracePeriodSeconds=0"));
        } else if pod["status"]["phase"] == "Pending" && pod["spec"]["nodeName"].is_string() {
            let _ = status(&pod)
                .map(|it| lab.api.patch(&format!("{path}/status"), &json!({"status": it})));
        }
    }
    std::thread::sleep(seconds(1) / 5);
    Ok(())
}

#[test]
fn its_commands_move_nodes_over_halt_at_a_bad_build_and_go_back() -> Result<()> {
    in_own_lab(|lab| {
        let _control = (lab.start_controllers()?, lab.start_scheduler()?);
        super::drop_in::add_kube_proxy_by_kubeadm(lab)?;
        lab.administer(
            "kubectl label nodes --all kubernetes.io/os=linux kubernetes.io/arch=amd64
             kubectl label node node-b kubernetes.io/arch=arm64 --overwrite",
        )?;
        let image = |pod: &Value| {
            pod["spec"]["containers"][0]["image"].as_str().unwrap_or_default().to_owned()
        };
        let status = |pod: &Value| {
            let ready = if image(pod).ends_with(":bad") { "False" } else { "True" };
            Some(
                json!({"phase": "Running", "conditions": [{"type": "Ready", "status": ready, "lastTransitionTime": "2020-01-01T00:00:00Z"}]}),
            )
        };
        let count = |part: &str| {
            anyhow::Ok(pods(lab)?.iter().filter(|it| image(it).contains(part)).count())
        };
        let await_proxies = |expected: [&str; 2]| {
            patiently("the pods", || {
                let mut pods = pods(lab)?;
                pods.sort_by_key(|it| it["spec"]["nodeName"].to_string());
                let names = Vec::from_iter(
                    pods.iter().map(|it| it["spec"]["containers"][0]["name"].clone()),
                );
                ensure!(
                    names == expected && pods.iter().all(|it| it["status"]["phase"] == "Running"),
                    "{names:?}"
                );
                Ok(())
            })
        };
        let story = || {
            follow(lab, ">kube-proxy-backup.yaml")?;
            await_proxies(["kube-proxy", "kube-proxy"])?;
            follow(lab, "socklb/proxy=none\n")?;
            await_proxies(["socklb", "kube-proxy"])?;
            has(&follow(lab, "--reset-values")?, "kube-proxy still serves node-b")?;
            lab.administer("kubectl label node node-b socklb/proxy=socklb")?;
            await_proxies(["socklb", "socklb"])?;
            let serving = json!({"type": "ServiceProxyUnavailable", "status": "False"});
            for node in Place::NODES {
                let path = format!("{}/status", lab::objects::node_path(node));
                lab.api.patch(&path, &json!({"status": {"conditions": [serving]}}))?;
            }
            has(&follow(lab, "--reset-values")?, r#""kube-proxy" deleted"#)?;
            let config = lab.api.get("/api/v1/namespaces/kube-system/configmaps/socklb")?["data"]
                .to_string();
            ensure!(
                config.contains("clusterCIDR: 10.244.0.0/16") && !config.contains("kubeconfig"),
                "{config}"
            );

            follow(lab, "image.tag")?;
            let is_halted = || {
                let counts = (count(":bad")?, count("socklb:0")?);
                ensure!(counts == (1, 1), "{counts:?}");
                Ok(())
            };
            patiently("the first node", is_halted)?;
            throughout("the halt", seconds(3), is_halted)?;
            follow(lab, "helm rollback")?;
            patiently("the rollback", || {
                ensure!(count("socklb:0")? == 2);
                Ok(())
            })?;

            follow(lab, "create -f kube-proxy-backup.yaml")?;
            follow(lab, "socklb/proxy-")?;
            await_proxies(["kube-proxy", "socklb"])
        };
        under_traffic("the manual", || play_kubelet(lab, status), story)
    })
}

#[test]
fn uninstall_names_each_node_that_it_could_not_clean() -> Result<()> {
    in_own_lab(|lab| {
        lab.administer(
            "kubectl -n kube-system create serviceaccount default; kubectl apply -f deploy/cleanup.yaml
             kubectl config set-context --current --namespace kube-system",
        )?;
        let platform = json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"});
        let taints = |keys: &[&str]| json!({"taints": Vec::from_iter(keys.iter().map(|key| json!({"key": key, "effect": "NoSchedule"})))});
        let (ours, down) = ("socklb/unavailable", "node.kubernetes.io/unreachable");
        for (name, keys) in
            [("good", &[ours][..]), ("busy", &[]), ("down", &[ours, down]), ("virtual", &[])]
        {
            lab.api.create(
                "/api/v1/nodes",
                &json!({"metadata": {"name": name, "labels": platform}, "spec": taints(keys)}),
            )?;
        }
        let status = |pod: &Value| match pod["spec"]["nodeName"].as_str()? {
            "good" => Some(json!({"phase": "Succeeded"})),
            "busy" => Some(
                json!({"phase": "Failed", "containerStatuses": [{"name": "cleanup", "state": {"terminated": {"exitCode": 3, "message": "an agent\nruns"}}}]}),
            ),
            _ => None,
        };
        let output = under_traffic(
            "the uninstall",
            || play_kubelet(lab, status),
            || {
                Ok(lab
                    .socklb(NodeA)?
                    .args(["uninstall", "--timeout=3s", "--kubeconfig"])
                    .arg(lab.kubeconfig("admin"))
                    .output()?)
            },
        )?;
        assert_eq!(output.status.code(), Some(1));
        assert_has(
            &String::from_utf8([output.stdout, output.stderr].concat())?,
            &[
                "good: cleaned",
                r"busy: FAILED: its pod failed: an agent\nruns",
                "down: FAILED: its pod did not run: the node is unreachable",
                "virtual: skipped",
                "hooks may be left on down, busy",
            ],
        );
        let is_tainted = |name| {
            anyhow::Ok(
                lab.api.get(&format!("/api/v1/nodes/{name}"))?["spec"].to_string().contains(ours),
            )
        };
        assert_eq!((is_tainted("good")?, is_tainted("down")?), (false, true));
        patiently("its pods to go", || {
            play_kubelet(lab, status)?;
            ensure!(pods(lab)?.is_empty());
            Ok(())
        })
    })
}
