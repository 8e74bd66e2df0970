//! The nodes of graphs.

use std::collections::HashMap;
use std::ffi::c_int;
use std::ptr::{null, null_mut};
use std::sync::Mutex;

use anyccl_gpu_common::{Address, Allocation, Capture, GraphHandle, Outcome, output};
use anyccl_hal::{EventHandle, StreamHandle};
use anyccl_os::lock;

use crate::api::{Api, failure};
use crate::sys::*;

/// `hipGraphAddEventRecordNode` or `hipGraphAddEventWaitNode`.
type AddNode = unsafe fn(
    &Api,
    *mut hipGraphNode_t,
    hipGraph_t,
    *const hipGraphNode_t,
    usize,
    hipEvent_t,
) -> Outcome;

/// A stream's capture, and the nodes that its next one follows. HIP keeps those until then.
///
/// # Safety
///
/// The stream is live.
pub unsafe fn capture(
    api: &Api,
    StreamHandle(stream): StreamHandle,
) -> Outcome<(Option<Capture>, *const hipGraphNode_t, usize)> {
    let (mut id, mut graph, mut last, mut count) = (0, null_mut(), null(), 0);
    // SAFETY: as promised.
    let status = output(|status| unsafe {
        api.hipStreamGetCaptureInfo_v2(
            stream as _,
            status,
            &mut id,
            &mut graph,
            &mut last,
            &mut count,
        )
    })?;
    Ok((Capture::of_status(status, id, GraphHandle(graph as usize)), last, count))
}

/// The graph of a capture that is still valid, and a copy of those nodes.
///
/// # Safety
///
/// The stream is live.
pub unsafe fn frontier(
    api: &Api,
    stream: StreamHandle,
) -> Outcome<(GraphHandle, Vec<hipGraphNode_t>)> {
    const INVALIDATED: anyccl_gpu_common::Failure =
        failure("hipStreamGetCaptureInfo_v2", hipErrorStreamCaptureInvalidated);
    // SAFETY: as promised, and a valid capture has `count` nodes at `last`.
    unsafe {
        let (capture, last, count) = capture(api, stream)?;
        let graph = capture.and_then(|it| it.graph).ok_or(INVALIDATED)?;
        Ok((graph, (0..count).map(|nth| last.add(nth).read()).collect()))
    }
}

/// Adds edges from `nodes` to the stream's next node. HIP rejects an edge that is given twice.
///
/// # Safety
///
/// The stream is live, and the nodes are of its capture.
pub unsafe fn follow(api: &Api, nodes: &[hipGraphNode_t], stream: StreamHandle) -> Outcome {
    // SAFETY: as promised.
    unsafe {
        let (_, last) = frontier(api, stream)?;
        let mut new: Vec<_> = nodes.iter().copied().filter(|it| !last.contains(it)).collect();
        if new.is_empty() {
            return Ok(());
        }
        let add = hipStreamAddCaptureDependencies;
        api.hipStreamUpdateCaptureDependencies(stream.0 as _, new.as_mut_ptr(), new.len(), add)
    }
}

/// Adds an event's node by hand, since the flags that would capture one need HIP 6.4.
///
/// # Safety
///
/// The handles are live.
pub unsafe fn append(api: &Api, add: AddNode, event: EventHandle, stream: StreamHandle) -> Outcome {
    // SAFETY: as promised.
    unsafe {
        let (GraphHandle(graph), last) = frontier(api, stream)?;
        let mut node =
            output(|node| add(api, node, graph as _, last.as_ptr(), last.len(), event.0 as _))?;
        let replace = hipStreamSetCaptureDependencies;
        api.hipStreamUpdateCaptureDependencies(stream.0 as _, &mut node, 1, replace)
    }
}

/// # Safety
///
/// The node is live.
pub unsafe fn allocation(api: &Api, node: hipGraphNode_t) -> Outcome<Option<Allocation>> {
    // SAFETY: as promised, and zeros are valid parameters.
    let hipMemAllocNodeParams { poolProps: pool, dptr, bytesize: bytes, .. } = unsafe {
        if output(|kind| api.hipGraphNodeGetType(node, kind))? != hipGraphNodeTypeMemAlloc {
            return Ok(None);
        }
        let mut parameters = std::mem::zeroed();
        api.hipGraphMemAllocNodeGetParams(node, &mut parameters).map(|()| parameters)?
    };
    let range = dptr as Address..dptr as Address + bytes as Address;
    let is_on_device = pool.location.r#type == hipMemLocationTypeDevice;
    Ok(is_on_device.then_some(Allocation { device: pool.location.id, range }))
}

/// For each event, a graph that only records it.
///
/// HIP judges an event by the stream that `hipEventRecord` was last given, even if a graph has recorded
/// it since. It skips a wait if that stream is gone, and refuses one if that is being captured.
///
/// None is ever destroyed, since `hipGraphExecDestroy` waits for a hardware queue that another stream
/// may hold, and may do so in a later call. One whose event has gone serves the device's next.
#[derive(Default)]
pub struct Recorders {
    in_use: Mutex<HashMap<EventHandle, Recorder>>,
    spare: Mutex<Vec<Recorder>>,
}

#[derive(Clone, Copy)]
struct Recorder {
    device: c_int,
    executable: usize,
    /// The one node of its source, which is kept so that the event can be changed.
    node: usize,
}

impl Recorders {
    /// # Safety
    ///
    /// The handles are live and of the current device, and no other thread is recording the event.
    pub unsafe fn record(&self, api: &Api, event: EventHandle, stream: StreamHandle) -> Outcome {
        let known = lock(&self.in_use).get(&event).copied();
        // SAFETY: as promised.
        unsafe {
            let recorder = known.map_or_else(|| self.assign(api, event), Ok)?;
            api.hipGraphLaunch(recorder.executable as _, stream.0 as _)
        }
    }

    /// # Safety
    ///
    /// The event is live and of the current device, and has no recorder.
    unsafe fn assign(&self, api: &Api, event: EventHandle) -> Outcome<Recorder> {
        // SAFETY: as promised. A launch that is in flight has taken its event already.
        let recorder = unsafe {
            let device = output(|it| api.hipGetDevice(it))?;
            let spare = lock(&self.spare).extract_if(.., |it| it.device == device).next();
            if let Some(spare @ Recorder { executable, node, .. }) = spare {
                api.hipGraphExecEventRecordNodeSetEvent(executable as _, node as _, event.0 as _)?;
                spare
            } else {
                let graph = output(|it| api.hipGraphCreate(it, 0))?;
                let add = |it| api.hipGraphAddEventRecordNode(it, graph, null(), 0, event.0 as _);
                let made = output(add).and_then(|node| {
                    let executable = output(|it| api.hipGraphInstantiateWithFlags(it, graph, 0))?;
                    Ok(Recorder { device, executable: executable as usize, node: node as usize })
                });
                made.inspect_err(|_| _ = api.hipGraphDestroy(graph))?
            }
        };
        lock(&self.in_use).insert(event, recorder);
        Ok(recorder)
    }

    /// For an event that is about to be destroyed.
    pub fn forget(&self, event: EventHandle) {
        let known = lock(&self.in_use).remove(&event);
        lock(&self.spare).extend(known);
    }
}
