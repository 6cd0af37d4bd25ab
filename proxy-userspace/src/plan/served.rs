//! The plan, as the node's firewall is judged against it.

use super::{
    frontends::{FrontendKind, cluster_ports, frontends},
    planner::Plan,
};
use crate::host::netfilter::conflicts::Served;

impl Plan {
    pub fn served(&self) -> Served {
        let services = self.catalog.services().map(|(_, it)| it).filter(|it| it.exposure.is_some());
        let all = services.flat_map(|service| {
            cluster_ports(service)
                .flat_map(move |(address, port)| frontends(service, address, port))
        });
        let exposed =
            all.filter(|(kind, _)| *kind != FrontendKind::ClusterIp).filter_map(|(_, frontend)| {
                let backend = self.target(&frontend)?.outside.first()?;
                Some(((backend.address.ip(), backend.port).into(), frontend.protocol))
            });
        Served::new(self.targets().map(|(frontend, _)| *frontend), exposed)
    }
}
