//! The address space: what is where, and who can reach it.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use rustix::fs::{MemfdFlags, fstat, ftruncate, memfd_create};
use rustix::mm::{MsyncFlags, msync};
use rustix::param::page_size;

use crate::arena::{Arena, Mapping};
use crate::region::{Backing, Header};
use crate::{Kind, Ledger, Region, Settings, Span, lock};

/// Every byte of fresh memory. As a counter it is far from zero, in either direction.
pub const POISON: u8 = 0xa5;
/// Addresses beyond the devices' own memory, for imports, registrations and gaps.
const SPARE_ADDRESSES: usize = 32 << 30;
/// More than this is refused rather than left to the kernel's out-of-memory killer.
const LARGEST_PINNED: usize = 16 << 30;

/// Why there is no new region.
#[derive(Debug, thiserror::Error)]
pub enum MemoryError {
    /// Its size is zero.
    #[error("the size is zero")]
    Empty,
    /// It does not fit.
    #[error("out of memory")]
    OutOfMemory,
    /// The range to register is partly this region.
    #[error("the range overlaps {0}")]
    Overlaps(Arc<Region>),
    /// The range to register is not all host memory.
    #[error("the range is not mapped host memory")]
    NotMapped,
    /// The descriptor is not of a live allocation of this vendor's.
    #[error("the descriptor is not of a live device allocation")]
    NotExported,
    /// The importing device cannot reach that device.
    #[error("there is no peer access to device {0}")]
    NoPeerAccess(usize),
    /// The system refused.
    #[error(transparent)]
    System(#[from] io::Error),
}

/// Why a device cannot use a range.
#[derive(Debug, thiserror::Error)]
pub enum AccessError {
    /// The driver does not know the address: it is pageable host memory, or nothing.
    #[error("{0:#x} is not memory that a device can reach")]
    Pageable(usize),
    /// It is among the devices' addresses, but in no region.
    #[error("{0:#x} is device memory that has been freed, or was never allocated")]
    Unallocated(usize),
    /// It starts in this region, and ends outside.
    #[error("the range runs past the end of {0}")]
    Overrun(Arc<Region>),
    /// It is on a device that this one cannot reach.
    #[error("there is no peer access to {0}")]
    NoPeerAccess(Arc<Region>),
}

/// All the memory that one vendor's devices know in this process. Regions start on a page, except
/// registered ones. Each method's `owner` becomes [`Region::owner`].
pub struct Memory {
    vendor: [u8; 16],
    settings: Settings,
    ledger: &'static Ledger,
    state: Mutex<State>,
}

struct State {
    arena: Arena,
    /// By start. A registration with an address of its own is here twice.
    regions: BTreeMap<usize, Arc<Region>>,
    used: Vec<usize>,
    next_id: u64,
}

impl Memory {
    pub(crate) fn new(
        name: &str,
        settings: &Settings,
        ledger: &'static Ledger,
    ) -> io::Result<Self> {
        let mut vendor = [0; 16];
        vendor.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
        let state = State {
            arena: Arena::new(settings.devices * settings.memory + SPARE_ADDRESSES)?,
            regions: BTreeMap::new(),
            used: vec![0; settings.devices],
            next_id: 1,
        };
        Ok(Self { vendor, settings: settings.clone(), ledger, state: Mutex::new(state) })
    }

    /// Allocates poisoned memory that faults when the host touches it.
    pub fn allocate_device(
        &self,
        device: usize,
        bytes: usize,
        owner: usize,
    ) -> Result<Arc<Region>, MemoryError> {
        let (mapping, file) = self.create(device, bytes)?;
        let alias = mapping.address + page_size();
        self.add(
            Kind::Device(device),
            alias,
            bytes,
            None,
            owner,
            Backing::File(mapping, Some(file)),
        )
    }

