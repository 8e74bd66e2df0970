//! Prints what a number of live communicators cost a rank, and how long a short-lived one takes.
//!
//!     anyccl run -n 8 -- target/release/examples/splits COUNT

use std::error::Error;
use std::fs;
use std::time::Instant;

use anyccl::{Communicator, ReduceOp};

const SHORT_LIVED: u32 = 200;

/// Descriptors, threads, and KiB of resident memory and of page tables. Resident memory includes shared
/// pages, which the peer counts too.
fn holdings() -> Result<[u64; 4], Box<dyn Error>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let field = |name: &str| -> Result<u64, Box<dyn Error>> {
        let line = status.lines().find_map(|line| line.strip_prefix(name)).ok_or(name)?;
        Ok(line.trim_end_matches("kB").trim().parse()?)
    };
    let descriptors = fs::read_dir("/proc/self/fd")?.count() as u64;
    Ok([descriptors, field("Threads:")?, field("VmRSS:")?, field("VmPTE:")?])
}

fn main() -> Result<(), Box<dyn Error>> {
    let count: usize = std::env::args().nth(1).ok_or("usage: splits COUNT")?.parse()?;
    let world = Communicator::from_env()?;
    let split = || -> Result<Communicator, Box<dyn Error>> {
        let comm = world.split(Some(0), 0)?.ok_or("no communicator")?;
        comm.barrier()?;
        Ok(comm)
    };
    world.barrier()?;

    let (start, mut live) = (Instant::now(), Vec::new());
    for _ in 0..count {
        let comm = split()?;
        comm.all_reduce(&mut [1f32; 4], ReduceOp::Sum)?;
        live.push(comm);
    }
    let (seconds, mut most) = (start.elapsed().as_secs_f64(), holdings()?);
    world.all_reduce(&mut most, ReduceOp::Max)?;
    drop(live);
    world.barrier()?;

    let start = Instant::now();
    (0..SHORT_LIVED).try_for_each(|_| split().map(drop))?;
    let each = start.elapsed() / SHORT_LIVED;
    if world.rank() == 0 {
        let [descriptors, threads, resident, tables] = most;
        let [resident, tables] = [resident, tables].map(|kib| kib as f64 / 1024.0);
        println!(
            "{count} communicators of {} ranks: {seconds:.3} s, and a rank has at most {descriptors} \
             descriptors, {threads} threads, {resident:.1} MiB resident and {tables:.1} MiB of page tables",
            world.size()
        );
        println!("a split, a barrier and a drop: {each:.1?}");
    }
    Ok(())
}
