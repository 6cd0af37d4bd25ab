mod backends;
mod node;
mod story;
mod text;
mod topic;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    path::{Path as FilePath, PathBuf},
};

use anyhow::{Context as _, Result};
use clap::Args;
use proxy_common::{Path, ServiceOptions, Set};
use serde::Serialize;

use self::{
    backends::{BackendStory, Backends},
    node::Agreement,
    story::{Held, Setting, Story},
    topic::{TOO_MANY, Topic},
};
use super::{
    flags::Pins,
    output::{Format, Found, Page},
    pods,
    services::plan_of_files,
};
use crate::{
    control::{AgentReport, Query},
    datapath::Inspection,
    host::{network::Network, topology::Modes},
    plan::{
        describe::{Account, Directory},
        endpoints::{Located, Scope},
    },
    pod_paths::PodReport,
    survey::names::Agent,
};

/// Say what a connection to an address or Service would do, and why
#[derive(Args)]
#[command(after_help = "\
Examples:
  socklb explain 10.96.0.10:53
  socklb explain kube-system/kube-dns --probe

Exit codes: 0 every admitted client gets a backend, 1 cannot read the kernel or the file, 2 usage,
5 something is wrong, or the kernel cannot be checked against the API")]
pub struct Explain {
    #[arg(value_name = "NAMESPACE/NAME|ADDRESS[:PORT]|:PORT")]
    topic: Topic,

    /// Dial each backend from this node, and report its answer
    #[arg(long)]
    probe: bool,

    /// Explain what `run --from-file` would do, and leave the kernel alone
    #[arg(long, value_name = "PATH")]
    from_file: Option<PathBuf>,

    #[command(flatten)]
    pins: Pins,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Explanation {
    /// Empty if all that was checked is in order.
    problems: Vec<String>,
    unchecked: Vec<String>,
    frontends: Vec<Story>,
    backends: Vec<BackendStory>,
    /// This node's, with the path that each takes to the Service.
    pods: Vec<PodReport>,
    /// What the kernel was found to agree with.
    #[serde(skip)]
    agrees_with: Option<&'static str>,
    #[serde(skip)]
    setting: Setting,
}

impl Explain {
    pub fn execute(self) -> Result<Found> {
        let mut explanation = match &self.from_file {
            Some(path) => self.of_files(path)?,
            None => self.of_kernel()?,
        };
        let mut told = HashSet::new();
        explanation.problems.retain(|problem| told.insert(problem.clone()));
        self.format.show(&explanation, Explanation::write)?;
        Ok(Found::trouble_if(!explanation.problems.is_empty()))
    }

    fn of_files(&self, path: &FilePath) -> Result<Explanation> {
        let (plan, _) = plan_of_files(path)?;
        let network = Network::read()?;
        let is_own =
            |address: IpAddr| address.is_loopback() || network.assigned().any(|own| own == address);
        let subject = self.topic.subject(is_own);
        let (mut held, accounts) =
            (self.topic.select(&subject, plan.targets())?, plan.accounts(&subject));
        set_modes(&mut held, Modes::default(), &plan.service_options());
        let mut explanation =
            Explanation::new(held, &accounts.context(TOO_MANY)?, self.topic.setting(true, false));
        let endpoints = |scope: Scope| scope.pick(&plan.slices_for(&scope));
        self.add_backends(&mut explanation, &plan.directory(), endpoints)?;
        explanation.unchecked.insert(0, "the kernel, since only the files were read".into());
        Ok(explanation)
    }

    fn of_kernel(&self) -> Result<Explanation> {
        let (datapath, agent) = (Inspection::require(&self.pins.pin_dir)?, Agent::default());
        let subject = self.topic.subject(|address| datapath.has_node_ports(address));
        let accounts = agent.ask::<Vec<Account>>(&Query::Accounts(subject.clone()));
        let mut held = self.topic.select(&subject, datapath.targets()?.iter())?;
        set_modes(&mut held, datapath.modes(), datapath.service_options());
        let report = agent.ask::<AgentReport>(&Query::Report).ok();

        let service = held.values().next().map(|it| Set::service(it.service_port));
        let wanted =
            service.and_then(|it| datapath.wanted_path(it)).filter(|_| datapath.paths_by_pod());
        let known = report.iter().filter(|_| !held.is_empty()).flat_map(|it| it.pods.clone());
        let pods = pods::towards(known.collect(), wanted);
        let by_packets = match wanted {
            Some(path) => path == Path::Packet,
            // Where the agent knows pods, a plain one stands for them, and the others are listed.
            None => datapath.host_sockets_only() && !pods.iter().any(|pod| pod.plain),
        };
        let setting = self.topic.setting(accounts.is_ok(), by_packets);
        let mut explanation = Explanation {
            pods,
            ..Explanation::new(held, accounts.as_deref().unwrap_or_default(), setting)
        };
        let Explanation { frontends, problems, pods, .. } = &mut explanation;
        frontends
            .iter_mut()
            .for_each(|it| it.add_outliers(report.as_ref().map_or(&[], |it| &it.outliers)));

        let pods_need_hooks = by_packets
            || pods.iter().any(|pod| pod.path() == Some(Path::Packet))
            || frontends.iter().any(|story| story.is_guarded() || story.is_sctp());
        problems.extend(node::hooks(&datapath, pods_need_hooks)?);
        problems
            .extend(node::obstacles(frontends, &datapath, || agent.endpoints(Scope::ThisNode))?);
        problems.extend(report.iter().flat_map(node::failing_checks));
        match (&accounts, &report) {
            (Err(cause), _) => {
                problems.push(format!("{cause}, so this is the kernel's view alone"))
            }
            (_, None) => problems.push("the agent has stopped answering; run this again".into()),
            (_, Some(report)) => self.add_agreement(&mut explanation, report),
        }
        let directory =
            matches!(self.topic, Topic::Service(_)).then(|| agent.ask(&Query::Directory).ok());
        self.add_backends(&mut explanation, &directory.flatten().unwrap_or_default(), |scope| {
            agent.endpoints(scope)
        })?;
        Ok(explanation)
    }

