//! One table of cases that socklb and real kube-proxy must both pass. Where they are meant to
//! differ, the case says so with [`scene::Scene::differs`].

mod clashes;
mod cluster_ip;
mod connecting;
mod external;
mod external_flows;
mod failover;
mod following;
mod lifetimes;
mod masquerade;
mod pods;
mod routing;
pub mod scene;
mod settings;
mod strays;
mod udp;

use anyhow::{Result, ensure};
use lab::{KubeProxyMode, Place, PodNetwork, network::POD_RANGES};

use self::scene::{Proxy, Scene, Skipped};
use crate::fixture::{await_pods, in_lab_on};

type Case = (&'static str, fn(&Scene) -> Result<()>);

macro_rules! cases {
    ($($case:ident),* $(,)?) => {
        pub const CASES: &[super::Case] = &[$((stringify!($case), $case)),*];
    };
}
use cases;

fn run_table(scene: &Scene) -> Result<()> {
    // SOCKLB_CASE narrows the table to the cases whose names hold it.
    let wanted = std::env::var("SOCKLB_CASE").unwrap_or_default();
    let table: Vec<_> = [
        cluster_ip::CASES,
        udp::CASES,
        external::CASES,
        external_flows::CASES,
        lifetimes::CASES,
        masquerade::CASES,
        clashes::CASES,
        strays::CASES,
        following::CASES,
        pods::CASES,
        routing::CASES,
        connecting::CASES,
    ]
    .concat()
    .into_iter()
    .filter(|(name, _)| name.contains(&wanted))
    .collect();
    ensure!(!table.is_empty(), "no case is called {wanted}");
    let (mut failed, mut skipped) = (Vec::new(), 0);
    for (name, case) in table {
        match case(scene) {
            Ok(()) => println!("  ok      {name}"),
            Err(error) if error.is::<Skipped>() => {
                println!("  SKIPPED {name}: {error}");
                skipped += 1;
            }
            Err(error) => {
                println!("  FAILED  {name}: {error:#}");
                failed.push(format!("{name}: {error:#}"));
            }
        }
        scene.clear()?;
    }
    println!("  {} cases failed, {skipped} skipped", failed.len());
    ensure!(failed.is_empty(), "{:?} fails {failed:#?}", scene.proxy);
    Ok(())
}

/// Runs `test` with `proxy` on both nodes. socklb takes kube-proxy's `flags` too.
fn with_proxy(
    pods: PodNetwork,
    proxy: Proxy,
    flags: &[&str],
    test: impl FnOnce(&Scene) -> Result<()>,
) -> Result<()> {
    let own: &[&str] = match proxy {
        // The default in iptables mode, and ours.
        Proxy::Kube(_) => &["--nodeport-addresses=0.0.0.0/0,::/0"],
        Proxy::Socklb => &["--cluster-cidr", POD_RANGES],
        Proxy::SocklbOnHost => &["--cluster-cidr", POD_RANGES, "--socket-lb=host"],
    };
    let flags = [own, &lifetimes::FLAGS, flags].concat();
    in_lab_on(pods, |lab| {
        let (mut kube_proxies, mut agents) = (Vec::new(), Vec::new());
        for node in Place::NODES {
            match proxy {
                Proxy::Kube(mode) => kube_proxies.push(lab.start_kube_proxy(node, mode, &flags)?),
                _ => agents.push(lab.start_agent(node, &flags)?),
            }
        }
        agents.iter().try_for_each(|agent| await_pods(agent, 2))?;
        test(&Scene::new(lab, proxy)?)
    })
}

/// The marks are those of socklb's run, of its runs in host mode and with direct forwarding, and of
/// kube-proxy's.
macro_rules! networks {
    ($($name:ident: $pods:ident beside $mode:ident, $($own:ident)?, $($host:ident)?, $($direct:ident)?, $($kube:ident)?;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            $(#[$own = "slow, so only `cargo xtask test --full` runs it"])?
            fn socklb_passes_the_table() -> Result<()> {
                with_proxy(PodNetwork::$pods, Proxy::Socklb, &[], run_table)
            }

            #[test]
            $(#[$host = "slow, so only `cargo xtask test --full` runs it"])?
            fn socklb_passes_it_in_host_mode() -> Result<()> {
                with_proxy(PodNetwork::$pods, Proxy::SocklbOnHost, &[], run_table)
            }

            #[test]
            $(#[$direct = "slow, so only `cargo xtask test --full` runs it"])?
            fn socklb_passes_it_with_direct_forwarding() -> Result<()> {
                with_proxy(PodNetwork::$pods, Proxy::Socklb, &["--forwarding=direct"], run_table)
            }

            #[test]
            $(#[$kube = "slow, so only `cargo xtask test --full` runs it"])?
            fn kube_proxy_passes_the_table() -> Result<()> {
                with_proxy(PodNetwork::$pods, Proxy::Kube(KubeProxyMode::$mode), &[], run_table)
            }
        }
    )*};
}

// The default run still has every pod network: the routed one in its guest, the bridge in host mode,
// and two uplinks with direct forwarding.
networks! {
    routed: Routed beside Nftables, ignore, ignore, ignore, ignore;
    bridge: Bridge beside Nftables, ignore, , ignore, ignore;
    overlay: Overlay beside Iptables, , ignore, ignore, ignore;
    two_uplinks: TwoUplinks beside Iptables, ignore, ignore, , ignore;
}
