//! The quantized copies that are compared.

use std::num::NonZeroU32;

use anyccl_hal::{Compression, DataType, Quantization, QuantizedCopy, Sink};
use anyccl_kernels::{DIRECT_BUFFERS, Launch, QUANTIZE_ENTRY, SpirvModule};
use fastrand::Rng;

use super::{CANARY, CANARY_BYTES, Comparison, values};

impl Comparison {
    /// Gives the last destination. Plain buffers start `offset` elements past a multiple of 16 bytes.
    fn assert_same_copy(
        &mut self,
        copy: QuantizedCopy,
        source: &[u8],
        (count, offset): (usize, usize),
        destinations: usize,
    ) -> Vec<u8> {
        let size = copy.quantization.data_type().size();
        let stride = (count * size + 32 + 2 * CANARY_BYTES).next_multiple_of(16);
        let start = |buffer: usize| {
            let is_plain =
                if buffer == 0 { copy.is_source_plain } else { buffer <= copy.plain_destinations };
            buffer * stride + CANARY_BYTES + if is_plain { offset * size } else { buffer % 2 * 8 }
        };
        let ends = |base: *mut u8| {
            let at = |buffer| base.wrapping_add(start(buffer));
            (at(0), (1..=destinations).map(at).collect::<Vec<_>>())
        };
        let actual = &mut self.memory[..(1 + destinations) * stride];
        actual.fill(CANARY);
        actual[start(0)..][..source.len()].copy_from_slice(source);

        let mut expected = actual.to_vec();
        let (from, to) = ends(expected.as_mut_ptr());
        let sinks: Vec<_> = to.into_iter().map(Sink::cached).collect();
        // SAFETY: each buffer has a stride of `expected` to itself.
        unsafe { anyccl_host::kernels().quantize(&copy, from, &sinks, count) };

        let (from, to) = ends(actual.as_mut_ptr());
        let table = super::write_table(self.table, &[], &to);
        let groups = NonZeroU32::new(2).unwrap();
        // SAFETY: each buffer has a stride of `actual` to itself, and that and the table are shared.
        unsafe { self.kernel.run(&Launch::quantize(&copy, from, &to, count, table, groups)) };

        let wrong = actual.iter().zip(&expected).position(|(a, b)| a != b);
        assert_eq!(wrong.map(|at| (at / stride, at % stride)), None, "{copy:?}, {count}, {offset}");
        expected[start(destinations)..][..copy.quantization.quantized_bytes(count * size)].to_vec()
    }
}

#[test]
fn quantized_copies_between_any_ends() {
    let mut comparison = Comparison::of(SpirvModule::Common, QUANTIZE_ENTRY);
    let mut rng = Rng::with_seed(3);
    for data_type in [DataType::F32, DataType::F16, DataType::Bf16] {
        for compression in [Compression::Fp8, Compression::Int8] {
            let quantization = Quantization::new(compression, data_type).unwrap();
            for count in (1..=41).chain([257, 4_099, 1 << 16]) {
                let mut source = vec![0; count * data_type.size()];
                values::fill(&mut source, data_type, &mut rng);
                if count == 1 << 16 {
                    // Blocks of neighbours, at every scale.
                    for (upper, element) in (0..=u16::MAX).zip(source.chunks_mut(data_type.size()))
                    {
                        *element.last_chunk_mut().unwrap() = upper.to_le_bytes();
                    }
                }
                for is_source_plain in [true, false] {
                    let most = if count < 1 << 16 { DIRECT_BUFFERS + 3 } else { 2 };
                    let destinations = rng.usize(1..=most);
                    let plain_destinations = rng.usize(..destinations).max(usize::from(most == 2));
                    let destinations = destinations.max(plain_destinations + 1);
                    let copy = QuantizedCopy { quantization, is_source_plain, plain_destinations };
                    let place = (count, rng.usize(..4).saturating_sub(1));
                    source = comparison.assert_same_copy(copy, &source, place, destinations);
                }
            }
        }
    }
}
