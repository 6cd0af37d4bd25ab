//! When the reconciler writes and when it installs, with a kernel that fails on demand and a paused clock.

use std::{
    collections::HashMap,
    io,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use proxy_common::{Frontend, Set};
use tokio::time::advance;

use super::reconciler::{Install, Kernel, Progress, Reconciler};
use crate::{
    cluster::facts::{Change, Update},
    datapath::{Backlog, WriteError},
    plan::{
        Plan, Size, Target,
        fixtures::{frontend, name, service},
    },
};

#[derive(Default)]
struct FakeKernel {
    /// `None` until the first install.
    tables: Option<HashMap<Frontend, Target>>,
    refuses_writes: bool,
    refuses_installs: bool,
    installs_tried: u32,
}

impl FakeKernel {
    fn fill(&mut self, plan: &Plan) {
        self.tables = Some(plan.targets().map(|(at, target)| (*at, target.clone())).collect());
    }
}

impl Kernel for FakeKernel {
    fn is_synced(&self) -> bool {
        self.tables.is_some()
    }

    fn frontends(&self) -> Vec<(Frontend, u64)> {
        self.tables.iter().flatten().map(|(at, it)| (*at, Set::service(it.service_port))).collect()
    }

    fn write(&mut self, plan: &Plan, backlog: &mut Backlog) -> Result<(), WriteError> {
        if self.refuses_writes {
            return Err(WriteError::Map("frontends", io::ErrorKind::PermissionDenied.into()));
        }
        self.fill(plan);
        *backlog = Backlog::default();
        Ok(())
    }

    fn install(&mut self, plan: &Plan) -> Result<()> {
        self.installs_tried += 1;
        ensure!(!self.refuses_installs, "no memory");
        self.refuses_writes = false;
        self.fill(plan);
        Ok(())
    }
}

struct Node {
    reconciler: Reconciler,
    kernel: FakeKernel,
}

fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}

/// The first lists, with Service 1, and the Node.
fn first_changes() -> [Change; 3] {
    let services = Update::All(vec![(name("1"), Some(service(1)).into())]);
    [Change::Services(services), Change::Slices(Update::All(Vec::new())), Change::Zone(None)]
}

impl Node {
    fn new() -> Self {
        fastrand::seed(1);
        let plan = Plan::new(Size { frontends: 100, backends: 100 });
        Self { reconciler: Reconciler::new(plan), kernel: FakeKernel::default() }
    }

    fn synced() -> Self {
        let mut node = Self::new();
        assert!(node.take(first_changes()).is_caught_up);
        node
    }

    fn take(&mut self, changes: impl IntoIterator<Item = Change>) -> Progress {
        changes.into_iter().for_each(|change| self.reconciler.apply(change));
        self.reconciler.sync(&mut self.kernel, now(), false)
    }

    fn add_service(&mut self, host: u8) -> Progress {
        let update = Update::One(name(&host.to_string()), Some(service(host)).into());
        self.take([Change::Services(update)])
    }

    fn serves(&self, host: u8) -> bool {
        self.kernel.frontends().iter().any(|(at, _)| *at == frontend(host))
    }

    fn waiting_since(&self) -> Option<Instant> {
        self.reconciler.waiting(self.kernel.is_synced()).map(|failure| failure.since)
    }
}

#[tokio::test(start_paused = true)]
async fn nothing_is_installed_until_both_lists_are_complete() {
    for withheld in 0..2 {
        let (mut node, mut changes) = (Node::new(), Vec::from(first_changes()));
        let last = changes.remove(withheld);
        node.take(changes);
        advance(Duration::from_secs(3600)).await;
        assert!(!node.take([]).is_caught_up);
        assert_eq!((node.kernel.installs_tried, node.waiting_since()), (0, None));
        assert!(node.take([last]).is_caught_up && node.serves(1));
    }
}

#[tokio::test(start_paused = true)]
async fn complete_lists_wait_ten_seconds_for_the_node() {
    let mut node = Node::new();
    node.take(first_changes().into_iter().take(2));
    advance(Duration::from_millis(9_900)).await;
    assert!(!node.take([]).is_caught_up);
    advance(Duration::from_millis(200)).await;
    assert!(node.take([]).is_caught_up && node.serves(1));
}

#[tokio::test(start_paused = true)]
async fn a_change_is_written_in_place_and_no_change_writes_nothing() {
    let mut node = Node::synced();
    assert_eq!(node.add_service(2).generation, Some((1, now())));
    assert_eq!(node.add_service(2).generation, None);
    assert_eq!((node.serves(2), node.kernel.installs_tried), (true, 1));
}

#[tokio::test(start_paused = true)]
async fn a_failed_write_is_made_good_by_an_install_that_names_the_cause() {
    let mut node = Node::synced();
    node.kernel.refuses_writes = true;
    let progress = node.add_service(2);
    assert!(matches!(progress.install, Some(Install::Done(Some(WriteError::Map("frontends", _))))));
    assert_eq!((progress.generation, progress.is_caught_up), (None, true));
    assert_eq!((node.serves(2), node.waiting_since()), (true, None));
}

#[tokio::test(start_paused = true)]
async fn failed_installs_back_off_and_later_changes_do_not_reset_the_wait() {
    let (mut node, began) = (Node::synced(), now());
    (node.kernel.refuses_writes, node.kernel.refuses_installs) = (true, true);
    for host in 2..8 {
        let Some(Install::Failed { retry_in, .. }) = node.add_service(host).install else {
            panic!("no install was tried for Service {host}");
        };
        assert!(host < 6 || retry_in >= Duration::from_secs(4), "{retry_in:?}");
        advance(retry_in - Duration::from_millis(2)).await;
        let early = node.take([]);
        assert!(early.install.is_none() && !early.is_caught_up);
        assert_eq!(node.waiting_since(), Some(began));
        advance(Duration::from_millis(2)).await;
    }
    assert_eq!(node.reconciler.install_error(), Some("no memory"));

    // Writes that work again make the install needless.
    node.kernel.refuses_writes = false;
    let progress = node.take([]);
    assert!(progress.install.is_none() && progress.is_caught_up && node.serves(7));
    assert_eq!((node.reconciler.install_error(), node.waiting_since()), (None, None));
}

#[tokio::test(start_paused = true)]
async fn a_first_install_that_fails_has_waited_since_the_lists() {
    let (mut node, listed) = (Node::new(), now());
    node.kernel.refuses_installs = true;
    node.take(first_changes());
    advance(Duration::from_secs(60)).await;
    node.add_service(2);
    assert_eq!((node.kernel.installs_tried, node.waiting_since()), (2, Some(listed)));
}

#[tokio::test(start_paused = true)]
async fn damage_calls_for_an_install_though_nothing_has_changed() {
    let Node { mut reconciler, mut kernel } = Node::synced();
    let progress = reconciler.sync(&mut kernel, now(), true);
    assert!(matches!(progress.install, Some(Install::Done(None))));
}
