//! Who does a copy or a fold, and how the ends that it cannot reach get to it.

use anyccl_hal::{Device, Finish, MemoryKind, Reduction, Result};
use smallvec::SmallVec;

use super::work::{Operation, Work};
use crate::Resources;
use crate::device::{Address, Arena};

/// An op's work, in the order in which it is done.
#[derive(Debug, Default)]
pub struct Stages {
    /// The CPU copies in what the device cannot reach.
    pub before: Vec<Work>,
    pub device: Vec<Work>,
    /// The CPU copies out what the device cannot reach, or does the whole op.
    pub after: Vec<Work>,
    /// The device copies out what the CPU had to fold.
    pub device_again: Vec<Work>,
}

/// Deals the pieces of one op into its [`Stages`].
pub struct Stager<'a> {
    pub stages: Stages,
    pub bounce: &'a mut Arena,
    pub resources: &'a Resources,
}

impl Stager<'_> {
    /// `bytes` is the length of each end that is not quantized.
    pub fn add(
        &mut self,
        operation: Operation,
        sources: &[Address],
        destinations: &[Address],
        bytes: usize,
    ) -> Result<()> {
        let is_needed = |end: &&Address| operation != Operation::Copy || **end != sources[0];
        let destinations: Vec<_> = destinations.iter().filter(is_needed).copied().collect();
        if destinations.is_empty() {
            return Ok(());
        }
        let on_device = sources.iter().chain(&destinations).any(|end| end.is_device_only())
            && can_do(&**self.resources.device(), operation);
        // The other side fetches and delivers what the side that works cannot reach.
        let sides =
            |end: &Address| if on_device { (end.device, end.cpu) } else { (end.cpu, end.device) };
        let Stages { before, device, after, device_again } = &mut self.stages;
        let (fetches, works, deliveries) =
            if on_device { (before, device, after) } else { (device, after, device_again) };
        let allocate = |bytes| self.resources.allocate(bytes, MemoryKind::Pinned);
        let mut bounce = |bytes| self.bounce.take(bytes, allocate);

        let (source_bytes, plain, quantized_bytes) = match operation {
            Operation::Quantize(how) => {
                let quantized = how.quantization.quantized_bytes(bytes);
                let source = if how.is_source_plain { bytes } else { quantized };
                (source, how.plain_destinations, quantized)
            }
            _ => (bytes, destinations.len(), 0),
        };
        let mut work =
            Work { operation, sources: SmallVec::new(), destinations: SmallVec::new(), bytes };
        for (mut near, far) in sources.iter().map(sides) {
            if near.is_null() {
                near = bounce(source_bytes)?;
                fetches.push(Work::copy(far, [near], source_bytes));
            }
            work.sources.push(near);
        }
        let mut add_destinations = |work: &mut Work, ends: &[Address], bytes| -> Result<()> {
            let (far, near): (Vec<_>, Vec<_>) =
                ends.iter().map(sides).partition(|(near, _)| near.is_null());
            work.destinations.extend(near.into_iter().map(|(near, _)| near));
            if !far.is_empty() {
                let result = bounce(bytes)?;
                work.destinations.push(result);
                deliveries.push(Work::copy(result, far.into_iter().map(|(_, far)| far), bytes));
            }
            Ok(())
        };
        add_destinations(&mut work, &destinations[..plain], bytes)?;
        if let Operation::Quantize(how) = &mut work.operation {
            // Several may have come to share a bounce buffer.
            how.plain_destinations = work.destinations.len();
            add_destinations(&mut work, &destinations[plain..], quantized_bytes)?;
        }
        works.push(work);
        Ok(())
    }
}

fn can_do(device: &dyn Device, operation: Operation) -> bool {
    match operation {
        Operation::Copy => true,
        Operation::Fold(Reduction { data_type, finish, .. }) => {
            device.can_reduce(data_type)
                && (!matches!(finish, Finish::Average(_)) || device.can_average())
        }
        Operation::Quantize(how) => {
            device.can_reduce(how.quantization.data_type()) && device.can_quantize()
        }
    }
}
