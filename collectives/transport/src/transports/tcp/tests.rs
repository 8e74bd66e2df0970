use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rustix::io::ioctl_fionread;
use rustix::net::sockopt::set_socket_send_buffer_size;

use super::Tcp;
use super::fragment::{FRAGMENT_BYTES, HEADER_BYTES, SMALL_BYTES, header_of_part};
use super::writer::BYTES_BEFORE_STRIPES;
use crate::link::tests::{PATH, message, try_receive, try_receive_into, try_send};
use crate::ring::{Header, INLINE_BYTES};
use crate::{
    COUNTER_START, Cipher, Direction, Fingerprint, Link, LinkError, LinkSocket, RING_DEPTH,
    RingMemory, Segment, SlotSize, Watch, cipher_pair,
};

fn open(socket: UnixStream, cipher: Option<Cipher>) -> Link {
    let (segment, _) = Segment::create(RingMemory::Private, SlotSize::FOR_DEVICES).unwrap();
    let socket = LinkSocket::with_cipher(socket.into(), cipher);
    Link::open_on(&Tcp, &PATH, (socket, 0), &segment, false).unwrap()
}

fn ends(is_encrypted: bool) -> [(UnixStream, Option<Cipher>); 2] {
    let ((a, b), [of_a, of_b]) = (UnixStream::pair().unwrap(), cipher_pair().unwrap());
    [(a, is_encrypted.then_some(of_a)), (b, is_encrypted.then_some(of_b))]
}

fn pair(is_encrypted: bool) -> [Link; 2] {
    ends(is_encrypted).map(|(socket, cipher)| open(socket, cipher))
}

/// From the first to the second. Gives a copy of its receiving end.
fn add_stripe(from: &Link, to: &Link, is_encrypted: bool, buffer_bytes: usize) -> UnixStream {
    let [(a, of_a), (b, of_b)] = ends(is_encrypted);
    set_socket_send_buffer_size(&a, buffer_bytes).unwrap();
    let copy = b.try_clone().unwrap();
    assert!(to.connection.add_stripe(Direction::Incoming, LinkSocket::with_cipher(b.into(), of_b)));
    assert!(
        from.connection.add_stripe(Direction::Outgoing, LinkSocket::with_cipher(a.into(), of_a))
    );
    copy
}

fn pass(from: &mut Link, to: &mut Link, bytes: &[u8]) {
    assert!(try_send(&mut from.sender, Fingerprint::default(), bytes));
    loop {
        from.sender.flush(&mut Watch::default()).unwrap();
        if let Some((_, received)) = try_receive(&mut to.receiver).unwrap() {
            return assert!(received == bytes);
        }
    }
}

#[test]
fn messages_arrive_whole_and_in_order_while_stripes_are_added() {
    for seed in 0..8 {
        let (mut rng, is_encrypted) = (fastrand::Rng::with_seed(seed), seed % 2 == 0);
        let [mut a, mut b] = pair(is_encrypted);
        set_socket_send_buffer_size(&*a.connection, rng.usize(..1 << 17)).unwrap();
        let mut messages: Vec<_> = (0..100).map(|_| message(&mut rng)).collect();
        for (_, bytes) in messages.iter_mut().step_by(3) {
            let edge = rng.usize(1..20) * SMALL_BYTES + rng.usize(..40) - 20;
            bytes.resize(edge, 0);
            rng.fill(bytes);
        }
        let (mut sent, mut stripes) = (0, Vec::new());
        for (nth, expected) in messages.iter().enumerate() {
            if nth % 20 == 5 {
                stripes.push((add_stripe(&a, &b, is_encrypted, rng.usize(..1 << 17)), false));
            }
            let mut place = rng.bool().then(|| vec![0; expected.1.len()]);
            let received = loop {
                if let Some((fingerprint, bytes)) = messages.get(sent) {
                    sent += usize::from(try_send(&mut a.sender, *fingerprint, bytes));
                }
                a.sender.flush(&mut Watch::default()).unwrap();
                for (stripe, is_used) in &mut stripes {
                    *is_used |= ioctl_fionread(&*stripe).unwrap() > 0;
                }
                let received = match &mut place {
                    Some(it) => try_receive_into(&mut b.receiver, &expected.0, it).map(|it| it.0),
                    None => try_receive(&mut b.receiver).unwrap(),
                };
                if let Some(received) = received {
                    break received;
                }
            };
            assert!(received == *expected, "message {nth} of seed {seed}");
        }
        assert!(stripes[0].1 && stripes[1].1, "seed {seed}");
    }
}

