//! `anyccl replay`.

mod agenda;
mod html;
mod load;
mod player;
mod report;
mod source;
mod timings;

use std::path::PathBuf;

use anyccl::{Collective, Communicator, Config, Keyword};
use anyccl_trace::Job;

use crate::failure::{Failure, Result};
use crate::job::agree;
use crate::output;
use crate::workload::{Memory, Site, verdict};
use player::Player;
use report::Report;
use source::{Runs, Source};
use timings::Timings;

#[derive(clap::Args)]
pub struct Args {
    /// A trace that every rank follows, a folder with one for each rank, or ANYCCL_TRACE's folder for its newest run
    path: PathBuf,
    /// Read, compare and sum up the traces, with no ranks
    #[arg(long)]
    pub dry_run: bool,
    /// Keep only these operations, as in all_reduce,all_to_all
    #[arg(long, value_name = "OPERATIONS", value_delimiter = ',', value_parser = Collective::parse)]
    only: Vec<Collective>,
    /// Passes that are not timed
    #[arg(short = 'w', long, value_name = "N", default_value_t = 1)]
    warmup: u16,
    /// Passes that are timed
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u16).range(1..))]
    repeat: u16,
    /// Leave out the first pass, which checks the data
    #[arg(long)]
    no_check: bool,
    /// Make no timed call earlier than the trace says that it was made
    #[arg(long)]
    paced: bool,
    /// Where the buffers are [default: host if every rank is on the host backend, else device]
    #[arg(long, value_enum, ignore_case = true)]
    memory: Option<Memory>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Also write a page with a timeline and a traffic matrix
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    #[command(flatten)]
    pub job: crate::job::Job,
}

impl Args {
    /// Whether ranks' arguments are uneven is each one's own affair, and a message has two ends.
    fn wants(&self, collective: Collective) -> bool {
        let family = |it: Collective| {
            if it.is_point_to_point() { "send" } else { it.name().trim_end_matches("_v") }
        };
        self.only.is_empty() || self.only.iter().any(|&wanted| family(wanted) == family(collective))
    }

    fn publish(&self, report: &Report<'_>) -> Result<()> {
        report.warn();
        let printed =
            if self.json { output::print_json(report) } else { output::print(&report.to_string()) };
        if let Some(path) = &self.html {
            std::fs::write(path, html::Page(report).to_string())
                .map_err(|error| Failure::unwritable(path, error))?;
        }
        verdict(report.run.as_ref().and_then(|run| run.wrong).unwrap_or(0)).and(printed)
    }
}

pub fn main(args: &'static Args) -> Result<()> {
    let Source { files, runs } = Source::at(&args.path)?;
    if let Some(page) = &args.html {
        files.all().iter().try_for_each(|trace| output::check_not_input(page, trace))?;
    }
    if args.dry_run {
        let (first, job) = load::alone(args, &files).map_err(|it| runs.explain(it))?;
        return args.publish(&Report::new(args, &runs, &first, job.as_ref(), None)?);
    }
    load::check_ranks(&files, args.job.size()?).map_err(|it| runs.explain(it))?;
    load::check_not_recorded_into(&args.path, &files)?;
    args.job.run(Config::new(), move |_, comm| {
        let job = load::together(args, &files, comm).map_err(|it| runs.explain(it))?;
        run_rank(args, &runs, &job, comm)
    })
}

fn run_rank(args: &Args, runs: &Runs, job: &Job, comm: &Communicator) -> Result<()> {
    let Site { devices, memory, stream } = Site::new(comm, args.memory)?;
    let join = |members: &Vec<u32>| {
        let position = members.iter().position(|&rank| rank as usize == comm.rank());
        comm.split(position.map(|_| 0), position.unwrap_or(0) as i32)
    };
    let groups = job.groups.iter().map(join).collect::<anyccl::Result<Vec<_>>>()?;
    let player = agree(
        comm,
        Player::new(job, comm.rank(), &groups, &stream, memory, args.job.local_ranks()),
    )?;

    let untimed = usize::from(!args.no_check) + usize::from(args.warmup);
    let progress = output::progress_bar(comm.rank(), untimed + usize::from(args.repeat));
    let (mut wrong, mut passes) = ([0], Vec::new());
    for nth in 0..untimed + usize::from(args.repeat) {
        comm.barrier()?;
        let pass = player.pass(nth == 0 && !args.no_check, args.paced && nth >= untimed)?;
        wrong[0] += pass.wrong;
        passes.extend((nth >= untimed).then_some(pass.times));
        progress.inc(1);
    }
    progress.finish_and_clear();
    comm.all_reduce(&mut wrong, anyccl::ReduceOp::Sum)?;
    let timings = Timings::gather(comm, job, &passes)?;
    let publish = |timings| {
        let run = report::Run::new(job, timings, devices, (!args.no_check).then_some(wrong[0]));
        args.publish(&Report::new(args, runs, &job.scripts[0].trace, Some(job), Some(run))?)
    };
    agree(comm, timings.map_or(Ok(()), publish))
}
