//! What a rank and its supervisor tell each other, as lines of JSON.

use std::time::Duration;

use anyccl::Error;
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::scenario::Scenario;

/// The first line that a rank reads. Each later one ends a wait, and the end of input releases it.
#[derive(Serialize, Deserialize)]
pub struct Orders {
    pub scenario: Scenario,
    pub rank: usize,
    /// The rendezvous, unless that is a unique id.
    pub url: String,
    /// A process whose namespaces it is to enter.
    pub host: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Event {
    /// It waits until all do. Each then gets the bytes of all.
    Waiting(Vec<u8>),
    /// The fault is about to happen.
    Struck,
    /// A call succeeded with a wrong result.
    Wrong(String),
    Failed(Failure),
    /// It has a new communicator of this size.
    Shrunk(usize),
    /// The first ranks of those who took part in a call on the last communicator, in its order.
    Members(Vec<usize>),
    Ended,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: Kind,
    pub message: String,
    pub stage: Stage,
    /// If there was a communicator to ask.
    pub listed: Option<Listed>,
}

/// What `guilty_ranks` gave.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    pub guilty: Vec<usize>,
    /// The first ranks of that communicator's.
    pub members: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Mismatch,
    Remote,
    Timeout,
    Aborted,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Joining,
    Working,
    Shrinking,
    /// On a communicator that shrinking made.
    Recovered,
}

impl Failure {
    pub fn new(error: &Error, stage: Stage, listed: Option<Listed>) -> Self {
        let kind = match error {
            Error::Mismatch(_) => Kind::Mismatch,
            Error::Remote(_) => Kind::Remote,
            Error::Timeout(_) => Kind::Timeout,
            Error::Aborted => Kind::Aborted,
            _ => Kind::Other,
        };
        Self { kind, message: error.to_string(), stage, listed }
    }
}

/// Each N of a `rank N`.
pub fn named_ranks(message: &str) -> impl Iterator<Item = usize> {
    let number = |rest: &str| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok();
    message.split("rank ").skip(1).filter_map(number)
}

/// The time on a clock that all processes share.
pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().expect("the clock is not negative")
}

pub fn emit(event: Event) {
    println!("{}", serde_json::to_string(&(now(), event)).expect("an event is plain data"));
}
