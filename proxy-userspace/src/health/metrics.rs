//! Prometheus metrics. Only those of `--service-metrics` have labels from the cluster, and it bounds them.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::SystemTime,
};

use http::StatusCode;
use procfs::{WithCurrentSystemInfo as _, process::Process};
use prometheus_client::{
    encoding::text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use super::{
    status::View,
    verdict::{Probe, Verdict},
};
use crate::{cluster::client::Exchange, version};

type Number = Gauge<f64, AtomicU64>;
type Label = (&'static str, &'static str);
pub type OwnedLabel = (&'static str, String);
type By<const LABELS: usize, M> = Family<[Label; LABELS], M>;
type Timing<const LABELS: usize> = Family<[Label; LABELS], Histogram, fn() -> Histogram>;

pub struct Metrics {
    registry: Registry,
    pub sync_duration: Timing<1>,
    pub full_sync_duration: Timing<1>,
    pub partial_sync_duration: Timing<1>,
    pub programming_duration: Timing<1>,
    pub last_sync: By<1, Number>,
    pub last_queued: By<1, Number>,
    pub service_changes: Changes,
    pub endpoint_changes: Changes,
    pub no_local_endpoints: By<2, Gauge>,
    pub hook_attached: By<1, Gauge>,
    pub pinned: Gauge,
    pub interfaces: By<2, Gauge>,
    pub pods: By<1, Gauge>,
    pub repairs: By<1, Counter>,
    pub installs: By<1, Counter>,
    pub table_entries: By<1, Gauge>,
    pub table_capacity: By<1, Gauge>,
    pub limit_used: By<1, Number>,
    pub flows: By<1, Gauge>,
    pub map_bytes: By<1, Gauge>,
    pub decisions: By<1, Counter>,
    pub skipped: By<1, Gauge>,
    pub udp_sockets: By<1, Counter>,
    pub attempts: By<2, Counter>,
    pub outliers: By<1, Gauge>,
    pub ejections: By<1, Counter>,
    pub probes: Counter,
    pub service_connections: Family<[OwnedLabel; 2], Counter>,
    pub service_failures: Family<[OwnedLabel; 3], Counter>,
    healthz: By<1, Counter>,
    livez: By<1, Counter>,
    requests: Family<[OwnedLabel; 3], Counter>,
    request_duration: Family<[OwnedLabel; 2], Histogram, fn() -> Histogram>,
    generation: Gauge,
    generation_age: Number,
    digest: Gauge,
    api_silence: Number,
    check_ok: By<1, Gauge>,
    warnings: Gauge,
    process: ProcessMetrics,
}

pub struct Changes {
    pub total: Counter,
    pub pending: Gauge,
}

struct ProcessMetrics {
    cpu: Counter<f64, AtomicU64>,
    resident: Gauge,
    virtual_memory: Gauge,
    open_fds: Gauge,
}

fn add<M: Metric + Clone + Default>(registry: &mut Registry, name: &str, help: &str) -> M {
    let metric = M::default();
    registry.register(name, help, metric.clone());
    metric
}

fn timing<L>(
    registry: &mut Registry,
    name: &str,
    help: &str,
    new: fn() -> Histogram,
) -> Family<L, Histogram, fn() -> Histogram>
where
    L: Clone + std::hash::Hash + Eq,
    Family<L, Histogram, fn() -> Histogram>: Metric,
{
    let metric = Family::new_with_constructor(new);
    registry.register(name, help, metric.clone());
    metric
}

/// kube-proxy's buckets, so that quantiles over a mixed fleet stay right.
fn doubling() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 15))
}

fn up_to_five_minutes() -> Histogram {
    let seconds = (1..60).chain((60..120).step_by(5)).chain((120..=300).step_by(30));
    Histogram::new([0.25, 0.5].into_iter().chain(seconds.map(f64::from)))
}

fn request_buckets() -> Histogram {
    Histogram::new([0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 15.0, 30.0, 60.0])
}

