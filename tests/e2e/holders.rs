//! Which process is named for a socket that several share, once process ids have wrapped.

use std::{os::fd::OwnedFd, process::Command};

use anyhow::Result;
use lab::{Family::V4, Lab, Place::*, traffic};
use socket2::{Socket, Type};

use crate::{fixture::*, node::take_port};

/// Runs `socklb` in a new PID namespace, and returns all that it prints. In there 700 is the oldest
/// process and has `other`. Then come 500, 100 and 900, which have `shared`.
fn among_holders(lab: &Lab, socklb: &Command, shared: &Socket, other: &Socket) -> Result<String> {
    // The kernel gives start times in hundredths of a second.
    let script = r#"exec 3<&0 4>&1 </dev/null >&2
        start() { echo $(($1 - 1)) >/proc/sys/kernel/ns_last_pid; sleep 60 & sleep 0.05; }
        start 700 3<&-
        exec 4>&-
        start 500; start 100; start 900
        exec timeout 20 "$0" "$@" 3<&-"#;
    let mut command = lab[NodeA].command("unshare");
    command.args(["--pid", "--kill-child", "--mount-proc", "sh", "-ec", script]);
    command.arg(socklb.get_program()).args(socklb.get_args());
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
        flows.args(["flows", ":40001", "--json"]);
        let rows = among_holders(lab, &flows, &open("0.0.0.0:40001")?, &open("0.0.0.0:40002")?)?;
        has(&rows, r#""pid":500,"#)
    })
}
