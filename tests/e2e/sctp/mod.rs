//! SCTP, beside kube-proxy.

mod raw;
mod sockets;

use anyhow::Result;
use lab::{Lab, Place, objects::Service};
use serde_json::{Value, json};

const TARGET_PORT: u16 = 3868;

fn target() -> Value {
    json!([{"name": "sctp", "protocol": "SCTP", "port": TARGET_PORT}])
}

fn service<'a>(lab: &'a Lab, host: u8, mut spec: Value, backends: &[Place]) -> Result<Service<'a>> {
    spec["ports"] = json!([{"name": "sctp", "protocol": "SCTP", "port": 80}]);
    let service = lab.api.balanced(&format!("sctp-{host}"), host, spec, &[] as &[Place])?;
    service.set_slices("main", target(), backends).map(|()| service)
}
