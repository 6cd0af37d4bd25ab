//! What `doctor` tries and looks for in the cluster.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context as _, Result, anyhow, ensure};
use kube::{Client, api::PostParams, core::Request};
use proxy_common::Protocol;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{findings::Findings, network::Services};
use crate::{
    cli::{flags::Cluster, output::some_of},
    cluster::{
        facts::{Change, Decoded, Name, Service, Slice, Update},
        node::Node,
        watch::{FirstList, Watch, WatchEvent, Watched},
    },
    plan::{Plan, Size, endpoints::Scope, mesh::ControlPlane},
};

const DEADLINE: Duration = Duration::from_secs(30);

pub fn can_log_in(flags: &Cluster) -> bool {
    flags.api.is_given() || kube::Config::incluster().is_ok()
}

/// What the API server lists.
pub struct Listed {
    services: Vec<(Name, Service)>,
    slices: Vec<(Name, Slice)>,
    pod_address: Option<IpAddr>,
}

impl Listed {
    pub fn services(self) -> Services {
        fn all<T>(objects: Vec<(Name, T)>) -> Update<T> {
            Update::All(
                objects
                    .into_iter()
                    .map(|(name, it)| (name, Decoded::Usable(Arc::new(it))))
                    .collect(),
            )
        }
        let mut plan = Plan::new(Size::LIMIT);
        plan.apply(Change::Zone(None));
        plan.apply(Change::Services(all(self.services)));
        plan.apply(Change::Slices(all(self.slices)));
        plan.settle();
        let endpoints = Some(Scope::Sample.pick(&plan.slices_for(&Scope::Sample)));
        Services { served: plan.served(), endpoints, pod_address: self.pod_address }
    }
}

pub fn examine(found: &mut Findings, flags: &Cluster) -> Option<Listed> {
    let tried = flags.api.access().once(async |client| {
        timeout(DEADLINE, try_api(client, flags.node_name()?))
            .await
            .context("the API server does not answer; check its address")?
    });
    let (listed, denied) = found.require("API server", tried, |_| {
        "Services, EndpointSlices and this Node can be listed and watched".into()
    })?;
    let services = &listed.services;
    let denied = (!denied.is_empty()).then(|| {
        format!(
            "it may not {}, so a failure here would not show in the cluster; grant that",
            denied.join(", ")
        )
    });
    found.warn("API writes", denied, "it may patch its Node and post Events");

    let meshed = services.iter().find_map(|(name, _)| ControlPlane::of_service(name));
    let meshed = meshed.map(|it| format!("{it}, so its pods must take the packet path; leave --socket-lb at auto, or set it to host"));
    found.warn("mesh", meshed, "no known mesh has a control plane here");
    let sctp = Vec::from_iter(
        services
            .iter()
            .filter(|(_, it)| it.ports.iter().any(|port| port.protocol == Protocol::Sctp))
            .map(|(name, _)| name),
    );
    let sctp = (!sctp.is_empty()).then(|| {
        format!(
            "the SCTP ports of {} will not serve clients on the node's own network; keep kube-proxy on the nodes that have such clients",
            some_of(&sctp, 4)
        )
    });
    found.warn("SCTP", sctp, "no Service uses it");
    Some(listed)
}

/// The lists, and the writes that are not allowed.
async fn try_api(client: Client, node: String) -> Result<(Listed, Vec<String>)> {
    let (services, slices, nodes) = tokio::try_join!(
        list::<Service>(&client, &node),
        list::<Slice>(&client, &node),
        list::<Node>(&client, &node)
    )?;
    ensure!(!nodes.is_empty(), "the cluster has no Node called {node}; set --hostname-override");
    let mut denied = Vec::new();
    for (verb, resource, part) in
        [("patch", "nodes", ""), ("patch", "nodes", "status"), ("create", "events", "")]
    {
        let name = if resource == "nodes" { &node } else { "" };
        let review = json!({"spec": {"resourceAttributes": {"verb": verb, "resource": resource, "subresource": part, "name": name}}});
        let request = Request::new("/apis/authorization.k8s.io/v1/selfsubjectaccessreviews")
            .create(&PostParams::default(), review.to_string().into())?;
        if client.request::<Value>(request).await?["status"]["allowed"] != true {
            denied.push(format!("{verb} {resource}/{part}").trim_end_matches('/').to_owned());
        }
    }
    let pod_address =
        nodes.iter().flat_map(|(_, node)| &node.pod_cidrs).map(|it| it.broadcast()).next();
    Ok((Listed { services, slices, pod_address }, denied))
}

async fn list<T: Watched + Clone>(client: &Client, node: &str) -> Result<Vec<(Name, T)>> {
    let mut listed = Vec::new();
    let collect = |report| {
        if let WatchEvent::Update(Update::All(objects)) = report {
            listed.extend(objects.into_iter().filter_map(|(name, it)| {
                if let Decoded::Usable(it) = it { Some((name, T::clone(&it))) } else { None }
            }));
        }
    };
    let tried = Watch::new(client.clone(), node, FirstList::Current, collect).try_once().await;
    tried.map(|()| listed).map_err(|error| {
        anyhow!("{error}; check the server's address, the credentials and their RBAC role")
    })
}
