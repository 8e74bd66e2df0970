//! Reserving addresses, and mapping device memory into them piece by piece.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::{Arc, Mutex};

use emulated_machine::{Kind, Live, Region, Resource, lock};

use crate::driver::machine;
use crate::error::{Error, Result, require};
use crate::out::Out;
use crate::physical::{self, GRANULARITY, Location, Physical, check_size};

/// The owner of a piece, which belongs to no context.
pub const NO_CONTEXT: usize = 0;

const READ_WRITE: u32 = 3;

#[repr(C)]
pub struct Access {
    location: Location,
    flags: u32,
}

struct Piece {
    handle: usize,
    physical: Arc<Physical>,
    /// A bit for each device that may use it.
    access: u64,
}

/// By start, with their ends.
static RESERVATIONS: Mutex<BTreeMap<usize, (usize, Live)>> = Mutex::new(BTreeMap::new());
/// By their regions' ids.
static PIECES: Mutex<BTreeMap<u64, Piece>> = Mutex::new(BTreeMap::new());

pub fn reservation_of(address: usize) -> Option<Range<usize>> {
    let reservations = lock(&RESERVATIONS);
    let (&start, &(end, _)) = reservations.range(..=address).next_back()?;
    (address < end).then_some(start..end)
}

pub fn has_access(piece: &Region, device: usize) -> bool {
    lock(&PIECES).get(&piece.id).is_some_and(|piece| piece.access >> device & 1 == 1)
}

/// How a region may be exported, if it is a piece.
pub fn handle_types(region: &Region) -> Option<u32> {
    lock(&PIECES).get(&region.id).map(|piece| piece.physical.handle_types)
}

pub fn reserve(out: Out<usize>, bytes: usize, alignment: usize) -> Result {
    check_size(bytes)?;
    require(alignment == 0 || alignment.is_power_of_two(), Error::INVALID_VALUE)?;
    out.fill(|| {
        let start = machine().memory.reserve(bytes, alignment.max(GRANULARITY))?;
        let live = machine().ledger.track(Resource::Reservation, format!("Reservation {start:#x}"));
        lock(&RESERVATIONS).insert(start, (start + bytes, live));
        Ok(start)
    })
}

fn is_unmapped(range: Range<usize>) -> bool {
    range.step_by(GRANULARITY).all(|address| machine().memory.find(address).is_none())
}

pub fn unreserve(address: usize, bytes: usize) -> Result {
    let room = reservation_of(address).filter(|room| room.start == address && room.len() == bytes);
    require(room.is_some_and(is_unmapped), Error::INVALID_VALUE)?;
    lock(&RESERVATIONS).remove(&address);
    machine().memory.unreserve(address);
    Ok(())
}

pub fn map(address: usize, bytes: usize, offset: usize, handle: usize) -> Result {
    let physical = physical::get(handle)?;
    let room = reservation_of(address).ok_or(Error::INVALID_VALUE)?;
    let fits = address.is_multiple_of(GRANULARITY) && bytes <= room.end - address;
    require(fits && offset == 0 && bytes == physical.bytes, Error::INVALID_VALUE)?;
    require(is_unmapped(address..address + bytes), Error::INVALID_VALUE)?;
    let kind = if physical.is_imported { Kind::Imported } else { Kind::Device };
    let region = machine().memory.map(physical.file.as_fd(), address, kind, NO_CONTEXT)?;
    lock(&PIECES).insert(region.id, Piece { handle, physical, access: 0 });
    Ok(())
}

pub fn retain_handle(out: Out<usize>, address: usize) -> Result {
    let region = machine().memory.find(address).ok_or(Error::INVALID_VALUE)?;
    let pieces = lock(&PIECES);
    out.fill(|| physical::retain(pieces.get(&region.id).ok_or(Error::INVALID_VALUE)?.handle))
}

/// The whole pieces that make up a range.
fn pieces(start: usize, bytes: usize) -> Result<Vec<Arc<Region>>> {
    let (mut pieces, mut done) = (Vec::new(), 0);
    while done < bytes {
        let starts_here =
            |it: &Arc<Region>| handle_types(it).is_some() && it.address == start + done;
        let piece = machine().memory.find(start + done).filter(starts_here);
        let piece = piece.ok_or(Error::INVALID_VALUE)?;
        done += piece.bytes;
        pieces.push(piece);
    }
    require(done == bytes, Error::INVALID_VALUE).map(|()| pieces)
}

pub fn set_access(address: usize, bytes: usize, access: Option<&Access>, count: usize) -> Result {
    let access = access.ok_or(Error::INVALID_VALUE)?;
    require(count == 1 && access.flags == READ_WRITE, Error::NOT_SUPPORTED)?;
    let device = access.location.device()?;
    for region in pieces(address, bytes)? {
        let is_near = |home| machine().settings.connected(device, home);
        require(region.kind.device().is_some_and(is_near), Error::INVALID_DEVICE)?;
        lock(&PIECES).entry(region.id).and_modify(|piece| piece.access |= 1 << device);
    }
    Ok(())
}

/// It waits for no work, so a kernel that still uses a piece is a violation.
pub fn unmap(address: usize, bytes: usize) -> Result {
    for region in pieces(address, bytes)? {
        machine().memory.release(&region);
        if let Some(piece) = lock(&PIECES).remove(&region.id) {
            physical::forget_if_unused(piece.handle, piece.physical);
        }
    }
    Ok(())
}
