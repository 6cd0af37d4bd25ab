//! Which process stands for a socket or a network that several share, once process ids have wrapped.

use std::{fs::File, os::fd::OwnedFd, process::Command};

use anyhow::Result;
use lab::{Family::V4, Host, Lab, Place::*, patiently, traffic};
use serde_json::json;
use socket2::{Socket, Type};

use crate::{fixture::*, node::take_port};

/// `socklb` on node-a in a new PID namespace, after `script`. That has `start ID COMMAND`.
fn with_chosen_ids(lab: &Lab, script: &str, socklb: &Command) -> Command {
    // The kernel gives start times in hundredths of a second.
    let script = format!(
        r#"start() {{ echo $(($1 - 1)) >/proc/sys/kernel/ns_last_pid; shift; "$@" & sleep 0.05; }}
        {script}
        exec timeout 60 "$0" "$@" 3<&-"#
    );
    let mut command = lab[NodeA].command("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc", "sh", "-ec", &script]);
    command.arg(socklb.get_program()).args(socklb.get_args());
    command
}

/// All that `socklb` prints where the oldest process, 700, has `other`, and then 500, 100 and 900 have `shared`.
fn among_holders(lab: &Lab, socklb: &Command, shared: &Socket, other: &Socket) -> Result<String> {
    let script = "exec 3<&0 4>&1 </dev/null >&2
        start 700 sleep 60 3<&-
        exec 4>&-
        for id in 500 100 900; do start $id sleep 60; done";
    let mut command = with_chosen_ids(lab, script, socklb);
    command.stdin(OwnedFd::from(shared.try_clone()?)).stdout(OwnedFd::from(other.try_clone()?));
    Ok(String::from_utf8(command.output()?.stderr)?)
}

#[test]
fn a_taken_port_is_blamed_on_the_oldest_process_that_has_it_on_that_address() -> Result<()> {
    in_lab(|lab| {
        let taken = take_port(lab, "127.0.0.1:10249")?;
        let elsewhere = take_port(lab, "127.0.0.2:10249")?;
        let log = among_holders(lab, &lab.agent_command(NodeA, &[])?, &taken.0, &elsewhere.0)?;
        has(&log, "held by sleep (pid 500)")
    })
}

#[test]
fn flows_names_the_oldest_process_that_has_a_socket() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        let open = |from: &str| {
            let (from, to) = (from.parse()?, web.frontend(V4));
            anyhow::Ok(traffic::connect_from(&lab[NodeA], from, to, Type::STREAM)?)
        };
        let mut flows = lab.socklb(NodeA)?;
        flows.args(["flows", ":20001", "--json"]);
        let rows = among_holders(lab, &flows, &open("0.0.0.0:20001")?, &open("0.0.0.0:20002")?)?;
        has(&rows, r#""pid":500,"#)
    })
}

#[test]
fn a_pod_is_not_taken_for_a_debugging_pod_that_has_entered_its_network() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let pod = lab.pod("annotated", 50, json!({"socklb/path": "packet"}))?;
        let visitor = lab.unplugged_pod("debugger", 51, json!({}))?;
        let network = lab.sandbox.directory.join("network");
        File::create(&network)?;
        let network = network.display();
        lab[NodeA].sh(&format!("mount --bind /proc/{}/ns/net {network}", pod.pid()))?;
        let enter = |id: u32, host: &Host| {
            let cgroup = lab[NodeA].sh(&format!("sed -n s/^0:://p /proc/{}/cgroup", host.pid()))?;
            anyhow::Ok(format!(
                "start {id} nsenter --net={network} sleep 60
                echo {id} >/sys/fs/cgroup{}/cgroup.procs
                until [ $(cat /proc/{id}/comm) = sleep ]; do sleep 0.01; done",
                cgroup.trim()
            ))
        };
        let script = [enter(500, &pod)?, enter(100, &visitor)?].join("\n");
        let agent = with_chosen_ids(lab, &script, &lab.agent_command(NodeA, &[])?);
        let mut agent = lab.spawn_agent_as(NodeA, agent)?;
        agent.await_ready()?;
        patiently("its annotation", || has(&pod.path_to(web.frontend(V4))?, "packet"))
    })
}
