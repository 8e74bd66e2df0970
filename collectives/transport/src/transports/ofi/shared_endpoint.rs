//! One libfabric endpoint, and the pumps of all the links that share it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Instant;

use anyccl_fabric::{
    Buffer, Completion, DeviceRegistrar, Endpoint, Idle, Peer, Region, Registration,
};
use anyccl_os::Pages;

use super::greeting::Greetings;
use super::pump::{Direction, Pump, Terms, broken_link, receives};
use super::transfer::{Party, Stage, Transfer};
use super::window::{Operation, Owner};
use crate::LinkError;
use crate::{Connection, Ring};

pub struct LinkState {
    pub pump: Pump,
    /// When a waiter first saw a sign that it has ended.
    pub ending_since: Option<Instant>,
    is_due: bool,
}

pub struct SharedEndpoint {
    endpoint: Endpoint,
    pub links: Vec<LinkState>,
    transfers: Vec<Transfer>,
    /// The owners of any other memory that the provider has been shown.
    kept: Vec<Box<dyn Send>>,
    peers: HashMap<Box<[u8]>, Peer>,
    /// The endpoint itself, once [it has been asked for](Self::own).
    own: Peer,
    /// How many more the provider can keep waiting.
    spare_receives: usize,
    /// The links that may have something to start.
    due: Vec<usize>,
    is_closed: bool,
}

impl SharedEndpoint {
    pub fn new(endpoint: Endpoint) -> Self {
        let (links, transfers, kept, peers, due) = Default::default();
        let (own, spare_receives) = (Peer::NONE, endpoint.most_receives());
        Self { endpoint, links, transfers, kept, peers, own, spare_receives, due, is_closed: false }
    }

    pub fn peer(&mut self, address: &[u8]) -> Result<Peer, String> {
        Ok(match self.peers.entry(address.into()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(self.endpoint.insert(address)?),
        })
    }

    /// The endpoint as its own peer, which links need before they use device memory.
    pub fn own(&mut self) -> Result<Peer, String> {
        let address = self.endpoint.address().to_vec();
        self.peer(&address).inspect(|&own| self.own = own)
    }

    /// Keeps `owner` until the provider is sure to have let go of all memory.
    pub fn keep(&mut self, owner: impl Send + 'static) {
        self.kept.push(Box::new(owner));
    }

    /// Registered host memory that is all zeros, and lasts as long as `self`.
    pub fn allocate(&mut self, bytes: usize) -> Result<(NonNull<[u8]>, Region), String> {
        let (pages, memory) = backed_pages(bytes)?;
        self.keep(pages);
        // SAFETY: it is kept until the endpoint is closed.
        Ok((memory, unsafe { self.endpoint.register(memory) }?))
    }

    /// Finds out whether so much more host memory can be registered.
    pub fn try_to_pin(&mut self, bytes: usize) -> Result<(), String> {
        let (pages, memory) = backed_pages(bytes)?;
        // SAFETY: nothing uses the region, and the pages are kept unless it has been released.
        unsafe {
            let region = self.endpoint.register(memory)?;
            if !self.endpoint.release(region) {
                self.keep(pages);
            }
        }
        Ok(())
    }

    pub fn device_registrar(&mut self) -> Result<DeviceRegistrar, String> {
        Ok(self.endpoint.device_registrar()?)
    }

