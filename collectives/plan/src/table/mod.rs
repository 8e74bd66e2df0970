//! Which algorithm a call uses.

mod estimate;
mod island;
mod job_shape;
mod tuning;

use anyccl_hal::Keyword;

use crate::model::Picos;
use crate::{Algorithm, Collective, Model, Topology};
use estimate::Estimator;
use island::IslandEstimator;
pub use job_shape::JobShape;
pub use tuning::{TunedRule, Tuning, TuningError};

const KIB: usize = 1024;

/// Up to this many ranks on shared memory, every rank talks straight to every other.
const FEW_RANKS: u32 = 8;
/// The same when ranks outnumber cores, where each further round costs a turn on the scheduler.
const FEW_RANKS_OVERSUBSCRIBED: u32 = 16;
/// The same among devices that pay nothing for each further peer, so that only the links' memory counts.
const FEW_DEVICES: u32 = 32;
/// A one-shot all-reduce is used while a rank sends no more than this to all its peers together.
const ONE_SHOT_BYTES: usize = 16 * KIB;
/// The same for two ranks, where it sends no more than any other algorithm, and where ranks
/// outnumber cores, so that the round it saves is a turn on the scheduler.
const ONE_SHOT_BYTES_FAVOURED: usize = 64 * KIB;
/// Above this size a ring is fastest where ranks outnumber cores.
const CROWDED_RING_BYTES: usize = 192 * KIB;
/// No larger part is relayed across the network, which the model takes to be otherwise idle.
const RELAYED_PART_BYTES: usize = 4 * KIB;
/// Algorithms are compared at every power of two up to this one, and its winner takes the rest.
const LARGEST_POWER: u32 = 40;
/// Above this size, the traffic between islands costs more than a hierarchical plan's extra rounds.
const FLAT_BYTES: usize = 256 * KIB;
/// Up to this size two hosts of devices exchange their whole sums, which is no more bytes and one crossing
/// less. The model leaves out that each crossing goes from a kernel to the CPU and back. Above it, that
/// matters less than folding each element on both hosts.
const ONE_CROSSING_BYTES: usize = 1024 * KIB;

/// What the user asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Policy {
    /// The algorithm for every collective that it serves.
    pub forced: Option<Algorithm>,
    /// Whether each element of a reduction must be one fold in rank order.
    pub deterministic: bool,
}

/// The algorithm for each collective and size. It is plain data: ranks whose tables are equal
/// choose alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct DecisionTable {
    rules: [Rule; Collective::ALL.len()],
    /// These beat the rules.
    tuned: [Vec<TunedRule>; Collective::ALL.len()],
    deterministic: bool,
    /// The all-reduces that are one fold.
    one_fold: Rule,
}

impl DecisionTable {
    /// The default choices for `topology` at the speeds of `model`, as far as `policy` allows them.
    pub fn new(topology: &Topology, model: &Model, policy: Policy) -> Self {
        let Policy { forced, deterministic } = policy;
        let rules = std::array::from_fn(|index| {
            let collective = Collective::ALL[index];
            let allowed = |algorithm| allows(deterministic, algorithm, collective);
            if let Some(forced) = forced.filter(|&forced| allowed(forced)) {
                return Rule::always(forced);
            }
            let rule = if deterministic && collective.reduces() {
                fewest_steps(collective, topology, model)
            } else if is_small(topology, model) {
                match island(collective, topology, model) {
                    Some(it) => {
                        by_time(it.candidates(), |nth, bytes| it.time(it.candidates()[nth], bytes))
                    }
                    None => with_ring_if_crowded(
                        fewest_steps(collective, topology, model),
                        collective,
                        topology,
                    ),
                }
            } else {
                fastest(collective, topology, model)
            };
            // A direct gather or scatter already takes each byte between islands only once.
            let spares_crossings = allowed(Algorithm::Hierarchical)
                && !matches!(collective, Collective::Gather | Collective::Scatter);
            match is_one_mixed_host(topology) && spares_crossings {
                true => Rule { flat_up_to: FLAT_BYTES, ..rule },
                false => rule,
            }
        });
        let one_fold = fewest_steps(Collective::AllReduce, topology, model);
        Self { rules, tuned: Default::default(), deterministic, one_fold }
    }

