//! Streams, and their implicit ordering with the legacy default stream.

use std::cell::RefCell;
use std::sync::Arc;

use emulated_machine::{Handles, Point, Resource, lock};

use crate::capture_state::{CAPTURED, Capture};
use crate::context::{Context, count_as_leaked};
use crate::driver::machine;
use crate::error::{Error, Result, check_flags, require};
use crate::out::Out;
use crate::{capture_state, memory};

pub const NULL: usize = 0;
const LEGACY: usize = 1;
const PER_THREAD: usize = 2;
const NON_BLOCKING: u32 = 1;

type Queue = emulated_machine::Stream;

pub struct Stream {
    pub context: Arc<Context>,
    role: Role,
}

enum Role {
    Legacy,
    Blocking(Queue),
    NonBlocking(Queue),
}

static STREAMS: Handles<Stream> = Handles::new();

thread_local! {
    /// This thread's default stream in each context.
    static OWN: RefCell<Vec<Arc<Stream>>> = const { RefCell::new(Vec::new()) };
}

impl Stream {
    fn new(context: Arc<Context>, flags: u32) -> Self {
        let role = if flags == NON_BLOCKING { Role::NonBlocking } else { Role::Blocking };
        Self { role: role(machine().queues.stream(context.device)), context }
    }

    pub fn legacy(context: Arc<Context>) -> Self {
        Self { context, role: Role::Legacy }
    }

    fn find(handle: usize) -> Result<Arc<Self>> {
        match handle {
            NULL | LEGACY => Ok(Arc::new(Self::legacy(Context::current()?))),
            PER_THREAD => Self::of_this_thread(Context::current()?),
            _ => Ok(STREAMS.get(handle)?),
        }
    }

    fn of_this_thread(context: Arc<Context>) -> Result<Arc<Self>> {
        OWN.try_with(|own| {
            let own = &mut *own.borrow_mut();
            let known = own.iter().find(|stream| Arc::ptr_eq(&stream.context, &context)).cloned();
            known.unwrap_or_else(|| {
                let stream = Arc::new(Self::new(context, 0));
                own.push(stream.clone());
                stream
            })
        })
        .map_err(|_| Error::DEINITIALIZED)
    }

    /// A stream to use. The thread must have a context, though it need not be the stream's.
    pub fn get(handle: usize) -> Result<Arc<Self>> {
        let stream = Self::get_even_if_captured(handle)?;
        stream.check_no_implicit_capture()?;
        capture_state::check_stream(handle).map(|()| stream)
    }

    /// If it is the legacy stream, the captures of the streams that it stands for.
    pub fn implicit_captures(&self) -> Vec<Arc<Capture>> {
        let Role::Legacy = self.role else { return Vec::new() };
        let is_covered = |it: Arc<Self>| {
            matches!(it.role, Role::Blocking(_)) && Arc::ptr_eq(&it.context, &self.context)
        };
        let captured = lock(&CAPTURED);
        let covered = captured.iter().filter(|it| STREAMS.get(*it.0).is_ok_and(is_covered));
        covered.map(|(_, frontier)| frontier.capture.clone()).collect()
    }

    /// Any use of the legacy stream invalidates those captures.
    pub fn check_no_implicit_capture(&self) -> Result {
        let mut outcome = Ok(());
        for capture in self.implicit_captures() {
            outcome = capture.spoil(Error::STREAM_CAPTURE_IMPLICIT);
        }
        outcome
    }

    pub fn get_even_if_captured(handle: usize) -> Result<Arc<Self>> {
        Context::current()?;
        let stream = Self::find(handle)?;
        stream.context.check().map(|()| stream)
    }

    /// Enqueues work, which is dropped if the context fails first.
    pub fn run(&self, work: impl FnOnce() + Send + 'static) -> Point {
        let context = self.context.clone();
        self.enqueue(|queue| queue.run(move || context.check().map_or((), |()| work())))
    }

    /// Holds the stream until `ready`, or until the context fails.
    pub fn wait_until(&self, mut ready: impl FnMut() -> bool + Send + 'static) {
        let context = self.context.clone();
        self.enqueue(|queue| queue.wait_until(move || context.check().is_err() || ready()));
    }

    fn enqueue(&self, command: impl FnOnce(&Queue) -> Point) -> Point {
        memory::let_frees_end();
        machine().ledger.count_command();
        let default = &self.context.default_stream;
        let (queue, mut earlier) = match &self.role {
            Role::NonBlocking(queue) => return command(queue),
            Role::Blocking(queue) => (queue, Vec::from_iter(default.queue.get().map(Queue::end))),
            Role::Legacy => (
                default.queue.get_or_init(|| machine().queues.stream(self.context.device)),
                lock(&default.blocking_work).clone(),
            ),
        };
        earlier.retain(|point| !point.reached());
        if !earlier.is_empty() {
            queue.wait_until(move || earlier.iter().all(Point::reached));
        }
        let end = command(queue);
        if let Role::Blocking(_) = self.role {
            let mut work = lock(&default.blocking_work);
            work.retain(|point| !point.reached() && !end.follows(point));
            work.push(end);
        }
        end
    }

    /// What must have run for the stream to be idle.
    fn ends(&self) -> Vec<Point> {
        let default = &self.context.default_stream;
        match &self.role {
            Role::Blocking(queue) | Role::NonBlocking(queue) => vec![queue.end()],
            Role::Legacy => {
                let own = default.queue.get().map(Queue::end);
                lock(&default.blocking_work).iter().copied().chain(own).collect()
            }
        }
    }

    pub fn synchronize(&self) -> Result {
        self.ends().iter().for_each(Point::wait);
        self.context.check()
    }
}

/// The real driver also captures a thread's own default stream.
pub fn can_be_captured(handle: usize) -> bool {
    handle > PER_THREAD
}

pub fn is_live(handle: usize) -> bool {
    handle <= PER_THREAD || STREAMS.get(handle).is_ok()
}

pub fn create(out: Out<usize>, flags: u32) -> Result {
    let context = Context::current()?;
    check_flags(flags, NON_BLOCKING)?;
    let ledger = machine().ledger;
    out.fill(|| Ok(STREAMS.insert_tracked(Stream::new(context, flags), ledger, Resource::Stream)))
}

pub fn priority_range(least: Out<i32>, greatest: Out<i32>) -> Result {
    Context::current()?;
    least.offer(0);
    greatest.offer(0);
    Ok(())
}

pub fn destroy(handle: usize) -> Result {
    Context::current()?;
    require(handle > PER_THREAD, Error::INVALID_HANDLE)?;
    STREAMS.remove(handle)?;
    Ok(())
}

pub fn query(handle: usize) -> Result {
    let stream = Stream::get(handle)?;
    require(stream.ends().iter().all(Point::reached), Error::NOT_READY)?;
    stream.context.check()
}

pub fn synchronize(handle: usize) -> Result {
    Stream::get(handle)?.synchronize()
}

pub fn get_context(handle: usize, out: Out<usize>) -> Result {
    // NVIDIA does not say that a capture allows it.
    capture_state::check_stream(handle)?;
    out.set(Stream::find(handle)?.context.handle())
}

pub fn get_flags(handle: usize, out: Out<u32>) -> Result {
    out.set(if let Role::NonBlocking(_) = Stream::get(handle)?.role { NON_BLOCKING } else { 0 })
}

pub fn reclaim(context: usize) {
    STREAMS.retain(|stream| {
        let ends = stream.context.handle() == context;
        if ends {
            count_as_leaked(Resource::Stream, "a stream");
        }
        !ends
    });
}