    fn add_agreement(&self, explanation: &mut Explanation, report: &AgentReport) {
        let services = match (&self.topic, explanation.services()) {
            (Topic::Service(name), _) => vec![name.to_string()],
            // That shows whether the agent can have missed a new one.
            (_, none) if none.is_empty() => vec!["default/kubernetes".into()],
            (_, services) => services,
        };
        match node::compare(&services, report) {
            Agreement::Api => explanation.agrees_with = Some("the API"),
            Agreement::Files => explanation.agrees_with = Some("the agent's files"),
            Agreement::Partial(count) => explanation
                .unchecked
                .push(format!("whether the API agrees, past the first {count} Services")),
            Agreement::Doubted(problem) => explanation.problems.push(problem),
        }
    }

    /// Adds what is wrong with the Services and their backends.
    fn add_backends(
        &self,
        explanation: &mut Explanation,
        directory: &Directory,
        endpoints: impl Fn(Scope) -> Vec<Located>,
    ) -> Result<()> {
        let endpoints = Vec::from_iter(
            explanation.services().into_iter().flat_map(|it| endpoints(Scope::Service(it))),
        );
        let Backends { all, problems: unreached, unchecked } =
            Backends::examine(&explanation.frontends, &endpoints, self.probe)?;
        let Explanation { problems, frontends, .. } = explanation;
        if let Topic::Service(name) = &self.topic {
            let untold = directory.skipped.iter().filter(|it| {
                it.name == name.to_string()
                    && ["Undecodable", "UnservedProtocol", "InvalidAnnotation"]
                        .contains(&&*it.reason)
            });
            problems.extend(untold.map(|it| format!("{} {}: {}", it.kind, it.name, it.message)));
        }
        problems.extend(frontends.is_empty().then(|| self.topic.absence()));
        problems.extend(
            unreached.into_iter().chain(frontends.iter().flat_map(|it| it.problems.clone())),
        );
        explanation.backends = all;
        explanation.unchecked.extend(unchecked);
        Ok(())
    }
}

fn set_modes(held: &mut BTreeMap<String, Held>, node: Modes, all: &HashMap<u64, ServiceOptions>) {
    held.values_mut().for_each(|it| it.set_modes(node, all.get(&Set::service(it.service_port))));
}

impl Explanation {
    fn new(mut held: BTreeMap<String, Held>, accounts: &[Account], setting: Setting) -> Self {
        let mut frontends = Vec::from_iter(accounts.iter().map(|account| {
            let found = account.planned.as_ref().and_then(|_| held.get(&account.frontend));
            Story::new(account.frontend.clone(), found.cloned(), Some(account.clone()), setting)
        }));
        frontends
            .iter()
            .filter(|it| it.held.is_some())
            .for_each(|it| drop(held.remove(&it.frontend)));
        frontends
            .extend(held.into_iter().map(|(name, it)| Story::new(name, Some(it), None, setting)));
        let (problems, unchecked, backends, pods) = Default::default();
        Self { problems, unchecked, frontends, backends, pods, agrees_with: None, setting }
    }

    fn services(&self) -> Vec<String> {
        let accounts = self.frontends.iter().flat_map(|story| &story.api);
        BTreeSet::from_iter(accounts.map(|it| it.service.clone())).into_iter().collect()
    }

    fn write(&self, page: &mut Page) {
        if self.problems.is_empty() {
            let is_guarded = self.frontends.iter().any(Story::is_guarded);
            let admitted = if is_guarded { " that the source ranges admit" } else { "" };
            let has_sctp = self.frontends.iter().any(Story::is_sctp);
            let sctp = if has_sctp { ", but for the node's own over SCTP" } else { "" };
            let agrees =
                self.agrees_with.map(|source| format!(", and the kernel agrees with {source}"));
            page.line(format!(
                "ok: every client{admitted} gets a backend{sctp}{}",
                agrees.unwrap_or_default()
            ));
        }
        self.problems.iter().for_each(|problem| page.line(format!("FAIL: {problem}")));
        self.unchecked.iter().for_each(|what| page.line(format!("Not checked: {what}")));
        text::write_frontends(page, &self.frontends, self.setting);
        text::write_backends(page, &self.backends);
        if self.pods.iter().any(|pod| !pod.plain) {
            pods::write(page, &self.pods);
        }
    }
}
