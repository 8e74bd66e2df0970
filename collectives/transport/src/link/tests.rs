use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::ring::{FORM, Header, IN_POOL, INLINE_BYTES};
use crate::transports::{Shm, Tcp};
use crate::{COUNTER_START, Fingerprint, LinkError, RING_DEPTH, TransportKind, Watch};

const SIZE: SlotSize = SlotSize::FOR_CPUS;
const SLOT_BYTES: usize = SIZE.bytes();

pub const PATH: Path<'_> = Path {
    kind: TransportKind::Shm,
    has_peer_access: false,
    fabric_address: &[],
    may_use_device_memory: false,
    ids: [0; 2],
};

pub fn shared_pair() -> (Link, Link) {
    let (a, b) = UnixStream::pair().unwrap();
    let (segment, file) = Segment::create(Shm.memory(), SIZE).unwrap();
    let attached = Segment::attach(Shm.memory(), SIZE, file.as_ref().map(AsFd::as_fd)).unwrap();
    (
        Link::open(&Shm, &PATH, a.into(), &segment, true).unwrap(),
        Link::open(&Shm, &PATH, b.into(), &attached, false).unwrap(),
    )
}

pub fn open_private(transport: &dyn Transport, path: &Path<'_>, socket: UnixStream) -> Link {
    let (segment, _) = Segment::create(transport.memory(), SIZE).unwrap();
    Link::open(transport, path, socket.into(), &segment, false).unwrap()
}

/// The TCP transport works on any stream socket. This one lets a test be the peer.
fn framed() -> (Link, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    (open_private(&Tcp, &PATH, ours), theirs)
}

fn framed_pair() -> (Link, Link) {
    let (a, b) = framed();
    (a, open_private(&Tcp, &PATH, b))
}

pub fn try_send(sender: &mut Sender, fingerprint: Fingerprint, bytes: &[u8]) -> bool {
    let watch = &mut Watch::default();
    if !sender.has_slot(watch).unwrap() {
        return false;
    }
    let place = sender.prepare(bytes.len(), None, &mut None).unwrap();
    // SAFETY: the place was just prepared for this many bytes.
    unsafe {
        place.copy_from(bytes.as_ptr(), bytes.len());
        sender.publish(bytes.len(), &fingerprint, watch).unwrap();
    }
    true
}

/// Polls as a thread that is about to sleep does.
pub fn try_receive(receiver: &mut Receiver) -> Result<Option<(Fingerprint, Vec<u8>)>, LinkError> {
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
    let has_slot = sender.has_slot(watch).unwrap();
    if has_slot {
        // SAFETY: it has a slot.
        unsafe { sender.send(source.as_ptr(), bytes.len(), &fingerprint, watch) }.unwrap();
    }
    // The caller may use its buffer again at once.
    source.fill(0xee);
    std::hint::black_box(source);
    has_slot
}

