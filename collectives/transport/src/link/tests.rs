use std::collections::VecDeque;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::header::{FORM, Head, IN_COMMONS, IN_SPARE, INLINE_BYTES};
use super::spares::SPARES;
use super::*;

const SIZE: SlotSize = SlotSize::FOR_CPUS;
const SLOT_BYTES: usize = SIZE.bytes();

fn shared_pair() -> (Ends, Ends) {
    sharing(SIZE.into())
}

pub(super) fn pair_with_spares() -> (Ends, Ends) {
    sharing(Slots::with_spares(SIZE))
}

fn sharing(slots: Slots) -> (Ends, Ends) {
    let (a, b) = UnixStream::pair().unwrap();
    let (segment, file) = Segment::shared(slots).unwrap();
    let attached = Segment::attach(file.as_fd(), slots).unwrap();
    (
        Ends::over_shared_memory(a.into(), &segment, true),
        Ends::over_shared_memory(b.into(), &attached, false),
    )
}

/// The pumps work on any stream socket. This one lets a test be the peer.
fn framed() -> (Ends, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    (Ends::over_tcp(ours.into(), &Segment::private(SIZE).unwrap()), theirs)
}

fn framed_pair() -> (Ends, Ends) {
    let (a, b) = framed();
    (a, Ends::over_tcp(b.into(), &Segment::private(SIZE).unwrap()))
}

pub(super) fn try_send(sender: &mut Sender, fingerprint: Fingerprint, bytes: &[u8]) -> bool {
    let watch = &mut Watch::default();
    let Some(place) = sender.reserve(bytes.len(), watch).unwrap() else { return false };
    // SAFETY: the place was just reserved for this many bytes.
    unsafe {
        place.copy_from(bytes.as_ptr(), bytes.len());
        sender.publish(bytes.len(), &fingerprint, watch).unwrap();
    }
    true
}

/// Polls as a thread that is about to sleep does.
pub(super) fn try_receive(
    receiver: &mut Receiver,
) -> Result<Option<(Fingerprint, Vec<u8>)>, LinkError> {
    let mut watch = Watch::default();
    for _ in 0..2 {
        watch.arm();
        if let Some(message) = receiver.peek(&mut watch)? {
            // SAFETY: the message is valid until it is released, after the copy.
            unsafe {
                let bytes = std::slice::from_raw_parts(message.payload, message.len).to_vec();
                receiver.release()?;
                return Ok(Some((message.fingerprint, bytes)));
            }
        }
        watch.sleep(Duration::ZERO, None);
    }
    Ok(None)
}

fn try_send_from(sender: &mut Sender, fingerprint: Fingerprint, bytes: &[u8]) -> bool {
    let (watch, mut source) = (&mut Watch::default(), bytes.to_vec());
    let has_room = sender.has_room(0, watch).unwrap();
    if has_room {
        // SAFETY: there is room.
        unsafe { sender.publish_from(source.as_ptr(), bytes.len(), &fingerprint, watch) }.unwrap();
    }
    // The caller may use its buffer again at once.
    source.fill(0xee);
    std::hint::black_box(source);
    has_room
}

/// The message, and whether it arrived straight at `place`.
pub(super) fn try_receive_into(
    receiver: &mut Receiver,
    expected: &Fingerprint,
    place: &mut [u8],
) -> Option<((Fingerprint, Vec<u8>), bool)> {
    let (start, watch) = (place.as_mut_ptr(), &mut Watch::default());
    // SAFETY: callers offer one place until a message comes, which is copied before its release.
    unsafe {
        let message = receiver.peek_into(start, place.len(), expected, watch).unwrap()?;
        let bytes = std::slice::from_raw_parts(message.payload, message.len).to_vec();
        receiver.release().unwrap();
        Some(((message.fingerprint, bytes), message.payload == start))
    }
}

