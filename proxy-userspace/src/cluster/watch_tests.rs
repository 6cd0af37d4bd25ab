//! The watch loop against a scripted API server, on a paused clock.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{StreamExt as _, stream};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::{
    facts::{Decoded, Service, Update},
    watch::{FirstList, Watch, WatchEvent},
};

const FOR_EVER: u64 = 1_000_000;
const CHECK: &str = "~check";

/// One response: its code, and then each chunk after so many seconds. It ends after the last.
struct Reply(u16, Vec<(u64, String)>);

fn service(name: &str, version: u32) -> Value {
    json!({
        "metadata": {"namespace": "ns", "name": name, "resourceVersion": version.to_string()},
        "spec": {"clusterIP": "10.96.0.1", "ports": [{"port": 80}]},
    })
}

fn page(names: &[&str], version: u32, next: &str) -> Reply {
    let items = Vec::from_iter(names.iter().map(|name| service(name, 1)));
    let metadata = json!({"resourceVersion": version.to_string(), "continue": next});
    Reply(200, vec![(0, json!({"metadata": metadata, "items": items}).to_string())])
}

fn event(after: u64, kind: &str, object: Value) -> (u64, String) {
    (after, format!("{}\n", json!({"type": kind, "object": object})))
}

/// A watch that says nothing, and ends after so many seconds.
fn quiet(seconds: u64) -> Reply {
    Reply(200, vec![(seconds, String::new())])
}

fn refusal(code: u16) -> Reply {
    Reply(code, vec![(0, json!({"code": code, "message": "no"}).to_string())])
}

/// What was asked and what was reported, in order, each with its time in seconds.
#[derive(Clone)]
struct Transcript(Instant, Arc<Mutex<Vec<(f64, String)>>>);

impl Transcript {
    fn note(&self, line: String) {
        self.1.lock().unwrap().push((self.0.elapsed().as_secs_f64(), line));
    }

    /// Without the asides, which begin with a tilde.
    fn lines(&self) -> Vec<String> {
        self.starting("").into_iter().filter(|line| !line.starts_with('~')).collect()
    }

    fn starting(&self, start: &str) -> Vec<String> {
        let lines = self.1.lock().unwrap();
        lines.iter().map(|(_, line)| line.clone()).filter(|line| line.starts_with(start)).collect()
    }

    fn times_of(&self, start: &str) -> Vec<f64> {
        let lines = self.1.lock().unwrap();
        lines.iter().filter(|(_, line)| line.starts_with(start)).map(|(at, _)| *at).collect()
    }
}

fn describe_request(query: &str) -> String {
    let value =
        |name: &str| query.split('&').find_map(|it| it.strip_prefix(name)?.strip_prefix('='));
    match (value("watch"), value("resourceVersion"), value("continue")) {
        (Some(_), version, _) => format!("watch from {}", version.unwrap()),
        (None, Some("0"), _) => "list the cache".into(),
        (None, Some(version), _) => format!("list the cache since {version}"),
        (None, ..) if value("limit") == Some("1") => CHECK.into(),
        (None, _, Some(token)) => format!("list from {token}"),
        (None, ..) => "list".into(),
    }
}

fn describe_event(event: WatchEvent<Service>) -> String {
    match event {
        WatchEvent::Update(Update::All(all)) => {
            format!("all: {}", Vec::from_iter(all.iter().map(|(it, _)| it.name())).join(" "))
        }
        WatchEvent::Update(Update::One(name, Decoded::Usable(_))) => format!("changed {name}"),
        WatchEvent::Update(Update::One(name, Decoded::Absent)) => format!("gone {name}"),
        WatchEvent::Update(Update::One(name, Decoded::Broken(_))) => format!("broken {name}"),
        WatchEvent::Heard(digest) => format!("~digest {}", digest.number()),
        WatchEvent::Up => "up".into(),
        WatchEvent::Down(_) => "down".into(),
        WatchEvent::Withheld => "withheld".into(),
    }
}

/// Runs a watch until it has used up the `replies`, or for an hour.
async fn run(first_list: FirstList, replies: impl IntoIterator<Item = Reply>) -> Transcript {
    run_at(Some(1000), first_list, replies).await
}

