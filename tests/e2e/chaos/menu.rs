//! The faults of the chaos run. The test plays the kubelet, and restarts an agent that has ended.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use lab::{
    Agent, Lab,
    Place::{A1, A2, B1, NodeA, NodeB},
    eventually, patiently, traffic,
};
use nix::sys::signal::Signal;

use super::world::{QUIET, World, frontend};
use crate::{
    faults::*,
    fixture::*,
    node::{await_node, fail_to_start, take_port},
    outliers::scene::{afflict, await_serving, black_hole, dialling, heal},
    repairs::repairs,
};

pub const FLAGS: &[&str] = &["--health-timeout=3s"];

pub struct Stage<'a> {
    pub lab: &'a Lab,
    pub world: &'a World<'a>,
    pub agent: Agent<'a>,
}

pub struct Fault {
    pub name: &'static str,
    /// The promised time to repair, where the agent does that by itself.
    pub bound: Option<Duration>,
    /// It can be inflicted and repaired while the API server is down.
    pub needs_no_api: bool,
    /// Inflicts it, and returns once its own signs of repair are there.
    run: fn(&mut Stage) -> Result<()>,
}

const fn fault(
    name: &'static str,
    bound: u64,
    needs_no_api: bool,
    run: fn(&mut Stage) -> Result<()>,
) -> Fault {
    Fault {
        name,
        bound: if bound == 0 { None } else { Some(Duration::from_secs(bound)) },
        needs_no_api,
        run,
    }
}

pub const FAULTS: &[Fault] = &[
    fault("detached link", 2, true, |stage| {
        stage.repaired(&["hooks", "canary"], || detach(stage.lab, "connect4"))
    }),
    fault("unhooked interface", 2, true, |stage| {
        stage.repaired(&["hooks"], || unhook(stage.lab, "eth0", "ingress"))
    }),
    fault("shadowed interface", 3, true, |stage| {
        stage.repaired(&["hooks"], || shadow(stage.lab, "eth0"))
    }),
    fault("deleted entry", 10, true, |stage| stage.damage(Damage::Deleted)),
    fault("altered set", 10, true, |stage| stage.damage(Damage::EmptiedSet)),
    fault("altered backend", 10, true, |stage| stage.damage(Damage::AlteredBackend)),
    fault("foreign entry", 10, true, |stage| stage.damage(Damage::Foreign)),
    fault("removed pins", 10, true, |stage| {
        stage.repaired(&["pins"], || {
            stage.agent.signal(Signal::SIGSTOP)?;
            stage.lab[NodeA].sh(&format!("rm -r {PIN_DIR}"))?;
            stage.agent.signal(Signal::SIGCONT)
        })
    }),
    fault("netfilter flush", 2, true, |stage| stage.lab[NodeA].sh("nft flush ruleset").map(drop)),
    fault("frozen map", 3, false, |stage| {
        stage.repaired(&["unwritable"], || freeze_frontends(stage.lab))
    }),
    fault("frozen map, pins read-only until red", 0, false, |stage| {
        stage.agent.signal(Signal::SIGSTOP)?;
        freeze_frontends(stage.lab)?;
        set_pins_writable(stage.lab, false)?;
        stage.agent.signal(Signal::SIGCONT)?;
        eventually("red", seconds(5), || stage.agent.expect_health([503, 503, 503]))?;
        set_pins_writable(stage.lab, true)?;
        stage.world.await_following()
    }),
    fault("dead watch", 15, false, |stage| {
        black_hole_connections(stage.lab)?;
        stage.world.await_following()?;
        stage.lab[lab::Place::Control].sh("nft flush ruleset").map(drop)
    }),
    fault("detached sock_ops", 2, true, |stage| {
        stage.repaired(&["hooks"], || detach(stage.lab, "sock_ops"))
    }),
    fault("black-holed backend", 0, true, |stage| {
        let pod = &stage.lab[B1];
        stage.routed_around(|| black_hole(pod), || heal(pod))
    }),
    fault("refusing backend", 0, true, |stage| {
        let pod = &stage.lab[B1];
        stage.routed_around(|| afflict(pod, "tcp flags syn reject with tcp reset"), || heal(pod))
    }),
    fault("dead node", 0, true, |stage| {
        let lab = stage.lab;
        stage.routed_around(|| lab.set_connected(NodeB, false), || lab.set_connected(NodeB, true))
    }),
    fault("forwarding off until red", 0, false, |stage| {
        let forward = |value| stage.lab[NodeA].sysctl(&[("ipv4/ip_forward", value)]);
        let (client, [first, second]) = (&stage.lab[A1], stage.world.spread);
        [first, second].into_iter().try_for_each(|to| await_serving(client, to, &[A2, B1]))?;
        let (red, _) = dialling(client, first, |_| {
            dialling(client, second, |_| {
                forward("0")?;
                let red =
                    eventually("red", seconds(10), || stage.agent.expect_health([200, 503, 200]));
                forward("1").map(|()| red)
            })
        })?;
        red.0?;
        patiently("green", || stage.agent.expect_health(GREEN))
    }),
    fault("stuck outliers task", 0, false, |stage| stage.hang("outliers")),
    fault("stuck datapath task", 0, false, |stage| stage.hang("datapath")),
    fault("stuck cluster task", 0, false, |stage| stage.hang("cluster")),
    fault("kill -9", 0, true, |stage| stage.restart()),
    fault("port taken at a restart", 0, false, |stage| {
        stage.agent.kill();
        let taken = take_port(stage.lab, "127.0.0.1:10249")?;
        fail_to_start(stage.lab, FLAGS, 1)?;
        drop(taken);
        stage.restart()
    }),
    fault("pins read-only at a restart", 0, false, |stage| {
        stage.agent.kill();
        set_pins_writable(stage.lab, false)?;
        fail_to_start(stage.lab, FLAGS, 1)?;
        set_pins_writable(stage.lab, true)?;
        stage.restart()
    }),
    fault("API server restart", 0, false, |stage| {
        stage.lab.stop_api_server()?;
        stage.lab.start_api_server()?;
        stage.world.await_following()
    }),
];

