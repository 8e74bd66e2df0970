//! Going on after a failure.

use std::ffi::{c_char, c_int};

use crate::communicator::anycclComm_t;
use crate::config::{self, anycclConfig_t};
use crate::enums::anycclResult_t;
use crate::failure::{Failure, Result, guard};
use crate::group::{self, Cut, Split, guard_member};
use crate::handle::Lease;
use crate::pointers::{self, Out, non_negative};

/// A shrink that leaves the parent as it is.
pub const ANYCCL_SHRINK_DEFAULT: c_int = 0;

/// A shrink that first ends the parent's calls with anycclAborted. Its handle stays valid.
pub const ANYCCL_SHRINK_ABORT: c_int = 1;

/// A shrink that goes on without a majority, if all its members pass this. Both sides of a broken
/// network may then go on. It may be combined with ANYCCL_SHRINK_ABORT.
pub const ANYCCL_SHRINK_MINORITY: c_int = 2;

/// Gives the ranks that the error which has failed `comm` blames, in order, and how many there are:
/// none if there is no error, or if it is this rank's own. `ranks` has room for anycclCommCount.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclCommGuiltyRanks(
    comm: anycclComm_t,
    ranks: *mut c_int,
    count: *mut c_int,
) -> anycclResult_t {
    guard("anycclCommGuiltyRanks", || {
        // SAFETY: the header's contract.
        let (comm, out) = unsafe { (Lease::of(comm)?, Out::new(count, "count")?) };
        let mut guilty = comm.inner.guilty_ranks();
        // The list may have come from a peer.
        guilty.truncate(comm.inner.size());
        // SAFETY: the header's contract.
        unsafe { write_ranks(&guilty, ranks) }.map(|()| out.set(guilty.len() as c_int))
    })
}

/// Writes the flight recorder, for people to read: after a failure, a table of where every rank
/// was; and at any time, this rank's last calls.
///
/// As with snprintf, `text` gets at most `capacity` bytes, the last of them 0, and may be NULL if
/// that is none. `length`, unless NULL, gets the whole report's length without the 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclCommReport(
    comm: anycclComm_t,
    text: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> anycclResult_t {
    guard("anycclCommReport", || {
        // SAFETY: the header's contract.
        let report = unsafe { Lease::of(comm) }?.inner.report();
        if let Some(room) = capacity.checked_sub(1) {
            let (text, len) = (pointers::required(text, "text")?, report.len().min(room));
            // SAFETY: the header's contract, and `len` is less than the capacity.
            unsafe {
                text.as_ptr().copy_from_nonoverlapping(report.as_ptr().cast(), len);
                text.add(len).write(0);
            }
        }
        if !length.is_null() {
            // SAFETY: the header's contract.
            unsafe { Out::new(length, "length") }?.set(report.len());
        }
        Ok(())
    })
}

/// Makes a communicator of the ranks that are left, in their order in `comm`, which may be sound or
/// failed. Inside a group it acts as anycclCommSplit does, except that a shrink that has succeeded
/// gives its communicator even if the group fails. An abort does not end it.
///
/// It leaves out the ranks that have died or given up `comm`, and those in any rank's list, which
/// need not call it and get an error if they do. An empty list may be NULL. Every other rank must
/// call it, and all get the same members even if more ranks die meanwhile. It fails unless most of
/// the ranks that are not known to be gone answer, or half of them with the lowest.
///
/// The new communicator is independent of `comm`, from which it takes whatever `config` leaves
/// unset.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclCommShrink(
    comm: anycclComm_t,
    excludeRanksList: *const c_int,
    excludeRanksCount: c_int,
    newcomm: *mut anycclComm_t,
    config: *const anycclConfig_t,
    shrinkFlags: c_int,
) -> anycclResult_t {
    guard_member("anycclCommShrink", || {
        // SAFETY: the header's contract.
        let (out, parent) = unsafe { (Out::cleared(newcomm, "newcomm")?, Lease::of(comm)?) };
        // SAFETY: the header's contract.
        let config = unsafe { config::read(config) }?;
        let listed = match non_negative(excludeRanksCount, "excludeRanksCount")? {
            0 => &[],
            // SAFETY: the header's contract.
            count => unsafe { pointers::array(excludeRanksList, count, "excludeRanksList") }?,
        };
        let size = parent.inner.size();
        let checked = |&rank| {
            usize::try_from(rank).ok().filter(|&rank| rank < size).ok_or_else(|| {
                Failure::invalid(format_args!("cannot exclude rank {rank}: there are {size} ranks"))
            })
        };
        let exclude = listed.iter().map(checked).collect::<Result<_>>()?;
        if shrinkFlags & !(ANYCCL_SHRINK_ABORT | ANYCCL_SHRINK_MINORITY) != ANYCCL_SHRINK_DEFAULT {
            return Err(Failure::invalid(format_args!(
                "shrinkFlags is {shrinkFlags}; expected ANYCCL_SHRINK_DEFAULT, or any of ANYCCL_SHRINK_ABORT and ANYCCL_SHRINK_MINORITY"
            )));
        }
        let config = config.shrink_minority(shrinkFlags & ANYCCL_SHRINK_MINORITY != 0);
        let cut = Cut::Without { exclude, abort_first: shrinkFlags & ANYCCL_SHRINK_ABORT != 0 };
        group::include(|batch| batch.splits.push(Split { parent, cut, config, out }))
    })
}

/// Gives each rank's number in the communicator that `comm` was shrunk or split from. With no
/// parent, each has its own. `ranks` has room for anycclCommCount of them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclCommParentRanks(
    comm: anycclComm_t,
    ranks: *mut c_int,
) -> anycclResult_t {
    // SAFETY: the header's contract.
    guard("anycclCommParentRanks", || unsafe {
        write_ranks(Lease::of(comm)?.inner.parent_ranks(), ranks)
    })
}

/// # Safety
///
/// `array` is null, or has room for `ranks`.
unsafe fn write_ranks(ranks: &[usize], array: *mut c_int) -> Result<()> {
    let array = pointers::required(array, "ranks")?;
    for (index, &rank) in ranks.iter().enumerate() {
        // SAFETY: the caller's promise.
        unsafe { array.add(index).write(rank as c_int) };
    }
    Ok(())
}
