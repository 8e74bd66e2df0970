//! What can be passed as a call's buffers.

use std::ptr::NonNull;
use std::sync::Arc;

use crate::Element;

/// A buffer's first byte and its length in elements.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub start: *mut u8,
    pub len: usize,
}

impl Slice {
    pub const EMPTY: Self = Self { start: NonNull::dangling().as_ptr(), len: 0 };
}

#[derive(Clone, Copy, Debug)]
pub enum View {
    InPlace(Slice),
    Apart { input: Slice, output: Slice },
}

/// Sealed, since soundness rests on these: the elements stay where they are while the value lives.
pub(super) mod sealed {
    pub trait Read {
        fn input(&self) -> super::Slice;
    }

    pub trait Write {
        fn output(&mut self) -> super::Slice;
    }

    pub trait Both {
        fn view(&mut self) -> super::View;
    }
}

/// An input: a borrowed slice, array or vector, or a `Vec`, `Box<[T]>` or `Arc<[T]>`.
pub trait Readable: sealed::Read {
    /// The type of its elements.
    type Element: Element;
}

/// An output: a mutably borrowed slice, array or vector, or a `Vec` or `Box<[T]>`.
pub trait Writable: Readable + sealed::Write {}

/// A call's buffers: one [`Writable`] to work in place, or an `(input, output)` pair.
///
/// Their lengths give the call's count. Where an operation has a part for each rank on one side
/// only, the in-place buffer has all the parts, on every rank, and the rank's own part is the other
/// side. In a pair, a buffer that only the root uses may be empty on the other ranks.
pub trait Buffers: sealed::Both {
    /// The type of their elements.
    type Element: Element;
}

macro_rules! readable {
    ($([$($generics:tt)*] $buffer:ty;)+) => {$(
        impl<T: Element, $($generics)*> sealed::Read for $buffer {
            #[inline]
            fn input(&self) -> Slice {
                Slice { start: self.as_ptr().cast_mut().cast(), len: self.len() }
            }
        }

        impl<T: Element, $($generics)*> Readable for $buffer {
            type Element = T;
        }
    )+};
}

macro_rules! writable {
    ($([$($generics:tt)*] $buffer:ty;)+) => {$(
        readable! { [$($generics)*] $buffer; }

        impl<T: Element, $($generics)*> sealed::Write for $buffer {
            #[inline]
            fn output(&mut self) -> Slice {
                let len = self.len();
                Slice { start: self.as_mut_ptr().cast(), len }
            }
        }

        impl<T: Element, $($generics)*> Writable for $buffer {}
    )+};
}

readable! {
    [] &[T];
    [const N: usize] &[T; N];
    [] &Vec<T>;
    [] Arc<[T]>;
}

writable! {
    [] &mut [T];
    [const N: usize] &mut [T; N];
    [] &mut Vec<T>;
    [] Vec<T>;
    [] Box<[T]>;
}

impl<W: Writable> sealed::Both for W {
    #[inline]
    fn view(&mut self) -> View {
        View::InPlace(self.output())
    }
}

impl<W: Writable> Buffers for W {
    type Element = W::Element;
}

impl<R: Readable, W: Writable<Element = R::Element>> sealed::Both for (R, W) {
    #[inline]
    fn view(&mut self) -> View {
        View::Apart { input: self.0.input(), output: self.1.output() }
    }
}

impl<R: Readable, W: Writable<Element = R::Element>> Buffers for (R, W) {
    type Element = R::Element;
}
