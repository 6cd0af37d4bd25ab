//! One contender's own nodes. All share one API server, so their traffic can take turns.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    process::Stdio,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use lab::{
    Family::V4,
    Host, KubeProxyMode, Lab,
    Place::{self, A1, A2, NodeA, NodeB, Outside},
    PodNetwork, Process, patiently,
    traffic::PATIENCE,
};
use socket2::{Domain, Socket, Type};

use crate::fleet::{BACKEND_PORT, BACKEND_RANGE, CLIENT_RANGE, Fleet, PROBE};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    /// In the control plane's figures, a client that only reads the bytes.
    NoProxy,
    Socklb,
    Nftables,
    Iptables,
    /// This and the next two are socklb with a flag.
    Direct,
    Dsr,
    SourceHash,
}

impl Contender {
    pub const ALL: [Self; 4] = [Self::NoProxy, Self::Socklb, Self::Nftables, Self::Iptables];

    pub fn is_socklb(self) -> bool {
        self == Self::Socklb || self >= Self::Direct
    }

    pub fn flags(self) -> &'static [&'static str] {
        match self {
            Self::Direct => &["--forwarding=direct"],
            Self::Dsr => &["--forwarding=dsr"],
            Self::SourceHash => &["--balance=source-hash"],
            _ => &[],
        }
    }
}

impl fmt::Display for Contender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["no proxy", "socklb", "nftables", "iptables", "direct", "dsr", "source-hash"];
        f.pad(names[*self as usize])
    }
}

pub struct Stage {
    pub contender: Contender,
    pub fleet: Fleet,
    /// The fleet's backends.
    listener: Socket,
    pub lab: Lab,
}

pub struct Started {
    pub proxy: Process,
    pub took: Duration,
}

pub fn listen(host: &Host, address: IpAddr, port: u16) -> io::Result<Socket> {
    let listener = host.socket(Domain::IPV4, Type::STREAM)?;
    listener.set_reuse_address(true)?;
    listener.bind(&SocketAddr::new(address, port).into())?;
    listener.listen(1024)?;
    listener.set_read_timeout(Some(PATIENCE))?;
    Ok(listener)
}

/// Sockets that end with a reset, so that none lingers in TIME_WAIT and holds a port.
pub fn clients(host: &Host, count: u8) -> io::Result<Vec<Socket>> {
    let sockets = host.sockets(Domain::IPV4, Type::STREAM, count)?;
    for socket in &sockets {
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_write_timeout(Some(PATIENCE))?;
    }
    Ok(sockets)
}

impl Stage {
    /// From now on it is the one stage that reaches the API server.
    pub fn new(main: &Lab, contender: Contender, pods: PodNetwork, fleet: Fleet) -> Result<Self> {
        let lab = main.twin(pods)?;
        lab[A2].ip(&format!("route add local {BACKEND_RANGE} dev lo"))?;
        lab[NodeA].ip(&format!("route add {BACKEND_RANGE} via {}", A2.address(V4)))?;
        lab[Outside].ip(&format!("route add local {CLIENT_RANGE} dev lo"))?;
        for node in Place::NODES {
            lab[node].ip(&format!("route add {CLIENT_RANGE} via {}", Outside.address(V4)))?;
        }
        // For the way to a remote backend that has no node in between.
        lab[Outside].ip(&format!("route add {} via {}", NodeB.pod_range(V4), NodeB.address(V4)))?;
        let listener = listen(&lab[A2], Ipv4Addr::UNSPECIFIED.into(), BACKEND_PORT)?;
        Ok(Self { contender, fleet, listener, lab })
    }

    pub fn listener(&self) -> &Socket {
        &self.listener
    }

    /// Of Services and of slices, since the proxy started.
    pub fn changes_received(&self) -> Result<[f64; 2]> {
        let total = |kind| {
            let name = format!("kubeproxy_sync_proxy_rules_{kind}_changes_total");
            anyhow::Ok(self.host(NodeA).series(&name)?.first().context("no such metric")?.1)
        };
        Ok([total("service")?, total("endpoint")?])
    }

    pub fn host(&self, place: Place) -> &Host {
        &self.lab[place]
    }

