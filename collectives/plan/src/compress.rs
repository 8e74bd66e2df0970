//! Compression: which calls have it, by which algorithms, and the steps that it adds to a Plan.
//!
//! Every message between two islands becomes an [`Action::Quantize`] at both ends, and folds stay as they
//! are. That only cuts a step into several that wait for less, so it adds no deadlock.

use anyccl_hal::Quantization;

use crate::{Action, Algorithm, Buffer, Chunk, Collective, End, Step, Topology};

/// A call whose larger buffer has less waits for latency, which compression would only add to.
const LEAST_BYTES: usize = 256 << 10;
/// A ring quantizes a sum again at every hop, and in a longer one the later inputs would be rounded away.
const LONGEST_RING: usize = 4;

impl Collective {
    /// Whether such a sum is compressed, if that is asked for. `bytes` is the size of the larger buffer.
    #[doc(hidden)]
    #[inline]
    pub fn is_compressed(self, bytes: usize) -> bool {
        self.reduces() && bytes >= LEAST_BYTES
    }
}

impl Algorithm {
    /// What a compressed call runs in its place. That has one final fold for each element, so that all
    /// ranks get the same bits, and keeps to [`Topology::most_quantizations`].
    #[doc(hidden)]
    pub fn for_compression(self, collective: Collective, topology: &Topology) -> Self {
        use Algorithm::*;
        let shallow = |tree, halving| if collective == Collective::Reduce { tree } else { halving };
        match self {
            OneShot => Direct,
            RecursiveDoubling => HalvingDoubling,
            HierarchicalDoubling => HierarchicalHalving,
            Ring if topology.order.len() > LONGEST_RING => shallow(Tree, HalvingDoubling),
            Hierarchical if topology.hosts.len() > LONGEST_RING => {
                shallow(HierarchicalTree, HierarchicalHalving)
            }
            other => other,
        }
    }
}

impl Topology {
    /// How often an input can be rounded by quantization on its way into a result.
    pub fn most_quantizations(&self) -> u32 {
        match self.islands.len() {
            0 | 1 => 0,
            _ => self.ranks().min(self.ranks().next_power_of_two().ilog2() + 2),
        }
    }
}

/// How one rank's Plan is compressed. It is that of an algorithm [for compression](Algorithm::for_compression).
#[derive(Clone, Copy, Debug)]
pub struct Compressor<'a> {
    /// What crosses between islands.
    pub quantization: Quantization,
    /// What the Plan performs.
    pub collective: Collective,
    /// Where the ranks are.
    pub topology: &'a Topology,
    /// Whose Plan it is.
    pub rank: u32,
}

impl Compressor<'_> {
    fn is_far(&self, end: &End) -> bool {
        let island = |rank| self.topology.island_of(rank);
        matches!(end, End::Link(link) if island(link.peer) != island(self.rank))
    }

    /// Adds the steps that replace `step`, given the first free chunk of scratch.
    pub(crate) fn push(&self, steps: &mut Vec<Step>, mut step: Step, mut staging: u32) {
        let (first, after) = (steps.len(), std::mem::take(&mut step.after));
        let Step { action, chunks, sized_by, .. } = step;
        let mut stage = || {
            staging += chunks;
            End::Chunk(Chunk { buffer: Buffer::Scratch, index: staging - chunks })
        };
        let copy = |action, source, destinations| {
            let (sources, weights, after) = (vec![source], Vec::new(), Vec::new());
            Step { sources, weights, destinations, action, chunks, sized_by, after }
        };
        let quantize = |source, to| copy(Action::Quantize(self.quantization), source, to);
        let (mut far, rest): (Vec<_>, Vec<_>) =
            step.destinations.iter().partition(|end| self.is_far(end));

        // What every destination is to get the quantized values of, if there is such a thing.
        let mut shared =
            (action == Action::Copy).then(|| step.sources[0]).filter(|it| self.is_far(it));
        if shared.is_none() {
            for source in step.sources.iter_mut().filter(|source| self.is_far(source)) {
                let staged = stage();
                steps.push(quantize(std::mem::replace(source, staged), vec![staged]));
            }
            // Some rank will get this result quantized, so all must, wherever that happens.
            if action == Action::FinalFold && self.collective == Collective::AllReduce {
                steps.push(Step { destinations: vec![*shared.insert(stage())], ..step });
            } else if far.is_empty() {
                steps.push(step);
            } else {
                let (held, destinations) = match step.sources[0] {
                    chunk @ End::Chunk(_) if action == Action::Copy => (chunk, rest.clone()),
                    _ => {
                        let staged = stage();
                        (staged, [&rest[..], &[staged]].concat())
                    }
                };
                steps.extend((!destinations.is_empty()).then_some(Step { destinations, ..step }));
                steps.push(quantize(held, std::mem::take(&mut far)));
            }
        }
        if let Some(source) = shared {
            let (near, own): (Vec<_>, Vec<_>) =
                rest.into_iter().partition(|end| matches!(end, End::Link(_)));
            let staged = (!near.is_empty()).then(stage);
            steps.push(quantize(source, own.into_iter().chain(staged).chain(far).collect()));
            steps.extend(staged.map(|staged| copy(Action::Copy, staged, near)));
        }
        steps[first].after = after;
    }
}
