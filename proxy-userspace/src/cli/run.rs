use std::{path::PathBuf, time::Duration};

use anyhow::{Result, ensure};
use clap::{
    ArgAction, Args,
    builder::{PossibleValuesParser, TypedValueParser},
    value_parser,
};
use ipnet::IpNet;
use procfs::{Current as _, Meminfo};
use proxy_common::{Balance, Forwarding, OutlierDetection};
use tracing::warn;

use super::{
    flags::{Cluster, Places, Taint},
    kube_proxy::KubeProxy,
    logging::Logging,
};
use crate::{
    agent::{self, Settings, SocketLb, Source, TaintPolicy, TerminationLog},
    cluster::facts::{Annotated, Annotation},
    datapath::FlowLimit,
    host::{
        node_ports::{AddressRule, NodePortAddresses},
        topology::{Modes, Names, NetworkSettings},
    },
    plan::{Size, node_seed},
};

/// Balance this node's Services. The datapath goes on serving after the agent exits
#[derive(Args)]
#[command(after_help = "\
Example:
  socklb run --config /var/lib/kube-proxy/config.conf --hostname-override worker-1
  socklb run --from-file services.yaml

Exit codes: 0 stopped by a signal, 1 cannot start, 2 usage, 3 another agent runs, 4 a task was stuck")]
pub struct Run {
    #[command(flatten)]
    cluster: Cluster,

    #[command(flatten)]
    kube_proxy: KubeProxy,

    /// Serve the Services and EndpointSlices in this file or folder, with no cluster, and follow edits
    #[arg(long, value_name = "PATH", conflicts_with_all = ["kubeconfig", "master"])]
    from_file: Option<PathBuf>,

    #[command(flatten)]
    places: Places,

    /// The node addresses that have NodePorts: ranges, primary, localhost or all [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    nodeport_addresses: Vec<AddressRule>,

    /// Serve only the externalIPs in these ranges, or none [default: all]
    #[arg(long, value_name = "LIST", value_parser = ranges)]
    external_ip_ranges: Option<Box<[IpNet]>>,

    /// The interfaces that outside clients come in by. A name may end in *, and !NAME is never hooked [default: detected]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = interface)]
    interfaces: Vec<String>,

    /// Whose sockets are balanced inside connect(). The rest take the packet path
    #[arg(long, value_name = "MODE", default_value = "auto")]
    socket_lb: SocketLb,

    /// What to do about a backend that does not answer this node's clients
    #[arg(long, value_name = "MODE", default_value = "eject", value_parser = mode::<OutlierDetection>())]
    outlier_detection: OutlierDetection,

    /// How a new connection's backend is picked. With a hash, every node picks the same [default: random]
    #[arg(long, value_name = "MODE", value_parser = mode::<Balance>())]
    balance: Option<Balance>,

    /// How outside clients reach backends on other nodes. direct and dsr bypass this node's firewall
    #[arg(long, value_name = "MODE", default_value = "stack", value_parser = mode::<Forwarding>())]
    forwarding: Forwarding,

    /// Keep metrics of connections and failures for up to this many Services, with 7 series each
    #[arg(long, value_name = "COUNT", default_value_t = 0, value_parser = value_parser!(u16).range(..=5000))]
    service_metrics: u16,

    /// How long a change, a failure or a stuck task may last before the agent counts as dead
    #[arg(long, value_name = "DURATION", default_value = "30s", value_parser = health_timeout)]
    health_timeout: Duration,

    /// Whether to taint the node while it cannot serve
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set, num_args = 0..=1, default_missing_value = "true")]
    taint_node: bool,

    #[command(flatten)]
    taint: Taint,

    /// Where to write why the agent failed [default: /dev/termination-log, if it exists]
    #[arg(long, value_name = "FILE")]
    termination_log: Option<PathBuf>,

    /// Lowers the number of frontends that the tables may grow to
    #[arg(long, value_name = "COUNT", default_value_t = Size::LIMIT.frontends as u32, value_parser = value_parser!(u32).range(1..=Size::LIMIT.frontends as i64))]
    max_frontends: u32,

    /// Lowers the number of backends that the tables may grow to
    #[arg(long, value_name = "COUNT", default_value_t = Size::LIMIT.backends as u32, value_parser = value_parser!(u32).range(1..=Size::LIMIT.backends as i64))]
    max_backends: u32,

    /// How many connections the packet path can hold [default: one for every 60 KiB of memory]
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u32).range(i64::from(*FlowLimit::RANGE.start())..=i64::from(*FlowLimit::RANGE.end())))]
    max_flows: Option<u32>,

    #[command(flatten)]
    logging: Logging,
}

