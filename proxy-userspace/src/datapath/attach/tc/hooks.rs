//! Puts the hooks on the chosen interfaces, and keeps them there and first.

use std::{
    collections::{BTreeMap, BTreeSet},
    io, mem,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use serde::Serialize;

use super::{
    clsact::Clsact,
    point::{DIRECTIONS, LOOPBACK, Placement, Point, hook, is_gone, stand_in},
    tcx::{self, Tcx},
};
use crate::{
    datapath::bpf::{pins::PinDir, program::Programs},
    host::{
        network::{NetnsId, Network},
        topology::{HookedInterface, Role, Topology},
    },
};

/// The CNI's bandwidth plugin fails if it finds a clsact qdisc, so a pod's set-up gets this long.
const SETTLING: Duration = Duration::from_secs(5);
/// The same where a pod reaches no Service until it is hooked.
const URGENT_SETTLING: Duration = Duration::from_secs(2);
/// Between tries at a pod that cannot be hooked. Each may list every qdisc on the node.
const RETRY: Duration = Duration::from_secs(10);
/// Between two times that ours passes another program on a pod's interface, at first and at most. That
/// one may insist on being first too, and each move holds a lock of the whole machine.
const ADVANCE_PAUSE: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(64)];
const SOCKETS_ONLY: &str = "are served only through their sockets";

/// A hook as it stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Position {
    Attached,
    Shadowed,
    Detached,
}

/// Where a program is among the BPF programs on a hook.
pub fn position(point: Point, program_id: u32) -> io::Result<Position> {
    let chain = if Tcx::is_available() {
        tcx::programs(point)?
    } else {
        Clsact::open()?.programs(point)?
    };
    Ok(match chain.iter().position(|&id| id == program_id) {
        Some(0) => Position::Attached,
        Some(_) => Position::Shadowed,
        None => Position::Detached,
    })
}

/// Hooks the loopback of this thread's namespace, which must be a scratch one, and says how.
pub fn try_on_loopback(program: &mut aya::programs::Program) -> Result<&'static str> {
    let [_, point] = Point::both(LOOPBACK);
    if Tcx::is_available() {
        return Ok(tcx::attach(point, program).map(|_| "tcx links")?);
    }
    let id = program.info()?.id();
    Clsact::open()?.place(point, program, id, true).map(|_| "clsact filters")
}

enum Attacher {
    Tcx(Tcx),
    Clsact(Clsact),
}

/// What one round found and did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TcReport {
    pub repairs: Vec<String>,
    /// An uplink cannot be hooked, or is shadowed.
    pub failure: Option<String>,
    pub warnings: Vec<String>,
    /// For each role, the interfaces that are up and have both hooks, and those that lack one.
    pub hooked: [u32; Role::ALL.len()],
    pub unhooked: [u32; Role::ALL.len()],
    /// The interfaces, other than uplinks, whose first hooks have failed.
    pub refused: BTreeSet<u32>,
    /// Time ran out before every pod was hooked.
    pub unfinished: bool,
}

struct Known {
    since: Instant,
    /// It has had its hooks, so putting one back is a repair.
    was_hooked: bool,
    /// When and why a pod's first hooks last failed.
    refusal: Option<(Instant, String)>,
    /// When ours last passed another program, and how long the next time must wait.
    advanced: Option<(Instant, Duration)>,
}

impl Known {
    fn new(was_hooked: bool) -> Self {
        Self { since: Instant::now(), was_hooked, refusal: None, advanced: None }
    }

    fn may_advance(&self) -> bool {
        self.advanced.is_none_or(|(at, pause)| at.elapsed() >= pause)
    }

    fn note_advance(&mut self) {
        let [first, longest] = ADVANCE_PAUSE;
        let last = self.advanced.filter(|(at, _)| at.elapsed() < 2 * longest);
        self.advanced =
            Some((Instant::now(), last.map_or(first, |(_, pause)| longest.min(2 * pause))));
    }
}

pub struct TcHooks {
    attacher: Attacher,
    known: BTreeMap<u32, Known>,
    /// The pods that need no time to settle.
    pub started: BTreeSet<NetnsId>,
    /// The interfaces that were there before the agent, and whether they need none either.
    older: BTreeSet<u32>,
    hurries_older: bool,
}

