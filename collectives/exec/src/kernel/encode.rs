//! From a call's ops to steps of a [`KernelPlan`].

use std::sync::Arc;

use anyccl_kernels::{self as kernels, KernelPlan, LinkPlace, Message, Position, SHORT_BYTES};
use anyccl_plan::{Op, Operand, Piece, Place, Program, RING_DEPTH, unroll};
use anyccl_transport::Fingerprint;
use smallvec::SmallVec;

use super::fuse::Fuser;
use super::references::References;
use crate::call::Arguments;
use crate::device::copy_as_fold;
use crate::device::registered::Registered;
use crate::device_queue::{Direction, EncodeState, Monitor};
use crate::{Fault, Request, setup};

/// Where a queue's calls go in a launch.
pub struct Target<'a> {
    pub plan: &'a mut KernelPlan,
    /// The queue's lanes there, to which more may be added.
    pub lanes: Vec<usize>,
    /// What the launch must keep.
    pub registered: &'a mut Vec<Arc<Registered>>,
}

/// What a call does on one direction of a link.
#[derive(Clone, Copy, Default)]
struct Traffic {
    messages: usize,
    longest: usize,
}

/// Writes a call whose buffers the device reaches. With a `number`, its place is known, and it must
/// then run. With none, the kernel finds that out each time.
pub fn encode(
    encode_state: &mut EncodeState,
    (request @ &Request { context, ref call, extents, .. }, has_host_buffer): (&Request<'_>, bool),
    number: Option<u64>,
    monitor: &Monitor,
    Target { plan, lanes, registered }: &mut Target<'_>,
) -> Result<(), Fault> {
    let EncodeState { programs, links, kernel_scratch: scratch, past, .. } = encode_state;
    let (program, geometry, arguments) = programs.set_up(context, call, extents);
    let fingerprint = arguments.fingerprint;
    let position = number.map_or(Position::Replayed, |number| {
        let known =
            Position::Known { number, past: past.0, follows_kernel: monitor.launch(number) };
        past.stamp(&fingerprint.stamped(number as u32, fingerprint.parts), call.collective);
        known
    });
    let scratch = scratch.take(context, geometry.scratch_bytes(program), true)?.device;
    let buffers = [call.send as u64, call.recv as u64, scratch as u64];
    let references = References::of(request, program, geometry);
    registered.extend(references.iter().flat_map(|it| &it.registered).flatten().cloned());
    let mut encoder =
        Encoder { arguments: &arguments, buffers, references, links: Default::default() };
    let ops = Vec::from_iter(unroll(program, geometry));
    let (traffic, are_short) = encoder.survey(program, &ops);

    let mut used = Vec::new();
    for (traffic, direction) in traffic.iter().zip(Direction::BOTH) {
        for (id, traffic) in program.links.iter().zip(traffic).filter(|it| it.1.messages > 0) {
            let link = links.get(context, setup::key_of(id), direction)?;
            used.push(link.for_kernel(context, monitor, traffic.longest)?);
            link.advance(if number.is_some() { traffic.messages } else { 0 });
        }
    }
    let is_answered = traffic[1]
        .iter()
        .zip(&traffic[0])
        .all(|(sent, received)| sent.messages == 0 || received.messages > 0);
    let may_pack = is_answered
        && are_short
        && used.iter().all(|link| !link.mailboxes.contains(&0))
        && traffic[1].iter().all(|sent| sent.messages <= RING_DEPTH);
    let described = kernels::Call {
        state: monitor.state,
        ledger: monitor.ledger.on_device(),
        salt: monitor.salt,
        position,
        fingerprint: bytemuck::cast::<Fingerprint, _>(fingerprint),
        has_root: call.collective.has_root(),
        has_host_buffer,
        is_answered,
        may_pack,
    };

    let missing = program.lanes.len().max(1).saturating_sub(lanes.len());
    lanes.extend((0..missing).map(|_| plan.add_lane()));
    let (first, lanes) = (lanes[0], &lanes[..program.lanes.len()]);
    let mut places = plan.begin(first, &described, &used).into_iter();
    encoder.links = traffic.map(|traffic| {
        traffic.iter().map(|it| if it.messages > 0 { places.next() } else { None }).collect()
    });
    let (begun, mut marks) = (plan.mark(first), vec![Vec::new(); lanes.len()]);
    let (mut fuser, mut rest) = (Fuser::new(program), &ops[..]);
    while let Some(&op) = rest.first() {
        let (exchange, lane);
        ((exchange, rest), lane) = (rest.split_at(fuser.next_exchange(rest)), lanes[op.lane]);
        let after = exchange.iter().flat_map(|it| it.after()).filter(|it| it.0 != op.lane);
        let after = after.filter_map(|(lane, ops)| marks[lane][ops - 1]);
        plan.after(lane, after.chain(begun.filter(|_| op.position() == 0)));
        encoder.add(plan, exchange, lane);
        marks[op.lane].extend(exchange.iter().map(|_| plan.mark(lane)));
    }
    let ends: Vec<_> = lanes.iter().filter_map(|&lane| plan.mark(lane)).collect();
    plan.after(first, ends);
    plan.end(first);
    Ok(())
}

struct Encoder<'a> {
    arguments: &'a Arguments,
    /// Where each [`Buffer`](anyccl_plan::Buffer) starts.
    buffers: [u64; 3],
    references: Option<References<'a>>,
    /// For each direction, by the Program's links.
    links: [Vec<Option<LinkPlace>>; 2],
}

