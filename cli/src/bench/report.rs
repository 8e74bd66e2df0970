//! The results, as JSON and as nccl-tests' table.

use std::fmt;

use anyccl::{Communicator, Keyword};
use serde::Serialize;

use super::args::Args;
use super::manner::Calls;
use super::sweep::Case;
use super::timing::Measurement;
use crate::devices::{self, DeviceLabel};
use crate::failure::Result;
use crate::output;
use crate::workload::{Memory, require_none_wrong};

#[derive(Serialize)]
pub struct Report {
    version: &'static str,
    ranks: usize,
    threads: bool,
    backends: Vec<String>,
    devices: Vec<DeviceLabel>,
    /// Those between this rank and its peers.
    transports: Vec<&'static str>,
    call_mode: Calls,
    memory: Memory,
    /// `None` if nothing is checked.
    wrong: Option<u64>,
    results: Vec<Row>,
}

#[derive(Serialize)]
pub struct Row {
    collective: &'static str,
    size: usize,
    count: usize,
    #[serde(rename = "type")]
    data_type: Option<&'static str>,
    redop: Option<&'static str>,
    root: Option<usize>,
    algorithm: String,
    out_of_place: Figures,
    in_place: Option<Figures>,
}

#[derive(Serialize)]
struct Figures {
    time_us: f64,
    algbw: f64,
    busbw: f64,
    wrong: Option<u64>,
    iters: u64,
}

impl Row {
    pub fn new(
        comm: &Communicator,
        case: &Case,
        out_of_place: Measurement,
        in_place: Option<Measurement>,
    ) -> Self {
        let collective = case.operation.collective();
        let op = case.op.map_or(anyccl::ReduceOp::Sum, |op| op.argument(case.data_type, 0));
        let figures = |measured: Measurement| {
            let Measurement { seconds, iters, wrong } = measured;
            let algbw = measured.bandwidth(case.bytes);
            let busbw = algbw * case.operation.bus_factor(comm.size());
            Figures { time_us: seconds * 1e6, algbw, busbw, wrong: Some(wrong), iters }
        };
        Self {
            collective: case.operation.name(),
            size: case.bytes,
            count: case.count,
            data_type: case.operation.moves_data().then(|| case.data_type.name()),
            redop: case.op.map(Keyword::name),
            root: collective.has_root().then_some(case.root),
            algorithm: comm
                .choice_for(collective, case.bytes, (case.data_type, op), case.root as u32)
                .into(),
            out_of_place: figures(out_of_place),
            in_place: in_place.map(figures),
        }
    }
}

impl Report {
    pub fn new(
        comm: &Communicator,
        args: &Args,
        memory: Memory,
        devices: Vec<DeviceLabel>,
    ) -> Self {
        let peers = (0..comm.size()).filter(|&peer| peer != comm.rank());
        let transports = output::tally(peers.filter_map(|peer| comm.transport_to(peer)));
        Self {
            version: anyccl::VERSION,
            ranks: comm.size(),
            threads: args.job.has_threads(),
            backends: devices.iter().map(|device| device.backend.clone()).collect(),
            devices,
            transports: transports.iter().map(|(transport, _)| transport.name()).collect(),
            call_mode: args.manner.calls(),
            memory,
            wrong: (args.manner.checks > 0).then_some(0),
            results: Vec::new(),
        }
    }

    /// Adds a row, and gives the lines that it adds to the table.
    pub fn add(&mut self, mut row: Row) -> String {
        for half in [Some(&mut row.out_of_place), row.in_place.as_mut()].into_iter().flatten() {
            half.wrong = self.wrong.and(half.wrong);
            self.wrong = self.wrong.zip(half.wrong).map(|(so_far, more)| so_far + more);
        }
        let mut lines = String::new();
        if self.results.is_empty() {
            lines += &self.title();
        }
        if self.results.last().is_none_or(|last| last.collective != row.collective) {
            lines += &headings(row.collective);
        }
        lines += &row.to_string();
        self.results.push(row);
        lines
    }

    pub fn verdict(&self) -> Result<()> {
        self.wrong.map_or(Ok(()), require_none_wrong)
    }

    fn title(&self) -> String {
        let ranks = output::describe_ranks(&self.backends, self.threads);
        let mut title = format!("# anyccl {}: {ranks}", self.version);
        if !self.transports.is_empty() {
            title += &format!(" over {}", self.transports.join(" and "));
        }
        let calls = match self.call_mode {
            Calls::Blocking => "blocking",
            Calls::Stream => "stream-ordered",
        };
        let memory = match self.memory {
            Memory::Host => "host",
            Memory::Device => "device",
        };
        format!("{title}, {calls} calls, {memory} memory\n")
            + &devices::lines("#   ", &self.devices)
    }

    /// The lines that end the table.
    pub fn footer(&self) -> String {
        let halves =
            self.results.iter().flat_map(|row| [Some(&row.out_of_place), row.in_place.as_ref()]);
        let busbws: Vec<_> = halves.flatten().map(|half| half.busbw).collect();
        let mean = busbws.iter().sum::<f64>() / busbws.len() as f64;
        let result = self.wrong.map_or("# Wrong elements    : not checked\n".into(), result_line);
        format!("#\n# Avg bus bandwidth : {mean:.2} GB/s\n{result}")
    }
}

pub fn result_line(wrong: u64) -> String {
    format!("# Wrong elements    : {wrong} {}\n", if wrong == 0 { "OK" } else { "FAILED" })
}

fn headings(collective: &str) -> String {
    let names = ["time", "algbw", "busbw", "wrong"];
    let units = ["(us)", "(GB/s)", "(GB/s)", ""];
    let columns = ["size", "count", "type", "redop", "root"];
    format!(
        "#\n# {collective:<43}{:^30}{:>19}\n{}{}",
        "out of place",
        "in place",
        line('#', columns, [names; 2], "algorithm"),
        line('#', ["(B)", "(elements)", "", "", ""], [units; 2], "")
    )
}

fn line<T: fmt::Display>(mark: char, case: [T; 5], halves: [[T; 4]; 2], algorithm: &str) -> String {
    let [size, count, data_type, redop, root] = case;
    let mut line = format!("{mark}{size:>10} {count:>10} {data_type:>6} {redop:>10} {root:>4}");
    for [time, algbw, busbw, wrong] in halves {
        line += &format!(" {time:>9} {algbw:>6} {busbw:>6} {wrong:>5}");
    }
    format!("{line}  {algorithm}").trim_end().to_owned() + "\n"
}

impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The words for "does not apply" are nccl-tests' own.
        let case = [
            self.size.to_string(),
            self.count.to_string(),
            self.data_type.unwrap_or("none").into(),
            self.redop.unwrap_or("none").into(),
            self.root.map_or("-1".into(), |root| root.to_string()),
        ];
        let halves = [Some(&self.out_of_place), self.in_place.as_ref()].map(|half| match half {
            Some(Figures { time_us, algbw, busbw, wrong, .. }) => [
                format!("{time_us:.2}"),
                format!("{algbw:.2}"),
                format!("{busbw:.2}"),
                wrong.map_or("N/A".into(), |wrong| wrong.to_string()),
            ],
            None => ["N/A"; 4].map(String::from),
        });
        f.write_str(&line(' ', case, halves, &self.algorithm))
    }
}
