//! Choosing a provider and an interface.

use std::ffi::{CStr, c_char};
use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::{env, fs, iter, slice};

use crate::exit::Visit;
use crate::library::Library;
use crate::sys::*;
use crate::{Error, Result};

/// How many of a tag's low bits every provider must carry.
pub const TAG_BITS: u32 = 48;

/// The providers that drive RDMA hardware. Any other is no faster than our own TCP.
const RDMA_PROVIDERS: [&str; 6] = ["cxi", "efa", "gni", "opx", "psm2", "verbs"];

const ENOUGH_RECEIVES: usize = 8192;

/// Whether libfabric is worth loading to look for an RDMA provider, which can take a second.
pub fn may_have_rdma() -> bool {
    let has_devices = |class| fs::read_dir(class).is_ok_and(|mut all| all.next().is_some());
    ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().any(has_devices)
        || env::var_os("FI_PROVIDER").is_some()
}

/// What an endpoint is wanted for.
#[derive(Clone, Copy, Debug)]
pub struct Wish<'a> {
    /// Whether a software provider will not do.
    pub rdma_only: bool,
    /// The addresses that a software provider may use, the best first.
    pub addresses: &'a [IpAddr],
    /// The size of the largest message.
    pub message_bytes: usize,
}

/// A list of the ways to open an endpoint.
pub struct Offers(*mut fi_info, &'static Library);

impl Offers {
    /// With a longer receive queue than the provider's usual one, where that is short and can grow.
    pub fn roomy(wish: &Wish<'_>) -> Result<Self> {
        let usual = Self::find(wish, 0)?;
        let best = usual.best(wish)?;
        let is_alike = |other: Offer<'_>| {
            (other.provider(), other.domain()) == (best.provider(), best.domain())
        };
        let roomy =
            (best.most_receives() < ENOUGH_RECEIVES).then(|| Self::find(wish, ENOUGH_RECEIVES));
        let roomy = roomy.and_then(Result::ok).filter(|it| it.best(wish).is_ok_and(is_alike));
        Ok(roomy.unwrap_or(usual))
    }

    /// With 0 `receives`, the provider chooses.
    fn find(wish: &Wish<'_>, receives: usize) -> Result<Self> {
        let library = Library::get()?;
        // SAFETY: this allocates a description and its parts, all zero.
        let hints = Self(unsafe { (library.dupinfo)(null()) }, library);
        if hints.0.is_null() {
            return Err(Error("libfabric is out of memory".into()));
        }
        let mut list = null_mut();
        // SAFETY: as above, and the search only reads the hints.
        let status = unsafe {
            let hints = &mut *hints.0;
            hints.caps = FI_TAGGED | FI_LOCAL_COMM;
            // Asking for other hosts can hide loopback.
            if wish.rdma_only || !wish.addresses.iter().all(IpAddr::is_loopback) {
                hints.caps |= FI_REMOTE_COMM;
            }
            hints.mode = FI_CONTEXT | FI_CONTEXT2;
            // A message that has been sent must outlive its sender.
            (*hints.tx_attr).op_flags = FI_TRANSMIT_COMPLETE;
            (*hints.rx_attr).size = receives;
            (*hints.ep_attr).r#type = FI_EP_RDM;
            (*hints.ep_attr).max_msg_size = wish.message_bytes;
            let domain = &mut *hints.domain_attr;
            domain.threading = FI_THREAD_DOMAIN;
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.resource_mgmt = FI_RM_ENABLED;
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            (library.getinfo)(library.version, null(), null(), 0, hints, &mut list)
        };
        if status as isize == -FI_ENODATA {
            return Err(none_found("with reliable tagged messages"));
        }
        library.check("fi_getinfo", status)?;
        Ok(Self(list, library))
    }

    /// The first of an RDMA provider, or else the first on the best address.
    pub fn best(&self, wish: &Wish<'_>) -> Result<Offer<'_>> {
        // SAFETY: the list lives as long as `self`.
        let offer = |info: *mut fi_info| unsafe { info.as_ref() }.map(Offer);
        let all = iter::successors(offer(self.0), |before| offer(before.0.next));
        let usable = all.filter(Offer::has_room_for_tags);
        let place =
            |offer: &Offer<'_>| wish.addresses.iter().position(|&it| Some(it) == offer.ip());
        let hardware = usable.clone().find(Offer::is_rdma);
        // `net` alone is TCP too, and makes no remote reads.
        let is_second_best = |it: &Offer<'_>| self.1.crashes_on_cut_reads && it.provider() != "net";
        let software = usable.filter(|it| place(it).is_some());
        let software = software.min_by_key(|it| (place(it), is_second_best(it)));
        match wish.rdma_only {
            true => hardware.ok_or_else(|| none_found("for RDMA hardware")),
            false => hardware.or(software).ok_or_else(|| {
                none_found(&format!("for RDMA hardware, or for any of {:?}", wish.addresses))
            }),
        }
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        if let Ok(_visit) = Visit::begin() {
            // SAFETY: libfabric allocated it, or it is null.
            unsafe { (self.1.freeinfo)(self.0) }
        }
    }
}

fn none_found(what_for: &str) -> Error {
    let filter = env::var("FI_PROVIDER").map(|names| format!(" among FI_PROVIDER={names}"));
    Error(format!("libfabric has no provider {what_for}{}", filter.unwrap_or_default()))
}

/// One way to open an endpoint. libfabric fills in every part of it.
#[derive(Clone, Copy)]
pub struct Offer<'a>(pub &'a fi_info);

