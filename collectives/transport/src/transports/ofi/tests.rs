//! Links whose ends open at different times, on the provider that `FI_PROVIDER` names.

use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use super::*;
use crate::link::tests::{PATH, open_private, try_receive, try_send};
use crate::{Fingerprint, Link, LinkError, RING_DEPTH, SlotSize, Watch};

const SIZE: SlotSize = SlotSize::FOR_CPUS;
const DEADLINE: Duration = Duration::from_secs(60);

fn open() -> Arc<Fabric> {
    Arc::new(Fabric::open(FabricOptions::ON_LOOPBACK).unwrap())
}

/// Opens `first`'s end of a link, and gives the means to open `second`'s.
fn half_open(
    first: &Arc<Fabric>,
    second: &Arc<Fabric>,
    number: u64,
) -> (Link, impl FnOnce() -> Link + use<>) {
    let join = |socket: UnixStream, fabric: &Arc<Fabric>, peer: &FabricAddress, ids| {
        let path = Path { fabric_address: &peer.bytes, ids, ..PATH };
        open_private(&Ofi(Some(fabric.clone())), &path, socket)
    };
    let ((a, b), [out, back]) = (UnixStream::pair().unwrap(), [2 * number, 2 * number + 1]);
    let early = join(a, first, &second.address, [out, back]);
    let (second, peer) = (second.clone(), first.address.clone());
    (early, move || join(b, &second, &peer, [back, out]))
}

fn within<T>(patience: Duration, attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    std::iter::repeat_with(attempt).take_while(|_| start.elapsed() < patience).flatten().next()
}

fn is_flushed_within(patience: Duration, ends: &mut Link) -> bool {
    within(patience, || ends.sender.flush(&mut Watch::default()).unwrap().then_some(())).is_some()
}

fn send(ends: &mut Link, bytes: &[u8]) {
    within(DEADLINE, || try_send(&mut ends.sender, Fingerprint::default(), bytes).then_some(()))
        .expect("the ring stayed full");
}

fn receive(ends: &mut Link) -> Vec<u8> {
    within(DEADLINE, || try_receive(&mut ends.receiver).unwrap()).expect("nothing arrived").1
}

#[test]
#[ignore = "needs libfabric: ci/check-fabric runs it"]
fn a_message_outlives_a_sender_that_came_first() {
    let (ours, theirs) = (open(), open());
    let (mut early, open_late) = half_open(&ours, &theirs, 0);
    send(&mut early, b"first");
    assert!(!is_flushed_within(Duration::from_millis(500), &mut early), "no receive is waiting");
    let mut late = open_late();
    assert!(is_flushed_within(DEADLINE, &mut early));
    drop((early, ours));
    assert_eq!(receive(&mut late), b"first");
}

#[test]
#[ignore = "needs libfabric: ci/check-fabric runs it"]
fn a_link_that_opens_late_leaves_the_long_messages_of_another_whole() {
    let (ours, theirs) = (open(), open());
    let (mut busy, open_reader) = half_open(&ours, &theirs, 0);
    let mut reader = open_reader();
    let long = |mark: usize| vec![mark as u8; SIZE.bytes()];
    for round in 1..=16 {
        let (mut early, open_late) = half_open(&ours, &theirs, round);
        send(&mut early, b"first");
        (0..RING_DEPTH).for_each(|mark| send(&mut busy, &long(mark)));
        assert!(receive(&mut reader) == long(0));
        let mut late = open_late();
        for mark in 1..RING_DEPTH {
            assert!(receive(&mut reader) == long(mark), "message {mark} of round {round}");
        }
        assert_eq!(receive(&mut late), b"first");
    }
}

#[test]
#[ignore = "needs libfabric: ci/check-fabric runs it"]
fn a_peer_that_leaves_before_its_end_is_open_is_gone() {
    let (ours, theirs) = (open(), open());
    let (mut early, never_opened) = half_open(&ours, &theirs, 0);
    send(&mut early, b"first");
    drop(never_opened);
    // With no sleep, only the wait for a greeting looks at the socket.
    let failure = within(DEADLINE, || {
        let mut watch = Watch::default();
        watch.arm();
        early.sender.flush(&mut watch).err()
    });
    assert_eq!(failure, Some(LinkError::Closed));
}

#[test]
#[ignore = "needs libfabric: ci/check-fabric runs it"]
fn a_link_that_has_lost_its_peer_still_flushes_what_arrives() {
    for why in [LinkError::Closed, LinkError::Unreachable("a credit was refused".into())] {
        let (ours, theirs) = (open(), open());
        let (mut writer, open_reader) = half_open(&theirs, &ours, 0);
        let mut reader = open_reader();
        send(&mut writer, b"first");
        assert_eq!(receive(&mut reader), b"first");
        {
            // The receives that are waiting still lead to the ring, and only the flush reads this.
            let endpoint = &mut ours.enter().endpoint;
            let ring = endpoint.links[0].pump.back.ring.clone();
            let (memory, region) = endpoint.allocate(DeviceSlots::bytes_for(&ring)).unwrap();
            endpoint.own().unwrap();
            let pump = &mut endpoint.links[0].pump;
            pump.back.on_device = Some((DeviceSlots::within(memory, 0, &ring), region));
            pump.stop(why);
        }
        send(&mut writer, &[7; 1000]);
        let has_arrived = || reader.receiver.peek(&mut Watch::default()).ok()?.map(drop);
        within(DEADLINE, has_arrived).expect("it was never published");
        assert_eq!(receive(&mut reader), [7; 1000]);
    }
}

#[test]
#[ignore = "needs libfabric: ci/check-fabric runs it"]
fn a_message_from_outside_the_job_is_not_taken_even_with_the_right_tag() {
    let (ours, theirs, strangers) = (open(), open(), open());
    let (mut writer, open_reader) = half_open(&theirs, &ours, 0);
    let mut reader = open_reader();
    let (socket, mut other_end) = UnixStream::pair().unwrap();
    std::io::Write::write_all(&mut other_end, &[Way::Fabric as u8]).unwrap();
    let path = Path { fabric_address: &ours.address.bytes, ids: [0, 1], ..PATH };
    let mut stranger = open_private(&Ofi(Some(strangers)), &path, socket);
    send(&mut stranger, b"stray");
    // A provider need not acknowledge a message that it has no receive for.
    is_flushed_within(Duration::from_millis(500), &mut stranger);
    send(&mut writer, b"real");
    assert_eq!(receive(&mut reader), b"real");
}

#[test]
#[ignore = "needs the strict provider with three cards: ci/check-fabric runs it"]
fn among_cards_the_one_that_is_placed_first_is_taken() {
    for nearest in 0..3 {
        let wanted = Card {
            name: format!("mlx5_{nearest}"),
            pci_address: Some(format!("fff0:0{nearest}:00.0")),
            ip: Some([127, 0, 0, 1].into()),
        };
        let place_of = &|card: &Card| Ok(usize::from(*card != wanted));
        let fabric = Fabric::open(FabricOptions { place_of, ..FabricOptions::ON_LOOPBACK });
        assert_eq!(format!("{:?}", fabric.unwrap()), format!("{} (verbs;ofi_rxm)", wanted.name));
    }
}
