use std::{
    iter,
    net::{IpAddr, SocketAddr},
    sync::mpsc,
    thread,
    time::{Duration, Instant, SystemTime},
};

use anyhow::Result;
use clap::{Args, value_parser};
use proxy_common::{Address, Caller, Counter, Decision, Outcome, Set, TraceSubject};
use serde::Serialize;
use serde_json::json;

use super::{
    flags::{FILTER, Pins},
    output::{Format, Page, ProcessName, named, remark},
};
use crate::{
    datapath::{Inspection, TraceFilter, Traced, Tracing},
    host::processes,
    survey::{
        names::Names,
        reachability::interface_name,
        selection::{Filter, Selection},
    },
};

const TICK: Duration = Duration::from_millis(100);
/// In seconds of `--rate`, how much may wait for a slow terminal.
const BACKLOG: usize = 4;
/// No packet has this one.
const NO_ADDRESS: Address = Address { octets: [0xff; 16] };

/// Show each new connection's fate and each failure as it happens, on both paths
#[derive(Args)]
#[command(after_help = "\
Examples:
  socklb trace kube-system/kube-dns
  socklb trace :443 --count 20

Exit codes: 0 the count or duration was reached, 1 cannot read the kernel or another trace runs, 2 usage,
5 no Service or pod has that name")]
pub struct Trace {
    /// Only this Service or pod, or where the frontend, backend or client has this address or port
    #[arg(value_name = FILTER)]
    filter: Option<Filter>,

    /// The most lines to show in a second. The rest are counted
    #[arg(long, value_name = "COUNT", default_value_t = 100, value_parser = value_parser!(u32).range(10..=5000))]
    rate: u32,

    /// Stop after this many
    #[arg(long, value_name = "COUNT", value_parser = value_parser!(u64).range(1..))]
    count: Option<u64>,

    /// Stop after this long
    #[arg(long, value_name = "DURATION", value_parser = humantime::parse_duration)]
    duration: Option<Duration>,

    #[command(flatten)]
    pins: Pins,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    time: String,
    path: &'static str,
    client: String,
    /// On the socket path, the pod's.
    client_address: Option<IpAddr>,
    client_pod: Option<String>,
    process: Option<ProcessName>,
    frontend: String,
    service: Option<String>,
    outcome: &'static str,
    backend: Option<SocketAddr>,
    backend_pod: Option<String>,
    /// The client, with its names.
    #[serde(skip)]
    shown_client: String,
}

