//! The shipped image, manifests and chart, from install to uninstall, under a real kubelet,
//! containerd and bridge CNI plugin. The node has never had a kube-proxy.

pub mod guest;

use std::{
    fs,
    io::{Read as _, Write as _},
    net::TcpStream,
    time::Instant,
};

use anyhow::{Result, ensure};
use lab::{
    Api,
    Family::V4,
    Lab,
    Place::{self, *},
    eventually,
    objects::{self, Service, node_path},
    traffic::{self, greeting},
};
use serde_json::{Value, json};

use self::guest::{ANSWER, Guest, LONG, Pod, RELAY_PORT};
use crate::{fixture::*, shipping::manual::follow};

const KUBECTL: &str = "kubectl -n kube-system";

#[test]
#[ignore = "needs a guest, so only `cargo xtask kubelet` runs it"]
fn the_shipped_image_installs_upgrades_and_uninstalls() -> Result<()> {
    let lab = &Lab::start()?;
    let _control = (lab.start_controllers()?, lab.start_scheduler()?);
    let began = Instant::now();
    lab.api.delete("/api/v1/nodes")?;
    let guest = &Guest::boot(lab, include_str!("node.sh"), &[("broken", &broken_build()?)])?;
    let done = |step: &str| println!("  ok      {step}, at {} s", began.elapsed().as_secs());
    done(&format!("Linux {} boots", guest.sh("uname -r")?));
    let story = || {
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        install(lab, guest)?;
        done("the DaemonSet is Ready");
        let pod = guest.start_pod()?;
        serves(lab, guest, &pod, &web)?;
        done("a pod and an outside client are served");
        follows_its_annotation(lab, &pod, &web)?;
        done("the pod changes paths by its annotation");
        survives(lab, guest, &pod, &web, &done)?;
        lab.administer(&format!(
            "{KUBECTL} delete daemonset socklb --cascade=foreground
             kubectl taint node node-a socklb/unavailable:NoSchedule
             {} | sed 's/<NODE>/node-a/' | kubectl apply -f -
             {KUBECTL} wait --for=condition=complete job/socklb-cleanup --timeout=4m
             kubectl delete --ignore-not-found -f deploy/cleanup.yaml -f deploy/socklb.yaml",
            manifest("cleanup")
        ))?;
        is_gone(lab, guest)?;
        done("the cleanup Job leaves nothing");

        lab.administer(&format!(
            "helm install socklb deploy/helm/socklb -n kube-system --set 'apiServers={{{}}}' --set cleanup.drain=1s,nodeSelector.socklb/proxy=socklb",
            Api::address()
        ))?;
        let preflight = follow(lab, "render doctor")?;
        ensure!(
            preflight.contains("socklb can run here") && !preflight.contains("cannot read"),
            "{preflight}"
        );
        done("the manual's preflight passes");
        follow(lab, "socklb/proxy=none\n")?;
        follow(lab, "ServiceProxyUnavailable=false")?;
        ensure!(greeting(&pod.dial("tcp", web.frontend(V4))?)?.place == B2);
        lab.administer("helm uninstall socklb -n kube-system")?;
        is_gone(lab, guest)?;
        done("`helm uninstall` leaves nothing");
        anyhow::Ok(())
    };
    story().inspect_err(|_| eprintln!("{}", guest.logs()))
}

/// With a host name, after a server that is down.
fn manifest(name: &str) -> String {
    let servers = format!("{}:1,kubernetes.default:{}", Api::address().ip(), Api::address().port());
    format!("sed 's/<API-SERVER>/{servers}/' deploy/{name}.yaml")
}

fn is_ready(pod: &Value) -> bool {
    pod["status"]["containerStatuses"][0]["ready"] == true
        && pod["metadata"]["deletionTimestamp"].is_null()
}

