//! The operations and the algorithms, by name.

use crate::Buffer;

/// The most ranks in a communicator: a message may hold one 8-byte element for each of them.
pub const MAX_RANKS: usize = 16_384;
const _: () = assert!(MAX_RANKS <= anyccl_hal::Average::MAX_INPUTS as usize);

anyccl_hal::keywords! {
    /// An operation that ranks perform together.
    #[non_exhaustive]
    pub enum Collective ("operation") {
        /// Sends to one peer.
        Send = "send",
        /// Receives from one peer.
        Recv = "recv",
        /// Copies the root's buffer to every rank.
        Broadcast = "broadcast",
        /// Reduces every rank's buffer onto the root.
        Reduce = "reduce",
        /// Reduces every rank's buffer onto every rank.
        AllReduce = "all_reduce",
        /// Gives every rank each rank's part.
        AllGather = "all_gather",
        /// Reduces every rank's buffer, and gives each rank one part of the result.
        ReduceScatter = "reduce_scatter",
        /// Gives the root each rank's part.
        Gather = "gather",
        /// Gives each rank one part of the root's buffer.
        Scatter = "scatter",
        /// Gives each rank one part of every rank's buffer.
        AllToAll = "all_to_all",
        /// Returns once every rank has called it.
        Barrier = "barrier",
        /// All-gather with uneven parts, whose sizes every rank knows.
        AllGatherV = "all_gather_v",
        /// Reduce-scatter with uneven parts, whose sizes every rank knows.
        ReduceScatterV = "reduce_scatter_v",
        /// Gather with uneven parts. Only the root knows every size.
        GatherV = "gather_v",
        /// Scatter with uneven parts. Only the root knows every size.
        ScatterV = "scatter_v",
        /// All-to-all with uneven parts. Only the two ends know a part's size.
        AllToAllV = "all_to_all_v",
    }
}

impl Collective {
    /// Whether it applies an operator.
    #[inline]
    pub const fn reduces(self) -> bool {
        matches!(self, Self::Reduce | Self::AllReduce | Self::ReduceScatter | Self::ReduceScatterV)
    }

    /// Whether it takes a root.
    #[inline]
    pub const fn has_root(self) -> bool {
        use Collective::*;
        matches!(self, Broadcast | Reduce | Gather | Scatter | GatherV | ScatterV)
    }

    /// Whether its parts may differ in size.
    #[inline]
    pub const fn is_uneven(self) -> bool {
        matches!(self, Self::AllGatherV | Self::ReduceScatterV) || self.has_private_sizes()
    }

    /// Whether it cuts one buffer into chunks as an algorithm likes, not into a part for each rank.
    pub(crate) const fn splits(self) -> bool {
        matches!(self, Self::Broadcast | Self::Reduce | Self::AllReduce)
    }

    /// The buffer with a part for each rank, where the other is one rank's own part.
    pub(crate) const fn parts_buffer(self) -> Option<Buffer> {
        use Collective::*;
        match self {
            AllGather | AllGatherV | Gather | GatherV => Some(Buffer::Output),
            ReduceScatter | ReduceScatterV | Scatter | ScatterV => Some(Buffer::Input),
            _ => None,
        }
    }

    /// Whether only two ranks take part.
    #[inline]
    pub const fn is_point_to_point(self) -> bool {
        matches!(self, Self::Send | Self::Recv)
    }

    /// Whether all ranks know a call's size, and so can choose its algorithm by that.
    #[doc(hidden)]
    pub const fn is_tunable(self) -> bool {
        !self.is_point_to_point() && !self.has_private_sizes()
    }

    /// Whether a part's size is known only to its two ends, so that no choice may depend on it and
    /// no third rank may relay it.
    #[inline]
    #[doc(hidden)]
    pub const fn has_private_sizes(self) -> bool {
        matches!(self, Self::GatherV | Self::ScatterV | Self::AllToAllV)
    }
}

anyccl_hal::keywords! {
    /// A built-in way to perform collectives.
    #[non_exhaustive]
    pub enum Algorithm ("algorithm") {
        /// Every rank sends its whole buffer to every other, and folds in rank order.
        OneShot = "one_shot",
        /// Every part goes straight to the rank that needs it, and is folded in rank order.
        Direct = "direct",
        /// Parts travel round a ring, or along a chain from or to the root.
        Ring = "ring",
        /// Recursive halving to reduce and scatter, and recursive doubling to gather.
        HalvingDoubling = "halving_doubling",
        /// Partners at doubling distances exchange and fold their whole buffers.
        RecursiveDoubling = "recursive_doubling",
        /// A binomial tree.
        Tree = "tree",
        /// Bruck's logarithmic exchange; for a barrier, dissemination.
        Bruck = "bruck",
        /// Ranks meet in pairs, one partner at a time.
        Pairwise = "pairwise",
        /// Data is folded and spread within islands and hosts, and crosses between
        /// them as seldom as it can. The hosts form a ring.
        Hierarchical = "hierarchical",
        /// Hierarchical, with recursive halving and doubling between hosts.
        HierarchicalHalving = "hierarchical_halving",
        /// Hierarchical, with whole buffers exchanged between hosts at doubling distances.
        HierarchicalDoubling = "hierarchical_doubling",
        /// Hierarchical, with a binomial tree of hosts.
        HierarchicalTree = "hierarchical_tree",
    }
}

/// All that a Plan depends on, besides the rank that it is for and the topology.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// The operation.
    pub collective: Collective,
    /// The number of ranks, from 1 to [`MAX_RANKS`].
    pub ranks: u32,
    /// The root, or 0 for an operation that has none.
    pub root: u32,
}

impl Shape {
    /// How many chunks the input and the output of `rank` have, with `split` in each part.
    pub(crate) fn sizes(self, rank: u32, split: u32) -> (u32, u32) {
        use Collective::*;
        let (all, on_root) =
            (self.ranks * split, |chunks| if rank == self.root { chunks } else { 0 });
        match self.collective {
            Broadcast => (on_root(split), split),
            Reduce => (split, on_root(split)),
            AllReduce => (split, split),
            AllGather | AllGatherV => (split, all),
            ReduceScatter | ReduceScatterV => (all, split),
            Gather | GatherV => (split, on_root(all)),
            Scatter | ScatterV => (on_root(all), split),
            AllToAll | AllToAllV => (all, all),
            Barrier | Send | Recv => (0, 0),
        }
    }
}
