//! What HIP knows of an address, in one query.

use std::ffi::{c_uint, c_void};

use anyccl_gpu_common::{Address, ContextHandle, DeviceMemory, Outcome, Residence, Sharing};

use crate::api::Api;
use crate::sys::*;

/// An attribute that the address lacks is 0, and is no error. Each value is cut to the width that
/// HIP writes, which on these little-endian machines reads the same.
fn query<const N: usize>(
    api: &Api,
    address: Address,
    mut attributes: [hipPointer_attribute; N],
) -> Outcome<[u64; N]> {
    let mut values = [0_u64; N];
    if address != 0 {
        let mut places = values.each_mut().map(|it| (&raw mut *it).cast::<c_void>());
        let (which, places) = (attributes.as_mut_ptr(), places.as_mut_ptr());
        // SAFETY: every place has 8 bytes, and any address but null may be asked about.
        unsafe { api.hipDrvPointerGetAttributes(N as c_uint, which, places, address as _) }?;
    }
    Ok(values)
}

pub fn residence(api: &Api, address: Address) -> Outcome<Residence> {
    let [is_managed, kind, device, host] = query(
        api,
        address,
        [
            HIP_POINTER_ATTRIBUTE_IS_MANAGED,
            HIP_POINTER_ATTRIBUTE_MEMORY_TYPE,
            HIP_POINTER_ATTRIBUTE_DEVICE_POINTER,
            HIP_POINTER_ATTRIBUTE_HOST_POINTER,
        ],
    )?;
    Ok(if is_managed != 0 {
        Residence::Managed
    } else if kind == hipMemoryTypeDevice.into() {
        Residence::Device
    } else if kind == hipMemoryTypeHost.into() && device != 0 {
        Residence::Pinned { host, device }
    } else {
        Residence::Pageable
    })
}

/// An import counts as its importer's.
pub fn device_memory(api: &Api, address: Address) -> Outcome<Option<DeviceMemory>> {
    let [kind, device, start, size] = query(
        api,
        address,
        [
            HIP_POINTER_ATTRIBUTE_MEMORY_TYPE,
            HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR,
            // HIP writes only its low 32 bits, so the allocation may be larger.
            HIP_POINTER_ATTRIBUTE_RANGE_SIZE,
        ],
    )?;
    let (device, bytes) =
        (device as usize, size.saturating_sub(address.wrapping_sub(start)) as usize);
    let context = Some(ContextHandle(device));
    let memory = DeviceMemory { context, device, is_reached: false, bytes };
    Ok((kind == hipMemoryTypeDevice.into()).then_some(memory))
}

pub fn sharing(api: &Api, address: Address) -> Outcome<Sharing> {
    // For this attribute, HIP gives the flags that the memory was allocated with.
    let [flags] = query(api, address, [HIP_POINTER_ATTRIBUTE_ACCESS_FLAGS])?;
    let is_coherent = [hipDeviceMallocUncached, hipDeviceMallocFinegrained].contains(&(flags as _));
    Ok(if is_coherent { Sharing::IpcHandle } else { Sharing::CoarseGrained })
}

/// A number that tells an allocation from a later one at its address.
pub fn buffer_id(api: &Api, address: Address) -> Outcome<Option<u64>> {
    let attributes = [HIP_POINTER_ATTRIBUTE_MEMORY_TYPE, HIP_POINTER_ATTRIBUTE_BUFFER_ID];
    query(api, address, attributes).map(|[kind, id]| (kind != 0).then_some(id))
}
