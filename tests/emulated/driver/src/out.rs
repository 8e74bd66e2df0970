//! Arguments that receive results.

use crate::error::{Error, Result, require};

/// An argument that receives a result. It is null or writable.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub const NONE: Self = Self(std::ptr::null_mut());

    /// What `call` writes.
    pub fn capture(call: impl FnOnce(Self) -> Result) -> Result<T>
    where
        T: bytemuck::Zeroable,
    {
        let mut value = T::zeroed();
        call(Self(&raw mut value)).map(|()| value)
    }

    /// Refuses null, before `make` has any effect.
    pub fn fill(self, make: impl FnOnce() -> Result<T>) -> Result {
        require(!self.0.is_null(), Error::INVALID_VALUE)?;
        let value = make()?;
        // SAFETY: The type's invariant.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    pub fn set(self, value: T) -> Result {
        self.fill(|| Ok(value))
    }

    /// For an argument that may be null.
    pub fn offer(self, value: T) {
        let _ = self.set(value);
    }
}

/// Writes as much of `text` as fits, as a C string, and returns its length.
///
/// # Safety
///
/// `buffer` has room for `capacity` bytes, which is at least one.
pub unsafe fn write_text(text: &str, buffer: *mut u8, capacity: usize) -> usize {
    let length = text.len().min(capacity - 1);
    // SAFETY: The caller's promise.
    unsafe {
        buffer.copy_from_nonoverlapping(text.as_ptr(), length);
        buffer.add(length).write(0);
    }
    length
}
