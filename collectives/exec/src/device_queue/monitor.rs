//! Following the kernel's calls on one queue.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU64, fence};
use std::sync::{Arc, Mutex};

use anyccl_control::CallLog;
use anyccl_hal::{EventHandle, Result};
use anyccl_kernels::{LOGGED_CALLS, Ledger, LinkWords, QUEUE_STATE_BYTES};
use anyccl_os::lock;
use anyccl_transport::{Fingerprint, LinkError, Watch};

use super::Port;
use crate::device::Mapped;
use crate::{Fault, Resources};

/// Of the calls that the ledger remembers, those that the kernel cannot be about to overwrite.
const READABLE_CALLS: u64 = LOGGED_CALLS as u64 - 2;

/// One queue's ledger, and the links that the kernel has used in it.
#[derive(Debug)]
pub struct Monitor {
    pub ledger: Mapped<Ledger>,
    /// See [`anyccl_kernels::Call`] for these two.
    pub state: u64,
    pub salt: u64,
    last_launched: AtomicU64,
    followed: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    links: Vec<(Arc<Port>, Mapped<LinkWords>)>,
    uses_network: bool,
    begun: u64,
    ended: u64,
    moves: u64,
    /// The last call that it began.
    call: Fingerprint,
}

/// Where the kernel is in a queue.
#[derive(Debug)]
pub struct KernelProgress {
    /// The last call that it has ended, all of which are now in the log.
    pub ended: u64,
    /// The call that it is in, by number.
    pub running: Option<(u64, Fingerprint)>,
    /// The rank that this waits for, if any, or why it cannot go on.
    pub awaited: std::result::Result<Option<u32>, Fault>,
    /// Whether it has a link whose messages only the CPU can carry.
    pub uses_network: bool,
}

impl Monitor {
    /// For a queue on which the kernel has yet to run a call.
    pub fn new(resources: &Resources) -> Result<Self> {
        Ok(Self {
            ledger: resources.share()?,
            state: resources.kernel_state(QUEUE_STATE_BYTES)?,
            salt: RandomState::new().hash_one(()),
            last_launched: AtomicU64::new(0),
            followed: Mutex::default(),
        })
    }

    /// Takes in that the kernel gets the call with this number, and says whether it got the one before.
    pub fn launch(&self, number: u64) -> bool {
        self.last_launched.swap(number, Relaxed) + 1 == number && number > 1
    }

    /// The last such number, or 0.
    pub fn last_launched(&self) -> u64 {
        self.last_launched.load(Relaxed)
    }

    /// Gives what makes the replays that wait for `event` from then on read the ledger and the abort word.
    /// `reason` differs from the last one.
    pub fn outdate(
        &self,
        event: EventHandle,
        reason: u64,
    ) -> impl Fn(&Resources) -> Result<()> + use<> {
        let (word, generation) = (self.state, self.salt.wrapping_add(reason) as u32);
        move |resources| {
            let (device, stream) = (resources.device(), resources.stream()?);
            // SAFETY: the rank's resources keep all three.
            unsafe {
                device
                    .signal(word as *mut u32, generation, stream)
                    .and(device.record_event(event, stream))
            }
        }
    }

    pub fn follow(&self, port: Arc<Port>, words: Mapped<LinkWords>) {
        let mut state = lock(&self.followed);
        state.uses_network |= !port.is_shared;
        state.links.push((port, words));
    }

    /// Tells the kernel that the calls up to `number` have ended.
    pub fn serve(&self, number: u64) {
        if self.ledger.served.load(Relaxed) < number {
            self.ledger.served.fetch_max(number, Release);
        }
    }

    /// Whether the kernel is in a call, or would have to wait for an earlier one before it began a replay.
    pub fn has_unfinished_call(&self) -> bool {
        let Ledger { served, floor, begun, ended, .. } = &*self.ledger;
        let [served, ended, begun, floor] =
            [served, ended, begun, floor].map(|it| it.load(Acquire));
        begun > ended || floor > served.max(ended)
    }