    /// Starts the proxy on node-a. `None` if its Services do not answer within `limit`.
    pub fn start(&self, limit: Duration) -> Result<Option<Started>> {
        self.start_with(self.contender.flags(), limit)
    }

    pub fn start_with(&self, flags: &[&str], limit: Duration) -> Result<Option<Started>> {
        let (lab, began) = (&self.lab, Instant::now());
        // Each as it is shipped, without the priority and the tuning that the tests give them.
        let command = match self.contender {
            Contender::Nftables => lab.kube_proxy_command(NodeA, KubeProxyMode::Nftables, flags),
            Contender::Iptables => lab.kube_proxy_command(NodeA, KubeProxyMode::Iptables, flags),
            _ => lab.agent_command(NodeA, flags)?,
        };
        let mut proxy = Process::spawn(command, lab.sandbox.log("proxy-on-node-a"))?;
        let answered = self.probe()?.wait(began, limit, |_| true)?;
        proxy.ensure_running()?;
        let Some(answered) = answered else {
            let log = proxy.log();
            let last = log.lines().last().unwrap_or_default();
            crate::progress(&format!(
                "{} is over the time limit, and last said: {last:.200}",
                self.contender
            ));
            return Ok(None);
        };
        // Each proxy writes all its Services at once, and this shows that it did.
        for service in 0..self.fleet.services {
            let (client, to) = (clients(&lab[A1], 1)?.remove(0), Fleet::frontend(service));
            client.connect(&to.into()).and_then(|()| self.listener.accept()).with_context(
                || format!("under {}, {to} does not answer when the probe does", self.contender),
            )?;
        }
        if self.contender.is_socklb() {
            // Its TC hooks move last, and the caller may end it at once.
            patiently("the agent", || lab[NodeA].probe("/readyz")?.expect(200))?;
            patiently("the client to be known", || self.introduce_client())?;
        }
        Ok(Some(Started { proxy, took: answered - began }))
    }

    /// Dials from a process of the pod's, so that the hooks know its sockets as they would a real pod's.
    fn introduce_client(&self) -> Result<()> {
        let mut client = self.lab[A1].command(lab::built(lab::HELPER_VARIABLE)?);
        client.args(["path", &Fleet::frontend(0).to_string()]).stderr(Stdio::null());
        let (mut client, accepted) = (client.spawn()?, self.listener.accept().map(drop));
        client.wait().and(accepted)?;
        anyhow::ensure!(self.lab.known_namespaces()? > 0, "the hooks know no pod's namespace");
        Ok(())
    }

    pub fn probe(&self) -> Result<Probe<'_>> {
        Ok(Probe { stage: self, sockets: clients(&self.lab[A1], Probe::BATCH)? })
    }
}

/// Dials [`PROBE`] from a pod, with sockets that were made beforehand.
pub struct Probe<'a> {
    stage: &'a Stage,
    sockets: Vec<Socket>,
}

impl Probe<'_> {
    const BATCH: u8 = 32;

    /// When a connection to the probe first reached a backend that `is_wanted`. The pause between
    /// tries is a hundredth of the time since `began`, so that they neither hog a CPU nor add much.
    pub fn wait(
        &mut self,
        began: Instant,
        limit: Duration,
        is_wanted: impl Fn(IpAddr) -> bool,
    ) -> Result<Option<Instant>> {
        self.stage.listener.set_nonblocking(true)?;
        let mut answered = None;
        while answered.is_none() && began.elapsed() < limit {
            let Some(client) = self.sockets.pop() else {
                self.sockets = clients(self.stage.host(A1), Self::BATCH)?;
                continue;
            };
            client.set_nonblocking(true)?;
            // Over veth, a handshake that can succeed has done so when this returns.
            let _ = client.connect(&PROBE.into());
            let now = Instant::now();
            while let Ok((server, _)) = self.stage.listener.accept() {
                let backend = server.local_addr()?.as_socket().context("not an IP socket")?;
                answered = answered.or(is_wanted(backend.ip()).then_some(now));
            }
            if answered.is_none() {
                thread::sleep(began.elapsed() / 100);
            }
        }
        self.stage.listener.set_nonblocking(false)?;
        Ok(answered)
    }
}
