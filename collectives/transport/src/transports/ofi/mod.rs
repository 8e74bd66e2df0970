//! Carries rings over libfabric. A rank's links share one endpoint, which whoever polls drives.
//!
//! A provider may need the receiver's help to end a send, so while no call polls, a thread does. A
//! link also keeps its control socket, since an unconnected endpoint does not notice a dead peer. If
//! the provider has no room for the link at either end, that socket carries it.

mod end;
mod fabric;
mod greeting;
mod memory;
mod pump;
mod shared_endpoint;
#[cfg(test)]
mod tests;
mod transfer;
mod trial;
mod window;

use std::sync::Arc;
use std::sync::atomic::Ordering;

pub use anyccl_fabric::Card;
use anyccl_os::spawn;

use super::Tcp;
use crate::{Directions, Path, Ring, RingMemory, Transport, TransportKind, Wiring};
use end::End;
pub use fabric::{Fabric, FabricAddress, FabricOptions};
use greeting::Way;
pub use memory::{DeviceMemory, DeviceSlots};
pub use trial::Trial;
use window::tag_of;

/// Between ranks that have agreed on libfabric, each of which then has an endpoint.
#[derive(Debug)]
pub struct Ofi(pub Option<Arc<Fabric>>);

impl Transport for Ofi {
    fn reaches(&self, path: &Path<'_>) -> bool {
        path.kind == TransportKind::Ofi
    }

    fn memory(&self) -> RingMemory {
        RingMemory::Private
    }

    fn connect(&self, path: &Path<'_>, wiring: Wiring) -> Result<Directions, String> {
        let fabric = self.0.clone().ok_or("this rank has no libfabric endpoint")?;
        let (writer, reader) = Tcp.connect(path, wiring.clone())?;
        let Wiring { outgoing, incoming, connection } = wiring;
        // The fabric is this ring's writer, and must hear of every slot that is released.
        incoming.flags().writer_asleep.store(1, Ordering::Relaxed);
        let rings = [(outgoing, tag_of(path.ids[0])), (incoming, tag_of(path.ids[1]))];
        let terms = (path.may_use_device_memory, (!fabric.is_required).then_some(fabric.warn));
        let link = {
            let endpoint = &mut fabric.enter().endpoint;
            let link = endpoint.add(path.fabric_address, rings, terms, &connection)?;
            let pump = &mut endpoint.links[link].pump;
            // A driver may block, and this thread serves every communicator.
            let (device, theirs) = (fabric.device().cloned(), fabric.clone());
            pump.awaits_device = (device.filter(|_| path.may_use_device_memory))
                .filter(|_| !pump.has_left_fabric())
                .is_some_and(|it| spawn("anyccl-aside", move || theirs.equip(link, &*it)).is_ok());
            endpoint.start(link);
            link
        };
        let outbound = End::new(fabric.clone(), link, connection.clone(), writer);
        Ok((outbound, End::new(fabric, link, connection, reader)))
    }
}

impl Fabric {
    /// Tests whether the card really reaches the device's memory, which links use from then on. It blocks.
    pub fn probe_device_memory(&self) {
        if let Some(device) = &self.candidate {
            self.settle_device_memory(trial::try_device_memory(self, device.clone()));
        }
    }

    /// Whether there is device memory that has yet to be probed.
    pub fn is_device_in_doubt(&self) -> bool {
        self.candidate.is_some() && self.reaches_device.get().is_none()
    }

    /// Only the first verdict counts, so a probe that ends too late changes nothing.
    pub fn settle_device_memory(&self, verdict: Result<(), String>) {
        if let (Ok(()), Err(why)) = (self.reaches_device.set(verdict.is_ok()), verdict) {
            self.warn_of_host_memory(&why);
        }
    }

    /// Takes over `parent`'s verdict on device memory, if that has the same card and device.
    pub fn inherit(&self, parent: &Self) {
        let ends = |it: &Self| {
            let device = it.candidate.as_ref()?.rdma_device()?;
            Some((device, it.address.provider.clone(), it.interface.clone()))
        };
        let is_alike = ends(self).is_some_and(|own| Some(own) == ends(parent));
        match parent.reaches_device.get().filter(|_| is_alike) {
            Some(true) => {
                let own = self.enter().endpoint.own();
                self.settle_device_memory(own.map(drop));
            }
            Some(false) => _ = self.reaches_device.set(false),
            None => {}
        }
    }

    /// The device on which links keep their payloads.
    fn device(&self) -> Option<&Arc<dyn DeviceMemory>> {
        self.candidate.as_ref().filter(|_| self.reaches_device.get() == Some(&true))
    }

    /// Gives a link its slots on the device, or else leaves it its rings', and starts it.
    fn equip(&self, link: usize, device: &dyn DeviceMemory) {
        let ring = self.enter().endpoint.links[link].pump.out.ring.clone();
        let allocated = self.allocate_on_device(device, 2 * DeviceSlots::bytes_for(&ring));
        let allocated = allocated.inspect_err(|why| self.warn_of_host_memory(why)).ok();
        let endpoint = &mut self.enter().endpoint;
        let pump = &mut endpoint.links[link].pump;
        [pump.out.on_device, pump.back.on_device] = [0, 1].map(|nth| {
            allocated.map(|(memory, region)| (DeviceSlots::within(memory, nth, &ring), region))
        });
        pump.awaits_device = false;
        endpoint.start(link);
    }

    /// Where a ring's payloads lie, if that is not in the ring. It is `None` until the link's two
    /// ends have agreed on its way.
    pub fn device_slots(&self, ring: &Ring) -> Option<Option<DeviceSlots>> {
        let endpoint = &mut self.enter().endpoint;
        let is_its = |it: &pump::Direction| it.ring.pages().addr() == ring.pages().addr();
        let found =
            endpoint.links.iter().rposition(|it| is_its(&it.pump.out) || is_its(&it.pump.back));
        let Some(link) = found.filter(|_| self.device().is_some()) else { return Some(None) };
        endpoint.start(link);
        endpoint.turn();
        let pump = &endpoint.links[link].pump;
        let slots = if is_its(&pump.out) { pump.out.on_device } else { pump.back.on_device };
        match pump.greetings.agreed() {
            Some(Way::Fabric) => Some(slots.map(|(slots, _)| slots)),
            None if pump.stopped.is_none() && (pump.awaits_device || slots.is_some()) => None,
            _ => Some(None),
        }
    }
}
