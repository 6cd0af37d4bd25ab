//! Keeps each backend's [`BackendStats`] for both paths, and tells the agent of one that has stopped
//! answering.
#![expect(non_upper_case_globals, reason = "these names are what bpftool shows")]

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    btf_maps::{Array, HashMap, RingBuf},
    macros::btf_map,
};
use proxy_common::{
    Attempt, Backend, BackendKey, BackendStats, Clients, Counter, Frontend, Outcome,
    OutlierDetection, PortBit, Protocol,
};
use zerocopy::transmute;

use crate::{
    clock,
    maps::{self, ON_DEMAND},
    words,
};

const REPORT_INTERVAL_NS: u64 = 100_000_000;
/// Of a one-way stream, one datagram in 4 ms is noted, so that CPUs do not fight over its entry.
const SAMPLING_BITS: u32 = 22;
const STREAM_STRIKES: u32 = 64;

#[btf_map]
static backend_stats: HashMap<BackendKey, BackendStats, { BackendStats::CAPACITY }, ON_DEMAND> =
    HashMap::new();
#[btf_map]
static suspects: RingBuf<BackendKey, { 64 << 10 }> = RingBuf::new();
#[btf_map]
static port_filter: Array<u64, { PortBit::WORDS }> = Array::new();
/// A new entry's value, for which the stack has no room.
#[btf_map]
static blank_stats: Array<BackendStats, 1> = Array::new();

/// The first five are the [`Attempt`]s.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub enum Event {
    Tried,
    Answered,
    Refused,
    Unreachable,
    TimedOut,
    /// A SYN that has already timed out is sent once more.
    Repeated,
    /// A SYN leaves its socket, which only now has a source address.
    Sent,
    /// A socket ends its handshake with nothing heard: its client gave up, or an ICMP error came.
    Abandoned,
}

impl Event {
    /// For those that end a handshake, or show it to be failing.
    #[inline(always)]
    pub fn outcome(self) -> Option<Outcome> {
        if self == Self::Answered {
            Some(Outcome::Answered)
        } else if self == Self::Refused {
            Some(Outcome::BackendRefused)
        } else if self == Self::TimedOut {
            Some(Outcome::TimedOut)
        } else {
            (self == Self::Abandoned).then_some(Outcome::Abandoned)
        }
    }
}

/// A backend, and for UDP the port that its client uses.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub backend: &'a Backend,
    pub protocol: Protocol,
    pub client_port: u16,
}

impl<'a> Subject<'a> {
    #[inline(always)]
    pub fn tcp(backend: &'a Backend) -> Self {
        Self { backend, protocol: Protocol::Tcp, client_port: 0 }
    }

    /// A global function takes only numbers.
    #[inline(always)]
    fn words(self) -> [u64; 3] {
        let [high, low]: [u64; 2] = transmute!(self.backend.address);
        let ports = u64::from(self.backend.port) | u64::from(self.client_port) << 32;
        [high, low, ports | (self.protocol as u64) << 16]
    }

    /// Does nothing for a backend that no Service's client has used.
    #[inline(always)]
    pub fn saw(self, event: Event, client: Clients) {
        let [high, low, rest] = self.words();
        socklb_observe(high, low, rest, event as u64, client.0);
    }
}

#[inline(always)]
pub fn is_on() -> bool {
    maps::settings().is_some_and(|it| it.outlier_detection != OutlierDetection::Off as u16)
}

/// `backend` has been chosen for `frontend`. For TCP that is an attempt, and UDP's are seen on the
/// wire. SCTP is not observed.
#[inline(always)]
pub fn chosen(frontend: &Frontend, backend: &Backend, client: Clients) {
    if frontend.is(Protocol::Sctp) {
        return;
    }
    let [high, low, rest]: [u64; 3] = transmute!(BackendKey::behind(frontend, backend));
    socklb_chosen(high, low, rest, frontend.port.into(), client.0);
}

#[inline(always)]
pub fn is_set(bit: PortBit) -> bool {
    port_filter.get(bit.word()).is_some_and(|word| word & bit.mask() != 0)
}

#[inline(always)]
fn key_of(high: u64, low: u64, rest: u64) -> BackendKey {
    transmute!([high, low, rest & u64::from(u32::MAX)])
}

#[inline(always)]
fn entry(key: &BackendKey) -> Option<&'static mut BackendStats> {
    // SAFETY: the memory stays valid even if the agent deletes the entry, and any bytes are valid.
    backend_stats.get_ptr_mut(key).map(|stats| unsafe { &mut *stats })
}

