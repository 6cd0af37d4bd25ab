//! What was measured, and its statistics.

use std::borrow::Cow;

use serde_json::{Value, json};

use crate::{fleet::Fleet, kernel::ProgramTime, stage::Contender};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Control,
    Traffic,
    /// Outside clients' traffic, in each forwarding mode.
    Edge,
    /// Its samples are a series in time.
    Soak,
    Outage,
    /// What outlier detection adds, in microseconds.
    Observing,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Measure {
    pub section: Section,
    pub name: Cow<'static, str>,
    pub unit: &'static str,
}

impl Measure {
    pub const START: Self = Self::control("Start until every Service answers", "s");
    pub const OVERLAY_START: Self = Self::control("Start on VXLAN", "s");
    pub const JSON_LIST: Self = Self::control("The bare list as JSON", "s");
    pub const CHANGE: Self = Self::control("API write to new backend", "ms");
    pub const CHANGE_LAG: Self = Self::control("Bare watcher to new backend", "ms");
    pub const EVENT_TO_KERNEL: Self = Self::control("Event to kernel", "µs");
    pub const CHURN: Self = Self::control("Changes", "a second");
    pub const STEADY_MEMORY: Self = Self::control("Steady resident memory", "MiB");
    pub const ALL_MEMORY: Self = Self::control("Steady resident memory and all maps", "MiB");
    pub const COUNTED_TWICE: Self = Self::control("Of that, maps that are resident too", "MiB");
    pub const PEAK_MEMORY: Self = Self::control("Peak resident memory", "MiB");
    pub const HEAP: Self = Self::control("Heap and stacks", "MiB");
    pub const SERVICE_TABLES: Self = Self::control("Service tables", "MiB");
    pub const FLOW_TABLES: Self = Self::control("Flow tables", "MiB");
    pub const OTHER_MAPS: Self = Self::control("Other maps", "MiB");
    pub const IDLE_CPU: Self = Self::control("Idle CPU", "% of a core");
    pub const CONNECT: Self = Self::new(Section::Traffic, "connect() to a ClusterIP", "µs");
    pub const SOAK_SECONDS: Self = Self::new(Section::Soak, "Time", "s");
    pub const SOAK_CHANGES: Self = Self::new(Section::Soak, "Changes", "so far");
    pub const SOAK_RESIDENT: Self = Self::new(Section::Soak, "Resident memory", "MiB");
    pub const SOAK_MAPS: Self = Self::new(Section::Soak, "Maps", "MiB");
    pub const SOAK_DESCRIPTORS: Self = Self::new(Section::Soak, "Descriptors", "open");
    pub const SOAK_PINS: Self = Self::new(Section::Soak, "Maps, programs and links", "pinned");

    pub const fn new(section: Section, name: &'static str, unit: &'static str) -> Self {
        Self { section, name: Cow::Borrowed(name), unit }
    }

    const fn control(name: &'static str, unit: &'static str) -> Self {
        Self::new(Section::Control, name, unit)
    }

