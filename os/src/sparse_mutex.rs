//! A mutex that costs one load while its value is empty, where locking costs two atomic updates.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Mutex, MutexGuard};

use crate::lock;

/// A value that may hold nothing, as its default does.
pub trait MaybeEmpty: Default {
    /// Whether it holds nothing.
    fn is_empty(&self) -> bool;
}

impl<T> MaybeEmpty for Option<T> {
    fn is_empty(&self) -> bool {
        self.is_none()
    }
}

impl<T> MaybeEmpty for Vec<T> {
    fn is_empty(&self) -> bool {
        Vec::is_empty(self)
    }
}

/// Guards a value that is usually empty.
#[derive(Debug, Default)]
pub struct SparseMutex<T> {
    value: Mutex<T>,
    /// As the last holder left the value.
    is_filled: AtomicBool,
}

impl<T: MaybeEmpty> SparseMutex<T> {
    /// As [`lock`].
    pub fn lock(&self) -> SparseGuard<'_, T> {
        SparseGuard { value: lock(&self.value), is_filled: &self.is_filled }
    }

    /// `None` if another thread holds it.
    pub fn try_lock(&self) -> Option<SparseGuard<'_, T>> {
        Some(SparseGuard { value: self.value.try_lock().ok()?, is_filled: &self.is_filled })
    }

    /// `None` if the last holder left it empty, as though this had come before any present one.
    #[inline]
    pub fn lock_if_filled(&self) -> Option<SparseGuard<'_, T>> {
        self.is_filled.load(Acquire).then(|| self.lock())
    }

    /// A copy of the value.
    #[inline]
    pub fn get(&self) -> T
    where
        T: Clone,
    {
        self.lock_if_filled().map(|value| value.clone()).unwrap_or_default()
    }

    /// Replaces the value.
    #[inline]
    pub fn set(&self, value: T) {
        if !value.is_empty() || self.is_filled.load(Acquire) {
            *self.lock() = value;
        }
    }

    /// Leaves it empty.
    #[inline]
    pub fn take(&self) -> T {
        self.lock_if_filled().map(|mut value| std::mem::take(&mut *value)).unwrap_or_default()
    }
}

/// The hold on a [`SparseMutex`].
#[derive(Debug)]
pub struct SparseGuard<'a, T: MaybeEmpty> {
    value: MutexGuard<'a, T>,
    is_filled: &'a AtomicBool,
}

impl<T: MaybeEmpty> Deref for SparseGuard<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T: MaybeEmpty> DerefMut for SparseGuard<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}

impl<T: MaybeEmpty> Drop for SparseGuard<'_, T> {
    fn drop(&mut self) {
        self.is_filled.store(!self.value.is_empty(), Release);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_locked_only_while_it_is_filled() {
        let list = SparseMutex::<Vec<u8>>::default();
        let mut held = list.lock();
        held.push(1);
        // Any of these would deadlock if it locked.
        assert!(list.get().is_empty() && list.take().is_empty());
        list.set(Vec::new());
        drop(held);
        assert_eq!((list.get(), list.take()), (vec![1], vec![1]));
        assert!(list.lock_if_filled().is_none());
        list.set(vec![2]);
        assert_eq!(list.get(), [2]);
        list.set(Vec::new());
        assert!(list.lock_if_filled().is_none());
    }
}
