//! The devices that HIP shows this process, and what joins them.

use std::ffi::c_int;
use std::path::Path;

use anyccl_gpu_common::{
    GB, Gpu, OWN_MEMORY, Outcome, hardware_queues, is_switched_on, output, pcie_link, text_in,
};
use anyccl_hal::{DeviceInfo, Error, Interconnect, PeerLink, Result};
use anyccl_kernels::CodeObjects;
use anyccl_os::PciDevices;

use crate::api::Api;
use crate::sys::{HSA_AMD_LINK_INFO_TYPE_XGMI, hipDeviceProp_tR0600};

pub const NAME: &str = "rocm";
pub const QUEUES_VARIABLE: &str = "GPU_MAX_HW_QUEUES";
/// HIP sets no limit, but the kernel's driver does.
pub const MOST_HARDWARE_QUEUES: usize = 128;
const DEFAULT_HARDWARE_QUEUES: usize = 4;

/// What HIP says of one GPU.
pub struct Facts {
    info: DeviceInfo,
    /// As in `gfx942`.
    chip: String,
    hip_version: (c_int, c_int),
    compute_units: u32,
    pci_address: String,
    /// To each visible GPU, how many xGMI links lie on the way, if that is made of them.
    xgmi_hops: Vec<Option<u32>>,
}

impl Facts {
    pub fn list(api: &Api) -> Outcome<Vec<Self>> {
        // SAFETY: it only writes its answer.
        let count = output(|count| unsafe { api.hipGetDeviceCount(count) })?;
        (0..count).map(|device| Self::of(api, device, count)).collect()
    }

    fn of(api: &Api, device: c_int, count: c_int) -> Outcome<Self> {
        let mut address = [0_u8; 32];
        // SAFETY: zeros are valid properties, and each pointer is to as much as the call writes.
        let properties = unsafe {
            let mut properties: hipDeviceProp_tR0600 = std::mem::zeroed();
            api.hipGetDevicePropertiesR0600(&mut properties, device)?;
            api.hipDeviceGetPCIBusId(address.as_mut_ptr().cast(), address.len() as c_int, device)?;
            properties
        };
        // This only steers the choice of algorithms, so a runtime that will not say is no error.
        let xgmi_hops = |peer| {
            let (mut kind, mut hops) = (0, 0);
            // SAFETY: it only writes its answers.
            let ask =
                || unsafe { api.hipExtGetLinkTypeAndHopCount(device, peer, &mut kind, &mut hops) };
            (peer != device).then(ask)?.ok()?;
            (kind == HSA_AMD_LINK_INFO_TYPE_XGMI).then_some(hops)
        };
        // Features follow the chip, as in `gfx942:sramecc+:xnack-`. The code objects suit any.
        let target = text_in(&properties.gcnArchName);
        let chip = target.split(':').next().unwrap_or_default().to_owned();
        let name = format!("{} ({chip})", text_in(&properties.name));
        // Some Radeons have no serial number, and the partitions of one GPU may share theirs.
        let mut uuid = properties.uuid;
        uuid.iter_mut().zip(address).for_each(|(byte, other)| *byte ^= other.rotate_left(4));
        let memory = properties.totalGlobalMem as u64;
        Ok(Self {
            info: DeviceInfo::new(NAME, device as usize, name.trim(), uuid, memory),
            chip,
            hip_version: api.version(),
            compute_units: properties.multiProcessorCount as u32,
            pci_address: text_in(&address),
            xgmi_hops: (0..count).map(xgmi_hops).collect(),
        })
    }

    pub fn code(&self) -> Result<CodeObjects> {
        let Self { chip, hip_version: (major, minor), .. } = self;
        let code = CodeObjects::for_chip(chip).map_err(|it| Error::Unavailable(it.to_string()))?;
        if code.target.ends_with("-generic") && self.hip_version < (6, 4) {
            let problem =
                format!("the kernels for {chip} need HIP 6.4, and this is {major}.{minor}");
            return Err(Error::Unavailable(problem));
        }
        Ok(code)
    }

    /// Whether fine-grained host memory is not enough for its kernels. RCCL refuses to run it on such.
    pub fn needs_uncached_host_memory(&self) -> bool {
        self.chip == "gfx950"
    }

    /// One xGMI link's speed in one direction, if the chip is an Instinct.
    fn xgmi_bytes_per_second(&self) -> Option<u64> {
        match &*self.chip {
            "gfx90a" => Some(50 * GB),
            "gfx942" => Some(64 * GB),
            "gfx950" => Some(76 * GB),
            _ => None,
        }
    }

    /// To a visible GPU, or to a hidden one, about which HIP cannot be asked.
    fn link(&self, peer: Option<&Self>, pci: &PciDevices) -> PeerLink {
        let hops = match peer.map(|it| it.info.index) {
            Some(index) if index == self.info.index => return OWN_MEMORY,
            Some(index) => self.xgmi_hops[index],
            // Of the Instincts, only gfx90a comes on PCIe cards too.
            None => (self.chip != "gfx90a").then_some(1),
        };
        match hops.zip(self.xgmi_bytes_per_second()) {
            Some((hops, speed)) => PeerLink {
                name: "xGMI",
                interconnect: Interconnect::Mesh,
                bytes_per_second: speed / u64::from(hops.max(1)),
            },
            None => pcie_link(pci, [self, peer.unwrap_or(self)].map(|it| &*it.pci_address)),
        }
    }
}

/// Fails if no device has kernels, so that `auto` goes on to another backend.
pub fn describe(all: &[Facts]) -> Result<Vec<Gpu>> {
    if all.iter().all(|it| it.code().is_err()) {
        all.first().map(Facts::code).transpose()?;
    }
    let pci = PciDevices::under(Path::new("/"));
    let gpu = |facts: &Facts| Gpu {
        handle: facts.info.index as c_int,
        info: facts.info.clone(),
        pci_address: facts.pci_address.clone(),
        multiprocessors: facts.compute_units,
        hardware_queues: hardware_queues(
            QUEUES_VARIABLE,
            DEFAULT_HARDWARE_QUEUES,
            MOST_HARDWARE_QUEUES,
        ),
        launches_block: ["HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL"]
            .into_iter()
            .any(is_switched_on),
        links: all.iter().map(|peer| facts.link(Some(peer), &pci)).collect(),
        link_to_hidden: facts.link(None, &pci),
        // On the others, a peer's writes over PCIe may stay in the host data path until the peer
        // writes a register to flush it, which the kernels do not do.
        is_coherent_with_peers: facts.xgmi_bytes_per_second().is_some(),
        support: facts.code().map(drop),
    };
    Ok(all.iter().map(gpu).collect())
}
