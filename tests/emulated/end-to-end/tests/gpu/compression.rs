//! Compressed calls give the same bits whoever quantizes them.

use anyccl::{Algorithm, Collective, Compression, DataType, Error, ReduceOp, raw};
use emulated_graph::Graph;
use emulated_scenario::passes_with;
use fastrand::Rng;

use crate::support::*;

/// Just enough to be compressed, in parts that end within a block.
const BYTES: usize = 3 * 87_404;

/// Each rank's results. The ranks are several hosts unless their vendors already make them islands.
fn results(compression: Compression, backends: &[&str], hosts: &[&str]) -> Vec<Vec<Vec<u8>>> {
    let config = config().compress(compression);
    let id = config.unique_id().unwrap().to_bytes();
    let run = |rank: &mut Rank<'_>, results: &mut Vec<Vec<u8>>| {
        let mut rng = Rng::with_seed(rank.number() as u64);
        for (collective, algorithm, data_type, op) in [
            (Collective::AllReduce, Algorithm::Ring, DataType::Bf16, ReduceOp::Avg),
            (Collective::AllReduce, Algorithm::Direct, DataType::F32, ReduceOp::Sum),
            (Collective::ReduceScatter, Algorithm::Direct, DataType::F16, ReduceOp::Sum),
        ] {
            let input: Vec<u8> = (0..BYTES).map(|_| rng.u8(..)).collect();
            let [send, recv] = [(); 2].map(|()| rank.upload(&input));
            let bytes = if collective == Collective::AllReduce { BYTES } else { BYTES / 3 };
            let mut call = raw::Call::new(collective, data_type, bytes / data_type.size());
            (call.send, call.recv, call.op, call.algorithm) = (send, recv, op, Some(algorithm));
            rank.run(&call, data_type != DataType::F32).unwrap();
            results.push(rank.download(recv, bytes));
        }
        // A free waits for the other ranks' streams.
        rank.comm.barrier().unwrap();
    };
    let rank = |number: usize| {
        let id = anyccl::UniqueId::from_bytes(&id).unwrap();
        let config = config.clone().rank(number, 3).rendezvous(id).host_id(hosts[number]);
        let mut results = Vec::new();
        as_rank(config.backend(backends[number]).connect().unwrap(), |it| run(it, &mut results));
        results
    };
    std::thread::scope(|scope| {
        let threads = [0, 1, 2].map(|number| scope.spawn(move || rank(number)));
        threads.map(|thread| thread.join().unwrap()).into()
    })
}

#[test]
fn any_mix_of_vendors_gives_the_bits_of_cpu_hosts() {
    passes_with(&[MANY_QUEUES], || {
        let (apart, together) = (["a", "b", "c"], ["a"; 3]);
        let exact = results(Compression::Off, &["host"; 3], &apart);
        for (compression, backends, hosts) in [
            (Compression::Fp8, ["cuda", "rocm", "xpu"], together),
            (Compression::Int8, ["xpu", "host", "cuda"], apart),
        ] {
            let expected = results(compression, &["host"; 3], &apart);
            assert!(expected[0].iter().zip(&exact[0]).all(|(a, b)| a != b));
            assert!(results(compression, &backends, &hosts) == expected, "{backends:?}");
        }
        // Two of them share an island, and send each other plain values.
        let expected = results(Compression::Int8, &["host"; 3], &["a", "a", "b"]);
        assert!(results(Compression::Int8, &["cuda", "cuda", "rocm"], &together) == expected);
    });
}

#[test]
fn so_does_a_device_that_needs_the_cpus_help() {
    for lack in ["EMULATED_SUBNORMALS", "EMULATED_HOST_MAPPING"] {
        passes_with(&[MANY_QUEUES, (lack, "0")], || {
            let hosts = ["a", "b", "c"];
            let expected = results(Compression::Fp8, &["host"; 3], &hosts);
            assert!(results(Compression::Fp8, &["xpu", "host", "xpu"], &hosts) == expected);
        });
    }
}

#[test]
fn a_compressed_call_is_quantized_by_the_device_and_cannot_be_captured() {
    passes_with(&[MANY_QUEUES], || {
        on_ranks(&config().compress(Compression::Fp8), &["cuda", "rocm"], |rank| {
            let count = 1 << 16;
            let buffer = rank.upload(&vec![1.05f32; count]);
            let mut call = sum(buffer, count);
            call.data_type = DataType::F32;
            let captured = Graph::capture(&rank.stream, || rank.enqueue(&[call.clone()]));
            let Err(Error::Unsupported(why)) = captured else { panic!("it was not refused") };
            assert!(why.contains("ANYCCL_COMPRESS"), "{why}");
            let before = cuda_counter("kernels");
            rank.meet();
            rank.run(&call, true).unwrap();
            rank.meet();
            // A fold, and one for each of the two messages in either direction.
            assert_eq!(cuda_counter("kernels") - before, 5);
            assert_eq!(rank.download::<f32>(buffer, count), vec![2.0; count]);
        });
    });
}
