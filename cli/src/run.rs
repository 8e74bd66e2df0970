//! `anyccl run`.

use std::ffi::OsString;

use anyccl::Config;

use crate::failure::Result;
use crate::launch::{self, Placement};

#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = launch::parse_ranks)]
    ranks: usize,
    #[command(flatten)]
    placement: Placement,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn main(args: &Args) -> Result<()> {
    args.placement.check(&Config::new())?;
    match launch::launch(args.ranks, &args.placement, &args.command[0], &args.command[1..])? {
        Some(failed) => Err(failed.into()),
        None => Ok(()),
    }
}
