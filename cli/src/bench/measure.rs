//! Timing and checking one case.

use std::iter;
use std::time::{Duration, Instant};

use anyccl::{Collective, Communicator, Parts, ReduceOp, Stream, raw};

use super::graph::{Graph, Graphs};
use super::manner::{Calls, Manner, Wait};
use super::sweep::Case;
use super::timing::{MOST_QUEUED, Measurement, repeat};
use crate::failure::Result;
use crate::job::Job;
use crate::workload::Memory;
use crate::workload::operation::{Layout, Operation};
use crate::workload::values::Values;
use crate::workload::{Buffer, check_main_memory};

pub struct Bench<'a> {
    pub comm: &'a Communicator,
    /// `None` for blocking calls.
    stream: Option<&'a Stream>,
    input: Buffer<'a>,
    /// It also holds the input of a call that is in place.
    output: Buffer<'a>,
    manner: Manner,
    /// `None` unless calls are captured.
    graphs: Option<Graphs>,
}

impl<'a> Bench<'a> {
    /// The buffers serve every case, because a free on a GPU waits for its other ranks' streams.
    pub fn new(
        comm: &'a Communicator,
        stream: &'a Stream,
        manner: &Manner,
        memory: Memory,
        job: &Job,
        cases: &[Case],
    ) -> Result<Self> {
        let bytes = cases.iter().map(|case| case.bytes).max().unwrap_or(0);
        if memory.is_main(comm.device()) {
            check_main_memory(2 * job.local_ranks(), bytes, "-e")?;
        }
        // SAFETY: the stream outlives the bench.
        let graphs = || unsafe { Graphs::new(stream) };
        Ok(Self {
            comm,
            stream: (manner.calls() == Calls::Stream).then_some(stream),
            input: Buffer::new(stream, memory, bytes)?,
            output: Buffer::new(stream, memory, bytes)?,
            manner: *manner,
            graphs: (manner.graph_launches > 0).then(graphs).transpose()?,
        })
    }

    /// The result is the same on every rank.
    pub fn measure(&self, case: &Case, in_place: bool) -> Result<Measurement> {
        // Peers that wait for a rank that has failed must be released before it frees the buffers.
        self.try_measure(case, in_place).inspect_err(|_| self.comm.abort())
    }

    fn try_measure(&self, case: &Case, in_place: bool) -> Result<Measurement> {
        let (rank, ranks) = (self.comm.rank(), self.comm.size());
        let layout = Layout::new(case.operation, case.count, case.root, rank, ranks);
        let values = Values { data_type: case.data_type, op: case.op, ranks };
        let trial = Trial::new(self, case, &layout, values, in_place);

        trial.reset()?;
        let Manner { timing, group, graph_launches, checks, .. } = self.manner;
        trial.iterate(timing.warmup)?;
        let (seconds, iterations) = timing.measure(|iterations| trial.time(iterations))?;
        let calls = group * u64::from(graph_launches.max(1));
        let first_fault = (0..checks).map(|_| trial.check()).find(|wrong| *wrong != Ok(0));
        Ok(Measurement {
            seconds: seconds / calls as f64,
            iters: iterations.saturating_mul(calls),
            wrong: first_fault.unwrap_or(Ok(0))?,
        })
    }
}

