//! The choice of a backend for a new connection.

use aya_ebpf::{
    bindings::{BPF_ANY, BPF_NOEXIST},
    helpers::generated::bpf_get_prandom_u32,
};
use proxy_common::{
    Address, Affinity, AffinityKey, Backend, Balance, ClientHash, Counter, NodeId, Run,
    SocketAddress,
};
use zerocopy::transmute;

use crate::{
    clock::{self, NANOSECONDS},
    maps::{self, SharedSet},
    words,
};

/// Who is connecting.
#[derive(Clone, Copy)]
pub enum Client {
    Namespace(u64),
    Address(Address, u16),
}

/// The verifier walks one block of a window, and not all of it.
const BLOCK: u32 = 16;

/// Picks one of `eligible`, which is a run of `set`, by the code of a [`Balance`]. `client` is called only under affinity or a hash.
#[inline(always)]
pub fn choose(
    set: SharedSet,
    eligible: Run,
    balance: u8,
    client: impl Fn() -> Client,
) -> Option<&'static Backend> {
    let fresh = match (balance > Balance::Random as u8).then(&client) {
        Some(Client::Namespace(cookie)) if balance == Balance::SourceHash as u8 => {
            let seed = maps::settings().map_or(0, |it| it.node_seed);
            by_hash(eligible, ClientHash::of_namespace(seed, cookie))
        }
        Some(Client::Address(address, port)) => {
            let hash = match balance == Balance::SourceHash as u8 {
                true => ClientHash::of_source(&address),
                false => ClientHash::of_flow(&address, port),
            };
            by_hash(eligible, hash)
        }
        // A socket has no port to hash, and no other node will choose for it.
        Some(Client::Namespace(_)) | None => at_random(eligible),
    }?;
    let seconds = u64::from(set.policy().affinity_seconds);
    if seconds == 0 {
        return Some(fresh);
    }
    let (address, netns_cookie) = match client() {
        Client::Namespace(cookie) => (Address::ANY_V6, cookie),
        Client::Address(address, _) => (address, 0),
    };
    let key = AffinityKey { address, netns_cookie, service_port: set.service_port() };
    Some(with_affinity(&key, eligible, seconds * NANOSECONDS, fresh))
}

/// A number below `count`.
#[inline(always)]
pub fn random_below(count: u32) -> u32 {
    // SAFETY: the helper has no preconditions.
    ((u64::from(unsafe { bpf_get_prandom_u32() }) * u64::from(count)) >> 32) as u32
}

#[inline(always)]
fn at_random(run: Run) -> Option<&'static Backend> {
    if run.count == 0 {
        return None;
    }
    maps::backend(run, random_below(run.count))
}

#[inline(always)]
fn by_hash(run: Run, client: ClientHash) -> Option<&'static Backend> {
    if run.count == 0 {
        return None;
    }
    maps::backend(run, ClientHash::position_of(socklb_rendezvous(transmute!(run), client.0)))
}

/// Any of `run` but `avoided`, each as likely. `None` if there is no other.
#[inline(always)]
pub fn other_than(run: Run, avoided: &Backend) -> Option<&'static Backend> {
    let last = run.count.checked_sub(1)?;
    let drawn = at_random(Run { count: last, ..run })?;
    if drawn == avoided { maps::backend(run, last) } else { Some(drawn) }
}

/// The client's remembered backend while that is recent and eligible, and otherwise `fresh`.
#[inline(always)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "by value, each call would copy it")]
fn with_affinity(
    key: &AffinityKey,
    eligible: Run,
    timeout_ns: u64,
    fresh: &'static Backend,
) -> &'static Backend {
    let now = clock::nanoseconds();
    let first = Affinity { backend: words::copy(fresh).on(NodeId::UNSAID), used_ns: now };
    let mut entry = maps::affinity.get_ptr_mut(key);
    if entry.is_none() {
        // Of a client's simultaneous first connections, one inserts and the rest follow it.
        if maps::affinity.insert(key, &first, BPF_NOEXIST.into()).is_ok() {
            return fresh;
        }
        entry = maps::affinity.get_ptr_mut(key);
    }
    // SAFETY: the memory stays valid even if the element is recycled. What we read may then be
    // another client's, which is harmless: it only picks among this set's backends.
    if let Some(entry) = entry.map(|entry| unsafe { &mut *entry })
        && now < entry.used_ns.wrapping_add(timeout_ns)
        && let Some(remembered) = find(eligible, &entry.backend)
    {
        entry.used_ns = now;
        return remembered;
    }
    if maps::affinity.insert(key, &first, BPF_ANY.into()).is_err() {
        maps::count(Counter::Forgotten);
    }
    fresh
}

#[inline(always)]
pub fn find(run: Run, wanted: &Backend) -> Option<&'static Backend> {
    floor(run, wanted).filter(|found| *found == wanted)
}

/// Whether `run` holds `wanted`.
#[inline(always)]
pub fn contains(run: Run, wanted: &Backend) -> bool {
    find(run, wanted).is_some()
}

/// Whether `source` may connect, under a set's `sources`.
#[inline(always)]
pub fn admits(sources: Run, source: &Address) -> bool {
    let probe = SocketAddress::new(*source, 0);
    sources.count == 0
        || floor(sources, &probe).is_some_and(|bound| bound.port == 0 && *bound <= probe)
}

/// The last element that is not above `wanted`, or else the first.
#[inline(always)]
fn floor(run: Run, wanted: &SocketAddress) -> Option<&'static SocketAddress> {
    if run.count == 0 {
        return None;
    }
    let [high, low]: [u64; 2] = transmute!(wanted.address);
    let offset = socklb_search(transmute!(run), high, low, wanted.port.into()) as u32;
    maps::backend(Run { offset, ..run }, 0)
}

// These are global functions, so that each is verified once.

/// A binary search.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_search(mut run: u64, high: u64, low: u64, port: u64) -> u64 {
    for _ in 0..Run::SEARCH_STEPS {
        let Run { count: 2.., .. } = transmute!(run) else { break };
        run = socklb_halve(run, high, low, port);
    }
    let Run { offset, .. } = transmute!(run);
    offset.into()
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_halve(run: u64, high: u64, low: u64, port: u64) -> u64 {
    let wanted = SocketAddress::new(transmute!([high, low]), port as u16);
    let mut run: Run = transmute!(run);
    let half = run.count / 2;
    if maps::backend(run, half).is_some_and(|middle| *middle <= wanted) {
        run.offset = run.offset.wrapping_add(half);
    }
    transmute!(Run { count: run.count - half, ..run })
}

/// The highest bid in the client's window, as [`ClientHash::pick`] finds it.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_rendezvous(run: u64, client: u64) -> u64 {
    let (Run { count, .. }, mut best) = (transmute!(run), 0);
    for block in 0..ClientHash::WINDOW / BLOCK {
        if block * BLOCK >= count {
            break;
        }
        best = best.max(socklb_best_bid(run, client, (block * BLOCK).into()));
    }
    best
}

#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_best_bid(run: u64, client: u64, first: u64) -> u64 {
    let (run, client, mut best): (Run, _, _) = (transmute!(run), ClientHash(client), 0);
    for step in (0..BLOCK).map(|step| (first as u32).wrapping_add(step)) {
        let position = client.position(step, run.count);
        let Some(backend) = maps::backend(run, position).filter(|_| step < run.count) else {
            break;
        };
        best = best.max(client.bid(backend, position));
    }
    best
}
