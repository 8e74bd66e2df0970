//! Running one op on the CPU: little more than its link operations and its kernel.

use std::ops::Range;

use anyccl_hal::{HostKernels, QuantizedCopy, Sink};
use anyccl_plan::{Action, Buffer, Chunk, Move, Op, Operand, Piece, Place, Program};
use anyccl_transport::payload::{Backing, Origin, ZERO_COPY_BYTES};
use anyccl_transport::{LinkError, Watch};

use super::Links;
use crate::call::Arguments;
use crate::{Fault, Status};

/// What the ops of one poll share.
pub struct Shared<'a> {
    pub arguments: &'a Arguments,
    pub kernels: &'a dyn HostKernels,
    /// Where each [`Buffer`] starts.
    pub buffers: [*mut u8; 3],
    /// How peers can reach the first two, if the call sends zero-copy.
    pub backings: Option<&'a [Option<Backing>; 2]>,
}

/// An operand in a buffer.
#[derive(Debug)]
struct InBuffer {
    /// Its place among the sources or the sinks.
    place: usize,
    chunk: Chunk,
    offset: usize,
}

/// An operand on a link.
#[derive(Clone, Copy, Debug)]
struct OnLink {
    place: usize,
    link: u32,
}

/// A move, with space for the addresses of its present op.
#[derive(Debug)]
pub struct HostOp {
    instruction: Move,
    is_verbatim: bool,
    reads: Box<[InBuffer]>,
    writes: Box<[InBuffer]>,
    receives: Box<[OnLink]>,
    sends: Box<[u32]>,
    /// The pass for which `len` and the offsets are worked out. A repeated call finds them here.
    measured: Option<usize>,
    len: usize,
    sources: Box<[*const u8]>,
    /// Those in buffers come first, and then those that the sends want written.
    sinks: Box<[Sink]>,
    /// Where its messages can stay, in a call that sends zero-copy.
    pub stable: Option<Chunk>,
}

// SAFETY: the pointers mean nothing between one attempt and the next.
unsafe impl Send for HostOp {}

impl HostOp {
    /// `links` has the number that [`Links`] knows each of the Program's links by.
    pub fn new(program: &Program, instruction: &Move, links: &[u32]) -> Self {
        let (sources, destinations) =
            (program.sources(instruction), program.destinations(instruction));
        let (mut reads, mut writes, mut receives, mut sends) = (vec![], vec![], vec![], vec![]);
        for (place, operand) in sources.iter().enumerate() {
            match *operand {
                Operand::Chunk(chunk) => reads.push(InBuffer { place, chunk, offset: 0 }),
                Operand::Link(link) => receives.push(OnLink { place, link: links[link as usize] }),
            }
        }
        for operand in destinations {
            match *operand {
                Operand::Chunk(chunk) => {
                    writes.push(InBuffer { place: writes.len(), chunk, offset: 0 });
                }
                Operand::Link(link) => sends.push(links[link as usize]),
            }
        }
        Self {
            instruction: instruction.clone(),
            is_verbatim: instruction.is_verbatim(),
            reads: reads.into(),
            writes: writes.into(),
            receives: receives.into(),
            sends: sends.into(),
            measured: None,
            len: 0,
            sources: vec![std::ptr::null(); sources.len()].into(),
            sinks: vec![Sink::cached(std::ptr::null_mut()); destinations.len()].into(),
            stable: None,
        }
    }

    /// The geometry has changed.
    pub fn forget_sizes(&mut self) {
        self.measured = None;
    }

    /// The links on which it may send zero-copy.
    pub fn zero_copy_links(&self) -> impl Iterator<Item = u32> {
        self.sends.iter().copied().filter(|_| self.stable.is_some())
    }