#[inline(always)]
fn new_entry(key: &BackendKey) -> Option<&'static mut BackendStats> {
    // It also fails if another CPU has just made the entry.
    let _ = backend_stats.insert(key, blank_stats.get(0)?, BPF_NOEXIST.into());
    let stats = entry(key)?;
    stats.tried_ns = clock::nanoseconds();
    Some(stats)
}

#[inline(always)]
fn count(stats: &mut BackendStats, protocol: Protocol, attempt: Attempt) {
    // SAFETY: the word is in a map's value.
    unsafe { words::add_wide(&raw mut stats.counts[attempt as usize], 1) };
    maps::count_at(attempt.counter(protocol));
}

#[inline(always)]
fn fail(stats: &mut BackendStats, protocol: Protocol, attempt: Attempt) {
    count(stats, protocol, attempt);
    stats.failure = attempt as u32;
}

#[inline(always)]
fn try_once(stats: &mut BackendStats, protocol: Protocol, client: Clients, now_ns: u64) {
    count(stats, protocol, Attempt::Tried);
    (stats.tried_ns, stats.waiting) = (now_ns, stats.waiting.with(client));
    stats.strike(now_ns);
}

#[inline(always)]
fn report(key: &BackendKey, stats: &mut BackendStats, now_ns: u64) {
    if stats.is_suspect(key.protocol(), now_ns)
        && now_ns > stats.reported_ns.wrapping_add(REPORT_INTERVAL_NS)
    {
        stats.reported_ns = now_ns;
        // If the buffer is full, the next attempt reports it again.
        let _ = suspects.output(key, 0);
    }
}

// These two are global functions, so that each is verified once.

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_chosen(high: u64, low: u64, rest: u64, dialled: u64, client: u64) -> u64 {
    if !is_on() {
        return 0;
    }
    let key = key_of(high, low, rest);
    let known = entry(&key);
    let Some(stats) = (if known.is_some() { known } else { new_entry(&key) }) else {
        maps::count(Counter::Unobserved);
        return 0;
    };
    if key.protocol() == Protocol::Tcp {
        let now_ns = clock::nanoseconds();
        try_once(stats, Protocol::Tcp, Clients(client), now_ns);
        report(&key, stats, now_ns);
        return 0;
    }
    if dialled == BackendStats::DNS_PORT.into() && stats.is_dns == 0 {
        stats.is_dns = 1;
    }
    let bit = PortBit::of_backend(key.port);
    if let Some(word) = port_filter.get_ptr_mut(bit.word()).filter(|_| !is_set(bit)) {
        // SAFETY: the pointer is to the array's element. The next client sets a bit that a race lost.
        unsafe { *word |= bit.mask() };
    }
    0
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_observe(high: u64, low: u64, rest: u64, event: u64, client: u64) -> u64 {
    let (key, client) = (key_of(high, low, rest), Clients(client));
    let Some(stats) = entry(&key) else { return 0 };
    if event == Event::Sent as u64 {
        stats.waiting = stats.waiting.with(client);
        return 0;
    }
    let (protocol, now_ns) = (key.protocol(), clock::nanoseconds());
    if event == Event::Answered as u64 {
        let is_repeat = stats.strikes == 0 && (now_ns ^ stats.answered_ns) >> SAMPLING_BITS == 0;
        if protocol == Protocol::Tcp || !is_repeat {
            count(stats, protocol, Attempt::Answered);
            stats.answer(client, now_ns);
        }
        return 0;
    }
    if event == Event::Tried as u64 {
        if stats.strikes >= STREAM_STRIKES && (now_ns ^ stats.tried_ns) >> SAMPLING_BITS == 0 {
            return 0;
        }
        stats.ports |= 1 << ((rest >> 32) as u32 % 31);
        try_once(stats, protocol, client, now_ns);
    } else if event == Event::Refused as u64 {
        fail(stats, protocol, Attempt::Refused);
    } else if event == Event::Unreachable as u64 {
        fail(stats, protocol, Attempt::Unreachable);
    } else if event == Event::Abandoned as u64 {
        // The TC hooks have counted an ICMP error.
        if stats.failure != Attempt::Unreachable as u32 {
            count(stats, protocol, Attempt::TimedOut);
        }
    } else {
        if event == Event::TimedOut as u64 {
            count(stats, protocol, Attempt::TimedOut);
        }
        stats.strike_again(client, now_ns);
    }
    report(&key, stats, now_ns);
    0
}
