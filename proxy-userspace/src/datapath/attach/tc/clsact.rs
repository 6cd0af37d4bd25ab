//! Hooks as clsact filters, for kernels without tcx. A filter needs no pin, and the qdisc is
//! shared with other tools, so it is never removed.
//!
//! BPF filters of one priority run newest first. To pass another, ours is added again under its
//! second handle, and only then is the old one removed.
//!
//! aya adds, replaces and deletes the filters. It has no query that lists them, or the qdiscs.

use std::{io, mem};

use anyhow::{Result, bail};
use aya::programs::{
    self, Link as _,
    tc::{self, NlOptions, SchedClassifierLink, TcAttachOptions},
};
use proxy_common::Direction;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::point::{Placement, Point, attach_errno, classifier, is_gone};
use crate::{
    datapath::bpf::error::tc_errno,
    host::netlink::{Attributes, Netlink},
};

/// "slb", and a digit. Any release's filters have the first three bytes, and [`NAME_PREFIX`].
const HANDLES: [u32; 2] = [0x736c_6231, 0x736c_6232];
const NAME_PREFIX: &str = "socklb_";
const QDISC_PARENT: u32 = 0xffff_fff1;
const INGRESS_PARENT: u32 = 0xffff_fff2;
const EGRESS_PARENT: u32 = 0xffff_fff3;
const ALL_PROTOCOLS: u16 = (libc::ETH_P_ALL as u16).to_be();
const BPF_NAME: u16 = 7;
const BPF_ID: u16 = 11;

/// The kernel's `tcmsg`.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct Head {
    family: u32,
    index: u32,
    handle: u32,
    parent: u32,
    /// A filter's priority, and then its protocol.
    info: u32,
}

/// What names a filter on its hook.
#[derive(Clone, Copy, PartialEq, Eq)]
struct FilterId {
    priority: u16,
    handle: u32,
}

impl FilterId {
    /// aya deletes the filter when this is dropped.
    fn link(self, point: Point) -> io::Result<SchedClassifierLink> {
        SchedClassifierLink::attached(
            &point.interface_name()?,
            point.attach_type(),
            self.priority,
            self.handle.into(),
            None,
        )
    }
}

struct Filter {
    id: FilterId,
    is_bpf: bool,
    is_ours: bool,
    /// A priority holds filters of one kind and protocol, so ours cannot share this one's.
    excludes_us: bool,
    program: Option<u32>,
}

pub struct Clsact(Netlink);

impl Clsact {
    pub fn open() -> io::Result<Self> {
        Netlink::open(0).map(Self)
    }

    pub fn is_hooked(&mut self, index: u32) -> bool {
        Point::both(index)
            .into_iter()
            .any(|point| self.filters(point).is_ok_and(|all| all.iter().any(|it| it.is_ours)))
    }

    pub fn programs(&mut self, point: Point) -> io::Result<Vec<u32>> {
        Ok(self.filters(point)?.iter().filter_map(|it| it.program).collect())
    }

    pub fn place(
        &mut self,
        point: Point,
        program: &mut programs::Program,
        program_id: u32,
        may_advance: bool,
    ) -> Result<Placement> {
        let filters = self.filters(point)?;
        let is_open = |&priority: &u16| {
            !filters.iter().any(|it| it.id.priority == priority && it.excludes_us)
        };
        let priority = (1..=u16::MAX).find(is_open).unwrap_or(1);
        let (ahead, reachable) =
            filters.split_at(filters.partition_point(|it| it.id.priority < priority));

        let first = reachable.first().filter(|it| it.is_ours && it.id.priority == priority);
        let (handle, placement) = match (first, reachable.iter().find(|it| it.is_ours)) {
            (Some(first), _) if first.program == Some(program_id) => {
                (first.id.handle, Placement::First)
            }
            (Some(first), _) => (first.id.handle, Placement::Restored),
            (None, Some(ours)) if !may_advance && ours.program == Some(program_id) => {
                return Ok(Placement::Overtaken);
            }
            (None, Some(ours)) if ours.id.handle == HANDLES[0] => (HANDLES[1], Placement::Advanced),
            (None, Some(_)) => (HANDLES[0], Placement::Advanced),
            (None, None) => (HANDLES[0], Placement::Restored),
        };
        let id = FilterId { priority, handle };
        if placement != Placement::First {
            self.ensure_qdisc(point)?;
            put(point, id, program, reachable.iter().any(|it| it.is_ours && it.id == id))?;
        }
        for stale in reachable.iter().filter(|it| it.is_ours && it.id != id) {
            delete(point, stale.id)?;
        }
        match ahead.iter().find(|it| it.is_bpf) {
            Some(theirs) => bail!(
                "it is shadowed by a BPF filter that holds priority {} for one protocol; give that filter a higher number, or protocol all",
                theirs.id.priority
            ),
            None if placement == Placement::First && !ahead.is_empty() => Ok(Placement::Preceded),
            None => Ok(placement),
        }
    }

