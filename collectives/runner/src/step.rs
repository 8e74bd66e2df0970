//! One move, laid out so that running it is little more than its link operations and its kernel.

use std::time::Instant;

use anyccl_hal::{HostKernels, Sink};
use anyccl_plan::{Action, Buffer, Chunk, Geometry, Move, Operand, Program};
use anyccl_transport::{Home, LinkError, Reference, Watch};

use crate::stores::{BYPASS_BYTES, Stores};
use crate::{Direction, Fault, Job, LEND_BYTES, Links, Status};

/// From this size a copy is worth trying to keep out of a link's slots.
const STREAM_BYTES: usize = 4 << 10;

/// What the moves of one poll share.
pub struct Context<'a> {
    pub geometry: &'a Geometry,
    pub job: &'a Job,
    pub kernels: &'a dyn HostKernels,
    /// Where each [`Buffer`] starts.
    pub buffers: [*mut u8; 3],
    /// What holds the first two, if the call lends.
    pub homes: Option<&'a [Option<Home>; 2]>,
}

/// An end in a buffer.
#[derive(Debug)]
struct InBuffer {
    /// Its place among the sources or the sinks.
    place: usize,
    chunk: Chunk,
    offset: usize,
}

/// An end on a link.
#[derive(Clone, Copy, Debug)]
struct OnLink {
    place: usize,
    link: u32,
}

#[derive(Debug)]
pub struct Step {
    pub instruction: Move,
    reads: Box<[InBuffer]>,
    writes: Box<[InBuffer]>,
    receives: Box<[OnLink]>,
    sends: Box<[OnLink]>,
    /// The pass for which `len` and the offsets are worked out.
    measured: Option<usize>,
    len: usize,
    sources: Box<[*const u8]>,
    sinks: Box<[Sink]>,
    /// Where its messages can stay, in a call that lends.
    pub lendable: Option<Chunk>,
    /// For each sink, how it is lent, and the sinks that are left to write.
    references: Box<[Option<Reference>]>,
    unlent: Vec<Sink>,
    stores: Stores,
    /// The send whose message had best go as a parcel.
    onward: Option<OnLink>,
}

// SAFETY: the pointers mean nothing between one attempt and the next.
unsafe impl Send for Step {}

impl Step {
    /// `links` has the number that [`Links`] knows each of the Program's links by, and `relays`
    /// says on which of them it passes messages on.
    pub fn new(program: &Program, instruction: &Move, links: &[u32], relays: &[bool]) -> Self {
        let sort = |operands: &[Operand]| {
            let (mut in_buffers, mut on_links) = (Vec::new(), Vec::new());
            for (place, operand) in operands.iter().enumerate() {
                match *operand {
                    Operand::Chunk(chunk) => in_buffers.push(InBuffer { place, chunk, offset: 0 }),
                    Operand::Link(link) => {
                        on_links.push(OnLink { place, link: links[link as usize] })
                    }
                }
            }
            (in_buffers.into(), on_links.into())
        };
        let (sources, destinations) =
            (program.sources(instruction), program.destinations(instruction));
        let ((reads, receives), (writes, sends)) = (sort(sources), sort(destinations));
        let onward = destinations.iter().enumerate().find_map(|(place, end)| match *end {
            Operand::Link(link) if relays[link as usize] => {
                Some(OnLink { place, link: links[link as usize] })
            }
            _ => None,
        });
        Self {
            onward,
            instruction: instruction.clone(),
            lendable: None,
            references: vec![None; destinations.len()].into(),
            unlent: Vec::with_capacity(destinations.len()),
            stores: Stores::default(),
            reads,
            writes,
            receives,
            sends,
            measured: None,
            len: 0,
            sources: vec![std::ptr::null(); sources.len()].into(),
            sinks: vec![Sink::cached(std::ptr::null_mut()); destinations.len()].into(),
        }
    }

    /// The geometry has changed.
    pub fn forget_sizes(&mut self) {
        self.measured = None;
    }