    /// Brings `log` up to date through `begin`, and does what the kernel cannot for its links. Only
    /// one thread polls.
    pub fn poll(
        &self,
        log: &CallLog,
        watch: &mut Watch,
        begin: impl FnMut(u64, &Fingerprint),
    ) -> KernelProgress {
        let state = &mut *lock(&self.followed);
        let [ended, begun, moves] =
            [&self.ledger.ended, &self.ledger.begun, &self.ledger.moves].map(|it| it.load(Acquire));
        // The kernel's stores may arrive in any order, so a call counts only once it can be logged.
        let begun = self.copy_calls(state, begun, log, begin);
        let ended = ended.min(begun);
        let has_moved = (begun, ended, moves) != (state.begun, state.ended, state.moves);
        if has_moved {
            if ended != state.ended {
                log.end(ended);
            }
            (state.begun, state.ended, state.moves) = (begun, ended, moves);
            watch.note_progress();
        }
        let running = (begun > ended).then_some((begun, state.call));
        let mut links = state.links.iter().filter(|_| has_moved || running.is_some());
        let awaited = links.try_fold(None, |awaited, (port, words)| {
            let number = running.map(|(number, _)| number as u32);
            Ok(awaited.or(serve_link(port, words, number, has_moved, watch)?))
        });
        KernelProgress { ended, running, awaited, uses_network: state.uses_network }
    }

    /// Gives the last call that it has come to. The kernel does not wait for this, so the oldest may be gone.
    fn copy_calls(
        &self,
        state: &mut State,
        begun: u64,
        log: &CallLog,
        mut begin: impl FnMut(u64, &Fingerprint),
    ) -> u64 {
        let logged = state.begun.max(self.ledger.served.load(Relaxed));
        let first = logged.max(begun.saturating_sub(READABLE_CALLS)) + 1;
        if first > logged + 1 {
            log.forget_before(first);
        }
        let mut reached = 0;
        for number in first..=begun {
            let Some(call) = self.ledger.call(number) else { return state.begun.max(reached) };
            (state.call, reached) = (bytemuck::cast(call), number);
            begin(number, &state.call);
        }
        begun
    }
}

/// Gives the link's peer if the call with this number waits for it.
fn serve_link(
    port: &Port,
    words: &LinkWords,
    number: Option<u32>,
    has_moved: bool,
    watch: &mut Watch,
) -> std::result::Result<Option<u32>, Fault> {
    let wanted = |port: &anyccl_kernels::WaitReport| {
        let word = port.wanted.load(Relaxed);
        (Some((word >> 32) as u32) == number).then_some(word as u32)
    };
    if !port.is_outgoing {
        check(port.peer, &words.port)?;
    }
    let mut is_free = port.proxy(wanted(&words.port), has_moved, watch)?;
    let unflushed = |&count: &u32| port.is_outgoing && count != words.flushed.load(Relaxed);
    if let Some(count) = wanted(&words.flush).filter(unflushed) {
        // The messages were published before the kernel asked.
        fence(Acquire);
        match port.flush(watch)? {
            true => words.flushed.store(count, Release),
            false => is_free = false,
        }
    }
    Ok((!is_free).then_some(port.peer))
}

fn check(peer: u32, port: &anyccl_kernels::WaitReport) -> std::result::Result<(), Fault> {
    let header = |words: &[AtomicU64; 4]| {
        let [len, fingerprint @ ..] = words.each_ref().map(|word| word.load(Relaxed));
        (bytemuck::cast(fingerprint), len as usize)
    };
    match port.fault.load(Acquire) {
        0 => Ok(()),
        anyccl_kernels::WaitReport::MISMATCH => {
            Err(Fault::Mismatch { peer, ours: header(&port.ours), theirs: header(&port.theirs) })
        }
        _ => Err(Fault::Link(peer, LinkError::Aborted)),
    }
}
