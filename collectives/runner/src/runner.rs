//! The host runner: which move runs when.

use anyccl_hal::{DataType, Finish, HostKernels, Operator, Reduction, Scalar, Sink};
use anyccl_plan::{Geometry, Move, Program};
use anyccl_transport::{Fingerprint, LinkError, Receiver, Sender, Watch};

use crate::mover::Mover;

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
    /// What [`Action::Scale`](anyccl_plan::Action::Scale) multiplies by.
    pub factor: Scalar,
    /// Whether the output is too large to be worth caching.
    pub bypass_cache: bool,
}

// SAFETY: it only holds the pointers; whoever runs it vouches for them.
unsafe impl Send for Job {}

impl Default for Job {
    /// A job with no buffers, which moves bytes.
    fn default() -> Self {
        Self {
            input: std::ptr::null(),
            output: std::ptr::null_mut(),
            fingerprint: Fingerprint::default(),
            private_sizes: false,
            reduction: Reduction {
                data_type: DataType::U8,
                operator: Operator::Sum,
                finish: Finish::Keep,
            },
            factor: Scalar(0),
            bypass_cache: false,
        }
    }
}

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
    /// The present move's ends. Each is as long as all of the Program's together.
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
        self.cursors.resize(program.lanes.len(), Cursor::default());
        self.rewind();
        if self.sources.len() < program.operands.len() {
            self.sources.resize(program.operands.len(), std::ptr::null());
            self.sinks.resize(program.operands.len(), Sink::cached(std::ptr::null_mut()));
        }
        let lines = self.geometry.scratch_bytes(program).div_ceil(size_of::<CacheLine>());
        if self.scratch.len() < lines {
            self.scratch = vec![CacheLine([0; 64]); lines];
        }
    }

    /// Gets ready to run the same Program with the same geometry again.
    #[inline]
    pub fn rewind(&mut self) {
        match &mut self.cursors[..] {
            // The general case compiles to a call, which shows in the time of a tiny message.
            [only] => *only = Cursor::default(),
            all => all.fill(Cursor::default()),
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
        let Self { geometry, cursors, scratch, sources, sinks } = self;
        let buffers = [job.input.cast_mut(), job.output, scratch.as_mut_ptr().cast()];
        let mut mover = Mover { program, geometry, job, kernels, buffers, sources, sinks };
        let (mut status, passes) = (Status::Done, geometry.passes());
        for lane in 0..cursors.len() {
            let Cursor { pass, mut index } = cursors[lane];
            if pass == passes {
                continue;
            }
            let moves = program.lane(lane);
            while let Some(instruction) = moves.get(index as usize) {
                if cursors.len() > 1 && !may_run(program, instruction, pass, cursors) {
                    break;
                }
                // SAFETY: the caller's promise.
                if let Some(blocked) = unsafe { mover.try_move(instruction, pass, links, watch) }? {
                    status = blocked;
                    break;
                }
                watch.note_progress();
                index += 1;
            }
            let ended = index as usize == moves.len();
            cursors[lane] =
                if ended { Cursor { pass: pass + 1, index: 0 } } else { Cursor { pass, index } };
            if status == Status::Done && !(ended && pass + 1 == passes) {
                status = Status::Working;
            }
        }
        Ok(status)
    }
}

/// Whether the other lanes have come far enough for a move.
fn may_run(program: &Program, instruction: &Move, pass: usize, cursors: &[Cursor]) -> bool {
    let mut awaited = program.after(instruction).iter();
    awaited.all(|step| cursors[step.lane as usize] > Cursor { pass, index: step.index })
        && !(program.lockstep && cursors.iter().any(|other| other.pass < pass))
}