/// Its programs call a helper that no kernel has.
fn broken_build() -> Result<Vec<u8>> {
    let call = |helper: u64| (0x85 | helper << 32).to_le_bytes();
    let mut binary = fs::read(lab::built(lab::SOCKLB_VARIABLE)?)?;
    let (words, _) = binary.as_chunks_mut();
    let broken = words.iter_mut().filter(|it| **it == call(152)).map(|it| *it = call(9999)).count();
    ensure!(broken > 0, "the programs were not found");
    Ok(binary)
}

fn install(lab: &Lab, guest: &Guest) -> Result<()> {
    lab.administer(&format!("{} | kubectl apply -f -", manifest("socklb")))?;
    guest.await_agent("the agent", is_ready)?;
    crate::node::await_node(lab, None, false)?;
    let status = lab.administer(&format!("{KUBECTL} exec daemonset/socklb -- socklb status"))?;
    has(&status, "HEALTHY")?;
    has(&status, "reconnect")?;
    has(&status, "only what is added while it runs")?;
    let limits = guest.sh(
        "cd /proc/sys/net/netfilter; cat nf_conntrack_max nf_conntrack_tcp_timeout_close_wait",
    )?;
    ensure!(limits == "131072\n3600", "{limits}");
    let namespaces =
        guest.sh("readlink /proc/1/ns/cgroup; readlink /proc/$(pidof socklb)/ns/cgroup")?;
    ensure!(
        namespaces.split_once('\n').is_some_and(|(one, other)| one != other),
        "its cgroup namespace is not private"
    );
    Ok(())
}

fn serves(lab: &Lab, guest: &Guest, pod: &Pod, web: &Service) -> Result<()> {
    let answer = greeting(&pod.dial("tcp", web.frontend(V4))?)?;
    ensure!(answer.place == B1 && answer.client.ip() == pod.address.ip(), "{answer:?}");
    let (mut api, mut reply) = (pod.dial("tcp", "10.96.0.1:443".parse()?)?, [0; 12]);
    api.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
    api.read_exact(&mut reply)?;
    // That is its answer to plain HTTP.
    ensure!(&reply == b"HTTP/1.0 400");
    ensure!(traffic::ask_tcp(&lab[Outside], web.node_port(NodeA, V4), ANSWER)?.place == B1);

    let local = lab.api.service("local", json!({"type": "NodePort"}), &[] as &[Place])?;
    let endpoint = json!({"addresses": [pod.address.ip()], "nodeName": NodeA.name()});
    lab.api.put_slice(&objects::slice(
        "local",
        "local",
        V4,
        objects::tcp_and_udp(RELAY_PORT),
        vec![endpoint],
    ))?;
    eventually("a NodePort to the pod", LONG, || {
        anyhow::Ok(greeting(&pod.dial_by(local.node_port(NodeA, V4), "tcp", web.frontend(V4))?)?)
    })?;
    if guest.sh("test -x /sbin/apparmor_parser").is_ok() {
        let profile = guest.sh("cat /proc/$(pidof lab-helper)/attr/current")?;
        has(&profile, "(enforce)")?;
        println!("  the pod is confined by {profile}");
    }
    Ok(())
}

/// The agent has only the shipped privileges here, and a cgroup namespace of its own.
fn follows_its_annotation(lab: &Lab, pod: &Pod, web: &Service) -> Result<()> {
    for (annotation, by_packets) in [("socklb/path=packet", true), ("socklb/path-", false)] {
        lab.administer(&format!("kubectl -n lab annotate pod client {annotation}"))?;
        eventually(annotation, LONG, || {
            // Only the packet path gives a connection a port below the ephemeral range.
            let port = greeting(&pod.dial("tcp", web.frontend(V4))?)?.client.port();
            ensure!((port < 32_768) == by_packets, "it came from port {port}");
            Ok(())
        })?;
    }
    Ok(())
}