    /// Runs the move, or says which link blocks it.
    ///
    /// # Safety
    ///
    /// As for [`Runner::poll`](crate::Runner::poll).
    #[inline(always)]
    pub unsafe fn attempt(
        &mut self,
        pass: usize,
        context: &Context<'_>,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        if self.measured != Some(pass) {
            self.len = context.geometry.message_bytes(&self.instruction, pass);
            self.locate(context.geometry, 0, pass);
            self.measured = Some(pass);
        }
        // SAFETY: the caller's promise.
        unsafe {
            match self.len {
                0 if pass > 0 => Ok(None),
                LEND_BYTES.. if context.homes.is_some() && self.lendable.is_some() => {
                    self.lend(pass, context, links, watch)
                }
                STREAM_BYTES.. if self.is_plain_copy() => self.stream(pass, context, links, watch),
                _ => self.run::<false, false>(pass, context, links, watch),
            }
        }
    }

    fn is_plain_copy(&self) -> bool {
        self.instruction.action == Action::Copy && self.instruction.chunks == 1
    }

    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt).
    #[inline(never)]
    unsafe fn stream(
        &mut self,
        pass: usize,
        context: &Context<'_>,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        // SAFETY: the caller's promise.
        unsafe { self.run::<true, false>(pass, context, links, watch) }
    }

    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt).
    #[inline(never)]
    unsafe fn lend(
        &mut self,
        pass: usize,
        context: &Context<'_>,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        // SAFETY: the caller's promise.
        unsafe { self.run::<false, true>(pass, context, links, watch) }
    }

    /// The links on which it may have lent.
    pub fn lending_links(&self) -> impl Iterator<Item = u32> {
        self.sends.iter().filter(|_| self.lendable.is_some()).map(|end| end.link)
    }

    /// Finds the sends that can be references, and lists the other sinks.
    fn refer(&mut self, pass: usize, context: &Context<'_>, links: &mut impl Links) {
        let origin = self.lendable.zip(context.homes).and_then(|(chunk, homes)| {
            let (buffer, offset) = (chunk.buffer as usize, context.geometry.offset(chunk, 0, pass));
            Some((homes[buffer].as_ref()?, context.buffers[buffer].wrapping_add(offset)))
        });
        for &OnLink { place, link } in &self.sends {
            let sender = links.sender(link).ok().flatten();
            self.references[place] =
                origin.zip(sender).and_then(|((home, at), it)| it.refer(home, at, self.len));
        }
        let sinks = self.sinks.iter().zip(&self.references);
        self.unlent.clear();
        self.unlent.extend(sinks.filter(|(_, lent)| lent.is_none()).map(|(sink, _)| *sink));
    }

    /// With `STREAMS`, for a plain copy, links that can read or write a buffer themselves do so.
    /// With `LENDS`, readers that can reach the buffer get a reference to it.
    ///
    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt).
    #[inline(always)]
    unsafe fn run<const STREAMS: bool, const LENDS: bool>(
        &mut self,
        pass: usize,
        context: &Context<'_>,
        links: &mut impl Links,
        watch: &mut Watch,
    ) -> Result<Option<Status>, Fault> {
        let (len, job) = (self.len, context.job);
        let private =
            job.private_sizes.then(|| job.fingerprint_of(&self.instruction, context.geometry));
        let fingerprint = private.as_ref().unwrap_or(&job.fingerprint);

        // The wait for a message is last, so that it hides as much of this work as it can.
        self.aim(context);
        for &OnLink { place, link } in &self.sends {
            let room = if_open(links.sender(link), watch, |end, watch| end.reserve(len, watch));
            let Some(slot) = room.map_err(|error| Fault::Link(link, error))? else {
                return Ok(Some(Status::Blocked(link, Direction::Send)));
            };
            self.sinks[place].ptr = slot;
        }
        let lands = STREAMS || LENDS && self.is_plain_copy();
        let landing = self.writes.first().filter(|_| lands).map(|end| self.sinks[end.place].ptr);
        for &OnLink { place, link } in &self.receives {
            let arrived = if_open(links.receiver(link), watch, |end, watch| match landing {
                // SAFETY: it is this move's turn to write there, and a copy waits for nothing more.
                Some(place) => unsafe { end.peek_into(place, len, fingerprint, watch) },
                None => end.peek(watch),
            });
            let Some(message) = arrived.map_err(|error| Fault::Link(link, error))? else {
                return Ok(Some(Status::Blocked(link, Direction::Receive)));
            };
            Fault::unless_expected(link, &message, len, fingerprint)?;
            self.sources[place] = message.payload;
        }

        // A sink that is the source itself is not written.
        let origin = self.sources.first().map(|source| source.cast_mut());
        let origin = origin.filter(|_| STREAMS && (self.receives.is_empty() || origin == landing));
        for &OnLink { place, link } in self.sends.iter().filter(|_| STREAMS) {
            if let (Some(origin), Ok(Some(sender))) = (origin, links.sender(link))
                && sender.streams(len)
            {
                self.sinks[place].ptr = origin;
            }
        }

        // SAFETY: the ends point at `len` bytes of the caller's buffers, scratch and slots.
        unsafe {
            match len {
                _ if LENDS => {
                    self.refer(pass, context, links);
                    self.apply(context, &self.unlent, if self.unlent.is_empty() { 0 } else { len });
                }
                BYPASS_BYTES.. if !self.sends.is_empty() => {
                    self.fill_slots(pass, context, links);
                }
                _ => self.apply_to_message(context, pass),
            }
        }

        // Releasing comes first, since it finds out whether the messages can be trusted.
        for &OnLink { link, .. } in &self.receives {
            if let Ok(Some(receiver)) = links.receiver(link) {
                // SAFETY: its message was peeked above, and has been used.
                unsafe { receiver.release() }.map_err(|error| Fault::Link(link, error))?;
            }
        }
        for &OnLink { place, link } in &self.sends {
            if let Ok(Some(sender)) = links.sender(link) {
                let reference = if LENDS { self.references[place] } else { None };
                // SAFETY: its slot was reserved above, and a lendable chunk lasts.
                let published = unsafe {
                    match (reference, origin.filter(|_| sender.streams(len))) {
                        (Some(reference), _) => sender.lend(reference, len, fingerprint, watch),
                        (_, Some(origin)) => sender.publish_from(origin, len, fingerprint, watch),
                        _ => sender.publish(len, fingerprint, watch),
                    }
                };
                published.map_err(|error| Fault::Link(link, error))?;
            }
        }
        Ok(None)
    }

    /// Does the work of a move whose sends are long enough to gain from a choice of room and of store.
    ///
    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt), and every end points at its bytes.
    #[inline(never)]
    unsafe fn fill_slots(&mut self, pass: usize, context: &Context<'_>, links: &mut impl Links) {
        if let Some(onward) = self.onward {
            self.use_parcel(onward, links);
        }
        let mut has_choice = false;
        for &OnLink { place, link } in &self.sends {
            let is_far =
                matches!(links.sender(link), Ok(Some(it)) if it.writes_into_readers_cache());
            self.sinks[place].bypass_cache = is_far && self.stores.bypasses();
            has_choice |= is_far;
        }
        let start = (has_choice && self.stores.is_on_trial()).then(Instant::now);
        // SAFETY: the caller's promise. The kernels fence such stores, ahead of the stamp's.
        unsafe { self.apply_to_message(context, pass) };
        if has_choice {
            self.stores.note(self.len, start.map(|start| start.elapsed()));
        }
        self.sends.iter().for_each(|end| self.sinks[end.place].bypass_cache = false);
    }

    /// Aims the onward send at a room of the commons. In one that came with a message, a fold works in
    /// place and a copy has nothing to write.
    fn use_parcel(&mut self, onward: OnLink, links: &mut impl Links) {
        let received = (self.receives.iter())
            .find_map(|end| Some((end.link, links.receiver(end.link).ok()??.parcel()?)));
        let (giver, parcel) = received.unzip();
        let Ok(Some(sender)) = links.sender(onward.link) else { return };
        let Some(room) = sender.reserve_parcel(parcel) else { return };
        self.sinks[onward.place].ptr = room;
        if let Some(Ok(Some(receiver))) = giver.map(|link| links.receiver(link)) {
            receiver.let_go();
        }
    }

    /// Finds the slices of each end's `nth` chunk.
    fn locate(&mut self, geometry: &Geometry, nth: u32, pass: usize) {
        for end in self.reads.iter_mut().chain(&mut self.writes) {
            end.offset = geometry.offset(end.chunk, nth, pass);
        }
    }

    /// An address may lie outside its buffer for a chunk that has ended, where nothing is accessed.
    #[inline(always)]
    fn aim(&mut self, context: &Context<'_>) {
        let address =
            |end: &InBuffer| context.buffers[end.chunk.buffer as usize].wrapping_add(end.offset);
        for end in &self.reads {
            self.sources[end.place] = address(end);
        }
        for end in &self.writes {
            let bypass_cache = context.job.bypass_cache && end.chunk.buffer == Buffer::Output;
            self.sinks[end.place] = Sink { ptr: address(end), bypass_cache };
        }
    }

    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt), and every end points at its bytes.
    #[inline(always)]
    unsafe fn apply_to_message(&mut self, context: &Context<'_>, pass: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            match self.instruction.chunks {
                1 => self.apply(context, &self.sinks, self.len),
                _ => self.apply_to_each_chunk(context, pass),
            }
        }
    }

    /// A message packs its chunks' slices end to end, while in a buffer they lie apart.
    ///
    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt), and every end points at its bytes.
    unsafe fn apply_to_each_chunk(&mut self, context: &Context<'_>, pass: usize) {
        for nth in 0..self.instruction.chunks {
            self.locate(context.geometry, nth, pass);
            self.aim(context);
            let bytes = context.geometry.slice_bytes(&self.instruction, nth, pass);
            // SAFETY: the ends were good for the whole message, and this is one part of it.
            unsafe { self.apply(context, &self.sinks, bytes) };
            for &OnLink { place, .. } in &self.receives {
                self.sources[place] = self.sources[place].wrapping_add(bytes);
            }
            for &OnLink { place, .. } in &self.sends {
                self.sinks[place].ptr = self.sinks[place].ptr.wrapping_add(bytes);
            }
        }
        self.forget_sizes();
    }

    /// # Safety
    ///
    /// As for [`attempt`](Self::attempt), and every end points at its bytes.
    #[inline(always)]
    unsafe fn apply(
        &self,
        &Context { job, kernels, .. }: &Context<'_>,
        sinks: &[Sink],
        bytes: usize,
    ) {
        if bytes == 0 {
            return;
        }
        // SAFETY: the caller's promise. Verified ends are identical or apart, as are a parcel's, and a
        // verified copy has one source.
        unsafe {
            match &job.reduction_for(&self.instruction) {
                None => kernels.copy(self.sources[0], sinks, bytes),
                Some(how) => kernels.reduce(how, &self.sources, sinks, job.elements(bytes)),
            }
        }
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
