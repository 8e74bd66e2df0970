//! What someone between two ranks sees, and can do. This program has a `connect` of its own, which puts
//! a relay into each of its TCP connections.

use std::cell::Cell;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use anyccl::{Communicator, Config, Encryption, ReduceOp, Transport};
use anyccl_os::lock;

const PAYLOAD: &[u8; 16] = b"a rank's payload";
/// The name of a setting, which each rank sends at start-up and in a shrink.
const CONTROL: &[u8] = b"ANYCCL_DETERMINISTIC";
const CAUSE: &str = "changed on the network, and failed authentication";

/// No stream but a link's grows this long here.
const LINK_BYTES: usize = 4096;

struct Wire {
    /// What has passed, for each direction of each connection.
    streams: Vec<Vec<u8>>,
    /// How many more bytes pass on links before one is flipped.
    until_flip: Option<usize>,
}

static WIRE: Mutex<Wire> = Mutex::new(Wire { streams: Vec::new(), until_flip: None });

thread_local! {
    static IS_RELAY: Cell<bool> = const { Cell::new(false) };
}

/// # Safety
///
/// As for the C library's.
#[unsafe(no_mangle)]
unsafe extern "C" fn connect(socket: i32, address: *const libc::sockaddr, len: u32) -> i32 {
    // SAFETY: the caller's promise, and an address has the type that its family says.
    unsafe {
        if i32::from((*address).sa_family) == libc::AF_INET && !IS_RELAY.replace(true) {
            let mut address = address.cast::<libc::sockaddr_in>().read();
            let port = u16::from_be(address.sin_port);
            address.sin_port = relay_to(port).unwrap_or(port).to_be();
            IS_RELAY.set(false);
            return libc::syscall(libc::SYS_connect, socket, &address, len) as i32;
        }
        libc::syscall(libc::SYS_connect, socket, address, len) as i32
    }
}

/// Gives the port of a relay for one connection.
fn relay_to(port: u16) -> Option<u16> {
    let far = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).ok()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let own_port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let near = listener.accept().unwrap().0;
        std::thread::scope(|scope| {
            scope.spawn(|| pass_on(&near, &far));
            pass_on(&far, &near);
        });
    });
    Some(own_port)
}

fn pass_on(mut from: &TcpStream, mut to: &TcpStream) {
    let _ = to.set_nodelay(true);
    let stream = {
        let streams = &mut lock(&WIRE).streams;
        streams.push(Vec::new());
        streams.len() - 1
    };
    let mut bytes = vec![0; 1 << 16];
    while let Ok(len @ 1..) = from.read(&mut bytes) {
        let mut wire = lock(&WIRE);
        if let Some(place) = wire.until_flip.filter(|_| wire.streams[stream].len() > LINK_BYTES) {
            bytes[..len].get_mut(place).into_iter().for_each(|byte| *byte ^= 4);
            wire.until_flip = place.checked_sub(len);
        }
        wire.streams[stream].extend(&bytes[..len]);
        drop(wire);
        if to.write_all(&bytes[..len]).is_err() {
            break;
        }
    }
    let _ = to.shutdown(Shutdown::Write);
}

fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    lock(&TURN)
}

fn on_both<T: Send>(body: impl Fn(usize) -> T + Sync) -> [T; 2] {
    let body = &body;
    std::thread::scope(|scope| {
        [0, 1].map(|rank| scope.spawn(move || body(rank))).map(|it| it.join().unwrap())
    })
}

/// With no encryption given, the ranks have the default.
fn join(hosts: [&str; 2], encryption: Option<Encryption>) -> [Communicator; 2] {
    lock(&WIRE).streams.iter_mut().for_each(Vec::clear);
    let config = Config::new().interfaces("lo").timeout(Duration::from_secs(30));
    let config = encryption.into_iter().fold(config.transport(Transport::Tcp), Config::encrypt);
    // A unique id would lead to a Unix socket.
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port();
    let url = format!("tcp://127.0.0.1:{port}").parse::<anyccl::Rendezvous>().unwrap();
    let config = config.rendezvous(url).secret("the job's");
    on_both(|rank| config.clone().rank(rank, 2).host_id(hosts[rank]).connect().unwrap())
}

fn was_seen(text: &[u8]) -> bool {
    lock(&WIRE).streams.iter().any(|stream| stream.windows(text.len()).any(|it| it == text))
}

#[test]
fn it_sees_only_what_the_setting_leaves_in_the_clear() {
    let _alone = alone();
    // Whether it can read the start-up, a shrink and the payloads.
    for (hosts, encryption, expected) in [
        (["a", "b"], None, [false; 3]),
        (["a", "b"], Some(Encryption::Always), [false; 3]),
        (["a", "b"], Some(Encryption::Never), [true; 3]),
        (["a", "a"], None, [false, true, true]),
        (["a", "a"], Some(Encryption::Always), [false; 3]),
    ] {
        let comms = join(hosts, encryption);
        let sees_start_up = was_seen(CONTROL);
        lock(&WIRE).streams.iter_mut().for_each(Vec::clear);
        on_both(|rank| {
            let child = comms[rank].shrink(&[]).unwrap();
            for (comm, count) in [(&comms[rank], 1), (&comms[rank], 100), (&child, 20_000)] {
                let mut data = if rank == 0 { PAYLOAD.repeat(count) } else { vec![0; 16 * count] };
                comm.all_reduce(&mut data, ReduceOp::Sum).unwrap();
                assert!(data == PAYLOAD.repeat(count));
            }
        });
        assert!(lock(&WIRE).streams.iter().map(Vec::len).sum::<usize>() > 2 * 16 * 20_000);
        let seen = [sees_start_up, was_seen(CONTROL), was_seen(PAYLOAD)];
        assert_eq!(seen, expected, "{hosts:?} {encryption:?}");
    }
}

/// Each rank's error, or whether its result is right.
fn all_reduce_with_flip(
    encryption: Option<Encryption>,
    count: usize,
    place: usize,
) -> [Result<bool, String>; 2] {
    let comms = join(["a", "b"], encryption);
    let all_reduce = |rank: usize| {
        let mut data = vec![1u8; count];
        comms[rank].all_reduce(&mut data, ReduceOp::Sum).map_err(|error| error.to_string())?;
        Ok(data.iter().all(|&it| it == 2))
    };
    for _ in 0..LINK_BYTES.div_ceil(count.max(64)) + 1 {
        assert_eq!(on_both(all_reduce), [Ok(true), Ok(true)]);
    }
    lock(&WIRE).until_flip = Some(place);
    let outcomes = on_both(all_reduce);
    assert_eq!(lock(&WIRE).until_flip.take(), None);
    outcomes
}

#[test]
fn a_bit_that_it_flips_fails_the_call_and_never_changes_a_result() {
    let _alone = alone();
    let in_a_header = [(4, 0), (4, 5), (4, 33), (4, 70)];
    for (count, place) in
        in_a_header.into_iter().chain([(1000, 500), (1 << 20, 300_000), (1 << 20, 2_000_000)])
    {
        let outcomes = all_reduce_with_flip(None, count, place);
        let names_cause = |it: &Result<_, String>| it.as_ref().is_err_and(|it| it.contains(CAUSE));
        assert!(outcomes.iter().any(names_cause), "{place}: {outcomes:?}");
        assert!(outcomes.iter().all(|it| names_cause(it) || *it == Ok(true)), "{outcomes:?}");
    }
    assert!(all_reduce_with_flip(Some(Encryption::Never), 1000, 500).contains(&Ok(false)));
}
