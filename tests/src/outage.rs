//! A scene for the benchmark, the demo and the tests: node-b, which has one of three backends, is cut
//! off under steady traffic while its endpoints stay Ready.

use std::{thread, time::Duration};

use anyhow::Result;
use serde_json::json;

use crate::{
    Family::V4,
    Lab,
    Place::{self, A1, A2, B1, NodeA, NodeB, Outside},
    Process, dns,
    objects::Service,
    patiently,
    pod::Pod,
    steady::{Attempts, steadily},
    traffic::{self, PATIENCE},
};

const BACKENDS: [Place; 3] = [A1, A2, B1];
/// Between one kind of client's attempts.
pub const INTERVAL: Duration = Duration::from_millis(20);
const WARM_UP: Duration = Duration::from_secs(1);

pub struct Outage<'a> {
    lab: &'a Lab,
    client: Pod,
    /// Each kind of client has a Service and a port of its own, so that none learns from another's failures.
    services: [Service<'a>; 3],
    _servers: Vec<Process>,
}

impl<'a> Outage<'a> {
    /// In the order of [`Self::suffer`]'s results.
    pub const CLIENTS: [&'static str; 3] =
        ["TCP from a pod", "TCP from outside", "DNS lookups from a pod"];

    /// It needs a proxy on node-a, and returns once that serves.
    pub fn stage(lab: &'a Lab) -> Result<Self> {
        let client = lab.pod("client", 50, json!({}))?;
        let exposed = lab.api.service("exposed", json!({"type": "NodePort"}), &[] as &[Place])?;
        exposed.set_slices("main", crate::objects::tcp_and_udp(traffic::OTHER_PORT), &BACKENDS)?;
        let services =
            [lab.api.service("inner", json!({}), &BACKENDS)?, exposed, lab.dns_service(&BACKENDS)?];
        let _servers =
            BACKENDS.map(|pod| lab.start_coredns(pod)).into_iter().collect::<Result<_>>()?;
        patiently("the Services", || {
            traffic::expect_backends(&client, services[0].frontend(V4), &BACKENDS)?;
            traffic::expect_backends(&lab[Outside], services[1].node_port(NodeA, V4), &BACKENDS)?;
            anyhow::Ok(dns::look_up(&client, services[2].port(V4, dns::PORT))?)
        })?;
        Ok(Self { lab, client, services, _servers })
    }

    /// Keeps node-b cut off while `meanwhile` runs. A connection fails after three seconds.
    pub fn suffer(&self, meanwhile: impl FnOnce() -> Result<()>) -> Result<[Attempts; 3]> {
        let (client, outside, [inner, exposed, names]) =
            (&*self.client, &self.lab[Outside], &self.services);
        let (inner, exposed, names) =
            (inner.frontend(V4), exposed.node_port(NodeA, V4), names.port(V4, dns::PORT));
        let cut = |_: &Attempts| {
            thread::sleep(WARM_UP);
            self.lab.set_connected(NodeB, false)?;
            meanwhile()
        };
        let suffered = steadily(
            INTERVAL,
            || traffic::ask_tcp(client, inner, PATIENCE),
            |_| {
                steadily(
                    INTERVAL,
                    || traffic::ask_tcp(outside, exposed, PATIENCE),
                    |_| steadily(INTERVAL, || dns::look_up(client, names), cut),
                )
            },
        );
        self.lab.set_connected(NodeB, true)?;
        let ((((), lookups), from_outside), from_pod) = suffered?;
        Ok([from_pod, from_outside, lookups])
    }
}
