//! Which traffic is measured. The contenders take short turns, so that noise falls on all alike.

use std::{net::SocketAddr, thread, time::Duration};

use anyhow::{Context as _, Result, anyhow};
use lab::{
    Family::V4,
    Place::{self, A1, A2, NodeA, Outside},
    PodNetwork, objects,
};
use nix::{
    sched::{CpuSet, sched_getcpu, sched_setaffinity},
    unistd::Pid,
};

use crate::{
    figures::{Figures, Measure, Section},
    fleet::{self, BACKEND_PORT, Exposed, Fleet},
    kernel,
    load::{Load, Path, Run},
    progress,
    scale::Scale,
    stage::{self, Contender, Stage},
};

#[derive(Clone, Copy)]
pub enum Route {
    /// From a pod to any of the fleet's Services, or with no proxy to any of their backends.
    AnyService,
    ClusterIp,
    PodToPod,
    /// The same, on a node whose flow table is busy.
    Crowded,
    /// From the node to another machine.
    Host,
    NodePort(Exposed, PodNetwork),
    /// To the remote backend's externalIP.
    ExternalIp,
}

#[derive(Clone, Copy)]
pub struct Case(pub Route, pub Load);

impl Case {
    pub fn measure(self) -> Measure {
        let route = match self.0 {
            Route::AnyService => return Measure::CONNECT,
            Route::ClusterIp => "Open ClusterIP connection".into(),
            Route::PodToPod => "Pod to pod".into(),
            Route::Crowded => "Pod to pod, beside a busy flow table".into(),
            Route::Host => "The host's own".into(),
            Route::ExternalIp => "externalIP, routed, remote backend".into(),
            Route::NodePort(exposed, pods) => format!(
                "NodePort, {}, {} backend",
                if pods == PodNetwork::Routed { "routed" } else { "VXLAN" },
                if exposed == Exposed::LOCAL { "local" } else { "remote" }
            ),
        };
        let (load, unit) = match self.1 {
            Load::Connect => ("connect()", "µs"),
            Load::Connections => ("new connections", "a second"),
            Load::OrderlyConnections => ("connections closed in order", "a second"),
            Load::Requests => ("requests", "a second"),
            Load::Throughput => ("throughput", "Gbit/s"),
            Load::Datagrams => ("UDP packets", "a second"),
        };
        let is_edge = matches!(self.0, Route::NodePort(..) | Route::ExternalIp);
        let section = if is_edge { Section::Edge } else { Section::Traffic };
        Measure::named(section, format!("{route}: {load}"), unit)
    }

    fn ends(self) -> (Place, Place) {
        match self.0 {
            Route::AnyService | Route::ClusterIp | Route::PodToPod | Route::Crowded => (A1, A2),
            Route::Host => (NodeA, Outside),
            Route::NodePort(exposed, _) => (Outside, exposed.pod),
            Route::ExternalIp => (Outside, Exposed::REMOTE.pod),
        }
    }

    fn dialled(self, stage: &Stage) -> SocketAddr {
        let Fleet { services, backends } = stage.fleet;
        match (self.0, stage.contender) {
            (Route::AnyService, Contender::NoProxy) => {
                (fleet::backend(fastrand::u32(..services * backends)), BACKEND_PORT).into()
            }
            (Route::AnyService, _) => Fleet::frontend(fastrand::u32(..services)),
            (Route::PodToPod | Route::Crowded | Route::Host, _) | (_, Contender::NoProxy) => {
                (self.ends().1.address(V4), BACKEND_PORT).into()
            }
            (Route::ClusterIp, _) => (Exposed::LOCAL.cluster_ip, objects::PORT).into(),
            (Route::NodePort(exposed, _), _) => (NodeA.address(V4), exposed.node_port).into(),
            (Route::ExternalIp, _) => Exposed::REMOTE.external_ip(),
        }
    }

    pub fn run(self, stage: &Stage, time: Duration) -> Result<Run> {
        let (client, server) = self.ends();
        let listener = match server {
            A2 => stage.listener().try_clone(),
            _ => stage::listen(stage.host(server), server.address(V4), BACKEND_PORT),
        }?;
        let (client, server) = (stage.host(client), stage.host(server));
        let path = Path { client, dialled: &|| self.dialled(stage), server, listener: &listener };
        self.1
            .run(&path, time)
            .with_context(|| format!("{} under {}", self.measure().name, stage.contender))
    }

    pub fn compare(self, scale: &Scale, stages: &[&Stage], figures: &mut Figures) -> Result<()> {
        let Some(fleet) = stages.first().map(|it| it.fleet) else { return Ok(()) };
        progress(&format!("{fleet}: {}", self.measure().name));
        for round in 0..=scale.rounds {
            let mut order = stages.to_vec();
            fastrand::shuffle(&mut order);
            for stage in order {
                let run = self.run(stage, scale.turn)?;
                // The first round fills the neighbour tables and the caches.
                if round > 0 {
                    figures.add(self.measure(), fleet, stage.contender, run.value);
                }
            }
        }
        for stage in stages.iter().filter(|it| it.contender.is_socklb()) {
            let (run, mut times) =
                kernel::program_times(stage, || self.run(stage, 10 * scale.turn))?;
            for time in &mut times {
                time.runs /= run.operations as f64;
                time.microseconds /= run.operations as f64;
            }
            figures.entry(self.measure(), fleet, stage.contender).in_programs = times;
        }
        Ok(())
    }
}

pub fn measure(
    scale: &Scale,
    fleet: Fleet,
    routed: &[Stage],
    crowded: &[Stage],
    figures: &mut Figures,
) -> Result<()> {
    use Load::{Connect, Connections, Datagrams, Requests, Throughput};
    let mut cases = vec![Case(Route::AnyService, Connect)];
    if fleet == scale.main_fleet {
        cases.extend([Throughput, Requests].map(|load| Case(Route::ClusterIp, load)));
        for route in [Route::PodToPod, Route::Host] {
            cases.extend(
                [Connections, Requests, Throughput, Datagrams].map(|load| Case(route, load)),
            );
        }
        cases.extend([Connections, Requests].map(|load| Case(Route::Crowded, load)));
    }

    on_one_cpu(|| {
        cases.iter().try_for_each(|case| {
            let stages = match case.0 {
                Route::Crowded => routed
                    .iter()
                    .filter(|it| it.contender == Contender::NoProxy)
                    .chain(crowded)
                    .collect(),
                _ => Vec::from_iter(routed),
            };
            case.compare(scale, &stages, figures)
        })
    })
}

pub fn on_one_cpu(work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
    let pinned = || {
        let mut cpus = CpuSet::new();
        cpus.set(sched_getcpu()?)?;
        sched_setaffinity(Pid::from_raw(0), &cpus)?;
        work()
    };
    thread::scope(|scope| {
        scope.spawn(pinned).join().map_err(|_| anyhow!("the traffic panicked"))?
    })
}
