//! Making a step's call, and checking its result.

use anyccl::{
    Algorithm, Call, Collective, Communicator, DataType, Memory, Parts, ReduceOp, Result, Stream,
    raw,
};
use emulated_graph::Graph;

use crate::event::{Event, emit};
use crate::step::{AlgorithmChoice, Mode, Operation, ScenarioStep};

const REPLAYS: usize = 3;

/// Makes the steps' calls as one group, in the first one's mode, and reports any wrong result.
/// Only a step that is alone can be started.
pub fn make(comm: &Communicator, stream: &Stream, steps: &[ScenarioStep]) -> Result<()> {
    let jobs: Vec<_> = (steps.iter().filter(|step| step.involves(comm.rank())))
        .map(|step| RankStep::new(step, comm))
        .collect();
    let outputs = match &jobs[..] {
        [] => return Ok(()),
        [job] if job.step.mode == Mode::Started => vec![job.start(comm)?],
        [first, ..] => submit(comm, stream, &jobs, first.step.mode)?,
    };
    for (job, output) in jobs.iter().zip(outputs) {
        if let Some(index) = output.iter().zip(&job.expected).position(|(got, due)| got != due) {
            let (got, due, step) = (output[index], job.expected[index], job.step);
            emit(Event::Wrong(format!("element {index} is {got}, not {due}, after {step:?}")));
        }
    }
    Ok(())
}

fn submit(
    comm: &Communicator,
    stream: &Stream,
    jobs: &[RankStep],
    mode: Mode,
) -> Result<Vec<Vec<i32>>> {
    let upload = |values: &[i32]| -> Result<Memory> {
        let memory = comm.device().allocate(size_of_val(values))?;
        // SAFETY: both ranges are that long, and the copy has run before either is used again.
        unsafe { stream.copy(memory.as_ptr(), values.as_ptr().cast(), memory.bytes()) }?;
        stream.synchronize().map(|()| memory)
    };
    let buffers: Vec<_> = (jobs.iter())
        .map(|job| Ok((upload(&job.input)?, upload(&job.blank())?)))
        .collect::<Result<_>>()?;
    let order = (mode != Mode::Blocking).then_some(stream);
    let submit = || {
        let mut calls =
            jobs.iter().zip(&buffers).map(|(job, (input, output))| job.raw(input, output));
        if jobs.len() == 1 {
            // SAFETY: the buffers are the call's alone until the stream has been synchronized.
            return calls.try_for_each(|call| unsafe { comm.submit(&call, order) });
        }
        let mut group = raw::Group::new();
        calls.try_for_each(|call| group.add(comm, call, order))?;
        // SAFETY: as above.
        unsafe { group.submit() }
    };
    let submitted = match mode {
        Mode::Replayed if emulated_graph::BACKENDS.contains(&&*comm.device().info().backend) => {
            let graph = Graph::capture(stream, submit)?;
            (0..REPLAYS).for_each(|_| graph.launch(stream));
            // Only the communicator hears of a replay's failure.
            stream.synchronize().and_then(|()| comm.status())
        }
        Mode::Replayed => (0..REPLAYS).try_for_each(|_| submit()),
        _ => submit(),
    };
    submitted.and(stream.synchronize())?;

    let download = |(job, (_, memory)): (&RankStep, &(Memory, Memory))| {
        let mut output = job.blank();
        // SAFETY: as for the upload.
        unsafe { stream.copy(output.as_mut_ptr().cast(), memory.as_ptr(), memory.bytes()) }?;
        stream.synchronize().map(|()| output)
    };
    jobs.iter().zip(&buffers).map(download).collect()
}

/// A step as one rank sees it.
struct RankStep {
    step: ScenarioStep,
    rank: usize,
    input: Vec<i32>,
    expected: Vec<i32>,
    sent: Vec<usize>,
    received: Vec<usize>,
    op: ReduceOp,
    algorithm: Option<Algorithm>,
}

