//! The crate as its users see it. The conformance suite covers the arithmetic.

mod added_transport;
mod arguments;
mod asynchronous;
mod blame;
#[path = "../common/mod.rs"]
mod common;
mod compression;
mod failures;
mod joining;
mod nesting;
mod operations;
mod plans;
mod queued;
mod recording;
mod shrinking;
mod single_copy;
mod tuning;
mod windows;
mod zero_copy;

use std::time::Duration;

use anyccl::{Communicator, Config};
use common::transports;

/// More elements than a link's rings and sockets hold, so that a send has to wait.
const HUGE: usize = 8 << 20;

/// A message about these ranks of this process, as the program gets it.
fn about(ranks: &[usize], message: &str) -> String {
    let (pid, host) = (std::process::id(), rustix::system::uname());
    let place = |rank| format!("rank {rank} is pid {pid} on {}", host.nodename().to_string_lossy());
    format!("{message} ({})", ranks.iter().map(place).collect::<Vec<_>>().join("; "))
}

/// Stays on loopback, and turns a hang into an error.
fn config() -> Config {
    Config::new().interfaces("lo").timeout(Duration::from_secs(60))
}

/// Runs `body` on a thread for each item, and gives the results in order.
fn in_parallel<I: Send, T: Send>(
    items: impl IntoIterator<Item = I>,
    body: impl Fn(I) -> T + Sync,
) -> Vec<T> {
    std::thread::scope(|scope| {
        let threads: Vec<_> = items.into_iter().map(|item| scope.spawn(|| body(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn on_ranks<T: Send>(
    config: &Config,
    ranks: usize,
    body: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    in_parallel(config.connect_all(ranks).unwrap(), body)
}

/// Checks that every rank takes part.
fn assert_works(comm: &Communicator) {
    let mut ranks = vec![u32::MAX; comm.size()];
    comm.all_gather((&[comm.rank() as u32], &mut ranks)).unwrap();
    assert_eq!(ranks, (0..comm.size() as u32).collect::<Vec<_>>());
}
