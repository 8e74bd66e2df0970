//! From a call's ops to a [`CommandList`].

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyccl_control::LinkKey;
use anyccl_hal::QuantizedCopy;
use anyccl_plan::{Action, Op, Operand, Place, Program, unroll};
use anyccl_transport::Fingerprint;

use super::list::{Command, CommandLane, CommandList, Messages};
use super::stage::{Stager, Stages};
use super::work::Operation;
use crate::call::Arguments;
use crate::device::{Address, Arena};
use crate::device_queue::{DeviceLinks, Direction, EncodeState};
use crate::{Fault, RankContext, Request, setup};

/// Works out a call, and also gives it as the ranks compare it. It waits for each link that it is the
/// first to use. The list must then run. After an error the queue is out of step for good.
pub fn compose(
    encode_state: &mut EncodeState,
    &Request { context, ref call, extents, .. }: &Request<'_>,
    number: u64,
) -> Result<(CommandList, Fingerprint), Fault> {
    let EncodeState { programs, links, scratch, bounces, past, .. } = encode_state;
    let (program, geometry, mut arguments) = programs.set_up(context, call, extents);
    let fingerprint = Fingerprint { sequence: number as u32, ..arguments.fingerprint };
    arguments.fingerprint = past.stamp(&fingerprint, call.collective);

    let locate = |start, bytes, is_on_device| match is_on_device && bytes > 0 {
        true => Ok(Address::on_device(start)),
        false => Address::of(&*context.device, start, bytes, call.data_type.size()),
    };
    let input = locate(call.send.cast_mut(), extents.send_bytes, extents.are_on_device[0])?;
    let output = locate(call.recv, extents.recv_bytes, extents.are_on_device[1])?;
    let on_device = input.is_device_only() || output.is_device_only();
    let scratch = scratch.take(context, geometry.scratch_bytes(program), on_device)?;
    bounces.resize_with(bounces.len().max(program.lanes.len()), Arena::default);

    let list = CommandList::new(&context.resources, program.lanes.len(), geometry.passes());
    let (buffers, arguments) = ([input, output, scratch], &arguments);
    let (first_sends, senders) = Default::default();
    let mut composer =
        Composer { context, links, bounces, arguments, buffers, list, first_sends, senders };
    // For each lane and each of its ops so far, how many commands it had after that op.
    let mut ends = vec![Vec::new(); program.lanes.len()];
    for op in unroll(program, geometry) {
        composer.add(op, op.after().map(|(lane, ops)| (lane, ends[lane][ops - 1])).collect())?;
        ends[op.lane].push(composer.list.lanes[op.lane].commands.len());
    }
    // A peer that sends in this call has ended its earlier ones.
    for (key, count) in composer.first_sends {
        if composer.senders.contains(&key.peer) {
            composer.links.get(context, key, Direction::Send)?.consumed = count;
        }
    }
    Ok((composer.list, fingerprint))
}

struct Composer<'a> {
    context: &'a RankContext,
    links: &'a mut DeviceLinks,
    bounces: &'a mut [Arena],
    arguments: &'a Arguments,
    /// Where each [`Buffer`](anyccl_plan::Buffer) starts.
    buffers: [Address; 3],
    list: CommandList,
    /// The count of each link before the call's first message on it.
    first_sends: HashMap<LinkKey, u64>,
    /// The peers from which it receives.
    senders: HashSet<u32>,
}

