//! Results as a table for people. Columns have fixed widths, so that a row can be shown as soon as it is known.

use std::io::{self, Write};

use itertools::Itertools;

use crate::{
    figures::{figure, show_bytes, show_rate, show_size, show_time},
    job::{Api, Test},
    record::{Figures, Placement, Record, SOFTWARE_NIC, Spread},
};

/// A heading, a width and a value.
type Cell = (&'static str, usize, String);

fn cells(record: &Record) -> Vec<Cell> {
    let Record { test, figures: ours, .. } = record;
    let time = |ns: Option<f64>| ns.map_or("-".into(), show_time);
    let mean = |figures: &Figures| show_time(figures.time_ns.median);
    let memory = |figures: &Figures| {
        let sizes = [("memory", Some(figures.memory_bytes)), ("shared", figures.shared_bytes)];
        sizes.into_iter().filter_map(|(name, bytes)| Some((name, 9, show_bytes(bytes? as f64))))
    };
    let mut cells = vec![("size", 8, show_size(record.size))];
    cells.extend(
        test.scale_name().zip(record.scale).map(|(name, scale)| (name, 7, scale.to_string())),
    );
    cells.push(("time", 8, mean(ours)));
    if record.vs.is_none() {
        let Spread { median, min, max } = ours.time_ns;
        cells.push(("spread", 6, format!("{:.0}%", (max - min) / median * 100.0)));
    }
    if test.is_ping_pong() {
        if record.vs.is_none() {
            cells.push(("p50", 8, time(ours.percentile(50.0))));
            cells.push(("p99", 8, time(ours.percentile(99.0))));
        }
        cells.push(("p99.9", 8, time(ours.percentile(99.9))));
    } else if test.is_throughput() {
        cells.push(("messages", 9, show_rate(ours.messages_per_second, "")));
        cells.push(("bytes", 10, show_rate(ours.bytes_per_second, "B")));
    }
    cells.extend(memory(ours));
    if let Some(vs) = &record.vs {
        cells.push(("UCX time", 9, mean(&vs.figures)));
        if test.is_ping_pong() {
            cells.push(("p99.9", 8, time(vs.figures.percentile(99.9))));
        }
        let [median, min, max] = [vs.speedup.median, vs.speedup.min, vs.speedup.max].map(figure);
        cells.extend(memory(&vs.figures));
        cells.push(("speed-up", 8, format!("{median}x")));
        cells.push(("range", 9, format!("{min}-{max}")));
        cells.push(("pairs", 5, record.repeats.to_string()));
    }
    if let Some(floor) = record.floor_ns {
        cells.push(("floor", 12, format!("{} {:4}", show_time(floor), record.placement)));
    }
    cells
}

/// Prints a heading whenever the kind of row changes.
#[derive(Default)]
pub struct Table {
    heading: Option<String>,
}

impl Table {
    pub fn row(&mut self, out: &mut impl Write, record: &Record) -> io::Result<()> {
        let cells = cells(record);
        if self.heading.is_none() {
            let rival = record.vs.as_ref().map(|vs| format!(", beside UCX {}", vs.version));
            writeln!(out, "{}{}", record.machine, rival.unwrap_or_default())?;
        }
        let names = cells.iter().map(|(name, width, _)| format!("{name:>width$}")).join("  ");
        let mark = if record.software_nic { format!(" ({SOFTWARE_NIC})") } else { String::new() };
        let heading = format!("\n{}{mark}\n{names}", record.title());
        if self.heading.as_ref() != Some(&heading) {
            writeln!(out, "{}", self.heading.insert(heading))?;
        }
        let values = cells.iter().map(|(_, width, value)| format!("{value:>width$}")).join("  ");
        writeln!(out, "{}", values.trim_end())
    }
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

/// The mean speed-up of latency and streams, for each interface and kind of payload, buffer and placement.
pub fn summary(out: &mut impl Write, records: &[Record]) -> io::Result<()> {
    let compared =
        records.iter().filter(|record| !record.software_nic && record.settings.pace_ns.is_none());
    let compared = compared.filter(|record| matches!(record.test, Test::Latency | Test::Stream));
    let groups = compared
        .filter_map(|record| {
            let Record { payload, buffers, placement, .. } = record;
            let place = if *placement == Placement::Unknown {
                String::new()
            } else {
                format!(", {placement}")
            };
            let api = if record.api == Api::Libucp { "through libucp, " } else { "" };
            Some((format!("{api}{payload}, {buffers}{place}"), record.vs.as_ref()?.speedup.median))
        })
        .into_group_map();
    let mut gap = "\n";
    for (kind, ratios) in
        groups.iter().filter(|(_, ratios)| ratios.len() > 1).sorted_by_key(|group| group.0)
    {
        let (mean, least) = (
            figure(geometric_mean(ratios)),
            figure(ratios.iter().copied().fold(f64::MAX, f64::min)),
        );
        writeln!(
            out,
            "{gap}{kind}: geometric mean {mean}x over {} results, least {least}x",
            ratios.len()
        )?;
        gap = "";
    }
    Ok(())
}