    pub fn named(section: Section, name: String, unit: &'static str) -> Self {
        Self { section, name: name.into(), unit }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Summary {
    pub median: f64,
    pub quartiles: [f64; 2],
    pub p99: f64,
}

impl Summary {
    pub fn of(samples: &[f64]) -> Option<Self> {
        let mut sorted = samples.to_vec();
        sorted.sort_by(f64::total_cmp);
        let last = sorted.len().checked_sub(1)?;
        let at = |share: f64| {
            let place = share * last as f64;
            let (below, above) = (sorted[place.floor() as usize], sorted[place.ceil() as usize]);
            below + (above - below) * place.fract()
        };
        Some(Self { median: at(0.5), quartiles: [at(0.25), at(0.75)], p99: at(0.99) })
    }

    fn json(self) -> Value {
        json!({"median": short(self.median), "quartiles": self.quartiles.map(short), "p99": short(self.p99)})
    }
}

/// Four digits.
fn short(value: f64) -> Option<f64> {
    format!("{value:.3e}").parse().ok()
}

pub struct Figure {
    pub measure: Measure,
    pub fleet: Fleet,
    pub contender: Contender,
    pub samples: Vec<f64>,
    /// The time limit, in the measure's unit, if some try did not end within it.
    pub exceeded: Option<f64>,
    /// The work of socklb's programs for each connection, round trip, write or datagram.
    pub in_programs: Vec<ProgramTime>,
}

impl Figure {
    /// `None` if the limit was exceeded, since the tries that ended would flatter it.
    pub fn summary(&self) -> Option<Summary> {
        Summary::of(&self.samples).filter(|_| self.exceeded.is_none())
    }

    /// Of the two figures' samples, round by round. A slow peer has fewer, and stands as its median.
    pub fn ratio(&self, other: &Self) -> Option<Summary> {
        let median = self.summary().and(other.summary())?.median;
        let is_paired = self.samples.len() == other.samples.len();
        let theirs = |round: usize| if is_paired { other.samples[round] } else { median };
        Summary::of(&Vec::from_iter(
            self.samples.iter().enumerate().map(|(round, it)| it / theirs(round)),
        ))
    }
}

#[derive(Default)]
pub struct Figures(pub Vec<Figure>);

impl Figures {
    pub fn add(&mut self, measure: Measure, fleet: Fleet, contender: Contender, sample: f64) {
        self.entry(measure, fleet, contender).samples.push(sample);
    }

    pub fn exceeded(&mut self, measure: Measure, fleet: Fleet, contender: Contender, limit: f64) {
        self.entry(measure, fleet, contender).exceeded = Some(limit);
    }

    pub fn entry(&mut self, measure: Measure, fleet: Fleet, contender: Contender) -> &mut Figure {
        let place = self.position(&measure, fleet, contender).unwrap_or_else(|| {
            let (samples, exceeded, in_programs) = Default::default();
            self.0.push(Figure { measure, fleet, contender, samples, exceeded, in_programs });
            self.0.len() - 1
        });
        &mut self.0[place]
    }

    pub fn get(&self, measure: &Measure, fleet: Fleet, contender: Contender) -> Option<&Figure> {
        self.position(measure, fleet, contender).map(|place| &self.0[place])
    }

    fn position(&self, measure: &Measure, fleet: Fleet, contender: Contender) -> Option<usize> {
        self.0
            .iter()
            .position(|it| (&it.measure, it.fleet, it.contender) == (measure, fleet, contender))
    }

    /// socklb's figure divided by the other's.
    pub fn ratio(&self, measure: &Measure, fleet: Fleet, other: Contender) -> Option<Summary> {
        self.get(measure, fleet, Contender::Socklb)?.ratio(self.get(measure, fleet, other)?)
    }

    pub fn over_nftables(&self, figure: &Figure) -> Option<Summary> {
        figure.ratio(self.get(&figure.measure, figure.fleet, Contender::Nftables)?)
    }

    pub fn json(&self) -> Value {
        let program = |it: &ProgramTime| json!({"hook": it.hook, "runs": short(it.runs), "microseconds": short(it.microseconds)});
        let json = |it: &Figure| {
            let mut json = json!({
                "measure": it.measure.name, "unit": it.measure.unit, "contender": it.contender.to_string(),
                "services": it.fleet.services, "backends": it.fleet.backends, "samples": it.samples.len(),
                "value": it.summary().map(Summary::json), "exceeded": it.exceeded,
                "programs": (!it.in_programs.is_empty()).then(|| Value::from_iter(it.in_programs.iter().map(program))),
                "socklbOverThis": (it.contender != Contender::Socklb)
                    .then(|| self.ratio(&it.measure, it.fleet, it.contender).map(Summary::json)),
                "overNftables": (it.measure.section == Section::Edge && it.contender.is_socklb())
                    .then(|| self.over_nftables(it).map(Summary::json)),
                "series": (it.measure.section == Section::Soak).then(|| Vec::from_iter(it.samples.iter().map(|it| short(*it)))),
            });
            json.as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|_, it| !it.is_null()));
            json
        };
        self.0.iter().map(json).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_pair_the_rounds_and_a_peer_over_its_limit_has_none() {
        let (fleet, mut figures) = (Fleet::of_tens(1), Figures::default());
        for (ours, theirs) in [(1.0, 1.0), (20.0, 10.0), (6.0, 2.0)] {
            figures.add(Measure::START, fleet, Contender::Socklb, ours);
            figures.add(Measure::START, fleet, Contender::Nftables, theirs);
        }
        let ratio = figures.ratio(&Measure::START, fleet, Contender::Nftables).unwrap();
        assert_eq!((ratio.median, ratio.quartiles), (2.0, [1.5, 2.5]));

        figures.exceeded(Measure::START, fleet, Contender::Nftables, 300.0);
        assert_eq!(figures.ratio(&Measure::START, fleet, Contender::Nftables), None);
        assert!(crate::report::tables(&figures).contains("| over 300 |"));
    }
}
