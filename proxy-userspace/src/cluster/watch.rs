//! Lists and then watches one kind of object, for ever.
//!
//! This stands in for `kube::runtime::watcher`, which cannot say when a watch is up, puts no
//! deadline on a list, and fails a whole list for one bad object.

use std::{convert::Infallible, sync::Arc, time::Duration};

use foldhash::HashMap;
use http::header::{ACCEPT, ACCEPT_ENCODING, HeaderValue};
use kube::{
    Client, Resource as _,
    api::{ListParams, VersionMatch, WatchParams},
    core::Request,
};
use tokio::time::{Instant, sleep, timeout};
use tracing::{debug, info, warn};

pub use super::decode::Watched;
use super::{
    backoff::Backoff,
    client::{Asked, Bulk},
    decode::{self, Encoded, Encoding, Event, PageMetadata, PageReader, Selector},
    digest::Digest,
    facts::{Decoded, Name, Update},
    response::{Error, Response, within},
};

const PAGE_SIZE: u32 = 500;
const PAGE_DEADLINE: Duration = Duration::from_secs(60);
const OPEN_DEADLINE: Duration = Duration::from_secs(10);
/// By then the API server should have ended the watch. Bookmarks are no sign of life to wait for:
/// it sends none while its version stands still.
const SILENCE_DEADLINE: Duration = Duration::from_secs(130);
/// The spread keeps nodes from renewing together.
const WATCH_SECONDS: std::ops::Range<u32> = 90..120;
/// A watch that lasted this long worked, however it ended.
const STEADY: Duration = Duration::from_secs(5);
/// A permission may lag a moment behind an upgrade, so the tries slow down from the first to the last.
const WITHHELD_RETRY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(300)];
/// Longer than a change of API servers, and long enough for a restored cluster to pass our version.
const LONG_BREAK: Duration = Duration::from_secs(15);
/// After this many refusals in a row the resource version itself is suspect.
const REFUSALS_BEFORE_RELIST: u32 = 5;

/// No later list takes the node back in time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FirstList {
    Current,
    /// From the API server's cache. It is several times faster and spares etcd, but may lag.
    Cached,
}

/// What a list asks for.
#[derive(Clone, PartialEq, Eq)]
enum Freshness {
    /// In pages, which etcd may have to serve.
    Current,
    /// The cache, as it is.
    Any,
    /// The cache, once it has reached this version. All nodes may be asking at once, so it is compressed.
    NotOlderThan(String),
}

/// An object of a list.
type Listed<T> = ((Name, Decoded<T>), Digest);

/// What a watch has to tell.
pub enum WatchEvent<T> {
    Update(Update<T>),
    /// The API server has just been heard from. With the digest of all that has been reported.
    Heard(Digest),
    Up,
    Down(String),
    /// The cluster lacks this kind, or does not let us see it.
    Withheld,
}

pub struct Watch<T, R> {
    client: Client,
    node_name: String,
    report: R,
    /// Where to resume. `None` calls for a list.
    version: Option<String>,
    /// When a watch ended before its time. etcd may have been restored since.
    broken_off: Option<Instant>,
    asked: Asked,
    backoff: Backoff,
    refusals: u32,
    /// The last watch said nothing at all, so being open does not show that the next one works.
    stalled: bool,
    was_withheld: bool,
    withheld_retry: Duration,
    next_list: Freshness,
    /// The facts as reported. A relist reuses those that it finds unchanged, and so needs little memory.
    known: HashMap<Name, (Arc<T>, Digest)>,
    digest: Digest,
}

impl<T: Watched, R: FnMut(WatchEvent<T>)> Watch<T, R> {
    pub fn new(client: Client, node_name: &str, first_list: FirstList, report: R) -> Self {
        let (node_name, backoff) = (node_name.to_owned(), Backoff::default());
        Self {
            client,
            node_name,
            report,
            version: None,
            broken_off: None,
            asked: Asked::default(),
            backoff,
            refusals: 0,
            stalled: false,
            was_withheld: false,
            withheld_retry: WITHHELD_RETRY[0],
            next_list: if first_list == FirstList::Cached {
                Freshness::Any
            } else {
                Freshness::Current
            },
            digest: Digest::default(),
            known: HashMap::default(),
        }
    }

