mod rates;
mod sample;
mod text;

use std::{
    io::{IsTerminal as _, stdout},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use clap::Args;

use self::sample::{Reading, Sample};
use super::{
    flags::{FILTER, Pins},
    output::{Format, Found, Page},
};
use crate::{
    control::{AgentReport, Query},
    datapath::{Inspection, TrafficMeter},
    survey::{
        names::Names,
        selection::{Filter, Selection},
    },
};

/// Show connections and failures a second, for each Service and for each backend of one
#[derive(Args)]
#[command(after_help = "\
Examples:
  socklb top
  socklb top default/web

Exit codes: 0 nothing failed, 1 cannot read the kernel, 2 usage, 5 something failed or does not answer,
or no Service or pod has that name")]
pub struct Top {
    /// Only this Service, or those with this pod, address or port among their frontends and backends
    #[arg(value_name = FILTER)]
    filter: Option<Filter>,

    /// How long each sample is
    #[arg(long, value_name = "DURATION", default_value = "2s", value_parser = interval)]
    interval: Duration,

    /// Print one sample, even on a terminal
    #[arg(long)]
    once: bool,

    #[command(flatten)]
    pins: Pins,
    #[command(flatten)]
    format: Format,
}

fn interval(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(100)..=TrafficMeter::LONGEST_INTERVAL;
    let interval = humantime::parse_duration(text).ok().filter(|it| allowed.contains(it));
    interval.ok_or("give a time from 100ms to 1m, such as 5s")
}

impl Top {
    pub fn execute(self) -> Result<Found> {
        let (pin_dir, mut meter) = (&self.pins.pin_dir, TrafficMeter::default());
        let datapath = Inspection::require(pin_dir)?;
        datapath.require_watching("top")?;
        let mut names = Names::load(&datapath);
        let selection = Selection::new(self.filter, &datapath, &mut names)?;
        let refreshes = stdout().is_terminal() && !self.once && !self.format.json;
        meter.read(pin_dir, self.interval)?;
        let mut began = Instant::now();
        loop {
            thread::sleep(self.interval.saturating_sub(began.elapsed()));
            let traffic = meter.read(pin_dir, self.interval)?;
            let length = std::mem::replace(&mut began, Instant::now()).elapsed();
            let report = names.agent.ask::<AgentReport>(&Query::Report);
            // An install may have replaced the tables.
            let datapath = Inspection::require(pin_dir)?;
            let reading = Reading {
                traffic,
                length,
                targets: datapath.targets()?,
                datapath,
                outliers: report.map(|report| report.outliers),
            };
            let sample = Sample::new(&reading, &selection, &mut names);
            if !refreshes {
                self.format.show(&sample, text::write)?;
                return Ok(Found::trouble_if(sample.has_trouble()));
            }
            let mut page = Page::default();
            text::write(&sample, &mut page);
            page.fill_screen()?;
        }
    }
}
