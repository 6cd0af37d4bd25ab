//! A small Kubernetes cluster in namespaces, for the tests, the demo and the benchmarks.
//!
//! etcd and kube-apiserver are real. Two nodes, their pods and an outside client are network
//! namespaces and cgroups, with no route out. A node sees only its own cgroup and its own BPF file
//! system, so nothing that runs in it can hook the machine.

mod api;
pub mod bpf;
pub mod build;
mod control_plane;
pub mod dns;
pub mod guest;
mod host;
mod lease;
pub mod network;
pub mod objects;
pub mod outage;
pub mod pod;
mod pod_network;
mod process;
mod proxy;
mod relay;
mod sandbox;
pub mod steady;
pub mod traffic;
mod wait;

use std::{
    ops::Index,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context as _, Result};
use serde_json::json;

pub use self::{
    api::Api,
    control_plane::ControlPlane,
    host::Host,
    network::{Family, Place},
    pod_network::PodNetwork,
    process::Process,
    proxy::{Agent, KubeProxyMode, Reply},
    sandbox::Sandbox,
    wait::{eventually, patiently, throughout},
};
use self::{host::Entered, lease::Lease, network::Network, traffic::Servers};

/// Names the `socklb` binary to test.
pub const SOCKLB_VARIABLE: &str = "SOCKLB_BIN";
/// Names the `lab-helper` binary.
pub const HELPER_VARIABLE: &str = "SOCKLB_LAB_HELPER";
/// Names the eBPF object to test.
pub const PROGRAMS_VARIABLE: &str = "SOCKLB_OBJECT";
/// Names the file of source lines that the verifier keeps outside a guest.
pub const KEPT_LINES_VARIABLE: &str = "SOCKLB_KEPT_LINES";
/// Names the directory that `cargo xtask dist` has filled.
pub const DIST_VARIABLE: &str = "SOCKLB_DIST";
/// Set to have the tests that are cut short for time run at their whole size.
pub const FULL_VARIABLE: &str = "SOCKLB_FULL";
pub const CHECKOUT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Until it is dropped, the thread that started it is on the lab's network and no other.
pub struct Lab {
    pub api: Api,
    pub pods: PodNetwork,
    /// The API server's, which is also the authority.
    pub certificate: PathBuf,
    _servers: Servers,
    _entered: Entered,
    network: Network,
    pub sandbox: Sandbox,
    lease: Lease,
}

impl Lab {
    /// With an API server of its own.
    pub fn start() -> Result<Self> {
        Self::start_with(Lease::take(false)?, PodNetwork::Routed)
    }

    /// With an API server that earlier labs may have used. Write only what [`Self::populate`] removes.
    pub fn start_on(pods: PodNetwork) -> Result<Self> {
        Self::start_with(Lease::take(true)?, pods)
    }

    fn start_with(mut lease: Lease, pods: PodNetwork) -> Result<Self> {
        let sandbox = Sandbox::create()?;
        let network =
            Network::build(&sandbox, &lease.control().host, pods, guest::certificate().is_some())?;
        let entered = network[Place::Control].enter()?;
        let servers = Servers::start(&network)?;
        let certificate = match guest::certificate() {
            Some(certificate) => certificate,
            None => {
                lease.start_plane().map(|()| ControlPlane::certificate(&lease.control().sandbox))?
            }
        };
        let api = Api::connect(&certificate, &sandbox)?;
        let lab = Self {
            api,
            pods,
            certificate,
            _servers: servers,
            _entered: entered,
            network,
            sandbox,
            lease,
        };
        lab.populate()?;
        lab.await_network()?;
        Ok(lab)
    }

    /// More nodes and pods with the same addresses, for another proxy. From now on they, and no
    /// others, reach this lab's API server. Drop twins before their lab.
    pub fn twin(&self, pods: PodNetwork) -> Result<Self> {
        let (lease, sandbox) = (Lease::take(false)?, Sandbox::create()?);
        let network = Network::build(&sandbox, &lease.control().host, pods, true)?;
        let routes =
            Place::NODES.map(|it| format!("route add {} dev twin\n", it.address(Family::V4)));
        self[Place::Control].sh("ip link del twin || true")?;
        self[Place::Control].ip(&format!(
            "link add twin up type veth peer name twin netns {}\n{}",
            network[Place::Control].pid(),
            routes.concat()
        ))?;
        network[Place::Control].ip(&format!("link set twin master {} up", network::BRIDGE))?;
        let twin = Self {
            _entered: self[Place::Control].enter()?,
            api: Api::connect(&self.certificate, &sandbox)?,
            pods,
            certificate: self.certificate.clone(),
            _servers: Servers::start(&network)?,
            network,
            sandbox,
            lease,
        };
        twin.await_network().map(|()| twin)
    }

