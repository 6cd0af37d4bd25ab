//! A number that is equal on all nodes that have seen the same versions of the same objects.

use std::{
    hash::Hasher as _,
    ops::{Add, Sub},
};

use siphasher::sip::SipHasher13;

use super::facts::Name;

/// A sum of hashes, so that neither the order of events nor a relist changes it. Releases must agree
/// on it, or a fleet in mid-upgrade would seem to be apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest(u64);

impl Digest {
    pub fn of(name: &Name, version: &str) -> Self {
        let mut hasher = SipHasher13::new();
        for part in [name.namespace(), "/", name.name(), "@", version] {
            hasher.write(part.as_bytes());
        }
        Self(hasher.finish())
    }

    /// 48 bits, which a Prometheus sample holds exactly.
    pub fn number(self) -> u64 {
        self.0 & ((1 << 48) - 1)
    }
}

impl Add for Digest {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0))
    }
}

impl Sub for Digest {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.wrapping_sub(other.0))
    }
}
