//! Contexts, each thread's stack of them, and peer access between them.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use emulated_machine::{Handles, Point, Resource, lock};

use crate::device;
use crate::driver::machine;
use crate::error::{Error, Result, check_flags, require};
use crate::out::Out;

const CREATION_FLAGS: u32 = 0x1f;

pub struct Context {
    pub device: usize,
    pub default_stream: DefaultStream,
    handle: OnceLock<usize>,
    is_primary: bool,
    is_active: AtomicBool,
    resets: AtomicU32,
    /// A sticky error, or zero.
    failure: AtomicU32,
    /// The contexts whose memory this one may reach.
    peers: Mutex<Vec<usize>>,
}

/// A context's legacy stream.
#[derive(Default)]
pub struct DefaultStream {
    /// It takes a hardware queue when it is first given work.
    pub queue: OnceLock<emulated_machine::Stream>,
    /// What has been put on blocking streams, destroyed ones too, and may not have run.
    pub blocking_work: Mutex<Vec<Point>>,
}

static CONTEXTS: Handles<Context> = Handles::new();
/// By device, with how often each is retained. Its handle outlasts a reset.
static PRIMARIES: Mutex<BTreeMap<usize, (Arc<Context>, usize)>> = Mutex::new(BTreeMap::new());

thread_local! {
    /// With no destructor, so that other destructors and exit handlers can call the driver.
    static STACK: ManuallyDrop<RefCell<Vec<Arc<Context>>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

fn with_stack<T>(body: impl FnOnce(&mut Vec<Arc<Context>>) -> T) -> T {
    STACK.with(|stack| {
        let stack = &mut *stack.borrow_mut();
        let result = body(stack);
        stack.shrink_to_fit();
        result
    })
}

impl Context {
    fn new(device: usize, is_primary: bool) -> Result<Arc<Self>> {
        let handle = CONTEXTS.insert(Self {
            device,
            default_stream: DefaultStream::default(),
            handle: OnceLock::new(),
            is_primary,
            is_active: AtomicBool::new(true),
            resets: AtomicU32::new(0),
            failure: AtomicU32::new(0),
            peers: Mutex::default(),
        });
        Self::get(handle).inspect(|context| _ = context.handle.set(handle))
    }

    pub fn get(handle: usize) -> Result<Arc<Self>> {
        CONTEXTS.get(handle).map_err(|_| Error::INVALID_CONTEXT)
    }

    /// The calling thread's context, if it can be used.
    pub fn current() -> Result<Arc<Self>> {
        let context = with_stack(|stack| stack.last().cloned()).ok_or(Error::INVALID_CONTEXT)?;
        context.check()?;
        Ok(context)
    }

    pub fn handle(&self) -> usize {
        self.handle.get().copied().unwrap_or_default()
    }

    /// Fails if the context has been destroyed, or has a sticky error.
    pub fn check(&self) -> Result {
        require(self.is_active.load(Ordering::Acquire), Error::CONTEXT_IS_DESTROYED)?;
        let failure = self.failure.load(Ordering::Acquire);
        require(failure == 0, Error(failure))
    }

    /// Makes `error` sticky. The context's queued work is dropped.
    pub fn fail(&self, error: Error) {
        let _ = self.failure.compare_exchange(0, error.0, Ordering::AcqRel, Ordering::Acquire);
    }

    /// Whether kernels here may use device memory that the context `owner` allocated.
    pub fn reaches(&self, owner: usize) -> bool {
        owner == self.handle() || lock(&self.peers).contains(&owner)
    }

    /// Waits for the work of the context, and of any other on its device.
    pub fn synchronize(&self) -> Result {
        machine().queues.wait_for_all(Some(self.device));
        self.check()
    }

    /// Has `reclaim` destroy everything in the context, given its handle.
    fn reset(&self, reclaim: fn(usize)) {
        machine().queues.wait_for_all(Some(self.device));
        self.is_active.store(false, Ordering::Release);
        self.resets.fetch_add(1, Ordering::AcqRel);
        let handle = self.handle();
        reclaim(handle);
        lock(&self.peers).clear();
        CONTEXTS.all().iter().for_each(|other| lock(&other.peers).retain(|&peer| peer != handle));
        self.failure.store(0, Ordering::Release);
    }
}

/// Counts as live for good what only the end of its context freed, which would otherwise hide
/// every leak.
pub fn count_as_leaked(resource: Resource, what: impl std::fmt::Display) {
    std::mem::forget(machine().ledger.track(resource, format!("{what}, until its context ended")));
}

pub fn retain_primary(out: Out<usize>, device: c_int) -> Result {
    let device = device::index(device)?;
    out.fill(|| {
        let mut primaries = lock(&PRIMARIES);
        let (context, retains) = match primaries.remove(&device) {
            Some(entry) => entry,
            None => (Context::new(device, true)?, 0),
        };
        context.is_active.store(true, Ordering::Release);
        primaries.insert(device, (context.clone(), retains + 1));
        Ok(context.handle())
    })
}

pub fn release_primary(device: c_int, reclaim: fn(usize)) -> Result {
    let mut primaries = lock(&PRIMARIES);
    let entry = primaries.get_mut(&device::index(device)?).filter(|(_, retains)| *retains > 0);
    let (context, retains) = entry.ok_or(Error::INVALID_CONTEXT)?;
    *retains -= 1;
    if *retains == 0 {
        context.reset(reclaim);
    }
    Ok(())
}

pub fn reset_primary(device: c_int, reclaim: fn(usize)) -> Result {
    lock(&PRIMARIES).get(&device::index(device)?).inspect(|(context, _)| context.reset(reclaim));
    Ok(())
}

pub fn primary_state(device: c_int, flags: Out<u32>, active: Out<c_int>) -> Result {
    let context = lock(&PRIMARIES).get(&device::index(device)?).map(|entry| entry.0.clone());
    flags.set(0)?;
    active.set(context.is_some_and(|context| context.is_active.load(Ordering::Acquire)).into())
}

pub fn create(out: Out<usize>, flags: u32, device: c_int) -> Result {
    check_flags(flags, CREATION_FLAGS)?;
    out.fill(|| {
        let handle = Context::new(device::index(device)?, false)?.handle();
        push(handle).map(|()| handle)
    })
}

pub fn destroy(handle: usize, reclaim: fn(usize)) -> Result {
    let context = Context::get(handle)?;
    require(!context.is_primary, Error::INVALID_CONTEXT)?;
    CONTEXTS.remove(handle)?.reset(reclaim);
    with_stack(|stack| stack.pop_if(|top| top.handle() == handle));
    Ok(())
}

pub fn push(handle: usize) -> Result {
    require(handle != 0, Error::INVALID_VALUE)?;
    let context = Context::get(handle)?;
    with_stack(|stack| stack.push(context));
    Ok(())
}

pub fn pop(out: Out<usize>) -> Result {
    out.offer(with_stack(Vec::pop).ok_or(Error::INVALID_CONTEXT)?.handle());
    Ok(())
}

pub fn set_current(handle: usize) -> Result {
    let context = (handle != 0).then(|| Context::get(handle)).transpose()?;
    with_stack(|stack| {
        stack.pop();
        stack.extend(context);
    });
    Ok(())
}

pub fn get_current(out: Out<usize>) -> Result {
    out.set(with_stack(|stack| stack.last().map_or(0, |context| context.handle())))
}

pub fn get_device(out: Out<c_int>) -> Result {
    out.set(device::ordinal(Context::current()?.device).ok_or(Error::INVALID_DEVICE)? as c_int)
}

/// A primary context is another one after each reset. It is no work, so it misses a sticky error.
pub fn get_id(handle: usize, out: Out<u64>) -> Result {
    let current = || with_stack(|stack| stack.last().cloned()).ok_or(Error::INVALID_CONTEXT);
    let context = if handle == 0 { current()? } else { Context::get(handle)? };
    require(context.is_active.load(Ordering::Acquire), Error::CONTEXT_IS_DESTROYED)?;
    out.set(((context.handle() as u64) << 16) + u64::from(context.resets.load(Ordering::Acquire)))
}

pub fn synchronize() -> Result {
    Context::current()?.synchronize()
}

pub fn enable_peer_access(handle: usize, flags: u32) -> Result {
    let (context, peer) = (Context::current()?, Context::get(handle)?);
    check_flags(flags, 0)?;
    require(handle != context.handle() && peer.check().is_ok(), Error::INVALID_CONTEXT)?;
    require(device::are_peers(context.device, peer.device), Error::PEER_ACCESS_UNSUPPORTED)?;
    let mut peers = lock(&context.peers);
    require(!peers.contains(&handle), Error::PEER_ACCESS_ALREADY_ENABLED)?;
    peers.push(handle);
    Ok(())
}

pub fn disable_peer_access(handle: usize) -> Result {
    let context = Context::current()?;
    Context::get(handle)?;
    let removed = lock(&context.peers).extract_if(.., |peer| *peer == handle).count();
    require(removed > 0, Error::PEER_ACCESS_NOT_ENABLED)
}
