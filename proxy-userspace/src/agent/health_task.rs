//! The thread that serves every port and the commands' socket, so that it can say when another is stuck.

use std::{convert::Infallible, net::TcpListener};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tracing::info;

use super::{answers::Answerer, exit::exit_after};
use crate::{
    cluster::events::Recorder,
    control,
    health::{http, routes, service_ports},
};

/// Serves until a signal ends the process.
pub fn serve(
    answerer: Answerer,
    health: TcpListener,
    metrics: TcpListener,
    events: Recorder,
) -> Result<impl Future<Output = Infallible> + Send + use<>> {
    let (health, metrics) = (health.try_into()?, metrics.try_into()?);
    // Process 1 of a container ignores the signals that it does not handle.
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let shared = answerer.shared.clone();
    let (theirs, status) = (shared.clone(), shared.status.clone());
    Ok(async move {
        tokio::select! {
            never = control::serve(move |query| answerer.clone().answer(query)) => match never {},
            never = service_ports::run(status, events) => match never {},
            never = http::serve(health, move |path| routes::health(path, &theirs.status, &theirs.metrics)) => match never {},
            never = http::serve(metrics, move |path| routes::metrics(path, &shared.status, &shared.metrics)) => match never {},
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        exit_after(0, || info!("stopping; the datapath goes on serving"))
    })
}
