//! What the fuzz targets run. Each takes any bytes, and panics only at a fault of the library's.

use std::fs::File;
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::LazyLock;
use std::time::Duration;

use anyccl_transport::transports::Tcp;
use anyccl_transport::{
    COUNTER_START, Cipher, Direction, Fingerprint, Link, LinkError, LinkSocket, Path, Segment,
    SlotSize, Transport, TransportKind, Watch, cipher_pair,
};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::{Builder, Runtime};

use crate::bootstrap::id::BootstrapId;
use crate::bootstrap::messages::{ClientMessage, Join, RootMessage, read_infos};
use crate::bootstrap::registry::Registry;
use crate::bootstrap::store::IdStore;
use crate::net::address::Address;
use crate::net::handshake::{Key, as_acceptor, dial};
use crate::net::manager::Opening;
use crate::net::multiplexer::Frame;
use crate::net::socket::{Socket, encode, is_tampered};
use crate::peers::{PeerInfo, PeerTable, Profile};
use crate::protocol::{Answer, MESSAGE_LIMIT, Request};

/// A socket takes this much without a reader.
const MOST_BYTES: usize = 64 << 10;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().unwrap());

/// A socket on which the peer has said `bytes` and no more, and the peer's end.
fn hearing(bytes: &[u8]) -> (OwnedFd, UnixStream) {
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    theirs.write_all(&bytes[..bytes.len().min(MOST_BYTES)]).unwrap();
    theirs.shutdown(Shutdown::Write).unwrap();
    (ours.into(), theirs)
}

fn with_socket<T>(bytes: &[u8], action: impl AsyncFnOnce(&mut Socket) -> T) -> T {
    let (ours, _theirs) = hearing(bytes);
    RUNTIME.block_on(async { action(&mut Socket::new(ours.into()).unwrap()).await })
}

