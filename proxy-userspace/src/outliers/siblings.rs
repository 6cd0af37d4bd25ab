//! Whether a backend that is down is an outlier. What a client sees of one backend could as well be
//! a NetworkPolicy or a fault of this node's, so it is compared with what it sees of the others.

use std::time::Duration;

use proxy_common::{BackendKey, Clients};

use super::{
    case::Case,
    sensors::{ProbeFailure, Sensors, time},
};
use crate::plan::Pool;

/// Of a larger pool, each comparison reads another part.
const SAMPLE: usize = 64;
/// An older unanswered attempt casts no doubt on a sibling.
const RECENT: Duration = Duration::from_secs(10);

/// True if a client that it fails has since been served by a sibling. Where hints or affinity keep
/// clients from all the siblings that might, it is enough that nothing speaks against those.
pub fn is_outlier(
    case: &Case,
    pool: &Pool,
    is_down: impl Fn(&BackendKey) -> bool,
    now: Duration,
    sensors: &mut impl Sensors,
) -> bool {
    let clients_stay = (pool.has_affinity || pool.is_dns) && case.can_probe && case.was_serving();
    let (before, after) = pool.members.split_at(fastrand::usize(..=pool.members.len()));
    let siblings = after.iter().chain(before).filter(|it| !is_down(&it.key)).take(SAMPLE);
    let (mut is_vouched_for, mut has_spare, mut is_in_doubt) = (false, false, false);
    let awaited = awaited_clients(case);
    for sibling in siblings {
        let stats = sensors.stats(&sibling.key).unwrap_or_default();
        if !stats.active(now.as_nanos() as u64).among(awaited).is_empty() {
            return false;
        }
        let (has_answered, content) =
            (time(stats.answered_ns) > case.since, stats.served().without(stats.waiting));
        is_vouched_for |= has_answered && !content.among(case.accusers()).is_empty();
        // A client that stays with its backend cannot vouch for a sibling that serves others.
        let may_fail_it = !clients_stay || !stats.waiting.among(case.accusers()).is_empty();
        is_in_doubt |= (has_answered && may_fail_it)
            || (stats.strikes > 0 && time(stats.tried_ns) + RECENT > now);
        has_spare |= sibling.is_standby || clients_stay;
    }
    is_vouched_for || (has_spare && !is_in_doubt)
}

/// While only one client fails, a policy may have just begun to deny it and our probes. These other
/// clients of the backend's would show that, so the verdict waits for any that is making connections.
fn awaited_clients(case: &Case) -> Clients {
    // No policy keeps a node from its own pods.
    let is_certain = case.member.is_local || case.probe_failure == Some(ProbeFailure::NoRoute);
    if is_certain || !case.accusers().is_one() {
        return Clients::NONE;
    }
    case.stats.served().without(case.stats.waiting)
}
