//! Rings for the many links of one pair of ranks, cut from files that each hold several.
//!
//! A file starts with its links' headers, side by side, which are all that an idle link touches. Most
//! links thus cost no file, no mapping and no page table of their own. The rings of a link that has
//! been open are never used again, so nothing that a failed peer writes late can reach another link.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};

use anyccl_os::{Pages, lock, withhold};
use serde::{Deserialize, Serialize};

use crate::{Segment, SlotSize};

/// Their headers fill five pages exactly.
const LINKS_IN_FILE: u8 = 8;

/// Where a link's rings lie in the files of the rank that has dialed.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ArenaPlace {
    file: u64,
    links: u8,
    index: u8,
}

/// Rings to offer to the peer, which needs their place and their file.
#[derive(Debug)]
pub struct ArenaRings {
    /// This rank's mapping.
    pub segment: Arc<Segment>,
    /// Where they lie.
    pub place: ArenaPlace,
    /// What they lie in.
    pub file: Arc<OwnedFd>,
}

/// One rank's end of it. All its links have slots of one size.
#[derive(Debug, Default)]
pub struct Arena(Mutex<State>);

#[derive(Debug, Default)]
struct State {
    /// This rank's latest file, and the next place in it.
    own: Option<(Arc<Pages>, Arc<OwnedFd>, ArenaPlace)>,
    declined: Vec<ArenaRings>,
    /// The peer's latest file.
    peers: Option<(u64, Arc<Pages>)>,
}

impl Arena {
    /// Rings for a link that this rank dials.
    pub fn allocate(&self, size: SlotSize) -> io::Result<ArenaRings> {
        let State { own, declined, .. } = &mut *lock(&self.0);
        if let Some(rings) = declined.pop() {
            rings.segment.reopen();
            return Ok(rings);
        }
        let (pages, file, next) = match own {
            Some(own) if own.2.index < own.2.links => own,
            _ => {
                let number = own.as_ref().map_or(0, |(.., last)| last.file + 1);
                let create = |links: u8| {
                    let bytes = Segment::bytes_of_compact(size, links.into());
                    let (pages, file) = Pages::shared("anyccl-link", bytes)?;
                    let place = ArenaPlace { file: number, links, index: 0 };
                    io::Result::Ok((Arc::new(pages), Arc::new(withhold(|| Ok(file))?), place))
                };
                // A limit on the size of files or on address space may allow no more than one.
                own.insert(create(LINKS_IN_FILE).or_else(|_| create(1))?)
            }
        };
        let place = *next;
        let segment =
            Segment::compact(pages.clone(), size, place.links.into(), place.index.into())?;
        next.index += 1;
        Ok(ArenaRings { segment: segment.initialised(), place, file: file.clone() })
    }

    /// Takes back rings that the peer has declined without attaching them, and that no link has.
    pub fn give_back(&self, rings: ArenaRings) {
        lock(&self.0).declined.push(rings);
    }

    /// The rings that the peer has offered.
    pub fn attach(
        &self,
        size: SlotSize,
        place: ArenaPlace,
        file: Option<BorrowedFd<'_>>,
    ) -> io::Result<Arc<Segment>> {
        let (_, pages) = match &mut lock(&self.0).peers {
            Some(known) if known.0 == place.file => known.clone(),
            latest => {
                let bytes = Segment::bytes_of_compact(size, place.links.into());
                latest.insert((place.file, Arc::new(Segment::map_peers(file, bytes)?))).clone()
            }
        };
        Segment::compact(pages, size, place.links.into(), place.index.into()).map(Arc::new)
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;

    use super::*;

    const SIZE: SlotSize = SlotSize::FOR_CPUS;

    #[test]
    fn a_place_outside_its_file_is_refused() {
        let (rings, peer) = (Arena::default().allocate(SIZE).unwrap(), Arena::default());
        let attach = |place| peer.attach(SIZE, place, Some(rings.file.as_fd()));
        for _before_and_after_it_is_mapped in 0..2 {
            assert!(attach(ArenaPlace { index: LINKS_IN_FILE, ..rings.place }).is_err());
            assert!(attach(ArenaPlace { links: 9, index: 8, ..rings.place }).is_err());
            attach(rings.place).unwrap();
        }
    }

    #[test]
    fn payloads_are_freed_when_both_ends_have_gone() {
        let ArenaRings { segment, place, file } = Arena::default().allocate(SIZE).unwrap();
        let attached = Arena::default().attach(SIZE, place, Some(file.as_fd())).unwrap();
        let blocks = || rustix::fs::fstat(&file).unwrap().st_blocks;
        let idle = blocks();
        // SAFETY: the slot has this many bytes, and nothing else uses it.
        unsafe { segment.ring(1).payload(7, SIZE.bytes()).write_bytes(1, SIZE.bytes()) };
        drop(segment);
        assert!(blocks() > idle);
        drop(attached);
        assert_eq!(blocks(), idle);
    }
}
