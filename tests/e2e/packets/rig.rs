//! Feeds frames to the TC programs, as if they crossed node-a's eth0.

use std::{
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::fd::OwnedFd,
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family, Lab,
    Place::{A1, A2, Control, NodeA},
    bpf,
    network::BRIDGE,
};

use super::wire::{ACK, Packet, SYN, Seen};
use crate::{faults::interface_index, fixture::PIN_DIR};

pub const NEXT: i32 = -1;
pub const DROP: i32 = 2;
pub const REDIRECT: i32 = 7;

#[derive(Clone, Copy)]
pub enum Direction {
    Ingress,
    Egress,
}

pub struct Rig {
    programs: [OwnedFd; 2],
    interface: u32,
}

/// One of millions of clients.
pub fn client(family: Family, number: u32) -> SocketAddr {
    let address = family.pick(
        Ipv4Addr::from(0x6440_0000 + number).into(),
        Ipv6Addr::from(0x3fff << 112 | u128::from(number)).into(),
    );
    SocketAddr::new(address, 40_000)
}

/// Keeps all real packets from node-a's hooks.
fn set_silent(lab: &Lab, is_silent: bool) -> Result<()> {
    let rules = ["inet", "arp"].map(|family| {
        if is_silent {
            let chain = "chain out {\ntype filter hook output priority 0; policy drop\n}";
            format!("table {family} silence {{\n{chain}\n}}\n")
        } else {
            format!("delete table {family} silence\n")
        }
    });
    [NodeA, A1, A2].into_iter().try_for_each(|host| lab[host].nft(&rules.concat()))?;
    // The switch's port would go on soliciting routers by itself.
    lab[Control].sysctl(&[(&format!("ipv6/conf/{NodeA}/disable_ipv6"), "1")])?;
    let port = if is_silent { "nomaster".into() } else { format!("master {BRIDGE}") };
    lab[Control].ip(&format!("link set {NodeA} {port}"))
}

impl Rig {
    /// `interface` is one of this thread's network namespace.
    pub fn new(ingress: OwnedFd, egress: OwnedFd, interface: u32) -> Self {
        Self { programs: [ingress, egress], interface }
    }

    /// With the programs that node-a runs. Within `test`, this thread cannot reach the API server.
    pub fn with<T>(lab: &Lab, test: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let open =
            |name| bpf::open(&lab[NodeA].path(&format!("{PIN_DIR}/current/programs/{name}")));
        let rig = Self::new(open("ingress")?, open("egress")?, interface_index(lab, "eth0")?);
        // On older kernels a real packet can interrupt a test run, as it never can a real run, and
        // the two would share their CPU's scratch space.
        let is_old = lab::guest::certificate().is_some();
        if is_old {
            set_silent(lab, true)?;
        }
        let outcome = {
            let _entered = lab[NodeA].enter()?;
            test(&rig)
        };
        if is_old {
            set_silent(lab, false)?;
        }
        outcome
    }

    pub fn run(&self, direction: Direction, frame: &[u8]) -> io::Result<(i32, Vec<u8>)> {
        bpf::test_run(&self.programs[direction as usize], self.interface, frame, false)
    }

    /// As a card that sums whole packets delivers it. `None` on a kernel that cannot imitate one.
    pub fn receive_summed(&self, frame: &[u8]) -> Result<Option<Vec<u8>>> {
        match bpf::test_run(
            &self.programs[Direction::Ingress as usize],
            self.interface,
            frame,
            true,
        ) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::E2BIG)) => {
                Ok(None)
            }
            ran => Ok(Some(ran.context("the card's sum is wrong afterwards")?.1)),
        }
    }

    /// The frame as it goes on. Fails if it does not.
    pub fn pass(&self, direction: Direction, frame: &[u8]) -> Result<Vec<u8>> {
        let (verdict, frame) = self.run(direction, frame)?;
        ensure!(verdict == NEXT, "the verdict is {verdict}");
        Ok(frame)
    }

    /// The packet with the addresses and ports that it goes on with.
    pub fn cross(&self, direction: Direction, packet: &Packet) -> Result<Packet> {
        let (from, to) = Seen::of(&self.pass(direction, &packet.frame())?)
            .and_then(|it| it.ends())
            .context("it was mangled")?;
        Ok(packet.between(from, to))
    }

    /// A whole handshake with a backend on this node. Returns the request as the node sees it.
    pub fn establish(&self, from: SocketAddr, to: SocketAddr) -> Result<Packet> {
        let inner = self.cross(Direction::Ingress, &Packet::tcp(from, to, SYN))?;
        self.pass(Direction::Egress, &Packet::tcp(inner.to, inner.from, SYN | ACK).frame())?;
        self.pass(Direction::Ingress, &Packet::tcp(from, to, ACK).frame()).map(|_| inner)
    }
}
