//! The host runner.

use anyccl_hal::{Finish, HostKernels, Reduction, Scalar, Sink};
use anyccl_plan::{Action, Buffer, Chunk, Geometry, Move, Operand, Program};
use anyccl_transport::{Fingerprint, LinkError, Receiver, Sender, Watch};

/// A Program's links, by their position in [`Program::links`]. An end is `None` until it is open;
/// from then on it must be the same one.
pub trait Links {
    /// The end that writes to the peer.
    fn sender(&mut self, link: u32) -> Result<Option<&mut Sender>, LinkError>;
    /// The end that reads from it.
    fn receiver(&mut self, link: u32) -> Result<Option<&mut Receiver>, LinkError>;
}

/// What a call adds to its Program and [`Geometry`].
#[derive(Clone, Copy, Debug)]
pub struct Job {
    /// The input buffer.
    pub input: *const u8,
    /// The output buffer.
    pub output: *mut u8,
    /// What every message, in either direction, must carry.
    pub fingerprint: Fingerprint,
    /// Whether a message's fingerprint counts the elements of its own part instead.
    pub private_sizes: bool,
    /// The final fold. The others are the same without its finish.
    pub reduction: Reduction,
    /// What [`Action::Scale`] multiplies by.
    pub factor: Scalar,
    /// Whether the output is too large to be worth caching.
    pub bypass_cache: bool,
}

// SAFETY: it only holds the pointers; whoever runs it vouches for them.
unsafe impl Send for Job {}

/// Which way a link is used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// To the peer.
    Send,
    /// From the peer.
    Receive,
}

/// How a poll ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// Every move has run.
    Done,
    /// There is more to do, and no link is in the way.
    Working,
    /// A lane waits for this link, to have room or a message.
    Blocked(u32, Direction),
}

/// Why a Program cannot go on.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// The link has ended.
    #[error("the peer on link {0} {1}")]
    Link(u32, LinkError),
    /// A message belongs to a different call. None of its data has been used.
    #[error("link {link} carries {theirs:?} in place of {ours:?}")]
    Mismatch {
        /// The link.
        link: u32,
        /// The fingerprint and the length expected.
        ours: (Fingerprint, usize),
        /// Those that arrived.
        theirs: (Fingerprint, usize),
    },
}

/// How far a lane has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Cursor {
    pass: usize,
    index: u32,
}

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

/// The state of one call at a time. Its tables are reused, so a steady state allocates nothing.
#[derive(Default)]
pub struct Runner {
    /// Set its layouts before [`start`](Self::start).
    pub geometry: Geometry,
    cursors: Vec<Cursor>,
    scratch: Vec<CacheLine>,
    sources: Vec<*const u8>,
    sinks: Vec<Sink>,
}

// SAFETY: the pointer tables mean nothing between one move and the next.
unsafe impl Send for Runner {}

impl Runner {
    /// Gets ready to run `program`, in messages of at most `message_bytes`, which is no more than a
    /// slot holds.
    #[inline]
    pub fn start(&mut self, program: &Program, message_bytes: usize) {
        assert!(message_bytes <= anyccl_transport::SLOT_BYTES);
        self.geometry.slice_for(program, message_bytes);
        self.cursors.clear();
        self.cursors.resize(program.lanes.len(), Cursor::default());
        let lines = self.geometry.scratch_bytes(program).div_ceil(size_of::<CacheLine>());
        if self.scratch.len() < lines {
            self.scratch = vec![CacheLine([0; 64]); lines];
        }
    }

