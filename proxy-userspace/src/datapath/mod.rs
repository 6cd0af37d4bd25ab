//! The only code that loads, attaches and writes BPF objects. It also reads back what the kernel
//! really has.

mod attach;
mod bpf;
pub mod canary;
mod cleanup;
mod flows;
mod handle;
mod holding;
mod inspection;
mod install;
mod instance;
mod live;
mod pod_table;
mod socket_table;
mod stats_table;
mod succession;
mod tables;
mod tracer;
mod traffic_table;
pub mod trial;

pub use self::{
    attach::{
        cgroup::HookState,
        tc::{Position, SharedTcHooks, TcReport},
    },
    bpf::{
        batch::Batched,
        error::{errno, optional},
        pins::{Busy, Cleaning, PinDir},
    },
    cleanup::cleanup,
    flows::{
        chores::Census,
        keeper::{FlowKeeper, FlowReport},
        limit::FlowLimit,
    },
    handle::Datapath,
    inspection::{HookReading, Inspection},
    live::UdpMaps,
    pod_table::PodTable,
    socket_table::SocketTable,
    stats_table::StatsTable,
    tables::{backlog::Backlog, writer::WriteError},
    tracer::{TraceFilter, Traced, Tracing},
    traffic_table::{TrafficMeter, TrafficSample},
};
