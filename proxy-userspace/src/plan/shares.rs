//! Shares the room for backends out by max-min fairness: where not all fit, the largest Services are
//! cut down to one size, and no other loses any. The order of events plays no part.

use std::collections::BTreeMap;

use super::size::Size;

#[derive(Default)]
pub struct Shares {
    /// How many Services ask for each amount, up to the limit for one.
    demands: BTreeMap<usize, usize>,
    total: usize,
}

/// The most that a Service can ask for and get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Level(usize);

impl Level {
    pub const HIGHEST: Self = Self(Size::SERVICE_LIMIT.backends);

    /// What a Service gets that asks for too much. It is rounded down by up to a quarter, so that
    /// each change to another Service does not have this one planned again.
    pub fn cut(self, demand: usize) -> Option<usize> {
        let dropped_bits = self.0.max(1).ilog2().saturating_sub(2);
        (demand > self.0).then_some(self.0 >> dropped_bits << dropped_bits)
    }
}

impl Shares {
    pub fn replace(&mut self, old: usize, new: usize) {
        let [old, new] = [old, new].map(|demand| demand.min(Level::HIGHEST.0));
        self.total = self.total - old + new;
        if new > 0 {
            *self.demands.entry(new).or_default() += 1;
        }
        match self.demands.get_mut(&old) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(self.demands.remove(&old)),
        }
    }

    pub fn total(&self) -> usize {
        self.total
    }

    pub fn level(&self, room: usize) -> Level {
        if self.total <= room {
            return Level::HIGHEST;
        }
        let (mut uncut, mut cut, mut demands) =
            (self.total, 0, self.demands.iter().rev().peekable());
        while let Some((demand, count)) = demands.next() {
            (uncut, cut) = (uncut - demand * count, cut + count);
            let (level, next) =
                (room.saturating_sub(uncut) / cut, demands.peek().map_or(0, |(next, _)| **next));
            if level >= next {
                return Level(level);
            }
        }
        Level(0)
    }
}
