//! Ranks, their buffers, and the drivers' counters.

use std::env::current_exe;
use std::ffi::{CString, OsStr, c_char};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Barrier};
use std::thread;
use std::time::Duration;

use anyccl::hal::MemoryKind;
use anyccl::{
    Collective, Communicator, Config, DataType, Device, Memory, Registration, Rendezvous, Result,
    Stream, UniqueId, raw,
};
use bytemuck::Pod;
use cudarc::driver::result;
use emulated_machine::poll_until;

pub const GPUS: [&str; 3] = ["cuda", "xpu", "rocm"];
/// For streams that must overtake each other on an Intel GPU, as those of ranks that share one must.
pub const MANY_QUEUES: (&str, &str) = ("EMULATED_QUEUES", "8");
pub const SLICE_BYTES: usize = 128 << 10;
/// More 32-bit elements than a link's slots hold, so that a send has to wait.
pub const MANY: usize = 10 * SLICE_BYTES / 4 + 3;

/// Stays on loopback, and turns a hang into an error.
pub fn config() -> Config {
    Config::new().interfaces("lo").slice_bytes(SLICE_BYTES).timeout(Duration::from_secs(30))
}

/// Rank `r` has device `r` of its backend, modulo their number.
/// One that is named as in `cuda@b` is on a host of that name.
pub fn connect(config: &Config, backends: &[&str]) -> Vec<Communicator> {
    let id = config.unique_id().unwrap();
    let join = |(rank, &backend): (usize, &&str)| {
        let id = UniqueId::from_bytes(&id.to_bytes()).unwrap();
        let config = match backend.split_once('@') {
            Some((backend, host)) => config.clone().backend(backend).host_id(host),
            None => config.clone().backend(backend),
        };
        config.rank(rank, backends.len()).rendezvous(id).connect_async()
    };
    let joining: Vec<_> = backends.iter().enumerate().map(join).collect();
    joining.into_iter().map(|joining| joining.wait().unwrap()).collect()
}

pub struct Rank<'a> {
    registrations: Vec<Registration>,
    pub comm: Communicator,
    pub stream: Stream,
    barrier: &'a Barrier,
    /// Freed at the end, since a free waits for every stream of the process.
    memory: &'a mut Vec<Arc<Memory>>,
}

