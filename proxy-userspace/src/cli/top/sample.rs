//! One sample of the traffic, by Service and by backend, worst first.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    time::Duration,
};

use proxy_common::{Backend, BackendKey, Balance, Frontend, Protocol, Set};
use serde::Serialize;

use super::rates::{Counts, Rates, is_uneven};
use crate::{
    cluster::facts::Name,
    datapath::{Inspection, TrafficSample},
    outliers::{OutlierReport, Standing},
    plan::{Target, service_key},
    survey::{names::Names, selection::Selection},
};

pub struct Reading {
    pub traffic: TrafficSample,
    pub length: Duration,
    pub datapath: Inspection,
    pub targets: BTreeMap<Frontend, Target>,
    /// Or why the agent does not say.
    pub outliers: Result<Vec<OutlierReport>, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Sample {
    pub seconds: f64,
    /// Those with traffic or a backend that does not answer, and any that was asked for by name.
    pub services: Vec<ServiceRow>,
    /// Empty unless the filter leaves one Service.
    pub backends: Vec<BackendRow>,
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct ServiceRow {
    pub service: Option<String>,
    /// One of its frontends.
    pub frontend: Option<String>,
    #[serde(flatten)]
    pub rates: Rates,
    pub ejected: usize,
    pub failing: usize,
    /// Why its spread is uneven, if it is.
    pub uneven: Option<String>,
}

#[derive(Serialize)]
pub struct BackendRow {
    pub backend: SocketAddr,
    pub protocol: &'static str,
    pub pod: Option<String>,
    #[serde(flatten)]
    pub rates: Rates,
    /// Of the connections to its Service's port, in its family.
    pub share: f64,
    pub state: Option<Standing>,
    /// Why it has that.
    pub evidence: Option<String>,
}

/// One port of a Service, in one family.
#[derive(Default)]
struct Port<'a> {
    frontends: Vec<(&'a Frontend, &'a Target)>,
    backends: BTreeMap<BackendKey, Counts>,
    unserved: Counts,
}

impl Port<'_> {
    fn total(&self) -> Counts {
        self.backends.values().copied().chain([self.unserved]).sum()
    }

    /// The backends in its sets.
    fn members(&self) -> BTreeSet<BackendKey> {
        let runs = self.frontends.iter().flat_map(|(_, it)| [&it.eligible, &it.outside]);
        // Frontends share their runs.
        let backends = foldhash::HashSet::from_iter(runs).into_iter().flat_map(|run| run.iter());
        let key = |backend| Some(BackendKey::behind(self.frontends.first()?.0, backend));
        backends.filter_map(key).collect()
    }

    fn unevenness(&self, balance: Balance) -> Option<String> {
        let (_, first) = self.frontends.first().filter(|_| !self.backends.is_empty())?;
        let count = |key| self.backends.get(key).map_or(0, |counts| counts.connections);
        let counts = Vec::from_iter(self.members().iter().map(count));
        let most = counts.iter().max().filter(|_| is_uneven(&counts))?;
        let differs = |it: &Target| {
            it.eligible != first.eligible || it.outside.without_nodes() != first.eligible
        };
        let cause = if first.policy.affinity_seconds != 0 {
            "ClientIP affinity keeps each client with one"
        } else if balance == Balance::SourceHash {
            "source-hash keeps each client with one"
        } else if self.frontends.iter().any(|(_, target)| differs(target)) {
            "a Local traffic policy keeps some clients to this node's"
        } else if self.frontends.iter().any(|(_, target)| target.is_dsr()) {
            "under dsr, this node's also count the clients that other nodes send here"
        } else if self.frontends.iter().any(|(frontend, _)| frontend.is_udp()) {
            "each UDP socket stays with one"
        } else {
            "its backends may just have changed"
        };
        let percent = 100 * most / counts.iter().sum::<u64>();
        Some(format!("one of {} backends gets {percent}%: {cause}", counts.len()))
    }
}

#[derive(Default)]
struct Service<'a> {
    ports: BTreeMap<u64, Port<'a>>,
    outliers: BTreeMap<BackendKey, &'a OutlierReport>,
}

