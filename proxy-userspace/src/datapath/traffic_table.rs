//! The programs' counts for each Service and backend. Any number of readers may use them at once.

use std::{io, path::Path, time::Duration};

use anyhow::{Context as _, Result};
use aya::maps::{MapData, PerCpuArray};
use foldhash::HashMap;
use proxy_common::{Traffic, TrafficKey};

use super::{
    bpf::{
        batch::Batched as _,
        error::{errno, optional},
        map::{Array, Hash, Maps},
        pins::Pins,
    },
    live::{self, COUNTERS, TRAFFIC, TRAFFIC_LEASE},
};
use crate::host::clock;

/// How much longer than its interval a reader may take.
const SLACK: Duration = Duration::from_secs(10);
/// By then every reader has seen an entry's last count, so any may remove it.
const IDLE: Duration = TrafficMeter::LONGEST_INTERVAL.saturating_add(SLACK);

/// What was counted between two readings.
#[derive(Default)]
pub struct TrafficSample {
    pub counts: Vec<(TrafficKey, Traffic)>,
    /// The connections and failures that the table had no room for.
    pub uncounted: u64,
}

#[derive(Default)]
pub struct TrafficMeter {
    /// The entries and the overflow, as last read.
    last: Option<(HashMap<TrafficKey, Traffic>, u64)>,
}

impl TrafficMeter {
    pub const LONGEST_INTERVAL: Duration = Duration::from_secs(60);

    /// Has the programs count until a reading `interval` from now. The first sample is empty.
    pub fn read(&mut self, pin_dir: &Path, interval: Duration) -> Result<TrafficSample> {
        let maps = Maps::open(Pins::at(pin_dir).live(), &[&TRAFFIC, &TRAFFIC_LEASE, &COUNTERS]);
        let mut table: Hash<TrafficKey, Traffic> = maps.require(&TRAFFIC)?;
        let counters: PerCpuArray<MapData, u64> = maps.require(&COUNTERS)?;
        let (entries, overflow) = (
            sweep(&mut table).context("cannot read the traffic map")?,
            live::total(&counters, Traffic::OVERFLOW).unwrap_or(0),
        );
        extend(maps.require(&TRAFFIC_LEASE)?, interval + SLACK)
            .context("cannot have the programs count; run as root")?;
        let sample = self.last.take().map(|(old, old_overflow)| TrafficSample {
            counts: entries
                .iter()
                .filter_map(|(key, it)| Some((*key, since(it, old.get(key))?)))
                .collect(),
            uncounted: overflow.saturating_sub(old_overflow),
        });
        self.last = Some((entries, overflow));
        Ok(sample.unwrap_or_default())
    }
}

fn extend(mut lease: Array<u64>, by: Duration) -> io::Result<()> {
    let until_ns = (clock::monotonic() + by).as_nanos() as u64;
    lease.get(&0, 0).and_then(|others| lease.set(0, until_ns.max(others), 0)).map_err(errno)
}

/// Returns every entry, and removes the idle ones.
fn sweep(table: &mut Hash<TrafficKey, Traffic>) -> io::Result<HashMap<TrafficKey, Traffic>> {
    let (entries, now): (HashMap<_, _>, _) = (table.entries()?, clock::monotonic());
    for (key, counts) in &entries {
        // One that is being made has no time yet.
        if counts.used_ns != 0 && Duration::from_nanos(counts.used_ns) + IDLE < now {
            optional(table.remove(key))?;
        }
    }
    Ok(entries)
}

/// `None` if nothing has been counted.
fn since(new: &Traffic, old: Option<&Traffic>) -> Option<Traffic> {
    let old = old.filter(|old| old.made_ns == new.made_ns).copied().unwrap_or_default();
    let grown = Traffic {
        connections: new.connections.saturating_sub(old.connections),
        failures: std::array::from_fn(|kind| new.failures[kind].saturating_sub(old.failures[kind])),
        answered: new.answered.saturating_sub(old.answered),
        ..Traffic::default()
    };
    (grown != Traffic::default()).then_some(grown)
}
