use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::link::header::{FORM, IN_COMMONS};
use crate::link::tests::{pair_with_spares, try_receive, try_send};
use crate::link::{Ends, Fingerprint, Receiver, Sender, Watch};

const RANKS: usize = 3;
const ROOMS: usize = RANKS;
const LEN: usize = 100;

/// A rank of a ring, with its links from the one behind and to the one ahead.
struct Rank {
    commons: Arc<Commons>,
    behind: Ends,
    ahead: Ends,
}

fn ring() -> Vec<Rank> {
    let (aheads, mut behinds): (Vec<_>, Vec<_>) = (0..RANKS).map(|_| pair_with_spares()).unzip();
    behinds.rotate_right(1);
    let join = |(rank, (mut ahead, mut behind)): (usize, (Ends, Ends))| {
        let commons = Commons::new(SlotSize::FOR_CPUS, RANKS, rank == 0);
        ahead.allow_parcels(&commons);
        behind.allow_parcels(&commons);
        Rank { commons, behind, ahead }
    };
    aheads.into_iter().zip(behinds).enumerate().map(join).collect()
}

/// Sends `value` in each byte, or else what `from` has next plus one. If the link had room, says
/// whether the message went as a parcel.
fn try_send_parcel(sender: &mut Sender, from: Result<&mut Receiver, u8>) -> Option<bool> {
    let watch = &mut Watch::default();
    let slot = sender.reserve(LEN, watch).unwrap()?;
    // SAFETY: a message is read before its release, and written where there is room for it.
    unsafe {
        let (bytes, parcel) = match from {
            Ok(receiver) => {
                let payload = receiver.peek(watch).unwrap()?.payload;
                let bytes = payload.cast::<[u8; LEN]>().read().map(|byte| byte.wrapping_add(1));
                let (received, parcel) =
                    (receiver.parcel(), sender.reserve_parcel(receiver.parcel()));
                assert_eq!(received.is_some(), parcel == Some(payload.cast_mut()));
                assert!(received.is_none() || !sender.writes_into_readers_cache());
                receiver.let_go();
                receiver.release().unwrap();
                (bytes, parcel)
            }
            Err(value) => ([value; LEN], sender.reserve_parcel(None)),
        };
        parcel.unwrap_or(slot).cast::<[u8; LEN]>().write(bytes);
        sender.publish(LEN, &Fingerprint::default(), watch).unwrap();
        Some(parcel.is_some())
    }
}

impl Rank {
    fn start(&mut self, value: u8) -> Option<bool> {
        try_send_parcel(&mut self.ahead.sender, Err(value))
    }

    fn pass_on(&mut self) -> Option<bool> {
        try_send_parcel(&mut self.ahead.sender, Ok(&mut self.behind.receiver))
    }

    fn finish(&mut self) -> Result<Option<Vec<u8>>, LinkError> {
        Ok(try_receive(&mut self.behind.receiver)?.map(|(_, bytes)| bytes))
    }

    fn free_rooms(&self) -> usize {
        std::iter::from_fn(|| self.commons.take()).count()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_room_is_never_shared_or_lost(seed: u64) {
        let (mut ranks, mut rng) = (ring(), fastrand::Rng::with_seed(seed));
        let mut due = vec![VecDeque::new(); RANKS];
        for _ in 0..2000 {
            let (rank, value) = (rng.usize(..RANKS), rng.u8(..));
            let sent = match rng.u8(..3) {
                0 => ranks[rank].start(value).map(|_| value),
                1 => ranks[rank].pass_on().map(|_| u8::wrapping_add(due[rank].pop_front().unwrap(), 1)),
                _ => {
                    let expected = due[rank].pop_front().map(|value| vec![value; LEN]);
                    prop_assert_eq!(ranks[rank].finish(), Ok(expected));
                    None
                }
            };
            due[(rank + 1) % RANKS].extend(sent);
        }
        for rank in &mut ranks {
            while rank.finish().unwrap().is_some() {}
        }
        prop_assert_eq!(ranks[0].free_rooms(), ROOMS);
    }
}

#[test]
fn the_commons_spreads_with_its_parcels_and_outlives_its_founder() {
    let mut ranks = ring();
    assert_eq!(ranks[2].start(0), Some(false));
    assert_eq!(ranks[0].start(7), Some(true));
    drop(ranks.remove(0));
    assert_eq!(ranks[0].pass_on(), Some(true));
    assert_eq!(ranks[1].finish(), Ok(Some(vec![8; LEN])));
    assert_eq!(ranks[1].free_rooms(), ROOMS);
}

#[test]
fn with_every_room_taken_a_message_goes_in_its_slot() {
    let mut ranks = ring();
    for number in 0..=ROOMS {
        assert_eq!(ranks[0].start(number as u8), Some(number < ROOMS));
    }
    for number in 0..=ROOMS {
        assert_eq!(ranks[1].finish(), Ok(Some(vec![number as u8; LEN])));
    }
}

#[test]
fn a_rank_prefers_the_room_that_it_has_just_freed() {
    let commons = Commons::new(SlotSize::FOR_CPUS, 1000, true);
    let rooms: Vec<_> = std::iter::from_fn(|| commons.take()).collect();
    assert_eq!(rooms, Vec::from_iter((0..64).map(|room| (Parcel(room), false))));
    [5, 63].into_iter().for_each(|room| commons.free(Parcel(room)));
    assert_eq!(
        [commons.take(), commons.take()],
        [Some((Parcel(63), true)), Some((Parcel(5), false))]
    );
}

#[test]
fn threads_never_hold_one_room_at_once() {
    let commons = Commons::new(SlotSize::FOR_CPUS, RANKS, true);
    let held = [const { AtomicU64::new(0) }; ROOMS];
    let borrow_often = || {
        for (parcel, _) in (0..100_000).filter_map(|_| commons.take()) {
            assert_eq!(held[parcel.0 as usize].swap(1, Ordering::Relaxed), 0);
            held[parcel.0 as usize].store(0, Ordering::Relaxed);
            commons.free(parcel);
        }
    };
    std::thread::scope(|scope| (0..=RANKS).for_each(|_| drop(scope.spawn(borrow_often))));
    assert_eq!(std::iter::from_fn(|| commons.take()).count(), ROOMS);
}

#[test]
fn a_room_is_freed_if_the_descriptor_cannot_be_passed() {
    let mut ranks = ring();
    drop(ranks.remove(1));
    assert_eq!(ranks[0].start(0), Some(false));
    assert_eq!(ranks[0].free_rooms(), ROOMS);
}

#[test]
fn a_parcel_with_no_such_room_or_no_descriptor_is_an_error() {
    let no_descriptor = LinkError::unmappable("too many open files?");
    for (room, error) in
        [(ROOMS, LinkError::Garbled), (127, LinkError::Garbled), (0, no_descriptor)]
    {
        let mut ranks = ring();
        let (sender, len) = (&mut ranks[0].ahead.sender, (IN_COMMONS + room) * FORM + LEN);
        assert!(try_send(sender, Fingerprint::default(), b""));
        // SAFETY: nobody is reading the slot.
        unsafe { sender.ring().write_header(0, len, &Fingerprint::default()) };
        assert_eq!(ranks[1].finish(), Err(error));
    }
}