fn message(rng: &mut fastrand::Rng) -> (Fingerprint, Vec<u8>) {
    let lengths = [0, 1, 31, 32, 33, 64, rng.usize(..5000), rng.usize(..5000), SLOT_BYTES];
    let mut bytes = vec![0; rng.choice(lengths).unwrap()];
    rng.fill(&mut bytes);
    (bytemuck::cast([rng.u64(..), rng.u64(..), rng.u64(..)]), bytes)
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 12,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn messages_arrive_whole_and_in_order_across_the_wrap(seed: u64, over_tcp: bool) {
        let (mut a, mut b) = if over_tcp { framed_pair() } else { shared_pair() };
        let mut rng = fastrand::Rng::with_seed(seed);
        let past_the_wrap = 2 * COUNTER_START.wrapping_neg();
        let messages: Vec<_> = (0..past_the_wrap).map(|_| message(&mut rng)).collect();
        let (mut sent, mut received) = (0, Vec::new());
        while received.len() < messages.len() {
            for _ in 0..rng.usize(..12) {
                if let Some((fingerprint, bytes)) = messages.get(sent) {
                    sent += usize::from(try_send(&mut a.sender, *fingerprint, bytes));
                }
            }
            a.sender.flush(&mut Watch::default()).unwrap();
            for _ in 0..rng.usize(..12) {
                received.extend(try_receive(&mut b.receiver).unwrap());
            }
        }
        prop_assert!(received == messages);
    }

    #[test]
    fn a_spare_room_is_never_shared_or_lost(seed: u64) {
        let ((a, b), mut rng) = (pair_with_spares(), fastrand::Rng::with_seed(seed));
        let (mut ends, mut under_way) = ([a, b], [VecDeque::new(), VecDeque::new()]);
        for _ in 0..1000 {
            let from = rng.usize(..2);
            if rng.bool() {
                let (fingerprint, bytes) = message(&mut rng);
                let send = if rng.u8(..4) > 0 { try_send } else { try_send_from };
                // A move may reserve, and then be blocked or send in another way.
                ends[from].sender.reserve(rng.usize(..100), &mut Watch::default()).unwrap();
                if send(&mut ends[from].sender, fingerprint, &bytes) {
                    under_way[from].push_back((fingerprint, bytes));
                }
            } else {
                let received = try_receive(&mut ends[1 - from].receiver).unwrap();
                prop_assert!(received == under_way[from].pop_front());
            }
        }
        for end in &mut ends {
            while try_receive(&mut end.receiver).unwrap().is_some() {}
        }
        let mut rooms = 0;
        for Ends { sender, .. } in &mut ends {
            for _ in 0..RING_DEPTH {
                sender.reserve(100, &mut Watch::default()).unwrap().unwrap();
                rooms += usize::from(!sender.writes_into_readers_cache());
                try_send(sender, Fingerprint::default(), &[0; 100]);
            }
        }
        prop_assert_eq!(rooms, SPARES);
    }

    #[test]
    fn streamed_messages_mix_with_others_whatever_the_socket_takes(seed: u64) {
        let ((mut a, mut b), mut rng) = (framed_pair(), fastrand::Rng::with_seed(seed));
        rustix::net::sockopt::set_socket_send_buffer_size(&*a.connection, rng.usize(..1 << 18)).unwrap();
        let messages: Vec<_> = (0..64).map(|_| message(&mut rng)).collect();
        let mut sent = 0;
        for expected in &messages {
            let mut place = rng.bool().then(|| vec![0; expected.1.len()]);
            let received = loop {
                for (fingerprint, bytes) in messages[sent..].iter().take(rng.usize(..3)) {
                    let send = if rng.bool() { try_send } else { try_send_from };
                    if !send(&mut a.sender, *fingerprint, bytes) {
                        break;
                    }
                    sent += 1;
                }
                a.sender.flush(&mut Watch::default()).unwrap();
                let received = match &mut place {
                    Some(place) => try_receive_into(&mut b.receiver, &expected.0, place),
                    None => try_receive(&mut b.receiver).unwrap().map(|message| (message, false)),
                };
                if let Some(received) = received {
                    break received;
                }
            };
            let should_land = place.is_some_and(|place| place.len() > INLINE_BYTES);
            prop_assert!(received == (expected.clone(), should_land));
        }
    }

    #[test]
    fn a_frame_may_be_cut_anywhere(seed: u64) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let ((mut a, mut from_a), (mut b, mut to_b)) = (framed(), framed());
        for _ in 0..8 {
            let (fingerprint, mut bytes) = message(&mut rng);
            bytes.truncate(300);
            prop_assert!(try_send(&mut a.sender, fingerprint, &bytes));
            let mut frame = [0; 1024];
            let len = from_a.read(&mut frame).unwrap();
            for piece in frame[..len].chunks(rng.usize(1..70)) {
                prop_assert_eq!(try_receive(&mut b.receiver), Ok(None));
                to_b.write_all(piece).unwrap();
            }
            prop_assert_eq!(try_receive(&mut b.receiver), Ok(Some((fingerprint, bytes))));
        }
    }

    #[test]
    fn a_bad_length_or_stamp_is_an_error(len in SLOT_BYTES as u32 + 1.., skew in 1u32..) {
        let good = Head { stamp: COUNTER_START + 1, ..bytemuck::Zeroable::zeroed() };
        for head in [Head { len, ..good }, Head { stamp: good.stamp.wrapping_add(skew), ..good }] {
            let (mut ends, mut peer) = framed();
            peer.write_all(bytemuck::bytes_of(&head)).unwrap();
            prop_assert_eq!(try_receive(&mut ends.receiver), Err(LinkError::Garbled));
        }
    }
}

