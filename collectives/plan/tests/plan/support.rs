use std::fmt::Debug;

use anyccl_hal::Keyword;
use anyccl_plan::*;
use proptest::test_runner::{Config, RngSeed};

/// The same cases in every run, and no files left behind.
pub fn seeded(cases: u32) -> Config {
    Config { cases, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..Config::default() }
}

/// Every collective with every algorithm that serves it.
pub fn built_ins() -> Vec<(Collective, Algorithm)> {
    let pairs = Collective::ALL.iter().flat_map(|&c| Algorithm::ALL.iter().map(move |&a| (c, a)));
    pairs.filter(|&(collective, algorithm)| algorithm.serves(collective)).collect()
}

pub fn is_hierarchical(algorithm: Algorithm) -> bool {
    algorithm.name().starts_with("hierarchical")
}

/// Each rank's host and island, on devices.
pub fn seated(seats: impl IntoIterator<Item = (u32, u32)>) -> Topology {
    Topology::new(seats.into_iter().map(|(host, island)| Seat { host, island, on_device: true }))
}

/// Hosts of consecutive CPU ranks.
pub fn in_blocks(sizes: &[u32]) -> Topology {
    let hosts = (0..).zip(sizes).flat_map(|(host, &size)| vec![host; size as usize]);
    Topology::new(hosts.map(|host| Seat { host, island: (), on_device: false }))
}

/// Hosts that take CPU ranks in turn, until they are full.
pub fn round_robin(sizes: &[u32]) -> Topology {
    let turns = 0..sizes.iter().copied().max().unwrap();
    let hosts = turns.flat_map(|turn| (0..).zip(sizes).filter(move |&(_, &size)| turn < size));
    Topology::new(hosts.map(|(host, _)| Seat { host, island: (), on_device: false }))
}

pub fn default_table(topology: &Topology) -> DecisionTable {
    DecisionTable::new(topology, &Model::default(), Policy::default())
}

/// What the default table chooses at any size.
pub fn default_choices(topology: &Topology) -> Vec<(Collective, Algorithm)> {
    let table = default_table(topology);
    let chosen = |&(collective, algorithm): &_| {
        (0..48).any(|power| table.choose(collective, 1 << power, None) == algorithm)
    };
    built_ins().into_iter().filter(chosen).collect()
}

pub fn simulate(topology: &Topology, algorithm: Algorithm, shape: Shape) -> Simulation {
    Simulation::new(topology, Model::default(), algorithm, shape).unwrap()
}

pub fn shape(collective: Collective, ranks: u32) -> Shape {
    Shape { collective, ranks, root: 0 }
}

pub fn plans(algorithm: Algorithm, shape: Shape) -> Vec<Plan> {
    plans_on(&Topology::single(shape.ranks), algorithm, shape)
}

pub fn plans_on(topology: &Topology, algorithm: Algorithm, shape: Shape) -> Vec<Plan> {
    (0..shape.ranks).map(|rank| algorithm.plan_on(topology, shape, rank).unwrap()).collect()
}

/// Verifies at a depth, which implies every greater one, and that all ranks get the same bits.
pub fn prove_plans(
    shape: Shape,
    plans: &[Plan],
    ring_depth: usize,
    context: impl Debug,
) -> Vec<Report> {
    let mut reports = Vec::new();
    for inputs in [Inputs::Plain, Inputs::Scaled] {
        let programs = lower_all(plans, inputs);
        for placement in [Placement::OutOfPlace, Placement::InPlace] {
            let options = VerifyOptions { ring_depth, placement, inputs };
            let report = verify(shape, &programs, options).unwrap_or_else(|violation| {
                panic!("{context:?} {shape:?} {options:?}: {violation}")
            });
            assert!(report.ranks_fold_alike && report.can_average, "{context:?} {shape:?}");
            reports.push(report);
        }
    }
    reports
}

pub fn lower_all(plans: &[Plan], inputs: Inputs) -> Vec<Program> {
    plans.iter().map(|plan| lower(plan, inputs)).collect()
}

/// Every rank's Plan and the conditions to verify them under, for a test to spoil.
pub struct Case {
    pub shape: Shape,
    pub plans: Vec<Plan>,
    pub options: VerifyOptions,
}

impl Case {
    pub fn new(collective: Collective, algorithm: Algorithm, ranks: u32) -> Self {
        let shape = shape(collective, ranks);
        Self { shape, plans: plans(algorithm, shape), options: VerifyOptions::default() }
    }

    /// The first lane of `rank`.
    pub fn steps(&mut self, rank: usize) -> &mut Vec<Step> {
        &mut self.plans[rank].lanes[0]
    }

    pub fn programs(&self) -> Vec<Program> {
        lower_all(&self.plans, self.options.inputs)
    }

    pub fn verify(&self) -> Result<Report, Violation> {
        verify(self.shape, &self.programs(), self.options)
    }

    #[track_caller]
    pub fn fails_with(&self, message: &str) {
        self.rejects(&self.programs(), message);
    }

    #[track_caller]
    pub fn rejects(&self, programs: &[Program], message: &str) {
        assert_eq!(verify(self.shape, programs, self.options).unwrap_err().to_string(), message);
    }
}

pub fn input(index: u32) -> End {
    End::Chunk(Chunk { buffer: Buffer::Input, index })
}

pub fn output(index: u32) -> End {
    End::Chunk(Chunk { buffer: Buffer::Output, index })
}

pub fn scratch(index: u32) -> End {
    End::Chunk(Chunk { buffer: Buffer::Scratch, index })
}

pub fn link(peer: u32) -> End {
    End::Link(LinkId { peer, channel: 0 })
}

/// A one-chunk copy, sized by its first end that is in the input or the output.
pub fn copy(from: End, to: End) -> Step {
    let sized_by = [from, to].into_iter().find_map(|end| match end {
        End::Chunk(chunk) if chunk.buffer != Buffer::Scratch => Some(chunk),
        _ => None,
    });
    let (sources, destinations) = (vec![from], vec![to]);
    Step {
        sources,
        weights: Vec::new(),
        destinations,
        action: Action::Copy,
        chunks: 1,
        sized_by,
        after: Vec::new(),
    }
}

pub fn after(lane: u32, index: u32, step: Step) -> Step {
    Step { after: vec![StepId { lane, index }], ..step }
}
