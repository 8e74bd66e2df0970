//! A call on untyped pointers, and what executors make of its arguments.

mod arguments;
mod element;
mod parts;
mod reduce_op;
mod sides;

use std::ptr;

use anyccl_hal::DataType;
use anyccl_plan::{Algorithm, Collective};
pub use arguments::Arguments;
pub use element::{Element, F8E4M3, F8E5M2};
pub use parts::Parts;
pub use reduce_op::{Factor, ReduceOp};
pub use sides::{Side, sides};

/// The bytes from the start of each of a checked call's buffers to the end of its last part.
#[derive(Clone, Copy, Debug)]
pub struct Extents {
    /// Of the input.
    pub send_bytes: usize,
    /// Of the output.
    pub recv_bytes: usize,
    /// For each, whether the check found all its bytes in memory that only the rank's device reaches.
    pub are_on_device: [bool; 2],
}

/// One operation and its arguments. Fields that an operation does not use on this rank are ignored.
///
/// | Operation | `send` holds | `recv` holds | In place when |
/// | --- | --- | --- | --- |
/// | send | `count` | | |
/// | recv | | `count` | |
/// | broadcast | `count`, on the root | `count` | `send == recv` |
/// | reduce | `count` | `count`, on the root | `send == recv` |
/// | all-reduce | `count` | `count` | `send == recv` |
/// | all-gather, gather | `count` | a part for each rank (gather: on the root) | `send` is this rank's part of `recv` |
/// | reduce-scatter, scatter | a part for each rank (scatter: on the root) | `count` | `recv` is this rank's part of `send` |
/// | all-to-all | a part for each rank | a part for each rank | each part is the same in both |
///
/// A part has `count` elements. In the uneven (v) forms the parts are [`send_parts`](Self::send_parts)
/// or [`recv_parts`](Self::recv_parts), and `count` must equal this rank's own. Any other overlap of
/// what is written with anything else is refused. A buffer of no elements may be null.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Call<'a> {
    /// The operation.
    pub collective: Collective,
    /// The type of the elements.
    pub data_type: DataType,
    /// A number of elements: see above.
    pub count: usize,
    /// The input.
    pub send: *const u8,
    /// The output.
    pub recv: *mut u8,
    /// The operator of a reduction.
    pub op: ReduceOp,
    /// The root; for send and recv, the peer.
    pub root: usize,
    /// A number on which a send and its receive must agree.
    pub tag: u32,
    /// How an uneven operation divides the input.
    pub send_parts: Parts<'a>,
    /// How an uneven operation divides the output.
    pub recv_parts: Parts<'a>,
    /// An algorithm for this call, used if it serves the operation and deterministic mode allows
    /// it. All ranks must agree.
    pub algorithm: Option<Algorithm>,
    /// Makes a barrier carry the fingerprint of this operation, which a vendor's library runs.
    #[doc(hidden)]
    pub stands_for: Option<Collective>,
}

// SAFETY: it only holds the pointers; whoever submits it vouches for them.
unsafe impl Send for Call<'_> {}
// SAFETY: as above.
unsafe impl Sync for Call<'_> {}

impl Call<'_> {
    /// A call with null buffers, a sum, root 0, tag 0 and no parts.
    #[inline]
    pub fn new(collective: Collective, data_type: DataType, count: usize) -> Self {
        Self {
            collective,
            data_type,
            count,
            send: ptr::null(),
            recv: ptr::null_mut(),
            op: ReduceOp::Sum,
            root: 0,
            tag: 0,
            send_parts: Parts::default(),
            recv_parts: Parts::default(),
            algorithm: None,
            stands_for: None,
        }
    }

    /// Whether this call of `rank` could end without a word from `peer`, which needs its data.
    #[doc(hidden)]
    pub fn sends_to(&self, rank: usize, peer: usize) -> bool {
        use Collective::*;
        match self.collective {
            Send | Reduce | Gather | GatherV => self.root == peer,
            Broadcast | Scatter | ScatterV => self.root == rank,
            _ => false,
        }
    }

    /// A copy that borrows nothing, and has only the parts that its operation uses.
    #[doc(hidden)]
    #[inline(always)]
    pub fn detached(&self) -> Call<'static> {
        if self.collective.is_uneven() {
            return self.clone().into_owned();
        }
        Call { send_parts: Parts::default(), recv_parts: Parts::default(), ..*self }
    }

    /// A copy that borrows this one's parts.
    #[doc(hidden)]
    #[inline(always)]
    pub fn borrowed(&self) -> Call<'_> {
        Call {
            send_parts: self.send_parts.borrowed(),
            recv_parts: self.recv_parts.borrowed(),
            ..*self
        }
    }

    /// The same call, with its own copy of the parts.
    #[inline]
    pub fn into_owned(self) -> Call<'static> {
        Call {
            send_parts: self.send_parts.into_owned(),
            recv_parts: self.recv_parts.into_owned(),
            ..self
        }
    }
}