    /// Removes an earlier lab's Services, slices, pods, Nodes and Events, and makes this one's Nodes.
    pub fn populate(&self) -> Result<()> {
        let namespace = json!({"apiVersion": "v1", "kind": "Namespace"});
        self.api.apply(&format!("/api/v1/namespaces/{}", objects::NAMESPACE), &namespace)?;
        let account = json!({"apiVersion": "v1", "kind": "ServiceAccount"});
        self.api.apply("/api/v1/namespaces/lab/serviceaccounts/default", &account)?;
        for node in Place::NODES {
            let _ = self
                .api
                .patch(&objects::node_path(node), &json!({"metadata": {"finalizers": null}}));
        }
        for collection in [
            objects::SERVICES,
            objects::SLICES,
            "/api/v1/nodes",
            "/api/v1/namespaces/default/events",
            "/api/v1/namespaces/lab/events",
            "/api/v1/namespaces/lab/pods?gracePeriodSeconds=0",
        ] {
            self.api.delete(collection)?;
        }
        self.api.grant("socklb", &objects::agent_rules())?;
        self.api.grant(
            "kube-proxy",
            &json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}]),
        )?;
        Place::NODES
            .into_iter()
            .try_for_each(|node| self.api.create("/api/v1/nodes", &objects::node(node)).map(drop))
    }

    /// Node-c, which has no pods, for the routed pod network.
    pub fn add_third_node(&self) -> Result<()> {
        self.network.add_third_node(&self.sandbox)?;
        self.api.create("/api/v1/nodes", &objects::node(Place::NodeC)).map(drop)
    }

    fn await_network(&self) -> Result<()> {
        for (family, to) in
            Family::BOTH.into_iter().flat_map(|family| Place::PODS.map(|to| (family, to)))
        {
            let backend = (to.address(family), traffic::PORT).into();
            patiently("the pod network", || {
                traffic::ask_tcp(&self[Place::A1], backend, Duration::from_millis(200))
            })?;
        }
        Ok(())
    }

    pub fn control_plane(&self) -> Result<&ControlPlane> {
        self.lease.keep();
        self.lease
            .control()
            .plane
            .as_ref()
            .context("a guest cannot reach the control plane's processes")
    }

    /// Kills the API server. etcd keeps the cluster.
    pub fn stop_api_server(&self) -> Result<()> {
        self.control_plane()?.stop_api_server();
        Ok(())
    }

    pub fn start_api_server(&self) -> Result<()> {
        self.control_plane()?
            .start_api_server(&self[Place::Control], &self.lease.control().sandbox)?;
        self.api.await_ready()
    }

    /// Restarts the control plane. Meanwhile it runs `script` in the folder that has etcd's data in `etcd`.
    pub fn with_control_plane_down(&self, script: &str) -> Result<()> {
        self.stop_api_server()?;
        let sandbox = &self.lease.control().sandbox;
        self.control_plane()?.without_etcd(&self[Place::Control], sandbox, script)?;
        self.start_api_server()
    }

    /// Writes `user`'s certificate and key as plain `openssl x509 -req` makes them.
    pub fn certify(&self, user: &str, certificate: &Path, key: &Path) -> Result<()> {
        let script = format!(
            "cd '{}'; openssl req -new -newkey rsa:2048 -nodes -subj /CN={user} -keyout '{}' 2>/dev/null |
             openssl x509 -req -CA clients.crt -CAkey accounts.key -set_serial 1 -out '{}' 2>/dev/null",
            self.lease.control().sandbox.directory.display(),
            key.display(),
            certificate.display()
        );
        self[Place::Control].sh(&script).map(drop)
    }

    /// The API server's, which is its own authority.
    pub fn api_certificate(&self) -> &Path {
        &self.certificate
    }

    /// Makes both nodes drop what conntrack calls invalid, as Calico does.
    pub fn drop_invalid_packets(&self) -> Result<()> {
        let chain = |hook| {
            format!(
                "chain {hook} {{\ntype filter hook {hook} priority -1\nct state invalid drop\n}}\n"
            )
        };
        let table = format!("table inet strict {{\n{}{}}}", chain("input"), chain("forward"));
        Place::NODES.into_iter().try_for_each(|node| self[node].nft(&table))
    }

    /// Pulls a node's cable, or plugs it in again. Its Node and its endpoints stay as they are.
    pub fn set_connected(&self, node: Place, is_connected: bool) -> Result<()> {
        self[Place::Control]
            .ip(&format!("link set {node} {}", if is_connected { "up" } else { "down" }))
    }

    pub fn start_scheduler(&self) -> Result<Process> {
        let mut scheduler = self[Place::Control].command("kube-scheduler");
        scheduler
            .args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"])
            .arg(self.kubeconfig("admin"));
        Process::spawn(scheduler, self.sandbox.log("kube-scheduler"))
    }

    /// Those that a DaemonSet and a Job need.
    pub fn start_controllers(&self) -> Result<Process> {
        self.lease.keep();
        let mut manager = self[Place::Control].command("kube-controller-manager");
        manager
            .arg("--controllers=daemonset,job,garbagecollector,serviceaccount,root-ca-cert-publisher")
            .args(["--leader-elect=false", "--secure-port=0", "--kubeconfig"])
            .args([self.kubeconfig("admin").as_path(), "--root-ca-file".as_ref(), &self.certificate])
            // It would make this one on the machine.
            .arg("--flex-volume-plugin-dir")
            .arg(self.sandbox.directory.join("plugins"));
        Process::spawn(manager, self.sandbox.log("kube-controller-manager"))
    }

    /// Runs a script in the checkout as the cluster's administrator, with kubectl and helm.
    pub fn administer(&self, script: &str) -> Result<String> {
        self.lease.keep();
        let (home, kubeconfig) = (self.sandbox.directory.display(), self.kubeconfig("admin"));
        self[Place::Control].sh(&format!(
            "export HOME='{home}' KUBECONFIG='{}' no_proxy='*' NO_PROXY='*'; cd '{CHECKOUT}'\n{script}",
            kubeconfig.display()
        ))
    }

    /// For `admin`, `socklb` or `kube-proxy`.
    pub fn kubeconfig(&self, user: &str) -> PathBuf {
        api::kubeconfig_path(&self.sandbox, user)
    }
}

impl Index<Place> for Lab {
    type Output = Host;

    fn index(&self, place: Place) -> &Host {
        &self.network[place]
    }
}

/// A binary that xtask has built.
pub fn built(variable: &str) -> Result<PathBuf> {
    let path = std::env::var_os(variable).with_context(|| {
        format!("{variable} is not set; use `cargo xtask test` or `cargo xtask demo`")
    })?;
    Ok(std::path::absolute(path)?)
}
