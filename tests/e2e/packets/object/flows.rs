//! What flows do as they end, and what is counted where there is none. `packets/oracle` has their
//! lifetimes.

use anyhow::Result;
use lab::{
    Family::{self, V4},
    Place::{A2, B1},
};
use proxy_common::Counter;

use super::{on_object, service_address};
use crate::packets::{
    rig::{Direction::*, *},
    wire::*,
};

#[test]
fn an_expired_flow_translates_nothing_and_gives_up_its_keys() -> Result<()> {
    on_object(|object, rig| {
        let to = service_address(V4, 80);
        object.serve_all([to], Some(A2))?;
        let request = Packet::udp(client(V4, 1), to);
        let inner = rig.cross(Ingress, &request)?;
        let reply = inner.between(inner.to, inner.from);
        assert_eq!(rig.cross(Egress, &reply)?.from, to);
        object.flows.age(&request.tuple(), 32)?;
        assert_eq!(rig.cross(Egress, &reply)?.from, reply.from);
        assert_eq!(rig.cross(Ingress, &request)?.from, inner.from);
        assert_eq!(object.flows.is_consistent()?, 2);
        Ok(())
    })
}

#[test]
fn a_masquerade_port_is_not_reused_while_the_backend_has_it_in_time_wait() -> Result<()> {
    on_object(|object, rig| {
        let to = service_address(V4, 80);
        object.serve_all([to], Some(B1))?;
        // These clients all have one port, so each would like the same one of ours.
        let port_for = |number| {
            let inner = rig.cross(Ingress, &Packet::tcp(client(V4, number), to, SYN))?;
            anyhow::Ok(rig.cross(Egress, &inner)?.from.port())
        };
        let (first, taken) = (Packet::tcp(client(V4, 1), to, ACK), port_for(1)?);
        let inner = rig.establish(first.from, to)?;
        rig.cross(Egress, &Packet::tcp(inner.to, inner.from, FIN | ACK))?;
        rig.cross(Ingress, &Packet { flags: FIN | ACK, ..first.clone() })?;
        rig.cross(Egress, &Packet::tcp(inner.to, inner.from, ACK))?;
        // The backend's timer of 60 s may be late.
        object.flows.age(&first.tuple(), 63)?;
        assert_ne!(port_for(2)?, taken);
        object.flows.age(&first.tuple(), 10)?;
        assert_eq!(port_for(3)?, taken);
        Ok(())
    })
}

#[test]
fn a_fragment_that_overtakes_its_first_and_a_packet_that_no_hook_balanced_are_counted() -> Result<()>
{
    on_object(|object, rig| {
        object.serve_all(Family::BOTH.map(|it| service_address(it, 80)), Some(B1))?;
        for (count, family) in (1..).zip(Family::BOTH) {
            let datagram = Packet {
                payload: vec![0; 40],
                ..Packet::udp(client(family, 1), service_address(family, 80))
            };
            let (in_order, overtaken) = (datagram.fragments(1, 24), datagram.fragments(2, 24));
            for fragment in in_order.iter().chain(overtaken.iter().rev()) {
                rig.pass(Ingress, fragment)?;
            }
            assert_eq!(object.count(Counter::Reordered)?, count);

            rig.pass(Egress, &Packet::tcp(client(family, 2), datagram.to, SYN).frame())?;
            rig.pass(Egress, &Packet::tcp(client(family, 2), client(family, 3), SYN).frame())?;
            assert_eq!(object.count(Counter::Bypassed)?, count);
        }
        Ok(())
    })
}
