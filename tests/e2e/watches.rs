//! The agent against an API server that refuses, restarts and holds bad objects.

use std::{
    net::{TcpListener, TcpStream},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use anyhow::{Result, ensure};
use lab::{Agent, Family::V4, Place::*, eventually, objects, patiently};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{fixture::*, growth::await_metric};

#[test]
fn a_relist_replaces_the_state() -> Result<()> {
    in_lab(|lab| {
        let (deleted, emptied) = (service(lab, "deleted", &[B1])?, service(lab, "emptied", &[B1])?);
        emptied.set_slices("kept", objects::tcp_and_udp(lab::traffic::PORT), &[B2])?;
        // The API server compresses only a list of some size.
        let filler = |n: u8| {
            objects::service(
                &format!("filler-{n}"),
                json!({"clusterIP": format!("10.96.9.{n}"), "selector": {"long": "x".repeat(1000)}}),
            )
        };
        lab.control_plane()?.store(&Vec::from_iter((1..200).map(filler)))?;
        let agent = lab.start_agent(NodeA, &["--log-level=debug"])?;
        reaches(lab, &emptied, &[B1, B2])?;

        // A restarted API server has no history, so these are never sent as events.
        agent.signal(Signal::SIGSTOP)?;
        lab.stop_api_server()?;
        lab.start_api_server()?;
        deleted.delete()?;
        lab::Family::BOTH
            .into_iter()
            .try_for_each(|family| lab.api.delete(&emptied.slice_path("main", family)))?;
        let added = service(lab, "added", &[A2])?;
        lab.stop_api_server()?;
        lab.start_api_server()?;
        agent.signal(Signal::SIGCONT)?;

        await_backends(lab, &added, &[A2])?;
        reaches(lab, &emptied, &[B2])?;
        is_unserved(lab, &deleted)?;
        assert_has(
            &agent.log(),
            &["answered 410", "server=\"172.30.0.1:6443\"", "cached=true compressed=true"],
        );
        Ok(())
    })
}

const DIGEST: &str = "socklb_cluster_digest";
const LAST_HEARD: &str = "socklb_api_last_heard_seconds";

#[test]
fn a_cluster_that_is_restored_from_a_backup_is_followed() -> Result<()> {
    in_own_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        // etcd writes its log a moment after it has answered.
        thread::sleep(seconds(1));
        lab.with_control_plane_down("cp -a etcd backup")?;
        let agent = lab.start_agent(NodeA, &[])?;
        (0..100).try_for_each(|n| web.set_backends(&[[B1, A2][n % 2]]))?;
        await_backends(lab, &web, &[A2])?;
        lab.with_control_plane_down("rm -r etcd; mv backup etcd")?;
        web.set_backends(&[B2])?;
        eventually("the change", seconds(15), || reaches(lab, &web, &[B2]))?;
        has(&agent.log(), "as when etcd is restored")
    })
}

#[test]
fn nodes_with_one_view_have_one_digest_and_one_that_is_cut_off_shows_it() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[A2])?;
        let early = lab.start_agent(NodeA, &["--log-level=debug"])?;
        service(lab, "brief", &[B1])?.set_backends(&[B2])?;
        web.set_backends(&[A2, B1])?;
        let late = lab.start_agent(NodeB, &[])?;
        let agree = |one: &Agent, other: &Agent| {
            let digests = [one.metric(DIGEST)?, other.metric(DIGEST)?];
            ensure!(digests[0] == digests[1] && digests[0] != 0.0, "they are {digests:?}");
            Ok(digests[0])
        };
        let before = patiently("one digest", || agree(&early, &late))?;
        let (_, status) = crate::outliers::scene::ask(lab, &["status"])?;
        assert_eq!(status["cluster"]["digest"], before as u64);

        lab[NodeB].nft("table inet cut { chain in { type filter hook input priority 0; tcp sport 6443 drop; }; }")?;
        web.set_backends(&[B1])?;
        await_metric(&early, DIGEST, |digest| digest != before)?;
        await_metric(&late, LAST_HEARD, |seconds| seconds > 3.0)?;
        assert_eq!(late.metric(DIGEST)?, before);
        lab[NodeB].nft("delete table inet cut")?;
        patiently("one digest again", || agree(&early, &late))?;
        has(&early.log(), "Service lab/web has changed")?;
        has(&early.metrics()?, "socklb_build_info{version=\"")
    })
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn a_watch_that_stalls_on_a_live_connection_shows_and_is_replaced_by_a_list() -> Result<()> {
    in_own_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let listener = TcpListener::bind((Control.address(V4), 0))?;
        let (address, is_over) = (listener.local_addr()?, AtomicBool::new(false));
        let test = || {
            let agent = lab.start_agent(NodeA, &[&format!("--master=http://{address}")])?;
            web.set_backends(&[B2])?;
            eventually("silence", seconds(125), || {
                ensure!(agent.metric(LAST_HEARD)? > 115.0);
                Ok(())
            })?;
            reaches(lab, &web, &[B1])?;
            await_backends(lab, &web, &[B2])?;
            has(&agent.log(), "no answer for 2m 10s")
        };
        thread::scope(|scope| {
            scope.spawn(|| {
                let clients = listener.incoming().flatten();
                let clients = clients.take_while(|_| !is_over.load(Ordering::Relaxed));
                // Each watch stays open, and says nothing.
                drop(Vec::from_iter(clients.map(|client| lab.api.relay(client))));
            });
            let outcome = test();
            is_over.store(true, Ordering::Relaxed);
            TcpStream::connect(address).map_err(Into::into).and(outcome)
        })
    })
}

