use std::{
    collections::{BTreeMap, HashSet},
    net::SocketAddr,
};

use anyhow::{Result, ensure};
use clap::Args;
use proxy_common::{Frontend, Path, Set};
use serde::Serialize;

use super::{
    flags::Pins,
    output::{Format, Found, Page, some_of},
    pods,
    services::{ask_plan, service_name},
};
use crate::{
    cluster::facts::Name,
    control::{self, AgentReport, Query},
    datapath::{HookReading, Inspection, Position},
    host::topology::Role,
    outliers::OutlierReport,
    plan::{
        Target,
        describe::{
            Account, Describer, Directory, EndpointAccount, Leads, MOST_ACCOUNTED, Rule, Skipped,
            Subject,
        },
        service_key,
    },
    pod_paths::PodReport,
};

/// Say what a connection to an address or Service would do, and why
#[derive(Args)]
#[command(after_help = "\
Examples:
  socklb explain 10.96.0.10:53
  socklb explain kube-system/kube-dns

Exit codes: 0 every admitted client gets a backend, 1 cannot read the kernel, 2 usage, 5 something is wrong, or cannot be checked")]
pub struct Explain {
    #[arg(value_name = "ADDRESS:PORT|NAMESPACE/NAME", value_parser = topic)]
    topic: Topic,
    #[command(flatten)]
    pins: Pins,
    #[command(flatten)]
    format: Format,
}

#[derive(Clone)]
enum Topic {
    Address(SocketAddr),
    Service(Name),
}

fn topic(text: &str) -> Result<Topic, String> {
    // As `socklb services` prints a frontend.
    let address = ["/TCP", "/UDP", "/tcp", "/udp"]
        .iter()
        .find_map(|it| text.strip_suffix(it))
        .unwrap_or(text);
    match address.parse::<SocketAddr>() {
        Ok(address) => Ok(Topic::Address((address.ip().to_canonical(), address.port()).into())),
        Err(_) if text.contains('/') => service_name(text).map(Topic::Service),
        Err(_) => Err("give an address with its port, such as 10.96.0.10:53 or [fd00::a]:53, or a Service such as kube-system/kube-dns".into()),
    }
}

#[derive(Serialize)]
struct Explanation {
    /// Empty if every client gets a backend and the kernel agrees with the API.
    problems: Vec<String>,
    frontends: Vec<Story>,
    /// This node's, with the path that each takes to the Service.
    pods: Vec<PodReport>,
}

#[derive(Serialize)]
struct Story {
    frontend: String,
    host: String,
    pod: String,
    outside: String,
    kernel: Option<Leads>,
    /// `None` if the agent cannot say, or no Service has this frontend.
    api: Option<Account>,
    /// Its backends that do not answer.
    outliers: Vec<OutlierReport>,
    problems: Vec<String>,
}

