//! From a Program and a call's buffers to a [`Script`].

use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyccl_hal::{Location, MemoryKind};
use anyccl_plan::{Geometry, Move, Operand, Program, StepId};
use anyccl_transport::{Fingerprint, LinkKey, Receiver, Sender, Watch};

use super::AnyPort;
use super::script::{Entry, Lane, Messages};
use super::slots::{Opener, Ports};
use super::stage::{Arena, Stager, Stages};
use super::work::Address;
use super::{Resources, Script, Trouble};
use crate::Job;

/// Composes the calls of one track, in their order.
#[derive(Debug, Default)]
pub struct Composer {
    /// Set its layouts before each call.
    pub geometry: Geometry,
    pub(crate) senders: Ports<Sender>,
    pub(crate) receivers: Ports<Receiver>,
    device_scratch: Arena,
    pinned_scratch: Arena,
    /// One for each lane.
    bounces: Vec<Arena>,
}

/// One call's composing.
struct Draft<'a> {
    composer: &'a mut Composer,
    program: &'a Program,
    job: &'a Job,
    opener: Opener<'a>,
    /// Where each [`Buffer`](anyccl_plan::Buffer) starts.
    buffers: [Address; 3],
    script: Script,
}

impl Composer {
    /// The call of a link's next message, if that has come. Every call so far has ended.
    pub fn peek(
        &mut self,
        link: LinkKey,
        opener: Opener<'_>,
        watch: &mut Watch,
    ) -> Result<Option<Fingerprint>, Trouble> {
        let (port, slots) = self.receivers.get(link, opener)?;
        slots.take_skip().into_iter().for_each(|count| port.update(|end| end.resume_at(count)));
        Ok(port.with_end(|end| end.peek_fingerprint(watch))?)
    }

    /// Works out a call, and waits for each link that it is the first to use.
    /// The script must then run. After an error the track is out of step for good.
    ///
    /// `program` passes the verifier, and the job's buffers hold the geometry's layouts in their
    /// first `extents` bytes.
    pub fn compose(
        &mut self,
        program: &Program,
        job: &Job,
        extents: [usize; 2],
        opener: Opener<'_>,
    ) -> Result<Script, Trouble> {
        let (Opener { endpoint, resources, .. }, element) =
            (opener, job.reduction.data_type.size());
        self.geometry.slice_for(program, endpoint.slot_size().bytes());
        self.bounces.resize_with(self.bounces.len().max(program.lanes.len()), Arena::default);
        let input = locate(job.input.cast_mut(), extents[0], element, resources)?;
        let output = locate(job.output, extents[1], element, resources)?;
        let on_device = input.is_device_only() || output.is_device_only();
        let scratch = self.scratch(program, on_device, resources)?;
        let script = Script {
            resources: resources.clone(),
            lanes: program.lanes.iter().map(|_| Lane::default()).collect(),
            order: Vec::new(),
            passes: self.geometry.passes(),
            buffered: Vec::new(),
            resumes: Vec::new(),
            is_queued_ahead: false,
            is_followed: false,
        };
        let (buffers, order) = ([input, output, scratch], in_order(program));
        let mut draft = Draft { composer: self, program, job, opener, buffers, script };
        (0..draft.script.passes).try_for_each(|pass| draft.add_pass(pass, &order))?;
        Ok(draft.script)
    }

    pub(crate) fn scratch(
        &mut self,
        program: &Program,
        on_device: bool,
        resources: &Resources,
    ) -> anyccl_hal::Result<Address> {
        let (arena, kind, address): (_, _, fn(_) -> _) = match on_device {
            true => (&mut self.device_scratch, MemoryKind::Device, Address::on_device),
            false => (&mut self.pinned_scratch, MemoryKind::Pinned, Address::shared),
        };
        arena.reset();
        arena.take(self.geometry.scratch_bytes(program), kind, resources).map(address)
    }
}

/// The lane and the position of each move of a pass. It takes the lanes in turn, each as far as it
/// can go without the others.
pub fn in_order(program: &Program) -> Vec<(usize, usize)> {
    let (mut order, mut done) = (Vec::new(), vec![0; program.lanes.len()]);
    while order.len() < program.moves.len() {
        for lane in 0..done.len() {
            for instruction in &program.lane(lane)[done[lane]..] {
                let has_run = |step: &StepId| (step.index as usize) < done[step.lane as usize];
                if !program.after(instruction).iter().all(has_run) {
                    break;
                }
                order.push((lane, done[lane]));
                done[lane] += 1;
            }
        }
    }
    order
}

pub fn locate(
    buffer: *mut u8,
    bytes: usize,
    element: usize,
    resources: &Resources,
) -> anyccl_hal::Result<Address> {
    if bytes == 0 {
        return Ok(Address::NOWHERE);
    }
    let locate = |offset| resources.device().locate(buffer.wrapping_add(offset));
    let is_aligned = buffer.addr().is_multiple_of(element);
    Ok(match locate(0)? {
        // An application may have registered only some of a host buffer's pages.
        Location::Shared if is_aligned && locate(bytes - 1)? == Location::Shared => {
            Address::shared(buffer)
        }
        Location::Shared | Location::Host => Address::on_cpu(buffer),
        Location::Device | Location::Unreachable => Address::on_device(buffer),
    })
}

