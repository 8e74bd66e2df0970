//! A plan that comes from a file or from a built-in, and where to write what is made of it.

use std::path::PathBuf;

use anyccl::Keyword;
use anyccl::plan::{self, Proved, Schedule};
use anyccl_plan::{Algorithm, Collective};

use super::verify::prove;
use crate::failure::{Failure, Result};
use crate::output;

#[derive(clap::Args)]
pub struct Source {
    /// An MSCCL XML file; or, with --algo, a collective such as all_reduce
    #[arg(value_name = "FILE|COLLECTIVE")]
    subject: PathBuf,
    /// A built-in algorithm
    #[arg(long, value_parser = Algorithm::parse, requires = "ranks")]
    algo: Option<Algorithm>,
    /// The built-in's number of ranks
    #[arg(short = 'n', long, value_name = "N", requires = "algo")]
    ranks: Option<u32>,
    /// The built-in's root, if the collective has one
    #[arg(short = 'r', long, value_name = "RANK", requires = "algo")]
    root: Option<u32>,
    /// The file to write [default: standard output]
    #[arg(short = 'o', long, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Source {
    pub fn proved(&self) -> Result<Proved> {
        let collective = Collective::parse(&self.subject.to_string_lossy());
        let schedule = match self.algo.zip(self.ranks) {
            Some((algorithm, ranks)) => {
                let collective = collective.map_err(Failure::bad_input)?;
                Schedule::of_built_in(algorithm, collective, ranks, self.root.unwrap_or(0))
                    .map_err(|it| {
                        Failure::bad_input(format!(
                            "cannot make a plan of {algorithm}: {}",
                            it.problem
                        ))
                    })?
            }
            None if collective.is_ok() && !self.subject.exists() => {
                return Err(Failure::bad_input(
                    "a built-in needs --algo and -n, as in --algo ring -n 4",
                ));
            }
            None => plan::read_file(&self.subject)?,
        };
        prove(schedule, &self.subject)
    }

    pub fn write(&self, text: &str) -> Result<()> {
        let Some(path) = &self.output else { return output::print(text) };
        output::check_not_input(path, &self.subject)?;
        std::fs::write(path, text).map_err(|error| Failure::unwritable(path, error))
    }
}
