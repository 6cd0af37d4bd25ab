//! Upgrades from each release under traffic, and back.

use std::{
    net::{SocketAddr, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Agent,
    Family::{self, V4},
    Lab,
    Place::{self, *},
    Reply,
    build::Build,
    objects::{self, Service},
    patiently,
    traffic::{self, Answer, PATIENCE},
};
use serde_json::{Value, json};

use crate::{
    bpftool::{SOCKET_HOOKS, attached, bpftool, table},
    faults::{detach, unhook},
    fixture::*,
    repairs::repairs,
};

/// One client for the socket path and one for the packet path.
const CLIENTS: [Place; 2] = [A1, Outside];
const INHERITED: [u16; 3] = [200, 200, 503];

/// Services, with connections and other live state that were made under an earlier release.
struct Workload<'a> {
    lab: &'a Lab,
    /// It has a backend on each node.
    web: Service<'a>,
    /// Its clients stay with B1, which was its only backend when they came.
    sticky: Service<'a>,
    /// It has a healthCheckNodePort.
    local: Service<'a>,
    streams: Vec<(TcpStream, SocketAddr)>,
    /// Each with its first answer, which names the backend and the port that this saw.
    unconnected: Vec<(UdpSocket, SocketAddr, Answer)>,
    /// To `web`, from a pod.
    connected: Vec<(UdpSocket, SocketAddr)>,
}

fn frontend(service: &Service, client: Place, family: Family) -> SocketAddr {
    if client == Outside { service.node_port(NodeA, family) } else { service.frontend(family) }
}

fn paths() -> impl Iterator<Item = (Place, Family)> {
    CLIENTS.into_iter().flat_map(|client| Family::BOTH.map(|family| (client, family)))
}

/// Repeats `open` until it has led to `backend`.
fn open_to<T>(backend: Place, open: impl Fn() -> Result<(T, Answer)>) -> Result<(T, Answer)> {
    patiently("a backend's turn", || {
        open().and_then(|opened| (opened.1.place == backend).then_some(opened).context("not yet"))
    })
}

impl<'a> Workload<'a> {
    fn start(lab: &'a Lab, release: Build) -> Result<(Self, Agent<'a>)> {
        let balanced =
            |name, host, spec, backends: &[Place]| lab.api.balanced(name, host, spec, backends);
        let mut workload = Self {
            lab,
            web: balanced("web", 1, Value::Null, &[A2, B1])?,
            sticky: balanced("sticky", 2, json!({"sessionAffinity": "ClientIP"}), &[B1])?,
            local: balanced("local", 3, json!({"externalTrafficPolicy": "Local"}), &[A2])?,
            streams: Vec::new(),
            unconnected: Vec::new(),
            connected: Vec::new(),
        };
        let agent = lab.start_agent_of(release, NodeA, &[])?;
        await_pods(&agent, 2)?;
        for (client, family) in paths() {
            workload.open_flows(client, family)?;
        }
        workload.keeps_affinity()?;
        workload.sticky.set_backends(&[A2, B1, B2])?;
        // Changes apply in order, so this one shows that the new backends are in the kernel.
        let marker = service(lab, "marker", &[B2])?;
        await_backends(lab, &marker, &[B2])?;
        workload.is_intact().map(|()| (workload, agent))
    }

    fn open_flows(&mut self, client: Place, family: Family) -> Result<()> {
        let (from, to) = (&self.lab[client], frontend(&self.web, client, family));
        for backend in [A2, B1] {
            let (stream, over_tcp) = open_to(backend, || {
                let stream = traffic::connect_tcp(from, to, PATIENCE)?;
                Ok(traffic::greeting(&stream).map(|answer| (stream, answer))?)
            })?;
            let (socket, over_udp) = open_to(backend, || {
                let socket = traffic::udp_socket(from, to, PATIENCE)?;
                Ok(traffic::ask_udp(&socket, to).map(|answer| (socket, answer))?)
            })?;
            let is_masqueraded = (client, backend) == (Outside, B1);
            let seen = if is_masqueraded { NodeA } else { client }.address(family);
            assert_eq!([over_tcp.client.ip(), over_udp.client.ip()], [seen; 2]);
            self.streams.push((stream, to));
            self.unconnected.push((socket, to, over_udp));
        }
        if client != Outside {
            self.connected.push((traffic::connect_udp(from, to, PATIENCE)?, to));
        }
        Ok(())
    }

