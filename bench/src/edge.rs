//! Outside clients' traffic, under each forwarding mode and kube-proxy.

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::{NodeB, Outside},
    PodNetwork::{self, Overlay, Routed},
    Process, patiently,
    traffic::{self, PATIENCE},
};

use crate::{
    cases::{Case, Route, on_one_cpu},
    figures::{Figures, Measure, Section},
    fleet::{BACKEND_PORT, Exposed, Fleet},
    load::Load::{self, Connections, Datagrams, OrderlyConnections, Requests},
    progress,
    scale::Scale,
    stage::{
        self,
        Contender::{self, Direct, Dsr, Iptables, Nftables, NoProxy, Socklb},
        Stage,
    },
};

const LOADS: [Load; 4] = [Connections, OrderlyConnections, Requests, Datagrams];

#[derive(Default)]
pub struct Edge {
    /// socklb's agents keep running, since closed connections make them grow the flow table.
    agents: Vec<Process>,
    stages: Vec<Stage>,
}

impl Edge {
    pub fn set_up(
        lab: &Lab,
        scale: &Scale,
        fleet: Fleet,
        contenders: &[Contender],
        figures: &mut Figures,
    ) -> Result<Self> {
        let mut wanted = Vec::new();
        if fleet == scale.overlay_fleet {
            let proxies = contenders.iter().filter(|&&it| it != NoProxy).chain(&[Direct]);
            wanted.extend(proxies.map(|&it| (it, Overlay)));
        }
        if fleet == scale.main_fleet {
            wanted.extend([Socklb, Direct, Dsr].map(|it| (it, Routed)));
        }
        let (mut edge, limit) = (Self::default(), scale.time_limit);
        for (contender, pods) in wanted {
            progress(&format!("{fleet}: starting {contender} for outside clients, on {pods:?}"));
            let stage = Stage::new(lab, contender, pods, fleet)?;
            let Some(started) = stage.start(limit)? else {
                figures.exceeded(Measure::OVERLAY_START, fleet, contender, limit.as_secs_f64());
                continue;
            };
            edge.agents.extend(contender.is_socklb().then_some(started.proxy));
            if contender == Dsr {
                edge.agents.push(start_unwrapping(&stage)?);
            }
            edge.stages.push(stage);
        }
        Ok(edge)
    }

    /// `routed` has the stages of kube-proxy and of no proxy on that network.
    pub fn measure(
        self,
        scale: &Scale,
        fleet: Fleet,
        routed: &[Stage],
        figures: &mut Figures,
    ) -> Result<()> {
        let others = routed.iter().filter(|it| fleet == scale.main_fleet && it.contender != Socklb);
        let all = Vec::from_iter(self.stages.iter().chain(others));
        let remote = [NoProxy, Socklb, Direct, Nftables, Iptables];
        let mut routes: Vec<(Route, PodNetwork, &[Contender])> = Vec::new();
        for pods in [Routed, Overlay] {
            routes.push((
                Route::NodePort(Exposed::LOCAL, pods),
                pods,
                &[Socklb, Nftables, Iptables],
            ));
            routes.push((Route::NodePort(Exposed::REMOTE, pods), pods, &remote));
        }
        routes.push((Route::ExternalIp, Routed, &[Direct, Dsr, Nftables]));
        on_one_cpu(|| {
            for (route, pods, contenders) in routes {
                let takes_part =
                    |it: &&Stage| it.lab.pods == pods && contenders.contains(&it.contender);
                let stages = Vec::from_iter(all.iter().copied().filter(takes_part));
                LOADS
                    .iter()
                    .try_for_each(|&it| Case(route, it).compare(scale, &stages, figures))?;
            }
            Ok(())
        })?;
        add_own_time(fleet, figures);
        Ok(())
    }
}

/// Starts node-b's agent, and waits until its backend sees the client.
fn start_unwrapping(stage: &Stage) -> Result<Process> {
    let command = stage.lab.agent_command(NodeB, Dsr.flags())?;
    let agent = Process::spawn(command, stage.lab.sandbox.log("proxy-on-node-b"))?;
    let pod = Exposed::REMOTE.pod;
    let listener = stage::listen(stage.host(pod), pod.address(V4), BACKEND_PORT)?;
    patiently("direct server return", || {
        let to = Exposed::REMOTE.external_ip();
        let _client = traffic::connect_tcp(stage.host(Outside), to, PATIENCE)?;
        let seen = listener.accept()?.1.as_socket().context("not an IP socket")?;
        ensure!(seen.ip() == Outside.address(V4), "the backend sees {seen}");
        Ok(())
    })?;
    Ok(agent)
}

/// What a connection takes beyond one that goes straight to the backend's node, round by round.
fn add_own_time(fleet: Fleet, figures: &mut Figures) {
    let rates = Case(Route::NodePort(Exposed::REMOTE, Routed), Connections).measure();
    let own = Measure::new(Section::Edge, "The node's own time for a connection", "µs");
    let samples = |contender| Some(figures.get(&rates, fleet, contender)?.samples.clone());
    let Some(straight) = samples(NoProxy) else { return };
    for (contender, rates) in [Socklb, Direct, Nftables].map(|it| (it, samples(it))) {
        for (rate, straight) in rates.into_iter().flatten().zip(&straight) {
            figures.add(own.clone(), fleet, contender, 1e6 / rate - 1e6 / straight);
        }
    }
}