/// Receives `bytes` as they are, and as the body of a message. What decodes must encode to the
/// same.
fn receive<T: Serialize + DeserializeOwned>(bytes: &[u8], limit: usize) -> Option<T> {
    let receive = |bytes: &[u8]| with_socket(bytes, async |ours| ours.receive::<T>(limit).await);
    let framed = [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
    let message = receive(&framed).or_else(|_| receive(bytes)).ok()?;
    let encoded = encode(&message).unwrap();
    assert_eq!(encode(&postcard::from_bytes::<T>(&encoded[4..]).unwrap()).unwrap(), encoded);
    Some(message)
}

/// `sound`, with the bits of `damage` flipped. That gets past the checks that chance seldom does.
fn damaged(mut sound: Vec<u8>, damage: &[u8]) -> Vec<u8> {
    sound.resize(sound.len().max(damage.len()), 0);
    sound.iter_mut().zip(damage).for_each(|(byte, flipped)| *byte ^= flipped);
    sound
}

fn address() -> Address {
    Address { network: [1; 8], name: [2; 8], unix: true, tcp: vec![([127, 0, 0, 1], 1).into()] }
}

/// Nobody gets through either side of a handshake without the key. The bytes choose its method.
pub fn handshake(bytes: &[u8]) {
    let key = Key::new(b"key");
    assert!(with_socket(bytes, async |socket| as_acceptor(socket, &key, false).await).is_err());
    assert!(with_socket(bytes, async |socket| dial(socket, &key, false).await).is_err());
}

/// Whatever one endpoint can ask of another, or answer.
pub fn control(bytes: &[u8]) {
    receive::<Request>(bytes, MESSAGE_LIMIT);
    receive::<Answer>(bytes, MESSAGE_LIMIT);
    receive::<Opening>(bytes, MESSAGE_LIMIT);
    receive::<Frame>(bytes, MESSAGE_LIMIT);
}

/// Peer infos, and all that is concluded from them.
pub fn peer_table(bytes: &[u8]) {
    static SOUND: LazyLock<Vec<u8>> = LazyLock::new(|| {
        let profile = Profile {
            agreed: vec![("a".into(), "b".into())],
            ..Profile::for_tests(TransportKind::Tcp)
        };
        postcard::to_stdvec(&vec![PeerInfo::new(&profile, address()); 3]).unwrap()
    });
    let infos = postcard::from_bytes::<Vec<PeerInfo>>(&damaged(SOUND.clone(), bytes));
    let Some(infos) = infos.ok().filter(|infos| !infos.is_empty()) else { return };
    assert_eq!(PeerInfo::from_bytes(&infos[0].to_bytes()).as_ref(), Some(&infos[0]));
    let ranks = 0..infos.len() as u32;
    for transport in
        [TransportKind::Auto, TransportKind::Shm, TransportKind::Tcp, TransportKind::Ofi]
    {
        let Ok(peers) = PeerTable::new(infos.clone(), transport) else { continue };
        for (a, b) in ranks.clone().flat_map(|a| ranks.clone().map(move |b| (a, b))) {
            let between = peers.transport_between(a, b);
            assert!(transport == TransportKind::Auto || between == transport);
            assert_eq!(between, peers.transport_between(b, a));
            assert_eq!(peers.is_direct(a, b), peers.is_direct(b, a));
            assert!(peers.sharers_of(a) > 0 && peers.machine_of(a).0 > 0);
        }
    }
}

/// The messages of a bootstrap, and what its root concludes from ranks that come and go.
pub fn bootstrap(bytes: &[u8]) {
    receive::<Join>(bytes, Join::MAX_BYTES);
    receive::<ClientMessage>(bytes, MOST_BYTES);
    if let Some(RootMessage::Complete { entries, .. }) = receive(bytes, MOST_BYTES) {
        let size = entries.len() as u32;
        let _ = read_infos(entries, size);
    }
    let (mut registry, mut rest) = (Registry::default(), bytes);
    while let Ok(((event, join), after)) = postcard::take_from_bytes::<(u8, Join)>(rest) {
        match event % 4 {
            0 => registry.withdraw(join.rank),
            1 => registry.lose(join.rank),
            _ if join.rank < join.size => registry.arrive(join),
            _ => {}
        }
        rest = after;
    }
    let may_succeed = registry.is_complete() && !registry.is_doomed();
    assert!(registry.conclude(Duration::ZERO).is_err() || may_succeed);
}

/// A unique id, and a rendezvous file that holds one.
pub fn bootstrap_id(bytes: &[u8]) {
    let sound = BootstrapId::new(address(), [3; 16]).to_bytes();
    for bytes in [bytes, &damaged(sound.into(), bytes)] {
        let mut file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
        file.write_all(bytes).unwrap();
        let store = IdStore::File(format!("/proc/self/fd/{}", file.as_raw_fd()).into());
        let decoded = BootstrapId::from_bytes(bytes).ok();
        assert!(RUNTIME.block_on(store.read(true)).unwrap().ok() == decoded);
        if let Some(decoded) = decoded {
            assert!(BootstrapId::from_bytes(&decoded.to_bytes()) == Ok(decoded));
        }
    }
}

fn tcp_link(socket: OwnedFd, cipher: Option<Cipher>) -> Link {
    let (segment, _) = Segment::create(Tcp.memory(), SlotSize::FOR_CPUS).unwrap();
    let kind = TransportKind::Tcp;
    let path = Path {
        kind,
        has_peer_access: false,
        fabric_address: &[],
        may_use_device_memory: false,
        ids: [0; 2],
    };
    Link::open_on(&Tcp, &path, (LinkSocket::with_cipher(socket, cipher), 0), &segment, true)
        .unwrap()
}

/// An encrypted request and then a link's message, damaged. Each arrives as it was sent, or not at all.
pub fn records(bytes: &[u8]) {
    let payload = &bytes[..bytes.len().min(MOST_BYTES / 2)];
    let ([senders, receivers], (near, mut far)) =
        (cipher_pair().unwrap(), UnixStream::pair().unwrap());
    let mut wire = Vec::new();
    RUNTIME.block_on(async {
        let mut socket = Socket::new(near.into()).unwrap();
        socket.encrypt_with(senders);
        socket.send_now(&"request").unwrap();
        let (near, cipher) = socket.into_parts();
        let (mut sender, watch) = (tcp_link(near, cipher).sender, &mut Watch::default());
        // SAFETY: a new link has a slot, and the payload fits it.
        unsafe { sender.send(payload.as_ptr(), payload.len(), &Fingerprint::default(), watch) }
            .unwrap();
    });
    far.read_to_end(&mut wire).unwrap();
    let (ours, _theirs) = hearing(&damaged(wire, bytes));
    let (ours, cipher) = RUNTIME.block_on(async {
        let mut socket = Socket::new(ours.into()).unwrap();
        socket.encrypt_with(receivers);
        let request = socket.receive::<String>(MESSAGE_LIMIT).await;
        assert!(request.map_or_else(|error| is_tampered(&error), |it| it == "request"));
        socket.into_parts()
    });
    let mut receiver = tcp_link(ours, cipher).receiver;
    match receiver.peek(&mut Watch::default()).map(|it| it.expect("it has all arrived")) {
        // SAFETY: the message is never released.
        Ok(it) => assert!(unsafe { std::slice::from_raw_parts(it.payload, it.len) } == payload),
        Err(error) => assert_eq!(error, LinkError::Tampered),
    }
}

/// The fragments of a TCP link. No message holds bytes that were not sent.
pub fn frames(bytes: &[u8]) {
    let heads = (1..=20).flat_map(|count| {
        let stamp = COUNTER_START.wrapping_add(count).to_le_bytes();
        stamp.into_iter().chain([0; 60])
    });
    let bytes = damaged(heads.take(bytes.len()).collect(), bytes);
    let mut was_sent = [false; 256];
    bytes.iter().for_each(|&byte| was_sent[usize::from(byte)] = true);
    // The second half comes on a stripe.
    let (first, second) = bytes.split_at(bytes.len() / 2);
    let [(ours, _theirs), (stripe, _their_stripe)] = [first, second].map(hearing);
    let Link { mut receiver, connection, .. } = tcp_link(ours, None);
    connection.add_stripe(Direction::Incoming, LinkSocket::with_cipher(stripe, None));
    loop {
        match receiver.peek(&mut Watch::default()) {
            Ok(message) => {
                let message = message.expect("a socket that has ended never blocks");
                // SAFETY: the message is valid until it is released, which is its last use.
                unsafe {
                    let payload = std::slice::from_raw_parts(message.payload, message.len);
                    assert!(payload.iter().all(|&byte| was_sent[usize::from(byte)]));
                    receiver.release().unwrap();
                }
            }
            Err(error) => return assert!(matches!(error, LinkError::Closed | LinkError::Garbled)),
        }
    }
}
