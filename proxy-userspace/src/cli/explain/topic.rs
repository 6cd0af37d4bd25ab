//! What `explain` is asked about.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use anyhow::{Result, ensure};
use proxy_common::{Balance, Forwarding, Frontend, Set};

use super::story::{Held, Setting};
use crate::{
    cli::services::service_name,
    cluster::facts::Name,
    plan::{
        Target,
        describe::{Describer, MOST_ACCOUNTED, Subject},
        service_key,
    },
    survey::selection::parse_address,
};

pub const TOO_MANY: &str =
    "that has too many backends to show; give one ADDRESS:PORT, or use `socklb services`";

#[derive(Clone)]
pub enum Topic {
    Service(Name),
    Address(IpAddr, Option<u16>),
    Port(u16),
}

impl FromStr for Topic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse_address(text) {
        Some((Some(address), port)) => Ok(Self::Address(address, port)),
        Some((None, Some(port))) => Ok(Self::Port(port)),
        _ if text.contains('/') => service_name(text).map(Self::Service),
        _ => Err("give a Service such as kube-system/kube-dns, an address such as 10.96.0.10 or [fd00::a]:53, or :PORT".into()),
    }
    }
}

impl Topic {
    pub fn subject(&self, has_node_ports: impl Fn(IpAddr) -> bool) -> Subject {
        // That is how a NodePort is printed.
        let is_node = |address: IpAddr| address.is_unspecified() || has_node_ports(address);
        match *self {
            Self::Service(ref name) => Subject::Service(name.to_string()),
            Self::Address(address, Some(port)) => {
                Subject::Address((address, port).into(), is_node(address))
            }
            Self::Address(address, None) => Subject::Host(address, is_node(address)),
            Self::Port(port) => Subject::Port(port),
        }
    }

    /// Those of `targets` that it is about, by their frontends in words.
    pub fn select<'a>(
        &self,
        subject: &Subject,
        targets: impl Iterator<Item = (&'a Frontend, &'a Target)>,
    ) -> Result<BTreeMap<String, Held>> {
        let key = if let Self::Service(name) = self { Some(service_key(name)) } else { None };
        let selected = Vec::from_iter(targets.filter(|(frontend, it)| {
            subject.is_dialled_at(frontend)
                && key.is_none_or(|key| key == Set::service(it.service_port))
        }));
        let size =
            |it: &Target| 10 + it.eligible.len().max(it.outside.len()) + it.sources.len() / 2;
        ensure!(selected.iter().map(|(_, it)| size(it)).sum::<usize>() <= MOST_ACCOUNTED, TOO_MANY);
        let mut describer = Describer::default();
        let held = |(&frontend, it): (&Frontend, &Target)| {
            let (service_port, leads) = (it.service_port, describer.leads(it));
            // The most that its policy allows, until the modes are applied.
            let forwarding = if it.policy.local == 0 { Forwarding::Dsr } else { Forwarding::Stack };
            let balance = Balance::default();
            (frontend.to_string(), Held { frontend, service_port, leads, balance, forwarding })
        };
        Ok(selected.into_iter().map(held).collect())
    }

    /// Why it has no frontend.
    pub fn absence(&self) -> String {
        let dialled = match self {
            Self::Service(name) => {
                return format!(
                    "{name} is not served: it does not exist, is headless or of type ExternalName, or is labelled for another proxy"
                );
            }
            Self::Address(address, Some(port)) => SocketAddr::new(*address, *port).to_string(),
            Self::Address(address, None) => address.to_string(),
            Self::Port(port) => format!("port {port}"),
        };
        format!(
            "{dialled} is no Service's frontend on this node; `socklb services` lists those that are"
        )
    }

    pub fn setting(&self, api_is_known: bool, pods_by_packets: bool) -> Setting {
        let is_loopback = matches!(self, Self::Address(address, _) if address.is_loopback());
        Setting { api_is_known, pods_by_packets, is_loopback }
    }
}