    pub async fn run(mut self) -> Infallible {
        loop {
            let (phase, outcome) = match self.version.clone() {
                None => ("list", self.list().await),
                Some(version) if self.broken_off.is_some() => ("watch", self.check(&version).await),
                Some(version) => ("watch", self.watch(&version).await),
            };
            let Err(error) = outcome else { continue };
            if let (Some(loss), Some(403 | 404)) = (T::WITHOUT_IT, error.code()) {
                self.go_without(loss, &error).await;
                continue;
            }
            let delay = self.recover_from(&error);
            let reason = format!("cannot {phase} {}s: {error}", T::KIND.as_str());
            warn!(server = self.asked.server(), retry_ms = delay.as_millis() as u64, "{reason}");
            (self.report)(WatchEvent::Down(reason));
            sleep(delay).await;
        }
    }

    /// Decides what to ask for next, and returns how long to wait first.
    fn recover_from(&mut self, error: &Error) -> Duration {
        let delay = self.backoff.next_delay();
        if let Error::Throttled(_, retry_after) = error {
            return delay + *retry_after;
        }
        self.broken_off.get_or_insert_with(Instant::now);
        self.refusals += u32::from(matches!(error, Error::Refused(_) | Error::Garbled(_)));
        if matches!(error, Error::Silent(SILENCE_DEADLINE)) {
            // It may be the cache that has stalled.
            (self.stalled, self.version, self.next_list) = (true, None, Freshness::Current);
        } else if error.code() == Some(410) || self.refusals >= REFUSALS_BEFORE_RELIST {
            self.refusals = 0;
            if let Some(version) = self.version.take() {
                self.next_list = Freshness::NotOlderThan(version);
            }
        }
        delay
    }

    /// Calls for a list if the cluster has not reached `version`. The API server would accept a watch
    /// from it, and say nothing until then.
    async fn check(&mut self, version: &str) -> Result<(), Error> {
        if T::MAY_LAG {
            // Only etcd knows, and it would have to search for these.
            self.version = None;
            return Ok(());
        }
        let request = self.list_request(&self.list_params().limit(1))?;
        let page = async {
            let response = self.send(request).await?;
            self.page(response, &mut Vec::new()).await
        };
        let current = within(OPEN_DEADLINE, page).await??.resource_version;
        let was_long = self.broken_off.take().is_some_and(|at| at.elapsed() > LONG_BREAK);
        if let (Ok(current), Ok(seen)) = (current.parse::<u64>(), version.parse())
            && current < seen
        {
            warn!(
                server = self.asked.server(),
                "the cluster has gone back from version {seen} to {current}, as when etcd is restored; listing {}s again",
                T::KIND.as_str()
            );
            (self.version, self.next_list) = (None, Freshness::Current);
        } else if was_long {
            (self.version, self.next_list) = (None, Freshness::NotOlderThan(version.into()));
        }
        Ok(())
    }

    /// Says why, the first time.
    async fn go_without(&mut self, loss: &str, error: &Error) {
        if !std::mem::replace(&mut self.was_withheld, true) {
            let message = format!("cannot watch {}s, so {loss}: {error}", T::KIND.as_str());
            // An older cluster's lack of a kind is nothing to mend.
            match error.code() {
                Some(404) => info!("{message}"),
                _ => warn!("{message}"),
            }
        }
        self.version = None;
        (self.report)(WatchEvent::Withheld);
        sleep(self.withheld_retry).await;
        self.withheld_retry = WITHHELD_RETRY[1].min(2 * self.withheld_retry);
    }

    /// One list, and then whether a watch may be opened.
    pub async fn try_once(mut self) -> anyhow::Result<()> {
        let asked = self.asked.clone();
        let failed = |verb, error| {
            anyhow::anyhow!(
                "cannot {verb} {}s: {error} (asked {})",
                T::KIND.as_str(),
                asked.server()
            )
        };
        self.list().await.map_err(|error| failed("list", error))?;
        let version = self.version.clone().unwrap_or_default();
        match timeout(Duration::from_millis(300), self.watch(&version)).await {
            Ok(Err(error)) => Err(failed("watch", error)),
            _ => Ok(()),
        }
    }

