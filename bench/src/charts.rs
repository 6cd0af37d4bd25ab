//! The figures as SVG.

use std::ops::Range;

use anyhow::Result;
use plotters::{
    coord::{Shift, combinators::WithKeyPoints},
    prelude::*,
};

use crate::{
    figures::{Figure, Figures, Measure, Section},
    report::number,
    stage::Contender,
};

type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

const FONT: &str = "sans-serif";

/// Each chart that the figures have something for, with its file's name.
pub fn draw(figures: &Figures) -> Result<Vec<(&'static str, String)>> {
    let has = |section| figures.0.iter().any(|it| it.measure.section == section);
    let mut charts = Vec::new();
    if has(Section::Control) {
        let measures = [Measure::START, Measure::CHANGE, Measure::STEADY_MEMORY, Measure::CONNECT];
        let panels = |area: &Area| {
            area.split_evenly((2, 2))
                .iter()
                .zip(&measures)
                .try_for_each(|(area, it)| by_size(area, figures, it))
        };
        charts.push(("scaling.svg", svg(640, panels)?));
    }
    if has(Section::Traffic) {
        let caption = "socklb's rate over no proxy's";
        charts
            .push(("traffic.svg", svg(360, |it| ratios(it, figures, Section::Traffic, caption))?));
    }
    if has(Section::Edge) {
        let caption = "Outside clients: socklb's rate over nftables'";
        charts.push(("edge.svg", svg(760, |it| ratios(it, figures, Section::Edge, caption))?));
    }
    if has(Section::Soak) {
        charts.push(("soak.svg", svg(280, |area| soak(area, figures))?));
    }
    Ok(charts)
}

fn svg(height: u32, draw: impl FnOnce(&Area) -> Result<()>) -> Result<String> {
    let mut text = String::new();
    {
        let area = SVGBackend::with_string(&mut text, (900, height)).into_drawing_area();
        area.fill(&WHITE)?;
        draw(&area)?;
        area.present()?;
    }
    Ok(text)
}

/// They stay apart under colour blindness.
fn colour(contender: Contender) -> RGBColor {
    let colours = [
        (120, 120, 120),
        (0, 114, 178),
        (213, 94, 0),
        (204, 121, 167),
        (0, 158, 115),
        (230, 159, 0),
        (86, 180, 233),
    ];
    let (red, green, blue) = colours[contender as usize];
    RGBColor(red, green, blue)
}

fn tick(value: &f64) -> String {
    let text = number(*value);
    if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.').into() } else { text }
}

/// A short axis needs ticks between the powers of ten.
fn log_axis(range: Range<f64>) -> WithKeyPoints<LogCoord<f64>> {
    let steps: &[f64] = if range.end / range.start < 200.0 { &[1.0, 2.0, 5.0] } else { &[1.0] };
    let ticks = (-3..6).flat_map(|power| steps.iter().map(move |step| step * 10f64.powi(power)));
    let ticks = ticks.filter(|it| range.contains(it)).collect();
    range.log_scale().with_key_points(ticks)
}

/// On logarithmic axes. A cross marks a time limit that was exceeded.
fn by_size(area: &Area, figures: &Figures, measure: &Measure) -> Result<()> {
    let shown = || figures.0.iter().filter(|it| it.measure == *measure && it.fleet.services > 1);
    let point = |it: &Figure| {
        Some((f64::from(it.fleet.services), it.summary().map(|it| it.median).or(it.exceeded)?))
    };
    let range = |pick: fn((f64, f64)) -> f64| {
        let values = || shown().filter_map(point).map(pick);
        log_axis(values().fold(f64::MAX, f64::min) / 1.5..values().fold(0.0, f64::max) * 1.5)
    };
    let mut chart = ChartBuilder::on(area)
        .caption(format!("{}, {}", measure.name, measure.unit), (FONT, 18))
        .margin(12)
        .x_label_area_size(36)
        .y_label_area_size(48)
        .build_cartesian_2d(range(|it| it.0), range(|it| it.1))?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .x_desc("Services of 10 backends")
        .x_label_formatter(&tick)
        .y_label_formatter(&tick)
        .label_style((FONT, 14))
        .draw()?;
    for contender in Contender::ALL {
        let (over, within): (Vec<_>, Vec<_>) =
            shown().filter(|it| it.contender == contender).partition(|it| it.exceeded.is_some());
        let style = colour(contender).filled().stroke_width(2);
        chart.draw_series(over.into_iter().filter_map(point).map(|at| Cross::new(at, 6, style)))?;
        if !within.is_empty() {
            chart
                .draw_series(
                    LineSeries::new(within.into_iter().filter_map(point), style).point_size(3),
                )?
                .label(contender.to_string())
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
        }
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::UpperLeft).background_style(WHITE.mix(0.8));
    Ok(legend.label_font((FONT, 14)).draw()?)
}

