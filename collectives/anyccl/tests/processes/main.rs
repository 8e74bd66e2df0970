//! The library in processes that die, fork, take signals or are confined.

#[path = "../common/mod.rs"]
mod common;
mod confinement;
mod forking;
mod leaks;
mod process;
mod signals;
mod splits;
mod start_up;

use std::time::Duration;

use anyccl::{Call, Communicator, Config, ReduceOp, Stream};
use common::transports;

/// Stays on loopback, and turns a hang into an error.
fn config() -> Config {
    Config::new().interfaces("lo").timeout(Duration::from_secs(60))
}

/// Makes calls of every kind on all ranks, which opens links and starts threads. The streams keep
/// theirs.
fn exercise(comms: &[Communicator]) -> Vec<Stream> {
    let on_rank = |comm: &Communicator| {
        assert_works(comm);
        let stream = Stream::new(comm.device()).unwrap();
        let sums = comm.enqueue(Call::all_reduce(vec![1u32; 1 << 20], ReduceOp::Sum), &stream);
        assert!(sums.wait().unwrap().iter().all(|&sum| sum == comm.size() as u32));
        stream.synchronize().unwrap();
        stream
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = comms.iter().map(|comm| scope.spawn(move || on_rank(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Checks that every rank takes part.
fn assert_works(comm: &Communicator) {
    let mut total = [1];
    comm.all_reduce(&mut total, ReduceOp::Sum).unwrap();
    assert_eq!(total, [comm.size() as i32]);
}
