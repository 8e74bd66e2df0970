//! What an executor implements, and what it is given.

use std::fmt;
use std::sync::{Arc, MutexGuard};

use anyccl_os::lock;
use smallvec::SmallVec;

use crate::call::{Call, Extents};
use crate::context::Launches;
use crate::progress::SharedEnd;
use crate::stream::{Claim, Gate, Observer, OrderedStream, Predecessor};
use crate::{Batch, OnEnd, OpQueue, Progress, RankContext, Result, Task, Urgency};

/// A way to run Programs. It knows no algorithm, and speaks the same link protocol as the others, so
/// that the ranks of one call may each use a different one.
pub trait Executor: Sync {
    /// Gets ready for a new rank. It gives something only if it will run calls that have no task.
    fn open(&self, _context: &RankContext) -> Option<Box<dyn Launches>> {
        None
    }

    /// [Takes](Submission::take) those of a group's calls that it runs, and starts them. It polls and
    /// aborts each through the [`Task`] that it adds, or else through its [`Launches`].
    ///
    /// After an error, it has either made no call or failed their communicators.
    ///
    /// # Safety
    ///
    /// As for [`submit`](crate::submit()).
    unsafe fn submit(&self, submission: &mut Submission<'_>) -> Result<()>;
}

/// A checked call, as one of a group.
pub struct Request<'a> {
    /// Its rank.
    pub context: &'a Arc<RankContext>,
    /// What polls that rank's calls for their callers.
    pub progress: &'a Progress,
    /// The call.
    pub call: Call<'a>,
    /// What the check made of its buffers.
    pub extents: Extents,
    /// The stream that orders it, if any.
    pub stream: Option<&'a OrderedStream>,
}

impl<'a> Request<'a> {
    #[inline]
    pub(crate) fn queue(&self) -> &'a OpQueue {
        self.context.queue(self.call.collective, self.call.root)
    }

    /// Whether neither its rank nor its stream is on a GPU.
    #[inline]
    pub(crate) fn is_on_cpu(&self) -> bool {
        self.context.is_cpu && self.stream.is_none_or(|stream| stream.id().is_none())
    }

    /// Stands for the program's waits for these calls.
    pub fn observer_of(requests: &[Self]) -> Observer {
        let streams = requests.iter().filter_map(|request| request.stream?.id());
        let observer = Observer::new(requests.iter().map(|request| request.context), streams);
        if requests.iter().all(Self::is_on_cpu) { observer.on_cpu() } else { observer }
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { context, call, stream, .. } = self;
        let mut request = f.debug_struct("Request");
        request.field("rank", &context.rank).field("call", call).field("stream", stream).finish()
    }
}

pub type Requests<'a> = SmallVec<[&'a Request<'a>; 4]>;

type Deferred<'a> = Box<dyn FnOnce(&mut [Claim<'a>]) + 'a>;

/// Streams and queues must all see two groups in one order, or each waits for the other. So a group locks
/// all of its own while it is made. It locks no others, since a driver may block it.
#[derive(Default)]
pub(crate) struct Locks<'a> {
    claims: SmallVec<[Claim<'a>; 1]>,
    queues: SmallVec<[MutexGuard<'a, ()>; 2]>,
}

impl<'a> Locks<'a> {
    /// A CPU's calls that block take their tickets with no lock.
    #[inline(always)]
    pub(crate) fn new(all: &'a [Request<'a>], blocks: bool) -> Self {
        let mut locks = Self::default();
        let needs_queue = |request: &&Request<'_>| !(blocks && request.context.is_cpu);
        let mut add_stream = |stream: &'a OrderedStream| locks.claims.push(stream.claim());
        let mut add_queue = |queue: &'a OpQueue| locks.queues.push(lock(&queue.submitting));
        if let [only] = all {
            only.stream.map(add_stream);
            Some(only).filter(needs_queue).map(Request::queue).map(add_queue);
            return locks;
        }
        let mut streams = SmallVec::<[&OrderedStream; 1]>::new();
        for stream in all.iter().filter_map(|request| request.stream) {
            // Two gates on one stream would wait for each other.
            if !streams.iter().any(|known| known.is_same_as(stream)) {
                streams.push(stream);
            }
        }
        streams.sort_unstable_by_key(|&stream| std::ptr::from_ref(stream));
        let mut queues: SmallVec<[_; 4]> =
            all.iter().filter(needs_queue).map(Request::queue).collect();
        queues.sort_unstable_by_key(|queue| queue.address());
        queues.dedup_by_key(|queue| queue.address());
        streams.into_iter().for_each(&mut add_stream);
        queues.into_iter().for_each(&mut add_queue);
        locks
    }

    /// Whether the streams have run all their work, so that the group may start now.
    #[inline]
    pub(crate) fn are_streams_idle(&self) -> bool {
        self.claims.iter().all(|claim| claim.stream.is_idle() == Ok(true))
    }
}

