use std::collections::VecDeque;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::link::tests::{message, shared_pair, try_receive, try_send};
use crate::payload::SLOT_BYTES;
use crate::ring::{FORM, IN_POOL};
use crate::{Fingerprint, Link, RING_DEPTH, Receiver, Sender, Watch};

const RANKS: usize = 3;
const BUFFERS: usize = RANKS * PER_RANK as usize;
const LEN: usize = SLOT_BYTES + 1;

/// A rank of a ring, with its links from the one behind and to the one ahead.
struct Rank {
    pool: Arc<NodePool>,
    behind: Link,
    ahead: Link,
}

fn ring() -> Vec<Rank> {
    let (aheads, mut behinds): (Vec<_>, Vec<_>) = (0..RANKS).map(|_| shared_pair()).unzip();
    behinds.rotate_right(1);
    let join = |(rank, (mut ahead, mut behind)): (u32, (Link, Link))| {
        let pool = NodePool::new(SlotSize::FOR_CPUS, rank, RANKS as u32);
        ahead.allow_indirect_payloads(Some(&pool));
        behind.allow_indirect_payloads(Some(&pool));
        Rank { pool, behind, ahead }
    };
    (0..).zip(aheads.into_iter().zip(behinds)).map(join).collect()
}

fn pair() -> (Link, Link) {
    let (mut a, mut b) = shared_pair();
    for (rank, link) in (0..).zip([&mut a, &mut b]) {
        link.allow_indirect_payloads(Some(&NodePool::new(SlotSize::FOR_CPUS, rank, 2)));
    }
    (a, b)
}

/// Sends `value` in each byte, or else what `from` has next plus one. If the link had a slot, gives
/// the place in the pool that it wrote, if it did.
fn try_send_on(sender: &mut Sender, from: Result<&mut Receiver, u8>) -> Option<Option<*mut u8>> {
    let watch = &mut Watch::default();
    let slot = sender.has_slot(watch).unwrap().then(|| sender.slot(LEN))?;
    // SAFETY: a message is read before its release, and written where it was prepared.
    unsafe {
        let (bytes, place) = match from {
            Ok(receiver) => {
                let payload = receiver.peek(watch).unwrap()?.payload;
                let bytes = payload.cast::<[u8; LEN]>().read().map(|byte| byte.wrapping_add(1));
                let was_in_pool = receiver.buffer().is_some();
                let place = sender.prepare(LEN, None, receiver.buffer()).unwrap();
                assert_eq!(was_in_pool, place == payload.cast_mut());
                receiver.release().unwrap();
                (bytes, place)
            }
            Err(value) => ([value; LEN], sender.prepare(LEN, None, &mut None).unwrap()),
        };
        place.cast::<[u8; LEN]>().write(bytes);
        sender.publish(LEN, &Fingerprint::default(), watch).unwrap();
        Some((place != slot).then_some(place))
    }
}

impl Rank {
    fn start(&mut self, value: u8) -> Option<bool> {
        try_send_on(&mut self.ahead.sender, Err(value)).map(|place| place.is_some())
    }

    fn pass_on(&mut self) -> Option<bool> {
        let sent = try_send_on(&mut self.ahead.sender, Ok(&mut self.behind.receiver));
        sent.map(|place| place.is_some())
    }

    fn finish(&mut self) -> Result<Option<Vec<u8>>, LinkError> {
        Ok(try_receive(&mut self.behind.receiver)?.map(|(_, bytes)| bytes))
    }

