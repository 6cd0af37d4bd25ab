//! What `doctor` looks for in the node's network: forwarding, the firewall, conntrack and ports.

use std::{
    collections::BTreeSet,
    fs,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use proxy_common::{Backend, BackendKey, Family, Protocol};

use super::findings::{Findings, Level};
use crate::{
    cli::{flags::Places, output::some_of},
    host::{
        conntrack_limits::{self, Limits},
        forwarding::{self, Off},
        netfilter::{
            self, Chain, Ports,
            conflicts::{self, Served},
        },
        network::Network,
    },
    plan::endpoints::Located,
};

const USUAL_NODE_PORTS: Ports = 30_000..=32_767;

/// What is known of the cluster's Services, from the API or else from a datapath.
pub struct Services {
    pub served: Served,
    /// A [sample](crate::plan::endpoints::Scope::Sample).
    pub endpoints: Option<Vec<Located>>,
    /// One in this node's pod range.
    pub pod_address: Option<IpAddr>,
}

struct NodePorts(BTreeSet<u16>);

impl NodePorts {
    fn are_among(&self, ports: &Ports) -> bool {
        let is_usual =
            *ports.start() <= *USUAL_NODE_PORTS.end() && USUAL_NODE_PORTS.start() <= ports.end();
        is_usual || (!ports.is_empty() && self.0.range(ports.clone()).next().is_some())
    }
}

pub fn examine(found: &mut Findings, places: &Places, services: Option<Services>, limits: &Limits) {
    let frontends = services.iter().flat_map(|it| &it.served.frontends);
    let node_ports =
        NodePorts(frontends.filter(|it| it.node_port != 0).map(|it| it.port).collect());
    let Some(network) =
        found.require("interfaces", Network::read(), |_| "they can be listed".into())
    else {
        return;
    };
    let chains = netfilter::chains().inspect_err(|error| {
        let text = format!("cannot read it: {error}; run as root, with CAP_NET_ADMIN");
        found.note("firewall", Level::Warn, &text)
    });
    let chains = chains.as_deref().ok();
    kube_proxy(found, places, chains, &network);
    forwarding(found, chains, &network, services.as_ref().map(|it| &it.served));
    chains.inspect(|chains| firewall(found, chains, &network, services, &node_ports));
    conntrack(found, limits);
    ephemeral_ports(found, network.ephemeral_ports, &node_ports);
}

fn those(chains: Option<&[Chain]>, is_wanted: impl Fn(&Chain) -> bool) -> Option<String> {
    let names = Vec::from_iter(chains?.iter().filter(|it| is_wanted(it)).map(|it| &it.name));
    (!names.is_empty()).then(|| some_of(&names, 3))
}

fn kube_proxy(found: &mut Findings, places: &Places, chains: Option<&[Chain]>, network: &Network) {
    let device =
        network.links.values().find(|it| it.name == "kube-ipvs0").map(|it| it.name.clone());
    let leftovers = those(chains, Chain::is_kube_proxys).or(device).map(|it| format!("it does not run, but has left {it}; remove that with `kube-proxy --cleanup`, once socklb serves"));
    let running = places.addresses().kube_proxy_runs().then(|| {
        "it runs on this node; stop it just before socklb starts, and keep it from coming back"
            .into()
    });
    let fine =
        if chains.is_some() { "it does not run, and has left nothing" } else { "it does not run" };
    found.warn("kube-proxy", running.or(leftovers), fine);
}

fn forwarding(
    found: &mut Findings,
    chains: Option<&[Chain]>,
    network: &Network,
    served: Option<&Served>,
) {
    let is_used = |off: &Off| match served {
        Some(served) => off.concerns(served.frontends.iter()),
        None => network.assigned().any(|own| Family::of(own) == off.family),
    };
    let (off, unused): (Vec<_>, Vec<_>) = Off::find(network).into_iter().partition(is_used);
    for off in &off {
        let stops_clients = served.is_some_and(|served| off.stops_clients(served, network));
        found.note(
            "forwarding",
            if stops_clients { Level::Fail } else { Level::Warn },
            &off.to_string(),
        );
    }
    if let Some(chains) = those(chains, Chain::drops_forwarded) {
        found.note("forwarding", Level::Warn, &format!("the policy of {chains} is DROP, and kube-proxy's accept rules go with it; accept traffic to and from the pod range there, unless the CNI does"));
    } else if let Some(rule) = rule_that_stops_all(served) {
        found.note("forwarding", Level::Warn, &format!("{rule} stops outside clients on their way to backends; accept traffic to the pod range there"));
    } else if off.is_empty() {
        let families = if unused.is_empty() { "both families" } else { "each family in use" };
        let policies = chains.map_or("", |_| ", and no forward chain drops by default");
        found.ok("forwarding", format!("it is on for {families}{policies}"));
    }
}

/// A NetworkPolicy becomes such a rule too, but for some pods alone.
fn rule_that_stops_all(served: Option<&Served>) -> Option<String> {
    let key = |&(backend, protocol): &(SocketAddr, u16)| {
        Some(BackendKey::new(
            &Backend::new(backend.ip().into(), backend.port()),
            Protocol::from_code(protocol)?,
        ))
    };
    let of_family =
        |is_v4| served.iter().flat_map(|it| &it.exposed).filter(move |it| it.0.is_ipv4() == is_v4);
    [true, false].into_iter().find_map(|is_v4| {
        forwarding::rule_that_stops(&Vec::from_iter(of_family(is_v4).filter_map(key)))
    })
}

fn firewall(
    found: &mut Findings,
    chains: &[Chain],
    network: &Network,
    services: Option<Services>,
    node_ports: &NodePorts,
) {
    // A match with no port given spans them all.
    let guarding = those(Some(chains), |chain| {
        !chain.is_kube_proxys()
            && chain.ports().any(|ports| ports.len() < 60_000 && node_ports.are_among(&ports))
    });
    let guarding = guarding.map(|it| format!("rules in {it} match NodePorts, and netfilter will see backends' addresses and ports in their place; match those, or use a NetworkPolicy or loadBalancerSourceRanges"));
    let is_known = services.is_some();
    let (mut served, pod_address) =
        services.map(|it| (it.served, it.pod_address)).unwrap_or_default();
    // Where nothing is exposed yet, the firewall is judged by a backend that might be.
    if served.exposed.is_empty() {
        let address = pod_address.unwrap_or(Ipv4Addr::new(192, 0, 2, 1).into());
        served.exposed.push(((address, 8080).into(), Protocol::Tcp as u16));
    }
    let warnings =
        Vec::from_iter(conflicts::find(chains, network, || served).into_iter().chain(guarding));
    warnings.iter().for_each(|warning| found.note("firewall", Level::Warn, warning));
    match (warnings.is_empty(), is_known || chains.iter().all(|it| it.rules.is_empty())) {
        (false, _) => {}
        (true, true) => found
            .ok("firewall", "no rule matches a Service's address or NodePort, or needs its DNAT"),
        (true, false) => found.skip(
            "firewall",
            "the Services' addresses are unknown. No rule matches the usual NodePorts",
        ),
    }
}

fn conntrack(found: &mut Findings, limits: &Limits) {
    let (Some(limit), wanted) = (conntrack_limits::limit(), limits.entries()) else {
        return found.skip("conntrack", "its module is not loaded");
    };
    let low = (limit < wanted).then(|| format!("nf_conntrack_max is {limit}, and the CNI still uses conntrack; set net.netfilter.nf_conntrack_max to {wanted}, as kube-proxy and `socklb prepare` do"));
    found.warn("conntrack", low, "its limit is no lower than kube-proxy would set");
}

fn ephemeral_ports(found: &mut Findings, ephemeral_ports: Ports, node_ports: &NodePorts) {
    let reserved =
        fs::read_to_string("/proc/sys/net/ipv4/ip_local_reserved_ports").unwrap_or_default();
    let spans = reserved.trim().split(',').filter_map(|span| {
        let (first, last) = span.split_once('-').unwrap_or((span, span));
        Some(first.parse().ok()?..=last.parse().ok()?)
    });
    let reserved: Vec<Ports> = spans.collect();
    let clashes = ephemeral_ports.clone().any(|port| {
        node_ports.are_among(&(port..=port)) && !reserved.iter().any(|span| span.contains(&port))
    });
    let (first, last) = ephemeral_ports.into_inner();
    let clash = clashes.then(|| format!("the range {first}-{last} has NodePorts in it, so a socket may take a healthCheckNodePort; add the NodePort range to net.ipv4.ip_local_reserved_ports"));
    found.warn("ephemeral ports", clash, "they include no NodePort");
}
