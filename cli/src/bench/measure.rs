//! Timing and checking one case.

use std::time::Instant;

use anyccl::{Collective, Communicator, Parts, ReduceOp, Stream, raw};

use super::buffer::Buffer;
use super::operation::{Layout, Operation};
use super::sweep::Case;
use super::values::Values;
use crate::failure::Result;

/// Without `--iters`, the time is the median of this many batches.
const BATCHES: usize = 5;
/// Long enough to dwarf the clock and the skew between ranks, and shorter than most disturbances.
const BATCH_SECONDS: f64 = 0.004;

/// The same on every rank.
#[derive(Clone, Copy, Debug)]
pub struct Measurement {
    /// For one call.
    pub seconds: f64,
    /// The calls that were timed.
    pub iters: u64,
    /// The wrong elements of all ranks.
    pub wrong: u64,
}

pub struct Bench<'a> {
    pub comm: &'a Communicator,
    pub stream: Option<Stream>,
    pub input: Buffer,
    /// It also holds the input of a call that is in place.
    pub output: Buffer,
    pub warmup: u64,
    pub iters: Option<u64>,
}

impl Bench<'_> {
    pub fn measure(&self, case: &Case, in_place: bool) -> Result<Measurement> {
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        let layout = Layout::new(case.operation, case.count, case.root, rank, ranks);
        let values = Values { data_type: case.data_type, op: case.op, ranks };
        let trial = Trial::new(self, case, &layout, values, in_place);

        trial.reset()?;
        trial.call(self.warmup)?;
        let (seconds, iters) = match self.iters {
            Some(iters) => (trial.time(iters)?, iters),
            None => trial.time_adaptively()?,
        };
        Ok(Measurement { seconds, iters, wrong: trial.check()? })
    }
}

/// A case, aimed at the buffers.
struct Trial<'a> {
    bench: &'a Bench<'a>,
    layout: &'a Layout,
    values: Values,
    /// The buffer that holds the input, and the element at which the input starts.
    input: (&'a Buffer, usize),
    output_start: usize,
    call: raw::Call<'a>,
    /// The other half of an exchange.
    receive: Option<raw::Call<'a>>,
}

impl<'a> Trial<'a> {
    fn new(
        bench: &'a Bench<'a>,
        case: &Case,
        layout: &'a Layout,
        values: Values,
        in_place: bool,
    ) -> Self {
        let (rank, ranks) = (bench.comm.rank(), bench.comm.size());
        let (input_start, output_start) = if in_place { layout.in_place_starts } else { (0, 0) };
        let input = if in_place { &bench.output } else { &bench.input };
        let size = case.data_type.size();

        let mut call =
            raw::Call::new(case.operation.collective(), case.data_type, layout.own_count);
        call.send = input.as_ptr().wrapping_add(input_start * size);
        call.recv = bench.output.as_ptr().wrapping_add(output_start * size);
        call.op = values.reduce_op(rank);
        call.root = case.root;
        call.send_parts = Parts::packed(&layout.counts);
        call.recv_parts = Parts::packed(&layout.counts);
        let receive = (case.operation == Operation::SendRecv).then(|| {
            call.root = (rank + 1) % ranks;
            let mut receive = call.clone();
            receive.collective = Collective::Recv;
            receive.root = (rank + ranks - 1) % ranks;
            receive
        });
        Self { bench, layout, values, input: (input, input_start), output_start, call, receive }
    }

    /// Poisons the output and then writes the input, which in place covers some of it.
    fn reset(&self) -> Result<()> {
        let (input, input_start) = self.input;
        for segment in &self.layout.recv {
            self.bench.output.poison(self.output_start, segment, &self.values)?;
        }
        let mut segments = self.layout.send.iter();
        segments.try_for_each(|segment| input.fill(input_start, segment, &self.values))
    }

    /// Makes one call on fresh data, since repeated calls in place feed on their own results.
    fn check(&self) -> Result<u64> {
        self.reset()?;
        self.call(1)?;
        let mut wrong = [0];
        for segment in &self.layout.recv {
            wrong[0] += self.bench.output.count_wrong(self.output_start, segment, &self.values)?;
        }
        self.bench.comm.all_reduce(&mut wrong, ReduceOp::Sum)?;
        Ok(wrong[0])
    }

