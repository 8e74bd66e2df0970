//! Calls that a stream runs with no help from the CPU, on a device that has no executor kernel.
//!
//! A call's commands are [cut into rounds](split). In each, the stream waits for the stamps of the
//! incoming messages, one kernel does all the copies and folds and checks the messages, and the stream
//! publishes the outgoing ones. The last kernel releases the slots and opens the stream's gate. After a
//! failure it does neither, and the [task](task) finds out why.

mod split;
mod steps;
mod task;

use steps::Words;
use task::RoundTask;

use super::list::CommandList;
use super::outstanding::Outstanding;
use super::task::CommandTask;
use crate::device_queue::DeviceQueue;
use crate::executor::Submission;
use crate::stream::{Claim, GateWords};
use crate::{CallId, Fault, RankContext, Request};

/// Whether a group might run in rounds: it is one call, on a stream that can.
pub fn may_run(group: &[Request<'_>]) -> bool {
    let [Request { context, stream: Some(stream), .. }] = group else { return false };
    // SAFETY: the stream is alive, and of that device.
    stream.device().info() == context.device.info()
        && unsafe { stream.device().runs_rounds(stream.handle) }
}

/// Runs such a group's call in rounds, or gives it back. Its gate has yet to be announced.
pub fn start<'a>(
    mut call: CommandTask,
    request: &'a Request<'a>,
    submission: &mut Submission<'a>,
) -> Option<CommandTask> {
    let context = &**request.context;
    let list = call.list.as_ref().filter(|list| call.is_next_on_stream && list.has_free_slots);
    let Some((rounds, outstanding)) = list.and_then(split::split).zip(Outstanding::of(context))
    else {
        return Some(call);
    };
    let gate = submission.batch.share_gate();
    let state = &mut anyccl_os::lock(&request.queue().state::<DeviceQueue>().encode_state);
    let mut prepare = || {
        let is_new = state.round_state.is_none();
        let own = state.round_state.map_or_else(|| context.resources.kernel_state(8), Ok)?;
        let words = Words { gate: &gate, halt: outstanding.halt_word(context)?, state: own };
        let mut steps = steps::encode(&rounds, &context.resources, words, is_new)?;
        steps::stage(&mut steps, &mut state.round_tables, &context.resources).map(|()| (own, steps))
    };
    let (own, steps) = match prepare() {
        Ok(prepared) => prepared,
        Err(anyccl_hal::Error::Unsupported(_)) => return Some(call),
        Err(error) => {
            call.fail(&error.into());
            return Some(call);
        }
    };
    let messages = task::Expected::of(&rounds);
    if !outstanding.add(&gate, messages.senders()) {
        return Some(call);
    }
    state.round_state = Some(own);
    call.list.take().into_iter().for_each(CommandList::discard);

    let id = call.id();
    submission.add(RoundTask::new(call, messages, gate.clone()));
    submission.need_no_haste();
    submission.defer(move |claims| {
        let claim = &mut claims[0];
        // SAFETY: the claim keeps the stream alive, and the task all else until the stream has ended the call.
        match unsafe { context.device.run_rounds(steps, claim.stream.handle) } {
            Ok(()) => claim.note_hold(),
            Err(error) => cut_short(context, id, error, claim, &gate),
        }
    });
    None
}

/// Lets the task of a call end, though not all of its steps were queued.
fn cut_short(
    context: &RankContext,
    id: CallId,
    error: anyccl_hal::Error,
    claim: &Claim<'_>,
    gate: &GateWords,
) {
    id.fail(context, &Fault::Device(error));
    let (device, stream) = (&context.device, claim.stream.handle);
    // SAFETY: the stream is alive, and keeps its counters for as long as it needs them.
    let signal = |word| unsafe { device.signal_padded(word, gate.value, stream) };
    if [gate.reached(), gate.ended()].into_iter().try_for_each(signal).is_err() {
        // SAFETY: as above.
        unsafe { device.synchronize_stream(stream) }.unwrap_or_else(|_| context.resources.leak());
        gate.end_from_cpu();
    }
}