/// With the server's `version`, a check uses up no reply.
async fn run_at(
    version: Option<u32>,
    first_list: FirstList,
    replies: impl IntoIterator<Item = Reply>,
) -> Transcript {
    fastrand::seed(1);
    let transcript = Transcript(Instant::now(), Arc::default());
    let (asked, mut replies) = (transcript.clone(), VecDeque::from_iter(replies));
    let (finish, mut finished) = tokio::sync::mpsc::unbounded_channel();
    let server = tower::service_fn(move |request: http::Request<kube::client::Body>| {
        let request = describe_request(request.uri().query().unwrap());
        if let Some(version) = version.filter(|_| request == CHECK) {
            replies.push_front(page(&[], version, ""));
        }
        asked.note(request);
        let Reply(code, chunks) = replies.pop_front().unwrap_or_else(|| {
            finish.send(()).unwrap();
            quiet(FOR_EVER)
        });
        let frames = stream::iter(chunks).then(async |(after, chunk)| {
            sleep(Duration::from_secs(after)).await;
            Ok::<_, Infallible>(Frame::data(Bytes::from(chunk)))
        });
        std::future::ready(
            http::Response::builder()
                .status(code)
                .header("retry-after", "30")
                .body(StreamBody::new(frames)),
        )
    });
    let report = |event| transcript.note(describe_event(event));
    let watch = Watch::new(kube::Client::new(server, "ns"), "node", first_list, report);
    tokio::select! {
        never = watch.run() => match never {},
        _ = timeout(Duration::from_secs(3600), finished.recv()) => transcript.clone(),
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_resumes_from_its_last_event_or_bookmark() {
    let broken = json!({"metadata": service("c", 13)["metadata"], "spec": {"ports": 7}});
    let events = vec![
        event(2, "MODIFIED", service("a", 11)),
        event(2, "DELETED", service("b", 12)),
        event(2, "ADDED", broken),
    ];
    let bookmark = event(60, "BOOKMARK", json!({"metadata": {"resourceVersion": "20"}}));
    let replies = [page(&["a", "b"], 10, ""), Reply(200, events), Reply(200, vec![bookmark])];
    let transcript = run(FirstList::Current, replies).await;
    assert_eq!(
        transcript.lines().join(", "),
        "list, all: a b, watch from 10, up, changed ns/a, gone ns/b, broken ns/c, \
         watch from 13, up, watch from 20"
    );
    // A watch that ends in good order is renewed at once.
    assert_eq!(transcript.times_of("watch"), [0.0, 6.0, 66.0]);
}

#[tokio::test(start_paused = true)]
async fn a_list_that_breaks_off_reports_nothing_and_starts_again() {
    let replies =
        [page(&["a"], 10, "x"), refusal(410), page(&["b"], 20, "y"), page(&["c"], 20, "")];
    assert_eq!(
        run(FirstList::Current, replies).await.lines().join(", "),
        "list, list from x, down, list, list from y, all: b c, watch from 20"
    );
}

#[tokio::test(start_paused = true)]
async fn a_cached_list_that_hangs_gives_way_to_pages_after_a_minute() {
    let transcript = run(FirstList::Cached, [Reply(504, vec![(FOR_EVER, String::new())])]).await;
    assert_eq!(transcript.lines().join(", "), "list the cache, down, list");
    assert_eq!(transcript.times_of("down"), [60.0]);
}

#[tokio::test(start_paused = true)]
async fn an_expired_version_inside_a_200_is_never_up_and_calls_for_a_list() {
    let expired = event(0, "ERROR", json!({"code": 410, "message": "too old"}));
    let replies =
        [page(&["a"], 10, ""), Reply(200, vec![expired]), refusal(504), page(&[], 30, "")];
    assert_eq!(
        run(FirstList::Current, replies).await.lines().join(", "),
        "list, all: a, watch from 10, down, list the cache since 10, down, list, all: , watch from 30"
    );
}

#[tokio::test(start_paused = true)]
async fn refusals_back_off_and_the_fifth_calls_for_a_list() {
    let replies = [page(&[], 10, "")].into_iter().chain([500; 5].map(refusal));
    let transcript = run(FirstList::Current, replies).await;
    let attempts = [transcript.times_of("watch from 10"), transcript.times_of("list")[1..].into()];
    let attempts = attempts.concat();
    assert_eq!(attempts.len(), 6, "{:?}", transcript.lines());
    for (pair, ceiling) in attempts.windows(2).zip([0.5, 1.0, 2.0, 4.0, 8.0]) {
        assert!((ceiling / 2.0..=ceiling + 0.001).contains(&(pair[1] - pair[0])), "{attempts:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_watch_that_lasts_resets_the_backoff_and_one_that_ends_at_once_does_not() {
    let replies = [page(&[], 10, ""), quiet(0), quiet(0), quiet(0), quiet(100), quiet(0)];
    let transcript = run(FirstList::Current, replies).await;
    let (watches, downs) = (transcript.times_of("watch"), transcript.times_of("down"));
    assert_eq!((watches.len(), downs.len()), (6, 4), "{:?}", transcript.lines());
    assert!(watches[3] - downs[2] >= 1.0 && watches[5] - downs[3] <= 0.501, "{watches:?}");
}

#[tokio::test(start_paused = true)]
async fn after_a_silent_watch_the_next_is_up_only_once_it_delivers() {
    let late = Reply(200, vec![event(40, "ADDED", service("a", 21))]);
    let replies = [page(&[], 10, ""), quiet(FOR_EVER), page(&[], 20, ""), late];
    let transcript = run(FirstList::Current, replies).await;
    assert_eq!(
        transcript.lines().join(", "),
        "list, all: , watch from 10, up, down, list, all: , watch from 20, changed ns/a, up, \
         watch from 21"
    );
    assert_eq!(transcript.times_of("down"), [131.0]);
}

#[tokio::test(start_paused = true)]
async fn a_throttled_watch_waits_as_long_as_it_is_told_and_keeps_its_version() {
    let replies = [page(&[], 10, "")].into_iter().chain([429; 6].map(refusal));
    let transcript = run(FirstList::Current, replies).await;
    let watches = transcript.times_of("watch from 10");
    assert_eq!((watches.len(), transcript.times_of("list").len()), (7, 1));
    assert!(watches.windows(2).all(|it| (30.0..=38.0).contains(&(it[1] - it[0]))), "{watches:?}");
    assert!(transcript.times_of(CHECK).is_empty());
}

#[tokio::test(start_paused = true)]
async fn a_cluster_that_has_gone_back_is_listed_again_and_a_watch_that_ran_its_time_asks_nothing() {
    let replies = || [page(&["a"], 10, ""), quiet(120), quiet(20), page(&["b"], 9, "")];
    let transcript = run_at(Some(9), FirstList::Current, replies()).await;
    assert_eq!(
        transcript.lines().join(", "),
        "list, all: a, watch from 10, up, watch from 10, up, list, all: b, watch from 9"
    );
    assert_eq!(transcript.times_of(CHECK), [140.0]);
    assert_eq!(run_at(Some(10), FirstList::Current, replies()).await.times_of("list").len(), 1);
}

#[tokio::test(start_paused = true)]
async fn the_digest_depends_on_the_objects_and_not_on_how_they_came() {
    let digest = async |listed: &[&str], events| {
        let transcript = run(FirstList::Current, [page(listed, 10, ""), Reply(200, events)]).await;
        transcript.starting("~digest").pop().unwrap()
    };
    let events = vec![
        event(2, "ADDED", service("b", 7)),
        event(2, "DELETED", service("c", 12)),
        event(2, "MODIFIED", service("b", 1)),
    ];
    let listed = digest(&["a", "b"], Vec::new()).await;
    assert_eq!(digest(&["c", "a"], events).await, listed);
    assert_ne!(digest(&["a", "b"], vec![event(2, "MODIFIED", service("b", 2))]).await, listed);
    // Every release must give this, or a fleet in mid-upgrade would seem to be apart.
    assert_eq!(listed, "~digest 174187727304592");
}

#[tokio::test(start_paused = true)]
async fn a_long_break_ends_in_a_list_since_a_restored_cluster_may_have_passed_our_version() {
    let replies =
        [page(&[], 10, ""), quiet(0), quiet(FOR_EVER), quiet(FOR_EVER), page(&[], 50, "")];
    let transcript = run_at(None, FirstList::Current, replies).await;
    assert_eq!(transcript.lines().last().unwrap(), "list the cache since 10");
}
