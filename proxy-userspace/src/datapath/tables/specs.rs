//! The Service tables of layout 1, which each datapath pins in its own directory.

use aya::maps::{
    MapType::{Array, Hash, LpmTrie, ProgramArray},
    lpm_trie::Key,
};
use proxy_common::{
    Address, Backend, DsrTrials, Frontend, HealthPort, Interface, NatSettings, NodeId, NodeKey,
    ServiceOptions, Set, State, SubnetKey, TrialKey,
};

use crate::datapath::bpf::map::MapSpec;

pub const FRONTENDS: MapSpec = MapSpec::new::<Frontend, u32>("frontends", "frontends", Hash);
pub const FRONTEND_FILTER: MapSpec = MapSpec::new::<u32, u64>("frontend_filter", "marks", Array);
pub const SETS: MapSpec = MapSpec::new::<u32, Set>("sets", "sets", Array);
pub const BACKENDS: MapSpec = MapSpec::new::<u32, Backend>("backends", "backends", Array);
pub const STATE: MapSpec = MapSpec::new::<u32, State>("state", "state", Array);
pub const EJECTION_LEASE: MapSpec =
    MapSpec::new::<u32, u64>("ejection_lease", "ejection_lease", Array);
pub const PRINCIPALS: MapSpec = MapSpec::new::<u32, u32>("principals", "principals", ProgramArray);
pub const ADDRESSES: MapSpec = MapSpec::new::<Address, u32>("addresses", "addresses", Hash);
pub const INTERFACES: MapSpec = MapSpec::new::<u32, Interface>("interfaces", "interfaces", Hash);
pub const HEALTH_PORTS: MapSpec =
    MapSpec::new::<u32, HealthPort>("health_ports", "health_ports", Hash);
pub const FRONTEND_ADDRESSES: MapSpec =
    MapSpec::new::<Address, u32>("frontend_addresses", "frontend_addresses", Hash);
pub const SUBNETS: MapSpec = MapSpec::new::<Key<SubnetKey>, Address>("subnets", "subnets", LpmTrie);
pub const NAT_SETTINGS: MapSpec =
    MapSpec::new::<u32, NatSettings>("nat_settings", "nat_settings", Array);
pub const SERVICE_OPTIONS: MapSpec =
    MapSpec::new::<u64, ServiceOptions>("service_options", "service_options", Hash);
pub const DSR_NODES: MapSpec = MapSpec::new::<NodeKey, Address>("dsr_nodes", "dsr_nodes", Hash);
pub const NODE_ADDRESSES: MapSpec =
    MapSpec::new::<Address, NodeId>("node_addresses", "node_addresses", Hash);
/// The programs write it.
pub const DSR_TRIALS: MapSpec =
    MapSpec::new::<TrialKey, DsrTrials>("dsr_trials", "dsr_trials", Hash);

pub const ALL: [&MapSpec; 17] = [
    &FRONTENDS,
    &FRONTEND_FILTER,
    &SETS,
    &BACKENDS,
    &STATE,
    &PRINCIPALS,
    &EJECTION_LEASE,
    &ADDRESSES,
    &INTERFACES,
    &HEALTH_PORTS,
    &FRONTEND_ADDRESSES,
    &SUBNETS,
    &NAT_SETTINGS,
    &SERVICE_OPTIONS,
    &DSR_NODES,
    &NODE_ADDRESSES,
    &DSR_TRIALS,
];
