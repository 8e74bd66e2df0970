//! `anyccl bench-kernel`: one device's reduce kernel beside its device-to-device copy.

mod report;

use std::time::Instant;

use anyccl::{Config, DataType, Device, Error, Stream};

use super::args::{Choice, data_types, ops};
use super::sweep::{distinct, pairs};
use super::timing::{MOST_QUEUED, Measurement, Timing, repeat};
use crate::failure::{Failure, Result};
use crate::output;
use crate::sizes::size;
use crate::workload::Memory;
use crate::workload::operation::Segment;
use crate::workload::values::{Op, Origin, Series, Values};
use crate::workload::{Buffer, check_main_memory};
use crate::workload::{is_host, require_none_wrong};
use report::Report;

/// Every type divides it, so that all rows have the same size.
const WIDEST_ELEMENT: usize = 8;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The size of each input and of the output, such as 4K, 64M or 1G
    #[arg(short = 's', long, value_name = "SIZE", default_value = "128M", value_parser = size)]
    size: usize,
    /// Element types, as for bench
    #[arg(short = 'd', long = "datatype", value_name = "TYPES")]
    #[arg(default_value = "f32,f16,bf16,f8e4m3,i32", value_delimiter = ',')]
    #[arg(value_parser = data_types)]
    data_types: Vec<Choice<DataType>>,
    /// Operators: sum, prod, max, min, avg, and, or, xor or all
    #[arg(short = 'o', long = "op", value_name = "OPS", default_value = "sum")]
    #[arg(value_delimiter = ',', value_parser = ops)]
    ops: Vec<Choice<Op>>,
    /// How many inputs to fold
    #[arg(long, value_name = "N,N", default_value = "2,4,8", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=1024))]
    inputs: Vec<u16>,
    #[command(flatten)]
    timing: Timing,
    /// A backend's name, or the path of a plug-in [default: ANYCCL_BACKEND]
    #[arg(long)]
    backend: Option<String>,
    /// The device of that backend [default: ANYCCL_DEVICE]
    #[arg(long, value_name = "INDEX")]
    device: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn main(args: &Args) -> Result<()> {
    let folds = folds(args)?;
    let config = args.backend.iter().fold(Config::new(), Config::backend);
    let device = Device::open(&args.device.into_iter().fold(config, Config::device))?;
    let stream = Stream::new(&device)?;
    let bench = Bench::new(args, &stream)?;

    let show = |lines: &str| if args.json { Ok(()) } else { output::print(lines) };
    let mut report = Report::new(device.info(), bench.bytes, bench.copy()?);
    let mut shown = show(&report.opening());
    for values in folds {
        if shown.is_err() {
            break;
        }
        shown = show(&report.add(&values, bench.reduce(&values)?));
    }
    let printed = shown.and_then(|()| match args.json {
        true => output::print_json(&report),
        false => output::print(&report.footer()),
    });
    require_none_wrong(report.wrong).and(printed)
}

/// The values of each row. An input stands for a rank.
fn folds(args: &Args) -> Result<Vec<Values>> {
    let mut ops = distinct(&args.ops);
    ops.retain(|&op| op != Op::PreMulSum);
    if ops.is_empty() {
        return Err(Failure::bad_input("premul_sum is not one fold; time it with anyccl bench"));
    }
    let rows = pairs(&distinct(&args.data_types), &ops)?.into_iter().flat_map(|(data_type, op)| {
        let values = move |&inputs: &u16| Values { data_type, op: Some(op), ranks: inputs.into() };
        args.inputs.iter().map(values)
    });
    Ok(rows.collect())
}

struct Bench<'a> {
    stream: &'a Stream,
    inputs: Vec<Buffer<'a>>,
    output: Buffer<'a>,
    bytes: usize,
    timing: Timing,
}

impl<'a> Bench<'a> {
    fn new(args: &Args, stream: &'a Stream) -> Result<Self> {
        let bytes = (args.size / WIDEST_ELEMENT).max(1) * WIDEST_ELEMENT;
        let inputs = args.inputs.iter().copied().max().map_or(1, usize::from);
        if is_host(stream.device()) {
            check_main_memory(inputs + 1, bytes, "--size")?;
        }
        let buffer = || Buffer::new(stream, Memory::Device, bytes);
        let inputs = (0..inputs).map(|_| buffer()).collect::<Result<_>>()?;
        Ok(Self { stream, inputs, output: buffer()?, bytes, timing: args.timing })
    }

    fn copy(&self) -> Result<Measurement> {
        let values = Values { data_type: DataType::U8, op: None, ranks: 1 };
        let (destination, source) = (self.output.as_ptr(), self.inputs[0].as_ptr());
        self.fill(&values, Origin::Rank(0))?;
        // SAFETY: they are two buffers of this size, which nothing else touches until `time` ends.
        let timed = self.time(|| unsafe { self.stream.copy(destination, source, self.bytes) })?;
        self.check(timed, &values, Origin::Rank(0))
    }

    /// The inner error is the device's reason for having no such kernel.
    fn reduce(&self, values: &Values) -> Result<std::result::Result<Measurement, String>> {
        let reduction = values.op.unwrap_or(Op::Sum).reduction(values.data_type, values.ranks);
        let sources = self.inputs[..values.ranks].iter().map(|input| input.as_ptr().cast_const());
        let (sources, destinations) = (sources.collect::<Vec<_>>(), [self.output.as_ptr()]);
        let (device, stream) = (self.stream.device().hal(), self.stream.handle());
        if values.op == Some(Op::Avg) && !device.can_average() {
            return Ok(Err("the backend leaves averages to the CPU".into()));
        }
        let count = self.bytes / values.data_type.size();
        self.fill(values, Origin::Reduced)?;
        // SAFETY: the stream and the buffers are this device's, and each holds `count` elements.
        // The operator supports the type, and nothing else touches them until `time` ends.
        let submit =
            || Ok(unsafe { device.reduce(&reduction, &sources, &destinations, count, stream) }?);
        match self.time(submit) {
            Err(Error::Unsupported(reason)) => Ok(Err(reason)),
            timed => self.check(timed?, values, Origin::Reduced).map(Ok),
        }
    }

    /// Writes the inputs, and makes every element of the output differ from `result`'s.
    fn fill(&self, values: &Values, result: Origin) -> Result<()> {
        for (rank, input) in self.inputs[..values.ranks].iter().enumerate() {
            input.fill(0, &self.whole(values, Origin::Rank(rank)), values)?;
        }
        self.output.poison(0, &self.whole(values, result), values)
    }

    /// Each batch is timed until the stream has run it.
    fn time(&self, submit: impl Fn() -> anyccl::Result<()>) -> anyccl::Result<(f64, u64)> {
        repeat(self.timing.warmup, MOST_QUEUED, Some(self.stream), &submit)?;
        self.timing.measure(|calls| {
            let start = Instant::now();
            repeat(calls, MOST_QUEUED, Some(self.stream), &submit)?;
            Ok(start.elapsed().as_secs_f64() / calls as f64)
        })
    }

    fn check(&self, timed: (f64, u64), values: &Values, result: Origin) -> Result<Measurement> {
        let wrong = self.output.count_wrong(0, &self.whole(values, result), values)?;
        Ok(Measurement { seconds: timed.0, iters: timed.1, wrong })
    }

    fn whole(&self, values: &Values, origin: Origin) -> Segment {
        let count = self.bytes / values.data_type.size();
        Segment { start: 0, count, series: Series { origin, part: 0 } }
    }
}
