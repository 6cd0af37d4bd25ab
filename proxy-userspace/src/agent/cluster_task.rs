//! The thread that talks to the API server.

use std::{
    cell::{Cell, RefCell},
    convert::Infallible,
    future::pending,
};

use futures_util::{FutureExt as _, StreamExt as _, stream::FuturesUnordered};
use kube::Client;
use proxy_common::Forwarding;
use tokio::sync::oneshot;
use tracing::warn;

use super::{
    messages::{Message, NodeAddresses, Recipients},
    node_reporter::NodeReporter,
    shared::Shared,
    socket_lb::SocketLb,
};
use crate::cluster::{
    events::{Outbox, Recorder},
    facts::{Change, Decoded, Update},
    node::{Node, NodeApi},
    peers,
    pods::Pod,
    service_cidr,
    watch::{FirstList, Watch, WatchEvent, Watched},
};
use crate::pod_paths::Input;

/// It lists while the datapath is being opened, and leaves the Node alone until that has `started`.
pub async fn run(
    shared: &Shared,
    client: Client,
    Recipients { datapath, pods }: Recipients,
    recorder: Recorder,
    outbox: Outbox,
    first_list: FirstList,
    started: oneshot::Receiver<()>,
) -> Infallible {
    let Shared { settings, status, .. } = shared;
    let send = |change| datapath.send(Message::Cluster(change));
    let node = RefCell::new(None);
    let ever_seen = Cell::new(false);

    let on_node = |update: Update<Node>| {
        let seen = match update {
            Update::One(_, node) => Some(node),
            Update::All(nodes) => nodes.into_iter().next().map(|(_, node)| node),
        };
        let seen = match seen {
            Some(Decoded::Usable(seen)) => Some(Node::clone(&seen)),
            // Its zone and drain stay as last seen.
            _ => {
                warn!(
                    node = settings.node_name,
                    "the cluster has no such Node; if it should, check --hostname-override"
                );
                None
            }
        };
        if let Some(seen) = &seen {
            status.post_draining(seen.is_draining());
            datapath.send(Message::NodeAddresses(NodeAddresses::of(seen)));
            send(Change::Zone(seen.zone.clone()));
            ever_seen.set(true);
        } else if !ever_seen.get() {
            send(Change::Zone(None));
        }
        node.replace(seen);
    };
    let events = async {
        outbox.deliver(client.clone(), &settings.node_name).await;
        pending().await
    };
    let api = NodeApi { client: client.clone(), name: settings.node_name.clone() };
    let reporter = NodeReporter::new(api, recorder, settings);
    let reporting = async {
        if started.await.is_ok() { reporter.run(status, &node).await } else { pending().await }
    };
    let services = |update| send(Change::Services(update));
    let slices = |update| send(Change::Slices(update));
    // Health does not depend on it: the paths that were decided stay.
    let on_pods = |event: WatchEvent<Pod>| match event {
        WatchEvent::Update(update) => pods.send(Input::Pods(update)),
        WatchEvent::Withheld => pods.send(Input::NoPods),
        WatchEvent::Heard(_) | WatchEvent::Up | WatchEvent::Down(_) => {}
    };
    let pods = async {
        if settings.socket_lb != SocketLb::Auto {
            return pending().await;
        }
        Watch::new(client.clone(), &settings.node_name, FirstList::Current, on_pods).run().await
    };
    let peers = async {
        if settings.network.modes.forwarding != Forwarding::Dsr {
            return pending().await;
        }
        peers::follow(&client, &settings.node_name, |it| datapath.send(Message::Peers(it))).await
    };
    // Unlike `select!`, this polls only the one that was woken.
    let mut all = FuturesUnordered::from_iter([
        watch(shared, &client, FirstList::Current, on_node).boxed_local(),
        watch(shared, &client, first_list, services).boxed_local(),
        watch(shared, &client, first_list, slices).boxed_local(),
        service_cidr::follow(&client, |it| datapath.send(Message::ServiceRanges(it))).boxed_local(),
        pods.boxed_local(),
        peers.boxed_local(),
        reporting.boxed_local(),
        events.boxed_local(),
    ]);
    let None = all.next().await;
    pending().await
}

async fn watch<T: Watched>(
    shared: &Shared,
    client: &Client,
    first_list: FirstList,
    deliver: impl Fn(Update<T>),
) -> Infallible {
    let report = |report| match report {
        WatchEvent::Update(update) => {
            if matches!(update, Update::All(_)) {
                shared.status.post_listed(T::KIND);
            }
            deliver(update)
        }
        WatchEvent::Heard(digest) => shared.status.post_heard(T::KIND, digest),
        WatchEvent::Up => shared.status.post_watch(T::KIND, None),
        WatchEvent::Down(reason) => shared.status.post_watch(T::KIND, Some(reason)),
        WatchEvent::Withheld => {}
    };
    Watch::new(client.clone(), &shared.settings.node_name, first_list, report).run().await
}