    pub fn remove(&mut self, point: Point) -> io::Result<()> {
        self.filters(point)?
            .iter()
            .filter(|it| it.is_ours)
            .try_for_each(|ours| delete(point, ours.id))
    }

    /// In the order in which they run.
    fn filters(&mut self, point: Point) -> io::Result<Vec<Filter>> {
        let read = |head: Head, attributes: Attributes<'_>| {
            let (is_bpf, options) =
                (attributes.text(libc::TCA_KIND) == "bpf", attributes.nested(libc::TCA_OPTIONS));
            // Each priority is announced by an entry with no handle. Only chain 0 runs by itself.
            let is_live = head.handle != 0
                && attributes.value(libc::TCA_CHAIN).is_none_or(|chain: u32| chain == 0);
            is_live.then(|| Filter {
                id: FilterId { priority: (head.info >> 16) as u16, handle: head.handle },
                is_bpf,
                is_ours: is_bpf
                    && head.handle >> 8 == HANDLES[0] >> 8
                    && options.text(BPF_NAME).starts_with(NAME_PREFIX),
                excludes_us: !is_bpf || head.info as u16 != ALL_PROTOCOLS,
                program: options.value(BPF_ID),
            })
        };
        let parent =
            if point.direction == Direction::Ingress { INGRESS_PARENT } else { EGRESS_PARENT };
        self.0.dump(
            libc::RTM_GETTFILTER,
            &Head { index: point.index, parent, ..Head::default() },
            &[],
            read,
        )
    }

    fn ensure_qdisc(&mut self, point: Point) -> Result<()> {
        match tc::qdisc_add_clsact(&point.interface_name()?).map_err(tc_errno) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("the kernel has no clsact qdisc; load the sch_ingress and cls_bpf modules")
            }
            made => return Ok(made?),
        }
        let kind = |qdisc: Head, attributes: Attributes<'_>| {
            (qdisc.index == point.index && qdisc.parent == QDISC_PARENT)
                .then(|| attributes.text(libc::TCA_KIND))
        };
        let kinds = self.0.dump(libc::RTM_GETQDISC, &Head::default(), &[], kind)?;
        if kinds.iter().any(|kind| kind != "clsact") {
            bail!(
                "it has an ingress qdisc, which has no egress side; use clsact in its place, or Linux 6.6 or later"
            );
        }
        Ok(())
    }
}

/// Adds the filter, or if it `exists`, replaces its program atomically.
fn put(
    point: Point,
    id: FilterId,
    program: &mut programs::Program,
    exists: bool,
) -> io::Result<()> {
    let link = if exists {
        let program = classifier(program)?;
        let replaced = program.attach_to_link(id.link(point)?);
        replaced.and_then(|link| program.take_link(link)).map_err(attach_errno)?
    } else {
        let options = NlOptions { priority: id.priority, handle: id.handle.into(), classid: None };
        point.attach(program, TcAttachOptions::Netlink(options))?
    };
    // The filter must outlive the agent. Its link owns nothing else.
    mem::forget(link);
    Ok(())
}

fn delete(point: Point, id: FilterId) -> io::Result<()> {
    match id.link(point).and_then(|link| link.detach().map_err(attach_errno)) {
        Err(error) if is_gone(&error) || error.kind() == io::ErrorKind::NotFound => Ok(()),
        deleted => deleted,
    }
}
