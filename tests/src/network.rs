//! The lab's hosts and the links between them.
//!
//! ```text
//!                control .1 (bridge, 172.30.0.0/24 and fd00:30::/64)
//!        ┌──────────────┼──────────────┐
//!   node-a .11     node-b .12     outside .100
//!    a1    a2       b1    b2      (10.244.N.0/24 and fd00:244:N::/64)
//! ```
//!
//! A test may add node-c, at .13, which has no pods.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    ops::Index,
    sync::{Arc, OnceLock},
};

use anyhow::Result;

use crate::{Host, PodNetwork, Sandbox, guest};

pub const BRIDGE: &str = "br0";
pub const POD_RANGES: &str = "10.244.0.0/16,fd00:244::/32";
pub const EXTERNAL_RANGES: &str = "198.18.0.0/16,2001:db8::/40";
pub const SERVICE_RANGES: &str = "10.96.0.0/16,fd00:96::/112";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: SocketAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    pub fn api_name(self) -> &'static str {
        self.pick("IPv4", "IPv6")
    }

    pub fn pick<T>(self, v4: T, v6: T) -> T {
        if self == Self::V4 { v4 } else { v6 }
    }

    pub fn underlay(self, host: u8) -> IpAddr {
        self.pick(
            Ipv4Addr::new(172, 30, 0, host).into(),
            Ipv6Addr::new(0xfd00, 0x30, 0, 0, 0, 0, 0, host.into()).into(),
        )
    }

    pub(crate) fn in_pod_range(self, node: Place, host: u8) -> IpAddr {
        let node = node.host_number() - Place::NodeA.host_number() + 1;
        let v6 = Ipv6Addr::new(0xfd00, 0x244, node.into(), 0, 0, 0, 0, host.into());
        self.pick(Ipv4Addr::new(10, 244, node, host).into(), v6.into())
    }

    /// The address of a host beyond the cluster. Subnet 1 is for externalIPs and 2 for load balancers.
    pub fn external(self, subnet: u8, host: u8) -> IpAddr {
        self.pick(
            Ipv4Addr::new(198, 18, subnet, host).into(),
            Ipv6Addr::new(0x2001, 0xdb8, subnet.into(), 0, 0, 0, 0, host.into()).into(),
        )
    }

    pub fn subnet_bits(self) -> u8 {
        self.pick(24, 64)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Place {
    Control,
    NodeA,
    NodeB,
    Outside,
    A1,
    A2,
    B1,
    B2,
    /// Only after [`Lab::add_third_node`](crate::Lab::add_third_node), and in none of the lists below.
    NodeC,
}

impl Place {
    pub const ALL: [Self; 8] = [
        Self::Control,
        Self::NodeA,
        Self::NodeB,
        Self::Outside,
        Self::A1,
        Self::A2,
        Self::B1,
        Self::B2,
    ];
    pub const NODES: [Self; 2] = [Self::NodeA, Self::NodeB];
    pub const PODS: [Self; 4] = [Self::A1, Self::A2, Self::B1, Self::B2];

    pub fn name(self) -> &'static str {
        ["control", "node-a", "node-b", "outside", "a1", "a2", "b1", "b2", "node-c"][self as usize]
    }

    /// The node that it is, or runs on.
    pub fn node(self) -> Option<Self> {
        match self {
            Self::NodeA | Self::A1 | Self::A2 => Some(Self::NodeA),
            Self::NodeB | Self::B1 | Self::B2 => Some(Self::NodeB),
            Self::NodeC => Some(Self::NodeC),
            Self::Control | Self::Outside => None,
        }
    }

    pub fn is_node(self) -> bool {
        self.node() == Some(self)
    }

    pub fn address(self, family: Family) -> IpAddr {
        match self.node().filter(|&node| node != self) {
            Some(node) => family.in_pod_range(node, self.host_number()),
            None => family.underlay(self.host_number()),
        }
    }

    /// A node's pod range.
    pub fn pod_range(self, family: Family) -> String {
        format!("{}/{}", family.in_pod_range(self, 0), family.subnet_bits())
    }

    pub(crate) fn host_number(self) -> u8 {
        [1, 11, 12, 100, 11, 12, 11, 12, 13][self as usize]
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

pub(crate) struct Network {
    /// In the order of [`Place::ALL`].
    hosts: Vec<Arc<Host>>,
    third_node: OnceLock<Arc<Host>>,
    /// The last number of the bridge's addresses.
    gateway: u8,
}

impl Index<Place> for Network {
    type Output = Host;

    fn index(&self, place: Place) -> &Host {
        self.hosts.get(place as usize).or(self.third_node.get()).expect("node-c has not been added")
    }
}

pub(crate) fn host(sandbox: &Sandbox, place: Place) -> Result<Arc<Host>> {
    let parent = place.node().filter(|&node| node != place).map_or("", Place::name);
    let host = Host::create(&sandbox.cgroup.join(parent).join(place.name()), place.is_node())?;
    // Duplicate address detection would hold up IPv6 for a second or two.
    host.sysctl(&[("ipv6/conf/all/accept_dad", "0"), ("ipv6/conf/default/accept_dad", "0")])?;
    Ok(Arc::new(host))
}

impl Network {
    /// If the control plane `is_elsewhere`, the bridge leaves it its address.
    pub fn build(
        sandbox: &Sandbox,
        control: &Arc<Host>,
        pods: PodNetwork,
        is_elsewhere: bool,
    ) -> Result<Self> {
        let create = |place| {
            if place == Place::Control { Ok(control.clone()) } else { host(sandbox, place) }
        };
        let network = Self {
            hosts: Place::ALL.into_iter().map(create).collect::<Result<_>>()?,
            third_node: OnceLock::new(),
            gateway: if is_elsewhere { 2 } else { Place::Control.host_number() },
        };
        network.build_underlay()?;
        Place::NODES.into_iter().try_for_each(|node| pods.build(&network, node))?;
        Ok(network)
    }

    /// With the routed pod network's routes to the others' pods.
    pub fn add_third_node(&self, sandbox: &Sandbox) -> Result<()> {
        let created = host(sandbox, Place::NodeC)?;
        let node = self.third_node.get_or_init(|| created);
        self.plug(Place::NodeC)?;
        node.sysctl(&[("ipv4/ip_forward", "1"), ("ipv6/conf/all/forwarding", "1")])?;
        let routes = Place::NODES.map(|other| {
            Family::BOTH
                .map(|it| format!("route add {} via {}\n", other.pod_range(it), other.address(it)))
        });
        node.ip(&routes.concat().concat())
    }

    fn plug(&self, place: Place) -> Result<()> {
        let pid = self[place].pid();
        self[Place::Control].ip(&format!("link add {place} type veth peer name eth0 netns {pid}\nlink set {place} master {BRIDGE} up"))?;
        // The control host forwards nothing, so what no proxy translates ends there.
        let routes =
            Family::BOTH.map(|it| format!("route add default via {}\n", it.underlay(self.gateway)));
        self[place].ip(&(on_underlay("eth0", place.host_number()) + &routes.concat()))
    }

    fn build_underlay(&self) -> Result<()> {
        self[Place::Control].ip(&format!(
            "link add {BRIDGE} type bridge mcast_snooping 0\n{}",
            on_underlay(BRIDGE, self.gateway)
        ))?;
        guest::plug_uplink(&self[Place::Control])?;
        [Place::NodeA, Place::NodeB, Place::Outside]
            .into_iter()
            .try_for_each(|it| self.plug(it))?;
        // As a load balancer would, the outside client sends external addresses to node-a.
        let routes = EXTERNAL_RANGES
            .split(',')
            .zip(Family::BOTH)
            .map(|(range, it)| format!("route add {range} via {}\n", Place::NodeA.address(it)));
        self[Place::Outside].sysctl(&[
            ("ipv4/conf/all/accept_redirects", "0"),
            ("ipv4/conf/eth0/accept_redirects", "0"),
            ("ipv6/conf/eth0/accept_redirects", "0"),
        ])?;
        self[Place::Outside].ip(&String::from_iter(routes))
    }
}

fn on_underlay(device: &str, number: u8) -> String {
    let addresses = Family::BOTH.map(|family| {
        format!("addr add {}/{} dev {device}\n", family.underlay(number), family.subnet_bits())
    });
    // Fixed, so that the outer lab's neighbour tables stay right from one guest lab to the next.
    format!(
        "link set lo up\nlink set {device} address 02:00:00:00:00:{number:02x} up\n{}",
        addresses.concat()
    )
}
