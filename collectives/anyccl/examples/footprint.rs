//! Prints how much resident memory the library adds to a rank, for messages of a given size.
//!
//!     anyccl run -n 8 -- target/release/examples/footprint MIB

use std::error::Error;

use anyccl::{Algorithm, Call, Collective, Communicator, Group, Keyword, ReduceOp};

/// The process's peak resident memory in KiB. It includes shared pages, which the peer counts too.
fn peak_kib() -> Result<u64, Box<dyn Error>> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mib: usize = std::env::args().nth(1).ok_or("usage: footprint MIB")?.parse()?;
    let mut buffer = vec![1f32; mib << 18];
    let before = peak_kib()?;

    let comm = Communicator::from_env()?;
    let part = buffer.len() / (2 * comm.size());
    let data = &mut buffer[..2 * part * comm.size()];
    for &algorithm in Algorithm::ALL {
        for collective in Collective::ALL.iter().filter(|&&collective| algorithm.serves(collective))
        {
            let call = match collective {
                Collective::AllReduce => {
                    Call::all_reduce(&mut *data, ReduceOp::pre_mul_sum(0.1f32))
                }
                Collective::ReduceScatter => Call::reduce_scatter(&mut *data, ReduceOp::Avg),
                Collective::AllGather => Call::all_gather(&mut *data),
                Collective::AllToAll => Call::all_to_all(&mut *data),
                Collective::Broadcast => Call::broadcast(&mut *data, 0),
                _ => continue,
            };
            comm.run(call.algorithm(algorithm))?;
        }
    }
    let mut exchange = Group::new();
    for (peer, pair) in data.chunks_mut(2 * part.max(1)).enumerate() {
        let (sent, received) = pair.split_at_mut(part);
        exchange.add(&comm, Call::send(sent, peer))?;
        exchange.add(&comm, Call::recv(received, peer))?;
    }
    exchange.run()?;

    let mut added = [peak_kib()? - before];
    comm.reduce(&mut added, ReduceOp::Max, 0)?;
    if comm.rank() == 0 {
        println!("{mib} MiB messages: at most {:.1} MiB a rank", added[0] as f64 / 1024.0);
    }
    Ok(())
}
