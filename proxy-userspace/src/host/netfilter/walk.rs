//! Follows a packet through a firewall's chains. Pure.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::SocketAddr,
};

use proxy_common::{Address, Family};

use super::chain::{self, Action, Chain, Condition, Field, Hook, Rule, Span};
use crate::host::network::Network;

/// As many jumps as nftables allows.
const DEEPEST: u32 = 16;

/// A rule, by its chain and its number there, counted from 1.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place<'a>(pub &'a str, usize);

impl fmt::Display for Place<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rule {} of {}", self.1, self.0)
    }
}

pub fn numbered(chain: &Chain) -> impl Iterator<Item = (Place<'_>, &Rule)> {
    (1..).map(|number| Place(&chain.name, number)).zip(&chain.rules)
}

pub fn value(address: Address) -> u128 {
    u128::from_be_bytes(address.octets)
}

pub fn holds(spans: &[Span], value: impl Into<u128>) -> bool {
    let value = value.into();
    spans.iter().any(|span| span.contains(&value))
}

/// An outside client's first packet, on its way to a backend.
#[derive(Clone, Copy)]
pub struct Probe {
    to: SocketAddr,
    protocol: u16,
    device: u128,
    hook: Hook,
    is_translated: bool,
}

impl Probe {
    pub fn new(to: SocketAddr, protocol: u16, network: &Network) -> Self {
        let mut links = network.links.values();
        let uplink =
            links.find(|link| link.addresses.iter().any(|it| network.sources.contains(&it.addr())));
        let device = uplink.map_or(0, |link| chain::number(link.name.as_bytes(), 16, 0));
        let hook =
            if network.assigned().any(|own| own == to.ip()) { Hook::Input } else { Hook::Forward };
        Self { to, protocol, device, hook, is_translated: false }
    }

    /// What cannot be told, such as a test of its source, is taken to be for other packets.
    fn meets(self, condition: &Condition) -> bool {
        match *condition {
            Condition::State { translated, plain } => {
                if self.is_translated {
                    translated
                } else {
                    plain
                }
            }
            Condition::Within { field, ref spans, is_negated } => {
                let own = match field {
                    Field::Family => {
                        if self.to.is_ipv4() {
                            2
                        } else {
                            10
                        }
                    }
                    Field::Protocol => self.protocol.into(),
                    Field::Device => self.device,
                    Field::Destination => value(self.to.ip().into()),
                    Field::Port => self.to.port().into(),
                    Field::OriginalDestination => return false,
                };
                holds(spans, own) != is_negated
            }
            Condition::Unknown => false,
        }
    }
}

/// What a chain does with a packet.
enum Fate<'a> {
    Dropped(Place<'a>),
    MayPass,
    Returned,
}

/// Chains by their names.
pub struct Firewall<'a>(HashMap<&'a str, &'a Chain>);

impl<'a> Firewall<'a> {
    pub fn new(chains: &'a [Chain]) -> Self {
        Self(chains.iter().map(|chain| (&*chain.name, chain)).collect())
    }

