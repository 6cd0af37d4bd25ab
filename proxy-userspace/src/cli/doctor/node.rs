//! What `doctor` tries on the node: the kernel, and the agent's ports.

use aya::util::KernelVersion;
use procfs::process::Process;

use super::findings::{Findings, Level};
use crate::{
    cli::{flags::Places, output::some_of},
    control::AgentReport,
    datapath::trial::{self, Trial},
    host::{cgroup::CgroupRoot, listener, nfs},
    udp_rebind::Means,
};

const SYS_ADMIN: u32 = 21;
const CAPABILITIES: [(u32, &str); 3] = [(12, "NET_ADMIN"), (38, "PERFMON"), (39, "BPF")];

pub fn kernel(found: &mut Findings, places: &Places) {
    let held = Process::myself().and_then(|it| it.status()).map_or(0, |it| it.capeff);
    // CAP_SYS_ADMIN stands in for the two that were split from it.
    let lacks = |&(bit, name): &(u32, &'static str)| {
        (held >> bit & 1 == 0 && (name == "NET_ADMIN" || held >> SYS_ADMIN & 1 == 0))
            .then_some(name)
    };
    match &Vec::from_iter(CAPABILITIES.iter().filter_map(lacks))[..] {
        [] => found.ok("privileges", "it may load and attach BPF programs"),
        missing => found.note(
            "privileges",
            Level::Fail,
            &format!("it lacks {}; run as root, with those capabilities", missing.join(", ")),
        ),
    }
    let trial = found.require("kernel", Trial::load(), |_| {
        "it makes every map and accepts every program".into()
    });
    let cgroup = found.require("cgroup", CgroupRoot::open(places.cgroup_root.as_deref()), |root| {
        format!("{} is a cgroup v2 root", root.path().display())
    });
    if let Some(mut trial) = trial {
        found.require("pins", trial.pin_in(&places.pins.pin_dir), |()| {
            format!("objects can be pinned in {}", places.pins.pin_dir.display())
        });
        if let Some(cgroup) = &cgroup {
            found.require("socket hooks", trial.attach_to(cgroup), |()| {
                "each can be attached".into()
            });
        }
        if let Some(tried) = trial.attach_to_interface().transpose() {
            found.require("packet hooks", tried, |kind| format!("they can be attached, as {kind}"));
        } else {
            found.skip("packet hooks", "a scratch network namespace needs CAP_SYS_ADMIN");
        }
    }
    let means = Means::probe();
    let described = means.to_string();
    found.warn("UDP sockets", (!means.can_reconnect()).then(|| described.clone()), &described);
    let hangs = match KernelVersion::current() {
        Ok(version) => nfs::hangs_on(version).then(|| format!("Linux {version} lacks")),
        Err(_) => Some("this kernel's version cannot be read, so it may lack".into()),
    };
    let hangs = hangs.map(|lacks| format!("{lacks} commit 0bdf399342c5, unless its vendor has added it, so an NFS mount of a Service's address would hang once that server's pod is replaced; upgrade the kernel, or mount by a headless Service"));
    found.warn("NFS", hangs, "by its version, this kernel lets a mount follow its server's pod");
    if let Some(cgroup) = &cgroup {
        let others = trial::other_balancers(cgroup).map(|others| {
            (!others.is_empty()).then(|| format!("other programs are on the connect hook, and may take Services first: {}; switch off Cilium's socket LB or Calico's connect-time load balancing, and remove what it left", some_of(&others, 4)))
        });
        found.warn(
            "other balancers",
            others.unwrap_or_else(|error| Some(format!("{error:#}"))),
            "no other program is on the connect hook",
        );
    }
}

pub fn ports(found: &mut Findings, places: &Places, agent: Option<&AgentReport>) {
    let agents =
        Vec::from_iter(agent.iter().flat_map(|it| [it.health_address, it.metrics_address]));
    for (check, address, flag) in [
        ("health port", places.addresses().health, "--healthz-bind-address"),
        ("metrics port", places.addresses().metrics, "--metrics-bind-address"),
    ] {
        match listener::listen(address, flag).map(drop) {
            Ok(()) => found.ok(check, format!("{address} is free")),
            Err(_) if agents.iter().any(|its| its.port() == address.port()) => {
                found.ok(check, format!("a socklb agent has {address}"))
            }
            Err(error)
                if error
                    .is_held_by("kube-proxy")
                    .unwrap_or_else(|| places.addresses().kube_proxy_runs()) =>
            {
                found.ok(check, format!("kube-proxy has {address}, and frees it when it stops"));
            }
            Err(error) => found.note(check, Level::Fail, &error.to_string()),
        }
    }
}
