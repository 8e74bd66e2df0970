//! Endless bytes that repeat, so that a large buffer costs little to compute.

use std::rc::Rc;

use anyccl::DataType;

use crate::reference::Op;
use crate::reference::data::Data;
use crate::seed::Seed;

/// Both are prime, so bytes that are misplaced by any number of vectors or slices do not match.
const PERIOD_ELEMENTS: usize = 1021;
const PERIOD_BYTES: usize = 4099;

#[derive(Clone)]
pub struct Content {
    cycle: Rc<[u8]>,
    phase: usize,
}

impl Content {
    /// Random bytes, of which at most `len` will be used.
    pub fn random(seed: Seed, len: usize) -> Self {
        let mut cycle = vec![0; len.clamp(1, PERIOD_BYTES)];
        seed.rng().fill(&mut cycle);
        Self { cycle: cycle.into(), phase: 0 }
    }

    fn of_elements(data_type: DataType, elements: impl Iterator<Item = u64>) -> Self {
        let mut cycle = Vec::new();
        elements.for_each(|bits| cycle.extend_from_slice(&bits.to_le_bytes()[..data_type.size()]));
        Self { cycle: cycle.into(), phase: 0 }
    }

    pub fn skip(&self, bytes: usize) -> Self {
        Self { cycle: self.cycle.clone(), phase: (self.phase + bytes) % self.cycle.len() }
    }

    /// Content that differs from this in every bit.
    pub fn inverted(&self) -> Self {
        Self { cycle: self.cycle.iter().map(|byte| !byte).collect(), phase: self.phase }
    }

    pub fn write(&self, buffer: &mut [u8]) {
        let (head, rest) = buffer.split_at_mut(buffer.len().min(self.cycle.len() - self.phase));
        head.copy_from_slice(&self.cycle[self.phase..][..head.len()]);
        for run in rest.chunks_mut(self.cycle.len()) {
            run.copy_from_slice(&self.cycle[..run.len()]);
        }
    }

    /// The offset of the first byte of `buffer` that is not this content's.
    pub fn first_difference(&self, buffer: &[u8]) -> Option<usize> {
        let (head, rest) = buffer.split_at(buffer.len().min(self.cycle.len() - self.phase));
        if self.cycle[self.phase..].starts_with(head)
            && rest.chunks(self.cycle.len()).all(|run| self.cycle.starts_with(run))
        {
            return None;
        }
        let expected = self.cycle.iter().cycle().skip(self.phase);
        buffer.iter().zip(expected).position(|(got, expected)| got != expected)
    }
}

/// Every source's input to a reduction.
pub struct Operands {
    data_type: DataType,
    /// Each source's, for a pre-multiplied sum.
    pub factors: Vec<u64>,
    /// Column after column.
    elements: Vec<u64>,
}

impl Operands {
    /// At most `count` elements of each source will be used.
    pub fn new(
        data: Data,
        data_type: DataType,
        op: Op,
        sources: usize,
        count: usize,
        seed: Seed,
    ) -> Self {
        let mut rng = seed.rng();
        let factors = data.factors(data_type, op, sources, &mut rng);
        let mut elements = vec![0; sources * count.clamp(1, PERIOD_ELEMENTS)];
        for column in elements.chunks_mut(sources) {
            data.fill(data_type, op, &factors, column, &mut rng);
        }
        Self { data_type, factors, elements }
    }

    pub fn input(&self, source: usize) -> Content {
        self.map(|column| column[source])
    }

    /// One element for each column.
    pub fn map(&self, element: impl FnMut(&[u64]) -> u64) -> Content {
        Content::of_elements(self.data_type, self.elements.chunks(self.factors.len()).map(element))
    }
}
