//! Copies and memsets. Each waits wherever "API synchronization behavior" says that it may.

use emulated_machine::{AccessError, Kind, Span, violation};

use crate::call_name::call_in_progress;
use crate::capture;
use crate::context::Context;
use crate::driver::machine;
use crate::error::{Error, Result, require};
use crate::memory::{check_exporter, reach, refuse};
use crate::stream::{self, Stream};

/// What a call's name says of one of its addresses.
#[derive(Clone, Copy, PartialEq)]
pub enum Declared {
    Any,
    Host,
    Device,
}

/// One end of a copy.
enum Side {
    Known(Span),
    Pageable(usize),
    /// What a pageable source held when the call was made.
    Staged(Vec<u8>),
}

impl Side {
    fn new(address: usize, bytes: usize, declared: Declared) -> Result<Self> {
        let side = match machine().memory.span(address, bytes) {
            Ok(span) => Self::Known(span),
            Err(AccessError::Pageable(1..)) if declared != Declared::Device => {
                Self::Pageable(address)
            }
            Err(error) => return Err(refuse(error)),
        };
        require(declared != Declared::Host || side.is_host(), Error::INVALID_VALUE)?;
        Ok(side)
    }

    fn is_host(&self) -> bool {
        self.device().is_none()
    }

    fn device(&self) -> Option<usize> {
        let Self::Known(span) = self else { return None };
        span.region.kind.device()
    }

    /// Whether it is on another device, which `context` has no mapping of.
    fn is_remote(&self, context: &Context) -> bool {
        let Self::Known(Span { region, .. }) = self else { return false };
        match region.kind {
            Kind::Device(home) | Kind::Imported(home) => {
                home != context.device && !context.reaches(region.owner)
            }
            Kind::Pinned | Kind::Registered => false,
        }
    }

    /// The driver stages a copy of memory that is not mapped, which then cannot go astray.
    fn reached_by(self, context: &Context) -> Self {
        match (self.is_remote(context), self) {
            (false, Self::Known(span)) => {
                Self::Known(machine().memory.as_reached_by(context.device, span))
            }
            (_, side) => side,
        }
    }

    fn transfer(&self, bytes: usize, call: &str) -> *mut u8 {
        let pointer = match self {
            Self::Known(span) => {
                check_exporter(&span.region, call);
                return span.transfer(call);
            }
            Self::Pageable(address) => *address as *mut u8,
            Self::Staged(bytes) => bytes.as_ptr().cast_mut(),
        };
        machine().ledger.count_host_bytes(bytes);
        pointer
    }
}

/// With no `stream`, it is the synchronous form.
///
/// # Safety
///
/// An address that the driver does not know is `bytes` of the host's memory.
pub unsafe fn copy(
    to: (usize, Declared),
    from: (usize, Declared),
    bytes: usize,
    stream: Option<usize>,
) -> Result {
    // SAFETY: The caller's promise, which for a graph holds at every replay.
    let enqueue = move |on: &Stream| unsafe { copy_on(on, to, from, bytes, stream.is_some()) };
    capture::submit(stream.unwrap_or(stream::NULL), enqueue)
}

/// # Safety
///
/// As for the driver's own copies.
unsafe fn copy_on(
    stream: &Stream,
    (destination, to): (usize, Declared),
    (source, from): (usize, Declared),
    bytes: usize,
    is_async: bool,
) -> Result {
    let call = call_in_progress();
    if bytes == 0 {
        return Ok(());
    }
    let (to, mut from) = (Side::new(destination, bytes, to)?, Side::new(source, bytes, from)?);
    if destination.abs_diff(source) < bytes {
        violation(format!("{call}: {bytes} bytes at {source:#x} and {destination:#x} overlap"));
    }
    let waits = match (&from, &to) {
        _ if from.is_host() && to.is_host() => true,
        (_, Side::Pageable(_)) => true,
        (Side::Pageable(_), _) => {
            stream.synchronize()?;
            // SAFETY: The caller's promise.
            let staged = unsafe { std::slice::from_raw_parts(source as *const u8, bytes) };
            from = Side::Staged(staged.to_vec());
            false
        }
        _ => !is_async && (from.is_host() || to.is_host()),
    };
    let is_remote = from.is_remote(&stream.context) || to.is_remote(&stream.context);
    let crosses_host = is_remote && !from.is_host() && !to.is_host();
    let (to, from) = (to.reached_by(&stream.context), from.reached_by(&stream.context));
    stream.run(move || {
        if crosses_host {
            machine().ledger.count_host_bytes(2 * bytes);
        }
        if let Some((from, to)) = from.device().zip(to.device()).filter(|(from, to)| from != to) {
            machine().ledger.count_link_bytes(from, to, bytes as u64);
        }
        // SAFETY: Each side is `bytes` long, and the call waits if one is the application's own.
        unsafe { from.transfer(bytes, call).copy_to(to.transfer(bytes, call), bytes) };
    });
    if waits { stream.synchronize() } else { Ok(()) }
}

/// With no `stream`, it is the synchronous form, which waits only for host memory.
pub fn fill<T: Copy + Send + Sync + 'static>(
    address: usize,
    value: T,
    count: usize,
    stream: Option<usize>,
) -> Result {
    let enqueue = move |on: &Stream| fill_on(on, address, value, count, stream.is_some());
    capture::submit(stream.unwrap_or(stream::NULL), enqueue)
}

fn fill_on<T: Copy + Send + 'static>(
    stream: &Stream,
    address: usize,
    value: T,
    count: usize,
    is_async: bool,
) -> Result {
    let call = call_in_progress();
    if count == 0 {
        return Ok(());
    }
    require(address.is_multiple_of(size_of::<T>()), Error::INVALID_VALUE)?;
    let bytes = count.saturating_mul(size_of::<T>());
    let span = reach(&stream.context, address, bytes).map_err(refuse)?;
    let waits = !is_async && span.region.kind.device().is_none();
    stream.run(move || {
        check_exporter(&span.region, call);
        // SAFETY: The span is aligned, and holds `count` values.
        unsafe { std::slice::from_raw_parts_mut(span.transfer(call).cast(), count) }.fill(value);
    });
    if waits { stream.synchronize() } else { Ok(()) }
}
