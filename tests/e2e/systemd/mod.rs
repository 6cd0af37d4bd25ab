//! The shipped unit, under real systemd.

use std::net::TcpStream;

use anyhow::{Result, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::*,
    eventually, throughout,
    traffic::{self, greeting},
};
use serde_json::Value;

use crate::{
    fixture::*,
    kubelet::guest::{ANSWER, Guest, LONG, Pod, RELAY_PORT},
};

#[test]
#[ignore = "needs a guest, so only `cargo xtask systemd` runs it"]
fn the_unit_is_ready_only_once_it_serves_and_restarts_lose_no_connection() -> Result<()> {
    let lab = &Lab::start()?;
    let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
    let guest = Guest::boot(lab, include_str!("node.sh"), &[])?;
    let is = |state: &str| {
        has(&guest.sh("systemctl show socklb -p ActiveState -p NRestarts -p StatusText")?, state)
    };
    let story = || {
        lab[Control].nft("table inet cut { chain in { type filter hook input priority 0; ip saddr 172.30.0.11 tcp dport 6443 reject; }; }")?;
        guest.sh("systemctl start --no-block socklb")?;
        eventually("the agent to run", LONG, || is("the first lists are not in the kernel"))?;
        throughout("its start", seconds(20), || {
            is("ActiveState=activating").and(is("NRestarts=0"))
        })?;
        lab[Control].nft("delete table inet cut")?;
        eventually("readiness", LONG, || is("ActiveState=active"))?;
        println!("  ok      it is ready once it has heard from the API server, and not before");

        let node = Pod { lab, address: (NodeA.address(V4), RELAY_PORT).into() };
        let connect = || -> Result<[TcpStream; 2]> {
            let outside = traffic::connect_tcp(&lab[Outside], web.node_port(NodeA, V4), ANSWER)?;
            let both = [node.dial("tcp", web.frontend(V4))?, outside];
            both.iter().try_for_each(|it| greeting(it).map(drop))?;
            Ok(both)
        };
        let open = connect()?;
        assert_has(&guest.sh("socklb status")?, &["HEALTHY", "reconnect"]);
        let round = || {
            std::thread::sleep(seconds(1) / 5);
            connect()?;
            Ok(open.iter().try_for_each(traffic::echo)?)
        };
        let follows = |backend| {
            web.set_backends(&[backend])?;
            eventually("a change", LONG, || {
                ensure!(greeting(&node.dial("tcp", web.frontend(V4))?)?.place == backend);
                Ok(())
            })
        };
        under_traffic("a restart", round, || {
            guest.sh("systemctl restart socklb").and_then(|_| follows(B2))
        })?;
        under_traffic("a stopped agent", round, || {
            guest.sh("kill -STOP $(pidof socklb)")?;
            eventually("the watchdog", LONG, || is("NRestarts=1").and(is("ActiveState=active")))?;
            follows(B1)
        })?;
        has(&guest.sh("journalctl -u socklb")?, "Watchdog timeout")
    };
    story().inspect_err(|_| eprintln!("{:?}\n{}", guest.sh("journalctl -n 60"), guest.logs()))
}