impl Run {
    pub fn execute(mut self) -> Result<()> {
        let termination_log = TerminationLog(self.termination_log);
        let honoured = (self.kube_proxy.read())
            .and_then(|honoured| {
                ensure!(
                    self.forwarding != Forwarding::Dsr || self.from_file.is_none(),
                    "--forwarding=dsr needs the cluster's Nodes, which --from-file lacks; use direct"
                );
                ensure!(
                    self.forwarding != Forwarding::Dsr || !honoured.nat.masquerade_all,
                    "--forwarding=dsr shows backends their clients, which masqueradeAll forbids; remove one of them"
                );
                Ok(honoured)
            })
            .inspect_err(|cause| termination_log.write(&format!("socklb cannot start: {cause}")))?;
        self.logging.or_as_in(&honoured).start();
        honoured.warnings.iter().for_each(|warning| warn!("{warning}"));
        honoured.fill(&mut self.cluster, &mut self.places);
        if self.from_file.is_none() && !self.cluster.api.is_given() {
            warn!(
                "the API server will be looked for at its ClusterIP, which nothing serves on a node that has just booted; set --master"
            );
        }
        if honoured.nat.masquerade_all && self.socket_lb == SocketLb::All {
            warn!(
                "under --socket-lb=all, masqueradeAll does not apply to pods' sockets; remove one of them"
            );
        }
        let node_ports = honoured.node_ports(self.nodeport_addresses);
        let node_name = self.cluster.node_name()?;
        let modes = Modes {
            balance: self.balance.or(honoured.balance).unwrap_or_default(),
            forwarding: self.forwarding,
            node_seed: node_seed(&node_name),
        };
        let settings = Settings {
            source: self
                .from_file
                .map_or_else(|| Source::Api(self.cluster.api.access()), Source::Files),
            node_name,
            health_address: self.places.addresses().health,
            metrics_address: self.places.addresses().metrics,
            cgroup_root: self.places.cgroup_root,
            pin_dir: self.places.pins.pin_dir,
            health_timeout: self.health_timeout,
            limit: Size {
                frontends: self.max_frontends as usize,
                backends: self.max_backends as usize,
            },
            flows: self.max_flows.map_or_else(
                || FlowLimit::for_memory(Meminfo::current().map_or(0, |it| it.mem_total)),
                FlowLimit,
            ),
            network: NetworkSettings {
                interfaces: Names(self.interfaces),
                no_loopback: !honoured.has_loopback_node_ports(&node_ports),
                node_ports: NodePortAddresses(node_ports),
                primary: honoured.primary_address(),
                nat: honoured.nat.clone(),
                modes,
            },
            external_ip_ranges: honoured
                .no_external_ips
                .then(Box::default)
                .or(self.external_ip_ranges),
            socket_lb: self.socket_lb,
            outlier_detection: self.outlier_detection,
            service_metrics: self.service_metrics.into(),
            taint: TaintPolicy { enabled: self.taint_node, key: self.taint.taint_key },
            termination_log,
        };
        match agent::run(settings)? {}
    }
}

/// For a flag that has its annotation's values.
fn mode<T: Annotated + Default + Send + Sync>() -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(T::VALUES.iter().map(|value| value.word()))
        .map(|word| Annotation::parse(Some(&word)).value().unwrap_or_default())
}

fn ranges(text: &str) -> Result<Box<[IpNet]>, String> {
    let ranges = text.split(',').filter(|_| text != "none");
    ranges
        .map(|range| {
            range
                .trim()
                .parse()
                .map_err(|_| "give ranges such as 192.0.2.0/24,2001:db8::/64, or none".into())
        })
        .collect()
}

fn interface(text: &str) -> Result<String, String> {
    let pattern = text.strip_prefix('!').unwrap_or(text);
    let name = pattern.strip_suffix('*').unwrap_or(pattern);
    let valid =
        !pattern.is_empty() && name.len() < libc::IFNAMSIZ && !name.contains(['*', '/', ' ']);
    valid
        .then(|| text.to_owned())
        .ok_or_else(|| "give names as `ip link` shows them, such as eth0,bond*".into())
}

fn health_timeout(text: &str) -> Result<Duration, String> {
    // The kernel is checked twice a second, and a few checks must fit.
    let allowed = Duration::from_secs(2)..=Duration::from_secs(3600);
    humantime::parse_duration(text)
        .ok()
        .filter(|timeout| allowed.contains(timeout))
        .ok_or_else(|| "give a time from 2s to 1h, such as 30s".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flags_that_would_fail_later_are_refused_at_once() {
        assert!(health_timeout("30").is_err() && health_timeout("1s").is_err());

        assert!(ranges("10.0.0.1").is_err() && ranges("").is_err() && interface("e*0").is_err());
    }
}
