//! The figures as Markdown tables.

use crate::{
    figures::{Figure, Figures, Measure, Section, Summary},
    fleet::Fleet,
    stage::Contender::{self, Direct, Dsr, Iptables, Nftables, NoProxy, Socklb},
};

pub fn tables(figures: &Figures) -> String {
    let tables = [Section::Control, Section::Traffic].map(|section| comparison(figures, section));
    tables
        .into_iter()
        .chain([
            edge(figures),
            hashing(figures),
            soak(figures),
            outage(figures),
            observing(figures),
        ])
        .flatten()
        .collect::<Vec<_>>()
        .join("\n")
}

/// Three digits.
pub fn number(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().position(|&least| value.abs() >= least).unwrap_or(3);
    format!("{value:.decimals$}")
}

fn table(head: &[&str], rows: Vec<Vec<String>>) -> Option<String> {
    let line = |cells: &[String]| format!("| {} |\n", cells.join(" | "));
    let top = format!("| {} |\n|{}\n", head.join(" | "), "---|".repeat(head.len()));
    (!rows.is_empty()).then(|| top + &String::from_iter(rows.iter().map(|row| line(row))))
}

fn cell(figures: &Figures, measure: &Measure, fleet: Fleet, contender: Contender) -> String {
    let is_compared = measure.section == Section::Traffic
        || [Measure::CHANGE, Measure::STEADY_MEMORY, Measure::PEAK_MEMORY].contains(measure);
    let is_over = |it| figures.get(it, fleet, contender).is_some_and(|it| it.exceeded.is_some());
    match figures.get(measure, fleet, contender) {
        Some(figure) => value(figure),
        None if is_compared
            && [Measure::START, Measure::OVERLAY_START, Measure::CHANGE].iter().any(is_over) =>
        {
            "timed out".into()
        }
        None => String::new(),
    }
}

fn value(figure: &Figure) -> String {
    match (figure.summary(), figure.exceeded) {
        (Some(spread), _) if figure.measure == Measure::EVENT_TO_KERNEL => {
            format!("{}, p99 {}", number(spread.median), number(spread.p99))
        }
        (Some(spread), _) => number(spread.median),
        (None, limit) => format!("over {}", number(limit.unwrap_or(f64::NAN))),
    }
}

fn program_time(figure: &Figure) -> Option<String> {
    let (runs, time) = figure
        .in_programs
        .iter()
        .map(|it| (it.runs, it.microseconds))
        .reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
    let connect = figure
        .in_programs
        .iter()
        .find(|it| it.hook == "connect4" && figure.measure == Measure::CONNECT);
    let connect = connect.map(|it| format!(", {:.1} of it in `connect4`", it.microseconds));
    Some(format!("{time:.1} in {runs:.0} runs{}", connect.unwrap_or_default()))
}

fn ratio(Summary { median, quartiles: [low, high], .. }: Summary) -> String {
    match (median < 0.1, low == high) {
        (true, true) => format!("1/{:.0}", median.recip()),
        (true, false) => {
            format!("1/{:.0} ({:.0}–{:.0})", median.recip(), high.recip(), low.recip())
        }
        (false, true) => format!("{median:.2}"),
        (false, false) => format!("{median:.2} ({low:.2}–{high:.2})"),
    }
}

fn comparison(figures: &Figures, section: Section) -> Option<String> {
    let mut rows: Vec<(&Measure, Fleet)> = Vec::new();
    for figure in figures.0.iter().filter(|figure| figure.measure.section == section) {
        if !rows.contains(&(&figure.measure, figure.fleet)) {
            let after = rows.iter().rposition(|(measure, _)| **measure == figure.measure);
            rows.insert(
                after.map_or(rows.len(), |place| place + 1),
                (&figure.measure, figure.fleet),
            );
        }
    }
    let mut head = vec!["", "Services × backends", "No proxy", "socklb", "nftables", "iptables"];
    head.extend(["÷ no proxy", "÷ nftables", "÷ iptables"]);
    head.extend((section == Section::Traffic).then_some("Our programs, µs"));
    let row = |(place, &(measure, fleet)): (usize, &(&Measure, Fleet))| {
        let is_repeated = place > 0 && rows[place - 1].0 == measure;
        let name =
            if is_repeated { String::new() } else { format!("{}, {}", measure.name, measure.unit) };
        let mut cells = vec![name, fleet.to_string()];
        cells.extend(Contender::ALL.map(|it| cell(figures, measure, fleet, it)));
        cells.extend(
            [NoProxy, Nftables, Iptables]
                .map(|it| figures.ratio(measure, fleet, it).map(ratio).unwrap_or_default()),
        );
        cells.extend(figures.get(measure, fleet, Socklb).and_then(program_time));
        cells
    };
    table(&head, rows.iter().enumerate().map(row).collect())
}

