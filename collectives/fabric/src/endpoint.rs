//! An endpoint, with its domain, its table of peers and its queue of completions.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::RawFd;
use std::ptr::{NonNull, null_mut};

use anyccl_hal::RdmaDevice;
use anyccl_os::{keeping_signal_handlers, with_signals_blocked};

use crate::card::Offer;
use crate::choice::Offers;
use crate::exit::Visit;
use crate::library::Library;
use crate::object::Object;
use crate::options::configure;
use crate::registration::{ACCESS, DeviceRegistrar, Registration};
use crate::sys::*;
use crate::{Error, Result, Wish};

const MOST_ADDRESS_BYTES: usize = 256;
const COMPLETIONS_AT_ONCE: usize = 16;

/// The provider's own notes on one operation, whose address also names that operation.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Context(UnsafeCell<[usize; 8]>);

/// Another endpoint.
#[derive(Clone, Copy, Debug)]
pub struct Peer(u64);

impl Peer {
    /// For a link that will send and receive nothing.
    pub const NONE: Self = Self(FI_ADDR_UNSPEC);
}

/// Memory that messages can use.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    descriptor: *mut c_void,
    number: usize,
}

impl Region {
    /// What memory has where the provider needs no registration.
    pub const NONE: Self = Self { descriptor: null_mut(), number: usize::MAX };
}

// SAFETY: it is only a name, which is handed back to the endpoint.
unsafe impl Send for Region {}

/// Some bytes of a region, or `None` for a message of no bytes.
pub type Buffer = Option<(NonNull<[u8]>, Region)>;

/// An operation that has ended.
#[derive(Debug)]
pub struct Completion {
    /// What it was started with.
    pub context: NonNull<Context>,
    /// For a receive, the length of the message.
    pub outcome: Result<usize>,
}

/// How to wait for something to complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Idle {
    /// Not at all, since there is more to do.
    Busy,
    /// Until this is readable. It lives as long as the endpoint.
    Until(RawFd),
    /// The provider cannot say, so ask again soon.
    Blind,
}

/// A reliable, unconnected endpoint for tagged messages.
pub struct Endpoint {
    // In the order of closing.
    endpoint: Object<fid_ep>,
    regions: Vec<Object<fid_mr>>,
    queue: Object<fid_cq>,
    _events: Option<Object<fid_eq>>,
    peers: Object<fid_av>,
    domain: Object<fid_domain>,
    fabric: Object<fid_fabric>,
    _offers: Offers,
    library: &'static Library,
    is_closed: bool,
    wait: Option<RawFd>,
    registration: c_int,
    /// How many have been given to regions.
    keys: u64,
    most_receives: usize,
    matches_sources: bool,
    device: Option<RdmaDevice>,
    provider: String,
    interface: String,
    address: Vec<u8>,
}

// SAFETY: libfabric's objects belong to no thread, and `&mut self` serialises the calls.
unsafe impl Send for Endpoint {}

impl Endpoint {
    /// Opens one with the best provider that there is.
    pub fn open(wish: &Wish<'_>) -> Result<Self> {
        let _visit = Visit::begin()?;
        // A provider may start threads, and take over signals.
        with_signals_blocked(|| {
            keeping_signal_handlers(|| Self::open_among(Offers::with_extras(wish)?, wish))
        })
    }

