//! An explanation as text, in which the frontends that say the same are told once.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    sync::Arc,
};

use proxy_common::Set;

use super::{
    backends::BackendStory,
    story::{Held, Setting, Story, fates},
};
use crate::{
    cli::output::{Page, named, some_of},
    plan::describe::{Account, EndpointAccount, Leads, Rule},
};

const BACKENDS_SHOWN: usize = 20;
const FRONTENDS_SHOWN: usize = 8;

/// Why an endpoint is left out. An ejection has a row of its own.
fn rule(endpoint: &EndpointAccount) -> Option<String> {
    match (endpoint.left_out, endpoint.left_out_for_outside) {
        (None, None) | (Some(Rule::Ejected), Some(Rule::Ejected)) => None,
        (Some(rule), Some(other)) if rule == other => Some(rule.as_str().into()),
        (inside, outside) => {
            let sides = [(inside, "inside"), (outside, "outside")]
                .map(|(rule, side)| Some(format!("for {side} clients: {}", rule?.as_str())));
            Some(Vec::from_iter(sides.into_iter().flatten()).join("; "))
        }
    }
}

fn left_out(story: &Story) -> impl Iterator<Item = (String, SocketAddr)> {
    let endpoints = story.api.iter().flat_map(|account| &account.endpoints);
    endpoints.filter_map(|endpoint| Some((rule(endpoint)?, endpoint.address)))
}

/// All that a story says, but for addresses and ports.
#[derive(PartialEq)]
struct Gist {
    service: Option<String>,
    fates: [String; 3],
    counts: Option<[usize; 2]>,
    rules: Vec<String>,
}

impl Gist {
    fn of(story: &Story, setting: Setting) -> Self {
        let any = |list: &[SocketAddr]| Arc::from_iter(list.first().map(|_| ([0; 4], 0).into()));
        let blank = story.held.as_ref().map(|held| Held {
            leads: Leads {
                backends: any(&held.leads.backends),
                outside_backends: any(&held.leads.outside_backends),
                source_ranges: held
                    .leads
                    .source_ranges
                    .first()
                    .map(|_| String::new())
                    .into_iter()
                    .collect(),
                ..held.leads
            },
            ..*held
        });
        let mut rules = Vec::from_iter(left_out(story).map(|(rule, _)| rule));
        rules.sort();
        Self {
            service: story.api.as_ref().map(|account| account.service.clone()),
            fates: fates(blank.as_ref(), setting),
            counts: story
                .held
                .as_ref()
                .map(|it| [it.leads.backends.len(), it.leads.outside_backends.len()]),
            rules,
        }
    }
}

/// Frontends of different ports or families may have different backends, and still say the same.
fn agree(this: &Story, that: &Story) -> bool {
    this.held.as_ref().zip(that.held.as_ref()).is_none_or(|(this, that)| {
        Set::service(this.service_port) == Set::service(that.service_port)
            && (this.service_port != that.service_port || this.leads == that.leads)
    })
}

fn fold(stories: &[Story], setting: Setting) -> Vec<Vec<&Story>> {
    let mut groups = Vec::<(Gist, Vec<&Story>)>::new();
    for story in stories {
        let gist = Gist::of(story, setting);
        match groups
            .iter_mut()
            .find(|(its, all)| *its == gist && all.iter().all(|it| agree(it, story)))
        {
            Some((_, group)) => group.push(story),
            None => groups.push((gist, vec![story])),
        }
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

/// The first one's, with the backends and ranges of all.
fn merged(group: &[&Story]) -> Option<Held> {
    fn union<'a, T: Clone + Ord + 'a>(lists: impl Iterator<Item = &'a Arc<[T]>>) -> Arc<[T]> {
        BTreeSet::from_iter(lists.flat_map(|list| list.iter().cloned())).into_iter().collect()
    }
    let (first, all) = (group.first()?.held.as_ref()?, group.iter().flat_map(|it| &it.held));
    let leads = Leads {
        backends: union(all.clone().map(|it| &it.leads.backends)),
        outside_backends: union(all.clone().map(|it| &it.leads.outside_backends)),
        source_ranges: union(all.map(|it| &it.leads.source_ranges)),
        ..first.leads
    };
    Some(Held { leads, ..*first })
}

/// A row for each kind of frontend.
fn frontends(group: &[&Story]) -> Vec<[String; 2]> {
    let mut kinds = Vec::<(&str, Vec<&str>)>::new();
    for story in group {
        let kind = story.api.as_ref().map_or("frontend", |account| &account.kind);
        let frontend = story.frontend.strip_prefix(kind).map_or(&*story.frontend, str::trim_start);
        match kinds.iter_mut().find(|(it, _)| *it == kind) {
            Some((_, all)) => all.push(frontend),
            None => kinds.push((kind, vec![frontend])),
        }
    }
    kinds.into_iter().map(|(kind, all)| [kind.into(), some_of(&all, FRONTENDS_SHOWN)]).collect()
}

fn title(group: &[&Story]) -> String {
    let accounts = Vec::<&Account>::from_iter(group.iter().flat_map(|story| &story.api));
    let ports = Vec::from_iter(BTreeSet::from_iter(
        accounts.iter().map(|it| format!("{:?}", it.port_name)),
    ));
    accounts.first().map_or("In the kernel".into(), |Account { service, .. }| {
        format!(
            "{service}, port{} {}",
            if ports.len() > 1 { "s" } else { "" },
            some_of(&ports, FRONTENDS_SHOWN)
        )
    })
}

pub fn write_frontends(page: &mut Page, stories: &[Story], setting: Setting) {
    for group in fold(stories, setting) {
        page.section(title(&group));
        let clients = ["from the host", "from a pod", "from outside"].into_iter();
        let fates = clients
            .zip(fates(merged(&group).as_ref(), setting))
            .map(|(who, fate)| [who.into(), fate]);
        let mut by_rule = BTreeMap::<_, BTreeSet<_>>::new();
        for (rule, address) in group.iter().flat_map(|story| left_out(story)) {
            by_rule.entry(rule).or_default().insert(address);
        }
        let left_out = by_rule.into_iter().map(|(rule, all)| {
            [
                "left out".into(),
                format!("{}: {rule}", some_of(&Vec::from_iter(all), FRONTENDS_SHOWN)),
            ]
        });
        let outliers = group.iter().flat_map(|story| &story.outliers).map(|it| {
            [it.state.as_str().into(), format!("{}/{}: {}", it.backend, it.protocol, it.counts)]
        });
        page.table(
            2,
            frontends(&group)
                .into_iter()
                .chain(fates)
                .chain(left_out)
                .chain(BTreeSet::from_iter(outliers)),
        );
    }
}

pub fn write_backends(page: &mut Page, backends: &[BackendStory]) {
    if backends.is_empty() {
        return;
    }
    page.section("Backends");
    let row = |it: &BackendStory| {
        [named(it.address, &[it.pod.as_deref()]), it.route.clone(), it.answers.join(", ")]
    };
    page.table(2, backends.iter().take(BACKENDS_SHOWN).map(row));
    if backends.len() > BACKENDS_SHOWN {
        page.line(format!("  and {} more, which --json lists", backends.len() - BACKENDS_SHOWN));
    }
}
