//! Our hooks follow the node's interfaces, and keep their place among other programs.

use std::{
    fs::File,
    io::{Read as _, Write as _},
    net::SocketAddr,
    os::{fd::AsRawFd as _, unix::fs::OpenOptionsExt as _},
};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Agent,
    Family::{self, V4},
    Lab,
    Place::*,
    eventually,
    objects::Service,
    patiently,
    traffic::{self, PATIENCE},
};
use serde_json::Value;

use super::wire::{ETHERNET, Packet, Seen};
use crate::{faults::*, fixture::*, growth::await_metric, repairs::repairs};

fn await_uplinks(agent: &Agent, count: u8) -> Result<()> {
    await_metric(agent, "socklb_interfaces{role=\"uplink\",state=\"hooked\"}", |hooked| {
        hooked == f64::from(count)
    })
}

/// Joins the outside client to node-a by devices called `name`.
fn join(lab: &Lab, name: &str, subnet: u8) -> Result<()> {
    for (place, host) in [(NodeA, 1), (Outside, 2)] {
        let addresses = Family::BOTH.map(|family| {
            format!(
                "addr replace {}/{} dev {name}\n",
                family.external(subnet, host),
                family.subnet_bits()
            )
        });
        lab[place].ip(&format!("link set {name} up\n{}", addresses.concat()))?;
    }
    Ok(())
}

fn pair(lab: &Lab, name: &str) -> Result<()> {
    lab[NodeA]
        .ip(&format!("link add {name} type veth peer name {name} netns {}", lab[Outside].pid()))
}

/// Waits for the NodePort on that subnet, and sees each connection translated once.
fn await_served(lab: &Lab, agent: &Agent, web: &Service, subnet: u8) -> Result<()> {
    const TRANSLATED: &str = "socklb_datapath_decisions_total{outcome=\"translated\"}";
    let frontends =
        Family::BOTH.map(|it| SocketAddr::new(it.external(subnet, 1), web.node_port_number()));
    frontends.iter().try_for_each(|&to| {
        patiently("the NodePort", || traffic::expect_backends(&lab[Outside], to, &[A2, B1]))
    })?;
    patiently("an exact count", || {
        let before = agent.metric(TRANSLATED)?;
        frontends.iter().try_for_each(|&to| traffic::spread(&lab[Outside], to, 5).map(drop))?;
        eventually("the count", seconds(1), || {
            ensure!(agent.metric(TRANSLATED)? == before + 10.0);
            Ok(())
        })
    })
}

#[test]
fn interfaces_are_followed_as_they_come_flap_stack_and_go() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2, B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        for _ in 0..2 {
            pair(lab, "late")?;
            join(lab, "late", 5)?;
            await_served(lab, &agent, &web, 5)?;
            lab[NodeA].ip("link set late down")?;
            join(lab, "late", 5)?;
            await_served(lab, &agent, &web, 5)?;
            lab[NodeA].ip("link del late")?;
            await_uplinks(&agent, 1)?;
        }
        pair(lab, "lower")?;
        [NodeA, Outside]
            .into_iter()
            .try_for_each(|it| lab[it].ip("link add upper link lower type macvlan"))?;
        for (subnet, name) in (6..).zip(["lower", "upper"]) {
            join(lab, name, subnet)?;
            await_served(lab, &agent, &web, subnet)?;
        }
        lab[NodeA].ip("link del lower")?;
        await_uplinks(&agent, 1)?;
        agent.expect_health(GREEN)?;
        assert_eq!(repairs(&agent, "hooks")?, 0.0);
        if uses_tcx(lab) {
            patiently("the pins to go", || {
                has(&lab[NodeA].sh(&format!("ls {PIN_DIR}/interfaces | wc -l"))?, "6")
            })?;
        }
        Ok(())
    })
}

