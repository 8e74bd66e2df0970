//! `anyccl bench`.

mod args;
mod buffer;
mod measure;
mod operation;
mod report;
mod sweep;
mod values;

use anyccl::{Communicator, Config, Stream};

pub use args::Args;
use args::{Calls, Forced, Memory};
use buffer::Buffer;
use measure::Bench;
use report::{Report, Row};
use sweep::Case;

use crate::failure::{Failure, Result};
use crate::job::agree;
use crate::output;

pub fn main(args: &Args) -> Result<()> {
    let cases = sweep::cases(args, args.job.size()?)?;
    let config = match args.algo {
        Some(Forced(algorithm)) => Config::new().algorithm(algorithm),
        None => Config::new(),
    };
    args.job.run(config, |comm| run_rank(args, &cases, comm))
}

fn run_rank(args: &Args, cases: &[Case], comm: &Communicator) -> Result<()> {
    let default_memory = if is_on_host(comm) { Memory::Host } else { Memory::Device };
    let memory = args.memory.unwrap_or(default_memory);
    let bench = agree(comm, prepare(args, cases, comm, memory))?;
    let mut report = Report::new(comm, args.calls, memory);
    let reports = comm.rank() == 0;

    let progress = output::progress_bar(comm.rank(), cases.len());
    for case in cases {
        let size = output::bytes(case.bytes as u128);
        progress.set_message(format!("{} {size}", case.operation.name()));
        let out_of_place = bench.measure(case, false)?;
        let in_place = case.operation.works_in_place().then(|| bench.measure(case, true));
        let lines = report.add(Row::new(comm, case, out_of_place, in_place.transpose()?));
        progress.inc(1);
        progress.suspend(|| {
            let printed = if reports && !args.json { output::print(&lines) } else { Ok(()) };
            // If the table stops here, what was wrong so far still decides the status.
            agree(comm, printed.or_else(|stop| verdict(&report).and(Err(stop))))
        })?;
    }
    progress.finish_and_clear();

    let printed = match (reports, args.json) {
        (true, true) => output::print_json(&report),
        (true, false) => output::print(&report.footer()),
        (false, _) => Ok(()),
    };
    agree(comm, verdict(&report).and(printed))
}

fn is_on_host(comm: &Communicator) -> bool {
    comm.device().info().backend == "host"
}

fn prepare<'a>(
    args: &Args,
    cases: &[Case],
    comm: &'a Communicator,
    memory: Memory,
) -> Result<Bench<'a>> {
    let bytes = cases.iter().map(|case| case.bytes).max().unwrap_or(0);
    if memory == Memory::Host || is_on_host(comm) {
        check_main_memory(bytes, args.job.local_ranks())?;
    }
    let device = comm.device();
    Ok(Bench {
        comm,
        stream: (args.calls == Calls::Stream).then(|| Stream::new(device)).transpose()?,
        input: Buffer::new(device, memory, bytes)?,
        output: Buffer::new(device, memory, bytes)?,
        warmup: args.warmup,
        iters: args.iters,
    })
}

/// The kernel grants more memory than it has, and kills a process only when that is touched.
fn check_main_memory(buffer_bytes: usize, local_ranks: usize) -> Result<()> {
    let system = rustix::system::sysinfo();
    let present = u128::from(system.totalram) * u128::from(system.mem_unit);
    let needed = 2 * buffer_bytes as u128 * local_ranks as u128;
    if needed <= present {
        return Ok(());
    }
    Err(Failure::bad_input(format!(
        "two buffers of {} on {} need {} of memory, but this host has {}; lower -e",
        output::bytes(buffer_bytes as u128),
        output::counted(local_ranks, "rank"),
        output::bytes(needed),
        output::bytes(present)
    )))
}

fn verdict(report: &Report) -> Result<()> {
    match report.wrong {
        0 => Ok(()),
        wrong => Err(Failure::failed(format!("the check failed: wrong elements: {wrong}"))),
    }
}
