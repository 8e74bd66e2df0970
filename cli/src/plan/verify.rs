//! `anyccl plan verify`.

use std::path::{Path, PathBuf};

use anyccl::plan::{self, Proved, Schedule};
use serde::Serialize;

use crate::failure::{Failure, Result};
use crate::output::{self, counted};

#[derive(clap::Args)]
pub struct Args {
    /// An MSCCL XML file
    file: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    version: &'static str,
    name: String,
    collective: Option<String>,
    ranks: u32,
    root: Option<u32>,
    chunks: u32,
    steps: usize,
    verified: bool,
    rounds: Option<u32>,
    error: Option<String>,
    warnings: Vec<&'static str>,
}

const FOLDS_DIFFER: &str = "its ranks fold in different orders, so they may get different bits; \
                            it serves floats only if ANYCCL_ALGO names it";

pub fn prove(schedule: Schedule, origin: &Path) -> Result<Proved> {
    schedule
        .prove()
        .map_err(|rejection| Failure::failed(format!("{}: {rejection}", origin.display())))
}

/// Such as "all_reduce on 4 ranks".
pub fn describe(schedule: &Schedule) -> String {
    let collective = schedule.collective().map_or("its own collective".into(), |it| it.to_string());
    let root = schedule.root().map(|root| format!(" with root {root}")).unwrap_or_default();
    format!("{collective} on {}{root}", counted(schedule.ranks() as usize, "rank"))
}

pub fn main(args: &Args) -> Result<()> {
    let schedule = plan::read_file(&args.file)?;
    let placements: Vec<_> = schedule.placements().iter().map(ToString::to_string).collect();
    let subject = format!("{}, {}", describe(&schedule), placements.join(" and "));
    let mut report = Report {
        version: anyccl::VERSION,
        name: schedule.name().into(),
        collective: schedule.collective().map(|it| it.to_string()),
        ranks: schedule.ranks(),
        root: schedule.root(),
        chunks: schedule.chunks(),
        steps: schedule.steps(),
        verified: false,
        rounds: None,
        error: None,
        warnings: Vec::new(),
    };
    let outcome = prove(schedule, &args.file);
    match &outcome {
        Ok(proved) => {
            (report.verified, report.rounds) = (true, Some(proved.rounds()));
            report.warnings.extend((!proved.report().ranks_fold_alike).then_some(FOLDS_DIFFER));
        }
        Err(failure) => report.error.clone_from(&failure.message),
    }
    for warning in &report.warnings {
        output::warn(format_args!("{}: {warning}", args.file.display()));
    }
    let printed = match report.rounds {
        _ if args.json => output::print_json(&report),
        Some(rounds) => output::print(&format!(
            "verified {}: {subject}, with {} and {} in {}\n",
            report.name,
            counted(report.chunks as usize, "chunk"),
            counted(report.steps, "step"),
            counted(rounds as usize, "round"),
        )),
        None => Ok(()),
    };
    outcome.and(printed)
}
