//! The built-in algorithms, one family to a file.

mod all_gather;
mod all_reduce;
mod all_to_all;
mod barrier;
mod builder;
mod halves;
mod hierarchical;
mod reduce_scatter;
mod rooted;
mod tree;

use crate::{Algorithm, Collective, MAX_RANKS, Plan, Shape, Topology};
use builder::{Builder, input, output};
pub(crate) use hierarchical::wave;
use reduce_scatter::Target;

/// Adds one rank's steps, for two ranks or more.
type Steps = fn(&mut Builder);

impl Algorithm {
    /// Whether it can perform `collective`. Send and receive need no algorithm.
    #[inline]
    pub fn serves(self, collective: Collective) -> bool {
        self.flat_steps(collective).is_some()
            || hierarchical::between_hosts(self, collective).is_some()
    }

    /// Whether each element of a reduction is exactly one fold over all ranks, in rank order.
    #[inline]
    pub const fn folds_in_rank_order(self) -> bool {
        matches!(self, Self::OneShot | Self::Direct)
    }

    /// The steps of `rank`, or `None` if it does not serve the collective, or if the rank, the root
    /// or the number of ranks is out of range. The ranks are taken to be one island.
    #[doc(hidden)]
    pub fn plan(self, shape: Shape, rank: u32) -> Option<Plan> {
        self.plan_on(&Topology::single(shape.ranks.min(MAX_RANKS as u32)), shape, rank)
    }

    /// As [`plan`](Self::plan), for a `topology`, which only the hierarchical algorithms heed. It is
    /// also `None` if that has another number of ranks than `shape`.
    #[doc(hidden)]
    pub fn plan_on(self, topology: &Topology, shape: Shape, rank: u32) -> Option<Plan> {
        if !self.serves(shape.collective)
            || rank.max(shape.root) >= shape.ranks
            || shape.ranks as usize > MAX_RANKS
            || shape.ranks != topology.ranks()
        {
            return None;
        }
        let mut builder = Builder::new(rank, shape.ranks, shape.root);
        match self.flat_steps(shape.collective) {
            _ if shape.ranks == 1 => alone(&mut builder, shape.collective),
            Some(steps) => steps(&mut builder),
            None => return hierarchical::plan(self, topology, shape, rank),
        }
        Some(builder.finish())
    }

    #[inline]
    fn flat_steps(self, collective: Collective) -> Option<Steps> {
        use {Algorithm::*, Collective::*};
        Some(match (collective, self) {
            (AllReduce, OneShot) => all_reduce::one_shot,
            (AllReduce, Direct) => all_reduce::direct,
            (AllReduce, Ring) => all_reduce::ring,
            (AllReduce, HalvingDoubling) => all_reduce::halving_doubling,
            (AllReduce, RecursiveDoubling) => all_reduce::recursive_doubling,
            (AllReduce, Tree) => all_reduce::tree,

            (ReduceScatter | ReduceScatterV, _) => match self {
                Direct => |b| reduce_scatter::direct(b, Target::OwnPart),
                Ring => |b| reduce_scatter::ring(b, Target::OwnPart),
                HalvingDoubling => |b| reduce_scatter::halving(b, Target::OwnPart),
                Pairwise => reduce_scatter::pairwise,
                _ => return None,
            },

            (AllGather | AllGatherV, _) => match self {
                Direct => |b| all_gather::from_input(b, all_gather::direct),
                Ring => |b| all_gather::from_input(b, all_gather::ring),
                Bruck => |b| all_gather::from_input(b, all_gather::bruck),
                HalvingDoubling => |b| all_gather::from_input(b, all_gather::doubling),
                _ => return None,
            },

            (Broadcast, Direct) => |b| rooted::broadcast(b, &tree::flat(b)),
            (Broadcast, Tree) => |b| rooted::broadcast(b, &tree::binomial(b)),
            (Broadcast, Ring) => |b| rooted::broadcast(b, &tree::chain(b)),
            (Reduce, Direct) => |b| rooted::reduce(b, &tree::flat(b)),
            (Reduce, Tree) => |b| rooted::reduce(b, &tree::binomial(b)),
            (Reduce, Ring) => |b| rooted::reduce(b, &tree::chain(b)),

            (Gather | GatherV, Direct) => rooted::gather_direct,
            (Gather, Tree) => rooted::gather_tree,
            (Scatter | ScatterV, Direct) => rooted::scatter_direct,
            (Scatter, Tree) => rooted::scatter_tree,

            (AllToAll, Direct) => all_to_all::direct,
            (AllToAllV, Direct) => all_to_all::direct_uneven,
            (AllToAll | AllToAllV, Pairwise) => all_to_all::pairwise,
            (AllToAll, Bruck) => all_to_all::bruck,

            (Barrier, Direct) => barrier::direct,
            (Barrier, Bruck) => barrier::dissemination,
            (Barrier, Tree) => barrier::tree,

            _ => return None,
        })
    }
}

/// With one rank, every algorithm comes to the same thing.
fn alone(b: &mut Builder, collective: Collective) {
    if collective.reduces() {
        b.final_fold([input(0)], output(0));
    } else if collective != Collective::Barrier {
        b.copy(input(0), output(0));
    }
}

impl Plan {
    /// Sends the input to `peer`.
    pub fn send(peer: u32) -> Self {
        let mut builder = Builder::new(0, 1, 0);
        builder.send(input(0), [peer]);
        builder.finish()
    }

    /// Receives the output from `peer`.
    pub fn recv(peer: u32) -> Self {
        let mut builder = Builder::new(0, 1, 0);
        builder.recv(peer, output(0));
        builder.finish()
    }
}