impl Encoder<'_> {
    /// Also says whether every message could be packets.
    fn survey(&self, program: &Program, ops: &[Op<'_>]) -> ([Vec<Traffic>; 2], bool) {
        let mut traffic = [(); 2].map(|()| vec![Traffic::default(); program.links.len()]);
        let mut are_short = true;
        for &op in ops.iter().filter(|op| !op.is_skipped()) {
            let len = op.message_bytes();
            for (links, direction) in op.links().into_iter().zip(Direction::BOTH) {
                for link in links {
                    let Traffic { messages, longest } = &mut traffic[direction as usize][link];
                    (*messages, *longest) = (*messages + 1, len.max(*longest));
                    are_short = are_short && self.packet_source(op, direction).is_some();
                }
            }
        }
        (traffic, are_short)
    }

    /// See [`Message::source`].
    fn packet_source(&self, op: Op<'_>, direction: Direction) -> Option<u64> {
        let (program, instruction) = (op.program, op.instruction());
        if instruction.chunks > 1 || op.message_bytes() > SHORT_BYTES {
            return None;
        }
        let Some(piece) = op.pieces().next().filter(|_| direction == Direction::Send) else {
            return Some(u64::MAX);
        };
        let is_copy = self.arguments.reduction_for(instruction).is_none();
        let copied = program.sources(instruction).iter().filter(|_| is_copy);
        copied.chain(program.destinations(instruction)).find_map(|&it| match op.place(it, piece) {
            Place::Buffer(buffer, offset) => Some(self.address(buffer, offset)),
            Place::Message(..) => None,
        })
    }

    fn reference(&self, op: Op<'_>, link: usize, direction: Direction) -> Option<(u64, u64)> {
        self.references.as_ref().filter(|_| direction == Direction::Send)?.find(op, link)
    }

    fn address(&self, buffer: anyccl_plan::Buffer, offset: usize) -> u64 {
        self.buffers[buffer as usize].wrapping_add(offset as u64)
    }

    fn add(&self, plan: &mut KernelPlan, exchange: &[Op<'_>], lane: usize) {
        let ops = exchange.iter().copied().filter(|op| !op.is_skipped());
        let mut messages = SmallVec::<[_; 16]>::new();
        // The links on which each op, by its place here, sends a reference.
        let mut referring = SmallVec::<[_; 16]>::new();
        for (nth, op) in ops.clone().enumerate() {
            let (len, count) = (op.message_bytes(), self.arguments.fingerprint_of(op).count);
            for (links, direction) in op.links().into_iter().zip(Direction::BOTH) {
                let packet_source = self.packet_source(op, direction);
                messages.extend(links.filter_map(|link| {
                    let (source, reference) = self.reference(op, link, direction).unzip();
                    referring.extend(reference.map(|_| (nth, link)));
                    let link = self.links[direction as usize][link]?;
                    Some(Message { link, len, count, source: source.or(packet_source), reference })
                }));
            }
        }
        let take = (!messages.is_empty()).then(|| plan.take(lane, &messages));
        for (nth, op) in ops.enumerate() {
            let refers = |link| referring.contains(&(nth, link));
            op.pieces().for_each(|piece| self.fold(plan, op, piece, lane, refers));
        }
        take.into_iter().for_each(|take| plan.give(take));
    }

    /// `refers` says whether the op sends a reference on a link, and so writes nothing there.
    fn fold(
        &self,
        plan: &mut KernelPlan,
        op: Op<'_>,
        piece: Piece,
        lane: usize,
        refers: impl Fn(usize) -> bool,
    ) {
        let (program, instruction) = (op.program, op.instruction());
        let places = |operands: &[Operand], direction: Direction| {
            let place = |&operand: &Operand| match op.place(operand, piece) {
                Place::Buffer(buffer, at) => Some(kernels::Place::At(self.address(buffer, at))),
                Place::Message(link, _)
                    if direction == Direction::Send && refers(link as usize) =>
                {
                    None
                }
                Place::Message(link, at) => {
                    Some(kernels::Place::In(self.links[direction as usize][link as usize]?, at))
                }
            };
            SmallVec::<[_; 8]>::from_iter(operands.iter().filter_map(place))
        };
        let sources = places(program.sources(instruction), Direction::Receive);
        let mut destinations = places(program.destinations(instruction), Direction::Send);
        let how = self.arguments.reduction_for(instruction).unwrap_or_else(|| {
            destinations.retain(|place| *place != sources[0]);
            copy_as_fold(piece.bytes, sources.iter().chain(&destinations).map(|it| it.alignment()))
        });
        if !destinations.is_empty() {
            plan.fold(lane, &how, &sources, &destinations, piece.bytes);
        }
    }
}
