//! Tests that change the whole machine, and so run only in a guest.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context as _, Result, ensure};
use lab::{Family::V4, Lab, Place::*, objects, throughout};
use nix::{
    sys::time::TimeSpec,
    time::{ClockId, clock_gettime, clock_settime},
};
use serde_json::json;
use socket2::{Domain, Type};

use crate::{fixture::*, node::await_node, outsized};

#[test]
#[ignore = "sets the clock, so only `cargo xtask vm` runs it"]
fn a_step_of_the_wall_clock_raises_no_alarm() -> Result<()> {
    ensure!(lab::guest::certificate().is_some(), "this is not a guest");
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &["--health-timeout=20s"])?;
        await_node(lab, None, false)?;
        // Under emulation, the start itself can take longer than that.
        let alarms = || events(lab, "ServiceProxyUnavailable").map(|all| all.len());
        throughout("health", seconds(2), || agent.expect_health(GREEN))?;
        let at_start = alarms()?;
        for (step, backend) in [(86_400, B2), (-86_400, A2)] {
            clock_settime(
                ClockId::CLOCK_REALTIME,
                clock_gettime(ClockId::CLOCK_REALTIME)? + TimeSpec::new(step, 0),
            )?;
            web.set_backends(&[backend])?;
            throughout("health", seconds(6), || agent.expect_health(GREEN))?;
            reaches(lab, &web, &[backend])?;
            await_node(lab, None, false)?;
        }
        ensure!(alarms()? == at_start, "the steps raised an alarm");
        Ok(())
    })
}

/// As where cgroup v2 is mounted only for the hooks. Here the other cgroups' processes are hidden.
#[test]
#[ignore = "needs the machine's own PID namespace, so only `cargo xtask vm` runs it"]
fn processes_that_share_one_cgroup_are_not_taken_for_a_container() -> Result<()> {
    in_lab(|lab| {
        let (socklb, holder) = (lab::built(lab::SOCKLB_VARIABLE)?, lab[NodeA].pid());
        let script = format!(
            "mkdir -p /real; mount -t proc proc /real; mount -t tmpfs none /proc; cd /proc
             ln -s /real/{holder} /real/$$ /real/mounts /real/net /real/sys .; ln -s $$ self
             exec {} doctor",
            socklb.display()
        );
        let doctor = lab[NodeA].command("unshare").args(["-m", "sh", "-ec", &script]).output()?;
        has(&String::from_utf8(doctor.stdout)?, "a connected UDP socket is moved")
    })
}

/// Limits node-a's processes to 96 MiB, and returns their cgroup.
fn limit_memory(lab: &Lab) -> Result<PathBuf> {
    ensure!(lab::guest::certificate().is_some(), "this is not a guest");
    let holder = std::fs::read_to_string(format!("/proc/{}/cgroup", lab[NodeA].pid()))?;
    let root = lab.sandbox.cgroup.parent().context("no parent")?;
    let own = root.join(holder.trim().trim_start_matches("0::/"));
    let above = Vec::from_iter(own.ancestors().skip(1).take_while(|it| it.starts_with(root)));
    above
        .iter()
        .rev()
        .try_for_each(|it| std::fs::write(it.join("cgroup.subtree_control"), "+memory"))?;
    std::fs::write(own.join("memory.max"), "96M")?;
    Ok(own)
}

#[test]
#[ignore = "turns on the memory controller for the whole machine, so only `cargo xtask vm` runs it"]
fn growth_past_the_containers_memory_limit_is_refused_and_the_agent_lives() -> Result<()> {
    in_lab(|lab| {
        let own = limit_memory(lab)?;
        let web = service(lab, "web", &[B1])?;
        let mut agent = lab.start_agent(NodeA, &[])?;
        // These million backends would take twice the limit.
        lab.api.create(
            objects::SERVICES,
            &objects::service("huge", json!({"ports": outsized::ports(1000)})),
        )?;
        outsized::slices(1000, 1000).iter().try_for_each(|slice| lab.api.put_slice(slice))?;
        await_event(lab, "TooLarge", "memory limit")?;
        web.set_backends(&[B2])?;
        await_backends(lab, &web, &[B2])?;
        agent.ensure_running()?;
        has(&std::fs::read_to_string(own.join("memory.events"))?, "oom_kill 0")?;
        has(&agent.log(), "memory limit lowers the tables' limits")
    })
}

#[test]
#[ignore = "turns on the memory controller for the whole machine, so only `cargo xtask vm` runs it"]
fn older_connections_ports_are_not_reserved_past_the_containers_memory_limit() -> Result<()> {
    in_lab(|lab| {
        limit_memory(lab)?;
        let web = service(lab, "web", &[B1])?;
        lab[NodeA].nft("table inet cni {\nchain out {\ntype filter hook output priority 0\nct state new accept\n}\n}")?;
        lab[NodeA].sysctl(&[("netfilter/nf_conntrack_udp_timeout", "600")])?;
        let to = |port| SocketAddr::new(Outside.address(V4), port);
        let socket = lab[NodeA].socket(Domain::IPV4, Type::DGRAM)?;
        socket.bind(&SocketAddr::new(NodeA.address(V4), 5000).into())?;
        (10_000..20_000).try_for_each(|port| socket.send_to(b"?", &to(port).into()).map(drop))?;

        let agent = lab.start_agent(NodeA, &["--max-flows=100000"])?;
        reaches(lab, &web, &[B1])?;
        has(&agent.log(), "cannot reserve the ports of 10000 connections: that needs")
    })
}
