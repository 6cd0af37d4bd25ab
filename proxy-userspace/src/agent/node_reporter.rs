//! Tells the cluster when this node cannot serve: a condition, Events and a taint.
//!
//! All state is on the Node itself, so it carries across restarts and crash loops.

use std::{
    cell::RefCell,
    convert::Infallible,
    time::{Duration, Instant, SystemTime},
};

use proxy_common::Forwarding;
use tokio::{
    task::spawn_blocking,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use super::settings::{Settings, TaintPolicy};
use crate::{
    cluster::{
        events::{Event, Recorder, Regarding, Severity},
        node::{CONDITION, Condition, Node, NodeApi, UNWRAPS},
    },
    datapath::canary,
    health::{status::Status, verdict::Standing},
    host::kube_proxy::ProxyPorts,
};

/// How long pods may still come while a datapath serves that nobody keeps up to date.
const TAINT_DELAY: Duration = Duration::from_secs(300);
/// A condition whose wording alone has changed is rewritten no more often than this.
const REWORD_INTERVAL: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_secs(2);

const DEADLINE: Duration = Duration::from_secs(10);

pub struct NodeReporter {
    api: NodeApi,
    events: Recorder,
    taint: TaintPolicy,
    proxy_ports: ProxyPorts,
    unwraps: bool,
    last_written: Option<Instant>,
}

impl NodeReporter {
    pub fn new(api: NodeApi, events: Recorder, settings: &Settings) -> Self {
        let (taint, proxy_ports) = (settings.taint.clone(), settings.proxy_ports());
        let unwraps = settings.network.modes.forwarding == Forwarding::Dsr;
        Self { api, events, taint, proxy_ports, unwraps, last_written: None }
    }

    /// Keeps the Node true to the verdict. `watched` is the Node as last seen.
    pub async fn run(mut self, status: &Status, watched: &RefCell<Option<Node>>) -> Infallible {
        let mut warned = false;
        loop {
            sleep(POLL).await;
            let Some(node) = watched.borrow().clone() else { continue };
            let standing = status.verdict().standing();
            if self.condition_for(&node, &standing).is_none()
                && self.taint_for(&node, &standing).await.is_none()
            {
                continue;
            }
            match timeout(DEADLINE, self.report(&standing)).await {
                // The watch may be behind, or down.
                Ok(Ok(node)) => *watched.borrow_mut() = Some(node),
                Ok(Err(kube::Error::Api(refused))) if refused.is_forbidden() => {
                    if !std::mem::replace(&mut warned, true) {
                        warn!(
                            cause = refused.message,
                            "cannot update the Node, so a failure here would not keep pods away; grant `patch` on nodes and nodes/status"
                        );
                    }
                    sleep(status.timeout * 2).await;
                }
                failed => {
                    let cause = failed.map_or_else(
                        |late| late.to_string(),
                        |it| it.err().map(|it| it.to_string()).unwrap_or_default(),
                    );
                    warn!(cause, "cannot update the Node; retrying");
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// Reads the Node and changes what differs from `standing`.
    pub async fn report(&mut self, standing: &Standing) -> kube::Result<Node> {
        let mut node = self.api.get().await?;
        // Permission for one of the two writes is worth using without the other.
        let mut outcome = Ok(());
        if let Some(condition) = self.condition_for(&node, standing) {
            match self.api.set_condition(&condition).await {
                Ok(patched) => {
                    self.announce(node.condition.as_ref(), &condition);
                    node = patched;
                }
                Err(error) => outcome = Err(error),
            }
        }
        let mut conflicts = 0;
        while let Some(tainted) = self.taint_for(&node, standing).await {
            match self.api.set_taint(&node, &self.taint.key, tainted).await {
                Ok(patched) => {
                    info!(
                        key = self.taint.key,
                        "{} the Node",
                        if tainted { "tainted" } else { "untainted" }
                    );
                    node = patched;
                    break;
                }
                Err(kube::Error::Api(refused)) if refused.code == 409 && conflicts < 5 => {
                    conflicts += 1;
                    node = self.api.get().await?;
                }
                Err(error) => return Err(error),
            }
        }
        outcome.map(|()| node)
    }

    fn announce(&mut self, old: Option<&Condition>, new: &Condition) {
        self.last_written = Some(Instant::now());
        info!(
            status = new.unavailable,
            reason = new.reason,
            "set the Node's {CONDITION} condition"
        );
        let event = |severity, reason| {
            Event::new(Regarding::ThisNode, severity, reason, new.message.clone())
        };
        if new.unavailable {
            self.events.record(event(Severity::Warning, CONDITION));
        } else if old.is_some_and(|old| old.unavailable) {
            self.events.record(event(Severity::Normal, "ServiceProxyRecovered"));
        }
    }

    /// The condition to write, if the Node's is not right.
    fn condition_for(&self, node: &Node, standing: &Standing) -> Option<Condition> {
        let (unavailable, reason, message) = match standing {
            Standing::Undecided => return None,
            Standing::Verified if self.unwraps => {
                (false, UNWRAPS, "socklb has verified its datapath, and takes wrapped packets")
            }
            Standing::Verified => (false, "Verified", "socklb has verified its datapath"),
            Standing::Failing { reason, message } | Standing::Unreached { reason, message } => {
                (true, *reason, message.as_str())
            }
        };
        let continued = node.condition.as_ref().filter(|old| old.unavailable == unavailable);
        let may_reword = self.last_written.is_none_or(|at| at.elapsed() > REWORD_INTERVAL);
        if continued
            .is_some_and(|old| old.reason == reason && (old.message == message || !may_reword))
        {
            return None;
        }
        let since = continued.map_or_else(SystemTime::now, |old| old.since);
        Some(Condition { unavailable, reason: reason.into(), message: message.into(), since })
    }

    /// Whether to add or remove the taint, if the Node's is not right.
    async fn taint_for(&self, node: &Node, standing: &Standing) -> Option<bool> {
        match (standing, node.has_taint(&self.taint.key)) {
            (Standing::Verified, true) => Some(false),
            // The operator has gone back to kube-proxy, or it was only restarting.
            (Standing::Failing { .. }, true) => {
                let proxy_ports = self.proxy_ports;
                spawn_blocking(move || proxy_ports.kube_proxy_runs())
                    .await
                    .unwrap_or(false)
                    .then_some(false)
            }
            (Standing::Failing { .. }, false) if self.taint.enabled => {
                let failing = node.condition.as_ref().filter(|condition| condition.unavailable);
                let overdue =
                    failing.is_some_and(|it| it.since.elapsed().is_ok_and(|age| age > TAINT_DELAY));
                let proxy_ports = self.proxy_ports;
                let due = move || {
                    (overdue || !canary::a_datapath_serves()) && !proxy_ports.kube_proxy_runs()
                };
                spawn_blocking(due).await.unwrap_or(false).then_some(true)
            }
            _ => None,
        }
    }
}
