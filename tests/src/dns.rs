//! Real CoreDNS in pods, and a client that asks as Go's resolver does.

use std::{
    fs, io,
    net::{SocketAddr, UdpSocket},
    time::Duration,
};

use anyhow::Result;
use serde_json::json;

use crate::{Family, Host, Lab, Place, Process, objects::Service, patiently, traffic};

pub const PORT: u16 = 53;
/// As in a cluster, other names go upstream. Nothing answers there.
const COREFILE: &str =
    ".:53 {\n hosts {\n 192.0.2.1 web.lab\n fallthrough\n }\n forward . 127.0.0.1:5353\n}\n";
const QUERY: &[u8] = b"id\x01\0\0\x01\0\0\0\0\0\0\x03web\x03lab\0\0\x01\0\x01";
const ANSWER: [u8; 4] = [192, 0, 2, 1];
/// How long a lookup waits. It is not tried again.
const PATIENCE: Duration = Duration::from_secs(1);

impl Lab {
    pub fn start_coredns(&self, pod: Place) -> Result<Process> {
        self[pod].nft("table inet upstream { chain in { type filter hook input priority 0; udp dport 5353 drop; }; }")?;
        let corefile = self.sandbox.directory.join(format!("Corefile-{pod}"));
        fs::write(&corefile, COREFILE)?;
        let mut command = self[pod].command("coredns");
        command.arg("-conf").arg(corefile);
        let server = Process::spawn(command, self.sandbox.log(&format!("coredns-in-{pod}")))?;
        patiently("CoreDNS", || look_up(&self[pod], (pod.address(Family::V4), PORT).into()))?;
        Ok(server)
    }

    /// A NodePort Service called `dns`, with UDP alone.
    pub fn dns_service(&self, backends: &[Place]) -> Result<Service<'_>> {
        let ports = json!([{"name": "dns", "protocol": "UDP", "port": PORT}]);
        let service = self.api.service(
            "dns",
            json!({"type": "NodePort", "ports": ports}),
            &[] as &[Place],
        )?;
        service.set_slices("main", ports, backends).map(|()| service)
    }
}

pub fn connect(from: &Host, to: SocketAddr) -> io::Result<UdpSocket> {
    traffic::connect_udp(from, to, PATIENCE)
}

/// With `send` and `recv`, which no socket hook sees.
pub fn ask(socket: &UdpSocket) -> io::Result<()> {
    let mut reply = [0; 512];
    socket.send(QUERY)?;
    let length = socket.recv(&mut reply)?;
    reply[..length]
        .ends_with(&ANSWER)
        .then_some(())
        .ok_or_else(|| io::Error::other("a wrong answer"))
}

/// From a new socket.
pub fn look_up(from: &Host, to: SocketAddr) -> io::Result<()> {
    ask(&connect(from, to)?)
}