impl Trace {
    pub fn execute(mut self) -> Result<()> {
        let datapath = Inspection::require(&self.pins.pin_dir)?;
        let mut names = Names::load(&datapath);
        let selection = Selection::new(self.filter.take(), &datapath, &mut names)?;
        let mut tracing =
            Tracing::start(&datapath, kernel_filter(&selection, &datapath)?, self.rate)?;
        remark("Tracing new connections. Press Ctrl-C to stop.");
        if selection.callers.is_some_and(|it| it.netns_cookie.or(it.cgroup).is_none()) {
            remark(
                "WARN: its sockets cannot be told from others', so only its packets and failures are shown",
            );
        }
        let is_local = |address: &IpAddr| names.local().workloads.at(*address).is_some();
        if selection.port.is_some() && selection.addresses.iter().any(is_local) {
            remark(
                "A translated socket has no port yet. To see what that address dials, leave the port out.",
            );
        }
        names.lack().inspect(|cause| remark(format!("WARN: names are unknown: {cause}")));
        let (sender, arrivals) = mpsc::sync_channel(BACKLOG * self.rate as usize);
        let (running, stopped) = mpsc::channel::<()>();
        let (began, duration) = (Instant::now(), self.duration);
        // Looking up a name or writing a line can take longer than the ring buffer lasts.
        let read = move || {
            let mut missed = 0;
            while stopped.try_recv() == Err(mpsc::TryRecvError::Empty)
                && duration.is_none_or(|duration| began.elapsed() < duration)
            {
                let owed = (missed != 0).then(|| Traced::Missed(std::mem::take(&mut missed)));
                for traced in tracing.read()?.into_iter().chain(owed) {
                    let count = if let Traced::Missed(count) = traced { count } else { 1 };
                    missed +=
                        count * u64::from(sender.try_send((SystemTime::now(), traced)).is_err());
                }
            }
            anyhow::Ok(())
        };
        thread::scope(|scope| {
            let reader = thread::Builder::new().spawn_scoped(scope, read)?;
            let shown = self.show(&arrivals, &selection, &datapath, &mut names);
            drop(running);
            shown.and(reader.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }

    fn show(
        &self,
        arrivals: &mpsc::Receiver<(SystemTime, Traced)>,
        selection: &Selection,
        datapath: &Inspection,
        names: &mut Names<'_>,
    ) -> Result<()> {
        let mut shortages =
            [Counter::FlowsFull, Counter::PortsExhausted].map(|it| (it, datapath.counter(it)));
        let (mut left, mut widths) = (self.count.unwrap_or(u64::MAX), [0, 0, 30, 24, 24, 0]);
        while left > 0 {
            let first = match arrivals.recv_timeout(TICK) {
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
                first => first.ok(),
            };
            let mut page = Page::default();
            let batch = first.into_iter().chain(arrivals.try_iter().take(self.rate as usize));
            for (time, traced) in batch {
                match traced {
                    _ if left == 0 => break,
                    Traced::Missed(missed) if self.format.json => {
                        page.json(&json!({"missed": missed}))?
                    }
                    Traced::Missed(missed) => page.line(format!("{missed} more were over --rate")),
                    Traced::Decision(decision, caller) => {
                        let line = Line::new(time, &decision, caller.as_ref(), names);
                        if selection.may_share_addresses() && !line.is_of(selection, &decision) {
                            continue;
                        }
                        match self.format.json {
                            true => page.json(&line)?,
                            false => page.widening_table(0, &mut widths, [line.cells()]),
                        }
                        left -= 1;
                    }
                }
            }
            for (counter, seen) in &mut shortages {
                let (before, cause) =
                    (std::mem::replace(seen, datapath.counter(*counter)), counter.as_str());
                match seen.saturating_sub(before) {
                    0 => {}
                    count if self.format.json => {
                        page.json(&json!({"dropped": count, "cause": cause}))?
                    }
                    count => {
                        page.line(format!("{count} new flows on this node were dropped: {cause}"))
                    }
                }
            }
            page.flush()?;
        }
        Ok(())
    }
}

fn kernel_filter(selection: &Selection, datapath: &Inspection) -> Result<TraceFilter> {
    let service = selection.service.as_ref().map_or(0, |(_, key)| *key);
    let mut addresses = selection.addresses.clone();
    if service != 0 {
        // A client that dials a port which the Service lacks is known only by the ClusterIP.
        let frontends = datapath.service_ports()?.into_iter();
        let own = frontends.filter(|(_, port)| Set::service(*port) == service);
        addresses.extend(own.map(|(frontend, _)| frontend.address.ip()));
        addresses.retain(|&address| datapath.is_in_service_range(address));
    }
    // The programs take two. One of each family comes first.
    let of_family = |is_v4| addresses.iter().copied().find(|it| it.is_ipv4() == is_v4);
    let mut chosen = [true, false].into_iter().filter_map(of_family).map(Address::from);
    let is_narrowed = service != 0 || selection.pod.is_some();
    let callers = selection.callers.unwrap_or_default();
    Ok(TraceFilter {
        address: chosen.next().unwrap_or(if is_narrowed { NO_ADDRESS } else { Address::ANY_V6 }),
        port: selection.port.unwrap_or(0),
        service,
        subject: TraceSubject {
            other_address: chosen.next().unwrap_or(Address::ANY_V6),
            netns_cookie: callers.netns_cookie.unwrap_or(0),
            cgroup: callers.cgroup.unwrap_or(0),
        },
    })
}

fn words(outcome: Outcome) -> &'static str {
    match outcome {
        Outcome::Translated => "translated",
        Outcome::Refused => "refused: no backend",
        Outcome::NoBackend => "not translated: no backend for this client",
        Outcome::OutsideSourceRanges => "denied: outside the source ranges",
        Outcome::Answered => "answered",
        Outcome::Deferred => "left to the packet path",
        Outcome::BackendRefused => "failed: the backend refused",
        Outcome::Unreachable => "failed: the backend is unreachable",
        Outcome::TimedOut => "failed: no answer, so the SYN was sent again",
        Outcome::Abandoned => "failed: no answer before the client gave up",
        Outcome::FlowsFull => "dropped: the flow table is full",
        Outcome::PortsExhausted => "dropped: no source port is free",
        Outcome::RewriteFailed => "dropped: the kernel could not rewrite it",
        Outcome::Contended => "dropped: another CPU held its flow",
        Outcome::Reordered => "dropped: its fragments came out of order",
        Outcome::Bypassed => "not translated: no hook saw its socket or its interface",
        Outcome::NotOpen => "refused: this node has no such connection",
        Outcome::UnknownPort => "refused: the Service has no such port",
        Outcome::UnknownAddress => "dropped: no Service has this address",
        Outcome::Direct => "forwarded past the node's stack",
        Outcome::Wrapped => "wrapped for the backend's node",
        Outcome::Unwrapped => "unwrapped, and answered from this node",
        Outcome::Retried => "no answer when wrapped, so the SYN was sent again unwrapped",
        Outcome::NotWrapped => {
            "dropped: it is too big for the route to its backend's node, or has none"
        }
        Outcome::Misdelivered => {
            "dropped: it came wrapped, and not whole or for no backend on this node"
        }
        Outcome::Forged => "dropped: it is wrapped, but not by a node of the cluster",
    }
}

impl Line {
    fn new(
        time: SystemTime,
        it: &Decision,
        caller: Option<&Caller>,
        names: &mut Names<'_>,
    ) -> Self {
        let (key, outcome) =
            (Set::service(it.service_port), Outcome::ALL.get(usize::from(it.outcome)));
        let backend = it.has_backend().then(|| it.backend.socket_addr());
        let process = caller.map(|caller| process_name(it.origin, caller));
        let (client, client_pod, client_address) = match caller {
            Some(caller) => {
                let name = names.caller(caller.netns_cookie, caller.cgroup);
                let is_of_family = |own: &&IpAddr| own.is_ipv4() == it.frontend.address.is_v4();
                let address = name.addresses.iter().find(is_of_family).copied();
                (format!("pid {}", it.origin), name.pod, address)
            }
            None => {
                let device = (it.origin != 0).then(|| format!(" on {}", interface_name(it.origin)));
                let end = SocketAddr::new(it.client.ip(), it.client_port);
                let client = format!("{end}{}", device.unwrap_or_default());
                (client, names.client(end.ip()), Some(end.ip()))
            }
        };
        let command = process.as_ref().map(ToString::to_string);
        let address = if caller.is_some() {
            client_address.map(|it| it.to_string())
        } else {
            Some(client.clone())
        };
        let known = [address.as_deref(), client_pod.as_deref(), command.as_deref()];
        let mut known = known.into_iter().flatten();
        Self {
            time: humantime::format_rfc3339_millis(time).to_string(),
            path: if caller.is_some() || it.origin == 0 { "socket" } else { "packet" },
            shown_client: named(known.next().unwrap_or_default(), &Vec::from_iter(known.map(Some))),
            client,
            client_address,
            client_pod,
            process,
            frontend: it.frontend.to_string(),
            service: names.service(key),
            outcome: outcome.copied().map_or("unknown", words),
            backend,
            backend_pod: backend.and_then(|backend| names.backend(key, backend.ip())),
        }
    }

    fn is_of(&self, pod: &Selection, decision: &Decision) -> bool {
        let service = Set::service(decision.service_port);
        self.backend.is_some_and(|backend| pod.has_backend(service, backend))
            || (self.process.is_some()
                && pod.pod.as_ref().map(ToString::to_string) == self.client_pod)
    }

    fn cells(self) -> [String; 6] {
        let backend =
            self.backend.map(|it| format!("-> {}", named(it, &[self.backend_pod.as_deref()])));
        let outcome = Some(self.outcome.to_owned()).filter(|it| it != words(Outcome::Translated));
        let fate = Vec::from_iter(iter::chain(backend, outcome)).join("  ");
        let service = self.service.unwrap_or("?".into());
        [
            self.time[11..23].into(),
            self.path.into(),
            self.shown_client,
            self.frontend,
            service,
            fate,
        ]
    }
}

/// The programs know only the thread's name, which serves once the process has ended.
fn process_name(pid: u32, caller: &Caller) -> ProcessName {
    let of_thread = caller.command.split(|&byte| byte == 0).next().unwrap_or_default();
    let of_process = processes::are_the_machines().then(|| processes::command(pid)).flatten();
    ProcessName {
        pid,
        command: of_process.unwrap_or_else(|| String::from_utf8_lossy(of_thread).into()),
    }
}
