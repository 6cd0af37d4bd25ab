//! Live state: the maps that the plan does not fill, which pass from each datapath to the next.
//!
//! Each pin's name ends in its layout's version. A release that changes a layout gives it a new one.

use std::{fs, io, os::fd::AsRawFd, path::Path};

use anyhow::{Context as _, Result};
use aya::maps::{self, MapData, MapType};
use proxy_common::{
    Affinity, AffinityKey, BackendKey, BackendStats, ConnectedUdp, Counter, FragmentKey,
    FragmentRoute, Host, Peer, PeerSlot, PodKey, PodRecord, Routes, TraceSubject, Tracer, Traffic,
    TrafficKey,
};
use tracing::warn;

use super::{
    bpf::{
        error::errno,
        map::{Array, Hash, MapSpec, Maps},
        pins::{self, PinDir, Pins},
    },
    flows::{specs as flows, table::Control},
};

const FRAGMENTS: MapSpec =
    MapSpec::new::<FragmentKey, FragmentRoute>("fragments", "fragments_v1", MapType::LruHash);
/// The largest of all, so it is made only once a Service has session affinity.
pub const AFFINITY: MapSpec =
    MapSpec::new::<AffinityKey, Affinity>("affinity", "affinity_v1", MapType::LruHash);
pub const PEER_CACHE: MapSpec =
    MapSpec::new::<u32, PeerSlot>("peer_cache", "tcp_seats_v1", MapType::Array);
pub const PEERS: MapSpec = MapSpec::new::<i32, Peer>("peers", "peers_v1", MapType::SkStorage);
pub const UDP_ROUTES: MapSpec =
    MapSpec::new::<i32, Routes>("udp_routes", "udp_routes_v1", MapType::SkStorage);
const UDP_SOCKETS: MapSpec =
    MapSpec::new::<u64, ConnectedUdp>("udp_sockets", "udp_sockets_v1", MapType::Hash);
const REBINDING: MapSpec = MapSpec::new::<u32, u64>("rebinding", "moving_v1", MapType::Array);
pub const HOST: MapSpec = MapSpec::new::<u32, Host>("host", "host_v1", MapType::Array);
pub const COUNTERS: MapSpec =
    MapSpec::new::<u32, u64>("counters", "counters_v1", MapType::PerCpuArray);
pub const TRACER: MapSpec = MapSpec::new::<u32, Tracer>("tracer", "tracer_v1", MapType::Array);
pub const TRACES: MapSpec = MapSpec::new::<u32, u32>("traces", "traces_v2", MapType::ArrayOfMaps);
/// The first release's ring buffer, which holds nothing that lasts.
const OLD_TRACES: &str = "traces_v1";
pub const TRACE_SUBJECT: MapSpec =
    MapSpec::new::<u32, TraceSubject>("trace_subject", "trace_subject_v1", MapType::Array);
pub const TRAFFIC: MapSpec =
    MapSpec::new::<TrafficKey, Traffic>("traffic", "traffic_v1", MapType::Hash);
pub const TRAFFIC_LEASE: MapSpec =
    MapSpec::new::<u32, u64>("traffic_lease", "traffic_lease_v1", MapType::Array);
pub const PODS: MapSpec = MapSpec::new::<PodKey, PodRecord>("pods", "pods_v1", MapType::Hash);
pub const SIGHTINGS: MapSpec =
    MapSpec::new::<(), ()>("sightings", "sightings_v1", MapType::RingBuf);
pub const BACKEND_STATS: MapSpec =
    MapSpec::new::<BackendKey, BackendStats>("backend_stats", "backend_stats_v1", MapType::Hash);
pub const SUSPECTS: MapSpec = MapSpec::new::<(), ()>("suspects", "suspects_v1", MapType::RingBuf);
pub const PORT_FILTER: MapSpec =
    MapSpec::new::<u32, u64>("port_filter", "port_filter_v1", MapType::Array);
/// aya-log's ring buffer. Pinned, it keeps what is logged while no agent runs.
const LOG: MapSpec = MapSpec::new::<(), ()>("AYA_LOGS", "AYA_LOGS_v1", MapType::RingBuf);

pub const ALL: [&MapSpec; 26] = [
    &flows::FLOWS,
    &flows::INDEX,
    &flows::FILTER,
    &flows::CONTROL,
    &flows::LOCKS,
    &flows::ALARM,
    &FRAGMENTS,
    &AFFINITY,
    &PEER_CACHE,
    &PEERS,
    &UDP_ROUTES,
    &UDP_SOCKETS,
    &REBINDING,
    &HOST,
    &COUNTERS,
    &TRACER,
    &TRACES,
    &TRACE_SUBJECT,
    &TRAFFIC,
    &TRAFFIC_LEASE,
    &PODS,
    &SIGHTINGS,
    &BACKEND_STATS,
    &SUSPECTS,
    &PORT_FILTER,
    &LOG,
];
/// Those that are large even when empty.
pub const LARGE: [&MapSpec; 5] = [&AFFINITY, &BACKEND_STATS, &FRAGMENTS, &PEER_CACHE, &UDP_SOCKETS];