/// The API server sends no bookmark while its version stands still.
#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn a_quiet_watch_is_not_taken_for_a_stalled_one() -> Result<()> {
    in_own_lab(|lab| {
        service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &["--health-timeout=2s"])?;
        lab::throughout("health", seconds(140), || agent.expect_health(GREEN))?;
        ensure!(!agent.log().contains("cannot watch"), "{}", agent.log());
        Ok(())
    })
}

#[test]
fn an_undecodable_object_harms_only_itself_and_stays_text() -> Result<()> {
    in_lab(|lab| {
        let bad_service =
            |name| objects::service(name, json!({"clusterIP": "10.96.9.9\n\u{1b}[2Jforged"}));
        let mut bad_slice = objects::slice_of("web", [B2.address(V4)]);
        bad_slice["ports"][0]["port"] = json!(70_000);
        let mut hostile = bad_service("hostile");
        hostile["metadata"]["name"] = json!("hostile\n\u{1b}[2Jforged");
        lab.control_plane()?.store(&[bad_service("listed"), bad_slice, hostile])?;
        let web = service(lab, "web", &[B1])?;

        let agent = lab.start_agent(NodeA, &["--health-timeout=2s"])?;
        reaches(lab, &web, &[B1])?;
        lab.control_plane()?.store(&[bad_service("watched")])?;
        await_metric(&agent, "socklb_skipped_objects{reason=\"Undecodable\"}", |count| {
            count == 4.0
        })?;
        web.set_backends(&[A2])?;
        await_backends(lab, &web, &[A2])?;
        lab::throughout("health", seconds(3), || agent.expect_health(GREEN))?;

        await_event(lab, "Undecodable", "70000")?;
        let log = agent.log();
        assert_has(
            &log,
            &[
                "Service lab/listed",
                "Service lab/watched",
                "EndpointSlice lab/web",
                r"hostile\n\u{1b}[2Jforged",
            ],
        );
        assert!(!log.contains('\u{1b}') && log.lines().all(|line| line.starts_with("20")), "{log}");
        assert!(
            !agent.metrics()?.contains("forged")
                && !agent.probe("/healthz")?.body.contains("forged")
        );
        Ok(())
    })
}

#[test]
fn a_port_of_an_unknown_protocol_is_reported_and_the_other_ports_work() -> Result<()> {
    in_lab(|lab| {
        let mixed = service(lab, "mixed", &[B1])?;
        let mut stored = mixed.created.clone();
        stored["spec"]["ports"][1] = json!({"name": "new", "port": 3868, "protocol": "DCCP"});
        stored["metadata"]["resourceVersion"].take();
        lab.control_plane()?.store(&[stored])?;
        let _agent = lab.start_agent(NodeA, &[])?;
        reaches(lab, &mixed, &[B1])?;
        assert_eq!(await_event(lab, "UnservedProtocol", "3868")?["type"], "Warning");
        Ok(())
    })
}

/// As under the first release's ClusterRole.
#[test]
fn services_are_served_where_service_cidrs_are_forbidden() -> Result<()> {
    in_lab(|lab| {
        let Value::Array(mut rules) = objects::agent_rules() else { unreachable!() };
        rules.retain(|rule| rule["resources"][0] != "servicecidrs");
        lab.api.grant("socklb", &rules.into())?;
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &["--health-timeout=2s"])?;
        reaches(lab, &web, &[B1])?;
        patiently("the notice", || has(&agent.log(), "will leave by the default route"))?;
        lab::throughout("health", seconds(3), || agent.expect_health(GREEN))
    })
}

#[test]
fn refused_lists_are_retried_ever_more_slowly_and_logged_as_json() -> Result<()> {
    in_lab(|lab| {
        lab.api.grant("socklb", &json!([]))?;
        let agent = lab.spawn_agent(NodeA, &["--log-format=json"])?;
        let delays = |kind: &str| -> Result<Vec<u64>> {
            let lines =
                agent.log().lines().map(serde_json::from_str).collect::<Result<Vec<Value>, _>>()?;
            let about = |line: &&Value| {
                line["message"]
                    .as_str()
                    .is_some_and(|it| it.starts_with(&format!("cannot list {kind}")))
            };
            Ok(lines
                .iter()
                .filter(about)
                .filter_map(|line| line["retry_ms"].as_u64())
                .take(4)
                .collect())
        };
        let [services, slices] = patiently("four retries", || {
            let both = [delays("Services")?, delays("EndpointSlices")?];
            ensure!(both.iter().all(|delays| delays.len() == 4));
            Ok(both)
        })?;
        assert!(services.is_sorted() && services[3] >= 4 * services[0], "{services:?}");
        assert_ne!(services, slices, "there is no jitter");
        let refusals = agent.metric(
            "rest_client_requests_total{code=\"403\",host=\"172.30.0.1:6443\",method=\"GET\"}",
        )?;
        assert!(refusals <= 18.0, "{refusals} requests");
        Ok(())
    })
}
