//! SCTP's packets, checksums included. No `sctp` module is needed.

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use lab::{
    Family,
    Place::{B1, NodeA},
    traffic,
};
use proxy_common::{Chunk, Protocol};

use super::{on_object, service_address};
use crate::packets::{
    rig::{Direction::*, REDIRECT, client},
    wire::{ETHERNET, Packet, crc32c},
};

const DATA: u8 = 0;
const CLIENTS_TAG: u32 = 0x1122_3344;

fn init(from: SocketAddr, to: SocketAddr) -> Packet {
    Packet::sctp(
        from,
        to,
        0,
        Chunk::INIT,
        &[CLIENTS_TAG.to_be_bytes(), [9; 4], [1; 4], [7; 4]].concat(),
    )
}

/// The packet, with a last word that makes its true checksum zero.
fn with_zero_checksum(mut packet: Packet) -> Packet {
    let frame = packet.frame();
    let mut sctp = frame[frame.len() - 16 - packet.payload.len()..frame.len() - 4].to_vec();
    sctp[8..12].fill(0);
    // Run backwards from the remainder that is wanted.
    let back = |crc: u32, _| if crc >> 31 == 0 { crc << 1 } else { (crc ^ 0x82f6_3b78) << 1 | 1 };
    let last = (0..32).fold(u32::MAX, back) ^ !crc32c(&sctp);
    packet.payload.splice(packet.payload.len() - 4.., last.to_le_bytes());
    packet
}

#[test]
fn each_crossing_mends_the_checksum_at_any_length_in_fragments_too() -> Result<()> {
    on_object(|object, rig| {
        for family in Family::BOTH {
            let (from, to) = (client(family, 1), service_address(family, 3868));
            let backend = SocketAddr::new(B1.address(family), traffic::PORT);
            object.serve(to, Protocol::Sctp, Some(B1))?;
            let inner = rig.cross(Ingress, &init(from, to))?;
            let masquerade = rig.cross(Egress, &inner)?.from;
            ensure!(
                (inner.from, inner.to, masquerade.ip()) == (from, backend, NodeA.address(family))
            );
            let crossings = [
                (Ingress, [from, to], [from, backend]),
                (Egress, [from, backend], [masquerade, backend]),
                (Ingress, [backend, masquerade], [backend, from]),
                (Egress, [backend, from], [to, from]),
            ];
            for (direction, [a, b], [c, d]) in crossings {
                let data = |length: u32| {
                    Packet::sctp(
                        a,
                        b,
                        5,
                        DATA,
                        &Vec::from_iter((0..length).map(|at| (at * 7) as u8)),
                    )
                };
                let zero = with_zero_checksum(data(64));
                ensure!(zero.frame().rchunks(4).nth(17) == Some(&[0; 4][..]));
                for packet in [0, 1, 12, 13, 255, 1400, 3000].map(data).into_iter().chain([zero]) {
                    assert_eq!(rig.pass(direction, &packet.frame())?, packet.between(c, d).frame());
                }
                let large = data(20_001);
                let passed =
                    large.fragments(7, 1200).into_iter().map(|it| rig.pass(direction, &it));
                assert_eq!(
                    passed.collect::<Result<Vec<_>>>()?,
                    large.between(c, d).fragments(7, 1200)
                );
            }
        }
        Ok(())
    })
}

#[test]
fn an_init_with_no_backend_and_a_stray_get_an_abort_and_an_abort_gets_none() -> Result<()> {
    on_object(|object, rig| {
        object.know_strays()?;
        for family in Family::BOTH {
            let (from, to) = (client(family, 1), service_address(family, 3868));
            object.serve(to, Protocol::Sctp, None)?;
            let mut reflected = Packet::sctp(to, from, 5, Chunk::ABORT, &[]);
            reflected.numbers.window = Chunk::REFLECTED.into();
            let header = ETHERNET + family.pick(20, 40);
            for (request, answer) in [
                (init(from, to), Packet::sctp(to, from, CLIENTS_TAG, Chunk::ABORT, &[])),
                (Packet::sctp(from, to, 5, DATA, &[0; 16]), reflected),
            ] {
                let (verdict, frame) = rig.run(Ingress, &request.frame())?;
                assert_eq!((verdict, &frame[header..]), (REDIRECT, &answer.frame()[header..]));
            }
            let abort = Packet::sctp(from, to, 5, Chunk::ABORT, &[]);
            assert_ne!(rig.run(Ingress, &abort.frame())?.0, REDIRECT);
        }
        Ok(())
    })
}
