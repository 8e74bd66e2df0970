//! What the library costs its process. These measure the whole process, so they take turns.

mod common;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::sync::atomic::{AtomicIsize, Ordering};
use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};

use anyccl::{
    Algorithm, Call, Collective, Communicator, Config, DataType, Group, Keyword, ReduceOp, Stream,
    Transport, raw,
};
use common::transports;

const MIB: usize = 1 << 20;

struct Counting;

static HEAP_BYTES: AtomicIsize = AtomicIsize::new(0);
thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

// SAFETY: it only forwards to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        HEAP_BYTES.fetch_add(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, ptr: *mut u8, layout: Layout) {
        HEAP_BYTES.fetch_sub(layout.size() as isize, Ordering::Relaxed);
        // SAFETY: the contracts are the same.
        unsafe { System.dealloc(ptr, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn alone() -> impl Drop {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    eventually("the last test's threads end", || library_threads().is_empty());
    turn
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !holds() {
        assert!(Instant::now() < deadline, "timed out before {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn connect(transport: Transport, ranks: usize) -> Vec<Communicator> {
    Config::new().transport(transport).timeout(Duration::from_secs(120)).connect_all(ranks).unwrap()
}

fn on_each(comms: &[Communicator], body: impl Fn(&Communicator) + Sync) {
    std::thread::scope(|scope| comms.iter().for_each(|comm| drop(scope.spawn(|| body(comm)))));
}

/// The `status` of each of the library's threads.
fn library_threads() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().flatten();
    let statuses = tasks.filter_map(|task| fs::read_to_string(task.path().join("status")).ok());
    statuses.filter(|status| status.starts_with("Name:\tanyccl-")).collect()
}

/// The sum of one of the sizes in `smaps`, over every mapping of the files with this name.
fn mapped_bytes(name: &str, field: &str) -> usize {
    let bytes = |mapping: &str| {
        let kibibytes = mapping.lines().find_map(|line| line.strip_prefix(field))?;
        Some(kibibytes.strip_suffix("kB")?.trim().parse::<usize>().ok()? << 10)
    };
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    maps.split(name).skip(1).map(|mapping| bytes(mapping).unwrap()).sum()
}

/// The size of every link and pool, whether its pages have been touched or not.
fn shared_bytes() -> usize {
    mapped_bytes("anyccl-link", "Size:") + mapped_bytes("anyccl-pool", "Size:")
}

/// Starts every kind of thread, and opens every link.
fn use_everything(comm: &Communicator, stream: &Stream) {
    comm.enqueue(Call::all_to_all(vec![0u8; comm.size()]), stream).wait().unwrap();
    let mut group = Group::new();
    for peer in 0..comm.size() {
        group.add(comm, Call::send(vec![0u8], peer)).unwrap();
        group.add(comm, Call::recv(vec![0u8], peer)).unwrap();
    }
    group.run().unwrap();
}

#[test]
fn memory_does_not_grow_with_the_message() {
    const RANKS: usize = 8;
    let _alone = alone();
    let heap_before = HEAP_BYTES.load(Ordering::Relaxed);
    let comms = connect(Transport::Shm, RANKS);
    on_each(&comms, |comm| use_everything(comm, &Stream::new(comm.device()).unwrap()));
    let after_messages_of = |bytes: usize| {
        on_each(&comms, |comm| {
            let mut data = vec![0f32; bytes / 4];
            for &algorithm in Algorithm::ALL {
                let op = ReduceOp::pre_mul_sum(0.5f32);
                let calls = [
                    (Collective::AllReduce, Call::all_reduce as fn(_, _) -> _),
                    (Collective::ReduceScatter, Call::reduce_scatter),
                    (Collective::AllToAll, |data, _| Call::all_to_all(data)),
                ];
                for (_, call) in
                    calls.iter().filter(|(collective, _)| algorithm.serves(*collective))
                {
                    data = comm.run(call(data, op).algorithm(algorithm)).unwrap();
                }
            }
        });
        // A dial that has crossed its peer's keeps a task for half a second.
        std::thread::sleep(Duration::from_secs(1));
        let heap = (HEAP_BYTES.load(Ordering::Relaxed) - heap_before) as usize;
        (heap + shared_bytes()) / RANKS
    };
    let (small, large) = (after_messages_of(2 * MIB), after_messages_of(20 * MIB));
    assert!((28 * MIB..=32 * MIB).contains(&large), "{large} bytes a rank");
    assert!(large.abs_diff(small) < 4096, "{small} bytes a rank, then {large}");
}

/// Slots would fill 2 MiB of each rank's links. Only the first messages, ahead of the pool, use them.
#[test]
fn a_ring_passes_its_messages_on_in_the_pool() {
    const RANKS: usize = 4;
    let _alone = alone();
    let comms = connect(Transport::Shm, RANKS);
    on_each(&comms, |comm| {
        let data: Vec<_> = (0..MIB as u32).collect();
        let sums = comm.run(Call::all_reduce(data, ReduceOp::Sum).algorithm(Algorithm::Ring));
        assert!(sums.unwrap().into_iter().eq((0..MIB as u32).map(|it| it * RANKS as u32)));
    });
    let in_links = mapped_bytes("anyccl-link", "Rss:") / RANKS;
    assert!(in_links < MIB, "{in_links} bytes a rank");
    drop(comms);
    eventually("the pool is given back", || shared_bytes() == 0);
}

#[test]
fn blocking_calls_allocate_nothing_once_warm() {
    let _alone = alone();
    for transport in transports() {
        let comms = connect(transport, 2);
        let warm = Barrier::new(2);
        on_each(&comms, |comm| {
            let (mut large, mut small) = (vec![0f32; MIB], [0f32; 3]);
            let mut round = |pause| {
                comm.all_reduce(&mut large, ReduceOp::Avg).unwrap();
                comm.all_gather_v(&mut small, &[1, 2]).unwrap();
                comm.broadcast(&mut small, 1).unwrap();
                if comm.rank() == 0 {
                    // The peer goes to sleep meanwhile.
                    std::thread::sleep(pause);
                    comm.send(&small, 1).unwrap();
                } else {
                    comm.recv(&mut small, 0).unwrap();
                }
                comm.barrier().unwrap();
            };
            round(Duration::ZERO);
            warm.wait();
            let before = ALLOCATIONS.get();
            (0..10).for_each(|milliseconds| round(Duration::from_millis(milliseconds)));
            assert_eq!(ALLOCATIONS.get() - before, 0);
        });
    }
}

#[test]
fn a_call_that_ends_at_once_on_an_idle_stream_allocates_nothing() {
    let _alone = alone();
    let comm = connect(Transport::Shm, 1).remove(0);
    let stream = Stream::new(comm.device()).unwrap();
    let mut allocations = Vec::with_capacity(3);
    for round in 0..3 {
        let (input, mut output) = ([round; 100], [-1; 100]);
        let mut call = raw::Call::new(Collective::AllReduce, DataType::I32, input.len());
        (call.send, call.recv) = (input.as_ptr().cast(), output.as_mut_ptr().cast());
        let before = ALLOCATIONS.get();
        // SAFETY: the buffers outlive the wait.
        unsafe { comm.submit(&call, Some(&stream)) }.unwrap();
        stream.synchronize().unwrap();
        allocations.push(ALLOCATIONS.get() - before);
        assert_eq!(output, input);
    }
    assert_eq!(allocations[1..], [0, 0]);
}

#[test]
fn an_idle_communicator_never_wakes_and_a_dropped_one_leaves_nothing() {
    let _alone = alone();
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    // A dropped stream's counters may wait for the next one's, and keep the memory pool's descriptor open.
    let _in_the_pool = connect(Transport::Shm, 1)[0].device().allocate(1).unwrap();
    eventually("the first communicator's threads end", || library_threads().is_empty());
    let before = descriptors();

    for transport in transports() {
        let comms = connect(transport, 3);
        let streams: Vec<_> =
            comms.iter().map(|comm| Stream::new(comm.device()).unwrap()).collect();
        on_each(&comms, |comm| use_everything(comm, &streams[comm.rank()]));
        let switches = || {
            let threads = library_threads();
            assert!(threads.len() > comms.len());
            let lines = threads.iter().flat_map(|status| status.lines());
            let asleep = threads.iter().all(|status| status.contains("State:\tS"));
            asleep.then(|| lines.filter(|line| line.contains("ctxt_switches")).collect::<String>())
        };
        eventually("every thread sleeps for a whole second", || {
            switches().is_some_and(|first| {
                std::thread::sleep(Duration::from_secs(1));
                switches() == Some(first)
            })
        });

        drop((comms, streams));
        let _unused =
            Config::new().interfaces("lo").timeout(Duration::from_millis(100)).unique_id().unwrap();
        eventually("all is given back", || {
            (library_threads().len(), shared_bytes(), descriptors()) == (0, 0, before)
        });
    }
}

#[test]
fn shrinking_leaves_nothing_with_the_parent() {
    let _alone = alone();
    let descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    drop(connect(Transport::Shm, 1));
    eventually("the first communicator's threads end", || library_threads().is_empty());
    let before = descriptors();

    for transport in transports() {
        let comms = connect(transport, 4);
        on_each(&comms, |comm| comm.barrier().unwrap());
        let with_parents = descriptors();
        on_each(&comms, |comm| {
            for excluded in (0..4).cycle().take(24) {
                if comm.rank() != excluded {
                    comm.shrink(&[excluded]).unwrap().barrier().unwrap();
                }
                comm.barrier().unwrap();
            }
        });
        // The parents' heartbeat connections may have been on their way when those were counted.
        let most = with_parents + 2 * comms.len();
        eventually("the shrinks' sockets close", || descriptors() <= most);
        drop(comms);
        eventually("all is given back", || {
            (library_threads().len(), shared_bytes(), descriptors()) == (0, 0, before)
        });
    }
}
