//! Clients that are no Linux process with sockets: gVisor, and the kernel's NFS client. Each needs
//! a guest.

use std::{io::Write as _, net::SocketAddr, thread};

use anyhow::{Result, ensure};
use lab::{
    Family::V4,
    Lab,
    Place::{self, *},
    Process, eventually,
    objects::{self, tcp_and_udp},
    traffic::{self, PATIENCE},
};
use serde_json::{Value, json};

use crate::fixture::*;

const RELAY_PORT: u16 = 7000;
const NFS_PORT: u16 = 2049;

#[test]
#[ignore = "gVisor runs on the guest's root file system, so only `cargo xtask vm` runs it"]
fn a_gvisor_pod_is_a_client_and_a_backend() -> Result<()> {
    in_lab(|lab| {
        let pod = lab.pod("sandboxed", 20, json!({}))?;
        let (web, relay) = (
            service(lab, "web", &[B1])?,
            lab.api.balanced("relay", 1, Value::Null, &[] as &[Place])?,
        );
        let endpoint = json!({"addresses": [pod.address], "nodeName": NodeA.name()});
        lab.api.put_slice(&objects::slice(
            "relay",
            "relay",
            V4,
            tcp_and_udp(RELAY_PORT),
            vec![endpoint],
        ))?;
        let agent = lab.start_agent(NodeA, &[])?;
        await_pods(&agent, 3)?;

        let bundle = &lab.sandbox.directory;
        let process = json!({"args": ["/bin/lab-helper", "relay", RELAY_PORT.to_string()], "cwd": "/", "env": ["LD_LIBRARY_PATH=/lib64"]});
        let network = json!({"type": "network", "path": format!("/proc/{}/ns/net", pod.pid())});
        let config = json!({"ociVersion": "1.0.0", "process": process, "root": {"path": "/", "readonly": true}, "linux": {"namespaces": [network]}});
        std::fs::write(bundle.join("config.json"), config.to_string())?;
        // This runsc takes a namespace that has `rmem_default` for the machine's, and on newer kernels all have it.
        let script = r#"mount -t tmpfs none /proc/sys/net/core; exec runsc "$@""#;
        let mut runsc = pod.command("unshare");
        runsc.args(["-m", "sh", "-ec", script, "sh"]);
        // The guest's root is an initramfs, from which nothing can pivot.
        runsc
            .args(["--ignore-cgroups", "--overlay2=none", "--TESTONLY-unsafe-nonroot", "--root"])
            .arg(bundle);
        runsc.args(["run", "sandboxed"]).current_dir(bundle);
        let mut runsc = Process::spawn(runsc, lab.sandbox.log("runsc"))?;

        let through = |client: Place, front: SocketAddr, protocol: &str| {
            let mut stream = traffic::connect_tcp(&lab[client], front, 3 * PATIENCE)?;
            let request = if protocol == "udp" { "?" } else { "" };
            stream.write_all(format!("{protocol} {}\n{request}", web.frontend(V4)).as_bytes())?;
            let answer = traffic::greeting(&stream)?;
            ensure!(answer.place == B1 && answer.client.ip() == pod.address, "{answer:?}");
            Ok(())
        };
        eventually("gVisor", seconds(240), || match runsc.ensure_running() {
            Ok(()) => through(A1, relay.frontend(V4), "tcp").map(Ok),
            ended => Ok(ended),
        })??;
        // Its own network stack has taken the address from the pod's.
        ensure!(!pod.sh("ip -4 addr show eth0")?.contains("inet"));
        let fronts = [
            (A1, relay.frontend(V4)),
            (NodeA, relay.frontend(V4)),
            (Outside, relay.node_port(NodeA, V4)),
        ];
        fronts.into_iter().try_for_each(|(client, front)| {
            ["tcp", "udp"].into_iter().try_for_each(|protocol| through(client, front, protocol))
        })
    })
}

/// The kernel's own server, in `pod`. It is told what mountd would tell it.
fn serve_nfs(lab: &Lab, pod: Place) -> Result<()> {
    let control = lab.sandbox.directory.join(pod.name());
    // fsid, no_subtree_check, async and insecure.
    const FLAGS: u32 = 0x2000 | 0x400 | 0x10 | 0x2;
    let script = format!(
        "mkdir {0}; mount -t nfsd nfsd {0}; cd /proc/net/rpc
         echo nfsd {1} 2147483647 all >auth.unix.ip/channel
         echo all /export 2147483647 {FLAGS} 0 0 0 >nfsd.export/channel
         printf '%s\\n' 'all 1 \\x00000000 2147483647 /export' >nfsd.fh/channel
         cd {0}; echo -2 -3 +4 >versions; echo 10 >nfsv4gracetime; echo tcp {NFS_PORT} >portlist; echo 1 >threads",
        control.display(),
        NodeA.address(V4)
    );
    lab[pod].sh(&script).map(drop)
}

fn stop_nfs(lab: &Lab, pod: Place) -> Result<()> {
    let control = lab.sandbox.directory.join(pod.name());
    lab[pod].sh(&format!("echo 0 >{0}/threads; umount {0}", control.display())).map(drop)
}

#[test]
#[ignore = "needs the kernel's NFS modules, so only `cargo xtask vm` runs it"]
fn a_kernel_nfs_mount_follows_its_server_to_another_pod() -> Result<()> {
    ensure!(lab::guest::certificate().is_some(), "this is not a guest");
    in_lab(|lab| {
        lab[Control]
            .sh("modprobe -a nfsd nfsv4; mkdir -p /export /mnt; mount -t tmpfs export /export")?;
        let storage = service(lab, "storage", &[] as &[Place])?;
        let serve_by = |pods: &[Place]| storage.set_slices("main", tcp_and_udp(NFS_PORT), pods);
        serve_nfs(lab, B1).and(serve_by(&[B1]))?;
        // The kernel's workers make its sockets, so the hooks must be on the guest's own root.
        let _agent = lab.start_agent(NodeA, &["--cgroup-root=/proc/1/root/sys/fs/cgroup"])?;
        let doctor = String::from_utf8(lab.socklb(NodeA)?.arg("doctor").output()?.stdout)?;
        has(&doctor, "lets a mount follow its server's pod")?;

        let server = storage.frontend(V4);
        let options = format!(
            "vers=4.1,addr={},port={},clientaddr={},noac,timeo=20",
            server.ip(),
            server.port(),
            NodeA.address(V4)
        );
        lab[NodeA].sh(&format!("mount -t nfs4 -o {options} {}:/ /mnt", server.ip()))?;
        // A hard mount would hang the reader, so `timeout` ends it.
        let sees = |name: &str| {
            std::fs::write(format!("/export/{name}"), "")?;
            has(&lab[NodeA].sh("timeout -s KILL 40 ls /mnt")?, name)
        };
        sees("first")?;
        stop_nfs(lab, B1).and(serve_by(&[]))?;
        // The client tries while there is no backend, and must not spin or give up.
        let waiting = thread::scope(|scope| {
            let node = &lab[NodeA];
            let waiting = scope.spawn(move || node.sh("timeout -s KILL 90 ls /mnt"));
            thread::sleep(seconds(3));
            serve_nfs(lab, B2).and(serve_by(&[B2])).and(waiting.join().unwrap())
        });
        has(&waiting?, "first")?;
        sees("second")?;
        lab[NodeA].sh("umount /mnt")?;
        stop_nfs(lab, B2)
    })
}