impl Draft<'_> {
    fn add_pass(&mut self, pass: usize, order: &[(usize, usize)]) -> Result<(), Trouble> {
        let program = self.program;
        let lengths = self.script.lanes.iter().map(|lane| lane.entries.len());
        let last_pass: Vec<_> = lengths.enumerate().filter(|_| program.lockstep).collect();
        // For each lane and each of its moves so far, how many entries it had after that move.
        let mut ends = vec![Vec::new(); program.lanes.len()];
        for &(lane, index) in order {
            let instruction = &program.lane(lane)[index];
            let after = program.after(instruction).iter();
            let after =
                after.map(|it| (it.lane as usize, ends[it.lane as usize][it.index as usize]));
            let after = after.chain(last_pass.iter().copied().filter(|_| index == 0));
            self.add_move(instruction, lane, pass, after.collect())?;
            ends[lane].push(self.script.lanes[lane].entries.len());
        }
        Ok(())
    }

    fn add_move(
        &mut self,
        instruction: &Move,
        lane: usize,
        pass: usize,
        after_lanes: Vec<(usize, usize)>,
    ) -> Result<(), Trouble> {
        let geometry = &self.composer.geometry;
        let len = geometry.message_bytes(instruction, pass);
        if len == 0 && pass > 0 {
            // The move is left out, but later ones still come after what it waited for.
            let entries = &mut self.script.lanes[lane].entries;
            entries.extend(
                (!after_lanes.is_empty()).then(|| Entry { after_lanes, ..Entry::default() }),
            );
            return Ok(());
        }
        let fingerprint = self.job.fingerprint_of(instruction, geometry);
        let mut takes = Messages { len, fingerprint, ..Messages::default() };
        let slots = self.take_slots(instruction, &mut takes)?;
        let Stages { before, device, after, device_again } =
            self.stage(instruction, lane, pass, &slots)?;

        let gives = takes.clone();
        let entry = Entry { after_lanes, takes, before, device, after, ..Entry::default() };
        if device_again.is_empty() {
            return self.push(lane, pass, Entry { gives, ..entry });
        }
        self.push(lane, pass, entry)?;
        self.push(lane, pass, Entry { device: device_again, gives, ..Entry::default() })
    }

    /// Lists the move's ports, and gives the slots of its sources and then of its destinations.
    fn take_slots(
        &mut self,
        instruction: &Move,
        messages: &mut Messages,
    ) -> Result<Vec<Address>, Trouble> {
        let (program, opener, len) = (self.program, self.opener, messages.len);
        let (sources, destinations) =
            (program.sources(instruction), program.destinations(instruction));
        let for_device = sources.iter().chain(destinations).any(|operand| match *operand {
            Operand::Chunk(chunk) => self.buffers[chunk.buffer as usize].is_device_only(),
            Operand::Link(link) => opener.endpoint.is_direct_to(program.links[link as usize].peer),
        });
        let links = |operands: &'_ [Operand]| {
            let link = |operand: &Operand| match *operand {
                Operand::Link(link) => Some(program.links[link as usize]),
                Operand::Chunk(_) => None,
            };
            let links = operands.iter().filter_map(link);
            links.map(|id| LinkKey { peer: id.peer, channel: id.channel }).collect::<Vec<_>>()
        };
        let mut addresses = Vec::new();
        for link in links(sources) {
            let (port, slots) = self.composer.receivers.get(link, opener)?;
            self.script
                .resumes
                .extend(slots.take_skip().map(|at| (AnyPort::Receiver(port.clone()), at)));
            addresses.push(slots.next(len, for_device, opener)?);
            messages.receives.push(port.clone());
        }
        for link in links(destinations) {
            let (port, slots) = self.composer.senders.get(link, opener)?;
            self.script
                .resumes
                .extend(slots.take_skip().map(|at| (AnyPort::Sender(port.clone()), at)));
            addresses.push(slots.next(len, for_device, opener)?);
            messages.sends.push(port.clone());
            let buffered = &mut self.script.buffered;
            if port.needs_flushing() && !buffered.iter().any(|known| Arc::ptr_eq(known, port)) {
                buffered.push(port.clone());
            }
        }
        Ok(addresses)
    }

    /// A message packs its chunks' slices end to end, while in a buffer they lie apart.
    fn stage(
        &mut self,
        instruction: &Move,
        lane: usize,
        pass: usize,
        slots: &[Address],
    ) -> anyccl_hal::Result<Stages> {
        let Composer { geometry, bounces, .. } = &mut *self.composer;
        let (bounce, resources) = (&mut bounces[lane], self.opener.resources);
        bounce.reset();
        let mut stager = Stager { stages: Stages::default(), bounce, resources };
        let mut packed = 0;
        for nth in 0..instruction.chunks {
            let bytes = geometry.slice_bytes(instruction, nth, pass);
            let mut slots = slots.iter();
            let mut address = |operand: &Operand| match *operand {
                Operand::Chunk(chunk) => {
                    self.buffers[chunk.buffer as usize].plus(geometry.offset(chunk, nth, pass))
                }
                Operand::Link(_) => slots.next().map_or(Address::NOWHERE, |slot| slot.plus(packed)),
            };
            let [sources, destinations] = [Program::sources, Program::destinations].map(|ends| {
                ends(self.program, instruction).iter().map(&mut address).collect::<Vec<_>>()
            });
            if bytes > 0 {
                stager.add(self.job.reduction_for(instruction), &sources, &destinations, bytes)?;
            }
            packed += bytes;
        }
        Ok(stager.stages)
    }

    fn push(&mut self, index: usize, pass: usize, mut entry: Entry) -> Result<(), Trouble> {
        let lane = &mut self.script.lanes[index];
        if !entry.device.is_empty() {
            let (_, last) = match &mut lane.counters {
                Some(counters) => counters,
                none => {
                    let counters = self.opener.resources.take_counters()?;
                    none.insert((counters, counters.done().load(Ordering::Relaxed)))
                }
            };
            *last = last.wrapping_add(1);
            entry.mark = Some(*last);
            self.script.order.push((pass, index, lane.entries.len()));
        }
        lane.entries.push(entry);
        Ok(())
    }
}
