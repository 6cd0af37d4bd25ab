//! The programs pick what the reference picks, whose spread and stability the unit tests show.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use lab::{Family, Place::A1};
use proxy_common::{Backend, Balance, ClientHash, NatSettings, Protocol, Run, Set};

use super::{TABLE_SIZE, on_object, service_address};
use crate::packets::{
    rig::{Direction::Ingress, client},
    wire::{Packet, SYN},
};

pub const LONGEST_RUN: u32 = 5000;

#[test]
fn the_programs_pick_the_backend_that_the_reference_does_at_every_size() -> Result<()> {
    on_object(|object, rig| {
        let mut clients = 0..;
        for (index, family) in (0..).zip(Family::BOTH) {
            let to = service_address(family, 80);
            object.serve(to, Protocol::Tcp, Some(A1))?;
            let address = |number| -> IpAddr { client(family, 1 << 20 | number).ip() };
            let run =
                Vec::from_iter((0..LONGEST_RUN).map(|it| Backend::new(address(it).into(), 81)));
            let mut backends = object.array::<Backend>("backends")?;
            (TABLE_SIZE..).zip(&run).try_for_each(|(at, backend)| backends.set(at, backend, 0))?;

            for balance in [Balance::FlowHash, Balance::SourceHash] {
                let settings = NatSettings { balance: balance as u8, ..NatSettings::default() };
                object.array("nat_settings")?.set(0, settings, 0)?;
                for count in [1, 10, 16, 17, 100, 256, 257, LONGEST_RUN] {
                    let (outside, mut sets) =
                        (Run { offset: TABLE_SIZE, count }, object.array::<Set>("sets")?);
                    sets.set(index, Set { outside, ..sets.get(&index, 0)? }, 0)?;
                    for from in clients.by_ref().take(40).map(|number| client(family, number)) {
                        let hash = match balance {
                            Balance::FlowHash => {
                                ClientHash::of_flow(&from.ip().into(), from.port())
                            }
                            _ => ClientHash::of_source(&from.ip().into()),
                        };
                        let expected: Option<SocketAddr> =
                            hash.pick(&run[..count as usize]).map(Backend::socket_addr);
                        let picked = rig.cross(Ingress, &Packet::tcp(from, to, SYN))?.to;
                        assert_eq!(Some(picked), expected, "{balance:?} among {count}");
                    }
                }
            }
        }
        Ok(())
    })
}