    /// Takes those measured choices that `policy` leaves room for.
    #[must_use]
    pub fn tuned(mut self, tuning: &Tuning, policy: Policy) -> Self {
        for &rule in tuning.rules() {
            let allowed = |algorithm| allows(policy.deterministic, algorithm, rule.collective);
            if allowed(rule.algorithm) && !policy.forced.is_some_and(allowed) {
                self.tuned[rule.collective as usize].push(rule);
            }
        }
        self
    }

    /// The algorithm for a call. Send and receive give [`Algorithm::Direct`].
    ///
    /// `bytes` is the size of the larger buffer (the root's, for gather and scatter) and must be
    /// the same on every rank. It has no effect on a collective with private sizes. `forced` beats
    /// the policy's choice, unless it does not serve the collective or breaks determinism.
    #[inline]
    pub fn choose(
        &self,
        collective: Collective,
        bytes: usize,
        forced: Option<Algorithm>,
    ) -> Algorithm {
        match forced {
            Some(forced) if allows(self.deterministic, forced, collective) => forced,
            _ => (self.tuned[collective as usize].iter())
                .find(|rule| (rule.min_bytes..=rule.max_bytes).contains(&bytes))
                .map_or_else(|| self.rules[collective as usize].choose(bytes), |it| it.algorithm),
        }
    }

    /// As [`choose`](Self::choose), for a reduction in which each element must be one fold.
    pub fn choose_one_fold(
        &self,
        collective: Collective,
        bytes: usize,
        forced: Option<Algorithm>,
    ) -> Algorithm {
        match self.choose(collective, bytes, forced) {
            chosen if chosen.folds_in_rank_order() => chosen,
            _ if collective == Collective::AllReduce => self.one_fold.choose(bytes),
            _ => Algorithm::Direct,
        }
    }
}

#[inline]
fn allows(deterministic: bool, algorithm: Algorithm, collective: Collective) -> bool {
    let needs_rank_order = deterministic && collective.reduces();
    algorithm.serves(collective) && (algorithm.folds_in_rank_order() || !needs_rank_order)
}

/// Whether all ranks share memory, in several islands, one of them of several ranks.
fn is_one_mixed_host(topology: &Topology) -> bool {
    topology.hosts.len() == 1 && (2..topology.order.len()).contains(&topology.islands.len())
}

/// Whether a link between every pair of ranks is cheap.
fn is_small(topology: &Topology, model: &Model) -> bool {
    let most = match (topology.hosts.len() == 1, topology.oversubscribed) {
        _ if is_one_island_of_devices(topology) && model.device.overhead.is_zero() => FEW_DEVICES,
        (true, true) => FEW_RANKS_OVERSUBSCRIBED,
        (true, false) => FEW_RANKS,
        (false, _) => 2,
    };
    topology.ranks() <= most
}

fn is_one_island_of_devices(topology: &Topology) -> bool {
    topology.islands.len() == 1 && topology.has_devices()
}

fn island<'a>(
    collective: Collective,
    topology: &Topology,
    model: &'a Model,
) -> Option<IslandEstimator<'a>> {
    let ranks = topology.ranks().max(2);
    is_one_island_of_devices(topology).then_some(IslandEstimator { model, ranks, collective })
}

/// All-pairs plans, which are also the ones that fold in rank order.
fn fewest_steps(collective: Collective, topology: &Topology, model: &Model) -> Rule {
    use Algorithm::{Direct, OneShot};
    if collective != Collective::AllReduce {
        return Rule::always(Direct);
    }
    if let Some(island) = island(collective, topology, model) {
        let algorithms = [OneShot, Direct, Direct];
        return by_time(algorithms, |nth, bytes| island.time(algorithms[nth], bytes));
    }
    let peers = topology.ranks().max(2) as usize - 1;
    let is_favoured = peers == 1 || topology.oversubscribed;
    let limit = if is_favoured { ONE_SHOT_BYTES_FAVOURED } else { ONE_SHOT_BYTES };
    Rule::either(OneShot, limit / peers, Direct)
}

/// Where ranks take turns on the cores, a message waits long for its reader, and the slots of all pairs
/// push each other out of the cache. A ring's few links stay there.
fn with_ring_if_crowded(rule: Rule, collective: Collective, topology: &Topology) -> Rule {
    use Collective::*;
    let is_crowded = topology.oversubscribed && topology.ranks() > 2 && !topology.has_devices();
    if !(is_crowded && matches!(collective, AllReduce | AllGather | ReduceScatter)) {
        return rule;
    }
    let [small, medium, _] = rule.algorithms;
    let up_to = [rule.up_to[0].min(CROWDED_RING_BYTES), CROWDED_RING_BYTES];
    Rule { up_to, algorithms: [small, medium, Algorithm::Ring], ..rule }
}