impl TcHooks {
    /// Finds the hooks that an earlier agent left.
    pub fn adopt(pins: &PinDir, network: &Network) -> Result<Self> {
        let (attacher, hooked) = if Tcx::is_available() {
            let tcx = Tcx::adopt(pins);
            let hooked = tcx.interfaces();
            (Attacher::Tcx(tcx), hooked)
        } else {
            let mut clsact = Clsact::open().context("cannot open a netlink socket")?;
            let hooked =
                network.links.keys().copied().filter(|&index| clsact.is_hooked(index)).collect();
            (Attacher::Clsact(clsact), hooked)
        };
        let known = Vec::into_iter(hooked).map(|index| (index, Known::new(true))).collect();
        let older = network.links.keys().copied().collect();
        Ok(Self { attacher, known, started: BTreeSet::new(), older, hurries_older: false })
    }

    /// Ends the wait of the pods that are older than the agent. Says whether any may have been waiting.
    pub fn hurry_older(&mut self) -> bool {
        !mem::replace(&mut self.hurries_older, true) && matches!(self.attacher, Attacher::Clsact(_))
    }

    /// Makes each interface run `programs`. A new hook takes the kernel some 10 ms, so new pods are
    /// taken on only within `budget`.
    pub fn mend(
        &mut self,
        topology: &Topology,
        programs: &mut Programs,
        pins: &PinDir,
        budget: Duration,
    ) -> TcReport {
        let mut report = TcReport::default();
        // One direction alone would translate requests and not their replies.
        if DIRECTIONS.into_iter().any(|direction| programs.get(hook(direction)).is_none()) {
            report.warnings.push("the inherited datapath lacks a packet program, so interfaces are not checked or hooked before the first lists".into());
            return report;
        }
        for index in Vec::from_iter(
            self.known.keys().copied().filter(|it| !topology.interfaces.contains_key(it)),
        ) {
            if let Err(error) = self.unhook(index, pins) {
                report.warnings.push(format!("{error:#}"));
            }
        }
        let (mut spent, mut skipped) = (Duration::ZERO, None);
        let (settling, loss) = match topology.host_sockets_only {
            Some(true) if topology.paths_by_pod => (URGENT_SETTLING, SOCKETS_ONLY),
            Some(true) => (URGENT_SETTLING, "reach no Service"),
            _ => (SETTLING, SOCKETS_ONLY),
        };
        for (&index, hooked) in &topology.interfaces {
            if !hooked.is_up && !self.known.contains_key(&index) {
                continue;
            }
            let known = self.known.entry(index).or_insert_with(|| Known::new(false));
            let (was_hooked, began) = (known.was_hooked, Instant::now());
            let is_new_pod = hooked.role != Role::Uplink && !was_hooked;
            if is_new_pod {
                let is_settled = known.since.elapsed() >= settling
                    || !hooked.may_be_pods(index)
                    || hooked.peer.is_some_and(|pod| self.started.contains(&pod))
                    || (self.hurries_older && self.older.contains(&index));
                let must_wait = (matches!(self.attacher, Attacher::Clsact(_)) && !is_settled)
                    || known.refusal.as_ref().is_some_and(|(at, _)| at.elapsed() < RETRY);
                report.unfinished |= !must_wait && spent > budget;
                if must_wait || spent > budget {
                    report.unhooked[hooked.role as usize] += 1;
                    skipped = skipped.or_else(|| Some(known.refusal.as_ref()?.1.clone()));
                    continue;
                }
            }
            match self.attacher.hook(index, hooked, programs, pins, known, &mut report) {
                Ok(()) => {
                    known.was_hooked = true;
                    report.hooked[hooked.role as usize] += 1;
                }
                // The next listing will lack it.
                Err(error) if error.downcast_ref().is_some_and(is_gone) => {}
                Err(error) => {
                    report.unhooked[hooked.role as usize] += 1;
                    let first = if hooked.role == Role::Uplink {
                        &mut report.failure
                    } else {
                        &mut skipped
                    };
                    first.get_or_insert_with(|| format!("{error:#}"));
                    known.refusal = is_new_pod.then(|| (Instant::now(), format!("{error:#}")));
                }
            }
            spent += if was_hooked { Duration::ZERO } else { began.elapsed() };
        }
        let refused = self.known.iter().filter(|(_, it)| !it.was_hooked && it.refusal.is_some());
        report.refused = refused.map(|(&index, _)| index).collect();
        report.warnings.extend(skipped.map(|cause| format!("some pods {loss}: {cause}")));
        report
    }