#[test]
fn an_uplink_may_be_a_bridges_port() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2, B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        let moves = Family::BOTH.map(|family| {
            let (address, next) = (format!("{}/{}", NodeA.address(family), family.subnet_bits()), NodeB.address(family));
            format!("addr del {address} dev eth0\naddr add {address} dev out\nroute replace default via {} dev out\nroute replace {} via {next} dev out\n", family.underlay(1), NodeB.pod_range(family))
        });
        lab[NodeA].ip(&format!(
            "link add out type bridge\nlink set out up\nlink set eth0 master out\n{}",
            moves.concat()
        ))?;
        patiently("the Service", || is_exposed(lab, &web, &[A2, B1]))?;
        agent.expect_health(GREEN)
    })
}

#[test]
#[ignore = "needs bonding, VLAN and IPIP modules, so only `cargo xtask vm` runs it"]
fn a_vlan_on_a_bond_and_an_ipip_tunnel_translate_once() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2, B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        pair(lab, "member")?;
        for (place, peer) in [(NodeA, Outside), (Outside, NodeA)] {
            lab[place].ip("link add team type bond\nlink set member master team\nlink set team up\nlink add tagged link team type vlan id 7")?;
            lab[place].ip(&format!(
                "link add tunnel type sit mode any local {} remote {}",
                place.address(V4),
                peer.address(V4)
            ))?;
        }
        for (subnet, name) in (5..).zip(["team", "tagged", "tunnel"]) {
            join(lab, name, subnet)?;
            await_served(lab, &agent, &web, subnet).context(name)?;
        }
        await_uplinks(&agent, 4)?;
        assert_eq!(lab[NodeA].sh("tc filter show dev member ingress")?, "");
        Ok(())
    })
}

#[test]
fn a_device_with_no_ethernet_header_is_served() -> Result<()> {
    in_lab(|lab| {
        let (web, empty) = (service(lab, "web", &[B1])?, service(lab, "empty", &[])?);
        let agent = lab.start_agent(NodeA, &[])?;
        let mut tun = {
            let _entered = lab[NodeA].enter()?;
            File::options()
                .read(true)
                .write(true)
                .custom_flags(libc::O_NONBLOCK)
                .open("/dev/net/tun")?
        };
        let mut request = [0_u8; 40];
        request[..3].copy_from_slice(b"vpn");
        request[16..18].copy_from_slice(&((libc::IFF_TUN | libc::IFF_NO_PI) as u16).to_ne_bytes());
        // SAFETY: the request has the size of an `ifreq`.
        let status = unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
        ensure!(status == 0);
        lab[NodeA]
            .ip("link set vpn up\nroute add 100.64.0.0/10 dev vpn\nroute add 3fff::/20 dev vpn")?;
        await_uplinks(&agent, 2)?;

        for family in Family::BOTH {
            for (to, protocol) in
                [(web.frontend(family), 17), (empty.frontend(family), family.pick(1, 58))]
            {
                let from = super::rig::client(family, 1);
                tun.write_all(&Packet::udp(from, to).frame()[ETHERNET..])?;
                patiently("an answer", || {
                    let mut frame = [family.pick(8, 0x86); 1500];
                    let length = ETHERNET + tun.read(&mut frame[ETHERNET..])?;
                    let seen = Seen::of(&frame[..length]).context("it is no packet")?;
                    ensure!((seen.from, seen.to, seen.protocol) == (to.ip(), from.ip(), protocol));
                    Ok(())
                })?;
            }
        }
        Ok(())
    })
}

#[test]
fn the_flag_overrides_the_choice_and_a_name_that_matches_nothing_is_no_green() -> Result<()> {
    in_lab(|lab| {
        // Its flows leave by eth0, chosen or not.
        let web = lab.api.balanced("web", 1, Value::Null, &[B1])?;
        pair(lab, "side0")?;
        join(lab, "side0", 5)?;
        let answers = |address| {
            traffic::ask_tcp(&lab[Outside], (address, web.node_port_number()).into(), PATIENCE / 3)
                .is_ok()
        };
        for (flags, expected) in [
            (&[][..], [true, true]),
            (&["--interfaces=side*"], [false, true]),
            (&["--interfaces=eth0"], [true, false]),
            (&["--interfaces=!side0"], [true, false]),
        ] {
            let _agent = lab.start_agent(NodeA, flags)?;
            assert_eq!([NodeA.address(V4), V4.external(5, 1)].map(answers), expected, "{flags:?}");
        }
        let agent = lab.spawn_agent(NodeA, &["--interfaces=eht0"])?;
        patiently("the reason", || {
            has(&agent.probe("/healthz")?.expect(503)?.body, "--interfaces names no interface")
        })
    })
}

