//! Reduction operators: the built-in ones, and those that callers create.

use std::ffi::c_int;
use std::sync::Mutex;

use anyccl::{DataType, Device, Event, Factor, ReduceOp, Stream, hal};

use crate::enums::{RawRedOp, anycclRedOp_t};
use crate::failure::{Failure, Result};
use crate::{copy, lock};

const SUM: c_int = anycclRedOp_t::anycclSum as c_int;
const PROD: c_int = anycclRedOp_t::anycclProd as c_int;
const MAX: c_int = anycclRedOp_t::anycclMax as c_int;
const MIN: c_int = anycclRedOp_t::anycclMin as c_int;
const AVG: c_int = anycclRedOp_t::anycclAvg as c_int;
const FIRST_CREATED: c_int = anycclRedOp_t::anycclNumOps as c_int;
const BIT_AND: c_int = anycclRedOp_t::anycclBitAnd as c_int;
const BIT_OR: c_int = anycclRedOp_t::anycclBitOr as c_int;
const BIT_XOR: c_int = anycclRedOp_t::anycclBitXor as c_int;

/// Room for an element of any type.
type Element = [u8; 8];

/// A call takes a copy, so that the operator may be destroyed before the call runs.
#[derive(Clone, Copy)]
pub struct Operator {
    /// With a `scalar`, its factor has the right type but not yet the right value.
    pub op: ReduceOp,
    pub scalar: Option<DeviceScalar>,
}

impl Operator {
    pub fn with_factor(value: &[u8], data_type: DataType) -> Result<Self> {
        Ok(Self { op: pre_mul_sum(data_type, value)?, scalar: None })
    }

    pub fn with_scalar_at(address: *const u8, data_type: DataType) -> Result<Self> {
        let op = pre_mul_sum(data_type, &Element::default())?;
        Ok(Self { op, scalar: Some(DeviceScalar { address, data_type }) })
    }
}

/// A factor in device memory.
#[derive(Clone, Copy)]
pub struct DeviceScalar {
    address: *const u8,
    data_type: DataType,
}

// SAFETY: the caller shares the memory with whichever thread makes a call with the operator.
unsafe impl Send for DeviceScalar {}

impl DeviceScalar {
    /// Gives the operator, with the value that the work now on `stream` leaves in the scalar.
    #[cold]
    pub fn read(self, device: &Device, stream: Option<&Stream>) -> Result<ReduceOp> {
        if let Some(stream) = stream {
            // Synchronising the stream itself would take its error from the caller.
            let reached = Event::new(stream.device())?;
            stream.record(&reached)?;
            reached.synchronize()?;
        }
        let mut value = Element::default();
        // SAFETY: the header asks that the scalar be valid when a call uses it.
        unsafe { copy::copy_now(device, value.as_mut_ptr(), self.address, self.data_type.size()) }?;
        pre_mul_sum(self.data_type, &value)
    }
}

fn pre_mul_sum(data_type: DataType, value: &[u8]) -> Result<ReduceOp> {
    let factor = Factor::from_bytes(data_type, value);
    factor.map(ReduceOp::PreMulSum).ok_or_else(|| Failure::invalid("the scalar is too short"))
}

/// An operator that combines two values, whatever the number of ranks.
pub fn binary(RawRedOp(number): RawRedOp) -> Result<hal::Operator> {
    use hal::Operator::*;
    let known = [SUM, PROD, MAX, MIN, BIT_AND, BIT_OR, BIT_XOR];
    let found =
        known.into_iter().zip([Sum, Prod, Max, Min, And, Or, Xor]).find(|it| it.0 == number);
    found.map(|it| it.1).ok_or_else(|| {
        Failure::invalid(format_args!("operator {number} has no meaning within one rank"))
    })
}

/// One communicator's created operators, by their number less `FIRST_CREATED`.
#[derive(Default)]
pub struct Operators(Mutex<Vec<Option<Operator>>>);

impl Operators {
    #[inline(always)]
    pub fn find(&self, RawRedOp(number): RawRedOp) -> Result<Operator> {
        let op = match number {
            SUM => ReduceOp::Sum,
            PROD => ReduceOp::Prod,
            MAX => ReduceOp::Max,
            MIN => ReduceOp::Min,
            AVG => ReduceOp::Avg,
            BIT_AND => ReduceOp::And,
            BIT_OR => ReduceOp::Or,
            BIT_XOR => ReduceOp::Xor,
            _ => return self.with_created(number, |entry| *entry),
        };
        Ok(Operator { op, scalar: None })
    }

    #[inline(never)]
    fn with_created(
        &self,
        number: c_int,
        get: fn(&mut Option<Operator>) -> Option<Operator>,
    ) -> Result<Operator> {
        let index = usize::try_from(number.saturating_sub(FIRST_CREATED)).ok();
        index.and_then(|index| get(lock(&self.0).get_mut(index)?)).ok_or_else(|| {
            Failure::invalid(format_args!("this communicator has no created operator {number}"))
        })
    }

    pub fn remove(&self, RawRedOp(number): RawRedOp) -> Result<()> {
        self.with_created(number, Option::take).map(drop)
    }

    pub fn add(&self, operator: Operator) -> Result<c_int> {
        let mut table = lock(&self.0);
        let index = table.iter().position(Option::is_none).unwrap_or(table.len());
        if index >= (BIT_AND - FIRST_CREATED) as usize {
            return Err(Failure::invalid("the communicator has too many operators"));
        }
        match table.get_mut(index) {
            Some(entry) => *entry = Some(operator),
            None => table.push(Some(operator)),
        }
        Ok(FIRST_CREATED + index as c_int)
    }
}
