//! How threads wait.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::thread::Thread;
use std::time::Duration;

use anyccl_os::{Backoff, Pause};
use anyccl_transport::{Doorbell, Watch};

/// A thread that is kept busy by some calls still looks for dead peers and deadlines of the others,
/// once in this many rounds.
const PATROL_ROUNDS: u32 = 1024;

/// How a wait begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Spin {
    /// It yields at once, since what it waits for may need this core.
    Never,
    /// It polls all of its calls for some microseconds.
    OnMany,
    /// As long, but it has only one call, and so can linger on each link.
    OnOne,
}

/// Polls until there is an outcome: spinning at first, then yielding, then sleeping. A round that asks
/// to stay awake only ever yields.
#[inline(always)]
pub fn drive<T>(
    spin: Spin,
    doorbell: Option<&Doorbell>,
    mut poll: impl FnMut(&mut Watch) -> Poll<T>,
) -> T {
    let (rounds, reads_per_round) = match spin {
        Spin::Never => (0, 0),
        Spin::OnMany => (256, 0),
        Spin::OnOne => (32, 1024),
    };
    let mut watch = Watch::with_patience(reads_per_round);
    let mut backoff = Backoff::new(rounds);
    let (mut sleep, mut busy_rounds) = (Duration::ZERO, 0u32);
    loop {
        let before = watch.progress();
        if let Poll::Ready(outcome) = poll(&mut watch) {
            return outcome;
        }
        let (moved, stays_awake) = (watch.progress() != before, watch.take_stay_awake());
        if watch.is_armed() {
            watch.sleep(if moved || stays_awake { Duration::ZERO } else { sleep }, doorbell);
        }
        if moved {
            backoff.reset();
            busy_rounds = busy_rounds.wrapping_add(1);
            if busy_rounds.is_multiple_of(PATROL_ROUNDS) {
                sleep = Duration::ZERO;
                watch.arm();
            }
        } else if stays_awake {
            backoff.reset();
            thread::yield_now();
        } else if let Pause::Sleep(duration) = backoff.pause() {
            sleep = duration;
            watch.arm();
        }
    }
}

/// Waits for one of the library's futures. Unlike tokio's, it may be called inside a runtime.
pub fn block_on<F: Future>(future: F) -> F::Output {
    struct Unparker(Thread);

    impl Wake for Unparker {
        fn wake(self: Arc<Self>) {
            self.0.unpark();
        }
    }

    let waker = Waker::from(Arc::new(Unparker(thread::current())));
    let mut future = pin!(future);
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(outcome) => return outcome,
            Poll::Pending => thread::park(),
        }
    }
}