/// As AWS's policy agent attaches its programs.
fn add_filter(lab: &Lab, name: &str, device: &str, direction: &str, verdict: i32) -> Result<()> {
    pin_foreign_program(lab, &format!("/sys/fs/bpf/{name}"), Purpose::FILTER, &returning(verdict))?;
    let filter = format!(
        "dev {device} {direction} prio 1 handle 1 bpf direct-action pinned /sys/fs/bpf/{name}"
    );
    lab[NodeA]
        .sh(&format!("tc qdisc replace dev {device} clsact; tc filter replace {filter}"))
        .map(drop)
}

#[test]
fn programs_that_end_the_chain_and_ours_all_run() -> Result<()> {
    in_lab(|lab| {
        const ACCEPT: i32 = 0;
        const DROP: i32 = 2;
        let web = lab.api.balanced("web", 1, Value::Null, &[A2])?;
        add_filter(lab, "earlier", "eth0", "ingress", ACCEPT)?;
        let mut agent = lab.start_agent(NodeA, &[])?;
        is_exposed(lab, &web, &[A2])?;
        add_filter(lab, "later", "eth0", "egress", ACCEPT)?;
        await_pods(&agent, 2)?;
        patiently("the Service", || is_exposed(lab, &web, &[A2]))?;

        for direction in ["ingress", "egress"] {
            add_filter(lab, &format!("deny-{direction}"), "a2", direction, DROP)?;
            lab::throughout("their verdict", seconds(2), || {
                ensure!(
                    traffic::ask_tcp(&lab[Outside], web.node_port(NodeA, V4), PATIENCE / 6)
                        .is_err()
                );
                Ok(())
            })?;
            add_filter(lab, &format!("allow-{direction}"), "a2", direction, ACCEPT)?;
            patiently("the Service", || is_exposed(lab, &web, &[A2]))?;
        }
        agent.expect_health(GREEN)?;
        agent.kill();
        assert!(lab.socklb(NodeA)?.arg("cleanup").output()?.status.success());
        let left =
            lab[NodeA].sh("tc filter show dev eth0 ingress; tc filter show dev eth0 egress")?;
        assert!(left.matches("handle 0x1 ").count() == 2 && !left.contains("socklb"), "{left}");
        assert!(traffic::ask_tcp(&lab[Outside], web.node_port(NodeA, V4), PATIENCE).is_err());
        Ok(())
    })
}

#[test]
fn removed_and_shadowed_interface_hooks_are_repaired_and_reported() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2, B1])?;
        let mut agent = lab.start_agent(NodeA, &[])?;
        let limit = seconds(if lab::guest::certificate().is_some() { 10 } else { 2 });
        for (fault, text) in [
            (&(|| unhook(lab, "eth0", "ingress")) as &dyn Fn() -> Result<()>, "ingress of eth0"),
            (&|| unhook(lab, "eth0", "egress"), "attached again: egress of eth0"),
            (&|| shadow(lab, "eth0"), "ingress of eth0 was shadowed"),
        ] {
            let before = repairs(&agent, "hooks")?;
            fault()?;
            eventually(text, limit, || {
                (repairs(&agent, "hooks")? > before).then_some(()).context("nothing was repaired")
            })?;
            is_exposed(lab, &web, &[A2, B1])?;
            await_event(lab, "DatapathRepaired", text)?;
        }
        agent.expect_health(GREEN)?;
        agent.kill();
        is_exposed(lab, &web, &[A2, B1])
    })
}