/// socklb's rates over no proxy's, or for outside clients each mode's over nftables', with their quartiles.
fn ratios(area: &Area, figures: &Figures, section: Section, caption: &str) -> Result<()> {
    let rates = figures.0.iter().filter(|figure| {
        figure.measure.section == section
            && figure.measure.unit != "µs"
            && figure.contender.is_socklb()
    });
    let mut rows = Vec::from_iter(rates.filter_map(|figure| {
        let Figure { measure, fleet, contender, .. } = figure;
        Some(match section {
            Section::Edge => {
                let mode = if *contender == Contender::Socklb {
                    "stack".into()
                } else {
                    contender.to_string()
                };
                (*contender, format!("{}, {mode}", measure.name), figures.over_nftables(figure)?)
            }
            _ => (
                *contender,
                measure.name.to_string(),
                figures.ratio(measure, *fleet, Contender::NoProxy)?,
            ),
        })
    }));
    rows.sort_by(|a, b| (b.0, &b.1).cmp(&(a.0, &a.1)));
    let bounds = || rows.iter().flat_map(|(.., ratio)| ratio.quartiles);
    let mut chart = ChartBuilder::on(area)
        .caption(caption, (FONT, 18))
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(440)
        .build_cartesian_2d(
            bounds().fold(0.9, f64::min) - 0.02..bounds().fold(1.1, f64::max) + 0.02,
            -1..rows.len() as i32,
        )?;
    let name = |row: &i32| {
        rows.get(*row as usize).map(|(_, name, _)| name.to_string()).unwrap_or_default()
    };
    chart
        .configure_mesh()
        // With none, plotters overflows on an axis of integers.
        .max_light_lines(1)
        .light_line_style(TRANSPARENT)
        .y_labels(rows.len() + 2)
        .y_label_formatter(&name)
        .label_style((FONT, 14))
        .draw()?;
    chart.draw_series([PathElement::new([(1.0, -1), (1.0, rows.len() as i32)], BLACK)])?;
    for (row, (contender, _, ratio)) in (0..).zip(&rows) {
        let style = colour(*contender).filled().stroke_width(3);
        chart.draw_series([PathElement::new(ratio.quartiles.map(|it| (it, row)), style)])?;
        chart.draw_series([Circle::new((ratio.median, row), 4, style)])?;
    }
    Ok(())
}

fn soak(area: &Area, figures: &Figures) -> Result<()> {
    let series = |measure: &Measure| {
        figures
            .0
            .iter()
            .find(|it| it.measure == *measure)
            .map(|it| it.samples.clone())
            .unwrap_or_default()
    };
    let most = |values: &[f64]| values.iter().copied().fold(0.0, f64::max);
    let times = series(&Measure::SOAK_SECONDS);
    for (area, measure) in
        area.split_evenly((1, 2)).iter().zip([Measure::SOAK_RESIDENT, Measure::SOAK_MAPS])
    {
        let values = series(&measure);
        let mut chart = ChartBuilder::on(area)
            .caption(format!("{} under churn, {}", measure.name, measure.unit), (FONT, 18))
            .margin(12)
            .x_label_area_size(36)
            .y_label_area_size(48)
            .build_cartesian_2d(0.0..most(&times), 0.0..most(&values) * 1.3)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).x_desc("Seconds").x_label_formatter(&tick).y_label_formatter(&tick);
        mesh.label_style((FONT, 14)).draw()?;
        let style = colour(Contender::Socklb).stroke_width(2);
        chart.draw_series(LineSeries::new(times.iter().copied().zip(values), style))?;
    }
    Ok(())
}
