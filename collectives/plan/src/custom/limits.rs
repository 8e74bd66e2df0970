//! Bounds on a schedule, which keep the time and memory of its proof within reason.

use super::{Goal, Postcondition, Rejection, Schedule};
use crate::{Buffer, Collective, Shape};

/// The largest file that is read.
pub const MOST_FILE_BYTES: usize = 64 << 20;
pub const MOST_RANKS: u32 = 1024;
pub const MOST_CHANNELS: u32 = 1024;
/// In the input or the output. With scratch, they are all that a Program's scratch can hold.
pub const MOST_CHUNKS: u32 = 1 << 14;
pub const MOST_SCRATCH: u32 = 1 << 15;
pub const MOST_STEPS: usize = 1 << 20;
const MOST_CHUNKS_IN_ALL: u64 = 1 << 21;
pub const MOST_CHUNKS_MOVED: u64 = 1 << 22;
const MOST_NAME_BYTES: usize = 256;

impl Schedule {
    /// The limits that no single number shows. `line` is where the schedule begins.
    pub(super) fn within_limits(self, line: u32) -> Result<Self, Rejection> {
        let (inputs, outputs) = self.goal.sizes(self.ranks());
        let cells = self.ranks.iter().map(|rank| inputs + outputs + rank.extent(Buffer::Scratch));
        let moved = self.ranks.iter().flat_map(|rank| rank.operations()).map(|(_, it)| it.count);
        for (what, number, most) in [
            ("bytes in its name", self.name.len() as u64, MOST_NAME_BYTES as u64),
            ("chunks on all ranks together", cells.map(u64::from).sum(), MOST_CHUNKS_IN_ALL),
            ("chunks moved by all steps", moved.map(u64::from).sum(), MOST_CHUNKS_MOVED),
        ] {
            if number > most {
                return Err(Rejection::at(
                    line,
                    format!("it has {number} {what}; the limit is {most}"),
                ));
            }
        }
        if self.name.contains(|it: char| it.is_control() || matches!(it, '\u{fffe}' | '\u{ffff}')) {
            return Err(Rejection::at(
                line,
                format!("the name {:?} has a control character", self.name),
            ));
        }
        Ok(self)
    }
}

impl Goal {
    pub(super) fn check(&self, ranks: u32) -> Result<(), String> {
        if !(1..=MOST_RANKS).contains(&ranks) {
            return Err(format!("it has {ranks} ranks; expected 1 to {MOST_RANKS}"));
        }
        let Shape { collective, root, .. } = self.shape(ranks);
        if collective.is_uneven()
            || collective.is_point_to_point()
            || collective == Collective::Barrier
        {
            return Err(format!("a plan cannot be for {collective}"));
        }
        if root >= ranks {
            return Err(format!("the root is {root}, but there are {ranks} ranks"));
        }
        let sizes = (self.split() <= MOST_CHUNKS).then(|| self.sizes(ranks));
        if !sizes.is_some_and(|(a, b)| a.min(b) > 0 && a.max(b) <= MOST_CHUNKS) {
            return Err(format!(
                "the input and the output must each have 1 to {MOST_CHUNKS} chunks"
            ));
        }
        if let Self::Own(goal) = self { goal.check(ranks) } else { Ok(()) }
    }
}

impl Postcondition {
    fn check(&self, ranks: u32) -> Result<(), String> {
        if self.expected.is_empty() {
            return Err(
                "the collective expects nothing of any output, so nothing can be proved".into()
            );
        }
        for (&(rank, index), inputs) in &self.expected {
            if rank >= ranks || index >= self.outputs {
                return Err(format!(
                    "output {index} of rank {rank} is expected, but does not exist"
                ));
            }
            if inputs.is_empty() || inputs.iter().any(|it| it.0 >= ranks || it.1 >= self.inputs) {
                return Err(format!(
                    "output {index} of rank {rank} must be made of inputs that exist"
                ));
            }
        }
        Ok(())
    }
}