    fn keeps_affinity(&self) -> Result<()> {
        for (client, family) in paths() {
            let to = frontend(&self.sticky, client, family);
            let place = traffic::ask_tcp(&self.lab[client], to, PATIENCE)?.place;
            ensure!(place == B1, "{client} lost its affinity for {to}");
        }
        Ok(())
    }

    fn takes_new_clients(&self) -> Result<()> {
        // Unpaced, closed connections would use up the clients' ports.
        thread::sleep(Duration::from_millis(10));
        for (client, family) in paths() {
            let (from, to) = (&self.lab[client], frontend(&self.web, client, family));
            traffic::ask_tcp(from, to, PATIENCE).with_context(|| format!("TCP to {to}"))?;
            traffic::ask_udp(&traffic::udp_socket(from, to, PATIENCE)?, to)
                .with_context(|| format!("UDP to {to}"))?;
        }
        Ok(())
    }

    fn is_intact(&self) -> Result<()> {
        for (stream, to) in &self.streams {
            traffic::echo(stream).with_context(|| format!("an open connection to {to}"))?;
            ensure!(stream.peer_addr()? == *to, "getpeername() no longer says {to}");
        }
        for (socket, to, first) in &self.unconnected {
            let answer = traffic::ask_udp(socket, *to)?;
            ensure!(answer == *first, "a flow to {to} was {first:?}, and is {answer:?}");
        }
        for (socket, to) in &self.connected {
            traffic::ask_connected(socket, *to)?;
            ensure!(socket.peer_addr()? == *to, "getpeername() no longer says {to}");
        }
        self.keeps_affinity().and_then(|()| self.takes_new_clients())
    }

    fn answers_its_health_check(&self) -> Result<()> {
        let port = self.local.created["spec"]["healthCheckNodePort"].as_u64().context("no port")?;
        let to = (NodeA.address(V4), port as u16).into();
        let reply = patiently("healthCheckNodePort", || Reply::fetch(&self.lab[Outside], to, "/"))?;
        assert_eq!(reply.expect(200)?.json()?["localEndpoints"], 1);
        Ok(())
    }

    /// The UDP flows and sockets go to the Service's new backend, and TCP stays with its old one.
    fn follows_a_change(&self) -> Result<()> {
        self.web.set_backends(&[B2])?;
        patiently("UDP to follow its Service", || {
            let connected = self.connected.iter().map(|(it, to)| traffic::ask_connected(it, *to));
            let unconnected = self.unconnected.iter().map(|(it, to, _)| traffic::ask_udp(it, *to));
            for answer in connected.chain(unconnected) {
                ensure!(answer?.place == B2, "a socket is still with its old backend");
            }
            Ok(())
        })?;
        Ok(self.streams.iter().try_for_each(|(stream, _)| traffic::echo(stream))?)
    }
}

/// A guest cannot stop the API server, so there the agent is refused instead.
fn set_api(lab: &Lab, is_up: bool) -> Result<()> {
    match (lab::guest::certificate(), is_up) {
        (None, false) => lab.stop_api_server(),
        (None, true) => lab.start_api_server(),
        (Some(_), false) => lab.api.grant("socklb", &json!([])),
        (Some(_), true) => lab.api.grant("socklb", &objects::agent_rules()),
    }
}

fn start_without_api(lab: &Lab) -> Result<Agent<'_>> {
    let agent = lab.spawn_agent(NodeA, &[])?;
    patiently("the health port", || agent.probe("/livez"))?;
    agent.expect_health(INHERITED).map(|()| agent)
}

/// The release's flows are in the new table, and its own is freed.
fn await_conversion(lab: &Lab, agent: &Agent) -> Result<()> {
    patiently("the flows to be converted", || {
        has(&agent.log(), "converted the previous release's flows")?;
        ensure!(
            !lab[NodeA].path(&format!("{PIN_DIR}/live/flows_v1")).exists(),
            "their table is still pinned"
        );
        ensure!(
            agent.metric("socklb_flows{state=\"established\"}")? >= 4.0,
            "they are not counted"
        );
        Ok(())
    })
}

fn expect_hook_repaired(agent: &Agent, fault: impl FnOnce() -> Result<()>) -> Result<()> {
    let before = repairs(agent, "hooks")?;
    fault()?;
    crate::growth::await_metric(agent, "socklb_repairs_total{kind=\"hooks\"}", |it| it > before)
}