/// Runs `body` on a thread for each rank, and gives the results in order.
pub fn on_ranks<T: Send>(
    config: &Config,
    backends: &[&str],
    body: impl Fn(&mut Rank<'_>) -> T + Sync,
) -> Vec<T> {
    let (barrier, body) = (&Barrier::new(backends.len()), &body);
    let mut memories: Vec<_> = backends.iter().map(|_| Vec::new()).collect();
    let comms = connect(config, backends);
    thread::scope(|scope| {
        let start = |(comm, memory): (Communicator, _)| {
            scope.spawn(move || {
                let stream = Stream::new(comm.device()).unwrap();
                body(&mut Rank { registrations: Vec::new(), comm, stream, barrier, memory })
            })
        };
        let threads: Vec<_> = comms.into_iter().zip(&mut memories).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Runs `body` as the only rank in this process.
pub fn as_rank(comm: Communicator, body: impl FnOnce(&mut Rank<'_>)) {
    let (barrier, memory) = (&Barrier::new(1), &mut Vec::new());
    body(&mut Rank {
        registrations: Vec::new(),
        stream: Stream::new(comm.device()).unwrap(),
        comm,
        barrier,
        memory,
    });
}

/// Runs `own` as rank 0, and `peer` as rank 1 in a process that runs the same scenario.
pub fn in_two_processes(
    config: Config,
    peer: impl FnOnce(Communicator),
    own: impl FnOnce(Communicator, Child),
) {
    const MEETING: &str = "THE_PEERS_MEETING";
    let join = |rank, file| config.rank(rank, 2).rendezvous(Rendezvous::File(file)).connect();
    if let Some(file) = std::env::var_os(MEETING) {
        return peer(join(1, file.into()).unwrap());
    }
    let folder = tempfile::tempdir().unwrap();
    let (file, mut command) = (folder.path().join("id"), Command::new(current_exe().unwrap()));
    let child = command.args(std::env::args().skip(1)).env(MEETING, &file).spawn().unwrap();
    own(join(0, file).unwrap(), child);
}

impl Rank<'_> {
    pub fn number(&self) -> usize {
        self.comm.rank()
    }

    /// Waits for the other ranks, without the library.
    pub fn meet(&self) {
        self.barrier.wait();
    }

    pub fn upload<T: Pod>(&mut self, values: &[T]) -> *mut u8 {
        self.upload_as(values, false)
    }

    pub fn upload_as<T: Pod>(&mut self, values: &[T], is_registered: bool) -> *mut u8 {
        let memory = Arc::new(self.comm.device().allocate(size_of_val(values)).unwrap());
        self.registrations.extend(is_registered.then(|| self.comm.register(&memory).unwrap()));
        // SAFETY: both last until the copy has run.
        unsafe { self.stream.copy(memory.as_ptr(), values.as_ptr().cast(), memory.bytes()) }
            .unwrap();
        self.stream.synchronize().unwrap();
        let ptr = memory.as_ptr();
        self.memory.push(memory);
        ptr
    }

    pub fn end_registrations(&mut self) {
        self.registrations.clear();
    }

    pub fn download<T: Pod>(&self, from: *const u8, count: usize) -> Vec<T> {
        download(&self.stream, from, count)
    }

    /// Makes calls as one group, on the rank's stream.
    pub fn enqueue(&self, calls: &[raw::Call<'_>]) -> Result<()> {
        let mut group = raw::Group::new();
        calls
            .iter()
            .try_for_each(|call| group.add(&self.comm, call.clone(), Some(&self.stream)))?;
        // SAFETY: the buffers outlive the rank, and tests read them only in the stream's order.
        unsafe { group.submit() }
    }

    /// Makes a call, and waits for it.
    pub fn run(&self, call: &raw::Call<'_>, on_stream: bool) -> Result<()> {
        // SAFETY: as above.
        unsafe { self.comm.submit(call, on_stream.then_some(&self.stream)) }?;
        self.stream.synchronize()
    }
}

pub fn download<T: Pod>(stream: &Stream, from: *const u8, count: usize) -> Vec<T> {
    let mut values = vec![T::zeroed(); count];
    let bytes = size_of_val(&values[..]);
    // SAFETY: tests give the size of what they uploaded, and both last until the copy has run.
    unsafe { stream.copy(values.as_mut_ptr().cast(), from, bytes) }.unwrap();
    stream.synchronize().unwrap();
    values
}

/// A call on 32-bit integers.
pub fn call(
    collective: Collective,
    send: *const u8,
    recv: *mut u8,
    count: usize,
) -> raw::Call<'static> {
    let mut call = raw::Call::new(collective, DataType::U32, count);
    (call.send, call.recv) = (send, recv);
    call
}

pub fn sum(buffer: *mut u8, count: usize) -> raw::Call<'static> {
    call(Collective::AllReduce, buffer, buffer, count)
}

/// A send or a receive.
pub fn message(
    collective: Collective,
    buffer: *mut u8,
    count: usize,
    peer: usize,
) -> raw::Call<'static> {
    let mut call = call(collective, buffer, buffer, count);
    call.root = peer;
    call
}

/// Differs in every element and for every rank.
pub fn pattern(rank: usize, count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| index.wrapping_mul(2_654_435_761) ^ rank as u32).collect()
}

pub fn sum_of_patterns(ranks: usize, count: usize) -> Vec<u32> {
    let add = |sum: Vec<u32>, rank| {
        sum.iter().zip(pattern(rank, count)).map(|(a, b)| a.wrapping_add(b)).collect()
    };
    (0..ranks).fold(vec![0; count], add)
}

/// Holds a stream until it is opened. Its word is never freed.
pub struct Hold(&'static AtomicU32);

impl Hold {
    pub fn new(stream: &Stream) -> Self {
        let device = stream.device().hal();
        let word = device.allocate(4, MemoryKind::Pinned).unwrap().as_ptr().cast();
        // SAFETY: it is aligned, lasts for good, and is only accessed atomically.
        unsafe {
            let hold = Self(AtomicU32::from_ptr(word));
            hold.0.store(0, Ordering::Release);
            device.wait(word, 1, stream.handle()).unwrap();
            hold
        }
    }

    pub fn open(self) {
        self.0.store(1, Ordering::Release);
    }
}

/// One of the counters of a backend's emulated driver.
pub fn counter(backend: &str, name: &str) -> u64 {
    Device::open(&config().backend(backend)).unwrap();
    loaded_counter(backend, name)
}

/// The same once the driver is loaded, with no call to any entry point.
pub fn loaded_counter(backend: &str, name: &str) -> u64 {
    let file = match backend {
        "cuda" => "libcuda.so.1".into(),
        "rocm" => "libamdhip64.so.7".into(),
        _ => std::env::var_os("ZE_ENABLE_ALT_DRIVERS").unwrap(),
    };
    read_counter(&file, name)
}

/// The same for CUDA.
pub fn cuda_counter(name: &str) -> u64 {
    loaded_counter("cuda", name)
}

/// The same for Level Zero.
pub fn xpu_counter(name: &str) -> u64 {
    loaded_counter("xpu", name)
}

fn read_counter(file: &OsStr, name: &str) -> u64 {
    let name = CString::new(name).unwrap();
    // SAFETY: the driver is loaded already, and this is the function's type.
    unsafe {
        let library = libloading::Library::new(file).unwrap();
        let read = library.get::<unsafe extern "C" fn(*const c_char) -> u64>("emulated_counter");
        read.unwrap()(name.as_ptr())
    }
}

/// Makes a CUDA device's primary context current, as the runtime does.
pub fn make_current(device: usize) {
    // SAFETY: the context is never released.
    unsafe { result::ctx::set_current(result::primary_ctx::retain(device as i32).unwrap()) }
        .unwrap();
}

/// Has so many CUDA devices probed, which no later communicator repeats. Gives the count of kernels.
pub fn kernels_after_probing(devices: usize) -> u64 {
    connect(&config(), &vec!["cuda"; devices]);
    counter("cuda", "kernels")
}

/// Whether something that a background thread does comes about.
pub fn eventually(is_so: impl FnMut() -> bool) -> bool {
    poll_until(Some(Duration::from_secs(20)), is_so)
}
