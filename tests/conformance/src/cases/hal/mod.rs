//! The promises of [`anyccl::hal::Device`], which each rank checks on its own device.

mod counters;
mod events;
mod kernels;
mod memory;
mod streams;

use anyccl::DataType;
use anyccl::hal::{self, StreamHandle};

use super::List;
use crate::problem::{Attempt, ensure_eq};
use crate::rig::{Content, Counter, Image, Place, Rig, Span, linger};

/// Cases with no parameters, by name.
type Table = &'static [(&'static str, fn(&mut Rig) -> Attempt)];

pub(super) fn add(list: &mut List<'_>) {
    for (group, table) in [
        ("memory", memory::CASES),
        ("stream", streams::CASES),
        ("event", events::CASES),
        ("counter", counters::CASES),
    ] {
        for &(name, body) in table {
            list.add(format!("hal/{group}/{name}"), move |rig, _| body(rig));
        }
    }
    counters::add(list);
    kernels::add(list);
}

/// Bytes that go from pinned memory to the device and back. They arrive only if both copies run,
/// and in order.
struct Relay {
    source: Span,
    middle: Span,
    end: Span,
}

impl Relay {
    /// Enough that a copy takes a while.
    const BYTES: usize = 300_007;

    fn new(rig: &mut Rig) -> Attempt<Self> {
        let content = Content::random(rig.own_seed(), Self::BYTES);
        let relay = Self {
            source: holding(rig, &content, Self::BYTES, Place::Pinned)?,
            middle: expecting(rig, &content, Self::BYTES, Place::Device)?,
            end: expecting(rig, &content, Self::BYTES, Place::Pinned)?,
        };
        rig.settle().map(|()| relay)
    }

    fn first_leg(&self, rig: &Rig, stream: StreamHandle) -> hal::Result<()> {
        rig.copy(self.middle.ptr(), self.source.ptr(), Self::BYTES, stream)
    }

    fn second_leg(&self, rig: &Rig, stream: StreamHandle) -> hal::Result<()> {
        rig.copy(self.end.ptr(), self.middle.ptr(), Self::BYTES, stream)
    }

    fn both_legs(&self, rig: &Rig, stream: StreamHandle) -> hal::Result<()> {
        self.first_leg(rig, stream).and_then(|()| self.second_leg(rig, stream))
    }

    fn has_arrived(&self, rig: &Rig) -> Attempt {
        rig.check_now(self.end)
    }
}

/// A buffer that holds `content` and must keep it.
fn holding(rig: &mut Rig, content: &Content, bytes: usize, place: Place) -> Attempt<Span> {
    let mut image = Image::new("source", DataType::U8, bytes, 0, rig.own_seed());
    image.input(0, bytes, content);
    rig.place(image, place)
}

/// A poisoned buffer that must come to hold `content`.
fn expecting(rig: &mut Rig, content: &Content, bytes: usize, place: Place) -> Attempt<Span> {
    let mut image = Image::new("destination", DataType::U8, bytes, 0, rig.own_seed());
    image.output(0, bytes, Some(content));
    rig.place(image, place)
}

/// Checks that a stream does not reach its [mark](Rig::mark).
fn stays_held(mark: Counter, by: &str) -> Attempt {
    linger();
    ensure_eq!(mark.load(), 0, "a counter that is signalled behind {by}");
    Ok(())
}
