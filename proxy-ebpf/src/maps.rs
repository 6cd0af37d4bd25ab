//! The maps, and safe ways to read them. The agent sets the Service tables' sizes when it loads.
#![expect(non_upper_case_globals, reason = "these names are what bpftool shows")]

use core::{
    mem::offset_of,
    ptr::{self, NonNull},
};

use aya_ebpf::{
    bindings::{BPF_F_MMAPABLE, BPF_F_NO_PREALLOC},
    btf_maps::{
        Array, ArrayOfMaps, HashMap, LpmTrie, LruHashMap, PerCpuArray, SkStorage, lpm_trie::Key,
    },
    macros::btf_map,
};
use proxy_common::{
    Address, Affinity, AffinityKey, Backend, Balance, ConnectedUdp, Counter, DsrTrials,
    FragmentKey, FragmentRoute, Frontend, FrontendBit, HealthPort, Host, Interface, NatSettings,
    NodeId, NodeKey, OutlierDetection, Path, Peer, PeerSlot, Policy, Routes, Run, ServiceOptions,
    Set, State, SubnetKey, TrialKey, Tuple,
};
use zerocopy::{FromZeros as _, transmute};

use crate::{clock, order, words};

pub const MMAPABLE: usize = BPF_F_MMAPABLE as usize;
/// Memory follows use.
pub const ON_DEMAND: usize = BPF_F_NO_PREALLOC as usize;

#[btf_map]
static frontends: HashMap<Frontend, u32, 1> = HashMap::new();
#[btf_map]
static frontend_filter: Array<u64, { FrontendBit::WORDS }, MMAPABLE> = Array::new();
#[btf_map]
static sets: Array<Set, 1, MMAPABLE> = Array::new();
#[btf_map]
static backends: Array<Backend, 1, MMAPABLE> = Array::new();
#[btf_map]
static state: Array<State, 1, MMAPABLE> = Array::new();
/// When the ejections in `sets` lapse, in nanoseconds of `CLOCK_MONOTONIC`. 0 while there are none.
#[btf_map]
static ejection_lease: Array<u64, 1, MMAPABLE> = Array::new();

#[btf_map]
static addresses: HashMap<Address, u32, 1, ON_DEMAND> = HashMap::new();
#[btf_map]
static interfaces: HashMap<u32, Interface, 1, ON_DEMAND> = HashMap::new();
#[btf_map]
static subnets: LpmTrie<SubnetKey, Address, 1> = LpmTrie::new();
#[btf_map]
static frontend_addresses: HashMap<Address, u32, 1, ON_DEMAND> = HashMap::new();
#[btf_map]
static nat_settings: Array<NatSettings, 1> = Array::new();
#[btf_map]
static health_ports: HashMap<u32, HealthPort, 1, ON_DEMAND> = HashMap::new();
#[btf_map]
static service_options: HashMap<u64, ServiceOptions, 1, ON_DEMAND> = HashMap::new();
#[btf_map]
static dsr_nodes: HashMap<NodeKey, Address, 1, ON_DEMAND> = HashMap::new();
/// Every node's, whatever its mode. The value is [`NodeId::HERE`] for this one's.
#[btf_map]
static node_addresses: HashMap<Address, NodeId, 1, ON_DEMAND> = HashMap::new();
#[btf_map]
pub static dsr_trials: HashMap<TrialKey, DsrTrials, 1, ON_DEMAND> = HashMap::new();

#[btf_map]
pub static fragments: LruHashMap<FragmentKey, FragmentRoute, 8192> = LruHashMap::new();
#[btf_map]
pub static host: Array<Host, 1> = Array::new();
#[btf_map]
pub static affinity: LruHashMap<AffinityKey, Affinity, 65536> = LruHashMap::new();
#[btf_map]
pub static peer_cache: Array<PeerSlot, { PeerSlot::COUNT }> = Array::new();
#[btf_map]
pub static peers: SkStorage<Peer> = SkStorage::new();
#[btf_map]
pub static udp_routes: SkStorage<Routes> = SkStorage::new();
#[btf_map]
pub static udp_sockets: HashMap<u64, ConnectedUdp, { ConnectedUdp::CAPACITY }, ON_DEMAND> =
    HashMap::new();
