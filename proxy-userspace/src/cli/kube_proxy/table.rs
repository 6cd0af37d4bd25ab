//! Every setting of kube-proxy's, and what socklb makes of it. docs/configuration.md has the same
//! table, and a test keeps the two alike.

use std::net::IpAddr;

use ipnet::IpNet;
use proxy_common::Balance;

use super::{
    honoured::{Honoured, Mode},
    setting::{
        Kept,
        Kind::{self, Bool, Number, Text, Time},
        Rule, Setting,
    },
};
use crate::{
    cli::flags,
    host::{
        kube_proxy::{HEALTH_PORT, METRICS_PORT},
        nat::DetectLocal,
    },
};

const fn setting(field: &'static str, flag: &'static str, kind: Kind, rule: Rule) -> Setting {
    Setting { field, flag, is_ours: false, kind, rule }
}

const fn ours(field: &'static str, flag: &'static str, rule: Rule) -> Setting {
    Setting { is_ours: true, ..setting(field, flag, Text, rule) }
}

const fn warned(usual: &'static [&'static str], why: &'static str) -> Rule {
    Rule::Warned { usual, why }
}

const fn fatal(harmless: &'static [&'static str], why: &'static str) -> Rule {
    Rule::Fatal { harmless, why }
}

fn keep<T>(place: &mut T, value: T) -> Kept {
    *place = value;
    Ok(None)
}

fn count(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| "give a whole number that is not negative".into())
}

fn seconds(milliseconds: &str) -> Result<u32, String> {
    count(milliseconds).map(|it| it / 1000).map_err(|_| "give a time of at most 49 days".into())
}

pub const FEATURE_GATES: &str = "featureGates";

fn feature_gates(it: &mut Honoured, text: &str) -> Kept {
    let mut warning = None;
    for gate in text.split(',').filter(|gate| !gate.is_empty()) {
        let (name, value) = gate.split_once('=').ok_or("give NAME=true or NAME=false for each")?;
        let is_on = Bool.normal(value.trim())? == "true";
        match name.trim() {
            "AllowServiceExternalIPs" => it.no_external_ips = !is_on,
            _ => warning = Some("only AllowServiceExternalIPs has an effect on socklb"),
        }
    }
    Ok(warning)
}

fn mode(it: &mut Honoured, text: &str) -> Kept {
    match text {
        "iptables" => keep(&mut it.mode, Mode::Iptables),
        "nftables" => keep(&mut it.mode, Mode::Nftables),
        "ipvs" => keep(&mut it.mode, Mode::Ipvs).and(Ok(Some(
            "socklb uses no IPVS, so ClusterIPs answer no ping; set iptables, and --balance in place of a hashing scheduler",
        ))),
        _ => Err("give iptables, nftables or ipvs".into()),
    }
}

/// kube-proxy gives `mh` the client's port too, and `sh` only its address.
fn scheduler(it: &mut Honoured, text: &str) -> Kept {
    match text {
        "sh" => keep(&mut it.balance, Some(Balance::SourceHash)),
        "mh" => keep(&mut it.balance, Some(Balance::FlowHash)),
        "rr" | "wrr" => Ok(None),
        _ => Ok(Some(
            "socklb has no such scheduler, and picks at random; remove it, or see --balance",
        )),
    }
}

fn bind_address(it: &mut Honoured, text: &str) -> Kept {
    let address: IpAddr = text.parse().or(Err("give an IP address, with no port"))?;
    keep(&mut it.bind_address, Some(address))
}

fn node_ports(it: &mut Honoured, text: &str) -> Kept {
    keep(&mut it.node_ports, text.split(',').map(str::parse).collect::<Result<_, _>>()?)
}

fn cluster_cidr(it: &mut Honoured, text: &str) -> Kept {
    let ranges =
        text.split(',').map(|range| range.trim().parse::<IpNet>()).collect::<Result<_, _>>();
    let ranges = ranges.or(Err("give a range such as 10.244.0.0/16, or one for each IP family"))?;
    keep(&mut it.nat.cluster_cidrs, ranges)
}

fn detect_local(it: &mut Honoured, text: &str) -> Kept {
    let mode = match text {
        "ClusterCIDR" => DetectLocal::ClusterCidr,
        "NodeCIDR" => DetectLocal::NodeCidr,
        "BridgeInterface" => DetectLocal::BridgeInterface,
        "InterfaceNamePrefix" => DetectLocal::InterfaceNamePrefix,
        _ => {
            return Err("give ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix".into());
        }
    };
    keep(&mut it.nat.detect_local, mode)
}

