//! Open connections, counted for each client, Service or backend.

use std::{cmp::Reverse, collections::HashMap};

use clap::ValueEnum;
use serde::Serialize;

use super::row::Row;
use crate::{
    cli::output::{Page, named},
    datapath::FlowLimit,
};

/// In text. A flood can have a client for each flow.
const SHOWN: usize = 20;

#[derive(Clone, Copy, ValueEnum)]
pub enum Grouping {
    Client,
    Service,
    Backend,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Group {
    /// An address, a Service or a backend.
    name: String,
    pod: Option<String>,
    connections: u32,
    /// Those of them on the packet path.
    in_flow_table: u32,
    /// The flows that have closed and not yet expired. They give way to new ones.
    closed: u32,
}

pub struct Tally {
    grouping: Grouping,
    groups: HashMap<String, Group>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Summary {
    warning: Option<String>,
    flow_limit: u32,
    groups: Vec<Group>,
    #[serde(skip)]
    grouping: Grouping,
}

impl Tally {
    pub fn new(grouping: Grouping) -> Self {
        Self { grouping, groups: HashMap::new() }
    }

    pub fn add(&mut self, row: &Row) {
        let (name, pod) = match self.grouping {
            Grouping::Client => (row.client.ip().to_string(), &row.client_pod),
            Grouping::Service => (row.service.as_ref().unwrap_or(&row.frontend).clone(), &None),
            Grouping::Backend => (row.backend.to_string(), &row.backend_pod),
        };
        let shown = named(&name, &[pod.as_deref()]);
        let new = || Group { name, pod: pod.clone(), ..Group::default() };
        let group = self.groups.entry(shown).or_insert_with(new);
        if row.is_closed() {
            group.closed += 1;
        } else {
            group.connections += 1;
            group.in_flow_table += u32::from(row.is_in_flow_table());
        }
    }

    pub fn finish(self, FlowLimit(flow_limit): FlowLimit) -> Summary {
        let mut groups = Vec::from_iter(self.groups);
        groups.sort_by(|(a, this), (b, that)| {
            (Reverse(this.connections + this.closed), a)
                .cmp(&(Reverse(that.connections + that.closed), b))
        });
        let crowding = groups.iter().find(|(_, group)| group.in_flow_table > flow_limit / 2);
        let warning = crowding.map(|(name, Group { in_flow_table, .. })| {
            format!("{name} has {in_flow_table} of the {flow_limit} flows that this node can hold; limit its connections, or raise --max-flows")
        });
        let groups = groups.into_iter().map(|(_, group)| group).collect();
        Summary { warning, flow_limit, groups, grouping: self.grouping }
    }
}

impl Summary {
    pub fn has_warning(&self) -> bool {
        self.warning.is_some()
    }

    pub fn write(&self, page: &mut Page) {
        self.warning.iter().for_each(|warning| page.line(format!("WARN: {warning}")));
        let title = ["CLIENT", "SERVICE", "BACKEND"][self.grouping as usize];
        let row = |group: &Group| {
            let share = 100.0 * f64::from(group.in_flow_table + group.closed)
                / f64::from(self.flow_limit.max(1));
            let name = named(&group.name, &[group.pod.as_deref()]);
            [name, group.connections.to_string(), group.closed.to_string(), format!("{share:.0}%")]
        };
        let titles = [title, "OPEN", "CLOSED", "OF THE FLOW TABLE"].map(String::from);
        page.table(0, [titles].into_iter().chain(self.groups.iter().take(SHOWN).map(row)));
        if let Some(rest) = self.groups.get(SHOWN..).filter(|rest| !rest.is_empty()) {
            let connections: u32 = rest.iter().map(|group| group.connections).sum();
            page.line(format!("and {} more with {connections}, which --json lists", rest.len()));
        }
    }
}
