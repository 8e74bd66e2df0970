//! Compressed calls, among ranks that are labelled as several hosts.

use anyccl::{
    Algorithm, Collective, Communicator, Compression, Config, DataType, Keyword, ReduceOp,
    UniqueId, bf16, f16, raw,
};
use fastrand::Rng;

use crate::{config, in_parallel};

fn on_hosts<T: Send>(
    config: &Config,
    hosts: &[u32],
    body: impl Fn(Communicator) -> T + Sync,
) -> Vec<T> {
    let id = config.unique_id().unwrap().to_bytes();
    in_parallel(hosts.iter().enumerate(), |(rank, host)| {
        let config =
            config.clone().rank(rank, hosts.len()).host_id(host.to_string()).backend("host");
        body(config.rendezvous(UniqueId::from_bytes(&id).unwrap()).connect().unwrap())
    })
}

fn to_bytes(data_type: DataType, values: &[f32]) -> Vec<u8> {
    match data_type {
        DataType::F16 => values.iter().flat_map(|&it| f16::from_f32(it).to_le_bytes()).collect(),
        DataType::Bf16 => values.iter().flat_map(|&it| bf16::from_f32(it).to_le_bytes()).collect(),
        DataType::F64 => values.iter().flat_map(|&it| f64::from(it).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(values).to_vec(),
    }
}

fn from_bytes(data_type: DataType, bytes: &[u8]) -> Vec<f32> {
    let element = |bytes| match data_type {
        DataType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).to_f32(),
        DataType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).to_f32(),
        DataType::F64 => bytemuck::pod_read_unaligned::<f64>(bytes) as f32,
        _ => bytemuck::pod_read_unaligned(bytes),
    };
    bytes.chunks(data_type.size()).map(element).collect()
}

#[derive(Clone, Copy, Debug)]
struct Case {
    collective: Collective,
    algorithm: Option<Algorithm>,
    data_type: DataType,
    op: ReduceOp,
    count: usize,
}

impl Case {
    /// Their size changes every few blocks, and a few are small or not finite.
    fn input(self, rank: usize) -> Vec<f32> {
        let mut rng = Rng::with_seed(rank as u64);
        let specials = [f32::INFINITY, f32::NEG_INFINITY, f32::NAN];
        let mut value = |index: usize| match specials.get(rng.usize(..3000)) {
            Some(&special) => special,
            None if index.is_multiple_of(100) => rng.f32(),
            None => (2.0 * rng.f32() - 1.0) * (1 << (index / 200 % 12)) as f32,
        };
        let values: Vec<_> = (0..self.count).map(&mut value).collect();
        from_bytes(self.data_type, &to_bytes(self.data_type, &values))
    }

    /// Runs it in place, and gives where the rank's result starts, with its bytes.
    fn run(self, comm: &Communicator) -> (usize, Vec<u8>) {
        let Self { collective, algorithm, data_type, op, count } = self;
        let (start, count) = match collective {
            Collective::ReduceScatter => (count / comm.size() * comm.rank(), count / comm.size()),
            _ => (0, count),
        };
        let mut buffer = to_bytes(data_type, &self.input(comm.rank()));
        let (mut call, size) = (raw::Call::new(collective, data_type, count), data_type.size());
        call.recv = buffer.as_mut_ptr().wrapping_add(start * size);
        (call.send, call.op, call.algorithm) = (buffer.as_ptr(), op, algorithm);
        // SAFETY: the buffer holds the input, and the call blocks.
        unsafe { comm.submit(&call, None) }.unwrap();
        let has_result = collective != Collective::Reduce || comm.rank() == 0;
        (start, buffer[start * size..][..if has_result { count * size } else { 0 }].to_vec())
    }

    /// Holds a result to the documented bound, and says whether it needs that.
    fn check(
        self,
        compression: Compression,
        inputs: &[Vec<f32>],
        start: usize,
        result: &[f32],
    ) -> bool {
        let ranks = inputs.len() as u32;
        let each = if compression == Compression::Fp8 { 1.0 / 16.0 } else { 1.0 / 125.0 };
        let times = ranks.min(ranks.next_power_of_two().ilog2() + 2);
        let growth = f64::powi(1.0 + each, times as i32);
        let precision = match self.data_type {
            DataType::Bf16 => 8,
            DataType::F16 => 11,
            _ => 24,
        };
        let rounding = f64::from(ranks) / f64::from(1 << precision);
        let divisor = match self.op {
            ReduceOp::Avg => f64::from(ranks),
            ReduceOp::PreMulSum(_) => 2.0,
            _ => 1.0,
        };
        // Compared as integers, which is quick.
        let magnitude = |it: &f32| if it.is_finite() { it.abs().to_bits() } else { 0 };
        let mut is_lossy = false;
        for (index, &got) in (start..).zip(result) {
            let got = f64::from(got);
            let exact = inputs.iter().map(|it| f64::from(it[index])).sum::<f64>() / divisor;
            if !exact.is_finite() {
                assert!(got == exact || (got.is_nan() && exact.is_nan()), "{self:?}: {index}");
                continue;
            }
            let sum_of_largest = |reach: usize| {
                let near = index.saturating_sub(reach)..self.count.min(index + reach + 1);
                let largest = |it: &Vec<f32>| it[near.clone()].iter().map(magnitude).max().unwrap();
                inputs.iter().map(|it| f64::from(f32::from_bits(largest(it)))).sum::<f64>()
                    / divisor
            };
            let (error, own) = ((got - exact).abs(), sum_of_largest(0));
            let bound = growth * (1.0 + rounding) - 1.0;
            assert!(
                error <= bound * own || error <= bound * sum_of_largest(31),
                "{self:?}: element {index} is {got}, not {exact}"
            );
            is_lossy |= error > 2.0 * rounding * own;
        }
        is_lossy
    }
}