impl Explain {
    pub fn execute(self) -> Result<Found> {
        let datapath = Inspection::require(&self.pins.pin_dir)?;
        let (subject, key) = match &self.topic {
            Topic::Address(to) => (Subject::Address(*to, datapath.has_node_ports(to.ip())), None),
            Topic::Service(name) => (Subject::Service(name.to_string()), Some(service_key(name))),
        };
        let accounts = ask_plan::<Vec<Account>>(&Query::Accounts(subject.clone()));
        let mut targets = datapath.targets()?;
        targets.retain(|frontend, it| {
            subject.is_dialled_at(frontend)
                && key.is_none_or(|key| key == Set::service(it.service_port))
        });
        let size =
            |it: &Target| 10 + it.eligible.len().max(it.outside.len()) + it.sources.len() / 2;
        ensure!(
            targets.values().map(size).sum::<usize>() <= MOST_ACCOUNTED,
            "its {} frontends have too many backends to show; give one ADDRESS:PORT, or use `socklb services`",
            targets.len()
        );
        let mut describer = Describer::default();
        let mut kernel: BTreeMap<_, (Frontend, Leads)> = targets
            .iter()
            .map(|(frontend, it)| (frontend.to_string(), (*frontend, describer.leads(it))))
            .collect();

        let service = targets.values().next().map(|it| Set::service(it.service_port));
        let wanted =
            service.and_then(|it| datapath.wanted_path(it)).filter(|_| datapath.paths_by_pod());
        let report = control::ask::<AgentReport>(&Query::Report);
        let (known, outliers) = report.map(|it| (it.pods, it.outliers)).unwrap_or_default();
        let pods = if targets.is_empty() { Vec::new() } else { pods::towards(known, wanted) };
        let by_packets = match wanted {
            Some(path) => path == Path::Packet,
            // Where the agent knows pods, a plain one stands for them, and the others are listed.
            None => datapath.host_sockets_only() && !pods.iter().any(|pod| pod.plain),
        };
        let tell =
            |frontend, kernel, api| Story::new(frontend, kernel, api, accounts.is_ok(), by_packets);
        let mut frontends = Vec::new();
        for account in accounts.iter().flatten() {
            let found =
                kernel.get(&account.frontend).filter(|_| account.planned.is_some()).cloned();
            frontends.push(tell(account.frontend.clone(), found, Some(account.clone())));
        }
        frontends
            .iter()
            .filter(|it| it.kernel.is_some())
            .for_each(|it| drop(kernel.remove(&it.frontend)));
        frontends.extend(kernel.into_iter().map(|(name, found)| tell(name, Some(found), None)));

        frontends.iter_mut().for_each(|story| story.add_outliers(&outliers));

        if matches!(self.topic, Topic::Address(to) if to.ip().is_loopback()) {
            for story in &mut frontends {
                story.pod = "never reaches the node: that is its own loopback".into();
                story.outside = story.pod.clone();
            }
        }

        let pods_need_hooks = by_packets
            || pods.iter().any(|pod| pod.path() == Some(Path::Packet))
            || frontends.iter().any(Story::is_guarded);
        let is_vital = |it: &HookReading| match it.role {
            None | Some(Role::Uplink) => true,
            Some(Role::Pod) => pods_need_hooks,
            Some(Role::Other) => false,
        };
        let broken = datapath
            .hooks()?
            .into_iter()
            .filter(|it| it.state != Position::Attached && is_vital(it));
        let broken =
            Vec::from_iter(broken.map(|it| format!("hook {} is detached or shadowed", it.name)));
        let mut problems = Vec::from_iter(
            (!broken.is_empty())
                .then(|| format!("{}, so some clients are not translated", some_of(&broken, 4))),
        );
        problems.extend(
            accounts
                .as_ref()
                .err()
                .map(|cause| format!("{cause}, so this is the kernel's view alone")),
        );
        if let (Topic::Service(name), Ok(_)) = (&self.topic, &accounts) {
            let skipped = ask_plan::<Directory>(&Query::Directory).unwrap_or_default().skipped;
            let is_untold = |it: &&Skipped| {
                it.name == name.to_string()
                    && ["Undecodable", "UnservedProtocol", "InvalidAnnotation"]
                        .contains(&&*it.reason)
            };
            problems.extend(
                skipped
                    .iter()
                    .filter(is_untold)
                    .map(|it| format!("{} {}: {}", it.kind, it.name, it.message)),
            );
        }
        if frontends.is_empty() {
            problems.push(match &self.topic {
                Topic::Address(to) => format!("{to} is no Service's frontend on this node, so connections to it pass untouched; `socklb services` lists those that are"),
                Topic::Service(name) => format!("{name} is not served: it does not exist, is headless or of type ExternalName, or is labelled for another proxy"),
            });
        }
        let mut told = HashSet::new();
        problems.extend(
            frontends.iter().flat_map(|it| &it.problems).filter(|it| told.insert(*it)).cloned(),
        );
        let explanation = Explanation { problems, frontends, pods };
        self.format.show(&explanation, Explanation::write)?;
        Ok(Found::trouble_if(!explanation.problems.is_empty()))
    }
}

impl Story {
    fn is_guarded(&self) -> bool {
        self.kernel.as_ref().is_some_and(|it| !it.source_ranges.is_empty())
    }

