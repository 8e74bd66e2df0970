//! The `anyccl` command.

mod bench;
mod conformance;
mod devices;
mod failure;
mod info;
mod job;
mod launch;
mod output;
mod plan;
mod replay;
mod run;
mod sizes;
mod tune;
mod workload;

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

/// Collective communication across hardware vendors.
#[derive(Parser)]
#[command(
    name = "anyccl",
    version,
    max_term_width = 100,
    after_help = "Exit status: 0 good, 1 a check or a rank failed, 2 bad usage or input."
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the backends, devices and transports, and why any is missing
    Info(info::Args),
    /// Start a program as local ranks
    Run(run::Args),
    /// Time collectives and check their results
    Bench(bench::Args),
    /// Time one device's reduce kernel beside a device-to-device copy
    BenchKernel(bench::kernel::Args),
    /// Time every algorithm, and write a table of the fastest for ANYCCL_TUNING
    Tune(tune::Args),
    /// Run the conformance suite
    Conformance(conformance::Args),
    /// Replay a recorded job's communication, and time it
    Replay(replay::Args),
    /// Study the algorithms, with no ranks running
    #[command(subcommand)]
    Plan(plan::Command),
}

impl Command {
    /// The ranks that it runs as, if any.
    fn job(&self) -> Option<&job::Job> {
        match self {
            Self::Bench(args) => Some(&args.job),
            Self::Tune(args) => Some(&args.job),
            Self::Replay(args) if !args.dry_run => Some(&args.job),
            _ => None,
        }
    }
}

fn parse() -> Command {
    let adapt = |bench| bench::nccl_tests::adapt(bench, std::env::args_os());
    let cli =
        Cli::command().mut_subcommands(|it| if it.get_name() == "bench" { adapt(it) } else { it });
    let matches = cli.get_matches();
    let mut command = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command;
    if let Command::Bench(args) = &mut command {
        args.settle();
    }
    command
}

fn main() -> ExitCode {
    // Ranks that are threads borrow the flags, and may outlive this function.
    let command = &*Box::leak(Box::new(parse()));
    let outcome = match command {
        Command::Info(args) => info::main(args),
        Command::Run(args) => run::main(args),
        Command::Bench(args) => bench::main(args),
        Command::BenchKernel(args) => bench::kernel::main(args),
        Command::Tune(args) => tune::main(args),
        Command::Conformance(args) => conformance::main(args),
        Command::Replay(args) => replay::main(args),
        Command::Plan(command) => plan::main(command),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            let reason = failure.message.clone();
            let status = failure.report();
            if let Some((job, reason)) = command.job().zip(reason) {
                job.tell_peers(&reason);
            }
            status.into()
        }
    }
}
