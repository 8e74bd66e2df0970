//! Every rank's moves and what each waits for. A deadlock is a cycle.

use std::collections::HashMap;
use std::ops::Range;

use super::contract::Contract;
use super::{Blocked, Site, Violation, Wait};
use crate::program::links;
use crate::{LinkId, Move, Program};

/// A position in [`Graph::nodes`].
pub type NodeId = usize;

pub struct Node<'a> {
    pub at: Site,
    pub instruction: &'a Move,
    edges: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Edge {
    pub wait: Wait,
    pub on: NodeId,
}

pub struct Graph<'a> {
    pub programs: &'a [Program],
    /// The moves, rank by rank and lane by lane.
    pub nodes: Vec<Node<'a>>,
    edges: Vec<Edge>,
}

/// The moves of one rank that use one link, in order.
#[derive(Clone, Default)]
struct Traffic {
    sends: Vec<NodeId>,
    receives: Vec<NodeId>,
}

/// Every rank's traffic, by rank and link.
type AllTraffic = HashMap<(u32, LinkId), Traffic>;

impl<'a> Graph<'a> {
    /// Pairs the nth send on each link with its nth receive.
    pub fn new(
        contract: &Contract,
        programs: &'a [Program],
        ring_depth: usize,
    ) -> Result<Self, Violation> {
        let mut graph = Self { programs, nodes: Vec::new(), edges: Vec::new() };
        let mut traffic = AllTraffic::new();
        for (rank, program) in (0..).zip(programs) {
            let by_link = graph.add_nodes(rank, program)?;
            traffic.extend(program.links.iter().map(|&link| (rank, link)).zip(by_link));
        }
        let silence = Traffic::default();
        let mut first = 0;
        for (rank, program) in (0..).zip(programs) {
            let far_end = |link: &LinkId| traffic.get(&(link.peer, LinkId { peer: rank, ..*link }));
            let far_ends: Vec<_> =
                program.links.iter().map(|link| far_end(link).unwrap_or(&silence)).collect();
            graph.add_edges(contract, program, first, &far_ends, ring_depth)?;
            first += program.moves.len();
        }
        Ok(graph)
    }

    /// What `node` waits for: its turn first, and its messages in the order of its sources.
    pub fn edges(&self, node: NodeId) -> &[Edge] {
        &self.edges[self.nodes[node].edges.clone()]
    }

    fn add_nodes(&mut self, rank: u32, program: &'a Program) -> Result<Vec<Traffic>, Violation> {
        let mut traffic = vec![Traffic::default(); program.links.len()];
        for lane in 0..program.lanes.len() {
            for (index, instruction) in (0..).zip(program.lane(lane)) {
                let at = Site::of(program, rank, lane, index);
                let join = |users: &mut Vec<NodeId>, link: usize| {
                    let other_lane = users.last().map_or(at.lane, |&last| self.nodes[last].at.lane);
                    if other_lane != at.lane {
                        let peer = program.links[link].peer;
                        return Err(Violation::SharedLink { at, other_lane, peer });
                    }
                    users.push(self.nodes.len());
                    Ok(())
                };
                for link in links(program.sources(instruction)) {
                    join(&mut traffic[link].receives, link)?;
                }
                for link in links(program.destinations(instruction)) {
                    join(&mut traffic[link].sends, link)?;
                }
                self.nodes.push(Node { at, instruction, edges: 0..0 });
            }
        }
        Ok(traffic)
    }

    fn add_edges(
        &mut self,
        contract: &Contract,
        program: &Program,
        first: NodeId,
        far_ends: &[&Traffic],
        ring_depth: usize,
    ) -> Result<(), Violation> {
        let mut received = vec![0; far_ends.len()];
        let mut sent = vec![0usize; far_ends.len()];
        for node in first..first + program.moves.len() {
            let Node { at, instruction, .. } = self.nodes[node];
            let start = self.edges.len();
            if at.index > 0 {
                self.edges.push(Edge { wait: Wait::Turn, on: node - 1 });
            }
            for step in program.after(instruction) {
                let on = first + (program.lanes[step.lane as usize].start + step.index) as usize;
                self.edges.push(Edge { wait: Wait::Dependency, on });
            }
            for link in links(program.sources(instruction)) {
                let Some(&on) = far_ends[link].sends.get(received[link]) else {
                    return Err(Violation::NeverSent { at, peer: program.links[link].peer });
                };
                check_message(contract, &self.nodes[on], &self.nodes[node])?;
                self.edges.push(Edge { wait: Wait::Message, on });
                received[link] += 1;
            }
            for link in links(program.destinations(instruction)) {
                let receives = &far_ends[link].receives;
                if sent[link] == receives.len() {
                    return Err(Violation::NeverReceived { at, peer: program.links[link].peer });
                }
                if let Some(slot_user) = sent[link].checked_sub(ring_depth) {
                    self.edges.push(Edge { wait: Wait::Room, on: receives[slot_user] });
                }
                sent[link] += 1;
            }
            self.nodes[node].edges = start..self.edges.len();
        }
        Ok(())
    }

    /// An order in which every move comes after all that it waits for.
    pub fn schedule(&self) -> Result<Vec<NodeId>, Violation> {
        #[derive(Clone, Copy, PartialEq)]
        enum State {
            Unseen,
            Waiting,
            Done,
        }
        let mut states = vec![State::Unseen; self.nodes.len()];
        let mut order = Vec::with_capacity(self.nodes.len());
        // Each waiting move, and the position of the edge that it is waiting on.
        let mut path: Vec<(NodeId, usize)> = Vec::new();
        for goal in 0..self.nodes.len() {
            if states[goal] == State::Unseen {
                path.push((goal, 0));
            }
            while let Some((node, position)) = path.last_mut() {
                states[*node] = State::Waiting;
                let Some(edge) = self.edges(*node).get(*position) else {
                    states[*node] = State::Done;
                    order.push(*node);
                    path.pop();
                    continue;
                };
                match states[edge.on] {
                    State::Done => *position += 1,
                    State::Unseen => path.push((edge.on, 0)),
                    State::Waiting => return Err(self.deadlock(&path, edge.on)),
                }
            }
        }
        Ok(order)
    }

    /// The cycle from `start` to the end of `path`, less the moves that only await their turn.
    fn deadlock(&self, path: &[(NodeId, usize)], start: NodeId) -> Violation {
        let cycle = path.iter().skip_while(|&&(node, _)| node != start).map(|&(node, position)| {
            let Edge { wait, on } = self.edges(node)[position];
            Blocked { at: self.nodes[node].at, wait, on: self.nodes[on].at }
        });
        Violation::Deadlock { cycle: cycle.filter(|step| step.wait != Wait::Turn).collect() }
    }
}

fn check_message(contract: &Contract, send: &Node, receive: &Node) -> Result<(), Violation> {
    let (sender, receiver) = (send.at, receive.at);
    let (sent, expected) = (send.instruction.chunks, receive.instruction.chunks);
    if sent != expected {
        return Err(Violation::MessageChunks { sender, receiver, sent, expected });
    }
    for nth in 0..sent {
        let sent = contract.moved_length(sender.rank, send.instruction, nth);
        let expected = contract.moved_length(receiver.rank, receive.instruction, nth);
        if sent != expected {
            return Err(Violation::MessageLength { sender, receiver, sent, expected });
        }
    }
    Ok(())
}
