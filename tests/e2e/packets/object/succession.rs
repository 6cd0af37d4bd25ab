//! The flows that stand for kube-proxy's connections. `shipping::moving` has the whole move.

use anyhow::{Result, ensure};
use lab::{Family, Place::A2, bpf};
use proxy_common::{Chore, Connection, Flow, Phase, Task};
use zerocopy::{FromZeros as _, IntoBytes as _};

use super::{LOOPBACK, Object, on_object, service_address};
use crate::packets::{
    flow_table::now,
    rig::{Direction::*, *},
    wire::*,
};

/// Loads the program that the agent runs on the flow table. The result has it do a task for the
/// established connection of kube-proxy's that a packet belongs to.
fn chores(object: &mut Object) -> Result<impl Fn(Task, &Packet) -> Result<()> + use<>> {
    let (program, _) = object.load_program("socklb_chores")?;
    Ok(move |task: Task, packet: &Packet| {
        let state =
            Connection { is_assured: 1, ..Connection::new(Phase::ESTABLISHED, now()?, 3600) };
        let flow = Flow::untranslated(&packet.tuple(), Flow::NETFILTERS, state);
        let chore = Chore { task: task as u32, flow, ..Chore::new_zeroed() };
        let (verdict, _) = bpf::test_run(&program, LOOPBACK, chore.as_bytes(), false)?;
        ensure!(verdict == Chore::DONE as i32, "the verdict is {verdict}");
        Ok(())
    })
}

/// Whether a new connection between `packet`'s ends goes to the backend, and not on to netfilter.
fn is_balanced(rig: &Rig, packet: &Packet) -> Result<bool> {
    let syn = rig.cross(Ingress, &Packet::tcp(packet.from, packet.to, SYN))?;
    Ok(syn.to.ip() == A2.address(Family::of(packet.to)))
}

#[test]
fn forgetting_a_connection_frees_its_port_and_spares_a_flow_of_ours() -> Result<()> {
    on_object(|object, rig| {
        let run = chores(object)?;
        for family in Family::BOTH {
            let to = service_address(family, 80);
            object.serve_all([to], Some(A2))?;
            let [theirs, ours] = [1, 2].map(|number| Packet::tcp(client(family, number), to, ACK));
            run(Task::Import, &theirs)?;
            assert!(!is_balanced(rig, &theirs)?);
            run(Task::Forget, &theirs)?;
            assert!(is_balanced(rig, &theirs)?);

            let inner = rig.establish(ours.from, to)?;
            run(Task::Forget, &ours)?;
            assert_eq!(rig.cross(Egress, &Packet::tcp(inner.to, inner.from, ACK))?.from, to);
        }
        Ok(())
    })
}

#[test]
fn any_reset_ends_a_connection_only_until_its_sequence_numbers_are_known() -> Result<()> {
    on_object(|object, rig| {
        let run = chores(object)?;
        for family in Family::BOTH {
            let to = service_address(family, 80);
            object.serve_all([to], Some(A2))?;
            let [idle, busy] = [1, 2].map(|number| Packet::tcp(client(family, number), to, ACK));
            [&idle, &busy].into_iter().try_for_each(|it| run(Task::Import, it))?;
            rig.cross(Ingress, &busy)?;
            for packet in [&idle, &busy] {
                let numbers = Numbers { sequence: packet.numbers.sequence + 100, ..packet.numbers };
                rig.cross(Ingress, &Packet { flags: RST, numbers, ..packet.clone() })?;
            }
            assert!(is_balanced(rig, &idle)?);
            assert!(!is_balanced(rig, &busy)?);
        }
        Ok(())
    })
}