impl Metrics {
    #[rustfmt::skip]
    pub fn new() -> Self {
        let mut registry = Registry::default();
        let r = &mut registry;
        add::<Number>(r, "process_start_time_seconds", "When the agent started").set(unix_time());
        let build = [("version", version::RELEASE), ("commit", version::COMMIT)];
        add::<By<2, Gauge>>(r, "socklb_build_info", "Always 1").get_or_create(&build).set(1);
        Self {
            sync_duration: timing(r, "kubeproxy_sync_proxy_rules_duration_seconds", "Time to plan and write a generation", doubling),
            full_sync_duration: timing(r, "kubeproxy_sync_full_proxy_rules_duration_seconds", "Time to install a whole datapath", doubling),
            partial_sync_duration: timing(r, "kubeproxy_sync_partial_proxy_rules_duration_seconds", "Time to write changes in place", doubling),
            programming_duration: timing(r, "kubeproxy_network_programming_duration_seconds", "Time from a change in the cluster to the kernel", up_to_five_minutes),
            last_sync: add(r, "kubeproxy_sync_proxy_rules_last_timestamp_seconds", "When the kernel last held every known change"),
            last_queued: add(r, "kubeproxy_sync_proxy_rules_last_queued_timestamp_seconds", "When a change last arrived"),
            service_changes: Changes {
                total: add(r, "kubeproxy_sync_proxy_rules_service_changes", "Service updates received"),
                pending: add(r, "kubeproxy_sync_proxy_rules_service_changes_pending", "Service updates since the kernel last held them all"),
            },
            endpoint_changes: Changes {
                total: add(r, "kubeproxy_sync_proxy_rules_endpoint_changes", "EndpointSlice updates received"),
                pending: add(r, "kubeproxy_sync_proxy_rules_endpoint_changes_pending", "EndpointSlice updates since the kernel last held them all"),
            },
            no_local_endpoints: add(r, "kubeproxy_sync_proxy_rules_no_local_endpoints_total", "Service ports with a Local policy and no backend here"),
            healthz: add(r, "kubeproxy_proxy_healthz", "Answers to /healthz"),
            livez: add(r, "kubeproxy_proxy_livez", "Answers to /livez"),
            requests: add(r, "rest_client_requests", "Requests to the API server"),
            request_duration: timing(r, "rest_client_request_duration_seconds", "Time to the API server's response headers", request_buckets),
            generation: add(r, "socklb_generation", "Batches of changes that have reached the kernel"),
            generation_age: add(r, "socklb_generation_age_seconds", "Age of the oldest waiting change, or of the last confirmation if older"),
            digest: add(r, "socklb_cluster_digest", "Equal on nodes that have seen the same Services and slices, and 0 before the first lists"),
            api_silence: add(r, "socklb_api_last_heard_seconds", "Time since the watches of Services and slices both heard from the API server"),
            check_ok: add(r, "socklb_check_ok", "Whether a health check passes"),
            warnings: add(r, "socklb_warnings", "Troubles that fail no check"),
            hook_attached: add(r, "socklb_hook_attached", "Whether the kernel has our program on a hook"),
            interfaces: add(r, "socklb_interfaces", "Interfaces that the packet path has hooked, or has not"),
            pods: add(r, "socklb_pods", "Pods by the path that --socket-lb=auto has given them"),
            pinned: add(r, "socklb_pinned", "Whether the datapath would outlive the agent"),
            repairs: add(r, "socklb_repairs", "Faults found in the kernel and repaired"),
            installs: add(r, "socklb_installs", "Attempts to install a whole datapath"),
            table_entries: add(r, "socklb_table_entries", "Entries in use"),
            table_capacity: add(r, "socklb_table_capacity", "Entries that fit before the table grows"),
            limit_used: add(r, "socklb_limit_used_ratio", "Share of --max-frontends, --max-backends or --max-flows in use"),
            flows: add(r, "socklb_flows", "Open flows on the packet path"),
            map_bytes: add(r, "socklb_map_bytes", "Kernel memory of a map"),
            decisions: add(r, "socklb_datapath_decisions", "What the programs did, since the first install"),
            udp_sockets: add(r, "socklb_udp_sockets", "Connected UDP sockets whose backend went or came"),
            attempts: add(r, "socklb_backend_attempts", "Connections and datagrams to backends by what came of them, since the first install"),
            outliers: add(r, "socklb_outliers", "Backends that do not answer this node's clients"),
            ejections: add(r, "socklb_ejections", "Backends ejected, and returned"),
            probes: add(r, "socklb_backend_probes", "Probes sent to suspect backends"),
            service_connections: add(r, "socklb_service_connections", "Connections and unconnected datagrams that were given a backend"),
            service_failures: add(r, "socklb_service_failures", "Those that failed, or got no backend"),
            skipped: add(r, "socklb_skipped_objects", "Objects that are not served in full"),
            process: ProcessMetrics {
                cpu: add(r, "process_cpu_seconds", "User and system CPU time"),
                resident: add(r, "process_resident_memory_bytes", "Resident memory"),
                virtual_memory: add(r, "process_virtual_memory_bytes", "Virtual memory"),
                open_fds: add(r, "process_open_fds", "Open file descriptors"),
            },
            registry,
        }
    }

    pub fn probed(&self, probe: Probe, status: StatusCode) {
        let code = [("code", if status.is_success() { "200" } else { "503" })];
        match probe {
            Probe::Healthz => self.healthz.get_or_create(&code).inc(),
            Probe::Livez => self.livez.get_or_create(&code).inc(),
            Probe::Readyz => return,
        };
    }

    pub fn api_request(&self, &Exchange { host, method, status, took, .. }: &Exchange<'_>) {
        let code = status.map_or_else(|| "<error>".to_owned(), |status| status.as_str().to_owned());
        let host = ("host", host.to_owned());
        self.requests
            .get_or_create(&[("code", code), host.clone(), ("method", method.to_string())])
            .inc();
        self.request_duration
            .get_or_create(&[host, ("verb", method.to_string())])
            .observe(took.as_secs_f64());
    }

    pub fn render(&self, verdict: &Verdict, view: Option<View>) -> String {
        if let Some(View { digest, heard }) = view {
            self.digest.set(digest.number() as i64);
            self.api_silence.set(heard.elapsed().as_secs_f64());
        }
        self.generation.set(verdict.generation as i64);
        self.generation_age.set(verdict.generation_age.as_secs_f64());
        self.warnings.set(verdict.warnings.len() as i64);
        for finding in &verdict.findings {
            self.check_ok
                .get_or_create(&[("check", finding.check.name())])
                .set(finding.is_ok().into());
        }
        self.process.refresh();
        let mut page = String::new();
        // Writing to a String cannot fail.
        let _ = text::encode(&mut page, &self.registry);
        page
    }
}

impl ProcessMetrics {
    fn refresh(&self) {
        let Ok(process) = Process::myself() else { return };
        if let Ok(stat) = process.stat() {
            let seconds = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
            self.cpu.inner().store(seconds.to_bits(), Ordering::Relaxed);
            self.resident.set(stat.rss_bytes().get() as i64);
            self.virtual_memory.set(stat.vsize as i64);
        }
        self.open_fds.set(process.fd_count().unwrap_or(0) as i64);
    }
}

/// The label of each IP family. One write serves both, and is reported under each.
pub fn families() -> [[Label; 1]; 2] {
    proxy_common::Family::ALL.map(|family| [("ip_family", family.as_str())])
}

pub fn unix_time() -> f64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