impl Stage<'_> {
    /// Returns how long it took from the fault until traffic was right, and leaves the node healthy.
    pub fn suffer(&mut self, fault: &Fault, amid_outage: bool) -> Result<Duration> {
        let began = Instant::now();
        (fault.run)(self)?;
        // A change made just before the outage cannot arrive during it.
        self.world.await_right(amid_outage.then_some(QUIET))?;
        let took = began.elapsed();
        if amid_outage {
            self.agent.probe("/healthz")?.expect(200)?;
            self.lab.start_api_server()?;
        }
        self.world.await_following()?;
        self.agent.await_ready()?;
        await_node(self.lab, None, false).map(|_| took)
    }

    fn repaired(&self, kinds: &[&str], inflict: impl FnOnce() -> Result<()>) -> Result<()> {
        let count = || kinds.iter().map(|kind| repairs(&self.agent, kind)).sum::<Result<f64>>();
        let before = count()?;
        inflict()?;
        patiently("a repair", || {
            ensure!(count()? > before);
            Ok(())
        })
    }

    /// Has b1 fail under traffic, until connections keep away from it, and then come back.
    fn routed_around(
        &self,
        inflict: impl FnOnce() -> Result<()>,
        mend: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (client, to) = (&self.lab[A1], self.world.spread[0]);
        await_serving(client, to, &[A2, B1])?;
        let quickly = || traffic::ask_tcp(client, to, traffic::PATIENCE / 10);
        let (ejected, _) = lab::steady::steadily(seconds(1) / 40, quickly, |_| {
            inflict()?;
            Ok(eventually("the ejection", seconds(4), || {
                (0..20).try_for_each(|_| quickly().map(drop))
            }))
        })?;
        mend().and(ejected)?;
        await_serving(client, to, &[A2, B1])
    }

    fn damage(&self, damage: Damage) -> Result<()> {
        self.repaired(&["tables"], || damage.inflict(self.lab, frontend(QUIET, 0)))
    }

    fn hang(&mut self, task: &str) -> Result<()> {
        Held::thread(&self.agent, task)?.await_exit(seconds(10))?;
        self.restart()
    }

    fn restart(&mut self) -> Result<()> {
        self.agent.kill();
        self.agent = self.lab.spawn_agent(NodeA, FLAGS)?;
        patiently("/healthz", || self.agent.probe("/healthz")?.expect(200)).map(drop)
    }
}