    fn create(&self, device: usize, bytes: usize) -> Result<(Mapping, OwnedFd), MemoryError> {
        check_size(bytes, self.available(device))?;
        let file = memfd_create("emulated-device", MemfdFlags::CLOEXEC).map_err(io::Error::from)?;
        ftruncate(&file, (page_size() + bytes) as u64).map_err(io::Error::from)?;
        let mapping = Mapping::shared(file.as_fd(), page_size() + bytes)?;
        let header = Header { vendor: self.vendor, device, bytes, freed: AtomicBool::new(false) };
        // SAFETY: The mapping is new, and is a page and then `bytes` long.
        unsafe {
            (mapping.address as *mut Header).write(header);
            ((mapping.address + page_size()) as *mut u8).write_bytes(POISON, bytes);
        }
        Ok((mapping, file))
    }

    /// Makes poisoned device memory with no address. It lasts while any process has a descriptor or
    /// a [mapping](Self::map) of it.
    pub fn create_unmapped(&self, device: usize, bytes: usize) -> Result<OwnedFd, MemoryError> {
        self.create(device, bytes).map(|(_, file)| file)
    }

    /// The device and the size of the memory that a descriptor stands for.
    pub fn describe(&self, descriptor: BorrowedFd) -> Result<(usize, usize), MemoryError> {
        self.open(descriptor).map(|(_, home, bytes)| (home, bytes))
    }

    /// Sets device addresses aside.
    pub fn reserve(&self, bytes: usize, alignment: usize) -> Result<usize, MemoryError> {
        lock(&self.state).arena.keep(bytes, alignment).ok_or(MemoryError::OutOfMemory)
    }

    /// Undoes [`reserve`](Self::reserve), once nothing is mapped there.
    pub fn unreserve(&self, address: usize) {
        lock(&self.state).arena.free(address);
    }

    /// Maps [such memory](Self::create_unmapped) at an `address` that is [reserved](Self::reserve)
    /// and unused. `kind` is [`Kind::Device`] or [`Kind::Imported`].
    pub fn map(
        &self,
        descriptor: BorrowedFd,
        address: usize,
        kind: fn(usize) -> Kind,
        owner: usize,
    ) -> Result<Arc<Region>, MemoryError> {
        let (mapping, home, bytes) = self.open(descriptor)?;
        let alias = mapping.address + page_size();
        self.add(kind(home), alias, bytes, Some(address), owner, Backing::File(mapping, None))
    }

    /// Allocates poisoned host memory that every device reaches at the host's address.
    pub fn allocate_host(&self, bytes: usize, owner: usize) -> Result<Arc<Region>, MemoryError> {
        check_size(bytes, LARGEST_PINNED)?;
        let mapping = Mapping::private(bytes)?;
        // SAFETY: The mapping is new, and that long.
        unsafe { (mapping.address as *mut u8).write_bytes(POISON, bytes) };
        let address = mapping.address;
        self.add(Kind::Pinned, address, bytes, Some(address), owner, Backing::Anonymous(mapping))
    }

    /// Lets every device reach the application's memory: at the same address, or with
    /// `own_address` at one that the host cannot touch.
    ///
    /// # Safety
    ///
    /// The range stays mapped until it is released.
    pub unsafe fn register(
        &self,
        address: usize,
        bytes: usize,
        own_address: bool,
        owner: usize,
    ) -> Result<Arc<Region>, MemoryError> {
        check_size(bytes, LARGEST_PINNED)?;
        let skipped = address % page_size();
        // SAFETY: This changes nothing. It fails if a page is not mapped.
        unsafe { msync((address - skipped) as *mut _, skipped + bytes, MsyncFlags::ASYNC) }
            .map_err(|_| MemoryError::NotMapped)?;
        self.add(
            Kind::Registered,
            address,
            bytes,
            (!own_address).then_some(address),
            owner,
            Backing::Application,
        )
    }