#[test]
fn what_is_in_a_stripe_outlives_its_sender_and_then_the_link_ends() {
    for aborts in [false, true] {
        let [mut a, mut b] = pair(true);
        set_socket_send_buffer_size(&*a.connection, 0).unwrap();
        let stripe = add_stripe(&a, &b, true, 1 << 20);
        // The first fills the link's own socket, so the second takes the stripe.
        let (first, bytes) = (vec![6; 100_000], vec![7; 60_000]);
        assert!(try_send(&mut a.sender, Fingerprint::default(), &first));
        assert!(try_send(&mut a.sender, Fingerprint::default(), &bytes));
        assert!(ioctl_fionread(&stripe).unwrap() > 50_000);
        while b.receiver.probe(&mut Watch::default()).unwrap().is_none() {
            a.sender.flush(&mut Watch::default()).unwrap();
        }
        assert!(try_receive(&mut b.receiver).unwrap().unwrap().1 == first);
        while !a.sender.flush(&mut Watch::default()).unwrap() {
            assert_eq!(try_receive(&mut b.receiver), Ok(None));
        }
        a.connection.abort();
        let _kept = aborts.then_some(a);
        assert!(try_receive(&mut b.receiver).unwrap().unwrap().1 == bytes);
        assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Closed));
    }
}

#[test]
fn a_stripe_that_the_sender_never_took_changes_nothing() {
    let [mut a, mut b] = pair(false);
    let (unused, _) = UnixStream::pair().unwrap();
    b.connection.add_stripe(Direction::Incoming, LinkSocket::with_cipher(unused.into(), None));
    (0..3).for_each(|_| pass(&mut a, &mut b, &[1; 50_000]));
    assert_eq!(try_receive(&mut b.receiver), Ok(None));
}

#[test]
fn only_large_messages_ask_for_stripes_and_only_once() {
    let ([mut a, mut b], requests) = (pair(false), Arc::new(AtomicUsize::new(0)));
    let count = requests.clone();
    a.connection.on_need_for_stripes(move || _ = count.fetch_add(1, Ordering::Relaxed));
    let mut requests_after = |total: usize, len| {
        (0..total / len).for_each(|_| pass(&mut a, &mut b, &vec![0; len]));
        requests.load(Ordering::Relaxed)
    };
    assert_eq!(requests_after(2 * BYTES_BEFORE_STRIPES, SMALL_BYTES), 0);
    assert_eq!(requests_after(BYTES_BEFORE_STRIPES / 2, FRAGMENT_BYTES), 0);
    assert_eq!(requests_after(2 * BYTES_BEFORE_STRIPES, FRAGMENT_BYTES), 1);
}

#[test]
fn every_flipped_byte_is_an_error_with_no_wait_for_more() {
    for place in 0.. {
        let [of_a, of_b] = cipher_pair().unwrap();
        let [(a, mut from_a), (b, mut to_b)] = [(); 2].map(|()| UnixStream::pair().unwrap());
        let (mut a, mut b) = (open(a, Some(of_a)), open(b, Some(of_b)));
        assert!(try_send(&mut a.sender, Fingerprint::default(), &[7; 40]));
        let mut wire = [0; 256];
        let len = from_a.read(&mut wire).unwrap();
        if place == len {
            return assert_eq!(len, 64 + 16 + 40 + 16);
        }
        wire[place] ^= 1 << (place % 8);
        to_b.write_all(&wire[..len]).unwrap();
        assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Tampered));
    }
}