#[test]
#[ignore = "needs a kernel without tcx, so only `cargo xtask vm` runs it"]
fn without_tcx_what_is_in_the_way_fails_an_uplink_and_only_warns_for_a_pod() -> Result<()> {
    in_lab(|lab| {
        let web = lab.api.balanced("web", 1, Value::Null, &[A2])?;
        lab[NodeA].sh("tc qdisc add dev a1 ingress")?;
        let agent = lab.start_agent(NodeA, &[])?;
        patiently("a warning", || {
            has(&agent.probe("/healthz")?.expect(200)?.body, "of a1: it has an ingress qdisc")
        })?;

        pin_foreign_program(lab, "/sys/fs/bpf/theirs", Purpose::FILTER, &returning(0))?;
        agent.signal(nix::sys::signal::Signal::SIGSTOP)?;
        lab[NodeA].sh("tc filter del dev eth0 ingress; tc filter add dev eth0 ingress prio 1 protocol ip bpf direct-action pinned /sys/fs/bpf/theirs")?;
        agent.signal(nix::sys::signal::Signal::SIGCONT)?;
        patiently("a failure", || {
            has(&agent.probe("/healthz")?.expect(503)?.body, "ingress of eth0: it is shadowed")
        })?;
        lab[NodeA].sh("tc filter del dev eth0 ingress prio 1; tc qdisc del dev a1 ingress")?;
        await_metric(&agent, "socklb_warnings", |count| count == 0.0)?;
        patiently("green", || agent.expect_health(GREEN))?;
        is_exposed(lab, &web, &[A2])
    })
}

#[test]
fn a_program_that_keeps_going_first_on_a_pods_interface_costs_no_rebuild() -> Result<()> {
    in_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &[])?;
        ensure!(uses_tcx(lab), "this kernel has no tcx");
        let installs = || agent.metric("socklb_installs_total{result=\"ok\"}");
        let (before, began) = (installs()?, std::time::Instant::now());
        while began.elapsed() < seconds(8) {
            shadow(lab, "a2")?;
            std::thread::sleep(seconds(1) / 3);
            agent.expect_health(GREEN)?;
        }
        let mended = repairs(&agent, "hooks")?;
        ensure!((1.0..=5.0).contains(&mended), "it was mended {mended} times");
        assert_eq!(installs()?, before);
        has(&agent.log(), "mended less and less often")?;
        patiently("the last repair", || {
            ensure!(!agent.probe("/healthz")?.body.contains("less often"));
            Ok(())
        })?;
        reaches(lab, &web, &[B1])
    })
}

#[test]
fn changes_apply_while_hundreds_of_interfaces_are_deleted() -> Result<()> {
    in_own_lab(|lab| {
        let web = service(lab, "web", &[B1])?;
        let agent = lab.start_agent(NodeA, &["--health-timeout=2s"])?;
        let pods = Vec::from_iter((0..300).map(|n| {
            format!(
                "link add veth{n} group 7 up type veth peer name peer{n} netns {}",
                lab[A2].pid()
            )
        }));
        lab[NodeA].ip(&pods.join("\n"))?;
        await_pods(&agent, 302)?;
        std::thread::scope(|scope| {
            let deletion = scope.spawn(|| lab[NodeA].ip("link delete group 7"));
            let mut longest = seconds(0);
            for backend in [B2, B1].into_iter().cycle().take_while(|_| !deletion.is_finished()) {
                web.set_backends(&[backend])?;
                let began = std::time::Instant::now();
                await_backends(lab, &web, &[backend])?;
                longest = longest.max(began.elapsed());
                agent.expect_health(GREEN)?;
            }
            println!("  a change waited up to {longest:.2?}");
            deletion.join().unwrap()
        })?;
        await_pods(&agent, 2)?;
        ensure!(
            !agent.log().contains("health: tasks") && !agent.log().contains("health: generation")
        );
        Ok(())
    })
}
