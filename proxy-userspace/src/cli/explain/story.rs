//! What one frontend does with each kind of client, and what is wrong with it.

use std::net::SocketAddr;

use proxy_common::{Balance, Forwarding, Frontend, Protocol, ServiceOptions};
use serde::Serialize;

use crate::{
    cli::output::some_of,
    host::topology::Modes,
    outliers::OutlierReport,
    plan::describe::{Account, EndpointAccount, Leads, Rule},
};

const IN_SOCKET: &str = "in its socket";
const AT_UPLINK: &str = "at the uplink";

/// A frontend, as the tables hold it or would.
#[derive(Clone)]
pub struct Held {
    pub frontend: Frontend,
    pub service_port: u64,
    pub leads: Leads,
    pub balance: Balance,
    /// For outside clients whose backend is on another node.
    pub forwarding: Forwarding,
}

impl Held {
    /// Applies the node's modes, and its Service's annotations.
    pub fn set_modes(&mut self, node: Modes, options: Option<&ServiceOptions>) {
        let options = options.copied().unwrap_or_default();
        self.balance = Balance::from_code(options.balance).unwrap_or(node.balance);
        if self.forwarding != Forwarding::Stack {
            self.forwarding = match (options.by_stack, self.leads.direct_server_return) {
                (0, true) => node.forwarding,
                (0, false) => node.forwarding.min(Forwarding::Direct),
                _ => Forwarding::Stack,
            };
        }
    }
}

/// What all frontends' stories depend on.
#[derive(Clone, Copy)]
pub struct Setting {
    pub api_is_known: bool,
    pub pods_by_packets: bool,
    /// It was dialled at the node's loopback address.
    pub is_loopback: bool,
}

#[derive(Serialize)]
pub struct Story {
    pub frontend: String,
    host: String,
    pod: String,
    outside: String,
    kernel: Option<Leads>,
    /// `None` if the agent cannot say, or no Service has this frontend.
    pub api: Option<Account>,
    /// Its backends that do not answer.
    pub outliers: Vec<OutlierReport>,
    pub problems: Vec<String>,
    #[serde(skip)]
    pub held: Option<Held>,
}

impl Story {
    pub fn is_guarded(&self) -> bool {
        self.kernel.as_ref().is_some_and(|it| !it.source_ranges.is_empty())
    }

    pub fn is_sctp(&self) -> bool {
        self.held.as_ref().is_some_and(|held| held.frontend.is(Protocol::Sctp))
    }

    pub fn new(
        frontend: String,
        held: Option<Held>,
        api: Option<Account>,
        setting: Setting,
    ) -> Self {
        let [host, pod, outside] = fates(held.as_ref(), setting);
        let kernel = held.as_ref().map(|held| held.leads.clone());
        let mut problems = api.as_ref().map(|it| it.notes.clone()).unwrap_or_default();
        let (planned, endpoints) =
            api.as_ref().map_or((None, &[][..]), |it| (it.planned.as_ref(), &it.endpoints));
        if setting.api_is_known && planned != kernel.as_ref() {
            let [has, wanted] = differences(kernel.as_ref(), planned);
            problems.push(format!("the kernel differs from the API at {frontend}: it has {has}, and should have {wanted}; `socklb status` says why"));
        }
        let service = api.as_ref().map_or("", |it| &it.service);
        let inside: fn(&EndpointAccount) -> Option<Rule> = |it| it.left_out;
        for (clients, rule) in
            [("the node and its pods", inside), ("outside clients", |it| it.left_out_for_outside)]
        {
            let rules: Option<Vec<_>> = endpoints.iter().map(rule).collect();
            problems.extend(
                rules
                    .filter(|it| !it.is_empty())
                    .map(|rules| format!("{service}: {}", no_backend(&rules, clients))),
            );
        }
        problems.dedup();
        if problems.is_empty()
            && kernel
                .as_ref()
                .is_some_and(|it| it.backends.is_empty() || it.outside_backends.is_empty())
        {
            problems.push(format!("{frontend} has no backend for some clients"));
        }
        Self { frontend, host, pod, outside, kernel, api, outliers: Vec::new(), problems, held }
    }

    pub fn add_outliers(&mut self, all: &[OutlierReport]) {
        let Some(account) = &self.api else { return };
        let is_its = |outlier: &&OutlierReport| {
            outlier.service == account.service
                && self.frontend.ends_with(&outlier.protocol)
                && account.endpoints.iter().any(|endpoint| endpoint.address == outlier.backend)
        };
        self.outliers = all.iter().filter(is_its).cloned().collect();
        self.problems.extend(self.outliers.iter().map(ToString::to_string));
    }
}