/// A group while it is made.
pub struct Submission<'a> {
    all: &'a [Request<'a>],
    remaining: Requests<'a>,
    /// The group's streams, each once.
    pub claims: SmallVec<[Claim<'a>; 1]>,
    _queues: SmallVec<[MutexGuard<'a, ()>; 2]>,
    is_ordered: bool,
    pub(crate) batch: Batch,
    pub(crate) deferred: Vec<Deferred<'a>>,
    pub(crate) urgency: Urgency,
    pub(crate) on_end: Option<OnEnd>,
    /// After the locks, since it may be the last to let go.
    shared_end: Option<Arc<SharedEnd>>,
}

impl<'a> Submission<'a> {
    pub(crate) fn new(all: &'a [Request<'a>], locks: Locks<'a>, on_end: Option<OnEnd>) -> Self {
        Self {
            all,
            remaining: all.iter().collect(),
            claims: locks.claims,
            _queues: locks.queues,
            is_ordered: false,
            batch: Batch::default(),
            deferred: Vec::new(),
            urgency: Urgency::Prompt,
            on_end,
            shared_end: None,
        }
    }

    /// Lets each of these in turn take calls.
    ///
    /// # Safety
    ///
    /// As for [`submit`](crate::submit()).
    pub(crate) unsafe fn offer(&mut self, executors: &[&dyn Executor]) -> Result<()> {
        let gpu = self.remaining.iter().map(|it| it.context).find(|context| !context.is_cpu);
        let mut outcome = Ok(());
        let mut work = || {
            // SAFETY: the caller's promise.
            outcome = executors.iter().try_for_each(|it| unsafe { it.submit(self) });
        };
        match gpu {
            Some(context) => context.device.session(&mut work),
            None => work(),
        }
        outcome
    }

    /// The whole group.
    pub fn all(&self) -> &'a [Request<'a>] {
        self.all
    }

    /// The calls that no executor has taken yet, in order.
    pub fn remaining(&self) -> &[&'a Request<'a>] {
        &self.remaining
    }

    /// Takes those of them that `runs`. It must answer alike for all calls of one queue.
    pub fn take(&mut self, runs: impl Fn(&Request<'_>) -> bool) -> Requests<'a> {
        let taken: Requests<'a> = self.remaining.iter().copied().filter(|it| runs(it)).collect();
        if !taken.is_empty() {
            self.remaining.retain(|request| !runs(request));
        }
        taken
    }

    /// Has the group's tasks wait for its streams, and those for them. It comes before any task is made.
    pub fn order_on_streams(&mut self) -> Result<()> {
        self.order(Claim::announce)
    }

    /// The same, for a caller that sees to it that the streams say when they have got here.
    pub fn order_unannounced(&mut self) -> Result<()> {
        self.order(Claim::next_gate)
    }

    fn order(&mut self, gate: fn(&mut Claim<'a>) -> Result<Gate>) -> Result<()> {
        if std::mem::replace(&mut self.is_ordered, true) || self.claims.is_empty() {
            return Ok(());
        }
        let gates: SmallVec<[_; 1]> = self.claims.iter_mut().map(gate).collect::<Result<_>>()?;
        self.batch.order_on_streams(gates, predecessors_of(self.all.iter().map(|it| (it, 0)))?);
        Ok(())
    }

    /// Adds the CPU's part in a call.
    pub fn add(&mut self, task: impl Task + 'static) {
        self.batch.add(task);
    }

    /// Runs `work` once another thread is polling the tasks, before the streams are held. It may block.
    pub fn defer(&mut self, work: impl FnOnce(&mut [Claim<'a>]) + 'a) {
        self.deferred.push(Box::new(work));
    }

    /// Says that the streams do not wait for the tasks, so that only a callback is worth waking a thread.
    pub fn need_no_haste(&mut self) {
        if self.on_end.as_ref().is_none_or(|it| !it.needs_library_thread) {
            self.urgency = Urgency::Lazy;
        }
    }

    /// The caller's callback, for an executor that has taken all of the calls and adds no task.
    pub fn share_end(&mut self) -> Option<Arc<SharedEnd>> {
        self.shared_end = self.on_end.take().map(SharedEnd::new);
        self.shared_end.clone()
    }
}

/// Puts a group's calls behind what is on their streams, each with the graph that it is captured into.
/// They do not follow each other.
pub fn predecessors_of<'a>(
    calls: impl IntoIterator<Item = (&'a Request<'a>, u64)>,
) -> Result<SmallVec<[Predecessor; 1]>> {
    let mut places = SmallVec::<[(&Arc<RankContext>, &OrderedStream, u64); 1]>::new();
    for (&Request { context, stream, .. }, capture) in calls {
        let Some(stream) = stream else { continue };
        if !places.iter().any(|it| Arc::ptr_eq(it.0, context) && it.1.is_same_as(stream)) {
            Predecessor::follow(context, &stream.predecessors, capture)?;
            places.push((context, stream, capture));
        }
    }
    let add = |(context, stream, capture): (_, &OrderedStream, _)| {
        Predecessor::new(context, &stream.predecessors, capture)
    };
    Ok(places.into_iter().map(add).collect())
}
