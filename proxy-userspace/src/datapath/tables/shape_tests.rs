//! Services of extreme shapes cost no more to plan and write than their size and their entries explain.

use std::{io, net::Ipv4Addr, time::Duration};

use nix::time::{ClockId, clock_gettime};
use proxy_common::{Backend, Frontend, Protocol, Set};

use super::{
    grace::Ticket,
    writer::{Capacity, Store, Writer},
};
use crate::{
    cluster::facts::{Change, Endpoint, Exposure, Port, Service, Slice, TrafficPolicy, Update},
    plan::{Plan, Size, fixtures},
};

const LIMIT: Size = Size { frontends: 20_000, backends: 200_000 };
/// For each item of the objects and each entry. Some ten times the need, and far below any product of two.
const CPU_EACH: Duration = Duration::from_micros(40);

struct Discard;

#[rustfmt::skip]
impl Store for Discard {
    fn insert(&mut self, _: &Frontend, _: u32) -> io::Result<()> { Ok(()) }
    fn remove(&mut self, _: &Frontend) -> io::Result<()> { Ok(()) }
    fn store_backends(&mut self, _: u32, _: &[Backend]) {}
    fn store_set(&mut self, _: u32, _: Set) {}
    fn ticket(&mut self) -> Ticket { Ticket(0) }
    fn has_passed(&self, _: Ticket) -> bool { true }
    fn wait(&mut self) -> io::Result<()> { Ok(()) }
}

#[derive(Debug)]
struct Shape {
    ports: u16,
    addresses: u32,
    ranges: u32,
    slices: u32,
    /// In each slice.
    endpoints: u32,
    /// Each slice has all ports, or one of its own.
    shares_ports: bool,
    protocol: Protocol,
    policy: TrafficPolicy,
}

impl Shape {
    fn random(rng: &mut fastrand::Rng) -> Self {
        let (shares_ports, ports) = (rng.bool(), rng.choice([1, 100, 4000]).unwrap());
        let slices =
            rng.choice([1, 10, if shares_ports && ports > 100 { 20 } else { 2000 }]).unwrap();
        Self {
            ports,
            addresses: rng.choice([0, 4, 150, 15_000]).unwrap(),
            ranges: rng.choice([0, 20_000]).unwrap(),
            slices,
            endpoints: rng.choice([1, 1000.min(20_000 / slices)]).unwrap(),
            shares_ports,
            protocol: rng.choice([Protocol::Tcp, Protocol::Udp]).unwrap(),
            policy: rng.choice([TrafficPolicy::Cluster, TrafficPolicy::Local]).unwrap(),
        }
    }

    fn port(&self, number: u16) -> Port {
        Port { name: format!("p{number}").into(), ..fixtures::port(self.protocol, 1 + number) }
    }

    fn service(&self) -> Service {
        let address = |first: u32, n| Ipv4Addr::from_bits((first << 24) + 2 * n).into();
        let exposure = Exposure {
            policy: self.policy,
            balancer_ips: (0..self.addresses).map(|n| address(11, n)).collect(),
            source_ranges: (0..self.ranges)
                .map(|n| ipnet::IpNet::new_assert(address(12, n), 32))
                .collect(),
            health_port: Some(30_000),
            ..fixtures::exposure([192, 0, 2, 1], 0)
        };
        let ports = (0..self.ports).map(|number| self.port(number)).collect();
        Service { ports, exposure: Some(exposure.into()), ..fixtures::service(1) }
    }

    fn slice(&self, number: u32) -> Slice {
        let endpoint = |n| Endpoint {
            address: Ipv4Addr::from_bits((13 << 24) + number * self.endpoints + n).into(),
            ready: n % 7 != 6,
            local: n % 3 == 0,
            ..fixtures::endpoint("1")
        };
        let own = number as u16 % self.ports;
        let ports = if self.shares_ports { 0..self.ports } else { own..own + 1 };
        let ports = ports.map(|number| self.port(number)).collect();
        Slice { ports, ..fixtures::slice("huge", (0..self.endpoints).map(endpoint)) }
    }

    fn items(&self) -> u32 {
        let in_a_slice = self.endpoints + if self.shares_ports { self.ports.into() } else { 1 };
        u32::from(self.ports) + self.addresses + self.ranges + self.slices * in_a_slice
    }
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).unwrap().into()
}

#[test]
fn time_and_memory_are_linear_and_within_the_budget() {
    let mut rng = fastrand::Rng::with_seed(1);
    for shape in (0..60).map(|_| Shape::random(&mut rng)) {
        let slice = |n: u32| (fixtures::name(&n.to_string()), Some(shape.slice(n)).into());
        let changes = [
            Change::Services(Update::All(vec![(
                fixtures::name("huge"),
                Some(shape.service()).into(),
            )])),
            Change::Slices(Update::All((0..shape.slices).map(slice).collect())),
        ];
        let (mut plan, mut capacity, began) = (Plan::new(LIMIT), Capacity::default(), cpu_time());
        let heap = allocation_counter::measure(|| {
            changes.into_iter().for_each(|change| plan.apply(change));
            plan.settle();
            capacity = Capacity::for_plan(&plan);
            Writer::new(capacity).fill(&mut Discard, &plan).unwrap();
        });
        let (cpu, used, items) = (cpu_time() - began, plan.used(), shape.items());
        let entries = (used.frontends + used.backends) as u32;
        assert!(cpu < CPU_EACH * (1000 + items + entries), "{cpu:?} for {used:?} of {shape:?}");

        // A growth holds the old tables too, which are half the size.
        let bytes = (heap.bytes_max + capacity.bytes() * 3 / 2) as usize;
        let budget = Size::BYTES.frontends * used.frontends.max(shape.addresses as usize)
            + Size::BYTES.backends * (used.backends + items as usize);
        assert!(bytes < (1 << 20) + budget, "{bytes} bytes for {used:?} of {shape:?}");
    }
}
