//! Which op runs when.

use anyccl_hal::HostKernels;
use anyccl_plan::{Geometry, LinkId, Op, Program};
use anyccl_transport::Watch;
use anyccl_transport::payload::Backing;

use super::Links;
use super::op::{HostOp, Shared};
use crate::call::Arguments;
use crate::zero_copy::Buffers;
use crate::{Fault, Status};

#[derive(Clone, Copy)]
#[repr(align(64))]
struct CacheLine(#[expect(dead_code, reason = "reached through pointers")] [u8; 64]);

/// A Program in the form that the interpreter works on.
#[derive(Debug, Default)]
pub struct HostProgram {
    /// Set its layouts before [`Interpreter::start`].
    pub geometry: Geometry,
    program: Program,
    links: Vec<u32>,
    lanes: Vec<HostLane>,
}

/// A lane's moves, and the next of its ops.
#[derive(Debug)]
struct HostLane {
    ops: Box<[HostOp]>,
    pass: usize,
    index: usize,
}

impl HostProgram {
    /// `number` says what [`Links`] will call each link.
    pub fn new(program: Program, number: impl FnMut(&LinkId) -> u32) -> Self {
        let links: Vec<_> = program.links.iter().map(number).collect();
        let load = |lane| {
            let ops = program.lane(lane).iter().map(|it| HostOp::new(&program, it, &links));
            HostLane { ops: ops.collect(), pass: 0, index: 0 }
        };
        let lanes = (0..program.lanes.len()).map(load).collect();
        Self { geometry: Geometry::default(), lanes, program, links }
    }

    #[inline]
    pub(crate) fn program(&self) -> &Program {
        &self.program
    }

    /// The numbers of its links.
    #[inline]
    pub(crate) fn links(&self) -> &[u32] {
        &self.links
    }

    /// Gets ready to run again, with the geometry that it was last [started](Interpreter::start) with.
    #[inline]
    pub(crate) fn rewind(&mut self) {
        self.lanes.iter_mut().for_each(|lane| (lane.pass, lane.index) = (0, 0));
    }
}

/// Runs one call at a time. Its memory is reused, so a steady state allocates nothing.
#[derive(Default)]
pub struct Interpreter {
    /// It only grows, so that it serves every Program that has been started.
    scratch: Vec<CacheLine>,
    /// How peers can reach the input and the output, if this call sends zero-copy.
    backings: Option<[Option<Backing>; 2]>,
    /// The links on which it may do so.
    zero_copy_links: Vec<u32>,
}

impl Interpreter {
    /// Gets ready to run `loaded`, in messages of at most `message_bytes`, which may be
    /// [evened out](Geometry::even_out).
    #[inline]
    pub fn start(&mut self, loaded: &mut HostProgram, message_bytes: usize, evens_out: bool) {
        loaded.geometry.slice_for(&loaded.program, message_bytes);
        if evens_out {
            loaded.geometry.even_out();
        }
        let lines = loaded.geometry.scratch_bytes(&loaded.program).div_ceil(size_of::<CacheLine>());
        if self.scratch.len() < lines {
            self.scratch = vec![CacheLine([0; 64]); lines];
        }
        loaded.lanes.iter_mut().flat_map(|lane| &mut lane.ops).for_each(HostOp::forget_sizes);
        loaded.rewind();
    }

    /// Lets the call that has been started leave its messages in those buffers that have `backings`.
    /// `reduces` says that each element of the output depends on that element of this rank's input.
    pub(crate) fn allow_zero_copy(
        &mut self,
        backings: [Option<Backing>; 2],
        loaded: &mut HostProgram,
        arguments: &Arguments,
        reduces: bool,
    ) {
        let buffers = Buffers {
            program: &loaded.program,
            geometry: &loaded.geometry,
            starts: [arguments.input.addr(), arguments.output.addr()],
            is_shared: backings.each_ref().map(Option::is_some),
            reduces,
            bypasses_cache: arguments.bypass_cache,
        };
        if buffers.is_shared == [false; 2] {
            return;
        }
        self.zero_copy_links.clear();
        for (lane, HostLane { ops, .. }) in loaded.lanes.iter_mut().enumerate() {
            for (index, op) in ops.iter_mut().enumerate() {
                op.stable = buffers.stable_chunk(lane, index);
                self.zero_copy_links.extend(op.zero_copy_links());
            }
        }
        self.zero_copy_links.sort_unstable();
        self.zero_copy_links.dedup();
        self.backings = Some(backings);
    }

    /// Runs each lane until it is blocked or has ended a pass, so that the caller regularly gets to
    /// look at other work and at the abort word.
    ///
    /// # Safety
    ///
    /// `loaded` has been started here with its present geometry, and rewound for any later call. It
    /// passes the verifier, and its messages fit the links' slots.
    /// `arguments` is the same on every poll, and its reduction is valid if the Program folds. Its
    /// buffers hold the geometry's layouts, are in place or apart, and are the interpreter's alone until
    /// it is done, or its senders have revoked their zero-copy payloads.
    #[inline(always)]
    pub unsafe fn poll(
        &mut self,
        loaded: &mut HostProgram,
        arguments: &Arguments,
        kernels: &dyn HostKernels,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Status, Fault> {
        let scratch = self.scratch.as_mut_ptr().cast();
        let buffers = [arguments.input.cast_mut(), arguments.output, scratch];
        let shared = Shared { arguments, kernels, buffers, backings: self.backings.as_ref() };
        let HostProgram { geometry, program, lanes, .. } = loaded;
        let (mut status, passes) = (Status::Done, geometry.passes());
        for lane in 0..lanes.len() {
            let HostLane { pass, mut index, ref ops } = lanes[lane];
            if pass == passes {
                continue;
            }
            let end = ops.len();
            while index < end {
                let op = Op { program, geometry, lane, index, pass };
                if lanes.len() > 1 && !may_run(op, lanes) {
                    break;
                }
                // SAFETY: the caller's promise.
                let blocked = unsafe { lanes[lane].ops[index].attempt(op, &shared, links, watch) }?;
                if let Some(blocked) = blocked {
                    status = blocked;
                    break;
                }
                watch.note_progress();
                index += 1;
            }
            let next = if index == end { (pass + 1, 0) } else { (pass, index) };
            (lanes[lane].pass, lanes[lane].index) = next;
            if status == Status::Done && next.0 < passes {
                status = Status::Working;
            }
        }
        if status != Status::Working && self.backings.is_some() {
            return self.await_zero_copy(status, links, watch);
        }
        Ok(status)
    }

    /// The call is done only when all its payloads have been read, and a reader may need help before that.
    #[inline(never)]
    fn await_zero_copy(
        &mut self,
        mut status: Status,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Status, Fault> {
        for &link in &self.zero_copy_links {
            let peer = links.peer(link);
            let is_done = (links.sender(link))
                .and_then(|sender| sender.map_or(Ok(true), |it| it.is_zero_copy_done(watch)));
            if !is_done.map_err(|error| Fault::Link(peer, error))? && status == Status::Done {
                status = Status::Blocked(peer);
            }
        }
        if status == Status::Done {
            self.backings = None;
        }
        Ok(status)
    }
}

/// Whether the other lanes have come far enough.
fn may_run(op: Op<'_>, lanes: &[HostLane]) -> bool {
    op.after().all(|(lane, count)| {
        let HostLane { pass, index, .. } = lanes[lane];
        lane == op.lane || Op { lane, pass, index, ..op }.position() >= count
    })
}
