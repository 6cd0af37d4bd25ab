//! A sample as columns.

use proxy_common::Failure;

use super::{
    rates::Rates,
    sample::{BackendRow, Sample, ServiceRow},
};
use crate::cli::output::{Page, named};

const BAR: f64 = 20.0;

pub fn write(sample: &Sample, page: &mut Page) {
    let titles = ["SERVICE", "CONN/S", "FAILED/S", "FAILURES/S", "NOTES"].map(String::from);
    page.table(0, [titles].into_iter().chain(sample.services.iter().map(service)));
    if sample.services.is_empty() {
        page.line(format!(
            "No such Service had a new connection in {:.1} s. `socklb flows` lists the open ones.",
            sample.seconds
        ));
    }
    if !sample.backends.is_empty() {
        let titles =
            ["BACKEND", "CONN/S", "SHARE", "FAILED/S", "FAILURES/S", "STATE"].map(String::from);
        page.line("");
        page.table(0, [titles].into_iter().chain(sample.backends.iter().map(backend)));
    }
    sample.warnings.iter().for_each(|warning| page.section(format!("WARN: {warning}")));
}

/// All connections, all failures, and those by kind.
fn cells(rates: &Rates) -> [String; 3] {
    let rate = |count| if count == 0 { "0".into() } else { rates.of(count).max(0.1).to_string() };
    let kinds =
        Failure::ALL.into_iter().zip(rates.counts.failures).filter(|(_, count)| *count != 0);
    let kinds =
        kinds.map(|(kind, count)| format!("{} {}", rate(count), kind.as_str().replace('_', " ")));
    [rate(rates.counts.connections), rate(rates.counts.failed()), list(kinds)]
}

fn list(parts: impl Iterator<Item = String>) -> String {
    parts.reduce(|all, next| format!("{all}, {next}")).unwrap_or("-".into())
}

fn service(row: &ServiceRow) -> [String; 5] {
    let [connections, failed, kinds] = cells(&row.rates);
    let outliers = [(row.ejected, "ejected"), (row.failing, "failing")].into_iter();
    let outliers =
        outliers.filter(|(count, _)| *count != 0).map(|(count, state)| format!("{count} {state}"));
    let notes = list(outliers.chain(row.uneven.iter().map(|why| format!("uneven: {why}"))));
    let name = row.service.as_ref().or(row.frontend.as_ref()).cloned().unwrap_or("?".into());
    [name, connections, failed, kinds, notes]
}

fn backend(row: &BackendRow) -> [String; 6] {
    let [connections, failed, kinds] = cells(&row.rates);
    let bar = "#".repeat((row.share * BAR).ceil() as usize);
    [
        named(format!("{}/{}", row.backend, row.protocol), &[row.pod.as_deref()]),
        connections,
        format!("{:>3.0}% {bar}", 100.0 * row.share),
        failed,
        kinds,
        row.state
            .zip(row.evidence.as_ref())
            .map_or("-".into(), |(it, why)| format!("{}: {why}", it.as_str())),
    ]
}
