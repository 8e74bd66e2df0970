//! Whether a group goes to the kernel.

use std::sync::Arc;

use anyccl_control::FailureKind;
use smallvec::SmallVec;

use super::launches::{KernelLaunches, Share};
use crate::device::Address;
use crate::device::blocks::Place;
use crate::device_queue::DeviceQueue;
use crate::stream::OrderedStream;
use crate::{Error, Request, Result};

/// A call that the kernel can run.
pub struct Eligible<'a> {
    pub request: &'a Request<'a>,
    pub launches: Share<'a>,
    pub stream: &'a OrderedStream,
    /// 0 unless the stream is being captured into a graph.
    pub capture: u64,
    /// Whether the CPU reaches one of its buffers too.
    pub has_host_buffer: bool,
}

/// `None` unless the kernel is to run them all. An error if it cannot, and a graph needs it to.
pub fn eligible<'a>(requests: &[&'a Request<'a>]) -> Result<Option<Vec<Eligible<'a>>>> {
    let launches = |request: &&'a Request<'a>| KernelLaunches::of(request.context);
    if requests.iter().all(|it| it.stream.is_none() || launches(it).is_none()) {
        return Ok(None);
    }
    let captures = requests.iter().map(|it| capture_of(it)).collect::<Result<Vec<_>>>()?;
    let is_captured = captures.iter().any(|&capture| capture != 0);
    let is_replayed = |it: &&'a Request<'a>| {
        launches(it).is_some() && it.queue().state::<DeviceQueue>().replayed().is_some()
    };
    let prefers = |it: &&'a Request<'a>| launches(it).is_some_and(|it| it.is_preferred);
    if !(is_captured || requests.iter().any(is_replayed) || requests.iter().all(prefers)) {
        return Ok(None);
    }
    let mut calls: Vec<Eligible<'_>> = Vec::with_capacity(requests.len());
    for (&request, &capture) in requests.iter().zip(&captures) {
        let is_apart = |call: &Eligible<'_>| {
            Arc::ptr_eq(call.request.context, request.context) && call.capture != capture
        };
        let problem = match check(request)? {
            Ok(_) if is_captured && calls.iter().any(is_apart) => {
                "a rank's calls in a group must all go into one graph"
            }
            Ok((launches, stream, has_host_buffer)) => {
                let device = stream.device().info();
                let in_launch =
                    |it: &Request<'_>, of| of == capture && it.context.device.info() == device;
                let launches = match calls.iter().find(|it| in_launch(it.request, it.capture)) {
                    Some(first) => first.launches.with(launches),
                    None => {
                        let all = requests.iter().zip(&captures);
                        let all = all.filter(|&(it, &of)| in_launch(it, of)).map(|it| *it.0);
                        Share::new(launches, place_of(request, stream, capture), count_ranks(all))
                    }
                };
                calls.push(Eligible { request, launches, stream, capture, has_host_buffer });
                continue;
            }
            Err(problem) => problem,
        };
        let refusal = || format!("{} cannot be captured: {problem}", request.call.collective);
        return if is_captured { Err(Error::Unsupported(refusal())) } else { Ok(None) };
    }
    Ok(Some(calls))
}

/// A launch is ordered by every stream and queue that it has, so its first call's may stand for them.
fn place_of(request: &Request<'_>, stream: &OrderedStream, capture: u64) -> Place {
    let (queue, (stream, device)) = (request.queue(), stream.identity());
    let is_replayed = capture != 0 || queue.state::<DeviceQueue>().replayed().is_some();
    Place { device: device.uuid, stream, queue: is_replayed.then(|| queue.address()) }
}

fn count_ranks<'a>(requests: impl Iterator<Item = &'a Request<'a>>) -> u32 {
    let mut ranks: SmallVec<[_; 4]> = requests.map(|it| Arc::as_ptr(it.context)).collect();
    ranks.sort_unstable();
    ranks.dedup();
    ranks.len() as u32
}

fn own_stream<'a>(request: &Request<'a>) -> Option<&'a OrderedStream> {
    request.stream.filter(|stream| stream.device().info() == request.context.device.info())
}

fn capture_of(request: &Request<'_>) -> Result<u64> {
    let stream = own_stream(request).filter(|_| KernelLaunches::of(request.context).is_some());
    // SAFETY: the stream is alive.
    Ok(stream.map_or(Ok(0), |stream| unsafe { stream.device().capture_of(stream.handle) })?)
}

/// It also says whether a buffer is host memory. The inner error says why the kernel cannot run the call.
fn check<'a>(
    request @ &Request { context, ref call, extents, .. }: &Request<'a>,
) -> Result<std::result::Result<(&'a KernelLaunches, &'a OrderedStream, bool), &'static str>> {
    let Some(stream) = own_stream(request) else {
        return Ok(Err("it has no stream on its rank's device"));
    };
    // Its peers may already be in the call.
    let fail = |error| context.fail(FailureKind::System.because(error));
    let launches = match KernelLaunches::of(context) {
        Some(launches) if launches.is_usable(&context.resources).map_err(fail)? => launches,
        _ => return Ok(Err("its rank does not use the kernel executor")),
    };
    if crate::setup::is_compressed(context, call, extents) {
        return Ok(Err("it is compressed (ANYCCL_COMPRESS), which the kernel executor cannot do"));
    }
    let element = if call.collective.reduces() { call.data_type.size() } else { 1 };
    let mut has_host_buffer = false;
    let buffers = [(call.send.cast_mut(), extents.send_bytes), (call.recv, extents.recv_bytes)];
    for ((start, bytes), _) in buffers.into_iter().zip(extents.are_on_device).filter(|it| !it.1) {
        let address = Address::of(&*context.device, start, bytes, element)?;
        has_host_buffer |= !address.cpu.is_null();
        if bytes > 0 && address.device.is_null() {
            return Ok(Err("a buffer is neither device memory nor aligned, pinned memory"));
        }
    }
    Ok(Ok((launches, stream, has_host_buffer)))
}
