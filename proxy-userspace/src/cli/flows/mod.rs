mod row;
mod tally;

use anyhow::Result;
use clap::Args;
use proxy_common::Set;

use self::{
    row::{Row, Services},
    tally::{Grouping, Tally},
};
use super::{
    flags::{FILTER, Pins},
    output::{Format, Found, Page, remark},
};
use crate::{
    datapath::Inspection,
    host::{clock, descriptors},
    survey::{
        names::Names,
        selection::{Filter, Selection},
        sockets,
    },
};

/// Columns are as wide as this many rows need.
const ROWS_AT_ONCE: usize = 1000;

/// List the open connections to Services, on both paths
#[derive(Args)]
#[command(after_help = "\
Examples:
  socklb flows default/web
  socklb flows --by client

Exit codes: 0 listed, 1 cannot read the kernel, 2 usage, 5 the list is not whole, no Service or pod has that name,
or under --by, one has over half of the flow table")]
pub struct Flows {
    /// Only this Service or pod, or where the frontend, backend or client has this address or port
    #[arg(value_name = FILTER)]
    filter: Option<Filter>,

    /// Count them for each of these, most first
    #[arg(long, value_name = "COLUMN")]
    by: Option<Grouping>,

    /// Also the packet path's flows that have closed, and not yet expired
    #[arg(long)]
    all: bool,

    #[command(flatten)]
    pins: Pins,
    #[command(flatten)]
    format: Format,
}

impl Flows {
    pub fn execute(self) -> Result<Found> {
        let datapath = Inspection::require(&self.pins.pin_dir)?;
        let (gaps, is_crowded) = match self.by {
            Some(grouping) => {
                let mut tally = Tally::new(grouping);
                let gaps = self.list(&datapath, |row| {
                    tally.add(&row);
                    Ok(())
                })?;
                let summary = tally.finish(datapath.flows()?.1);
                self.format.show(&summary, tally::Summary::write)?;
                (gaps, summary.has_warning())
            }
            None => (self.stream(&datapath)?, false),
        };
        gaps.iter().for_each(|gap| remark(format!("WARN: the list is not whole: {gap}")));
        Ok(Found::trouble_if(is_crowded || !gaps.is_empty()))
    }

    fn stream(&self, datapath: &Inspection) -> Result<Vec<String>> {
        let (mut page, mut widths, mut waiting) = (Page::default(), Default::default(), 0);
        let mut rows = Vec::from_iter((!self.format.json).then(|| Row::TITLES.map(String::from)));
        let gaps = self.list(datapath, |row| {
            if self.format.json {
                page.json(&row)?;
            } else {
                rows.push(row.cells());
            }
            waiting = (waiting + 1) % ROWS_AT_ONCE;
            if waiting != 0 {
                return Ok(());
            }
            page.widening_table(0, &mut widths, rows.drain(..));
            page.flush()
        })?;
        page.widening_table(0, &mut widths, rows);
        page.flush().map(|()| gaps)
    }

    /// Returns why some may be missing.
    fn list(
        &self,
        datapath: &Inspection,
        mut visit: impl FnMut(Row) -> Result<()>,
    ) -> Result<Vec<String>> {
        let mut names = Names::load(datapath);
        let selection = Selection::new(self.filter.clone(), datapath, &mut names)?;
        let (services, mut gaps) = (Services(datapath.service_ports()?), Vec::new());
        names.lack().inspect(|cause| remark(format!("WARN: names are unknown: {cause}")));

        let namespaces = names.local().workloads.namespaces.clone();
        let refused = sockets::list(&namespaces, &datapath.sockets()?, |socket| {
            let (local, peer) = (names.local(), socket.peer);
            let pod = local.pod(socket.namespace, local.workloads.cgroup_of(socket.process));
            let service = services.key(&peer.frontend);
            let ends = [socket.local, peer.frontend.socket_addr(), peer.backend.socket_addr()];
            if !selection.has(service, ends)
                && !selection.has_client(socket.namespace.netns, pod.as_deref())
            {
                return Ok(());
            }
            visit(Row::of_socket(&socket, pod, service, &mut names))
        })?;
        if let Err(cause) = descriptors::can_borrow("this command") {
            gaps.push(format!("sockets are missing, because {cause}; run it as root on the node"));
        } else if !names.sees_pods() {
            gaps.push(
                "pods' sockets are missing, because the node's cgroups are not mounted here".into(),
            );
        } else if refused != 0 {
            gaps.push(format!(
                "{refused} sockets could not be looked at; run it as root on the node"
            ));
        }

        let is_steady = datapath.list_flows(|flow| {
            let is_wanted = self.all || self.by.is_some() || !flow.state.phase.is_closed();
            let Some(ends) = row::ends(flow).filter(|_| is_wanted) else { return Ok(()) };
            let service = match flow.service_port {
                0 => services.key(&flow.dialled().frontend()),
                port => Set::service(port),
            };
            if !selection.has(service, ends) {
                return Ok(());
            }
            visit(Row::of_flow(flow, ends, service, clock::monotonic_seconds(), &mut names))
        })?;
        gaps.extend(
            (!is_steady).then(|| "the flow table was being resized; run this again".into()),
        );
        Ok(gaps)
    }
}
