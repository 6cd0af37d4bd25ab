//! One open connection, on either path.

use std::{
    collections::HashMap,
    net::{IpAddr, SocketAddr},
};

use proxy_common::{Flow, Forwarding, Frontend, Path, Phase, Protocol, Set};
use serde::Serialize;

use crate::{
    cli::output::{ProcessName, named},
    survey::{names::Names, sockets::OpenSocket},
};

/// Each frontend's [`Set::service_port`].
pub struct Services(pub HashMap<Frontend, u64>);

impl Services {
    /// 0 if the frontend has gone.
    pub fn key(&self, dialled: &Frontend) -> u64 {
        let port = self.0.get(dialled).or_else(|| self.0.get(&dialled.as_node_port()));
        port.map_or(0, |port| Set::service(*port))
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Row {
    path: &'static str,
    pub client: SocketAddr,
    pub client_pod: Option<String>,
    process: Option<ProcessName>,
    pub service: Option<String>,
    pub frontend: String,
    pub backend: SocketAddr,
    pub backend_pod: Option<String>,
    state: &'static str,
    masquerade: Option<SocketAddr>,
    expires_seconds: Option<u32>,
    /// Only for a flow that is not forwarded by the stack alone.
    #[serde(skip_serializing_if = "Option::is_none")]
    forwarding: Option<&'static str>,
    /// The backend's node.
    #[serde(skip_serializing_if = "Option::is_none")]
    wrapped_for: Option<IpAddr>,
}

/// Its client, frontend and backend. `None` for a flow that was for no Service.
pub fn ends(flow: &Flow) -> Option<[SocketAddr; 3]> {
    let ends = [
        (flow.client, flow.client_port),
        (flow.frontend, flow.frontend_port),
        (flow.backend, flow.backend_port),
    ];
    (flow.service_port != 0 || ends[1] != ends[2])
        .then(|| ends.map(|(address, port)| SocketAddr::new(address.ip(), port)))
}

/// In conntrack's words.
fn state(flow: &Flow) -> &'static str {
    match flow.state.phase {
        _ if flow.protocol == Protocol::Udp as u8 && flow.forwarding == Flow::WRAPPED => "one_way",
        _ if flow.protocol == Protocol::Udp as u8 => {
            match (flow.state.is_assured, flow.state.backend.has_sent) {
                (0, 0) => "unreplied",
                (0, _) => "replied",
                _ => "assured",
            }
        }
        Phase::SYN_SENT => "syn_sent",
        Phase::SYN_RECEIVED => "syn_recv",
        Phase::ESTABLISHED => "established",
        Phase::FIN_WAIT => "fin_wait",
        Phase::CLOSE_WAIT => "close_wait",
        Phase::LAST_ACK => "last_ack",
        Phase::TIME_WAIT => "time_wait",
        _ => "close",
    }
}

impl Row {
    pub const TITLES: [&str; 8] =
        ["PATH", "CLIENT", "SERVICE", "FRONTEND", "BACKEND", "STATE", "MASQUERADE", "EXPIRES"];

    pub fn of_socket(
        socket: &OpenSocket<'_>,
        client_pod: Option<String>,
        service: u64,
        names: &mut Names<'_>,
    ) -> Self {
        let (mut client, backend) = (socket.local, socket.peer.backend.socket_addr());
        let mut own =
            socket.namespace.addresses.iter().filter(|it| it.is_ipv4() == backend.is_ipv4());
        // An unconnected socket has no address, but most pods have only one.
        if let (true, Some(address), None) = (client.ip().is_unspecified(), own.next(), own.next())
        {
            client.set_ip(*address);
        }
        Self {
            path: Path::Socket.as_str(),
            client,
            client_pod,
            process: Some(ProcessName { pid: socket.process, command: socket.command.into() }),
            service: names.service(service),
            frontend: socket.peer.frontend.to_string(),
            backend,
            backend_pod: names.backend(service, backend.ip()),
            state: socket.state,
            masquerade: None,
            expires_seconds: None,
            forwarding: None,
            wrapped_for: None,
        }
    }

    /// `now` is in seconds of `CLOCK_MONOTONIC`.
    pub fn of_flow(
        flow: &Flow,
        [client, _, backend]: [SocketAddr; 3],
        service: u64,
        now: u32,
        names: &mut Names<'_>,
    ) -> Self {
        let masquerade = SocketAddr::new(flow.masquerade.ip(), flow.masquerade_port);
        Self {
            path: Path::Packet.as_str(),
            client,
            client_pod: names.client(client.ip()),
            process: None,
            service: names.service(service),
            frontend: flow.dialled().frontend().to_string(),
            backend,
            backend_pod: names.backend(service, backend.ip()),
            state: state(flow),
            masquerade: (flow.masqueraded != 0).then_some(masquerade),
            expires_seconds: Some(flow.state.expires.saturating_sub(now)),
            forwarding: match flow.forwarding {
                Flow::DIRECT => Some(Forwarding::Direct.as_str()),
                Flow::WRAPPED | Flow::DSR_END => Some(Forwarding::Dsr.as_str()),
                _ => None,
            },
            wrapped_for: (flow.forwarding == Flow::WRAPPED).then(|| flow.masquerade.ip()),
        }
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, "time_wait" | "close")
    }

    pub fn is_in_flow_table(&self) -> bool {
        self.expires_seconds.is_some()
    }

    pub fn cells(self) -> [String; 8] {
        let wrapped = self.wrapped_for.map(|node| format!("wrapped for {node}"));
        let process = self.process.map(|it| it.to_string());
        [
            self.forwarding.unwrap_or(self.path).into(),
            named(self.client, &[self.client_pod.as_deref(), process.as_deref()]),
            self.service.unwrap_or("?".into()),
            self.frontend,
            named(self.backend, &[self.backend_pod.as_deref()]),
            self.state.into(),
            self.masquerade.map(|it| it.to_string()).or(wrapped).unwrap_or("-".into()),
            self.expires_seconds.map_or("-".into(), |seconds| format!("{seconds}s")),
        ]
    }
}
