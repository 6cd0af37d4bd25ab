//! `--balance` and `socklb/balance`.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Result, ensure};
use lab::{
    Family, Lab,
    Place::{self, *},
    objects::Service,
    patiently, traffic,
};
use serde_json::Value;
use socket2::Type;

use super::annotate;
use crate::{
    commands::socklb,
    fixture::*,
    outliers::scene::{await_ejected, black_hole, dialling},
};

/// The backend of each of 60 ports of the outside client, by one node's NodePort.
fn picks(lab: &Lab, service: &Service, node: Place, family: Family) -> Result<Vec<Place>> {
    let pick = |port| {
        let from = SocketAddr::new(Outside.address(family), port);
        let to = service.node_port(node, family);
        let socket = traffic::connect_from(&lab[Outside], from, to, Type::STREAM)?;
        // A reset leaves the port free for the next round.
        socket.set_linger(Some(seconds(0)))?;
        Ok(traffic::greeting(&socket.into())?.place)
    };
    (20_000..20_060).map(pick).collect()
}

#[test]
fn every_node_picks_alike_and_only_a_backends_own_clients_move() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &Place::PODS)?;
        let _agents = [
            lab.start_agent(NodeA, &["--balance=flow-hash"])?,
            lab.start_agent(NodeB, &["--proxy-mode=ipvs", "--ipvs-scheduler=mh"])?,
        ];
        let mut before = Vec::new();
        for family in Family::BOTH {
            let by_a = picks(lab, &web, NodeA, family)?;
            assert_eq!(by_a, picks(lab, &web, NodeB, family)?);
            assert_eq!(BTreeSet::from_iter(&by_a).len(), 4);
            before.push(by_a);
        }
        assert_has(&socklb(lab, "explain lab/web", 0)?, &["by a hash of its address and port"]);
        assert_has(&socklb(lab, "status", 0)?, &["flow-hash"]);

        let only_its_clients_move = |family| {
            let after = picks(lab, &web, NodeA, family)?;
            for (&before, after) in before[family as usize].iter().zip(after) {
                assert!(after == before || before == B1, "{before}'s client moved to {after}");
            }
            anyhow::Ok(())
        };
        black_hole(&lab[B1])?;
        dialling(&lab[Outside], web.balancer(Family::V4), |_| await_ejected(lab, "web", &[B1]))?;
        only_its_clients_move(Family::V4)?;
        web.set_backends(&[B2, A1, A2])?;
        await_backends(lab, &web, &[A1, A2, B2])?;
        Family::BOTH.into_iter().try_for_each(only_its_clients_move)?;

        annotate(&web, "socklb/balance", "source-hash")?;
        for family in Family::BOTH {
            patiently("one backend for each client", || {
                let by_both = [picks(lab, &web, NodeA, family)?, picks(lab, &web, NodeB, family)?];
                let of_pod = traffic::spread(&lab[A1], web.frontend(family), 30)?;
                ensure!(BTreeSet::from_iter(by_both.concat()).len() == 1 && of_pod.len() == 1);
                Ok(())
            })?;
        }
        let (top, _) =
            dialling(&lab[A1], web.frontend(Family::V4), |_| socklb(lab, "top --once", 0))?;
        assert_has(&top, &["source-hash keeps each client with one"]);
        annotate(&web, "socklb/balance", "maglev")?;
        await_event(lab, "InvalidAnnotation", "write random or flow-hash or source-hash")?;
        await_backends(lab, &web, &[A1, A2, B2])
    })
}

#[test]
fn the_ipvs_scheduler_sh_is_source_hash_and_lc_is_random_with_a_warning() -> Result<()> {
    in_lab(|lab| {
        const WARNING: &str = "socklb has no such scheduler";
        let web = lab.api.balanced("web", 1, Value::Null, &Place::PODS)?;
        let start = |scheduler| {
            lab.start_agent(NodeA, &["--proxy-mode=ipvs", "--ipvs-scheduler", scheduler])
        };
        let _other = lab.start_agent(NodeB, &["--balance=source-hash"])?;
        let agent = start("sh")?;
        for family in Family::BOTH {
            let by_both = [picks(lab, &web, NodeA, family)?, picks(lab, &web, NodeB, family)?];
            assert_eq!(BTreeSet::from_iter(by_both.concat()).len(), 1);
        }
        assert!(!agent.log().contains(WARNING), "{}", agent.log());
        drop(agent);

        let agent = start("lc")?;
        assert_has(&agent.log(), &[WARNING]);
        // A hash would give the same ports the same backends again.
        assert_ne!(picks(lab, &web, NodeA, Family::V4)?, picks(lab, &web, NodeA, Family::V4)?);
        Ok(())
    })
}
