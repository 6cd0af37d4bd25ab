//! How the commands ask the agent for what the kernel does not hold, such as names.
//!
//! The socket is abstract, so the pod and the host both reach it with no mount. Anyone in the
//! node's network namespace can connect to it, so each side checks that the other is root.

use std::{
    convert::Infallible,
    io::{self, Read as _, Write as _},
    net::Shutdown,
    os::{
        linux::net::SocketAddrExt as _,
        unix::net::{SocketAddr, UnixListener, UnixStream},
    },
    path::PathBuf,
    time::Duration,
};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::{AsyncReadExt as _, AsyncWriteExt as _},
    time::{sleep, timeout},
};

use crate::{
    outliers::OutlierReport,
    plan::{describe::Subject, endpoints::Scope},
    pod_paths::PodReport,
};

const NAME: &str = "socklb/control";
const PATIENCE: Duration = Duration::from_secs(3);
const MAX_QUERY_BYTES: u64 = 4096;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Query {
    /// Answered with a [`AgentReport`], even while the datapath thread is stuck.
    Report,
    Directory,
    Accounts(Subject),
    Endpoints(Scope),
    /// Answered with [`PodNames`](crate::pod_paths::PodNames).
    Pods,
    /// Has the agent ask the API server for this Service now. Answered with a [`Comparison`].
    Compare(String),
}

/// How what the agent has of a Service stands to what the API server has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Comparison {
    Same,
    Different,
    /// With why.
    Unanswered(String),
    /// The agent serves files.
    NoApi,
}

/// What the agent says of itself.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AgentReport {
    pub version: String,
    pub node: String,
    pub kubeconfig: Option<PathBuf>,
    pub servers: Vec<String>,
    pub serves_files: bool,
    pub health_address: std::net::SocketAddr,
    pub metrics_address: std::net::SocketAddr,
    pub cgroup_root: Option<PathBuf>,
    pub pin_dir: PathBuf,
    pub checks: Vec<CheckReport>,
    pub warnings: Vec<String>,
    pub modes: Value,
    /// Empty unless `--socket-lb` is `auto`.
    #[serde(default)]
    pub pods: Vec<PodReport>,
    #[serde(default)]
    pub outliers: Vec<OutlierReport>,
    /// `None` until the first lists, and under `--from-file`.
    #[serde(default)]
    pub cluster: Option<ClusterReport>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ClusterReport {
    pub digest: u64,
    pub heard_seconds_ago: f64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct CheckReport {
    pub name: String,
    pub ok: bool,
    /// It will fail if its cause lasts.
    pub doubtful: bool,
    /// It passes only because nothing was looked at.
    #[serde(default)]
    pub unchecked: bool,
    pub reason: String,
}

#[derive(Debug, thiserror::Error)]
pub enum Unanswered {
    #[error("no agent runs")]
    Absent,
    #[error("the agent is hung: it does not answer")]
    Hung,
    #[error("cannot ask the agent: {0}")]
    Failed(String),
}

fn is_root(peer: &impl std::os::fd::AsFd) -> bool {
    getsockopt(peer, PeerCredentials).is_ok_and(|peer| peer.uid() == 0)
}

pub fn ask<T: DeserializeOwned>(query: &Query) -> Result<T, Unanswered> {
    let exchange = || {
        let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.set_write_timeout(Some(PATIENCE))?;
        socket.connect(&SockAddr::unix(format!("\0{NAME}"))?)?;
        if !is_root(&socket) {
            return Err(io::Error::other("its socket is held by a process that is not root's"));
        }
        let (mut stream, mut answer) = (UnixStream::from(socket), Vec::new());
        stream.write_all(&serde_json::to_vec(query)?)?;
        stream.shutdown(Shutdown::Write)?;
        stream.read_to_end(&mut answer)?;
        serde_json::from_slice(&answer).map_err(|_| {
            io::Error::other(
                "it gave no usable answer; run as root, with the agent's release of socklb",
            )
        })
    };
    exchange().map_err(|error| match error.kind() {
        io::ErrorKind::ConnectionRefused => Unanswered::Absent,
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Unanswered::Hung,
        _ => Unanswered::Failed(error.to_string()),
    })
}

/// For a query that is answered from the plan. The error says why that cannot be had.
pub fn ask_plan<T: DeserializeOwned>(query: &Query) -> Result<T, String> {
    ask::<Option<T>>(query)
        .map_err(|cause| cause.to_string())?
        .ok_or_else(|| "the agent has not listed the Services yet".into())
}

/// Answers each of root's queries with the JSON that `answer` gives.
pub async fn serve<A: Future<Output = Vec<u8>> + Send + 'static>(
    answer: impl Fn(Query) -> A + Clone + Send + 'static,
) -> Infallible {
    let listener = listen().await;
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            sleep(Duration::from_millis(20)).await;
            continue;
        };
        if !is_root(&stream) {
            continue;
        }
        let answer = answer.clone();
        let exchange = async move {
            let mut query = Vec::new();
            (&mut stream).take(MAX_QUERY_BYTES).read_to_end(&mut query).await?;
            let answering = answer(serde_json::from_slice(&query)?);
            stream.write_all(&answering.await).await
        };
        tokio::spawn(timeout(2 * PATIENCE, exchange));
    }
}

/// Anyone may take the name, so that must not stop the agent.
async fn listen() -> tokio::net::UnixListener {
    let bind = || {
        let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(NAME)?)?;
        listener.set_nonblocking(true)?;
        tokio::net::UnixListener::from_std(listener)
    };
    let mut warned = false;
    loop {
        match bind() {
            Ok(listener) => return listener,
            Err(cause) if !std::mem::replace(&mut warned, true) => {
                tracing::warn!(
                    "cannot listen on @{NAME}, so `socklb status` cannot ask the agent: {cause}; `ss -xlp` shows who holds it"
                );
            }
            Err(_) => sleep(PATIENCE).await,
        }
    }
}
