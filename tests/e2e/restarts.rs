//! The datapath outlives the agent, and only `socklb cleanup` removes it.

use std::{fs, process::Output};

use anyhow::{Result, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::*,
    objects, patiently, throughout,
    traffic::{self, PATIENCE},
};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{bpftool::*, fixture::*};

pub fn cleanup(lab: &Lab) -> Result<Output> {
    Ok(lab.socklb(NodeA)?.arg("cleanup").output()?)
}

pub fn listing(lab: &Lab, directory: &str) -> Result<Vec<String>> {
    let mut names: Vec<_> = fs::read_dir(lab[NodeA].path(directory))?
        .flatten()
        .map(|it| it.file_name().display().to_string())
        .collect();
    names.sort();
    Ok(names)
}

#[test]
fn traffic_and_live_state_outlast_the_agent() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[A2, B1, B2])?;
        let sticky = lab.api.service("sticky", json!({"sessionAffinity": "ClientIP"}), &[B1])?;
        let mut agent = lab.start_agent(NodeA, &[])?;
        reaches(lab, &sticky, &[B1])?;
        sticky.set_backends(&[A2, B1, B2])?;
        let to = web.frontend(V4);
        let (stream, socket) = (
            traffic::connect_tcp(&lab[A1], to, PATIENCE)?,
            traffic::udp_socket(&lab[A1], to, PATIENCE)?,
        );
        traffic::greeting(&stream)?;
        let backend = traffic::ask_udp(&socket, to)?.place;
        let all_is_kept = || {
            traffic::echo(&stream)?;
            ensure!(stream.peer_addr()? == to && traffic::ask_udp(&socket, to)?.place == backend);
            reaches(lab, &web, &[A2, B1, B2])?;
            reaches(lab, &sticky, &[B1])
        };

        for signal in [Signal::SIGKILL, Signal::SIGTERM] {
            let generation = agent.metric("socklb_generation")?;
            agent.signal(signal)?;
            let code = agent.exit_code(seconds(5)).ok();
            assert_eq!(code, (signal == Signal::SIGTERM).then_some(0));
            all_is_kept()?;
            agent = lab.start_agent(NodeA, &[])?;
            all_is_kept()?;
            assert!(agent.metric("socklb_generation")? > generation);
        }
        let mut pins = listing(lab, PIN_DIR)?;
        // Only where the kernel has tcx.
        pins.retain(|name| name != "interfaces");
        assert_eq!(pins, ["current", "datapath-4", "hooks", "live"]);
        Ok(())
    })
}

#[test]
fn only_a_node_with_no_datapath_lists_from_the_api_servers_cache() -> Result<()> {
    in_lab(|lab| {
        for cached in [true, false] {
            let log = lab.start_agent(NodeA, &["--log-level=debug"])?.log();
            for kind in ["Services", "EndpointSlices"] {
                let line = log.lines().find(|it| it.contains(&format!("listed {kind}")));
                assert_has(line.unwrap_or(&log), &[&format!("cached={cached}")]);
            }
        }
        Ok(())
    })
}

#[test]
fn a_restart_changes_nothing_until_both_lists_are_complete() -> Result<()> {
    in_lab(|lab| {
        let mut agent = lab.start_agent(NodeA, &[])?;
        for (name, withheld) in [("no-services", 0), ("no-slices", 1)] {
            let (changed, deleted) =
                (service(lab, name, &[B1])?, service(lab, &format!("{name}-deleted"), &[B1])?);
            await_backends(lab, &deleted, &[B1])?;
            agent.kill();
            changed.set_backends(&[B2])?;
            deleted.delete()?;
            let mut rules = objects::agent_rules();
            rules.as_array_mut().unwrap().remove(withheld);
            lab.api.grant("socklb", &rules)?;

            agent = lab.spawn_agent(NodeA, &[])?;
            patiently("a refused list", || {
                agent.log().contains("forbidden").then_some(()).ok_or(anyhow::anyhow!("none"))
            })?;
            throughout("the old state", seconds(2), || {
                agent.expect_health([200, 200, 503])?;
                reaches(lab, &changed, &[B1]).and(reaches(lab, &deleted, &[B1]))
            })?;
            lab.api.grant("socklb", &objects::agent_rules())?;
            agent.await_ready()?;
            reaches(lab, &changed, &[B2])?;
            is_unserved(lab, &deleted)?;
        }
        Ok(())
    })
}

#[test]
fn healthz_waits_for_the_first_sync() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        lab.api.grant("socklb", &json!([]))?;
        // An empty datapath left by an agent that never synced does not count as serving.
        for _ in 0..2 {
            let agent = lab.spawn_agent(NodeA, &[])?;
            patiently("the health port", || agent.probe("/livez"))?;
            throughout("not synced", seconds(1), || agent.expect_health([200, 503, 503]))?;
        }
        let agent = lab.spawn_agent(NodeA, &[])?;
        lab.api.grant("socklb", &objects::agent_rules())?;
        patiently("/healthz", || agent.probe("/healthz")?.expect(200))?;
        reaches(lab, &web, &[B1])
    })
}

