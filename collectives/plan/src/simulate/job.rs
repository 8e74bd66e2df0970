//! The ranks that are simulated, and the links between them.

use crate::{LinkClass, Model, Program};

#[derive(Debug)]
pub struct SimulatedJob {
    pub model: Model,
    pub hosts: usize,
    pub ranks: Vec<Rank>,
    /// One for each direction of each link.
    pub channels: Vec<Channel>,
}

#[derive(Debug)]
pub struct Rank {
    pub program: Program,
    pub host: usize,
    pub ranks_on_host: u32,
    /// Its network link, which goes by the position of the first rank that uses it.
    pub wire: usize,
    pub on_device: bool,
    /// The channels that leave on each of the Program's links, and those that arrive.
    pub outgoing: Vec<u32>,
    pub incoming: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
pub struct Channel {
    pub sender: u32,
    pub receiver: u32,
    pub class: LinkClass,
}
