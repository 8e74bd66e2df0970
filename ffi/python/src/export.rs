//! Reading what an array has exported. The caller keeps the export, and so the memory.

use std::ffi::{CStr, c_char, c_int, c_void};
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
    owner: *mut ffi::PyObject,
    bytes: isize,
    width: isize,
    read_only: c_int,
    dimensions: c_int,
    format: *const c_char,
    shape: *const isize,
    rest: [usize; 3],
}

/// `PyBUF_FULL_RO`.
const ANY_LAYOUT: c_int = 0x11c;
/// `PyBUF_C_CONTIGUOUS | PyBUF_FORMAT`.
const CONTIGUOUS: c_int = 0x3c;

unsafe extern "C" {
    fn PyObject_GetBuffer(object: *mut ffi::PyObject, buffer: *mut Buffer, flags: c_int) -> c_int;
    fn PyBuffer_Release(buffer: *mut Buffer);
}

/// Holds an array's memory in place, once it has been filled in. An exporter may point into it, so it
/// is filled in where it stays.
pub struct Export<'py> {
    buffer: MaybeUninit<Buffer>,
    is_filled: bool,
    _attached: Python<'py>,
}

pub struct Contiguous<'a> {
    pub address: usize,
    pub bytes: usize,
    pub width: usize,
    pub rows: Option<usize>,
    /// In the `struct` module's syntax.
    pub format: &'a [u8],
    pub is_writable: bool,
}

impl<'py> Export<'py> {
    pub fn new(py: Python<'py>) -> Self {
        Self { buffer: MaybeUninit::uninit(), is_filled: false, _attached: py }
    }

    /// A failure leaves Python's exception set.
    fn fill(&mut self, array: &Bound<'_, PyAny>, flags: c_int) -> Option<&Buffer> {
        assert!(!self.is_filled, "an export is of one array");
        // SAFETY: a call that succeeds fills the buffer in.
        unsafe {
            self.is_filled =
                PyObject_GetBuffer(array.as_ptr(), self.buffer.as_mut_ptr(), flags) == 0;
            self.is_filled.then(|| self.buffer.assume_init_ref())
        }
    }

    /// `None` if the array has no such buffer.
    pub fn of_contiguous(&mut self, array: &Bound<'_, PyAny>) -> Option<Contiguous<'_>> {
        let Some(it) = self.fill(array, CONTIGUOUS) else {
            drop(PyErr::take(array.py()));
            return None;
        };
        // SAFETY: the protocol has a format and a shape last as long as their export.
        let (format, rows) = unsafe {
            let format = if it.format.is_null() { c"B" } else { CStr::from_ptr(it.format) };
            (format.to_bytes(), if it.dimensions > 0 { it.shape.as_ref() } else { None })
        };
        Some(Contiguous {
            address: it.start.expose_provenance(),
            bytes: it.bytes.try_into().ok()?,
            width: it.width.try_into().ok()?,
            rows: rows.and_then(|&rows| rows.try_into().ok()),
            format,
            is_writable: it.read_only == 0,
        })
    }
}

impl Drop for Export<'_> {
    fn drop(&mut self) {
        if self.is_filled {
            // SAFETY: it is released once, by a thread that is attached to the interpreter.
            unsafe { PyBuffer_Release(self.buffer.as_mut_ptr()) }
        }
    }
}

#[pyfunction]
pub fn address_of(view: &Bound<'_, PyMemoryView>) -> PyResult<usize> {
    let mut export = Export::new(view.py());
    let address = export.fill(view, ANY_LAYOUT).map(|it| it.start.expose_provenance());
    address.ok_or_else(|| PyErr::fetch(view.py()))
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
        let holds = |name: &CStr| {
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