    /// The base chains that see `probe`.
    fn crossed_by(&self, probe: Probe) -> impl Iterator<Item = &'a Chain> {
        let family = Family::of(probe.to.ip());
        self.on(probe.hook).filter(move |chain| chain.family.is_none_or(|it| it == family))
    }

    /// The rule or the chain's policy that stops `probe`, whatever the tests that we cannot judge say.
    pub fn stops(&self, probe: Probe) -> Option<String> {
        let stops = |chain: &'a Chain| match self.fate(chain, probe, 0) {
            Fate::Dropped(place) => Some(place.to_string()),
            Fate::Returned if chain.drops => Some(format!("the policy of {}", chain.name)),
            Fate::Returned | Fate::MayPass => None,
        };
        self.crossed_by(probe).filter_map(stops).min()
    }

    fn fate(&self, chain: &'a Chain, probe: Probe, depth: u32) -> Fate<'a> {
        let may_hold = |it: &Condition| matches!(it, Condition::Unknown) || probe.meets(it);
        for (place, rule) in
            numbered(chain).filter(|(_, rule)| rule.conditions.iter().all(may_hold))
        {
            let is_certain = rule.conditions.iter().all(|it| probe.meets(it));
            let below = self.target(rule).map(|target| {
                if depth < DEEPEST { self.fate(target, probe, depth + 1) } else { Fate::MayPass }
            });
            match (&rule.action, below) {
                (Action::Accept, _) | (_, Some(Fate::MayPass)) => return Fate::MayPass,
                (Action::Drop, _) if is_certain => return Fate::Dropped(place),
                (_, Some(dropped @ Fate::Dropped(_))) if is_certain => return dropped,
                (Action::Return | Action::Goto(_), _) if is_certain => return Fate::Returned,
                (Action::Return | Action::Goto(_), _) => return Fate::MayPass,
                _ => {}
            }
        }
        Fate::Returned
    }

    fn on(&self, hook: Hook) -> impl Iterator<Item = &'a Chain> {
        self.0.values().copied().filter(move |chain| chain.hook == Some(hook))
    }

    pub fn reached_from(&self, hook: Hook) -> HashSet<&'a str> {
        let (mut reached, mut next) = (HashSet::new(), Vec::from_iter(self.on(hook)));
        while let Some(chain) = next.pop() {
            if reached.insert(&*chain.name) {
                next.extend(chain.rules.iter().filter_map(|rule| self.target(rule)));
            }
        }
        reached
    }

    fn target(&self, rule: &Rule) -> Option<&'a Chain> {
        let (Action::Jump(name) | Action::Goto(name)) = &rule.action else { return None };
        self.0.get(&**name).copied()
    }

    /// The rules that accept `probe` only if netfilter has translated it.
    pub fn relies_on_dnat(&self, probe: Probe) -> Vec<Place<'a>> {
        let relies = |chain: &'a Chain| {
            let (place, action) = self.decide(chain, Probe { is_translated: true, ..probe }, 0)?;
            let is_dropped =
                self.decide(chain, probe, 0).map_or(chain.drops, |(_, it)| *it == Action::Drop);
            (*action == Action::Accept && is_dropped).then_some(place)
        };
        self.crossed_by(probe).filter_map(relies).collect()
    }

    /// The rule that accepts or drops `probe`, if one does.
    fn decide(
        &self,
        chain: &'a Chain,
        probe: Probe,
        depth: u32,
    ) -> Option<(Place<'a>, &'a Action)> {
        let is_met = |(_, rule): &(_, &Rule)| rule.conditions.iter().all(|it| probe.meets(it));
        for (place, rule) in numbered(chain).filter(is_met) {
            let below = self
                .target(rule)
                .filter(|_| depth < DEEPEST)
                .and_then(|it| self.decide(it, probe, depth + 1));
            match rule.action {
                Action::Accept | Action::Drop => return Some((place, &rule.action)),
                Action::Return | Action::Goto(_) => return below,
                _ if below.is_some() => return below,
                _ => {}
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each rule is an action, after `?` if it has a test that cannot be judged. Jumps lead to `below`.
    fn chain(name: &str, rules: &str) -> Chain {
        let rule = |text: &str| Rule {
            conditions: Vec::from_iter(text.starts_with('?').then_some(Condition::Unknown)),
            action: match text.trim_start_matches('?') {
                "accept" => Action::Accept,
                "drop" => Action::Drop,
                "return" => Action::Return,
                _ => Action::Jump("below".into()),
            },
        };
        Chain {
            name: name.into(),
            rules: rules.split_whitespace().map(rule).collect(),
            ..Chain::default()
        }
    }

    #[test]
    fn only_a_rule_that_surely_stops_a_packet_is_blamed() {
        for (drops, base, below, blamed) in [
            (false, "?drop drop", "", Some("rule 2 of base")),
            (false, "?accept drop", "", None),
            (false, "?return drop", "", None),
            (false, "jump", "drop", Some("rule 1 of below")),
            (false, "?jump", "drop", None),
            (true, "?jump", "?drop", Some("the policy of base")),
            (true, "?jump", "accept", None),
        ] {
            let chains = [
                Chain { hook: Some(Hook::Forward), drops, ..chain("base", base) },
                chain("below", below),
            ];
            let probe = Probe {
                to: ([10, 0, 0, 1], 80).into(),
                protocol: 6,
                device: 0,
                hook: Hook::Forward,
                is_translated: false,
            };
            assert_eq!(Firewall::new(&chains).stops(probe).as_deref(), blamed, "{base} / {below}");
        }
    }
}
