//! How this node gets to each backend, and under `--probe`, whether that answers.

use std::{
    collections::{BTreeMap, HashMap},
    net::{IpAddr, SocketAddr},
};

use anyhow::Result;
use proxy_common::{Backend, BackendKey, BackendStats};
use serde::Serialize;

use super::story::Story;
use crate::{
    cli::output::{named, some_of},
    host::{probe::ProbeFailure, routes::Route},
    plan::endpoints::{Located, Place},
    survey::reachability::{self, Answer, Dialled},
};

const MOST_PROBED: usize = 1024;

#[derive(Serialize)]
pub struct BackendStory {
    pub address: IpAddr,
    pub pod: Option<String>,
    pub route: String,
    /// Each port's, as `8080/TCP answers`.
    pub answers: Vec<String>,
    #[serde(skip)]
    pub is_troubled: bool,
}

#[derive(Default)]
pub struct Backends {
    /// The troubled ones first.
    pub all: Vec<BackendStory>,
    pub problems: Vec<String>,
    pub unchecked: Vec<String>,
}

/// Those that clients are sent to, and those that would be but for an ejection.
fn in_use(stories: &[Story]) -> Vec<Dialled> {
    let mut all = BTreeMap::new();
    for (story, held) in stories.iter().filter_map(|story| Some((story, story.held.as_ref()?))) {
        let is_dns = held.frontend.is_udp() && held.frontend.port == BackendStats::DNS_PORT;
        let chosen = held.leads.backends.iter().chain(held.leads.outside_backends.iter());
        let key = |it: &SocketAddr| {
            BackendKey::behind(&held.frontend, &Backend::new(it.ip().into(), it.port()))
        };
        for backend in chosen.chain(story.outliers.iter().map(|it| &it.backend)) {
            *all.entry(key(backend)).or_default() |= is_dns;
        }
    }
    all.into_iter().map(|(key, is_dns)| Dialled { key, is_dns }).collect()
}

impl Backends {
    pub fn examine(stories: &[Story], endpoints: &[Located], probes: bool) -> Result<Self> {
        let (used, mut found) = (in_use(stories), Self::default());
        let answers = if probes {
            reachability::dial(&used[..used.len().min(MOST_PROBED)])?
        } else {
            Vec::new()
        };
        let mut ports = BTreeMap::<_, Vec<_>>::new();
        for (at, Dialled { key, .. }) in used.iter().enumerate() {
            ports.entry(key.address.ip()).or_default().extend(answers.get(at).map(|it| (key, *it)));
        }
        let located = HashMap::<_, _>::from_iter(endpoints.iter().map(|it| (it.address, it)));
        let routes = reachability::routes(ports.keys().copied())?;
        let mut troubles = BTreeMap::<_, Vec<_>>::new();
        let mut doubted = Vec::new();
        for ((address, answers), route) in ports.into_iter().zip(routes) {
            let endpoint = located.get(&address);
            let is_outlier =
                stories.iter().flat_map(|it| &it.outliers).any(|it| it.backend.ip() == address);
            let place = endpoint.map_or(Place::External, |it| it.place);
            let trouble = Trouble::of(route, place, answers.iter().map(|(_, it)| *it), is_outlier);
            let is_by_default =
                matches!((route, place), (Route::Out { is_default: true, .. }, Place::Remote(_)));
            doubted.extend(
                (is_by_default && answers.is_empty() && trouble.is_none()).then_some(address),
            );
            let pod = endpoint.and_then(|it| it.pod.clone());
            trouble.inspect(|it| {
                troubles.entry(*it).or_default().push(named(address, &[pod.as_deref()]))
            });
            let answer = |(key, it): &(&BackendKey, Answer)| {
                format!("{}/{} {it}", key.port, key.protocol().as_str())
            };
            found.all.push(BackendStory {
                address,
                pod,
                route: reachability::describe(route),
                answers: answers.iter().map(answer).collect(),
                is_troubled: trouble.is_some() || is_outlier,
            });
        }
        found.all.sort_by_key(|backend| !backend.is_troubled);
        found
            .problems
            .extend(troubles.iter().map(|(trouble, backends)| trouble.tell(&some_of(backends, 4))));
        found.unchecked.extend((!doubted.is_empty()).then(|| {
            format!("the route to {}, which is the default one; that is wrong unless the network routes pods", some_of(&doubted, 4))
        }));
        found.unchecked.extend(match used.len() - answers.len() {
            0 => None,
            _ if !probes => Some("whether the backends answer; --probe dials each".into()),
            rest => Some(format!("{rest} backends, since only {MOST_PROBED} are probed")),
        });
        if answers.contains(&Answer::Unknown) {
            found.unchecked.push("the UDP backends that stayed silent, as a sound one may".into());
        }
        if answers.contains(&Answer::NotProbed) {
            found
                .unchecked
                .push("the SCTP backends, since a probe would load the sctp module".into());
        }
        Ok(found)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Trouble {
    NoRoute,
    /// It is a pod that only the default route leads to, and that does not get there.
    NoRouteOfItsOwn,
    Refuses,
    DoesNotAnswer,
}

impl Trouble {
    fn of(
        route: Route,
        place: Place,
        answers: impl Iterator<Item = Answer>,
        is_outlier: bool,
    ) -> Option<Self> {
        let answers = Vec::from_iter(answers);
        let refuses = answers.contains(&Answer::Failed(ProbeFailure::Refused));
        let fails = answers.iter().any(|answer| matches!(answer, Answer::Failed(_)));
        let is_heard = refuses || answers.contains(&Answer::Answered);
        match (route, place) {
            (Route::Missing, _) => Some(Self::NoRoute),
            // Some clouds route pods themselves, so for another node's the route alone proves nothing.
            (Route::Out { is_default: true, .. }, Place::Local) if !is_heard => {
                Some(Self::NoRouteOfItsOwn)
            }
            (Route::Out { is_default: true, .. }, Place::Remote(_))
                if !is_heard && (fails || is_outlier) =>
            {
                Some(Self::NoRouteOfItsOwn)
            }
            _ if refuses => Some(Self::Refuses),
            _ => fails.then_some(Self::DoesNotAnswer),
        }
    }

    fn tell(self, backends: &str) -> String {
        match self {
            Self::NoRoute => format!(
                "this node has no route to {backends}; check the CNI's agent, and `ip route`"
            ),
            Self::NoRouteOfItsOwn => format!(
                "this node has no route to {backends} but its default one, which does not get there; check the CNI's agent, and `ip route`"
            ),
            Self::Refuses => format!(
                "this node's probe is refused by {backends}; check that the pod listens on the Service's target port"
            ),
            Self::DoesNotAnswer => format!(
                "this node's probe gets no answer from {backends}; check the pod, its node and its NetworkPolicy"
            ),
        }
    }
}
