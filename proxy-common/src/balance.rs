//! Consistent hashing, with no table: rendezvous hashing over a window of a sorted run.
//!
//! Each backend gets a score for the client, and the highest wins. In a run that is longer than
//! [`ClientHash::WINDOW`], only that many neighbours compete, from a place that the client picks.
//!
//! Nodes of different releases must agree, so none of this may ever change.

use zerocopy::transmute;

use crate::{
    address::Address,
    tables::{Backend, Run},
};

/// How a new connection's backend is picked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u8)]
pub enum Balance {
    #[default]
    Random = 1,
    /// By the client's address and port.
    FlowHash = 2,
    /// By its address.
    SourceHash = 3,
}

impl Balance {
    pub const ALL: [Self; 3] = [Self::Random, Self::FlowHash, Self::SourceHash];

    /// In the maps, 0 stands for no choice.
    #[inline(always)]
    pub fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&balance| balance as u8 == code)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Random => "random",
            Self::FlowHash => "flow-hash",
            Self::SourceHash => "source-hash",
        }
    }
}

/// The finaliser of SplitMix64.
#[inline(always)]
fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

#[inline(always)]
fn halves(address: &Address) -> [u64; 2] {
    let [high, low]: [u64; 2] = transmute!(*address);
    [u64::from_le(high), u64::from_le(low)]
}

/// All that the choice knows of a client. The frontend is no part of it, so that a NodePort leads
/// to the same backend on every node's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientHash(pub u64);

impl ClientHash {
    pub const WINDOW: u32 = 256;

    #[inline(always)]
    pub fn of_source(address: &Address) -> Self {
        let [high, low] = halves(address);
        Self(mix(mix(high ^ 0x9e37_79b9_7f4a_7c15) ^ low))
    }

    #[inline(always)]
    pub fn of_flow(address: &Address, port: u16) -> Self {
        Self(mix(Self::of_source(address).0 ^ u64::from(port)))
    }

    /// For a socket, which has no address yet. Every node counts its cookies from the same start.
    #[inline(always)]
    pub fn of_namespace(node_seed: u32, netns_cookie: u64) -> Self {
        Self(mix(mix(node_seed.into()) ^ netns_cookie))
    }

    /// The position of the window's element number `step`, in a run of `count`.
    #[inline(always)]
    pub fn position(self, step: u32, count: u32) -> u32 {
        let position = (((self.0 >> 32) * u64::from(count)) >> 32) as u32 + step;
        // With no branch, which the verifier would have to follow both ways.
        let is_inside = (u64::from(position).wrapping_sub(count.into()) >> 32) as u32;
        position.wrapping_sub(count & !is_inside)
    }

    /// The backend's score, with its `position` in the lowest bits.
    #[inline(always)]
    pub fn bid(self, backend: &Backend, position: u32) -> u64 {
        let [high, low] = halves(&backend.address);
        let rest = (high ^ high >> 32).wrapping_add(u64::from(backend.port) << 32);
        let score = mix(self.0 ^ low ^ rest.wrapping_mul(0x9e37_79b9_7f4a_7c15));
        score & !u64::from(Run::MAX_COUNT) | u64::from(position)
    }

    #[inline(always)]
    pub fn position_of(bid: u64) -> u32 {
        bid as u32 & Run::MAX_COUNT
    }

    /// What the programs pick from a sorted `run`.
    pub fn pick(self, run: &[Backend]) -> Option<&Backend> {
        let count = run.len() as u32;
        let positions = (0..count.min(Self::WINDOW)).map(|step| self.position(step, count));
        let best = positions.map(|position| self.bid(&run[position as usize], position)).max()?;
        run.get(Self::position_of(best) as usize)
    }
}

#[cfg(test)]
mod tests {
    extern crate std;

    use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
    use std::{collections::BTreeMap, vec::Vec};

    use super::*;

    /// Neighbouring addresses, as a CNI gives them out: 50 pods in each node's range.
    fn pods(count: u32, is_v4: bool) -> Vec<Backend> {
        let address = |node: u32, host: u32| match is_v4 {
            true => IpAddr::from(Ipv4Addr::from(0x0af4_0002 + (node << 8) + host)),
            false => Ipv6Addr::new(0xfd00, 0x244, node as u16, 0, 0, 0, 0, host as u16 + 2).into(),
        };
        (0..count).map(|pod| Backend::new(address(pod / 50, pod % 50).into(), 8080)).collect()
    }

    /// One subnet's addresses, or one address's ports.
    fn clients(count: u32, balance: Balance) -> impl Iterator<Item = ClientHash> {
        let address = |number: u32| Address::v4((0x6440_0000 + number).into());
        (0..count).map(move |number| match balance {
            Balance::SourceHash => ClientHash::of_source(&address(number)),
            _ => ClientHash::of_flow(&address(number >> 16), number as u16),
        })
    }

    fn cases() -> [(bool, Balance); 2] {
        [(true, Balance::SourceHash), (false, Balance::FlowHash)]
    }

    #[test]
    fn each_backend_gets_within_a_tenth_of_an_even_share() {
        const SHARE: u32 = 1500;
        for (is_v4, balance) in cases() {
            for count in [10, 100] {
                let (run, mut shares) = (pods(count, is_v4), BTreeMap::<_, u32>::new());
                for client in clients(count * SHARE, balance) {
                    *shares.entry(client.pick(&run)).or_default() += 1;
                }
                assert_eq!(shares.len(), run.len());
                let worst = shares.values().map(|share| share.abs_diff(SHARE)).max();
                assert!(worst < Some(SHARE / 10), "{count} backends, {balance:?}: {worst:?}");
            }
        }
    }

    #[test]
    fn a_backend_that_comes_or_goes_moves_its_own_share_and_next_to_no_other() {
        const CLIENTS: u32 = 4000;
        for (is_v4, balance) in cases() {
            // 257 has one more than the window.
            for (count, changed) in [(2, 0), (10, 4), (100, 99), (257, 0), (5000, 2500)] {
                let with = pods(count, is_v4);
                let mut without = with.clone();
                let changed = without.remove(changed);
                let (mut own, mut others) = (0, 0);
                for client in clients(CLIENTS, balance) {
                    let (before, after) = (client.pick(&with), client.pick(&without));
                    own += u32::from(before == Some(&changed));
                    others += u32::from(before != Some(&changed) && before != after);
                }
                let even = CLIENTS / count;
                assert!(own.abs_diff(even) <= 4 * even.isqrt() + 4, "{own} of {count}'s");
                let most = if count <= ClientHash::WINDOW { 0 } else { CLIENTS / 150 };
                assert!(others <= most, "{others} others moved among {count}");
            }
        }
    }
}
