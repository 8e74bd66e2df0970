/// Why a backend could not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No backend or device goes by the name or index asked for.
    #[error("{0}")]
    NotFound(String),
    /// The backend cannot start here: no driver, an old one, or no device.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation failed.
    #[error("out of memory: cannot allocate {bytes} bytes")]
    OutOfMemory {
        /// The size asked for.
        bytes: usize,
    },
    /// The device lacks an optional capability.
    #[error("{0}")]
    Unsupported(String),
    /// The stream was aborted, so its work may not have run.
    #[error("the stream was aborted")]
    Aborted,
    /// The driver or the operating system reported a failure.
    #[error("{0}")]
    Driver(String),
}

/// The result of a backend call.
pub type Result<T> = std::result::Result<T, Error>;
