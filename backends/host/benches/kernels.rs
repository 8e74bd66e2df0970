//! Times the kernels on one core: `cargo bench -p anyccl-host [-- WORD...]` prints the rows whose
//! names hold every word. Speeds count the bytes of one buffer.

use std::hint::black_box;
use std::time::Instant;

use anyccl_hal::{Average, DataType, Finish, HostKernels, Keyword, Operator, Reduction, Sink};
use anyccl_host::Isa;

const SIZES: [usize; 6] = [16, 1 << 10, 8 << 10, 128 << 10, 4 << 20, LARGEST];
const LARGEST: usize = 64 << 20;

#[derive(Clone, Copy)]
struct Case {
    /// A copy has none.
    reduction: Option<Reduction>,
    sources: usize,
    sinks: usize,
    bypass_cache: bool,
}

impl Case {
    fn name(&self) -> String {
        let work = match self.reduction {
            None => "copy".into(),
            Some(Reduction { data_type, operator, finish: Finish::Keep }) => {
                format!("{data_type} {operator}")
            }
            Some(Reduction { data_type, finish: Finish::Average(average), .. }) => {
                format!("{data_type} avg/{}", average.divisor())
            }
            Some(other) => format!("{other:?}"),
        };
        let bypass = if self.bypass_cache { " bypass" } else { "" };
        format!("{work} {}->{}{bypass}", self.sources, self.sinks)
    }

    /// The seconds that one call takes in the best of several batches.
    fn time(&self, kernels: &dyn HostKernels, buffers: &[*mut u8], bytes: usize) -> f64 {
        let (sinks, sources) = buffers.split_at(2);
        let sources: Vec<_> = sources[..self.sources].iter().map(|ptr| ptr.cast_const()).collect();
        let mut sinks: Vec<_> = sinks[..self.sinks].iter().map(|&ptr| Sink::cached(ptr)).collect();
        sinks[0].bypass_cache = self.bypass_cache;
        let count = self.reduction.map_or(bytes, |reduction| bytes / reduction.data_type.size());
        let calls = ((4 << 20) / (bytes + 256)).max(1);
        let batch = |_| {
            let start = Instant::now();
            for _ in 0..calls {
                // SAFETY: the buffers are apart, and hold at least `LARGEST` bytes each.
                unsafe {
                    match black_box(&self.reduction) {
                        None => kernels.copy(sources[0], &sinks, count),
                        Some(reduction) => kernels.reduce(reduction, &sources, &sinks, count),
                    }
                }
            }
            start.elapsed().as_secs_f64() / calls as f64
        };
        (0..if bytes == LARGEST { 4 } else { 15 }).map(batch).fold(f64::INFINITY, f64::min)
    }
}

fn cases() -> Vec<Case> {
    let copy = Case { reduction: None, sources: 1, sinks: 1, bypass_cache: false };
    let fold = |data_type, operator, finish| Case {
        reduction: Some(Reduction { data_type, operator, finish }),
        sources: 2,
        ..copy
    };
    let sum = fold(DataType::F32, Operator::Sum, Finish::Keep);
    let mut cases = vec![Case { sources: 4, ..sum }];
    for case in [copy, sum] {
        for (sinks, bypass_cache) in [(1, false), (2, false), (1, true), (2, true)] {
            cases.push(Case { sinks, bypass_cache, ..case });
        }
    }
    // Two ranks' only fold, a ring's fold on the way, and its last one, which needs a division.
    let averages = [([1, 1], false), ([2, 1], true), ([2, 1], false)]
        .map(|(weights, is_partial)| Finish::Average(Average::new(weights, is_partial).unwrap()));
    for &data_type in DataType::ALL {
        if data_type != DataType::F32 {
            cases.push(fold(data_type, Operator::Sum, Finish::Keep));
        }
        cases.push(fold(data_type, Operator::Max, Finish::Keep));
        let averages = &averages[..if data_type.is_float() { 3 } else { 1 }];
        cases.extend(averages.iter().map(|&average| fold(data_type, Operator::Sum, average)));
    }
    cases
}

fn main() {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    // These bytes are a normal number in every float type. The padding keeps the buffers from lying
    // nearly a power of two apart, where they can collide in the cache.
    let mut storage: Vec<_> = (0..6).map(|_| vec![0x3c_u8; LARGEST + 1_400_000]).collect();
    let buffers: Vec<_> = storage.iter_mut().map(Vec::as_mut_ptr).collect();
    println!("{:34}    16 B    1 KiB   8 KiB 128 KiB   4 MiB  64 MiB", "");
    println!("{:34}      ns       ns    GB/s    GB/s    GB/s    GB/s", "");
    for isa in Isa::ALL {
        let Some(kernels) = isa.kernels() else {
            println!("{isa}: skipped, as this CPU lacks it");
            continue;
        };
        for case in cases() {
            let name = format!("{isa} {}", case.name());
            if words.iter().all(|word| name.contains(word)) {
                let figures = SIZES.map(|bytes| {
                    let nanoseconds = case.time(kernels, &buffers, bytes) * 1e9;
                    let figure =
                        if bytes <= 1024 { nanoseconds } else { bytes as f64 / nanoseconds };
                    format!("{figure:8.1}")
                });
                println!("{name:35}{}", figures.concat());
            }
        }
    }
}
