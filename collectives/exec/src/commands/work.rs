//! One copy, fold or quantized copy, which either the CPU or the device can do.

use anyccl_hal::{
    DataType, Device, HostKernels, QuantizedCopy, Reduction, Result, Sink, StreamHandle,
};
use smallvec::SmallVec;

use crate::device::copy_as_fold;

/// What work does with its sources. Only a fold has several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Copy,
    Fold(Reduction),
    Quantize(QuantizedCopy),
}

/// Its addresses are those of whoever is to do it.
#[derive(Debug)]
pub struct Work {
    pub operation: Operation,
    pub sources: SmallVec<[*const u8; 2]>,
    pub destinations: SmallVec<[*mut u8; 2]>,
    /// Of each end that is not quantized.
    pub bytes: usize,
}

// SAFETY: it only holds the pointers; whoever does it vouches for them.
unsafe impl Send for Work {}

impl Work {
    pub fn copy(
        source: *const u8,
        destinations: impl IntoIterator<Item = *mut u8>,
        bytes: usize,
    ) -> Self {
        let destinations = destinations.into_iter().collect();
        Self {
            operation: Operation::Copy,
            sources: [source].into_iter().collect(),
            destinations,
            bytes,
        }
    }

    /// # Safety
    ///
    /// The CPU reaches its ends, which are identical or apart, and nothing else uses them meanwhile.
    pub unsafe fn run(&self, kernels: &dyn HostKernels) {
        let sinks: SmallVec<[_; 8]> = self.destinations.iter().copied().map(Sink::cached).collect();
        // SAFETY: the caller's promise.
        unsafe {
            match &self.operation {
                Operation::Copy => kernels.copy(self.sources[0], &sinks, self.bytes),
                Operation::Fold(how) => {
                    kernels.reduce(how, &self.sources, &sinks, self.count(how.data_type));
                }
                Operation::Quantize(how) => {
                    let count = self.count(how.quantization.data_type());
                    kernels.quantize(how, self.sources[0], &sinks, count);
                }
            }
        }
    }

    /// # Safety
    ///
    /// As for [`Device::reduce`]. A copy's source is not among its destinations.
    pub unsafe fn queue(&self, device: &dyn Device, stream: StreamHandle) -> Result<()> {
        let how = match (self.operation, &self.destinations[..]) {
            (Operation::Copy, &[only]) => {
                // SAFETY: the caller's promise.
                return unsafe { device.copy(only, self.sources[0], self.bytes, stream) };
            }
            (Operation::Copy, _) => {
                let destinations = self.destinations.iter().map(|ptr| ptr.addr());
                copy_as_fold(self.bytes, destinations.chain([self.sources[0].addr()]))
            }
            (Operation::Fold(how), _) => how,
            (Operation::Quantize(how), destinations) => {
                let count = self.count(how.quantization.data_type());
                // SAFETY: the caller's promise. Pieces are not empty, and payloads are aligned.
                return unsafe {
                    device.quantize(&how, self.sources[0], destinations, count, stream)
                };
            }
        };
        // SAFETY: the caller's promise.
        unsafe {
            device.reduce(
                &how,
                &self.sources,
                &self.destinations,
                self.count(how.data_type),
                stream,
            )
        }
    }

    fn count(&self, data_type: DataType) -> usize {
        self.bytes / data_type.size()
    }
}
