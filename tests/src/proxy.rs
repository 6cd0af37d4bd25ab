//! The proxies: socklb, or real kube-proxy in its place.

use std::{
    io::{Read as _, Write as _},
    net::Ipv4Addr,
    ops::{Deref, DerefMut},
    process::Command,
};

use anyhow::{Context as _, Result, ensure};
use serde_json::Value;

use crate::{
    Host, Lab, Place, Process, build::Build, network::POD_RANGES, patiently, process, traffic,
};

const HEALTH_PORT: u16 = 10256;
const METRICS_PORT: u16 = 10249;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KubeProxyMode {
    Iptables,
    Nftables,
}

impl Lab {
    /// `socklb` with no arguments, on a node.
    pub fn socklb(&self, node: Place) -> Result<Command> {
        self.socklb_of(Build::Current, node)
    }

    pub fn socklb_of(&self, build: Build, node: Place) -> Result<Command> {
        // Anywhere else, the agent would find the machine's own cgroups.
        ensure!(node.is_node(), "socklb may run only on the lab's nodes");
        Ok(self[node].command(build.binary()?))
    }

    /// `socklb run`, with what every agent needs.
    pub fn agent_command(&self, node: Place, flags: &[&str]) -> Result<Command> {
        self.agent_command_of(Build::Current, node, flags)
    }

    fn agent_command_of(&self, build: Build, node: Place, flags: &[&str]) -> Result<Command> {
        let mut command = self.socklb_of(build, node)?;
        command
            .args(["run", "--hostname-override", node.name(), "--kubeconfig"])
            .arg(self.kubeconfig("socklb"))
            .args(flags);
        Ok(command)
    }

    /// Starts an agent and does not wait for it.
    pub fn spawn_agent(&self, node: Place, flags: &[&str]) -> Result<Agent<'_>> {
        self.spawn_agent_as(node, self.agent_command(node, flags)?)
    }

    pub fn spawn_agent_as(&self, node: Place, mut command: Command) -> Result<Agent<'_>> {
        process::favour(&mut command);
        let process = Process::spawn(command, self.sandbox.log(&format!("socklb-on-{node}")))?;
        Ok(Agent { process, host: &self[node] })
    }

    /// Starts an agent and waits until its first sync is in the kernel.
    pub fn start_agent(&self, node: Place, flags: &[&str]) -> Result<Agent<'_>> {
        self.start_agent_of(Build::Current, node, flags)
    }

    pub fn start_agent_of(&self, build: Build, node: Place, flags: &[&str]) -> Result<Agent<'_>> {
        let mut agent = self.spawn_agent_as(node, self.agent_command_of(build, node, flags)?)?;
        agent.await_ready().map(|()| agent)
    }

    pub fn start_kube_proxy(
        &self,
        node: Place,
        mode: KubeProxyMode,
        flags: &[&str],
    ) -> Result<Process> {
        let mut command = self.kube_proxy_command(node, mode, flags);
        // Collecting garbage is much of its work.
        command.env("GOGC", "400");
        Process::spawn(command, self.sandbox.log(&format!("kube-proxy-on-{node}")))
    }

    pub fn kube_proxy_command(&self, node: Place, mode: KubeProxyMode, flags: &[&str]) -> Command {
        let mode = if mode == KubeProxyMode::Iptables { "iptables" } else { "nftables" };
        let mut command = self[node].command("kube-proxy");
        command
            .args([
                "--proxy-mode",
                mode,
                "--hostname-override",
                node.name(),
                "--cluster-cidr",
                POD_RANGES,
            ])
            // The first two would change the whole machine.
            .args([
                "--conntrack-max-per-core=0",
                "--oom-score-adj=0",
                "--iptables-min-sync-period=0s",
                "--kubeconfig",
            ])
            .arg(self.kubeconfig("kube-proxy"))
            .args(flags);
        command
    }
}

pub struct Agent<'a> {
    process: Process,
    host: &'a Host,
}

impl Deref for Agent<'_> {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Agent<'_> {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Agent<'_> {
    pub fn await_ready(&mut self) -> Result<()> {
        patiently("the agent to be ready", || match self.process.ensure_running() {
            Ok(()) => self.probe("/readyz").and_then(|reply| reply.expect(200)).map(|_| Ok(())),
            ended => Ok(ended),
        })?
    }

    pub fn probe(&self, path: &str) -> Result<Reply> {
        self.host.probe(path)
    }

    /// The codes of /livez, /healthz and /readyz.
    pub fn expect_health(&self, codes: [u16; 3]) -> Result<()> {
        ["/livez", "/healthz", "/readyz"]
            .into_iter()
            .zip(codes)
            .try_for_each(|(path, code)| self.probe(path)?.expect(code).map(drop).context(path))
    }

    pub fn metrics(&self) -> Result<String> {
        Ok(self.host.get(METRICS_PORT, "/metrics")?.expect(200)?.body)
    }

    /// A series, written with its labels as the page has them.
    pub fn metric(&self, series: &str) -> Result<f64> {
        let page = self.metrics()?;
        let value = page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("no series {series}"))?.parse()?)
    }
}

#[derive(Debug)]
pub struct Reply {
    pub code: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    pub fn expect(self, code: u16) -> Result<Self> {
        ensure!(self.code == code, "{} instead of {code}: {}", self.code, self.body);
        Ok(self)
    }

    pub fn json(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.body)?)
    }
}

impl Host {
    /// Asks whichever proxy has the health port.
    pub fn probe(&self, path: &str) -> Result<Reply> {
        self.get(HEALTH_PORT, path)
    }

    /// The labels and values of one metric, from whichever proxy has the metrics port.
    pub fn series(&self, name: &str) -> Result<Vec<(String, f64)>> {
        let page = self.get(METRICS_PORT, "/metrics")?.expect(200)?.body;
        let lines = page.lines().filter_map(|line| line.strip_prefix(name)?.rsplit_once(' '));
        lines.map(|(labels, value)| Ok((labels.into(), value.parse()?))).collect()
    }

    /// An HTTP request to the host's own loopback.
    pub fn get(&self, port: u16, path: &str) -> Result<Reply> {
        Reply::fetch(self, (Ipv4Addr::LOCALHOST, port).into(), path)
    }
}

impl Reply {
    pub fn fetch(from: &Host, to: std::net::SocketAddr, path: &str) -> Result<Self> {
        let mut stream = traffic::connect_tcp(from, to, traffic::PATIENCE)?;
        stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
        let mut text = String::new();
        stream.read_to_string(&mut text)?;
        let (head, body) = text.split_once("\r\n\r\n").context("no HTTP reply")?;
        let code = head.split(' ').nth(1).context("no status")?.parse()?;
        Ok(Self { code, head: head.to_lowercase(), body: body.to_owned() })
    }
}
