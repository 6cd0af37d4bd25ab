//! A guest in node-a's place, and a pod in it.

use std::{
    fs,
    io::{Read as _, Write as _},
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use lab::{Family::V4, Lab, Place::*, Process, eventually, guest, traffic};
use serde_json::{Value, json};

/// For anything at all, under emulation.
pub const LONG: Duration = Duration::from_secs(240);
/// For an answer, while the guest's one CPU starts containers.
pub const ANSWER: Duration = Duration::from_secs(20);
pub const RELAY_PORT: u16 = 7000;
const PODS: &str = "/api/v1/namespaces/lab/pods";

pub struct Guest<'a> {
    lab: &'a Lab,
    qemu: Process,
}

impl<'a> Guest<'a> {
    /// `script` is the rest of its init, and `files` go into its root.
    pub fn boot(lab: &'a Lab, script: &str, files: &[(&str, &[u8])]) -> Result<Self> {
        let (made, here) = (lab::built(guest::NODE_VARIABLE)?, &lab.sandbox.directory);
        let control = &lab[Control];
        control.sh(&format!("cp -rT '{}/root' '{}/root'", made.display(), here.display()))?;
        let authority = lab.certificate.display().to_string();
        let kubeconfig =
            fs::read_to_string(lab.kubeconfig("admin"))?.replace(&authority, "/ca.crt");
        let ours = [
            ("node.sh", script.as_bytes()),
            ("kubeconfig", kubeconfig.as_bytes()),
            ("ca.crt", &fs::read(authority)?),
        ];
        ours.iter()
            .chain(files)
            .try_for_each(|(name, bytes)| fs::write(here.join("root").join(name), bytes))?;
        control.sh(&format!(
            "cd '{}'; mkfs.ext4 -q -O ^has_journal -d root disk 2G; rm -r root",
            here.display()
        ))?;

        for host in [Control, Outside] {
            lab[host].ip(&format!(
                "route add {} via {}",
                NodeA.pod_range(V4),
                NodeA.address(V4)
            ))?;
        }
        let mut qemu = guest::qemu(
            lab,
            std::env::consts::ARCH,
            &[NodeA],
            &made.join("kernel"),
            // The disk's driver reports its timeouts as warnings.
            "root=/dev/nvme0n1 rw rootwait init=/init loglevel=5",
        )?;
        qemu.args(["-device", "nvme,drive=root,serial=root", "-drive"])
            .arg(format!("id=root,if=none,format=raw,cache=unsafe,file={}/disk", here.display()));
        let mut guest = Self { lab, qemu: Process::spawn(qemu, lab.sandbox.log("console"))? };
        eventually("the guest", LONG, || match guest.qemu.ensure_running() {
            Ok(()) => guest.sh("true").map(|_| Ok(())),
            ended => Ok(ended),
        })??;
        Ok(guest)
    }

    /// Runs a script that must succeed, and returns its output.
    pub fn sh(&self, script: &str) -> Result<String> {
        let mut shell = traffic::connect_tcp(
            &self.lab[Control],
            (NodeA.address(V4), 23).into(),
            traffic::PATIENCE,
        )?;
        shell.set_read_timeout(Some(LONG))?;
        shell.write_all(
            format!("(set -e; {script}) 2>&1 </dev/null; printf '#%s' $?; exit\n").as_bytes(),
        )?;
        let mut output = String::new();
        shell.read_to_string(&mut output)?;
        let said =
            output.strip_suffix("#0").with_context(|| format!("`{script}` failed: {output}"))?;
        Ok(said.trim().to_owned())
    }

    /// What tells why a step failed.
    pub fn logs(&self) -> String {
        let logs = self.sh("tail -n 25 /var/log/kubelet /var/log/pods/*/*/*.log | cut -c -400");
        let cluster = self
            .lab
            .administer("kubectl get pods,nodes -A -o wide; kubectl get events -A | tail -n 25");
        [Ok(self.qemu.log()), logs, cluster]
            .map(|it| it.unwrap_or_else(|it| it.to_string()))
            .join("\n")
    }

    /// An ordinary pod, of an ordinary user.
    pub fn start_pod(&self) -> Result<Pod<'a>> {
        let command = ["/bin/lab-helper", "relay", &RELAY_PORT.to_string()];
        let container = json!({"name": "relay", "image": "localhost/pod:1", "command": command});
        let spec = json!({"containers": [container], "securityContext": {"runAsUser": 1000}, "dnsPolicy": "Default"});
        self.lab.api.create(PODS, &json!({"metadata": {"name": "client"}, "spec": spec}))?;
        eventually("the pod", LONG, || {
            let status = &self.lab.api.get(&format!("{PODS}/client"))?["status"];
            ensure!(status["phase"] == "Running", "{status}");
            let address = (
                status["podIP"].as_str().context("no address")?.parse::<std::net::IpAddr>()?,
                RELAY_PORT,
            )
                .into();
            traffic::connect_tcp(&self.lab[Outside], address, traffic::PATIENCE)?;
            Ok(Pod { lab: self.lab, address })
        })
    }

    /// The agent's pod, once there is just one and it is as `wanted`.
    pub fn await_agent(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Result<Value> {
        eventually(what, LONG, || {
            std::thread::sleep(Duration::from_millis(200));
            let mut list = self.lab.api.get(
                "/api/v1/namespaces/kube-system/pods?labelSelector=app.kubernetes.io/name=socklb",
            )?;
            ensure!(
                list["items"][1].is_null() && wanted(&list["items"][0]),
                "{}",
                list["items"][0]["status"]
            );
            Ok(list["items"][0].take())
        })
    }
}

pub struct Pod<'a> {
    pub lab: &'a Lab,
    pub address: SocketAddr,
}

impl Pod<'_> {
    /// A stream that leads through a socket of the pod's.
    pub fn dial(&self, protocol: &str, to: SocketAddr) -> Result<TcpStream> {
        self.dial_by(self.address, protocol, to)
    }

    /// The same, with the pod reached from outside at `front`.
    pub fn dial_by(&self, front: SocketAddr, protocol: &str, to: SocketAddr) -> Result<TcpStream> {
        let mut stream = traffic::connect_tcp(&self.lab[Outside], front, ANSWER)?;
        stream.write_all(format!("{protocol} {to}\n").as_bytes())?;
        Ok(stream)
    }
}