    /// # Safety
    ///
    /// It was registered for this endpoint, and the memory's owner is [kept](Self::keep).
    pub unsafe fn adopt(&mut self, registration: Registration) -> Result<Region, String> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.endpoint.adopt(registration) }?)
    }

    /// Adds a link to the endpoint at `address`, and gives its number. Each ring comes with the tag
    /// of its messages, the outgoing one first. The link has yet to be [started](Self::start).
    pub fn add(
        &mut self,
        address: &[u8],
        [out, back]: [(Ring, u64); 2],
        (is_split, warn): (bool, Option<fn(&str)>),
        connection: &Arc<Connection>,
    ) -> Result<usize, String> {
        let link = self.links.len();
        let mut directions =
            [(0, out), (1, back)].map(|(nth, (ring, tag))| Direction::new(link, nth, ring, tag));
        let admitted = self.admit(address, &mut directions, receives(is_split));
        let terms = Terms { peer: *admitted.as_ref().unwrap_or(&Peer::NONE), is_split, warn };
        let mut pump = Pump::new(terms, directions, Greetings::new(Arc::downgrade(connection)));
        admitted.map(drop).or_else(|why| pump.decline(why))?;
        self.links.push(LinkState { pump, ending_since: None, is_due: false });
        Ok(link)
    }

    /// Takes all that a link needs of the provider, or none of it.
    fn admit(
        &mut self,
        address: &[u8],
        [out, back]: &mut [Direction; 2],
        receives: usize,
    ) -> Result<Peer, String> {
        let spare = self.spare_receives.checked_sub(receives).ok_or_else(|| {
            format!(
                "the receive queue of libfabric's {} is full after {} links; \
                 see its RX_SIZE in `fi_info -e`",
                self.endpoint.provider(),
                self.links.len()
            )
        })?;
        let peer = self.peer(address)?;
        let mut register = |ring: &Ring| {
            if self.endpoint.needs_backed_pages() {
                ring.populate();
            }
            // SAFETY: the link keeps its rings until the endpoint is closed.
            unsafe { self.endpoint.register(ring.pages()) }
        };
        out.region = register(&out.ring)?;
        back.region = register(&back.ring).inspect_err(|_| {
            // SAFETY: nothing has used it, and the ring is kept unless that succeeds.
            if !unsafe { self.endpoint.release(out.region) } {
                self.keep(out.ring.clone());
            }
        })?;
        self.spare_receives = spare;
        Ok(peer)
    }

    /// Starts what a link can. What must wait is tried again at each turn.
    pub fn start(&mut self, link: usize) {
        let LinkState { pump, is_due, .. } = &mut self.links[link];
        if !pump.advance(&mut self.endpoint, self.own) && !std::mem::replace(is_due, true) {
            self.due.push(link);
        }
    }

    /// Gives a number for a message that belongs to no link. It moves as it is [polled](Self::poll).
    ///
    /// # Safety
    ///
    /// As for [`Transfer::new`].
    pub unsafe fn queue(&mut self, bytes: Buffer, party: Party, tag: u64) -> usize {
        let number = self.transfers.len();
        // SAFETY: the caller's promise.
        self.transfers.push(unsafe { Transfer::new(number, bytes, party, tag) });
        number
    }

    /// How far the slowest of these has come.
    pub fn poll(&mut self, transfers: &[usize]) -> Result<Stage, String> {
        loop {
            let advance = |least: Stage, &number: &usize| {
                self.transfers[number].advance(&mut self.endpoint).map(|it| it.min(least))
            };
            let stage = transfers.iter().try_fold(Stage::Ended, advance)?;
            if stage == Stage::Ended || !self.turn() {
                return Ok(stage);
            }
        }
    }

    /// Lets the provider work, and says whether any operation ended.
    pub fn turn(&mut self) -> bool {
        if self.is_closed {
            return false;
        }
        let (Self { endpoint, links, transfers, due, own, .. }, mut has_moved) = (self, false);
        let turned = endpoint.complete(|Completion { context, outcome }| {
            // SAFETY: every context is the start of an operation, which is now ours again.
            let &Operation { owner, place, .. } = unsafe { context.cast::<Operation>().as_ref() };
            match owner {
                Owner::Transfer(number) => transfers[number].outcome = Some(outcome),
                Owner::Link(link, window) => {
                    let LinkState { pump, is_due, .. } = &mut links[link];
                    pump.note(window, place, outcome);
                    if !std::mem::replace(is_due, true) {
                        due.push(link);
                    }
                }
            }
            has_moved = true;
        });
        due.retain(|&link| {
            links[link].is_due = !links[link].pump.advance(endpoint, *own);
            links[link].is_due
        });
        if let Err(error) = turned {
            links.iter_mut().for_each(|link| link.pump.stop(broken_link(error.clone())));
            transfers.iter_mut().for_each(|it| _ = it.outcome.get_or_insert(Err(error.clone())));
        }
        has_moved
    }

    /// How to wait for the next turn, or `None` if there will be none.
    pub fn idle(&mut self) -> Option<Idle> {
        (!self.is_closed)
            .then(|| if self.due.is_empty() { self.endpoint.idle() } else { Idle::Blind })
    }

    /// Ends every transfer.
    pub fn close(&mut self) {
        self.is_closed = true;
        self.links.iter_mut().for_each(|link| link.pump.stop(LinkError::Aborted));
        let _ = self.endpoint.close();
    }
}

fn backed_pages(bytes: usize) -> Result<(Pages, NonNull<[u8]>), String> {
    let bytes = bytes.next_multiple_of(rustix::param::page_size());
    let pages = Pages::private(bytes).map_err(|error| format!("cannot map memory: {error}"))?;
    // SAFETY: they are new, and that long.
    unsafe { pages.start().write_bytes(0, bytes) };
    let memory = NonNull::slice_from_raw_parts(pages.start(), bytes);
    Ok((pages, memory))
}

impl Drop for SharedEndpoint {
    fn drop(&mut self) {
        if !self.endpoint.close() {
            // The card may still write to them.
            let Self { links, transfers, kept, .. } = self;
            std::mem::forget((links.split_off(0), transfers.split_off(0), kept.split_off(0)));
        }
    }
}
