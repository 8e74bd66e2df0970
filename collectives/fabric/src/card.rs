//! One way to open an endpoint, and the network card behind it.

use std::ffi::{CStr, c_char};
use std::net::IpAddr;
use std::path::Path;
use std::slice;

use crate::sys::*;

/// How many of a tag's low bits every provider must carry.
pub const TAG_BITS: u32 = 48;

/// The providers that drive RDMA hardware. Any other is no faster than our own TCP.
const RDMA_PROVIDERS: [&str; 7] = ["cxi", "efa", "gni", "opx", "psm2", "psm3", "verbs"];

/// What a provider says of a network card.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Card {
    /// The system's name for it, such as `mlx5_0`, `rdmap16s27`, `cxi0` or `eth0`.
    pub name: String,
    /// Its PCI address, such as `0000:1b:00.0`.
    pub pci_address: Option<String>,
    /// The address at which it would listen.
    pub ip: Option<IpAddr>,
}

/// libfabric fills in every part of it but the card's.
#[derive(Clone, Copy)]
pub struct Offer<'a>(pub &'a fi_info);

impl Offer<'_> {
    /// Such as `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: see the type.
        unsafe { text((*self.0.fabric_attr).prov_name) }
    }

    pub fn has_layer(&self, name: &str) -> bool {
        self.provider().split(';').any(|layer| layer == name)
    }

    pub fn domain(&self) -> String {
        // SAFETY: see the type.
        unsafe { text((*self.0.domain_attr).name) }
    }

    pub fn most_receives(&self) -> usize {
        // SAFETY: see the type.
        unsafe { (*self.0.rx_attr).size }
    }

    /// psm3 also runs over the sockets of any interface, and then has that one's name.
    pub fn is_rdma(&self) -> bool {
        let is_interface = || Path::new("/sys/class/net").join(self.domain()).exists();
        RDMA_PROVIDERS.iter().any(|name| self.has_layer(name))
            && !(self.has_layer("psm3") && is_interface())
    }

    /// RxM copies short messages through the GPU's driver, which can wait for the very stream that
    /// waits for the message.
    pub fn may_reach_devices(&self) -> bool {
        self.is_rdma() && !self.has_layer("ofi_rxm")
    }

    /// Registering it can block, so other threads must be able to go on meanwhile.
    pub fn has_device_memory(&self) -> bool {
        // SAFETY: see the type.
        let threading = unsafe { (*self.0.domain_attr).threading };
        self.may_reach_devices() && self.0.caps & FI_HMEM != 0 && threading == FI_THREAD_SAFE
    }

    /// psm3's offer to pick among its cards could pick one that is ruled out.
    pub fn is_usable(&self) -> bool {
        // SAFETY: see the type, and a card's parts are null where they are unknown.
        let (format, link) = unsafe {
            let link = self.0.nic.as_ref().and_then(|nic| nic.link_attr.as_ref());
            ((*self.0.ep_attr).mem_tag_format, link)
        };
        // The format's leading zeros are bits that the provider keeps for itself.
        (format == 0 || format.leading_zeros() <= u64::BITS - TAG_BITS)
            && link.is_none_or(|link| link.state != FI_LINK_DOWN)
            && !self.domain().starts_with("autoselect_one:")
    }

    pub fn card(&self) -> Card {
        // SAFETY: a card's parts are null where they are unknown.
        let bus = unsafe { self.0.nic.as_ref().and_then(|nic| nic.bus_attr.as_ref()) };
        let pci_address = bus.filter(|bus| bus.bus_type == FI_BUS_PCI).map(|bus| {
            let fi_pci_attr { domain_id, bus_id, device_id, function_id } = bus.attr;
            format!("{domain_id:04x}:{bus_id:02x}:{device_id:02x}.{function_id:x}")
        });
        // EFA and verbs add the kind of endpoint to the device's name.
        let domain = self.domain();
        let name = ["-rdm", "-xrc", "-dgram"].iter().find_map(|kind| domain.strip_suffix(kind));
        Card { name: name.unwrap_or(&domain).into(), pci_address, ip: self.ip() }
    }

    pub fn ip(&self) -> Option<IpAddr> {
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
