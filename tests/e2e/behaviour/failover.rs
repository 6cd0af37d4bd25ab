//! A load balancer's address moves from node-a to node-b under open connections, by real keepalived
//! and by real BIRD.

use std::net::{IpAddr, SocketAddr, TcpStream};

use anyhow::{Result, ensure};
use lab::{
    Family,
    Place::{self, *},
    PodNetwork,
    objects::PORT,
    patiently,
    traffic::{self, PATIENCE},
};
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use socket2::Type;

use super::{scene::*, strays::is_reset, with_proxy};
use crate::{
    fixture::{has, newest_kube_proxy_mode},
    routers::{Ecmp, start_daemon},
};

/// A connection, and whether node-a carries it. Its backend is b1, which then sees that node.
fn open(scene: &Scene, address: IpAddr, port: u16) -> Result<(TcpStream, bool)> {
    let to = SocketAddr::new(address, PORT);
    let from = SocketAddr::new(Outside.address(Family::of(to)), port);
    let stream =
        TcpStream::from(traffic::connect_from(&scene.lab[Outside], from, to, Type::STREAM)?);
    let is_by_a = traffic::greeting(&stream)?.client.ip() == NodeA.address(Family::of(to));
    Ok((stream, is_by_a))
}

fn serve_at(scene: &Scene, addresses: [IpAddr; 2]) -> Result<()> {
    let service = scene.balanced(Value::Null, &[B1])?;
    service.set_ingress(addresses.map(|address| json!({"ip": address})).into())?;
    scene.settle()
}

fn by_keepalived(scene: &Scene) -> Result<()> {
    let addresses = Family::BOTH.map(|it| it.underlay(200));
    serve_at(scene, addresses)?;
    let start = |node, priority| {
        let instances = (1..).zip(addresses).map(|(id, address)| {
            format!("vrrp_instance i{id} {{\ninterface eth0\nvirtual_router_id {id}\npriority {priority}\nvirtual_ipaddress {{\n{address}\n}}\n}}\n")
        });
        let configuration =
            format!("global_defs {{\nvrrp_version 3\n}}\n{}", String::from_iter(instances));
        start_daemon(
            scene.lab,
            node,
            "keepalived",
            "--dont-fork --log-console --no-syslog --vrrp -f @ -p @.pid -r @.vrrp",
            &configuration,
        )
    };
    let holds = |node| {
        patiently("the addresses", || {
            let listed = scene.lab[node].sh("ip addr")?;
            addresses.iter().try_for_each(|address| has(&listed, &format!("{address}/")))
        })
    };
    let (master, _backup) = (start(NodeA, 200)?, start(NodeB, 100)?);
    holds(NodeA)?;
    let streams = addresses.map(|address| patiently("the address", || open(scene, address, 0)));
    master.signal(Signal::SIGTERM)?;
    holds(NodeB)?;
    streams.into_iter().zip(addresses).try_for_each(|(opened, address)| {
        let (stream, was_by_a) = opened?;
        // The client has heard the new owner's announcement once a new connection goes there.
        scene.soon(|| {
            ensure!(was_by_a && !open(scene, address, 0)?.1, "it has not moved");
            Ok(())
        })?;
        is_reset(&stream)
    })
}

fn by_bird(scene: &Scene) -> Result<()> {
    let addresses = Family::BOTH.map(|it| it.external(5, 1));
    serve_at(scene, addresses)?;
    let (mut ecmp, router) =
        (Ecmp::start(scene.lab, &Place::NODES, addresses)?, &scene.lab[Outside]);
    let opened = addresses.map(|address| {
        (20_000..20_024).map(|port| open(scene, address, port)).collect::<Result<Vec<_>>>()
    });
    ecmp.withdraw(NodeA)?;
    for (streams, address) in opened.into_iter().zip(addresses) {
        let (moved, stayed): (Vec<_>, Vec<_>) =
            streams?.into_iter().partition(|(_, was_by_a)| *was_by_a);
        ensure!(
            !moved.is_empty() && !stayed.is_empty(),
            "{address} was not spread over both nodes"
        );
        moved.iter().try_for_each(|(stream, _)| is_reset(stream))?;
        stayed.iter().try_for_each(|(stream, _)| traffic::echo(stream))?;
        traffic::ask_tcp(router, (address, PORT).into(), PATIENCE)?;
    }
    Ok(())
}

fn fails_over(proxy: Proxy) -> Result<()> {
    with_proxy(PodNetwork::Routed, proxy, &[], |scene| {
        by_keepalived(scene).and_then(|()| by_bird(scene))
    })
}

#[test]
fn socklb_resets_the_connections_that_moved_and_keeps_the_others() -> Result<()> {
    fails_over(Proxy::Socklb)
}

#[test]
#[ignore = "slow, so only `cargo xtask test --full` runs it"]
fn kube_proxy_resets_the_connections_that_moved_and_keeps_the_others() -> Result<()> {
    fails_over(Proxy::Kube(newest_kube_proxy_mode()))
}
