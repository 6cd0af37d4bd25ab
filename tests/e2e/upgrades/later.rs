//! What a later release may leave behind, imitated by renaming and adding pins.

use anyhow::{Result, ensure};
use lab::{Lab, Place::*, bpf, patiently, throughout};

use crate::{
    bpftool::*,
    faults::{Purpose, pin_foreign_program, returning, uses_tcx},
    fixture::*,
    restarts::{cleanup, listing},
};

fn raise_layout_version(lab: &Lab) -> Result<()> {
    let state = [99_u64, 7, 0, 0, 0].map(u64::to_ne_bytes).concat();
    let update = format!("map update {} key 0 0 0 0 value {}", table("state"), hex(&state));
    bpftool(&lab[NodeA], &update).map(drop)
}

#[test]
fn a_later_releases_state_is_replaced_without_a_gap() -> Result<()> {
    in_lab(|lab| {
        let (web, node) = (service(lab, "web", &[B1])?, &lab[NodeA]);
        drop(lab.start_agent(NodeA, &[])?);
        raise_layout_version(lab)?;
        node.sh(&format!(
            "cd {PIN_DIR}; mv hooks/getpeername6 hooks/future; cd live
             mv fragments_v1 fragments_v2; rm counters_v1
             bpftool map create counters_v1 type hash key 1 value 1 entries 1 name odd"
        ))?;

        let mut agent = lab.spawn_agent(NodeA, &[])?;
        throughout("traffic", seconds(2), || reaches(lab, &web, &[B1]))?;
        agent.await_ready()?;
        assert_has(
            &agent.log(),
            &[
                "its layout is version 99",
                "unknown layout",
                "fragments_v2",
                "counters_v1",
                "hooks/future",
            ],
        );
        assert!(!listing(lab, &format!("{PIN_DIR}/live"))?.contains(&"fragments_v2".into()));
        assert_eq!(attached(lab)?.len(), SOCKET_HOOKS);
        web.set_backends(&[B2])?;
        await_backends(lab, &web, &[B2])
    })
}

#[test]
fn cleanup_removes_links_and_maps_that_only_a_later_release_knows() -> Result<()> {
    in_lab(|lab| {
        let (web, node) = (service(lab, "web", &[B1])?, &lab[NodeA]);
        drop(lab.start_agent(NodeA, &[])?);
        raise_layout_version(lab)?;
        node.sh(&format!(
            "cd {PIN_DIR}; mkdir -p future/deeper
             mv hooks/connect4 hooks/future; mv hooks/connect6 future/link
             mv live/fragments_v1 live/fragments_v9; mv live/flows_v2 future/deeper/flows
             bpftool map create live/unheard_of type hash key 1 value 1 entries 1 name unheard_of"
        ))?;
        let mut links = vec!["hooks/future", "future/link"];
        if uses_tcx(lab) {
            let index = crate::faults::interface_index(lab, "eth0")?;
            node.sh(&format!("cd {PIN_DIR}/interfaces; mv {index}-ingress future"))?;
            links.push("interfaces/future");
        } else {
            let pin = format!("{PIN_DIR}/current/programs/socklb_future");
            pin_foreign_program(lab, &pin, Purpose::FILTER, &returning(-1))?;
            node.sh(&format!(
                "tc filter add dev eth0 egress prio 7 handle 0x736c6239 bpf direct-action pinned {pin}"
            ))?;
        }
        // While these are open, removing a link's pin does not detach it.
        let _open = (links.iter().map(|pin| bpf::open(&node.path(&format!("{PIN_DIR}/{pin}")))))
            .collect::<Result<Vec<_>>>()?;
        let unheard_of = bpftool(node, &format!("map show pinned {PIN_DIR}/live/unheard_of"))?;

        let output = cleanup(lab)?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        assert_eq!(attached(lab)?, [""; 0]);
        is_unserved(lab, &web)?;
        assert_eq!(node.sh("tc filter show dev eth0 ingress; tc filter show dev eth0 egress")?, "");
        assert!(!node.path(PIN_DIR).exists(), "{:?}", listing(lab, PIN_DIR));
        let to = web.frontend(lab::Family::V4);
        assert!(lab::traffic::ask_tcp(&lab[Outside], to, lab::traffic::PATIENCE / 10).is_err());
        patiently("the map to be freed", || {
            ensure!(bpftool(node, &format!("map show id {}", unheard_of["id"])).is_err());
            Ok(())
        })
    })
}
