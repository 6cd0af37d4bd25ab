//! The client of the API server.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use arc_swap::ArcSwap;
use hyper_util::client::legacy::connect::HttpInfo;
use kube::{
    Client, Config,
    client::{Body, ConfigExt as _},
};
use tokio::sync::Mutex;
use tower::{BoxError, ServiceBuilder};

pub use super::access::ApiAccess;
use super::{connections::Connections, servers::Servers};

/// Marks a request whose answer is large. It gets a connection of its own with HTTP/1.1, over which
/// the API server sends a list with far less work.
#[derive(Clone, Copy)]
pub struct Bulk;

/// Put on a request, it learns which server was asked, even if that never answers.
#[derive(Clone, Default)]
pub struct Asked(Arc<ArcSwap<String>>);

impl Asked {
    pub fn server(&self) -> String {
        self.0.load().to_string()
    }
}

/// One request to one API server, for whoever keeps count.
pub struct Exchange<'a> {
    pub host: &'a str,
    pub method: &'a http::Method,
    /// `None` if there was no response.
    pub status: Option<http::StatusCode>,
    /// The address that the response came from.
    pub peer: Option<SocketAddr>,
    pub took: Duration,
}

impl ApiAccess {
    /// Reads the credentials, and sends nothing yet. The client belongs to the current runtime.
    pub async fn client(
        &self,
        observe: impl Fn(Exchange<'_>) + Send + Sync + 'static,
    ) -> Result<Client> {
        let config = self.config().await?;
        let servers = if self.servers.is_empty() {
            vec![config.cluster_url.clone()]
        } else {
            self.servers.clone()
        };
        build(self.clone(), &config, Servers::new(servers), observe)
            .context("cannot use the API server's credentials; check those that --kubeconfig names")
    }

    /// For a command that has one thing to do.
    pub fn once<T>(&self, work: impl AsyncFnOnce(Client) -> Result<T>) -> Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        runtime.block_on(async { work(self.client(|_| {}).await?).await })
    }
}

fn build(
    access: ApiAccess,
    config: &Config,
    servers: Servers,
    observe: impl Fn(Exchange<'_>) + Send + Sync + 'static,
) -> Result<Client> {
    let connections = Arc::new(Mutex::new(Connections::new(access, config)?));
    let (servers, observe) = (Arc::new(servers), Arc::new(observe));
    let measured = tower::service_fn(move |request: http::Request<Body>| {
        let (connections, servers, observe) =
            (connections.clone(), servers.clone(), observe.clone());
        async move {
            let is_bulk = request.extensions().get::<Bulk>().is_some();
            let http = connections.lock().await.pool(is_bulk).await;
            let (head, body) = request.into_parts();
            let body = body.collect_bytes().await?;
            let mut failure = BoxError::from("there is no API server");
            for mut attempt in servers.attempts() {
                let mut request = http::Request::from_parts(head.clone(), Body::from(body.clone()));
                *request.uri_mut() = attempt.url(&head.uri)?;
                if let Some(Asked(server)) = head.extensions.get() {
                    server.store(Arc::new(attempt.host().into()));
                }
                let started = Instant::now();
                let response = http.request(request).await;
                let answer = response.as_ref().ok();
                observe(Exchange {
                    host: attempt.host(),
                    method: &head.method,
                    status: answer.map(http::Response::status),
                    peer: answer.and_then(|it| it.extensions().get()).map(HttpInfo::remote_addr),
                    took: started.elapsed(),
                });
                match response {
                    // Nothing was sent, so it is safe to send it elsewhere.
                    Err(error) if error.is_connect() => failure = error.into(),
                    Err(error) => return Err(error.into()),
                    Ok(response) => {
                        // A server that has lost etcd, or is shutting down, still answers.
                        let status = response.status();
                        if !status.is_server_error()
                            && status != http::StatusCode::TOO_MANY_REQUESTS
                        {
                            attempt.answered();
                        }
                        return Ok(response);
                    }
                }
            }
            Err(failure)
        }
    });
    let service = ServiceBuilder::new()
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service(measured);
    Ok(Client::new(service, config.default_namespace.clone()))
}