    pub fn restore_pins(&mut self, pins: &PinDir) -> Result<usize> {
        match &mut self.attacher {
            Attacher::Tcx(tcx) => tcx.restore_pins(pins),
            Attacher::Clsact(_) => Ok(0),
        }
    }

    /// Whether the hooks are links, whose pins show whose they are.
    pub fn are_pinned(&self) -> bool {
        matches!(self.attacher, Attacher::Tcx(_))
    }

    /// Returns how many hooks there were.
    pub fn remove_all(mut self, pins: &PinDir) -> Result<usize> {
        let interfaces = Vec::from_iter(self.known.keys().copied());
        interfaces.iter().try_for_each(|&index| self.unhook(index, pins))?;
        Ok(interfaces.len() * DIRECTIONS.len())
    }

    fn unhook(&mut self, index: u32, pins: &PinDir) -> Result<()> {
        for point in Point::both(index).into_iter().rev() {
            match &mut self.attacher {
                Attacher::Tcx(tcx) => tcx.remove(point, pins)?,
                Attacher::Clsact(clsact) => clsact
                    .remove(point)
                    .with_context(|| format!("cannot remove our filter from interface {index}"))?,
            }
        }
        self.known.remove(&index);
        Ok(())
    }
}

impl Attacher {
    fn hook(
        &mut self,
        index: u32,
        hooked: &HookedInterface,
        programs: &mut Programs,
        pins: &PinDir,
        known: &mut Known,
        report: &mut TcReport,
    ) -> Result<()> {
        let may_advance = hooked.role == Role::Uplink || known.may_advance();
        for point in Point::both(index) {
            let hook = || format!("{} of {}", hook(point.direction).name, hooked.name);
            let shadowed = || format!("{} is shadowed by another program", hook());
            match self
                .place(point, programs, pins, may_advance)
                .with_context(|| format!("cannot hook {}", hook()))?
            {
                Placement::Restored if known.was_hooked => {
                    report.repairs.push(format!("attached again: {}", hook()))
                }
                Placement::Advanced => {
                    known.note_advance();
                    report.repairs.push(format!(
                        "{} was shadowed by another program, and runs first again",
                        hook()
                    ))
                }
                Placement::Overtaken if hooked.role == Role::Uplink => {
                    report.failure.get_or_insert_with(shadowed);
                }
                Placement::Overtaken => report.warnings.push(format!(
                    "{}, and is mended less and less often; have that one attach after ours",
                    shadowed()
                )),
                Placement::Preceded => {
                    report.warnings.push(format!("another filter runs before ours on {}", hook()))
                }
                Placement::First | Placement::Restored => {}
            }
        }
        Ok(())
    }

    fn place(
        &mut self,
        point: Point,
        programs: &mut Programs,
        pins: &PinDir,
        may_advance: bool,
    ) -> Result<Placement> {
        const MISSING: &str = "its program has no pin";
        let spec = hook(point.direction);
        let program = programs.get_mut(spec).context(MISSING)?;
        let tcx = match self {
            Self::Clsact(clsact) => {
                return clsact.place(point, &mut program.handle, program.id, may_advance);
            }
            Self::Tcx(tcx) => tcx,
        };
        // The first release's datapath has no stand-in.
        match (tcx.place(point, program, pins)?, programs.get_mut(stand_in(point.direction))) {
            (Placement::Overtaken, Some(stand_in)) if may_advance => {
                tcx.put_first(point, stand_in, pins)?;
                tcx.place(point, programs.get_mut(spec).context(MISSING)?, pins)?;
                Ok(Placement::Advanced)
            }
            (placement, _) => Ok(placement),
        }
    }
}