    /// Runs each lane until it is blocked or has ended a pass, so that the caller regularly gets to
    /// look at other work and at the abort word.
    ///
    /// # Safety
    ///
    /// `program` is the one that was started, and passes the verifier. `job` is the same on every
    /// poll, and its reduction is valid if the Program folds. Its buffers hold the geometry's
    /// layouts, are in place or apart, and are the runner's alone until it is done.
    #[inline]
    pub unsafe fn poll(
        &mut self,
        program: &Program,
        job: &Job,
        kernels: &dyn HostKernels,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Status, Fault> {
        let mut status = Status::Done;
        for lane in 0..self.cursors.len() {
            let pass = self.cursors[lane].pass;
            if pass == self.geometry.passes() {
                continue;
            }
            let mut blocked = None;
            while self.cursors[lane].pass == pass && self.may_run(program, lane) {
                let moves = program.lane(lane);
                let instruction = &moves[self.cursors[lane].index as usize];
                // SAFETY: the caller's promise.
                blocked = unsafe {
                    self.try_move(program, instruction, pass, job, kernels, links, watch)
                }?;
                if blocked.is_some() {
                    break;
                }
                watch.note_progress();
                let cursor = &mut self.cursors[lane];
                cursor.index += 1;
                if cursor.index as usize == moves.len() {
                    *cursor = Cursor { pass: pass + 1, index: 0 };
                }
            }
            if let Some((link, direction)) = blocked {
                status = Status::Blocked(link, direction);
            } else if status == Status::Done && self.cursors[lane].pass < self.geometry.passes() {
                status = Status::Working;
            }
        }
        Ok(status)
    }

    /// Whether the other lanes have come far enough for this one's next move.
    #[inline]
    fn may_run(&self, program: &Program, lane: usize) -> bool {
        if self.cursors.len() == 1 {
            return true;
        }
        let Cursor { pass, index } = self.cursors[lane];
        let mut awaited = program.after(&program.lane(lane)[index as usize]).iter();
        awaited.all(|step| self.cursors[step.lane as usize] > Cursor { pass, index: step.index })
            && !(program.lockstep && self.cursors.iter().any(|other| other.pass < pass))
    }

    /// Runs one move, or changes nothing and gives the link that it waits for.
    #[inline]
    #[expect(clippy::too_many_arguments)]
    unsafe fn try_move(
        &mut self,
        program: &Program,
        instruction: &Move,
        pass: usize,
        job: &Job,
        kernels: &dyn HostKernels,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<(u32, Direction)>, Fault> {
        let len = self.geometry.message_bytes(instruction, pass);
        if len == 0 && pass > 0 {
            return Ok(None);
        }
        let mut fingerprint = job.fingerprint;
        if job.private_sizes {
            let bytes = self.geometry.chunk_bytes(instruction, 0);
            fingerprint.count = (bytes / job.reduction.data_type.size()) as u64;
        }
        let (sources, destinations) =
            (program.sources(instruction), program.destinations(instruction));

        self.sources.clear();
        for source in sources {
            let place = match *source {
                Operand::Chunk(chunk) => self.address(job, chunk, 0, pass).cast_const(),
                Operand::Link(link) => {
                    let arrived =
                        if_open(links.receiver(link), watch, |end, watch| end.peek(watch));
                    let Some(message) = arrived.map_err(|error| Fault::Link(link, error))? else {
                        return Ok(Some((link, Direction::Receive)));
                    };
                    if message.len != len || !message.fingerprint.matches(&fingerprint) {
                        let theirs = (message.fingerprint, message.len);
                        return Err(Fault::Mismatch { link, ours: (fingerprint, len), theirs });
                    }
                    message.payload
                }
            };
            self.sources.push(place);
        }
        self.sinks.clear();
        for destination in destinations {
            let sink = match *destination {
                Operand::Chunk(chunk) => Sink {
                    ptr: self.address(job, chunk, 0, pass),
                    bypass_cache: job.bypass_cache && chunk.buffer == Buffer::Output,
                },
                Operand::Link(link) => {
                    let room =
                        if_open(links.sender(link), watch, |end, watch| end.reserve(len, watch));
                    let Some(place) = room.map_err(|error| Fault::Link(link, error))? else {
                        return Ok(Some((link, Direction::Send)));
                    };
                    Sink::cached(place)
                }
            };
            self.sinks.push(sink);
        }

        if instruction.chunks == 1 {
            // SAFETY: the tables point at `len` bytes of the caller's buffers, scratch and slots.
            unsafe { self.apply(instruction.action, job, kernels, len) };
        } else {
            // SAFETY: as above.
            unsafe { self.apply_to_each_chunk(program, instruction, pass, job, kernels) };
        }

        for link in destinations.iter().filter_map(link_of) {
            if let Ok(Some(sender)) = links.sender(link) {
                // SAFETY: its slot was reserved above.
                let published = unsafe { sender.publish(len, &fingerprint, watch) };
                published.map_err(|error| Fault::Link(link, error))?;
            }
        }
        for link in sources.iter().filter_map(link_of) {
            if let Ok(Some(receiver)) = links.receiver(link) {
                // SAFETY: its message was peeked above, and has been used.
                unsafe { receiver.release() };
            }
        }
        Ok(None)
    }

    /// A message packs its chunks' slices end to end, while in a buffer they lie apart.
    unsafe fn apply_to_each_chunk(
        &mut self,
        program: &Program,
        instruction: &Move,
        pass: usize,
        job: &Job,
        kernels: &dyn HostKernels,
    ) {
        let mut bytes = 0;
        for nth in 0..instruction.chunks {
            for (index, source) in program.sources(instruction).iter().enumerate() {
                self.sources[index] = match *source {
                    Operand::Chunk(chunk) => self.address(job, chunk, nth, pass),
                    Operand::Link(_) => self.sources[index].wrapping_add(bytes),
                };
            }
            for (index, destination) in program.destinations(instruction).iter().enumerate() {
                self.sinks[index].ptr = match *destination {
                    Operand::Chunk(chunk) => self.address(job, chunk, nth, pass),
                    Operand::Link(_) => self.sinks[index].ptr.wrapping_add(bytes),
                };
            }
            bytes = self.geometry.slice_bytes(instruction, nth, pass);
            // SAFETY: the caller's tables were good for the whole message, and this is one part.
            unsafe { self.apply(instruction.action, job, kernels, bytes) };
        }
    }

    /// May point outside the buffer for a chunk that has ended, where nothing is accessed.
    #[inline]
    fn address(&mut self, job: &Job, first: Chunk, nth: u32, pass: usize) -> *mut u8 {
        let start = match first.buffer {
            Buffer::Input => job.input.cast_mut(),
            Buffer::Output => job.output,
            Buffer::Scratch => self.scratch.as_mut_ptr().cast(),
        };
        start.wrapping_add(self.geometry.offset(first, nth, pass))
    }

    #[inline]
    unsafe fn apply(&self, action: Action, job: &Job, kernels: &dyn HostKernels, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let finish = match action {
            // SAFETY: the caller's promise, and a verified copy has one source.
            Action::Copy => return unsafe { kernels.copy(self.sources[0], &self.sinks, bytes) },
            Action::Fold => Finish::Keep,
            Action::FinalFold => job.reduction.finish,
            Action::Scale => Finish::Multiply(job.factor),
        };
        let count = bytes >> job.reduction.data_type.size().trailing_zeros();
        // SAFETY: the caller's promise; verified ends are identical or apart.
        unsafe {
            kernels.reduce(
                &Reduction { finish, ..job.reduction },
                &self.sources,
                &self.sinks,
                count,
            )
        }
    }
}

#[inline]
fn link_of(operand: &Operand) -> Option<u32> {
    match *operand {
        Operand::Link(link) => Some(link),
        Operand::Chunk(_) => None,
    }
}

#[inline]
fn if_open<End, T>(
    end: Result<Option<End>, LinkError>,
    watch: &mut Watch,
    attempt: impl FnOnce(End, &mut Watch) -> Result<Option<T>, LinkError>,
) -> Result<Option<T>, LinkError> {
    match end? {
        Some(end) => attempt(end, watch),
        None => {
            watch.wait_blindly();
            Ok(None)
        }
    }
}
