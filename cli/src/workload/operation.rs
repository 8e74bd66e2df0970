//! The operations that can be timed, and what each expects of a rank's buffers.

use anyccl::{Collective, Keyword};

use super::values::{Origin, Series};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Collective(Collective),
    /// Every rank sends to the next and receives from the one before.
    SendRecv,
}

impl Operation {
    pub fn all() -> Vec<Self> {
        let collectives = Collective::ALL.iter().filter(|each| !each.is_point_to_point());
        collectives.copied().map(Self::Collective).chain([Self::SendRecv]).collect()
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Collective(collective) => collective.name(),
            Self::SendRecv => "sendrecv",
        }
    }

    /// The library's operation; for an exchange, its sending half.
    pub fn collective(self) -> Collective {
        match self {
            Self::Collective(collective) => collective,
            Self::SendRecv => Collective::Send,
        }
    }

    pub fn moves_data(self) -> bool {
        self.collective() != Collective::Barrier
    }

    pub fn works_in_place(self) -> bool {
        self.moves_data() && self != Self::SendRecv
    }

    /// How many parts its larger buffer has.
    pub fn parts(self, ranks: usize) -> usize {
        use Collective::*;
        match self.collective() {
            Send | Recv | Broadcast | Reduce | AllReduce | Barrier => 1,
            _ => ranks,
        }
    }

    /// nccl-tests' factor from algorithm bandwidth to bus bandwidth.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        use Collective::*;
        let from_others = (ranks - 1) as f64 / ranks as f64;
        match self.collective() {
            AllReduce => 2.0 * from_others,
            Send | Recv | Broadcast | Reduce | Barrier => 1.0,
            _ => from_others,
        }
    }
}

/// A run of elements in a buffer, and the values that belong there.
#[derive(Clone, Copy)]
pub struct Segment {
    pub start: usize,
    pub count: usize,
    pub series: Series,
}

impl Segment {
    /// A buffer that holds one series.
    pub fn alone(count: usize, series: Series) -> Vec<Self> {
        vec![Self { start: 0, count, series }]
    }

    /// A buffer whose parts lie end to end.
    pub fn packed(
        counts: impl Iterator<Item = usize>,
        series: impl Fn(usize) -> Series,
    ) -> Vec<Self> {
        let mut end = 0;
        let segment = |(part, count)| {
            end += count;
            Self { start: end - count, count, series: series(part) }
        };
        counts.enumerate().map(segment).collect()
    }
}

/// One rank's input and expected output, in elements.
pub struct Layout {
    pub send: Vec<Segment>,
    pub recv: Vec<Segment>,
    /// The size of each rank's part.
    pub counts: Vec<usize>,
    /// The size of this rank's own.
    pub own_count: usize,
    /// Where the input and the output start when they share a buffer.
    pub in_place_starts: (usize, usize),
}

impl Layout {
    /// `count` is the size of a part; in the uneven forms, their mean size.
    pub fn new(operation: Operation, count: usize, root: usize, rank: usize, ranks: usize) -> Self {
        use Collective::*;
        use Origin::{Rank, Reduced};
        let collective = operation.collective();
        let counts: Vec<_> = (0..ranks)
            .map(|part| match collective {
                AllGatherV | ReduceScatterV | GatherV | ScatterV => uneven(count, part, ranks),
                // Symmetric in the two ranks, so that it also works in place.
                AllToAllV => uneven(count, (part + rank) % ranks, ranks),
                _ => count,
            })
            .collect();
        let (own_start, own_count) = (counts[..rank].iter().sum(), counts[rank]);
        let single = |origin, part| Segment::alone(own_count, Series { origin, part });
        let each =
            |series: &dyn Fn(usize) -> Series| Segment::packed(counts.iter().copied(), series);
        let for_each_rank = || each(&|part| Series { origin: Rank(rank), part });
        let from_each_rank = |part| each(&|peer| Series { origin: Rank(peer), part });
        let on_root = |segments| if rank == root { segments } else { Vec::new() };
        let own = single(Rank(rank), 0);
        let (send, recv, in_place_starts) = match collective {
            Send | Recv => (own, single(Rank((rank + ranks - 1) % ranks), 0), (0, 0)),
            Broadcast => (on_root(own), single(Rank(root), 0), (0, 0)),
            Reduce => (own, on_root(single(Reduced, 0)), (0, 0)),
            AllReduce => (own, single(Reduced, 0), (0, 0)),
            AllGather | AllGatherV => (own, from_each_rank(0), (own_start, 0)),
            Gather | GatherV => (own, on_root(from_each_rank(0)), (own_start, 0)),
            ReduceScatter | ReduceScatterV => {
                (for_each_rank(), single(Reduced, rank), (0, own_start))
            }
            Scatter | ScatterV => {
                (on_root(for_each_rank()), single(Rank(root), rank), (0, own_start))
            }
            AllToAll | AllToAllV => (for_each_rank(), from_each_rank(rank), (0, 0)),
            Barrier => (Vec::new(), Vec::new(), (0, 0)),
            _ => unreachable!("every collective of this release is listed"),
        };
        Self { send, recv, counts, own_count, in_place_starts }
    }
}

/// Each even part takes half of the next one's elements, so the total stays the same.
fn uneven(mean: usize, part: usize, parts: usize) -> usize {
    match part % 2 {
        0 if part + 1 == parts => mean,
        0 => mean + mean.div_ceil(2),
        _ => mean / 2,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uneven_parts_differ_and_keep_the_total() {
        let operation = Operation::Collective(Collective::AllGatherV);
        assert_eq!(Layout::new(operation, 5, 0, 0, 3).counts, [8, 2, 5]);
        assert_eq!(Layout::new(operation, 1, 0, 0, 2).counts, [2, 0]);
    }

    #[test]
    fn bus_factors_are_those_of_nccl_tests() {
        use Collective::*;
        let factor = |collective| Operation::Collective(collective).bus_factor(4);
        assert_eq!([AllReduce, Broadcast, Reduce].map(factor), [1.5, 1.0, 1.0]);
        assert_eq!([AllGather, ReduceScatter, AllToAll, Gather, Scatter].map(factor), [0.75; 5]);
        assert_eq!(Operation::SendRecv.bus_factor(4), 1.0);
    }
}