    /// Maps, for `device` and at a new address, the allocation whose [`Region::descriptor`] this is.
    pub fn import(
        &self,
        descriptor: BorrowedFd,
        device: usize,
        owner: usize,
    ) -> Result<Arc<Region>, MemoryError> {
        let (mapping, home, bytes) = self.open(descriptor)?;
        if !self.settings.connected(device, home) {
            return Err(MemoryError::NoPeerAccess(home));
        }
        let alias = mapping.address + page_size();
        self.add(Kind::Imported(home), alias, bytes, None, owner, Backing::File(mapping, None))
    }

    /// Maps a device's file, and gives its device and its size.
    fn open(&self, descriptor: BorrowedFd) -> Result<(Mapping, usize, usize), MemoryError> {
        let size = fstat(descriptor).map_or(0, |status| status.st_size as usize);
        let mapping = (size > page_size()).then(|| Mapping::shared(descriptor, size).ok());
        let mapping = mapping.flatten().ok_or(MemoryError::NotExported)?;
        let header = mapping.address as *const Header;
        // SAFETY: The first page is mapped, and `freed` is read only once it is known to be a header.
        let (home, bytes) = unsafe {
            if (*header).vendor != self.vendor
                || (*header).bytes != size - page_size()
                || (*header).device >= self.settings.devices
                || (*header).freed.load(Ordering::Acquire)
            {
                return Err(MemoryError::NotExported);
            }
            ((*header).device, (*header).bytes)
        };
        Ok((mapping, home, bytes))
    }

    fn add(
        &self,
        kind: Kind,
        alias: usize,
        bytes: usize,
        address: Option<usize>,
        owner: usize,
        backing: Backing,
    ) -> Result<Arc<Region>, MemoryError> {
        let state = &mut *lock(&self.state);
        match kind {
            Kind::Device(device) => check_size(bytes, self.settings.memory - state.used[device])?,
            Kind::Registered if state.arena.contains(alias) => return Err(MemoryError::NotMapped),
            Kind::Registered => match state.regions.range(..alias + bytes).next_back() {
                Some((start, other)) if start + other.bytes > alias => {
                    return Err(MemoryError::Overlaps(other.clone()));
                }
                _ => {}
            },
            Kind::Imported(_) | Kind::Pinned => {}
        }
        let may_have_twin =
            kind == Kind::Registered || address.is_some() && matches!(backing, Backing::File(..));
        let identity = may_have_twin.then(|| shared_identity(alias)).flatten();
        let skipped = alias % page_size();
        let address = match address {
            None => state.arena.take(skipped + bytes).ok_or(MemoryError::OutOfMemory)? + skipped,
            Some(address) => address,
        };
        let region = Arc::new(Region {
            kind,
            address,
            bytes,
            owner,
            id: state.next_id,
            alias,
            identity: identity.unwrap_or(alias as u128),
            backing,
            released: AtomicBool::new(false),
            live: Mutex::new(None),
            ledger: self.ledger,
            decoy: Default::default(),
        });
        *lock(&region.live) = Some(self.ledger.track(kind.resource(), region.to_string()));
        state.next_id += 1;
        state.regions.insert(address, region.clone());
        if kind.device().is_none() {
            self.ledger.pinned_bytes.fetch_add(bytes as u64, Ordering::Relaxed);
        }
        match kind {
            Kind::Device(device) => state.used[device] += bytes,
            Kind::Registered => drop(state.regions.insert(alias, region.clone())),
            Kind::Imported(_) | Kind::Pinned => {}
        }
        Ok(region)
    }

    /// Frees, unregisters or closes a region, at once: see
    /// [`Queues::wait_for_all`](crate::Queues::wait_for_all). False if that was done already.
    pub fn release(&self, region: &Region) -> bool {
        let state = &mut *lock(&self.state);
        if region.released.swap(true, Ordering::AcqRel) {
            return false;
        }
        state.regions.remove(&region.address);
        state.arena.give_back(region.address);
        match (region.kind, region.header()) {
            (Kind::Device(device), Some(header)) => {
                // A mere mapping leaves the memory to its other users.
                header.freed.store(region.descriptor().is_some(), Ordering::Release);
                state.used[device] -= region.bytes;
            }
            (Kind::Registered, _) => drop(state.regions.remove(&region.alias)),
            _ => {}
        }
        if region.kind.device().is_none() {
            self.ledger.pinned_bytes.fetch_sub(region.bytes as u64, Ordering::Relaxed);
        }
        lock(&region.live).take();
        true
    }

