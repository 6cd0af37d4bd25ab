//! Writes and audits tables that this agent has made, and so knows the contents of.

use std::io;

use anyhow::{Context as _, Result};
use proxy_common::{Backend, Frontend, Set};

use super::{
    audit::Audit,
    backlog::Backlog,
    grace::{Grace, Ticket},
    kernel::Tables,
    writer::{Capacity, Store, WriteError, Writer},
};
use crate::{host::topology::Topology, plan::Plan};

pub struct Keeper {
    writer: Writer,
    audit: Audit,
    grace: Grace,
    /// Without that map, a frontend with session affinity has to wait for an install.
    pub has_affinity: bool,
}

impl Keeper {
    /// Writes everything into empty tables, and reads it all back.
    pub fn fill(
        tables: &mut Tables,
        mut grace: Grace,
        plan: &Plan,
        topology: &Topology,
        generation: u64,
    ) -> Result<Self> {
        let mut writer = Writer::new(tables.capacity());
        writer.fill(&mut Writable { tables, grace: &mut grace }, plan)?;
        tables.node.follow(topology)?;
        follow_peers(tables, topology)?;
        tables.node.health_ports.write(plan.health_ports())?;
        tables.node.service_options.write(plan.service_options())?;
        tables.add_canary().context("cannot add the canary's frontend")?;
        tables.commit(generation);
        Audit::whole(&mut writer.slots, tables).context("the new tables fail their audit")?;
        Ok(Self { writer, audit: Audit::default(), grace, has_affinity: false })
    }

    /// Writes the backlog as one generation. What fails stays in it, and the rest goes on.
    pub fn write(
        &mut self,
        tables: &mut Tables,
        plan: &Plan,
        topology: &Topology,
        backlog: &mut Backlog,
    ) -> Result<(), WriteError> {
        // First, so that a new Service's first client is served as its annotations ask.
        let wanted = backlog.has_node().then(|| plan.service_options());
        let changed = wanted.filter(|wanted| *wanted != tables.node.service_options.written);
        let has_new_options = changed.is_some();
        let options = changed.map_or(Ok(()), |wanted| tables.node.service_options.write(wanted));
        let must_wait = |frontend: &Frontend, _: &mut _| {
            !self.has_affinity
                && plan.target(frontend).is_some_and(|it| it.policy.affinity_seconds != 0)
        };
        let waiting = Vec::from_iter(backlog.frontends.extract_if(must_wait));
        let before = backlog.frontends();
        let mut written =
            self.writer.write(&mut Writable { tables, grace: &mut self.grace }, plan, backlog);
        // A UDP flow looks at its backend and its way again in each generation.
        if backlog.frontends() < before || has_new_options {
            tables.commit(tables.generation() + 1);
        }
        self.grace.hasten();
        if !waiting.is_empty() {
            backlog.frontends.extend(waiting);
            written = written.and(Err(WriteError::Full));
        }
        if backlog.has_node() {
            tables.node.follow(topology)?;
            if follow_peers(tables, topology)? {
                tables.commit(tables.generation() + 1);
            }
            // Load balancers must not hear of a backend before it is in the tables.
            if written.is_ok() {
                tables.node.health_ports.write(plan.health_ports())?;
                options?;
                backlog.node = None;
            }
        }
        written
    }

    /// Only the agent that made the tables may, since no other knows when to end their ejections.
    pub fn renew_ejections(&self, tables: &mut Tables) {
        tables.renew_lease();
    }

    /// Compares the next part of the tables with what was written. The error is the damage found.
    pub fn audit_step(&mut self, tables: &mut Tables) -> Result<()> {
        self.audit.step(&mut self.writer.slots, tables).inspect_err(|_| tables.mark_damaged())
    }

    pub fn used(&self) -> Capacity {
        self.writer.used()
    }
}

fn follow_peers(tables: &mut Tables, topology: &Topology) -> Result<bool, WriteError> {
    topology.peers.as_ref().map_or(Ok(false), |peers| tables.node.peers.follow(peers))
}

struct Writable<'a> {
    tables: &'a mut Tables,
    grace: &'a mut Grace,
}

impl Store for Writable<'_> {
    fn insert(&mut self, frontend: &Frontend, index: u32) -> io::Result<()> {
        self.tables.insert(frontend, index)
    }

    fn remove(&mut self, frontend: &Frontend) -> io::Result<()> {
        self.tables.remove(frontend)
    }

    fn store_backends(&mut self, offset: u32, backends: &[Backend]) {
        self.tables.backends.store(offset, backends);
    }

    fn store_set(&mut self, index: u32, set: Set) {
        self.tables.sets.store(index, &[set]);
    }

    fn ticket(&mut self) -> Ticket {
        self.grace.ticket()
    }

    fn has_passed(&self, ticket: Ticket) -> bool {
        self.grace.has_passed(ticket)
    }

    fn wait(&mut self) -> io::Result<()> {
        self.grace.wait()
    }
}
