//! `anyccl run`.

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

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
    /// The program that each rank runs, and its arguments. A Python script is given to python3
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

/// A script that torchrun would start, and that the system would not: a bare name is looked for in `PATH`.
fn is_python_source(path: &Path) -> bool {
    let is_bare = path.parent().is_some_and(|parent| parent.as_os_str().is_empty());
    path.extension() == Some(OsStr::new("py"))
        && path.metadata().is_ok_and(|file| is_bare || file.permissions().mode() & 0o111 == 0)
}

pub fn main(args: &Args) -> Result<()> {
    launch::check_not_launched()?;
    args.placement.check(&Config::new())?;
    let on_failure = if args.keep_going { OnFailure::KeepGoing } else { OnFailure::EndAll };
    let (program, arguments) = match is_python_source(Path::new(&args.command[0])) {
        true => (OsStr::new("python3"), &args.command[..]),
        false => (&*args.command[0], &args.command[1..]),
    };
    match launch::launch(args.ranks, &args.placement, program, arguments, on_failure)? {
        Some(failed) => Err(failed.into()),
        None => Ok(()),
    }
}
