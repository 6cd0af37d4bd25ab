//! Finds the API server, in a kubeconfig or a pod's service account.

use std::path::PathBuf;

use anyhow::{Context as _, Result};
use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig},
};

/// Where the API server is and who we are. With neither, the pod's service account is used.
#[derive(Clone, Debug)]
pub struct ApiAccess {
    pub kubeconfig: Option<PathBuf>,
    /// In place of the kubeconfig's.
    pub servers: Vec<http::Uri>,
}

impl ApiAccess {
    pub(super) async fn config(&self) -> Result<Config> {
        let mut config = match (&self.kubeconfig, self.servers.first()) {
            (Some(path), _) => {
                let unusable = || format!("cannot use {}; check --kubeconfig", path.display());
                let file = Kubeconfig::read_from(path).with_context(unusable)?;
                Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
                    .await
                    .with_context(unusable)?
            }
            (None, Some(master)) => {
                Config::incluster_dns().unwrap_or_else(|_| Config::new(master.clone()))
            }
            (None, None) => Config::incluster().context(
                "cannot find the API server outside a pod; set --kubeconfig or --master",
            )?,
        };
        let agent = http::HeaderValue::from_static(concat!("socklb/", env!("CARGO_PKG_VERSION")));
        config.headers.push((http::header::USER_AGENT, agent));
        Ok(config)
    }
}