#[test]
fn the_frame_layout_is_fixed() {
    let (mut ends, mut peer) = framed();
    let fingerprint = Fingerprint {
        count: 1,
        sequence: 2,
        parts: 3,
        root: 4,
        operation: 5,
        data_type: 6,
        operator: 7,
        algorithm: 8,
    };
    assert!(try_send(&mut ends.sender, fingerprint, b"hi"));
    let mut frame = [0; 128];
    assert_eq!(peer.read(&mut frame).unwrap(), 64);
    let header = b"\xc1\xff\xff\xff\x02\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\x03\0\0\0\x04\0\0\0\x05\x06\x07\x08";
    assert_eq!((&frame[..32], &frame[32..34]), (&header[..], &b"hi"[..]));
}

#[test]
fn an_unexpected_message_stays_out_of_the_users_buffer() {
    let (mut a, mut b) = framed_pair();
    let expected = Fingerprint::default();
    for (fingerprint, len) in [(Fingerprint { count: 1, ..expected }, 100), (expected, 101)] {
        let (bytes, mut place) = (vec![1; len], [0; 100]);
        assert!(try_send_from(&mut a.sender, fingerprint, &bytes));
        let received = try_receive_into(&mut b.receiver, &expected, &mut place);
        assert_eq!((received, place), (Some(((fingerprint, bytes), false)), [0; 100]));
    }
}

#[test]
fn a_sender_gets_exactly_the_depth_ahead() {
    let (mut a, mut b) = shared_pair();
    let mut fill =
        || (0..99).take_while(|_| try_send(&mut a.sender, Fingerprint::default(), b"")).count();
    assert_eq!(fill(), RING_DEPTH);
    try_receive(&mut b.receiver).unwrap().unwrap();
    assert_eq!(fill(), 1);
}

#[test]
fn both_ends_can_look_ahead() {
    for (mut a, mut b) in [shared_pair(), framed_pair()] {
        let watch = &mut Watch::default();
        assert_eq!(a.sender.has_room(RING_DEPTH as u32 - 1, watch), Ok(true));
        for len in [1, 100] {
            assert!(try_send(&mut a.sender, Fingerprint::default(), &vec![0; len]));
        }
        for (ahead, len) in [(0, Some(1)), (1, Some(100)), (2, None)] {
            let message = b.receiver.peek_ahead(ahead, watch).unwrap();
            assert_eq!(message.map(|message| message.len), len);
            let Some(Message { len, payload, .. }) = message else { continue };
            let ring = b.receiver.ring();
            let offset = payload.addr() - ring.pages().addr().get();
            assert_eq!(offset, ring.payload_offset(ahead as usize, len));
        }
    }
    let (mut a, _b) = shared_pair();
    try_send(&mut a.sender, Fingerprint::default(), b"");
    let mut has_room = |ahead| a.sender.has_room(ahead as u32, &mut Watch::default());
    assert_eq!([has_room(RING_DEPTH - 2), has_room(RING_DEPTH - 1)], [Ok(true), Ok(false)]);
}