/// The cookie of the socket that the agent is moving to another backend, or 0.
#[btf_map]
pub static rebinding: Array<u64, 1> = Array::new();
#[btf_map]
static counters: PerCpuArray<u64, { Counter::SLOTS }> = PerCpuArray::new();

/// No program reads it. The agent updates it to wait for an RCU grace period.
#[btf_map]
static grace: ArrayOfMaps<Array<u32, 1>, 1> = ArrayOfMaps::new();

/// A frontend's set, which the agent may change while we read it.
#[derive(Clone, Copy)]
pub struct SharedSet(NonNull<Set>);

impl SharedSet {
    /// The set for what a client dialled: an exact frontend, or else a NodePort of this node.
    /// `is_host` is asked only about loopback, which is the node's for no one else.
    #[inline(always)]
    pub fn dialled(frontend: &Frontend, is_host: impl FnOnce() -> bool) -> Option<Self> {
        // Not `or_else`, which would be a call.
        let exact = Self::of(frontend);
        if exact.is_some() { exact } else { Self::of_node_port(frontend, is_host) }
    }

    /// The set for a packet's destination.
    #[inline(never)]
    pub fn of_packet(tuple: &Tuple) -> Option<Self> {
        Self::dialled(&tuple.frontend(), || false)
    }

    #[inline(always)]
    pub fn of_node_port(frontend: &Frontend, is_host: impl FnOnce() -> bool) -> Option<Self> {
        let set = Self::of(&frontend.as_node_port())?;
        let loopback = frontend.address.is_loopback_v4();
        addresses.get_ptr(if loopback { Address::LOOPBACK_V4 } else { frontend.address })?;
        (!loopback || is_host()).then_some(set)
    }

    #[inline(always)]
    pub fn of(frontend: &Frontend) -> Option<Self> {
        if !may_be_frontend(frontend) {
            return None;
        }
        let [high, low, rest]: [u64; 3] = transmute!(*frontend);
        NonNull::new(sets.get_ptr_mut(socklb_find_set(high, low, rest) as u32)?).map(Self)
    }

    #[inline(always)]
    pub fn eligible(self) -> Run {
        transmute!(self.word(offset_of!(Set, eligible)))
    }

    #[inline(always)]
    pub fn serving(self) -> Run {
        transmute!(self.word(offset_of!(Set, serving)))
    }

    #[inline(always)]
    pub fn outside(self) -> Run {
        transmute!(self.word(offset_of!(Set, outside)))
    }

    #[inline(always)]
    pub fn sources(self) -> Run {
        transmute!(self.word(offset_of!(Set, sources)))
    }

    #[inline(always)]
    pub fn policy(self) -> Policy {
        transmute!(self.word(offset_of!(Set, policy)))
    }

    #[inline(always)]
    pub fn service_port(self) -> u64 {
        self.word(offset_of!(Set, service_port))
    }

    /// What its Service's annotation asks for.
    #[inline(always)]
    pub fn wanted_path(self) -> Option<Path> {
        Path::from_code(options(self.service_port())?.path)
    }

    /// A [`Balance`]: its Service's, or else the node's. Any other number means at random.
    #[inline(always)]
    pub fn balance(self) -> u8 {
        match options(self.service_port()).map_or(0, |it| it.balance) {
            0 => settings().map_or(0, |it| it.balance),
            own => own,
        }
    }

    #[inline(always)]
    pub fn is_hashed(self) -> bool {
        self.balance() > Balance::Random as u8
    }

    /// Whether its frontend has direct server return.
    #[inline(always)]
    pub fn is_dsr(self) -> bool {
        let run = self.outside();
        run.count != 0 && backend(run, 0).is_some_and(|first| first.node() != NodeId::UNSAID)
    }

    /// Whether neither the node nor its Service has opted out of ejection.
    #[inline(always)]
    pub fn may_eject(self) -> bool {
        const EJECT: u8 = OutlierDetection::Eject as u8;
        options(self.service_port()).is_none_or(|it| it.outlier_detection == EJECT)
            && settings().is_some_and(|it| it.outlier_detection == EJECT.into())
    }

    #[inline(always)]
    fn word(self, offset: usize) -> u64 {
        // SAFETY: the offset is that of an aligned 64-bit field. Volatile keeps it one load.
        unsafe { self.0.byte_add(offset).cast().read_volatile() }
    }
}