    fn new(
        frontend: String,
        kernel: Option<(Frontend, Leads)>,
        api: Option<Account>,
        api_is_known: bool,
        pods_by_packets: bool,
    ) -> Self {
        let [host, pod, outside] = match &kernel {
            Some((frontend, leads)) => fates(frontend, leads, pods_by_packets),
            None => [(); 3].map(|()| "not translated for this Service".into()),
        };
        let kernel = kernel.map(|(_, leads)| leads);
        let mut problems = api.as_ref().map(|it| it.notes.clone()).unwrap_or_default();
        let (planned, endpoints) =
            api.as_ref().map_or((None, &[][..]), |it| (it.planned.as_ref(), &it.endpoints));
        if api_is_known && planned != kernel.as_ref() {
            let [has, wanted] = differences(kernel.as_ref(), planned);
            problems.push(format!("the kernel differs from the API at {frontend}: it has {has}, and should have {wanted}; `socklb status` says why"));
        }
        let inside: fn(&EndpointAccount) -> Option<Rule> = |it| it.left_out;
        for (clients, rule) in
            [("the node and its pods", inside), ("outside clients", |it| it.left_out_for_outside)]
        {
            let rules: Option<Vec<_>> = endpoints.iter().map(rule).collect();
            problems
                .extend(rules.filter(|it| !it.is_empty()).map(|rules| no_backend(&rules, clients)));
        }
        problems.dedup();
        if problems.is_empty()
            && kernel
                .as_ref()
                .is_some_and(|it| it.backends.is_empty() || it.outside_backends.is_empty())
        {
            problems.push(format!("{frontend} has no backend for some clients"));
        }
        Self { frontend, host, pod, outside, kernel, api, outliers: Vec::new(), problems }
    }

    fn add_outliers(&mut self, all: &[OutlierReport]) {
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
fn fates(frontend: &Frontend, leads: &Leads, pods_by_packets: bool) -> [String; 3] {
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
        (!backends.is_empty())
            .then(|| format!("balanced {place} over {}{affinity}", some_of(backends, 4)))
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
        + &balanced("in its socket", &leads.backends).unwrap_or(format!("{denied}: no backend"));
    let in_socket = !pods_by_packets
        && leads.source_ranges.is_empty()
        && !(frontend.is_udp() && leads.backends.is_empty());
    let pod = if in_socket { host.clone() } else { by_packet("on its interface", &leads.backends) };
    [host, pod, by_packet("at the uplink", &leads.outside_backends)]
}

impl Explanation {
    fn write(&self, page: &mut Page) {
        if self.problems.is_empty() {
            let admitted = if self.frontends.iter().any(Story::is_guarded) {
                " that the source ranges admit"
            } else {
                ""
            };
            page.line(format!(
                "ok: every client{admitted} gets a backend, and the kernel agrees with the API"
            ));
        }
        self.problems.iter().for_each(|problem| page.line(format!("FAIL: {problem}")));
        for Story { frontend, host, pod, outside, api, outliers, .. } in &self.frontends {
            let owner = api
                .as_ref()
                .map(|it| format!(": {} of {}, port {:?}", it.kind, it.service, it.port_name));
            page.section(format!("{frontend}{}", owner.unwrap_or_default()));
            let fates = [("from the host", host), ("from a pod", pod), ("from outside", outside)]
                .map(|(who, fate)| [who.into(), fate.clone()]);
            let left_out = api.iter().flat_map(|it| &it.endpoints).filter_map(|endpoint| {
                let rule = match (endpoint.left_out, endpoint.left_out_for_outside) {
                    (None, None) | (Some(Rule::Ejected), Some(Rule::Ejected)) => return None,
                    (Some(rule), Some(other)) if rule == other => rule.as_str().to_owned(),
                    (inside, outside) => {
                        let sides =
                            [(inside, "inside"), (outside, "outside")].map(|(rule, side)| {
                                Some(format!("for {side} clients: {}", rule?.as_str()))
                            });
                        Vec::from_iter(sides.into_iter().flatten()).join("; ")
                    }
                };
                Some(["left out".into(), format!("{}: {rule}", endpoint.address)])
            });
            let outliers = (outliers.iter())
                .map(|it| [it.state.as_str().into(), format!("{}: {}", it.backend, it.counts)]);
            page.table(2, fates.into_iter().chain(left_out).chain(outliers));
        }
        if self.pods.iter().any(|pod| !pod.plain) {
            pods::write(page, &self.pods);
        }
    }
}
