//! The host runner: which move runs when.

use anyccl_hal::HostKernels;
use anyccl_plan::{Geometry, LinkId, Move, Program};
use anyccl_transport::{Home, LinkError, Receiver, Sender, Watch};

use crate::lending::Placement;
use crate::relaying::relays;
use crate::step::{Context, Step};
use crate::{Direction, Fault, Job, Status};

/// A rank's links, by the numbers that they were [loaded](Loaded::new) with. An end is `None` until
/// it is open; from then on it must be the same one.
pub trait Links {
    /// The end that writes to the peer.
    fn sender(&mut self, link: u32) -> Result<Option<&mut Sender>, LinkError>;
    /// The end that reads from it.
    fn receiver(&mut self, link: u32) -> Result<Option<&mut Receiver>, LinkError>;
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

/// A Program in the form that the runner works on.
#[derive(Debug, Default)]
pub struct Loaded {
    /// Set its layouts before [`Runner::start`].
    pub geometry: Geometry,
    program: Program,
    links: Vec<u32>,
    lanes: Vec<Lane>,
}

#[derive(Debug)]
struct Lane {
    steps: Box<[Step]>,
    cursor: Cursor,
}

impl Loaded {
    /// `number` says what [`Links`] will call each link.
    pub fn new(program: Program, number: impl FnMut(&LinkId) -> u32) -> Self {
        let links: Vec<_> = program.links.iter().map(number).collect();
        let relays = relays(&program);
        let load = |lane| Lane {
            steps: program
                .lane(lane)
                .iter()
                .map(|instruction| Step::new(&program, instruction, &links, &relays))
                .collect(),
            cursor: Cursor::default(),
        };
        let lanes = (0..program.lanes.len()).map(load).collect();
        Self { geometry: Geometry::default(), lanes, program, links }
    }

    /// The Program.
    #[inline]
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The numbers of its links.
    #[inline]
    pub fn links(&self) -> &[u32] {
        &self.links
    }

    /// Gets ready to run again, with the geometry that it was last [started](Runner::start) with.
    #[inline]
    pub fn rewind(&mut self) {
        self.lanes.iter_mut().for_each(|lane| lane.cursor = Cursor::default());
    }

    /// Whether the other lanes have come far enough for a move.
    fn may_run(&self, instruction: &Move, pass: usize) -> bool {
        let has_run = |lane: u32, index| self.lanes[lane as usize].cursor > Cursor { pass, index };
        self.program.after(instruction).iter().all(|step| has_run(step.lane, step.index))
            && !(self.program.lockstep && self.lanes.iter().any(|lane| lane.cursor.pass < pass))
    }
}

/// Runs one call at a time. Its memory is reused, so a steady state allocates nothing.
#[derive(Default)]
pub struct Runner {
    /// It only grows, so that it serves every Program that has been started.
    scratch: Vec<CacheLine>,
    /// What holds the input and the output, if this call lends from them.
    homes: Option<[Option<Home>; 2]>,
    /// The links on which it may do so.
    lending_links: Vec<u32>,
}

impl Runner {
    /// Gets ready to run `loaded`, in messages of at most `message_bytes`.
    pub fn start(&mut self, loaded: &mut Loaded, message_bytes: usize) {
        loaded.geometry.slice_for(&loaded.program, message_bytes);
        let lines = loaded.geometry.scratch_bytes(&loaded.program).div_ceil(size_of::<CacheLine>());
        if self.scratch.len() < lines {
            self.scratch = vec![CacheLine([0; 64]); lines];
        }
        loaded.lanes.iter_mut().flat_map(|lane| &mut lane.steps).for_each(Step::forget_sizes);
        loaded.rewind();
    }

    /// Lets the call that has been started leave its messages in those buffers that have `homes`.
    /// `reduces` says that each element of the output depends on that element of this rank's input.
    pub fn lend_from(
        &mut self,
        homes: [Option<Home>; 2],
        loaded: &mut Loaded,
        job: &Job,
        reduces: bool,
    ) {
        let placement = Placement {
            program: &loaded.program,
            geometry: &loaded.geometry,
            starts: [job.input.addr(), job.output.addr()],
            is_shared: homes.each_ref().map(Option::is_some),
            reduces,
            bypasses_cache: job.bypass_cache,
        };
        if placement.is_shared == [false; 2] {
            return;
        }
        self.lending_links.clear();
        for (lane, Lane { steps, .. }) in loaded.lanes.iter_mut().enumerate() {
            for (index, step) in steps.iter_mut().enumerate() {
                step.lendable = placement.lendable(lane, index);
                self.lending_links.extend(step.lending_links());
            }
        }
        self.lending_links.sort_unstable();
        self.lending_links.dedup();
        self.homes = Some(homes);
    }

    /// Runs each lane until it is blocked or has ended a pass, so that the caller regularly gets to
    /// look at other work and at the abort word.
    ///
    /// # Safety
    ///
    /// `loaded` has been started here with its present geometry, and rewound for any later call. It
    /// passes the verifier, and its messages fit the links' slots.
    /// `job` is the same on every poll, and its reduction is valid if the Program folds. Its
    /// buffers hold the geometry's layouts, are in place or apart, and are the runner's alone until
    /// it is done, or its senders have [recalled](Sender::recall) what they lent.
    #[inline]
    pub unsafe fn poll(
        &mut self,
        loaded: &mut Loaded,
        job: &Job,
        kernels: &dyn HostKernels,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Status, Fault> {
        let buffers = [job.input.cast_mut(), job.output, self.scratch.as_mut_ptr().cast()];
        let homes = self.homes.as_ref();
        let context = Context { geometry: &loaded.geometry, job, kernels, buffers, homes };
        let (mut status, passes, lanes) =
            (Status::Done, loaded.geometry.passes(), loaded.lanes.len());
        for lane in 0..lanes {
            let Cursor { pass, mut index } = loaded.lanes[lane].cursor;
            if pass == passes {
                continue;
            }
            let end = loaded.lanes[lane].steps.len();
            while (index as usize) < end {
                if lanes > 1
                    && !loaded.may_run(&loaded.lanes[lane].steps[index as usize].instruction, pass)
                {
                    break;
                }
                let step = &mut loaded.lanes[lane].steps[index as usize];
                // SAFETY: the caller's promise.
                if let Some(blocked) = unsafe { step.attempt(pass, &context, links, watch) }? {
                    status = blocked;
                    break;
                }
                watch.note_progress();
                index += 1;
            }
            let (ended, cursor) = (index as usize == end, &mut loaded.lanes[lane].cursor);
            *cursor =
                if ended { Cursor { pass: pass + 1, index: 0 } } else { Cursor { pass, index } };
            if status == Status::Done && cursor.pass < passes {
                status = Status::Working;
            }
        }
        if status != Status::Working && self.homes.is_some() {
            return self.collect_loans(status, links, watch);
        }
        Ok(status)
    }

    /// The call is done only when all are back, and a reader may need help before that.
    #[inline(never)]
    fn collect_loans(
        &mut self,
        mut status: Status,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Status, Fault> {
        for &link in &self.lending_links {
            let has_all_back = links
                .sender(link)
                .and_then(|sender| sender.map_or(Ok(true), |sender| sender.has_all_back(watch)));
            if !has_all_back.map_err(|error| Fault::Link(link, error))? && status == Status::Done {
                status = Status::Blocked(link, Direction::Send);
            }
        }
        if status == Status::Done {
            self.homes = None;
        }
        Ok(status)
    }
}
