//! `cargo xtask bench`: socklb, kube-proxy in two modes and no proxy, side by side in the lab.

mod cases;
mod charts;
mod control;
mod crowd;
mod edge;
mod figures;
mod fleet;
mod kernel;
mod load;
mod machine;
mod outliers;
mod replay;
mod report;
mod scale;
mod soak;
mod stage;

use std::{env, fs, path::Path, sync::LazyLock, time::Instant};

use anyhow::{Context as _, Result, bail};
use lab::{Lab, PodNetwork};
use nix::sys::signal::Signal;
use serde_json::json;

use self::{
    edge::Edge,
    figures::Figures,
    fleet::Fleet,
    scale::Scale,
    stage::{Contender, Stage},
};

static BEGAN: LazyLock<Instant> = LazyLock::new(Instant::now);

fn progress(text: &str) {
    let seconds = BEGAN.elapsed().as_secs();
    eprintln!("[{:2}:{:02}] {text}", seconds / 60, seconds % 60);
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [scale, part, out, services @ ..] = &arguments[..] else {
        bail!("use `cargo xtask bench`")
    };
    let (mut scale, out) = (Scale::named(scale)?, Path::new(out));
    if let [services] = services {
        let fleet = Fleet::of_tens(services.parse()?);
        (scale.fleets, scale.main_fleet, scale.overlay_fleet) = (vec![fleet], fleet, fleet);
    }
    let mut figures = Figures::default();
    let (name, machine) = match part.as_str() {
        "soak" => {
            soak::run(&scale, &mut figures)?;
            ("soak", machine::describe()?)
        }
        "outliers" => {
            outliers::run(&scale, &mut figures)?;
            ("outliers", machine::describe()?)
        }
        _ => {
            let contenders =
                if part == "alone" { &Contender::ALL[..2] } else { &Contender::ALL[..] };
            for &fleet in &scale.fleets {
                compare(&scale, fleet, contenders, &mut figures)
                    .with_context(|| format!("at {fleet}"))?;
            }
            ("results", machine::describe()?)
        }
    };

    let write = |file: &str, text: &str| {
        let path = out.join(file);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    let results = json!({"machine": machine, "scale": scale.name, "figures": figures.json()});
    write(&format!("{name}.json"), &format!("{results:#}\n"))?;
    charts::draw(&figures)?.iter().try_for_each(|(file, svg)| write(file, svg))?;
    println!("{}", report::tables(&figures));
    progress(&format!("wrote {name}.json and its charts to {}", out.display()));
    Ok(())
}

/// Everything that is measured at one size.
fn compare(
    scale: &Scale,
    fleet: Fleet,
    contenders: &[Contender],
    figures: &mut Figures,
) -> Result<()> {
    progress(&format!("{fleet}: filling the API server"));
    let lab = Lab::start()?;
    fleet.store(&lab)?;
    let mut routed = control::measure(&lab, scale, fleet, contenders, figures)?;
    replay::measure(&lab, scale, fleet, figures)?;

    if fleet.services == 1 {
        let stage = Stage::new(&lab, Contender::SourceHash, PodNetwork::Routed, fleet)?;
        stage.start(scale.time_limit)?.context("the agent did not start")?;
        routed.push(stage);
    }

    let mut crowded = Vec::new();
    if fleet == scale.main_fleet {
        progress(&format!("{fleet}: opening {} flows", scale.crowd));
        let stage = Stage::new(&lab, Contender::Socklb, PodNetwork::Routed, fleet)?;
        crowd::gather(&stage, scale.crowd)?;
        crowded.push(stage);
    }

    let edge = Edge::set_up(&lab, scale, fleet, contenders, figures)?;

    // The other proxies have ended, and their rules and programs stay. Nothing else may use the CPUs.
    if let Some(server) = &*lab.control_plane()?.api_server() {
        server.signal(Signal::SIGSTOP)?;
    }
    edge.measure(scale, fleet, &routed, figures)?;
    cases::measure(scale, fleet, &routed, &crowded, figures)
}
