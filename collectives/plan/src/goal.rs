//! What a schedule sets out to do.

use std::collections::BTreeMap;

use crate::buffers::Buffers;
use crate::{Collective, Placement, Shape};

/// A collective of the user's own, as what its outputs must hold in the end.
///
/// ```
/// // Each of three ranks gets the sum of its two neighbours' inputs.
/// # use anyccl_plan::custom::Postcondition;
/// let mut goal = Postcondition::new(1, 1);
/// for rank in 0..3 {
///     goal.expect((rank, 0), [((rank + 1) % 3, 0), ((rank + 2) % 3, 0)]);
/// }
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Postcondition {
    pub(crate) inputs: u32,
    pub(crate) outputs: u32,
    pub(crate) expected: BTreeMap<(u32, u32), Vec<(u32, u32)>>,
}

impl Postcondition {
    /// Every rank has so many chunks of input and of output. In place, the two start together.
    pub fn new(inputs: u32, outputs: u32) -> Self {
        Self { inputs, outputs, expected: BTreeMap::new() }
    }

    /// An `output` chunk must hold the reduction of some `inputs`, each named by its rank and index.
    /// One for which nothing is expected may hold anything.
    pub fn expect(&mut self, output: (u32, u32), inputs: impl IntoIterator<Item = (u32, u32)>) {
        self.expected.entry(output).or_default().extend(inputs);
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Goal {
    /// A call's count is cut into `split` chunks.
    Standard {
        collective: Collective,
        split: u32,
        root: u32,
    },
    Own(Postcondition),
}

impl Goal {
    pub fn standard(&self) -> Option<(Collective, u32)> {
        match *self {
            Self::Standard { collective, root, .. } => Some((collective, root)),
            Self::Own(_) => None,
        }
    }

    /// To the verifier's other checks, a collective of the user's own is one in which any rank may fold.
    pub fn shape(&self, ranks: u32) -> Shape {
        let (collective, root) = self.standard().unwrap_or((Collective::AllReduce, 0));
        Shape { collective, ranks, root }
    }

    pub fn split(&self) -> u32 {
        if let Self::Standard { split, .. } = *self { split } else { 1 }
    }

    /// How many chunks of input and of output a schedule may use, on any rank.
    pub fn sizes(&self, ranks: u32) -> (u32, u32) {
        match self {
            &Self::Standard { split, root, .. } => self.shape(ranks).sizes(root, split),
            Self::Own(goal) => (goal.inputs, goal.outputs),
        }
    }

    /// Where the smaller buffer of `rank` starts in the larger, in place.
    pub fn own_part(&self, rank: u32) -> u32 {
        self.standard().map_or(0, |_| rank * self.split())
    }

    /// The memory that the steps of `rank` see, with no scratch counted.
    pub fn buffers(&self, ranks: u32, rank: u32, placement: Placement) -> Buffers {
        Buffers::new(self.sizes(ranks), self.own_part(rank), placement, 0)
    }
}
