use std::process::Command;

use rustix::event::PollFlags;

use super::*;
use crate::link::tests::{pair_with_spares, try_receive, try_receive_into, try_send};
use crate::link::{Ends, Fingerprint, Home, LinkError, RING_DEPTH, Reference, Watch};

const LEN: usize = SINGLE_COPY_BYTES;

fn willing_pair() -> (Ends, Ends) {
    let (mut a, mut b) = pair_with_spares();
    a.sender.allow_references();
    b.receiver.welcome_addresses();
    (a, b)
}

fn lend(from: &mut Ends, bytes: &[u8]) {
    let (reference, watch) = (Reference::to_address(bytes.as_ptr()), &mut Watch::default());
    assert_eq!(from.sender.has_room(0, watch), Ok(true));
    // SAFETY: there is room, and the tests keep the bytes for as long as they poll the link.
    unsafe { from.sender.lend(reference, bytes.len(), &Fingerprint::default(), watch) }.unwrap();
}

fn has_all_back(from: &mut Ends) -> Result<bool, LinkError> {
    from.sender.has_all_back(&mut Watch::default())
}

/// Reads fail from now on, as if the sender's number had passed to another process.
fn change_witness(from: &Ends) {
    from.sender.ring().flags().terms.witness.fetch_xor(1, Ordering::Relaxed);
}

#[test]
fn addresses_go_only_to_a_receiver_that_welcomes_them() {
    let ((mut a, mut b), bytes) = (pair_with_spares(), [0; LEN]);
    let refers = |a: &mut Ends, len| a.sender.refer(&Home::Process, bytes.as_ptr(), len).is_some();
    a.sender.allow_references();
    assert!(!refers(&mut a, LEN));
    b.receiver.welcome_addresses();
    assert_eq!([LEN - 1, LEN].map(|len| refers(&mut a, len)), [false, true]);
}

#[test]
fn only_the_expected_message_lands_in_the_callers_buffer() {
    let ((mut a, mut b), bytes) = (willing_pair(), [7; LEN]);
    let (sent, other) = (Fingerprint::default(), Fingerprint { root: 1, ..Fingerprint::default() });
    for (expected, len, lands) in [(sent, LEN, true), (other, LEN, false), (sent, LEN + 1, false)] {
        let mut place = vec![0; len];
        lend(&mut a, &bytes);
        assert_eq!(has_all_back(&mut a), Ok(false));
        let got = try_receive_into(&mut b.receiver, &expected, &mut place);
        assert!(
            got.expect("this system refuses process_vm_readv") == ((sent, bytes.into()), lands)
        );
        assert!(place.iter().all(|&byte| byte == if lands { 7 } else { 0 }));
        assert_eq!(has_all_back(&mut a), Ok(true));
    }
}

#[test]
fn an_address_that_no_sender_would_give_is_an_error() {
    for ((mut a, mut b), len) in [(pair_with_spares(), LEN), (willing_pair(), LEN - 1)] {
        let bytes = vec![0; len];
        lend(&mut a, &bytes);
        assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Garbled));
    }
}

/// The rounds take the counters past their wrap.
#[test]
fn messages_that_cannot_be_read_come_again_in_their_slots() {
    let (mut a, mut b) = willing_pair();
    change_witness(&a);
    for round in 0..10 {
        let messages: Vec<_> =
            (1..RING_DEPTH).map(|nth| vec![round + nth as u8; LEN + nth]).collect();
        messages.iter().for_each(|bytes| lend(&mut a, bytes));
        for bytes in &messages {
            assert_eq!(try_receive(&mut b.receiver), Ok(None));
            assert_eq!(has_all_back(&mut a), Ok(false));
            assert!(try_receive(&mut b.receiver).unwrap().unwrap().1 == *bytes);
        }
        assert_eq!(has_all_back(&mut a), Ok(true));
        b.receiver.welcome_addresses();
        assert!(!a.sender.can_be_read());
    }
}

#[test]
fn a_sender_fills_a_slot_only_from_what_it_still_lends() {
    let bytes = [7; LEN];
    let (mut a, mut b) = willing_pair();
    change_witness(&a);
    lend(&mut a, &bytes);
    assert_eq!(try_receive(&mut b.receiver), Ok(None));
    a.sender.recall();
    assert_eq!(has_all_back(&mut a), Err(LinkError::Garbled));
    drop(a);
    b.connection.notice(PollFlags::HUP);
    assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Closed));

    // The oldest slot held an address one lap ago.
    let (mut a, mut b) = willing_pair();
    for _ in 0..RING_DEPTH {
        lend(&mut a, &bytes);
        try_receive(&mut b.receiver).unwrap().unwrap();
        assert_eq!(has_all_back(&mut a), Ok(true));
    }
    assert!(try_send(&mut a.sender, Fingerprint::default(), b"plain"));
    lend(&mut a, &bytes);
    b.receiver.ring().flags().terms.hand_back();
    assert_eq!(has_all_back(&mut a), Err(LinkError::Garbled));
}

#[test]
fn a_recall_takes_back_only_what_is_lent() {
    let ((mut a, mut b), bytes) = (willing_pair(), [7; LEN]);
    lend(&mut a, &bytes);
    try_receive(&mut b.receiver).unwrap().unwrap();
    assert!(try_send(&mut a.sender, Fingerprint::default(), b"copied"));
    lend(&mut a, &bytes);
    a.sender.recall();
    assert_eq!(try_receive(&mut b.receiver).unwrap().unwrap().1, b"copied");
    assert_eq!(try_receive(&mut b.receiver), Err(LinkError::Aborted));
}

#[test]
fn a_read_counts_only_if_all_of_it_came_from_the_sender() {
    let ((a, _b), bytes, mut place) = (willing_pair(), [7u8; LEN], [0; LEN]);
    let mut read = |process: u32, address: usize| {
        let terms = &a.sender.ring().flags().terms;
        // SAFETY: the place has that many bytes.
        unsafe { Process(process as pid_t).read(terms, address as u64, place.as_mut_ptr(), LEN) }
    };
    let (own, address) = (std::process::id(), bytes.as_ptr().expose_provenance());
    let mut other = Command::new("sleep").arg("60").spawn().unwrap();
    let outcomes = [read(own, address), read(own, 1), read(other.id(), address)];
    other.kill().and_then(|()| other.wait()).unwrap();
    assert_eq!(outcomes, [true, false, false]);
}
