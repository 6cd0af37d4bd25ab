//! Connections to the API server, with the credentials that the files now have.
//!
//! kube's default client takes minutes to notice a dead connection. These ping over HTTP/2,
//! which also crosses a TCP load balancer, and keep TCP keepalives for servers without HTTP/2.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use hyper_rustls::{
    FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder, MaybeHttpsStream,
};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo, TokioTimer},
};
use kube::{Config, client::Body};
use tokio::{net::TcpStream, time::timeout};
use tower::{BoxError, ServiceExt as _, util::BoxCloneSyncService};
use tracing::{info, warn};

use super::{access::ApiAccess, credentials::Credentials};

/// A silent connection is probed after this long, and given up as long again after that.
const PROBE_AFTER: Duration = Duration::from_secs(4);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// A hung server accepts a connection, and never finishes TLS.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// The files are read again for a request, but not more often than this.
const REREAD_AFTER: Duration = Duration::from_secs(1);

type Connector = BoxCloneSyncService<http::Uri, MaybeHttpsStream<TokioIo<TcpStream>>, BoxError>;
type Pool = legacy::Client<Connector, Body>;

pub struct Connections {
    access: ApiAccess,
    cluster: http::Uri,
    credentials: Credentials,
    read: Instant,
    /// Why the files cannot be used, so that it is logged once.
    trouble: Option<String>,
    pools: Pools,
}

struct Pools {
    shared: Pool,
    bulk: Pool,
}

impl Connections {
    pub fn new(access: ApiAccess, config: &Config) -> Result<Self> {
        let credentials = Credentials::read(config)?;
        let pools = pools(config, &credentials)?;
        Ok(Self {
            access,
            cluster: config.cluster_url.clone(),
            credentials,
            read: Instant::now(),
            trouble: None,
            pools,
        })
    }

    pub async fn pool(&mut self, is_bulk: bool) -> Pool {
        if self.read.elapsed() > REREAD_AFTER {
            self.read = Instant::now();
            let trouble = self.reread().await.err().map(|error| format!("{error:#}"));
            if let Some(cause) = trouble.as_ref().filter(|_| trouble != self.trouble) {
                warn!("the API server's old credentials stay in use: {cause}");
            }
            self.trouble = trouble;
        }
        if is_bulk { &self.pools.bulk } else { &self.pools.shared }.clone()
    }

    /// An open connection keeps its certificate, so new credentials need new pools.
    async fn reread(&mut self) -> Result<()> {
        let config = self.access.config().await?;
        ensure!(
            config.cluster_url == self.cluster,
            "the kubeconfig now names another server; restart the agent to use that one"
        );
        let credentials = Credentials::read(&config)?;
        if credentials != self.credentials {
            (self.pools, self.credentials) = (pools(&config, &credentials)?, credentials);
            info!("the certificates for the API server have changed, and the new ones are in use");
        }
        Ok(())
    }
}

fn pools(config: &Config, credentials: &Credentials) -> Result<Pools> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(PROBE_AFTER));
    tcp.set_keepalive_interval(Some(PROBE_AFTER / 2));
    tcp.set_keepalive_retries(Some(3));

    let credentials = credentials.tls(config)?;
    let tls = || {
        let tls = HttpsConnectorBuilder::new().with_tls_config(credentials.clone()).https_or_http();
        anyhow::Ok(match &config.tls_server_name {
            Some(name) => tls
                .with_server_name_resolver(FixedServerNameResolver::new(name.clone().try_into()?)),
            None => tls,
        })
    };
    let connector = |tls: HttpsConnector<HttpConnector>| {
        Connector::new(tower::service_fn(move |url| {
            let connecting = timeout(HANDSHAKE_TIMEOUT, tls.clone().oneshot(url));
            Box::pin(async { connecting.await.map_err(|_| BoxError::from("no TLS handshake"))? })
        }))
    };
    let bulk = legacy::Client::builder(TokioExecutor::new())
        .pool_max_idle_per_host(0)
        .build(connector(tls()?.enable_http1().wrap_connector(tcp.clone())));
    let shared = legacy::Client::builder(TokioExecutor::new())
        .timer(TokioTimer::new())
        .pool_timer(TokioTimer::new())
        .http2_keep_alive_interval(PROBE_AFTER)
        .http2_keep_alive_timeout(PROBE_AFTER)
        .http2_keep_alive_while_idle(true)
        .build(connector(tls()?.enable_all_versions().wrap_connector(tcp)));

    Ok(Pools { shared, bulk })
}