impl RankStep {
    fn new(step: &ScenarioStep, comm: &Communicator) -> Self {
        let (rank, size) = (comm.rank(), comm.size());
        Self {
            step: *step,
            rank,
            input: step.input(rank, size),
            expected: step.output(rank, size),
            sent: (0..size).map(|to| step.part(rank, to)).collect(),
            received: (0..size).map(|from| step.part(from, rank)).collect(),
            op: if step.max { ReduceOp::Max } else { ReduceOp::Sum },
            algorithm: match step.algorithm {
                AlgorithmChoice::Auto => None,
                AlgorithmChoice::Direct => Some(Algorithm::Direct),
                AlgorithmChoice::Ring => Some(Algorithm::Ring),
            },
        }
    }

    /// An output in which every element is wrong.
    fn blank(&self) -> Vec<i32> {
        self.expected.iter().map(|value| !value).collect()
    }

    fn raw(&self, input: &Memory, output: &Memory) -> raw::Call<'_> {
        let ScenarioStep { operation, root, unsigned, .. } = self.step;
        let (collective, root) = match operation {
            Operation::AllReduce => (Collective::AllReduce, 0),
            Operation::Reduce => (Collective::Reduce, root),
            Operation::Broadcast => (Collective::Broadcast, root),
            Operation::AllGather => (Collective::AllGather, 0),
            Operation::ReduceScatter => (Collective::ReduceScatter, 0),
            Operation::Gather => (Collective::Gather, root),
            Operation::Scatter => (Collective::Scatter, root),
            Operation::AllToAll => (Collective::AllToAll, 0),
            Operation::AllGatherV => (Collective::AllGatherV, 0),
            Operation::AllToAllV => (Collective::AllToAllV, 0),
            Operation::Barrier => (Collective::Barrier, 0),
            Operation::Message { to } if to == self.rank => (Collective::Recv, root),
            Operation::Message { to } => (Collective::Send, to),
        };
        let data_type = if unsigned { DataType::U32 } else { DataType::I32 };
        let mut call = raw::Call::new(collective, data_type, self.sent[self.rank]);
        (call.send, call.recv) = (input.as_ptr(), output.as_ptr());
        (call.op, call.root, call.algorithm) = (self.op, root, self.algorithm);
        call.send_parts = Parts::packed(&self.sent);
        call.recv_parts = Parts::packed(&self.received);
        call
    }

    fn start(&self, comm: &Communicator) -> Result<Vec<i32>> {
        let (op, root) = (self.op, self.step.root);
        let pair = (self.input.clone(), self.blank());
        let call = match self.step.operation {
            Operation::AllReduce => Call::all_reduce(pair, op),
            Operation::Reduce => Call::reduce(pair, op, root),
            Operation::Broadcast => Call::broadcast(pair, root),
            Operation::AllGather => Call::all_gather(pair),
            Operation::ReduceScatter => Call::reduce_scatter(pair, op),
            Operation::Gather => Call::gather(pair, root),
            Operation::Scatter => Call::scatter(pair, root),
            Operation::AllToAll => Call::all_to_all(pair),
            Operation::AllGatherV => Call::all_gather_v(pair, &self.received),
            Operation::AllToAllV => Call::all_to_all_v(pair, &self.sent, &self.received),
            Operation::Barrier => return self.finish(comm, Call::barrier()).map(|()| pair.1),
            Operation::Message { to } if to == self.rank => {
                return self.finish(comm, Call::recv(pair.1, root));
            }
            Operation::Message { to } => {
                return self.finish(comm, Call::send(pair.0, to)).map(|_| pair.1);
            }
        };
        self.finish(comm, call).map(|(_, output)| output)
    }

    fn finish<B: Send + 'static>(&self, comm: &Communicator, mut call: Call<'_, B>) -> Result<B> {
        if let Some(algorithm) = self.algorithm {
            call = call.algorithm(algorithm);
        }
        Ok(comm.start(call).wait()?)
    }
}
