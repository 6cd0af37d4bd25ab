//! Packets on raw IP sockets, which need no module.

use std::{
    cell::Cell,
    io::Read as _,
    net::{Ipv4Addr, SocketAddr},
    thread::sleep,
    time::Duration,
};

use anyhow::{Context as _, Result, bail, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::{self, *},
    objects::Service,
    patiently,
};
use serde_json::json;
use socket2::{Domain, Socket, Type};

use super::{TARGET_PORT, service, target};
use crate::fixture::*;

const DATA: u8 = 0;
const INIT: u8 = 1;
const INIT_ACK: u8 = 2;
/// The chunks of these exchanges, from the client and the server in turn.
const COOKIE: &[u8] = &[10, 11];
const SHUTDOWN: &[u8] = &[7, 8, 14];
const ABORT: &[u8] = &[6];

fn crc32c(bytes: &[u8]) -> [u8; 4] {
    let bit = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0x82f6_3b78);
    (!bytes.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), bit))).to_le_bytes()
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct End {
    place: Place,
    port: u16,
    peer: SocketAddr,
    /// The one that it sends.
    tag: u32,
}

/// The client, and the server.
type Association = [End; 2];

struct Wire {
    sockets: Vec<(Place, Socket)>,
    next_tag: Cell<u32>,
}

impl Wire {
    fn new(lab: &Lab) -> Result<Self> {
        let open = |place: Place| {
            let (_entered, protocol) = (lab[place].enter()?, libc::IPPROTO_SCTP.into());
            let socket = Socket::new(Domain::IPV4, Type::from(libc::SOCK_RAW), Some(protocol))?;
            anyhow::Ok(socket.set_nonblocking(true).map(|()| (place, socket))?)
        };
        let sockets = [A1, A2, B1, Outside].into_iter().map(open).collect::<Result<_>>()?;
        Ok(Self { sockets, next_tag: Cell::new(100) })
    }

    /// Sends one chunk, and returns the end that got it, with `announced` as its tag.
    fn pass(&self, from: End, kind: u8, announced: u32) -> Result<End> {
        let ports = [from.port, from.peer.port()].map(u16::to_be_bytes).concat();
        let words = [from.tag, 0, u32::from(kind) << 24 | 20, announced, 65_536, 0x1_0001, 1];
        let mut packet = [ports, words.map(u32::to_be_bytes).concat()].concat();
        let checksum = crc32c(&packet);
        packet[8..12].copy_from_slice(&checksum);
        let (_, socket) = self.sockets.iter().find(|it| it.0 == from.place).context("no socket")?;
        socket.send_to(&packet, &SocketAddr::new(from.peer.ip(), 0).into())?;
        for (place, socket) in self.sockets.iter().cycle().take(200) {
            let mut bytes = [0; 200];
            let Ok(length) = (&*socket).read(&mut bytes) else {
                sleep(Duration::from_millis(1));
                continue;
            };
            let (ip, sctp) = bytes[..length].split_at_mut(20);
            let checksum = sctp[8..12].to_vec();
            sctp[8..12].fill(0);
            ensure!(checksum == crc32c(sctp) && sctp[12] == kind, "{place} got {sctp:?}");
            let port = |at: usize| u16::from_be_bytes([sctp[at], sctp[at + 1]]);
            let peer = (Ipv4Addr::new(ip[12], ip[13], ip[14], ip[15]), port(0)).into();
            return Ok(End { place: *place, port: port(2), peer, tag: announced });
        }
        bail!("chunk {kind} from {from:?} was lost")
    }

    fn exchange(&self, ends: Association, kinds: &[u8]) -> Result<()> {
        kinds.iter().enumerate().try_for_each(|(turn, &kind)| {
            let (from, to) = (ends[turn % 2], ends[1 - turn % 2]);
            let got = self.pass(from, kind, to.tag)?;
            ensure!(got == to, "chunk {kind} came to {got:?}, not to {to:?}");
            Ok(())
        })
    }

    fn talk(&self, ends: Association) -> Result<()> {
        self.exchange(ends, &[DATA, DATA])
    }

