//! What the detector records of an access.

use std::ops::Range;

use crate::threads::Lanes;

/// Whom a fence or a strong access orders with.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    /// The blocks of one device.
    Device,
    /// Every device, and the host.
    System,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Read,
    Write,
}

/// Neighbouring threads' accesses to neighbouring units, or else to the same one.
#[derive(Clone, PartialEq, Eq)]
pub struct Access {
    /// The same for every mapping of the bytes.
    pub start: u128,
    pub unit: u128,
    pub threads: Lanes,
    pub is_uniform: bool,
    /// With none, it is plain.
    pub scope: Option<Scope>,
    pub line: u32,
}

impl Access {
    pub(super) fn bytes(&self) -> Range<u128> {
        let units = if self.is_uniform { 1 } else { self.threads.len() };
        self.start..self.start + self.unit * units as u128
    }

    pub(super) fn threads_on(&self, bytes: &Range<u128>) -> Lanes {
        let thread =
            |byte| self.threads.start + ((byte - self.start) >> self.unit.ilog2()) as usize;
        match self.is_uniform {
            true => self.threads.clone(),
            false => thread(bytes.start)..thread(bytes.end - 1) + 1,
        }
    }

    /// Whether each byte that both access has one thread, and the same in both.
    pub(super) fn has_the_owners_of(&self, other: &Self) -> bool {
        let origin = |it: &Self| it.start.wrapping_sub(it.unit * it.threads.start as u128);
        let is_exclusive = |it: &Self| !it.is_uniform || it.threads.len() == 1;
        (is_exclusive(self) && is_exclusive(other))
            && (self.unit, origin(self)) == (other.unit, origin(other))
    }

    /// Whether each byte that both access has the same threads in both.
    pub(super) fn has_the_threads_of(&self, other: &Self) -> bool {
        self.has_the_owners_of(other)
            || self.is_uniform && other.is_uniform && self.threads == other.threads
    }
}

#[derive(Clone)]
pub struct Event {
    pub seat: usize,
    pub device: usize,
    pub time: u64,
    pub access: Access,
}
