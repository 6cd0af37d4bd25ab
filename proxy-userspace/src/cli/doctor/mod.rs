mod cluster;
mod findings;
mod node;

use anyhow::Result;
use clap::Args;

use self::{
    cluster::Listed,
    findings::{Findings, Level},
};
use super::{
    flags::{Cluster, PIN_DIR, Places},
    kube_proxy::KubeProxy,
    output::{Format, Found, some_of},
};
use crate::control::{self, AgentReport, Query};

/// Try all that the agent needs, and look for what gets in its way. It changes nothing
#[derive(Args)]
#[command(after_help = "\
Example:
  socklb doctor --kubeconfig /etc/kubernetes/admin.conf

Flags that are left out take a running agent's values. Without credentials, it leaves the API untried.

Exit codes: 0 nothing would stop the agent, though there may be warnings, 2 usage, 5 something would")]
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
    fn borrow(&mut self, agent: AgentReport) {
        fn fill<T: PartialEq>(flag: &mut T, default: &T, agents: T) {
            if flag == default {
                *flag = agents;
            }
        }
        let Self { cluster, places, .. } = self;
        if !cluster.api.is_given() {
            cluster.api.kubeconfig = agent.kubeconfig.filter(|it| it.exists());
            if cluster::can_log_in(cluster) {
                cluster.api.master = agent.servers.iter().flat_map(|it| it.parse()).collect();
            }
        }
        fill(&mut cluster.hostname_override, &None, Some(agent.node));
        fill(&mut places.healthz_bind_address, &None, Some(agent.health_address));
        fill(&mut places.metrics_bind_address, &None, Some(agent.metrics_address));
        fill(&mut places.cgroup_root, &None, agent.cgroup_root.filter(|it| it.exists()));
        if agent.pin_dir.exists() {
            fill(&mut places.pins.pin_dir, &PIN_DIR.into(), agent.pin_dir);
        }
    }

    pub fn execute(mut self) -> Result<Found> {
        let mut found = Findings::default();
        let honoured = (self.kube_proxy.read())
            .inspect_err(|error| found.note("settings", Level::Fail, &error.to_string()))
            .unwrap_or_default();
        honoured.warnings.iter().for_each(|warning| found.note("settings", Level::Warn, warning));
        honoured.fill(&mut self.cluster, &mut self.places);
        let agent = control::ask::<AgentReport>(&Query::Report).ok();
        let serves_files = agent.as_ref().is_some_and(|it| it.serves_files);
        agent.iter().flat_map(unanswered).for_each(|it| found.note("backends", Level::Warn, &it));
        agent.into_iter().for_each(|agent| self.borrow(agent));
        node::kernel(&mut found, &self.places);
        node::ports(&mut found, &self.places);
        let mut listed = Listed::default();
        if cluster::can_log_in(&self.cluster) {
            listed = cluster::examine(&mut found, &self.cluster);
        } else {
            let untried = "not tried, since there are no credentials here; set --kubeconfig, or run this in the agent's pod";
            found.warn(
                "API server",
                (!serves_files).then(|| untried.into()),
                "the agent serves files, and needs none",
            );
        }
        node::network(&mut found, &self.places, listed.served(), &honoured.nat.conntrack);
        let conclusion = found.conclude();
        self.format.show(&found, Findings::write)?;
        Ok(conclusion)
    }
}

/// What a running agent has seen of real traffic, which no trial here would show.
fn unanswered(agent: &AgentReport) -> Option<String> {
    let reach = agent.checks.iter().find(|check| check.name == "reach" && !check.ok);
    let outliers = (!agent.outliers.is_empty()).then(|| some_of(&agent.outliers, 2));
    reach.map(|check| check.reason.clone()).or(outliers)
}
