//! When each move of each rank runs.
//!
//! A rank runs as far as the messages that it has allow. Only the network links are contended,
//! so only messages on the network wait in a queue of events, which is served once no rank can run.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::job::{Channel, Rank, SimulatedJob};
use crate::model::Picos;
use crate::program::{RING_DEPTH, links};
use crate::{Geometry, LinkClass, Move, Op, Operand};

pub struct Timeline<'a> {
    simulation: &'a SimulatedJob,
    geometry: &'a Geometry,
    passes: usize,
    ranks: Vec<Progress>,
    rings: Vec<Ring>,
    /// When each network link is next free to send, and to receive.
    wires: Vec<[Picos; 2]>,
    runnable: Vec<u32>,
    flights: BinaryHeap<Reverse<Flight>>,
    launched: u64,
}

struct Progress {
    clock: Picos,
    lanes: Vec<Cursor>,
    is_runnable: bool,
}

#[derive(Clone, Copy, Default)]
struct Cursor {
    pass: usize,
    index: usize,
    /// How many of the move's ends are known to be ready, and when the last of those is.
    ends_ready: usize,
    ready_at: Picos,
}

#[derive(Clone, Default)]
struct Ring {
    sent: u32,
    arrived: u32,
    taken: u32,
    /// For each slot, when its message arrives; and once that is taken, when it is free.
    times: Vec<Picos>,
}

/// A message that is ready for its sender's network link, or that reaches its receiver's.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Flight {
    at: Picos,
    number: u64,
    has_left: bool,
    channel: u32,
    bytes: usize,
    /// The soonest that it can have arrived, since its sender's link may be the slower.
    last_byte_at: Picos,
}

impl<'a> Timeline<'a> {
    /// When the last rank ends the first `passes` of a call.
    pub fn run(simulation: &'a SimulatedJob, geometry: &'a Geometry, passes: usize) -> Picos {
        let start = |rank: &Rank| Progress {
            clock: 0,
            lanes: vec![Cursor::default(); rank.program.lanes.len()],
            is_runnable: true,
        };
        let mut timeline = Self {
            simulation,
            geometry,
            passes,
            ranks: simulation.ranks.iter().map(start).collect(),
            rings: vec![Ring::default(); simulation.channels.len()],
            wires: vec![[0; 2]; simulation.ranks.len()],
            runnable: (0..simulation.ranks.len() as u32).collect(),
            flights: BinaryHeap::new(),
            launched: 0,
        };
        loop {
            while let Some(rank) = timeline.runnable.pop() {
                timeline.advance(rank as usize);
            }
            let Some(Reverse(flight)) = timeline.flights.pop() else { break };
            timeline.fly(flight);
        }
        let mut lanes = timeline.ranks.iter().flat_map(|rank| &rank.lanes);
        assert!(lanes.all(|lane| lane.pass == passes), "a verified plan does not deadlock");
        timeline.ranks.iter().map(|rank| rank.clock).max().unwrap_or(0)
    }

    fn advance(&mut self, rank: usize) {
        self.ranks[rank].is_runnable = false;
        let mut has_moved = true;
        while std::mem::take(&mut has_moved) {
            for lane in 0..self.ranks[rank].lanes.len() {
                while self.attempt(rank, lane) {
                    has_moved = true;
                }
            }
        }
    }

    /// Runs a lane's next move, unless it waits for something that has no time yet.
    fn attempt(&mut self, rank: usize, lane: usize) -> bool {
        let (program, lanes) = (&self.simulation.ranks[rank].program, &self.ranks[rank].lanes);
        let Cursor { pass, index, .. } = lanes[lane];
        if pass == self.passes {
            return false;
        }
        let op = Op { program, geometry: self.geometry, lane, index, pass };
        let is_behind = |(lane, count): (usize, usize)| {
            let Cursor { pass, index, .. } = lanes[lane];
            Op { lane, pass, index, ..op }.position() < count
        };
        if op.after().any(is_behind) {
            return false;
        }
        if !op.is_skipped() {
            let Some(ready_at) = self.ready_at(rank, lane, op.instruction()) else { return false };
            self.execute(rank, op.instruction(), ready_at, op.message_bytes());
        }
        let ended = index + 1 == program.lane(lane).len();
        let (pass, index) = if ended { (pass + 1, 0) } else { (pass, index + 1) };
        self.ranks[rank].lanes[lane] = Cursor { pass, index, ..Cursor::default() };
        true
    }

