//! Takes the place of the cluster's thread under `--from-file`.

use std::{collections::BTreeSet, convert::Infallible, thread, time::Duration};

use tracing::{error, info, warn};

use super::{
    messages::{Mailbox, Message, NodeAddresses},
    shared::Shared,
};
use crate::{
    cluster::{facts::Kind, files::Files},
    health::tasks::Pulse,
};

/// A file is read once it has looked the same twice in a row.
const POLL: Duration = Duration::from_millis(200);

pub(super) fn run(
    shared: &Shared,
    mut files: Files,
    datapath: &Mailbox,
    pulse: &Pulse,
) -> Infallible {
    let (mut changed, mut reported) = (true, Vec::new());
    let mut remarked = BTreeSet::new();
    loop {
        if changed {
            info!("read the files");
            let remarks = BTreeSet::from_iter(files.remarks().map(|(remark, _)| remark));
            remarks.difference(&remarked).for_each(|remark| warn!("{remark}"));
            remarked = remarks;
            let addresses = files.node().map(NodeAddresses::of).unwrap_or_default();
            datapath.send(Message::NodeAddresses(addresses));
            files.changes().into_iter().for_each(|change| datapath.send(Message::Cluster(change)));
        }
        let errors = files.errors();
        errors
            .iter()
            .filter(|it| !reported.contains(*it))
            .for_each(|it| error!("its last good state stays in force: {it}"));
        // The health port is public, and an error may quote the file.
        let trouble = (!errors.is_empty()).then(|| {
            "a file cannot be read, and keeps its last good state; the log says where".to_owned()
        });
        Kind::REQUIRED.into_iter().for_each(|kind| shared.status.post_watch(kind, trouble.clone()));
        reported = errors;
        pulse.beat();
        thread::sleep(POLL);
        changed = files.poll();
    }
}