/// A case, aimed at the buffers.
struct Trial<'a> {
    bench: &'a Bench<'a>,
    layout: &'a Layout,
    values: Values,
    /// The buffer that holds the input, and the element at which the input starts.
    input: (&'a Buffer<'a>, usize),
    output_start: usize,
    /// Of the larger buffer.
    bytes: usize,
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
        call.algorithm = case.algorithm;
        call.send_parts = Parts::packed(&layout.counts);
        call.recv_parts = Parts::packed(&layout.counts);
        let receive = (case.operation == Operation::SendRecv).then(|| {
            call.root = (rank + 1) % ranks;
            let mut receive = call.clone();
            receive.collective = Collective::Recv;
            receive.root = (rank + ranks - 1) % ranks;
            receive
        });
        let (input, bytes) = ((input, input_start), case.bytes);
        Self { bench, layout, values, input, output_start, bytes, call, receive }
    }

    /// Poisons the output and then writes the input, which in place covers some of it.
    fn reset(&self) -> Result<()> {
        let (input, input_start) = self.input;
        for segment in &self.layout.recv {
            self.bench.output.poison(self.output_start, segment, &self.values)?;
        }
        for segment in &self.layout.send {
            input.fill(input_start, segment, &self.values)?;
        }
        // On a shared GPU, these copies could be stuck behind a peer that waits for this rank.
        Ok(self.bench.comm.barrier()?)
    }

    /// Makes one call on fresh data, since repeated calls in place feed on their own results.
    fn check(&self) -> Result<u64> {
        self.reset()?;
        match &self.bench.graphs {
            Some(graphs) => self.replay(&graphs.capture(|| self.submit(1))?, 1)?,
            None => repeat(1, 1, self.bench.stream, || self.submit(1))?,
        }
        let tolerance = self.values.tolerance(
            self.bench.comm,
            (self.call.collective, self.call.root),
            self.bytes,
        );
        let mut wrong = [0];
        for segment in &self.layout.recv {
            let (start, tolerance) = (self.output_start, tolerance(segment.series));
            wrong[0] += self.bench.output.count_beyond(start, segment, &self.values, tolerance)?;
        }
        self.bench.comm.all_reduce(&mut wrong, ReduceOp::Sum)?;
        Ok(wrong[0])
    }

    /// Runs the iterations, and waits for the last. It gives the time that is not to count.
    fn iterate(&self, iterations: u64) -> Result<Duration> {
        let Bench { comm, stream, manner, .. } = *self.bench;
        let run =
            |times| repeat(times, MOST_QUEUED / manner.group, stream, || self.submit(manner.group));
        let mut untimed = Duration::ZERO;
        if manner.wait() == Wait::Never {
            run(iterations)?;
            return Ok(untimed);
        }
        for _ in 0..iterations {
            run(1)?;
            match manner.wait() {
                Wait::Never | Wait::Alone => {}
                Wait::WithBarrier => comm.barrier()?,
                Wait::WithUntimedBarrier => {
                    let start = Instant::now();
                    comm.barrier()?;
                    untimed += start.elapsed();
                }
            }
        }
        Ok(untimed)
    }

    fn replay(&self, graph: &Graph<'_>, launches: u32) -> Result<()> {
        // SAFETY: the buffers outlive the trial, and `repeat` waits before they are touched.
        repeat(launches.into(), MOST_QUEUED, self.bench.stream, || unsafe { graph.launch() })?;
        // A stream does not report the failure of a replay.
        Ok(self.bench.comm.status()?)
    }

    /// Makes the call `times` times, in one group.
    fn submit(&self, times: u64) -> anyccl::Result<()> {
        let (comm, stream) = (self.bench.comm, self.bench.stream);
        if times == 1 && self.receive.is_none() {
            // SAFETY: the buffers hold the largest case, and `repeat` waits before they are touched.
            return unsafe { comm.submit(&self.call, stream) };
        }
        let mut group = raw::Group::new();
        for call in (0..times).flat_map(|_| iter::once(&self.call).chain(&self.receive)) {
            group.add(comm, call.clone(), stream)?;
        }
        // SAFETY: as above. The halves of an exchange use different buffers, and like calls run in turn.
        unsafe { group.submit() }
    }

    /// The mean seconds for an iteration and all its replays. A rank that only sends may run ahead.
    /// Ranks agree on every time, so they also agree on how many calls to make.
    fn time(&self, iterations: u64) -> Result<f64> {
        let Bench { comm, manner, graphs, .. } = self.bench;
        let queue_all = || (0..iterations).try_for_each(|_| self.submit(manner.group));
        let graph = graphs.as_ref().map(|graphs| graphs.capture(queue_all)).transpose()?;
        comm.barrier()?;
        let start = Instant::now();
        let untimed = match &graph {
            Some(graph) => self.replay(graph, manner.graph_launches).map(|()| Duration::ZERO),
            None => self.iterate(iterations),
        }?;
        let seconds = start.elapsed().saturating_sub(untimed).as_secs_f64();
        Ok(manner.average.of(comm, seconds / iterations as f64)?)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use anyccl::{Compression, Config, DataType, UniqueId};

    use super::*;
    use crate::workload::values::Op;

    /// What each of two ranks counts as wrong in a sum of 100 elements, after `spoil` has changed
    /// the call.
    fn wrong_after(spoil: fn(&mut raw::Call<'_>)) -> Vec<u64> {
        let operation = Operation::Collective(Collective::AllReduce);
        let (data_type, op) = (DataType::I32, Some(Op::Sum));
        let case =
            Case { operation, data_type, op, root: 0, count: 100, bytes: 400, algorithm: None };
        wrong_among(Config::new().backend("host").connect_all(2).unwrap(), case, spoil)
    }

    fn wrong_among(
        ranks: Vec<Communicator>,
        case: Case,
        spoil: fn(&mut raw::Call<'_>),
    ) -> Vec<u64> {
        let Case { operation, data_type, op, .. } = case;
        let check = move |comm: Communicator| {
            let stream = Stream::new(comm.device()).unwrap();
            let buffer = || Buffer::new(&stream, Memory::Host, case.bytes).unwrap();
            let (input, output) = (buffer(), buffer());
            let manner = Manner::of("");
            let bench = Bench { comm: &comm, stream: None, input, output, manner, graphs: None };
            let layout = Layout::new(operation, case.count, 0, comm.rank(), 2);
            let values = Values { data_type, op, ranks: 2 };
            let mut trial = Trial::new(&bench, &case, &layout, values, false);
            // The right result of an earlier call must not hide the fault.
            assert_eq!(trial.check(), Ok(0));
            spoil(&mut trial.call);
            trial.check().unwrap()
        };
        let threads: Vec<_> =
            ranks.into_iter().map(|comm| thread::spawn(move || check(comm))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    }

    #[test]
    fn a_compressed_result_is_judged_by_the_bound() {
        let operation = Operation::Collective(Collective::AllReduce);
        let (data_type, op, count) = (DataType::F32, Some(Op::Sum), 1 << 16);
        let case =
            Case { operation, data_type, op, root: 0, count, bytes: 4 * count, algorithm: None };
        let config = Config::new().backend("host").interfaces("lo").compress(Compression::Int8);
        let id = config.unique_id().unwrap().to_bytes();
        let join = |rank: usize| {
            let config = config.clone().rank(rank, 2).host_id(rank.to_string());
            config.rendezvous(UniqueId::from_bytes(&id).unwrap()).connect_async()
        };
        let ranks = [0, 1].map(join).map(|joining| joining.wait().unwrap());
        // An average is half of the sum.
        for wrong in wrong_among(ranks.into(), case, |call| call.op = ReduceOp::Avg) {
            assert!(wrong > count as u64, "{wrong}");
        }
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
