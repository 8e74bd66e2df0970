//! The calls that create and destroy an operator.

use std::ffi::{c_int, c_void};

use crate::communicator::anycclComm_t;
use crate::enums::anycclScalarResidence_t::{anycclScalarDevice, anycclScalarHostImmediate};
use crate::enums::{RawDataType, RawRedOp, RawResidence, anycclResult_t};
use crate::failure::{Failure, guard};
use crate::handle::Lease;
use crate::operators::Operator;
use crate::pointers::{self, Out, required};

const ON_DEVICE: c_int = anycclScalarDevice as c_int;
const ON_HOST: c_int = anycclScalarHostImmediate as c_int;

/// Creates an operator that multiplies this rank's input by `*scalar` and then sums. It serves
/// calls on `comm` with `datatype`. Each rank may have its own scalar.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclRedOpCreatePreMulSum(
    op: *mut RawRedOp,
    scalar: *const c_void,
    datatype: RawDataType,
    residence: RawResidence,
    comm: anycclComm_t,
) -> anycclResult_t {
    guard("anycclRedOpCreatePreMulSum", || {
        // SAFETY: the header's contract.
        let (comm, out) = unsafe { (Lease::of(comm)?, Out::new(op, "op")?) };
        let data_type = datatype.checked()?;
        let address = required(scalar.cast::<u8>(), "scalar")?.as_ptr().cast_const();
        let operator = match residence.0 {
            ON_DEVICE => Operator::with_scalar_at(address, data_type)?,
            ON_HOST => {
                // SAFETY: the header's contract.
                let value = unsafe { pointers::array(address, data_type.size(), "scalar") }?;
                Operator::with_factor(value, data_type)?
            }
            other => return Err(Failure::invalid(format_args!("unknown residence {other}"))),
        };
        out.set(RawRedOp(comm.operators.add(operator)?));
        Ok(())
    })
}

/// Destroys a created operator. Calls that were given it may still be in a group or on a stream.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn anycclRedOpDestroy(op: RawRedOp, comm: anycclComm_t) -> anycclResult_t {
    guard("anycclRedOpDestroy", || {
        // SAFETY: the header's contract.
        unsafe { Lease::of(comm) }?.operators.remove(op)
    })
}