    /// The live regions of one owner.
    pub fn owned_by(&self, owner: usize) -> Vec<Arc<Region>> {
        let state = lock(&self.state);
        let once = state.regions.iter().filter(|(start, region)| **start == region.address);
        once.map(|(_, region)| region).filter(|region| region.owner == owner).cloned().collect()
    }

    /// The bytes of `device` that this process has not allocated.
    pub fn available(&self, device: usize) -> usize {
        self.settings.memory - lock(&self.state).used[device]
    }

    /// The region that holds `address`, on whichever device.
    pub fn find(&self, address: usize) -> Option<Arc<Region>> {
        self.span(address, 1).ok().map(|span| span.region)
    }

    /// Finds a range, on whichever device. A registration is also found by its host address.
    pub fn span(&self, address: usize, bytes: usize) -> Result<Span, AccessError> {
        let state = lock(&self.state);
        match state.regions.range(..=address).next_back() {
            Some((start, region)) if address - start < region.bytes => {
                let (region, offset) = (region.clone(), address - start);
                if bytes > region.bytes - offset {
                    return Err(AccessError::Overrun(region));
                }
                Ok(Span { region, offset, bytes })
            }
            _ if state.arena.contains(address) => Err(AccessError::Unallocated(address)),
            _ => Err(AccessError::Pageable(address)),
        }
    }

    /// What `emulated_dma_address` gives: where a network card really reaches a range of the memory that
    /// this process has allocated on `device`, or else null. Nothing is counted.
    pub fn dma_address(&self, device: usize, address: usize, bytes: usize) -> *mut u8 {
        let span =
            self.span(address, bytes).ok().filter(|it| it.region.kind == Kind::Device(device));
        span.map_or(std::ptr::null_mut(), |span| span.pointer("a network card"))
    }

    /// Finds a range that the hardware lets `device` reach.
    pub fn resolve(
        &self,
        device: usize,
        address: usize,
        bytes: usize,
    ) -> Result<Span, AccessError> {
        let span = self.span(address, bytes)?;
        match span.region.kind.device() {
            Some(home) if !self.settings.connected(device, home) => {
                Err(AccessError::NoPeerAccess(span.region))
            }
            _ => Ok(self.as_reached_by(device, span)),
        }
    }

    /// Where the accesses of `device` to `span` really go. With broken peer access the owner never sees
    /// the writes, although the writer reads them back.
    pub fn as_reached_by(&self, device: usize, span: Span) -> Span {
        let is_peers = span.region.kind.device().is_some_and(|home| home != device);
        match is_peers && self.settings.broken_peers >> device & 1 == 1 {
            true => Span { region: span.region.decoy(), ..span },
            false => span,
        }
    }
}

fn check_size(bytes: usize, most: usize) -> Result<(), MemoryError> {
    match bytes {
        0 => Err(MemoryError::Empty),
        _ if bytes > most => Err(MemoryError::OutOfMemory),
        _ => Ok(()),
    }
}

/// The file and the offset of an address, if it is in a shared mapping. Ranks that are
/// threads each map a ring for themselves.
fn shared_identity(address: usize) -> Option<u128> {
    let maps = std::fs::read_to_string("/proc/self/maps").ok()?;
    maps.lines().find_map(|line| {
        let [range, mode, offset, _, inode, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let hexadecimal = |digits| usize::from_str_radix(digits, 16).ok();
        let (start, end) = range.split_once('-')?;
        let range = hexadecimal(start)?..hexadecimal(end)?;
        let offset = (hexadecimal(offset)? + address.checked_sub(range.start)?) as u128;
        (range.contains(&address) && mode.ends_with('s'))
            .then_some(inode.parse::<u128>().ok()? << 64 | offset)
    })
}
