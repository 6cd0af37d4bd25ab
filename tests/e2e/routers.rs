//! Real routing daemons in the lab.

use std::{collections::BTreeMap, fs, net::IpAddr};

use anyhow::{Context as _, Result, ensure};
use lab::{
    Family, Lab,
    Place::{self, Outside},
    Process, patiently,
};
use nix::sys::signal::Signal;

/// Runs `program` with `configuration`. `@` in an argument stands for that file's path.
pub fn start_daemon(
    lab: &Lab,
    place: Place,
    program: &str,
    arguments: &str,
    configuration: &str,
) -> Result<Process> {
    let file = lab.sandbox.directory.join(format!("{program}-{place}"));
    fs::write(&file, configuration)?;
    let mut command = lab[place].command(program);
    command.args(arguments.split(' ').map(|it| it.replace('@', &file.to_string_lossy())));
    Process::spawn(command, lab.sandbox.log(&format!("{program}-on-{place}")))
}

/// Nodes announce an address of each family by BGP, and the outside client spreads its flows over them.
pub struct Ecmp<'a> {
    lab: &'a Lab,
    addresses: [IpAddr; 2],
    speakers: BTreeMap<Place, Process>,
    _router: Process,
}

impl<'a> Ecmp<'a> {
    pub fn start(lab: &'a Lab, nodes: &[Place], addresses: [IpAddr; 2]) -> Result<Self> {
        lab[Outside].sysctl(&[
            ("ipv4/fib_multipath_hash_policy", "1"),
            ("ipv6/fib_multipath_hash_policy", "1"),
        ])?;
        let speaker = |&node: &Place| Ok((node, start_bird(lab, node, &[Outside], addresses)?));
        let speakers = nodes.iter().map(speaker).collect::<Result<_>>()?;
        let _router = start_bird(lab, Outside, nodes, addresses)?;
        let ecmp = Self { lab, addresses, speakers, _router };
        ecmp.await_routes().map(|()| ecmp)
    }

    pub fn withdraw(&mut self, node: Place) -> Result<()> {
        let speaker = self.speakers.remove(&node).context("it announces nothing")?;
        speaker.signal(Signal::SIGTERM)?;
        self.await_routes()
    }

    fn await_routes(&self) -> Result<()> {
        patiently("the routes", || {
            Family::BOTH.into_iter().zip(self.addresses).try_for_each(|(family, address)| {
                let show = format!("ip {} route show {address}", family.pick("-4", "-6"));
                let route = self.lab[Outside].sh(&show)?;
                let is_used =
                    |node: &Place| route.contains(&format!("via {} ", node.address(family)));
                ensure!(
                    route.matches("via ").count() == self.speakers.len()
                        && self.speakers.keys().all(is_used),
                    "the route is {route}"
                );
                Ok(())
            })
        })
    }
}

fn start_bird(lab: &Lab, place: Place, peers: &[Place], addresses: [IpAddr; 2]) -> Result<Process> {
    let mut configuration = format!(
        "log stderr all;\nrouter id {};\nprotocol device {{}}\n",
        place.address(Family::V4)
    );
    for (family, address) in Family::BOTH.into_iter().zip(addresses) {
        let (channel, [own, theirs]) =
            (family.pick("ipv4", "ipv6"), if place == Outside { [1, 2] } else { [2, 1] });
        configuration += &match place {
            Outside => {
                format!("protocol kernel {{ merge paths on; {channel} {{ export all; }}; }}\n")
            }
            _ => format!(
                "protocol static {{ {channel}; route {address}/{} blackhole; }}\n",
                family.pick(32, 128)
            ),
        };
        for peer in peers.iter().map(|it| it.address(family)) {
            configuration += &format!(
                "protocol bgp {{ local as 6500{own}; neighbor {peer} as 6500{theirs}; connect delay time 1; {channel} {{ import all; export where source = RTS_STATIC; }}; }}\n"
            );
        }
    }
    start_daemon(lab, place, "bird", "-f -c @ -s @.socket", &configuration)
}
