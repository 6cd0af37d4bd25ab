//! Outlier detection: what it saves when a node is cut off, and what it costs while all is well.

use std::thread;

use anyhow::{Context as _, Result};
use lab::{KubeProxyMode, Lab, Place::NodeA, PodNetwork, Process, outage::Outage};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{
    cases::{Case, Route, on_one_cpu},
    figures::{Figures, Measure, Section},
    fleet::{Exposed, Fleet},
    load::Load,
    progress,
    scale::Scale,
    stage::{Contender, Stage},
};

const PINS: &str = "/sys/fs/bpf/socklb";
/// Where `nat_settings` has the mode, and its values for `eject` and `off`.
const MODE: (usize, [&str; 2]) = (178, ["0", "2"]);

const CASES: [(&str, Case); 6] = [
    ("A connection to one Service", Case(Route::ClusterIp, Load::Connections)),
    ("A connection to any Service", Case(Route::AnyService, Load::Connections)),
    (
        "A connection to a NodePort",
        Case(Route::NodePort(Exposed::LOCAL, PodNetwork::Routed), Load::Connections),
    ),
    ("A connection that is for no Service", Case(Route::PodToPod, Load::Connections)),
    ("A request on an open connection", Case(Route::ClusterIp, Load::Requests)),
    ("A datagram", Case(Route::ClusterIp, Load::Datagrams)),
];

pub fn run(scale: &Scale, figures: &mut Figures) -> Result<()> {
    for contender in [Contender::Socklb, Contender::Nftables] {
        progress(&format!("cutting a node off under {contender}"));
        outage(scale, contender, figures)?;
    }
    progress(&format!("{}: the cost of observing", scale.main_fleet));
    cost(scale, figures)
}

fn outage(scale: &Scale, contender: Contender, figures: &mut Figures) -> Result<()> {
    let lab = Lab::start()?;
    let command = match contender {
        Contender::Socklb => lab.agent_command(NodeA, &[])?,
        _ => lab.kube_proxy_command(NodeA, KubeProxyMode::Nftables, &[]),
    };
    let _proxy = Process::spawn(command, lab.sandbox.log("proxy-on-node-a"))?;
    let suffered = Outage::stage(&lab)?.suffer(|| {
        thread::sleep(scale.outage);
        Ok(())
    })?;
    for (client, attempts) in Outage::CLIENTS.into_iter().zip(suffered) {
        for (unit, count) in [("tried", attempts.all().len()), ("failed", attempts.failed().len())]
        {
            let measure = Measure::new(Section::Outage, client, unit);
            figures.add(measure, Fleet { services: 3, backends: 3 }, contender, count as f64);
        }
    }
    Ok(())
}

/// The same node takes turns with and without it, so that nothing else differs.
fn cost(scale: &Scale, figures: &mut Figures) -> Result<()> {
    let (lab, fleet) = (Lab::start()?, scale.main_fleet);
    fleet.store(&lab)?;
    let stage = Stage::new(&lab, Contender::Socklb, PodNetwork::Routed, fleet)?;
    drop(stage.start(scale.time_limit)?.context("socklb did not start")?);
    lab.control_plane()?.api_server().iter().try_for_each(|it| it.signal(Signal::SIGSTOP))?;

    let node = stage.host(NodeA);
    let settings: Value = serde_json::from_str(&node.sh(&format!(
        "bpftool --json map lookup pinned {PINS}/current/nat_settings key 0 0 0 0"
    ))?)?;
    let bytes = Vec::from_iter(
        settings["value"].as_array().into_iter().flatten().filter_map(Value::as_str),
    );
    let observe = |is_on: bool| {
        let mut bytes = bytes.clone();
        *bytes.get_mut(MODE.0).context("nat_settings is too short")? = MODE.1[usize::from(!is_on)];
        let hook = format!("/sys/fs/cgroup sock_ops pinned {PINS}/current/programs/sock_ops");
        node.sh(&format!(
            "bpftool map update pinned {PINS}/current/nat_settings key 0 0 0 0 value {}\nbpftool cgroup {}",
            bytes.join(" "),
            if is_on { format!("attach {hook} multi") } else { format!("detach {hook}") }
        ))
    };
    node.sh(&format!("bpftool link detach pinned {PINS}/hooks/sock_ops"))?;
    observe(true)?;
    on_one_cpu(|| {
        for (name, case) in CASES {
            let microseconds = || case.run(&stage, scale.turn).map(|run| 1e6 / run.value);
            // So that most backends have their entries.
            case.run(&stage, scale.turn * 5 * scale.rounds as u32)?;
            for _ in 0..4 * scale.rounds {
                // A turn after each switch warms the caches again.
                let with = microseconds().and_then(|_| microseconds())?;
                observe(false)?;
                let without = microseconds().and_then(|_| microseconds())?;
                observe(true)?;
                for (unit, sample) in [("without", without), ("added", with - without)] {
                    figures.add(
                        Measure::new(Section::Observing, name, unit),
                        fleet,
                        Contender::Socklb,
                        sample,
                    );
                }
            }
        }
        Ok(())
    })
}
