//! Switches the programs' tracing on, for as long as it is renewed, and reads their decisions.

use std::{
    iter,
    os::fd::{AsFd as _, OwnedFd},
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result, ensure};
use aya::maps::{ArrayOfMaps, MapData, MapType, RingBuf};
use nix::poll::{PollFd, PollFlags, poll};
use proxy_common::{Address, Caller, Decision, TraceSubject, Tracer};
use zerocopy::{FromBytes as _, FromZeros as _};

use super::{
    bpf::{
        loader,
        map::{Array, Map},
        sys,
    },
    inspection::Inspection,
    live::{TRACE_SUBJECT, TRACER, TRACES},
};
use crate::host::clock;

const LEASE: Duration = Duration::from_secs(1);
const RENEWAL_MS: u8 = 100;
/// The budget is for all of this time, so a burst within it passes whole.
const WINDOW: Duration = Duration::from_secs(1);

/// Zeros match everything.
#[derive(Clone, Copy)]
pub struct TraceFilter {
    pub address: Address,
    pub port: u16,
    pub service: u64,
    pub subject: TraceSubject,
}

pub enum Traced {
    Decision(Decision, Option<Caller>),
    /// So many were over the rate.
    Missed(u64),
}

pub struct Tracing {
    tracer: Array<Tracer>,
    /// Where the programs find `decisions`.
    holder: OwnedFd,
    decisions: RingBuf<MapData>,
    /// As it was last written. By its lease we know that the tracer is still ours.
    written: Tracer,
    rate: u32,
    renewed: Instant,
    window_began: Instant,
}

impl Tracing {
    /// Starts tracing up to `rate` decisions a second.
    pub fn start(datapath: &Inspection, filter: TraceFilter, rate: u32) -> Result<Self> {
        datapath.require_watching("trace")?;
        let (maps, now) = (&datapath.instance.live.maps, Instant::now());
        let TraceFilter { address, port, service, subject } = filter;
        let holder = maps.get(&TRACES).context("the datapath cannot trace; restart the agent")?;
        loader::lift_limits();
        let ring = Map::create::<(), ()>("traces", MapType::RingBuf, Tracer::RING_BYTES, 0)
            .context("cannot make a ring buffer")?;
        let mut tracing = Self {
            tracer: maps.require(&TRACER)?,
            holder: holder.data().fd().as_fd().try_clone_to_owned()?,
            decisions: ring.typed()?,
            written: Tracer { address, service, port: port.into(), ..Tracer::new_zeroed() },
            rate,
            renewed: now,
            window_began: now,
        };
        tracing.current()?;
        holder.typed::<ArrayOfMaps<MapData>>()?.set(0, ring.data(), 0)?;
        maps.require::<Array<TraceSubject>>(&TRACE_SUBJECT)?.set(0, subject, 0)?;
        tracing.renew(rate).map(|()| tracing)
    }

    /// Fails if another command is tracing.
    fn current(&self) -> Result<Tracer> {
        let current = self.tracer.get(&0, 0)?;
        ensure!(
            current.until_ns == self.written.until_ns || current.until_ns < clock::monotonic_ns(),
            "another `socklb trace` is running; stop it first"
        );
        Ok(current)
    }

    fn renew(&mut self, budget: u32) -> Result<()> {
        let until_ns = (clock::monotonic() + LEASE).as_nanos() as u64;
        (self.written, self.renewed) =
            (Tracer { until_ns, budget, ..self.written }, Instant::now());
        Ok(self.tracer.set(0, self.written, 0)?)
    }

    fn drain(&mut self) -> impl Iterator<Item = Traced> {
        let read = |record: &[u8]| {
            let (decision, rest) = Decision::read_from_prefix(record).ok()?;
            Some(Traced::Decision(decision, Caller::read_from_bytes(rest).ok()))
        };
        iter::from_fn(move || self.decisions.next().map(|record| read(&record))).flatten()
    }

    /// Waits a moment for what comes. Call it again at once, or the ring buffer may fill.
    pub fn read(&mut self) -> Result<Vec<Traced>> {
        // An interrupted wait only makes the next round early.
        let _ = poll(&mut [PollFd::new(self.decisions.as_fd(), PollFlags::POLLIN)], RENEWAL_MS);
        let mut traced = Vec::from_iter(self.drain());
        if self.renewed.elapsed().as_millis() >= RENEWAL_MS.into() {
            let Tracer { mut budget, missed, .. } = self.current()?;
            if self.window_began.elapsed() >= WINDOW {
                (budget, self.window_began) = (self.rate, Instant::now());
            }
            self.renew(budget)?;
            traced.extend((missed != 0).then_some(Traced::Missed(missed)));
        }
        Ok(traced)
    }
}

impl Drop for Tracing {
    fn drop(&mut self) {
        if self.current().is_ok() {
            // If this fails, the lease runs out.
            let _ = self.tracer.set(0, Tracer::new_zeroed(), 0);
            let _ = sys::clear_place(self.holder.as_fd(), 0);
        }
    }
}