    /// When a move has all its messages and all its room.
    fn ready_at(&mut self, rank: usize, lane: usize, instruction: &Move) -> Option<Picos> {
        let Rank { program, incoming, outgoing, .. } = &self.simulation.ranks[rank];
        let cursor = &mut self.ranks[rank].lanes[lane];
        let sources = program.sources(instruction);
        let ends = sources.iter().chain(program.destinations(instruction));
        for (place, end) in ends.enumerate().skip(cursor.ends_ready) {
            if let Operand::Link(link) = *end {
                let is_source = place < sources.len();
                let channel = if is_source { incoming } else { outgoing }[link as usize] as usize;
                let (ring, depth) =
                    (&self.rings[channel], self.simulation.channels[channel].depth());
                let at = if is_source { ring.next_message(depth) } else { ring.next_room(depth) }?;
                cursor.ready_at = cursor.ready_at.max(at);
            }
            cursor.ends_ready += 1;
        }
        Some(cursor.ready_at)
    }

    fn execute(&mut self, rank: usize, instruction: &Move, ready_at: Picos, bytes: usize) {
        let SimulatedJob { model, channels, ranks, .. } = self.simulation;
        let Rank { program, on_device, incoming, outgoing, .. } = &ranks[rank];
        let receives = || links(program.sources(instruction)).map(|link| incoming[link]);
        let sends = || links(program.destinations(instruction)).map(|link| outgoing[link]);
        let classes = receives().chain(sends()).map(|channel| channels[channel as usize].class);
        let within_rank = if *on_device { LinkClass::Device } else { LinkClass::Memory };
        let handling = classes.map(|class| model.handling(class, bytes)).reduce(|a, b| a + b);
        let end = ready_at.max(self.ranks[rank].clock)
            + handling.unwrap_or_else(|| model.handling(within_rank, bytes))
            + model.chunks(*on_device, instruction.chunks);
        self.ranks[rank].clock = end;
        for number in receives() {
            let (ring, channel) = (&mut self.rings[number as usize], channels[number as usize]);
            ring.times[ring.taken as usize % channel.depth()] = end;
            ring.taken += 1;
            self.wake(channel.sender);
        }
        for channel in sends() {
            self.rings[channel as usize].sent += 1;
            match channels[channel as usize].class {
                LinkClass::Network => {
                    self.launched += 1;
                    let (number, has_left) = (self.launched, false);
                    self.flights.push(Reverse(Flight {
                        at: end,
                        number,
                        has_left,
                        channel,
                        bytes,
                        last_byte_at: end,
                    }));
                }
                class => self.deliver(channel, end + model.latency(class)),
            }
        }
    }

    /// Each end's link carries one message at a time, and the two overlap as on a switch that cuts
    /// through.
    fn fly(&mut self, flight: Flight) {
        let SimulatedJob { model, channels, ranks, .. } = self.simulation;
        let Channel { sender, receiver, class } = channels[flight.channel as usize];
        let rank = &ranks[if flight.has_left { receiver } else { sender } as usize];
        let free = &mut self.wires[rank.wire][usize::from(flight.has_left)];
        let start = flight.at.max(*free);
        let end = start + model.on_wire(class, flight.bytes, rank.ranks_on_host);
        *free = end;
        if flight.has_left {
            self.deliver(flight.channel, end.max(flight.last_byte_at));
        } else {
            let [at, last_byte_at] = [start, end].map(|it| it + model.latency(class));
            self.flights.push(Reverse(Flight { at, last_byte_at, has_left: true, ..flight }));
        }
    }

    fn deliver(&mut self, number: u32, at: Picos) {
        let channel = self.simulation.channels[number as usize];
        let ring = &mut self.rings[number as usize];
        match ring.times.get_mut(ring.arrived as usize % channel.depth()) {
            Some(slot) => *slot = at,
            None => ring.times.push(at),
        }
        ring.arrived += 1;
        self.wake(channel.receiver);
    }

    fn wake(&mut self, rank: u32) {
        if !std::mem::replace(&mut self.ranks[rank as usize].is_runnable, true) {
            self.runnable.push(rank);
        }
    }
}

impl Channel {
    /// A link over the network has a ring at each end.
    fn depth(self) -> usize {
        if self.class == LinkClass::Network { 2 * RING_DEPTH } else { RING_DEPTH }
    }
}

impl Ring {
    fn next_message(&self, depth: usize) -> Option<Picos> {
        (self.taken < self.arrived).then(|| self.times[self.taken as usize % depth])
    }

    fn next_room(&self, depth: usize) -> Option<Picos> {
        match (self.sent as usize).checked_sub(depth) {
            None => Some(0),
            Some(earlier) => (earlier < self.taken as usize).then(|| self.times[earlier % depth]),
        }
    }
}
