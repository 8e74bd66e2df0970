//! Compressed Programs, proved and run on symbols.

use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use anyccl_hal::{Compression, DataType, Quantization};
use anyccl_plan::*;

use crate::support::*;

fn programs(
    topology: &Topology,
    algorithm: Algorithm,
    shape: Shape,
    inputs: Inputs,
) -> Vec<Program> {
    let (collective, quantization) =
        (shape.collective, Quantization::new(Compression::Fp8, DataType::F32).unwrap());
    let plans = plans_on(topology, algorithm.for_compression(collective, topology), shape);
    let lower = |(rank, plan)| {
        lower_with(plan, inputs, Some(Compressor { quantization, collective, topology, rank }))
    };
    (0..).zip(&plans).map(lower).collect()
}

/// A chunk's bits, as far as they follow from the steps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Value {
    digest: u64,
    quantizations: u32,
    is_quantized: bool,
}

fn apply(action: Action, sources: &[Value]) -> Value {
    let mut hasher = DefaultHasher::new();
    sources.hash(&mut hasher);
    let quantizations = sources.iter().map(|it| it.quantizations).max().unwrap();
    match action {
        Action::Quantize(_) if !sources[0].is_quantized => {
            Value { digest: hasher.finish(), quantizations: quantizations + 1, is_quantized: true }
        }
        Action::Copy | Action::Quantize(_) => sources[0],
        _ => Value { digest: hasher.finish(), quantizations, is_quantized: false },
    }
}

/// Gives each rank's output, and checks that exactly the messages between islands are quantized.
fn run(topology: &Topology, programs: &[Program]) -> Vec<HashMap<Chunk, Value>> {
    let mut messages = HashMap::<_, VecDeque<Value>>::new();
    let mut memories = vec![HashMap::<Chunk, Value>::new(); programs.len()];
    let mut done = vec![0; programs.len()];
    while programs.iter().zip(&done).any(|(program, &done)| done < program.moves.len()) {
        for (rank, program) in (0..).zip(programs) {
            let (memory, done) = (&mut memories[rank as usize], &mut done[rank as usize]);
            let Some(instruction) = program.moves.get(*done) else { continue };
            let peer = |link: u32| {
                let peer = program.links[link as usize].peer;
                let is_near = topology.islands().any(|it| it.contains(&rank) && it.contains(&peer));
                assert_ne!(is_near, matches!(instruction.action, Action::Quantize(_)));
                peer
            };
            let has_come = |end: &Operand| match *end {
                Operand::Link(link) => !messages.entry((peer(link), rank)).or_default().is_empty(),
                Operand::Chunk(_) => true,
            };
            if !program.sources(instruction).iter().all(has_come) {
                continue;
            }
            for nth in 0..instruction.chunks {
                let chunk = |first: Chunk| Chunk { index: first.index + nth, ..first };
                let read = |end: &Operand| match *end {
                    Operand::Link(link) => {
                        messages.get_mut(&(peer(link), rank)).unwrap().pop_front().unwrap()
                    }
                    Operand::Chunk(Chunk { buffer: Buffer::Input, .. }) => {
                        Value { digest: rank.into(), ..Value::default() }
                    }
                    Operand::Chunk(first) => memory[&chunk(first)],
                };
                let sources: Vec<_> = program.sources(instruction).iter().map(read).collect();
                let value = apply(instruction.action, &sources);
                for end in program.destinations(instruction) {
                    match *end {
                        Operand::Link(link) => {
                            messages.entry((rank, peer(link))).or_default().push_back(value);
                        }
                        Operand::Chunk(first) => _ = memory.insert(chunk(first), value),
                    }
                }
            }
            *done += 1;
        }
    }
    memories.iter_mut().for_each(|it| it.retain(|chunk, _| chunk.buffer == Buffer::Output));
    memories
}

#[test]
fn compressed_programs_are_right_and_quantize_no_more_often_than_is_documented() {
    let mixed = |hosts: u32| seated((0..3 * hosts).map(|rank| (rank / 3, rank % 3 % 2)));
    let blocks = [&[1, 1][..], &[2, 2], &[1; 4], &[3, 1, 2], &[1; 7], &[2; 5], &[8, 8], &[1; 17]];
    let topologies = blocks.map(in_blocks).into_iter().chain([1, 2, 4, 5].map(mixed));
    for topology in topologies.chain([round_robin(&[3, 2])]) {
        for (collective, algorithm) in built_ins().into_iter().filter(|it| it.0.reduces()) {
            let ranks = topology.ranks();
            let root = if collective.has_root() { ranks / 2 } else { 0 };
            let shape = Shape { collective, ranks, root };
            let what = format!("{algorithm} {shape:?} on {:?}", Vec::from_iter(topology.islands()));
            for (inputs, placement) in
                [(Inputs::Plain, Placement::InPlace), (Inputs::Scaled, Placement::OutOfPlace)]
            {
                let programs = programs(&topology, algorithm, shape, inputs);
                let options = VerifyOptions { inputs, placement, ..VerifyOptions::default() };
                let report = verify(shape, &programs, options);
                assert!(report.unwrap_or_else(|it| panic!("{what}: {it}")).can_average, "{what}");

                let outputs = run(&topology, &programs);
                let most =
                    outputs.iter().flat_map(HashMap::values).map(|it| it.quantizations).max();
                assert!((1..=topology.most_quantizations()).contains(&most.unwrap()), "{what}");
                let are_alike = outputs.iter().all(|output| *output == outputs[0]);
                assert!(are_alike || collective != Collective::AllReduce, "{what}");
            }
        }
    }
}
