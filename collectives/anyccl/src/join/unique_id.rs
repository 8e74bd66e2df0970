//! Making a unique id, which starts a bootstrap root in this process.

use anyccl_control::BootstrapId;

use crate::{Config, Error, Result, UniqueId};

impl UniqueId {
    /// Starts to listen for ranks, on the interfaces that the environment chooses.
    pub fn new() -> Result<Self> {
        Config::new().unique_id()
    }
}

impl Config {
    /// Makes a [`UniqueId`] that listens on this configuration's interfaces.
    pub fn unique_id(&self) -> Result<UniqueId> {
        let settings = self.resolve()?;
        let id = BootstrapId::open(
            settings.interfaces.as_deref(),
            settings.timeout,
            settings.encryption,
        );
        id.map(UniqueId).map_err(Error::from_failure)
    }
}