    fn open_among(offers: Offers, wish: &Wish<'_>) -> Result<Self> {
        let (library, offer) = (Library::get()?, offers.best(wish)?);
        let (provider, interface) = (offer.provider(), offer.domain());
        let (info, none) = (std::ptr::from_ref(offer.0).cast_mut(), null_mut());
        // SAFETY: each call gets open objects, the offer, and attributes for which zero is valid.
        unsafe {
            let fabric =
                Object::open("fi_fabric", |new| (library.fabric)((*info).fabric_attr, new, none))?;
            let domain = Object::open("fi_domain", |new| {
                ((*(*fabric.get()).ops).domain)(fabric.get(), info, new, none)
            })?;
            let ops = &*(*domain.get()).ops;
            let mut table = fi_av_attr { r#type: (*(*info).domain_attr).av_type, ..zeroed() };
            let peers = Object::open("fi_av_open", |new| {
                (ops.av_open)(domain.get(), &mut table, new, none)
            })?;
            let open_queue = |wait_obj| {
                let mut queue = fi_cq_attr { format: FI_CQ_FORMAT_MSG, wait_obj, ..zeroed() };
                Object::open("fi_cq_open", |new| (ops.cq_open)(domain.get(), &mut queue, new, none))
            };
            // CXI's descriptor can miss a completion, and psm3's needs a thread that polls.
            let can_wait = !offer.has_layer("cxi") && !offer.has_layer("psm3");
            let with_descriptor = can_wait.then(|| open_queue(FI_WAIT_FD).ok()).flatten();
            let with_descriptor = with_descriptor.and_then(|queue| {
                let mut fd: RawFd = -1;
                (queue.control(FI_GETWAIT, (&raw mut fd).cast()) == 0).then_some((queue, Some(fd)))
            });
            let (queue, wait) =
                with_descriptor.map_or_else(|| Ok((open_queue(FI_WAIT_NONE)?, None)), Ok)?;

            // Nothing reads it. EFA aborts the process on a peer's error if it has none to write to.
            let events = Object::open("fi_eq_open", |new| {
                ((*(*fabric.get()).ops).eq_open)(fabric.get(), &mut zeroed(), new, none)
            });

            let endpoint =
                Object::open("fi_endpoint", |new| (ops.endpoint)(domain.get(), info, new, none))?;
            library.check("fi_ep_bind", endpoint.bind(&peers, 0))?;
            library.check("fi_ep_bind", endpoint.bind(&queue, FI_SEND | FI_RECV))?;
            if let Ok(events) = &events {
                endpoint.bind(events, 0);
            }
            let device = configure(library, &endpoint, offer, wish.device);
            library.check("fi_enable", endpoint.control(FI_ENABLE, none))?;
            let (mut address, mut len) = (vec![0u8; MOST_ADDRESS_BYTES], MOST_ADDRESS_BYTES);
            let getname = (*(*endpoint.get()).cm).getname;
            library.check(
                "fi_getname",
                getname(endpoint.fid(), address.as_mut_ptr().cast(), &mut len),
            )?;
            address.truncate(len);
            Ok(Self {
                registration: (*(*info).domain_attr).mr_mode,
                most_receives: Offer(&*info).most_receives(),
                matches_sources: (*info).caps & FI_DIRECTED_RECV != 0,
                regions: Vec::new(),
                keys: 0,
                device,
                is_closed: false,
                _offers: offers,
                _events: events.ok(),
                endpoint,
                queue,
                peers,
                domain,
                fabric,
                library,
                wait,
                provider,
                interface,
                address,
            })
        }
    }

    /// The provider's name, such as `verbs;ofi_rxm`. Only endpoints of one provider can talk.
    pub fn provider(&self) -> &str {
        &self.provider
    }

    /// The interface or card that it uses.
    pub fn interface(&self) -> &str {
        &self.interface
    }

    /// What a peer must [`insert`](Self::insert).
    pub fn address(&self) -> &[u8] {
        &self.address
    }

    /// How many receives can wait at once.
    pub fn most_receives(&self) -> usize {
        self.most_receives
    }

    fn visit(&self) -> Result<Visit> {
        match self.is_closed {
            true => Err(Error("the libfabric endpoint is closed".into())),
            false => Visit::begin(),
        }
    }

    /// Makes another endpoint known, by its address.
    pub fn insert(&mut self, address: &[u8]) -> Result<Peer> {
        let _visit = self.visit()?;
        if address.len() != self.address.len() {
            return Err(Error("its libfabric address is of another kind than this rank's".into()));
        }
        // The provider goes by the first bytes, which could claim a longer kind.
        let mut padded = [0u8; MOST_ADDRESS_BYTES + 1];
        padded[..address.len()].copy_from_slice(address);
        let (peers, mut peer) = (self.peers.get(), 0);
        // SAFETY: the table is open, and there is room for any one address.
        let inserted = unsafe {
            ((*(*peers).ops).insert)(peers, padded.as_ptr().cast(), 1, &mut peer, 0, null_mut())
        };
        self.library.check("fi_av_insert", inserted)?;
        (inserted == 1).then_some(Peer(peer)).ok_or(Error("libfabric refuses its address".into()))
    }

    /// Whether [`register`](Self::register) needs memory whose pages have been touched.
    pub fn needs_backed_pages(&self) -> bool {
        self.registration & (FI_MR_LOCAL | FI_MR_ALLOCATED) == FI_MR_LOCAL | FI_MR_ALLOCATED
    }

    /// The device whose memory it can [register](Self::device_registrar).
    pub fn device(&self) -> Option<RdmaDevice> {
        self.device
    }

    /// Lets messages use host memory.
    ///
    /// # Safety
    ///
    /// It stays mapped until the endpoint is [closed](Self::close), or the region is
    /// [released](Self::release).
    pub unsafe fn register(&mut self, memory: NonNull<[u8]>) -> Result<Region> {
        let _visit = self.visit()?;
        if self.registration & FI_MR_LOCAL == 0 {
            return Ok(Region::NONE);
        }
        let (key, start, len) = (self.next_key(), memory.as_ptr().cast(), memory.len());
        // SAFETY: the domain is open, and the caller vouches for the memory.
        unsafe {
            let (domain, reg) = (self.domain.fid(), (*(*self.domain.get()).mr).reg);
            let region = Object::open("fi_mr_reg", |new| {
                reg(domain, start, len, ACCESS, 0, key, 0, new, null_mut())
            })?;
            self.adopt(Registration(region))
        }
    }

    fn next_key(&mut self) -> u64 {
        self.keys += 1;
        self.keys
    }

    /// Gives the means to register one range of its [device](Self::device)'s memory.
    pub fn device_registrar(&mut self) -> Result<DeviceRegistrar> {
        let _visit = self.visit()?;
        let device = self.device.ok_or(Error("the provider cannot use device memory".into()))?;
        Ok(DeviceRegistrar { domain: self.domain.get(), key: self.next_key(), device })
    }

    /// Lets messages use the memory, until the region is released or the endpoint is closed.
    ///
    /// # Safety
    ///
    /// It was registered for this endpoint.
    pub unsafe fn adopt(&mut self, Registration(region): Registration) -> Result<Region> {
        let _visit = self.visit()?;
        // SAFETY: both are open, and of one domain.
        let descriptor = unsafe {
            if self.registration & FI_MR_ENDPOINT != 0 {
                self.library.check("fi_mr_bind", region.bind(&self.endpoint, 0))?;
                self.library.check("fi_mr_enable", region.control(FI_ENABLE, null_mut()))?;
            }
            (*region.get()).mem_desc
        };
        self.regions.push(region);
        Ok(Region { descriptor, number: self.regions.len() - 1 })
    }

    /// Ends a registration, and says whether the provider has let go of the memory.
    ///
    /// # Safety
    ///
    /// The region is this endpoint's, and no operation uses it from now on.
    #[must_use]
    pub unsafe fn release(&mut self, region: Region) -> bool {
        self.regions.get_mut(region.number).is_none_or(Object::close)
    }

    /// Starts to send, and says whether the provider took the message. It completes once it no
    /// longer depends on this process.
    ///
    /// # Safety
    ///
    /// If it was taken, the bytes and `context` are the provider's until it completes or the
    /// endpoint is closed. The peer and the region are this endpoint's.
    pub unsafe fn send(
        &mut self,
        bytes: Buffer,
        to: Peer,
        tag: u64,
        context: NonNull<Context>,
    ) -> Result<bool> {
        let _visit = self.visit()?;
        let (endpoint, (start, len, region)) = (self.endpoint.get(), parts_of(bytes));
        // SAFETY: the caller's promise.
        self.was_taken("fi_tsend", unsafe {
            let send = (*(*endpoint).tagged).send;
            send(endpoint, start, len, region, to.0, tag, context.as_ptr().cast())
        })
    }

    /// Starts to receive the next message with this tag, and says whether the provider took that on.
    /// If the provider can tell who has sent a message, no other's will do.
    ///
    /// # Safety
    ///
    /// As for [`send`](Self::send).
    pub unsafe fn receive(
        &mut self,
        into: Buffer,
        from: Peer,
        tag: u64,
        context: NonNull<Context>,
    ) -> Result<bool> {
        let _visit = self.visit()?;
        let (endpoint, (start, len, region)) = (self.endpoint.get(), parts_of(into));
        let from = if self.matches_sources { from.0 } else { FI_ADDR_UNSPEC };
        // SAFETY: the caller's promise.
        self.was_taken("fi_trecv", unsafe {
            let recv = (*(*endpoint).tagged).recv;
            recv(endpoint, start, len, region, from, tag, 0, context.as_ptr().cast())
        })
    }

    fn was_taken(&self, call: &str, status: isize) -> Result<bool> {
        match status == -FI_EAGAIN {
            true => Ok(false),
            false => self.library.check(call, status).map(|()| true),
        }
    }

    /// Lets the provider work, and reports some of what has ended.
    pub fn complete(&mut self, mut report: impl FnMut(Completion)) -> Result<()> {
        let _visit = self.visit()?;
        // An error with no context concerns a connection, and any operation on it gets its own.
        let mut report = |context: *mut c_void, outcome| {
            NonNull::new(context.cast()).map(|context| report(Completion { context, outcome }))
        };
        let mut entries = [const { MaybeUninit::<fi_cq_msg_entry>::uninit() }; COMPLETIONS_AT_ONCE];
        // SAFETY: the queue is open, and has filled in as many entries as it says.
        unsafe {
            let (queue, ops) = (self.queue.get(), &*(*self.queue.get()).ops);
            let count = (ops.read)(queue, entries.as_mut_ptr().cast(), entries.len());
            if count == -FI_EAVAIL {
                // Later versions have more members, which the second one has room for.
                let mut errors: [fi_cq_err_entry; 2] = zeroed();
                let status = (ops.readerr)(queue, errors.as_mut_ptr(), 0);
                if self.was_taken("fi_cq_readerr", status)? {
                    let [fi_cq_err_entry { op_context, err, .. }, _] = errors;
                    report(op_context, Err(self.library.error("transfer", err)));
                }
            } else if self.was_taken("fi_cq_read", count)? {
                for entry in &entries[..count as usize] {
                    let entry = entry.assume_init_ref();
                    report(entry.op_context, Ok(entry.len));
                }
            }
        }
        Ok(())
    }

    /// Gets ready to sleep.
    pub fn idle(&mut self) -> Idle {
        let (Some(fd), Ok(_visit)) = (self.wait, self.visit()) else { return Idle::Blind };
        let (fabric, mut queue) = (self.fabric.get(), self.queue.fid());
        // SAFETY: both are open.
        match unsafe { ((*(*fabric).ops).trywait)(fabric, &mut queue, 1) } as isize {
            0 => Idle::Until(fd),
            status if status == -FI_EAGAIN => Idle::Busy,
            _ => Idle::Blind,
        }
    }

    /// Drops all operations, and says whether the provider has let go of their memory.
    #[must_use]
    pub fn close(&mut self) -> bool {
        self.is_closed = true;
        // Regions that are bound to the endpoint must go first. Any other must outlast its receives.
        let are_bound = self.registration & FI_MR_ENDPOINT != 0;
        if are_bound || self.endpoint.close() {
            self.regions.iter_mut().for_each(|region| _ = region.close());
        }
        self.endpoint.close() && self.regions.iter_mut().all(Object::close)
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        let _ = self.close();
    }
}

fn parts_of(buffer: Buffer) -> (*mut c_void, usize, *mut c_void) {
    let parts = |(bytes, region): (NonNull<[u8]>, Region)| {
        (bytes.as_ptr().cast(), bytes.len(), region.descriptor)
    };
    buffer.map_or((null_mut(), 0, null_mut()), parts)
}
