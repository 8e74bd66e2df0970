//! The kernel executor and calls in rounds give the host executor's bytes, on random Programs.

use anyccl::plan::{Draft, Placement, Schedule, input, output, scratch};
use anyccl::{Collective, Config, DataType, Factor, Keyword, ReduceOp, raw};
use emulated_graph::Graph;
use emulated_scenario::{passes_with, side_by_side};
use fastrand::Rng;

use crate::support::*;

/// For each number of hardware queues.
const SEEDS: u64 = 20;

/// Each chunk is folded along a random tree, and then spread along another, on random channels.
fn random_all_reduce(ranks: u32, rng: &mut Rng) -> Schedule {
    let chunks = rng.u32(1..=4);
    let mut draft =
        Draft::new("random", Collective::AllReduce, ranks, chunks, Placement::OutOfPlace);
    let mut first = 0;
    while first < chunks {
        let span = rng.u32(1..=chunks - first);
        let mut holders = Vec::new();
        for rank in 0..ranks {
            let place = if rng.bool() { scratch(rank, first) } else { output(rank, first) };
            holders.push(draft.copy(input(rank, first).span(span), place.span(span)));
        }
        while holders.len() > 1 {
            let from = holders.swap_remove(rng.usize(..holders.len()));
            draft.channel(rng.u32(..2)).reduce(from, holders[rng.usize(..holders.len())]);
        }
        let mut targets: Vec<_> = (0..ranks).map(|rank| output(rank, first).span(span)).collect();
        targets.retain(|target| *target != holders[0]);
        rng.shuffle(&mut targets);
        for target in targets {
            let from = holders[rng.usize(..holders.len())];
            holders.push(draft.channel(rng.u32(..2)).copy(from, target));
        }
        first += span;
    }
    draft.finish().unwrap()
}

/// Each rank's outputs. Random bits include subnormals and NaNs.
fn results(config: &Config, backends: &[&str], seed: u64) -> Vec<Vec<Vec<u8>>> {
    on_ranks(config, backends, |rank| {
        let (rng, own) =
            (&mut Rng::with_seed(seed), &mut Rng::with_seed(seed << 8 | rank.number() as u64));
        let sizes = [rng.usize(1..100), rng.usize(100..20_000), rng.usize(..5 * SLICE_BYTES / 2)];
        let mut results = Vec::new();
        for bytes in sizes {
            let data_type = rng.choice(DataType::ALL).copied().unwrap();
            let (count, size) = (bytes.div_ceil(data_type.size()), data_type.size());
            let input: Vec<_> = (0..(count + 3) * size).map(|_| own.u8(..)).collect();
            let scaled = ReduceOp::PreMulSum(Factor::from_bytes(data_type, &input).unwrap());
            let ops = ReduceOp::PLAIN.iter().copied().chain([scaled]);
            let ops: Vec<_> = ops.filter(|op| op.supports(data_type)).collect();
            let [send, recv] = [(); 2].map(|()| rank.upload(&input));
            let mut call = raw::Call::new(Collective::AllReduce, data_type, count);
            call.op = rng.choice(ops).unwrap();
            call.recv = recv.wrapping_add(own.usize(..4) * size);
            call.send =
                if rng.bool() { call.recv } else { send.wrapping_add(own.usize(..4) * size) };
            assert!(rank.comm.plan_for(call.collective, count * size, data_type, 0).is_some());
            let is_replayed = own.bool() && backends[rank.number()] == "cuda";
            let graph =
                is_replayed.then(|| Graph::capture(&rank.stream, || rank.enqueue(&[call.clone()])));
            match graph {
                Some(graph) => graph.unwrap().launch(&rank.stream),
                None => rank.enqueue(&[call]).unwrap(),
            }
            results.push(rank.download(recv, input.len()));
        }
        results
    })
}

#[test]
fn random_programs_give_the_hosts_bytes() {
    side_by_side(&[(0, "8"), (1, "2"), (2, "1")], |&(part, queues)| {
        let variables = [("EMULATED_DEVICES", "4"), ("CUDA_DEVICE_MAX_CONNECTIONS", queues)];
        passes_with(&variables, || compare_with_the_host(part * SEEDS..(part + 1) * SEEDS));
    });
}

#[test]
fn so_do_they_in_rounds() {
    passes_with(&[("EMULATED_DEVICES", "4")], || {
        for seed in 0..SEEDS {
            let (ranks, config) = random_job(seed);
            let mut backends = vec!["xpu"; ranks];
            backends[0] = ["xpu", "cuda", "host"][seed as usize % 3];
            let got = results(&config, &backends, seed);
            assert!(got == results(&config, &vec!["host"; ranks], seed), "seed {seed}");
        }
    });
}

fn random_job(seed: u64) -> (usize, Config) {
    let rng = &mut Rng::with_seed(seed);
    let ranks = rng.usize(2..=4);
    (ranks, config().add_plan(random_all_reduce(ranks as u32, rng)).algorithm_named("random"))
}

fn compare_with_the_host(seeds: std::ops::Range<u64>) {
    kernels_after_probing(4);
    for seed in seeds {
        let (ranks, config) = random_job(seed);
        let mut backends = vec!["cuda"; ranks];
        backends[0] = ["cuda", "cuda", "host"][seed as usize % 3];
        let (before, launched) =
            (counter("cuda", "kernels"), backends.iter().filter(|it| **it == "cuda"));
        let launches = 3 * launched.count() as u64;
        let got = results(&config, &backends, seed);
        assert!(got == results(&config, &vec!["host"; ranks], seed), "seed {seed}");
        assert_eq!(counter("cuda", "kernels") - before, launches, "seed {seed}");
    }
}
