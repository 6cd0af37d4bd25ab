//! The flags that several commands share.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context as _, Result};
use clap::Args;

use crate::{
    cluster::client::ApiAccess,
    host::kube_proxy::{HEALTH_PORT, METRICS_PORT, ProxyPorts},
};

pub const PIN_DIR: &str = "/sys/fs/bpf/socklb";
/// How the help shows a [`Filter`](crate::survey::selection::Filter).
pub const FILTER: &str = "[pod/]NAMESPACE/NAME|ADDRESS[:PORT]|:PORT";

#[derive(Args)]
pub struct Pins {
    /// Directory on a BPF file system that holds every pinned map and link, for one agent
    #[arg(long, value_name = "DIR", default_value = PIN_DIR)]
    pub pin_dir: PathBuf,
}

#[derive(Args)]
pub struct Api {
    /// Where the API server is and how to log in [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// The API servers' URLs, addresses or host names, in place of the kubeconfig's. One that fails gives way to the next
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = server)]
    pub master: Vec<http::Uri>,
}

impl Api {
    pub fn is_given(&self) -> bool {
        self.kubeconfig.is_some() || !self.master.is_empty()
    }

    pub fn access(&self) -> ApiAccess {
        ApiAccess { kubeconfig: self.kubeconfig.clone(), servers: self.master.clone() }
    }
}

#[derive(Args)]
pub struct Cluster {
    #[command(flatten)]
    pub api: Api,

    /// This node's name in the cluster [default: the host name]
    #[arg(long, value_name = "NAME", value_parser = node_name)]
    pub hostname_override: Option<String>,
}

impl Cluster {
    pub fn node_name(&self) -> Result<String> {
        self.hostname_override.clone().map_or_else(host_name, Ok)
    }
}

#[derive(Args)]
pub struct Taint {
    /// The key of the NoSchedule taint on a node that cannot serve
    #[arg(long, value_name = "KEY", default_value = "socklb/unavailable", value_parser = taint_key)]
    pub taint_key: String,
}

/// What the agent uses on the node.
#[derive(Args)]
pub struct Places {
    /// Where /healthz, /livez and /readyz are served [default: 0.0.0.0:10256]
    #[arg(long, value_name = "IP[:PORT]", value_parser = |text: &str| address(text, HEALTH_PORT))]
    pub healthz_bind_address: Option<SocketAddr>,

    /// Where /metrics and /proxyMode are served [default: 127.0.0.1:10249]
    #[arg(long, value_name = "IP[:PORT]", value_parser = |text: &str| address(text, METRICS_PORT))]
    pub metrics_bind_address: Option<SocketAddr>,

    /// The cgroup v2 directory that the socket hooks attach to [default: the node's root]
    #[arg(long, value_name = "DIR")]
    pub cgroup_root: Option<PathBuf>,

    #[command(flatten)]
    pub pins: Pins,
}

impl Places {
    pub fn addresses(&self) -> ProxyPorts {
        ProxyPorts {
            health: self
                .healthz_bind_address
                .unwrap_or((Ipv4Addr::UNSPECIFIED, HEALTH_PORT).into()),
            metrics: self
                .metrics_bind_address
                .unwrap_or((Ipv4Addr::LOCALHOST, METRICS_PORT).into()),
        }
    }
}

pub fn host_name() -> Result<String> {
    let name =
        nix::unistd::gethostname().context("cannot read the host name; set --hostname-override")?;
    node_name(&name.to_string_lossy())
        .map_err(anyhow::Error::msg)
        .with_context(|| format!("the host name {name:?} is no node name; set --hostname-override"))
}

/// Trimmed and lower-cased, as the kubelet and kube-proxy do.
pub fn node_name(text: &str) -> Result<String, String> {
    let name = text.trim().to_ascii_lowercase();
    is_name(&name, 253, "-.")
        .then_some(name)
        .ok_or_else(|| "use letters, digits, '-' and '.', as `kubectl get nodes` shows it".into())
}

fn is_name(text: &str, longest: usize, punctuation: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.len() <= longest
        && text.starts_with(plain)
        && text.ends_with(plain)
        && text.chars().all(|c| plain(c) || punctuation.contains(c))
}

fn taint_key(text: &str) -> Result<String, String> {
    let (prefix, name) = text.split_once('/').unwrap_or(("none", text));
    let valid = is_name(prefix, 253, "-.")
        && prefix == prefix.to_ascii_lowercase()
        && is_name(name, 63, "-._");
    valid.then(|| text.to_owned()).ok_or_else(|| {
        "give only the key, such as example.com/no-proxy, with no value or effect".into()
    })
}

fn server(text: &str) -> Result<http::Uri, String> {
    let text = text.trim();
    let url = if text.contains("://") { text.parse() } else { format!("https://{text}").parse() };
    // A port that is no number would otherwise count as none.
    let has_sound_port = |url: &http::Uri| {
        url.port().is_some() || url.authority().is_some_and(|it| it.as_str().ends_with(it.host()))
    };
    url.ok()
        .filter(|url: &http::Uri| matches!(url.scheme_str(), Some("http" | "https")))
        .filter(has_sound_port)
        .ok_or_else(|| "give an API server's own address, such as 10.0.0.1:6443, [fd00::1]:6443 or https://api.example".into())
}

pub fn address(text: &str, default_port: u16) -> Result<SocketAddr, String> {
    text.parse()
        .or_else(|_| text.trim_matches(['[', ']']).parse().map(|ip: IpAddr| SocketAddr::new(ip, default_port)))
        .map_err(|_| format!("give an IP address and perhaps a port, such as 0.0.0.0:{default_port} or [::]:{default_port}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_take_what_kube_proxy_takes() {
        assert_eq!(node_name(" Worker-1.Example \n").unwrap(), "worker-1.example");
        assert_eq!(address("::1", 9).unwrap(), "[::1]:9".parse().unwrap());
        assert_eq!(address("10.0.0.1:5", 9).unwrap(), "10.0.0.1:5".parse().unwrap());
        assert_eq!(server("api.example:6443").unwrap(), "https://api.example:6443");
    }

    #[test]
    fn flags_that_would_fail_later_are_refused_at_once() {
        assert!(node_name("a,metadata.name=b").is_err() && node_name("").is_err());
        assert!(address("localhost:80", 9).is_err() && server("ftp://x").is_err());
        assert!(["api:64x3", "fd00::1", "<API-SERVER>", ""].iter().all(|it| server(it).is_err()));
        assert!(taint_key("socklb/unavailable:NoSchedule").is_err() && taint_key("a/b/c").is_err());
    }
}
