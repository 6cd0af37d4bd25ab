//! Real etcd and kube-apiserver.

use std::{
    fs,
    path::PathBuf,
    sync::{Mutex, MutexGuard},
};

use anyhow::{Result, ensure};
use base64::{Engine as _, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use crate::{Family, Host, Place, Process, Sandbox, network::SERVICE_RANGES, patiently};

pub const PORT: u16 = 6443;
pub const USERS: [&str; 3] = ["admin", "socklb", "kube-proxy"];
const ETCD: &str = "http://127.0.0.1:2379";

pub struct ControlPlane {
    api_server: Mutex<Option<Process>>,
    etcd: Mutex<Option<Process>>,
}

impl ControlPlane {
    pub(crate) fn start(host: &Host, sandbox: &Sandbox) -> Result<Self> {
        let directory = &sandbox.directory;
        // A user's token is its name. Only the lab's own network reaches this server.
        let group = |user| if user == "admin" { "system:masters" } else { "proxies" };
        fs::write(
            directory.join("tokens.csv"),
            USERS.map(|user| format!("{user},{user},{user},{}\n", group(user))).concat(),
        )?;
        host.sh(&format!(
            "cd '{}'; openssl ecparam -name prime256v1 -genkey -noout -out accounts.key
             openssl req -x509 -key accounts.key -subj /CN=clients -out clients.crt",
            directory.display()
        ))?;

        let control_plane = Self {
            api_server: Mutex::new(None),
            etcd: Mutex::new(Some(Self::start_etcd(host, sandbox)?)),
        };
        control_plane.start_api_server(host, sandbox)?;
        Ok(control_plane)
    }

    fn start_etcd(host: &Host, sandbox: &Sandbox) -> Result<Process> {
        let mut etcd = host.command("etcd");
        etcd.args([
            "--unsafe-no-fsync",
            "--max-txn-ops=1000",
            "--listen-peer-urls=http://127.0.0.1:2380",
        ])
        .args(["--listen-client-urls", ETCD, "--advertise-client-urls", ETCD, "--data-dir"])
        .arg(sandbox.directory.join("etcd"));
        let etcd = Process::spawn(etcd, sandbox.log("etcd"))?;
        patiently("etcd", || {
            ureq::get(format!("{ETCD}/health")).config().proxy(None).build().call()
        })?;

        Ok(etcd)
    }

    /// Runs `script` in the control plane's folder, while etcd is stopped. Its data are in `etcd`.
    pub(crate) fn without_etcd(&self, host: &Host, sandbox: &Sandbox, script: &str) -> Result<()> {
        let mut etcd = self.etcd.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        *etcd = None;
        host.sh(&format!("cd '{}'; {script}", sandbox.directory.display()))?;
        Self::start_etcd(host, sandbox).map(|started| *etcd = Some(started))
    }

    /// Self-signed, so it is also the authority.
    pub(crate) fn certificate(sandbox: &Sandbox) -> PathBuf {
        sandbox.directory.join("apiserver.crt")
    }

    pub(crate) fn start_api_server(&self, host: &Host, sandbox: &Sandbox) -> Result<()> {
        let file =
            |flag: &str, name: &str| format!("--{flag}={}", sandbox.directory.join(name).display());
        let mut command = host.command("kube-apiserver");
        // Collecting garbage is much of its start-up.
        command.env("GOGC", "400");
        command.args([
            format!("--etcd-servers={ETCD}"),
            format!("--advertise-address={}", Place::Control.address(Family::V4)),
            format!("--secure-port={PORT}"),
            format!("--service-cluster-ip-range={SERVICE_RANGES}"),
            file("cert-dir", ""),
            file("client-ca-file", "clients.crt"),
            file("token-auth-file", "tokens.csv"),
            file("service-account-key-file", "accounts.key"),
            file("service-account-signing-key-file", "accounts.key"),
        ]);
        command.args([
            "--service-account-issuer=https://kubernetes.default.svc",
            "--authorization-mode=RBAC",
            "--enable-priority-and-fairness=false",
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
            // It waits for a controller that the lab does not run.
            "--disable-admission-plugins=TaintNodesByCondition",
        ]);
        let mut server = Process::spawn(command, sandbox.log("kube-apiserver"))?;
        let address = (Place::Control.address(Family::V4), PORT);
        patiently("kube-apiserver to listen", || {
            server.ensure_running().and_then(|()| Ok(std::net::TcpStream::connect(address)?))
        })?;
        *self.api_server() = Some(server);
        Ok(())
    }

    pub(crate) fn stop_api_server(&self) {
        *self.api_server() = None;
    }

    pub fn api_server(&self) -> MutexGuard<'_, Option<Process>> {
        self.api_server.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }

    /// Puts Services, slices and IPAddresses straight into etcd: far faster than the API, and past its validation.
    pub fn store(&self, objects: &[Value]) -> Result<()> {
        let put = |object: &Value| {
            let name = |field| object["metadata"][field].as_str().unwrap_or_default();
            let folder = match object["kind"].as_str() {
                Some("Service") => format!("services/specs/{}", name("namespace")),
                Some("IPAddress") => "ipaddresses".into(),
                _ => format!("endpointslices/{}", name("namespace")),
            };
            let key = format!("/registry/{folder}/{}", name("name"));
            json!({"requestPut": {"key": BASE64_STANDARD.encode(key), "value": BASE64_STANDARD.encode(object.to_string())}})
        };
        for batch in objects.chunks(100) {
            let body = json!({"success": batch.iter().map(put).collect::<Vec<_>>()}).to_string();
            let request = ureq::post(format!("{ETCD}/v3/kv/txn"))
                .config()
                .proxy(None)
                .http_status_as_error(false)
                .build();
            let mut response = request.send(body)?;
            ensure!(
                response.status().is_success(),
                "etcd refuses: {}",
                response.body_mut().read_to_string()?
            );
        }
        Ok(())
    }
}
