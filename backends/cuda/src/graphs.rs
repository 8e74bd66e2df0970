//! The memory that a graph allocates for itself.

use std::mem::MaybeUninit;

use anyccl_gpu_common::{Address, Allocation, Outcome, output};
use cudarc::driver::sys::CUgraphNodeType::CU_GRAPH_NODE_TYPE_MEM_ALLOC;
use cudarc::driver::sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
use cudarc::driver::sys::{CUDA_MEM_ALLOC_NODE_PARAMS, CUdevice, CUgraphNode};

use crate::api::Api;

/// # Safety
///
/// As for [`anyccl_gpu_common::Driver::node_allocation`].
pub unsafe fn allocation(api: &Api, node: CUgraphNode) -> Outcome<Option<Allocation>> {
    // SAFETY: as promised. The parameters are read by field, since a newer driver may put values
    // in them that cudarc's enums lack.
    unsafe {
        if output(|it| api.cuGraphNodeGetType(node, it))? != CU_GRAPH_NODE_TYPE_MEM_ALLOC as u32 {
            return Ok(None);
        }
        let mut parameters = MaybeUninit::<CUDA_MEM_ALLOC_NODE_PARAMS>::zeroed();
        let it = parameters.as_mut_ptr();
        api.cuGraphMemAllocNodeGetParams(node, it)?;
        let [kind, device] = (&raw const (*it).poolProps.location).cast::<[CUdevice; 2]>().read();
        let range = (*it).dptr..(*it).dptr + (*it).bytesize as Address;
        Ok((kind == CU_MEM_LOCATION_TYPE_DEVICE as CUdevice)
            .then_some(Allocation { device, range }))
    }
}