/// What the annotations of a [`Set::service_port`]'s Service ask for.
#[inline(always)]
pub fn options(service_port: u64) -> Option<&'static ServiceOptions> {
    // SAFETY: the memory stays valid, and each byte makes sense alone.
    unsafe { service_options.get(Set::service(service_port)) }
}

/// The address of a node that unwraps, or of this one.
#[inline(always)]
pub fn dsr_address(node: NodeId, like: &Address) -> Option<&'static Address> {
    // SAFETY: the memory stays valid. A packet that is sent to the wrong node is dropped there.
    unsafe { dsr_nodes.get(NodeKey::new(node, like)) }
}

#[inline(always)]
pub fn node_at(address: &Address) -> Option<NodeId> {
    // SAFETY: the memory stays valid, and one word of it is read.
    unsafe { node_addresses.get(address) }.copied()
}

/// The index of a frontend's set, or one that no array has. Global, so that it is verified once.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn socklb_find_set(high: u64, low: u64, rest: u64) -> u64 {
    let frontend: Frontend = transmute!([high, low, rest]);
    let lease = ejection_lease.get(0).map_or(0, words::load);
    // SAFETY: the agent never replaces an element, and after a deletion it waits for running
    // programs before it inserts, so the element is not recycled under us.
    let index = |key: Frontend| unsafe { frontends.get(key) }.copied();
    if lease != 0
        && clock::nanoseconds() > lease
        && let Some(fallback) = index(frontend.fallback())
    {
        return fallback.into();
    }
    index(frontend).unwrap_or(u32::MAX).into()
}

/// False only for what is surely no frontend.
#[inline(always)]
pub fn may_be_frontend(frontend: &Frontend) -> bool {
    let bit = FrontendBit::of(frontend);
    frontend_filter.get(bit.word()).is_some_and(|word| word & bit.mask() != 0)
}

/// The backend at `position` in `run`. A run does not change while a program can reach it.
#[inline(always)]
pub fn backend(run: Run, position: u32) -> Option<&'static Backend> {
    backends.get(run.offset.wrapping_add(position))
}

/// Copies an interface to `found`. While the agent replaces a hash's element a lookup can miss it,
/// and the old one's memory can be reused at once. So an answer counts when it has come twice.
#[inline(never)]
pub fn read_interface(index: u32, found: &mut Interface) -> bool {
    let (mut was_there, mut copied) = (None, 0);
    for _ in 0..4 {
        // SAFETY: the memory stays valid, and what is read from a reused element is not believed.
        match (unsafe { interfaces.get(order::after(&index, copied)) }, was_there) {
            (None, Some(false)) => return false,
            (None, _) => was_there = Some(false),
            (Some(element), Some(true)) if words::are_equal(element, found) => return true,
            (Some(element), _) => {
                (*found, was_there) = (words::copy(element), Some(true));
                copied = words::digest(found);
            }
        }
    }
    was_there == Some(true)
}

#[inline(always)]
fn node() -> Option<Interface> {
    let mut node = Interface::new_zeroed();
    read_interface(Interface::NODE, &mut node).then_some(node)
}

/// What the node sends from by its default route.
#[inline(always)]
pub fn node_address_like(other: &Address) -> Option<Address> {
    node().map(|node| node.address_like(other))
}

#[inline(always)]
pub fn settings() -> Option<&'static NatSettings> {
    nat_settings.get(0)
}

/// The address that `device` has in the smallest of its subnets that holds `address`.
#[inline(never)]
pub fn address_in_subnet(device: u32, address: &Address) -> Option<&'static Address> {
    subnets.get(&Key::new(SubnetKey::BITS, SubnetKey::new(device, address)))
}

#[inline(always)]
pub fn has_frontends(address: &Address) -> bool {
    frontend_addresses.get_ptr(address).is_some()
}

#[inline(always)]
pub fn generation() -> u32 {
    // SAFETY: the pointer is to the array's element.
    state
        .get_ptr(0)
        .map_or(0, |it| unsafe { ptr::read_volatile(&raw const (*it).generation) } as u32)
}

#[inline(always)]
pub fn count(counter: Counter) {
    count_at(counter as u32);
}

#[inline(always)]
pub fn count_at(index: u32) {
    if let Some(value) = counters.get_ptr_mut(index) {
        // SAFETY: the element belongs to this CPU.
        unsafe { *value = (*value).wrapping_add(1) };
    }
}
