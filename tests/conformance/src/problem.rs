//! Why a case did not pass on one rank.

/// In order of how well each explains a case's outcome, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A promise was broken or a call failed, and the case stopped part way.
    Broken,
    /// The case did not end by its deadline.
    Hung,
    /// The case ran to its end, and a buffer holds the wrong bytes.
    WrongData,
    /// A call failed because of another rank.
    Remote,
    /// The device lacks something optional.
    Skipped,
}

impl Kind {
    pub const ALL: [Self; 5] =
        [Self::Broken, Self::Hung, Self::WrongData, Self::Remote, Self::Skipped];

    /// Whether work may be left over, so that nothing that the case used can be used again.
    pub fn leaves_wreckage(self) -> bool {
        matches!(self, Self::Broken | Self::Hung | Self::Remote)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub kind: Kind,
    pub message: String,
}

pub type Attempt<T = ()> = Result<T, Problem>;

impl Problem {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }
}

impl From<anyccl::Error> for Problem {
    fn from(error: anyccl::Error) -> Self {
        let is_remote = matches!(error, anyccl::Error::Remote(_));
        Self::new(if is_remote { Kind::Remote } else { Kind::Broken }, error.to_string())
    }
}

impl<B> From<anyccl::Failed<B>> for Problem {
    fn from(failed: anyccl::Failed<B>) -> Self {
        failed.error.into()
    }
}

impl From<anyccl::hal::Error> for Problem {
    fn from(error: anyccl::hal::Error) -> Self {
        Self::new(Kind::Broken, error.to_string())
    }
}

/// Skips the case if the device says that it lacks the capability. Elsewhere that is a failure.
pub fn optional<T>(result: anyccl::hal::Result<T>) -> Attempt<T> {
    result.map_err(|error| match error {
        anyccl::hal::Error::Unsupported(reason) => Problem::new(Kind::Skipped, reason),
        error => error.into(),
    })
}

/// Fails the case with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            let kind = $crate::problem::Kind::Broken;
            return Err($crate::problem::Problem::new(kind, format!($($message)+)));
        }
    };
}

/// Fails the case unless `what` has the expected value.
macro_rules! ensure_eq {
    ($got:expr, $expected:expr, $($what:tt)+) => {
        match (&$got, &$expected) {
            (got, expected) => $crate::problem::ensure!(
                got == expected,
                "{}: got {got:?}, expected {expected:?}",
                format_args!($($what)+)
            ),
        }
    };
}

pub(crate) use {ensure, ensure_eq};
