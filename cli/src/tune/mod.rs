//! `anyccl tune`.

mod contest;

use std::fs::Permissions;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyccl::{Algorithm, Collective, Communicator, Compression, Config, DataType, Keyword};
use anyccl_plan::{TunedRule, Tuning};
use serde::Serialize;
use tempfile::NamedTempFile;

use crate::bench::{self, Bench, Case, Choice, Manner};
use crate::failure::{Failure, Result};
use crate::job::{Job, agree};
use crate::output;
use crate::sizes::Sizes;
use crate::workload::{Op, Operation, Site};

#[derive(clap::Args)]
pub struct Args {
    /// What to tune, named as for `bench`
    #[arg(value_name = "COLLECTIVE", default_value = "all", value_parser = bench::operations)]
    operations: Vec<Choice<Operation>>,
    /// Where to write the table, for ANYCCL_TUNING [default: anyccl-tuning.json, keeping the one that is there]
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    sizes: Sizes,
    #[command(flatten)]
    manner: Manner,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    pub job: Job,
}

impl Args {
    fn output(&self) -> &Path {
        self.output.as_deref().unwrap_or("anyccl-tuning.json".as_ref())
    }
}

#[derive(Serialize)]
struct Report<'a> {
    version: &'static str,
    table: &'a Tuning,
    results: &'a [Row],
}

#[derive(Serialize)]
struct Row {
    collective: &'static str,
    size: usize,
    default_algorithm: &'static str,
    default_time_us: f64,
    algorithm: &'static str,
    time_us: f64,
}

pub fn main(args: &'static Args) -> Result<()> {
    args.manner.check()?;
    let cases = cases(args)?;
    // The defaults are what the others have to beat.
    let config =
        Config::new().algorithm(None).algorithm_path("").tuning("").compress(Compression::Off);
    args.job.run(config, move |_, comm| run_rank(args, &cases, comm))
}

fn cases(args: &Args) -> Result<Vec<Case>> {
    let (ranks, sizes) = (args.job.size()?, args.sizes.list()?);
    let mut cases = Vec::new();
    for operation in bench::distinct(&args.operations) {
        let collective = operation.collective();
        if collective.is_tunable() {
            let op = collective.reduces().then_some(Op::Sum);
            cases.extend(Case::at_sizes(operation, DataType::F32, op, 0, ranks, &sizes));
        }
    }
    if cases.is_empty() {
        let tunable = Collective::ALL.iter().filter(|it| it.is_tunable()).map(|it| it.name());
        let names = tunable.collect::<Vec<_>>().join(", ");
        return Err(Failure::bad_input(format!("only these can be tuned: {names}")));
    }
    Ok(cases)
}

fn run_rank(args: &Args, cases: &[Case], comm: &Communicator) -> Result<()> {
    let reports = comm.rank() == 0;
    let say = |text: &str| if reports && !args.json { output::print(text) } else { Ok(()) };
    // A path that cannot be written is found before the measuring, and not after it.
    agree(comm, reports.then(|| draft_beside(args.output())).transpose().map(drop))?;
    let Site { memory, stream, .. } = Site::new(comm, args.manner.memory)?;
    let bench = agree(comm, Bench::new(comm, &stream, &args.manner, memory, &args.job, cases))?;
    let heading = ["collective", "size", "default", "time (us)", "fastest", "time (us)"];
    agree(comm, say(&line(heading.map(String::from))))?;

    let progress = output::progress_bar(comm.rank(), cases.len());
    let (mut rows, mut winners) = (Vec::new(), Vec::new());
    for case in cases {
        let collective = case.operation.collective();
        let chosen = |asked| comm.algorithm_for(collective, case.bytes, asked);
        let default = chosen(None);
        let allowed = Algorithm::ALL.iter().copied().filter(|&it| chosen(Some(it)) == it);
        let decision = contest::hold(default, allowed, |algorithm| time(&bench, case, algorithm))?;
        let row = Row {
            collective: collective.name(),
            size: case.bytes,
            default_algorithm: default.name(),
            default_time_us: decision.default_seconds * 1e6,
            algorithm: decision.winner.name(),
            time_us: decision.seconds * 1e6,
        };
        progress.inc(1);
        progress.suspend(|| agree(comm, say(&row.line())))?;
        rows.push(row);
        winners.push((collective, case.bytes, Some(decision.winner).filter(|&it| it != default)));
    }
    progress.finish_and_clear();

    let finish = || finish(args, comm, contest::rules(&winners), &rows);
    agree(comm, if reports { finish() } else { Ok(()) })
}

/// Seconds for a call, the same on every rank.
fn time(bench: &Bench<'_>, case: &Case, algorithm: Algorithm) -> Result<f64> {
    let measured = bench.measure(&Case { algorithm: Some(algorithm), ..*case }, false)?;
    let (name, bytes) = (case.operation.name(), case.bytes);
    match measured.wrong {
        0 => Ok(measured.seconds),
        wrong => agree(
            bench.comm,
            Err(Failure::failed(format!(
                "{name} of {bytes} bytes by {algorithm} failed the check: wrong elements: {wrong}"
            ))),
        ),
    }
}

fn finish(args: &Args, comm: &Communicator, rules: Vec<TunedRule>, rows: &[Row]) -> Result<()> {
    let table = Tuning::new(comm.job_shape().clone(), rules).map_err(Failure::failed)?;
    let (path, mut draft) = (args.output(), draft_beside(args.output())?);
    draft
        .write_all(table.to_json().as_bytes())
        .map_err(|error| Failure::unwritable(path, error))?;
    let kept = (args.output.is_none() && path.exists()).then(|| keep(path)).transpose()?;
    draft.persist(path).map_err(|failure| Failure::unwritable(path, failure.error))?;
    if args.json {
        return output::print_json(&Report {
            version: anyccl::VERSION,
            table: &table,
            results: rows,
        });
    }
    let (rules, path) = (output::counted(table.rules().len(), "rule"), path.display());
    if let Some(kept) = kept {
        output::print(&format!("kept the earlier table as {}\n", kept.display()))?;
    }
    output::print(&format!("wrote {rules}; to use the table, set ANYCCL_TUNING={path}\n"))
}

/// Copies a table that the user has not asked to replace, to the first numbered name that is free.
fn keep(path: &Path) -> Result<PathBuf> {
    let mut names = (1u64..).map(|number| path.with_extension(format!("{number}.json")));
    let kept = names.find(|name| name.symlink_metadata().is_err()).unwrap_or_default();
    std::fs::copy(path, &kept).map_err(|error| Failure::unwritable(&kept, error))?;
    Ok(kept)
}

/// An earlier table stays whole until the new one takes its place.
fn draft_beside(path: &Path) -> Result<NamedTempFile> {
    if path.metadata().is_ok_and(|there| !there.is_file()) {
        return Err(Failure::unwritable(path, "it is not an ordinary file"));
    }
    let folder = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
    let draft =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
    draft.map_err(|error| Failure::unwritable(path, error.kind()))
}

impl Row {
    fn line(&self) -> String {
        line([
            self.collective.into(),
            self.size.to_string(),
            self.default_algorithm.into(),
            format!("{:.2}", self.default_time_us),
            self.algorithm.into(),
            format!("{:.2}", self.time_us),
        ])
    }
}

fn line([collective, size, default, default_time, fastest, time]: [String; 6]) -> String {
    format!(
        "{collective:<16} {size:>11}  {default:<21} {default_time:>11}  {fastest:<21} {time:>11}\n"
    )
}