    fn take_all(&self) -> Vec<u32> {
        std::iter::from_fn(|| self.pool.take()).map(|buffer| buffer.0).collect()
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
    fn a_buffer_is_never_shared_or_lost(seed: u64) {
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
        let mut all: Vec<_> = ranks.iter().flat_map(Rank::take_all).collect();
        all.sort_unstable();
        prop_assert_eq!(all, Vec::from_iter(0..BUFFERS as u32));
    }
}

#[test]
fn the_pool_spreads_with_its_messages_and_outlives_its_creator() {
    let mut ranks = ring();
    assert_eq!(ranks[2].start(0), Some(false));
    assert_eq!(ranks[0].start(7), Some(true));
    drop(ranks.remove(0));
    assert_eq!(ranks[0].pass_on(), Some(true));
    assert_eq!(ranks[1].finish(), Ok(Some(vec![8; LEN])));
    assert_eq!(ranks[1].take_all(), [0, 4, 5]);
}

#[test]
fn a_reply_is_written_where_the_last_message_was_read() {
    let ((mut a, mut b), watch) = (pair(), &mut Watch::default());
    try_send_on(&mut a.sender, Err(0)).unwrap();
    for _ in 0..3 * RING_DEPTH {
        let read = b.receiver.peek(watch).unwrap().unwrap().payload;
        try_receive(&mut b.receiver).unwrap().unwrap();
        assert_eq!(try_send_on(&mut b.sender, Err(1)), Some(Some(read.cast_mut())));
        (a, b) = (b, a);
    }
}

#[test]
fn a_one_way_flow_uses_up_its_buffers_and_goes_on_in_slots() {
    let mut ranks = ring();
    for number in 0..3 * RING_DEPTH as u8 {
        assert_eq!(ranks[0].start(number), Some(u32::from(number) < PER_RANK));
        assert_eq!(ranks[1].finish(), Ok(Some(vec![number; LEN])));
    }
}

#[test]
fn a_rank_that_keeps_enough_sends_the_oldest_home() {
    let pool = NodePool::new(SlotSize::FOR_CPUS, 0, 1000);
    let access = PoolAccess::to(&pool);
    let own = [pool.take(), pool.take()].map(Option::unwrap);
    assert_eq!(pool.take(), None);
    own.into_iter().chain([1999, 70, 300].map(PoolBuffer)).for_each(|it| access.keep(it));
    let taken: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
    assert_eq!(taken, [300, 70, 1999, 1, 0].map(PoolBuffer));
}

#[test]
fn the_four_ends_of_a_link_may_be_on_four_threads() {
    let messages = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..2000).map(move |_| message(&mut rng))
    };
    let (mut a, mut b) = pair();
    let flows = [(1, &mut a.sender, &mut b.receiver), (2, &mut b.sender, &mut a.receiver)];
    let deadline = Instant::now() + Duration::from_secs(60);
    let until = |attempt: &mut dyn FnMut() -> bool| {
        while !attempt() {
            assert!(Instant::now() < deadline);
            std::thread::yield_now();
        }
    };
    std::thread::scope(|scope| {
        for (seed, sender, receiver) in flows {
            scope.spawn(move || {
                for (fingerprint, bytes) in messages(seed) {
                    until(&mut || try_send(sender, fingerprint, &bytes));
                }
            });
            scope.spawn(move || {
                for sent in messages(seed) {
                    until(&mut || {
                        try_receive(receiver).unwrap().inspect(|it| assert!(*it == sent)).is_some()
                    });
                }
            });
        }
    });
}

#[test]
fn a_buffer_is_kept_if_the_descriptor_cannot_be_passed() {
    let mut ranks = ring();
    assert_eq!(ranks[0].start(7), Some(true));
    drop(ranks.remove(2));
    assert_eq!(ranks[1].start(0), Some(false));
    let (Rank { behind, ahead, .. }, watch) = (&mut ranks[1], &mut Watch::default());
    behind.receiver.peek(watch).unwrap().unwrap();
    for received in [behind.receiver.buffer(), &mut None] {
        assert_eq!(ahead.sender.prepare(LEN, None, received), Some(ahead.sender.slot(LEN)));
    }
    assert_eq!(ranks[1].finish(), Ok(Some(vec![7; LEN])));
    assert_eq!(ranks[1].take_all(), [0, 2, 3]);
}

#[test]
fn a_message_with_no_such_buffer_or_no_descriptor_is_an_error() {
    let no_descriptor = LinkError::unmappable("too many open files?");
    for (buffer, error) in
        [(BUFFERS as u32, LinkError::Garbled), (u32::MAX, LinkError::Garbled), (0, no_descriptor)]
    {
        let mut ranks = ring();
        let sender = &mut ranks[0].ahead.sender;
        assert!(try_send(sender, Fingerprint::default(), &buffer.to_le_bytes()));
        // SAFETY: nobody is reading the slot.
        unsafe { sender.ring().write_header(0, IN_POOL * FORM + LEN, &Fingerprint::default()) };
        assert_eq!(ranks[1].finish(), Err(error));
    }
}
