//! The life of the hooks' records of pods.

use std::ops::RangeInclusive;

use anyhow::{Result, ensure};
use lab::{Family::V4, Place::*, patiently, throughout};
use serde_json::json;

use super::scene::*;
use crate::{fixture::*, growth::await_metric};

#[test]
fn records_are_mended_and_go_with_their_pods() -> Result<()> {
    in_lab(|lab| {
        let to = service(lab, "web", &[B1])?.frontend(V4);
        let agent = lab.start_agent(NodeA, &[])?;
        await_metric(&agent, "socklb_pods{path=\"socket\"}", |pods| pods == 2.0)?;
        let (before, mut memory) = (records(lab)?, 0.0);
        let await_more = |more: RangeInclusive<u32>| {
            patiently("the records", || {
                let found = records(lab)?.saturating_sub(before) as u32;
                ensure!(more.contains(&found), "there are {found} more, not {more:?}");
                Ok(())
            })
        };
        const BATCH: u32 = 50;
        let helper = lab::built(lab::HELPER_VARIABLE)?;
        for batch in 0..sized([1, 6, 10_000 / BATCH]) {
            let start = |number: u32| {
                let pod = lab.bare_pod("brief", 0, &format!("{:032x}", batch * BATCH + number))?;
                // It has no route, and the hook runs all the same.
                pod.command(&helper).args(["path", &to.to_string()]).output()?;
                Ok(pod)
            };
            let pods = (0..BATCH).map(start).collect::<Result<Vec<_>>>()?;
            await_more(BATCH..=2 * BATCH)?;
            drop(pods);
            if batch == 1 {
                memory = agent.mebibytes("VmRSS")?;
            }
        }
        await_more(0..=0)?;
        let grown = agent.mebibytes("VmRSS")? - memory;
        println!("  the agent grew by {grown:.2} MiB");
        ensure!(grown < 1.0);

        let map = format!("pinned {PIN_DIR}/live/pods_v1");
        lab[NodeA].sh(&format!(
            "bpftool map update {map} key {} value {}",
            "1 ".repeat(16),
            "2 ".repeat(8)
        ))?;
        await_event(lab, "DatapathRepaired", "pods map")?;
        await_more(0..=0)
    })
}

#[test]
fn a_static_pod_goes_by_its_first_mirror_and_a_pods_inner_veth_is_no_way_out() -> Result<()> {
    in_own_lab(|lab| {
        const HASH: &str = "0123456789abcdef0123456789abcdef";
        let to = service(lab, "web", &[B1])?.frontend(V4);
        install_istio(lab)?;
        let _agent = lab.start_agent(NodeA, &[])?;
        let mirror = |name, path| {
            lab.unplugged_pod(name, 0, json!({"kubernetes.io/config.mirror": HASH, PATH: path}))
                .map(drop)
        };
        let pod = lab.bare_pod("static", 20, HASH)?;
        lab.plug(&pod, "static", pod.address).and(mirror("static", "packet"))?;
        await_reason(lab, &pod, "annotation")?;
        mirror("impostor", "socket")?;

        // A device that is moved into a pod gives its namespace an id, as a veth does.
        let unhooked = lab.unplugged_pod("moved", 0, json!({}))?;
        lab[NodeA].ip(&format!(
            "link add moved link eth0 type macvlan mode bridge\nlink set moved netns {}",
            unhooked.pid()
        ))?;
        unhooked.ip(&format!(
            "link set moved up\naddr add {}/24 dev moved\nroute add default via {}",
            V4.underlay(60),
            NodeB.address(V4)
        ))?;
        await_reason(lab, &unhooked, "no packet hook")?;
        unhooked.ip("link add name inner type veth peer name other")?;
        throughout("the paths", seconds(1), || {
            takes(&unhooked, to, "socket").and(takes(&pod, to, "packet"))
        })
    })
}
