//! The flags that say how calls are made, timed and checked.

use anyccl::{Communicator, ReduceOp};
use serde::Serialize;

use super::timing::Timing;
use crate::failure::{Failure, Result};
use crate::workload::Memory;

#[derive(Clone, Copy, clap::Args)]
pub struct Manner {
    #[command(flatten)]
    pub timing: Timing,
    /// How calls are made [default: blocking, or stream with -z or -G]
    #[arg(long, value_enum, ignore_case = true)]
    calls: Option<Calls>,
    /// Where the buffers are [default: host if every rank is on the host backend, else device]
    #[arg(long, value_enum, ignore_case = true)]
    pub memory: Option<Memory>,
    /// Calls in each iteration, which are made as one group
    #[arg(short = 'm', long = "agg-iters", alias = "agg_iters", value_name = "N")]
    #[arg(default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=1 << 16))]
    pub group: u64,
    /// What follows each iteration
    #[arg(short = 'z', long, value_enum, value_name = "N")]
    blocking: Option<Wait>,
    /// Capture the iterations into a CUDA or HIP graph, and launch that this many times
    #[arg(short = 'G', long = "cudagraph", value_name = "N", default_value_t = 0)]
    pub graph_launches: u32,
    /// Whose time is reported
    #[arg(short = 'a', long, value_enum, value_name = "N", default_value_t = Average::Slowest)]
    pub average: Average,
    /// How many calls are checked after the timing
    #[arg(short = 'c', long = "check", value_name = "N", default_value_t = 1)]
    pub checks: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Calls {
    /// Each returns when it is done
    Blocking,
    /// Queued on a stream
    Stream,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Wait {
    /// Nothing
    #[value(name = "0")]
    Never,
    /// A wait for the stream, and a barrier
    #[value(name = "1")]
    WithBarrier,
    /// A wait for the stream
    #[value(name = "2")]
    Alone,
    /// A wait for the stream, and a barrier that is not timed
    #[value(name = "3")]
    WithUntimedBarrier,
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Average {
    /// Rank 0's
    #[value(name = "0")]
    First,
    /// The mean of all ranks'
    #[value(name = "1")]
    Mean,
    /// The fastest rank's
    #[value(name = "2")]
    Fastest,
    /// The slowest rank's
    #[value(name = "3")]
    Slowest,
}

impl Manner {
    pub fn calls(&self) -> Calls {
        let needs_stream = self.blocking.is_some() || self.graph_launches > 0;
        self.calls.unwrap_or(if needs_stream { Calls::Stream } else { Calls::Blocking })
    }

    pub fn wait(&self) -> Wait {
        self.blocking.unwrap_or(Wait::Never)
    }

    pub fn check(&self) -> Result<()> {
        if self.graph_launches > 0 && (self.calls(), self.wait()) != (Calls::Stream, Wait::Never) {
            let problem = "a graph cannot capture a wait, so -G needs -z 0 and --calls stream";
            return Err(Failure::bad_input(problem));
        }
        Ok(())
    }
}

impl Average {
    /// Every rank calls it with its own time, and all get the same.
    pub fn of(self, comm: &Communicator, seconds: f64) -> anyccl::Result<f64> {
        let (seconds, op) = match self {
            Self::First => (if comm.rank() == 0 { seconds } else { 0.0 }, ReduceOp::Max),
            Self::Mean => (seconds, ReduceOp::Avg),
            Self::Fastest => (seconds, ReduceOp::Min),
            Self::Slowest => (seconds, ReduceOp::Max),
        };
        let mut seconds = [seconds];
        comm.all_reduce(&mut seconds, op).map(|()| seconds[0])
    }
}

#[cfg(test)]
impl Manner {
    pub fn of(flags: &str) -> Self {
        use clap::{Args, Command, FromArgMatches};
        let command = Self::augment_args(Command::new("bench").no_binary_name(true));
        Self::from_arg_matches(&command.get_matches_from(flags.split_whitespace())).unwrap()
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use anyccl::Config;

    use super::*;

    #[test]
    fn each_average_picks_its_time_on_every_rank() {
        let report = |comm: Communicator| {
            let own = [2.0, 9.0, 1.0][comm.rank()];
            ["-a 0", "-a 1", "-a 2", "-a 3", ""]
                .map(|flag| Manner::of(flag).average.of(&comm, own).unwrap())
        };
        let ranks = Config::new().backend("host").connect_all(3).unwrap().into_iter();
        for thread in ranks.map(|comm| thread::spawn(move || report(comm))).collect::<Vec<_>>() {
            assert_eq!(thread.join().unwrap(), [2.0, 4.0, 1.0, 9.0, 9.0]);
        }
    }
}
