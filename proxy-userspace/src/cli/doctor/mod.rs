mod cluster;
mod findings;
mod forwarding_mode;
mod network;
mod node;
mod routes;

use anyhow::Result;
use clap::Args;

use self::{
    findings::{Findings, Level},
    network::Services,
};
use super::{
    flags::{Cluster, PIN_DIR, Places},
    kube_proxy::KubeProxy,
    output::{Format, Found, some_of},
};
use crate::{
    control::{self, AgentReport, Query, Unanswered},
    datapath::Inspection,
    plan::endpoints::Scope,
};

/// Try all that the agent needs, and look for what gets in its way. It changes nothing
#[derive(Args)]
#[command(after_help = "\
Example:
  socklb doctor --kubeconfig /etc/kubernetes/admin.conf

Flags that are left out take a running agent's values. Without credentials, it leaves the API untried.

Exit codes: 0 nothing would stop the agent or its Services, though there may be warnings, 2 usage, 5 something would")]
pub struct Doctor {
    #[command(flatten)]
    cluster: Cluster,
    #[command(flatten)]
    kube_proxy: KubeProxy,
    #[command(flatten)]
    places: Places,
    #[command(flatten)]
    format: Format,
}

impl Doctor {
    /// The agent's paths count where they exist, since it may have other mounts.
    fn borrow(&mut self, agent: &AgentReport) {
        fn fill<T: PartialEq>(flag: &mut T, default: &T, agents: T) {
            if flag == default {
                *flag = agents;
            }
        }
        let Self { cluster, places, .. } = self;
        if !cluster.api.is_given() {
            cluster.api.kubeconfig = agent.kubeconfig.clone().filter(|it| it.exists());
            if cluster::can_log_in(cluster) {
                cluster.api.master = agent.servers.iter().flat_map(|it| it.parse()).collect();
            }
        }
        fill(&mut cluster.hostname_override, &None, Some(agent.node.clone()));
        fill(&mut places.healthz_bind_address, &None, Some(agent.health_address));
        fill(&mut places.metrics_bind_address, &None, Some(agent.metrics_address));
        fill(&mut places.cgroup_root, &None, agent.cgroup_root.clone().filter(|it| it.exists()));
        if agent.pin_dir.exists() {
            fill(&mut places.pins.pin_dir, &PIN_DIR.into(), agent.pin_dir.clone());
        }
    }

    pub fn execute(mut self) -> Result<Found> {
        let mut found = Findings::default();
        let honoured = (self.kube_proxy.read())
            .inspect_err(|error| found.note("settings", Level::Fail, &error.to_string()))
            .unwrap_or_default();
        honoured.warnings.iter().for_each(|warning| found.note("settings", Level::Warn, warning));
        honoured.fill(&mut self.cluster, &mut self.places);
        let agent = control::ask::<AgentReport>(&Query::Report);
        examine_agent(&mut found, &agent);
        let agent = agent.ok();
        agent.iter().for_each(|agent| self.borrow(agent));
        node::kernel(&mut found, &self.places);
        node::ports(&mut found, &self.places, agent.as_ref());
        let mut listed = None;
        if cluster::can_log_in(&self.cluster) {
            listed = cluster::examine(&mut found, &self.cluster);
        } else {
            let untried = "not tried, since there are no credentials here; set --kubeconfig, or run this in the agent's pod";
            found.warn(
                "API server",
                (!agent.is_some_and(|it| it.serves_files)).then(|| untried.into()),
                "the agent serves files, and needs none",
            );
        }
        let services = listed.map(cluster::Listed::services).or_else(|| self.served_here());
        routes::examine(&mut found, services.as_ref().and_then(|it| it.endpoints.as_deref()));
        network::examine(&mut found, &self.places, services, &honoured.nat.conntrack);
        if let Ok(Some(datapath)) = Inspection::open(&self.places.pins.pin_dir) {
            forwarding_mode::examine(&mut found, &datapath);
        }
        let conclusion = found.conclude();
        self.format.show(&found, Findings::write)?;
        Ok(conclusion)
    }

    fn served_here(&self) -> Option<Services> {
        let datapath = Inspection::open(&self.places.pins.pin_dir).ok()??;
        let served = datapath.served().ok().filter(|_| datapath.state().generation != 0)?;
        let endpoints = control::ask_plan(&Query::Endpoints(Scope::Sample)).ok();
        Some(Services { served, endpoints, pod_address: None })
    }
}

/// What a running agent knows of itself and of real traffic, which no trial here would show.
fn examine_agent(found: &mut Findings, agent: &Result<AgentReport, Unanswered>) {
    let agent = match agent {
        Ok(agent) => agent,
        Err(Unanswered::Absent) => return,
        Err(cause) => {
            return found.note("agent", Level::Warn, &format!("{cause}; see `socklb status`"));
        }
    };
    let failing =
        agent.checks.iter().filter(|check| (!check.ok || check.doubtful) && check.name != "node");
    let (reach, others): (Vec<_>, Vec<_>) = failing.partition(|check| check.name == "reach");
    let failure = others.first().map(|check| {
        format!("its {} check says: {}; see `socklb status`", check.name, check.reason)
    });
    found.warn("agent", failure, "one runs, and none of its checks fails");
    let outliers = (!agent.outliers.is_empty()).then(|| some_of(&agent.outliers, 2));
    if let Some(unanswered) = reach.first().map(|check| check.reason.clone()).or(outliers) {
        found.note("backends", Level::Warn, &unanswered);
    }
}
