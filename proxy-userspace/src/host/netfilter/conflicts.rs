//! Rules that work under kube-proxy and not here, since netfilter never sees a Service's address. Pure.

use std::{cell::LazyCell, collections::BTreeSet, net::SocketAddr};

use proxy_common::Frontend;

use super::{
    chain::{Action, Chain, Condition, Field, Hook, Span},
    walk::{Firewall, Place, Probe, holds, numbered, value},
};
use crate::host::network::Network;

/// The Services that rules are judged against.
#[derive(Default)]
pub struct Served {
    pub frontends: Vec<Frontend>,
    /// Some of the backends that outside clients are sent to, each with its protocol.
    pub exposed: Vec<(SocketAddr, u16)>,
}

impl Served {
    /// In each family. A firewall that stops Services stops most of them, so a few backends show it.
    const BACKENDS_TRIED: usize = 32;

    pub fn new(
        frontends: impl Iterator<Item = Frontend>,
        exposed: impl Iterator<Item = (SocketAddr, u16)>,
    ) -> Self {
        let (v4, v6): (BTreeSet<_>, _) = exposed.partition(|(backend, _)| backend.is_ipv4());
        let some = [v4, v6].into_iter().flat_map(|all| all.into_iter().take(Self::BACKENDS_TRIED));
        Self { frontends: frontends.collect(), exposed: some.collect() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    DnatStatus,
    OriginalDestination,
    Prerouting,
    Helper,
}

impl Kind {
    fn explanation(self) -> &'static str {
        match self {
            Self::DnatStatus => {
                "admits Services by conntrack's DNAT status, which socklb's packets lack, so outside clients are stopped; accept traffic to the backends there, in firewalld with a policy to a zone that has the pod range as its source"
            }
            Self::OriginalDestination => {
                "asks conntrack for a Service's address, and conntrack sees only the backend's; to route replies by that address, use `ip rule add from ADDRESS lookup TABLE`"
            }
            Self::Prerouting => {
                "matches a Service's address or NodePort, and netfilter sees the backend's in its place; match the backends in a forward chain, or use loadBalancerSourceRanges"
            }
            Self::Helper => {
                "gives a Service's port a conntrack helper, whose related connections socklb does not translate; keep the server to one port, as `dnsmasq --tftp-single-port` does"
            }
        }
    }
}

/// A warning for each kind of conflict, which ends in its remedy. `served` is asked only if needed.
pub fn find(chains: &[Chain], network: &Network, served: impl FnOnce() -> Served) -> Vec<String> {
    let firewall = Firewall::new(chains);
    let services = LazyCell::new(|| Services::new(served()));
    let (early, mut found) = (firewall.reached_from(Hook::Prerouting), BTreeSet::new());
    let mut asks_for_dnat = false;
    for (place, rule) in chains.iter().flat_map(numbered) {
        let [original, destination, ports] =
            [Field::OriginalDestination, Field::Destination, Field::Port].map(|it| rule.spans(it));
        let kind = match (original, destination, ports) {
            (Some(spans), ..) => services.has(spans, None).then_some(Kind::OriginalDestination),
            (.., Some(ports)) if rule.action == Action::Helper => services
                .has(destination.unwrap_or(&[0..=u128::MAX]), Some(ports))
                .then_some(Kind::Helper),
            _ if !early.contains(place.0) => None,
            (_, Some(spans), _) if services.has(spans, ports) => Some(Kind::Prerouting),
            (.., Some(ports)) => {
                services.has_node_port(ports, destination, network).then_some(Kind::Prerouting)
            }
            _ => None,
        };
        found.extend(kind.map(|kind| (kind, place)));
        let tells_dnat = |it: &Condition| matches!(it, Condition::State { translated, plain } if translated != plain);
        asks_for_dnat |= rule.conditions.iter().any(tells_dnat);
    }
    if asks_for_dnat {
        let probes =
            services.exposed.iter().map(|&(to, protocol)| Probe::new(to, protocol, network));
        found.extend(
            probes
                .flat_map(|probe| firewall.relies_on_dnat(probe))
                .map(|place| (Kind::DnatStatus, place)),
        );
    }
    let describe = |same: &[(Kind, Place<'_>)]| {
        let others =
            if same.len() > 1 { format!(", like {} more,", same.len() - 1) } else { String::new() };
        format!("{}{others} {}", same[0].1, same[0].0.explanation())
    };
    Vec::from_iter(found).chunk_by(|this, next| this.0 == next.0).map(describe).collect()
}

/// [`Served`], in a form that is quick to search.
struct Services {
    addresses: BTreeSet<(u128, u16)>,
    node_ports: BTreeSet<u128>,
    exposed: Vec<(SocketAddr, u16)>,
}

impl Services {
    fn new(Served { frontends, exposed }: Served) -> Self {
        let (node_ports, others): (Vec<Frontend>, _) =
            frontends.iter().partition(|it| it.node_port != 0);
        Self {
            addresses: others.iter().map(|it| (value(it.address), it.port)).collect(),
            node_ports: node_ports.iter().map(|it| it.port.into()).collect(),
            exposed,
        }
    }

    /// Whether a frontend is there. Where the backends are too, as in all of 10.0.0.0/8, a rule with
    /// no ports goes on matching.
    fn has(&self, addresses: &[Span], ports: Option<&[Span]>) -> bool {
        let has_backend =
            self.exposed.iter().any(|(to, _)| holds(addresses, value(to.ip().into())));
        let within =
            |span: &Span| self.addresses.range((*span.start(), 0)..=(*span.end(), u16::MAX));
        let mut frontends = addresses.iter().filter(|span| !span.is_empty()).flat_map(within);
        frontends.any(|&(_, port)| ports.map_or(!has_backend, |ports| holds(ports, port)))
    }

    fn has_node_port(&self, ports: &[Span], addresses: Option<&[Span]>, network: &Network) -> bool {
        let has_port =
            |span: &Span| !span.is_empty() && self.node_ports.range(span.clone()).next().is_some();
        ports.iter().any(has_port)
            && addresses
                .is_none_or(|spans| network.assigned().any(|own| holds(spans, value(own.into()))))
    }
}
