//! Running one move.

use anyccl_hal::{Finish, HostKernels, Reduction, Sink};
use anyccl_plan::{Action, Buffer, Chunk, Geometry, Move, Operand, Program};
use anyccl_transport::{Fingerprint, LinkError, Watch};

use crate::{Direction, Fault, Job, Links, Status};

/// All that a move needs, for the length of one poll.
pub struct Mover<'a> {
    pub program: &'a Program,
    pub geometry: &'a Geometry,
    pub job: &'a Job,
    pub kernels: &'a dyn HostKernels,
    /// Where each [`Buffer`] starts.
    pub buffers: [*mut u8; 3],
    pub sources: &'a mut [*const u8],
    pub sinks: &'a mut [Sink],
}

impl Mover<'_> {
    /// Runs a move, or changes nothing and says which link blocks it.
    ///
    /// # Safety
    ///
    /// As for [`Runner::poll`](crate::Runner::poll).
    #[inline(always)]
    pub unsafe fn try_move(
        &mut self,
        instruction: &Move,
        pass: usize,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        let job = self.job;
        let len = self.geometry.message_bytes(instruction, pass);
        if len == 0 && pass > 0 {
            return Ok(None);
        }
        let of_this_part;
        let fingerprint = if job.private_sizes {
            let count = self.elements(self.geometry.chunk_bytes(instruction, 0)) as u64;
            of_this_part = Fingerprint { count, ..job.fingerprint };
            &of_this_part
        } else {
            &job.fingerprint
        };
        let sources = self.program.sources(instruction);
        let destinations = self.program.destinations(instruction);

        // The wait for a message is last, so that it hides as much of this work as it can.
        for (index, destination) in destinations.iter().enumerate() {
            self.sinks[index] = match *destination {
                Operand::Chunk(chunk) => Sink {
                    ptr: self.address(chunk, 0, pass),
                    bypass_cache: job.bypass_cache && chunk.buffer == Buffer::Output,
                },
                Operand::Link(link) => {
                    let room =
                        if_open(links.sender(link), watch, |end, watch| end.reserve(len, watch));
                    let Some(place) = room.map_err(|error| Fault::Link(link, error))? else {
                        return Ok(Some(Status::Blocked(link, Direction::Send)));
                    };
                    Sink::cached(place)
                }
            };
        }
        for (index, source) in sources.iter().enumerate() {
            self.sources[index] = match *source {
                Operand::Chunk(chunk) => self.address(chunk, 0, pass),
                Operand::Link(link) => {
                    let arrived =
                        if_open(links.receiver(link), watch, |end, watch| end.peek(watch));
                    let Some(message) = arrived.map_err(|error| Fault::Link(link, error))? else {
                        return Ok(Some(Status::Blocked(link, Direction::Receive)));
                    };
                    if message.len != len || !message.fingerprint.matches(fingerprint) {
                        let theirs = (message.fingerprint, message.len);
                        return Err(Fault::Mismatch { link, ours: (*fingerprint, len), theirs });
                    }
                    message.payload
                }
            };
        }

        // SAFETY: the tables point at `len` bytes of the caller's buffers, scratch and slots.
        unsafe {
            match instruction.chunks {
                1 => self.apply(instruction, len),
                _ => self.apply_to_each_chunk(instruction, pass),
            }
        }

        for link in destinations.iter().filter_map(link_of) {
            if let Ok(Some(sender)) = links.sender(link) {
                // SAFETY: its slot was reserved above.
                let published = unsafe { sender.publish(len, fingerprint, watch) };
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
    unsafe fn apply_to_each_chunk(&mut self, instruction: &Move, pass: usize) {
        let mut bytes = 0;
        for nth in 0..instruction.chunks {
            for (index, source) in self.program.sources(instruction).iter().enumerate() {
                self.sources[index] = match *source {
                    Operand::Chunk(chunk) => self.address(chunk, nth, pass),
                    Operand::Link(_) => self.sources[index].wrapping_add(bytes),
                };
            }
            for (index, destination) in self.program.destinations(instruction).iter().enumerate() {
                self.sinks[index].ptr = match *destination {
                    Operand::Chunk(chunk) => self.address(chunk, nth, pass),
                    Operand::Link(_) => self.sinks[index].ptr.wrapping_add(bytes),
                };
            }
            bytes = self.geometry.slice_bytes(instruction, nth, pass);
            // SAFETY: the caller's tables were good for the whole message, and this is one part.
            unsafe { self.apply(instruction, bytes) };
        }
    }

    /// May point outside the buffer for a chunk that has ended, where nothing is accessed.
    #[inline(always)]
    fn address(&self, first: Chunk, nth: u32, pass: usize) -> *mut u8 {
        self.buffers[first.buffer as usize].wrapping_add(self.geometry.offset(first, nth, pass))
    }

    #[inline(always)]
    fn elements(&self, bytes: usize) -> usize {
        bytes >> self.job.reduction.data_type.size().trailing_zeros()
    }

    #[inline(always)]
    unsafe fn apply(&self, instruction: &Move, bytes: usize) {
        if bytes == 0 {
            return;
        }
        let sources = &self.sources[..self.program.sources(instruction).len()];
        let sinks = &self.sinks[..self.program.destinations(instruction).len()];
        let with = |finish| Reduction { finish, ..self.job.reduction };
        let reduction = match instruction.action {
            // SAFETY: the caller's promise, and a verified copy has one source.
            Action::Copy => return unsafe { self.kernels.copy(sources[0], sinks, bytes) },
            Action::Fold => &with(Finish::Keep),
            Action::FinalFold => &self.job.reduction,
            Action::Scale => &with(Finish::Multiply(self.job.factor)),
        };
        // SAFETY: the caller's promise; verified ends are identical or apart.
        unsafe { self.kernels.reduce(reduction, sources, sinks, self.elements(bytes)) }
    }
}

#[inline(always)]
fn link_of(operand: &Operand) -> Option<u32> {
    match *operand {
        Operand::Link(link) => Some(link),
        Operand::Chunk(_) => None,
    }
}

#[inline(always)]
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