#[test]
fn every_algorithm_keeps_to_the_bound_and_gives_all_ranks_the_same_bits() {
    use Collective::{AllReduce, Reduce, ReduceScatter};
    let mut rng = Rng::with_seed(1);
    for (compression, hosts) in [
        (Compression::Int8, &[0, 1][..]),
        (Compression::Fp8, &[0, 0, 1, 1]),
        (Compression::Int8, &[0, 1, 2, 0, 1]),
    ] {
        let mut cases = Vec::new();
        for collective in [AllReduce, ReduceScatter, Reduce] {
            for &algorithm in Algorithm::ALL.iter().filter(|it| it.serves(collective)) {
                let data_type = [DataType::F32, DataType::F16, DataType::Bf16][cases.len() % 3];
                let ops = [ReduceOp::Sum, ReduceOp::Avg, ReduceOp::pre_mul_sum(0.5f32)];
                let op = ops[rng.usize(..2 + usize::from(data_type == DataType::F32))];
                let part = rng.usize(256 << 10..300 << 10).div_ceil(data_type.size() * hosts.len());
                let count = part * hosts.len();
                cases.push(Case { collective, algorithm: Some(algorithm), data_type, op, count });
            }
        }
        let run_all = |comm| cases.iter().map(|case| case.run(&comm)).collect::<Vec<_>>();
        let results = on_hosts(&config().compress(compression), hosts, run_all);
        for (nth, case) in cases.iter().enumerate() {
            let inputs: Vec<_> = (0..hosts.len()).map(|rank| case.input(rank)).collect();
            for (rank, (start, bytes)) in results.iter().map(|it| &it[nth]).enumerate() {
                if case.collective == AllReduce && rank > 0 {
                    assert!(*bytes == results[0][nth].1, "{case:?} differs on rank {rank}");
                } else if !bytes.is_empty() {
                    let result = from_bytes(case.data_type, bytes);
                    assert!(case.check(compression, &inputs, *start, &result), "{case:?} is exact");
                }
            }
        }
    }
}

#[test]
fn only_large_sums_of_narrow_floats_between_hosts_are_compressed() {
    let (collective, data_type, op) = (Collective::AllReduce, DataType::F32, ReduceOp::Sum);
    let sum = Case { collective, algorithm: None, data_type, op, count: 1 << 16 };
    let cases = [
        sum,
        Case { op: ReduceOp::pre_mul_sum(0.5f32), ..sum },
        Case { count: sum.count - 1, ..sum },
        Case { op: ReduceOp::Max, ..sum },
        Case { data_type: DataType::F64, ..sum },
        Case { data_type: DataType::I32, ..sum },
    ];
    let results = |compression, hosts: [u32; 2]| {
        on_hosts(&config().compress(compression), &hosts, |comm| {
            // A split keeps the setting.
            let comm = comm.split(Some(0), 0).unwrap().unwrap();
            cases.map(|case| case.run(&comm))
        })
        .remove(0)
    };
    let exact = results(Compression::Off, [0, 1]);
    let differ = |hosts| {
        let compressed = results(Compression::Fp8, hosts);
        exact.iter().zip(compressed).map(|(a, b)| *a != b).collect::<Vec<_>>()
    };
    assert_eq!(differ([0, 1]), [true, true, false, false, false, false]);
    assert_eq!(differ([0, 0]), [false; 6]);
}

#[test]
fn an_average_of_the_largest_values_is_finite() {
    for compression in [Compression::Fp8, Compression::Int8] {
        on_hosts(&config().compress(compression), &[0, 1, 2], |comm| {
            let (mut halves, mut singles) = (vec![f16::MAX; 1 << 17], vec![f32::MIN; 1 << 16]);
            comm.all_reduce(&mut halves, ReduceOp::Avg).unwrap();
            comm.all_reduce(&mut singles, ReduceOp::Avg).unwrap();
            assert!(halves.iter().all(|&it| it == f16::MAX));
            assert!(singles.iter().all(|&it| it == f32::MIN));
        });
    }
}

#[test]
fn compression_is_refused_in_deterministic_mode() {
    let config = config().compress(Compression::Int8).deterministic(true);
    let message = config.connect_all(2).unwrap_err().to_string();
    assert!(
        message.contains("ANYCCL_COMPRESS is int8") && message.contains("ANYCCL_DETERMINISTIC")
    );
}