#[test]
fn fragments_that_do_not_make_up_a_payload_are_an_error() {
    let whole = Header { stamp: COUNTER_START + 1, len: 100, ..bytemuck::Zeroable::zeroed() };
    let longer = Header { len: 200, ..whole };
    for (second, expected) in [
        (header_of_part(whole, &(60..100)), Ok(Some(100))),
        (header_of_part(whole, &(59..100)), Err(LinkError::Garbled)),
        (header_of_part(whole, &(61..100)), Err(LinkError::Garbled)),
        (header_of_part(whole, &(60..60)), Err(LinkError::Garbled)),
        (header_of_part(longer, &(60..200)), Err(LinkError::Garbled)),
        (Header { len: 100, ..header_of_part(longer, &(60..61)) }, Err(LinkError::Garbled)),
    ] {
        let (ours, mut peer) = UnixStream::pair().unwrap();
        let first = header_of_part(whole, &(0..60));
        let wire = [bytemuck::bytes_of(&first), &[0; 60], bytemuck::bytes_of(&second), &[0; 200]];
        peer.write_all(&wire.concat()).unwrap();
        let received = try_receive(&mut open(ours, None).receiver);
        assert_eq!(received.map(|it| it.map(|(_, bytes)| bytes.len())), expected);
    }
}

/// The `nth` message of a link, from 1. It is large, and in one fragment.
fn large_message(nth: u32) -> Vec<u8> {
    let (stamp, len) = (COUNTER_START.wrapping_add(nth), SMALL_BYTES + 1);
    let whole = Header { stamp, len: len as u32, ..bytemuck::Zeroable::zeroed() };
    [bytemuck::bytes_of(&header_of_part(whole, &(0..len))), &vec![7; len]].concat()
}

/// A link, and the far ends of its own socket and of three stripes. All but the last have carried
/// a message. Each has a byte unread if `resets`, so that closing it is a reset.
fn striped(resets: bool) -> (Link, Vec<UnixStream>) {
    let (near, mut far): (Vec<_>, Vec<_>) = (0..4).map(|_| UnixStream::pair().unwrap()).unzip();
    near.iter().filter(|_| resets).for_each(|mut socket| socket.write_all(&[0]).unwrap());
    let mut near = near.into_iter();
    let mut link = open(near.next().unwrap(), None);
    for socket in near {
        link.connection
            .add_stripe(Direction::Incoming, LinkSocket::with_cipher(socket.into(), None));
    }
    for (nth, socket) in (1..=3).zip(&mut far) {
        socket.write_all(&large_message(nth)).unwrap();
        assert!(try_receive(&mut link.receiver).unwrap().is_some());
    }
    (link, far)
}

#[test]
fn a_reset_is_an_error_at_once_on_a_stripe_that_was_used() {
    // The reset is met in looking for a header, or in reading ahead.
    for arrived in [0, HEADER_BYTES + 1] {
        let (mut link, mut far) = striped(true);
        far[0].write_all(&large_message(4)[..arrived]).unwrap();
        far.truncate(3);
        assert_eq!(try_receive(&mut link.receiver), Ok(None));
        far.truncate(2);
        assert_eq!(try_receive(&mut link.receiver), Err(LinkError::Closed));
    }
}

#[test]
fn after_an_end_that_a_death_can_cause_messages_still_arrive_but_silence_is_an_error() {
    // The link's own socket is reset or closed, or a stripe ends inside a later header.
    let cases = [(0, true, 0), (0, false, 0), (1, false, HEADER_BYTES / 2)];
    let ending = cases.map(|(index, resets, cut)| {
        let (mut link, mut far) = striped(resets);
        far.remove(index).write_all(&large_message(5)[..cut]).unwrap();
        assert_eq!(try_receive(&mut link.receiver), Ok(None));
        far[1].write_all(&large_message(4)).unwrap();
        assert!(try_receive(&mut link.receiver).unwrap().is_some());
        assert_eq!(try_receive(&mut link.receiver), Ok(None));
        (link, far)
    });
    let deadline = Instant::now() + Duration::from_secs(60);
    for (mut link, _open) in ending {
        while try_receive(&mut link.receiver) == Ok(None) {
            assert!(Instant::now() < deadline);
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(try_receive(&mut link.receiver), Err(LinkError::Closed));
    }
}

#[test]
fn a_header_carries_nothing_of_an_earlier_message() {
    let (ours, mut peer) = UnixStream::pair().unwrap();
    let (mut link, mut header) = (open(ours, None), [0; HEADER_BYTES]);
    for bytes in [&[7; INLINE_BYTES][..]; RING_DEPTH].into_iter().chain([&[1][..]]) {
        assert!(try_send(&mut link.sender, Fingerprint::default(), bytes));
        peer.read_exact(&mut header).unwrap();
    }
    let mut expected = [0; INLINE_BYTES];
    expected[0] = 1;
    assert_eq!(header[HEADER_BYTES - INLINE_BYTES..], expected);
}
