//! Averages a vector over the ranks. Run it under `anyccl run -n 4 --`.

use anyccl::{Communicator, ReduceOp};

fn main() -> anyccl::Result<()> {
    let comm = Communicator::from_env()?;
    let mut gradients = vec![comm.rank() as f32; 1024];
    comm.all_reduce(&mut gradients, ReduceOp::Avg)?;
    if comm.rank() == 0 {
        println!("{} ranks: the average is {}", comm.size(), gradients[0]);
    }
    Ok(())
}
