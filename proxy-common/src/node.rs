//! The tables that describe this node. The agent writes them.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::{
    address::{Address, AddressRange},
    timeouts::Timeouts,
};

/// A hooked interface. The key of `interfaces` is its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct Interface {
    /// What flows that leave here are masqueraded to.
    pub ipv4: Address,
    pub ipv6: Address,
    /// The device that has the addresses and routes: this one, or its bridge.
    pub owner: u32,
    pub flags: u32,
    /// Where masquerade ports come from.
    pub first_port: u16,
    pub port_count: u16,
    /// The owner's.
    pub mac: [u8; 6],
    pub _pad: [u8; 6],
}

impl Interface {
    /// Under this key are the node's own source addresses. No interface has it.
    pub const NODE: u32 = 0;

    /// Frames begin with an Ethernet header.
    pub const ETHERNET: u32 = 1;
    /// It leads to one of this node's pods.
    pub const POD: u32 = 2;
    /// On [`Self::NODE`]: the socket hooks leave pods to the packet path.
    pub const HOST_SOCKETS_ONLY: u32 = 4;
    /// No flow starts here. It is hooked because flows may leave by it.
    pub const CLOSED: u32 = 8;
    /// It is neither a pod's nor an uplink. No program reads this.
    pub const MINOR: u32 = 16;
    /// Its owner has several subnets in one family, so the masquerade address depends on the next hop.
    pub const SUBNETS: u32 = 32;
    /// It leads to a pod that `detectLocalMode` does not count as one.
    pub const NOT_LOCAL: u32 = 64;
    /// It takes a frame above its MTU, since the kernel fragments the outer packet.
    pub const TUNNEL: u32 = 128;

    /// A client's port below this one stays below it.
    pub const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

    #[inline(always)]
    pub fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// Whether packets may bypass the stack from it or to it. A bridge's port has no routes of its
    /// own, and the kernel resolves a neighbour only for a frame that has an Ethernet header.
    #[inline(always)]
    pub fn can_forward(&self, index: u32) -> bool {
        self.flags & (Self::ETHERNET | Self::POD) == Self::ETHERNET && self.owner == index
    }

    #[inline(always)]
    pub fn is_masquerade_port(&self, port: u16) -> bool {
        port.wrapping_sub(self.first_port) < self.port_count
    }

    /// The masquerade port that stands for a client's. One client's ports then clash neither with
    /// each other nor with its own direct connections, and come round again no sooner than its own.
    #[inline(always)]
    pub fn counterpart(&self, port: u16) -> u16 {
        self.first_port.wrapping_add(port.checked_rem(self.port_count).unwrap_or(0))
    }

    #[inline(always)]
    pub fn address_like(&self, other: &Address) -> Address {
        if other.is_v4() { self.ipv4 } else { self.ipv6 }
    }
}

/// What follows the prefix length in a key of `subnets`, whose value is the device's address there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct SubnetKey {
    pub device: [u8; 8],
    pub address: [u8; 16],
}

impl SubnetKey {
    /// No device has this index. Its subnets are the cluster's ranges for ClusterIPs.
    pub const SERVICES: u32 = 0;
    pub const BITS: u32 = 8 * size_of::<Self>() as u32;

    #[inline(always)]
    pub fn new(device: u32, address: &Address) -> Self {
        Self { device: u64::from(device).to_ne_bytes(), address: address.octets }
    }
}

/// The one element of `nat_settings`. Each pair is for IPv4 and IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct NatSettings {
    pub timeouts: Timeouts,
    /// A source that comes from a pod's interface and is not in these counts as outside.
    pub pod_ranges: [AddressRange; 2],
    /// These span all ranges for ClusterIPs, and spare other traffic a lookup in `subnets`.
    pub service_spans: [AddressRange; 2],
    pub masquerade_all: u16,
    /// An [`OutlierDetection`](crate::OutlierDetection).
    pub outlier_detection: u16,
    /// As [`Interface::HOST_SOCKETS_ONLY`].
    pub host_sockets_only: u16,
    /// 1 if that is only the default, which `pods` and `service_options` override.
    pub paths_by_pod: u16,
    /// A [`Balance`](crate::Balance), for Services that ask for none.
    pub balance: u8,
    /// A [`Forwarding`](crate::Forwarding).
    pub forwarding: u8,
    pub _pad: u16,
    /// A hash of the node's name.
    pub node_seed: u32,
}

impl NatSettings {
    #[inline(always)]
    pub fn is_pod(&self, address: &Address) -> bool {
        self.pod_ranges[usize::from(!address.is_v4())].contains(address)
    }

    #[inline(always)]
    pub fn may_be_cluster_ip(&self, address: &Address) -> bool {
        self.service_spans[usize::from(!address.is_v4())].contains(address)
    }

    /// False also where the cluster does not say what its ClusterIPs are.
    #[inline(always)]
    pub fn rules_out_cluster_ip(&self, address: &Address) -> bool {
        let span = &self.service_spans[usize::from(!address.is_v4())];
        span.first <= span.last && !span.contains(address)
    }
}

impl Default for NatSettings {
    fn default() -> Self {
        Self {
            timeouts: Timeouts::default(),
            pod_ranges: [AddressRange::ALL; 2],
            service_spans: [AddressRange::EMPTY; 2],
            masquerade_all: 0,
            outlier_detection: 0,
            host_sockets_only: 0,
            paths_by_pod: 0,
            balance: 0,
            forwarding: 0,
            _pad: 0,
            node_seed: 0,
        }
    }
}

/// A Service's healthCheckNodePort, kept in the kernel so that a restarted agent can answer it
/// without the API server. The key of `health_ports` is the port. No program reads it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub struct HealthPort {
    /// `namespace/name`, padded with zeros.
    pub service: [u8; 128],
    /// The Service's UID, likewise, for Events.
    pub uid: [u8; 40],
    /// For IPv4 and IPv6, how many ready endpoints are on this node.
    pub local_endpoints: [i32; 2],
}

impl HealthPort {
    /// In place of a count, where the Service lacks that family.
    pub const NOT_IN_FAMILY: i32 = -1;

    /// Text that is longer than Kubernetes allows is cut short.
    pub fn new(service: &str, uid: &str, local_endpoints: [i32; 2]) -> Self {
        Self { service: padded(service), uid: padded(uid), local_endpoints }
    }

    pub fn service(&self) -> &str {
        unpadded(&self.service)
    }

    pub fn uid(&self) -> &str {
        unpadded(&self.uid)
    }
}

fn padded<const N: usize>(text: &str) -> [u8; N] {
    core::array::from_fn(|index| text.as_bytes().get(index).copied().unwrap_or(0))
}

fn unpadded(bytes: &[u8]) -> &str {
    bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid().trim_end_matches('\0'))
}
