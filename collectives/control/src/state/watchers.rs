//! The watched rank's end of heartbeat connections.

use std::os::fd::OwnedFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use anyccl_os::lock;
use anyccl_transport::Encryptor;
use tokio::sync::Notify;

use crate::net::multiplexer::Substream;
use crate::net::socket::{encode, encrypt};
use crate::net::stream::ControlStream;
use crate::net::unsent::Unsent;
use crate::protocol::HeartbeatNote;

/// A connection that any thread can write to.
enum Sink {
    Own(OwnedFd, Option<Encryptor>, Unsent),
    Shared(Substream),
}

impl Sink {
    fn write(&mut self, note: &HeartbeatNote) {
        let is_last = matches!(note, HeartbeatNote::Goodbye { .. });
        match self {
            Self::Own(socket, encryptor, unsent) => {
                let Ok(encoded) = encode(note) else { return };
                let bytes = encryptor.as_mut().map(|it| encrypt(&encoded, it)).unwrap_or(encoded);
                let _ = unsent.send(socket, &bytes);
            }
            Self::Shared(substream) => {
                let _ = substream.send(note, None, is_last);
                // This process may be killed before its watcher reads again.
                if is_last
                    || matches!(note, HeartbeatNote::LeftOut(_) | HeartbeatNote::RootCause(_))
                {
                    substream.flush();
                }
            }
        }
    }
}

/// The ranks that hold a heartbeat connection to this one.
pub struct Watchers {
    /// `None` once it has left.
    sockets: Mutex<Option<Vec<(u32, Sink)>>>,
    process: u32,
    admitted: Notify,
    far_windows: AtomicUsize,
}

impl Watchers {
    pub fn new() -> Self {
        let sockets = Mutex::new(Some(Vec::new()));
        let (admitted, far_windows) = (Notify::new(), AtomicUsize::new(0));
        Self { sockets, process: std::process::id(), admitted, far_windows }
    }

    /// False in a forked child.
    pub fn is_of_this_process(&self) -> bool {
        self.process == std::process::id()
    }

    /// Says whether it was let in. A rank that has left says no hello, so that its end is not taken
    /// for a death.
    pub fn admit(&self, rank: u32, stream: ControlStream) -> bool {
        let Some(sockets) = &mut *lock(&self.sockets) else { return false };
        let mut sink = match stream {
            ControlStream::Own(socket) => {
                let (socket, cipher) = socket.into_parts();
                Sink::Own(socket, cipher.map(|(encryptor, _)| encryptor), Unsent::default())
            }
            ControlStream::Shared(substream) => Sink::Shared(substream),
        };
        sink.write(&HeartbeatNote::Hello);
        if self.far_windows.load(Ordering::Relaxed) > 0 {
            sink.write(&HeartbeatNote::FarWindows(true));
        }
        sockets.push((rank, sink));
        self.admitted.notify_one();
        true
    }

    pub async fn until_admitted(&self) {
        self.admitted.notified().await;
    }

    /// Writes a last note to all, and lets no more in.
    pub fn close(&self, goodbye: &HeartbeatNote) {
        for (_, mut sink) in lock(&self.sockets).take().into_iter().flatten() {
            sink.write(goodbye);
        }
    }

    pub fn tell(&self, note: &HeartbeatNote) {
        self.tell_those(note, |_| true);
    }

    pub fn tell_those(&self, note: &HeartbeatNote, is_meant: impl Fn(u32) -> bool) {
        for (_, sink) in lock(&self.sockets).iter_mut().flatten().filter(|it| is_meant(it.0)) {
            sink.write(note);
        }
    }

    pub fn count_far_window(&self, is_open: bool) {
        let change = if is_open { 1 } else { usize::MAX };
        let before = self.far_windows.fetch_add(change, Ordering::Relaxed);
        if before == usize::from(!is_open) {
            self.tell(&HeartbeatNote::FarWindows(is_open));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::socket::narrow_encrypted_pair;
    use crate::protocol::MESSAGE_LIMIT;

    #[tokio::test]
    async fn a_watcher_that_was_slow_to_read_misses_no_note() {
        let (watchers, (ours, mut watcher)) = (Watchers::new(), narrow_encrypted_pair());
        assert!(watchers.admit(1, ControlStream::Own(ours)));
        (0..1000).for_each(|round| watchers.tell(&HeartbeatNote::LeftOut(round)));
        assert!(matches!(watcher.receive(MESSAGE_LIMIT).await, Ok(HeartbeatNote::Hello)));
        for round in 0..1000 {
            watchers.tell(&HeartbeatNote::Hello);
            let note = watcher.receive(MESSAGE_LIMIT).await.unwrap();
            assert!(matches!(note, HeartbeatNote::LeftOut(it) if it == round));
        }
    }
}