#[test]
fn cleanup_removes_all_that_is_ours_and_nothing_else() -> Result<()> {
    in_lab(|lab| {
        let (web, node) = (service(lab, "web", &[B1])?, &lab[NodeA]);
        let mut agent = lab.start_agent(NodeA, &[])?;
        // Another tool's program on the same hook, and its pins beside and among ours.
        node.sh(&format!(
            "bpftool prog pin pinned {PIN_DIR}/current/programs/recvmsg4 /sys/fs/bpf/theirs
             bpftool map create {PIN_DIR}/theirs type hash key 1 value 1 entries 1 name theirs"
        ))?;
        agent.kill();
        agent = lab.start_agent(NodeA, &[])?;
        node.sh("bpftool cgroup attach /sys/fs/cgroup recvmsg4 pinned /sys/fs/bpf/theirs multi")?;
        let tables = bpftool(node, &format!("map show {}", table("frontends")))?["id"].clone();

        let refused = cleanup(lab)?;
        assert_eq!(refused.status.code(), Some(3));
        assert_has(
            &String::from_utf8_lossy(&refused.stderr),
            &["another socklb agent", "stop it first"],
        );
        reaches(lab, &web, &[B1])?;
        assert_eq!(attached(lab)?.len(), SOCKET_HOOKS + 1);

        agent.kill();
        assert!(cleanup(lab)?.status.success());
        is_unserved(lab, &web)?;
        assert_eq!(attached(lab)?.len(), 1);
        assert_eq!(node.sh("tc filter show dev eth0 ingress; tc filter show dev eth0 egress")?, "");
        assert_eq!(listing(lab, PIN_DIR)?, ["theirs"]);
        patiently("the maps to be freed", || {
            bpftool(node, &format!("map show id {tables}"))
                .err()
                .ok_or(anyhow::anyhow!("still there"))
        })?;

        fs::remove_file(node.path(&format!("{PIN_DIR}/theirs")))?;
        for _ in 0..2 {
            assert!(cleanup(lab)?.status.success());
            assert!(!node.path(PIN_DIR).exists() && node.path("/sys/fs/bpf/theirs").exists());
        }
        Ok(())
    })
}

#[test]
fn cleanup_leaves_a_directory_that_is_on_no_bpf_file_system() -> Result<()> {
    in_lab(|lab| {
        let directory = lab.sandbox.directory.join("mistyped");
        let files =
            ["live/site/key.pem", "hooks/pre-commit", "interfaces"].map(|it| directory.join(it));
        for file in &files {
            fs::create_dir_all(file.parent().unwrap_or(file))?;
            fs::write(file, "theirs")?;
        }
        let output = lab.socklb(NodeA)?.args(["cleanup", "--pin-dir"]).arg(&directory).output()?;
        assert_has(&String::from_utf8(output.stdout)?, &["Found no datapath", "not socklb's"]);
        assert!(files.iter().all(|file| file.exists()));
        Ok(())
    })
}

#[test]
fn a_datapath_whose_install_was_killed_goes_before_the_next_is_loaded() -> Result<()> {
    in_lab(|lab| {
        drop(lab.start_agent(NodeA, &[])?);
        lab[NodeA].sh(&format!(
            "cd {PIN_DIR}; mkdir -p datapath-9/programs
             bpftool prog pin pinned current/programs/ingress datapath-9/programs/ingress"
        ))?;
        // A pin cannot be made where a directory is, so each install fails.
        lab[NodeA].sh(&format!("cd {PIN_DIR}/live; rm host_v1; mkdir host_v1"))?;
        let agent = lab.spawn_agent(NodeA, &[])?;
        patiently("an install", || has(&agent.log(), "cannot install"))?;
        assert!(!listing(lab, PIN_DIR)?.contains(&"datapath-9".into()));
        Ok(())
    })
}

#[test]
fn hooks_stay_where_they_work_when_the_cgroup_root_is_wrong() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        drop(lab.start_agent(NodeA, &[])?);
        for (root, cause) in [
            ("/sys/fs/cgroup/a2", "does not run under"),
            ("/sys/fs/bpf", "not a cgroup v2"),
            ("/missing", "cannot open"),
        ] {
            let mut agent = lab.spawn_agent(NodeA, &["--cgroup-root", root])?;
            assert_eq!(agent.exit_code(seconds(10))?, 1);
            assert_has(&agent.log(), &[root, cause, "--cgroup-root"]);
            reaches(lab, &web, &[B1])?;
        }
        Ok(())
    })
}
