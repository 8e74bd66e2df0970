//! What an executor needs of a call besides its ops.

use anyccl_hal::{DataType, Finish, Operator, Reduction, Scalar};
use anyccl_plan::{Action, Move, Op};
use anyccl_transport::Fingerprint;

/// What a call adds to its Program and geometry.
#[derive(Clone, Copy, Debug)]
pub struct Arguments {
    /// The input buffer.
    pub input: *const u8,
    /// The output buffer.
    pub output: *mut u8,
    /// What every message, in either direction, must carry.
    pub fingerprint: Fingerprint,
    /// Whether a message's fingerprint counts the elements of its own part instead.
    pub private_sizes: bool,
    /// The final fold. The others are the same without its finish, except in an average, where each
    /// has [its own](Move::average).
    pub reduction: Reduction,
    /// What [`Action::Scale`] multiplies by.
    pub factor: Scalar,
    /// Whether the output is too large to be worth caching.
    pub bypass_cache: bool,
}

// SAFETY: it only holds the pointers; whoever runs it vouches for them.
unsafe impl Send for Arguments {}

impl Default for Arguments {
    /// With no buffers, for moving bytes.
    fn default() -> Self {
        Self {
            input: std::ptr::null(),
            output: std::ptr::null_mut(),
            fingerprint: Fingerprint::default(),
            private_sizes: false,
            reduction: Reduction {
                data_type: DataType::U8,
                operator: Operator::Sum,
                finish: Finish::Keep,
            },
            factor: Scalar(0),
            bypass_cache: false,
        }
    }
}

impl Arguments {
    /// What the messages of an op carry.
    #[inline(always)]
    pub(crate) fn fingerprint_of(&self, op: Op<'_>) -> Fingerprint {
        if !self.private_sizes {
            return self.fingerprint;
        }
        let count = self.elements(op.geometry.chunk_bytes(op.instruction(), 0)) as u64;
        Fingerprint { count, ..self.fingerprint }
    }

    /// `None` for a copy, quantized or not.
    #[inline(always)]
    pub(crate) fn reduction_for(&self, instruction: &Move) -> Option<Reduction> {
        let finish = match (instruction.action, self.reduction.finish) {
            (Action::Copy | Action::Quantize(_), _) => return None,
            (Action::Scale, _) => Finish::Multiply(self.factor),
            (_, Finish::Average(_)) => Finish::Average(instruction.average),
            (Action::Fold, _) => Finish::Keep,
            (Action::FinalFold, finish) => finish,
        };
        Some(Reduction { finish, ..self.reduction })
    }

    #[inline(always)]
    pub(crate) fn elements(&self, bytes: usize) -> usize {
        bytes >> self.reduction.data_type.size().trailing_zeros()
    }
}
