//! The collectives, sends and receives of an open group.

use std::ptr;
use std::time::Duration;

use anyccl::raw;

use crate::communicator::anycclComm;
use crate::failure::Result;
use crate::handle::{Lease, Object};
use crate::request::Request;
use crate::stream::anycclStream;

#[derive(Default)]
pub struct Calls {
    /// It borrows from the leases, and so comes first.
    group: raw::Group<'static>,
    comms: Vec<Lease<anycclComm>>,
    streams: Vec<Lease<anycclStream>>,
    /// The calls whose factors are still to be read, each with its place.
    scaled: Vec<(usize, Request<'static>)>,
}

impl Calls {
    /// Checks a call and lists it.
    #[inline(always)]
    pub fn add(&mut self, request: &Request<'_>) -> Result<()> {
        keep(&mut self.comms, &request.comm);
        request.stream.iter().for_each(|stream| keep(&mut self.streams, stream));
        // SAFETY: a leased object stays where it is, and the leases outlast the group's calls.
        let (comm, stream) = unsafe {
            (
                &*ptr::from_ref(request.communicator()),
                request.stream().map(|it| &*ptr::from_ref(it)),
            )
        };
        self.group.add(comm, request.call.detached(), stream)?;
        if request.scalar.is_some() {
            let Request { comm, stream, call, scalar } = request.clone();
            let request = Request { comm, stream, call: call.detached(), scalar };
            self.scaled.push((self.group.calls() - 1, request));
        }
        Ok(())
    }

    pub fn estimate(&self) -> Result<Duration> {
        Ok(self.group.estimate()?)
    }

    #[inline]
    pub fn run(&mut self) -> Result<()> {
        for (place, request) in &mut self.scaled {
            request.read_scalar()?;
            // SAFETY: reading the scalar changes only the factor.
            unsafe { self.group.set_factor(*place, request.call.op) };
        }
        // SAFETY: each request was promised its buffers until its call has ended.
        Ok(unsafe { self.group.submit_late() }?)
    }

    /// Keeps the memory, so that the next group allocates nothing.
    #[inline]
    pub fn clear(&mut self) {
        self.group.clear();
        self.scaled.clear();
        self.comms.clear();
        self.streams.clear();
    }
}

#[inline(always)]
fn keep<T: Object>(leases: &mut Vec<Lease<T>>, lease: &Lease<T>) {
    if !leases.last().is_some_and(|last| ptr::eq::<T>(&**last, &**lease)) {
        leases.push(lease.clone());
    }
}
