//! `anyccl run`.

use std::ffi::OsString;

use anyccl::Config;

use crate::failure::Result;
use crate::launch::{self, OnFailure, Placement};

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = launch::parse_ranks)]
    ranks: usize,
    #[command(flatten)]
    placement: Placement,
    /// When a rank fails, let the others run to their end, so that they can shrink and go on
    #[arg(long)]
    keep_going: bool,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn main(args: &Args) -> Result<()> {
    launch::check_not_launched()?;
    args.placement.check(&Config::new())?;
    let on_failure = if args.keep_going { OnFailure::KeepGoing } else { OnFailure::EndAll };
    let (program, arguments) = (&args.command[0], &args.command[1..]);
    match launch::launch(args.ranks, &args.placement, program, arguments, on_failure)? {
        Some(failed) => Err(failed.into()),
        None => Ok(()),
    }
}
