//! `cargo xtask demo`: real connections through the real programs, narrated.

use std::{
    collections::BTreeMap,
    env,
    net::SocketAddr,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use lab::{
    Family::{V4, V6},
    Lab,
    Place::{self, *},
    objects::Service,
    outage::Outage,
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::Value;

use crate::{
    build, lab_build, privilege,
    shell::Run as _,
    tools::{self, Need},
};

const CONNECTIONS: usize = 300;
const OUTAGE: Duration = Duration::from_secs(10);
const TABLES: &str = "/sys/fs/bpf/socklb/current";

pub fn start(shell: bool) -> Result<()> {
    privilege::explain()?;
    tools::ensure(&[Need::Build, Need::Lab])?;
    // Asked first, because a rebuild may replace this file.
    let this = env::current_exe()?;
    privilege::lab_command(&this, &lab_build::lab_with(build::socklb()?)?)?
        .args(["in-lab", "demo"])
        .args(shell.then_some("--shell"))
        .run()
}

pub fn narrate(shell: bool) -> Result<()> {
    println!(
        "\n1. Starting etcd, kube-apiserver, two nodes and four pods, with socklb and no kube-proxy."
    );
    let lab = Lab::start()?;
    let (mut agent, _other) = (lab.start_agent(NodeA, &[])?, lab.start_agent(NodeB, &[])?);

    println!("\n2. Creating the Service `web`, with the pods a2, b1 and b2 behind it.");
    let web = lab.api.service("web", Value::Null, &[A2, B1, B2])?;
    await_backends(&lab, &web, &[A2, B1, B2])?;
    show_spread(&lab, web.frontend(V4))?;
    let stream = traffic::connect_tcp(&lab[A1], web.frontend(V6), PATIENCE)?;
    println!(
        "   Over IPv6, {} answered, and getpeername() says {}.",
        traffic::greeting(&stream)?.place,
        stream.peer_addr()?
    );

    println!("\n3. Taking b1 out of the Service.");
    web.set_backends(&[A2, B2])?;
    await_backends(&lab, &web, &[A2, B2])?;
    show_spread(&lab, web.frontend(V4))?;

    println!("\n4. Cutting node-b off for {} s, while its endpoints stay Ready.", OUTAGE.as_secs());
    show_outage(&lab)?;
    await_backends(&lab, &web, &[A2, B2])?;

    println!("\n5. Killing the agent with SIGKILL. The kernel goes on balancing without it.");
    agent.kill();
    show_spread(&lab, web.frontend(V4))?;

    println!("\n6. Following the Service through the kernel's maps with bpftool.");
    show_maps(&lab, web.frontend(V4))?;

    let began = Instant::now();
    let _agent = lab.start_agent(NodeA, &[])?;
    println!("\n7. A new agent took over, and was ready in {} ms.", began.elapsed().as_millis());
    if shell {
        enter(&lab, &web)?;
    }
    println!("\nRemoving the lab.");
    Ok(())
}

fn await_backends(lab: &Lab, service: &Service, backends: &[Place]) -> Result<()> {
    [V4, V6].into_iter().try_for_each(|family| {
        patiently("the change", || {
            traffic::expect_backends(&lab[A1], service.frontend(family), backends)
        })
    })
}

fn show_spread(lab: &Lab, to: SocketAddr) -> Result<()> {
    let spread: BTreeMap<_, _> = traffic::spread(&lab[A1], to, CONNECTIONS)?;
    println!("   {CONNECTIONS} connections from pod a1 to {to}:");
    for (place, count) in spread {
        println!("     {place:<3} {:<12} {count:>4} {}", place.address(V4), "#".repeat(count / 5));
    }
    Ok(())
}

fn show_outage(lab: &Lab) -> Result<()> {
    let suffered = Outage::stage(lab)?.suffer(|| {
        thread::sleep(OUTAGE);
        let explained = lab.socklb(NodeA)?.args(["explain", "lab/inner"]).output()?.stdout;
        let verdict = String::from_utf8_lossy(&explained);
        println!(
            "   $ socklb explain lab/inner\n     {}",
            verdict.lines().next().unwrap_or_default()
        );
        Ok(())
    })?;
    println!("   It has one of three backends, so under kube-proxy a third would have failed:");
    for (client, attempts) in Outage::CLIENTS.into_iter().zip(suffered) {
        println!(
            "     {client:<23} {:>3} of {} failed",
            attempts.failed().len(),
            attempts.all().len()
        );
    }
    Ok(())
}

fn show_maps(lab: &Lab, frontend: SocketAddr) -> Result<()> {
    let dump = |table: &str| -> Result<Vec<Value>> {
        let command = format!("bpftool map dump pinned {TABLES}/{table}");
        println!("   $ {command}");
        Ok(serde_json::from_str(&lab[NodeA].sh(&command)?)?)
    };
    let show = |entry: &Value| {
        let mut entry = entry.clone();
        for part in ["key", "value"] {
            if let Some(fields) = entry[part].as_object_mut() {
                fields.retain(|name, _| !name.starts_with('_'));
            }
        }
        println!("     {entry}");
    };
    let number = |value: &Value| {
        value.as_u64().map(|number| number as usize).context("the dump has an unknown form")
    };

    let SocketAddr::V4(address) = frontend else { anyhow::bail!("not IPv4") };
    let octets = Value::from(address.ip().to_ipv6_mapped().octets().to_vec());
    let frontends = dump("frontends")?;
    let is_ours = |entry: &&Value| {
        entry["key"]["address"]["octets"] == octets && entry["key"]["protocol"] == 6
    };
    let entry = frontends.iter().find(is_ours).context("the Service is not in the map")?;
    show(entry);
    let set = &dump("sets")?[number(&entry["value"])?];
    show(set);
    let run = &set["value"]["eligible"];
    dump("backends")?
        .iter()
        .skip(number(&run["offset"])?)
        .take(number(&run["count"])?)
        .for_each(show);
    Ok(())
}

fn enter(lab: &Lab, web: &Service) -> Result<()> {
    let frontend = web.frontend(V4);
    println!(
        "\nThis is a shell on node-a. Leave it to remove the lab. Try:\n  \
         kubectl get services,endpointslices\n  \
         head -n1 </dev/tcp/{}/{}\n  \
         curl -s localhost:10256/healthz\n  \
         bpftool cgroup show /sys/fs/cgroup",
        frontend.ip(),
        frontend.port()
    );
    let socklb = lab::built(lab::SOCKLB_VARIABLE)?;
    let mut path = vec![socklb.parent().context("socklb has no directory")?.to_owned()];
    path.extend(env::split_paths(&env::var_os("PATH").unwrap_or_default()));
    let mut shell = lab[NodeA].command("bash");
    shell.arg("--norc").env("PATH", env::join_paths(path)?).env("PS1", "node-a# ");
    shell
        .env("KUBECONFIG", lab.kubeconfig("admin"))
        .env("KUBECACHEDIR", lab.sandbox.directory.join("kubectl"));
    // How the user's last command ended is no failure of the demo's.
    shell.status().map(drop).context("cannot start bash")
}
