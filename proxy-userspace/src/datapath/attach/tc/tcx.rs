//! Hooks as pinned tcx links, from Linux 6.6. They run before any clsact filter.

use std::{
    collections::{BTreeMap, HashSet},
    io,
    path::{Path, PathBuf},
};

use anyhow::Result;
use aya::programs::{self, LinkOrder, tc::TcAttachOptions};
use aya_obj::generated::bpf_attach_type::{BPF_TCX_EGRESS, BPF_TCX_INGRESS};
use proxy_common::Direction;

use super::point::{LOOPBACK, Placement, Point, hook};
use crate::datapath::bpf::{
    link::Link,
    pins::{self, INTERFACES, PinDir},
    program::Program,
    sys::{self, Target},
};

pub struct Tcx {
    links: BTreeMap<Point, Link>,
}

impl Tcx {
    pub fn is_available() -> bool {
        programs(Point { index: LOOPBACK, direction: Direction::Ingress }).is_ok()
    }

    pub fn adopt(pins: &PinDir) -> Self {
        let open = |path: PathBuf| Some((point_of(&path)?, Link::open(&path).ok()?));
        Self { links: pinned(pins).filter_map(open).collect() }
    }

    pub fn interfaces(&self) -> Vec<u32> {
        self.links.keys().map(|point| point.index).collect()
    }

    pub fn place(
        &mut self,
        point: Point,
        program: &mut Program,
        pins: &PinDir,
    ) -> io::Result<Placement> {
        let chain = programs(point)?;
        match chain.iter().position(|&id| id == program.id) {
            Some(0) => return Ok(Placement::First),
            // The kernel allows a program only once in a chain.
            Some(_) => return Ok(Placement::Overtaken),
            None => {}
        }
        let is_first = |link: &&Link| {
            link.attachment().is_ok_and(|found| {
                found.target == Some(point.index.into()) && chain.first() == Some(&found.program_id)
            })
        };
        if let Some(link) = self.links.get(&point).filter(is_first) {
            return link.update(program.fd()?).map(|()| Placement::Restored);
        }
        self.put_first(point, program, pins).map(|()| Placement::Restored)
    }

    /// Attaches `program` ahead of all others, and then removes the link that we had there.
    pub fn put_first(
        &mut self,
        point: Point,
        program: &mut Program,
        pins: &PinDir,
    ) -> io::Result<()> {
        let mut fresh = attach(point, &mut program.handle)?;
        // If this fails, the check of the pins says so.
        let _ = pins.ensure(&mut fresh, &pin(pins, point));
        self.links.insert(point, fresh).map_or(Ok(()), |old| old.detach())
    }

    pub fn remove(&mut self, point: Point, pins: &PinDir) -> Result<()> {
        if let Some(link) = self.links.get(&point) {
            link.remove(&pin(pins, point))?;
            self.links.remove(&point);
        }
        Ok(())
    }

    /// Goes by the names alone, since there are two for each pod.
    pub fn restore_pins(&mut self, pins: &PinDir) -> Result<usize> {
        let present: HashSet<_> = pinned(pins).collect();
        let links = self.links.iter_mut().map(|(&point, link)| (pin(pins, point), link));
        pins.ensure_all(links.filter(|(path, _)| !present.contains(path)))
    }
}

/// The program goes ahead of all others.
pub fn attach(point: Point, program: &mut programs::Program) -> io::Result<Link> {
    Link::from_tcx(point.attach(program, TcAttachOptions::TcxOrder(LinkOrder::first()))?)
}

pub fn programs(point: Point) -> io::Result<Vec<u32>> {
    let kind = if point.direction == Direction::Ingress { BPF_TCX_INGRESS } else { BPF_TCX_EGRESS };
    match sys::attached_programs(Target::Interface(point.index), kind) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        chain => chain,
    }
}

fn pin(pins: &PinDir, point: Point) -> PathBuf {
    pins.path().join(INTERFACES).join(format!("{}-{}", point.index, hook(point.direction).name))
}

fn point_of(pin: &Path) -> Option<Point> {
    let (index, name) = pin.file_name()?.to_str()?.split_once('-')?;
    Point::both(index.parse().ok()?).into_iter().find(|point| hook(point.direction).name == name)
}

/// Whether this release would give a link that name.
pub fn is_tcx_pin(pin: &Path) -> bool {
    point_of(pin).is_some()
}

fn pinned(pins: &PinDir) -> impl Iterator<Item = PathBuf> + use<> {
    pins::entries(&pins.path().join(INTERFACES))
}
