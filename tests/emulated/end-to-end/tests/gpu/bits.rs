//! In deterministic mode the bits do not depend on who does the folding.

use anyccl::{Collective, DataType, Factor, Keyword, ReduceOp, raw};
use emulated_scenario::{Variables, passes_with};
use fastrand::Rng;

use crate::support::*;

/// Enough for three ranks' parts, each with vectors and a tail.
const COUNT: usize = 3 * 1031;

/// How many bits a float's fraction has.
fn fraction_bits(data_type: DataType) -> Option<usize> {
    use DataType::*;
    let widths = [(F8E5M2, 2), (F8E4M3, 3), (Bf16, 7), (F16, 10), (F32, 23), (F64, 52)];
    widths.into_iter().find(|&(float, _)| float == data_type).map(|(_, bits)| bits)
}

/// Random bits. Of floats, a quarter are subnormal, an eighth infinite (for e4m3, which has no
/// infinity, huge), and a quarter near 1, where the order of folding shows.
fn values(data_type: DataType, rng: &mut Rng) -> Vec<u8> {
    let sign = 1u64 << (8 * data_type.size() - 1);
    let mut element = || {
        let bits = rng.u64(..);
        let Some(fraction) = fraction_bits(data_type).map(|bits| (1 << bits) - 1) else {
            return bits;
        };
        let exponent = (sign - 1) & !fraction;
        match rng.u8(..8) {
            0 | 1 => bits & !exponent,
            2 => bits & sign | exponent,
            3 | 4 => bits & !exponent | (exponent >> 1) & exponent,
            _ => bits,
        }
    };
    (0..COUNT).flat_map(|_| element().to_le_bytes().into_iter().take(data_type.size())).collect()
}

/// Each rank's results, by name.
fn results(backends: &[&str]) -> Vec<Vec<(String, Vec<u8>)>> {
    on_ranks(&config().deterministic(true), backends, |rank| {
        let (mut rng, mut results) = (Rng::with_seed(rank.number() as u64), Vec::new());
        for &data_type in DataType::ALL {
            let input = values(data_type, &mut rng);
            let [send, recv] = [(); 2].map(|()| rank.upload(&input));
            let scaled = ReduceOp::PreMulSum(Factor::from_bytes(data_type, &input).unwrap());
            let operators = ReduceOp::PLAIN.iter().copied().chain([scaled]);
            for op in operators.filter(|op| op.supports(data_type)) {
                for (collective, count) in
                    [(Collective::AllReduce, COUNT), (Collective::ReduceScatter, COUNT / 3)]
                {
                    let mut call = raw::Call::new(collective, data_type, count);
                    (call.send, call.recv, call.op) = (send, recv, op);
                    rank.run(&call, rng.bool()).unwrap();
                    let name = format!("{collective} {data_type} {op}");
                    results.push((name, rank.download(recv, count * data_type.size())));
                }
            }
        }
        results
    })
}

fn give_the_hosts_bits(variables: Variables, groups: &[[&str; 3]]) {
    passes_with(&[variables, &[MANY_QUEUES]].concat(), || {
        let expected = results(&["host"; 3]);
        let (_, sums) = expected[0].iter().find(|(name, _)| name == "all_reduce f32 sum").unwrap();
        let sums: Vec<f32> = sums.chunks(4).map(bytemuck::pod_read_unaligned).collect();
        assert!(
            sums.iter().any(|sum| sum.is_subnormal()) && sums.iter().any(|sum| sum.is_infinite())
        );
        for backends in groups {
            let got = results(backends);
            assert_eq!(got.concat().len(), expected.concat().len());
            for (got, expected) in got.iter().flatten().zip(expected.iter().flatten()) {
                assert!(got == expected, "{} differs on {backends:?}", got.0);
            }
        }
    });
}

#[test]
fn every_backend_and_any_mix_gives_the_same_bits() {
    let mixes = [["cuda", "rocm", "host"], ["rocm", "host", "xpu"], ["xpu", "cuda", "rocm"]];
    give_the_hosts_bits(&[], &[&[["cuda"; 3], ["rocm"; 3], ["xpu"; 3]], &mixes[..]].concat());
}

#[test]
fn so_does_a_device_that_lacks_something() {
    for lack in ["EMULATED_F64", "EMULATED_SUBNORMALS", "EMULATED_HOST_MAPPING"] {
        give_the_hosts_bits(&[(lack, "0")], &[["xpu"; 3], ["xpu", "host", "xpu"]]);
    }
}