#[test]
fn a_reply_is_written_where_the_last_message_was_read() {
    let ((mut a, mut b), watch) = (pair_with_spares(), &mut Watch::default());
    for _ in 0..3 * RING_DEPTH {
        assert!(try_send(&mut a.sender, Fingerprint::default(), &[1; 100]));
        let read = b.receiver.peek(watch).unwrap().unwrap().payload;
        assert_ne!(b.sender.reserve(100, watch), Ok(Some(read.cast_mut())));
        try_receive(&mut b.receiver).unwrap().unwrap();
        assert_eq!(b.sender.reserve(100, watch), Ok(Some(read.cast_mut())));
        (a, b) = (b, a);
    }
}

#[test]
fn a_one_way_flow_uses_up_its_spares_and_goes_on_in_slots() {
    let (mut a, mut b) = pair_with_spares();
    for number in 0..3 * RING_DEPTH {
        a.sender.reserve(100, &mut Watch::default()).unwrap().unwrap();
        assert_eq!(a.sender.writes_into_readers_cache(), number >= SPARES / 2);
        assert!(try_send(&mut a.sender, Fingerprint::default(), &[number as u8; 100]));
        assert_eq!(try_receive(&mut b.receiver).unwrap().unwrap().1, [number as u8; 100]);
    }
}

#[test]
fn the_four_ends_of_a_link_with_spares_may_be_on_four_threads() {
    let messages = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        (0..2000).map(move |_| message(&mut rng))
    };
    let (mut a, mut b) = pair_with_spares();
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
fn a_payload_outside_the_links_memory_is_an_error() {
    for ((mut a, mut b), form, len) in [
        (shared_pair(), IN_SPARE, 100),
        (pair_with_spares(), IN_SPARE + SPARES, 100),
        (pair_with_spares(), IN_SPARE, SLOT_BYTES + 1),
        (pair_with_spares(), IN_COMMONS, 100),
        (pair_with_spares(), 0, SLOT_BYTES + 1),
    ] {
        assert!(try_send(&mut a.sender, Fingerprint::default(), b""));
        // SAFETY: nobody is reading the slot.
        unsafe { a.sender.ring().write_header(0, form * FORM + len, &Fingerprint::default()) };
        assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Garbled));
    }
}

#[test]
fn nothing_is_taken_from_a_spoiled_ring() {
    let (mut a, mut b) = shared_pair();
    assert!(try_send(&mut a.sender, Fingerprint::default(), b"may be overwritten"));
    a.sender.spoil();
    assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Aborted));
}

#[test]
fn what_was_sent_outlives_its_sender() {
    for (mut a, mut b) in [shared_pair(), framed_pair()] {
        assert!(try_send(&mut a.sender, Fingerprint::default(), b"last words"));
        let _forked_childs_copy = a.connection.as_fd().try_clone_to_owned().unwrap();
        drop(a);
        assert_eq!(try_receive(&mut b.receiver).unwrap().unwrap().1, b"last words");
        assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Closed));
    }
}

#[test]
fn the_abort_word_ends_both_kinds_of_wait() {
    let (a, mut b) = shared_pair();
    while try_send(&mut b.sender, Fingerprint::default(), b"") {}
    a.connection.abort();
    assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Aborted));
    let mut watch = Watch::default();
    watch.arm();
    assert_eq!(b.sender.reserve(0, &mut watch), Err(LinkError::Aborted));
}

#[test]
fn only_a_sleeping_receiver_is_sent_a_wake_up() {
    let (mut a, mut b) = shared_pair();
    let wake_ups = |ends: &Ends| rustix::io::ioctl_fionread(&*ends.connection).unwrap();
    try_send(&mut a.sender, Fingerprint::default(), b"");
    assert_eq!(wake_ups(&b), 0);
    while try_receive(&mut b.receiver).unwrap().is_some() {}
    try_send(&mut a.sender, Fingerprint::default(), b"");
    try_send(&mut a.sender, Fingerprint::default(), b"");
    assert_eq!(wake_ups(&b), 1);
}

#[test]
fn a_segment_that_could_shrink_is_refused() {
    let (_, sealed) = Segment::shared(SIZE).unwrap();
    let loose = rustix::fs::memfd_create("loose", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap();
    rustix::fs::ftruncate(&loose, rustix::fs::fstat(sealed).unwrap().st_size as u64).unwrap();
    assert!(Segment::attach(loose.as_fd(), SIZE).is_err());
}
