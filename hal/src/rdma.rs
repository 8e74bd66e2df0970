//! What a network card's library must be told in order to reach a device's memory.

/// The vendor's interface that has allocated it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryApi {
    /// NVIDIA's.
    Cuda,
    /// AMD's.
    Rocm,
    /// Intel's, with the position of the device's driver among the loader's.
    LevelZero(u16),
}

/// A device whose memory a network card may read and write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RdmaDevice {
    /// Whose it is.
    pub api: MemoryApi,
    /// That interface's number for it.
    pub index: u16,
}