fn edge(figures: &Figures) -> Option<String> {
    let all = figures.0.iter().filter(|it| it.measure.section == Section::Edge);
    let mut measures = Vec::from_iter(all.map(|it| (&it.measure, it.fleet)));
    measures.dedup();
    let row = |(measure, fleet): (&Measure, Fleet)| {
        let mut cells = vec![format!("{}, {}", measure.name, measure.unit)];
        let contenders = [NoProxy, Socklb, Direct, Dsr, Nftables, Iptables];
        cells.extend(contenders.map(|it| cell(figures, measure, fleet, it)));
        cells.extend([Socklb, Direct, Dsr].map(|it| {
            let figure = figures.get(measure, fleet, it);
            figure.and_then(|it| figures.over_nftables(it)).map(ratio).unwrap_or_default()
        }));
        cells
    };
    let mut head = vec!["", "No node between", "stack", "direct", "dsr", "nftables", "iptables"];
    head.extend(["stack ÷ nftables", "direct ÷ nftables", "dsr ÷ nftables"]);
    table(&head, measures.into_iter().map(row).collect())
}

fn hashing(figures: &Figures) -> Option<String> {
    let row = |hashed: &Figure| {
        let random = cell(figures, &hashed.measure, hashed.fleet, Socklb);
        vec![
            format!("{}, {}", hashed.measure.name, hashed.measure.unit),
            hashed.fleet.to_string(),
            random,
            value(hashed),
        ]
    };
    let hashed = figures.0.iter().filter(|it| it.contender == Contender::SourceHash);
    table(&["", "Services × backends", "random", "source-hash"], hashed.map(row).collect())
}

fn soak(figures: &Figures) -> Option<String> {
    let row = |it: &Figure| {
        let at =
            |tenths: usize| number(it.samples[(it.samples.len() * tenths / 10).saturating_sub(1)]);
        vec![format!("{}, {}", it.measure.name, it.measure.unit), at(1), at(5), at(10)]
    };
    let series = figures.0.iter().filter(|it| it.measure.section == Section::Soak);
    table(&["", "Early", "Halfway", "At the end"], series.map(row).collect())
}

/// A section's figures, which come in pairs.
fn pairs(figures: &Figures, section: Section, contender: Contender) -> Vec<[&Figure; 2]> {
    let all =
        figures.0.iter().filter(|it| it.measure.section == section && it.contender == contender);
    Vec::from_iter(all).as_chunks().0.to_vec()
}

fn outage(figures: &Figures) -> Option<String> {
    let [ours, theirs] = [Socklb, Nftables].map(|it| pairs(figures, Section::Outage, it));
    let cell =
        |[tried, failed]: [&Figure; 2]| format!("{} of {}", failed.samples[0], tried.samples[0]);
    let row = |(ours, theirs): ([&Figure; 2], [&Figure; 2])| {
        let times = theirs[1].samples[0] / ours[1].samples[0];
        let times = if times.is_finite() { format!("{times:.0}") } else { String::new() };
        vec![ours[0].measure.name.to_string(), cell(ours), cell(theirs), times]
    };
    table(
        &["Failed", "socklb", "nftables", "Times fewer"],
        ours.into_iter().zip(theirs).map(row).collect(),
    )
}

fn observing(figures: &Figures) -> Option<String> {
    let row = |[without, added]: [&Figure; 2]| {
        let Summary { median, quartiles: [low, high], .. } = added.summary()?;
        Some(vec![
            without.measure.name.to_string(),
            value(without),
            format!("{median:.2} ({low:.2} to {high:.2})"),
        ])
    };
    let rows = pairs(figures, Section::Observing, Socklb).into_iter().filter_map(row);
    table(&["", "Without, µs", "Added, µs"], rows.collect())
}
