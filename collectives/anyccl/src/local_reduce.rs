//! A reduction in which no other rank takes part.

use anyccl_hal::{Finish, Keyword, Location, Operator, Reduction};

use crate::check::reach::locate_for;
use crate::{DataType, Error, Result, Stream};

impl Stream {
    /// Queues the combining of `count` elements of `source` into those of `target`.
    ///
    /// # Safety
    ///
    /// The ranges stay valid and free of conflicting access until it has run.
    #[doc(hidden)]
    pub unsafe fn reduce_into(
        &self,
        target: *mut u8,
        source: *const u8,
        count: usize,
        (data_type, operator): (DataType, Operator),
    ) -> Result<()> {
        self.check_reduction(target, source, count, (data_type, operator))?;
        let (device, how) =
            (self.device().hal(), Reduction { data_type, operator, finish: Finish::Keep });
        // SAFETY: the caller's promise, and the check.
        let reduce =
            || unsafe { device.reduce(&how, &[target, source], &[target], count, self.handle()) };
        if count == 0 { Ok(()) } else { self.queue_for_program(|| Ok(reduce()?)) }
    }

    /// Gives the error with which that would be refused.
    #[doc(hidden)]
    pub fn check_reduction(
        &self,
        target: *mut u8,
        source: *const u8,
        count: usize,
        (data_type, operator): (DataType, Operator),
    ) -> Result<()> {
        Error::check_not_forked(self.origin)?;
        let (device, element, name) = (self.device().hal(), data_type.size(), data_type.name());
        let refuse = |why| Err(Error::InvalidArgument(why));
        if !operator.supports(data_type) {
            return refuse(format!("{} is not defined on {name}", operator.name()));
        }
        if !device.can_reduce(data_type) {
            return Err(Error::Unsupported(format!("the stream's device cannot reduce {name}")));
        }
        let fits = |bytes: &usize| target.addr().max(source.addr()).checked_add(*bytes).is_some();
        let Some(bytes) = count.checked_mul(element).filter(fits) else {
            return refuse("the size overflows the address space".into());
        };
        if bytes == 0 {
            return Ok(());
        }
        if target.addr().abs_diff(source.addr()) < bytes {
            return refuse("the buffers overlap".into());
        }
        for (which, start) in [("input", source), ("result", target)] {
            let problem = match locate_for(start, bytes, element, &self.ordered)? {
                Err(problem) => problem,
                Ok(Location::Host) if device.host_kernels().is_none() => {
                    "is in host memory that the device cannot reach".into()
                }
                Ok(_) if !start.addr().is_multiple_of(element) => {
                    format!("is not aligned to its {element}-byte elements")
                }
                Ok(_) => continue,
            };
            return refuse(format!("the {which} buffer {problem}"));
        }
        Ok(())
    }
}