    /// Runs the op, or says which link blocks it.
    ///
    /// # Safety
    ///
    /// As for [`Interpreter::poll`](super::Interpreter::poll), and `op` is of this move.
    #[inline(always)]
    pub unsafe fn attempt(
        &mut self,
        op: Op<'_>,
        shared: &Shared<'_>,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        if self.measured != Some(op.pass) {
            self.measure(op);
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.len {
                0 if op.pass > 0 => Ok(None),
                ZERO_COPY_BYTES.. if self.is_verbatim => self.run_long(op, shared, links, watch),
                _ => self.run::<false>(op, shared, links, watch),
            }
        }
    }

    fn measure(&mut self, op: Op<'_>) {
        self.len = op.message_bytes();
        if let Some(piece) = op.pieces().next() {
            self.locate(op, piece);
        }
        self.measured = Some(op.pass);
    }

    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt).
    #[inline(never)]
    unsafe fn run_long(
        &mut self,
        op: Op<'_>,
        shared: &Shared<'_>,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        // SAFETY: the caller's promise.
        unsafe { self.run::<true>(op, shared, links, watch) }
    }

    /// An op that `IS_LONG`, and in one piece, is worth showing its buffers to the links, which may read
    /// or write them themselves.
    ///
    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt).
    #[inline(always)]
    unsafe fn run<const IS_LONG: bool>(
        &mut self,
        op: Op<'_>,
        shared: &Shared<'_>,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        let (len, arguments) = (self.len, shared.arguments);
        let private = arguments.private_sizes.then(|| arguments.fingerprint_of(op));
        let fingerprint = private.as_ref().unwrap_or(&arguments.fingerprint);

        // The wait for a message is last, so that it hides as much of this work as it can.
        self.aim(shared);
        for &link in &self.sends {
            let slot = if_open(links.sender(link), watch, |end, watch| {
                Ok(end.has_slot(watch)?.then_some(()))
            });
            if slot.map_err(|error| Fault::Link(links.peer(link), error))?.is_none() {
                return Ok(Some(Status::Blocked(links.peer(link))));
            }
        }
        let is_copy = self.instruction.action == Action::Copy;
        let destination =
            (IS_LONG && is_copy && !self.writes.is_empty()).then(|| self.sinks[0].ptr);
        for &OnLink { place, link } in &self.receives {
            let arrived = if_open(links.receiver(link), watch, |end, watch| match destination {
                // SAFETY: it is this op's turn to write there, and a copy waits for nothing more.
                Some(place) => unsafe { end.peek_into(place, len, fingerprint, watch) },
                None => end.peek_expecting(len, watch),
            });
            let peer = links.peer(link);
            let Some(message) = arrived.map_err(|error| Fault::Link(peer, error))? else {
                return Ok(Some(Status::Blocked(peer)));
            };
            Fault::unless_expected(peer, &message, len, fingerprint)?;
            self.sources[place] = message.payload;
        }

        let origin = if IS_LONG { self.origin(op, shared) } else { None };
        let sinks = self.prepare_sends(origin, links);
        // A copy within this rank can wait until the messages are on their way, if they do not need it.
        let is_source = |origin: Origin<'_>| origin.start == self.sources[0];
        let defers =
            is_copy && self.receives.is_empty() && self.is_verbatim && origin.is_none_or(is_source);
        let deferred = if defers { self.writes.len() } else { 0 };
        // SAFETY: the operands point at `len` bytes of the caller's buffers, scratch and payloads.
        unsafe {
            match self.is_verbatim {
                true => self.apply(shared, deferred..sinks, len),
                false => self.apply_to_each_piece(op, shared, sinks),
            }
        }

        // Releasing comes first, since it finds out whether the messages can be trusted.
        for &OnLink { link, .. } in &self.receives {
            if let Ok(Some(receiver)) = links.receiver(link) {
                // SAFETY: its message was peeked above, and has been used.
                unsafe { receiver.release() }.map_err(|it| Fault::Link(links.peer(link), it))?;
            }
        }
        for &link in &self.sends {
            if let Ok(Some(sender)) = links.sender(link) {
                // SAFETY: it has a slot, its payload was prepared above, and a stable chunk lasts.
                let published = unsafe { sender.publish(len, fingerprint, watch) };
                published.map_err(|error| Fault::Link(links.peer(link), error))?;
            }
        }
        // SAFETY: as above, and the source is still as it was.
        unsafe { self.apply(shared, 0..deferred, len) };
        Ok(None)
    }

    /// A buffer that has the op's result once it has run, and is quick to read.
    #[inline(always)]
    fn origin<'a>(&self, op: Op<'_>, shared: &Shared<'a>) -> Option<Origin<'a>> {
        if let Some((chunk, backings)) = self.stable.zip(shared.backings) {
            let (buffer, offset) = (chunk.buffer as usize, op.geometry.offset(chunk, 0, op.pass));
            let start = shared.buffers[buffer].wrapping_add(offset);
            return Some(Origin { start, backing: backings[buffer].as_ref() });
        }
        let copied = (self.instruction.action == Action::Copy).then(|| self.sources[0]);
        let is_quick = |sink: &&Sink| !sink.bypass_cache || copied == Some(sink.ptr);
        let written = self.sinks[..self.writes.len()].iter().find(is_quick);
        let start = copied.filter(|_| self.receives.is_empty()).or(written.map(|it| it.ptr as _))?;
        Some(Origin { start, backing: None })
    }

    /// Has each send choose where its payload goes, and counts the sinks. In a pool buffer that came with
    /// a message, a fold works in place and a copy has nothing to write.
    #[inline(always)]
    fn prepare_sends(&mut self, origin: Option<Origin<'_>>, links: &mut impl Links) -> usize {
        let mut sinks = self.writes.len();
        if self.sends.is_empty() {
            return sinks;
        }
        let received = self.receives.iter().find_map(|&OnLink { link, .. }| {
            Some((link, links.receiver(link).ok()??.buffer().take()?))
        });
        let (giver, mut buffer) = received.unzip();
        for &link in &self.sends {
            if let Ok(Some(sender)) = links.sender(link)
                && let Some(place) = sender.prepare(self.len, origin, &mut buffer)
            {
                self.sinks[sinks] = Sink::cached(place);
                sinks += 1;
            }
        }
        if let Some(Ok(Some(receiver))) = giver.map(|link| links.receiver(link)) {
            *receiver.buffer() = buffer;
        }
        sinks
    }

    #[inline(always)]
    fn locate(&mut self, op: Op<'_>, piece: Piece) {
        let locate = |operand: &mut InBuffer| {
            let (Place::Buffer(_, offset) | Place::Message(_, offset)) =
                op.place(Operand::Chunk(operand.chunk), piece);
            operand.offset = offset;
        };
        self.reads.iter_mut().for_each(locate);
        self.writes.iter_mut().for_each(locate);
    }

    /// An address may lie outside its buffer for a chunk that has ended, where nothing is accessed.
    #[inline(always)]
    fn aim(&mut self, shared: &Shared<'_>) {
        let address =
            |it: &InBuffer| shared.buffers[it.chunk.buffer as usize].wrapping_add(it.offset);
        for read in &self.reads {
            self.sources[read.place] = address(read);
        }
        for write in &self.writes {
            let bypass_cache =
                shared.arguments.bypass_cache && write.chunk.buffer == Buffer::Output;
            self.sinks[write.place] = Sink { ptr: address(write), bypass_cache };
        }
    }

    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt), and the operands on links point at their messages.
    unsafe fn apply_to_each_piece(&mut self, op: Op<'_>, shared: &Shared<'_>, sinks: usize) {
        for piece in op.pieces() {
            self.locate(op, piece);
            self.aim(shared);
            // SAFETY: the operands were good for the whole message, and this is one part of it.
            unsafe {
                if let Action::Quantize(quantization) = self.instruction.action {
                    let copy = QuantizedCopy {
                        quantization,
                        is_source_plain: self.receives.is_empty(),
                        plain_destinations: self.writes.len(),
                    };
                    let count = shared.arguments.elements(piece.bytes);
                    shared.kernels.quantize(&copy, self.sources[0], &self.sinks[..sinks], count);
                } else {
                    self.apply(shared, 0..sinks, piece.bytes);
                }
            }
            let in_message = self.instruction.bytes_in_message(piece.bytes);
            for &OnLink { place, .. } in &self.receives {
                self.sources[place] = self.sources[place].wrapping_add(in_message);
            }
            for sink in &mut self.sinks[self.writes.len()..sinks] {
                sink.ptr = sink.ptr.wrapping_add(in_message);
            }
        }
    }

    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt), and the sources and those sinks point at their bytes.
    #[inline(always)]
    unsafe fn apply(&self, shared: &Shared<'_>, sinks: Range<usize>, bytes: usize) {
        let (Shared { arguments, kernels, .. }, sinks) = (shared, &self.sinks[sinks]);
        if bytes == 0 || sinks.is_empty() {
            return;
        }
        // SAFETY: the caller's promise. Verified operands are identical or apart, as are those in a pool
        // buffer, and a verified copy has one source.
        unsafe {
            match &arguments.reduction_for(&self.instruction) {
                None => kernels.copy(self.sources[0], sinks, bytes),
                Some(how) => kernels.reduce(how, &self.sources, sinks, arguments.elements(bytes)),
            }
        }
    }
}

#[inline(always)]
pub fn if_open<End, T>(
    end: Result<Option<End>, LinkError>,
    watch: &mut Watch,
    attempt: impl FnOnce(End, &mut Watch) -> Result<Option<T>, LinkError>,
) -> Result<Option<T>, LinkError> {
    match end? {
        Some(end) => attempt(end, watch),
        None => {
            watch.poll_on_timer();
            Ok(None)
        }
    }
}