fn survives(
    lab: &Lab,
    guest: &Guest,
    pod: &Pod,
    web: &Service,
    done: &impl Fn(&str),
) -> Result<()> {
    let (frontend, node_port) = (web.frontend(V4), web.node_port(NodeA, V4));
    let connect = || -> Result<[TcpStream; 2]> {
        let both =
            [pod.dial("tcp", frontend)?, traffic::connect_tcp(&lab[Outside], node_port, ANSWER)?];
        both.iter().try_for_each(|it| greeting(it).map(drop))?;
        Ok(both)
    };
    let (open, udp) = (connect()?, pod.dial("udp", frontend)?);
    let round = || {
        // It leaves the guest's CPU to the kubelet.
        std::thread::sleep(seconds(1) / 5);
        connect()?;
        Ok(open.iter().try_for_each(traffic::echo)?)
    };
    let replace = |what: &str, script: &str, wanted: fn(&Value) -> bool| {
        let old = guest.await_agent("an agent", |it| !it.is_null())?;
        under_traffic(what, round, || {
            lab.administer(&format!("{KUBECTL} {script}"))?;
            guest.await_agent(what, |pod| {
                pod["metadata"]["uid"] != old["metadata"]["uid"] && wanted(pod)
            })
        })
    };
    let udp_backend = || (&udp).write_all(b"?").and_then(|()| greeting(&udp)).map(|it| it.place);
    ensure!(udp_backend()? == B1);

    replace("a deleted pod", "delete pod -l app.kubernetes.io/name=socklb --wait=false", is_ready)?;
    replace("a rolling update", "rollout restart daemonset socklb", is_ready)?;
    let broken = json!({"spec": {"template": {"spec": {
        "volumes": [{"name": "broken", "hostPath": {"path": "/broken"}}],
        "containers": [{"name": "socklb", "volumeMounts": [{"name": "broken", "mountPath": "/usr/bin/socklb"}]}],
    }}}});
    guest.sh("chmod +x /broken")?;
    replace("a broken build", &format!("patch daemonset socklb -p '{broken}'"), |pod| {
        pod["status"]["phase"] == "Running"
    })?;
    under_traffic("its failure", round, || {
        eventually("the refusal", LONG, || {
            guest.sh("sleep 1; grep -q 'the kernel refuses' /var/log/pods/*socklb*/socklb/*.log")
        })?;
        lab::throughout("the rollout's halt", seconds(4), || {
            let status =
                &lab.api.get("/apis/apps/v1/namespaces/kube-system/daemonsets/socklb")?["status"];
            ensure!(status["numberReady"] == 0, "{status}");
            Ok(())
        })
    })?;
    replace("a rollback", "rollout undo daemonset socklb", is_ready)?;
    done("a deleted pod, a rolling update, a broken build and its rollback drop no connection");

    under_traffic("a stopped agent", round, || {
        guest.sh("kill -STOP $(pidof socklb)")?;
        guest.await_agent("its restart", |pod| {
            pod["status"]["containerStatuses"][0]["restartCount"] == 1 && is_ready(pod)
        })
    })?;
    has(&lab.administer(&format!("{KUBECTL} get events"))?, "failed liveness probe")?;
    done("its probe restarts a stopped agent");

    web.set_backends(&[B2])?;
    eventually("the socket to follow", ANSWER, || {
        ensure!(udp_backend()? == B2);
        Ok(())
    })?;
    done("a connected UDP socket follows its Service");
    Ok(())
}

fn is_gone(lab: &Lab, guest: &Guest) -> Result<()> {
    eventually("the programs to be freed", ANSWER, || {
        let left = guest.sh("ls /sys/fs/bpf | grep socklb || true; bpftool prog show >/tmp/programs; grep -e socklb -e sched_cls /tmp/programs || true")?;
        ensure!(left.is_empty(), "{left}");
        Ok(())
    })?;
    let node = lab.api.get(&node_path(NodeA))?;
    let marks = format!("{}{}", node["spec"]["taints"], node["status"]["conditions"]);
    ensure!(!marks.contains("socklb") && !marks.contains("ServiceProxy"), "{marks}");
    Ok(())
}
