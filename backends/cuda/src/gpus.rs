//! The devices that the driver shows this process.

use std::ffi::c_int;
use std::path::Path;

use anyccl_gpu_common::{Driver, Gpu, Outcome, hardware_queues, is_switched_on, output, text_in};
use anyccl_hal::{DeviceInfo, Error, Result};
use anyccl_os::PciDevices;
use cudarc::driver::sys::CUdevice_P2PAttribute::*;
use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::CUuuid;

use crate::api::{Api, unavailable};
use crate::links::{Capability, Facts, Wiring};

/// What the PTX targets.
const LEAST_CAPABILITY: c_int = 7;
const DEFAULT_HARDWARE_QUEUES: usize = 8;

/// Starts the driver, and asks it.
pub fn list(api: &Api) -> Result<Vec<Gpu>> {
    // SAFETY: the driver is started before it is asked.
    let count = output(|count| unsafe {
        api.cuInit(0)?;
        api.cuDeviceGetCount(count)
    });
    let gpus = count.and_then(|count| {
        let facts = (0..count).map(|nth| facts_of(api, nth, count)).collect::<Outcome<Vec<_>>>()?;
        let wiring = Wiring::new(&facts, PciDevices::under(Path::new("/")));
        (0..count).map(|nth| describe(api, nth, &wiring)).collect()
    });
    let gpus: Vec<(Gpu, Capability)> = gpus.map_err(unavailable)?;
    // With only old devices, `auto` must go on to another backend.
    if let Some((newest, _)) = gpus.iter().max_by_key(|(_, capability)| capability) {
        newest.support.clone()?;
    }
    Ok(gpus.into_iter().map(|(gpu, _)| gpu).collect())
}

fn facts_of(api: &Api, ordinal: c_int, count: c_int) -> Outcome<Facts> {
    // SAFETY: each pointer is to as much as the call writes.
    unsafe {
        let handle_of = |ordinal| output(|handle| api.cuDeviceGet(handle, ordinal));
        let handle = handle_of(ordinal)?;
        let attribute = |which| output(|it| api.cuDeviceGetAttribute(it, which, handle));
        // These only steer the choice of algorithms, so a driver that will not say is no error.
        let nvlink_rank = |nth| {
            let peer = handle_of(nth).ok().filter(|&peer| peer != handle)?;
            let ask =
                |which| output(|it| api.cuDeviceGetP2PAttribute(it, which, handle, peer)).ok();
            ask(CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED).filter(|&has| has != 0)?;
            ask(CU_DEVICE_P2P_ATTRIBUTE_PERFORMANCE_RANK)
        };
        Ok(Facts {
            capability: (
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            pci_address: format!(
                "{:04x}:{:02x}:{:02x}.0",
                attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)?,
                attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID)?,
                attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID)?
            ),
            nvlink_ranks: (0..count).map(nvlink_rank).collect(),
        })
    }
}

fn describe(api: &Api, ordinal: c_int, wiring: &Wiring<'_>) -> Outcome<(Gpu, Capability)> {
    let (mut name, mut uuid) = ([0_u8; 256], [0_u8; 16]);
    // SAFETY: each pointer is to as much as the call writes.
    unsafe {
        let handle = output(|handle| api.cuDeviceGet(handle, ordinal))?;
        let attribute = |which| output(|it| api.cuDeviceGetAttribute(it, which, handle));
        api.cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int, handle)?;
        api.cuDeviceGetUuid_v2(uuid.as_mut_ptr().cast::<CUuuid>(), handle)?;
        let name = text_in(&name);
        let memory = output(|bytes| api.cuDeviceTotalMem_v2(bytes, handle))? as u64;
        let multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as u32;
        let index = ordinal as usize;
        let capability = wiring.gpus[index].capability;
        let support = check_capability(&name, capability);
        let gpu = Gpu {
            handle,
            info: DeviceInfo::new(Api::NAME, index, name, uuid, memory),
            pci_address: wiring.gpus[index].pci_address.clone(),
            multiprocessors,
            hardware_queues: hardware_queues(
                Api::QUEUES_VARIABLE,
                DEFAULT_HARDWARE_QUEUES,
                Api::MOST_HARDWARE_QUEUES,
            ),
            launches_block: is_switched_on("CUDA_LAUNCH_BLOCKING"),
            links: (0..wiring.gpus.len()).map(|peer| wiring.link(index, Some(peer))).collect(),
            link_to_hidden: wiring.link(index, None),
            is_coherent_with_peers: true,
            support,
        };
        Ok((gpu, capability))
    }
}

fn check_capability(name: &str, (major, minor): Capability) -> Result<()> {
    if major < LEAST_CAPABILITY {
        return Err(Error::Unavailable(format!(
            "{name} is too old: it has compute capability {major}.{minor}, \
             and {LEAST_CAPABILITY}.0 is needed"
        )));
    }
    Ok(())
}
