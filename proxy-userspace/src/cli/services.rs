use std::{
    collections::{BTreeMap, HashMap},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, ensure};
use clap::Args;
use proxy_common::{Frontend, Set};
use serde::Serialize;
use tracing::warn;

use super::{
    flags::{self, Pins},
    output::{Format, Found, Page, some_of},
};
use crate::{
    cluster::{facts::Name, files::Files},
    control::{Query, ask_plan},
    datapath::Inspection,
    plan::{
        Plan, Size, Target,
        describe::{Describer, Directory, Leads, Skipped},
        service_key,
    },
};

const SHOWN_IN_A_LIST: usize = 3;
/// Frontends share their lists in the kernel, but each has its own in the output.
const MOST_WRITTEN: usize = 10_000_000;

/// List frontends and backends as the kernel holds them, and what is not served
#[derive(Args)]
#[command(after_help = "\
Example:
  socklb services kube-system/kube-dns

Exit codes: 0 listed, 1 cannot read the kernel or the file, 2 usage, 5 the kernel lacks the named Service,
or something in the files is not served")]
pub struct Services {
    /// Only this Service, with all its backends
    #[arg(value_name = "NAMESPACE/NAME", value_parser = service_name)]
    name: Option<Name>,

    /// Show what `run --from-file` would serve, and leave the kernel alone
    #[arg(long, value_name = "PATH")]
    from_file: Option<PathBuf>,

    #[command(flatten)]
    pins: Pins,
    #[command(flatten)]
    format: Format,
}

pub fn service_name(text: &str) -> Result<Name, String> {
    Name::parse(text).ok_or_else(|| {
        format!("give the namespace too, such as default/{}", text.trim_matches('/'))
    })
}

/// With what the files have that is not served.
pub fn plan_of_files(path: &Path) -> Result<(Plan, Vec<String>)> {
    super::logging::Logging::WARNINGS.start();
    let files = Files::open(path, &flags::host_name().unwrap_or_default())?;
    let (losses, harmless): (Vec<_>, Vec<_>) = files.remarks().partition(|&(_, is_loss)| is_loss);
    harmless.iter().for_each(|(remark, _)| warn!("{remark}"));
    let mut plan = Plan::new(Size::LIMIT);
    files.changes().into_iter().for_each(|change| plan.apply(change));
    plan.settle();
    Ok((plan, losses.into_iter().map(|(remark, _)| remark).collect()))
}

#[derive(Serialize)]
struct Listing {
    frontends: Vec<Row>,
    skipped: Vec<Skipped>,
    /// Why names and what was skipped are unknown.
    unknown: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    remarks: Vec<String>,
}

#[derive(Serialize)]
struct Row {
    service: Option<String>,
    frontend: String,
    #[serde(flatten)]
    leads: Leads,
    /// Why it has no backend. Only for files.
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<String>,
}

struct Source {
    targets: BTreeMap<Frontend, Target>,
    directory: Result<Directory, String>,
    /// By service port.
    empty_sets: HashMap<u64, String>,
    /// What the files have that is not served.
    remarks: Vec<String>,
}

impl Services {
    pub fn execute(self) -> Result<Found> {
        let Source { targets, directory, empty_sets, remarks } = self.read()?;
        let (unknown, Directory { mut names, mut skipped }) =
            (directory.as_ref().err().cloned(), directory.unwrap_or_default());
        if let Some(name) = &self.name {
            names = [(service_key(name), name.to_string())].into();
            skipped.retain(|it| it.name == name.to_string());
        }
        let mut describer = Describer::default();
        let row = |(frontend, target): (&Frontend, &Target)| Row {
            service: names.get(&Set::service(target.service_port)).cloned(),
            frontend: frontend.to_string(),
            leads: describer.leads(target),
            reason: empty_sets.get(&target.service_port).cloned(),
        };
        let mut frontends: Vec<_> = targets
            .iter()
            .map(row)
            .filter(|it| self.name.is_none() || it.service.is_some())
            .collect();
        frontends.sort_by(|a, b| a.service.cmp(&b.service));
        let listing = Listing { frontends, skipped, unknown, remarks };
        let is_whole = self.name.is_some() || self.format.json;
        ensure!(
            !is_whole || listing.entries() <= MOST_WRITTEN,
            "that would be over {MOST_WRITTEN} backends and ranges; the list with neither --json nor a name is shortened"
        );
        self.format.show(&listing, |it, page| {
            it.write(page, if is_whole { usize::MAX } else { SHOWN_IN_A_LIST })
        })?;
        let is_absent = self.name.is_some() && listing.frontends.is_empty();
        Ok(Found::trouble_if(is_absent || (self.from_file.is_some() && !listing.is_all_served())))
    }

    fn read(&self) -> Result<Source> {
        let Some(path) = &self.from_file else {
            return Ok(Source {
                targets: Inspection::require(&self.pins.pin_dir)?.targets()?,
                directory: ask_plan(&Query::Directory),
                empty_sets: HashMap::new(),
                remarks: Vec::new(),
            });
        };
        let (plan, remarks) = plan_of_files(path)?;
        Ok(Source {
            targets: plan.targets().map(|(frontend, target)| (*frontend, target.clone())).collect(),
            directory: Ok(plan.directory()),
            empty_sets: plan.empty_sets(),
            remarks,
        })
    }
}

impl Listing {
    fn entries(&self) -> usize {
        let leads = self.frontends.iter().map(|it| &it.leads);
        leads.map(|it| it.backends.len() + it.outside_backends.len() + it.source_ranges.len()).sum()
    }

    fn is_all_served(&self) -> bool {
        self.skipped.is_empty()
            && self.remarks.is_empty()
            && self.frontends.iter().all(|it| it.reason.is_none())
    }

    fn write(&self, page: &mut Page, most: usize) {
        let backends = |all: &[_]| if all.is_empty() { "none".into() } else { some_of(all, most) };
        let row = |Row { service, frontend, leads, reason }: &Row| {
            let notes = [
                reason.clone(),
                (leads.backends.is_empty() && leads.served_somewhere)
                    .then(|| "the traffic policy is Local, and other nodes have them all".into()),
                (!Arc::ptr_eq(&leads.outside_backends, &leads.backends))
                    .then(|| format!("from outside: {}", backends(&leads.outside_backends))),
                (!leads.source_ranges.is_empty())
                    .then(|| format!("only from {}", some_of(&leads.source_ranges, most))),
                (leads.affinity_seconds > 0)
                    .then(|| format!("affinity {} s", leads.affinity_seconds)),
            ];
            let parts = Vec::from_iter(
                [backends(&leads.backends)].into_iter().chain(notes.into_iter().flatten()),
            );
            [service.as_deref().unwrap_or("?").into(), frontend.clone(), parts.join("; ")]
        };
        page.table(
            0,
            [["SERVICE", "FRONTEND", "BACKENDS"].map(String::from)]
                .into_iter()
                .chain(self.frontends.iter().map(row)),
        );
        if !self.skipped.is_empty() {
            page.section("Not served in full");
            page.table(
                2,
                self.skipped.iter().map(|skipped| {
                    [
                        format!("{} {}", skipped.kind, skipped.name),
                        skipped.reason.clone(),
                        skipped.message.clone(),
                    ]
                }),
            );
        }
        if !self.remarks.is_empty() {
            page.section("Not served from the files");
            page.table(2, self.remarks.iter().map(|remark| [remark.clone()]));
        }
        if let Some(cause) = &self.unknown {
            page.section(format!("WARN: names, and what is not served, are unknown: {cause}"));
        }
    }
}