    /// Makes the call `times` times, and waits for the last.
    fn call(&self, times: u64) -> Result<()> {
        /// Bounds the memory that queued calls take.
        const MOST_QUEUED: u64 = 4096;
        let mut left = times;
        while left > 0 {
            let now = left.min(MOST_QUEUED);
            let submitted = (0..now).try_for_each(|_| self.submit());
            // Even after an error, nothing may stay queued on the buffers.
            let finished = self.bench.stream.as_ref().map_or(Ok(()), Stream::synchronize);
            submitted.and(finished)?;
            left -= now;
        }
        Ok(())
    }

    fn submit(&self) -> anyccl::Result<()> {
        let (comm, stream) = (self.bench.comm, self.bench.stream.as_ref());
        let Some(receive) = &self.receive else {
            // SAFETY: the buffers hold the largest case, and `call` waits before they are touched.
            return unsafe { comm.submit(&self.call, stream) };
        };
        let mut group = raw::Group::new();
        group.add(comm, self.call.clone(), stream)?;
        group.add(comm, receive.clone(), stream)?;
        // SAFETY: as above, and the two halves use different buffers.
        unsafe { group.submit() }
    }

    /// The mean seconds for a call on the slowest rank. A rank that only sends may run ahead.
    fn time(&self, calls: u64) -> Result<f64> {
        self.bench.comm.barrier()?;
        let start = Instant::now();
        self.call(calls)?;
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        self.bench.comm.all_reduce(&mut seconds, ReduceOp::Max)?;
        Ok(seconds[0])
    }

    /// Ranks agree on every time, so they also agree on how many calls to make.
    fn time_adaptively(&self) -> Result<(f64, u64)> {
        let mut calls = 1;
        let mut times = Vec::new();
        while times.len() < BATCHES {
            let seconds = self.time(calls)?;
            // A short batch starts the count again, so one slow call cannot settle it.
            if seconds * (calls as f64) < BATCH_SECONDS / 2.0 {
                calls = ((BATCH_SECONDS / seconds).ceil() as u64).clamp(2 * calls, 64 * calls);
                times.clear();
            } else {
                times.push(seconds);
            }
        }
        times.sort_by(f64::total_cmp);
        Ok((times[BATCHES / 2], calls * BATCHES as u64))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use anyccl::{Config, DataType};

    use super::super::args::Memory;
    use super::super::values::Op;
    use super::*;

    /// What each of two ranks counts as wrong in a sum of 100 elements, after `spoil` has changed
    /// the call.
    fn wrong_after(spoil: fn(&mut raw::Call<'_>)) -> Vec<u64> {
        let operation = Operation::Collective(Collective::AllReduce);
        let (data_type, op) = (DataType::I32, Some(Op::Sum));
        let case = Case { operation, data_type, op, root: 0, count: 100, bytes: 400 };
        let check = move |comm: Communicator| {
            let buffer = || Buffer::new(comm.device(), Memory::Host, case.bytes).unwrap();
            let (input, output) = (buffer(), buffer());
            let bench = Bench { comm: &comm, stream: None, input, output, warmup: 0, iters: None };
            let layout = Layout::new(operation, case.count, 0, comm.rank(), 2);
            let values = Values { data_type, op, ranks: 2 };
            let mut trial = Trial::new(&bench, &case, &layout, values, false);
            // The right result of an earlier call must not hide the fault.
            assert_eq!(trial.check(), Ok(0));
            spoil(&mut trial.call);
            trial.check().unwrap()
        };
        let ranks = Config::new().backend("host").connect_all(2).unwrap().into_iter();
        let threads: Vec<_> = ranks.map(|comm| thread::spawn(move || check(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }

    #[test]
    fn a_dropped_tail_is_counted_over_all_ranks() {
        assert_eq!(wrong_after(|call| call.count -= 3), [6, 6]);
    }

    #[test]
    fn a_wrong_operator_spoils_every_element() {
        assert_eq!(wrong_after(|call| call.op = ReduceOp::Max), [200, 200]);
    }
}
