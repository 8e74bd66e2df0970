//! Which devices one can reach, and over what.

use anyccl_hal::{DeviceInfo, PeerLink, Result};

use crate::context::Context;
use crate::driver::Driver;

pub fn can_access<D: Driver>(context: &Context<D>, peer: &DeviceInfo) -> Result<bool> {
    // A device that this process cannot see is one that the driver cannot be asked about.
    let visible = context.catalog.gpus.iter().find(|gpu| gpu.info.uuid == peer.uuid);
    let Some(peer) = visible.filter(|_| peer.backend == D::NAME) else { return Ok(false) };
    // SAFETY: both devices are the driver's.
    let ask = || context.within(|driver| unsafe { driver.can_access_peer(context.gpu, peer) });
    let are_coherent = context.gpu.is_coherent_with_peers && peer.is_coherent_with_peers;
    Ok(context.gpu.handle == peer.handle || are_coherent && ask()?)
}

pub fn link(context: &Context<impl Driver>, peer: Option<&DeviceInfo>) -> Option<PeerLink> {
    let Some(peer) = peer else { return Some(context.gpu.link_to_hidden) };
    let index = context.catalog.gpus.iter().position(|gpu| gpu.info.uuid == peer.uuid)?;
    context.gpu.links.get(index).copied()
}
