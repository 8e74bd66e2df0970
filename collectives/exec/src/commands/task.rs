//! One call of the command executor, from its ticket to its end.

use std::mem;
use std::sync::Arc;
use std::task::Poll;

use anyccl_control::Awaited;
use anyccl_hal::Keyword;
use anyccl_os::lock;
use anyccl_transport::{Fingerprint, Watch};

use super::compose::compose;
use super::list::CommandList;
use super::outstanding::Outstanding;
use crate::device_queue::DeviceQueue;
use crate::queued_call::QueuedCall;
use crate::stream::OrderedStream;
use crate::{CallId, Error, Fault, RankContext, Request, Result, Status, Task};

pub struct CommandTask {
    context: Arc<RankContext>,
    queued: QueuedCall,
    /// `None` once the device is done with it. If it never had one, the communicator has failed.
    pub list: Option<CommandList>,
    /// The call, as the ranks compare it, until its turn comes.
    unlogged: Option<Fingerprint>,
    /// Whether its queue's earlier calls will have ended when its stream comes to it.
    pub is_next_on_stream: bool,
}

impl CommandTask {
    /// Fixes the call's place in its queue. If it cannot be composed, the communicator fails, since its
    /// peers would wait for it.
    pub fn new(request: &Request<'_>) -> Self {
        let (context, queue) = (request.context, request.queue());
        let state = queue.state::<DeviceQueue>();
        let encode_state = &mut *lock(&state.encode_state);
        let taken = encode_state.take_from_kernel(context, queue);
        let stream = request.stream.and_then(OrderedStream::id);
        let follows = mem::replace(&mut encode_state.last_stream, stream) == stream;
        let is_next_on_stream = stream.is_some() && (follows || queue.tickets.is_idle());
        let queued = QueuedCall::new(context, &request.call);
        // Made first, so that a panic below drops it.
        let mut task = Self {
            context: context.clone(),
            queued,
            list: None,
            unlogged: None,
            is_next_on_stream,
        };
        if !context.endpoint.has_failed() {
            let number = task.queued.id.number;
            let composed = taken.and_then(|()| compose(encode_state, request, number));
            if let (Ok(_), Some((monitor, _))) = (&composed, state.replayed()) {
                encode_state.hand_to_kernel(monitor, number);
            }
            (task.list, task.unlogged) = composed.map_err(|fault| task.fail(&fault)).ok().unzip();
        }
        task
    }

    pub fn id(&self) -> CallId {
        self.queued.id
    }

    pub fn fail(&self, fault: &Fault) -> Error {
        self.queued.fail(&self.context, fault)
    }

    /// See [`CommandList::abort`].
    fn abort_list(&mut self) -> bool {
        let Some(list) = &mut self.list else { return true };
        // Its commands may overwrite the scratch memory of an earlier call on another stream.
        Outstanding::halt_all(&self.context);
        list.abort()
    }

    /// Says whether its turn has come, and logs that once.
    pub fn begin(&mut self) -> bool {
        let (queue, CallId { collective, number }) = (self.queued.queue(&self.context), self.id());
        let has_turn = self.queued.has_turn(queue);
        if let Some(fingerprint) = self.unlogged.take_if(|_| has_turn) {
            queue.log_start(number, &fingerprint, collective);
        }
        has_turn
    }

    /// See [`QueuedCall::record_poll`].
    pub fn record_poll(&mut self, status: Status, since: (&Watch, u64)) -> bool {
        let queue = self.queued.queue(&self.context);
        self.queued.record_poll(queue, status, Some(Awaited::Device), since)
    }
}

impl Task for CommandTask {
    fn context(&self) -> &RankContext {
        &self.context
    }

    fn name(&self) -> &'static str {
        self.id().collective.name()
    }

    fn queue_address(&self) -> Option<usize> {
        Some(self.queued.queue(&self.context).address())
    }

    fn poll(&mut self, watch: &mut Watch) -> Poll<Result<()>> {
        self.context.status()?;
        if self.list.is_some() && !self.begin() {
            watch.poll_on_timer();
            return Poll::Pending;
        }
        let Some(list) = &mut self.list else { return Poll::Ready(Ok(())) };
        let before = watch.progress();
        // SAFETY: it is the list's turn, and whoever submitted the call vouched for its buffers.
        let polled = unsafe { list.poll(anyccl_host::kernels(), watch) };
        let status = polled.map_err(|fault| self.queued.fail(&self.context, &fault))?;
        let is_in_flight = list.has_commands_in_flight();
        if self.record_poll(status, (watch, before)) {
            self.list = None;
            return Poll::Ready(Ok(()));
        }
        // Whatever it waits for, commands that are in flight may be what its peer lacks.
        if is_in_flight && watch.progress() == before {
            self.notice_loss(watch)?;
        }
        Poll::Pending
    }

    fn abort(&mut self, watch: &Watch) -> bool {
        if self.abort_list() || self.notice_loss(watch).is_err() {
            self.list = None;
        }
        self.list.is_none()
    }

    fn notice_loss(&self, watch: &Watch) -> Result<()> {
        self.context.device_loss(watch).map_or(Ok(()), |error| Err(self.fail(&error.into())))
    }
}

impl Drop for CommandTask {
    fn drop(&mut self) {
        if !self.queued.has_ended() {
            self.queued.cut_short(&self.context);
        }
        if !self.abort_list() {
            self.context.resources.leak();
        }
    }
}
