//! Noticing `hipDeviceReset`.
//!
//! No call tells of one, but it frees the device's memory. So the device has been reset if one of the
//! backend's own allocations is gone. While there is none, there is nothing to protect.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use anyccl_gpu_common::{Address, Outcome};
use anyccl_os::lock;

use crate::api::Api;
use crate::pointers::buffer_id;

/// Those of one device.
#[derive(Default)]
pub struct Resets {
    noticed: AtomicU32,
    /// The backend's allocations since the last one, with their ids.
    allocations: Mutex<BTreeMap<Address, Option<u64>>>,
}

impl Resets {
    /// How many have been noticed so far.
    pub fn noticed(&self) -> u32 {
        self.noticed.load(Relaxed)
    }

    /// The same, after a look.
    pub fn count(&self, api: &Api) -> Outcome<u32> {
        let mut allocations = lock(&self.allocations);
        if let Some((&address, &id)) = allocations.first_key_value()
            && buffer_id(api, address)? != id
        {
            allocations.clear();
            self.noticed.fetch_add(1, Relaxed);
        }
        Ok(self.noticed())
    }

    /// For a new allocation. It looks first, so that this one cannot hide the loss of the others.
    pub fn watch(&self, api: &Api, address: Address) -> Outcome {
        self.count(api)?;
        let id = buffer_id(api, address)?;
        lock(&self.allocations).insert(address, id);
        Ok(())
    }

    /// For an allocation that is about to be freed.
    pub fn forget(&self, address: Address) {
        lock(&self.allocations).remove(&address);
    }
}