/// The plans with few links that suit a collective, from small calls to large ones. Each ends with
/// one that crosses the network as seldom as the collective allows.
fn candidates(collective: Collective, topology: &Topology) -> [Algorithm; 3] {
    use {Algorithm::*, Collective::*};
    let has_network = topology.hosts.len() > 1;
    let is_nested = has_network && topology.hosts.len() < topology.order.len();
    let pick = |flat, nested| if is_nested { nested } else { flat };
    let (ring, tree) = (pick(Ring, Hierarchical), pick(Tree, HierarchicalTree));
    let halving = pick(HalvingDoubling, HierarchicalHalving);
    let (small, large) = match collective {
        AllReduce => return [pick(RecursiveDoubling, HierarchicalDoubling), halving, ring],
        ReduceScatter | ReduceScatterV => (halving, ring),
        AllGather | AllGatherV => (pick(Bruck, HierarchicalHalving), ring),
        Broadcast | Reduce => (tree, ring),
        Gather | Scatter if has_network => (Tree, pick(Direct, Hierarchical)),
        Gather | Scatter => (Tree, Tree),
        AllToAll => (Bruck, if has_network { Direct } else { Pairwise }),
        // A tree has twice the rounds, but wakes each rank only twice.
        Barrier if topology.oversubscribed => (tree, tree),
        Barrier => return [pick(Bruck, HierarchicalDoubling); 3],
        GatherV | ScatterV | AllToAllV | Send | Recv => (Direct, Direct),
    };
    [small, large, large]
}

/// The fastest of the candidates with few links.
fn fastest(collective: Collective, topology: &Topology, model: &Model) -> Rule {
    use Collective::*;
    let algorithms = candidates(collective, topology);
    if algorithms[0] == algorithms[2] {
        return Rule::always(algorithms[0]);
    }
    let estimators = algorithms.map(|it| Estimator::new(it, collective, topology, model));
    if collective == AllReduce && topology.hosts.len() == 2 && topology.has_only_devices() {
        let cost = |nth: usize, bytes| estimators[nth.max(1)].cost(bytes);
        let Rule { up_to: [_, medium], flat_up_to, .. } = by_time(algorithms, cost);
        let up_to = [ONE_CROSSING_BYTES, medium.max(ONE_CROSSING_BYTES)];
        return Rule { up_to, algorithms, flat_up_to };
    }
    let mut rule = by_time(algorithms, |nth, bytes| estimators[nth].cost(bytes));
    if matches!(collective, Gather | Scatter | AllToAll) && topology.hosts.len() > 1 {
        rule.up_to[0] = rule.up_to[0].min(RELAYED_PART_BYTES * topology.order.len());
    }
    rule
}

/// Gives each algorithm the sizes up to the last at which it is the fastest. `time` takes its position.
fn by_time(algorithms: [Algorithm; 3], time: impl Fn(usize, usize) -> Picos) -> Rule {
    let mut up_to = [0; 2];
    for bytes in (0..=LARGEST_POWER).map(|power| 1usize << power) {
        let winner = (0..algorithms.len()).min_by_key(|&nth| time(nth, bytes)).unwrap_or(0);
        let limit = if bytes >> LARGEST_POWER == 0 { bytes + bytes / 2 } else { usize::MAX };
        up_to[winner..].fill(limit);
    }
    Rule { up_to, algorithms, flat_up_to: usize::MAX }
}

/// One collective's algorithms for small, medium and large calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Rule {
    /// The largest small call and the largest medium one.
    up_to: [usize; 2],
    algorithms: [Algorithm; 3],
    /// Any larger call is hierarchical instead.
    flat_up_to: usize,
}

impl Rule {
    fn always(algorithm: Algorithm) -> Self {
        Self::either(algorithm, usize::MAX, algorithm)
    }

    fn either(small: Algorithm, up_to: usize, large: Algorithm) -> Self {
        Self { up_to: [up_to; 2], algorithms: [small, large, large], flat_up_to: usize::MAX }
    }

    #[inline]
    fn choose(&self, bytes: usize) -> Algorithm {
        if bytes > self.flat_up_to {
            return Algorithm::Hierarchical;
        }
        self.algorithms[usize::from(bytes > self.up_to[0]) + usize::from(bytes > self.up_to[1])]
    }
}
