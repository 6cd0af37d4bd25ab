//! Whether this node has a route to a backend, and whether that answers.

use std::{
    fmt,
    net::IpAddr,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use nix::{
    net::if_::if_indextoname,
    poll::{PollFd, poll},
};
use proxy_common::{BackendKey, Protocol};

use crate::host::{
    netlink::Netlink,
    probe::{DNS_QUERY, Probe, ProbeFailure},
    routes::{self, Route},
};

/// Long enough for one lost SYN.
const DEADLINE: Duration = Duration::from_millis(1500);
/// Each probe takes a descriptor.
const AT_ONCE: usize = 256;

pub fn routes(addresses: impl Iterator<Item = IpAddr>) -> Result<Vec<Route>> {
    let mut netlink = Netlink::open(0).context("cannot open a netlink socket; allow AF_NETLINK")?;
    let route = |address| {
        routes::to(&mut netlink, address)
            .with_context(|| format!("cannot look up the route to {address}"))
    };
    addresses.map(route).collect()
}

pub fn interface_name(index: u32) -> String {
    if_indextoname(index).map_or(index.to_string(), |name| name.to_string_lossy().into())
}

/// Much as `ip route get` puts it.
pub fn describe(route: Route) -> String {
    match route {
        Route::Missing => "no route".into(),
        Route::Local => "this node".into(),
        Route::Out { device, gateway, is_default } => format!(
            "{}{}dev {}",
            if is_default { "the default route, " } else { "" },
            gateway.map(|gateway| format!("via {gateway} ")).unwrap_or_default(),
            interface_name(device)
        ),
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answer {
    Answered,
    Failed(ProbeFailure),
    /// Silence from a UDP server that may never answer.
    Unknown,
    /// It is SCTP.
    NotProbed,
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Answered => "answers",
            Self::Failed(ProbeFailure::Refused) => "refuses",
            Self::Failed(ProbeFailure::Silent) => "does not answer",
            Self::Failed(ProbeFailure::Unreachable) => "is unreachable",
            Self::Failed(ProbeFailure::NoRoute) => "has no route",
            Self::NotProbed => "is not probed",
            Self::Unknown => "neither answers nor refuses",
        })
    }
}

/// A backend to probe.
#[derive(Clone, Copy)]
pub struct Dialled {
    pub key: BackendKey,
    pub is_dns: bool,
}

/// Probes each from the node's own address. UDP that is not DNS gets an empty datagram.
pub fn dial(backends: &[Dialled]) -> Result<Vec<Answer>> {
    let answers = backends.chunks(AT_ONCE).map(dial_at_once).collect::<std::io::Result<Vec<_>>>();
    Ok(answers.context("cannot send a probe")?.concat())
}

fn dial_at_once(backends: &[Dialled]) -> std::io::Result<Vec<Answer>> {
    let (mut answers, mut under_way, began) = (Vec::new(), Vec::new(), Instant::now());
    for (at, Dialled { key, is_dns }) in backends.iter().enumerate() {
        if key.protocol() == Protocol::Sctp {
            answers.push(Answer::NotProbed);
            continue;
        }
        let (probe, must_answer) = (Probe::open(key)?, *is_dns || key.protocol() == Protocol::Tcp);
        answers.push(match probe.start(if *is_dns { DNS_QUERY } else { &[] }) {
            Err(error) => Answer::Failed(ProbeFailure::of_start(error)?),
            Ok(()) => {
                under_way.push((at, probe));
                if must_answer { Answer::Failed(ProbeFailure::Silent) } else { Answer::Unknown }
            }
        });
    }
    while let Some(left) = DEADLINE.checked_sub(began.elapsed()).filter(|_| !under_way.is_empty()) {
        let awaited = under_way.iter().map(|(_, probe)| probe.awaited());
        let mut sources = Vec::from_iter(awaited.map(|(fd, flags)| PollFd::new(fd, flags)));
        // An interrupted wait only makes the next round early.
        let _ = poll(&mut sources, left.as_millis() as u16 + 1);
        let mut is_ready =
            Vec::from_iter(sources.iter().map(|it| it.any() == Some(true))).into_iter();
        for (at, probe) in under_way.extract_if(.., |_| is_ready.next() == Some(true)) {
            answers[at] = probe.outcome().map_or_else(Answer::Failed, |()| Answer::Answered);
        }
    }
    Ok(answers)
}