/// Removes the pins that a fresh datapath cannot use. aya would reuse them without a look.
pub fn drop_unusable(pins: &PinDir) -> Result<()> {
    let directory = pins.live();
    pins::make_dir(&directory)?;
    for together in ALL.chunks(1).chain([&flows::TABLE[..]]) {
        if together.iter().any(|spec| spec.open(&directory).is_none()) {
            let paths = together.iter().map(|spec| directory.join(spec.pin));
            paths.filter(|path| path.exists()).try_for_each(|path| drop_pin(&path))?;
        }
    }
    Ok(())
}

/// Removes the live maps that only another release knows.
pub fn drop_unknown(pins: &PinDir) -> Result<()> {
    let is_unknown =
        |path: &Path| !ALL.iter().chain(&flows::OLD).any(|spec| path.ends_with(spec.pin));
    pins::entries(&pins.live()).filter(|path| is_unknown(path)).try_for_each(|path| drop_pin(&path))
}

/// Removes the first release's flow table.
pub fn drop_converted(pins: &PinDir) -> Result<()> {
    flows::OLD.iter().map(|spec| pins.live().join(spec.pin)).try_for_each(|path| {
        pins::absent_is_fine(fs::remove_file(&path))
            .map_err(|error| pins::failure("remove", &path, &error))
    })
}

fn drop_pin(path: &Path) -> Result<()> {
    if !path.ends_with(OLD_TRACES) {
        warn!(pin = %path.display(), "replacing live state that has an unknown layout");
    }
    fs::remove_file(path).with_context(|| format!("cannot remove {}", path.display()))
}

/// What moving a connected UDP socket needs.
pub struct UdpMaps {
    /// Every translated socket, by its cookie.
    pub records: Hash<u64, ConnectedUdp>,
    /// The cookie of the socket that is being moved, or 0.
    pub rebinding: Array<u64>,
    pub peers: maps::SkStorage<MapData, Peer>,
}

/// Each part is missing in a datapath that lacks its map.
pub struct Live {
    pub maps: Maps,
    pub flow_control: Option<Control>,
    counters: Option<maps::PerCpuArray<MapData, u64>>,
    peers: Option<maps::SkStorage<MapData, Peer>>,
    host: Option<Array<Host>>,
}

impl Live {
    pub fn open(pins: &Pins) -> Result<Self> {
        let maps = Maps::open(pins.live(), &[&ALL[..], &flows::OLD].concat());
        Ok(Self {
            flow_control: maps.get(&flows::CONTROL).map(Control::new).transpose()?,
            counters: maps.optional(&COUNTERS)?,
            peers: maps.optional(&PEERS)?,
            host: maps.optional(&HOST)?,
            maps,
        })
    }

    /// Whether it still holds the first release's flow table, and no longer needs it.
    pub fn has_converted(&self) -> bool {
        self.maps.get(&flows::OLD_FLOWS).is_some()
            && self.flow_control.as_ref().is_some_and(|control| !control.is_converting())
    }

    pub fn udp_maps(&self) -> Result<UdpMaps> {
        Ok(UdpMaps {
            records: self.maps.require(&UDP_SOCKETS)?,
            rebinding: self.maps.require(&REBINDING)?,
            peers: self.maps.require(&PEERS)?,
        })
    }

    /// What our hook recorded when a UDP `socket` connected.
    pub fn peer(&self, socket: &impl AsRawFd) -> Option<Peer> {
        self.peers.as_ref()?.get(socket, 0).ok()
    }

    /// Tells the hooks that the socket with this cookie is in the node's network namespace.
    pub fn announce_host(&mut self, socket_cookie: u64) -> io::Result<()> {
        let Some(host) = &mut self.host else { return Ok(()) };
        let known = host.get(&0, 0).map_err(errno)?;
        host.set(0, Host { socket_cookie, ..known }, 0).map_err(errno)
    }

    pub fn counter(&self, counter: Counter) -> Option<u64> {
        total(self.counters.as_ref()?, counter as u32)
    }
}

/// One of `counters`, over all CPUs.
pub fn total(counters: &maps::PerCpuArray<MapData, u64>, index: u32) -> Option<u64> {
    Some(counters.get(&index, 0).ok()?.iter().copied().fold(0, u64::wrapping_add))
}