/// Each side's facts that the other lacks.
fn differences(kernel: Option<&Leads>, planned: Option<&Leads>) -> [String; 2] {
    let facts = |leads: Option<&Leads>| {
        leads.map_or(vec!["no such frontend".into()], |leads| {
            vec![
                format!("{} backends [{}]", leads.backends.len(), some_of(&leads.backends, 8)),
                format!(
                    "{} for outside clients [{}]",
                    leads.outside_backends.len(),
                    some_of(&leads.outside_backends, 8)
                ),
                format!("source ranges [{}]", some_of(&leads.source_ranges, 8)),
                format!("an affinity of {} s", leads.affinity_seconds),
                format!(
                    "{} backend in the cluster",
                    if leads.served_somewhere { "some" } else { "no" }
                ),
                format!(
                    "direct server return {}",
                    if leads.direct_server_return { "on" } else { "off" }
                ),
            ]
        })
    };
    let own = |ours: Vec<String>, theirs: Vec<String>| match Vec::from_iter(
        ours.into_iter().filter(|it| !theirs.contains(it)),
    ) {
        none if none.is_empty() => "another end to a long list".into(),
        some => some.join(", "),
    };
    [own(facts(kernel), facts(planned)), own(facts(planned), facts(kernel))]
}

/// Why every endpoint is left out.
fn no_backend(rules: &[Rule], clients: &str) -> String {
    if rules.contains(&Rule::Policy) {
        format!("the traffic policy for {clients} is Local, and this node has no ready endpoint")
    } else {
        "none of the endpoints is ready; see the pods' readiness probes".into()
    }
}

/// What happens to a connection from the host, a pod and outside. This follows the programs.
pub fn fates(held: Option<&Held>, setting: Setting) -> [String; 3] {
    let Some(Held { frontend, leads, balance, forwarding, .. }) = held else {
        return [(); 3].map(|()| "not translated for this Service".into());
    };
    let guard = |otherwise: &str| match &leads.source_ranges[..] {
        [] => String::new(),
        ranges => format!(
            "{otherwise} unless its source is in the source ranges {}; then ",
            some_of(ranges, 8)
        ),
    };
    let balanced = |place: &str, backends: &[SocketAddr]| {
        let affinity = if leads.affinity_seconds > 0 {
            format!(", keeping its backend for {} s", leads.affinity_seconds)
        } else {
            String::new()
        };
        let is_wrapped = place == AT_UPLINK && leads.direct_server_return;
        let hash = match (balance, place == IN_SOCKET) {
            (Balance::Random, _) if !is_wrapped => "",
            (Balance::FlowHash, true) => "",
            (Balance::Random | Balance::FlowHash, _) if leads.affinity_seconds == 0 => {
                ", by a hash of its address and port"
            }
            (Balance::SourceHash, true) => ", by a hash of its network namespace",
            _ => ", by a hash of its address",
        };
        (!backends.is_empty())
            .then(|| format!("balanced {place} over {}{hash}{affinity}", some_of(backends, 4)))
    };
    let by_packet = |place, backends| {
        let lack = if leads.served_somewhere {
            "dropped: no backend on this node"
        } else {
            "refused: no backend"
        };
        guard("dropped") + &balanced(place, backends).unwrap_or(lack.into())
    };
    let denied = if frontend.is_udp() { "unanswered" } else { "refused" };
    let host = guard(denied)
        + &balanced(IN_SOCKET, &leads.backends).unwrap_or(format!("{denied}: no backend"));
    let is_sctp = frontend.is(Protocol::Sctp);
    let host = if is_sctp { "not balanced: no hook sees the node's own SCTP".into() } else { host };
    if setting.is_loopback {
        let never = || "never reaches the node: that is its own loopback".into();
        return [host, never(), never()];
    }
    let needs_packets = setting.pods_by_packets
        || is_sctp
        || !leads.source_ranges.is_empty()
        || (frontend.is_udp() && leads.backends.is_empty());
    let pod =
        if needs_packets { by_packet("on its interface", &leads.backends) } else { host.clone() };
    let onward = match forwarding {
        _ if leads.outside_backends.is_empty() => "",
        Forwarding::Stack => "",
        Forwarding::Direct => {
            "; to another node it bypasses this one's firewall, where its devices allow"
        }
        Forwarding::Dsr => {
            "; another node gets it wrapped and answers itself, if that runs dsr too"
        }
    };
    [host, pod, by_packet(AT_UPLINK, &leads.outside_backends) + onward]
}