impl Service<'_> {
    fn is_selected(&self, key: u64, selection: &Selection) -> bool {
        if let Some((_, wanted)) = selection.service {
            return key == wanted;
        }
        let is_active = |port: &Port<'_>| port.total().connections + port.total().failed() != 0;
        let has_end = |port: &Port<'_>| {
            let backends = port.members().into_iter().chain(port.backends.keys().copied());
            let mut backends = backends.chain(self.outliers.keys().copied());
            port.frontends.iter().any(|(frontend, _)| selection.has_frontend(frontend))
                || backends.any(|backend| selection.has_backend(key, backend.socket_addr()))
        };
        (!self.outliers.is_empty() || self.ports.values().any(is_active))
            && self.ports.values().any(has_end)
    }

    fn row(&self, service: Option<String>, balance: Balance, over: Duration) -> ServiceRow {
        let count = |state| self.outliers.values().filter(|it| it.state == state).count();
        let frontends = self.ports.values().flat_map(|port| &port.frontends);
        ServiceRow {
            service,
            frontend: frontends
                .map(|(it, _)| it)
                .min_by_key(|it| (it.node_port, *it))
                .map(ToString::to_string),
            rates: Rates { counts: self.ports.values().map(Port::total).sum(), over },
            ejected: count(Standing::Ejected),
            failing: count(Standing::Failing),
            uneven: self.ports.values().find_map(|port| port.unevenness(balance)),
        }
    }

    /// The backends of the ports that had traffic, or of all if none had, and the outliers.
    fn backends(&self, key: u64, over: Duration, names: &mut Names<'_>) -> Vec<BackendRow> {
        let is_idle = self.ports.values().all(|port| port.backends.is_empty());
        let mut all =
            BTreeMap::from_iter(self.outliers.keys().map(|&it| (it, (Counts::default(), 0))));
        for port in self.ports.values().filter(|port| is_idle || !port.backends.is_empty()) {
            let idle = port.members().into_iter().map(|backend| (backend, Counts::default()));
            let of_port = port.total().connections;
            for (backend, counts) in BTreeMap::from_iter(idle.chain(port.backends.clone())) {
                // Two ports may have one target port.
                let (sum, of) = all.entry(backend).or_default();
                (*sum, *of) = ([*sum, counts].into_iter().sum(), *of + of_port);
            }
        }
        let row = |(backend, (counts, of)): (BackendKey, (Counts, u64))| BackendRow {
            backend: backend.socket_addr(),
            protocol: backend.protocol().as_str(),
            pod: names.backend(key, backend.address.ip()),
            rates: Rates { counts, over },
            share: (1000 * counts.connections / of.max(1)) as f64 / 1000.0,
            state: self.outliers.get(&backend).map(|it| it.state),
            evidence: self.outliers.get(&backend).map(|it| it.evidence.clone()),
        };
        let mut rows = Vec::from_iter(all.into_iter().map(row));
        rows.sort_by_key(|row| {
            Reverse((row.rates.counts.failed(), row.state.is_some(), row.rates.counts.connections))
        });
        rows
    }
}

impl Reading {
    /// By their keys.
    fn services(&self) -> BTreeMap<u64, Service<'_>> {
        fn port<'s, 'a>(all: &'s mut BTreeMap<u64, Service<'a>>, port: u64) -> &'s mut Port<'a> {
            all.entry(Set::service(port)).or_default().ports.entry(port).or_default()
        }
        let mut all = BTreeMap::new();
        for (frontend, target) in &self.targets {
            port(&mut all, target.service_port).frontends.push((frontend, target));
        }
        for (key, traffic) in &self.traffic.counts {
            let port = port(&mut all, key.service_port);
            let counts = Counts::new(traffic, key.backend.protocol() != Protocol::Udp);
            match key.backend.port {
                0 => port.unserved = counts,
                _ => drop(port.backends.insert(key.backend, counts)),
            }
        }
        for outlier in self.outliers.iter().flatten() {
            let key = Name::parse(&outlier.service).map(|name| service_key(&name));
            let Some((service, protocol)) =
                key.and_then(|key| all.get_mut(&key)).zip(outlier.protocol())
            else {
                continue;
            };
            let backend = Backend::new(outlier.backend.ip().into(), outlier.backend.port());
            service.outliers.insert(BackendKey::new(&backend, protocol), outlier);
        }
        all
    }
}

impl Sample {
    pub fn new(reading: &Reading, selection: &Selection, names: &mut Names<'_>) -> Self {
        let (mut all, over) = (reading.services(), reading.length);
        all.retain(|key, service| service.is_selected(*key, selection));
        let is_filtered = selection.service.is_some()
            || !selection.addresses.is_empty()
            || selection.port.is_some();
        let only = all.first_key_value().filter(|_| is_filtered && all.len() == 1);
        let backends =
            only.map(|(key, service)| service.backends(*key, over, names)).unwrap_or_default();
        let asked = selection.service.as_ref().map(|(name, _)| name.to_string());
        let row = |(key, service): (&u64, &Service<'_>)| {
            service.row(names.service(*key).or(asked.clone()), reading.datapath.balance(*key), over)
        };
        let mut services = Vec::from_iter(all.iter().map(row));
        services.sort_by_key(|row| {
            let Counts { connections, .. } = row.rates.counts;
            let rank = (
                row.rates.counts.failed(),
                row.ejected + row.failing,
                row.uneven.is_some(),
                connections,
            );
            (Reverse(rank), row.service.clone())
        });
        let unknown = reading.outliers.as_ref().err();
        let warnings = [
            unknown.map(|cause| format!("names and ejections are unknown: {cause}")),
            Some(reading.traffic.uncounted).filter(|&count| count != 0).map(|count| {
                format!("{count} connections and failures are not counted, since too many backends are in use")
            }),
        ];
        let of_client = selection.callers.is_some() && services.is_empty();
        let of_client = of_client.then(|| "clients are not counted apart; `socklb flows` and `socklb trace` show one's connections".into());
        let seconds = over.as_millis() as f64 / 1000.0;
        Self {
            seconds,
            services,
            backends,
            warnings: warnings.into_iter().flatten().chain(of_client).collect(),
        }
    }

    pub fn has_trouble(&self) -> bool {
        self.services
            .iter()
            .any(|row| row.rates.counts.failed() != 0 || row.ejected + row.failing != 0)
    }
}
