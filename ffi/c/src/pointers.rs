//! Checking the pointers and integers that C passes.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::{self, NonNull};

use crate::failure::{Failure, Result};

/// Refuses a pointer that cannot be to a `T`. `name` is the header's name for it.
#[inline]
pub fn required<T>(pointer: *const T, name: &str) -> Result<NonNull<T>> {
    match NonNull::new(pointer.cast_mut()) {
        Some(pointer) if pointer.is_aligned() => Ok(pointer),
        Some(_) => Err(Failure::invalid(format_args!("{name} is misaligned"))),
        None => Err(Failure::invalid(format_args!("{name} is null"))),
    }
}

#[inline]
pub fn non_negative(number: c_int, name: &str) -> Result<usize> {
    usize::try_from(number)
        .map_err(|_| Failure::invalid(format_args!("{name} {number} is negative")))
}

/// Where a call leaves a result.
pub struct Out<T>(NonNull<T>);

impl<T> Out<T> {
    /// # Safety
    ///
    /// `pointer` is null, or writable for as long as the result lives.
    pub unsafe fn new(pointer: *mut T, name: &str) -> Result<Self> {
        required(pointer, name).map(Self)
    }

    pub fn set(&self, value: T) {
        // SAFETY: `new` was promised that it is writable.
        unsafe { self.0.write(value) }
    }
}

impl<T> Out<*mut T> {
    /// As [`new`](Self::new), and stores null, which is what a failed call then leaves.
    ///
    /// # Safety
    ///
    /// As for [`new`](Self::new).
    pub unsafe fn cleared(pointer: *mut *mut T, name: &str) -> Result<Self> {
        // SAFETY: the caller's promise.
        unsafe { Self::new(pointer, name) }.inspect(|out| out.set(ptr::null_mut()))
    }
}

/// # Safety
///
/// `array` is null, or has `len` elements that do not change during `'a`.
#[inline]
pub unsafe fn array<'a, T>(array: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller's promise.
    Ok(unsafe { NonNull::slice_from_raw_parts(required(array, name)?, len).as_ref() })
}

/// # Safety
///
/// `text` is null, or a C string that does not change during `'a`.
pub unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller's promise.
    let text = unsafe { CStr::from_ptr(required(text, name)?.as_ptr()) };
    text.to_str().map_err(|_| Failure::invalid(format_args!("{name} is not valid UTF-8")))
}
