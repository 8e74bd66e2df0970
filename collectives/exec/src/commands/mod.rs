//! The command executor: Programs as copies and reductions on a device's streams.
//!
//! The device moves the data and the CPU speaks the link protocol. A call is composed into a
//! [`CommandList`](list::CommandList) with every address in it. Polling that *admits* each command once
//! its messages have arrived with the right fingerprints and its slots are free. It *retires* the
//! command, by publishing and releasing those slots, once the device has done it. Several commands are
//! between the two at a time.
//!
//! A command reaches the device in one of three ways:
//!
//! - With no stream, it is queued when it is admitted, on a stream that never waits.
//! - On a stream, all are [queued ahead](ahead) by the caller, each behind a wait that its admission
//!   ends. Queueing later could deadlock: the work might land behind the held stream in a hardware
//!   queue, or need a driver lock that is held until that stream ends.
//! - On a stream that can speak the link protocol itself, a call may run [in rounds](rounds).

mod ahead;
mod compose;
mod dispatcher;
mod list;
mod outstanding;
mod rounds;
mod stage;
mod streams;
mod task;
mod work;

use std::collections::HashSet;

use ahead::DevicePart;
use anyccl_plan::Collective;
use streams::Dealer;
use task::CommandTask;

use crate::context::Launches;
use crate::executor::{Executor, Submission};
use crate::stream::StreamlessCall;
use crate::{Fault, RankContext, Result, refusals};

/// It takes the calls of ranks whose device is not the CPU.
pub struct CommandExecutor;

impl Executor for CommandExecutor {
    fn open(&self, context: &RankContext) -> Option<Box<dyn Launches>> {
        (!context.is_cpu).then(|| Box::<outstanding::Outstanding>::default() as _)
    }

    unsafe fn submit(&self, submission: &mut Submission<'_>) -> Result<()> {
        let requests = submission.take(|request| !request.context.is_cpu);
        if requests.is_empty() {
            return Ok(());
        }
        refusals::check_commands(&requests)?;
        let tries_rounds = rounds::may_run(submission.all());
        if tries_rounds { submission.order_unannounced() } else { submission.order_on_streams() }?;
        let (mut dealer, mut tasks, mut places) = (Dealer::default(), Vec::new(), Vec::new());
        for &request in &requests {
            let mut task = CommandTask::new(request);
            if tries_rounds {
                let Some(left) = rounds::start(task, request, submission) else { return Ok(()) };
                task = left;
                submission.claims[0].signal_reached().map_err(|error| task.fail(&error.into()))?;
            }
            if let Some(place) = dealer.deal(&mut task, request, &mut submission.claims) {
                places.push((tasks.len(), place));
            } else if let Some(list) = task.list.as_mut().filter(|list| list.uses_device()) {
                list.streamless = StreamlessCall::new(request.context, request.queue());
            }
            tasks.push(task);
        }
        streams::share_dispatchers(&mut tasks, &requests, &places);
        let (mut parts, mut owners) = (Vec::new(), Vec::new());
        for (nth, (precedence, stream)) in places {
            let list = tasks[nth].list.as_mut().expect("only a call with a list is dealt");
            parts.push(DevicePart::take_from(list, precedence, stream));
            owners.push((requests[nth].context, tasks[nth].id()));
        }
        let mut followed = HashSet::new();
        for (task, request) in tasks.iter_mut().zip(&requests).rev() {
            if request.call.collective == Collective::Send
                && !followed.insert(request.queue().address())
            {
                task.list.iter_mut().for_each(|list| list.is_followed = true);
            }
        }
        tasks.into_iter().for_each(|task| submission.add(task));
        submission.defer(move |_| {
            let fail = |nth: usize, error: &anyccl_hal::Error| {
                let (context, id) = owners[nth];
                id.fail(context, &Fault::Device(error.clone()));
            };
            // SAFETY: the claims keep the streams alive, and the batch is polled to its end.
            unsafe { ahead::queue_ahead(parts, fail) };
        });
        Ok(())
    }
}