impl Offer<'_> {
    /// Such as `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: see the type.
        unsafe { text((*self.0.fabric_attr).prov_name) }
    }

    pub fn domain(&self) -> String {
        // SAFETY: see the type.
        unsafe { text((*self.0.domain_attr).name) }
    }

    pub fn most_receives(&self) -> usize {
        // SAFETY: see the type.
        unsafe { (*self.0.rx_attr).size }
    }

    fn is_rdma(&self) -> bool {
        self.provider().split(';').any(|layer| RDMA_PROVIDERS.contains(&layer))
    }

    /// The format's leading zeros are bits that the provider keeps for itself.
    fn has_room_for_tags(&self) -> bool {
        // SAFETY: see the type.
        let format = unsafe { (*self.0.ep_attr).mem_tag_format };
        format == 0 || format.leading_zeros() <= u64::BITS - TAG_BITS
    }

    fn ip(&self) -> Option<IpAddr> {
        let fi_info { addr_format, src_addr, src_addrlen, .. } = *self.0;
        if src_addr.is_null() || !(FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&addr_format) {
            return None;
        }
        // SAFETY: the address has this length.
        let bytes = unsafe { slice::from_raw_parts(src_addr.cast::<u8>(), src_addrlen) };
        // Linux's `sockaddr_in` and `sockaddr_in6`.
        match u16::from_ne_bytes(*bytes.first_chunk()?).into() {
            libc::AF_INET => Some((*bytes.get(4..)?.first_chunk::<4>()?).into()),
            libc::AF_INET6 => Some((*bytes.get(8..)?.first_chunk::<16>()?).into()),
            _ => None,
        }
    }
}

/// # Safety
///
/// `name` is null or a C string.
unsafe fn text(name: *const c_char) -> String {
    // SAFETY: the caller passes a C string or null.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) });
    name.unwrap_or_default().to_string_lossy().into()
}

#[cfg(all(test, feature = "header-test"))]
mod tests {
    use super::*;

    #[test]
    fn a_provider_that_would_crash_is_not_the_default() {
        let addresses = &[std::net::Ipv4Addr::LOCALHOST.into()];
        let wish = Wish { rdma_only: false, addresses, message_bytes: 1 << 24 };
        let offers = Offers::roomy(&wish).unwrap();
        let provider = offers.best(&wish).unwrap().provider();
        let reads_over_tcp = ["tcp;ofi_rxm", "net;ofi_rxm"].contains(&&*provider);
        assert!(!(offers.1.crashes_on_cut_reads && reads_over_tcp), "{provider}");
    }
}
