//! Counts over a sample, and what they say. Pure.

use std::{iter::Sum, time::Duration};

use proxy_common::{Failure, Traffic};
use serde::{Serialize, Serializer, ser::SerializeMap as _};

#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub connections: u64,
    pub failures: [u64; Failure::ALL.len()],
}

impl Counts {
    /// No hook hears of a client that gives up at once, or that has no route. So where nothing at all
    /// came of several handshakes, they count as timed out.
    pub fn new(traffic: &Traffic, has_handshakes: bool) -> Self {
        let mut counts = Self { connections: traffic.connections, failures: traffic.failures };
        if has_handshakes && counts.connections >= 3 && traffic.answered + counts.failed() == 0 {
            counts.failures[Failure::TimedOut as usize] = counts.connections;
        }
        counts
    }

    pub fn failed(&self) -> u64 {
        self.failures.iter().sum()
    }
}

impl Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |sum, it| Self {
            connections: sum.connections + it.connections,
            failures: std::array::from_fn(|kind| sum.failures[kind] + it.failures[kind]),
        })
    }
}

#[derive(Clone, Copy)]
pub struct Rates {
    pub counts: Counts,
    pub over: Duration,
}

impl Rates {
    /// To one decimal.
    pub fn of(&self, count: u64) -> f64 {
        (10.0 * count as f64 / self.over.as_secs_f64()).round() / 10.0
    }
}

impl Serialize for Rates {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let rate = |kind: Failure| (kind.as_str(), self.of(self.counts.failures[kind as usize]));
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("connectionsPerSecond", &self.of(self.counts.connections))?;
        map.serialize_entry(
            "failuresPerSecond",
            &std::collections::BTreeMap::from(Failure::ALL.map(rate)),
        )?;
        map.end()
    }
}

/// Whether one backend got more of these connections than a fair draw would give it.
pub fn is_uneven(connections: &[u64]) -> bool {
    /// A fair draw is taken for uneven in under one sample of 8,000.
    const SURPRISE: f64 = 9.0;
    /// A smaller excess troubles nobody, however sure it is.
    const EXCESS: f64 = 1.3;
    let (most, all) =
        (connections.iter().max().copied().unwrap_or(0), connections.iter().sum::<u64>());
    let (share, fair) = (most as f64 / all.max(1) as f64, 1.0 / connections.len() as f64);
    // The Chernoff bound: a fair draw gives a backend that share with a chance below e^-surprise.
    let part = |seen: f64, due: f64| if seen > 0.0 { seen * (seen / due).ln() } else { 0.0 };
    share > EXCESS * fair
        && all as f64 * (part(share, fair) + part(1.0 - share, 1.0 - fair)) > SURPRISE - fair.ln()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fair_draw_is_even_at_any_size_and_one_favourite_is_not() {
        let mut random = fastrand::Rng::with_seed(1);
        for (backends, draws) in
            [(1, 50), (2, 10), (3, 60), (10, 10_000), (5000, 100), (5000, 20_000)]
        {
            for _ in 0..20 {
                let mut counts = vec![0; backends];
                (0..draws).for_each(|_| counts[random.usize(..backends)] += 1);
                assert!(!is_uneven(&counts), "{draws} over {backends}");
            }
        }
        assert!(is_uneven(&[20, 0]) && is_uneven(&[0, 20, 0]) && is_uneven(&[300, 100, 100]));
        assert!(!is_uneven(&[]) && !is_uneven(&[3, 0]) && !is_uneven(&[1_100_000, 1_000_000]));
    }
}