#[test]
fn an_upgrade_keeps_every_connection_and_a_rollback_serves() -> Result<()> {
    Build::releases().try_for_each(|release| {
        in_lab(|lab| {
            let (workload, old) = Workload::start(lab, release)?;
            let new = under_traffic(
                "the upgrade",
                || workload.is_intact(),
                || {
                    drop(old);
                    let new = lab.start_agent(NodeA, &[])?;
                    await_conversion(lab, &new).map(|()| new)
                },
            )?;
            new.expect_health(GREEN)?;
            assert!(!new.log().contains("WARN"), "{}", new.log());
            workload.answers_its_health_check()?;
            workload.follows_a_change()?;

            // The release cannot read our flows, so only the socket path has no gap.
            let old = under_traffic(
                "the rollback",
                || reaches(lab, &workload.web, &[B2]),
                || {
                    drop(new);
                    lab.start_agent_of(release, NodeA, &[])
                },
            )?;
            old.expect_health(GREEN)?;
            // The first release leaves the hook that it does not know, and the manual says how to remove it.
            lab[NodeA].sh(&format!("rm {PIN_DIR}/hooks/sock_ops"))?;
            patiently("the release's hooks alone", || {
                ensure!(attached(lab)?.len() == SOCKET_HOOKS - 1);
                Ok(())
            })?;
            workload.takes_new_clients()?;
            workload.web.set_backends(&[B1])?;
            await_backends(lab, &workload.web, &[B1])?;
            is_exposed(lab, &workload.web, &[B1])
        })
    })
}

#[test]
fn with_the_api_down_a_releases_datapath_is_verified_and_repaired() -> Result<()> {
    Build::releases().try_for_each(|release| {
        in_lab(|lab| {
            let (workload, old) = Workload::start(lab, release)?;
            let tables = || {
                anyhow::Ok(
                    bpftool(&lab[NodeA], &format!("map show {}", table("sets")))?["id"].take(),
                )
            };
            let released_tables = tables()?;
            set_api(lab, false)?;
            let mut new = under_traffic(
                "the upgrade",
                || workload.is_intact(),
                || {
                    drop(old);
                    start_without_api(lab)
                },
            )?;
            workload.answers_its_health_check()?;
            expect_hook_repaired(&new, || detach(lab, "connect4"))?;
            expect_hook_repaired(&new, || unhook(lab, "eth0", "ingress"))?;
            workload.is_intact()?;
            let listed = String::from_utf8(lab.socklb(NodeA)?.arg("services").output()?.stdout)?;
            assert_has(&listed, &[&workload.web.frontend(V4).to_string()]);
            patiently("health", || new.expect_health(INHERITED))?;
            assert_eq!(tables()?, released_tables);

            under_traffic(
                "the first lists",
                || workload.is_intact(),
                || {
                    set_api(lab, true)
                        .and_then(|()| new.await_ready())
                        .and_then(|()| await_conversion(lab, &new))
                },
            )?;
            assert_ne!(tables()?, released_tables);
            workload.follows_a_change()
        })
    })
}

#[test]
fn a_datapath_that_lacks_maps_and_hooks_is_taken_over_and_then_completed() -> Result<()> {
    in_lab(|lab| {
        let (workload, old) = Workload::start(lab, Build::Current)?;
        drop(old);
        lab[NodeA].sh(&format!("cd {PIN_DIR}; rm live/* current/marks"))?;
        lab.api.grant("socklb", &json!([]))?;
        let without_maps = start_without_api(lab)?;
        workload.answers_its_health_check()?;
        expect_hook_repaired(&without_maps, || detach(lab, "connect4"))?;
        drop(without_maps);

        // Every release has had this hook, so its lack is reported too.
        detach(lab, "sock_release")?;
        lab[NodeA]
            .sh(&format!("cd {PIN_DIR}; rm hooks/sock_release current/programs/sock_release"))?;
        let status = lab.socklb(NodeA)?.arg("status").output()?;
        assert_has(&String::from_utf8(status.stdout)?, &["sock_release"]);
        assert!(!status.status.success());
        let mut new = lab.spawn_agent(NodeA, &[])?;
        patiently("the missing hook's report", || has(&new.log(), "sock_release is detached"))?;
        patiently("the health port", || new.probe("/livez"))?;
        expect_hook_repaired(&new, || detach(lab, "connect4"))?;
        workload.is_intact()?;
        assert_eq!(attached(lab)?.len(), SOCKET_HOOKS - 1);

        lab.api.grant("socklb", &objects::agent_rules())?;
        new.await_ready()?;
        assert_eq!(attached(lab)?.len(), SOCKET_HOOKS);
        workload.takes_new_clients()
    })
}
