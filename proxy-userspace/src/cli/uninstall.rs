use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Args;
use futures_util::{StreamExt as _, stream};

use super::{
    flags::{Api, Taint, node_name},
    output::print,
};
use crate::{
    cluster::uninstall::{Outcome, Uninstaller, Wanted},
    escape::Escaped,
};

const AT_ONCE: usize = 50;

/// Run `socklb cleanup` on nodes through a pod on each, and clear their condition and taint
#[derive(Args)]
#[command(after_help = "\
Example, as the chart's cleanup Job runs it:
  socklb uninstall --master 10.0.0.1:6443 --node worker-1

Exit codes: 0 each node was cleaned, was kept for its agent, or runs no pod and has no sign of socklb, 1 some node was not cleaned, 2 usage")]
pub struct Uninstall {
    #[command(flatten)]
    api: Api,

    /// The nodes to clean [default: all that the pod's nodeSelector matches, and no DaemonSet of agents does]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = node_name)]
    node: Vec<String>,

    /// The PodTemplate, in the current namespace, whose pod cleans one node
    #[arg(long, value_name = "NAME", default_value = "socklb-cleanup")]
    pod_template: String,

    /// How long each node may take
    #[arg(long, value_name = "DURATION", default_value = "2m", value_parser = humantime::parse_duration)]
    timeout: Duration,

    #[command(flatten)]
    taint: Taint,
}

impl Uninstall {
    pub fn execute(self) -> Result<()> {
        self.api.access().once(async |client| {
            let uninstaller = &Uninstaller::new(
                client,
                &self.pod_template,
                self.taint.taint_key,
                self.timeout,
            )
            .await?;
            if !uninstaller.sees_daemonsets() {
                print("This account may not list DaemonSets, so only a running agent keeps its node; use this release's chart.\n")?;
            }
            let takes_all = self.node.is_empty();
            let nodes = if takes_all { uninstaller.nodes().await? } else { self.node };
            let clean = async |node: String| (uninstaller.clean(&node).await, node);
            let mut outcomes = stream::iter(nodes).map(clean).buffer_unordered(AT_ONCE);
            let mut failed = Vec::new();
            while let Some((outcome, node)) = outcomes.next().await {
                let said = match outcome {
                    Ok(Outcome::Cleaned) => "cleaned".into(),
                    Ok(Outcome::Unmarked(cause)) => {
                        format!("skipped, as it has no sign of socklb: {cause:#}")
                    }
                    Err(cause) if takes_all && cause.is::<Wanted>() => format!("kept: {cause}"),
                    Err(cause) => {
                        failed.push(node.clone());
                        format!("FAILED: {cause:#}")
                    }
                };
                print(&format!("{}\n", Escaped(&format!("{node}: {said}"))))?;
            }
            ensure!(
                failed.is_empty(),
                "hooks may be left on {}; run this again once each is up and has no agent",
                super::output::some_of(&failed, 10)
            );
            Ok(())
        })
    }
}