    fn list_params(&self) -> ListParams {
        match T::selector(&self.node_name) {
            Selector::Labels(labels) => ListParams::default().labels(labels),
            Selector::Fields(fields) => ListParams::default().fields(&fields),
        }
    }

    fn list_request(&self, params: &ListParams) -> Result<http::Request<Vec<u8>>, Error> {
        let list = if T::METADATA_ONLY { Request::list_metadata } else { Request::list };
        list(&Self::requests(), params).map_err(Error::transport)
    }

    /// Reports the whole list or nothing, so that a list cut short changes nothing.
    async fn list(&mut self) -> Result<(), Error> {
        let (freshness, params) = (self.next_list.clone(), self.list_params());
        let mut params = match &freshness {
            _ if T::MAY_LAG => params.match_any(),
            Freshness::Current => params.limit(PAGE_SIZE),
            Freshness::Any => params.match_any(),
            Freshness::NotOlderThan(version) => {
                params.at(version).matching(VersionMatch::NotOlderThan)
            }
        };
        let (cached, mut objects) = (freshness != Freshness::Current, Vec::new());
        let mut is_compressed = false;
        let version = loop {
            let mut request = self.list_request(&params)?;
            if cached && T::ENCODING == Encoding::Protobuf {
                request.extensions_mut().insert(Bulk);
            }
            if matches!(freshness, Freshness::NotOlderThan(_)) {
                request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("gzip"));
            }
            let page = async {
                let response = self.send(request).await?;
                is_compressed = response.is_compressed();
                // If this one breaks off, the next comes in pages. JSON would have to be held whole.
                self.next_list = Freshness::Current;
                if cached && response.encoding != T::ENCODING {
                    return Ok(None);
                }
                self.page(response, &mut objects).await.map(Some)
            };
            let page = within(PAGE_DEADLINE, page).await.flatten();
            let is_beyond_the_cache = |it: &Error| {
                matches!(it, Error::Silent(_)) || matches!(it.code(), Some(400 | 410 | 504))
            };
            if page.as_ref().is_err_and(is_beyond_the_cache) {
                self.next_list = Freshness::Current;
            }
            let Some(page) = page? else { return Ok(()) };
            match page.r#continue.filter(|token| !token.is_empty()) {
                Some(token) => params.continue_token = Some(token),
                None => break page.resource_version,
            }
        };
        debug!(
            count = objects.len(),
            cached,
            compressed = is_compressed,
            "listed {}s",
            T::KIND.as_str()
        );
        self.known.clear();
        self.known.reserve(objects.len());
        self.digest = Digest::default();
        objects.iter().for_each(|((name, decoded), digest)| self.note(name, decoded, *digest));
        (self.version, self.broken_off) = (Some(version), None);
        let objects = objects.into_iter().map(|(object, _)| object).collect();
        (self.report)(WatchEvent::Update(Update::All(objects)));
        (self.report)(WatchEvent::Heard(self.digest));
        Ok(())
    }

    async fn page(
        &self,
        mut response: Response,
        objects: &mut Vec<Listed<T>>,
    ) -> Result<PageMetadata, Error> {
        let mut reader = PageReader::new(response.encoding);
        while response.read_more().await? {
            let mut rest = &response.bytes[..];
            while let Some(item) = reader.item(&mut rest).map_err(Error::Garbled)? {
                objects.extend(self.listed(item));
            }
            response.bytes.drain(..response.bytes.len() - rest.len());
        }
        let (metadata, items) = reader.finish(&response.bytes).map_err(Error::Garbled)?;
        objects.extend(items.into_iter().filter_map(|item| self.listed(item)));
        Ok(metadata)
    }

    fn listed(&self, item: Encoded<'_>) -> Option<Listed<T>> {
        let (identity, decoded) = decode::object(item, &self.node_name)
            .inspect_err(|reason| {
                warn!(kind = T::KIND.as_str(), reason, "skipped a nameless object")
            })
            .ok()?;
        let digest = Digest::of(&identity.name, &identity.version);
        let object = match (self.known.get_key_value(&identity.name), decoded) {
            (Some((name, (old, _))), Decoded::Usable(new)) if *old == new => {
                (name.clone(), Decoded::Usable(old.clone()))
            }
            (_, decoded) => (identity.name, decoded),
        };
        Some((object, digest))
    }

    fn note(&mut self, name: &Name, decoded: &Decoded<T>, digest: Digest) {
        let old = match decoded {
            Decoded::Usable(fact) => {
                self.digest = self.digest + digest;
                self.known.insert(name.clone(), (fact.clone(), digest))
            }
            Decoded::Absent | Decoded::Broken(_) => self.known.remove(name),
        };
        self.digest = self.digest - old.map(|(_, digest)| digest).unwrap_or_default();
    }

    async fn watch(&mut self, version: &str) -> Result<(), Error> {
        let seconds = fastrand::u32(WATCH_SECONDS);
        let params = match T::selector(&self.node_name) {
            Selector::Labels(labels) => WatchParams::default().labels(labels),
            Selector::Fields(fields) => WatchParams::default().fields(&fields),
        }
        .timeout(seconds);
        let watch = if T::METADATA_ONLY { Request::watch_metadata } else { Request::watch };
        let request = watch(&Self::requests(), &params, version).map_err(Error::transport)?;
        let mut response = within(OPEN_DEADLINE, self.send(request)).await??;

        // A 200 proves little, since the error may follow in the stream. The watch counts as up
        // once it has delivered an event or lasted a second.
        let opened = Instant::now();
        let mut up = false;
        loop {
            let patience =
                if up || self.stalled { SILENCE_DEADLINE } else { Duration::from_secs(1) };
            let read = within(patience, self.events(&mut response)).await;
            let steady = opened.elapsed() >= STEADY;
            if steady {
                (self.backoff, self.refusals) = (Backoff::default(), 0);
                self.withheld_retry = WITHHELD_RETRY[0];
            }
            match read {
                Ok(Ok(true)) => {}
                Ok(Ok(false)) if steady => {
                    self.stalled = false;
                    let is_early = opened.elapsed().as_secs() + 1 < seconds.into();
                    self.broken_off = is_early.then(Instant::now);
                    return Ok(());
                }
                Ok(Ok(false)) => return Err(Error::CutShort),
                Ok(Err(error)) => return Err(error),
                Err(silent) if up || self.stalled => return Err(silent),
                Err(_) => {}
            }
            if !up {
                (up, self.stalled) = (true, false);
                (self.report)(WatchEvent::Up);
            }
            (self.report)(WatchEvent::Heard(self.digest));
        }
    }

    /// Reports the next events, at least one. Returns false at the end of the stream.
    async fn events(&mut self, response: &mut Response) -> Result<bool, Error> {
        while response.read_more().await? {
            let mut rest = &response.bytes[..];
            while let Some(event) = response.encoding.event(&mut rest).map_err(Error::Garbled)? {
                self.event(event)?;
            }
            if response.bytes.drain(..response.bytes.len() - rest.len()).len() > 0 {
                return Ok(true);
            }
        }
        if response.bytes.is_empty() {
            Ok(false)
        } else {
            Err(Error::Garbled("it ends inside an event".into()))
        }
    }

    fn event(&mut self, event: Event<'_>) -> Result<(), Error> {
        let (identity, decoded) = match event {
            Event::Changed(object) => decode::object(object, &self.node_name)
                .map(|(identity, decoded)| (identity, Some(decoded))),
            Event::Deleted(object) => {
                decode::identity(object).map(|identity| (identity, Some(Decoded::Absent)))
            }
            Event::Bookmark(object) => decode::identity(object).map(|identity| (identity, None)),
            Event::Error(api_error) => return Err(Error::refusal(api_error, Duration::ZERO)),
        }
        .map_err(Error::Garbled)?;
        if let Some(decoded) = decoded {
            (self.report)(WatchEvent::Update(Update::One(identity.name.clone(), decoded.clone())));
            self.note(&identity.name, &decoded, Digest::of(&identity.name, &identity.version));
        }
        if !identity.version.is_empty() {
            self.version = Some(identity.version);
        }
        Ok(())
    }

    async fn send(&self, mut request: http::Request<Vec<u8>>) -> Result<Response, Error> {
        let accept = HeaderValue::from_static(T::ENCODING.accept());
        request.headers_mut().entry(ACCEPT).or_insert(accept);
        request.extensions_mut().insert(self.asked.clone());
        Response::to(request, &self.client).await
    }

    fn requests() -> Request {
        Request::new(T::Api::url_path(&(), None))
    }
}
