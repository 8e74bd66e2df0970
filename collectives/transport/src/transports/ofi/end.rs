//! The two ends of a link, which use libfabric or else the link's socket, as its greetings decide.

use std::cell::Cell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::event::PollFlags;

use super::fabric::Fabric;
use super::greeting::Way;
use crate::{Connection, Destination, Inbound, LinkError, Outbound, Wakeup, Watch};

/// A peer's last messages and the end of its socket come by different ways, in either order.
const STRAGGLERS_WITHIN: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub struct End<T: ?Sized> {
    fabric: Arc<Fabric>,
    link: usize,
    connection: Arc<Connection>,
    /// As far as this end has seen.
    way: Cell<Option<Way>>,
    over_socket: Box<T>,
}

impl<T: ?Sized> End<T> {
    pub fn new(
        fabric: Arc<Fabric>,
        link: usize,
        connection: Arc<Connection>,
        over_socket: Box<T>,
    ) -> Box<Self> {
        Box::new(Self { fabric, link, connection, way: Cell::new(None), over_socket })
    }

    fn is_on_socket(&self) -> bool {
        if self.way.get().is_none() {
            let endpoint = &mut self.fabric.enter().endpoint;
            endpoint.start(self.link);
            self.way.set(endpoint.links[self.link].pump.greetings.agreed());
        }
        self.way.get() == Some(Way::Socket)
    }

    /// Says whether all that was published will now arrive with no more help.
    fn drive(&self, watch: &mut Watch) -> bool {
        let endpoint = &mut self.fabric.enter().endpoint;
        endpoint.start(self.link);
        if endpoint.turn() {
            watch.note_progress();
        }
        let pump = &endpoint.links[self.link].pump;
        // A peer that had all it needed may have left without confirming it.
        pump.unsent() == 0 && (pump.sends_in_flight() == 0 || self.connection.ended().is_some())
    }
}

impl<T: Wakeup + ?Sized> Wakeup for End<T> {
    fn arm(&self, watch: &mut Watch) -> Option<LinkError> {
        if self.is_on_socket() {
            return self.over_socket.arm(watch);
        }
        watch.add(&self.connection, PollFlags::empty());
        watch.poll_on_timer();
        let link = &mut self.fabric.enter().endpoint.links[self.link];
        let why = self.connection.ended().or_else(|| link.pump.stopped.clone())?;
        (link.ending_since.get_or_insert_with(Instant::now).elapsed() > STRAGGLERS_WITHIN)
            .then_some(why)
    }

    fn wake(&self) {
        match self.is_on_socket() {
            true => self.over_socket.wake(),
            false => self.fabric.enter().endpoint.start(self.link),
        }
    }
}

impl Outbound for End<dyn Outbound> {
    fn progress(&mut self, watch: &mut Watch) -> Result<bool, LinkError> {
        if self.is_on_socket() { self.over_socket.progress(watch) } else { Ok(self.drive(watch)) }
    }

    /// Only closing the endpoint can take back a send.
    fn poison(&self) {
        self.over_socket.poison();
        let endpoint = &mut self.fabric.enter().endpoint;
        let pump = &mut endpoint.links[self.link].pump;
        pump.stop(LinkError::Aborted);
        if pump.sends_in_flight() > 0 {
            endpoint.close();
        }
    }
}

impl Inbound for End<dyn Inbound> {
    unsafe fn progress(
        &mut self,
        destination: Option<&mut Destination<'_>>,
        watch: &mut Watch,
    ) -> Result<(), LinkError> {
        if self.is_on_socket() {
            // SAFETY: the caller's promise.
            return unsafe { self.over_socket.progress(destination, watch) };
        }
        self.drive(watch);
        Ok(())
    }
}
