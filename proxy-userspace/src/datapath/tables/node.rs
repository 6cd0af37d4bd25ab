//! The small tables that describe this node.

use std::net::IpAddr;

use anyhow::Result;
use aya::maps::{LpmTrie, MapData};
use ipnet::IpNet;
use proxy_common::{
    Address, AddressRange, Balance, Forwarding, HealthPort, Interface, NatSettings, ServiceOptions,
    SubnetKey,
};

use super::{mirror::Mirror, peers::PeerTables, specs, writer::WriteError};
use crate::{
    datapath::bpf::map::{Array, Hash, Maps},
    host::{
        nat,
        topology::{Modes, Topology},
    },
};

pub struct NodeTables {
    pub addresses: Mirror<Hash<Address, u32>>,
    pub interfaces: Mirror<Hash<u32, Interface>>,
    pub health_ports: Mirror<Hash<u32, HealthPort>>,
    pub service_options: Mirror<Hash<u64, ServiceOptions>>,
    pub peers: PeerTables,
    subnets: Mirror<LpmTrie<MapData, SubnetKey, Address>>,
    settings: Mirror<Array<NatSettings>>,
}

fn subnet_key(device: u32, net: &IpNet) -> (u32, SubnetKey) {
    let host_bits = u32::from(net.max_prefix_len() - net.prefix_len());
    (SubnetKey::BITS - host_bits, SubnetKey::new(device, &net.network().into()))
}

/// The ranges for ClusterIPs are among the subnets, and have no address.
fn is_service_range((_, key): &(u32, SubnetKey)) -> bool {
    key.device == u64::from(SubnetKey::SERVICES).to_ne_bytes()
}

impl NodeTables {
    pub fn new(maps: &Maps) -> Result<Self> {
        Ok(Self {
            addresses: Mirror::new(maps, &specs::ADDRESSES)?,
            interfaces: Mirror::new(maps, &specs::INTERFACES)?,
            health_ports: Mirror::new(maps, &specs::HEALTH_PORTS)?,
            service_options: Mirror::new(maps, &specs::SERVICE_OPTIONS)?,
            peers: PeerTables::new(maps)?,
            subnets: Mirror::new(maps, &specs::SUBNETS)?,
            settings: Mirror::new(maps, &specs::NAT_SETTINGS)?,
        })
    }

    pub fn follow(&mut self, topology: &Topology) -> Result<(), WriteError> {
        let services = topology.service_ranges.as_deref().unwrap_or_default();
        let own =
            topology.subnets.iter().map(|((device, net), own)| (subnet_key(*device, net), *own));
        let guarded =
            services.iter().map(|net| (subnet_key(SubnetKey::SERVICES, net), Address::ANY_V6));
        self.subnets.write(own.chain(guarded).collect())?;
        let settings = NatSettings {
            timeouts: topology.timeouts,
            pod_ranges: topology.pod_ranges.unwrap_or([AddressRange::ALL; 2]),
            service_spans: nat::spans(services).map(|span| span.unwrap_or(AddressRange::EMPTY)),
            masquerade_all: topology.masquerade_all.into(),
            outlier_detection: topology.outlier_detection as u16,
            host_sockets_only: (topology.host_sockets_only == Some(true)).into(),
            paths_by_pod: topology.paths_by_pod.into(),
            balance: topology.modes.balance as u8,
            forwarding: topology.modes.forwarding as u8,
            _pad: 0,
            node_seed: topology.modes.node_seed,
        };
        self.settings.write([(0, settings)].into())?;
        let interfaces =
            topology.interfaces.iter().map(|(index, hooked)| (*index, hooked.interface));
        let flags =
            if topology.host_sockets_only == Some(true) { Interface::HOST_SOCKETS_ONLY } else { 0 };
        self.interfaces.write(
            interfaces.chain([(Interface::NODE, Interface { flags, ..topology.node })]).collect(),
        )?;
        let Some(addresses) = &topology.node_port_addresses else { return Ok(()) };
        self.addresses.write(addresses.iter().map(|&address| (address.into(), 1)).collect())
    }

    pub fn host_sockets_only(&self) -> bool {
        self.interfaces
            .written
            .get(&Interface::NODE)
            .is_some_and(|node| node.has(Interface::HOST_SOCKETS_ONLY))
    }

    pub fn paths_by_pod(&self) -> bool {
        self.settings.written.get(&0).is_some_and(|settings| settings.paths_by_pod != 0)
    }

    pub fn modes(&self) -> Modes {
        self.settings.written.get(&0).map_or_else(Modes::default, |settings| Modes {
            balance: Balance::from_code(settings.balance).unwrap_or_default(),
            forwarding: *Forwarding::ALL
                .get(usize::from(settings.forwarding))
                .unwrap_or(&Forwarding::Stack),
            node_seed: settings.node_seed,
        })
    }

    pub fn pod_ranges(&self) -> Option<[AddressRange; 2]> {
        self.settings.written.get(&0).map(|settings| settings.pod_ranges)
    }

    pub fn service_ranges(&self) -> Vec<IpNet> {
        let net = |&(length, key): &(u32, SubnetKey)| {
            let first: IpAddr = Address { octets: key.address }.ip();
            let host_bits = (SubnetKey::BITS - length) as u8;
            IpNet::new(first, IpNet::from(first).max_prefix_len().checked_sub(host_bits)?).ok()
        };
        self.subnets.written.keys().filter(|key| is_service_range(key)).filter_map(net).collect()
    }

    /// Leaves packets for ClusterIPs to whichever proxy comes next.
    pub fn forget_service_ranges(&mut self) -> Result<(), WriteError> {
        let mut kept = self.subnets.written.clone();
        kept.retain(|key, _| !is_service_range(key));
        self.subnets.write(kept)
    }

    pub fn audit(&self) -> Result<()> {
        self.subnets.audit().and(self.settings.audit()).and(self.service_options.audit())?;
        self.peers.audit()?;
        self.addresses.audit().and(self.interfaces.audit()).and(self.health_ports.audit())
    }
}