impl Composer<'_> {
    fn add(&mut self, op: Op<'_>, after_lanes: Vec<(usize, usize)>) -> Result<(), Fault> {
        if op.is_skipped() {
            // Later commands still come after what it waited for.
            let waits =
                (!after_lanes.is_empty()).then(|| Command { after_lanes, ..Command::default() });
            self.list.lanes[op.lane].commands.extend(waits);
            return Ok(());
        }
        let (takes, payloads) = self.take_messages(op)?;
        let Stages { before, device, after, device_again } = self.stage(op, &payloads)?;
        let gives = takes.clone();
        let command = Command { after_lanes, takes, before, device, after, ..Command::default() };
        if device_again.is_empty() {
            return self.push(op, Command { gives, ..command });
        }
        self.push(op, command)?;
        self.push(op, Command { device: device_again, gives, ..Command::default() })
    }

    /// Also gives the payloads of the op's sources and then of its destinations.
    fn take_messages(&mut self, op: Op<'_>) -> Result<(Messages, Vec<Address>), Fault> {
        let (Op { program, .. }, instruction, context) = (op, op.instruction(), self.context);
        let ends = || {
            let sides = op.links().into_iter().zip(Direction::BOTH);
            sides.flat_map(|(links, way)| {
                links.map(move |it| (setup::key_of(&program.links[it]), way))
            })
        };
        let mut operands =
            program.sources(instruction).iter().chain(program.destinations(instruction));
        let mut for_device = operands.any(|operand| {
            matches!(operand, Operand::Chunk(it) if self.buffers[it.buffer as usize].is_device_only())
        });
        for (key, direction) in ends() {
            for_device |= self.links.get(context, key, direction)?.is_direct();
        }
        let (len, fingerprint) = (op.message_bytes(), self.arguments.fingerprint_of(op));
        let (mut messages, mut payloads) =
            (Messages { len, fingerprint, ..Messages::default() }, Vec::new());
        for (key, direction) in ends() {
            let link = self.links.get(context, key, direction)?;
            let count = link.position();
            payloads.push(link.payload(context, len, for_device)?);
            for (word, value) in link.command_notice().into_iter().flatten() {
                self.list.notices.entry(word).or_insert(value);
            }
            match direction {
                Direction::Receive => {
                    self.senders.insert(key.peer);
                    messages.receives.push((link.port.clone(), count));
                }
                Direction::Send => {
                    self.first_sends.entry(key).or_insert(link.count());
                    self.list.has_free_slots &= link.will_have_slot();
                    messages.sends.push((link.port.clone(), count));
                }
            }
            link.advance(1);
            let buffered = &mut self.list.buffered;
            if link.port.is_buffered() && !buffered.iter().any(|it| Arc::ptr_eq(it, &link.port)) {
                buffered.push(link.port.clone());
            }
        }
        Ok((messages, payloads))
    }

    fn stage(&mut self, op: Op<'_>, payloads: &[Address]) -> anyccl_hal::Result<Stages> {
        let (bounce, resources) = (&mut self.bounces[op.lane], &*self.context.resources);
        bounce.reset();
        let operation = operation_of(op, self.arguments);
        let mut stager = Stager { stages: Stages::default(), bounce, resources };
        for piece in op.pieces() {
            let mut payloads = payloads.iter();
            let mut address = |&operand: &Operand| match op.place(operand, piece) {
                Place::Buffer(buffer, offset) => self.buffers[buffer as usize].plus(offset),
                Place::Message(_, offset) => {
                    payloads.next().map_or(Address::NOWHERE, |payload| payload.plus(offset))
                }
            };
            let [sources, destinations] = [Program::sources, Program::destinations].map(|side| {
                side(op.program, op.instruction()).iter().map(&mut address).collect::<Vec<_>>()
            });
            stager.add(operation, &sources, &destinations, piece.bytes)?;
        }
        Ok(stager.stages)
    }

    fn push(&mut self, op: Op<'_>, mut command: Command) -> Result<(), Fault> {
        let CommandLane { commands, counters, .. } = &mut self.list.lanes[op.lane];
        if !command.device.is_empty() {
            let (_, last) = match counters {
                Some(counters) => counters,
                none => {
                    let counters = self.context.resources.take_counters()?;
                    none.insert((counters, counters.done().load(Ordering::Relaxed)))
                }
            };
            *last = last.wrapping_add(1);
            command.mark = Some(*last);
        }
        self.list.order.push((op.pass, op.lane, commands.len()));
        commands.push(command);
        Ok(())
    }
}

fn operation_of(op: Op<'_>, arguments: &Arguments) -> Operation {
    let (program, instruction) = (op.program, op.instruction());
    let Action::Quantize(quantization) = instruction.action else {
        return arguments.reduction_for(instruction).map_or(Operation::Copy, Operation::Fold);
    };
    let is_plain = |end: &&Operand| matches!(end, Operand::Chunk(_));
    Operation::Quantize(QuantizedCopy {
        quantization,
        is_source_plain: is_plain(&&program.sources(instruction)[0]),
        plain_destinations: program.destinations(instruction).iter().take_while(is_plain).count(),
    })
}