    fn join(&self, place: Place, port: u16, peer: SocketAddr) -> Result<Association> {
        let tag = self.next_tag.replace(self.next_tag.get() + 2);
        let server = self.pass(End { place, port, peer, tag: 0 }, INIT, tag)?;
        let client = End { place, port, peer, tag: tag + 1 };
        self.exchange([server, client], &[INIT_ACK])?;
        self.exchange([client, server], COOKIE)?;
        self.talk([client, server]).map(|()| [client, server])
    }

    /// The backends of eight associations, with runs of one backend folded.
    fn backends(&self, from: Place, to: SocketAddr) -> Result<Vec<Place>> {
        let visit = |_| Ok(self.join(from, 10_000 + self.next_tag.get() as u16, to)?[1].place);
        let mut places = (0..8).map(visit).collect::<Result<Vec<_>>>()?;
        places.dedup();
        Ok(places)
    }
}

fn follows_the_services(is_socklb: bool) -> Result<()> {
    in_lab(|lab| {
        let (one, twin) = (service(lab, 1, json!({}), &[B1])?, service(lab, 2, json!({}), &[B1])?);
        let sticky = service(lab, 3, json!({"sessionAffinity": "ClientIP"}), &[B1, A2])?;
        let closed =
            service(lab, 4, json!({"loadBalancerSourceRanges": ["203.0.113.77/32"]}), &[B1])?;
        let internal = service(lab, 5, json!({"internalTrafficPolicy": "Local"}), &[B1, A2])?;
        let (mut agent, mut kube_proxy) = (None, None);
        if is_socklb {
            await_pods(agent.insert(lab.start_agent(NodeA, &[])?), 2)?;
        } else {
            kube_proxy = Some(lab.start_kube_proxy(NodeA, newest_kube_proxy_mode(), &[])?);
        }
        let wire = Wire::new(lab)?;
        assert_eq!(patiently("the proxy", || wire.backends(A1, internal.frontend(V4)))?, [A2]);
        assert!(wire.backends(Outside, closed.balancer(V4)).is_err());
        for from in [A1, Outside] {
            let at = |it: &Service| if from == A1 { it.frontend(V4) } else { it.balancer(V4) };
            assert_eq!(wire.backends(from, at(&sticky))?.len(), 1);
            // One port, after each way to end, and after a restart with no end.
            for end in [SHUTDOWN, ABORT, &[], SHUTDOWN] {
                wire.exchange(wire.join(from, 4000, at(&one))?, end)?;
            }
            let both = [wire.join(from, 4001, at(&one))?, wire.join(from, 4001, at(&twin))?];
            both.into_iter().try_for_each(|it| wire.talk(it))?;
        }
        assert_eq!(wire.join(A1, 4002, one.frontend(V4))?[1].peer.port(), 4002);

        // One port to a backend, both directly and by its Service.
        for (port, backend, by) in [(4010, B1, &one), (4020, A2, &internal)] {
            let (direct, frontend) = ((backend.address(V4), TARGET_PORT).into(), by.frontend(V4));
            for (port, first, second) in [(port, direct, frontend), (port + 1, frontend, direct)] {
                let both = [wire.join(A1, port, first)?, wire.join(A1, port, second)?];
                both.into_iter().try_for_each(|it| wire.talk(it))?;
            }
        }

        let open = wire.join(Outside, 4030, twin.balancer(V4))?;
        twin.set_slices("main", target(), &[A2])?;
        patiently("the change", || {
            ensure!(wire.backends(Outside, twin.balancer(V4))? == [A2]);
            Ok(())
        })?;
        drop((agent, kube_proxy));
        let _agent = lab.start_agent(NodeA, &[])?;
        wire.talk(open).context("after its endpoint has gone, and socklb has taken over")
    })
}

#[test]
fn socklb_follows_the_services() -> Result<()> {
    follows_the_services(true)
}

#[test]
fn kube_proxy_follows_them_in_the_same_way() -> Result<()> {
    follows_the_services(false)
}
