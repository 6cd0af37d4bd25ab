//! Whether a pod's socket is translated, or left to the packet path. The agent decides for each pod.

use aya_ebpf::{
    btf_maps::{Array, HashMap, RingBuf},
    helpers::generated::bpf_get_current_ancestor_cgroup_id,
    macros::btf_map,
};
use proxy_common::{Path, PodKey, PodRecord, Sighting};
use zerocopy::transmute;

use super::context::{self, SocketContext};
use crate::{
    clock,
    maps::{self, ON_DEMAND, SharedSet},
    words,
};

const RECENT: usize = 256;

#[btf_map]
#[expect(non_upper_case_globals, reason = "this name is what bpftool shows")]
static pods: HashMap<PodKey, PodRecord, { PodKey::CAPACITY }, ON_DEMAND> = HashMap::new();
#[btf_map]
#[expect(non_upper_case_globals, reason = "this name is what bpftool shows")]
static sightings: RingBuf<Sighting, { 64 << 10 }> = RingBuf::new();
/// A direct-mapped cache of what was sent to `sightings`, so that a busy process is sent once a second.
#[btf_map]
#[expect(non_upper_case_globals, reason = "this name is what bpftool shows")]
static sighted: Array<u64, RECENT> = Array::new();

#[inline(always)]
pub fn takes_packet_path(ctx: &SocketContext, set: SharedSet) -> bool {
    let Some(settings) = maps::settings() else { return false };
    let by_default = settings.host_sockets_only != 0;
    if settings.paths_by_pod == 0 {
        return by_default;
    }
    let chosen = record(ctx).path_to(set.wanted_path());
    chosen.map_or(by_default, |path| path == Path::Packet)
}

#[inline(always)]
pub fn paths_may_change() -> bool {
    maps::settings().is_some_and(|settings| settings.paths_by_pod != 0)
}

/// Whether the agent has found that no packet hook covers the pod.
#[inline(always)]
pub fn lacks_packet_path(ctx: &SocketContext) -> bool {
    paths_may_change() && record(ctx).path_to(Some(Path::Packet)) == Some(Path::Socket)
}

#[inline(always)]
fn record(ctx: &SocketContext) -> PodRecord {
    transmute!(socklb_find_pod(ctx.netns_cookie()))
}

#[inline(always)]
fn lookup(key: &PodKey) -> Option<u64> {
    // SAFETY: the memory stays valid, and an element is one word.
    unsafe { pods.get(key) }.map(|record| transmute!(words::copy(record)))
}

/// The record of the socket's namespace, or else of the caller's cgroup. Global, so that it is
/// verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_find_pod(netns_cookie: u64) -> u64 {
    if let Some(record) = lookup(&PodKey::of_namespace(netns_cookie)) {
        return record;
    }
    for level in 1..=PodKey::CGROUP_LEVELS {
        // SAFETY: the helper has no preconditions.
        let cgroup = unsafe { bpf_get_current_ancestor_cgroup_id(level) };
        if cgroup == 0 {
            break;
        }
        if let Some(record) = lookup(&PodKey::of_cgroup(cgroup)) {
            report(netns_cookie, cgroup);
            return record;
        }
    }
    report(netns_cookie, 0);
    0
}

#[inline(always)]
fn report(netns_cookie: u64, cgroup: u64) {
    let process = context::process();
    let who = netns_cookie.wrapping_mul(31).wrapping_add(process);
    let Some(slot) = sighted.get_ptr_mut(who as u32 % RECENT as u32) else { return };
    let tag = who ^ u64::from(clock::seconds()) << 32;
    // SAFETY: the pointer is to the array's element. A race can only repeat a sighting.
    if unsafe { slot.replace(tag) } != tag {
        let _ = sightings.output(Sighting { netns_cookie, cgroup, process }, 0);
    }
}