/// A file has the setting once for each mode, and the other is usually false.
fn masquerade_all(it: &mut Honoured, text: &str, is_for_nftables: bool) -> Kept {
    it.nat.masquerade_all |= text == "true" && is_for_nftables == (it.mode == Mode::Nftables);
    Ok(None)
}

fn log_format(it: &mut Honoured, text: &str) -> Kept {
    match text {
        "text" | "json" => keep(&mut it.json_logs, text == "json"),
        _ => Err("give text or json".into()),
    }
}

const NO_MARK: &str = "socklb marks no packet; change any rule that looks for that bit";
const NO_PERIOD: &str =
    "socklb writes each change at once and audits all the time; see --health-timeout";
const NO_IPVS: &str = "socklb uses no IPVS; remove it";
const ONE_CLIENT: &str = "socklb's API client has no such setting; remove it";
const NO_KLOG: &str = "socklb writes each line to standard error at once; see --log-level";
const NOT_HERE: &str = "socklb has no such feature; remove it";

#[rustfmt::skip]
pub static SETTINGS: &[Setting] = &[
    ours("clientConnection.kubeconfig", "kubeconfig", Rule::Honoured(|it, text| keep(&mut it.kubeconfig, Some(text.into())))),
    ours("hostnameOverride", "hostname-override", Rule::Honoured(|it, text| keep(&mut it.node_name, Some(flags::node_name(text)?)))),
    ours("healthzBindAddress", "healthz-bind-address", Rule::Honoured(|it, text| keep(&mut it.health_address, Some(flags::address(text, HEALTH_PORT)?)))),
    ours("metricsBindAddress", "metrics-bind-address", Rule::Honoured(|it, text| keep(&mut it.metrics_address, Some(flags::address(text, METRICS_PORT)?)))),
    ours("nodePortAddresses", "nodeport-addresses", Rule::Honoured(node_ports)),
    setting("mode", "proxy-mode", Text, Rule::Honoured(mode)),
    setting("ipvs.scheduler", "ipvs-scheduler", Text, Rule::Honoured(scheduler)),
    setting("bindAddress", "bind-address", Text, Rule::Honoured(bind_address)),
    setting("bindAddressHardFail", "bind-address-hard-fail", Bool, Rule::Honoured(|_, _| Ok(None))),
    setting("clusterCIDR", "cluster-cidr", Text, Rule::Honoured(cluster_cidr)),
    setting("iptables.localhostNodePorts", "iptables-localhost-nodeports", Bool, Rule::Honoured(|it, text| keep(&mut it.no_localhost, text == "false"))),
    setting("logging.format", "logging-format", Text, Rule::Honoured(log_format)),
    setting("logging.verbosity", "v", Number, Rule::Honoured(|it, text| keep(&mut it.debug_logs, count(text)? >= 4))),
    setting("conntrack.maxPerCore", "conntrack-max-per-core", Number, Rule::Honoured(|it, text| keep(&mut it.nat.conntrack.per_core, count(text)?))),
    setting("conntrack.min", "conntrack-min", Number, Rule::Honoured(|it, text| keep(&mut it.nat.conntrack.least, count(text)?))),
    setting("conntrack.tcpEstablishedTimeout", "conntrack-tcp-timeout-established", Time, Rule::Honoured(|it, text| keep(&mut it.nat.conntrack.established_seconds, seconds(text)?))),
    setting("conntrack.tcpCloseWaitTimeout", "conntrack-tcp-timeout-close-wait", Time, Rule::Honoured(|it, text| keep(&mut it.nat.conntrack.close_wait_seconds, seconds(text)?))),
    setting("conntrack.udpTimeout", "conntrack-udp-timeout", Time, Rule::Honoured(|it, text| keep(&mut it.nat.conntrack.udp_seconds, seconds(text)?))),
    setting("conntrack.udpStreamTimeout", "conntrack-udp-timeout-stream", Time, Rule::Honoured(|it, text| keep(&mut it.nat.conntrack.udp_stream_seconds, seconds(text)?))),
    setting("conntrack.tcpBeLiberal", "conntrack-tcp-be-liberal", Bool, Rule::Honoured(|it, text| keep(&mut it.nat.conntrack.is_liberal, text == "true"))),
    setting("iptables.masqueradeAll", "masquerade-all", Bool, Rule::Honoured(|it, text| masquerade_all(it, text, false))),
    setting("nftables.masqueradeAll", "masquerade-all", Bool, Rule::Honoured(|it, text| masquerade_all(it, text, true))),
    setting("detectLocalMode", "detect-local-mode", Text, Rule::Honoured(detect_local)),
    setting("detectLocal.bridgeInterface", "pod-bridge-interface", Text, Rule::Honoured(|it, text| keep(&mut it.nat.bridge_interface, text.into()))),
    setting("detectLocal.interfaceNamePrefix", "pod-interface-name-prefix", Text, Rule::Honoured(|it, text| keep(&mut it.nat.interface_prefix, text.into()))),

    setting("iptables.masqueradeBit", "iptables-masquerade-bit", Number, warned(&["14"], NO_MARK)),
    setting("nftables.masqueradeBit", "iptables-masquerade-bit", Number, warned(&["14"], NO_MARK)),
    setting("iptables.syncPeriod", "iptables-sync-period", Time, warned(&["30s"], NO_PERIOD)),
    setting("nftables.syncPeriod", "iptables-sync-period", Time, warned(&["30s"], NO_PERIOD)),
    setting("ipvs.syncPeriod", "ipvs-sync-period", Time, warned(&["30s"], NO_PERIOD)),
    setting("iptables.minSyncPeriod", "iptables-min-sync-period", Time, warned(&["1s"], NO_PERIOD)),
    setting("nftables.minSyncPeriod", "iptables-min-sync-period", Time, warned(&["1s"], NO_PERIOD)),
    setting("ipvs.minSyncPeriod", "ipvs-min-sync-period", Time, warned(&["1s"], NO_PERIOD)),
    setting("configSyncPeriod", "config-sync-period", Time, warned(&["15m"], NO_PERIOD)),
    setting("ipvs.excludeCIDRs", "ipvs-exclude-cidrs", Text, warned(&[], NO_IPVS)),
    setting("ipvs.strictARP", "ipvs-strict-arp", Bool, warned(&[], NO_IPVS)),
    setting("ipvs.tcpTimeout", "ipvs-tcp-timeout", Time, warned(&[], NO_IPVS)),
    setting("ipvs.tcpFinTimeout", "ipvs-tcpfin-timeout", Time, warned(&[], NO_IPVS)),
    setting("ipvs.udpTimeout", "ipvs-udp-timeout", Time, warned(&[], NO_IPVS)),
    setting("clientConnection.qps", "kube-api-qps", Number, warned(&["5"], ONE_CLIENT)),
    setting("clientConnection.burst", "kube-api-burst", Number, warned(&["10"], ONE_CLIENT)),
    setting("clientConnection.contentType", "kube-api-content-type", Text, warned(&["application/vnd.kubernetes.protobuf"], ONE_CLIENT)),
    setting("clientConnection.acceptContentTypes", "", Text, warned(&[], ONE_CLIENT)),
    setting("oomScoreAdj", "oom-score-adj", Number, warned(&["-999", "-998"], "the pod's priority class or the systemd unit sets that; remove it")),
    setting("logging.flushFrequency", "log-flush-frequency", Time, warned(&["5s"], NO_KLOG)),
    setting("logging.vmodule", "vmodule", Text, warned(&[], NO_KLOG)),
    setting("logging.options.json.infoBufferSize", "log-json-info-buffer-size", Text, warned(&[], NO_KLOG)),
    setting("logging.options.json.splitStream", "log-json-split-stream", Bool, warned(&[], NO_KLOG)),
    setting("logging.options.text.infoBufferSize", "log-text-info-buffer-size", Text, warned(&[], NO_KLOG)),
    setting("logging.options.text.splitStream", "log-text-split-stream", Bool, warned(&[], NO_KLOG)),
    setting(FEATURE_GATES, "feature-gates", Text, Rule::Honoured(feature_gates)),
    setting("enableProfiling", "profiling", Bool, warned(&[], NOT_HERE)),
    setting("showHiddenMetricsForVersion", "show-hidden-metrics-for-version", Text, warned(&[], NOT_HERE)),
    setting("portRange", "proxy-port-range", Text, warned(&[], NOT_HERE)),
    setting("udpIdleTimeout", "", Time, warned(&["250ms"], NOT_HERE)),
    setting("winkernel", "", Text, warned(&[], NOT_HERE)),
    setting("windowsRunAsService", "", Bool, warned(&[], NOT_HERE)),
    setting("", "boot-id-file", Text, warned(&[], NOT_HERE)),
    setting("", "machine-id-file", Text, warned(&[], NOT_HERE)),

    setting("", "cleanup", Bool, fatal(&[], "run `socklb cleanup` for socklb's hooks, or kube-proxy itself for its rules")),
    setting("", "init-only", Bool, fatal(&[], "run `socklb prepare`")),
    setting("", "write-config-to", Text, fatal(&[], "socklb writes no configuration; run kube-proxy for that")),
];
