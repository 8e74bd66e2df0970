//! Each thread's open group.

mod batch;
mod calls;
mod joining;
mod local;

use std::cell::{Cell, RefCell};

pub use batch::{Batch, Cut, Split};
pub use joining::Join;
pub use local::LocalReduction;

use crate::enums::anycclResult_t::{self, anycclInvalidUsage};
use crate::failure::{Failure, Result, guard, guard_with};
use crate::pointers::Out;
use crate::request::Request;

#[derive(Default)]
struct Group {
    batch: Batch,
    refusal: Option<Failure>,
}

thread_local! {
    /// Apart from the rest, and with no destructor, so that an ungrouped call pays one plain read.
    static DEPTH: Cell<usize> = const { Cell::new(0) };
    static GROUP: RefCell<Group> = RefCell::default();
}

#[inline(always)]
pub fn is_open() -> bool {
    DEPTH.get() > 0
}

/// Adds work to the open group. With none open, runs it now.
pub fn include(add: impl FnOnce(&mut Batch)) -> Result<()> {
    if is_open() {
        return with_group(|group| add(&mut group.batch));
    }
    let mut batch = Batch::default();
    add(&mut batch);
    batch.run()
}

/// Checks a call and lists it in the open group. The caller hears of a refusal now, not at the end.
#[inline(never)]
pub fn defer(request: &Request<'_>) -> Result<()> {
    // The check may block or log, so the group is not borrowed meanwhile.
    let mut calls = with_group(|group| group.batch.calls.take())?.unwrap_or_default();
    let added = calls.add(request);
    with_group(|group| group.batch.calls = Some(calls)).and(added)
}

/// As [`guard`], for an export that a group defers. Its failure is the group's too.
#[inline(always)]
pub fn guard_member(name: &str, body: impl FnOnce() -> Result<()>) -> anycclResult_t {
    guard_with(name, spoil, body)
}

#[cold]
fn spoil(failure: &Failure) {
    if is_open() {
        // If the group is out of reach, ending it fails anyway.
        let _ = with_group(|group| _ = group.refusal.get_or_insert_with(|| failure.clone()));
    }
}

#[inline(always)]
fn with_group<T>(change: impl FnOnce(&mut Group) -> T) -> Result<T> {
    (GROUP.try_with(|group| change(&mut group.borrow_mut())))
        .map_err(|_| Failure::new(anycclInvalidUsage, "a thread that is exiting has no group"))
}

/// Opens a group on this thread. Groups nest, and only the outermost end does anything.
#[unsafe(no_mangle)]
pub extern "C" fn anycclGroupStart() -> anycclResult_t {
    guard("anycclGroupStart", || {
        DEPTH.set(DEPTH.get() + 1);
        Ok(())
    })
}

/// Makes the group's calls: splits and shrinks first, then the rest together. It blocks until they
/// are done if any has a NULL stream, and until new communicators are ready.
///
/// If a call was refused, it makes none of them and returns that call's error. Whatever it returns,
/// the group is closed.
#[unsafe(no_mangle)]
pub extern "C" fn anycclGroupEnd() -> anycclResult_t {
    guard("anycclGroupEnd", || match leave()? {
        Some(Group { mut batch, refusal: None }) => {
            let outcome = batch.run();
            if let Some(mut calls) = batch.calls {
                calls.clear();
                let _ = with_group(|next| _ = next.batch.calls.get_or_insert(calls));
            }
            outcome
        }
        Some(Group { batch, refusal: Some(refusal) }) => batch.refuse(refusal),
        None => Ok(()),
    })
}

/// Takes the place of anycclGroupEnd, and makes none of the group's calls. A group around this one
/// is cancelled too: its end returns anycclInvalidUsage.
#[unsafe(no_mangle)]
pub extern "C" fn anycclGroupCancel() -> anycclResult_t {
    guard("anycclGroupCancel", || {
        drop(leave()?);
        spoil(&Failure::new(anycclInvalidUsage, "an inner group was cancelled"));
        Ok(())
    })
}

/// Takes the place of anycclGroupEnd, and makes none of the group's calls. It gives the time that they
/// would take one after another by the cost model, whose speeds are assumed and not measured. With
/// several ranks that is the slowest one's. An inner group is only closed, and gives 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclGroupEstimateEnd(seconds: *mut f64) -> anycclResult_t {
    guard("anycclGroupEstimateEnd", || {
        let Group { batch, refusal } = leave()?.unwrap_or_default();
        // SAFETY: the header's contract.
        let out = unsafe { Out::new(seconds, "seconds") }?;
        out.set(refusal.map_or_else(|| batch.estimate(), Err)?.as_secs_f64());
        Ok(())
    })
}

/// Closes one level, and gives the group if that was the outermost.
#[inline(always)]
fn leave() -> Result<Option<Group>> {
    let Some(depth) = DEPTH.get().checked_sub(1) else {
        return Err(Failure::new(anycclInvalidUsage, "this thread has no open group"));
    };
    DEPTH.set(depth);
    (depth == 0).then(|| with_group(std::mem::take)).transpose()
}
