//! `anyccl bench`.

mod args;
mod graph;
pub mod kernel;
mod manner;
mod measure;
pub mod nccl_tests;
mod report;
mod sweep;
mod timing;

use anyccl::{Communicator, Config};

pub use args::{Args, Choice, operations};
pub use manner::Manner;
pub use measure::Bench;
use report::{Report, Row};
pub use sweep::{Case, distinct};

use crate::failure::Result;
use crate::job::agree;
use crate::output;
use crate::workload::Site;

pub fn main(args: &'static Args) -> Result<()> {
    args.manner.check()?;
    let cases = sweep::cases(args, args.job.size()?)?;
    let config = args.algo.iter().fold(Config::new(), Config::algorithm_named);
    let config = args.algo_path.iter().fold(config, Config::algorithm_path);
    // Otherwise every rank would say it.
    config.check_plans()?;
    args.job.run(config, move |_, comm| run_rank(args, &cases, comm))
}

fn run_rank(args: &Args, cases: &[Case], comm: &Communicator) -> Result<()> {
    let Site { devices, memory, stream } = Site::new(comm, args.manner.memory)?;
    let bench = agree(comm, Bench::new(comm, &stream, &args.manner, memory, &args.job, cases))?;
    let mut report = Report::new(comm, args, memory, devices);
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
            agree(comm, printed.or_else(|stop| report.verdict().and(Err(stop))))
        })?;
    }
    progress.finish_and_clear();

    let printed = match (reports, args.json) {
        (true, true) => output::print_json(&report),
        (true, false) => output::print(&report.footer()),
        (false, _) => Ok(()),
    };
    agree(comm, report.verdict().and(printed))
}