/// The message, and whether it arrived straight at `place`.
pub fn try_receive_into(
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

pub fn message(rng: &mut fastrand::Rng) -> (Fingerprint, Vec<u8>) {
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
        let good = Header { stamp: COUNTER_START + 1, ..bytemuck::Zeroable::zeroed() };
        for header in [Header { len, ..good }, Header { stamp: good.stamp.wrapping_add(skew), ..good }] {
            let (mut ends, mut peer) = framed();
            peer.write_all(bytemuck::bytes_of(&header)).unwrap();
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
fn a_payload_that_a_probe_began_to_read_arrives_whole() {
    let ((mut a, mut from_a), (mut b, mut to_b)) = (framed(), framed());
    let (fingerprint, bytes) = (Fingerprint::default(), Vec::from_iter(1..=100));
    assert!(try_send(&mut a.sender, fingerprint, &bytes));
    let mut frame = [0; size_of::<Header>() + 100];
    from_a.read_exact(&mut frame).unwrap();

    to_b.write_all(&frame[..100]).unwrap();
    assert_eq!(b.receiver.probe(&mut Watch::default()).unwrap(), None);
    to_b.write_all(&frame[100..]).unwrap();
    let received = try_receive_into(&mut b.receiver, &fingerprint, &mut [0; 100]);
    assert_eq!(received.unwrap().0, (fingerprint, bytes));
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

fn has_slot_after(sender: &mut Sender, messages: usize) -> Result<bool, LinkError> {
    sender.seek(COUNTER_START + messages as u32);
    sender.has_slot(&mut Watch::default())
}

#[test]
fn both_ends_can_look_ahead() {
    for (mut a, mut b) in [shared_pair(), framed_pair()] {
        let watch = &mut Watch::default();
        assert_eq!(has_slot_after(&mut a.sender, RING_DEPTH - 1), Ok(true));
        a.sender.seek(COUNTER_START);
        for len in [1, 100] {
            assert!(try_send(&mut a.sender, Fingerprint::default(), &vec![0; len]));
        }
        for (ahead, len) in [(0, Some(1)), (1, Some(100)), (2, None)] {
            b.receiver.seek(COUNTER_START + ahead);
            let message = b.receiver.peek(watch).unwrap();
            assert_eq!(message.map(|message| message.len), len);
            let Some(Message { len, payload, .. }) = message else { continue };
            let ring = b.receiver.ring();
            let offset = payload.addr() - ring.pages().addr().get();
            assert_eq!(offset, ring.payload_offset(ahead as usize, len));
        }
    }
    let (mut a, _b) = shared_pair();
    try_send(&mut a.sender, Fingerprint::default(), b"");
    let mut has_slot = |ahead| has_slot_after(&mut a.sender, ahead + 1);
    assert_eq!([has_slot(RING_DEPTH - 2), has_slot(RING_DEPTH - 1)], [Ok(true), Ok(false)]);
}

#[test]
fn a_payload_outside_the_links_memory_is_an_error() {
    for (form, len) in
        [(IN_POOL, 100), (IN_POOL + 1, 100), (IN_POOL, SLOT_BYTES + 1), (0, SLOT_BYTES + 1)]
    {
        let (mut a, mut b) = shared_pair();
        assert!(try_send(&mut a.sender, Fingerprint::default(), b""));
        // SAFETY: nobody is reading the slot.
        unsafe { a.sender.ring().write_header(0, form * FORM + len, &Fingerprint::default()) };
        assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Garbled));
    }
}

#[test]
fn nothing_is_taken_from_a_poisoned_ring() {
    let (mut a, mut b) = shared_pair();
    assert!(try_send(&mut a.sender, Fingerprint::default(), b"may be overwritten"));
    a.sender.poison();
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
    assert_eq!(b.sender.has_slot(&mut watch), Err(LinkError::Aborted));
}

#[test]
fn only_a_sleeping_receiver_is_sent_a_wake_up() {
    let (mut a, mut b) = shared_pair();
    let wake_ups = |ends: &Link| rustix::io::ioctl_fionread(&*ends.connection).unwrap();
    try_send(&mut a.sender, Fingerprint::default(), b"");
    assert_eq!(wake_ups(&b), 0);
    while try_receive(&mut b.receiver).unwrap().is_some() {}
    try_send(&mut a.sender, Fingerprint::default(), b"");
    try_send(&mut a.sender, Fingerprint::default(), b"");
    assert_eq!(wake_ups(&b), 1);
}

/// Links with the tags 1 and 2, on one socket.
fn pairs_on_one_socket() -> [(Link, Link); 2] {
    let sockets = <[_; 2]>::from(UnixStream::pair().unwrap());
    let [a, b] = sockets.map(|socket| LinkSocket::shared(socket.into(), 0));
    let arena = crate::Arena::default();
    [1, 2].map(|tag| {
        let segment = arena.allocate(SIZE).unwrap().segment;
        let open = |socket: &Arc<LinkSocket>, has_dialed| {
            Link::open_on(&Shm, &PATH, (socket.clone(), tag), &segment, has_dialed).unwrap()
        };
        (open(&a, true), open(&b, false))
    })
}

#[test]
fn links_on_one_socket_end_apart() {
    for (aborts, error) in [(true, LinkError::Aborted), (false, LinkError::Closed)] {
        let [(mut a, mut b), (mut c, mut d)] = pairs_on_one_socket();
        assert!(try_send(&mut a.sender, Fingerprint::default(), b"last words"));
        let _kept = aborts.then_some(a).inspect(|a| a.connection.abort());
        assert_eq!(try_receive(&mut b.receiver).unwrap().unwrap().1, b"last words");
        assert_eq!(try_receive(&mut b.receiver), Err(error));
        assert_eq!(try_receive(&mut d.receiver), Ok(None));
        assert!(try_send(&mut c.sender, Fingerprint::default(), b"goes on"));
        assert_eq!(try_receive(&mut d.receiver).unwrap().unwrap().1, b"goes on");
    }
}

#[test]
fn links_on_one_socket_get_their_own_descriptors() {
    let pairs = pairs_on_one_socket();
    let files = [(); 2].map(|()| Segment::create(Shm.memory(), SIZE).unwrap().1.unwrap());
    for ((a, _), file) in pairs.iter().zip(&files) {
        a.connection.wake_peer();
        assert!(a.connection.pass(file.as_fd()));
    }
    let inode = |file: &OwnedFd| rustix::fs::fstat(file).unwrap().st_ino;
    for ((_, b), file) in pairs.iter().zip(&files).rev() {
        assert_eq!(inode(&b.connection.take_passed().unwrap()), inode(file));
        assert!(b.connection.take_passed().is_err());
    }
}

#[test]
fn full_compact_rings_overwrite_nothing_of_each_other() {
    let [(a, b), (c, d)] = pairs_on_one_socket();
    let mut ends = [a, b, c, d];
    let payload = |end: usize, slot| vec![(end * RING_DEPTH + slot) as u8; SLOT_BYTES];
    let slots = || (0..4).flat_map(|end| (0..RING_DEPTH).map(move |slot| (end, slot)));
    for (end, slot) in slots() {
        assert!(try_send(&mut ends[end].sender, Fingerprint::default(), &payload(end, slot)));
    }
    for (end, slot) in slots() {
        let received = try_receive(&mut ends[end ^ 1].receiver).unwrap().unwrap();
        assert!(received == (Fingerprint::default(), payload(end, slot)));
    }
}

#[test]
fn a_segment_that_could_shrink_is_refused() {
    let (_, sealed) = Segment::create(Shm.memory(), SIZE).unwrap();
    let loose = rustix::fs::memfd_create("loose", rustix::fs::MemfdFlags::ALLOW_SEALING).unwrap();
    rustix::fs::ftruncate(&loose, rustix::fs::fstat(sealed.unwrap()).unwrap().st_size as u64)
        .unwrap();
    assert!(Segment::attach(Shm.memory(), SIZE, Some(loose.as_fd())).is_err());
}
