//! Reading what an array has exported. The caller keeps the export, and so the memory.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::slice;

use pyo3::exceptions::PyValueError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyMemoryView;

use crate::dlpack::{COPIED, Managed, READ_ONLY, Unversioned, Versioned};

/// `Py_buffer`. Python 3.10 has it and these functions too, but its stable interface does not say so.
#[repr(C)]
struct Buffer {
    start: *mut c_void,
    rest: [usize; 9],
}

/// `PyBUF_FULL_RO`.
const ANY_LAYOUT: c_int = 0x11c;

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut ffi::PyObject, buffer: *mut Buffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut Buffer);
}

#[pyfunction]
pub fn address_of(view: &Bound<'_, PyMemoryView>) -> PyResult<usize> {
    let mut buffer = MaybeUninit::uninit();
    // SAFETY: a call that succeeds fills the buffer in.
    unsafe {
        if PyObject_GetBuffer(view.as_ptr(), buffer.as_mut_ptr(), ANY_LAYOUT) != 0 {
            return Err(PyErr::fetch(view.py()));
        }
        let address = buffer.assume_init_ref().start.expose_provenance();
        PyBuffer_Release(buffer.as_mut_ptr());
        Ok(address)
    }
}

#[derive(IntoPyObject)]
pub struct Description {
    address: usize,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: Vec<i64>,
    strides: Option<Vec<i64>>,
    writable: bool,
}

/// It leaves the capsule unconsumed, so that its own destructor frees it.
#[pyfunction]
pub fn read_dlpack(capsule: &Bound<'_, PyAny>) -> PyResult<Description> {
    // SAFETY: DLPack says what capsules of these names hold.
    unsafe {
        let holds = |name: &std::ffi::CStr| {
            let is_valid = ffi::PyCapsule_IsValid(capsule.as_ptr(), name.as_ptr()) == 1;
            is_valid.then(|| ffi::PyCapsule_GetPointer(capsule.as_ptr(), name.as_ptr()))
        };
        let versioned = holds(Versioned::NAME).map(<*mut c_void>::cast::<Versioned>);
        let (tensor, flags) = match (versioned, holds(Unversioned::NAME)) {
            (Some(it), _) if (*it).major == 1 => (&(*it).tensor, (*it).flags),
            (_, Some(it)) => (&(*it.cast::<Unversioned>()).tensor, 0),
            _ => return Err(PyValueError::new_err("it gave no tensor of DLPack 0 or 1")),
        };
        let dimensions = usize::try_from(tensor.dimensions).unwrap_or(0);
        let list = |first: *const i64| {
            (!first.is_null()).then(|| slice::from_raw_parts(first, dimensions).to_vec())
        };
        Ok(Description {
            address: tensor.data.expose_provenance().wrapping_add(tensor.byte_offset as usize),
            code: tensor.code,
            bits: tensor.bits,
            lanes: tensor.lanes,
            shape: list(tensor.shape).unwrap_or_default(),
            strides: list(tensor.strides),
            writable: flags & (READ_ONLY | COPIED) == 0,
        })
    }
}
