//! The maps in which the programs keep what they see of backends. They are live state, so another
//! thread can use them.

use std::{
    io, iter,
    os::fd::{AsFd, BorrowedFd},
};

use anyhow::Result;
use aya::maps::{MapData, PerCpuArray, RingBuf};
use aya_obj::generated::BPF_EXIST;
use proxy_common::{Attempt, BackendKey, BackendStats, PortBit, Protocol};
use zerocopy::FromBytes as _;

use super::{
    bpf::{
        batch::{Batched as _, Cursor},
        error::{errno, optional},
        map::{Array, Hash, Maps},
    },
    live::{self, BACKEND_STATS, COUNTERS, PORT_FILTER, SUSPECTS},
};

/// The rest wait for the next round.
const SUSPECTS_AT_ONCE: usize = 4096;

pub struct StatsTable {
    stats: Hash<BackendKey, BackendStats>,
    suspects: RingBuf<MapData>,
    port_filter: Array<u64>,
    counters: PerCpuArray<MapData, u64>,
    cursor: Cursor,
}

impl StatsTable {
    pub(super) fn open(live: &Maps) -> Result<Self> {
        let mut port_filter: Array<u64> = live.require(&PORT_FILTER)?;
        // An agent that was killed has left its probes' ports.
        let words: Vec<(u32, u64)> = port_filter.entries()?;
        for (index, _) in
            words.iter().filter(|(at, word)| *at >= PortBit::of_probe(0).word() && *word != 0)
        {
            port_filter.set(*index, 0, 0)?;
        }
        Ok(Self {
            stats: live.require(&BACKEND_STATS)?,
            suspects: live.require(&SUSPECTS)?,
            port_filter,
            counters: live.require(&COUNTERS)?,
            cursor: Cursor::default(),
        })
    }

    /// `None` for a backend that is not in use.
    pub fn get(&self, key: &BackendKey) -> Option<BackendStats> {
        self.stats.get(key, 0).ok()
    }

    /// What the programs write meanwhile is lost.
    pub fn edit(
        &mut self,
        key: &BackendKey,
        edit: impl FnOnce(&mut BackendStats),
    ) -> io::Result<()> {
        let Some(mut stats) = self.get(key) else { return Ok(()) };
        edit(&mut stats);
        optional(self.stats.insert(key, stats, BPF_EXIST.into())).map(drop)
    }

    pub fn remove(&mut self, key: &BackendKey) -> io::Result<()> {
        optional(self.stats.remove(key)).map(drop)
    }

    /// The next `count` entries of a walk that starts again at its end, and whether it has come to that.
    pub fn walk(&mut self, count: usize) -> io::Result<(Vec<(BackendKey, BackendStats)>, bool)> {
        let batch = self.stats.batch(self.cursor, count)?;
        self.cursor = batch.next.unwrap_or_default();
        Ok((batch.entries, batch.next.is_none()))
    }

    pub fn first(&self, count: usize) -> io::Result<Vec<(BackendKey, BackendStats)>> {
        Ok(self.stats.batch(Cursor::default(), count)?.entries)
    }

    pub fn take_suspects(&mut self) -> Vec<BackendKey> {
        let next = || self.suspects.next().map(|record| BackendKey::read_from_bytes(&record).ok());
        iter::from_fn(next).take(SUSPECTS_AT_ONCE).flatten().collect()
    }

    /// Over all backends, since the first install.
    pub fn total(&self, protocol: Protocol, attempt: Attempt) -> u64 {
        live::total(&self.counters, attempt.counter(protocol)).unwrap_or(0)
    }

    /// Tells the programs whether one of our probes has this port.
    pub fn set_probe_port(&mut self, port: u16, is_probes: bool) -> io::Result<()> {
        let bit = PortBit::of_probe(port);
        let others = self.port_filter.get(&bit.word(), 0).map_err(errno)? & !bit.mask();
        let word = if is_probes { others | bit.mask() } else { others };
        self.port_filter.set(bit.word(), word, 0).map_err(errno)
    }
}

/// Readable while there are suspects.
impl AsFd for StatsTable {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.suspects.as_fd()
    }
}
