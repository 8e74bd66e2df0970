//! Choosing a provider and a card.

use std::net::IpAddr;
use std::ptr::{null, null_mut};
use std::{env, fs, iter};

use anyccl_hal::RdmaDevice;

use crate::card::{Card, Offer};
use crate::exit::Visit;
use crate::library::Library;
use crate::sys::*;
use crate::{Error, Result};

const ENOUGH_RECEIVES: usize = 8192;

/// Whether libfabric is worth loading to look for an RDMA provider, which can take a second.
pub fn may_have_rdma() -> bool {
    let has_devices = |class| fs::read_dir(class).is_ok_and(|mut all| all.next().is_some());
    ["/sys/class/infiniband", "/sys/class/cxi"].into_iter().any(has_devices)
        || env::var_os("FI_PROVIDER").is_some()
}

/// What an endpoint is wanted for.
#[derive(Clone, Copy)]
pub struct Wish<'a> {
    /// Whether a software provider will not do.
    pub rdma_only: bool,
    /// How early an RDMA card comes in the order of preference, or why it may not be used.
    pub place_of: &'a dyn Fn(&Card) -> std::result::Result<usize, String>,
    /// The addresses that a software provider may use, the best first.
    pub addresses: &'a [IpAddr],
    /// The size of the largest message.
    pub message_bytes: usize,
    /// The device whose memory messages should be able to use.
    pub device: Option<RdmaDevice>,
}

/// What is asked for only where the provider has it.
#[derive(Clone, Copy, Default)]
struct Extras {
    caps: u64,
    /// With 0, the provider chooses.
    receives: usize,
}

/// A list of the ways to open an endpoint.
pub struct Offers(*mut fi_info, &'static Library);

impl Offers {
    /// A list whose [best](Self::best) has every extra that its provider gives on that card. No
    /// extra changes which provider or card that is.
    pub fn with_extras(wish: &Wish<'_>) -> Result<Self> {
        let (mut offers, mut extras) = (Self::find(wish, Extras::default())?, Extras::default());
        let name = |offer: Offer<'_>| (offer.provider(), offer.domain());
        let best = offers.best(wish)?;
        let wanted = [
            Some(Extras { caps: FI_DIRECTED_RECV, receives: 0 }),
            wish.device
                .filter(|_| best.may_reach_devices())
                .map(|_| Extras { caps: FI_HMEM, receives: 0 }),
            (best.most_receives() < ENOUGH_RECEIVES)
                .then_some(Extras { caps: 0, receives: ENOUGH_RECEIVES }),
        ];
        let chosen = name(best);
        for Extras { caps, receives } in wanted.into_iter().flatten() {
            let more = Extras { caps: extras.caps | caps, receives: extras.receives.max(receives) };
            let is_alike = |it: &Self| it.best(wish).is_ok_and(|best| name(best) == chosen);
            if let Some(better) = Self::find(wish, more).ok().filter(is_alike) {
                (offers, extras) = (better, more);
            }
        }
        Ok(offers)
    }

    fn find(wish: &Wish<'_>, extras: Extras) -> Result<Self> {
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
            hints.caps = FI_TAGGED | FI_LOCAL_COMM | extras.caps;
            // Asking for other hosts can hide loopback.
            if wish.rdma_only || !wish.addresses.iter().all(IpAddr::is_loopback) {
                hints.caps |= FI_REMOTE_COMM;
            }
            hints.mode = FI_CONTEXT | FI_CONTEXT2;
            // A message that has been sent must outlive its sender.
            (*hints.tx_attr).op_flags = FI_TRANSMIT_COMPLETE;
            (*hints.rx_attr).size = extras.receives;
            (*hints.ep_attr).r#type = FI_EP_RDM;
            (*hints.ep_attr).max_msg_size = wish.message_bytes;
            let domain = &mut *hints.domain_attr;
            domain.threading = FI_THREAD_DOMAIN;
            domain.data_progress = FI_PROGRESS_MANUAL;
            domain.resource_mgmt = FI_RM_ENABLED;
            domain.mr_mode =
                FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            if extras.caps & FI_HMEM != 0 {
                domain.mr_mode |= FI_MR_HMEM;
                domain.threading = FI_THREAD_SAFE;
            }
            (library.getinfo)(library.api_version(), null(), null(), 0, hints, &mut list)
        };
        if status as isize == -FI_ENODATA {
            return Err(none_found("with reliable tagged messages"));
        }
        library.check("fi_getinfo", status)?;
        Ok(Self(list, library))
    }

    /// The best card of the first RDMA provider, or else the first offer on the best address.
    pub fn best(&self, wish: &Wish<'_>) -> Result<Offer<'_>> {
        // SAFETY: the list lives as long as `self`.
        let offer = |info: *mut fi_info| unsafe { info.as_ref() }.map(Offer);
        let all = iter::successors(offer(self.0), |before| offer(before.0.next));
        let (hardware, software): (Vec<_>, Vec<_>) =
            all.filter(Offer::is_usable).partition(Offer::is_rdma);
        match best_hardware(&hardware, wish) {
            Err(_) if !wish.rdma_only => {}
            outcome => return outcome,
        }
        let place =
            |offer: &Offer<'_>| wish.addresses.iter().position(|&it| Some(it) == offer.ip());
        // `net` alone is TCP too, and makes no remote reads.
        let is_second_best =
            |it: &Offer<'_>| self.1.crashes_on_cut_reads() && it.provider() != "net";
        let software = software.into_iter().filter(|it| place(it).is_some());
        software.min_by_key(|it| (place(it), is_second_best(it))).ok_or_else(|| {
            none_found(&format!("for RDMA hardware, or for any of {:?}", wish.addresses))
        })
    }
}

fn best_hardware<'a>(offers: &[Offer<'a>], wish: &Wish<'_>) -> Result<Offer<'a>> {
    let places: Vec<_> = offers.iter().map(|offer| (wish.place_of)(&offer.card())).collect();
    let allowed = offers.iter().zip(&places).filter_map(|(it, at)| Some((*it, *at.as_ref().ok()?)));
    let provider = allowed.clone().next().map(|(first, _)| first.provider());
    let alike = allowed.filter(|(offer, _)| Some(offer.provider()) == provider);
    // A card has an offer for each of its addresses, and all ranks need the same family.
    let best =
        alike.min_by_key(|(offer, place)| (*place, offer.ip().is_some_and(|it| it.is_ipv6())));
    best.map(|(offer, _)| offer).ok_or_else(|| match places.first() {
        Some(Err(why)) => Error(why.clone()),
        _ => none_found("for RDMA hardware"),
    })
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

#[cfg(all(test, feature = "header-test"))]
mod tests {
    use super::*;

    #[test]
    fn a_provider_that_would_crash_is_not_the_default() {
        let wish = Wish {
            rdma_only: false,
            place_of: &|_| Err("no card is wanted".into()),
            addresses: &[std::net::Ipv4Addr::LOCALHOST.into()],
            message_bytes: 1 << 24,
            device: None,
        };
        let offers = Offers::with_extras(&wish).unwrap();
        let provider = offers.best(&wish).unwrap().provider();
        let reads_over_tcp = ["tcp;ofi_rxm", "net;ofi_rxm"].contains(&&*provider);
        assert!(!(offers.1.crashes_on_cut_reads() && reads_over_tcp), "{provider}");
    }
}
